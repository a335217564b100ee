"""`mixr verify` and `mixr.verify`: bounds, what a failure says, a user's results, and reduction."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal, run
from mutations import attention, biased_product, lowered, two_layers
from nets import Net, converted_bert
from programs import Graph

import mixr
from mixr.dialects.migraphx import TanhOp
from mixr.dtypes import f32
from mixr.verification import kernel_isolation
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXR_CACHE", "")


def verified(flags, text="", status=None):
    outcome = run(f"mixr verify {flags} --json", text)
    report = json.loads(outcome.out)
    assert outcome.status == {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}[report["verdict"]], report
    assert report["passed"] == (outcome.status == 0) and status in (None, outcome.status), report
    return report["functions"][0]


def product(k, dtype="f32"):
    g = Graph()
    return g.text(g.dot(g.argument((24, k), dtype), g.argument((k, 24), dtype)))


def bounds(text, target="cpu"):
    return verified(f"- --target {target} --simulate", text, 0)["outputs"][0]["bounds"]


# ---- Bounds


def test_the_bound_follows_from_the_type_the_length_and_the_target():
    short, long = bounds(product(16)), bounds(product(4096))
    assert short["rms"] < long["rms"] / 8 < 1e-6 and "4096 terms" in long["basis"]
    assert long["rms"] < bounds(product(16, "f16"))["rms"] < bounds(product(16, "bf16"))["rms"]
    deep = product(2048, "f16")
    assert bounds(deep, "gfx90a")["atol"] < bounds(deep, "gfx1100")["atol"]
    assert re.search(
        r"bounds: rms \S+, atol \S+, rtol \S+\)", pipe("mixr verify - --target cpu", deep)
    )


def test_a_copy_must_be_exact():
    g = Graph()
    text, x = g.text(g.swap(g.argument((3, 4), f32))), np.ones((3, 4), "f4")
    assert not mixr.verify(text, [x], target="cpu", expected=[np.nextafter(x.T, 2)])
    assert mixr.verify(text, [x], target="cpu", expected=[x.T])


def test_absolute_and_relative_bounds_cannot_take_each_others_place():
    """A test once gave them by position, the wrong way round, and its bound failed on gfx1100."""
    g = Graph()
    text, x = g.text(g.neg(g.argument([64], f32))), np.linspace(100, 900, 64, dtype="f4")

    def passes(target="cpu", **given):
        return mixr.verify(
            text, [x], target=target, simulate=True, expected=[-x * 1.002], **given
        ).passed

    with pytest.raises(TypeError):
        mixr.verify(text, [x], 1e-5, 3e-3)
    assert passes(atol=1e-5, rtol=3e-3) and not passes(atol=3e-3, rtol=1e-5)
    per_chip = {"default": 1e-3, "gfx1100": 3e-3}
    assert passes("gfx1100", rtol=per_chip) and not passes("gfx942", rtol=per_chip)


@pytest.mark.slow
def test_a_derived_bound_holds_on_each_chip_where_a_fixed_one_does_not():
    g = Graph()
    x = g.argument((32, 4096), "f16"), g.argument((4096, 32), "f16")
    text = g.text(g.dot(*x, dtype=f32))
    errors = {
        chip: verified(f"- --target {chip} --simulate", text, 0)["outputs"][0]["rms"]
        for chip in ("gfx90a", "gfx942", "gfx1100")
    }
    low, high = min(errors, key=errors.get), max(errors, key=errors.get)
    between = (errors[low] + errors[high]) / 2
    verified(f"- --target {low} --simulate --rms {between}", text, 0)
    verified(f"- --target {high} --simulate --rms {between}", text, 1)
    verified(f"- --target {high} --simulate --rms {between},{high}={2 * errors[high]}", text, 0)


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--atol -1", "not negative"),
        ("--rms nan", "finite"),
        ("--rtol gfx9000=1", "no back end"),
        ("--atol tight", "not of the form"),
        ("--against tpu", "no back end"),
        ("--against onnxruntime", "only .onnx"),
        ("--reduce out.txt", ".mlir file"),
        ("--reduce g.mlir", "is an input"),
        ("--expected absent.npz", "cannot read"),
        ("--expected small.npy", "must be float32 with shape (24, 24)"),
    ],
)
def test_bad_flags_are_refused(flags, complaint):
    Path("g.mlir").write_text(product(8))
    np.save("small.npy", np.ones(3))
    assert complaint in refusal(f"mixr verify g.mlir --target cpu {flags}")


@pytest.mark.quick(10)
@pytest.mark.parametrize(
    "reference, theirs, passes",
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], False),
        ([np.nan, 1, 1], [1, 1, 1], False),
        ([1, 1, 1], [np.nan, 1, 1], False),
        ([np.inf, 1, 1], [-np.inf, 1, 1], False),
        ([0, 0, 0], [0, -0.0, 0], True),
        ([0, 0, 0], [0, 1e-20, 0], False),
    ],
)
@pytest.mark.parametrize("given", [{}, {"rms": 0.1}, {"rtol": 0.1}])
def test_nan_infinity_and_zero(reference, theirs, passes, given):
    g = Graph()
    text = g.text(g.add(g.argument([3], f32), g.argument([3], f32)))
    inputs = [np.float32(reference), np.zeros(3, "f4")]
    report = mixr.verify(text, inputs, target="cpu", expected=[np.float32(theirs)], **given)
    assert report.passed == passes


def test_a_sum_that_cancels_to_zero_may_be_off_by_its_rounding_and_no_more():
    x = np.random.default_rng(0).standard_normal((24, 150)).astype("f4")
    inputs = [np.concatenate([x, x], 1), np.concatenate([x.T, -x.T])]
    report = mixr.verify(product(300), inputs, target="cpu")
    assert report.passed and report.as_dict()["outputs"][0]["largest"] > 0
    assert not mixr.verify(product(300), inputs, target="cpu", expected=[np.full((24, 24), 0.01)])


def test_inputs_are_scaled_until_a_softmax_is_not_flat():
    g = Graph()
    x = g.argument((8, 64), "f16")
    text = g.text(g.softmax(g.mul(x, g.full(1e-3, x)), axis=1))
    assert "scaled up" in verified("- --target cpu", text, 0)["notes"][0]
    flat = mixr.verify(text, [np.ones((8, 64), "f2")], target="cpu")
    assert "nearly flat" in str(flat)


def test_generated_inputs_keep_roots_divisors_and_indices_in_range():
    g = Graph()
    y = g.div(
        g.sqrt(g.argument((50, 9), f32)), g.log(g.add(*(g.argument((50, 9), f32) for _ in "ab")))
    )
    text = g.text(g.gather(y, g.argument([400], "i32"), axis=0))
    pipe("mixr run - --target cpu --outputs y.npy", text)
    assert np.isfinite(y := np.load("y.npy")).all() and len(np.unique(y, axis=0)) == 50
    verified("- --target cpu --expected y.npy", text, 0)


# ---- What a failure says


@pytest.mark.parametrize(
    "region, change, words",
    [
        (
            np.s_[1, 2, 16:32, 32:48],
            1.0,
            "one tile: one batch, 1 (axis 0), one head, 2 (axis 1), rows 16 to 31",
        ),
        (np.s_[:, :, -5:], np.nan, "the last 5 rows, from 35 (axis 2); they are NaN"),
        (np.s_[:, 1], 2.0, "one head, 1 (axis 1); they are off by 2"),
        (np.s_[..., 3::8], 1.0, "columns 3 of every 8"),
        (np.s_[0, 0, 7, 9], 1.0, "one element"),
        (np.s_[...], np.arange(1, 65), "everywhere; the error depends only on axis 3"),
    ],
)
def test_the_pattern_of_a_failure(region, change, words):
    g, x = Graph(), np.random.default_rng(0).standard_normal((2, 3, 40, 64)).astype("f4")
    text, theirs = g.text(g.abs(g.argument(x.shape, f32))), np.abs(x)
    theirs[region] += change
    report = mixr.verify(text, [x], target="cpu", expected=[theirs])
    (entry,) = report.as_dict()["expected"]["outputs"]
    at = tuple(entry["worst"]["index"])
    assert words in str(report) and entry["off"] == theirs[region].size
    np.testing.assert_equal(
        [entry["worst"][k] for k in ("actual", "reference")], [theirs[at], abs(x[at])]
    )


@pytest.fixture
def broken_tanh(monkeypatch):
    """A fault of the compiler itself."""
    monkeypatch.setattr(TanhOp, "lower_float", lambda op, x, fastmath: x)


def layers():
    net = Net()
    x = net.input("x", (12, 264))
    for activation in "Relu", "Sigmoid", "Tanh", "Relu":
        x = getattr(net, activation)(net.Add(net.MatMul(x, net.weight(264, 264)), net.weight(264)))
    onnx.save(model := net.model(net.Softmax(x)), "layers.onnx")
    return [node.name for node in model.graph.node]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["auto", "gfx942"])
def test_the_first_wrong_kernel_of_a_model_is_named_and_reduced(broken_tanh, target):
    names = layers()
    report = verified(f"layers.onnx --target {target} --reduce small.mlir", status=1)
    kernel = report["first_wrong_kernel"]
    assert kernel["number"] == 3 and kernel["place"] == f"layers.onnx: MatMul node '{names[6]}'"
    assert f"layers.onnx: Tanh node '{names[8]}'" in kernel["places"]

    text = Path("small.mlir").read_text()
    assert re.findall(r"migraphx\.(?!shaped)\w+", text) == ["migraphx.tanh"]
    assert np.load("small.npz")["arg0"].size == 1
    assert text.startswith(f"// {report['reduced']['command']}\n")
    assert "FAIL" in run(report["reduced"]["command"]).out


def test_a_kernel_that_writes_over_its_input_cannot_spoil_the_reference():
    g, x = Graph(), np.arange(64, dtype="f4")
    text = lowered(g.text(g.neg(g.argument([64], f32))), "full", "cpu")
    swapped = re.sub(r"(host\.launch) (%\w+), (%\w+)", r"\1 \3, \2", text)
    assert not mixr.verify(swapped, [x], target="cpu") and (x == np.arange(64)).all()


def test_a_saved_program_names_its_wrong_kernel(broken_tanh):
    layers()
    pipe("mixr compile layers.onnx --target cpu")
    assert verified("layers.mixr", status=1)["first_wrong_kernel"]["number"] == 3


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "stage, target", [("highlevel", "cpu"), ("full", "cpu"), ("full", "sm_90a")]
)
def test_a_fault_in_lowered_ir_is_reduced_to_its_kernel(stage, target):
    text = lowered(two_layers("f16").replace("6.000000e-02", "7.0e-02", 1), stage, target)
    last = list(re.finditer(r"arith\.constant (0\.0[56]\d*|[56]\.\d+e-02)", text))[-1]
    Path("bad.mlir").write_text(text[: last.start(1)] + "0.0625" + text[last.end(1) :])
    report = verified(f"bad.mlir --target {target} --simulate --reduce small.mlir", status=1)
    kernel = report["first_wrong_kernel"]
    line = int(kernel["place"].split(":")[1])
    assert "migraphx.dot" in text.splitlines()[line - 1]
    assert Path("small.mlir").read_text().count("migraphx.dot") == 1
    again = run(report["reduced"]["command"])
    assert again.status == 1 and "1 kernel for" in again.out and "FAIL" in again.out


def test_errors_that_only_pile_up_blame_no_kernel():
    g = Graph()
    x = g.argument((40, 300), f32)
    for _ in range(9):
        x = g.dot(x, g.argument((300, 300), f32))
    error = verified("- --target cpu", text := g.text(x), 0)["outputs"][0]["rms"]
    report = verified(f"- --target cpu --rms {0.7 * error}", text, 1)
    assert report["first_wrong_kernel"] is None and "pile up" in report["notes"][0]


@pytest.mark.slow
def test_a_bound_that_had_to_widen_hides_no_wrong_kernel():
    g = Graph()
    x = g.add(g.dot(g.argument((40, 300), f32), g.argument((300, 300), f32)), g.literal(0.25, f32))
    y = g.dot(g.sin(g.mul(x, g.full(3e6, x))), g.argument((300, 300), f32))
    first = g.dot(x, g.argument((300, 300), f32))
    text = g.text(g.add(y, g.mul(first, g.full(1e-6, first))))
    assert "right by itself" in verified("- --target cpu", text, 3)["notes"][-1]
    broken = lowered(text, "highlevel", "cpu").replace("arith.constant 2.5", "arith.constant 3.5")
    report = verified("- --target cpu", broken, 1)
    assert report["outputs"][0]["verdict"] == "INCONCLUSIVE"
    assert report["first_wrong_kernel"]["number"] == 1


def reduced_product():
    g = Graph()
    y = g.dot(g.argument((64, 40), f32), g.argument((40, 48), f32))
    return g.text(g.reduce_sum(g.abs(y), axes=[0]), g.argument([5], f32))


@pytest.mark.quick(1)
@pytest.mark.parametrize("source", [lambda: converted_bert(64), reduced_product])
def test_no_kernel_of_a_right_program_is_blamed(source, device):
    given = source()
    shapes = None if isinstance(given, str) else {"unique_ids:0": (1,)}
    subject = ProgramUnderTest.from_program(program := device.compile(given, shapes=shapes))
    trial = ReferenceRun.for_program(
        program, subject.function, subject.complete_inputs({}, 0, False)[0]
    )
    assert kernel_isolation.can_isolate_kernels(program, trial.fusion_report)
    parts = list(kernel_isolation.check_kernels(program, trial))
    assert all(part.passed for part in parts)
    assert {group.number for part in parts for group in part.groups} == set(
        range(len(program.kernels))
    )


def test_the_first_fp16_overflow_between_kernels_is_named():
    g = Graph()
    x = g.dot(g.argument((20, 300)), g.argument((300, 300)))
    text = g.text(g.dot(g.mul(x, g.full(100, x)), g.argument((300, 300))))
    sizes = ((20, 300), 2), ((300, 300), 2), ((300, 300), 1e-4)
    np.savez("in.npz", *(np.full(shape, value, "f2") for shape, value in sizes))
    report = verified("- --target cpu --inputs in.npz", text, 1)
    line = int(report["first_overflow"]["place"].split(":")[1])
    assert "migraphx.mul" in text.splitlines()[line - 1]
    assert report["first_overflow"]["largest"] == 120000 and report["first_wrong_kernel"] is None


# ---- A user's results, and second opinions


def twelve_arguments():
    g = Graph()
    total, *others = (g.argument((4, 5), f32) for _ in range(12))
    for i, x in enumerate(others, 2):
        total = g.add(total, g.mul(x, g.full(i, x)))
    return g.text(total)


def test_a_caller_who_binds_arguments_in_alphabetical_order():
    """The kernel is right, and the caller has passed arg10 before arg2."""
    names, text = [f"arg{i}" for i in range(12)], twelve_arguments()
    inputs = dict(zip(names, np.random.default_rng(0).standard_normal((12, 4, 5), "f4")))
    np.savez("in.npz", **inputs)
    np.savez("mine.npz", *mixr.compile(text, "cpu")(*(inputs[name] for name in sorted(names))))

    outcome = run("mixr verify - --target cpu --inputs in.npz --expected mine.npz", text)

    assert outcome.status == 1 and "PASS output0:" in outcome.out
    assert f"in alphabetical order: {', '.join(sorted(names))}" in outcome.out


@pytest.mark.quick(1)
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1), (0, 2, 1)])
def test_any_order_of_same_typed_arguments_is_found(order):
    pick, text = np.random.default_rng(0), attention("f16")
    inputs = [
        pick.standard_normal(shape).astype("f2") for shape in [(2, 72, 32)] * 3 + [(2, 72, 72)]
    ]
    theirs = mixr.compile(text, "cpu")(*(inputs[i] for i in order), inputs[3])
    found = mixr.verify(text, inputs, target="cpu", expected=theirs).as_dict()["expected"]
    assert found["matching_order"]["given"] == [f"arg{i}" for i in (*order, 3)]


def test_results_that_round_after_each_op_pass_and_f16_sums_do_not():
    pick, text = np.random.default_rng(0), biased_product("f16")
    a, b, bias = (pick.standard_normal(shape).astype("f2") for shape in [(70, 264), (264, 72), 72])
    narrow = np.zeros((70, 72), "f2")
    for k in range(264):
        narrow = (narrow + a[:, k, None].astype("f4") * b[k]).astype("f2")
    for total, passes in ((a.astype("f4") @ b).astype("f2"), True), (narrow, False):
        report = mixr.verify(
            text, [a, b, bias], target="cpu", expected=[np.maximum(total + bias, 0)]
        )
        assert report.passed == passes and not report.as_dict()["expected"]["matching_order"]


@pytest.mark.slow
def test_second_opinions_take_the_references_side(broken_tanh):
    layers()
    report = verified("layers.onnx --target cpu --against onnxruntime --against gfx942", status=1)
    assert [each["passed"] for each in report["against"]] == [True, False]


@pytest.mark.quick(1)
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_model_agrees_with_onnxruntime(precision):
    layers()
    assert mixr.verify(
        onnx.load("layers.onnx"), target="cpu", precision=precision, against="onnxruntime"
    )


def test_a_compiled_program_can_be_verified():
    net = Net()
    program = mixr.compile(net.model(net.Erf(net.input("x", ["n"]))), "cpu")
    assert mixr.verify(program, {"x": np.linspace(-3, 3, 50, dtype="f4")}).passed
    assert mixr.verify(mixr.compile(product(8), "cpu")).passed
    with pytest.raises(mixr.Error, match="compiled already"):
        mixr.verify(program, target="cpu")
