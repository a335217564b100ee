"""A separable filter on a CPU.

Where the result's inner axis is resampled, a task makes whole lines. Each source line is copied
with its ends repeated, and filtered along its length into a ring. A result mixes lines of the ring.
Otherwise vectors run along an axis that is only kept, and go down strips as a GPU's threads do.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from mixr.algebra.index import ZERO, Expr, delinearize, volume
from mixr.algebra.kernel_spec import Resample
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import i32
from mixr.schedules.builder import Cell, Value, ceil_div, power_of_two, power_of_two_within
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.resample import Walk, compute_strip
from mixr.schedules.common.space import Candidate, varied
from mixr.schedules.common.taps import Filter, contents, mix
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Blocks, Span, sweep
from mixr.schedules.cpu.map_reduce import TASK_ELEMENTS
from mixr.schedules.cpu.staging import Totals
from mixr.targets import Cpu

MOST_TAPS = 64


def resample(form: Resample, cpu: Cpu) -> Iterator[Candidate]:
    walk, lanes = Walk.of(form), cpu.vector_bytes // 4
    if _goes_by_lines(walk, lanes):
        return varied(
            partial(_by_lines, walk, cpu),
            lanes=(2 * lanes, lanes, 4 * lanes),
            strip=(walk.strip_length(1, 4 * cpu.threads, longest=n) for n in (128, 32, 512)),
        )
    most = min(power_of_two(volume(walk.inner[-1:])), max(1, 256 // walk.loads))
    return varied(
        partial(_by_strips, walk, cpu),
        lanes=(min(most, n) for n in (2 * lanes, lanes, lanes // 2)),
        strip=(walk.strip_length(1, wanted=1, longest=n) for n in (32, 8, 128)),
    )


def _by_strips(walk: Walk, cpu: Cpu, lanes: int, strip: int) -> Scheduled:
    core, last = Core(cpu), walk.inner[-1:]
    groups = [*(group for group in [walk.inner[:-1]] if group), last]
    inner, strips = Blocks.fit(groups, TASK_ELEMENTS // strip, lanes), ceil_div(walk.length, strip)
    count = volume(walk.outer) * strips * inner.count
    share = min(count, ceil_div(TASK_ELEMENTS, strip * inner.size))
    b, tasks = core.b, ceil_div(count, share)
    with b.parallel(tasks) as task:
        first = b.index(task * share)
        with b.between(first, (first + share).at_most(count)) as number:
            shape = [volume(walk.outer), strips, inner.count]
            outer, part, block = delinearize(b.variable(number, count), shape)
            point = Point().along(walk.outer, outer)
            with sweep(b, inner.box(block), {last: lanes}, point) as (_, here):
                compute_strip(core, walk, here, part * strip, strip)
    return Scheduled(b, tasks)


def _goes_by_lines(walk: Walk, lanes: int) -> bool:
    form = walk.form
    if len(walk.inner) != 1 or walk.inner[0] not in form.outputs or walk.inner[0].extent < lanes:
        return False
    along = form.outputs.index(walk.inner[0])
    taps, first = form.taps[along], contents(form.taps[along].first)
    near = (
        first is not None and -MOST_TAPS <= first.min() <= first.max() <= form.sources[along].extent
    )
    few = max(t.count for t in form.taps) <= MOST_TAPS and walk.loads <= MOST_TAPS * taps.count
    short = all(dtype_of(t.first.type) is i32 for t in form.taps)
    return near and few and short and walk.inner[0].extent * walk.length >= 256


def _by_lines(walk: Walk, cpu: Cpu, lanes: int, strip: int) -> Scheduled:
    lines = _Lines(walk, Core(cpu))
    shape = [volume(walk.outer), ceil_div(walk.length, strip)]
    with lines.b.parallel(math.prod(shape)) as task:
        outer, part = delinearize(task, shape)
        lines.strip(Point().along(walk.outer, outer), part * strip, strip, lanes)
    return Scheduled(lines.b, math.prod(shape))


class _Lines:
    def __init__(self, walk: Walk, core: Core):
        self.walk, self.form, self.core, self.b = walk, walk.form, core, core.b
        self.tables = Filter(core, self.form)
        self.along, self.dtype = self.form.outputs.index(walk.inner[0]), self.form.source.type
        self.lanes, self.first = (
            core.cpu.vector_bytes // 4,
            contents(self.form.taps[self.along].first),
        )
        self.taps, self.length = self.form.taps[self.along].count, walk.inner[0].extent
        source = self.form.sources[self.along].extent
        self.before = max(0, -int(self.first.min()))
        self.after = max(0, int(self.first.max()) + self.taps - source)
        self.margin = self.before + -self.before % self.lanes
        self.line = Totals(core, self.dtype, 0, self.margin + source + self.after + self.lanes)

    def strip(self, point: Point, start: Expr, count: int, lanes: int) -> None:
        b, form, i = self.b, self.form, self.walk.walked
        point = Point({**dict.fromkeys(form.outputs, ZERO), **point.at}, point.limits)
        slots = 1 if i is None else power_of_two(form.taps[i].count)
        ring = Totals(self.core, self.dtype, slots, self.length)
        if i is None:
            self._filter(point, ring, ZERO)
            return self._store(point, ring, [ZERO], [], lanes)

        def slot(line: Value) -> Expr:
            return b.variable(line & slots - 1, slots)

        taps, output = form.taps[i].count, form.outputs[i]
        # The lines in the ring are those below `unread`, unless the taps have gone backwards.
        unread = Cell(b.constant(i32, -(1 << 30)))
        stop = b.index(start + count, i32).at_most(output.extent)
        with b.between(b.index(start, i32), stop, 1, [unread]) as row:
            here = point.along([output], b.variable(row, output.extent))
            first = self.tables.first_tap(i, here)
            begin = (unread.value > first + taps).choose(first, first.at_least(unread.value))
            with b.between(begin, first + taps) as line:
                self._filter(self.tables.at_source(i, line, point), ring, slot(line))
            unread.value = first + taps
            self._store(
                here,
                ring,
                [slot(first + t) for t in range(taps)],
                self.tables.weights(i, here),
                lanes,
            )

    def _source(self, point: Point, axes: list[int]) -> Value:
        """Filtered along those resampled axes."""
        if not axes:
            return self.core.value(self.form.source, point)
        (i, *others), first = axes, self.tables.first_tap(axes[0], point)
        taps = (self.tables.at_source(i, first + t, point) for t in range(self.form.taps[i].count))
        values = [self._source(tap, others) for tap in taps]
        return mix(self.form.taps[i], values, self.tables.weights(i, point))

    def _filter(self, point: Point, ring: Totals, slot: Expr) -> None:
        b, line, source = self.b, self.line, (self.form.sources[self.along],)
        others = [i for i in range(len(self.form.taps)) if i not in (self.along, self.walk.walked)]
        length = volume(source)
        width = {source: min(2 * self.lanes, power_of_two_within(length))}
        with sweep(b, [Span(source, length)], width, point, [source]) as (at, here):
            line.store(ZERO, at[source] + self.margin, self._source(here, others))
        ends = (
            (self.margin - self.before, self.before, 0),
            (self.margin + length, self.after, length - 1),
        )
        for start, count, nearest in ends:
            if count:
                value = line.load(ZERO, ZERO + self.margin + nearest)
                with b.loop(count) as position:
                    line.store(ZERO, position + start, value)

        output, reach = self.walk.inner, self.margin + length + self.after - self.taps + 1
        with sweep(b, [Span(output, self.length)], {output: self.lanes}, point, [output]) as (
            at,
            here,
        ):
            first = self.tables.first_tap(self.along, here) + self.margin
            runs = np.lib.stride_tricks.sliding_window_view(self.first, self.lanes)
            if (runs - runs[:, :1] >= 0).all() and (runs - runs[:, :1] < self.lanes).all():
                # A vector's taps lie within one vector of the line, so a permutation finds them.
                (lane,) = first.axes
                start = Point({output[0]: here.at[output[0]] - lane.expr})
                base = self.tables.first_tap(self.along, start) + self.margin
                near = (
                    line.load(ZERO, b.variable(base, reach) + t + lane.expr)
                    for t in range(self.taps)
                )
                taps = [
                    b.result(simt.PermuteOp, self.dtype, first.axes, x, first - base) for x in near
                ]
            else:
                taps = [line.load(ZERO, b.variable(first, reach) + t) for t in range(self.taps)]
            weights = self.tables.weights(self.along, here)
            ring.store(slot, at[output], mix(self.form.taps[self.along], taps, weights))

    def _store(
        self, point: Point, ring: Totals, slots: list[Expr], weights: list[Value], lanes: int
    ) -> None:
        output, form, walked = self.walk.inner, self.form, self.walk.walked
        width = {output: min(lanes, power_of_two_within(self.length))}
        with sweep(self.b, [Span(output, self.length)], width, point, [output]) as (at, here):
            lines = [ring.load(slot, at[output]) for slot in slots]
            total = lines[0] if walked is None else mix(form.taps[walked], lines, weights)
            self.core.store(form.stores, here, {form.total: total})
