"""These are the reductions that take several ops. 16-bit floats reduce in f32."""

import math
from collections.abc import Sequence

from mixr.dtypes import f16, f64
from mixr.frontend.builder.tensors import Tensor, widen_to_f32

Axes = Sequence[int]


def to_wide_float(x: Tensor) -> Tensor:
    return widen_to_f32(x) if x.dtype.is_float else x.to(f64)


def _log_sum_shifted_exp(shifted: Tensor, axes: Axes) -> Tensor:
    """Return log(sum(exp(x))) for an x whose maximum is 0.

    The maximum's term of 1 is left to log1p, so that a tiny rest still counts.
    """
    is_maximum = ~(shifted < 0)  # An infinite maximum is shifted to NaN.
    rest = is_maximum.select(0, shifted.op("exp")).reduce("sum", axes)
    return (rest + (is_maximum.to(shifted.dtype).reduce("sum", axes) - 1)).op("log1p")


def log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    maximum = to_wide_float(x).reduce("max", axes)
    return (maximum.op("abs") < math.inf).select(
        maximum + _log_sum_shifted_exp(to_wide_float(x) - maximum, axes), maximum
    )


def find_arg_extreme(x: Tensor, kind: str, axis: int, last: bool = False) -> Tensor:
    """Return the index of the first, or `last`, maximum or minimum. A NaN counts as one."""
    is_extreme = x.equals(x.reduce(kind, [axis])) | x.is_nan()
    if last:
        return is_extreme.select(x.iota(axis), -1).reduce("max", [axis])
    return is_extreme.select(x.iota(axis), x.shape[axis]).reduce("min", [axis])


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """Follow ONNX's reference: a finite element gives -inf beside one +inf, and NaN beside several."""
    maximum = (wide := widen_to_f32(x)).reduce("max", [axis])
    shifted = wide - maximum
    if x.dtype is f16:  # It cannot hold the tiny rest that log1p would keep.
        total = (shifted < 0).select(shifted.op("exp"), 1).reduce("sum", [axis]).op("log")
    else:
        total = _log_sum_shifted_exp(shifted, [axis])
    return shifted - (maximum.equals(math.inf) & (total > 0)).select(math.nan, total)
