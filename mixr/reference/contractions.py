"""Dots and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.reference.arrays import Array

PATCH_ELEMENTS = 1 << 24


def _matmul(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a @ b
    if max(a.itemsize, b.itemsize) == 1:  # Exact in float64, which is far quicker.
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    return a.astype(np.int64) @ b.astype(np.int64)


def dot(a: Array, b: Array, *scales: Array) -> Array:
    if scales:
        a, b = a * scales[0], b * scales[1]
    return _matmul(a, b.reshape(b.shape[-2:]) if b.ndim != a.ndim else b)


def _touched(
    op: mx.AnyConvolutionOp, tap: tuple[int, ...], lengths: Sequence[int]
) -> tuple[Any, ...]:
    """The positions of the padded image that one tap meets, over all the windows."""
    starts = [t * a.dilation for t, a in zip(tap, op.windows)]
    return (
        ...,
        *(
            slice(s, s + (n - 1) * a.stride + 1, a.stride)
            for s, n, a in zip(starts, lengths, op.windows)
        ),
    )


def convolution(op: mx.AnyConvolutionOp, x: Array, w: Array) -> Array:
    """For each image, matrix products over as many taps at a time as fit in memory.

    Padding is multiplied as zeros, unless a weight is not finite. Then taps go one at a time, and
    each adds only to the results for which it meets a pixel.
    """
    if isinstance(op, mx.BackwardsDataConvolutionOp):
        return _backwards(op, x, w)
    groups, lengths = op.groups, op.type.shape[2:]
    padding, finite = [(a.low, a.high) for a in op.windows], np.isfinite(w).all()
    is_pixel = np.pad(np.ones(x.shape[2:], np.bool_), padding)
    x = np.pad(x, [(0, 0), (0, 0), *padding])
    result = np.zeros(op.type.shape, np.float64 if x.dtype.kind == "f" else np.int64)
    taps, pixels = list(np.ndindex(w.shape[2:])), math.prod(lengths)
    at_once = max(1, PATCH_ELEMENTS // max(1, x.shape[1] * pixels)) if finite else 1
    for some in (taps[i : i + at_once] for i in range(0, len(taps), at_once)):
        depth, places = w.shape[1] * len(some), [_touched(op, tap, lengths) for tap in some]
        weights = np.stack([w[(..., *tap)] for tap in some], 2).reshape(
            groups, w.shape[0] // groups, depth
        )
        for image, total in zip(x, result):
            patches = np.stack([image[place] for place in places], 1).reshape(groups, depth, pixels)
            sums = _matmul(weights, patches).reshape(total.shape)
            total += sums if finite else np.where(is_pixel[places[0]], sums, 0)
    return result


def _backwards(op: mx.BackwardsDataConvolutionOp, x: Array, w: Array) -> Array:
    groups, (batch, channels, *lengths), dense = op.groups, op.type.shape, x.shape[2:]
    padded = [a.low + n + a.high for a, n in zip(op.windows, lengths)]
    result = np.zeros((batch, channels, *padded), np.float64 if x.dtype.kind == "f" else np.int64)
    source = x.reshape(batch, groups, x.shape[1] // groups, math.prod(dense))
    for tap in np.ndindex(w.shape[2:]):
        weights = w[(..., *tap)].reshape(groups, w.shape[0] // groups, w.shape[1]).swapaxes(1, 2)
        result[_touched(op, tap, dense)] += _matmul(weights, source).reshape(
            batch, channels, *dense
        )
    return result[(..., *(slice(a.low, a.low + n) for a, n in zip(op.windows, lengths)))]
