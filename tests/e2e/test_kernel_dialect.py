"""Kernel ops that are printed, edited or rewritten by a pattern still compute their graph."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from commands import pipe
from fuzz import kernels
from programs import ROOT, Graph, check

import mixr
from mixr.dialects import host, kernel
from mixr.frontend import mlir
from mixr.transforms import pipelines
from mixr.transforms.lower.identity import KernelIdentity

MLIR_OPT = shutil.which("mlir-opt-19") or shutil.which("mlir-opt", path="/usr/lib/llvm-19/bin")
MANUAL = (ROOT / "docs/kernel.md").read_text()


def list_ops(module, kind):
    return [op for op in module.walk() if isinstance(op, kind)]


def list_identities(text):
    ops = list_ops(mlir.parse(text), kernel.KernelOp)
    return [(x.code, x.keys) for x in map(KernelIdentity.compute, ops)]


@pytest.mark.parametrize(
    "rewrite, graph",
    [
        ("transpose-gemm", "convolution"),
        ("transpose-gemm", "trailing reduction"),
        ("small-gemm-to-reduce{tile=4096}", "convolution"),
        ("split-phases", "transposed convolution"),
        ("split-phases,split-divided-axes,classify-axes", "transposed convolution"),
    ],
)
def test_a_rewritten_kernel_gives_the_same_values(rewrite, graph, device):
    rewritten = pipe(f"mixr-opt -p '{rewrite}'", fused := kernels.fuse(graph))
    assert rewritten != fused
    check(rewritten, device, graph=kernels.build(graph))


@pytest.mark.parametrize("graph", kernels.GRAPHS)
def test_the_names_of_axes_do_not_change_a_kernel(graph):
    """They would if terms were ordered by them, or if they met a schedule's own variables."""
    text = kernels.fuse(graph)
    start = text.index("host.alloc")
    declared = sorted(set(re.findall(r"(?<=[( ])[a-z]\w*(?=: \d)", text[start:])))
    names = dict(zip(declared, ["z", "line", "flat", "element", "d1", "d0", "chunk", "a"]))
    renamed = text[:start] + re.sub(kernels.AXIS, lambda m: names[m[0]], text[start:])
    assert renamed != text and list_identities(renamed) == list_identities(text)


@pytest.mark.skipif(not MLIR_OPT, reason="it needs MLIR 19's mlir-opt")
@pytest.mark.parametrize("graph", kernels.GRAPHS)
def test_upstream_passes_each_attribute_through(graph):
    generic = pipe("mixr-opt --mlir-print-op-generic", text := kernels.fuse(graph))
    command = [MLIR_OPT, "--allow-unregistered-dialect"]
    theirs = subprocess.run(command, input=generic, capture_output=True, text=True, check=True)
    assert mlir.parse(theirs.stdout).is_structurally_equivalent(mlir.parse(text))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_tables_are_listed_as_numbers_and_read_back_exactly(dtype):
    g = Graph()
    x = g.argument((97, 301), dtype)
    module = mlir.parse(g.text(g.resize(x, mode="cubic", sizes=[211, 113], antialias=1)))
    pipelines.run(pipelines.build_fusion_passes(), module)
    assert "0x" not in "".join(re.findall(r"dense<[^>]*>", text := mlir.text_of(module)))
    tables, again = (list_ops(each, host.ConstantOp) for each in (module, mlir.parse(text)))
    assert len(tables) == len(again) == 4
    assert all(np.array_equal(a.data, b.data) for a, b in zip(tables, again))


@pytest.mark.parametrize(
    "block", re.findall(r"(?s)```mlir\n(.*?)```", MANUAL), ids=lambda x: x[:17]
)
def test_the_manual_shows_valid_ops(block):
    buffers = dict(re.findall(r"(%\w+)\[.* : (memref<\w+>)", block))
    arguments = ", ".join(f"{name}: {type}" for name, type in buffers.items())
    assert list_ops(mlir.parse(f"func.func @f({arguments}) {{\n{block}return\n}}"), kernel.KernelOp)


@pytest.mark.parametrize(
    "table",
    [
        "<[1, -2]> : tensor<2xi64>",
        "<[[0.1, -0.0], [1.0e-40, 3.e2]]> : tensor<2x2xf32>",
        "<[4294967295, 0]> : tensor<2xi32>",
        "<[1, 2]> : tensor<2xf32>",
        "<[1.5, 2.5]> : tensor<2xi32>",
        "<[1, 2, 3]> : tensor<2xi32>",
        "<[[1, 2], [3]]> : tensor<2x2xi32>",
        "<[[1, 2], [3, 4]]> : tensor<4xi32>",
        "<[1.0e60, 2.0]> : tensor<2xf32>",
    ],
)
def test_the_quick_reader_of_tables_agrees_with_xdsl(table):
    def read(spelling):
        try:
            return mlir.parse(f"module attributes {{a.b = dense{spelling}}} {{}}").attributes
        except mixr.Error as error:
            return error.message

    assert read(table) == read(table.replace("> :", ">:"))  # Only xDSL reads the second.
