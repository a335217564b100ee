"""This module computes one strip of a separable filter with a sliding window, on any target.

A thread holds a few outputs along the innermost axis, with their taps and weights, and goes down one
other resampled axis, whose positions are the rows. It keeps a window of source rows that are already
filtered along the other axes, so an upscale reads each source row once. Where the taps repeat from one
thread's outputs to the next, as they do for a scale of 2, those outputs share their loads too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.kernel_spec import Resample, Taps, order_by_stride
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import i32
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    enumerate_coordinates,
    flatten_coordinates,
    sort_axes,
    split_static,
)
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.taps import (
    TapLoader,
    find_shared_starts,
    is_periodic,
    read_table,
    sum_taps,
)

MIN_STRIP_HEIGHT = 4


@dataclass(frozen=True)
class StripAxes:
    """This sorts the result's axes by role. An NCHW resize has outer (n, c), rows h and inner (w)."""

    spec: Resample
    outer: tuple[Var, ...]
    row_axis: int | None
    """The window slides along `spec.outputs[row_axis]`. It is None if no such axis is resampled."""
    inner: tuple[Var, ...]

    @staticmethod
    def classify(spec: Resample) -> "StripAxes":
        """Take the rows to be the last resampled axis in the result's memory, but for the innermost."""
        axes = order_by_stride(spec.kept + spec.outputs, spec.stores[0].offset)
        resampled = [axis for axis in axes[:-1] if axis in spec.outputs]
        if not resampled:
            return StripAxes(spec, axes[:-1], None, axes[-1:])
        at = axes.index(resampled[-1])
        return StripAxes(spec, axes[:at], spec.outputs.index(axes[at]), axes[at + 1 :])

    @property
    def height(self) -> int:
        """The result has so many rows."""
        return 1 if self.row_axis is None else self.spec.outputs[self.row_axis].extent

    @property
    def loads_per_element(self) -> int:
        """One element of one row of the window reads so many source elements."""
        return math.prod(taps.count for i, taps in enumerate(self.spec.taps) if i != self.row_axis)

    @property
    def downsamples_inner(self) -> bool:
        """This holds if neighbouring outputs along the innermost axis are far apart in the source."""
        return any(
            output in self.inner[-1:] and hint(source.extent) > hint(output.extent)
            for output, source in zip(self.spec.outputs, self.spec.sources)
        )

    def choose_strip_height(self, workers_per_strip: int, min_workers: int, tallest: int) -> int:
        """Choose tall strips, which reuse more rows, but short enough to occupy `min_workers`."""
        height, rows = tallest, hint(self.height)
        while height > MIN_STRIP_HEIGHT:
            strips = hint(num_points(self.outer)) * ceil_div(rows, height)
            if strips * workers_per_strip >= min_workers:
                break
            height //= 2
        return ceil_div(rows, ceil_div(rows, height)) if rows == self.height else height


@dataclass(frozen=True)
class _RegisterFilter:
    """This filters one axis in registers, from a thread's loads along the register axis `loaded`."""

    taps: Taps
    loaded: Var
    outputs: Var
    """The outputs along this register axis share the loads."""
    starts: Any
    """The taps of output j start at element starts[j] of `loaded`."""
    weights: list[Value]

    def apply(self, value: Value) -> Value:
        values = [self._pick_tap(value, tap) for tap in range(self.taps.count)]
        return sum_taps(self.taps, values, self.weights)

    def _pick_tap(self, value: Value, tap: int) -> Value:
        """Return one tap of each output, as an array with `outputs` in place of `loaded`."""
        axes = sort_axes([self.outputs, *(axis for axis in value.axes if axis != self.loaded)])
        coordinates = enumerate_coordinates(axes)
        coordinates[self.loaded] = self.starts[coordinates.get(self.outputs, 0)] + tap
        return value.shuffle(flatten_coordinates(value.axes, coordinates, num_points(axes)), axes)


