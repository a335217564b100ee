"""A plug-in's ops fuse, run, verify, reduce and save, and a wrong decomposition never passes."""

import re

import numpy as np
import pytest
import zoo_plugin
from commands import pipe, refusal, run
from nets import Net
from onnx import helper
from programs import ROOT, Graph, check

import mixr
import mixr.extend
from mixr import plugins
from mixr.dialects.migraphx import shaped
from mixr.frontend.mlir.context import make_context

DEMO = ROOT / "examples/plugin/demo.py"
LAYER = ROOT / "tests/e2e/plugin_layer.mlir"
SHAPE = 24, 40


@pytest.fixture
def loaded():
    with plugins.unload_on_exit():
        mixr.load_plugin(DEMO)
        mixr.load_plugin(zoo_plugin.__file__)
        yield


def add_op(g, name, *operands, **attributes):
    op = make_context().get_op(name).build_inferred(operands, shaped(operands[0]), **attributes)
    g.block.add_op(op)
    return op.result


def zoo_program(kind, dtype, after_product=False):
    g, meaning = Graph(), zoo_plugin.CASES[kind][0]

    def make_operand():
        if not after_product:
            return g.argument(SHAPE, dtype)
        product = g.dot(g.argument((SHAPE[0], 32), dtype), g.argument((32, SHAPE[1]), dtype))
        return g.mul(product, g.full(0.2, product))

    operands = [make_operand() for _ in range(meaning.__code__.co_argcount)]
    return g.text(add_op(g, f"zoo.{kind}", *operands))


def write_edited_demo(folder, old, new):
    assert old in (source := DEMO.read_text())
    (path := folder / "edited.py").write_text(source.replace(old, new))
    return path


@pytest.fixture
def wrong_demo(tmp_path):
    return write_edited_demo(tmp_path, "log1p()) / beta", "log1p()) * beta")


def test_ops_fuse_into_the_loads_and_the_epilogue_of_a_gemm(loaded, device):
    check(LAYER.read_text(), device, kernels=1)


def test_the_example_has_the_values_of_its_formulas(loaded):
    g = Graph()
    x = g.argument((3, 7), "f32")
    results = [
        add_op(g, "demo.softplus", x, beta=2.0),
        add_op(g, "demo.roll", x, shift=-9),
        add_op(g, "demo.logsumexp", x),
    ]
    x = np.random.default_rng(0).normal(size=(3, 7)).astype(np.float32)
    softplus, rolled, total = mixr.compile(g.text(*results), "cpu")(x)
    np.testing.assert_allclose(softplus, np.log(1 + np.exp(2.0 * x.astype(float))) / 2, 1e-6)
    np.testing.assert_equal(rolled, x[:, [2, 3, 4, 5, 6, 0, 1]])
    np.testing.assert_allclose(total, np.log(np.exp(x.astype(float)).sum(1)), 1e-6)


def test_a_reduction_is_one_kernel(loaded, device):
    g = Graph()
    check(g.text(add_op(g, "demo.logsumexp", g.argument((5, 3, 70)))), device, kernels=1)


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", ["attention", "shuffle"])
def test_a_decomposition_fuses_as_its_ops_would(kind, loaded, device):
    check(zoo_program(kind, "f16", after_product=kind == "shuffle"), device, kernels=1)


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", ["flip", "upsample"])
def test_an_index_map_is_read_by_both_operands_of_a_gemm(kind, loaded, device):
    g = Graph()
    a, b = (add_op(g, f"zoo.{kind}", g.argument(SHAPE)) for _ in range(2))
    check(g.text(g.dot(a, g.swap(b))), device, kernels=1)


@pytest.mark.quick(6)
@pytest.mark.parametrize("dtype, after_product", [("f32", False), ("f16", True)])
@pytest.mark.parametrize("kind", zoo_plugin.RIGHT)
def test_a_right_decomposition_passes(kind, dtype, after_product, loaded):
    report = mixr.verify(zoo_program(kind, dtype, after_product), target="cpu")
    assert report.verdict == "PASS", report


