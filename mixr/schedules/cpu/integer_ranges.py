"""This module bounds integer expressions, so that a schedule can hold them in fewer bits."""

from mixr.algebra.scalar import Apply, Constant, Scalar, find_unsigned_maximum
from mixr.dtypes import DType, i1

TO_FLOAT = "arith.sitofp", "arith.uitofp"


def fits(value: Scalar, dtype: DType, offset: int = 0) -> bool:
    """Tell whether a value is always in the range of a type, moved up by an offset."""
    (low, high), (type_low, type_high) = find_range(value), dtype.limits
    return type_low + offset <= low and high <= type_high + offset


def find_range(value: Scalar) -> tuple[int, int]:
    """Bound an integer that is read as signed, or a float that is converted from an integer."""
    low, high = _find_unwrapped_range(value)
    if value.type.is_float:
        return low, high
    least, most = map(int, value.type.limits)
    return (low, high) if least <= low and high <= most else (least, most)


def _find_unwrapped_range(value: Scalar) -> tuple[int, int]:
    match value:
        case Constant():
            return int(value.value), int(value.value)
        case Apply(op="arith.extui" | "arith.uitofp", operands=(x,)):
            low, high = find_range(x)
            return (low, high) if low >= 0 else (0, find_unsigned_maximum(x))
        case Apply(op="arith.extsi" | "arith.sitofp" | "arith.trunci", operands=(x,)):
            return (-1, 0) if x.type is i1 else find_range(x)
        case Apply(op="arith.select", operands=(_, *choices)):
            lows, highs = zip(*map(find_range, choices))
            return min(lows), max(highs)
        case Apply(op="arith.addi" | "arith.subi", operands=(x, y)):
            (a, b), (c, d) = find_range(x), find_range(y)
            return (a + c, b + d) if value.op == "arith.addi" else (a - d, b - c)
        case Apply(op="arith.shrsi", operands=(x, Constant(value=int(shift)))) if shift >= 0:
            low, high = find_range(x)
            return low >> shift, high >> shift
        case Apply(op="arith.shrui", operands=(x, Constant(value=int(shift)))) if shift >= 0:
            return 0, find_unsigned_maximum(x) >> shift
    return 0, find_unsigned_maximum(value)
