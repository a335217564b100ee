"""Each element has a bound of its own, and bounds that show nothing do not give a PASS."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from commands import pipe, run
from mutants import graphs
from mutations import lowered, two_layers
from nets import Net, peer
from programs import Graph

import mixr
from mixr.dialects import functions
from mixr.reference import expectations
from mixr.reference.expectations import Expectations
from mixr.reference.inputs import draw_arguments
from mixr.runtime.arrays import allocate_aligned
from mixr.runtime.cpu import device as cpu_device
from mixr.verification import kernel_isolation
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest

TYPES = "f32", "f16", "bf16"


def aligned_zeros(size):
    (memory := allocate_aligned(size)).fill(0)
    return memory


def break_kernel(case, old, new):
    text = lowered(case.text, "highlevel", "cpu")
    assert old in text[: text.index("mixr.reference")]
    return text.replace(old, new, 1)


def draw_normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "graph, stride",
    [
        (graphs.product_beside_a_mask, 32),
        (graphs.exponential_of_a_product, 48),
        (graphs.quotient_of_a_difference, 40),
    ],
)
def test_a_huge_element_hides_no_wrong_stride(graph, stride, dtype):
    assert mixr.verify(graph(dtype).text, target="cpu").verdict == "PASS"
    broken = break_kernel(graph(dtype), f"[{stride}*", f"[{stride - 1}*")
    assert mixr.verify(broken, target="cpu").verdict == "FAIL"


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_last_score_of_a_long_softmax_counts_in_its_sum(dtype):
    """The faulty kernel reads the second row's remainder one place early."""
    case = graphs.split_softmax(dtype)
    text = pipe(f"mixr-opt - -p {case.passes}", lowered(case.text, "highlevel", "cpu"))
    assert mixr.verify(text, target="cpu").verdict == "PASS"
    broken = text.replace("[1003*i + r1 + 1000]", "[1002*i + r1 + 1000]", 1)
    assert broken != text and mixr.verify(broken, target="cpu").verdict == "FAIL"


def test_one_small_element_is_checked_beside_huge_ones():
    text, (a, b) = graphs.exponential_of_a_product("f32").text, draw_normal((20, 48), (48, 20))
    right = np.exp(1.5 * (a.astype("f8") @ b))
    assert right.max() > 1e15 * right.min()
    assert mixr.verify(text, [a, b], target="cpu", expected=[right])
    right.flat[right.argmin()] *= 1.001
    (entry,) = mixr.verify(text, [a, b], target="cpu", expected=[right]).as_dict()["expected"][
        "outputs"
    ]
    assert entry["verdict"] == "FAIL" and entry["off"] == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize("scale, verdict", [(1.0, "PASS"), (1.06, "FAIL")])
def test_bf16_scores_that_are_six_percent_too_large(scale, verdict):
    g, bf16 = Graph(), ml_dtypes.bfloat16
    text = graphs.attend(g, *graphs.score(g, "bf16", 256, 1024, 64, heads=1))
    inputs = draw_normal((1, 256, 64), (1, 1024, 64), (1, 1024, 64), dtype=bf16)
    q, k, v = (x[0].astype("f4") for x in inputs)
    scores = (q @ k.T).astype(bf16).astype("f4") * (scale / 8)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    weights = (weights / weights.sum(1, keepdims=True)).astype(bf16).astype("f4")
    assert (
        mixr.verify(text, inputs, target="cpu", expected=[(weights @ v)[None]]).verdict == verdict
    )


def test_an_index_is_right_only_if_its_value_ties():
    text = graphs.index_of_a_maximum("f16").text
    a, b = draw_normal((10, 24), (24, 500), dtype=np.float16)
    best = (a.astype("f8") @ b).argmax(1)[:, None]
    twin = 499 if best[0] != 499 else 498
    b[:, twin] = b[:, best[0, 0]]

    def verify(indices):
        return mixr.verify(text, [a, b], target="cpu", expected=[indices])

    best = (a.astype("f8") @ b).argmax(1)[:, None]
    assert verify(best) and verify(np.where(best == best[0], twin, best))
    assert "whose value is better" in repr(report := verify(best + 1)) and report.verdict == "FAIL"
    best[7] = (best[7] + 1) % 500
    assert verify(best).as_dict()["expected"]["outputs"][0]["off"] == 1


