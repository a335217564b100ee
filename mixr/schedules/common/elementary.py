"""This module expands elementary functions into plain arithmetic, since a kernel has no libm to call.

Each function has a range reduction and then a polynomial. In f32 and f64 the results are within a
few ulp. With `hardware`, a function serves results of 16 bits or fewer, and uses a GPU's approximate
exp2 instruction. Lists of coefficients have the lowest power first.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from mixr.algebra.scalar import APPROXIMATE
from mixr.dtypes import f32, f64, integer
from mixr.schedules.builder import Value

LOG2_E = math.log2(math.e)
LN2 = {
    f32: (0.693359375, -2.121944400546905827679e-4),
    f64: (0.6931471803691238, 1.9082149292705877e-10),
}
"""This is log(2) in two parts, for Cody-Waite reduction. The first part has so few bits that its
product with an exponent is exact."""
FRACTION_BITS = {f32: 23, f64: 52}
PIECE_BITS = 26
"""2 / pi is cut into pieces of so many bits. A piece times half of an f64's bits is exact."""


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule."""
    result = x.b.constant(x.dtype, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Fit a near-minimax polynomial on [low, high], in powers of the distance from the middle."""
    middle, radius = (low + high) / 2, (high - low) / 2
    nodes = chebyshev.chebpts1(8 * degree)
    values = np.array([function(middle + radius * t) for t in nodes])
    series = np.zeros(degree + 1)
    for _ in range(2):  # The second fit is of what the first one's rounding left over.
        series += chebyshev.chebfit(nodes, values - chebyshev.chebval(nodes, series), degree)
    return [float(c) / radius**i for i, c in enumerate(chebyshev.cheb2poly(series))]


def _get_exponent_bias(x: Value) -> int:
    exponent_bits = x.dtype.bits - FRACTION_BITS[x.dtype] - 1
    return (1 << (exponent_bits - 1)) - 1


def _to_bits(x: Value) -> Value:
    return x.bitcast(integer(x.dtype.bits))


def _abs(x: Value) -> Value:
    return x.b.apply("math.absf", x)


def copy_sign(magnitude: Value, x: Value) -> Value:
    sign_bit = -(1 << (x.dtype.bits - 1))
    return (_to_bits(magnitude) | (_to_bits(x) & sign_bit)).bitcast(x.dtype)


def _list_taylor_exp(terms: int) -> list[float]:
    return [1 / math.factorial(i) for i in range(terms)]


def exp(x: Value, hardware: bool = False) -> Value:
    """Compute exp(x) as 2^n exp(r), with |r| <= log(2) / 2."""
    if hardware:
        return x.b.apply("math.exp2", x * LOG2_E, flag=APPROXIMATE)
    dtype, bias, fraction_bits = x.dtype, _get_exponent_bias(x), FRACTION_BITS[x.dtype]
    ln2_high, ln2_low = LN2[dtype]
    lowest, highest = -(bias + fraction_bits + 2) / LOG2_E, (bias + 2) / LOG2_E
    x = (x < lowest).select(lowest, (x > highest).select(highest, x))
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    rounder = x.b.constant(dtype, 1.5 * 2.0**fraction_bits)
    rounded = x.fma(LOG2_E, rounder)
    n = rounded - rounder
    exponent = _to_bits(rounded) - _to_bits(rounder)
    r = n.fma(-ln2_low, n.fma(-ln2_high, x))
    result = evaluate_polynomial(r, _list_taylor_exp(8 if dtype is f32 else 14))
    # 2^n is applied in two factors, so that results may overflow or be subnormal.
    for part in exponent >> 1, exponent - (exponent >> 1):
        result *= ((part + bias) << fraction_bits).bitcast(dtype)
    return result


@cache
def _fit_exp_tail(degree: int) -> list[float]:
    """Fit (exp(r) - 1) / r for |r| <= log(2) / 2, weighted by how much an error moves exp."""
    r = chebyshev.chebpts1(64) * math.log(2) / 2
    return polynomial.polyfit(r, np.expm1(r) / r, degree, w=r / np.exp(r)).tolist()


