"""`verify` judges a user's own kernel and files, and says how wrong values relate to the right ones."""

import re
from pathlib import Path

import numpy as np
import pytest
from commands import pipe, refusal, run
from programs import CARDS, CPU, Graph

import mixr
from mixr.reference.compare import Tolerance, judge
from mixr.tools.report.error_map import draw_error_map
from mixr.verification.error_causes import describe_values


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_product(dtype="f32"):
    """Its second operand has its columns adjacent, with a gap after each."""
    g = Graph()
    return g.text(g.dot(g.argument((24, 16), dtype), g.argument((16, 24), dtype, (1, 20))))


def fill(a, b, out):
    assert b.strides == (4, 80)
    out[...] = a @ b


def skip_a_row(a, b, out):
    out[:-1] = a[:-1] @ b


def clobber(a, b):
    result, a[...] = a @ b, 0
    return result


def overrun(a, b, out):
    np.lib.stride_tricks.as_strided(out, (25, 24))[...] = np.vstack([a, a[:1]]) @ b


@pytest.mark.parametrize(
    "kernel, verdict, words",
    [
        (np.matmul, "PASS", "draws of the inputs"),
        (fill, "PASS", "output0, from your kernel"),
        (lambda a, b: {"output0": (a @ b).ravel()}, "PASS", ""),
        (clobber, "FAIL", "FAIL your kernel changed its input arg0"),
        (overrun, "FAIL", "FAIL your kernel wrote past the end of output0"),
        (skip_a_row, "FAIL", "the last row, 23 (axis 0); they are NaN"),
        (lambda a, b: (a @ b).T, "FAIL", "transposed, with axes 0 and 1 swapped"),
        (lambda a, b: np.clip(a, -2, 2) @ b, "FAIL", ""),
    ],
    ids=range(8),
)
def test_a_kernel_is_judged_in_place_of_the_program(kernel, verdict, words):
    report = mixr.verify(make_product(), target="cpu", kernel=kernel)
    assert report.verdict == verdict and words in str(report), report


@pytest.mark.parametrize("n", [4, 8])
def test_memory_that_a_kernel_never_wrote_does_not_pass(n):
    g, inputs = Graph(), [*np.random.default_rng(0).random((2, n, n), np.float32)]
    text = g.text(g.add(g.argument((n, n), "f32"), g.argument((n, n), "f32")))
    assert mixr.verify(text, inputs, target="cpu", kernel=np.add)  # It frees right results.
    assert not mixr.verify(text, inputs, target="cpu", kernel=lambda a, b: np.empty_like(a))
    report = mixr.verify(text, inputs, target="cpu", kernel=lambda a, b: np.add(a, b, out=a))
    assert report and "computes output0 in the place of arg0" in str(report)


def test_results_that_are_not_given_are_not_passed_in_silence():
    g = Graph()
    text = g.text(g.relu(x := g.argument((4,), "f32")), g.neg(x))
    ones = np.ones(4, np.float32)
    assert "lack output1" in str(mixr.verify(text, [ones], expected={"output0": ones}))
    with pytest.raises(mixr.Error, match="hold no array"):
        mixr.verify(text, expected={})


def test_the_report_has_the_draw_that_failed():
    seen = []

    def fail_later(a, b):
        seen.append(a)
        return a @ b * len(seen)

    report = mixr.verify(make_product(), target="cpu", kernel=fail_later)
    assert "fails on draw 2" in str(report) and (report.inputs["arg0"] == seen[1]).all()
    product = np.matmul(*report.inputs.values(), dtype="f8")
    np.testing.assert_allclose(report.reference["output0"], product, rtol=1e-6)


def test_swapped_arguments_are_found_and_the_chip_need_not_be_here():
    g = Graph()
    text = g.text(g.sub(g.argument((8, 8)), g.argument((8, 8))))
    report = mixr.verify(text, target="gfx942", kernel=lambda a, b: b - a)
    assert report.as_dict()["matching_order"]["given"] == ["arg1", "arg0"]


def test_a_kernel_meets_many_sizes_of_an_open_axis():
    type = "!migraphx.shaped<?x4xf32, 4x1>"
    body = f"%0 = migraphx.relu %x : {type} -> {type}\nreturn %0 : {type}"
    text = f"func.func @f(%x: {type}) -> {type} {{\n{body}\n}}"
    report = mixr.verify(text, target="cpu", kernel=lambda x: np.maximum(x, 0) * (len(x) > 1))
    failed = [x["sizes"] for x in report.as_dict()["sizes"]["checked"] if x["verdict"] == "FAIL"]
    assert [[*x.values()] for x in failed] == [[1]] and "variants" not in str(report)


@pytest.mark.parametrize("device", [CPU, *CARDS[-1:]], ids=str)
def test_a_kernel_of_pytorch_gets_tensors(device):
    torch = pytest.importorskip("torch")
    where = "cpu" if device is CPU else "cuda"

    def multiply(a, b, out):
        assert (b.dtype, b.stride(), b.device.type) == (torch.bfloat16, (1, 20), where)
        torch.matmul(a, b, out=out)

    options = {"source": make_product("bf16"), "target": device.target}
    assert mixr.verify(**options, kernel=torch.matmul)
    assert mixr.verify(**options, kernel=multiply, kernel_device=where)
    assert not mixr.verify(**options, kernel=lambda a, b: a @ b * 1.1, kernel_device=where)


