"""This module has a short form of the arithmetic that quantizes to bytes, which ends most epilogues.

The kernel says `saturate(round(x) + zero)`. Here x is clamped first, and a large number is added, whose
last bit is worth 1. That one addition rounds to even, and leaves the integer in the float's low bits.
"""

from dataclasses import dataclass

from mixr.algebra.scalar import Apply, Constant, Scalar
from mixr.dtypes import f32, i8, i32
from mixr.schedules.builder import Value

ROUNDER = 1.5 * 2**23
"""Adding this to a small f32 rounds it to a whole number, and its own low bits are zeros."""


@dataclass(frozen=True)
class Quantizer:
    """A quantizer rounds `source`, adds a zero point, and saturates to a byte. A NaN becomes 0."""

    source: Scalar
    zero: int
    is_signed: bool
    result_offset: int | None = None
    """If this is set, the result is the byte as an f32 again, less this."""

    @staticmethod
    def match(node: Scalar) -> "Quantizer | None":
        match node:
            case Apply(op="arith.fptosi" | "arith.fptoui", operands=(x,)) if node.type is i8:
                return _match_rounding(x, is_signed=node.op == "arith.fptosi")
            case Apply(op="arith.sitofp" | "arith.uitofp", operands=(x,)) if node.type is f32:
                inner = Quantizer.match(x)
                if inner and inner.is_signed == (node.op == "arith.sitofp"):
                    return Quantizer(inner.source, inner.zero, inner.is_signed, 0)
            case Apply(op="arith.subf", operands=(x, zero)) if (
                offset := _read_byte(zero)
            ) is not None:
                inner = Quantizer.match(x) if isinstance(x, Apply) and x.op != node.op else None
                if inner and inner.result_offset == 0:
                    return Quantizer(inner.source, inner.zero, inner.is_signed, offset)
        return None

    def emit(self, x: Value) -> Value:
        low, high = (limit - self.zero for limit in (i8.limits if self.is_signed else (0, 255)))
        if self.is_signed:
            x = x.equals(x).select(x, -self.zero)
        x = (x > low).select(x, low)
        rounded = (x < high).select(x, high) + ROUNDER
        if self.result_offset is not None:
            return rounded - (ROUNDER - self.zero + self.result_offset)
        return rounded.bitcast(i32).to(i8) + ((self.zero + 128) % 256 - 128)


def _match_rounding(node: Scalar, is_signed: bool) -> Quantizer | None:
    zero = 0
    if isinstance(node, Apply) and node.op == "arith.addf":
        node, zero = node.args[0], _read_byte(node.args[1])
    if zero is None or not isinstance(node, Apply) or node.op != "math.roundeven":
        return None
    return Quantizer(node.args[0], zero, is_signed) if node.type is f32 else None


def _read_byte(node: Scalar) -> int | None:
    """Return the value of an f32 that is a constant in the range of signed or unsigned bytes."""
    match node:
        case Constant() if -128 <= node.value < 256 and node.value == int(node.value):
            return int(node.value)
        case Apply(op="arith.sitofp" | "arith.uitofp", operands=(Constant() as x,)) if x.type is i8:
            return int(x.value) if node.op == "arith.sitofp" else int(x.value) % 256
    return None
