"""The rows of a map_reduce kernel, on any target: each reduction in turn, then the stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mixr.algebra import scalar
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


@dataclass(frozen=True)
class Sweep:
    """How a row is shared out. Each of `lanes` threads takes `unroll` runs of `run` at a time.

    With a `start`, the row is at that offset in memory, which need not be a multiple of `run`.
    """

    run: int = 1
    unroll: int = 1
    lanes: int = 1
    lane: Expr = ZERO
    start: Expr | None = None

    def parts(self, length: int) -> list["Part"]:
        """The whole row. With a `start`: its aligned runs, then the elements at its two ends."""
        if self.start is None or length < 2 * self.run:
            return [Part(self, length, lambda i: i)]
        start, run = self.start, self.run
        body = (length - run + 1) // run * run
        # Written so that the start cancels in an offset, which leaves a multiple of `run`.
        head = (start + run - 1) // run * run - start
        ends = replace(self, run=1), length - body
        return [
            Part(self, body, lambda i: head + i),
            Part(*ends, lambda i: (start * -1 % run + body + i) % length),
        ]

    @contextmanager
    def over(self, b: Builder, length: int, state: Sequence[IterArg] = ()) -> Iterator[Expr]:
        """Gives the positions of one trip."""
        run, unroll = self.axes(length)
        span = self.lanes * run.extent
        with b.loop(ceil_div(length, span * unroll.extent), state) as trip:
            chunk = trip * unroll.extent + unroll.expr
            yield chunk * span + self.lane * run.extent + run.expr

    def axes(self, length: int) -> tuple[Var, Var]:
        run = min(self.run, length)
        return RegisterAxis("z", run), RegisterAxis(
            "y", min(self.unroll, ceil_div(length, self.lanes * run))
        )


@dataclass(frozen=True)
class Part:
    """`length` elements of a row. The one numbered i is at `position(i)`."""

    sweep: Sweep
    length: int
    position: Callable[[Expr], Expr]

    @property
    def is_one_trip(self) -> bool:
        return self.length <= self.sweep.lanes * num_points(self.sweep.axes(self.length))

    def point(self, row: Point, axes: Sequence[Var], i: Expr) -> Point:
        at = {**row.at, **delinearize_onto(self.position(i), axes)}
        return replace(row, at=at, limits=(*row.limits, (axes, RangeCheck(i, self.length))))


def load_for_stores(evaluator: Evaluator, spec: MapReduce, point: Point, sweep: Sweep) -> None:
    """Start the stores' loads now, if they take one trip, so that they overlap the reductions."""
    for part in sweep.parts(num_points(spec.columns)):
        if part.is_one_trip:
            with part.sweep.over(evaluator.b, part.length) as i:
                values = [store.value for store in spec.stores]
                for load in scalar.walk(values, stop=lambda node: bool(node.bound_axes)):
                    if isinstance(load, scalar.Load):
                        evaluator.value(load, part.point(point, spec.columns, i))


def compute_rows(
    evaluator: Evaluator,
    spec: MapReduce,
    point: Point,
    sweep: Sweep,
    across_lanes: Callable[[Value, str], Value] = lambda value, _: value,
) -> None:
    """A row that fits in one trip is loaded once, since equal loads in one scope are shared."""
    b = evaluator.b
    given: dict[Scalar, Value] = {}
    row_axes = [axis for position in point.at.values() for axis in b.axes_of(position)]

    def reduced(node: Reduce, part: Part) -> Value:
        neutral = scalar.identity(node.combiner, node.type)
        run, unroll = part.sweep.axes(part.length)
        one_trip = part.is_one_trip
        partial = IterArg(b.constant(node.type, neutral, [] if one_trip else [*row_axes, run]))
        with part.sweep.over(b, part.length, [partial]) as i:
            along = part.point(point, order_by_stride(node.axes, node.body), i)
            term = evaluator.value(node.body, along, given)
            if overhang := simplify_predicate([RangeCheck(i, part.length)]):
                term = b.test_predicate(overhang).select(term, neutral)
            term = term.reduce(node.combiner, [unroll])
            partial.value = term if one_trip else b.apply(node.combiner, partial.value, term)
        return partial.value.reduce(node.combiner, [run])

    for node in scalar.find_reductions(spec.roots):
        value, *ends = (reduced(node, part) for part in sweep.parts(num_points(node.axes)))
        value = b.apply(node.combiner, value, *ends) if ends else value
        given[node] = across_lanes(value, node.combiner)
    for part in sweep.parts(num_points(spec.columns)):
        with part.sweep.over(b, part.length) as i:
            evaluator.store(spec.stores, part.point(point, spec.columns, i), given)