def exp_nonpositive(x: Value, flush_subnormals: bool = False) -> Value:
    """Compute exp(x) for x <= 0, as a softmax needs. It cannot overflow, so it is cheaper than `exp`.

    x is taken to be rounded already, as a difference is. That error dwarfs the one in log(2).
    """
    dtype, bias, fraction_bits = x.dtype, _get_exponent_bias(x), FRACTION_BITS[x.dtype]
    # The power of two is made this much too large, and the polynomial as much too small.
    headroom = 0 if flush_subnormals else fraction_bits + 9
    lowest = -(bias + headroom) / LOG2_E
    x = (x < lowest).select(lowest, x)
    rounder = x.b.constant(dtype, 1.5 * 2.0**fraction_bits + bias + headroom)
    rounded = x.fma(LOG2_E, rounder)
    n = rounded - rounder
    series = [1, *_fit_exp_tail(4)] if dtype is f32 else _list_taylor_exp(14)
    power_of_two = (_to_bits(rounded) << fraction_bits).bitcast(dtype)
    r = n.fma(-math.log(2), x)
    return evaluate_polynomial(r, [c * 2.0**-headroom for c in series]) * power_of_two


def log(x: Value) -> Value:
    """Compute log(2^n m) as n log(2) + 2 atanh((m - 1) / (m + 1)), with m between 0.71 and 1.42."""
    b, dtype, fraction_bits = x.b, x.dtype, FRACTION_BITS[x.dtype]
    ln2_high, ln2_low = LN2[dtype]
    is_subnormal = x < 2.0 ** (1 - _get_exponent_bias(x))
    bits = _to_bits(is_subnormal.select(x * 2.0**fraction_bits, x))
    exponent = (bits - _to_bits(b.constant(dtype, math.sqrt(0.5)))) >> fraction_bits
    f = (bits - (exponent << fraction_bits)).bitcast(dtype) - 1
    n = is_subnormal.select(exponent - fraction_bits, exponent).to(dtype)
    s = f / (f + 2)
    atanh_series = [2 / (2 * i + 3) for i in range(4 if dtype is f32 else 10)]
    tail = s * s * evaluate_polynomial(s * s, atanh_series)
    result = n.fma(ln2_high, f + n.fma(ln2_low, s * (tail - f)))
    is_positive = x > 0
    otherwise = x.equals(0).select(b.constant(dtype, -math.inf), math.nan)
    result = is_positive.select(result, otherwise)
    return x.equals(math.inf).select(x, result)


@cache
def _fit_tanh_over_x(degree: int) -> list[float]:
    """Fit tanh(x) / x for |x| <= 0.6, in powers of x^2 - 0.18."""
    return _fit(lambda z: math.tanh(math.sqrt(z)) / math.sqrt(z), 0, 0.36, degree)


def tanh(x: Value, hardware: bool = False) -> Value:
    """Compute tanh(x) as 1 - 2 / (exp(2x) + 1), or by a polynomial near 0, where that would cancel."""
    if hardware:
        degree, flag = 3, APPROXIMATE
    else:
        degree, flag = 5 if x.dtype is f32 else 11, ""
    magnitude = _abs(x)
    small = magnitude * evaluate_polynomial(x.fma(x, -0.18), _fit_tanh_over_x(degree))
    large = 1 - x.b.apply("arith.divf", 2, exp(magnitude + magnitude, hardware) + 1, flag=flag)
    return copy_sign((magnitude < 0.6).select(small, large), x)


def one_plus_tanh(x: Value) -> Value:
    """Compute 1 + tanh(x), as in a GELU, by the hardware. As 2 / (exp(-2x) + 1), it never cancels."""
    power = x.b.apply("math.exp2", x * (-2 * LOG2_E), flag=APPROXIMATE)
    return x.b.apply("arith.divf", 2, power + 1, flag=APPROXIMATE)


