"""These functions describe where a result is wrong, and how, in words that point at a cause."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from mixr.reference.compare import Difference, Verdict
from mixr.runtime.arrays import Array

DENSE_SHARE = 0.5
"""A box with this share of its elements off counts as wrong as a whole."""
MAX_RESIDUAL = 0.05
"""An explanation may leave this share of the largest error."""
MAX_SHIFT = 2


def _name_axes(rank: int, is_image: bool) -> list[str]:
    if is_image and rank >= 3:
        spatial = ["plane"] * rank + ["row", "column"]
        return ["image", "channel", *spatial[2 - rank :]]
    if rank <= 1:
        return ["element"]
    inner = ["head", "row", "column"] if rank > 3 else ["row", "column"]
    return ["batch"] * (rank - len(inner)) + inner


def describe_positions(verdict: Verdict, is_image: bool = False) -> str:
    """Say where the wrong elements are, as in "the last 8 rows, from 40 (axis 0)"."""
    off = verdict.off
    if not off.any():
        return "no one element is far off, but small errors are everywhere"
    if off.size > 1 and off.sum() == 1:
        return "one element"
    names = _name_axes(off.ndim, is_image)
    hit: list[Array] = []
    phrases: dict[int, str] = {}
    for axis, length in enumerate(off.shape):
        other_axes = tuple(i for i in range(off.ndim) if i != axis)
        hit.append(np.flatnonzero(off.any(other_axes)))
        if len(hit[axis]) < length:
            phrases[axis] = _describe_axis(hit[axis], length, names[axis])
    if not any(phrases.values()):
        return "everywhere" if off.mean() >= DENSE_SHARE else "scattered"

    text = ", ".join(f"{phrase} (axis {axis})" for axis, phrase in phrases.items() if phrase)
    share = float(off[np.ix_(*hit)].mean())
    is_tile = all(phrases.get(off.ndim - i) and _is_contiguous(hit[-i]) for i in (1, 2))
    if is_tile and share >= DENSE_SHARE:
        return f"one tile: {text}"
    if share < DENSE_SHARE / 4:
        return f"scattered in {text}"
    return text


def _is_contiguous(positions: Array) -> bool:
    return int(positions[-1] - positions[0]) + 1 == len(positions)


def _describe_axis(positions: Array, length: int, name: str) -> str:
    """Describe the wrong positions along one axis. Return "" if they follow no rule."""
    first, last, count = int(positions[0]), int(positions[-1]), len(positions)
    plural = f"{name}es" if name.endswith("h") else f"{name}s"
    reaches_end = last == length - 1
    if count == 1:
        if reaches_end and length > 2 and name in ("row", "column", "element"):
            return f"the last {name}, {last}"
        return f"one {name}, {last}"
    if _is_contiguous(positions):
        if reaches_end and first == 1 and count > 2:
            return f"all but the first {name}"
        if reaches_end:
            return f"the last {count} {plural}, from {first}"
        return f"the first {count} {plural}" if first == 0 else f"{plural} {first} to {last}"
    marked = np.isin(np.arange(length), positions)
    for period in range(2, min(length // 2, 256) + 1):
        if (marked[period:] == marked[:-period]).all():
            within = np.flatnonzero(marked[:period])
            span = f"{within[0]}" if len(within) == 1 else f"{within[0]} to {within[-1]}"
            return f"{plural} {span} of every {period}" if _is_contiguous(within) else ""
    if count <= 4 and length > 4 * count:
        return f"{plural} {', '.join(map(str, positions))}"
    return ""


def describe_values(verdict: Verdict) -> str:
    """Say what the wrong values have in common, such as a factor or an offset. Return "" if nothing."""
    difference, off = verdict.difference, verdict.off
    actual, expected = difference.actual[off], difference.expected[off]
    if not len(actual):
        return ""
    if np.isnan(actual).all():
        return "they are NaN, as is an element that nothing wrote"
    if not np.isfinite(actual).any():
        return "they are infinite or NaN"
    if not actual.any():
        return "they are 0"
    if len(actual) < 8 or not np.isfinite(difference.absolute):
        return ""
    if rearranged := _find_rearrangement(difference):
        return rearranged
    gaps = actual - expected
    slack = MAX_RESIDUAL * np.abs(gaps).max()
    factor = float(actual @ expected / (expected @ expected)) if expected.any() else 0.0
    if factor and np.abs(actual - factor * expected).max() < slack:
        return f"they are {factor:.4g} times what they should be"
    if np.ptp(gaps) < slack:
        return f"they are off by {gaps.mean():.4g}"
    signed = difference.actual - difference.expected
    for axis in reversed(range(off.ndim)):
        others = tuple(i for i in range(off.ndim) if i != axis)
        if off.size >= 4 * off.shape[axis] and np.ptp(signed, others).max() < slack:
            return f"the error depends only on axis {axis}, as when a bias is lost"
    return ""


def _find_rearrangement(difference: Difference) -> str:
    """Say how the right values were moved, if they are all there but in other places."""
    slack = MAX_RESIDUAL * difference.absolute
    for text, actual, expected in _list_rearrangements(difference.actual, difference.expected):
        # A few elements rule most of them out, and a result may be large.
        if all(_agree(actual[part], expected[part], slack) for part in (_corner(actual), ...)):
            return text
    return ""


def _corner(array: Array) -> tuple[slice, ...]:
    return (slice(4),) * array.ndim


def _agree(actual: Array, expected: Array, slack: float) -> bool:
    return bool(np.isclose(actual, expected, rtol=0, atol=slack, equal_nan=True).all())


def _list_rearrangements(actual: Array, expected: Array) -> Iterator[tuple[str, Array, Array]]:
    """Yield each way of moving values, with the parts of both sides that it would make equal."""
    axes = [axis for axis, length in enumerate(actual.shape) if length > 1]
    for first, second in reversed(list(combinations(axes, 2))):
        swapped, text = expected.swapaxes(first, second), f"axes {first} and {second} swapped"
        yield f"they are transposed, with {text}", actual.reshape(swapped.shape), swapped
        if swapped.shape != actual.shape:
            misread = expected.reshape(swapped.shape).swapaxes(first, second)
            yield f"they are transposed, with {text}", actual, misread
    for axis in reversed(axes):
        ours, theirs = np.moveaxis(actual, axis, 0), np.moveaxis(expected, axis, 0)
        yield f"they are reversed along axis {axis}", ours, theirs[::-1]
        for step in range(1, min(MAX_SHIFT, len(ours) // 3) + 1):
            yield f"they are shifted by {step} along axis {axis}", ours[step:], theirs[:-step]
            yield f"they are shifted by -{step} along axis {axis}", ours[:-step], theirs[step:]
