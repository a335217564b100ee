"""The base classes of ops that compute each element from the same element of their operands.

A new elementwise op is one class in the file of its family. It needs `evaluate` and `lower_scalar`,
and any traits that hold for it.
"""

from collections.abc import Iterable, Sequence

from xdsl.irdl import operand_def

from mixr.dialects.interfaces import ScalarLowering
from mixr.dialects.migraphx.base import (
    TensorOp,
    broadcast_shapes,
    pair_broadcast_lengths,
    require,
    require_same_dtype,
)
from mixr.dialects.migraphx.error_bounds import Estimate, find_function_error, make_unknown
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import FloatsOnly
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType


class ElementwiseOp(TensorOp, ScalarLowering):
    """Axes of length 1, and missing leading axes, repeat to the result's shape."""

    @property
    def dtype(self) -> DType:
        """The result's element type."""
        return self.type.dtype

    def infer(self) -> Shaped:
        first = self.inputs[0]
        if self.has_trait(FloatsOnly):
            require(first.dtype.is_float, f"needs floats, but has {first.brief}")
        require_same_dtype(*self.inputs)
        return Shaped.of(broadcast_shapes(self.inputs), first.dtype)

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        return pair_broadcast_lengths(self.inputs)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        if not self.dtype.is_float:
            return make_unknown(*(x.error for x in operands))
        return self.propagate_float_error(operands, result)

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        """Find the slopes by finite differences, unless the op knows better."""
        return find_function_error(self.evaluate, operands, result)


class UnaryOp(ElementwiseOp):
    input = operand_def(Shaped)


class BinaryOp(ElementwiseOp):
    lhs = operand_def(Shaped)
    rhs = operand_def(Shaped)
