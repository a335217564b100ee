"""Recognise a product's operand as quantized weights, and lay their bytes out along k.

    weights = round((level - zero) * scale)

The levels are integers of 4 or 8 bits. The zero point and the scale may be any expressions that stay the
same over a group of 16 or more terms, and either may be absent.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.guards import substitute_guarded
from mixr.algebra.index import Expr, Var, num_points
from mixr.algebra.kernel_spec import Axes, measure_step
from mixr.algebra.scalar import Apply, Constant, Index, Load, Scalar
from mixr.dialects.syntax import length_of
from mixr.dtypes import DType, bf16, f16, f32, i8, i32
from mixr.schedules.builder import ceil_div, next_power_of_two, round_up
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.gpu.packing import OperandCopy

MIN_GROUP = 16
"""This many terms are the k of one matrix instruction."""


class Encoding(NamedTuple):
    """An encoding has all that decides which instructions decode some weights."""

    dtype: DType
    """The weights are rounded to this type of 16 bits."""
    bits: int
    is_signed: bool
    fixed_zero: int | None
    """This is the zero point, if it is a known level."""
    zero_type: DType | None
    """Any other zero point is held in `dtype` if it is a level, and else in f32."""
    scale_type: DType | None
    """A scale is held in `dtype` if that is exact, and else in f32."""


@dataclass(frozen=True)
class NarrowWeights:
    encoding: Encoding
    k: Var
    level: Scalar
    """This is an i8."""
    group_size: int
    """This is a power of two."""
    group: Var
    tables: dict[str, Scalar]
    """The `scale` and the `zero`, where the encoding has their types, are given for each `group`."""

    @property
    def byte(self) -> Var:
        """This counts the bytes of a row of levels, which are a whole number of vectors."""
        count = ceil_div(self.k.extent * self.encoding.bits, 8)
        return Var("byte", round_up(count, GPU_VECTOR_BYTES))

    def find_bytes(self) -> Load | None:
        """Return the load of each `byte`, if the levels are packed along k in aligned rows."""
        per_byte, nibble = 8 // self.encoding.bits, Var("nibble", 2)
        position = self.byte.expr * 2 + nibble.expr if per_byte == 2 else self.byte.expr
        load = scalar.substitute(self.level, {self.k: position})
        if per_byte == 2:
            load = _match_nibble(load, nibble.expr, self.encoding.is_signed)
        if not isinstance(load, Load) or load.predicate or load.offset.stride(self.byte) != 1:
            return None
        is_aligned = (load.offset - self.byte.expr).alignment % GPU_VECTOR_BYTES == 0
        # What follows k in its last vector meets only zeros, but must be in the buffer.
        is_whole = sizes.is_below(load.offset.bounds[1], length_of(load.buffer.type))
        return load if is_aligned and is_whole and nibble not in load.vars else None

    def get_bytes(self) -> Load:
        """Return the load of each `byte`, for weights that `align_weights` has given."""
        load = self.find_bytes()
        assert load is not None
        return load

    def pack(self, rows: Axes) -> tuple[Scalar, OperandCopy]:
        """Return the levels as they are read from a copy in which `find_bytes` succeeds, and that."""
        byte, k = self.byte.expr, self.k.expr
        if self.encoding.bits == 8:
            copy = OperandCopy(substitute_guarded(self.level, {self.k: byte}), rows, (self.byte,))
            return scalar.substitute(copy.load, {self.byte: k}), copy
        low, high = (substitute_guarded(self.level, {self.k: byte * 2 + i}) for i in (0, 1))
        low = scalar.apply("arith.andi", low, scalar.constant(i8, 15))
        high = scalar.apply("arith.shli", high, scalar.constant(i8, 4))
        copy = OperandCopy(scalar.apply("arith.ori", low, high), rows, (self.byte,))
        packed = scalar.substitute(copy.load, {self.byte: k // 2})
        return _take_nibble(packed, k % 2, self.encoding.is_signed), copy


def _take_nibble(byte: Scalar, which: Expr, is_signed: bool) -> Scalar:
    """Spell a nibble as `migraphx.unpack` does."""
    moved = scalar.apply("arith.shli", byte, scalar.cast(Index(i32, 4 - which * 4), i8))
    shift = "arith.shrsi" if is_signed else "arith.shrui"
    return scalar.apply(shift, moved, scalar.constant(i8, 4))


def _match_nibble(level: Scalar, which: Expr, is_signed: bool) -> Scalar | None:
    """Return the byte of which a level is that nibble."""
    byte = level.args[0].args[0] if level.args and level.args[0].args else level
    return byte if level is _take_nibble(byte, which, is_signed) else None


class _Integer(NamedTuple):
    value: Scalar
    bits: int
    is_signed: bool


def _match_integer(value: Scalar) -> _Integer | None:
    """Return the byte or the nibble that a float is converted from."""
    match value:
        case Apply(op="arith.extf", operands=(Apply(op="arith.truncf") as rounded,)):
            return _match_integer(rounded.args[0]) if rounded.type in (f16, bf16) else None
        case Apply(op="arith.sitofp" | "arith.uitofp", operands=(source,)) if source.type is i8:
            is_signed = value.op == "arith.sitofp"
        case _:
            return None
    match source:
        case Apply(op="arith.shrui", operands=(_, Constant(value=4))):
            return _Integer(source, 4, False)
        case Apply(op="arith.shrsi", operands=(_, Constant(value=4))) if is_signed:
            return _Integer(source, 4, True)
    return _Integer(source, 8, is_signed)


def _split_operands(value: Scalar, op: str) -> list[tuple[Scalar, Scalar | None]]:
    """Return the ways to read a value as `first op second`, where the second may be absent."""
    if not isinstance(value, Apply) or value.op != op:
        return [(value, None)]
    first, second = value.operands
    return [(first, second), (second, first)] if op == "arith.mulf" else [(first, second)]


def _find_fixed_zero(zero: Scalar | None, level: _Integer) -> int | None:
    if zero is None:
        return 0
    if (integer := _match_integer(zero)) and isinstance(integer.value, Constant):
        number = integer.value.value if integer.is_signed else integer.value.value % 256
    elif isinstance(zero, Constant):
        number = zero.value
    else:
        return None
    least = -(1 << level.bits - 1) if level.is_signed else 0
    return int(number) if number in range(least, least + (1 << level.bits)) else None


def _narrow_scale(scale: Scalar, dtype: DType) -> Scalar:
    """Return a scale in the weights' type if that is exact, and else as it is."""
    if isinstance(scale, Constant):
        with np.errstate(all="ignore"):
            is_exact = float(np.array(scale.value).astype(dtype.numpy)) == scale.value
        return Constant(dtype, scale.value) if is_exact else scale
    is_widened = isinstance(scale, Apply) and scale.op == "arith.extf"
    return scale.args[0] if is_widened and scale.args[0].type is dtype else scale


