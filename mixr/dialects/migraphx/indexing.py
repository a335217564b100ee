"""Ops that take each element from some place in an operand, and that are not views."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def, var_operand_def

from mixr.algebra.index import ZERO, Predicate, RangeCheck, is_unsatisfiable, simplify_predicate
from mixr.algebra.scalar import At, Index, InRange, Scalar, apply, cast, constant
from mixr.algebra.sizes import minimum
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import (
    Sizes,
    TensorOp,
    is_negative,
    normalize_axis,
    read_ints,
    require,
    require_same_dtype,
)
from mixr.dialects.migraphx.error_bounds import LIKELY_JUMP, Estimate, combine, make_unknown
from mixr.dialects.migraphx.scalars import clamp_index, select, shift_right
from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.migraphx.traits import CarriesRole, Exact
from mixr.dialects.migraphx.values import Array, clamp_indices, drop_non_finite
from mixr.dialects.migraphx.views import MoveOp
from mixr.dialects.syntax import get_attr
from mixr.dtypes import i1, i32
from mixr.support.lazy_numpy import np

MIN_LONG_CONCAT = 17
"""In a concat of this many parts, an axis of length 1 is read at 0, so that its loads need no gather.

Shorter ones keep the index that their released tuning keys have.
"""


@irdl_op_definition
class GatherOp(MoveOp, ElementLowering):
    """The indices' axes replace `axis`. A negative index counts from the end; others clamp."""

    name = "migraphx.gather"
    input = operand_def(Shaped)
    indices = operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    def infer(self) -> Shaped:
        (x, indices), axis = self.inputs, self.along
        require(not indices.dtype.is_float, f"needs integer indices, but has {indices.brief}")
        has_choice = x.shape[axis] != 0 or indices.count == 0
        require(has_choice, f"cannot pick from an empty axis of {x.brief}")
        return Shaped.of(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)

    def list_requirements(self) -> Iterable[int]:
        """Only an empty result may come from an empty axis."""
        return [self.inputs[0].shape[self.along] - minimum(self.type.count, 1)]

    def evaluate(self, data: Array, indices: Array) -> Array:
        positions = clamp_indices(indices, self.inputs[0].shape[self.along])
        return np.take(data, positions, self.along, mode="clip")

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        """If the data is `related`, it was ranked to find the indices, so a rival is as near."""
        data, indices = operands
        error = self.evaluate(data.errors, indices.value)
        if indices.error is None or not data.value.size:
            return error
        after = data.value.ndim - self.along - 1
        is_uncertain = (indices.error > 0).reshape(indices.value.shape + (1,) * after)
        if related:
            least = np.abs(drop_non_finite(result)).min(initial=1)
            shares = data.errors / np.maximum(data.size, least)
            jump = np.abs(result) * drop_non_finite(shares).max(initial=0)
        else:
            finite = drop_non_finite(data.real)
            jump = LIKELY_JUMP * (finite.max() - finite.min())
        return np.where(is_uncertain, combine(error, jump), error)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        (x, indices), axis = self.inputs, self.along
        before, own, after = at[:axis], at[axis : axis + indices.rank], at[axis + indices.rank :]
        if (counted := source.find_counted_position(self, own)) is not None:
            return source.of(self.input, (*before, counted, *after), when)
        (moving,) = source.bind_axes(self, [x.shape[axis]])
        body = source.read_gathered(self.input, (*before, moving.expr, *after), when)
        position = clamp_index(source.of(self.indices, own, when), indices.dtype, moving.extent)
        return At(body.type, moving, position, body) if moving in body.vars else body


@irdl_op_definition
class ConcatOp(MoveOp, ElementLowering):
    name = "migraphx.concat"
    parts = var_operand_def(Shaped)
    axis = prop_def(IntegerAttr)
    traits = traits_def(CarriesRole())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    def infer(self) -> Shaped:
        require(self.inputs, "needs an operand")
        require_same_dtype(*self.inputs)
        first, axis = self.inputs[0], self.along
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in self.inputs:
            fits = x.rank == first.rank and (x.shape[:axis], x.shape[axis + 1 :]) == (before, after)
            require(fits, f"cannot join {first.brief} and {x.brief} along axis {axis}")
        return Shaped.of((*before, sum(x.shape[axis] for x in self.inputs), *after), first.dtype)

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        for x in self.inputs[1:]:
            pairs = enumerate(zip(self.inputs[0].shape, x.shape))
            yield from (pair for axis, pair in pairs if axis != self.along)

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.along)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        axis, start, element = self.along, 0, None
        is_long = len(self.parts) >= MIN_LONG_CONCAT
        for part in self.parts:
            moved = (*at[:axis], at[axis] - start, *at[axis + 1 :])
            element = _overlay(source, part, self.type, moved, when, element, is_long)
            start += shaped(part).shape[axis]
        return element or constant(self.type.dtype.computed, 0)


