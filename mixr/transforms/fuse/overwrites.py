"""Plan how a result takes the place of the argument that it overwrites.

The graph is functional: a scatter gives a new tensor, and so does a concat that has a new part between
slices of the old one. Where such ops lead from the argument to the result, all their values live in
the argument's memory, as its versions, and only the scatters and the new parts are written. Any other
result is written whole. `hazards.py` then orders each write after the readers of what it destroys.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import Expr, Var, linearize
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.transforms.fuse.buffers import Buffer, Version


@dataclass(frozen=True)
class _Place:
    """A value could live in a result's memory, at this `offset`, once the versions in `history` do."""

    memory: Buffer
    offset: Expr
    history: tuple[Version, ...]
    source: SSAValue | None = None
    """The value is a view or an update of this one."""


@dataclass
class Overwrites:
    """This class holds the versions of each overwritten argument, and which writes must wait."""

    arguments: dict[Buffer, Version] = field(default_factory=dict)
    """The memory of each such result starts with this version."""
    versions: dict[Buffer, tuple[Version, ...]] = field(default_factory=dict)
    """These are the later versions in each memory, in an order in which they can be made."""
    staged: set[Version] = field(default_factory=set)
    """What these versions are made from is first stored elsewhere."""

    def list_writes(self) -> Iterator[Version]:
        return (x for versions in self.versions.values() for x in versions if x.is_written)

    def find_updated_values(self) -> dict[SSAValue, Version]:
        """Return the scatters and the concats that no kernel computes whole."""
        versions = (x for each in self.versions.values() for x in each)
        return {x.value: x for x in versions if x.updates and x.value}

    def explain_staged_operands(self) -> dict[SSAValue, str]:
        scatters = (x.value.owner for x in self.list_writes() if x in self.staged and x.value)
        updated = self.find_updated_values()
        return {
            operand: "the scatter that uses it overwrites what it is made from"
            for op in scatters
            if isinstance(op, mx.ScatterOp) and op.result in updated
            for operand in (op.indices, op.updates)
            if isinstance(operand.owner, mx.TensorOp) and operand.owner.operands
        }

    def give_way(self, blocked: Collection[Version]) -> None:
        """Stage some writes that came too early. If they are staged already, write their results last."""
        if not self.staged.issuperset(blocked):
            self.staged.update(blocked)
            return
        for memory in {version.whole for version in blocked}:
            self.versions[memory] = (whole := _write_whole(memory),)
            self.staged.add(whole)


def plan_overwrites(ops: Sequence[mx.TensorOp], pairs: Mapping[Buffer, SSAValue]) -> Overwrites:
    """Plan the results that overwrite arguments. `pairs` has the argument of each."""
    plan, places = Overwrites(), dict[SSAValue, _Place]()
    for memory, argument in pairs.items():
        plan.arguments[memory] = Version(memory.type, argument, around=memory)
        places[argument] = _Place(memory, _locate_whole(memory), ())
    for op in ops if pairs else ():
        if op.type.count != 0 and (place := _find_place(op, places)):
            places[op.result] = place
    for memory in pairs:
        place = places.get(memory.value) if memory.value else None
        if place and (place.memory, place.offset) == (memory, _locate_whole(memory)):
            plan.versions[memory] = place.history
        else:
            plan.versions[memory] = (_write_whole(memory),) if memory.type.count != 0 else ()
    return plan