def test_the_order_of_a_top_k_counts():
    text, (x,) = graphs.top_three("f32").text, draw_normal((6, 40))
    order = np.argsort(-x, 1)[:, :3]
    values = np.tanh(np.take_along_axis(x, order, 1))
    for indices, verdict in (
        (order, "PASS"),
        (order[:, ::-1], "FAIL"),
        (order[:, [0, 0, 2]], "FAIL"),
    ):
        assert mixr.verify(text, [x], target="cpu", expected=[values, indices]).verdict == verdict


def chaotic():
    g = Graph()
    x = g.dot(g.argument((16, 300), "f32"), g.argument((300, 16), "f32"))
    return g.text(g.sin(g.mul(x, g.full(1e7, x))))


def test_bounds_that_show_nothing_are_inconclusive(tmp_path):
    report = mixr.verify(chaotic(), target="cpu")
    assert report.verdict == "INCONCLUSIVE" and not report.passed and not report
    assert report.as_dict()["outputs"][0]["unchecked"] > 128
    outcome = run(f"mixr verify - --target cpu --html {tmp_path}/page.html", chaotic())
    assert outcome.status == 3 and "INCONCLUSIVE output0" in outcome.out
    assert "PASS" not in outcome.out
    assert 'class="inconclusive"' in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_the_worst_verdict_of_many_files_is_the_exit_status(tmp_path):
    right = graphs.totals("f32")
    texts = right.text, chaotic(), break_kernel(right, "reduce minimumf", "reduce maximumf")
    for count, (text, status) in enumerate(zip(texts, (0, 3, 1))):
        (tmp_path / f"{count}.mlir").write_text(text)
        files = " ".join(map(str, sorted(tmp_path.iterdir())))
        outcome = run(f"mixr verify {files} --target cpu --json")
        assert outcome.status == status and json.loads(outcome.out)["passed"] == (not status)


def test_a_reference_that_is_all_nan_is_inconclusive():
    g = Graph()
    text = g.text(g.sqrt(g.argument([8], "f32")))
    assert mixr.verify(text, [-np.ones(8, "f4")], target="cpu").verdict == "INCONCLUSIVE"


@pytest.mark.parametrize("dtype, value", [("f32", np.nan), ("si32", -1)])
def test_an_unwritten_element_fails_whatever_the_reference_holds(dtype, value):
    g = Graph()
    case = graphs.Case(g.text(g.abs(x := g.argument([9], dtype)), g.add(x, g.full(0, x))))
    x = np.array([1] * 8 + [value], "f4" if dtype == "f32" else "i4")
    assert mixr.verify(case.text, [x], target="cpu")
    report = mixr.verify(break_kernel(case, "(i: 9)", "(i: 8)"), [x], target="cpu")
    assert report.as_dict()["outputs"][1]["verdict"] == "FAIL"


def test_an_unwritten_intermediate_fails_though_its_memory_held_the_right_value(monkeypatch):
    """The first kernel should store a 0 for each logit that is not NaN."""
    monkeypatch.setattr(cpu_device, "allocate_aligned", aligned_zeros)
    g = Graph()
    logits = g.dot(g.argument((10, 24), "f32"), g.argument((24, 500), "f32"))
    case = graphs.Case(g.text(g.softmax(g.isnan(logits), axis=1)))
    assert mixr.verify(case.text, target="cpu")
    broken = break_kernel(case, "] : memref<5000xf32>", "] if 0 <= n < 1 : memref<5000xf32>")
    assert mixr.verify(broken, target="cpu").verdict == "FAIL"


