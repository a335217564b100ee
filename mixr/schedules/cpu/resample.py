"""These CPU schedules cover a resize, as a separable filter.

Where the result's innermost axis is resampled, as in NCHW, a task makes whole rows in two passes.
The horizontal pass copies a source row with its edges replicated, and filters it into a ring buffer.
The vertical pass sums rows of the ring. So each source row is filtered once.

Otherwise, as in NHWC, vectors run along the innermost axis and go down strips with a sliding window,
as a GPU's threads do. `common/resample.py` has that.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.kernel_spec import Resample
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
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import TASK_ELEMENTS, BlockGrid, Span
from mixr.schedules.cpu.loops import loop_over_box
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector
from mixr.targets import Cpu

MAX_UNROLLED_TAPS = 64
MIN_TWO_PASS_PLANE = 256
"""A plane of the result with fewer elements than this goes by strips."""
MAX_STRIP_LOADS = 256
"""A strip's vectors are narrow enough to load at most so many elements for one row of the window."""
TASKS_PER_THREAD = 4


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
        next_power_of_two(num_points(axes.inner[-1:])),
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
    tiles_per_task = min(tiles, ceil_div(TASK_ELEMENTS, tile_height * inner_grid.size))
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
    width, column_axis = axes.inner[0].extent, spec.outputs.index(axes.inner[0])
    if width < lanes or width * axes.height < MIN_TWO_PASS_PLANE:
        return False
    if any(t.count > MAX_UNROLLED_TAPS or dtype_of(t.first.type) is not i32 for t in spec.taps):
        return False
    if axes.loads_per_element > MAX_UNROLLED_TAPS * spec.taps[column_axis].count:
        return False
    # The replicated edges must be short, and their length known now.
    first_taps = read_table(spec.taps[column_axis].first)
    if first_taps is None:
        return False
    source_width = spec.sources[column_axis].extent
    return first_taps.min() >= -MAX_UNROLLED_TAPS and first_taps.max() <= source_width


def _build_two_passes(
    axes: StripAxes, cpu: Cpu, vector_width: int, tile_height: int
) -> ScheduledKernel:
    resize = _TwoPassResize(axes, CpuEvaluator(cpu), vector_width)
    shape = [num_points(axes.outer), ceil_div(axes.height, tile_height)]
    with resize.b.parallel(math.prod(shape)) as task:
        plane, strip = delinearize(task, shape)
        resize.compute_rows(Point().along(axes.outer, plane), strip * tile_height, tile_height)
    return ScheduledKernel(resize.b, math.prod(shape))


class _TwoPassResize:
    """This class emits one task: some whole rows of one plane."""

    def __init__(self, axes: StripAxes, evaluator: CpuEvaluator, vector_width: int):
        self.axes, self.spec, self.evaluator, self.b = axes, axes.spec, evaluator, evaluator.b
        self.loader = TapLoader(evaluator, self.spec)
        self.lanes, self.vector_width = count_lanes(evaluator.cpu), vector_width
        self.columns = Span(axes.inner, num_points(axes.inner))
        self.column_axis = self.spec.outputs.index(axes.inner[0])
        self.column_taps = self.spec.taps[self.column_axis]
        self.first_taps = read_table(self.column_taps.first)
        self.source_width = self.spec.sources[self.column_axis].extent

        self.left_edge = max(0, -int(self.first_taps.min()))
        """The taps reach so far before the source row, and `right_edge` past it."""
        end_of_taps = int(self.first_taps.max()) + self.column_taps.count
        self.right_edge = max(0, end_of_taps - self.source_width)
        self.origin = round_up(self.left_edge, self.lanes)
        """The source row starts at this aligned position of `source_row`."""
        self.end = self.origin + self.source_width + self.right_edge
        self.source_row = ScratchVector(evaluator, self.spec.source.type, self.end + self.lanes)

    def compute_rows(self, point: Point, first_row: Expr, height: int) -> None:
        """Compute and store `height` rows from `first_row` on, in the plane that `point` places."""
        b, spec, loader, row_axis = self.b, self.spec, self.loader, self.axes.row_axis
        point = Point({**dict.fromkeys(spec.outputs, ZERO), **point.at}, point.limits)
        slots = 1 if row_axis is None else next_power_of_two(spec.taps[row_axis].count)
        ring = ScratchMatrix(self.evaluator, spec.source.type, slots, self.columns.size)
        if row_axis is None:
            self._filter_horizontally(point, ring, ZERO)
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
                self._filter_horizontally(source_point, ring, find_slot(source_row))
            next_unread.value = first + taps
            tap_slots = [find_slot(first + tap) for tap in range(taps)]
            self._filter_vertically(here, ring, tap_slots, loader.load_weights(row_axis, here))

    def _filter_horizontally(self, point: Point, ring: ScratchMatrix, slot: Expr) -> None:
        """Filter the source row at a point along its length, into one slot of the ring."""
        self._copy_source_row(point)
        group = self.columns.group
        loop = loop_over_box(self.b, [self.columns], {group: self.lanes}, point, [group])
        with loop as (at, here):
            values = self._load_column_taps(here)
            weights = self.loader.load_weights(self.column_axis, here)
            ring.store(slot, at[group], sum_taps(self.column_taps, values, weights))

    def _copy_source_row(self, point: Point) -> None:
        """Copy a source row into scratch memory, with its edges replicated so that no tap clamps."""
        b, spec, length = self.b, self.spec, self.source_width
        group = (spec.sources[self.column_axis],)
        own_axes = self.column_axis, self.axes.row_axis
        other_axes = [axis for axis in range(len(spec.taps)) if axis not in own_axes]
        widths = {group: min(2 * self.lanes, previous_power_of_two(length))}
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

    def _load_column_taps(self, point: Point) -> list[Value]:
        """Load each tap of a vector of outputs from the copied row: by a permute, or by a gather."""
        b, taps, (output,) = self.b, self.column_taps.count, self.columns.group
        first = self.loader.load_first_tap(self.column_axis, point) + self.origin
        limit = self.end - taps + 1
        windows = np.lib.stride_tricks.sliding_window_view(self.first_taps, self.lanes)
        distances = windows - windows[:, :1]
        if distances.min() < 0 or distances.max() >= self.lanes:
            return [self.source_row.load(b.bind_variable(first, limit) + t) for t in range(taps)]

        # Each tap of a vector of outputs lies within one vector of the row.
        (lane,) = first.axes
        first_lane = Point({output: point.at[output] - lane.expr})
        base = self.loader.load_first_tap(self.column_axis, first_lane) + self.origin
        values = []
        for tap in range(taps):
            vector = self.source_row.load(b.bind_variable(base, limit) + tap + lane.expr)
            values.append(b.permute(vector, first - base))
        return values

    def _filter_vertically(
        self, point: Point, ring: ScratchMatrix, slots: list[Expr], weights: list[Value]
    ) -> None:
        """Sum some slots of the ring into one row of the result, and store that."""
        spec, row_axis, group = self.spec, self.axes.row_axis, self.columns.group
        widths = {group: min(self.vector_width, previous_power_of_two(self.columns.size))}
        with loop_over_box(self.b, [self.columns], widths, point, [group]) as (at, here):
            rows = [ring.load(slot, at[group]) for slot in slots]
            acc = rows[0] if row_axis is None else sum_taps(spec.taps[row_axis], rows, weights)
            self.evaluator.store(spec.stores, here, {spec.acc: acc})
