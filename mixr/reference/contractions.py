"""Dots and convolutions."""

import itertools

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.reference.arrays import Array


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


def convolution(op: mx.AnyConvolutionOp, x: Array, w: Array) -> Array:
    """One matrix product for each tap of the filter."""
    windows, groups, (batch, channels, *lengths) = op.windows, op.groups, op.type.shape
    backwards = isinstance(op, mx.BackwardsDataConvolutionOp)
    dense = x.shape[2:] if backwards else lengths
    sums = np.float64 if op.type.dtype.is_float else np.int64
    if backwards:
        padded = [a.low + n + a.high for a, n in zip(windows, lengths)]
        result = np.zeros((batch, channels, *padded), sums)
    else:
        x = np.pad(x, [(0, 0), (0, 0), *((a.low, a.high) for a in windows)])
        result = np.zeros(op.type.shape, sums)

    for tap in itertools.product(*(range(a.taps) for a in windows)):
        starts = [t * a.dilation for t, a in zip(tap, windows)]
        touched = [
            slice(s, s + (n - 1) * a.stride + 1, a.stride)
            for s, n, a in zip(starts, dense, windows)
        ]
        weights = w[(..., *tap)].reshape(groups, w.shape[0] // groups, w.shape[1])
        source = x if backwards else x[(..., *touched)]
        source = source.reshape(batch, groups, x.shape[1] // groups, int(np.prod(dense)))
        part = _matmul(weights.swapaxes(1, 2) if backwards else weights, source)
        result[(..., *touched) if backwards else ...] += part.reshape(batch, channels, *dense)

    if backwards:
        return result[(..., *(slice(a.low, a.low + n) for a, n in zip(windows, lengths)))]
    return result
