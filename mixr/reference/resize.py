"""Resize, from the formulas of ONNX's specification, with exact fractions for the positions."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.resize import Stretch
from mixr.reference.arrays import Array, rounded

HALF = Fraction(1, 2)
ROUNDED_ZERO = 2.0**-48
"""A weight below this is a zero of the filter that rounding has missed."""


def _position(mode: str, i: int, axis: Stretch) -> Fraction:
    if mode == "asymmetric":
        return i / axis.scale
    if mode == "tf_half_pixel_for_nn":
        return (i + HALF) / axis.scale
    if mode == "tf_crop_and_resize":
        (start, end), share = axis.region, Fraction(i, axis.new - 1) if axis.new > 1 else HALF
        return (start + share * (end - start)) * (axis.old - 1)
    if axis.new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return Fraction(0)
    if mode == "align_corners":
        return Fraction(i * (axis.old - 1), axis.new - 1)
    centring = (axis.old - axis.new / axis.scale) / 2 if mode == "half_pixel_symmetric" else 0
    return (i + HALF) / axis.scale - HALF + centring


def _nearest(mode: str, x: Fraction) -> int:
    if mode == "round_prefer_floor":
        return math.ceil(x - HALF)
    if mode == "round_prefer_ceil":
        return math.floor(x + HALF)
    return math.floor(x) if mode == "floor" else math.ceil(x)


def _keys(distance: Array, a: float) -> Array:
    """Keys's cubic kernel."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0.0))


def _indices(whole: Iterable[int]) -> Array:
    """A crop's region may lie further out than 64 bits reach."""
    return np.array([max(-(2**62), min(n, 2**62)) for n in whole], np.int64)


def _list_taps(op: mx.ResizeOp, stretch: Stretch, positions: list[Fraction]) -> tuple[Array, Array]:
    """Return the source index and the weight of each tap: a row a tap, a column a position."""
    linear = op.choice("mode") == "linear"
    scale = min(stretch.scale, Fraction(1)) if op["antialias"] else Fraction(1)
    reach = math.ceil((1 if linear else 2) / scale)
    offsets = np.arange(1 - reach, reach + 1)[:, None]
    indices = _indices(map(math.floor, positions)) + offsets
    distance = np.abs(np.array([float(p % 1) for p in positions]) - offsets) * float(scale)
    weights = np.maximum(1 - distance, 0) if linear else _keys(distance, op.coefficient)
    if op["exclude_outside"]:
        weights[(indices < 0) | (indices >= stretch.old)] = 0
    if op["exclude_outside"] or scale < 1:
        weights = weights / weights.sum(0)
    return indices, np.where(np.abs(weights) < ROUNDED_ZERO, 0.0, weights)


def _filter(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    """Mix the taps along one axis. A tap of weight zero does not exist."""
    result = np.zeros(())
    for index, weight in zip(indices, weights):
        term = np.take(x, index, axis, mode="clip")
        term[(*[slice(None)] * axis, weight == 0)] = 0
        result = result + weight.reshape(-1, *[1] * (x.ndim - axis - 1)) * term
    return result


def _resample(op: mx.ResizeOp, x: Array, power: int) -> tuple[Array, Array]:
    """Apply each weight's `power`. Also return which results lie outside a crop's source."""
    coordinates, outside = op.choice("coordinate_transformation_mode"), np.zeros((), np.bool_)
    for axis, stretch in op.stretches.items():
        positions = [_position(coordinates, i, stretch) for i in range(stretch.new)]
        if positions == list(range(stretch.old)):
            continue
        if op.choice("mode") == "nearest":
            picks = [_nearest(op.choice("nearest_mode"), p) for p in positions]
            x = np.take(x, _indices(picks), axis, mode="clip")
        else:
            indices, weights = _list_taps(op, stretch, positions)
            x = _filter(x, axis, indices, weights**power)
        if coordinates == "tf_crop_and_resize":
            beyond = np.array([not 0 <= p <= stretch.old - 1 for p in positions], np.bool_)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - axis - 1))
    return x, outside


def resize(op: mx.ResizeOp, x: Array) -> Array:
    if not op.type.count:
        return np.zeros(op.type.shape, x.dtype)
    nearest = op.choice("mode") == "nearest"
    x, outside = _resample(op, x if nearest else x.astype(np.float64, copy=False), power=1)
    x = x if op.type.dtype.is_float or nearest else rounded(np.rint(x), op.type.dtype)
    fill = rounded(np.array(float(op["extrapolation_value"] or 0)), op.type.dtype)
    return np.where(outside, fill, x) if outside.any() else x


def resize_variance(op: mx.ResizeOp, variance: Array) -> Array:
    """Return the variance of each result, if each tap has an independent error of `variance`.

    The weights are squared, nothing is rounded, and an extrapolated result has no variance.
    """
    if not op.type.count:
        return np.zeros(op.type.shape)
    variance, outside = _resample(op, variance.astype(np.float64, copy=False), power=2)
    return np.where(outside, 0.0, variance)
