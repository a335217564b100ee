"""Decide which kernel computes each value of a function.

A contraction or a resize anchors a kernel. Views and elementwise ops that follow it join that
kernel while each of their elements comes from one of the anchor's. Every other value is free:
whichever kernel needs it computes it again, unless that would repeat a reduction, or the value is
`stored` because that is cheaper.
"""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    Var,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import MAX_BUFFERS, KernelSpec
from mixr.algebra.scalar import Scalar
from mixr.dialects import dims
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.views import find_users_through_views
from mixr.transforms.fuse.buffers import (
    Buffer,
    BufferWindow,
    LiteralReader,
    PartialReductionBuffer,
    Version,
)
from mixr.transforms.fuse.complexity import (
    MAX_CONCAT_ELEMENTS,
    MAX_DEPTH,
    MAX_FORKS,
    Complexity,
)
from mixr.transforms.fuse.concats import ConcatPlan, Origin, plan_concats, walk_parts
from mixr.transforms.fuse.layouts import Images, choose_layout, find_images
from mixr.transforms.fuse.numerics import Numerics
from mixr.transforms.fuse.overwrites import Overwrites
from mixr.transforms.fuse.positions import count_positions
from mixr.transforms.fuse.recurrences import Recurrences, find_recurrences
from mixr.transforms.fuse.structure import (
    scales_scores,
    skip_views,
)

MAX_COPIES = 8
"""A broadcast that repeats more is better left to a kernel of its own."""


@dataclass(eq=False)
class Anchor:
    """An anchor is a kernel without its stores. `provides` has the values that it makes itself."""

    op: mx.TensorOp
    spec: KernelSpec
    provides: dict[SSAValue, tuple[Scalar, Coordinates, Predicate]]
    factors: tuple[SSAValue, ...] = ()
    """A product's operands stand for these values, in the order of the spec's OPERANDS."""
    absorbed: tuple[Operation, ...] = ()
    """The kernel computes these earlier contractions too."""
    earlier: tuple[KernelSpec, ...] = ()
    """These kernels fill buffers that it reads, and that hold no value of the graph."""
    forks: int = 0
    """This many of the ops that joined it use a value that others use too."""
    buffers: set[SSAValue] = field(default_factory=set)
    """The ops that joined it load these values."""


@dataclass(frozen=True)
class FusedPosition:
    """Each point of an anchor's axes computes a value's element `at`, where `predicate` is true."""

    anchor: Anchor
    at: Coordinates
    predicate: Predicate
    copies: tuple[Var, ...] = ()
    """These further axes count the repeats of a broadcast. The kernel stores each repeat."""


