"""These special functions take and give f64, so that their steps lose nothing that an f32 can show."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mixr.frontend.builder.tensors import Tensor

BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6
"""These are B2, B4 and so on, from which the gamma functions get their asymptotic series."""
GAMMA_SHIFT = 10
"""The gamma functions reach their series by so many steps of their recurrences."""


def _evaluate_polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Use Horner's rule. The constant term is the first."""
    return reduce(lambda y, c: y * x + c, coefficients[-2::-1], x.like(coefficients[-1]))


def erfc(x: Tensor) -> Tensor:
    """Where 1 - erf(x) would cancel, use the even part of Laplace's continued fraction."""
    square = (far := x.op("min", 30)) * far
    fraction = square + 24.5
    for k in range(12, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    tail = far * square.op("neg").op("exp") / (fraction * math.sqrt(math.pi))
    return (x > 2.5).select(tail, 1 - x.op("erf"))


def invert_erf(x: Tensor) -> Tensor:
    """Refine Winitzki's approximation by Halley's method."""
    magnitude, a = x.op("abs"), 0.147
    log = (magnitude * magnitude).op("neg").op("log1p")
    middle = log / 2 + 2 / (math.pi * a)
    y = ((middle * middle - log / a).op("sqrt") - middle).op("sqrt")
    y = (magnitude < 1e-3).select(magnitude * (math.sqrt(math.pi) / 2), y)
    for _ in range(2):
        step = (y.op("erf") - magnitude) * (y * y).op("exp") * (math.sqrt(math.pi) / 2)
        y -= step / (y * step + 1)
    y = magnitude.equals(1).select(math.inf, y)
    return (x < 0).select(y.op("neg"), x.equals(0).select(x, y))


def _reduce_angle(x: Tensor) -> Tensor:
    """Return pi times x, less the nearest multiple of pi."""
    return (x - x.op("nearbyint")) * math.pi


def log_gamma(x: Tensor) -> Tensor:
    """Return the logarithm of the gamma function's magnitude, by Stirling's series and reflection."""
    y = (x < 0).select(1 - x, x)
    near = y.op("min", GAMMA_SHIFT)
    skipped = reduce(lambda product, i: product * (near + i), range(1, GAMMA_SHIFT), near)
    z = (is_near := y < GAMMA_SHIFT).select(y + GAMMA_SHIFT, y)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    series = _evaluate_polynomial(1 / (z * z), terms) / z + math.log(2 * math.pi) / 2
    result = (z - 0.5) * z.op("log") - z + series - is_near.select(skipped.op("log"), 0)
    reflected = (math.pi / _reduce_angle(x).op("sin").op("abs")).op("log") - result
    result = (x.equals(1) | x.equals(2)).select(0, (x < 0).select(reflected, result))
    return x.op("abs").equals(math.inf).select(math.inf, result)


def polygamma(order: int, x: Tensor) -> Tensor:
    """Return a derivative of the digamma function, which is itself of order 0."""
    y, sign = (x < 0).select(1 - x, x.op("abs") if order else x), (-1) ** (order + 1)
    inverse = 1 / (y + GAMMA_SHIFT)

    def raise_to(base: Tensor, exponent: int) -> Tensor:
        return base if exponent == 1 else base.op("pow", exponent)

    # The sum of (y + i)^-(order + 1) has its first terms, and then Euler and Maclaurin's formula.
    total = raise_to(inverse, order) / order if order else inverse.op("log")
    terms = [
        b * math.comb(2 * k + order, order) / (2 * k + order) for k, b in enumerate(BERNOULLI, 1)
    ]
    series = _evaluate_polynomial(inverse * inverse, terms) * inverse + 0.5
    total += series * raise_to(inverse, order + 1)
    for i in reversed(range(GAMMA_SHIFT)):
        total += raise_to(1 / (y + i if i else y), order + 1)
    result = total * float(sign * math.factorial(order))

    derivative = np.polynomial.Polynomial([0, math.pi])  # This is a polynomial in cot(pi x).
    for _ in range(order):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    angle = _reduce_angle(x)
    reflection = _evaluate_polynomial(angle.op("cos") / angle.op("sin"), derivative.coef.tolist())
    reflected = angle.equals(0).select(
        sign * math.inf if order else math.nan, result * -sign - reflection
    )
    return (x < 0).select(reflected, result)


def bessel_i0(x: Tensor) -> Tensor:
    """Return the modified Bessel function of order 0, by its power series or its asymptotic one."""
    x = x.op("abs")
    near = _evaluate_polynomial(x * x / 4, [1 / math.factorial(k) ** 2 for k in range(30)])
    terms = [math.factorial(2 * k) ** 2 / (32**k * math.factorial(k) ** 3) for k in range(16)]
    far = _evaluate_polynomial(1 / x, terms) * x.op("exp") / (x * (2 * math.pi)).op("sqrt")
    return (x < 16).select(near, far)
