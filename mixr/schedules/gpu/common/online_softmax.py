"""A consumer's running softmax over blocks of keys."""

import math

from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import APPROXIMATE, Apply, Constant, Scalar, walk
from mixr.dtypes import f16
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common import softmax
from mixr.schedules.gpu.common.layout import Layout

MAX_WEIGHT = 256
"""Far from overflow in any 16-bit type."""


def split_scale(spec: Attention) -> tuple[Scalar, float | None]:
    """(rest, scale) where the score is scale * rest, and one multiply-add may scale and shift it.

    That multiply-add rounds the shift, which is harmless only while scores stay far below 2^24.
    Products of f16 do, so the score must be just such a product, apart from masks of -inf.
    """

    def split(node: Scalar) -> tuple[Scalar, float] | None:
        if node is spec.qk:
            return node, 1.0
        match node:
            case Apply(op="arith.mulf", operands=(Constant(value=c), x) | (x, Constant(value=c))):
                inner = split(x)
                return inner and (inner[0], inner[1] * c)
            case Apply(op="arith.divf", operands=(x, Constant(value=c))) if c:
                inner = split(x)
                return inner and (inner[0], inner[1] / c)
            case Apply(op="arith.select", operands=(condition, *sides)):
                masked = [isinstance(side, Constant) and side.value == -math.inf for side in sides]
                inner = split(sides[masked[0]]) if any(masked) else None
                if inner and inner[1] > 0:
                    kept = [side if is_mask else inner[0] for side, is_mask in zip(sides, masked)]
                    return node.rebuild((condition, *kept), {}), inner[1]
        return None

    found = (
        split(spec.score) if spec.softmax and spec.query.type is spec.value.type is f16 else None
    )
    return found if found and 2**-20 < found[1] <= 16 else (spec.score, None)


def may_be_lazy(spec: Attention) -> bool:
    """Not if a row's maximum is stored, or the sum that goes with it."""
    uses = [walk([store.value]) for store in spec.stores]
    plain = all(spec.row_max not in x and (spec.acc in x or spec.row_sum not in x) for x in uses)
    return spec.softmax and plain and spec.value.type.bits == 16


class OnlineSoftmax:
    """Keeps each row's maximum so far, and this thread's share of the sum of its weights.

    Any shift gives the same softmax. The maximum is the best one: it makes the largest weight
    exactly 1, which loses nothing when weights are rounded. That matters only where one weight
    outweighs the rest, so a lazy update lets lesser ones pass the shift, and seldom rescales.
    """

    def __init__(self, spec: Attention, layout: Layout, scale: float | None):
        b, self.layout, self.scale = layout.block.b, layout, scale
        self.exp = softmax.exponential(narrow=spec.value.type.bits < 32)
        self.maximum = IterArg(b.constant(spec.accumulator, -math.inf, [layout.row_axis]))
        self.sum = IterArg(b.constant(spec.accumulator, 0, [layout.row_axis]))
        self.state = [self.maximum, self.sum]

    def update(self, scores: Value, lazy: bool) -> tuple[Value, Value, Value | None]:
        """The block's weights, the factor by which earlier ones shrink, and if `lazy`, whether they do."""
        layout, before = self.layout, self.maximum.value
        top = scores.reduce("arith.maximumf", layout.column_axes)
        self.maximum.value = layout.across_lanes(top, "arith.maximumf").max(before)
        if moves := self._outweighs(top, before) if lazy else None:
            self.maximum.value = moves.select(self.maximum.value, before)
        shift = softmax.shift_for(self.maximum.value)
        rescale = self._factor(before, shift)
        if self.scale is None:
            weights = self.exp(scores - shift)
        else:
            factor, b = self.scale * math.log2(math.e), layout.block.b
            weights = b.apply("math.exp2", scores.fma(factor, shift * -factor), flag=APPROXIMATE)
        self.sum.value = self.sum.value.fma(
            rescale, weights.reduce("arith.addf", layout.column_axes)
        )
        return weights, rescale, moves

    def _outweighs(self, top: Value, before: Value) -> Value:
        """Whether some thread of the warp has a score that would outweigh its share of the sum."""
        weight = self._factor(top, before)
        heavy = weight > self.sum.value.max(1).min(MAX_WEIGHT)
        return top.b.vote_any(heavy.reduce("arith.ori", heavy.axes))

    def _factor(self, before: Value, shift: Value) -> Value:
        """What weights shrink by when their shift grows from a maximum of `before`."""
        if self.scale is None:
            return self.exp(before - shift)
        # From the same rounded shifts as the weights, so that their error cancels.
        factor = self.scale * math.log2(math.e)
        return shift.b.apply("math.exp2", before * factor - shift * factor, flag=APPROXIMATE)

    def merge(self, maximum: Value, total: Value) -> tuple[Value, Value]:
        """Take in the state for other keys. Gives the factors for our weights and for theirs."""
        before = self.maximum.value
        self.maximum.value = before.max(maximum)
        shift = softmax.shift_for(self.maximum.value)
        ours, theirs = self._factor(before, shift), self._factor(maximum, shift)
        self.sum.value = self.sum.value.fma(ours, total * theirs)
        return ours, theirs

    def finish(self) -> tuple[Value, Value]:
        """Each row's maximum score and the sum of its weights."""
        maximum = self.maximum.value
        total = softmax.final_sum(self.layout.across_lanes(self.sum.value, "arith.addf"), maximum)
        return maximum if self.scale is None else maximum * self.scale, total
