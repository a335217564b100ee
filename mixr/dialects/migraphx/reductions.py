"""Ops that combine the elements along some axes."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def

from mixr.algebra.index import Predicate
from mixr.algebra.scalar import Reduce, Scalar, apply, cast, constant, identity
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import Ints, TensorOp, normalize_axis, read_ints, require
from mixr.dialects.migraphx.error_bounds import LIKELY_JUMP, REACH, UNKNOWN, Estimate, SummingOp
from mixr.dialects.migraphx.scalars import (
    choose_fastmath,
    divide,
    name_arithmetic,
    name_extreme,
    wrap,
)
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import KeepsIntegers, KeepsSign, Linear, Selection
from mixr.dialects.migraphx.values import Array, divide_values, drop_non_finite
from mixr.dtypes import i64
from mixr.support.lazy_numpy import np

CONTESTED = 1 + 2.0**-20
"""It marks the error of a maximum that another element could win, so that it equals no element's."""
STEEP = 0.2
"""Beyond this error in a score, a softmax is no longer near enough to linear."""


class ReduceOp(TensorOp, ElementLowering):
    """The reduced axes stay, with length 1."""

    input = operand_def(Shaped)
    axes = prop_def(Ints)
    traits = traits_def(KeepsIntegers())

    @property
    def along(self) -> tuple[int, ...]:
        return tuple(sorted(normalize_axis(axis, self.inputs[0]) for axis in read_ints(self.axes)))

    @property
    def num_reduced(self) -> int:
        """This says how many of the operand's elements make one of the result's."""
        return math.prod(self.inputs[0].shape[axis] for axis in self.along)

    @property
    def num_terms(self) -> int:
        return 1 if self.has_trait(Selection) else self.num_reduced

    def infer(self) -> Shaped:
        (x,), along = self.inputs, self.along
        is_distinct = len(set(along)) == len(along)
        require(is_distinct, f"names an axis twice in {list(read_ints(self.axes))}")
        return Shaped.of([1 if i in along else n for i, n in enumerate(x.shape)], x.dtype)

    @property
    def combiner(self) -> str:
        """The `arith` op with which the lowering combines two elements."""
        raise NotImplementedError

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        dtype = self.type.dtype
        if self.num_reduced == 0:
            return constant(dtype.computed, identity(self.combiner, dtype))
        axes, term = source.read_terms(self, self.along, at, when)
        return wrap(Reduce(term.type, self.combiner, axes, term), dtype)


@irdl_op_definition
class ReduceSumOp(ReduceOp, SummingOp):
    name = "migraphx.reduce_sum"
    traits = traits_def(KeepsSign(), Linear())

    def evaluate(self, x: Array) -> Array:
        return x.sum(self.along, keepdims=True)

    @property
    def combiner(self) -> str:
        return name_arithmetic("add", self.type.dtype)


@irdl_op_definition
class ReduceMeanOp(ReduceOp, SummingOp):
    name = "migraphx.reduce_mean"
    traits = traits_def(KeepsSign(), Linear())

    def evaluate(self, x: Array) -> Array:
        total = np.asarray(x.sum(self.along, keepdims=True))
        return divide_values(total, np.array(self.num_reduced, total.dtype))

    def sum_squares(self, *squares: Array) -> Array:
        return squares[0].sum(self.along, keepdims=True) / self.num_reduced**2

    @property
    def combiner(self) -> str:
        return name_arithmetic("add", self.type.dtype)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        dtype, count = self.type.dtype, self.num_reduced
        if count == 0:
            return constant(dtype.computed, math.nan if dtype.is_float else 0)
        axes, term = source.read_terms(self, self.along, at, when)
        if dtype.is_float:
            total = Reduce(term.type, self.combiner, axes, term)
            return apply("arith.divf", total, constant(term.type, count))
        total = Reduce(i64, self.combiner, axes, cast(term, i64, dtype.is_unsigned))
        return cast(divide(total, constant(i64, count), dtype), term.type)


@irdl_op_definition
class ReduceProdOp(ReduceOp):
    name = "migraphx.reduce_prod"

    def evaluate(self, x: Array) -> Array:
        return x.prod(self.along, keepdims=True)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        (x,) = operands
        shares = np.where(x.errors == 0, 0, x.errors / x.size)
        total = np.sqrt(np.square(shares).sum(self.along, keepdims=True))
        return np.abs(result) * np.expm1(REACH * total) / REACH

    @property
    def combiner(self) -> str:
        return name_arithmetic("mul", self.type.dtype)


