"""Elementwise tests. Each gives 1 or 0, in its operands' element type."""

from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, traits_def

from mixr.algebra.scalar import Scalar, cast
from mixr.dialects.interfaces import Branching
from mixr.dialects.migraphx.elementwise import BinaryOp, UnaryOp
from mixr.dialects.migraphx.error_bounds import (
    LIKELY_JUMP,
    Estimate,
    find_difference_error,
    find_jump_share,
)
from mixr.dialects.migraphx.scalars import compare, compare_floats
from mixr.dialects.migraphx.traits import Discontinuous, Exact, FloatsOnly
from mixr.dialects.migraphx.values import Array
from mixr.support.lazy_numpy import np


class ComparisonOp(BinaryOp, Branching):
    """A comparison, which a NaN fails."""

    traits = traits_def(Exact(), Discontinuous())

    @property
    def predicate(self) -> str:
        """The lowering's predicate, without the letter for a sign or an ordering."""
        raise NotImplementedError

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        a, b = operands
        gap = np.where(a.value == b.value, 0, np.abs(a.real - b.real))
        return find_jump_share(gap, find_difference_error(a, b, related))

    @property
    def branches(self) -> tuple[str, ...]:
        return "holds", "fails"

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        return [result != 0, result == 0]

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return cast(compare(self.predicate, a, b, self.dtype), self.dtype.computed)


@irdl_op_definition
class EqualOp(ComparisonOp):
    name = "migraphx.equal"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.equal(a, b)

    @property
    def predicate(self) -> str:
        return "eq"


@irdl_op_definition
class GreaterOp(ComparisonOp):
    name = "migraphx.greater"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.greater(a, b)

    @property
    def predicate(self) -> str:
        return "gt"


@irdl_op_definition
class GreaterOrEqualOp(ComparisonOp):
    name = "migraphx.greater_or_equal"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.greater_equal(a, b)

    @property
    def predicate(self) -> str:
        return "ge"


@irdl_op_definition
class LessOp(ComparisonOp):
    name = "migraphx.less"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.less(a, b)

    @property
    def predicate(self) -> str:
        return "lt"


@irdl_op_definition
class LessOrEqualOp(ComparisonOp):
    name = "migraphx.less_or_equal"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.less_equal(a, b)

    @property
    def predicate(self) -> str:
        return "le"


@irdl_op_definition
class IsNanOp(UnaryOp):
    name = "migraphx.isnan"
    traits = traits_def(FloatsOnly(), Exact(), Discontinuous())

    def evaluate(self, x: Array) -> Array:
        return np.isnan(x)

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        return np.where(np.isinf(operands[0].errors), LIKELY_JUMP, 0.0)

    def lower_scalar(self, x: Scalar) -> Scalar:
        return cast(compare_floats("une", x, x), x.type)
