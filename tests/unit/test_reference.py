"""The reference, against oracles that share nothing with it."""

import ctypes
import itertools
import math
import platform

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from programs import Graph

from mixr.dialects import functions
from mixr.dtypes import f32, f64
from mixr.frontend import mlir
from mixr.reference.estimates import Estimator
from mixr.reference.evaluate import evaluate
from mixr.reference.fills import GlibcRandom
from mixr.reference.rounding import Rounding, TargetNumerics


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def meaning(kind, *arrays, dtype=f64, **settings):
    g = Graph()
    result = g.op(kind, *(g.argument(x.shape, dtype) for x in arrays), **settings)
    (function,) = functions.entry_points(mlir.parse(g.text(result)))
    return evaluate(function, arrays)[0]


def test_the_first_draws_of_glibc():
    assert GlibcRandom(1).draw(3).tolist() == [1804289383, 846930886, 1681692777]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("seed", [1, 7, 2**31 - 1, 2**31 + 5, 2**32 - 1])
def test_draws_are_those_of_libc_however_they_are_asked_for(seed):
    libc, stream = ctypes.CDLL(None), GlibcRandom(seed)
    libc.srand(ctypes.c_uint(seed))
    for count in 1, 0, 30, 2048, 5000:
        assert stream.draw(count).tolist() == [libc.rand() for _ in range(count)]


ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
MODES = [{"mode": "nearest", "nearest_mode": rounding} for rounding in ROUNDINGS]
MODES += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5}]


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
def test_resize_is_that_of_onnx(mode, coordinates):
    """The scales are powers of two, so that a tie is a tie in floats too."""
    x, settings = normal(4, 6), {"coordinate_transformation_mode": coordinates, **mode}
    for name, amounts in ("scales", [2.0, 0.5]), ("sizes", [2, 24]), ("sizes", [16, 3]):
        inputs = ["x", "", "amounts"] if name == "scales" else ["x", "", "", "amounts"]
        oracle = ReferenceEvaluator(helper.make_node("Resize", inputs, ["y"], **settings))
        # As an attribute it is f32, and would make the weights f32 too.
        oracle.rt_nodes_[0].cubic_coeff_a = mode.get("cubic_coeff_a", -0.75)
        (expected,) = oracle.run(None, {"x": x, "amounts": np.array(amounts)})
        actual = meaning("resize", x, **{name: amounts}, **settings)
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "image, taps, stride, dilation, padding",
    [
        ([7], [3], [2], [2], [1, 2]),
        ([5, 6], [2, 3], [1, 2], [2, 1], [0, 1, 2, 0]),
        ([3, 4, 3], [2, 1, 2], [1, 3, 1], [1, 1, 2], [1, 0, 0, 0, 0, 1]),
    ],
)
def test_convolutions_are_these_loops(image, taps, stride, dilation, padding, backwards):
    x = normal(2, 4, *image)
    w = normal(4, 3, *taps) if backwards else normal(6, 2, *taps)
    kind = "backwards_data_convolution" if backwards else "convolution"
    actual = meaning(kind, x, w, stride=stride, dilation=dilation, padding=padding, group=2)
    expected = np.zeros_like(actual)
    dense, sparse = (image, actual.shape[2:]) if backwards else (actual.shape[2:], image)
    for at, tap in itertools.product(np.ndindex(*dense), np.ndindex(*taps)):
        far = [i * s + t * d - low for i, s, t, d, low in zip(at, stride, tap, dilation, padding)]
        if not all(0 <= i < n for i, n in zip(far, sparse)):
            continue
        for group, c, k in np.ndindex(2, 2, 3):
            source, result = (slice(None), 2 * group + c), (slice(None), 3 * group + k)
            if backwards:
                expected[(*result, *far)] += x[(*source, *at)] * w[(2 * group + c, k, *tap)]
            else:
                expected[(*result, *at)] += x[(*source, *far)] * w[(3 * group + k, c, *tap)]
    np.testing.assert_allclose(actual, expected, atol=1e-13)


def test_erf_is_that_of_the_c_library():
    x = np.concatenate([np.linspace(-7, 7, 5001), [1e-300, -1e-20, np.inf, -np.inf, np.nan]])
    np.testing.assert_allclose(meaning("erf", x), [math.erf(v) for v in x], rtol=1e-15)


def test_integer_division_truncates_toward_zero():
    a, b = np.array([-9, 9, -9, 9], np.int32), np.array([4, -4, -4, 4], np.int32)
    assert meaning("div", a, b, dtype="i32").tolist() == [-2, -2, 2, 2]


def test_max_keeps_nan_and_prefers_positive_zero():
    greatest = meaning("max", np.array([np.nan, 1, -0.0, 0.0]), np.array([1, np.nan, 0.0, -0.0]))
    assert list(map(str, greatest)) == ["nan", "nan", "0.0", "0.0"]


def test_a_cast_of_bits_must_be_exact():
    g = Graph()
    cast = g.bit_cast(g.argument([4], "i32"), dtype=f32)
    (function,) = functions.entry_points(g.module("test", [cast]))
    estimator = Estimator(function, Rounding(function, TargetNumerics("any")))
    assert estimator.estimate([np.arange(4, dtype="i4")], ())[0].error is None
