"""The elementwise ops."""

import math
from collections.abc import Callable

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dtypes import f32
from mixr.reference.arrays import Array, narrow, rounded, to_tf32, widen


def _erf(x: Array) -> Array:
    """A Taylor step from the nearest multiple of 1/256, since math.erf takes no arrays."""
    table = np.array([math.erf(i / 256) for i in range(6 * 256 + 1)])
    size = np.minimum(np.abs(x), 6.0)
    nearest = np.rint(np.nan_to_num(size) * 256)
    at, step = nearest / 256, size - nearest / 256
    # The n-th derivative of exp(-x^2) is (-1)^n H_n(x) exp(-x^2), with Hermite's H_n.
    before, hermite, power, series = 0.0, 1.0, step, 0.0
    for n in range(6):
        series = series + hermite * power
        before, hermite = hermite, 2 * at * hermite - 2 * n * before
        power = power * -step / (n + 2)
    erf = table[nearest.astype(np.int64)] + 2 / math.sqrt(math.pi) * np.exp(-at * at) * series
    return np.copysign(erf, x)


def _extreme(a: Array, b: Array, greatest: bool) -> Array:
    """NaN wins, and -0 is less than +0."""
    if a.dtype.kind != "f":
        return np.maximum(a, b) if greatest else np.minimum(a, b)
    tie = np.where(np.signbit(a) == greatest, b, a)
    return np.where(a == b, tie, np.maximum(a, b) if greatest else np.minimum(a, b))


def divide(a: Array, b: Array) -> Array:
    """Integers truncate toward zero, and give 0 for a divisor of 0."""
    if a.dtype.kind == "f":
        return a / b
    divisor = np.where(b == 0, np.ones_like(b), b)
    return np.where(b == 0, np.zeros_like(a), (a - np.fmod(a, divisor)) // divisor)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.power(a, b)
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b >= 0) | (np.abs(a) == 1), whole, np.zeros_like(whole))


def _real(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64, copy=False))


PLAIN: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "neg": np.negative,
    "ceil": lambda x: np.ceil(x) if x.dtype.kind == "f" else x,
    "floor": lambda x: np.floor(x) if x.dtype.kind == "f" else x,
    "relu": lambda x: _extreme(x, np.zeros((), x.dtype), greatest=True),
    "recip": lambda x: divide(np.ones((), x.dtype), x),
    "exp": _real(np.exp),
    "log": _real(np.log),
    "sqrt": _real(np.sqrt),
    "rsqrt": _real(lambda x: 1 / np.sqrt(x)),
    "tanh": _real(np.tanh),
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "nearbyint": np.rint,
    "isnan": np.isnan,
    "fmod": np.fmod,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "pow": _power,
    "max": lambda a, b: _extreme(a, b, greatest=True),
    "min": lambda a, b: _extreme(a, b, greatest=False),
    "equal": np.equal,
    "greater": np.greater,
    "greater_or_equal": np.greater_equal,
    "less": np.less,
    "less_or_equal": np.less_equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "clip": lambda x, low, high: _extreme(_extreme(x, low, True), high, False),
    "dequantizelinear": lambda x, scale, bias=0: (x.astype(np.float64) - bias) * scale,
}


def elementwise(op: mx.ElementwiseOp, operands: list[Array]) -> Array:
    dtype = op.type.dtype
    if isinstance(op, mx.ConvertOp):
        return rounded(to_tf32(operands[0]) if op["precision"] == "tf32" else operands[0], dtype)
    if isinstance(op, mx.BitCastOp):
        return widen(narrow(operands[0], op.inputs[0].dtype).view(dtype.numpy), dtype)
    if isinstance(op, mx.QuantizeLinearOp):
        x, scale, *bias = operands
        # Which integer a near tie becomes is decided in f32, as the op is defined for f32.
        wide = op.inputs[0].dtype.bits > 32
        steps = x / scale if wide else rounded(rounded(x, f32) / rounded(scale, f32), f32)
        steps = steps if dtype.is_float else np.rint(steps)
        return rounded(np.clip(steps + (bias[0] if bias else 0), *dtype.limits), dtype)
    result = np.asarray(PLAIN[op.kind](*operands))
    return result.astype(np.float64, copy=False) if dtype.is_float else rounded(result, dtype)
