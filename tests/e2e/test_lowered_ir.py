"""`simt` and `host` IR: the manual's, the lit tests', and what other tools and passes make of it."""

import gzip
import re
import shutil
import subprocess

import numpy as np
import pytest
from commands import pipe
from programs import ROOT, Device, check
from xdsl.dialects import arith

import mixr
from mixr.backends import simulator
from mixr.dialects import arithmetic, host, simt
from mixr.frontend import mlir

SCHEDULED = ROOT / "tests/stored/e213fc6/scheduled"
UPSTREAM_OPT = shutil.which("mlir-opt-19") or shutil.which("mlir-opt", path="/usr/lib/llvm-19/bin")
NESTS = [
    (path.name, target)
    for path in sorted(ROOT.glob("tests/filecheck/lowering/*.mlir"))
    if "mixr verify" not in path.read_text()
    for target in re.findall(r"schedule\{target=(\w+)", path.read_text())
]


def read_examples(page):
    return re.findall(r"(?ms)^```mlir\n(.*?)^```$", (ROOT / "docs" / page).read_text())


@pytest.mark.parametrize("page, dialect", [("simt.md", simt.Simt), ("host.md", host.Host)])
def test_the_reference_shows_each_op_in_valid_ir(page, dialect):
    shown = {op.name for text in read_examples(page) for op in mlir.parse(text).walk()}
    assert {op.name for op in dialect.operations} <= shown


def test_the_reference_lists_the_upstream_ops():
    text = (ROOT / "docs/simt.md").read_text()
    assert [name for name in arithmetic.OPS if f"`{name.partition('.')[2]}`" not in text] == []


def test_the_first_kernel_of_the_reference_runs():
    x = np.arange(250, dtype=np.float32)
    program = mixr.compile(read_examples("simt.md")[0], "sm_80", simulate=True)
    np.testing.assert_array_equal(program(x)[0], 2 * x)


def test_a_simulated_store_to_a_read_only_input_names_its_line():
    text = read_examples("simt.md")[0].replace("%twice, %y", "%twice, %x")
    with pytest.raises(
        mixr.Error, match=r":14:3: .*simt.store writes to an input that is read-only"
    ):
        mixr.compile(text, "sm_80", simulate=True)(np.frombuffer(bytes(1000), np.float32))


def test_the_tma_kernel_of_the_reference_runs():
    (kernel,) = mlir.parse(read_examples("simt.md")[-1]).ops
    x, y = np.ones(4096, np.float16), np.zeros(4096, np.float16)
    maps = [simulator.BoundTensorMap((64, 64), (64,), (64, 64), elements=each) for each in (x, y)]
    simulator.simulate(kernel, 1, maps)
    assert (y[:1024] == 16).all() and (y[1024:] == 1).all()


def test_the_harness_of_the_reference_runs():
    assert pipe("mixr-runner --arch cpu", read_examples("host.md")[-1]).startswith("[1 1 1]\n")


@pytest.mark.quick(2)
@pytest.mark.parametrize("name, target", NESTS)
def test_the_nests_that_lit_pins_give_the_right_values(name, target):
    check((ROOT / "tests/filecheck/lowering" / name).read_text(), Device(target, simulate=True))


def read_scheduled(name):
    return gzip.decompress((SCHEDULED / name).read_bytes()).decode()


def emit_llvm(text, name):
    program = mixr.compile(text, name.split(".")[1], simulate=True)
    return [kernel._llvm for kernel in program.kernels]


@pytest.mark.few(16)
@pytest.mark.skipif(not UPSTREAM_OPT, reason="needs MLIR's mlir-opt")
@pytest.mark.quick(2)
@pytest.mark.parametrize("flags", [[], ["--mlir-print-op-generic"]], ids=["custom", "generic"])
@pytest.mark.parametrize("name", sorted(path.name for path in SCHEDULED.iterdir()))
def test_the_generic_form_passes_through_upstream(name, flags):
    text = read_scheduled(name)
    generic = mlir.text_of(mlir.parse(text), generic=True)
    command = [UPSTREAM_OPT, "--allow-unregistered-dialect", *flags]
    done = subprocess.run(command, input=generic, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:1000]
    assert emit_llvm(done.stdout, name) == emit_llvm(text, name)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "name", ["cubic_resize.cpu", "gemm.sm_90a", "causal_attention.gfx942", "reduced_gemm.sm_80"]
)
def test_cse_and_canonicalize_keep_the_values(name):
    graph, target = name.split(".")
    text = pipe("mixr-opt --canonicalize --cse", read_scheduled(f"{name}.mlir.gz"))
    source = (SCHEDULED.parent / f"graphs/{graph}.mlir").read_text()
    check(text, Device(target, simulate=target != "cpu"), graph=source)


