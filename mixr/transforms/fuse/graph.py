"""Which kernel computes each value of a function.

A contraction or a resize anchors a kernel. Views and elementwise ops that follow it join that
kernel while each of their elements comes from one of the anchor's. Every other value is free:
whichever kernel needs it computes it again, unless that would repeat a reduction.
"""

from dataclasses import dataclass, field

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra.index import Expr, Predicate, Var, num_points, packed_strides, simplify_predicate
from mixr.algebra.kernel_spec import KernelSpec
from mixr.algebra.scalar import Scalar
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import Shaped, shaped
from mixr.transforms.fuse.buffers import Buffer, Literal, Partials
from mixr.transforms.fuse.numerics import Numerics
from mixr.transforms.fuse.sizes import MAX_BUFFERS, MAX_FORKS, Size

MAX_COPIES = 8
"""A broadcast that repeats more is better left to a kernel of its own."""


@dataclass(eq=False)
class Anchor:
    """A kernel without its stores. `gives` has the values that the form itself supplies."""

    op: mx.TensorOp
    spec: KernelSpec
    gives: dict[SSAValue, tuple[Scalar, Coordinates, Predicate]]
    absorbed: tuple[Operation, ...] = ()
    """Earlier contractions that the kernel computes too."""
    forks: int = 0
    """How many of the ops that joined it use a value that others use too."""
    buffers: set[SSAValue] = field(default_factory=set)
    """What those ops load."""


@dataclass(frozen=True)
class Place:
    """The element of a value that each point of an anchor's axes computes, and when it does."""

    anchor: Anchor
    at: Coordinates
    when: Predicate
    copies: tuple[Var, ...] = ()
    """Further axes, which count the repeats of a broadcast. The kernel stores each repeat."""


