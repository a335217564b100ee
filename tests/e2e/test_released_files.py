"""What release e213fc6 wrote still works. tests/stored/README.md describes the files."""

import gzip
import json
import re
import shutil

import numpy as np
import pytest
from commands import pipe, printed
from programs import ROOT, Device, Graph, check
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr.dialects import functions, kernel
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.transforms.lower.identity import KernelIdentity

RELEASE = ROOT / "tests/stored/e213fc6"


def read(name):
    data = (RELEASE / name).read_bytes()
    return (gzip.decompress(data) if name.endswith(".gz") else data).decode()


def check_lowered(text, name, device):
    """Compare lowered IR with the graph that the file of this name came from."""
    graph = read(f"graphs/{name.partition('.')[0]}.mlir")
    (function,) = functions.entry_points(mlir.parse(graph))
    with_weights = draw_arguments(function, count=len(function.args))
    return check(text, device, inputs=with_weights, graph=graph)


def list_files(pattern):
    names = sorted(path.name for path in RELEASE.glob(pattern))
    assert names
    return names


def name_case(case):
    return f"{case['graph']}-{case['target']}"


@pytest.mark.quick(8)
@pytest.mark.parametrize("name", list_files("kernel/*"))
def test_kernel_ops_give_the_right_values(name):
    check_lowered(read(f"kernel/{name}"), name, Device("cpu"))


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "name", ["convolution.mlir", "causal_attention.mlir", "indexing.mlir", "cubic_resize.mlir"]
)
def test_each_kernel_op_is_scheduled_for_any_device(name, device):
    check_lowered(read(f"kernel/{name}"), name, device)


@pytest.mark.quick(6)
@pytest.mark.parametrize("name", list_files("scheduled/*"))
def test_scheduled_ir_gives_the_right_values(name):
    target = name.split(".")[1]
    device = Device(target, simulate=target != "cpu")
    program = check_lowered(read(f"scheduled/{name}"), name, device)
    assert program.kernels[0].assembly


@pytest.mark.parametrize("name", ["kernel/indexing.generic.mlir", "scheduled/indexing.cpu.mlir.gz"])
def test_a_kept_reference_still_judges_the_lowered_ir(name):
    assert "PASS" in pipe("mixr verify - --target cpu", read(name))


@pytest.mark.parametrize("name", list_files("kernel/*.generic.mlir"))
def test_what_is_printed_from_released_ir_reads_back(name):
    text = pipe("mixr-opt", read(f"kernel/{name}"))
    assert pipe("mixr-opt", text) == text
    check_lowered(text, name, Device("cpu"))


@pytest.mark.parametrize("name", list_files("harness/*.gz"))
def test_a_harness_prints_what_it_printed(name):
    output = pipe("mixr-runner --simulate", read(f"harness/{name}"))
    expected = read(f"harness/{name.partition('.')[0]}.txt")
    assert output.startswith("[1 1 1]\n")
    np.testing.assert_allclose(printed(output), printed(expected), rtol=1e-4, strict=True)


def describe_launch(config, blocks, threads, scratch_bytes):
    """Return what a schedule comes to, without the names or the order of its knobs."""
    return sorted(map(int, re.findall(r"=(\d+)", config))), blocks, threads, scratch_bytes


def compile_launches(text, target):
    launches = Device(target, simulate=True).compile(text)._plan.launches
    return [describe_launch(x.config, x.blocks, x.threads, x.scratch_bytes) for x in launches]


@pytest.mark.quick(10)
@pytest.mark.parametrize("level", ["graphs", "kernel"])
@pytest.mark.parametrize("case", json.loads(read("winners.json")), ids=name_case)
def test_winners_are_found(case, level, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXR_TUNING", str(shutil.copy(RELEASE / "tuning.sqlite", tmp_path)))
    launches = compile_launches(read(f"{level}/{case['graph']}.mlir"), case["target"])
    assert launches == [describe_launch(*launch) for launch in case["launches"]]


@pytest.mark.parametrize(
    "dtype, key",
    [("f32", "1d263962ccc54d214a78f80f6a8129f1"), ("ui8", "c6c8c447b8595f96d177a8d7b60a6205")],
)
def test_a_cubic_resize_has_its_released_key(dtype, key):
    """The key holds each bit of the weights, so even the sign of a zero must not change."""
    g = Graph()
    text = g.text(g.resize(g.argument((4, 7), dtype), mode="cubic", sizes=[4, 21]))
    fused = mlir.parse(pipe("mixr-opt - --fuse", text))
    (op,) = (op for op in fused.walk() if isinstance(op, kernel.KernelOp))
    assert key in KernelIdentity.compute(op).keys


@pytest.mark.quick(6)
@pytest.mark.parametrize("case", json.loads(read("pins.json")), ids=name_case)
def test_released_knob_names_pin(case):
    (launch,) = case["launches"]
    module = mlir.parse(read(f"graphs/{case['graph']}.mlir"))
    (function,) = functions.entry_points(module)
    function.attributes["perf_config"] = StringAttr(launch[0])
    assert compile_launches(mlir.text_of(module), case["target"]) == [describe_launch(*launch)]


def test_a_mean_that_the_release_stored_may_be_rounded():
    """Its norms of over 65,536 elements had kernels for their statistics, which today's have not."""
    report = mixr.verify(ROOT / "tests/stored/long-norm.mlir", target="cpu")
    assert report, report
