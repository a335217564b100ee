"""A separable filter on a CPU.

Where the result's inner axis is resampled, a task makes whole lines. Each source line is copied
with its ends repeated, and filtered along its length into a ring. A result mixes lines of the ring.
Otherwise vectors run along an axis that is only kept, and go down strips as a GPU's threads do.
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
)
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.resample import Walk, compute_strip
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.taps import Filter, contents, mix
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Blocks, Span, sweep
from mixr.schedules.cpu.map_reduce import TASK_ELEMENTS
from mixr.schedules.cpu.staging import Totals
from mixr.targets import Cpu

MOST_TAPS = 64


def resample(spec: Resample, cpu: Cpu) -> Iterator[Candidate]:
    walk, lanes = Walk.of(spec), cpu.vector_bytes // 4
    if _goes_by_lines(walk, lanes):
        return enumerate_candidates(
            partial(_by_lines, walk, cpu),
            vector_width=(2 * lanes, lanes, 4 * lanes),
            tile_height=(walk.strip_length(1, 4 * cpu.threads, longest=n) for n in (128, 32, 512)),
        )
    most = min(next_power_of_two(num_points(walk.inner[-1:])), max(1, 256 // walk.loads))
    return enumerate_candidates(
        partial(_by_strips, walk, cpu),
        vector_width=(min(most, n) for n in (2 * lanes, lanes, lanes // 2)),
        tile_height=(walk.strip_length(1, wanted=1, longest=n) for n in (32, 8, 128)),
    )


def _by_strips(walk: Walk, cpu: Cpu, vector_width: int, tile_height: int) -> Scheduled:
    core, last = Core(cpu), walk.inner[-1:]
    groups = [*(group for group in [walk.inner[:-1]] if group), last]
    inner, strips = (
        Blocks.fit(groups, TASK_ELEMENTS // tile_height, vector_width),
        ceil_div(walk.length, tile_height),
    )
    count = num_points(walk.outer) * strips * inner.count
    share = min(count, ceil_div(TASK_ELEMENTS, tile_height * inner.size))
    b, tasks = core.b, ceil_div(count, share)
    with b.parallel(tasks) as task:
        first = b.index(task * share)
        with b.for_range(first, (first + share).min(count)) as number:
            shape = [num_points(walk.outer), strips, inner.count]
            outer, part, block = delinearize(b.bind_variable(number, count), shape)
            point = Point().along(walk.outer, outer)
            with sweep(b, inner.box(block), {last: vector_width}, point) as (_, here):
                compute_strip(core, walk, here, part * tile_height, tile_height)
    return Scheduled(b, tasks)


def _goes_by_lines(walk: Walk, lanes: int) -> bool:
    spec = walk.spec
    if len(walk.inner) != 1 or walk.inner[0] not in spec.outputs or walk.inner[0].extent < lanes:
        return False
    along = spec.outputs.index(walk.inner[0])
    taps, first = spec.taps[along], contents(spec.taps[along].first)
    near = (
        first is not None and -MOST_TAPS <= first.min() <= first.max() <= spec.sources[along].extent
    )
    few = max(t.count for t in spec.taps) <= MOST_TAPS and walk.loads <= MOST_TAPS * taps.count
    short = all(dtype_of(t.first.type) is i32 for t in spec.taps)
    return near and few and short and walk.inner[0].extent * walk.length >= 256


def _by_lines(walk: Walk, cpu: Cpu, vector_width: int, tile_height: int) -> Scheduled:
    lines = _Lines(walk, Core(cpu))
    shape = [num_points(walk.outer), ceil_div(walk.length, tile_height)]
    with lines.b.parallel(math.prod(shape)) as task:
        outer, part = delinearize(task, shape)
        lines.strip(Point().along(walk.outer, outer), part * tile_height, tile_height, vector_width)
    return Scheduled(lines.b, math.prod(shape))


class _Lines:
    def __init__(self, walk: Walk, core: Core):
        self.walk, self.spec, self.core, self.b = walk, walk.spec, core, core.b
        self.tables = Filter(core, self.spec)
        self.along, self.dtype = self.spec.outputs.index(walk.inner[0]), self.spec.source.type
        self.lanes, self.first = (
            core.cpu.vector_bytes // 4,
            contents(self.spec.taps[self.along].first),
        )
        self.taps, self.length = self.spec.taps[self.along].count, walk.inner[0].extent
        source = self.spec.sources[self.along].extent
        self.before = max(0, -int(self.first.min()))
        self.after = max(0, int(self.first.max()) + self.taps - source)
        self.margin = self.before + -self.before % self.lanes
        self.line = Totals(core, self.dtype, 0, self.margin + source + self.after + self.lanes)

    def strip(self, point: Point, start: Expr, count: int, lanes: int) -> None:
        b, spec, i = self.b, self.spec, self.walk.walked
        point = Point({**dict.fromkeys(spec.outputs, ZERO), **point.at}, point.limits)
        slots = 1 if i is None else next_power_of_two(spec.taps[i].count)
        ring = Totals(self.core, self.dtype, slots, self.length)
        if i is None:
            self._filter(point, ring, ZERO)
            return self._store(point, ring, [ZERO], [], lanes)

        def slot(line: Value) -> Expr:
            return b.bind_variable(line & slots - 1, slots)

        taps, output = spec.taps[i].count, spec.outputs[i]
        # The lines in the ring are those below `unread`, unless the taps have gone backwards.
        unread = IterArg(b.constant(i32, -(1 << 30)))
        stop = b.index(start + count, i32).min(output.extent)
        with b.for_range(b.index(start, i32), stop, 1, [unread]) as row:
            here = point.along([output], b.bind_variable(row, output.extent))
            first = self.tables.first_tap(i, here)
            begin = (unread.value > first + taps).select(first, first.max(unread.value))
            with b.for_range(begin, first + taps) as line:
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
            return self.core.value(self.spec.source, point)
        (i, *others), first = axes, self.tables.first_tap(axes[0], point)
        taps = (self.tables.at_source(i, first + t, point) for t in range(self.spec.taps[i].count))
        values = [self._source(tap, others) for tap in taps]
        return mix(self.spec.taps[i], values, self.tables.weights(i, point))

    def _filter(self, point: Point, ring: Totals, slot: Expr) -> None:
        b, line, source = self.b, self.line, (self.spec.sources[self.along],)
        others = [i for i in range(len(self.spec.taps)) if i not in (self.along, self.walk.walked)]
        length = num_points(source)
        width = {source: min(2 * self.lanes, previous_power_of_two(length))}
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
                    line.load(ZERO, b.bind_variable(base, reach) + t + lane.expr)
                    for t in range(self.taps)
                )
                taps = [b.permute(x, first - base) for x in near]
            else:
                taps = [
                    line.load(ZERO, b.bind_variable(first, reach) + t) for t in range(self.taps)
                ]
            weights = self.tables.weights(self.along, here)
            ring.store(slot, at[output], mix(self.spec.taps[self.along], taps, weights))

    def _store(
        self, point: Point, ring: Totals, slots: list[Expr], weights: list[Value], lanes: int
    ) -> None:
        output, spec, walked = self.walk.inner, self.spec, self.walk.walked
        width = {output: min(lanes, previous_power_of_two(self.length))}
        with sweep(self.b, [Span(output, self.length)], width, point, [output]) as (at, here):
            lines = [ring.load(slot, at[output]) for slot in slots]
            total = lines[0] if walked is None else mix(spec.taps[walked], lines, weights)
            self.core.store(spec.stores, here, {spec.acc: total})
