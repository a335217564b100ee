"""This module makes the passes over a map_reduce kernel's row: each reduction, then the stores.

A softmax has three passes: for the maximum, for the sum of exponentials, and for the result. Several
threads may share a row. Each then reduces its own elements, and an all-reduce joins their values.
A row of symbolic length has a branch for each of a few lengths up to which it stays in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import MapReduce, order_by_stride
from mixr.algebra.scalar import Reduce, Scalar
from mixr.schedules.builder import Builder, IterArg, RegisterAxis, Value, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.traits import count_passes, list_row_lengths, never_exceeds

AllReduce = Callable[[Value, str], Value]
"""An all-reduce takes a thread's value and a combiner, and gives every thread the row's value."""


@dataclass(frozen=True)
class RowPartition:
    """This says how `threads` threads share a row. Each takes `unroll` vectors in one iteration."""

    vector_width: int = 1
    unroll: int = 1
    threads: int = 1
    rank: Expr = ZERO
    """This is the thread's number among those of its row."""
    start: Expr | None = None
    """This is the row's offset in memory, if that need not be a multiple of the vector width."""
    most: int | None = None
    """A branch has found that no symbolic length is more than this."""

    def split(self, length: int) -> list["RowSegment"]:
        """Split a misaligned row into its aligned vectors, and the elements peeled from its ends."""
        start, width, most = self.start, self.vector_width, find_upper_bound(length)
        if sizes.is_symbolic(length) and self.most:
            most = min(most or self.most, self.most)
        if start is None or (most is not None and most < 2 * width):
            return [RowSegment(self, length, lambda i: i, most)]
        body = sizes.maximum(length - width + 1, 0) // width * width
        most_peeled = 2 * (width - 1) if sizes.is_symbolic(length) else length - body
        # It is written so that the start cancels in an offset, which leaves a multiple of the width.
        head = (start + width - 1) // width * width - start

        def locate_peeled(i: Expr) -> Expr:
            """Count from the end of the body, and wrap around to the start of the row."""
            return ((start * -1) % width + body + i) % length

        most_in_body = None if most is None else (most - width + 1) // width * width
        return [
            RowSegment(self, body, lambda i: head + i, most_in_body),
            RowSegment(replace(self, vector_width=1), length - body, locate_peeled, most_peeled),
        ]


@dataclass(frozen=True)
class RowSegment:
    """A segment is `length` elements of a row. Its element i is at `position(i)` in the row."""

    partition: RowPartition
    length: int
    """A symbolic length may come to 0."""
    position: Callable[[Expr], Expr]
    most: int | None
    """The length never exceeds this."""

    @property
    def vector_axis(self) -> Var:
        width = self.partition.vector_width
        return RegisterAxis("z", min(width, self.most or width))

    @property
    def unroll_axis(self) -> Var:
        unroll, width = self.partition.unroll, self.partition.threads * self.vector_axis.extent
        return RegisterAxis("y", min(unroll, ceil_div(self.most, width)) if self.most else unroll)

    @property
    def step(self) -> int:
        """One iteration takes so many elements."""
        return self.partition.threads * self.vector_axis.extent * self.unroll_axis.extent

    @property
    def iterations(self) -> int:
        return 1 if self.most and self.most <= self.step else ceil_div(self.length, self.step)

    @contextmanager
    def loop(self, b: Builder, state: Sequence[IterArg] = ()) -> Iterator[Expr]:
        """Loop over the segment, and yield the numbers of the thread's elements in one iteration."""
        vector, unroll, partition = self.vector_axis, self.unroll_axis, self.partition
        with b.loop(self.iterations, state) as iteration:
            chunk = iteration * unroll.extent + unroll.expr
            yield (chunk * partition.threads + partition.rank) * vector.extent + vector.expr

    def locate(self, row: Point, axes: Sequence[Var], i: Expr) -> Point:
        """Return the point of the segment's element i, in a row that runs along `axes`."""
        at = {**row.at, **delinearize_onto(self.position(i), axes)}
        return Point(at, (*row.limits, (axes, RangeCheck(i, self.length))))


def branch_on_length(
    b: Builder, spec: MapReduce, partition: RowPartition, emit: Callable[[RowPartition], None]
) -> None:
    """Call `emit` in a branch for each unroll that may take a symbolic row whole, and then for any row.

    Registers past the end of a row cost as much arithmetic as the others, so the least unroll is taken.
    """
    lengths = [n for n in dict.fromkeys(list_row_lengths(spec)) if sizes.is_symbolic(n)]
    unrolls = [n for n in (1, 2, 4, 8) if n <= partition.unroll and count_passes(spec) > 1]
    scratch_bytes = b.scratch_bytes
    with ExitStack() as others:
        for unroll in unrolls:
            most = partition.threads * partition.vector_width * unroll
            if all(never_exceeds(n, most) for n in lengths):
                break
            if max(map(hint, lengths)) <= most:
                with b.if_then(
                    b.test_predicate(tuple(RangeCheck(ZERO + n, most + 1) for n in lengths))
                ):
                    emit(replace(partition, unroll=unroll, most=most))
                others.enter_context(b.or_else())
                b.scratch_bytes = scratch_bytes  # Each branch asks for the same buffers.
        emit(partition)


def load_for_stores(
    evaluator: Evaluator, spec: MapReduce, point: Point, partition: RowPartition
) -> None:
    """Start the stores' loads now, if they take one iteration, so that they overlap the reductions."""
    values = [store.value for store in spec.stores]
    nodes = scalar.walk(values, stop=lambda node: bool(node.bound_axes))
    loads = [node for node in nodes if isinstance(node, scalar.Load)]
    for segment in partition.split(num_points(spec.columns)):
        if segment.iterations == 1:
            with segment.loop(evaluator.b) as i:
                for load in loads:
                    evaluator.evaluate(load, segment.locate(point, spec.columns, i))


def compute_rows(
    evaluator: Evaluator,
    spec: MapReduce,
    point: Point,
    partition: RowPartition,
    all_reduce: AllReduce = lambda value, _: value,
) -> None:
    """Compute and store the rows at a point.

    A row that takes one iteration stays in registers, since equal loads in one scope are shared.
    """
    b = evaluator.b
    given: dict[Scalar, Value] = {}
    row_axes = point.list_register_axes(b)

    def reduce_segment(node: Reduce, segment: RowSegment) -> Value:
        identity, has_loop = scalar.identity(node.combiner, node.type), segment.iterations != 1
        acc_axes = [*row_axes, segment.vector_axis] if has_loop else []
        acc = IterArg(b.constant(node.type, identity, acc_axes))
        with segment.loop(b, [acc]) as i:
            here = segment.locate(point, order_by_stride(node.axes, node.body), i)
            term = evaluator.evaluate(node.body, here, given)
            if in_bounds := simplify_predicate([RangeCheck(i, segment.length)]):
                term = b.test_predicate(in_bounds).select(term, identity)
            term = term.reduce(node.combiner, [segment.unroll_axis])
            acc.value = b.apply(node.combiner, acc.value, term) if has_loop else term
        return acc.value.reduce(node.combiner, [segment.vector_axis])

    for node in scalar.find_reductions(spec.roots):
        segments = partition.split(num_points(node.axes))
        value, *peeled = [reduce_segment(node, segment) for segment in segments]
        if peeled:
            value = b.apply(node.combiner, value, *peeled)
        given[node] = all_reduce(value, node.combiner)
    for segment in partition.split(num_points(spec.columns)):
        with segment.loop(b) as i:
            evaluator.store(spec.stores, segment.locate(point, spec.columns, i), given)