@pytest.mark.parametrize("others, verdict", [(1, "PASS"), (0.02, "PASS"), (3e-5, "FAIL")])
def test_a_chip_may_flush_a_stray_subnormal_that_is_the_only_term(others, verdict):
    """So it is in the first row of a causal attention, which copies a row of V."""
    g = Graph()
    text = g.text(g.dot(g.argument((32, 32), "f16"), g.argument((32, 32), "f16")))
    values = np.full((32, 32), others, np.float16)
    values[3, 5] = 3e-5
    inputs = [np.eye(32, dtype=np.float16), values]
    assert mixr.verify(text, inputs, target="gfx90a", simulate=True).verdict == verdict


@pytest.mark.quick(1)
@pytest.mark.parametrize("fill", [1.0, 0.1, 1 / 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_equal_terms_whose_errors_add_up_raise_no_alarm(fill, dtype, device):
    g = Graph()
    a, b = g.argument((16, 3000), dtype), g.argument((3000, 16), dtype)
    text = g.text(g.dot(a, b), g.reduce_sum(a, axes=[1]), g.softmax(a, axis=1))
    inputs = [np.full(shape, fill, graphs.NUMPY_TYPES[dtype]) for shape in ((16, 3000), (3000, 16))]
    report = mixr.verify(text, inputs, target=device.target, simulate=device.simulate)
    assert report, report


@pytest.mark.quick(3)
@pytest.mark.parametrize("shape", [(24, 24), (16, 40)])
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda y: y.T.reshape(y.shape), "transposed, with axes 0 and 1 swapped"),
        (lambda y: y.reshape(y.shape[::-1]).T, "transposed, with axes 0 and 1 swapped"),
        (lambda y: 2 * y, "2 times what they should be"),
        (lambda y: np.roll(y, 1, 1), "shifted by 1 along axis 1"),
        (lambda y: np.roll(y, -2, 0), "shifted by -2 along axis 0"),
        (lambda y: y[::-1], "reversed along axis 0"),
    ],
)
def test_a_result_that_is_wrong_everywhere_is_described(change, words, shape):
    g, shapes = Graph(), [(shape[0], 32), (32, shape[1])]
    text, (a, b) = g.text(g.dot(*map(g.argument, shapes))), draw_normal(*shapes, dtype=np.float16)
    report = mixr.verify(text, [a, b], target="cpu", expected=[change(a.astype("f4") @ b)])
    assert report.verdict == "FAIL" and words in repr(report)


def quantized_layers(count, gain):
    """Each layer finds its own scale, so one rounding that goes the other way moves all after it."""
    net = Net()
    x = net.input("x", (256, 64))
    for _ in range(count):
        quantized, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
        weights = net.random.integers(-60, 60, (64, 64), np.int8)
        product = net.Cast(net.MatMulInteger(quantized, weights, zero), to=1)
        x = net.Tanh(net.Mul(product, net.Mul(scale, gain / 277)))
    return net.model(x)


@pytest.mark.slow
def test_the_kernels_of_a_deep_quantized_model_vouch_for_it(monkeypatch):
    monkeypatch.setattr(expectations, "tighten_errors", lambda estimate, probes: estimate)
    report = mixr.verify(quantized_layers(8, 3), draw_normal((256, 64)), target="cpu")
    assert report.passed and "together they give these results" in repr(report)
    assert report.as_dict()["outputs"][0]["unchecked"] > 512


def test_a_dynamic_zero_point_is_found_once():
    """The product's correction reads it, and does not reduce the whole input again."""
    program = mixr.compile(quantized_layers(1, 3), "cpu")
    assert len(program._plan.launch_groups) == 3


@pytest.mark.slow
def test_right_kernels_that_are_wired_wrongly_do_not_vouch(monkeypatch):
    monkeypatch.setattr(expectations, "tighten_errors", lambda estimate, probes: estimate)
    run_program = ReferenceRun.run_program
    monkeypatch.setattr(
        ReferenceRun, "run_program", lambda *given: [-x for x in run_program(*given)]
    )
    assert not mixr.verify(quantized_layers(8, 3), draw_normal((256, 64)), target="cpu").passed


