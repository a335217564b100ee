"""What is not a plain array gets a clear error, and what repeats its elements costs no time."""

import io
import time

import numpy as np
import onnx
import pytest
from commands import refusal, run
from nets import Net
from numpy.lib.stride_tricks import sliding_window_view
from programs import Graph

import mixr

HUGE = 2**20, 2**20
X = np.arange(4, dtype=np.float32).reshape(2, 2)


class NeedsGradients:
    """It behaves as a PyTorch tensor with `requires_grad` does."""

    shape = (2, 2)

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad")


def negation(shape, strides=None):
    g = Graph()
    return g.text(g.neg(g.argument(shape, "f32", strides)))


def negating_model(shape):
    net = Net()
    return net.model(net.Neg(net.input("arg0", shape)))


def corner_of(shape, strides):
    """Return a program that reads only the last two rows and columns of its argument."""
    g, starts = Graph(), [n - 2 for n in shape]
    corner = g.slice(g.argument(shape, "f32", strides), axes=[0, 1], starts=starts, ends=shape)
    return mixr.compile(g.text(g.neg(corner)), "cpu")


SOURCES = {
    "mlir": lambda: negation((2, 2)),
    "fixed model": lambda: negating_model([2, 2]),
    "open model": lambda: negating_model(["m", "n"]),
}
USES = {
    "call": lambda source, x: mixr.compile(source, "cpu")(x),
    "run": lambda source, x: mixr.compile(source, "cpu").run({"arg0": x}),
    "verify": lambda source, x: mixr.verify(source, [x], target="cpu"),
    "verify a program": lambda source, x: mixr.verify(mixr.compile(source, "cpu"), {"arg0": x}),
    "expected": lambda source, x: mixr.verify(source, [X], target="cpu", expected=[x]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", SOURCES)
def test_what_is_no_array_is_refused_by_name(source, use):
    for given, cause in ([[1.0, 2.0], [3.0]], "inhomogeneous"), (NeedsGradients(), "requires grad"):
        with pytest.raises(mixr.Error, match=f"(arg0|result '.*)'? is not a host array: .*{cause}"):
            USES[use](SOURCES[source](), given)
    for given in None, "text", {"a": 1}, [["a", "b"], ["c", "d"]], np.full((2, 2), None):
        with pytest.raises(mixr.Error):
            USES[use](SOURCES[source](), given)


@pytest.mark.parametrize("path", [io.BytesIO(), None, 1, b"bytes.mixr"], ids=type)
def test_a_program_is_saved_and_loaded_by_its_path(path):
    with pytest.raises(mixr.Error, match=f"by its path, not as a {type(path).__name__}"):
        mixr.compile(negation((2, 2)), "cpu").save(path)
    with pytest.raises(mixr.Error, match="by its path"):
        mixr.load(path)


@pytest.fixture
def promptly():
    """A walk over 2^40 elements would take an hour."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < 60


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 1), None])
@pytest.mark.parametrize("use", ["call", "verify"])
def test_a_huge_result_of_a_broadcast_is_refused(use, strides, promptly):
    with pytest.raises(mixr.Error, match=r"needs .* TiB of memory"):
        USES[use](negation(HUGE, strides), np.broadcast_to(np.float32(1), HUGE))


def test_a_command_refuses_it_too(promptly):
    assert "TiB of memory" in refusal(
        "mixr run - --target cpu --fill1 arg0", negation(HUGE, (0, 0))
    )


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_huge_argument_in_little_memory_is_read(strides, promptly):
    line = np.arange(2 * HUGE[0] - 1, dtype=np.float32)
    x = np.ndarray(HUGE, np.float32, line, strides=[4 * stride for stride in strides])
    np.testing.assert_equal(corner_of(HUGE, strides)(x), [-x[-2:, -2:]])


def test_elements_that_share_memory_must_be_equal(promptly):
    rows = np.broadcast_to(np.arange(HUGE[0], dtype=np.float32), HUGE)
    with pytest.raises(mixr.Error, match="gives them different values"):
        corner_of(HUGE, (0, 0))(rows)
    windows = sliding_window_view(np.arange(7, dtype=np.float32), 4)
    program = corner_of((4, 4), (1, 1))
    np.testing.assert_equal(program(windows.copy()), [-windows[-2:, -2:]])
    with pytest.raises(mixr.Error, match="gives them different values"):
        program(windows[::-1])


def test_a_function_that_cannot_be_chosen_is_noted(tmp_path):
    onnx.save(negating_model([2, 2]), tmp_path / "m.onnx")
    mixr.compile(tmp_path / "m.onnx", "cpu").save(tmp_path / "m.mixr")
    for name in "m.onnx", "m.mixr":
        outcome = run(f"mixr run {tmp_path / name} --target cpu --function other")
        assert outcome.status == 0 and "--function has no effect on" in outcome.err