def compute_strip(
    evaluator: Evaluator, axes: StripAxes, point: Point, first_row: Expr, height: int
) -> None:
    """Compute and store `height` rows from `first_row` on. `point` places all the other axes."""
    b, spec, loader = evaluator.b, axes.spec, TapLoader(evaluator, axes.spec)
    point = Point({**dict.fromkeys(spec.outputs, ZERO), **point.at}, point.limits)

    source_point, filters = point, list[_RegisterFilter]()
    for axis in range(len(spec.taps)):
        if axis != axes.row_axis:
            first, filter = _plan_filter(loader, axis, point)
            positions = first + b.index(filter.loaded.expr, first.dtype)
            source_point = loader.move_to_source(axis, positions, source_point)
            filters.append(filter)

    def filter_row(at: Point) -> Value:
        value = evaluator.evaluate(spec.source, at)
        for filter in filters:
            value = filter.apply(value)
        return value

    if (row_axis := axes.row_axis) is None:
        evaluator.store(spec.stores, point, {spec.acc: filter_row(source_point)})
        return

    def read_row(source_row: Value) -> Value:
        return filter_row(loader.move_to_source(row_axis, source_row, source_point))

    _slide_window(loader, row_axis, point, first_row, height, read_row)


def _slide_window(
    loader: TapLoader,
    axis: int,
    point: Point,
    first_row: Expr,
    height: int,
    read_row: Callable[[Value], Value],
) -> None:
    """For each row of a strip, shift the source rows that are new into the window, and sum it."""
    evaluator, spec, b = loader.evaluator, loader.spec, loader.evaluator.b
    taps, output = spec.taps[axis], spec.outputs[axis]
    register_axes = point.list_register_axes(b)
    window = [IterArg(b.constant(spec.source.type, 0, register_axes)) for _ in range(taps.count)]
    next_unread = IterArg(b.constant(dtype_of(taps.first.type), -taps.count))
    stop = b.index(first_row + height, i32).min(output.extent)
    with b.for_range(b.index(first_row, i32), stop, 1, [*window, next_unread]) as row:
        here = point.along([output], b.bind_variable(row, output.extent))
        first = loader.load_first_tap(axis, here)
        with b.for_range(first.max(next_unread.value), first + taps.count, 1, window) as source_row:
            shifted = [*(slot.value for slot in window[1:]), read_row(source_row)]
            for slot, value in zip(window, shifted):
                slot.value = value
        next_unread.value = first + taps.count
        acc = sum_taps(taps, [slot.value for slot in window], loader.load_weights(axis, here))
        evaluator.store(spec.stores, here, {spec.acc: acc})


def _plan_filter(loader: TapLoader, axis: int, point: Point) -> tuple[Value, _RegisterFilter]:
    """Return the first source position that a thread loads along an axis, and the filter after it."""
    taps, output = loader.spec.taps[axis], loader.spec.outputs[axis]
    first, weights = loader.load_first_tap(axis, point), list[Value]()
    outputs, starts = RegisterAxis("none", 1), np.zeros(1, np.int64)
    is_gpu = loader.evaluator.memory.needs_alignment
    if is_gpu and (shared := _find_shared_loads(taps, point.at[output])):
        outputs, starts = shared
        first = loader.load_first_tap(axis, Point({output: point.at[output] - outputs.expr}))
        weights = _make_constant_weights(loader.evaluator.b, taps, outputs)
    if not weights:
        weights = loader.load_weights(axis, point)
    loaded = RegisterAxis(f"t{axis}", int(starts.max()) + taps.count)
    return first, _RegisterFilter(taps, loaded, outputs, starts, weights)


def _find_shared_loads(taps: Taps, position: Expr) -> tuple[Var, Any] | None:
    """Return the register axis of a thread's outputs and their starts, if they can share loads."""
    static, dynamic = split_static(position)
    outputs = static.atom
    if not isinstance(outputs, Var) or dynamic.alignment % outputs.extent:
        return None
    starts = find_shared_starts(taps, outputs.extent)
    return None if starts is None else (outputs, starts)


def _make_constant_weights(b: Builder, taps: Taps, outputs: Var) -> list[Value]:
    """Return each tap's weights as constants if every thread has the same, or else nothing."""
    if taps.count == 1 or (table := read_table(taps.weights)) is None:
        return []
    table, dtype = table.reshape(taps.count, -1), dtype_of(taps.weights.type)
    if not is_periodic(table, outputs.extent):
        return []
    return [b.constant_array(dtype, row, (outputs,)) for row in table[:, : outputs.extent].tolist()]
