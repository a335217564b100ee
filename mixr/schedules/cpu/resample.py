"""These CPU schedules cover a resize, as a separable filter.

Where the result's innermost axis is resampled, as in NCHW, a task makes whole rows in two passes.
The horizontal pass copies a source row with its edges replicated, and filters it into a ring buffer.
The vertical pass sums rows of the ring. So each source row is filtered once. Symbolic rows that are
shorter than a vector, or too long for the scratch memory, go by strips instead.

Otherwise, as in NHWC, vectors run along the innermost axis and go down strips with a sliding window,
as a GPU's threads do. `common/resample.py` has that.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    delinearize,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Resample
from mixr.algebra.sizes import is_symbolic, maximum
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import i32
from mixr.schedules.builder import (
    IterArg,
    Value,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.resample import StripAxes, compute_strip
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.taps import TapLoader, read_table, sum_taps
from mixr.schedules.common.traits import MAX_STRETCH
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import TASK_ELEMENTS, BlockGrid, BoxPosition, Span
from mixr.schedules.cpu.loops import loop_over_box
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector
from mixr.targets import Cpu

MAX_UNROLLED_TAPS = 64
MIN_TWO_PASS_PLANE = 256
"""A plane of the result with fewer elements than this goes by strips."""
MAX_STRIP_LOADS = 256
"""A strip's vectors are narrow enough to load at most so many elements for one row of the window."""
TASKS_PER_THREAD = 4
FALLBACK_WIDTH = 4
MIN_ROOM = 4096
"""Scratch memory has room for a symbolic row of at least this length."""


