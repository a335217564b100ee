"""Ops that select the best elements along an axis, in order. With k as long as the axis, they sort.

The order is stable: of equal elements the earlier comes first, and -0 equals 0. Every NaN is
greater than infinity. MIGraphX's `topk` has two results, and here each is an op. Fusion gives two
that differ in nothing else one kernel.
"""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, traits_def

from mixr.algebra.kernel_spec import TopK
from mixr.dialects.interfaces import OwnKernel
from mixr.dialects.migraphx.base import AnySize, TensorOp, is_negative, normalize_axis, require
from mixr.dialects.migraphx.error_bounds import LIKELY_JUMP, REACH, Estimate
from mixr.dialects.migraphx.reductions import CONTESTED
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import (
    Discontinuous,
    Exact,
    KeepsIntegers,
    KeepsSign,
    Selection,
)
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dialects.syntax import get_attr
from mixr.dtypes import i64
from mixr.support.lazy_numpy import np


class AnyTopKOp(TensorOp, OwnKernel):
    """The op picks the `k` greatest elements along `axis`, or with `largest = 0` the least."""

    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)
    k = prop_def(AnySize)
    largest = opt_prop_def(IntegerAttr)
    traits = traits_def(Discontinuous())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    @property
    def count(self) -> int:
        return get_attr(self, "k")

    @property
    def is_descending(self) -> bool:
        return bool(get_attr(self, "largest", 1))

    def infer_shape(self) -> list[int]:
        shape = list(self.inputs[0].shape)
        length, shape[self.along] = shape[self.along], self.count
        require(
            not is_negative(self.count, length - self.count),
            f"cannot take {self.count} of the {length} elements along axis {self.along}",
        )
        return shape

    def list_requirements(self) -> Iterable[int]:
        length = self.inputs[0].shape[self.along]
        is_narrow = TopK.choose_position_type(length) is not i64
        return [length - self.count, *([TopK.MAX_NARROW_LENGTH - length] if is_narrow else [])]

    def find_order(self, x: Array) -> Array:
        """Return the positions of all the elements along the axis, the best first."""
        if not self.is_descending:
            return np.argsort(x, self.along, kind="stable")
        mirrored = np.argsort(np.flip(x, self.along), self.along, kind="stable")
        return x.shape[self.along] - 1 - np.flip(mirrored, self.along)

    def keep_best(self, ordered: Array) -> Array:
        return ordered.take(np.arange(self.count), self.along)

    def rank_with_errors(self, x: Estimate) -> tuple[Array, Array]:
        """Return the error of each place's element, and whether another element could take it."""
        order = self.find_order(x.value)
        values, errors = (np.take_along_axis(a, order, self.along) for a in (x.real, x.errors))
        values = np.where(np.isnan(values), np.inf, values)
        rising = np.moveaxis(-values if self.is_descending else values, self.along, 0)
        reach = np.moveaxis(REACH * errors, self.along, 0)
        lows, highs = rising - drop_non_finite(reach), rising + drop_non_finite(reach)
        is_contested = np.zeros(rising.shape, np.bool_) | np.isinf(reach).any(0)
        is_contested[1:] |= np.maximum.accumulate(highs)[:-1] > lows[1:]
        is_contested[:-1] |= np.minimum.accumulate(lows[::-1])[::-1][1:] < highs[:-1]
        return self.keep_best(errors), self.keep_best(np.moveaxis(is_contested, 0, self.along))


@irdl_op_definition
class TopKOp(AnyTopKOp):
    """The result has the elements that are picked."""

    name = "migraphx.topk"
    traits = traits_def(Selection(), KeepsSign(), KeepsIntegers())

    def infer(self) -> Shaped:
        return Shaped.of(self.infer_shape(), self.inputs[0].dtype)

    def evaluate(self, x: Array) -> Array:
        return np.take_along_axis(x, self.keep_best(self.find_order(x)), self.along)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        """The element at a place lies between those there if all fall, and if all rise."""
        (x,) = operands
        own, is_contested = self.rank_with_errors(x)
        if not is_contested.any():
            return own
        reach = REACH * drop_non_finite(x.errors)
        low, high = (self.evaluate(end) for end in (x.real - reach, x.real + reach))
        moved = drop_non_finite(np.maximum(high - result, result - low)) / REACH
        is_unknown = np.isinf(x.errors).any(self.along, keepdims=True)
        return np.where(is_unknown, np.inf, np.where(is_contested, moved * CONTESTED, own))


@irdl_op_definition
class TopKIndicesOp(AnyTopKOp):
    """The result has the positions along the axis of the elements that are picked."""

    name = "migraphx.topk_indices"
    traits = traits_def(Exact())

    def infer(self) -> Shaped:
        declared = self.type.dtype
        is_index = declared.kind == "signed" and declared.bits == 64
        return Shaped.of(self.infer_shape(), declared if is_index else i64)

    def evaluate(self, x: Array) -> Array:
        return self.keep_best(self.find_order(x))

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        _, is_contested = self.rank_with_errors(operands[0])
        return np.where(is_contested, LIKELY_JUMP * self.inputs[0].shape[self.along], 0.0)