@irdl_op_definition
class PadOp(MoveOp, ElementLowering):
    """`pads` lists all the low sides, then all the high ones. `fill` has one element."""

    name = "migraphx.pad"
    input = operand_def(Shaped)
    fill = operand_def(Shaped)
    pads = prop_def(Sizes)
    traits = traits_def(CarriesRole())

    @property
    def sides(self) -> list[tuple[int, int]]:
        """The low and the high padding of each axis."""
        rank, pads = self.inputs[0].rank, read_ints(self.pads)
        return list(zip(pads[:rank], pads[rank:]))

    def infer(self) -> Shaped:
        (x, fill), pads = self.inputs, read_ints(self.pads)
        require_same_dtype(x, fill)
        require(fill.count == 1, f"needs one value to fill with, but has {fill.brief}")
        require(
            len(pads) == 2 * x.rank and not is_negative(*pads),
            f"needs two pads of 0 or more for each axis of {x.brief}, but has {list(pads)}",
        )
        return Shaped.of([n + sum(side) for n, side in zip(x.shape, self.sides)], x.dtype)

    def list_requirements(self) -> Iterable[int]:
        return read_ints(self.pads)

    def evaluate(self, x: Array, fill: Array) -> Array:
        result = np.full(self.type.shape, fill.reshape(()))
        result[(..., *(slice(low, low + n) for (low, _), n in zip(self.sides, x.shape)))] = x
        return result

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        fill = source.of(self.fill, (ZERO,) * self.inputs[1].rank)
        moved = tuple(c - low for c, (low, _) in zip(at, self.sides))
        return _overlay(source, self.input, self.type, moved, when, fill) or fill


def _overlay(
    source: ElementSource,
    part: SSAValue,
    whole: Shaped,
    at: Coordinates,
    when: Predicate,
    otherwise: Scalar | None,
    pins_unit_axes: bool = False,
) -> Scalar | None:
    """Return a part's element `at` where that is inside the part, and `otherwise` elsewhere."""
    type = shaped(part)
    axes = zip(at, type.shape, whole.shape)
    inside = simplify_predicate(RangeCheck(c, n) for c, n, length in axes if n != length)
    if type.count == 0 or is_unsatisfiable([*when, *inside]):
        return otherwise
    if pins_unit_axes:
        at = tuple(ZERO if n == 1 else c for c, n in zip(at, type.shape))
    element = source.of(part, at, simplify_predicate([*when, *inside]))
    return select(InRange(i1, inside), element, otherwise) if otherwise and inside else element


@irdl_op_definition
class UnpackOp(TensorOp, ElementLowering):
    """Each byte becomes two elements along `axis`: its low nibble, then its high one."""

    name = "migraphx.unpack"
    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)
    traits = traits_def(Exact())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    @property
    def is_unsigned(self) -> bool:
        return self.inputs[0].dtype.is_unsigned or bool(get_attr(self, "isUnsigned"))

    def infer(self) -> Shaped:
        (x,) = self.inputs
        for type in x, self.type:
            is_byte = not type.dtype.is_float and type.dtype.bits == 8
            require(is_byte, f"needs 8-bit integers, but has {type.brief}")
        shape = list(x.shape)
        shape[self.along] *= 2
        return Shaped.of(shape, self.type.dtype)

    def evaluate(self, packed: Array) -> Array:
        byte = packed.astype(np.int64)
        nibbles = np.stack([byte & 15, byte >> 4 & 15], self.along + 1).reshape(self.type.shape)
        return nibbles if self.is_unsigned else (nibbles ^ 8) - 8

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return make_unknown(np.repeat(operands[0].errors, 2, self.along))

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        axis = self.along
        byte = source.of(self.input, (*at[:axis], at[axis] // 2, *at[axis + 1 :]), when)
        shift = cast(Index(i32, 4 - at[axis] % 2 * 4), byte.type)
        return shift_right(
            apply("arith.shli", byte, shift), constant(byte.type, 4), self.is_unsigned
        )