@cache
def _fit_erf_over_x(degree: int) -> list[float]:
    """Fit erf(x) / x for |x| <= 1, in powers of x^2 - 0.5."""
    return _fit(lambda z: math.erf(math.sqrt(z)) / math.sqrt(z), 0, 1, degree)


@cache
def _fit_log_erfc(low: float, high: float, degree: int) -> list[float]:
    """Fit log(erfc(x)) + x^2, which varies slowly."""
    return _fit(lambda x: math.log(math.erfc(x)) + x * x, low, high, degree)


@cache
def _fit_log2_erfc_over_x(low: float, degree: int) -> list[float]:
    """Fit log2(erfc(x)) / x on [low, 4] by least squares, weighted by how much an error moves erf."""
    xs = np.linspace(low, 4, 2000)
    erfc = np.array([math.erfc(x) for x in xs])
    return polynomial.polyfit(xs, np.log2(erfc) / xs, degree, w=erfc * xs / (1 - erfc)).tolist()


@cache
def _fit_exp2_fraction() -> list[float]:
    return _fit(lambda r: 2**r, -0.5, 0.5, 5)


def erf(x: Value, hardware: bool = False) -> Value:
    """Compute erf(x) by a polynomial near 0, and elsewhere as 1 - erfc(x), from erfc's logarithm."""
    magnitude = _abs(x)
    if hardware:
        t = magnitude.min(4)
        log2_erfc = t * evaluate_polynomial(t, _fit_log2_erfc_over_x(0.002, 5))
        large = 1 - x.b.apply("math.exp2", log2_erfc, flag=APPROXIMATE)
        return (magnitude < 2**-8).select(x * (2 / math.sqrt(math.pi)), copy_sign(large, x))

    # From `saturation` on, the result rounds to 1.
    degree, saturation = (6, 4) if x.dtype is f32 else (12, 6)
    small = magnitude * evaluate_polynomial(x.fma(x, -0.5), _fit_erf_over_x(degree))
    t = (magnitude > saturation).select(saturation, magnitude)
    if x.dtype is f32:  # erfc is under 0.16 here, so it needs few digits.
        slope = evaluate_polynomial(t, _fit_log2_erfc_over_x(1, 5))
        rounder = 1.5 * 2 ** FRACTION_BITS[f32] + _get_exponent_bias(x)
        rounded = t.fma(slope, rounder)
        r = t.fma(slope, rounder - rounded)
        minus_exp2_r = evaluate_polynomial(r, [-c for c in _fit_exp2_fraction()])
        large = minus_exp2_r.fma((_to_bits(rounded) << FRACTION_BITS[f32]).bitcast(f32), 1)
    else:
        middle = (1 + saturation) / 2
        log_erfc = evaluate_polynomial(t - middle, _fit_log_erfc(1, saturation, 27)) - t * t
        large = 1 - exp_nonpositive(log_erfc)
    return copy_sign((magnitude < 1).select(small, large), x)


def power(x: Value, y: Value, approximate: bool) -> Value:
    """Compute exp(y log|x|), with the special cases of C's pow.

    Unless `approximate`, an f32 result is computed in f64, where that formula is exact enough.
    """
    b, wide = x.b, x.dtype if approximate else f64
    magnitude = _abs(x)
    result = exp(y.to(wide) * log(magnitude.to(wide))).to(x.dtype)
    is_integer = b.apply("math.floor", y).equals(y)
    even_floor = b.apply("math.floor", y * 0.5) * 2
    is_odd = is_integer & b.apply("arith.cmpf", even_floor, y, flag="one")
    # 1 to any power is 1. So is the magnitude for -1, unless the power is NaN.
    is_unit = magnitude.equals(1)
    unit_result = (magnitude.equals(x) | y.equals(y)).select(magnitude, y)
    result = is_unit.select(unit_result, result)
    result = is_odd.select(copy_sign(result, x), result)
    is_undefined = (x < 0) & (magnitude < math.inf) & (is_integer ^ 1)
    return y.equals(0).select(1, is_undefined.select(math.nan, result))