@dataclass
class Graph:
    ops: list[mx.TensorOp]
    position: dict[SSAValue, int]
    numerics: Numerics
    places: dict[SSAValue, Place] = field(default_factory=dict)
    stored: set[SSAValue] = field(default_factory=set)
    """Free values that are read from memory and never computed again."""
    reduced: set[SSAValue] = field(default_factory=set)
    """Free values that take a reduction or a gather to compute, which only map_reduce does."""
    images: set[SSAValue] = field(default_factory=set)
    """Values around convolutions. They are kept with their channels innermost."""
    homes: dict[SSAValue, Buffer] = field(default_factory=dict)
    partials: dict[mx.TensorOp, Partials] = field(default_factory=dict)
    reducers: dict[Var, mx.TensorOp] = field(default_factory=dict)
    compared: set[SSAValue] = field(default_factory=set)
    """Values that must come out the same each time."""
    recomputed: set[SSAValue] = field(default_factory=set)
    """Free values that several kernels may compute."""
    wide_uses: set[tuple[SSAValue, mx.TensorOp]] = field(default_factory=set)
    """Each narrow float that some kernel gives to an op without rounding it, and that op."""
    expansions: dict[SSAValue, dict[SSAValue, Scalar]] = field(default_factory=dict)
    """For each value that has a map_reduce kernel, an element of each value that it computes."""
    _literals: dict[mx.LiteralOp, Literal] = field(default_factory=dict)
    _ready: dict[SSAValue, int] = field(default_factory=dict)
    _sizes: dict[SSAValue, Size] = field(default_factory=dict)

    @staticmethod
    def of(function: FuncOp, numerics: Numerics) -> "Graph":
        ops = list(numerics.ops)
        graph = Graph(ops, {op.result: i for i, op in enumerate(ops)}, numerics)
        graph.homes = {argument: Buffer(shaped(argument), argument) for argument in function.args}
        graph.images = _images(ops)
        return graph

    def find_repeatable_values(self, computed_once: set[SSAValue]) -> None:
        """Work out `compared` and `recomputed`, given the values that only one kernel computes."""
        self.compared = self.numerics.find_compared_values(computed_once)
        self.recomputed = self.numerics.find_recomputed_values(computed_once | self.reduced)

    def home(self, value: SSAValue) -> Buffer:
        """Where other kernels find a value."""
        if value not in self.homes:
            type = shaped(value)
            strides = _channels_last(type.shape) if value in self.images else _as_read(value)
            self.homes[value] = Buffer(Shaped.of(type.shape, type.dtype, strides), value)
        return self.homes[value]

    def literal(self, op: mx.LiteralOp) -> Literal:
        if op not in self._literals:
            self._literals[op] = Literal(op)
        return self._literals[op]

    def counted_position(self, op: mx.GatherOp, at: Coordinates) -> Expr | None:
        """Where a gather reads, if its indices count evenly. It is then only a view."""
        indices, length = op.indices.owner, op.inputs[0].shape[op.along]
        if not isinstance(indices, mx.LiteralOp) or not indices.type.count:
            return None
        literal, values = self.literal(indices), indices.distinct
        inside = literal.buffer is None and 0 <= values.min() <= values.max() < length
        return literal.counted(at) if inside else None

    def bound_axes(self, op: mx.TensorOp, extents: list[int]) -> tuple[Var, ...]:
        """The axes that an op sums or reduces over."""
        axes = tuple(Var(f"r{self.position[op.result]}_{i}", n) for i, n in enumerate(extents))
        self.reducers |= dict.fromkeys(axes, op)
        return axes

    def add_anchor(self, anchor: Anchor) -> None:
        for value, (_, at, when) in anchor.gives.items():
            self.places[value] = Place(anchor, at, when)
            self.reduced.discard(value)
            self._ready[value] = self.position[anchor.op.result]
            self._sizes.pop(value, None)

    def add(self, op: mx.TensorOp) -> None:
        """Place an op that anchors nothing. Its operands are placed already."""
        value, operands = op.result, op.operands
        self.places.pop(value, None)
        self.reduced.discard(value)
        self._ready[value] = max((self._ready.get(v, -1) for v in operands), default=-1)
        place = self._joined(op)
        parts = [self._size_at(v, place) for v in operands]
        size = self._sizes[value] = Size.of(op, parts)
        if size.exceeds() and isinstance(op, mx.ConcatOp):
            self.stored |= {v for v, part in zip(operands, parts) if part.exceeds(len(parts))}
        if size.exceeds() or isinstance(op, mx.ConcatOp):
            self.stored.add(value)
            del self._sizes[value]
        elif place:
            self.places[value] = place
            place.anchor.buffers.update(size.buffers)
            place.anchor.forks += any(v in self.places and not v.has_one_use() for v in operands)
        elif self._is_costly(op) or not self.reduced.isdisjoint(operands):
            self.reduced.add(value)

    def _size_at(self, operand: SSAValue, place: Place | None) -> Size:
        """In the kernel that computes an op at `place`, which either computes it or loads it."""
        if own := self.places.get(operand):
            is_computed = place is not None and own.anchor is place.anchor
        else:
            is_computed = place is None or operand not in self.reduced
        return (is_computed and self._sizes.get(operand)) or Size.loaded(operand)

    def _is_costly(self, op: mx.TensorOp) -> bool:
        if isinstance(op, mx.GatherOp):
            return self.counted_position(op, ()) is None
        return isinstance(op, mx.ReduceOp | mx.SoftmaxOp)

    def _joined(self, op: mx.TensorOp) -> Place | None:
        """Its place in the latest kernel that it depends on, if it can be computed there."""
        latest = [v for v in op.operands if self._ready.get(v, -1) == self._ready[op.result]]
        places = {self.places.get(value) for value in latest}
        if len(places) != 1 or (place := places.pop()) is None or not op.type.count:
            return None
        if place.anchor.forks > MAX_FORKS or len(place.anchor.buffers) > MAX_BUFFERS:
            return None
        if isinstance(op, mx.ViewOp):
            copy = Var(f"c{len(place.copies)}", max(1, op.type.count // op.source.count))
            copies = place.copies + (copy,) * (copy.extent > 1)
            at, when = op.to_result(place.at, copy.expr)
            few = num_points(copies) <= MAX_COPIES
            return (
                Place(place.anchor, at, simplify_predicate([*place.when, *when]), copies)
                if few
                else None
            )
        if isinstance(op, mx.ElementwiseOp) and all(
            shaped(v).shape == op.type.shape for v in latest
        ):
            return place
        return None


def _images(ops: list[mx.TensorOp]) -> set[SSAValue]:
    """What convolutions read and make, and what follows with its batch and channels in place."""
    images: set[SSAValue] = set()
    for op in ops:
        if isinstance(op, mx.AnyConvolutionOp):
            images |= {op.lhs, op.result}
        elif op.type.rank > 2 and not images.isdisjoint(op.operands):
            moves = isinstance(op, mx.TransposeOp | mx.AnyDotOp)
            regroups = isinstance(op, mx.ReshapeOp) and op.source.shape[:2] != op.type.shape[:2]
            if not moves and not regroups:
                images.add(op.result)
    return images


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    batch, *spatial, channel = packed_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *spatial


def _as_read(value: SSAValue) -> tuple[int, ...] | None:
    """The strides that its one user's transpose makes packed, if that keeps whole lines."""
    op = value.get_user_of_unique_use()
    if not isinstance(op, mx.TransposeOp) or op.order[-1:] != (op.type.rank - 1,):
        return None
    strides = packed_strides(op.type.shape)
    return tuple(strides[op.order.index(axis)] for axis in range(len(strides)))
