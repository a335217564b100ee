"""Resize, from the formulas of ONNX's specification, with exact fractions for the positions."""

import math
from fractions import Fraction

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.reference.arrays import Array

HALF = Fraction(1, 2)


def _position(mode: str, i: int, old: int, new: int, scale: Fraction) -> Fraction:
    if mode == "asymmetric":
        return i / scale
    if new == 1 and mode != "half_pixel":
        return Fraction(0)
    if mode == "align_corners":
        return Fraction(i * (old - 1), new - 1)
    return (i + HALF) / scale - HALF


def _nearest(mode: str, x: Fraction) -> int:
    if mode == "round_prefer_floor":
        return math.ceil(x - HALF)
    if mode == "round_prefer_ceil":
        return math.floor(x + HALF)
    return math.floor(x) if mode == "floor" else math.ceil(x)


def _keys(distance: Array, a: float) -> Array:
    """Keys's cubic kernel."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * distance**3 - 5 * a * distance**2 + 8 * a * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0.0))


def resize(op: mx.ResizeOp, x: Array) -> Array:
    mode, coordinates = op.choice("mode"), op.choice("coordinate_transformation_mode")
    if mode != "nearest":
        x = x.astype(np.float64, copy=False)
    for axis, (old, new, scale) in enumerate(zip(x.shape, op.type.shape, op.factors)):
        positions = [_position(coordinates, i, old, new, scale) for i in range(new)]
        if positions == list(range(old)):
            continue
        if mode == "nearest":
            picks = [_nearest(op.choice("nearest_mode"), p) for p in positions]
            x = np.take(x, np.array(picks, np.int64), axis, mode="clip")
            continue
        below = np.array([math.floor(p) for p in positions], np.int64)
        beyond = np.array([float(p % 1) for p in positions]).reshape(-1, *[1] * (x.ndim - axis - 1))
        result = 0.0
        for tap in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            distance = np.abs(beyond - tap)
            weight = 1 - distance if mode == "linear" else _keys(distance, op.coefficient)
            result = result + weight * np.take(x, below + tap, axis, mode="clip")
        x = np.asarray(result)
    return x if op.type.dtype.is_float or mode == "nearest" else np.rint(x)
