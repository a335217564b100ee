"""A strip of a separable filter, on any target.

A thread holds a few outputs along the innermost axis, with their taps and weights, and walks
down one other resampled axis. It keeps a window of source rows that are already filtered along
the other axes, so an upscale reads each source row once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mixr.algebra.forms import Resample, ordered
from mixr.algebra.index import ZERO, Expr, Var, volume
from mixr.algebra.scalar import Load
from mixr.dtypes import i32
from mixr.schedules.builder import Cell, Element, Value, ceil_div
from mixr.schedules.evaluate import Evaluator, Point


@dataclass(frozen=True)
class Walk:
    """The result's axes by role. `walked` is a position in the form's outputs, if one is walked."""

    form: Resample
    outer: tuple[Var, ...]
    walked: int | None
    inner: tuple[Var, ...]

    @staticmethod
    def of(form: Resample) -> "Walk":
        axes = ordered(form.kept + form.outputs, form.stores[0].offset)
        resampled = [axis for axis in axes[:-1] if axis in form.outputs]
        if not resampled:
            return Walk(form, axes[:-1], None, axes[-1:])
        at = axes.index(resampled[-1])
        return Walk(form, axes[:at], form.outputs.index(axes[at]), axes[at + 1 :])

    @property
    def length(self) -> int:
        return 1 if self.walked is None else self.form.outputs[self.walked].extent

    @property
    def loads(self) -> int:
        """Source elements read for one element of one row of the window."""
        return math.prod(t.count for i, t in enumerate(self.form.taps) if i != self.walked)

    @property
    def shrinks(self) -> bool:
        """Whether neighbouring outputs along the innermost axis are far apart in the source."""
        pairs = zip(self.form.outputs, self.form.sources)
        return any(o in self.inner[-1:] and s.extent > o.extent for o, s in pairs)

    def strip_length(self, workers: int, wanted: int, longest: int = 64) -> int:
        """Long strips reuse more rows. They shorten until `workers` a strip makes `wanted` in all."""
        strip = longest
        while strip > 4 and workers * volume(self.outer) * ceil_div(self.length, strip) < wanted:
            strip //= 2
        return ceil_div(self.length, ceil_div(self.length, strip))


def compute_strip(evaluator: Evaluator, walk: Walk, point: Point, start: Expr, count: int) -> None:
    """`point` places every axis of the result but the walked one, which goes from `start` on."""
    b, form = evaluator.b, walk.form
    point = Point({**dict.fromkeys(form.outputs, ZERO), **point.at}, point.limits)

    def first_tap(i: int, at: Point) -> Value:
        return evaluator.value(Load(i32, form.taps[i].first, form.outputs[i].expr, ()), at)

    def weight(i: int, tap: Expr, at: Point) -> Value:
        offset = tap * form.outputs[i].extent + form.outputs[i].expr
        return evaluator.value(Load(form.source.type, form.taps[i].weights, offset, ()), at)

    def clamped(i: int, position: Value, at: Point) -> Point:
        source = form.sources[i]
        inside = position.at_least(0).at_most(source.extent - 1)
        return at.along([source], b.variable(inside, source.extent))

    reading, filters = point, []
    for i, taps in enumerate(form.taps):
        if i != walk.walked:
            tap = Element(f"t{i}", taps.count)
            reading = clamped(i, first_tap(i, point) + b.index(tap.expr, i32), reading)
            if taps.count > 1:
                filters.append((tap, weight(i, tap.expr, point)))

    def filtered(at: Point) -> Value:
        value = evaluator.value(form.source, at)
        for tap, weights in filters:
            rows = [{tap: ZERO + t} for t in range(tap.extent)]
            value = _mix([value.take(t) for t in rows], [weights.take(t) for t in rows])
        return value

    if (i := walk.walked) is None:
        evaluator.store(form.stores, point, {form.total: filtered(reading)})
        return

    taps, output = form.taps[i].count, form.outputs[i]
    held = [axis for position in point.at.values() for axis in b.axes_of(position)]
    window = [Cell(b.constant(form.source.type, 0, held)) for _ in range(taps)]
    unread = Cell(b.constant(i32, -taps))
    stop = b.index(start + count, i32).at_most(output.extent)
    with b.between(b.index(start, i32), stop, 1, [*window, unread]) as row:
        here = point.along([output], b.variable(row, output.extent))
        first = first_tap(i, here)
        with b.between(first.at_least(unread.value), first + taps, 1, window) as source_row:
            rows = [*(cell.value for cell in window[1:]), filtered(clamped(i, source_row, reading))]
            for cell, value in zip(window, rows):
                cell.value = value
        unread.value = first + taps
        total = window[0].value
        if taps > 1:
            weights = [weight(i, ZERO + tap, here) for tap in range(taps)]
            total = _mix([cell.value for cell in window], weights)
        evaluator.store(form.stores, here, {form.total: total})


def _mix(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:]):
        total = value.fma(weight, total)
    return total
