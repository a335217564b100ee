"""The rows of a map_reduce kernel, on any target: each reduction in turn, then the stores."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.forms import Contract, MapReduce, main_load, ordered, step
from mixr.algebra.index import ZERO, Bound, Expr, Var, guards, spread, volume
from mixr.algebra.scalar import Reduce, Scalar
from mixr.schedules.builder import Builder, Cell, Element, Value, ceil_div
from mixr.schedules.evaluate import Evaluator, Point

SHORT_ROW = 32
"""A row of at most this length is unrolled in one thread or one SIMD lane."""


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
    def over(self, b: Builder, length: int, state: Sequence[Cell] = ()) -> Iterator[Expr]:
        """Gives the positions of one trip."""
        run, unroll = self.axes(length)
        span = self.lanes * run.extent
        with b.loop(ceil_div(length, span * unroll.extent), state) as trip:
            chunk = trip * unroll.extent + unroll.expr
            yield chunk * span + self.lane * run.extent + run.expr

    def axes(self, length: int) -> tuple[Var, Var]:
        run = min(self.run, length)
        return Element("z", run), Element("y", min(self.unroll, ceil_div(length, self.lanes * run)))


@dataclass(frozen=True)
class Part:
    """`length` elements of a row. The one numbered i is at `position(i)`."""

    sweep: Sweep
    length: int
    position: Callable[[Expr], Expr]

    @property
    def is_one_trip(self) -> bool:
        return self.length <= self.sweep.lanes * volume(self.sweep.axes(self.length))

    def point(self, row: Point, axes: Sequence[Var], i: Expr) -> Point:
        at = {**row.at, **spread(self.position(i), axes)}
        return replace(row, at=at, limits=(*row.limits, (axes, Bound(i, self.length))))


def longest_row(form: MapReduce) -> int:
    return max([volume(form.columns), *(volume(r.axes) for r in scalar.reductions(form.roots))])


def runs_along_rows(form: MapReduce) -> bool:
    """Whether neighbouring rows are nearer in memory than neighbours within a row."""
    reduction = max(scalar.reductions(form.roots), key=lambda r: volume(r.axes))
    load = main_load(reduction.body)
    if load is None or not form.rows:
        return False
    within = min((step(load.offset, axis) or math.inf for axis in reduction.axes), default=0)
    return 0 < step(load.offset, form.rows[-1]) < within


def has_little_reuse(form: Contract, tile: int) -> bool:
    """Whether a contraction is too tiny or too skinny to be worth tiles of about this size."""
    rows, columns, depth = volume(form.rows), volume(form.columns), volume(form.depth)
    thin, wide = sorted((rows, columns))
    return thin == 1 or rows * columns <= tile or (thin <= 4 and depth <= SHORT_ROW) or wide < 8


def load_for_stores(evaluator: Evaluator, form: MapReduce, point: Point, sweep: Sweep) -> None:
    """Start the stores' loads now, if they take one trip, so that they overlap the reductions."""
    for part in sweep.parts(volume(form.columns)):
        if part.is_one_trip:
            with part.sweep.over(evaluator.b, part.length) as i:
                values = [store.value for store in form.stores]
                for load in scalar.walk(values, stop=lambda node: bool(node.bound)):
                    if isinstance(load, scalar.Load):
                        evaluator.value(load, part.point(point, form.columns, i))


def compute_rows(
    evaluator: Evaluator,
    form: MapReduce,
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
        partial = Cell(b.constant(node.type, neutral, [] if one_trip else [*row_axes, run]))
        with part.sweep.over(b, part.length, [partial]) as i:
            along = part.point(point, ordered(node.axes, node.body), i)
            term = evaluator.value(node.body, along, given)
            if overhang := guards([Bound(i, part.length)]):
                term = b.holds(overhang).choose(term, neutral)
            term = term.fold(node.combiner, [unroll])
            partial.value = term if one_trip else b.apply(node.combiner, partial.value, term)
        return partial.value.fold(node.combiner, [run])

    for node in scalar.reductions(form.roots):
        value, *ends = (reduced(node, part) for part in sweep.parts(volume(node.axes)))
        value = b.apply(node.combiner, value, *ends) if ends else value
        given[node] = across_lanes(value, node.combiner)
    for part in sweep.parts(volume(form.columns)):
        with part.sweep.over(b, part.length) as i:
            evaluator.store(form.stores, part.point(point, form.columns, i), given)


def contiguous(axes: Sequence[Var], offset: Expr) -> list[Var]:
    """Those of `axes` that together walk through adjacent elements, outermost first."""
    chain: list[Var] = []
    while found := [a for a in axes if offset.stride(a) == volume(chain) and a not in chain]:
        chain.insert(0, found[0])
    return chain


def transposition(form: MapReduce) -> tuple[list[Var], list[Var]] | None:
    """The axes along which the main load runs, and those of the store, if they are not the same."""
    load = main_load(form.stores[0].value)
    if load is None or not form.rows or not step(load.offset, form.rows[-1]):
        return None
    written = contiguous(form.rows, form.stores[0].offset)
    read = contiguous(form.rows, load.offset)
    if not read or not written or read[-1] == written[-1]:
        return None
    while written[-1] in read:
        read.pop(0)
    while any(axis in read for axis in written):
        written.pop(0)
    return read, written
