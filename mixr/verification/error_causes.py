"""Say how wrong values relate to the right ones: whether they are transposed, shifted or scaled.

Each cause is a guess at what the result would be. It is named only if it explains nearly all of the
error, in a part of the result that holds most of the wrong elements.
"""

from collections.abc import Iterator
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from mixr.reference.compare import Verdict, measure_size
from mixr.runtime.arrays import Array

MIN_ELEMENTS = 4
"""Fewer wrong elements fit some cause by chance."""
MAX_RESIDUAL = 0.05
"""A cause may leave this share of the largest error in any element."""
MAX_NOISE = 0.3
"""Or it may leave errors within the bounds, if their RMS is at most this share of what it was."""
MAX_PERMUTED_AXES = 5
PROBES, MATCHES_PER_PROBE = 4, 16
"""A shift is sought from so many large wrong values, to the nearest places that should have them."""


class Guess(NamedTuple):
    """If the cause is as `text` says, the part of the result at `part` has these `values`."""

    text: str
    values: Array
    part: tuple[slice, ...] = ()


def describe_values(verdict: Verdict) -> str:
    """Say what the wrong values have in common, such as a factor or a shift. Return "" if nothing."""
    wrong = verdict.difference.actual[verdict.off]
    if len(wrong) and np.isnan(wrong).all():
        return "they are NaN, as is an element that nothing wrote"
    if len(wrong) and not np.isfinite(wrong).any():
        return "they are infinite or NaN"
    if len(wrong) and not wrong.any():
        return "they are 0"
    if verdict.passed or 0 < len(wrong) < MIN_ELEMENTS:
        return ""
    with np.errstate(all="ignore"):
        errors = _Errors(verdict)
        return next((guess.text for guess in errors.list_guesses() if errors.fits(guess)), "")