def make_program(target, body):
    """Wrap ops that compute `%y` from `%x`, which are both four i32."""
    shaped, flat, is_gpu = "!migraphx.shaped<4xi32, 1>", "memref<4xi32>", target != "cpu"
    return f"""
    func.func private @k(%in: {flat}, %out: {flat}) attributes
        {{mixr.target = "{target}", simt.threads = {32 if is_gpu else 1}, simt.scratch_bytes = 0}} {{
      %c0 = arith.constant 0 : i32
      %x = simt.load %in, %c0 {{offsets = [0]}} : {flat}, i32 -> vector<4xi32>
      {body}
      simt.store %y, %out, %c0 {{offsets = [0]}} : vector<4xi32>, {flat}, i32
      return
    }}
    func.func @f(%x: {shaped}) -> {shaped} attributes {{mixr.target = "{target}"}} {{
      %in = host.buffer %x : {shaped} -> {flat}
      %out = host.alloc -> {flat}
      host.launch %in, %out {{blocks = 1, kernel = @k}} : {flat}, {flat}
      %y = host.result %out : {flat} -> {shaped}
      return %y : {shaped}
    }}"""


BITS = "%b = arith.trunci %x : vector<4xi32> to vector<4xi1>\n"
WIDEN = "\n%y = arith.extui %r : vector<4xi1> to vector<4xi32>"
FLOATS = """%f = arith.sitofp %x : vector<4xi32> to vector<4xf32>
%g = arith.constant dense<[1.0, 0x7FC00000, 0.0, 9.0]> : vector<4xf32>\n"""
BY_HAND = {
    "two sources": (
        """%t = arith.constant dense<[10, 20]> : vector<2xi32>
        %y = vector.shuffle %x, %t [5, 0, 4, 3] : vector<4xi32>, vector<2xi32>""",
        [20, 1, 10, 4],
    ),
    "one condition": (
        """%p = arith.cmpi ne, %c0, %c0 : i32
        %t = arith.constant dense<7> : vector<4xi32>
        %y = arith.select %p, %x, %t : vector<4xi32>""",
        [7, 7, 7, 7],
    ),
    "sign of i1": (BITS + "%y = arith.extsi %b : vector<4xi1> to vector<4xi32>", [-1, 0, -1, 0]),
    "sum of i1": (BITS + "%r = arith.addi %b, %b : vector<4xi1>" + WIDEN, [0, 0, 0, 0]),
    "equal vectors": ("%r = arith.cmpi sle, %x, %x : vector<4xi32>" + WIDEN, [1, 1, 1, 1]),
    "uno": (FLOATS + "%r = arith.cmpf uno, %f, %g : vector<4xf32>" + WIDEN, [0, 1, 0, 0]),
    "one": (FLOATS + "%r = arith.cmpf one, %f, %g : vector<4xf32>" + WIDEN, [0, 0, 1, 1]),
    "ult": (FLOATS + "%r = arith.cmpf ult, %f, %g : vector<4xf32>" + WIDEN, [0, 1, 0, 1]),
}


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("case", BY_HAND)
def test_upstream_ops_mean_what_they_do_upstream(case, target):
    body, expected = BY_HAND[case]
    for text in (given := make_program(target, body)), pipe("mixr-opt --canonicalize", given):
        program = mixr.compile(text, target, simulate=target != "cpu")
        assert program(np.array([1, 2, 3, 4], np.int32))[0].tolist() == expected
    assert program.kernels[0].binary


def test_a_pattern_for_xdsls_class_matches_the_op():
    stock = {op.name: op for op in arith.Arith.operations}
    assert all(issubclass(op, stock[op.name]) for op in arithmetic.Arith.operations)