def test_a_kernel_may_update_an_input_as_its_source_does():
    torch = pytest.importorskip("torch")

    class Update(torch.nn.Module):
        def forward(self, x):
            return x.add_(1).sum(0)

    assert mixr.verify(Update(), [torch.ones(4, 8)], target="cpu", kernel=Update())
    assert not mixr.verify(
        Update(), [torch.ones(4, 8)], target="cpu", kernel=lambda x: (x + 1).sum(0)
    )


@pytest.mark.parametrize(
    "kernel, words",
    [
        (3, "must be a function"),
        (lambda a: a, "must take the 2 inputs, or 3"),
        (lambda a, b: None, "returned nothing"),
        (lambda a, b: (a, b), "but returned 2"),
        (lambda a, b: np.zeros((24, 24), "V2"), "output0 must be float32"),
        (lambda a, b: a, "output0 must be float32 with shape (24, 24), but is"),
    ],
    ids=range(6),
)
def test_a_kernel_of_the_wrong_form_is_refused(kernel, words):
    with pytest.raises(mixr.Error, match=re.escape(words)):
        mixr.verify(make_product(), target="cpu", kernel=kernel)


def test_raw_files_go_to_another_program_and_back():
    Path("f.mlir").write_text(make_product())
    out = pipe("mixr verify f.mlir --target cpu --save-inputs in.bin --save-reference ref.bin")
    assert (
        "in.1.bin has arg1: float32 with shape (16, 24) and strides (1, 20), in 1920 bytes" in out
    )
    a, b = np.fromfile("in.0.bin", "f4").reshape(24, 16), np.fromfile("in.1.bin", "f4")
    product = a @ b.reshape(24, 20)[:, :16].T
    np.testing.assert_allclose(np.fromfile("ref.bin", "f4"), product.ravel(), atol=1e-4)
    product.tofile("mine.bin")
    np.save("flat.npy", b)
    line = "mixr verify f.mlir --target cpu --seed 5 --expected mine.bin"
    assert "PASS output0, from your results" in pipe(f"{line} --inputs in.bin")
    pipe("mixr run f.mlir --target cpu --inputs in.0.bin --inputs flat.npy --outputs out.bin")
    np.testing.assert_allclose(np.fromfile("out.bin", "f4"), product.ravel(), atol=1e-4)
    assert "flat buffer of 384 elements" in refusal(f"{line} --inputs in.1.bin")
    assert "is an input" in refusal(f"{line} --inputs in.0.bin --save-inputs in.bin")
    assert "one function" in refusal("mixr verify f.mlir --target cpu,sm_80 --save-inputs x.npz")


def test_inputs_and_reference_make_a_test_data_set():
    Path("f.mlir").write_text(make_product("f16"))
    pipe("mixr verify f.mlir --target cpu --save-inputs set --save-reference set")
    outcome = run("mixr verify f.mlir --target cpu --seed 3 --inputs set --expected set")
    assert "from your results: RMS error 0," in outcome.out


def shift_with_gap(x):
    moved = np.full_like(x, np.nan)
    moved[:, 1:, :-2] = x[:, :-1, 2:]
    return moved


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda x: x.swapaxes(1, 2).reshape(x.shape), "transposed, with axes 1 and 2 swapped"),
        (lambda x: x.transpose(1, 2, 0).reshape(x.shape), "the axes in the order 1, 2, 0"),
        (lambda x: np.roll(x, 7, 1), "shifted by 7 along axis 1"),
        (lambda x: np.roll(x.ravel(), -3).reshape(x.shape), "shifted by -3 along axis 2"),
        (shift_with_gap, "shifted by 1 along axis 1 and by -2 along axis 2"),
        (lambda x: x[:, ::-1], "reversed along axis 1"),
        (lambda x: x / 8, "0.125 times"),
        (lambda x: x * 1.006, "1.00"),
        (lambda x: np.concatenate([x[:3], -x[3:]]), "-1 times"),
        (lambda x: x + 0.5, "off by 0.5"),
        (lambda x: x + np.arange(40), "depends only on axis 2"),
        (lambda x: x + np.random.default_rng(1).normal(0, 0.01, x.shape), None),
        (lambda x: np.random.default_rng(1).permutation(x.ravel()).reshape(x.shape), None),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("floor", [-np.inf, 0])
def test_the_cause_of_wrong_values_is_named(change, words, floor):
    exact = np.maximum(np.random.default_rng(0).normal(size=(4, 30, 40)), floor)
    bounds = Tolerance(rms=1e-3, atol=1e-3, rtol=2e-3)
    found = describe_values(judge(change(exact).astype("f2"), exact, bounds))
    assert words in found if words else not found


@pytest.mark.parametrize("is_wrong, style, fill", [(1, "bad", "#d7301f"), (0, "good", "#f3f5f7")])
def test_the_map_shows_and_labels_a_lone_row(is_wrong, style, fill):
    errors = np.full((3, 1000, 500), 1.0 - is_wrong)
    errors[1, 777] = is_wrong
    drawn = draw_error_map(judge(errors, 0 * errors, Tolerance(rms=0, atol=1e-3, rtol=0)))
    assert len(re.findall(f'<rect [^>]*fill="{fill}"', drawn)) == 1
    assert f'class="{style}">1, 777<' in drawn and "column (axis 2)" in drawn