def may_overlap(memory: Buffer, first: Expr, second: Expr) -> bool:
    """Tell whether two offsets may meet, by the range that each has along each axis of a memory."""
    type = memory.type
    strides = [stride for n, stride in zip(type.shape, type.strides) if n != 1 and stride != 0]
    for stride in sorted(strides, key=sizes.measure_magnitude, reverse=True):
        (low, high), (other_low, other_high) = (first // stride).bounds, (second // stride).bounds
        if sizes.is_below(high, other_low) or sizes.is_below(other_high, low):
            return False
        first, second = first % stride, second % stride
    return True


def locate(version: Version) -> Expr:
    """Return the offsets of all of a version's elements."""
    return linearize(_list_coordinates(version.type.shape), version.type.strides) + version.start


def _write_whole(memory: Buffer) -> Version:
    return Version(memory.type, memory.value, around=memory, is_written=True)


def _list_axes(shape: Sequence[int]) -> list[Var]:
    return [Var(f"v{i}", n) for i, n in enumerate(shape)]


def _list_coordinates(shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(axis.expr for axis in _list_axes(shape))


def _locate_whole(memory: Buffer) -> Expr:
    return linearize(_list_coordinates(memory.type.shape), memory.type.strides)


def _move(offset: Expr, shape: Sequence[int], at: Iterable[Expr]) -> Expr:
    """Return the offset of the element `at` of a value of this shape."""
    return offset.substitute(dict(zip(_list_axes(shape), at)))


def _lay_out(value: SSAValue, offset: Expr) -> Shaped | None:
    """Return the type of a value at these offsets, if they are a matter of strides."""
    type = shaped(value)
    strides = [offset.stride(axis) or 0 for axis in _list_axes(type.shape)]
    if any(offset.find_divisions()) or not all(map(sizes.is_nonnegative, strides)):
        return None
    return Shaped.of(type.shape, type.dtype, strides)


def _find_place(op: mx.TensorOp, places: Mapping[SSAValue, _Place]) -> _Place | None:
    if isinstance(op, mx.ConcatOp):
        wholes = (_find_whole(part, op.type.shape, places) for part in op.parts)
        found = (_place_concat(op, whole, places) for whole in dict.fromkeys(wholes) if whole)
        return next(filter(None, found), None)
    if not op.operands or (old := places.get(op.operands[0])) is None:
        return None
    if isinstance(op, mx.SliceOp | mx.TransposeOp | mx.ReshapeOp):
        at = op.to_operand(_list_coordinates(op.type.shape))
        return _Place(old.memory, _move(old.offset, op.source.shape, at), old.history, op.input)
    # A scatter of 4-bit elements extends and masks them, so it has no form that only updates.
    if not isinstance(op, mx.ScatterOp) or op.type.dtype.bits < 8:
        return None
    unmerged = op.input
    while (type := _lay_out(unmerged, places[unmerged].offset)) is None:
        if not isinstance(earlier := unmerged.owner, mx.ReshapeOp | mx.ScatterOp):
            return None
        unmerged = earlier.input
    version = Version(
        type,
        op.result,
        around=old.memory,
        first=places[unmerged].offset.constant,
        history=old.history,
        updates=op.input,
        is_written=True,
    )
    return _Place(old.memory, old.offset, (*old.history, version), op.input)


def _find_whole(
    part: SSAValue, shape: Sequence[int], places: Mapping[SSAValue, _Place]
) -> SSAValue | None:
    """Return the value of a concat's shape that one of its parts was cut from."""
    value: SSAValue | None = part
    while value is not None and value in places:
        if shaped(value).shape == shape:
            return value
        value = places[value].source
    return None


def _place_concat(
    op: mx.ConcatOp, whole: SSAValue, places: Mapping[SSAValue, _Place]
) -> _Place | None:
    """Put a concat where `whole` is, if some of its parts are there already and stay as they are."""
    memory, offset = places[whole].memory, places[whole].offset
    if (type := _lay_out(op.result, offset)) is None:
        return None
    kept, new, start = list[_Place](), list[tuple[SSAValue, Expr]](), 0
    for part in (part for part in op.parts if shaped(part).count != 0):
        at = list(_list_coordinates(shaped(part).shape))
        at[op.along] += start
        start += shaped(part).shape[op.along]
        window, place = _move(offset, op.type.shape, at), places.get(part)
        if place and (place.memory, place.offset) == (memory, window):
            kept.append(place)
        else:
            new.append((part, window))
    history = tuple(dict.fromkeys(version for place in kept for version in place.history))
    if not kept or any(_is_disturbed(place, history) for place in kept):
        return None
    history += tuple(
        Version(
            Shaped.of(shaped(part).shape, type.dtype, type.strides),
            part,
            around=memory,
            first=window.constant,
            history=history,
            is_written=True,
        )
        for part, window in new
    )
    version = Version(
        type, op.result, around=memory, first=offset.constant, history=history, updates=whole
    )
    return _Place(memory, offset, (*history, version), whole)


def _is_disturbed(place: _Place, history: Iterable[Version]) -> bool:
    """Tell whether a write that a value knows nothing of may land in it."""
    known = set(place.history)
    foreign = (version for version in history if version.is_written and version not in known)
    return any(may_overlap(place.memory, place.offset, locate(version)) for version in foreign)
