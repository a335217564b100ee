"""What dots and convolutions share.

Narrow floats accumulate in f32, and integers in 32 bits or more.
"""

from xdsl.irdl import operand_def

from mixr.algebra.index import Predicate, Var
from mixr.algebra.scalar import Contraction, InRange, Load, Scalar, cast, constant
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import require, require_same_dtype
from mixr.dialects.migraphx.error_bounds import SummingOp
from mixr.dialects.migraphx.scalars import select, wrap
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, f32, i1, i32, i64
from mixr.support.lazy_numpy import np


class ContractionOp(SummingOp, ElementLowering):
    """Each element of the result is a sum of products of an element of each operand."""

    lhs = operand_def(Shaped)
    rhs = operand_def(Shaped)

    def result_dtype(self) -> DType:
        """Return the operands' type, or a wider one of their kind if the result declares it."""
        a, b = self.inputs[:2]
        require_same_dtype(a, b)
        declared = self.type.dtype
        wider = declared.is_float == a.dtype.is_float and declared.bits > a.dtype.bits
        return declared if wider else a.dtype

    def quantized_dtype(self) -> DType:
        a, b = self.inputs[:2]
        for type in a, b:
            require(type.dtype.bits <= 8, f"needs elements of at most 8 bits, but has {type.brief}")
        require(
            a.dtype.is_float == b.dtype.is_float,
            f"cannot mix integers and floats, but has {a.brief} and {b.brief}",
        )
        if a.dtype.is_float:
            return f32
        declared = self.type.dtype
        require(
            not declared.is_float and declared.bits == 32,
            f"gives 32-bit integers, but its result is declared as {self.type.brief}",
        )
        return declared

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        if any(type.count == 0 for type in self.inputs):
            return constant(self.type.dtype.computed, 0)
        return self.finish_sum(self.lower_sum(source, at))

    def lower_sum(self, source: ElementSource, at: Coordinates) -> Contraction:
        """Return an element as its accumulator holds it."""
        raise NotImplementedError

    def finish_sum(self, accumulator: Scalar) -> Scalar:
        """Turn an accumulator into an element of the result."""
        return wrap(cast(accumulator, self.type.dtype.computed), self.type.dtype)

    def contract(
        self, axes: tuple[Var, ...], lhs: Scalar, rhs: Scalar, exists: Predicate = ()
    ) -> Contraction:
        """Sum the products over some axes, leaving out the terms for which `exists` fails."""
        widest = max((self.type.dtype, self.inputs[0].dtype), key=lambda dtype: dtype.bits)
        accumulator = widest.computed if widest.is_float or widest.bits > 32 else i32
        # Zero times any integer is zero, so there an absent term needs no guard.
        return Contraction(accumulator, axes, lhs, rhs, exists if accumulator.is_float else ())

    def lower_factor(
        self, source: ElementSource, side: int, at: Coordinates, when: Predicate = ()
    ) -> Scalar:
        """Return an operand's element, in the narrowest type that holds it. Padding is zero."""
        dtype, x = self.inputs[side].dtype, source.read_factor(self.operands[side], at, when)
        if dtype.is_float:
            x = cast(x, dtype)
        elif dtype.is_unsigned:
            x = cast(x, i64 if self.type.dtype.bits > 32 else i32, unsigned=True)
        if when and not isinstance(x, Load):
            x = select(InRange(i1, when), x, constant(x.type, 0))
        return x


def multiply_matrices(a: Array, b: Array) -> Array:
    """Multiply stacks of matrices: floats as they are, and integers in 64 bits."""
    if a.dtype.kind == "f":
        return a @ b
    if max(a.itemsize, b.itemsize) == 1:  # This is exact in float64, which is far quicker.
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    return a.astype(np.int64) @ b.astype(np.int64)