@irdl_op_definition
class ReduceMaxOp(ReduceOp):
    name = "migraphx.reduce_max"
    traits = traits_def(Selection(), KeepsSign())

    def evaluate(self, x: Array) -> Array:
        dtype = self.type.dtype
        lowest = -np.inf if dtype.is_float else dtype.limits[0]
        return x.max(self.along, keepdims=True, initial=lowest)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return _find_maximum_error(operands[0].real, operands[0].errors, self.along)

    @property
    def combiner(self) -> str:
        return name_extreme("max", self.type.dtype)


@irdl_op_definition
class ReduceMinOp(ReduceOp):
    name = "migraphx.reduce_min"
    traits = traits_def(Selection())

    def evaluate(self, x: Array) -> Array:
        dtype = self.type.dtype
        highest = np.inf if dtype.is_float else dtype.limits[1]
        return x.min(self.along, keepdims=True, initial=highest)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return _find_maximum_error(-operands[0].real, operands[0].errors, self.along)

    @property
    def combiner(self) -> str:
        return name_extreme("min", self.type.dtype)


def _find_maximum_error(values: Array, errors: Array, axes: tuple[int, ...]) -> Array:
    def take_max(x: Array) -> Array:
        return x.max(axes, keepdims=True, initial=-np.inf)

    highs, top = values + REACH * errors, take_max(values)
    rivals = highs >= take_max(values - REACH * errors)
    own = errors.max(axes, keepdims=True, initial=0, where=values == top)
    error = np.fmax(own, np.where(np.isfinite(top), take_max(highs) - top, 0) / REACH)
    any_rival = errors.max(axes, keepdims=True, initial=0, where=rivals)
    is_contested = (rivals.sum(axes, keepdims=True) > 1) & (any_rival > 0)
    return np.where(is_contested, np.maximum(error, any_rival / REACH) * CONTESTED, own)


@irdl_op_definition
class SoftmaxOp(TensorOp, ElementLowering):
    """The result is exp(x - max) / sum. A row that is all -inf gives NaN."""

    name = "migraphx.softmax"
    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> tuple[int, ...]:
        return (normalize_axis(self.axis, self.inputs[0]),)

    @property
    def num_terms(self) -> int:
        return self.inputs[0].shape[self.along[0]]

    def infer(self) -> Shaped:
        (x,) = self.inputs
        normalize_axis(self.axis, x)
        require(x.dtype.is_float, f"needs floats, but has {x.brief}")
        return Shaped.of(x.shape, x.dtype)

    def evaluate(self, scores: Array) -> Array:
        weights = np.exp(scores - scores.max(self.along, keepdims=True, initial=-np.inf))
        return weights / weights.sum(self.along, keepdims=True)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        """A weight's logarithm moves by its own score's error, less the weighted mean of them all."""
        (scores,), axes = operands, self.along
        errors, weights = np.minimum(scores.errors, UNKNOWN), drop_non_finite(result)
        is_unknown = errors == UNKNOWN
        shares = np.square(np.where(is_unknown, 1, weights) * errors)
        others = np.maximum(shares.sum(axes, keepdims=True) - shares, 0)
        relative = np.sqrt(np.square((1 - weights) * errors) + others)
        if errors.max(initial=0) <= STEEP:
            return weights * relative
        lowest = (scores.value - REACH * errors).max(axes, keepdims=True, initial=-np.inf)
        # A weight that is nothing in the reference can still grow, if its score reaches the others.
        highest = np.exp(np.minimum(scores.value + REACH * errors - lowest, 0))
        highest = np.where(is_unknown, 1, drop_non_finite(highest))
        growth = np.fmin(weights * np.expm1(REACH * relative), highest) / REACH
        steep = np.where(relative > STEEP, growth, 0)
        return np.minimum(np.maximum(weights * relative, steep), LIKELY_JUMP)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        axes, score = source.read_terms(self, self.along, at, when)
        top = Reduce(score.type, "arith.maximumf", axes, score)

        def weigh(x: Scalar) -> Scalar:
            shifted = apply("arith.subf", x, top)
            return apply("math.exp", shifted, flag=choose_fastmath(self.type.dtype))

        total = Reduce(score.type, "arith.addf", axes, weigh(score))
        own = weigh(source.of(self.input, at, when))
        return apply("arith.mulf", own, apply("arith.divf", constant(score.type, 1), total))
