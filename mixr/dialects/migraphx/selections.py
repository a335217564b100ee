"""Elementwise ops that choose one of their operands, or change a sign, and so never round."""

from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, operand_def, traits_def

from mixr.algebra.scalar import Scalar, apply, constant
from mixr.dialects.interfaces import Branching
from mixr.dialects.migraphx.base import require, require_same_dtype, require_same_shape
from mixr.dialects.migraphx.elementwise import BinaryOp, ElementwiseOp, UnaryOp
from mixr.dialects.migraphx.error_bounds import LIKELY_JUMP, REACH, Estimate, combine
from mixr.dialects.migraphx.scalars import absolute, clamp, is_set, name_extreme, select, wrap
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import CarriesRole, KeepsIntegers, Linear, Selection
from mixr.dialects.migraphx.values import Array
from mixr.support.lazy_numpy import np

NO_LIMIT = 6e4
"""A clip's limit of this size is at the end of f16's range, and so is no limit."""


@irdl_op_definition
class AbsOp(UnaryOp):
    name = "migraphx.abs"
    traits = traits_def(Selection(), KeepsIntegers())

    def evaluate(self, x: Array) -> Array:
        return np.abs(x)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return operands[0].errors

    def lower_scalar(self, x: Scalar) -> Scalar:
        return wrap(absolute(x, self.dtype), self.dtype)


@irdl_op_definition
class NegOp(UnaryOp):
    name = "migraphx.neg"
    traits = traits_def(Selection(), CarriesRole(), Linear())

    def evaluate(self, x: Array) -> Array:
        return np.negative(x)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return operands[0].errors

    def lower_scalar(self, x: Scalar) -> Scalar:
        if self.dtype.is_float:
            return apply("arith.negf", x)
        return wrap(apply("arith.subi", constant(x.type, 0), x), self.dtype)


@irdl_op_definition
class ReluOp(UnaryOp, Branching):
    name = "migraphx.relu"
    traits = traits_def(Selection(), KeepsIntegers())

    def evaluate(self, x: Array) -> Array:
        return _take_extreme(x, np.zeros((), x.dtype), greatest=True)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return _find_maximum_error(operands[0], Estimate(np.zeros(())))

    @property
    def branches(self) -> tuple[str, ...]:
        return "passes its operand on", "gives 0"

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        return [result == operands[0], result != operands[0]]

    def lower_scalar(self, x: Scalar) -> Scalar:
        return apply(name_extreme("max", self.dtype), x, constant(self.dtype.computed, 0))


class ExtremeOp(BinaryOp, Branching):
    """A maximum or a minimum. NaN wins, and -0 is less than +0."""

    traits = traits_def(Selection(), CarriesRole(), KeepsIntegers())

    @property
    def branches(self) -> tuple[str, ...]:
        return "takes its first operand", "takes its second operand"

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        return [result == operands[0], result != operands[0]]


@irdl_op_definition
class MaxOp(ExtremeOp):
    name = "migraphx.max"

    def evaluate(self, a: Array, b: Array) -> Array:
        return _take_extreme(a, b, greatest=True)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return _find_maximum_error(*operands)

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return apply(name_extreme("max", self.dtype), a, b)


@irdl_op_definition
class MinOp(ExtremeOp):
    name = "migraphx.min"

    def evaluate(self, a: Array, b: Array) -> Array:
        return _take_extreme(a, b, greatest=False)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return _find_minimum_error(*operands)

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return apply(name_extreme("min", self.dtype), a, b)


@irdl_op_definition
class ClipOp(ElementwiseOp, Branching):
    """The result is min(max(input, low), high)."""

    name = "migraphx.clip"
    input = operand_def(Shaped)
    low = operand_def(Shaped)
    high = operand_def(Shaped)
    traits = traits_def(Selection(), CarriesRole(), KeepsIntegers())

    def infer(self) -> Shaped:
        require_same_shape(*self.inputs)
        return super().infer()

    def evaluate(self, x: Array, low: Array, high: Array) -> Array:
        return _take_extreme(_take_extreme(x, low, greatest=True), high, greatest=False)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        x, low, high = operands
        raised = Estimate(np.maximum(x.real, low.real), _find_maximum_error(x, low))
        return _find_minimum_error(raised, high)

    @property
    def branches(self) -> tuple[str, ...]:
        return "passes its operand on", "takes its lower limit", "takes its upper limit"

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        x, *limits = operands
        no_low, no_high = (np.abs(limit.astype(np.float64)) >= NO_LIMIT for limit in limits)
        return [result == x, (result > x) | no_low, (result < x) | no_high]

    def lower_scalar(self, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
        return clamp(x, low, high, self.dtype)


@irdl_op_definition
class WhereOp(ElementwiseOp, Branching):
    """The result is `chosen` where the condition is not zero, and `otherwise` elsewhere."""

    name = "migraphx.where"
    condition = operand_def(Shaped)
    chosen = operand_def(Shaped)
    otherwise = operand_def(Shaped)
    traits = traits_def(Selection(), CarriesRole(), Linear())

    def infer(self) -> Shaped:
        condition, a, b = self.inputs
        require(
            not condition.dtype.is_float and condition.dtype.bits == 8,
            f"needs a condition of 8-bit integers, but has {condition.brief}",
        )
        require_same_dtype(a, b)
        require_same_shape(condition, a, b)
        return Shaped.of(a.shape, a.dtype)

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition != 0, a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        condition, a, b = operands
        error = np.where(condition.value != 0, a.errors, b.errors)
        if condition.error is None:
            return error
        gap = np.where(a.value == b.value, 0, np.abs(a.real - b.real))
        jump = np.where(np.isnan(gap), np.inf, gap) * np.minimum(condition.error, LIKELY_JUMP)
        return np.where(condition.error > 0, combine(np.maximum(a.errors, b.errors), jump), error)

    @property
    def branches(self) -> tuple[str, ...]:
        return "takes its first value", "takes its second value"

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        return [operands[0] != 0, operands[0] == 0]

    def lower_scalar(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return select(is_set(condition), a, b)


def _take_extreme(a: Array, b: Array, greatest: bool) -> Array:
    extreme = np.maximum(a, b) if greatest else np.minimum(a, b)
    if a.dtype.kind != "f":
        return extreme
    return np.where(a == b, np.where(np.signbit(a) == greatest, b, a), extreme)


def _find_maximum_error(a: Estimate, b: Estimate) -> Array:
    """The winner passes on its own error, unless the loser reaches further."""
    lead = a.real - b.real
    own, rival = np.where(lead >= 0, a.errors, b.errors), np.where(lead >= 0, b.errors, a.errors)
    return np.fmax(own, rival - np.abs(lead) / REACH)


def _find_minimum_error(a: Estimate, b: Estimate) -> Array:
    return _find_maximum_error(Estimate(-a.real, a.error), Estimate(-b.real, b.error))
