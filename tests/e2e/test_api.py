"""`mixr.compile` and the program that it gives."""

import numpy as np
import pytest
from programs import ROOT, Graph

import mixr
from mixr import targets
from mixr.backends import codegen
from mixr.runtime.gpu import find_card

TEXT = """
func.func @f(%x: !migraphx.shaped<2x3xf32, 1x2>, %y: !migraphx.shaped<2x3xf32, 0x1>)
    -> (!migraphx.shaped<2x3xf32, 3x1>, !migraphx.shaped<2x3xf32, 1x2>) {
  %0 = migraphx.add %x, %y : <2x3xf32, 1x2>, <2x3xf32, 0x1> -> <2x3xf32, 3x1>
  %1 = migraphx.sub %x, %y : <2x3xf32, 1x2>, <2x3xf32, 0x1> -> <2x3xf32, 1x2>
  return %0, %1 : !migraphx.shaped<2x3xf32, 3x1>, !migraphx.shaped<2x3xf32, 1x2>
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = np.broadcast_to(np.array([10, 20, 30], np.float32), (2, 3))


@pytest.fixture(scope="module")
def program():
    return mixr.compile(TEXT, "cpu")


def test_arrays_are_logical_whatever_their_strides(device):
    program = device.compile(TEXT)
    for x in X, np.asfortranarray(X), X[::-1, ::-1], np.repeat(X, 2, 1)[:, ::2]:
        for y in Y, Y.copy():
            total, difference = program(x, y)
            assert (total == x + y).all() and (difference == x - y).all()


def test_a_later_call_leaves_earlier_results_alone(device):
    program = device.compile(TEXT)
    first = program(X, Y)[0]
    program(-X, Y)
    assert (first == X + Y).all()


def test_run_goes_by_name(program):
    results = program.run({"y": Y, "x": X})
    assert list(results) == ["output0", "output1"] and (results["output1"] == X - Y).all()


def test_twelve_arguments_bind_by_position_and_by_name():
    g = Graph()
    first, *others = (g.argument([1], "f32") for _ in range(12))
    for i, x in enumerate(others, 1):
        first = g.add(first, g.mul(x, g.full(i, x)))
    program, arrays = mixr.compile(g.text(first), "cpu"), np.arange(12, dtype="f4")[:, None]
    by_name = program.run(dict(sorted(zip(program.input_names, arrays))))
    assert program(*arrays)[0] == by_name["output0"] == 506


def test_a_source_is_a_path_or_text_and_a_function_is_picked_by_name(tmp_path):
    path = tmp_path / "two functions.mlir"
    path.write_text(TEXT + TEXT.replace("@f", "@g").replace("add", "mul"))
    for source in path, str(path), path.read_text():
        assert (mixr.compile(source, "cpu", function="g")(X, Y)[0] == X * Y).all()
    with pytest.raises(mixr.Error, match="@f, @g"):
        mixr.compile(path, "cpu")


def test_a_named_chip_compiles_without_that_chip():
    program = mixr.compile(ROOT / "examples" / "attention.mlir", "sm_90a")
    (kernel,) = program.kernels
    assert f".entry {kernel.name}" in kernel.assembly and "wgmma.mma_async" in kernel.assembly
    assert isinstance(kernel.binary, bytes) and program.workspace_bytes == 0


def test_a_host_kernel_has_a_listing(program):
    (kernel,) = program.kernels
    assert kernel.name in kernel.assembly and kernel.name.encode() in kernel.binary


@pytest.mark.skipif(any(map(find_card, targets.GPUS.values())), reason="a GPU is present")
def test_without_a_gpu_nothing_is_simulated_unasked():
    assert mixr.compile(TEXT).target == "cpu"
    with pytest.raises(mixr.Error, match="needs an NVIDIA GPU"):
        mixr.compile(TEXT, "cuda")
    with pytest.raises(mixr.Error, match="needs an AMD GPU.*use cpu.*sm_80, sm_90a, gfx908"):
        mixr.compile(TEXT, "hip")
    with pytest.raises(mixr.Error, match="simulate=True"):
        mixr.compile(TEXT, "sm_90a")(X, Y)


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda p: p(X), "has 2 inputs"),
        (lambda p: p(X.T, Y), r"x must be float32 with shape \(2, 3\), but .* \(3, 2\)"),
        (lambda p: p(X.astype("f8"), Y), "but is float64"),
        (lambda p: p(X, None), "argument y"),
        (lambda p: p(X, [[1], [2, 3]]), "argument y"),
        (lambda p: p(X, X), "share their memory"),
        (lambda p: p.run({"x": X, "z": Y}), "'z' is unknown and 'y' is missing"),
        (lambda p: p.run([X, Y]), "dict"),
        (lambda p: p.launch([X, Y], [X, X]), "device tensors"),
        (lambda p: mixr.compile(TEXT, "tpu"), "no back end for the target 'tpu'"),
        (
            lambda p: mixr.compile(TEXT, "gfx803"),
            "use one of auto, cpu, cuda, hip, sm_75, .*gfx942",
        ),
        (lambda p: mixr.compile(TEXT, "cpu", function="h"), "no function @h"),
        (lambda p: mixr.compile("absent.mlir", "cpu"), "absent.mlir: error: cannot read"),
        (lambda p: mixr.compile(7, "cpu"), "a source is"),
    ],
)
def test_misuse_is_a_mixr_error(program, misuse, message):
    with pytest.raises(mixr.Error, match=message):
        misuse(program)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_simulated_program_runs_llvm_only_for_its_code(target, monkeypatch, tmp_path):
    (compiled,) = mixr.compile(ROOT / "examples/reshape.mlir", target).kernels
    with monkeypatch.context() as patch:
        patch.setattr("mixr.compiler.lowering.defer_kernels", codegen.defer_kernels)
        patch.setattr(codegen, "run_llvm", None)
        patch.setattr("mixr.backends.machine_code.run_llvm", None)
        program = mixr.compile(ROOT / "examples/reshape.mlir", target, simulate=True)
        assert mixr.verify(program)
    program.save(tmp_path / "saved.mixr")
    for (kernel,) in program.kernels, mixr.load(tmp_path / "saved.mixr").kernels:
        assert (kernel.binary, kernel.assembly) == (compiled.binary, compiled.assembly)