@cache
def _split_two_over_pi(count: int) -> list[int]:
    """Return the first pieces of 2 / pi, which come from pi / 2 = sum(k! / (2k + 1)!!)."""
    bits = PIECE_BITS * count
    half_pi, term = 0, 1 << (bits + 64)
    for k in range(1, bits + 65):
        half_pi, term = half_pi + term, term * k // (2 * k + 1)
    digits, mask = (1 << (2 * bits + 64)) // half_pi, (1 << PIECE_BITS) - 1
    return [(digits >> (PIECE_BITS * i)) & mask for i in reversed(range(count))]


def _skip_whole_turns(x: Value) -> tuple[Value, list[Value]]:
    """Scale a huge f64 down below 2^106, and find the eight pieces of 2 / pi that matter for it.

    From 2^(26n + 54) on, its products with the first n pieces are whole turns.
    """
    skips = 32, 16, 8, 4, 2
    pieces = [x.b.constant(f64, piece) for piece in _split_two_over_pi(8 + sum(skips))]
    for skip in skips:
        is_small = _abs(x) < 2.0 ** (PIECE_BITS * skip + 54)
        x = is_small.select(x, x * 2.0 ** (-PIECE_BITS * skip))
        pieces = [is_small.select(near, far) for near, far in zip(pieces, pieces[skip:])]
    return x, pieces


def sine(x: Value, quarter_turns: int) -> Value:
    """Compute sin(x + quarter_turns * pi / 2) in f64, with Payne-Hanek range reduction.

    x and 2 / pi are cut into pieces whose products are exact, and whole turns are dropped from
    each product. That keeps the angle right however large x is.
    """
    b = x.b
    if x.dtype is f64:
        wide, pieces = _skip_whole_turns(x)
    else:
        wide, pieces = x.to(f64), _split_two_over_pi(8)
    high = (_to_bits(wide) & -(1 << (PIECE_BITS + 1))).bitcast(f64)
    remainder = quadrant = b.constant(f64, 0)
    for i, digits in enumerate(pieces):
        piece = digits * 2.0 ** (-PIECE_BITS * (i + 1))
        parts = [high, wide - high] if x.dtype is f64 else [wide]
        for part in parts:
            product = part * piece
            remainder += b.apply("math.roundeven", product * 0.25).fma(-4, product)
            whole = b.apply("math.roundeven", remainder)
            remainder, quadrant = remainder - whole, quadrant + whole

    quadrant = quadrant.to(integer(32)) + quarter_turns
    r = remainder * (math.pi / 2)
    is_sine = (quadrant & 1).equals(0)
    sin_r = r * evaluate_polynomial(
        r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in range(9)]
    )
    cos_r = evaluate_polynomial(r * r, [(-1) ** i / math.factorial(2 * i) for i in range(9)])
    result = is_sine.select(sin_r, cos_r)
    result = (quadrant & 2).equals(0).select(result, result * -1).to(x.dtype)
    if quarter_turns:
        return result
    return x.equals(0).select(x, result)  # This keeps the sign of a zero.


def atan(x: Value) -> Value:
    """Compute atan(x) in f64. Above 1 it is pi / 2 - atan(1 / x)."""
    magnitude = _abs(x).to(f64)
    t = (magnitude > 1).select(1 / magnitude, magnitude)
    for _ in range(2):  # Halving the angle twice makes the series short.
        t = t / (x.b.apply("math.sqrt", t.fma(t, 1)) + 1)
    angle = t * evaluate_polynomial(t * t, [4 * (-1) ** i / (2 * i + 1) for i in range(12)])
    return copy_sign((magnitude > 1).select(math.pi / 2 - angle, angle).to(x.dtype), x)
