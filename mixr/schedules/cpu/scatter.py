"""This CPU schedule gives each task a box of a scatter's result, so no two write one element.

A task copies its box of the initial values, and goes through the updates in order, applying those
that land in the box. So the result does not depend on the boxes. They are cut along the targets only
as far as reading the positions again costs little beside the rest.

The sums are kept in the result itself if the epilogue only stores them, and else in scratch memory.
If the result then holds the initial values already, only the updates are written.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra.hints import hint
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import Expr, Predicate, RangeCheck, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Scatter, measure_step, order_by_stride
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import (
    TASK_ELEMENTS,
    AxisGroup,
    BlockGrid,
    Span,
    add_headroom,
    choose_block_size,
    has_uniform_stride,
    list_indices,
    merge_axes,
)
from mixr.schedules.cpu.loops import loop_over_box
from mixr.targets import Cpu

MAX_SHARED_INNER, MAX_SEPARATE_INNER = 1024, 32
"""A box is at most so wide: the first if its columns share their positions, and else the second."""
ELEMENTS_PER_POSITION = 1024
"""A box moves at least so many elements for each position that it reads, unless threads are idle."""


def list_candidates(spec: Scatter, cpu: Cpu) -> Iterator[Candidate]:
    lanes, (outer, inner) = count_lanes(cpu, spec.acc.type), _split_axes(spec)
    targets, updates = hint(num_points(spec.targets)), hint(num_points(spec.updates))
    width = _choose_inner_size(spec, inner, lanes)
    elements = (updates if _only_updates(spec) else targets + updates) * width
    positions = updates if _shares_positions(spec, inner) else updates * width
    blocks = elements // (ELEMENTS_PER_POSITION * positions)
    tasks = hint(num_points(outer) * ceil_div(num_points(inner), width))
    if cpu.threads >= 4 * tasks:
        blocks = max(blocks, cpu.threads // tasks)
    blocks = max(1, min(blocks, targets, elements // TASK_ELEMENTS))
    return enumerate_candidates(
        partial(_build, spec, cpu),
        target_blocks=(blocks, 1, min(targets, 2 * blocks), min(targets, cpu.threads)),
        vector_width=(2 * lanes, lanes, 4 * lanes),
    )


def _split_axes(spec: Scatter) -> tuple[AxisGroup, AxisGroup]:
    """Return the other axes that lie outside the targets in the result's memory, and those inside."""
    offset = spec.stores[0].offset
    others = order_by_stride(spec.batch + spec.columns, offset)
    step = min((measure_step(offset, axis) for axis in spec.targets), default=0)
    if not spec.targets:
        return others[:-1], others[-1:]
    inner = tuple(axis for axis in others if 0 < measure_step(offset, axis) < step)
    return tuple(axis for axis in others if axis not in inner), inner


def _shares_positions(spec: Scatter, inner: AxisGroup) -> bool:
    return spec.position.vars.isdisjoint(inner)


def _choose_inner_size(spec: Scatter, inner: AxisGroup, lanes: int) -> int:
    limit = MAX_SHARED_INNER if _shares_positions(spec, inner) else MAX_SEPARATE_INNER
    size = choose_block_size(num_points(inner), limit, lanes)
    return size if is_symbolic(num_points(inner)) else min(num_points(inner), size)


def _sums_in_place(spec: Scatter) -> bool:
    first, *others = spec.stores
    return not others and first.value is spec.acc and not first.predicate


def _only_updates(spec: Scatter) -> bool:
    return updates_in_place(spec) and (not spec.combiner or _sums_in_place(spec))


def _needs_scratch(spec: Scatter) -> bool:
    return not _sums_in_place(spec) and not _only_updates(spec)