@pytest.mark.quick(6)
@pytest.mark.parametrize("kind", zoo_plugin.WRONG)
def test_a_wrong_decomposition_fails_and_is_named(kind, loaded):
    report = mixr.verify(zoo_program(kind, "f32"), target="cpu")
    assert report.verdict == "FAIL" and f"the decomposition of zoo.{kind} at " in str(report)


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", ["slope", "tanh_gelu", "cancels", "by_half", "unbounded"])
def test_the_errors_of_a_product_hide_no_small_fault_after_it(kind, loaded):
    assert mixr.verify(zoo_program(kind, "f32", after_product=True), target="cpu").verdict == "FAIL"


def test_a_narrow_sigmoid_has_no_more_room_than_mixr_needs(loaded):
    for kind, verdict in ("silu", "PASS"), ("steep_silu", "FAIL"):
        g = Graph()
        text = g.text(add_op(g, f"zoo.{kind}", g.argument((4, 50), "bf16")))
        assert mixr.verify(text, target="cpu").verdict == verdict


def test_a_step_that_overflows_f16_is_named(loaded):
    report = mixr.verify(zoo_program("norm", "f16", after_product=True), target="cpu")
    assert report.verdict == "FAIL" and re.search("zoo.norm at .* overflows f16", str(report))


def test_a_compiled_program_is_checked_against_the_meaning(loaded):
    assert mixr.verify(mixr.compile(zoo_program("slope", "f32"), "cpu")).verdict == "FAIL"


@pytest.mark.quick(1)
@pytest.mark.parametrize("passes", ["decompose", "fuse", "fuse,schedule{target=cpu}"])
def test_lowered_ir_is_checked_against_the_meaning(passes, wrong_demo):
    for plugin, verdict in (DEMO, "PASS"), (wrong_demo, "FAIL"):
        lowered = pipe(f"mixr-opt --load {plugin} {LAYER} -p 'keep-reference,{passes}'")
        assert verdict in run(f"mixr verify --target cpu --load {plugin} -", lowered).out


@pytest.mark.slow
def test_a_failure_reduces_to_the_op(wrong_demo, tmp_path):
    small = tmp_path / "small.mlir"
    assert run(f"mixr verify --target cpu --load {wrong_demo} {LAYER} --reduce {small}").status == 1
    assert re.findall(r"= ([a-z]+\.\w+)", small.read_text()) == ["demo.softplus"]


def test_an_op_that_is_no_plugin_op_is_refused_where_it_stands(tmp_path):
    plugin = write_edited_demo(tmp_path, "RollOp(PluginOp)", "RollOp(PlainOp)")
    plain = "from xdsl.irdl import IRDLOperation, result_def\nclass PlainOp(IRDLOperation):\n"
    plugin.write_text(f"{plain}    result = result_def()\n{plugin.read_text()}")
    generic = pipe(f"mixr-opt --load {DEMO} {LAYER} --mlir-print-op-generic")
    error = refusal(f"mixr run --target cpu --load {plugin} -", generic)
    assert re.search(r"<stdin>:\d+:\d+: error: demo.roll cannot be part of a kernel", error)


def test_a_saved_program_needs_no_plugin(tmp_path):
    saved = tmp_path / "layer.mixr"
    pipe(f"mixr compile --target cpu --load {DEMO} {LAYER} -o {saved}")
    assert not plugins.loaded_files()
    x, w = np.eye(64, 96, dtype=np.float16), np.ones((96, 128), np.float16)
    np.testing.assert_allclose(mixr.load(saved)(x, w)[0], 2 * np.log(1 + np.exp(0.5)), 1e-3)
    report = mixr.verify(mixr.load(saved))
    assert report.passed and "only the decomposition of demo.roll, demo.softplus" in str(report)


def test_a_saved_gpu_program_is_simulated_with_no_plugin(tmp_path):
    saved = tmp_path / "layer.mixr"
    pipe(f"mixr compile --target sm_80 --load {DEMO} {LAYER} -o {saved}")
    x, w = np.eye(64, 96, dtype=np.float16), np.ones((96, 128), np.float16)
    (y,) = mixr.load(saved, simulate=True)(x, w)
    np.testing.assert_allclose(y, 2 * np.log(1 + np.exp(0.5)), 1e-3)


