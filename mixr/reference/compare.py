"""Judge a result against the reference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import setting
from mixr.dtypes import DType, f16, f32
from mixr.reference.arrays import Array

QUANTIZATION_STEP = 2**-6


class Difference:
    """How far `actual` is from `expected`. Equal infinities agree, and so do two NaNs.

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
        """Each gap over its expected value. As in rocMLIR, 0 where that is 0 or an f32 subnormal."""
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


@dataclass(frozen=True)
class Tolerance:
    """Bounds on the errors, as shares of the reference's own size."""

    rms: float
    worst: float

    @staticmethod
    def of(function: FuncOp, dtype: DType) -> "Tolerance":
        """For a result of `dtype`, from the coarsest type in which the function computes.

        Rounding one value costs at most half an epsilon. f32 and f64 get more epsilons, since
        their sums are no wider than their values. Integers made from integers must be exact.
        """
        ops = (op for op in function.body.ops if isinstance(op, mx.TensorOp))
        computed = [op.type.dtype for op in ops if not isinstance(op, mx.ViewOp | mx.LiteralOp)]
        if not dtype.is_float or not computed:
            return Tolerance(0.0, 0.0)
        # Types under 16 bits are only read or rounded to, and the reference rounds there too.
        floats = [t for t in (*computed, dtype) if t.is_float and t.bits >= 16] or [f16]
        floats += [f16 for op in function.body.ops if setting(op, "precision") == "tf32"]
        coarsest = max(floats, key=lambda t: t.epsilon)
        rms = coarsest.epsilon * (2 if coarsest.bits < f32.bits else 64)
        # Errors pile up from one contraction to the next. If rounding to integers stands
        # between them, a near tie that falls the other way is a whole step.
        contractions = [op for op in function.body.ops if isinstance(op, mx.ContractionOp)]
        rounds = any(op.name == "migraphx.nearbyint" for op in function.body.ops)
        if rounds and len(contractions) > 1:
            rms = max(rms, QUANTIZATION_STEP)
        rms *= max(1.0, len(contractions) / 4) ** 0.5
        last_place = dtype.epsilon if dtype.bits < 16 else 0.0
        return Tolerance(rms + last_place / 8, 4 * rms + last_place)


@dataclass(frozen=True)
class Verdict:
    """`rms` is over the reference's RMS, and `worst` over its peak."""

    rms: float
    worst: float
    tolerance: Tolerance
    difference: Difference

    @property
    def passed(self) -> bool:
        return self.rms <= self.tolerance.rms and self.worst <= self.tolerance.worst

    def __str__(self) -> str:
        d, bound = self.difference, self.tolerance
        text = (
            f"RMS error {self.rms:.2g} (bound {bound.rms:.2g}), "
            f"worst {self.worst:.2g} (bound {bound.worst:.2g})"
        )
        if self.passed:
            return text
        return (
            f"{text}; at {list(d.worst)} it is {d.actual[d.worst]:g}, not {d.expected[d.worst]:g}"
        )


def judge(actual: Array, expected: Array, tolerance: Tolerance) -> Verdict:
    difference = Difference(actual, expected)
    if not 0 < difference.absolute < np.inf:
        return Verdict(difference.absolute, difference.absolute, tolerance, difference)
    finite = np.where(np.isfinite(difference.expected), difference.expected, 0.0) / difference.peak
    with np.errstate(divide="ignore"):
        rms = difference.rms / np.sqrt(np.mean(np.square(finite)))
        worst = difference.absolute / difference.peak / np.abs(finite).max()
    return Verdict(float(rms), float(worst), tolerance, difference)
