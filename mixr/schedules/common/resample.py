"""A strip of a separable filter, on any target.

A thread holds a few outputs along the innermost axis, with their taps and weights, and walks
down one other resampled axis. It keeps a window of source rows that are already filtered along
the other axes, so an upscale reads each source row once. Where the taps repeat from one
thread's outputs to the next, as they do for a scale of 2, those outputs share their reads too.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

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
from mixr.schedules.common.taps import Filter, contents, mix, repeats, shared_starts


@dataclass(frozen=True)
class Walk:
    """The result's axes by role. `walked` is a position in the form's outputs, if one is walked."""

    spec: Resample
    outer: tuple[Var, ...]
    walked: int | None
    inner: tuple[Var, ...]

    @staticmethod
    def of(spec: Resample) -> "Walk":
        axes = order_by_stride(spec.kept + spec.outputs, spec.stores[0].offset)
        resampled = [axis for axis in axes[:-1] if axis in spec.outputs]
        if not resampled:
            return Walk(spec, axes[:-1], None, axes[-1:])
        at = axes.index(resampled[-1])
        return Walk(spec, axes[:at], spec.outputs.index(axes[at]), axes[at + 1 :])

    @property
    def length(self) -> int:
        return 1 if self.walked is None else self.spec.outputs[self.walked].extent

    @property
    def loads(self) -> int:
        """Source elements read for one element of one row of the window."""
        return math.prod(t.count for i, t in enumerate(self.spec.taps) if i != self.walked)

    @property
    def shrinks(self) -> bool:
        """Whether neighbouring outputs along the innermost axis are far apart in the source."""
        pairs = zip(self.spec.outputs, self.spec.sources)
        return any(o in self.inner[-1:] and s.extent > o.extent for o, s in pairs)

    def strip_length(self, workers: int, wanted: int, longest: int = 64) -> int:
        """Long strips reuse more rows. They shorten until `workers` a strip makes `wanted` in all."""
        strip = longest
        while (
            strip > 4 and workers * num_points(self.outer) * ceil_div(self.length, strip) < wanted
        ):
            strip //= 2
        return ceil_div(self.length, ceil_div(self.length, strip))


def compute_strip(evaluator: Evaluator, walk: Walk, point: Point, start: Expr, count: int) -> None:
    """`point` places every axis of the result but the walked one, which goes from `start` on."""
    b, spec, tables = evaluator.b, walk.spec, Filter(evaluator, walk.spec)
    point = Point({**dict.fromkeys(spec.outputs, ZERO), **point.at}, point.limits)

    reading, filters = point, []
    for i, taps in enumerate(spec.taps):
        if i == walk.walked:
            continue
        output, run, starts = spec.outputs[i], RegisterAxis("none", 1), np.zeros(1, np.int64)
        first, weights = tables.first_tap(i, point), []
        if evaluator.memory.aligned and (found := _pattern(taps, point.at[output])):
            run, starts = found
            first = tables.first_tap(i, Point({output: point.at[output] - run.expr}))
            weights = _repeating_weights(b, taps, run)
        weights = weights or tables.weights(i, point)
        span = RegisterAxis(f"t{i}", int(starts.max()) + taps.count)
        reading = tables.at_source(i, first + b.index(span.expr, first.dtype), reading)
        filters.append((taps, span, run, starts, weights))

    def filtered(at: Point) -> Value:
        value = evaluator.value(spec.source, at)
        for taps, span, run, starts, weights in filters:
            read = [_picked(value, span, run, starts + t) for t in range(len(weights) or 1)]
            value = mix(taps, read, weights)
        return value

    if (i := walk.walked) is None:
        evaluator.store(spec.stores, point, {spec.acc: filtered(reading)})
        return

    taps, output = spec.taps[i].count, spec.outputs[i]
    held = [axis for position in point.at.values() for axis in b.axes_of(position)]
    window = [IterArg(b.constant(spec.source.type, 0, held)) for _ in range(taps)]
    unread = IterArg(b.constant(dtype_of(spec.taps[i].first.type), -taps))
    stop = b.index(start + count, i32).min(output.extent)
    with b.for_range(b.index(start, i32), stop, 1, [*window, unread]) as row:
        here = point.along([output], b.bind_variable(row, output.extent))
        first = tables.first_tap(i, here)
        with b.for_range(first.max(unread.value), first + taps, 1, window) as source_row:
            rows = [
                *(cell.value for cell in window[1:]),
                filtered(tables.at_source(i, source_row, reading)),
            ]
            for cell, value in zip(window, rows):
                cell.value = value
        unread.value = first + taps
        total = mix(spec.taps[i], [cell.value for cell in window], tables.weights(i, here))
        evaluator.store(spec.stores, here, {spec.acc: total})


def _pattern(taps: Taps, position: Expr) -> tuple[Var, Any] | None:
    """A thread's run of outputs, with its `shared_starts`."""
    fixed, moving = split_static(position)
    if not isinstance(run := fixed.atom, Var) or moving.alignment % run.extent:
        return None
    return None if (starts := shared_starts(taps, run.extent)) is None else (run, starts)


def _repeating_weights(b: Builder, taps: Taps, run: Var) -> list[Value]:
    """Each tap's weights as constants, if every run has the same."""
    if taps.count == 1 or (table := contents(taps.weights)) is None:
        return []
    table, dtype = table.reshape(taps.count, -1), dtype_of(taps.weights.type)
    if not repeats(table, run.extent):
        return []
    return [b.constant_array(dtype, row, (run,)) for row in table[:, : run.extent].tolist()]


def _picked(value: Value, span: Var, run: Var, positions: Any) -> Value:
    """With `run` in place of `span`: its element j is at positions[j] of that."""
    axes = sort_axes([run, *(axis for axis in value.axes if axis != span)])
    where = enumerate_coordinates(axes)
    where[span] = positions[where.get(run, 0)]
    return value.shuffle(flatten_coordinates(value.axes, where, num_points(axes)), axes)
