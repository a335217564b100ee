"""These are the elementwise functions that have no op of their own."""

import math
from collections.abc import Callable

from mixr.frontend.builder.tensors import Tensor

LARGE_ARGUMENT = 1e9
"""Above this, x^2 + 1 is x^2 in f64."""


def _copy_sign(magnitude: Tensor, x: Tensor) -> Tensor:
    """Give `magnitude` the sign of `x`, as an odd function needs. A zero keeps its own sign."""
    return (x < 0).select(magnitude.op("neg"), (x > 0).select(magnitude, x))


def _half_exp(x: Tensor) -> Tensor:
    """Return exp(x) / 2, which is finite for slightly larger x than exp(x) is."""
    root = (x / 2).op("exp")
    return root * (root / 2)


def _sinh(x: Tensor) -> Tensor:
    magnitude = x.op("abs")
    grown = magnitude.op("expm1")
    return _copy_sign(
        (magnitude > 700).select(_half_exp(magnitude), (grown + grown / (grown + 1)) / 2), x
    )


def _cosh(x: Tensor) -> Tensor:
    half = _half_exp(x.op("abs"))
    return half + 0.25 / half


def _asinh(x: Tensor) -> Tensor:
    magnitude = x.op("abs")
    near = (magnitude + magnitude * magnitude / (1 + (1 + magnitude * magnitude).op("sqrt"))).op(
        "log1p"
    )
    return _copy_sign(
        (magnitude > LARGE_ARGUMENT).select(magnitude.op("log") + math.log(2), near), x
    )


def _acosh(x: Tensor) -> Tensor:
    near = (x - 1 + (x - 1).op("sqrt") * (x + 1).op("sqrt")).op("log1p")
    return (x > LARGE_ARGUMENT).select(x.op("log") + math.log(2), near)


# Each is computed in f64, so that the steps lose nothing that the result can show.
COMPOSED: dict[str, Callable[[Tensor], Tensor]] = {
    "Tan": lambda x: x.op("sin") / x.op("cos"),
    "Asin": lambda x: (x / ((1 - x) * (1 + x)).op("sqrt")).op("atan"),
    "Acos": lambda x: ((1 - x) / (1 + x)).op("sqrt").op("atan") * 2,
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: (x.op("log1p") - x.op("neg").op("log1p")) / 2,
}


def softplus(x: Tensor) -> Tensor:
    return x.op("relu") + x.op("abs").op("neg").op("exp").op("log1p")


def elu(x: Tensor, alpha: float) -> Tensor:
    return (x < 0).select(x.op("expm1") * alpha, x)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).op("min", 1).op("max", 0)


def find_sign(x: Tensor) -> Tensor:
    """Return -1, 0 or 1, and NaN for a NaN."""
    if x.dtype.is_unsigned:
        return (x > 0).select(1, x)
    return (x > 0).select(1, (x < 0).select(-1, x.op("abs")))


def take_remainder(a: Tensor, b: Tensor) -> Tensor:
    """Return the remainder that has the divisor's sign."""
    remainder = a.op("fmod", b)
    if a.dtype.is_unsigned:
        return remainder
    if a.dtype.is_float:
        remainder = remainder.equals(0).select((b < 0).select(-0.0, b.like(0.0)), remainder)
    return (((remainder < 0) ^ (b < 0)) & ~remainder.equals(0)).select(remainder + b, remainder)