def test_a_saved_program_is_checked_against_the_meaning_if_the_plugin_is_there(
    wrong_demo, tmp_path
):
    saved = tmp_path / "layer.mixr"
    pipe(f"mixr compile --target cpu --load {wrong_demo} {LAYER} -o {saved}")
    assert "FAIL" in run(f"mixr verify --load {wrong_demo} {saved}").out


def make_model(**attributes):
    net = Net()
    product = net.MatMul(net.input("x", (9, 32)), weights := net.weight(32, 16))
    model = net.model(net.Softplus(product, domain="com.example", **attributes))
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    return model, weights


def test_a_custom_onnx_operator_is_imported(loaded):
    model, weights = make_model(beta=3.0)
    program, x = mixr.compile(model, "cpu"), np.ones((9, 32), np.float32)
    assert len(program.kernels) == 1
    expected = np.log(1 + np.exp(3 * (x.astype(float) @ weights))) / 3
    np.testing.assert_allclose(program(x)[0], expected, 1e-4)
    for precision in None, "fp16":
        report = mixr.verify(model, target="cpu", precision=precision)
        assert report.passed, report


def test_a_custom_onnx_operator_needs_its_attributes(loaded):
    with pytest.raises(mixr.Error, match="Softplus node .*demo.softplus.*'beta'"):
        mixr.compile(make_model()[0], "cpu")


def test_a_custom_onnx_operator_needs_its_plugin():
    with pytest.raises(mixr.Error, match="not supported: com.example.Softplus"):
        mixr.compile(make_model(beta=3.0)[0], "cpu")


MEANING = "return np.logaddexp(0, beta * x) / beta"
LOWERING = "return (scaled.relu() + (-abs(scaled)).exp().log1p()) / beta"


@pytest.mark.quick(6)
@pytest.mark.parametrize(
    "old, new, message",
    [
        ("def evaluate", "def other", "cannot be evaluated: its class has no method evaluate"),
        ("def decompose", "def other", "cannot be decomposed: its class has no method decompose"),
        ("def infer", "def other", "demo.roll has no shape rule"),
        ("return Shaped.of(x.shape, x.dtype)", "return x.shape", "returns no Shaped"),
        (MEANING, "return x[0]", r"gives the shape \[128\], but the op's result is 64x128xf16"),
        (MEANING, "pass", "must return an array of numbers"),
        (MEANING, "x *= 2", r"ValueError: .*read-only \(.*edited.py:\d+\)"),
        (LOWERING, "pass", "must return a TracedTensor, not NoneType"),
        (LOWERING, "return x.convert('f32')", "gives 64x128xf32, but the op's result is"),
        (LOWERING, "return x.convert('float')", "'float' is not an element type"),
        (LOWERING, "return x.convert('si8') * 0.5", "si8 cannot hold 0.5"),
        (LOWERING, "return x + x.transpose(1, 0)", r"cannot broadcast .*\(.*edited.py:\d+\)"),
        (LOWERING, "return x if x > 0 else -x", "use condition.where"),
        (LOWERING, "return x.softplus()", "'softplus' is neither a method"),
        (LOWERING, "return x.softmax()", "migraphx.softmax: .*'axis'"),
        (LOWERING, "return x.reindex(x.shape, lambda i, j: (i + 1, j))", "positions 1 to 64"),
        (LOWERING, "return x.apply(SoftplusOp, beta=1.0)", "the decomposition of demo.softplus"),
    ],
)
def test_a_mistake_is_reported_at_the_op(old, new, message, tmp_path):
    plugin = write_edited_demo(tmp_path, old, new)
    error = refusal(f"mixr verify --target cpu --load {plugin} {LAYER}")
    assert re.search(rf"layer.mlir:\d+:\d+: error: .*{message}", error), error


def test_the_public_names_are_those_of_the_manual():
    manual = (ROOT / "docs/extending.md").read_text()
    members = [name for name in dir(mixr.extend.TracedTensor) if not name.startswith("_")]
    assert mixr.extend.__all__ == (
        ["ElementwisePluginOp", "OnnxOperator", "PluginOp", "Shaped", "TracedTensor", "replace_op"]
    )
    assert [name for name in mixr.extend.__all__ if f"`{name}" not in manual] == []
    assert [name for name in members if f"x.{name}" not in manual] == []
