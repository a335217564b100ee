"""Judge a result against the reference."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mixr.dialects.migraphx.values import Array


class Difference:
    """This holds the gaps between `actual` and `expected`. Equal infinities agree, as do two NaNs.

    Any other pair with a NaN or an infinity in it is infinitely far apart.
    """

    def __init__(self, actual: Array, expected: Array):
        with np.errstate(all="ignore"):
            self.actual, self.expected = actual.astype(np.float64), expected.astype(np.float64)
            both_nan = np.isnan(self.actual) & np.isnan(self.expected)
            self.equal = np.asarray((actual == expected) | both_nan)
            gap = np.abs(self.actual - self.expected)
            if actual.dtype.kind in "iu":  # Large integers that differ can be one float64.
                gap = np.maximum(gap, 1)
        self.gaps = np.where(self.equal, 0.0, np.where(np.isnan(gap), np.inf, gap))

    @cached_property
    def peak(self) -> float:
        """The largest finite magnitude on either side."""
        sides = (np.abs(side) for side in (self.actual, self.expected))
        return max(float(side.max(initial=0.0, where=np.isfinite(side))) for side in sides)

    @cached_property
    def absolute(self) -> float:
        return float(self.gaps.max(initial=0.0))

    @cached_property
    def rms(self) -> float:
        """The root mean square of the gaps, over the peak."""
        if not 0 < self.absolute < np.inf:
            return self.absolute
        return float(np.sqrt(np.mean(np.square(self.gaps / self.peak))))

    @cached_property
    def ratios(self) -> Array:
        """Each gap is divided by its expected value. As in rocMLIR, a 0 or an f32 subnormal gives 0."""
        size = np.abs(self.expected)
        with np.errstate(all="ignore"):
            ratios = np.where(np.isinf(self.gaps), np.inf, self.gaps / np.maximum(size, 1e-8))
        return np.where(self.equal | (size < np.finfo(np.float32).tiny), 0.0, ratios)

    @property
    def relative(self) -> float:
        return float(self.ratios.max(initial=0.0))

    @property
    def worst(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(int(self.gaps.argmax()), self.gaps.shape)))


def measure_size(array: Array) -> tuple[float, float]:
    """Return the root mean square and the peak. Elements that are not finite count as 0."""
    sizes = np.abs(array.astype(np.float64))
    sizes = np.where(np.isfinite(sizes), sizes, 0.0)
    peak = float(sizes.max(initial=0.0))
    if not peak:
        return 0.0, 0.0
    return peak * float(np.sqrt(np.mean(np.square(sizes / peak)))), peak


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Each element may be off by `atol` plus `rtol` times its reference. Infinity means no limit.

    `rms` bounds the RMS of the error over that of the reference.
    """

    rms: float
    atol: float
    rtol: float
    basis: str = ""

    def __str__(self) -> str:
        limits = (f"{name} {getattr(self, name):.2g}" for name in ("rms", "atol", "rtol"))
        return ", ".join(limit for limit in limits if not limit.endswith("inf"))


@dataclass(frozen=True)
class Verdict:
    difference: Difference
    tolerance: Tolerance

    @property
    def is_conclusive(self) -> bool:
        """This says whether the bounds are narrow enough that being within them shows anything."""
        return True

    @cached_property
    def excess(self) -> Array:
        """Each element's error as a share of what it may have. A stray NaN or infinity has no limit."""
        gaps, bound = self.difference.gaps, self.tolerance
        with np.errstate(all="ignore"):
            allowed = bound.atol + bound.rtol * np.abs(self.difference.expected)
            shares = np.where(np.isinf(bound.atol), 0.0, gaps / allowed)
        return np.where(gaps == 0, 0.0, np.where(np.isinf(gaps), np.inf, shares))

    @cached_property
    def off(self) -> Array:
        if math.isinf(self.tolerance.atol):  # With only the RMS bounded, those well above it.
            size = self.tolerance.rms * measure_size(self.difference.expected)[0]
            return np.asarray(self.difference.gaps > 4 * size)
        return np.asarray(self.excess > 1)

    @cached_property
    def rms(self) -> float:
        """The RMS of the error, over that of the reference. If that is 0, only elements count."""
        if not 0 < self.difference.absolute < np.inf:
            return self.difference.absolute
        if size := measure_size(self.difference.expected)[0]:
            return measure_size(self.difference.gaps)[0] / size
        return math.inf if self.off.any() else 0.0

    @cached_property
    def passed(self) -> bool:
        """This says whether the result is within its bounds."""
        return self.rms <= self.tolerance.rms and not (self.excess > 1).any()

    @property
    def worst(self) -> tuple[int, ...]:
        """The largest error, among the elements that are off if there are any."""
        gaps = self.difference.gaps
        gaps = np.where(self.off, gaps, 0) if self.off.any() else gaps
        return tuple(map(int, np.unravel_index(int(gaps.argmax()), gaps.shape)))

    def __str__(self) -> str:
        d = self.difference
        text = f"RMS error {self.rms:.2g}, largest {d.absolute:.2g} (bounds: {self.tolerance})"
        if self.passed:
            return text
        pair = d.actual[self.worst], d.expected[self.worst]
        shown = [[f"{value:.{digits}g}" for value in pair] for digits in (7, 9, 17)]
        ours, theirs = next((each for each in shown if each[0] != each[1]), shown[-1])
        return f"{text}; at {list(self.worst)} it is {ours}, not {theirs}"


def judge(actual: Array, expected: Array, tolerance: Tolerance) -> Verdict:
    return Verdict(Difference(actual, expected), tolerance)
