"""These norms compute in f32 at least, and leave their scale and bias to the caller."""

from collections.abc import Sequence

import numpy as np

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import f16
from mixr.frontend.builder.tensors import Tensor, widen_to_f32


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return (x - mean) / deviation, the mean, and the inverse of the deviation.

    The variance is that of the centred values, so nothing cancels.
    """
    mean = widen_to_f32(x).reduce("mean", axes)
    centred = widen_to_f32(x) - mean
    inverse = ((centred * centred).reduce("mean", axes) + epsilon).op("rsqrt")
    return centred * inverse, mean, inverse


def divide_by_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """Return x over its root mean square, and the inverse of that root."""
    x = widen_to_f32(x)
    inverse = ((x * x).reduce("mean", axes) + epsilon).op("rsqrt")
    return x * inverse, inverse


def stays_in_f16_range(weights: Array, scaled: Array) -> bool:
    """Return whether scaling leaves each filter in f16's normal range, to which it may be rounded."""
    before, after = (np.abs(filters).max(axis=1) for filters in (weights, scaled))
    least, greatest = float(f16.finfo.smallest_normal), f16.limits[1]
    underflows = (after > 0) & (after < np.minimum(before / 2, least))
    overflows = after > np.maximum(before, greatest)
    return not (underflows | overflows).any()
