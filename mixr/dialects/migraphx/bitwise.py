"""Elementwise ops on the bits of integers."""

from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition

from mixr.algebra.scalar import Scalar, apply, constant
from mixr.dialects.migraphx.base import require
from mixr.dialects.migraphx.elementwise import BinaryOp
from mixr.dialects.migraphx.error_bounds import Estimate, combine
from mixr.dialects.migraphx.scalars import select, wrap
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.values import Array
from mixr.support.lazy_numpy import np


class BitwiseOp(BinaryOp):
    def infer(self) -> Shaped:
        first = self.inputs[0]
        require(not first.dtype.is_float, f"needs integers, but has {first.brief}")
        return super().infer()


@irdl_op_definition
class BitwiseAndOp(BitwiseOp):
    name = "migraphx.bitwise_and"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.bitwise_and(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        a, b = operands
        return combine(*(x.errors * np.maximum(y.size, y.errors > 0) for x, y in ((a, b), (b, a))))

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply("arith.andi", a, b), self.dtype)


@irdl_op_definition
class BitwiseOrOp(BitwiseOp):
    name = "migraphx.bitwise_or"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.bitwise_or(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return combine(*(x.error for x in operands))

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply("arith.ori", a, b), self.dtype)


@irdl_op_definition
class BitwiseXorOp(BitwiseOp):
    name = "migraphx.bitwise_xor"

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.bitwise_xor(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return combine(*(x.error for x in operands))

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply("arith.xori", a, b), self.dtype)


@irdl_op_definition
class ShiftLeftOp(BitwiseOp):
    """A shift by a negative amount, or by the width or more, shifts every bit out."""

    name = "migraphx.shift_left"

    def evaluate(self, x: Array, amount: Array) -> Array:
        return np.left_shift(x, amount)

    def lower_scalar(self, x: Scalar, amount: Scalar) -> Scalar:
        return wrap(_shift_in_zeros("arith.shli", x, amount), self.dtype)


@irdl_op_definition
class ShiftRightOp(BitwiseOp):
    """A shift by a negative amount, or by the width or more, leaves only the sign."""

    name = "migraphx.shift_right"

    def evaluate(self, x: Array, amount: Array) -> Array:
        return np.right_shift(x, amount)

    def lower_scalar(self, x: Scalar, amount: Scalar) -> Scalar:
        if self.dtype.is_unsigned:
            return wrap(_shift_in_zeros("arith.shrui", x, amount), self.dtype)
        limited = apply("arith.minui", amount, constant(x.type, x.type.bits - 1))
        return wrap(apply("arith.shrsi", x, limited), self.dtype)


def _shift_in_zeros(shift: str, x: Scalar, amount: Scalar) -> Scalar:
    """Shift by any amount. An `arith` shift is defined only for one below the width."""
    last = constant(x.type, x.type.bits - 1)
    moved = apply(shift, x, apply("arith.minui", amount, last))
    return select(apply("arith.cmpi", amount, last, flag="ule"), moved, constant(x.type, 0))