def list_candidates(spec: Resample, cpu: Cpu) -> Iterator[Candidate]:
    axes, lanes = StripAxes.classify(spec), count_lanes(cpu)
    if _suits_two_passes(axes, lanes):
        tasks = TASKS_PER_THREAD * cpu.threads
        return enumerate_candidates(
            partial(_build_two_passes, axes, cpu),
            vector_width=(2 * lanes, lanes, 4 * lanes),
            tile_height=[axes.choose_strip_height(1, tasks, tallest) for tallest in (128, 32, 512)],
        )
    max_width = min(
        next_power_of_two(hint(num_points(axes.inner[-1:]))),
        max(1, MAX_STRIP_LOADS // axes.loads_per_element),
    )
    return enumerate_candidates(
        partial(_build_strips, axes, cpu),
        vector_width=[min(max_width, width) for width in (2 * lanes, lanes, lanes // 2)],
        tile_height=[axes.choose_strip_height(1, 1, tallest) for tallest in (32, 8, 128)],
    )


def _build_strips(
    axes: StripAxes, cpu: Cpu, vector_width: int, tile_height: int
) -> ScheduledKernel:
    evaluator = CpuEvaluator(cpu)
    b, innermost = evaluator.b, axes.inner[-1:]
    groups = [axes.inner[:-1], innermost] if len(axes.inner) > 1 else [innermost]
    inner_grid = BlockGrid.fit(groups, TASK_ELEMENTS // tile_height, vector_width)
    shape = [num_points(axes.outer), ceil_div(axes.height, tile_height), inner_grid.count]
    tiles = math.prod(shape)
    tiles_per_task = ceil_div(TASK_ELEMENTS, tile_height * inner_grid.size)
    tiles_per_task = min(tiles_per_task, find_upper_bound(tiles) or tiles_per_task)
    tasks = ceil_div(tiles, tiles_per_task)
    with b.parallel(tasks) as task:
        first_tile = b.index(task * tiles_per_task)
        with b.for_range(first_tile, (first_tile + tiles_per_task).min(tiles)) as tile:
            plane, strip, inner_block = delinearize(b.bind_variable(tile, tiles), shape)
            box, point = inner_grid.locate_box(inner_block), Point().along(axes.outer, plane)
            with loop_over_box(b, box, {innermost: vector_width}, point) as (_, here):
                compute_strip(evaluator, axes, here, strip * tile_height, tile_height)
    return ScheduledKernel(b, tasks)


def _suits_two_passes(axes: StripAxes, lanes: int) -> bool:
    spec = axes.spec
    if len(axes.inner) != 1 or axes.inner[0] not in spec.outputs:
        return False
    width, column_axis = hint(axes.inner[0].extent), spec.outputs.index(axes.inner[0])
    if width < lanes or width * hint(axes.height) < MIN_TWO_PASS_PLANE:
        return False
    if any(t.count > MAX_UNROLLED_TAPS or dtype_of(t.first.type) is not i32 for t in spec.taps):
        return False
    if axes.loads_per_element > MAX_UNROLLED_TAPS * spec.taps[column_axis].count:
        return False
    # The replicated edges must be short. A table that is made in each call is clamped to ensure that.
    first_taps, source = read_table(spec.taps[column_axis].first), spec.sources[column_axis]
    if first_taps is None or source.is_symbolic:
        return axes.inner[0].is_symbolic or source.is_symbolic
    return first_taps.min() >= -MAX_UNROLLED_TAPS and first_taps.max() <= source.extent


def _choose_room(length: int) -> int:
    """Return how many elements of a row to lay scratch memory out for."""
    if not is_symbolic(length):
        return length
    room = max(MIN_ROOM, MAX_STRETCH * hint(length))
    return min(room, find_upper_bound(length) or room)


def _build_two_passes(
    axes: StripAxes, cpu: Cpu, vector_width: int, tile_height: int
) -> ScheduledKernel:
    evaluator, (output,) = CpuEvaluator(cpu), axes.inner
    b, source = evaluator.b, axes.spec.sources[axes.spec.outputs.index(output)]
    vector_width = min(vector_width, previous_power_of_two(hint(output.extent)))
    least = max(vector_width, count_lanes(cpu))
    fits = simplify_predicate(
        RangeCheck(ZERO + axis.extent - low, max(_choose_room(axis.extent) + 1 - low, 0))
        for axis, low in ((output, least), (source, 0))
        if axis.is_symbolic
    )
    resize = _TwoPassResize(_assume_width(axes, least), evaluator, vector_width, output.extent)
    shape = [num_points(axes.outer), ceil_div(axes.height, tile_height)]
    with b.parallel(math.prod(shape)) as task:
        plane, strip = delinearize(task, shape)
        point, first_row = Point().along(axes.outer, plane), strip * tile_height
        with b.if_then(b.test_predicate(fits)) if fits else nullcontext():
            resize.compute_rows(point, first_row, tile_height)
        if fits:
            box, widths = [Span(axes.inner, output.extent)], {axes.inner: FALLBACK_WIDTH}
            with b.or_else(), loop_over_box(b, box, widths, point) as (_, columns):
                compute_strip(evaluator, axes, columns, first_row, tile_height)
    return ScheduledKernel(b, math.prod(shape))


def _assume_width(axes: StripAxes, least: int) -> StripAxes:
    """Return the axes as they are where a row of the result has so many elements. It needs no masks."""
    (old,) = axes.inner
    new = Var(old.name, maximum(old.extent, least))
    outputs = tuple(new if axis == old else axis for axis in axes.spec.outputs)
    spec = replace(axes.spec.substitute({old: new.expr}), outputs=outputs)
    return replace(axes, spec=spec, inner=(new,))


class _TwoPassResize:
    """This class emits one task: some whole rows of one plane."""

    def __init__(self, axes: StripAxes, evaluator: CpuEvaluator, vector_width: int, width: int):
        self.axes, self.spec, self.evaluator, self.b = axes, axes.spec, evaluator, evaluator.b
        self.loader = TapLoader(evaluator, self.spec)
        self.lanes, self.vector_width = count_lanes(evaluator.cpu), vector_width
        self.columns = Span(axes.inner, num_points(axes.inner))
        self.column_axis = self.spec.outputs.index(axes.inner[0])
        self.column_taps = self.spec.taps[self.column_axis]
        self.source_width = self.spec.sources[self.column_axis].extent
        self.first_taps = (
            None if is_symbolic(self.source_width) else read_table(self.column_taps.first)
        )

        self.left_edge = self.right_edge = self.column_taps.count - 1
        """The taps reach so far before the source row, and past it."""
        if self.first_taps is not None:
            self.left_edge = max(0, -int(self.first_taps.min()))
            end_of_taps = int(self.first_taps.max()) + self.column_taps.count
            self.right_edge = max(0, end_of_taps - self.source_width)
        self.origin = round_up(self.left_edge, self.lanes)
        """The source row starts at this aligned position of `source_row`."""
        self.end = self.origin + _choose_room(self.source_width) + self.right_edge
        self.source_row = ScratchVector(evaluator, self.spec.source.type, self.end + self.lanes)
        self.room = _choose_room(width)
        self.starts = None
        """Without a constant table, this has the place in `source_row` of each output's first tap."""
        if self.first_taps is None:
            self.starts = ScratchVector(evaluator, i32, self.room)

    def compute_rows(self, point: Point, first_row: Expr, height: int) -> None:
        """Compute and store `height` rows from `first_row` on, in the plane that `point` places."""
        b, spec, loader, row_axis = self.b, self.spec, self.loader, self.axes.row_axis
        point = Point({**dict.fromkeys(spec.outputs, ZERO), **point.at}, point.limits)
        slots = 1 if row_axis is None else next_power_of_two(spec.taps[row_axis].count)
        ring = ScratchMatrix(self.evaluator, spec.source.type, slots, self.room)
        permutes = self._prepare_taps()
        if row_axis is None:
            self._filter_horizontally(point, ring, ZERO, permutes)
            self._filter_vertically(point, ring, [ZERO], [])
            return

        def find_slot(source_row: Value) -> Expr:
            return b.bind_variable(source_row & (slots - 1), slots)

        taps, output = spec.taps[row_axis].count, spec.outputs[row_axis]
        # The ring holds the source rows just before this one, unless the taps have gone backwards.
        next_unread = IterArg(b.constant(i32, -(1 << 30)))
        stop = b.index(first_row + height, i32).min(output.extent)
        with b.for_range(b.index(first_row, i32), stop, 1, [next_unread]) as row:
            here = point.along([output], b.bind_variable(row, output.extent))
            first = loader.load_first_tap(row_axis, here)
            went_backwards = next_unread.value > first + taps
            begin = went_backwards.select(first, first.max(next_unread.value))
            with b.for_range(begin, first + taps) as source_row:
                source_point = loader.move_to_source(row_axis, source_row, point)
                self._filter_horizontally(source_point, ring, find_slot(source_row), permutes)
            next_unread.value = first + taps
            tap_slots = [find_slot(first + tap) for tap in range(taps)]
            self._filter_vertically(here, ring, tap_slots, loader.load_weights(row_axis, here))

    def _loop_over_columns(
        self, point: Point, width: int
    ) -> AbstractContextManager[tuple[BoxPosition, Point]]:
        group, is_open = self.columns.group, is_symbolic(self.columns.size)
        return loop_over_box(
            self.b, [self.columns], {group: width}, point, [group], may_leave_box=is_open
        )

    def _prepare_taps(self) -> Value | bool:
        """Fill `starts`, and tell whether each tap of a vector of outputs is within a vector of the row."""
        b = self.b
        if self.first_taps is not None:
            windows = np.lib.stride_tricks.sliding_window_view(self.first_taps, self.lanes)
            distances = windows - windows[:, :1]
            return bool(distances.min() >= 0 and distances.max() < self.lanes)
        assert self.starts
        farthest = ScratchVector(self.evaluator, i32, 1)
        farthest.store(ZERO, b.constant(i32, 0))
        with self._loop_over_columns(Point(), self.lanes) as (at, here):
            # Taps that lie further out read the same edge.
            first = self.loader.load_first_tap(self.column_axis, here)
            first = first.max(-self.left_edge).min(self.source_width - 1) + self.origin
            self.starts.store(at[self.columns.group], first)
            distances = first - first.take(dict.fromkeys(first.axes, ZERO))
            farthest.store(ZERO, farthest.load(ZERO) | distances.reduce("arith.ori", first.axes))
        return b.apply("arith.cmpi", farthest.load(ZERO), self.lanes, flag="ult")

    def _filter_horizontally(
        self, point: Point, ring: ScratchMatrix, slot: Expr, permutes: Value | bool
    ) -> None:
        """Filter the source row at a point along its length, into one slot of the ring."""

        def filter_row(permutes: bool) -> None:
            with self._loop_over_columns(point, self.lanes) as (at, here):
                values = self._load_column_taps(here, permutes)
                weights = self.loader.load_weights(self.column_axis, here)
                ring.store(
                    slot, at[self.columns.group], sum_taps(self.column_taps, values, weights)
                )

        self._copy_source_row(point)
        if isinstance(permutes, bool):
            filter_row(permutes)
            return
        with self.b.if_then(permutes):
            filter_row(permutes=True)
        with self.b.or_else():
            filter_row(permutes=False)

    def _copy_source_row(self, point: Point) -> None:
        """Copy a source row into scratch memory, with its edges replicated so that no tap clamps."""
        b, spec, length = self.b, self.spec, self.source_width
        group = (spec.sources[self.column_axis],)
        own_axes = self.column_axis, self.axes.row_axis
        other_axes = [axis for axis in range(len(spec.taps)) if axis not in own_axes]
        widths = {group: min(2 * self.lanes, previous_power_of_two(hint(length)))}
        with loop_over_box(b, [Span(group, length)], widths, point, [group]) as (at, here):
            self.source_row.store(at[group] + self.origin, self._load_filtered(here, other_axes))
        end = self.origin + length
        self._replicate(self.origin, self.origin - self.left_edge, self.left_edge)
        self._replicate(end - 1, end, self.right_edge)

    def _replicate(self, edge: int, start: int, count: int) -> None:
        if count:
            value = self.source_row.load(ZERO + edge)
            with self.b.loop(count) as i:
                self.source_row.store(i + start, value)

    def _load_filtered(self, point: Point, axes: list[int]) -> Value:
        """Load the source, filtered along further resampled axes, such as a volume's depth."""
        if not axes:
            return self.evaluator.evaluate(self.spec.source, point)
        axis, *others = axes
        taps, first = self.spec.taps[axis], self.loader.load_first_tap(axis, point)
        values = [
            self._load_filtered(self.loader.move_to_source(axis, first + tap, point), others)
            for tap in range(taps.count)
        ]
        return sum_taps(taps, values, self.loader.load_weights(axis, point))

    def _load_column_taps(self, point: Point, permutes: bool) -> list[Value]:
        """Load each tap of a vector of outputs from the copied row: by a permute, or by a gather."""
        b, taps, (output,) = self.b, self.column_taps.count, self.columns.group
        first, limit = self._locate_first_tap(point), self.end - taps + 1
        if not permutes:
            return [self.source_row.load(b.bind_variable(first, limit) + t) for t in range(taps)]
        (lane,) = first.axes
        base = self._locate_first_tap(Point({output: point.at[output] - lane.expr}))
        values = []
        for tap in range(taps):
            vector = self.source_row.load(b.bind_variable(base, limit) + tap + lane.expr)
            values.append(b.permute(vector, first - base))
        return values

    def _locate_first_tap(self, point: Point) -> Value:
        """Return where an output's taps begin in `source_row`."""
        if self.starts:
            return self.starts.load(point.at[self.columns.group[0]])
        return self.loader.load_first_tap(self.column_axis, point) + self.origin

    def _filter_vertically(
        self, point: Point, ring: ScratchMatrix, slots: list[Expr], weights: list[Value]
    ) -> None:
        """Sum some slots of the ring into one row of the result, and store that."""
        spec, row_axis, group = self.spec, self.axes.row_axis, self.columns.group
        with self._loop_over_columns(point, self.vector_width) as (at, here):
            rows = [ring.load(slot, at[group]) for slot in slots]
            acc = rows[0] if row_axis is None else sum_taps(spec.taps[row_axis], rows, weights)
            self.evaluator.store(spec.stores, here, {spec.acc: acc})
