"""Add overlapping windows into an image, as Col2Im does. Each pixel reads its taps, so nothing scatters."""

import math
from collections.abc import Sequence

from mixr.algebra import sizes
from mixr.dtypes import i64
from mixr.frontend.builder.convolutions import WindowGeometry
from mixr.frontend.builder.tensors import Tensor, widen_to_f32

MAX_SHIFTS = 49
"""A pixel with up to so many terms is a sum of views. With more, it gathers them in a loop."""


def fold_windows(x: Tensor, sides: Sequence[int], window: WindowGeometry) -> Tensor:
    """`x` has the axes (batch, channel, *taps, *windows)."""
    rank, steps = len(sides), [*zip(window.strides, window.dilations)]
    taps = x.shape[2 : 2 + rank]
    shifts = math.prod(-(-n // stride) for n, stride in zip(taps, window.strides))
    is_plain = not sizes.is_symbolic(*sides, *taps) and all(1 in pair for pair in steps)
    if not is_plain or shifts > MAX_SHIFTS:
        return _gather_taps(x, sides, window)
    y = widen_to_f32(x) if x.dtype.is_float else x
    for i, step in enumerate(steps):
        y = _add_shifted(y, 2, 2 + rank - i, *step).move_axis(2, -1)
        low, length = window.low_pads[i], y.shape[-1]
        if (missing := low + sides[i] - length) > 0:  # No window reaches the last pixels.
            y = _pad_axis(y, y.rank - 1, 0, missing)
        y = y.take_run(y.rank - 1, low, sides[i])
    return y.to(x.dtype)


def _pad_axis(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    pads = [n * (i == axis) for n in (low, high) for i in range(x.rank)]
    return x.op("pad", 0, pads=pads) if low or high else x


def _add_shifted(x: Tensor, tap_axis: int, axis: int, stride: int, dilation: int) -> Tensor:
    """Make one axis of pixels, in the place of the taps, from those and from an axis of windows.

    Tap q*stride + r of window b lands on pixel (b + q)*stride + r, so each q is one shifted slice.
    """
    taps = x.shape[tap_axis]
    shifts, terms = -(-taps // stride), list[Tensor]()
    for q in range(shifts):
        count = min(stride, taps - q * stride)
        part = _pad_axis(x.take_run(tap_axis, q * stride, count), tap_axis, 0, stride - count)
        terms.append(_pad_axis(part, axis, q * dilation, (shifts - 1 - q) * dilation))
    y = sum(terms[1:], terms[0]).move_axis(axis, tap_axis)
    return y.reshape(*y.shape[:tap_axis], y.shape[tap_axis] * stride, *y.shape[tap_axis + 2 :])


def _gather_taps(x: Tensor, sides: Sequence[int], window: WindowGeometry) -> Tensor:
    rank, iota = len(sides), x.builder.iota
    taps, counts = x.shape[2 : 2 + rank], x.shape[2 + rank :]
    order = (2 + axis + i * rank for axis in range(rank) for i in range(2))
    x = x.transpose(0, 1, *order).reshape(*x.shape[:2], *(t * n for t, n in zip(taps, counts)))
    for i in reversed(range(rank)):
        stride, dilation = window.strides[i], window.dilations[i]
        shape = sides[i], -(-taps[i] // stride) if dilation == 1 else taps[i]
        pixel, tap = iota(shape, 0, i64) + window.low_pads[i], iota(shape, 1, i64)
        tap = tap * stride + pixel.op("fmod", stride) if dilation == 1 else tap
        start = pixel - tap * dilation
        block = start / stride
        covers = (tap < taps[i]) & (start >= 0) & (block < counts[i]) & start.equals(block * stride)
        terms = x.op("gather", covers.select(tap * counts[i] + block, 0), axis=2 + i)
        x = covers.reshape(*shape, *[1] * (terms.rank - 4 - i)).select(terms, 0)
    return x.reduce("sum", range(3, 3 + 2 * rank, 2), keep=False)
