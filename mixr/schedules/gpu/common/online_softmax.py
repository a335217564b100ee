"""Flash attention's online softmax takes the keys one block at a time.

For each row it keeps the maximum m of the scores so far, and the sum l of their weights. A block of
scores s updates them, and the accumulator of P V, like this:

    m' = max(m, max(s));  p = exp(s - m');  rescale = exp(m - m')
    l' = l * rescale + sum(p);  acc' = acc * rescale + p V
"""

import math
from typing import NamedTuple

from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import APPROXIMATE, Apply, Constant, Scalar, walk
from mixr.dtypes import f16
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common import softmax
from mixr.schedules.gpu.common.layout import AccumulatorLayout

MAX_WEIGHT = 256
"""A lazy rescale lets a weight grow to this, which is far from overflow in any 16-bit type."""


def split_scale(spec: Attention) -> tuple[Scalar, float | None]:
    """Write the score as scale * rest, and return (rest, scale), or else (score, None).

    One multiply-add can then both scale and shift it. That rounds the shift, which is harmless only
    while scores stay far below 2^24. Products of f16 do, so the score must be just such a product,
    apart from masks of -inf.
    """
    if spec.softmax and spec.query.type is f16 and spec.value.type is f16:
        found = _factor_out_scale(spec.score, spec.qk)
        if found and 2**-20 < found[1] <= 16:
            return found
    return spec.score, None


def _factor_out_scale(node: Scalar, qk: Scalar) -> tuple[Scalar, float] | None:
    if node is qk:
        return node, 1.0
    match node:
        case Apply(op="arith.mulf", operands=(Constant(value=c), x) | (x, Constant(value=c))):
            if inner := _factor_out_scale(x, qk):
                return inner[0], inner[1] * c
        case Apply(op="arith.divf", operands=(x, Constant(value=c))) if c:
            if inner := _factor_out_scale(x, qk):
                return inner[0], inner[1] / c
        case Apply(op="arith.select", operands=(condition, if_true, if_false)):
            if not _is_minus_infinity(if_true) and not _is_minus_infinity(if_false):
                return None
            visible = if_false if _is_minus_infinity(if_true) else if_true
            inner = _factor_out_scale(visible, qk)
            if inner and inner[1] > 0:  # A positive scale leaves -inf as it is.
                sides = [x if _is_minus_infinity(x) else inner[0] for x in (if_true, if_false)]
                return node.rebuild((condition, *sides), {}), inner[1]
    return None


def _is_minus_infinity(node: Scalar) -> bool:
    return isinstance(node, Constant) and node.value == -math.inf


def may_rescale_lazily(spec: Attention) -> bool:
    """A lazy rescale leaves the maximum stale, so no store may show it, or the sum that goes with it.

    A store may test it for -inf, since only a wholly masked row keeps that.
    """
    if not spec.softmax or spec.value.type.bits != 16:
        return False
    for store in spec.stores:
        used = walk([store.value], stop=lambda node: _tests_masked_row(node, spec))
        if spec.row_max in used or (spec.row_sum in used and spec.acc not in used):
            return False
    return True


def _tests_masked_row(node: Scalar, spec: Attention) -> bool:
    is_comparison = isinstance(node, Apply) and node.op == "arith.cmpf"
    return is_comparison and node.args[0] is spec.row_max and _is_minus_infinity(node.args[1])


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

    def __init__(self, spec: Attention, layout: AccumulatorLayout, scale: float | None):
        self.b, self.layout, self.scale = layout.block.b, layout, scale
        self.exp = softmax.choose_exp(narrow=spec.value.type.bits < 32)
        self.row_max = IterArg(self.b.constant(spec.accumulator, -math.inf, [layout.row_axis]))
        self.row_sum = IterArg(self.b.constant(spec.accumulator, 0, [layout.row_axis]))
        self.state = [self.row_max, self.row_sum]
        self._was_lazy = False

    def update(self, scores: Value, lazy: bool) -> SoftmaxStep:
        """Take in one block of scores, which still lack the `scale` if there is one."""
        layout, old_max = self.layout, self.row_max.value
        thread_max = scores.reduce("arith.maximumf", layout.column_axes)
        new_max = layout.reduce_across_lanes(thread_max, "arith.maximumf").max(old_max)
        needs_rescale = None
        if lazy:
            self._was_lazy = True
            needs_rescale = self._test_dominant_score(thread_max, old_max)
            new_max = needs_rescale.select(new_max, old_max)
        self.row_max.value = new_max

        shift = softmax.choose_shift(new_max)
        rescale = self._exp_of_difference(old_max, shift)
        if self.scale is None:
            weights = self.exp(scores - shift)
        else:
            factor = self.scale * math.log2(math.e)
            exponent = scores.fma(factor, shift * -factor)
            weights = self.b.apply("math.exp2", exponent, flag=APPROXIMATE)
        block_sum = weights.reduce("arith.addf", layout.column_axes)
        self.row_sum.value = self.row_sum.value.fma(rescale, block_sum)
        return SoftmaxStep(weights, rescale, needs_rescale)

    def _test_dominant_score(self, thread_max: Value, old_max: Value) -> Value:
        """Test whether some thread of the warp has a score that outweighs its share of the sum."""
        weight = self._exp_of_difference(thread_max, old_max)
        dominates = weight > self.row_sum.value.max(1).min(MAX_WEIGHT)
        return self.b.vote_any(dominates.reduce("arith.ori", dominates.axes))

    def _exp_of_difference(self, score: Value, shift: Value) -> Value:
        """Return exp(scale * (score - shift))."""
        if self.scale is None:
            return self.exp(score - shift)
        # This uses the same rounded shifts as the weights, so that their error cancels.
        factor = self.scale * math.log2(math.e)
        return self.b.apply("math.exp2", score * factor - shift * factor, flag=APPROXIMATE)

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
        if self._was_lazy:  # It has passed over any NaN score, but the sum shows it.
            row_max = row_sum.equals(row_sum).select(row_max, math.nan)
        row_sum = softmax.finish_sum(row_sum, row_max)
        if self.scale is not None:
            row_max *= self.scale
        return row_max, row_sum
