"""Cut or extend an axis, whose length and bounds may be symbolic."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from mixr.algebra import sizes
from mixr.dtypes import i64
from mixr.frontend.builder.assumptions import ENDLESS, Assumptions
from mixr.frontend.builder.size_folding import Condition
from mixr.frontend.builder.tensors import Tensor, arange, check_table_size

MAX_ASSUMED_LENGTH = 8
"""A slice of up to so many elements is assumed to fit an open axis. A longer one may be cut short."""


def slice_axis(x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    """Slice one axis. A negative bound counts from the end, and both are then clamped to the axis."""
    length, assumptions = x.shape[axis], x.builder.assumptions
    if not sizes.is_symbolic(length, start, end):
        return x.take(axis, range(length)[max(start, -length) : end : step])
    if assumptions.is_from_data(length, start, end):
        return _slice_exactly(x, axis, start, end, step)
    first, last = (n if assumptions.decide(n) else n + length for n in (start, end))
    if step > 0:
        first = _clamp(assumptions, assumptions.maximum, first, 0, start)
        last = _clamp(assumptions, assumptions.minimum, last, length, end)
    else:
        first = _clamp(assumptions, assumptions.maximum, first, 0, 0)
        first = _clamp(assumptions, assumptions.minimum, first, length - 1, start)
        last = _clamp(assumptions, assumptions.maximum, last, -1, end)
    distance = last - first if step > 0 else first - last
    if assumptions.proves(-distance):
        return x.take_run(axis, 0, 0)
    if assumptions.proves(abs(step) - distance):
        assumptions.assume(distance - 1)
        return x.take_run(axis, first, 1)
    return x.take_run(axis, first, -(-distance // abs(step)), step)


def _slice_exactly(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    """Assume nothing of sizes from data. Slices of equal lengths, as x[1:] and x[:-1], get equal sizes."""
    length, assumptions = x.shape[axis], x.builder.assumptions

    def wrap(bound: int) -> int:
        if assumptions.proves(bound) or assumptions.proves(-bound - 1):
            return bound if assumptions.proves(bound) else bound + length
        return bound + length * Condition(-bound - 1).to_size()

    first, last = assumptions.maximum(wrap(start), 0), wrap(end)
    if step > 0:
        distance = assumptions.minimum(last, length) - first
        first = assumptions.minimum(first, length)
    else:
        first = assumptions.minimum(first, length - 1)
        distance = first - assumptions.maximum(last, -1)
    if assumptions.proves(-distance):
        return x.take_run(axis, 0, 0)
    count = -(-sizes.maximum(distance, 0) // min(abs(step), ENDLESS))
    return x.take_run(axis, first, count, step)


def _clamp(
    assumptions: Assumptions, choose: Callable[[int, int], int], bound: int, edge: int, given: int
) -> int:
    """Keep a bound from passing an edge of its axis. It is assumed not to, unless it is a far number.

    A symbolic bound comes from the shapes that the slice has to fit. A far number is a window or a
    truncation, which ordinary calls are on both sides of.
    """
    chosen = choose(bound, edge)
    if chosen in (bound, edge) or not sizes.is_symbolic(given) and abs(given) > MAX_ASSUMED_LENGTH:
        return chosen
    assumptions.assume(edge - bound if choose == assumptions.minimum else bound - edge)
    return bound


def pad_axis(x: Tensor, axis: int, low: int, high: int, mode: str, fill: Tensor | float) -> Tensor:
    """Pad one axis in the mode "constant", "edge", "reflect" or "wrap". A negative pad cuts."""
    assumptions = x.builder.assumptions
    if mode == "constant" and any(_may_cut_or_add(assumptions, n) for n in (low, high)):
        pads = [sizes.maximum(n, 0) * (i == axis) for n in (low, high) for i in range(x.rank)]
        count = x.shape[axis] + low + high
        return x.op("pad", fill, pads=pads).take_run(axis, sizes.maximum(low, 0) - low, count)
    added = [n if _is_added(assumptions, n) else 0 for n in (low, high)]
    cut = added[0] - low, added[1] - high
    if mode == "constant":
        pads = [0] * (2 * x.rank)
        pads[axis], pads[x.rank + axis] = added
        if added != [0, 0]:
            x = x.op("pad", fill, pads=pads)
        x = _crop(x, axis, *cut)
    elif (low, high) == (0, 0):
        return x
    elif sizes.is_symbolic(x.shape[axis], low, high):
        x = _repeat_border(_crop(x, axis, *cut), axis, added[0], added[1], mode)
    else:
        check_table_size((length := x.shape[axis]) + sum(added))
        x = x.take(
            axis, np.pad(arange(length)[cut[0] : max(length - cut[1], 0)], added, cast(Any, mode))
        )
    return x


def _may_cut_or_add(assumptions: Assumptions, pad: int) -> bool:
    """Tell whether only data decide a pad's sign, as when what was found is fitted to a fixed length."""
    has_sign = assumptions.proves(pad) or assumptions.proves(-pad)
    return assumptions.is_from_data(pad) and not has_sign


def _is_added(assumptions: Assumptions, pad: int) -> bool:
    """Tell whether a pad adds elements, as a symbolic one is assumed to unless it never can."""
    if assumptions.proves(-pad):
        return False
    assumptions.assume(pad)
    return True


def _crop(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    count = x.shape[axis] - low - high
    if (low, high) == (0, 0):
        return x
    return x.take_run(axis, low, 0 if x.builder.assumptions.proves(-count) else count)


def _repeat_border(x: Tensor, axis: int, low: int, high: int, mode: str) -> Tensor:
    """Pad an axis by computed positions. Each pad is assumed to reflect or wrap only once."""
    last = x.shape[axis] - 1
    if (low, high) == (0, 0):
        return x
    at = x.builder.iota([low + x.shape[axis] + high], 0, i64) - low
    if mode == "edge":
        return x.op("gather", at.op("max", 0).op("min", last), axis=axis)
    if mode == "reflect":
        x.builder.assumptions.assume(last - low, last - high)
        return x.op("gather", at.op("abs").op("min", at.like(2 * last) - at), axis=axis)
    x.builder.assumptions.assume(last + 1 - low, last + 1 - high)
    return x.op("gather", (at > last).select(at - (last + 1), at), axis=axis)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Repeat each axis as a whole, as `np.tile` does."""
    spaced = x.reshape(*(m for n in x.shape for m in (1, n)))
    repeated = spaced.broadcast([m for pair in zip(repeats, x.shape, strict=True) for m in pair])
    return repeated.reshape(*(r * n for r, n in zip(repeats, x.shape)))