@pytest.mark.slow
def test_measured_errors_judge_anothers_results_of_a_deep_quantized_model():
    model, (x,) = quantized_layers(16, 1.2), draw_normal((256, 64))
    (theirs,) = peer(model, {"x": x})
    report = mixr.verify(model, [x], target="cpu", expected=[theirs])
    assert (
        report.passed and "magnify" in report.as_dict()["expected"]["outputs"][0]["bounds"]["basis"]
    )
    assert not mixr.verify(model, [x], target="cpu", expected=[-theirs]).passed


def test_weights_that_are_mostly_hidden_are_conclusive():
    net = Net()
    logits = net.MatMul(net.input("x", (4, 32)), net.weight(32, 200))
    least = net.ReduceMin(net.TopK(logits, np.array([5]), outputs=2)[0], np.array([1]))
    model = net.model(net.Softmax(net.Where(net.Less(logits, least), -np.inf, logits)))
    assert mixr.verify(model, target="cpu").verdict == "PASS"


def test_a_kernel_that_rounds_for_a_later_comparison_is_right_alone():
    g = Graph()
    x = g.dot(g.argument((64, 32)), g.argument((32, 48)))
    y = g.sub(g.mul(x, g.full(0.3, x)), g.argument((64, 48)))
    text = g.text(g.equal(y, graphs.repeat(g, g.reduce_max(y, axes=[0]), y)))
    subject = ProgramUnderTest.from_program(program := mixr.compile(text, "cpu"))
    trial = ReferenceRun.for_program(program, subject.function, draw_arguments(subject.function))
    assert [part.passed for part in kernel_isolation.check_kernels(program, trial)] == [True] * len(
        program.kernels
    )
    assert len(program.kernels) > 1


@pytest.mark.quick(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", ["Elu", "Selu", "Sinh", "Asinh", "Softplus", "Sigmoid"])
def test_functions_that_onnxruntime_spells_out_pass(op, dtype):
    net = Net(22)
    model = net.model(getattr(net, op)(net.input("x", (16, 256), dtype)))
    report = mixr.verify(model, target="cpu", against="onnxruntime")
    assert report, report


def test_a_norm_that_rounds_after_each_step_passes_and_a_wrong_one_does_not():
    net, (x,) = Net(), draw_normal((16, 1024), dtype=np.float16)
    model = net.model(net.LayerNormalization(net.input("x", x.shape, x.dtype), np.ones(1024, "f2")))
    right = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + np.float16(1e-5))
    assert mixr.verify(model, [x], target="cpu", expected=[right])
    assert not mixr.verify(model, [x], target="cpu", expected=[right * 1.01])


def test_results_in_full_precision_pass_under_a_lower_one():
    net, (x, w) = Net(), draw_normal((64, 64), (64, 64))
    model = net.model(net.MatMul(net.input("x", x.shape), w))
    assert mixr.verify(model, [x], target="cpu", precision="fp16", expected=[x @ w])
    assert not mixr.verify(model, [x], target="cpu", precision="fp16", expected=[x @ w * 1.01])


def test_a_near_miss_passes_only_if_the_kernels_vouch_for_it(monkeypatch):
    judge = Expectations.judge

    def judge_whole_too_strictly(self, results, *others):
        verdicts = judge(self, results, *others)
        if functions.name_of(self.function) == "reduced":
            return verdicts
        return [replace(x, allowed=x.difference.gaps / 2) for x in verdicts]

    monkeypatch.setattr(Expectations, "judge", judge_whole_too_strictly)
    case = graphs.Case(two_layers("f32"))
    assert mixr.verify(case.text, target="cpu").verdict == "PASS"
    broken = break_kernel(case, "(k: 288)", "(k: 287)")
    assert mixr.verify(broken, target="cpu").verdict == "FAIL"