def match_weights(value: Scalar, n: Var, k: Var) -> NarrowWeights | None:
    """Return an operand over these axes as narrow weights, if it is such."""
    is_rounded = isinstance(value, Apply) and value.op == "arith.truncf"
    if not is_rounded or value.type not in (f16, bf16) or value.args[0].type is not f32:
        return None
    nodes = scalar.walk([value])
    if sizes.is_symbolic(num_points([n, k])) or any(node.bound_axes for node in nodes):
        return None
    for centered, scale in _split_operands(value.args[0], "arith.mulf"):
        ((converted, zero),) = _split_operands(centered, "arith.subf")
        if (level := _match_integer(converted)) and _is_dense(level, n, k):
            return _describe(value.type, k, level, zero, scale)
    return None


def _is_dense(level: _Integer, n: Var, k: Var) -> bool:
    """Tell whether each level has bits of its own in memory, so that a packed copy is no larger."""
    source = level.value if level.bits == 8 else level.value.args[0]
    if level.bits == 4 and isinstance(source, Apply) and source.op == "arith.shli":
        source = source.args[0]
    if not isinstance(source, Load) or not {n, k} <= source.vars or source.offset.is_symbolic:
        return False
    moved = (source.offset.substitute({axis: axis.expr * (8 // level.bits)}) for axis in (n, k))
    return all(map(measure_step, moved, (n, k)))


def _describe(
    dtype: DType, k: Var, level: _Integer, zero: Scalar | None, scale: Scalar | None
) -> NarrowWeights | None:
    tables = {"scale": _narrow_scale(scale, dtype)} if scale else {}
    fixed_zero = _find_fixed_zero(zero, level)
    if zero and fixed_zero is None:
        integer = _match_integer(zero)
        # The difference of two bytes of one sign is exact in both types of 16 bits.
        is_level = integer and integer.is_signed == level.is_signed
        tables["zero"] = scalar.cast(zero, dtype) if is_level else zero
    types = (tables[name].type if name in tables else None for name in ("zero", "scale"))
    encoding = Encoding(dtype, level.bits, level.is_signed, fixed_zero, *types)
    size = max(next_power_of_two(k.extent), MIN_GROUP)
    while size >= MIN_GROUP:
        group, term = Var("group", ceil_div(k.extent, size)), Var("term", size)
        moved = {k: term.expr + (group.expr * size if group.extent > 1 else 0)}
        by_group = {name: scalar.substitute(x, moved) for name, x in tables.items()}
        if not any(term in x.vars for x in by_group.values()):
            return NarrowWeights(encoding, k, level.value, size, group, by_group)
        size //= 2
    return None


def align_weights(
    value: Scalar, rows: Axes, k: Var
) -> tuple[Scalar, NarrowWeights, list[OperandCopy]] | None:
    """Return an operand whose bytes run along k, with its match and any copy that it now reads.

    The last of `rows` is n, and the others are those of a batch.
    """
    if (weights := match_weights(value, rows[-1], k)) is None:
        return None
    if weights.find_bytes():
        return value, weights, []
    level, copy = weights.pack(tuple(axis for axis in rows if axis in weights.level.vars))
    value = scalar.substitute(value, {}, {weights.level: level})
    return value, replace(weights, level=level), [copy]
