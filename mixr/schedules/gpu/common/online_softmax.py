"""Flash attention's online softmax takes the keys one block at a time.

For each row it keeps the maximum m of the scores so far, and the sum l of their weights. A block of
scores s updates them, and the accumulator of P V, like this:

    m' = max(m, max(s));  p = exp(s - m');  rescale = exp(m - m')
    l' = l * rescale + sum(p);  acc' = acc * rescale + p V
"""

import math
from typing import NamedTuple

from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import APPROXIMATE
from mixr.dtypes import f32
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common import softmax
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.scores import Scale, shows_statistics

MAX_WEIGHT = 256
"""A lazy rescale lets a weight grow to this, which is far from overflow in any 16-bit type."""
HUGE_SCORE = 2.0**29
"""From here on, scores in f32 are at least 32 apart. Below, a rounded shift is off by at most 32."""


def may_rescale_lazily(spec: Attention) -> bool:
    """A lazy rescale leaves the maximum stale, so no store may show it."""
    return spec.softmax and spec.value.type.bits == 16 and not shows_statistics(spec)


class SoftmaxStep(NamedTuple):
    """This is what one block of scores gives: its weights, and how earlier ones must change."""

    weights: Value
    rescale: Value | None = None
    """The accumulator must be multiplied by this. It is None where there is no softmax."""
    needs_rescale: Value | None = None
    """After a lazy update, `rescale` is 1 unless this holds. It is the same across a warp."""

    def rescale_accumulator(self, acc: IterArg) -> None:
        if self.rescale is None:
            return
        if self.needs_rescale is None:
            acc.value *= self.rescale
        else:
            with self.rescale.b.if_then(self.needs_rescale, [acc]):
                acc.value *= self.rescale


class OnlineSoftmax:
    """This keeps each row's maximum so far, and this thread's share of the sum of its weights.

    Any shift gives the same softmax. The maximum is the best one: it makes the largest weight
    exactly 1, which loses nothing when weights are rounded. That matters only where one weight
    outweighs the rest, so a lazy update lets lesser ones pass the shift, and seldom rescales.
    """

    def __init__(self, spec: Attention, layout: AccumulatorLayout, scale: Scale | None):
        self.b, self.layout, self.scale = layout.block.b, layout, scale
        self.exp = softmax.choose_exp(narrow=spec.value.type.bits < 32)
        self.row_max = IterArg(self.b.constant(spec.accumulator, -math.inf, [layout.row_axis]))
        self.row_sum = IterArg(self.b.constant(spec.accumulator, 0, [layout.row_axis]))
        self.state = [self.row_max, self.row_sum]
        self._skips_nan = False
        """If this is set, the maximum has passed over any NaN score, but the sum shows it."""
        self._max = "arith.maximumf"
        if not layout.block.gpu.has_nan_max and not shows_statistics(spec):
            self._max, self._skips_nan = "arith.maxnumf", True

    def update(self, scores: Value, lazy: bool) -> SoftmaxStep:
        """Take in one block of scores, which still lack the `scale` if there is one."""
        layout, old_max = self.layout, self.row_max.value
        thread_max = scores.reduce(self._max, layout.column_axes)
        new_max = self.b.apply(
            self._max, layout.reduce_across_lanes(thread_max, self._max), old_max
        )
        needs_rescale = None
        if lazy:
            self._skips_nan = True
            needs_rescale = self._test_dominant_score(thread_max, old_max)
            new_max = needs_rescale.select(new_max, old_max)
        self.row_max.value = new_max

        shift = softmax.choose_shift(new_max)
        rescale = self._exp_of_difference(old_max, shift)
        if self.scale is None:
            weights = self.exp(scores - shift)
        else:
            factor = self.scale.factor * math.log2(math.e)
            if self.scale.is_bounded:
                exponent = scores.fma(factor, shift * -factor)
            else:
                exact = self.b.constant(f32, 2.0 ** math.floor(math.log2(factor)))
                by_row = self._is_huge(shift).select(exact, factor)
                exponent = scores.fma(by_row, shift * -1 * by_row)
            weights = self.b.apply("math.exp2", exponent, flag=APPROXIMATE)
        block_sum = weights.reduce("arith.addf", layout.column_axes)
        self.row_sum.value = self.row_sum.value.fma(rescale, block_sum)
        return SoftmaxStep(weights, rescale, needs_rescale)

    def _test_dominant_score(self, thread_max: Value, old_max: Value) -> Value:
        """Test whether some thread of the warp has a score that outweighs its share of the sum."""
        weight = self._exp_of_difference(thread_max, old_max)
        dominates = weight > self.b.apply(self._max, self.row_sum.value, 1).min(MAX_WEIGHT)
        return self.b.vote_any(dominates.reduce("arith.ori", dominates.axes))

    def _exp_of_difference(self, score: Value, shift: Value) -> Value:
        """Return exp(scale * (score - shift))."""
        if self.scale is None:
            return self.exp(score - shift)
        factor = self.scale.factor * math.log2(math.e)
        # This uses the same rounded shifts as the weights, so that their error cancels.
        exponent = score * factor - shift * factor
        if not self.scale.is_bounded:
            is_huge = self._is_huge(score) | self._is_huge(shift)
            exponent = is_huge.select((score - shift) * factor, exponent)
        return self.b.apply("math.exp2", exponent, flag=APPROXIMATE)

    def _is_huge(self, score: Value) -> Value:
        """Test whether a score is so large that a shift by it must not be rounded.

        Any other score then equals it, or is so far off that it has no weight. So a power of two
        can stand for the scale, and that rounds nothing.
        """
        assert self.scale
        return self.b.apply("math.absf", score) > HUGE_SCORE / self.scale.factor

    def merge(self, other_max: Value, other_sum: Value) -> tuple[Value, Value]:
        """Take in another split-KV part's state. Return the rescales of our accumulator and its."""
        old_max = self.row_max.value
        self.row_max.value = old_max.max(other_max)
        shift = softmax.choose_shift(self.row_max.value)
        ours = self._exp_of_difference(old_max, shift)
        theirs = self._exp_of_difference(other_max, shift)
        self.row_sum.value = self.row_sum.value.fma(ours, other_sum * theirs)
        return ours, theirs

    def finish(self) -> tuple[Value, Value]:
        """Return each row's maximum score and the sum of its weights."""
        row_max = self.row_max.value
        row_sum = self.layout.reduce_across_lanes(self.row_sum.value, "arith.addf")
        if self._skips_nan:
            row_max = row_sum.equals(row_sum).select(row_max, math.nan)
        row_sum = softmax.finish_sum(row_sum, row_max)
        if self.scale is not None:
            row_max *= self.scale.factor
        return row_max, row_sum
