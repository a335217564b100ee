"""This module chooses the micro-kernel's instruction: an FMA, or an integer dot product.

VNNI's vpdpbusd and Arm's sdot add four products of bytes into each i32 lane, and vpmaddwd adds two
products of i16. One applies if the ranges of both operands fit its type.
"""

from dataclasses import dataclass

from mixr.algebra.scalar import Scalar, apply, cast, constant
from mixr.dtypes import DType, i8, i16, i32
from mixr.schedules.builder import RegisterAxis, Value, sort_axes
from mixr.schedules.cpu.integer_ranges import fits
from mixr.targets import Cpu

SIGN_SHIFT = 128
"""This is the distance between the ranges of signed and unsigned bytes."""
QUAD = 4
"""An instruction for bytes takes so many steps of k."""


@dataclass(frozen=True)
class MultiplyAdd:
    """This instruction adds `k_pack` products of `operand_type` into each lane of an accumulator."""

    accumulator: DType
    operand_type: DType
    k_pack: int = 1
    lhs_is_unsigned: bool = False
    needs_compensation: bool = False
    """An instruction for bytes fixes whether A is signed. If ours is not so, it is shifted by 128.
    The compensation then takes that shift times the sum of B's column off again."""
    has_short_pairs: bool = False
    """B is unsigned, and pairs of products must fit in i16. `short_pairs.py` sees to that."""

    @staticmethod
    def choose(cpu: Cpu, accumulator: DType, lhs: Scalar, rhs: Scalar) -> "MultiplyAdd":
        """Choose the instruction that multiplies the most elements of these operands at once."""
        if accumulator is not i32:
            return MultiplyAdd(accumulator, accumulator)
        lhs_is_bytes = fits(lhs, i8) or fits(lhs, i8, SIGN_SHIFT)
        if cpu.i8_dot_offset is not None and lhs_is_bytes and fits(rhs, i8):
            return MultiplyAdd(
                i32,
                i8,
                k_pack=QUAD,
                lhs_is_unsigned=cpu.i8_dot_offset != 0,
                needs_compensation=not fits(lhs, i8, cpu.i8_dot_offset),
            )
        if cpu.has_i16_dot and fits(lhs, i16) and fits(rhs, i16):
            return MultiplyAdd(i32, i16, k_pack=2)
        return MultiplyAdd(i32, i32)

    @property
    def k_axis(self) -> RegisterAxis:
        """This register axis counts the steps of k in one lane. Its name sorts it innermost."""
        return RegisterAxis("zz", self.k_pack)

    @property
    def adds_apart(self) -> bool:
        """This holds if a product needs a register of its own, before it is added to its accumulator."""
        return not self.accumulator.is_float and (
            self.operand_type is not i8 or self.has_short_pairs
        )

    def convert_lhs(self, operand: Scalar) -> Scalar:
        """Return A as the instruction takes it."""
        converted = cast(operand, self.operand_type)
        if self.needs_compensation:
            return apply("arith.xori", converted, constant(i8, SIGN_SHIFT))
        return converted

    def accumulate(self, acc: Value, lhs: Value, rhs: Value) -> Value:
        """Emit acc + lhs * rhs, summed over `k_axis`."""
        if self.k_pack == 1:
            return lhs.to(self.accumulator).fma(rhs.to(self.accumulator), acc)
        lhs = lhs.broadcast([self.k_axis])
        rhs = rhs.broadcast(sort_axes([*acc.axes, self.k_axis]))
        if self.has_short_pairs:
            return acc.b.dot(acc, lhs, rhs, unsigned_rhs=True, short_pairs=True)
        return acc.b.dot(acc, lhs, rhs, unsigned=self.lhs_is_unsigned)
