"""The scalar expressions that several ops' lowerings are made of.

An element is held in its type's `computed` form: f32 for narrower floats, and a signless integer of
at least eight bits. So a function that depends on the sign or the width takes the element type too.
"""

from typing import Literal

from mixr.algebra.hints import hint
from mixr.algebra.scalar import APPROXIMATE, Apply, Constant, Scalar, apply, cast, constant
from mixr.dtypes import DType, i32, i64


def from_stored(stored: Scalar, dtype: DType) -> Scalar:
    """Turn an element of a buffer into its computed form."""
    return cast(stored, dtype.computed) if dtype.is_float else wrap(stored, dtype)


def to_stored(value: Scalar, dtype: DType) -> Scalar:
    """Turn a computed element into what a buffer holds."""
    if dtype.is_float:
        return cast(value, dtype)
    mask = constant(value.type, (1 << dtype.bits) - 1)
    return apply("arith.andi", value, mask) if dtype.bits < 8 else value


def wrap(value: Scalar, dtype: DType) -> Scalar:
    """Extend the low bits of a byte, if it holds an integer that is narrower."""
    if dtype.is_float or dtype.bits >= 8:
        return value
    spare = constant(value.type, 8 - dtype.bits)
    return shift_right(apply("arith.shli", value, spare), spare, dtype.is_unsigned)


def shift_right(x: Scalar, amount: Scalar, unsigned: bool) -> Scalar:
    return apply("arith.shrui" if unsigned else "arith.shrsi", x, amount)


def compare(predicate: str, a: Scalar, b: Scalar, dtype: DType) -> Scalar:
    """Compare two elements by `eq`, `lt`, `le`, `gt` or `ge`. A NaN fails each of them."""
    if dtype.is_float:
        return compare_floats(f"o{predicate}", a, b)
    if predicate != "eq":
        predicate = ("u" if dtype.is_unsigned else "s") + predicate
    return apply("arith.cmpi", a, b, flag=predicate)


def compare_floats(predicate: str, a: Scalar, b: Scalar | float) -> Scalar:
    """Compare two floats by a predicate of `arith.cmpf`."""
    other = b if isinstance(b, Scalar) else constant(a.type, b)
    return apply("arith.cmpf", a, other, flag=predicate)


def is_set(mask: Scalar) -> Scalar:
    """Return mask != 0. A comparison that was widened and converted is the comparison again."""
    inner = mask
    while isinstance(inner, Apply) and len(inner.args) == 1 and inner.op.startswith("arith."):
        if inner.op in ("arith.negf", "arith.bitcast"):
            break
        inner = inner.args[0]
    if inner.type.bits == 1:
        return inner
    return apply("arith.cmpi", mask, constant(mask.type, 0), flag="ne")


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return apply("arith.select", condition, a, b)


def name_arithmetic(which: Literal["add", "sub", "mul"], dtype: DType) -> str:
    """Return the name of the `arith` op that does this to two elements of a type."""
    return f"arith.{which}{'f' if dtype.is_float else 'i'}"


def name_extreme(which: Literal["max", "min"], dtype: DType) -> str:
    """Return the name of the `arith` op that takes the greater or the lesser of two elements."""
    if dtype.is_float:
        return f"arith.{which}imumf"
    return f"arith.{which}{'u' if dtype.is_unsigned else 's'}i"


def absolute(x: Scalar, dtype: DType) -> Scalar:
    if dtype.is_float:
        return apply("math.absf", x)
    if dtype.is_unsigned:
        return x
    return apply("arith.maxsi", x, apply("arith.subi", constant(x.type, 0), x))


def clamp(x: Scalar, low: Scalar, high: Scalar, dtype: DType) -> Scalar:
    return apply(name_extreme("min", dtype), apply(name_extreme("max", dtype), x, low), high)


def clamp_index(index: Scalar, dtype: DType, length: int) -> Scalar:
    """Return the position that an index names: a negative one counts from the end, and others clamp."""
    index, zero = cast(index, i64, dtype.is_unsigned), constant(i64, 0)
    if not dtype.is_unsigned:
        negative = apply("arith.cmpi", index, zero, flag="slt")
        index = select(negative, apply("arith.addi", index, constant(i64, length)), index)
        index = apply("arith.maxsi", index, zero)
    position = apply("arith.minui", index, constant(i64, length - 1))
    return cast(position, i32 if hint(length) < 2**31 else i64)


def saturate(x: Scalar, dtype: DType, to: DType) -> Scalar:
    """Clamp an element of one type to the finite range of another."""
    low, high = (constant(x.type, limit) for limit in to.limits)
    return clamp(x, low, high, dtype)


def choose_fastmath(dtype: DType) -> str:
    """Return the flag for functions whose result has this type. A narrow one may be approximate."""
    return APPROXIMATE if dtype.bits < 32 else ""


def convert(x: Scalar, source: DType, to: DType) -> Scalar:
    if to.is_float:
        wide = x if source.is_float else cast(x, to.computed, source.is_unsigned)
        return cast(cast(wide, to), to.computed)
    if source.is_float:
        if to.bits < 8:
            x = saturate(x, source, to)
        return cast(x, to.computed, to.is_unsigned)
    return wrap(cast(x, to.computed, source.is_unsigned), to)


def round_to_tf32(x: Scalar) -> Scalar:
    """Round an f32 to nearest. Tensor cores would truncate, and that bias piles up over layers."""
    raised = apply("arith.addi", Apply(i32, "arith.bitcast", (x,), ""), constant(i32, 1 << 12))
    kept = apply("arith.andi", raised, constant(i32, -(1 << 13)))
    return select(compare_floats("oeq", x, x), Apply(x.type, "arith.bitcast", (kept,), ""), x)


def divide(a: Scalar, b: Scalar, dtype: DType) -> Scalar:
    """Divide two elements. A narrow float may go by a reciprocal, and an integer over 0 is 0."""
    if dtype.is_float:
        fastmath = choose_fastmath(dtype)
        if fastmath and isinstance(b, Constant) and 1e-9 < abs(b.value) < 1e9:
            return apply("arith.mulf", a, constant(a.type, 1 / b.value))
        return apply("arith.divf", a, b, flag=fastmath)
    # A processor traps on a divisor of 0, and on the least integer over -1.
    zero, one = constant(a.type, 0), constant(a.type, 1)
    by_zero = compare("eq", b, zero, dtype)
    if dtype.is_unsigned:
        return select(by_zero, zero, apply("arith.divui", a, select(by_zero, one, b)))
    negates = compare("eq", b, constant(a.type, -1), dtype)
    quotient = apply("arith.divsi", a, select(apply("arith.ori", by_zero, negates), one, b))
    return select(by_zero, zero, select(negates, apply("arith.subi", zero, a), quotient))