@dataclass
class Graph:
    """A graph holds what fusion has decided so far. `position` gives the order of its values."""

    ops: list[mx.TensorOp]
    position: dict[SSAValue, int]
    numerics: Numerics
    facts: tuple[int, ...] = ()
    """These symbolic sizes are at least 0 in each call."""
    fused: dict[SSAValue, FusedPosition] = field(default_factory=dict)
    stored: set[SSAValue] = field(default_factory=set)
    """These free values are read from memory and never computed again."""
    reasons: dict[SSAValue, str] = field(default_factory=dict)
    """This says why some of those are stored, in words for a report."""
    concats: ConcatPlan = field(default_factory=ConcatPlan)
    overwrites: Overwrites = field(default_factory=Overwrites)
    updated: dict[SSAValue, Version] = field(default_factory=dict)
    """These scatters and concats change an argument's memory in place, and are read from there."""
    recurrences: Recurrences = field(default_factory=Recurrences)
    reduced: set[SSAValue] = field(default_factory=set)
    """These free values take a reduction or a gather to compute, which only map_reduce does."""
    images: Images = field(default_factory=dict)
    """These values, around convolutions, are kept with their channels innermost."""
    buffers: dict[SSAValue, Buffer] = field(default_factory=dict)
    partials: dict[mx.TensorOp, PartialReductionBuffer] = field(default_factory=dict)
    reducers: dict[Var, mx.TensorOp] = field(default_factory=dict)
    compared: set[SSAValue] = field(default_factory=set)
    """These values must come out the same each time."""
    recomputed: set[SSAValue] = field(default_factory=set)
    """Several kernels may compute these free values."""
    wide_uses: set[tuple[SSAValue, mx.TensorOp]] = field(default_factory=set)
    """Each pair is a narrow float and an op to which some kernel gives it without rounding."""
    expansions: dict[SSAValue, dict[SSAValue, Scalar]] = field(default_factory=dict)
    """For each value that has a map_reduce kernel, this has an element of each value that it computes."""
    _literals: dict[mx.LiteralOp, LiteralReader] = field(default_factory=dict)
    _ready: dict[SSAValue, int] = field(default_factory=dict)
    _complexities: dict[SSAValue, Complexity] = field(default_factory=dict)
    _left_out: set[mx.TensorOp] = field(default_factory=set)
    """These ops could join an anchor, but are better left to the kernel that uses them."""
    _windows: dict[tuple[Buffer, SSAValue, Origin], Buffer] = field(default_factory=dict)

    @staticmethod
    def build(
        function: FuncOp,
        numerics: Numerics,
        costly: Mapping[SSAValue, str],
        apart: Collection[SSAValue],
        overwrites: Overwrites,
    ) -> "Graph":
        """Begin a plan that stores the `costly` values. The concats that are `apart` share no buffer."""
        ops = list(numerics.ops)
        graph = Graph(ops, {op.result: i for i, op in enumerate(ops)}, numerics)
        graph.facts = dims.list_facts(function)
        graph.buffers = {argument: Buffer(shaped(argument), argument) for argument in function.args}
        graph.images = find_images(ops)
        graph.overwrites, graph.updated = overwrites, overwrites.find_updated_values()
        graph.buffers |= {x.value: x for x in overwrites.arguments.values() if x.value}
        graph.buffers |= graph.updated
        placed = {*graph.updated, *(version.value for version in overwrites.list_writes())}
        graph.concats = plan_concats(ops, graph.images, apart, placed)
        graph.reasons = {**costly, **overwrites.explain_staged_operands()}
        graph.stored = {*graph.reasons, *graph.concats.in_place, *graph.updated}
        graph.recurrences = find_recurrences(function, ops)
        graph._left_out = set(filter(scales_scores, ops))
        return graph

    def is_free(self, value: SSAValue) -> bool:
        """Tell whether every kernel that needs a value computes it."""
        is_loaded = value in self.stored or value in self.fused or value in self.reduced
        return value in self.position and not is_loaded

    def precedes_anchor(self, value: SSAValue, user: SSAValue) -> bool:
        """Tell whether a user of a value waits for a later anchor than the value does."""
        return self._ready[value] < self._ready[user]

    def list_loaded(self, value: SSAValue) -> tuple[SSAValue, ...]:
        """Return the values that a map_reduce kernel loads to get this one."""
        return self._measure_operand(value, None).buffers

    def find_repeatable_values(self, computed_once: set[SSAValue]) -> None:
        """Work out `compared` and `recomputed`, given the values that only one kernel computes."""
        self.compared = self.numerics.find_compared_values(computed_once)
        self.recomputed = self.numerics.find_recomputed_values(computed_once | self.reduced)

    def get_buffer(self, value: SSAValue) -> Buffer:
        """Return the buffer in which other kernels find a value."""
        if value not in self.buffers and value in self.concats.homes:
            home, origin = self.concats.homes[value]
            self.buffers[value] = self._get_window(self.get_buffer(home), value, origin)
        if value not in self.buffers:
            self.buffers[value] = Buffer(choose_layout(value, self.images), value)
        return self.buffers[value]

    def list_pieces(self, buffer: Buffer) -> list[Buffer]:
        """Return what kernels write to fill a buffer: a concat's parts if they go in place, or itself."""
        if isinstance(buffer, Version):
            return [version for version in (*buffer.history, buffer) if version.is_written]
        op = buffer.value.owner if buffer.value else None
        if not isinstance(op, mx.ConcatOp) or op.result not in self.concats.in_place:
            return [buffer]
        first = buffer.origin if isinstance(buffer, BufferWindow) else (0,) * op.type.rank
        return [
            self._get_window(buffer.whole, part, origin)
            for part, origin in walk_parts(op, first)
            if not isinstance(part.owner, mx.ConcatOp)
        ]

    def _get_window(self, around: Buffer, value: SSAValue, origin: Origin) -> Buffer:
        if (key := (around, value, origin)) not in self._windows:
            type = Shaped.of(shaped(value).shape, around.type.dtype, around.type.strides)
            self._windows[key] = BufferWindow(type, value, around=around, origin=origin)
        return self._windows[key]

    def get_literal(self, op: mx.LiteralOp) -> LiteralReader:
        if op not in self._literals:
            self._literals[op] = LiteralReader(op)
        return self._literals[op]

    def find_affine_position(self, op: mx.GatherOp, at: Coordinates) -> Expr | None:
        """Return where a gather reads, if its indices count evenly. It is then only a view."""
        indices, length = op.indices.owner, op.inputs[0].shape[op.along]
        if not isinstance(indices, mx.TensorOp) or indices.type.count == 0:
            return None
        axes = [Var(f"i{axis}", n) for axis, n in enumerate(indices.type.shape)]
        position = count_positions(op.indices, tuple(x.expr for x in axes), self.get_literal)
        if position is None:
            return None
        low, high = position.bounds
        if not all(sizes.follows_from(n, self.facts) for n in (low, length - 1 - high)):
            return None
        found = count_positions(op.indices, at, self.get_literal)
        return found or position.substitute(dict(zip(axes, at)))

    def is_view(self, op: mx.GatherOp) -> bool:
        return self.find_affine_position(op, (ZERO,) * op.inputs[1].rank) is not None

    def make_bound_axes(self, op: mx.TensorOp, extents: list[int]) -> tuple[Var, ...]:
        """Return the axes that an op sums or reduces over."""
        axes = tuple(Var(f"r{self.position[op.result]}_{i}", n) for i, n in enumerate(extents))
        self.reducers |= dict.fromkeys(axes, op)
        return axes

    def add_anchor(self, anchor: Anchor) -> None:
        for value, (_, at, when) in anchor.provides.items():
            self.fused[value] = FusedPosition(anchor, at, when)
            self.reduced.discard(value)
            self._ready[value] = self.position[anchor.op.result]
            self._complexities.pop(value, None)

    def add(self, op: mx.TensorOp) -> None:
        """Assign an op that anchors nothing. Its operands are assigned already."""
        value = op.result
        self._ready[value] = max((self._ready.get(v, -1) for v in op.operands), default=-1)
        if value in self.updated and isinstance(op, mx.ScatterOp):
            self._ready[value] = self.position[value]
        if value in self.concats.in_place or value in self.updated:
            return
        if isinstance(op, mx.ElementwiseOp | mx.ConcatOp) and not self._find_fused_position(op):
            self._leave_out_branches(op)
        self._assign(op)

    def _assign(self, op: mx.TensorOp) -> None:
        value, operands = op.result, op.operands
        self.fused.pop(value, None)
        self.reduced.discard(value)
        fused = None if value in self.reasons else self._find_fused_position(op)
        parts = [self._measure_operand(v, fused) for v in operands]
        size = self._complexities[value] = Complexity.of_op(op, parts)
        if size.is_excessive() and isinstance(op, mx.ConcatOp):
            self.stored |= {v for v, part in zip(operands, parts) if part.is_excessive(len(parts))}
        elif size.is_excessive() and not fused and (cut := self._find_earlier_cut(op)):
            self._store_earlier(cut, op)
            return
        if fused is None and (reason := self._find_reason_to_store(op, size)):
            self.stored.add(value)
            self.reasons.setdefault(value, reason)
        if size.is_excessive() or value in self.stored:
            self.stored.add(value)
            del self._complexities[value]
        elif fused:
            self.fused[value] = fused
            fused.anchor.buffers.update(size.buffers)
            if any(v in self.fused and not v.has_one_use() for v in operands):
                fused.anchor.forks += 1
        elif self._is_costly(op) or not self.reduced.isdisjoint(operands):
            self.reduced.add(value)

    def _find_earlier_cut(self, op: mx.TensorOp) -> SSAValue | None:
        """Return the first heavy value before an op that later ops need too.

        If a kernel that is too large ended at the op itself, those would compute all of it again.
        """
        heavy, stack = set[SSAValue](), [] if op.result in self.stored else list(op.operands)
        while stack:
            value = stack.pop()
            size = self._complexities.get(value)
            if value not in heavy and size and size.is_heavy and self.is_free(value):
                heavy.add(value)
                stack += self.ops[self.position[value]].operands
        # A value beside the op, which is assigned already, counts as a later one too.
        inside = {op, *(value.owner for value in heavy)}
        shared = [v for v in heavy if any(use.operation not in inside for use in v.uses)]
        return min(shared, key=self.position.__getitem__, default=None)

    def _store_earlier(self, cut: SSAValue, last: mx.TensorOp) -> None:
        """Store a value, and measure again the free ops that follow from it, up to `last`."""
        self.stored.add(cut)
        del self._complexities[cut]
        changed = {cut}
        for op in self.ops[self.position[cut] + 1 : self.position[last.result] + 1]:
            if not changed.isdisjoint(op.operands) and self.is_free(op.result):
                changed.add(op.result)
                self._assign(op)

    def _find_reason_to_store(self, op: mx.TensorOp, size: Complexity) -> str | None:
        """Say why a value that joins no anchor should not be computed again by each of its users."""
        if op.result in self.recurrences.states and self.reduced.isdisjoint(op.operands):
            return "each later step of a recurrence would compute it again"
        if not isinstance(op, mx.ConcatOp):
            return None
        if not all(isinstance(user, mx.TensorOp) for user in find_users_through_views(op.result)):
            return "the concat is a result, so it is in memory anyway"
        if len(size.elements) > MAX_CONCAT_ELEMENTS:
            return "each element of the concat would compute all of its parts"
        return None

    def _leave_out_branches(self, op: mx.TensorOp) -> None:
        """Take out of an epilogue the branches that an op outside it joins again.

        A rotary embedding or a gated unit splits one result, and combines elements of different
        tiles. Its kernel then reads that result alone, which the epilogue stores once and whole.
        """
        loaded = (self._measure_operand(operand, None).buffers for operand in op.operands)
        ends = {
            skip_views(value)
            for values in loaded
            for value in values
            if value in self.fused and self._ready[value] == self._ready[op.result]
        }
        if len(ends) < 2:
            return
        queue = sorted(-self.position[value] for value in ends)
        branches: list[mx.TensorOp] = []
        while len(queue) > 1:
            step = self.ops[-heapq.heappop(queue)]
            anchor = self.fused[step.result].anchor if step.result in self.fused else None
            if anchor is None or step.result in anchor.provides or len(branches) > MAX_DEPTH:
                return
            if isinstance(step, mx.ElementwiseOp):
                outside = set(find_users_through_views(step.result)).difference(branches)
                is_private = len(outside) == 1 if step.result in ends else not outside
                if not is_private or not self.partials.keys().isdisjoint(outside):
                    return
            branches.append(step)
            for value in step.operands:
                is_inside = value in self.fused and self.fused[value].anchor is anchor
                if is_inside and -self.position[value] not in queue:
                    heapq.heappush(queue, -self.position[value])
        self._left_out.update(step for step in branches if isinstance(step, mx.ElementwiseOp))
        for step in reversed(branches):
            self._assign(step)

    def _measure_operand(self, operand: SSAValue, fused: FusedPosition | None) -> Complexity:
        """Return what an operand adds to its user's kernel, which either computes it or loads it."""
        if own := self.fused.get(operand):
            is_computed = fused is not None and own.anchor is fused.anchor
        else:
            is_computed = fused is None or operand not in self.reduced
        if is_computed and operand in self._complexities:
            return self._complexities[operand]
        return Complexity.of_load(operand)

    def _is_costly(self, op: mx.TensorOp) -> bool:
        if isinstance(op, mx.GatherOp):
            return not self.is_view(op)
        return isinstance(op, mx.ReduceOp | mx.SoftmaxOp)

    def _find_fused_position(self, op: mx.TensorOp) -> FusedPosition | None:
        """Return an op's position in the latest kernel that it depends on, if it can be computed there."""
        latest = [v for v in op.operands if self._ready.get(v, -1) == self._ready[op.result]]
        positions = {self.fused.get(value) for value in latest}
        if len(positions) != 1 or (fused := positions.pop()) is None or op.type.count == 0:
            return None
        if op in self._left_out:
            return None
        if fused.anchor.forks > MAX_FORKS or len(fused.anchor.buffers) > MAX_BUFFERS:
            return None
        if isinstance(op, mx.ViewOp):
            repeats = op.type.count // op.source.count if isinstance(op, mx.AnyBroadcastOp) else 1
            if sizes.is_symbolic(repeats):
                return None
            copy = Var(f"c{len(fused.copies)}", max(1, repeats))
            copies = (*fused.copies, copy) if copy.extent > 1 else fused.copies
            at, when = op.to_result(fused.at, copy.expr)
            if num_points(copies) > MAX_COPIES:
                return None
            predicate = simplify_predicate([*fused.predicate, *when])
            return FusedPosition(fused.anchor, at, predicate, copies)
        if isinstance(op, mx.ElementwiseOp) and all(
            shaped(v).shape == op.type.shape for v in latest
        ):
            return fused
        return None
