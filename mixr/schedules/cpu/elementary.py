"""These forms of the f32 elementary functions take fewer SIMD instructions than the common ones.

A GPU hides its arithmetic behind its memory traffic, but a CPU's activation is bound by it. So each
function here has one range reduction, one polynomial and at most one division, with no select between
two formulas. All are within 2 ulp. Lists of coefficients have the lowest power first.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from mixr.algebra.scalar import Apply, Constant, Scalar
from mixr.dtypes import f32, f64, i32, i64
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common import elementary
from mixr.schedules.common.elementary import (
    FRACTION_BITS,
    LN2,
    LOG2_E,
    copy_sign,
    evaluate_polynomial,
)

EXPONENT_BIAS = 127
ROUNDER = 1.5 * 2 ** FRACTION_BITS[f32]
"""Adding this to a small f32 rounds it to an integer, and leaves that integer in the low bits."""
SIGMOID_SCALE_BITS = 32
"""A sigmoid's numerator and denominator are made so many bits smaller, so that neither overflows."""
MAX_NEAR_ANGLE = 2.0**22
PI_HIGH, PI_LOW = 3.141592651605606, 1.984187159361081e-09
"""The first part of pi has 30 bits, so its product with a count of half turns is exact in f64."""

Function = Callable[[Any], Any]


def _fit(function: Function, low: float, high: float, degree: int, weight: Function) -> list[float]:
    """Fit a near-minimax polynomial on [low, high], whose error counts `weight` times."""
    x = (chebyshev.chebpts1(256) + 1) * (high - low) / 2 + low
    emphasis = np.ones_like(x)
    for _ in range(30):  # This is Lawson's iteration, which evens out the peaks of the error.
        series = polynomial.polyfit(x, function(x), degree, w=weight(x) * np.sqrt(emphasis))
        emphasis *= np.abs((polynomial.polyval(x, series) - function(x)) * weight(x))
        emphasis /= emphasis.max()
    return polynomial.polyfit(x, function(x), degree, w=weight(x) * np.sqrt(emphasis)).tolist()


def _clamp(x: Value, lowest: float, highest: float) -> Value:
    """Clamp in two instructions, which keep a NaN."""
    x = (x > highest).select(highest, x)
    return (x < lowest).select(lowest, x)


def _clamp_to_unit(x: Value) -> Value:
    """Clamp a number to [-1, 1] by its bits, which leaves the floating-point units free."""
    one, minus_one = (x.b.constant(f32, n).bitcast(i32) for n in (1, -1))
    return x.b.apply("arith.minui", x.bitcast(i32).min(one), minus_one).bitcast(f32)


def _shift_into_exponent(bits: Value) -> Value:
    return (bits << FRACTION_BITS[f32]).bitcast(f32)


@cache
def _fit_expm1_over_r() -> list[float]:
    """Fit (exp(r) - 1) / r for |r| <= log(2) / 2."""
    radius = math.log(2) / 2
    tail = _fit(lambda r: (np.expm1(r) - r) / r**2, -radius, radius, 4, lambda r: r**2 / np.exp(r))
    return [1, *tail]


def _reduce_exponent(x: Value, sign: int, bias: int) -> tuple[Value, Value]:
    """Write sign * x as n log(2) + sign * r. Return r, and bits that end with n + bias."""
    ln2_high, ln2_low = LN2[f32]
    rounded = x.fma(sign * LOG2_E, ROUNDER + bias)
    n = rounded - (ROUNDER + bias)
    return n.fma(-sign * ln2_low, n.fma(-sign * ln2_high, x)), rounded.bitcast(i32)


def exp(x: Value) -> Value:
    """Compute exp(x) as 2^n exp(r). 2^n has two factors, so results may overflow or be subnormal."""
    r, exponent = _reduce_exponent(_clamp(x, -105, 89), 1, 2 * EXPONENT_BIAS)
    half = exponent >> 1
    result = evaluate_polynomial(r, [1, *_fit_expm1_over_r()])
    return result * _shift_into_exponent(half) * _shift_into_exponent(exponent - half)


@cache
def _fit_coth_tail() -> list[float]:
    """Fit (r / 2 coth(r / 2) - 1) / r^2 for |r| <= log(2) / 2, in powers of r^2."""

    def tail(z: Any) -> Any:
        return (np.sqrt(z) / 2 / np.tanh(np.sqrt(z) / 2) - 1) / z

    return _fit(tail, 1e-6, (math.log(2) / 2) ** 2, 1, lambda z: z)


def sigmoid(x: Value) -> Value:
    """Compute 1 / (1 + s exp(-r)), where s is a power of two, as w / ((1 + s) w - s r).

    Here w = r / (1 - exp(-r)) takes a short polynomial, and most of its rounding error cancels.
    """
    one = 2.0**-SIGMOID_SCALE_BITS
    r, exponent = _reduce_exponent(_clamp(x, -105, 20), -1, EXPONENT_BIAS - SIGMOID_SCALE_BITS)
    w = evaluate_polynomial(r * r, _fit_coth_tail()).fma(r * r, r.fma(0.5, 1))
    s = _shift_into_exponent(exponent)
    rounded_sum = s + one
    rest = r.fma(s, rounded_sum - s - one)
    scaled_w = (w.bitcast(i32) - (SIGMOID_SCALE_BITS << FRACTION_BITS[f32])).bitcast(f32)
    return scaled_w / rounded_sum.fma(w, rest * -1)


