"""Elementary functions from plain arithmetic, since GPUs have no library to call.

In f32 and f64 they are within a few units in the last place. The APPROXIMATE forms serve
results of 16 bits or fewer, and may use a GPU's exp2 instruction.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mixr.algebra.scalar import APPROXIMATE
from mixr.dtypes import f32, f64, integer
from mixr.schedules.builder import Value

LOG2_E = math.log2(math.e)
# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
LN2 = {
    f32: (0.693359375, -2.121944400546905827679e-4),
    f64: (0.6931471803691238, 1.9082149292705877e-10),
}
FRACTION_BITS = {f32: 23, f64: 52}


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x.b.constant(x.dtype, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A near-minimax polynomial on [low, high], in powers of the distance from the middle."""
    middle, radius = (low + high) / 2, (high - low) / 2
    nodes = np.polynomial.chebyshev.chebpts1(8 * degree)
    values, series = np.array([function(middle + radius * t) for t in nodes]), np.zeros(degree + 1)
    for _ in range(2):  # The second fit is of what the first one's rounding left over.
        series += np.polynomial.chebyshev.chebfit(
            nodes, values - np.polynomial.chebyshev.chebval(nodes, series), degree
        )
    return [float(c) / radius**i for i, c in enumerate(np.polynomial.chebyshev.cheb2poly(series))]


def _bias(x: Value) -> int:
    return (1 << x.dtype.bits - FRACTION_BITS[x.dtype] - 2) - 1


def _bits(x: Value) -> Value:
    return x.bitcast(integer(x.dtype.bits))


def _magnitude(x: Value) -> Value:
    return x.b.apply("math.absf", x)


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return (_bits(magnitude) | _bits(x) & -(1 << x.dtype.bits - 1)).bitcast(x.dtype)


def exp(x: Value, hardware: bool = False) -> Value:
    """exp(x) = 2^n exp(r), with |r| <= log(2) / 2."""
    if hardware:
        return x.b.apply("math.exp2", x * LOG2_E, flag=APPROXIMATE)
    dtype, bias, (high, low) = x.dtype, _bias(x), LN2[x.dtype]
    least, most = -(bias + FRACTION_BITS[dtype] + 2) / LOG2_E, (bias + 2) / LOG2_E
    x = (x < least).select(least, (x > most).select(most, x))
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    rounder = x.b.constant(dtype, 1.5 * 2.0 ** FRACTION_BITS[dtype])
    rounded = x.fma(LOG2_E, rounder)
    n, exponent = rounded - rounder, _bits(rounded) - _bits(rounder)
    r = n.fma(-low, n.fma(-high, x))
    result = _horner(r, [1 / math.factorial(i) for i in range(8 if dtype is f32 else 14)])
    # In two factors, so that results may overflow or be subnormal.
    for part in exponent >> 1, exponent - (exponent >> 1):
        result *= ((part + bias) << FRACTION_BITS[dtype]).bitcast(dtype)
    return result


@cache
def _exp_tail(degree: int) -> list[float]:
    """(exp(r) - 1) / r for |r| <= log(2) / 2, weighted by how much an error moves exp."""
    r = np.polynomial.chebyshev.chebpts1(64) * math.log(2) / 2
    return np.polynomial.polynomial.polyfit(r, np.expm1(r) / r, degree, w=r / np.exp(r)).tolist()


def exp_to_one(x: Value, flush: bool = False) -> Value:
    """exp(x) for x <= 0, which cannot overflow. With `flush`, what would be subnormal may be 0.

    x is taken to be rounded already, as a difference is. That error dwarfs the one in log(2).
    """
    dtype, fraction = x.dtype, FRACTION_BITS[x.dtype]
    # The power of two is made this much too large, and the polynomial as much too small.
    spare = 0 if flush else fraction + 9
    least = -(_bias(x) + spare) / LOG2_E
    x = (x < least).select(least, x)
    rounder = x.b.constant(dtype, 1.5 * 2.0**fraction + _bias(x) + spare)
    rounded = x.fma(LOG2_E, rounder)
    n = rounded - rounder
    taylor = [1 / math.factorial(i) for i in range(14)]
    series = [c * 2.0**-spare for c in ([1, *_exp_tail(4)] if dtype is f32 else taylor)]
    power = (_bits(rounded) << fraction).bitcast(dtype)
    return _horner(n.fma(-math.log(2), x), series) * power