def _build(spec: Scatter, cpu: Cpu, target_blocks: int, vector_width: int) -> ScheduledKernel:
    evaluator, (outer, inner) = CpuEvaluator(cpu), _split_axes(spec)
    height = ceil_div(num_points(spec.targets), target_blocks)
    width = _choose_inner_size(spec, inner, count_lanes(cpu, spec.acc.type))
    if is_symbolic(height) and _needs_scratch(spec):  # Scratch memory has a static size.
        height = choose_block_size(height, max(add_headroom(hint(height)), TASK_ELEMENTS // width))
    work = hint((0 if _only_updates(spec) else height) + num_points(spec.updates)) * width
    lines = BlockGrid.fit(merge_axes(outer, spec.indices), TASK_ELEMENTS // work)
    grid = BlockGrid((*lines.groups, spec.targets, inner), (*lines.sizes, height, width))
    with evaluator.b.parallel(grid.count) as task:
        *outside, targets, inside = grid.locate_box(task)
        with loop_over_box(evaluator.b, outside, {}, Point()) as (_, line):
            _Box(evaluator, spec, line, targets, inside, vector_width).compute()
    return ScheduledKernel(evaluator.b, grid.count)


class _Box:
    """A box has a span of the targets and a span of the inner axes, at one point of the outer ones."""

    def __init__(
        self,
        evaluator: CpuEvaluator,
        spec: Scatter,
        line: Point,
        targets: Span,
        inner: Span,
        vector_width: int,
    ):
        self.evaluator, self.b, self.spec = evaluator, evaluator.b, spec
        self.line, self.targets, self.inner, self.vector_width = line, targets, inner, vector_width
        self._box_indices = [
            *list_indices(spec.initial, *(x.value for x in spec.stores)),
            *(index for store in spec.stores for index in store.indices),
        ]
        self.scratch = None
        if _needs_scratch(spec):
            self.scratch = self.b.allocate_scratch(spec.acc.type, targets.size * inner.size)

    def compute(self) -> None:
        evaluator, spec = self.evaluator, self.spec
        if not _only_updates(spec):
            with self._loop_over_elements() as (point, place):
                initial = evaluator.evaluate(spec.initial, point)
                evaluator.memory.store(initial, *self._locate(point, place))
        with self.b.loop(num_points(spec.updates)) as number:
            self._apply_update(self.line.along(spec.updates, number))
        if self.scratch is not None:
            with self._loop_over_elements() as (point, place):
                acc = evaluator.memory.load(*self._locate(point, place))
                evaluator.store(spec.stores, point, {spec.acc: acc})

    def _locate(self, point: Point, place: Expr) -> tuple[SSAValue, Expr, Predicate]:
        """Return where the sum of a point is kept, which has this place in the box."""
        if self.scratch is not None:
            return self.scratch, place, point.in_bounds
        store = self.spec.stores[0]
        return self.b.argument(store.buffer), store.offset.substitute(point.at), point.in_bounds

    def _fit_vector(self, span: Span) -> dict[AxisGroup, int]:
        return {span.group: min(self.vector_width, next_power_of_two(hint(span.size)))}

    @contextmanager
    def _loop_over_elements(self) -> Iterator[tuple[Point, Expr]]:
        """Vectors run on through the targets if memory does, or if the inner axes are too short."""
        targets, inner = self.targets, self.inner
        is_flat = has_uniform_stride(targets.group + inner.group, self._box_indices)
        if inner.size == inner.extent and (is_flat or inner.size < self.vector_width):
            size, start = targets.size * inner.size, targets.start * inner.size
            both = Span(targets.group + inner.group, size, start)
            with loop_over_box(self.b, [both], self._fit_vector(both), self.line) as (at, point):
                yield point, at[both.group]
            return
        box = [targets, inner]
        with loop_over_box(self.b, box, self._fit_vector(inner), self.line) as (at, point):
            yield point, at[targets.group] * inner.size + at[inner.group]

    def _apply_update(self, update: Point) -> None:
        inner = self.inner
        if _shares_positions(self.spec, inner.group):
            with (
                self._find_target(update) as (point, row),
                loop_over_box(self.b, [inner], self._fit_vector(inner), point) as (at, point),
            ):
                self._combine(point, row * inner.size + at[inner.group])
        else:
            with (
                loop_over_box(self.b, [inner], {}, update) as (at, point),
                self._find_target(point) as (point, row),
            ):
                self._combine(point, row * inner.size + at[inner.group])

    @contextmanager
    def _find_target(self, point: Point) -> Iterator[tuple[Point, Expr]]:
        """If an update lands in the box, yield the point with its target placed, and the box's row."""
        b, span = self.b, self.targets
        position = self.evaluator.evaluate(self.spec.position, point).to(b.index_type)
        target = b.bind_variable(position, span.extent)
        with b.if_then(
            b.test_predicate(simplify_predicate([RangeCheck(target - span.start, span.size)]))
        ):
            yield point.along(span.group, target), target - span.start

    def _combine(self, point: Point, place: Expr) -> None:
        memory, address = self.evaluator.memory, self._locate(point, place)
        value = self.evaluator.evaluate(self.spec.update, point)
        if self.spec.combiner:
            value = self.b.apply(self.spec.combiner, memory.load(*address), value)
        if _only_updates(self.spec):
            self.evaluator.store(self.spec.stores, point, {self.spec.acc: value})
        else:
            memory.store(value, *address)