class _Errors:
    def __init__(self, verdict: Verdict):
        difference = verdict.difference
        self.actual, self.expected = difference.actual, difference.expected
        self.gaps = np.where(np.isfinite(difference.gaps), difference.gaps, 0)
        # If only the RMS is too large, all elements share the blame.
        self.off = (verdict.off if verdict.off.any() else True) & (self.gaps > 0)
        self.count = np.count_nonzero(self.off)
        bounds = self.gaps / verdict.excess
        self.rounding = float(bounds.max(initial=0, where=np.isfinite(bounds)))
        self.largest = float(self.gaps.max(initial=0))
        self.slack = MAX_RESIDUAL * self.largest

    def fits(self, guess: Guess) -> bool:
        actual, off = self.actual[guess.part], self.off[guess.part]
        limit = self.slack + self.rounding
        # A few elements rule most guesses out, and a result may be large.
        for part in (slice(4),) * actual.ndim, ...:
            left = _find_residual(actual[part], guess.values[part])
            if left.max(initial=0) > limit:
                return False
        if np.count_nonzero(off) < max(MIN_ELEMENTS, self.count / 3):
            return False
        before = measure_size(self.gaps[guess.part][off])[0]
        return measure_size(left[off])[0] <= MAX_NOISE * before

    def list_guesses(self) -> Iterator[Guess]:
        if self.count >= MIN_ELEMENTS:
            yield from self._list_scalings()
            yield from self._list_transposes()
            for axis in reversed(range(self.actual.ndim)):
                yield Guess(f"they are reversed along axis {axis}", np.flip(self.expected, axis))
            yield from self._list_shifts()
            yield from self._list_biases()

    def _list_scalings(self) -> Iterator[Guess]:
        """Scale the whole result, and then only its wrong elements."""
        is_finite = np.isfinite(self.actual) & np.isfinite(self.expected)
        for where in is_finite, self.off:
            actual, expected = self.actual[where], self.expected[where]
            if expected.any():
                factor = actual @ expected / (expected @ expected)
                digits = 4 if abs(factor - 1) > 1e-2 else 7
                text = f"they are {factor:.{digits}g} times what they should be"
                yield Guess(text, np.where(where, factor * self.expected, self.actual))
            offset = (actual - expected).mean()
            moved = np.where(where, self.expected + offset, self.actual)
            yield Guess(f"they are off by {offset:.4g}", moved)

    def _list_transposes(self) -> Iterator[Guess]:
        """A kernel may write its axes in another order, or the reader may take them so."""
        shape = self.actual.shape
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        orders = {
            tuple(b if x == a else a if x == b else x for x in axes): f"axes {a} and {b} swapped"
            for a, b in reversed([*combinations(axes, 2)])
        }
        for order in [*permutations(axes)][1:] if len(axes) <= MAX_PERMUTED_AXES else ():
            orders.setdefault(order, f"the axes in the order {', '.join(map(str, order))}")
        flat, flat_actual = self.expected.ravel(), self.actual.ravel()
        probes = np.linspace(0, flat.size - 1, 32).astype(np.int64)
        for order, how in orders.items():
            whole = [*order, *(axis for axis in range(len(shape)) if axis not in axes)]
            written = self.expected.transpose(whole)
            misread = flat.reshape(written.shape).transpose(np.argsort(whole))
            for moved in written, misread:
                # A reshape copies the whole result, so a few elements are tried first.
                left = _find_residual(flat_actual[probes], moved.flat[probes])
                if left.max() <= self.slack + self.rounding:
                    yield Guess(f"they are transposed, with {how}", moved.reshape(shape))

    def _list_shifts(self) -> Iterator[Guess]:
        """Try the steps that lead to a few wrong values from the places that should have them."""
        shape, steps = self.actual.shape, set[tuple[int, ...]]()
        sizes = np.where(self.off, np.abs(self.actual - np.median(self.actual[self.off])), -1)
        count = min(PROBES, self.count)
        for probe in np.argpartition(sizes.ravel(), -count)[-count:]:
            distances = np.nan_to_num(np.abs(self.expected - self.actual.flat[probe]), nan=np.inf)
            near = np.flatnonzero(distances <= distances.min() + min(self.rounding, self.slack))
            moves = np.unravel_index(probe, shape) - np.transpose(np.unravel_index(near, shape))
            for move in moves[np.lexsort(_rank_moves(moves))][:MATCHES_PER_PROBE].tolist():
                # What is shifted out at one end may come back at the other.
                wraps = [(n, n - length * (1 if n > 0 else -1)) for n, length in zip(move, shape)]
                steps.update(product(*(x[: 1 + (2 * abs(x[0]) > n)] for x, n in zip(wraps, shape))))
        steps.discard((0,) * len(shape))
        for step in sorted(steps, key=lambda x: (np.count_nonzero(x), np.abs(x).sum(), x)):
            part, source = (
                tuple(slice(n, None) if n >= 0 else slice(n) for n in np.multiply(sign, step))
                for sign in (1, -1)
            )
            how = " and ".join(f"by {n} along axis {axis}" for axis, n in enumerate(step) if n)
            yield Guess(f"they are shifted {how}", self.expected[source], part)

    def _list_biases(self) -> Iterator[Guess]:
        signed = self.actual - self.expected
        for axis, length in reversed([*enumerate(signed.shape)]):
            if signed.size >= 4 * length:
                others = tuple(i for i in range(signed.ndim) if i != axis)
                text = f"the error depends only on axis {axis}, as when a bias is lost"
                yield Guess(text, self.expected + signed.mean(others, keepdims=True))


def _rank_moves(moves: Array) -> tuple[Array, Array]:
    """Return the keys that sort moves along fewer axes first, and of those the shorter."""
    return np.abs(moves).sum(1), np.count_nonzero(moves, axis=1)


def _find_residual(actual: Array, guess: Array) -> Array:
    is_same = (actual == guess) | (np.isnan(actual) & np.isnan(guess))
    return np.where(is_same, 0, np.nan_to_num(np.abs(actual - guess), nan=np.inf))