def log(x: Value) -> Value:
    """log(2^n m) = n log(2) + 2 atanh((m - 1) / (m + 1)), with m between 0.71 and 1.42."""
    dtype, fraction, (high, low) = x.dtype, FRACTION_BITS[x.dtype], LN2[x.dtype]
    tiny = x < 2.0 ** (1 - _bias(x))
    bits = _bits(tiny.select(x * 2.0**fraction, x))
    exponent = (bits - _bits(x.b.constant(dtype, math.sqrt(0.5)))) >> fraction
    f = (bits - (exponent << fraction)).bitcast(dtype) - 1
    n = tiny.select(exponent - fraction, exponent).to(dtype)
    s = f / (f + 2)
    tail = s * s * _horner(s * s, [2 / (2 * i + 3) for i in range(4 if dtype is f32 else 10)])
    result = n.fma(high, f + n.fma(low, s * (tail - f)))
    result = (x > 0).select(result, x.equals(0).select(x.b.constant(dtype, -math.inf), math.nan))
    return x.equals(math.inf).select(x, result)


@cache
def _tanh_over_x(degree: int) -> list[float]:
    return _fit(lambda z: math.tanh(math.sqrt(z)) / math.sqrt(z), 0, 0.36, degree)


def tanh(x: Value, hardware: bool = False) -> Value:
    size, flag = _magnitude(x), APPROXIMATE if hardware else ""
    small = size * _horner(
        x.fma(x, -0.18), _tanh_over_x(3 if hardware else 5 if x.dtype is f32 else 11)
    )
    large = 1 - x.b.apply("arith.divf", 2, exp(size + size, hardware) + 1, flag=flag)
    return _with_sign_of((size < 0.6).select(small, large), x)


@cache
def _erf_over_x(degree: int) -> list[float]:
    return _fit(lambda z: math.erf(math.sqrt(z)) / math.sqrt(z), 0, 1, degree)


@cache
def _log_erfc(low: float, high: float, degree: int) -> list[float]:
    return _fit(lambda x: math.log(math.erfc(x)) + x * x, low, high, degree)


@cache
def _log2_erfc_over_x(low: float, degree: int) -> list[float]:
    """Least squares, weighted by how much an error at each point moves erf. Lowest power first."""
    xs = np.linspace(low, 4, 2000)
    erfc = np.array([math.erfc(x) for x in xs])
    return np.polynomial.polynomial.polyfit(
        xs, np.log2(erfc) / xs, degree, w=erfc * xs / (1 - erfc)
    ).tolist()


@cache
def _exp2_fraction() -> list[float]:
    return _fit(lambda r: 2**r, -0.5, 0.5, 5)


def erf(x: Value, hardware: bool = False) -> Value:
    size = _magnitude(x)
    if hardware:
        t = size.min(4)
        large = 1 - x.b.apply(
            "math.exp2", t * _horner(t, _log2_erfc_over_x(0.002, 5)), flag=APPROXIMATE
        )
        return (size < 2**-8).select(x * (2 / math.sqrt(math.pi)), _with_sign_of(large, x))
    small = size * _horner(x.fma(x, -0.5), _erf_over_x(6 if x.dtype is f32 else 12))
    t = (size > (end := 4 if x.dtype is f32 else 6)).select(end, size)
    if x.dtype is f32:  # erfc is under 0.16 here, so it needs few digits.
        slope, rounder = _horner(t, _log2_erfc_over_x(1, 5)), 1.5 * 2**23 + _bias(x)
        rounded = t.fma(slope, rounder)
        fraction = _horner(t.fma(slope, rounder - rounded), [-c for c in _exp2_fraction()])
        large = fraction.fma((_bits(rounded) << 23).bitcast(f32), 1)
    else:
        large = 1 - exp_to_one(_horner(t - 3.5, _log_erfc(1, end, 27)) - t * t)
    return _with_sign_of((size < 1).select(small, large), x)


