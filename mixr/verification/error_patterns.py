"""These functions describe where a result is wrong, in words that point at a cause."""

import numpy as np

from mixr.reference.compare import Verdict
from mixr.runtime.arrays import Array

DENSE_SHARE = 0.5
"""A box with this share of its elements off counts as wrong as a whole."""


def name_axes(rank: int, is_image: bool) -> list[str]:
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
    names = name_axes(off.ndim, is_image)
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