def match_sigmoid(node: Scalar) -> Scalar | None:
    """Return x, if a node is an f32 sigmoid(x) as `migraphx.sigmoid` spells it."""
    match node:
        case Apply(
            op="arith.select",
            operands=[
                Apply(op="arith.cmpf", flag="ogt", operands=[x, Constant(value=0)]),
                Apply(op="arith.subf", operands=[Constant(value=1), tail]),
                Apply(op="arith.divf", operands=[decay, Apply(op="arith.addf") as total]) as other,
            ],
        ) if node.type is f32 and other is tail:
            pass
        case _:
            return None
    match total.args, decay:
        case (
            [Constant(value=1), term],
            Apply(
                op="math.exp",
                operands=[Apply(op="arith.negf", operands=[Apply(op="math.absf", operands=[y])])],
            ),
        ) if term is decay and y is x:
            return x
    return None


@cache
def _fit_tanh_tail() -> list[float]:
    """Fit (tanh(h) - h) / h^3 for |h| <= log(2) / 4, in powers of h^2."""

    def tail(z: Any) -> Any:
        return (np.tanh(np.sqrt(z)) / np.sqrt(z) - 1) / z

    return _fit(tail, 1e-6, (math.log(2) / 4) ** 2, 1, lambda z: z**1.8)


def tanh(x: Value) -> Value:
    """Compute tanh(n log(2) / 2 + h) as (a + b t) / (b + a t), with t = tanh(h) and a, b = 2^n -+ 1.

    A rough value k is taken out of the quotient, so that its roundings count for little.
    """
    x, rounder = _clamp(x, -10, 10), (ROUNDER + EXPONENT_BIAS) / 4
    rounded = x.fma(-LOG2_E / 2, rounder)
    s, quarter_n = _shift_into_exponent(rounded.bitcast(i32)), rounded - rounder
    # This works on -x, with signs that are so placed that a zero keeps its own.
    h = quarter_n.fma(-2 * math.log(2), x * -1)
    t = h.fma(evaluate_polynomial(h * h, [0, *_fit_tanh_tail()]), h)
    a, b, k = s - 1, s + 1, _clamp_to_unit(quarter_n)
    numerator = k.fma(a, b * -1).fma(t, b.fma(k * -1, a) * -1)
    return numerator / a.fma(t, b) - k


@cache
def _fit_atan_tail() -> list[float]:
    """Fit (atan(t) - t) / t^3 for |t| <= 1, in powers of t^2."""
    return _fit(lambda z: (np.arctan(np.sqrt(z)) / np.sqrt(z) - 1) / z, 1e-6, 1, 7, lambda z: z)


def atan(x: Value) -> Value:
    """Compute atan(x) by a polynomial. Above 1 it is pi / 2 - atan(1 / x)."""
    magnitude = x.b.apply("math.absf", x)
    t = (magnitude > 1).select(1 / magnitude, magnitude)
    angle = (evaluate_polynomial(t * t, _fit_atan_tail()) * (t * t)).fma(t, t)
    return copy_sign((magnitude > 1).select(math.pi / 2 - angle, angle), x)


@cache
def _fit_sine_over_r() -> list[float]:
    """Fit sin(r) / r for |r| <= pi / 2, in powers of r^2."""
    return _fit(lambda z: np.sinc(np.sqrt(z) / math.pi), 0, (math.pi / 2) ** 2, 5, np.ones_like)


def sine(x: Value, quarter_turns: int) -> Value:
    """Compute sin(x + quarter_turns * pi / 2) in f64. Only a huge angle takes the long reduction."""
    b, wide, rounder = x.b, x.to(f64), 1.5 * 2 ** FRACTION_BITS[f64]
    rounded = wide.fma(1 / math.pi, quarter_turns / 2) + rounder
    half_turns = rounded - rounder - quarter_turns / 2
    r = half_turns.fma(-PI_LOW, half_turns.fma(-PI_HIGH, wide))
    unsigned = r * evaluate_polynomial(r * r, _fit_sine_over_r())
    result = IterArg((unsigned.bitcast(i64) ^ (rounded.bitcast(i64) << 63)).bitcast(f64).to(f32))
    is_huge = b.apply("math.absf", x) > MAX_NEAR_ANGLE
    with b.if_then(is_huge.reduce("arith.ori", is_huge.axes), [result]):
        result.value = is_huge.select(elementary.sine(x, quarter_turns), result.value)
    return result.value


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "math.exp": exp,
    "math.tanh": tanh,
    "math.atan": atan,
    "math.sin": lambda x: sine(x, 0),
    "math.cos": lambda x: sine(x, 1),
}