def power(x: Value, y: Value, approximate: bool) -> Value:
    """exp(y log|x|), with C's special cases. An f32 result is made in f64, where that is exact enough."""
    b, wide = x.b, x.dtype if approximate else f64
    size = _magnitude(x)
    result = exp(y.to(wide) * log(size.to(wide))).to(x.dtype)
    whole = b.apply("math.floor", y).equals(y)
    odd = whole & b.apply("arith.cmpf", b.apply("math.floor", y * 0.5) * 2, y, flag="one")
    result = size.equals(1).select((size.equals(x) | y.equals(y)).select(size, y), result)
    result = odd.select(_with_sign_of(result, x), result)
    undefined = (x < 0) & (size < math.inf) & (whole ^ 1)
    return y.equals(0).select(1, undefined.select(math.nan, result))


@cache
def _two_over_pi(count: int) -> list[int]:
    """The first pieces of 2 / pi, of 26 bits each, from pi / 2 = sum(k! / (2k + 1)!!)."""
    bits = 26 * count
    half_pi, term = 0, 1 << bits + 64
    for k in range(1, bits + 65):
        half_pi, term = half_pi + term, term * k // (2 * k + 1)
    digits = (1 << 2 * bits + 64) // half_pi
    return [digits >> 26 * i & (1 << 26) - 1 for i in reversed(range(count))]


def _skip_whole_turns(x: Value) -> tuple[Value, list[Value]]:
    """Scale a huge f64 down below 2^106, and find the eight pieces of 2 / pi that matter for it.

    From 2^(26n + 54) on, its products with the first n pieces are whole turns.
    """
    skips = 32, 16, 8, 4, 2
    pieces = [x.b.constant(f64, piece) for piece in _two_over_pi(8 + sum(skips))]
    for skip in skips:
        stays = _magnitude(x) < 2.0 ** (26 * skip + 54)
        x = stays.select(x, x * 2.0 ** (-26 * skip))
        pieces = [stays.select(near, far) for near, far in zip(pieces, pieces[skip:])]
    return x, pieces


def sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2), made in f64.

    x and 2 / pi are cut into pieces whose products are exact, and whole turns are dropped from
    each product. That keeps the angle right however large x is.
    """
    b, wide = x.b, x.to(f64)
    wide, pieces = _skip_whole_turns(wide) if x.dtype is f64 else (wide, _two_over_pi(8))
    high = (_bits(wide) & -(1 << 27)).bitcast(f64)
    turns = quadrant = b.constant(f64, 0)
    for i, digits in enumerate(pieces):
        piece = digits * 2.0 ** (-26 * i - 26)
        for part in [high, wide - high] if x.dtype is f64 else [wide]:
            product = part * piece
            turns += b.apply("math.roundeven", product * 0.25).fma(-4, product)
            whole = b.apply("math.roundeven", turns)
            turns, quadrant = turns - whole, quadrant + whole
    which, r = quadrant.to(integer(32)) + quarter_turns, turns * (math.pi / 2)
    even, odd = ([(-1) ** i / math.factorial(2 * i + k) for i in range(9)] for k in (0, 1))
    size = (which & 1).equals(0).select(r * _horner(r * r, odd), _horner(r * r, even))
    result = (which & 2).equals(0).select(size, size * -1).to(x.dtype)
    return result if quarter_turns else x.equals(0).select(x, result)


def atan(x: Value) -> Value:
    """Above 1 it is pi / 2 - atan(1 / x). Halving the angle twice makes the series short."""
    size = _magnitude(x).to(f64)
    t = (size > 1).select(1 / size, size)
    for _ in range(2):
        t = t / (x.b.apply("math.sqrt", t.fma(t, 1)) + 1)
    angle = t * _horner(t * t, [4 * (-1) ** i / (2 * i + 1) for i in range(12)])
    return _with_sign_of((size > 1).select(math.pi / 2 - angle, angle).to(x.dtype), x)
