"""These CPU schedules select the top k of each row, or sort it.

If k is small and the rows are many, each SIMD lane has a row, and a bitonic network selects from it.
Otherwise a task sorts one row at a time, by a merge sort in scratch memory whose step merges two
vectors of keys. If k is a small share of the row, it sorts only a buffer of the elements that beat
the k-th best so far, each time that buffer fills. Most vectors then cost one comparison.

If the rows are few and long, tasks take parts of them, and further launches merge their runs. A row
of symbolic length is filtered, or else sorted in as many parts as the scratch memory makes necessary.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, delinearize, num_points, simplify_predicate
from mixr.algebra.kernel_spec import TopK
from mixr.algebra.sizes import is_symbolic, minimum
from mixr.schedules.builder import (
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    round_up,
)
from mixr.schedules.common.bitonic import BitonicNetwork
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.merge_path import SortedRuns, merge_runs
from mixr.schedules.common.merge_ranks import count_bits, merge_by_rank
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.sort_keys import (
    CarriedKeys,
    KeyArray,
    KeyFormat,
    Keys,
    bound_count,
    key_axis,
)
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import is_strided
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import TASK_ELEMENTS, count_blocks
from mixr.schedules.cpu.loops import loop_in_steps
from mixr.targets import Cpu

MAX_K_IN_LANES, MAX_LENGTH_IN_LANES = 16, 512
SCANNED = 16
"""The filter tests so many elements at once."""
MIN_SORTED_PART, MIN_FILTERED_PART = 1 << 14, 1 << 17
"""A part of a row has at least so many elements, to pay for a further launch."""
MERGED_AT_ONCE = 32
MAX_SMALL_K = 256
"""A symbolic k with at most this bound is filtered for, whatever the length."""


def list_candidates(spec: TopK, cpu: Cpu) -> Iterator[Candidate]:
    rows, lanes = hint(num_points(spec.rows)), count_lanes(cpu, KeyFormat.of(spec).types[0])
    length, most = hint(spec.length), bound_count(spec)
    if most is None or (
        is_symbolic(spec.length)
        and is_symbolic(spec.count)
        and most > max(MAX_SMALL_K, length // 2)
    ):
        knobs = {"row_per_lane": 0, "vector_width": 2 * lanes, "row_parts": 1}
        return iter([Candidate(knobs, partial(_build_open_sort, spec, cpu, 2 * lanes))])
    shortest = MIN_FILTERED_PART if 64 * most < length else MIN_SORTED_PART
    parts = max(1, min(cpu.threads // rows, length // shortest))
    found = [
        Candidate(
            {"row_per_lane": 0, "vector_width": width, "row_parts": count},
            partial(_build_by_merging, spec, cpu, most, width, count),
        )
        for count in dict.fromkeys((parts, 1, min(3, ceil_div(length, 64))))
        for width in (2 * lanes, lanes, 4 * lanes)
        if width <= MERGED_AT_ONCE
    ]
    if most <= MAX_K_IN_LANES and rows >= lanes:
        knobs = {"row_per_lane": 1, "vector_width": lanes, "row_parts": 1}
        in_lanes = Candidate(knobs, partial(_build_row_per_lane, spec, cpu, most, lanes))
        is_short = length <= MAX_LENGTH_IN_LANES
        is_best = is_short or is_strided(spec.source, spec.rows, spec.candidates)
        found.insert(0 if is_best else 1, in_lanes)
    return iter(found)


@contextmanager
def _launch_map(
    launches: Launches, cpu: Cpu, elements: int, shape: tuple[int, ...]
) -> Iterator[tuple[CpuEvaluator, tuple[Expr, ...]]]:
    """Add a launch whose body runs for each position in a shape, and handles so many elements."""
    evaluator, count = CpuEvaluator(cpu), math.prod(shape)
    b, per_task = evaluator.b, max(1, TASK_ELEMENTS // 4 // hint(elements))
    with b.parallel(ceil_div(count, per_task)) as task:
        first = b.index(task * per_task)
        with b.for_range(first, (first + per_task).min(count)) as i:
            yield evaluator, delinearize(b.bind_variable(i, count), shape)
    launches.add(ScheduledKernel(b, ceil_div(count, per_task)))


def _build_row_per_lane(spec: TopK, cpu: Cpu, most: int, vector_width: int) -> ScheduledKernel:
    launches, format, lane = Launches(), KeyFormat.of(spec), RegisterAxis("z", vector_width)
    rows, count = num_points(spec.rows), next_power_of_two(most)
    size = max(count, min(8, next_power_of_two(hint(spec.length))))
    shape = (ceil_div(rows, vector_width),)
    with _launch_map(launches, cpu, vector_width * spec.length, shape) as (evaluator, (vector,)):
        b, row = evaluator.b, Point().along(spec.rows, vector * vector_width + lane.expr)

        def read(chunk: Expr) -> Keys:
            return format.read(evaluator, row, chunk * size + key_axis(size).expr, size)

        padding = format.make_padding(b, size, (lane,))
        best = BitonicNetwork(b).select(read, ceil_div(spec.length, size), count, padding)
        format.store_results(evaluator, row, key_axis(most).expr, best.pick(range(most)))
    return launches.finish_with_first_as_main()


def _build_by_merging(
    spec: TopK, cpu: Cpu, most: int, vector_width: int, parts: int
) -> ScheduledKernel:
    launches, format, own = Launches(), KeyFormat.of(spec), key_axis(vector_width).expr
    unit = MERGED_AT_ONCE if parts > 1 else vector_width
    length = round_up(ceil_div(spec.length, parts), unit)
    run = round_up(most, unit)
    if not is_symbolic(length):
        parts, run = ceil_div(spec.length, length), min(length, run)
    runs = SortedRuns.allocate(launches, format, run, parts * run, unit) if parts > 1 else None

    shape = num_points(spec.rows), parts
    with _launch_map(launches, cpu, length, shape) as (evaluator, (number, part)):
        row = Point().along(spec.rows, number)
        sorter = _MergeSorter(evaluator, format, vector_width, length, run, most)
        sorter.select(row, part * length)
        with evaluator.b.loop(run // vector_width) as i:
            place = i * vector_width + own
            keys = sorter.scratch.load(place, vector_width)
            if runs:
                runs.bind(evaluator).store(keys, number * runs.total + part * run + place)
            else:
                format.store_results(evaluator, row, place, keys)
    if runs:
        merge_runs(launches, partial(_launch_map, launches, cpu, unit), format, runs, unit)
    return launches.finish_with_first_as_main()


def _build_open_sort(spec: TopK, cpu: Cpu, vector_width: int) -> ScheduledKernel:
    """Sort a row of symbolic length, in parts that fit in scratch memory."""
    launches, format, own = Launches(), KeyFormat.of(spec), key_axis(vector_width).expr
    run = round_up(
        min(find_upper_bound(spec.length) or MIN_SORTED_PART, MIN_SORTED_PART), vector_width
    )
    length, parts = (
        round_up(minimum(spec.length, run), vector_width),
        count_blocks(spec.length, run),
    )
    total = round_up(spec.length, vector_width)
    runs = SortedRuns.allocate(launches, format, run, total) if parts != 1 else None
    with _launch_map(launches, cpu, length, (num_points(spec.rows), parts)) as (
        evaluator,
        (number, part),
    ):
        row = Point().along(spec.rows, number)
        sorter = _MergeSorter(evaluator, format, vector_width, length, run, count=None)
        sorter.select(row, part * run)
        with evaluator.b.loop(length // vector_width) as i:
            keys, place = (
                sorter.scratch.load(i * vector_width + own, vector_width),
                part * run + i * vector_width + own,
            )
            if runs:
                exists = simplify_predicate([RangeCheck(place, total)])
                runs.bind(evaluator).store(keys, number * total + place, exists)
            else:
                format.store_results(evaluator, row, place, keys)
    if runs:
        merge_by_rank(launches, partial(_launch_map, launches, cpu, 1), format, runs, at_once=1)
    return launches.finish_with_first_as_main()


class _MergeSorter:
    """A sorter leaves the best `wanted` of `length` keys at the start of its scratch, in order.

    Both are multiples of `width`, which is how many keys it merges at once. It may filter for the best
    `count`. Without a count, it sorts all keys, which are then no more than `wanted`.
    """

    def __init__(
        self,
        evaluator: CpuEvaluator,
        format: KeyFormat,
        width: int,
        length: int,
        wanted: int,
        count: int | None,
    ):
        self.evaluator, self.b, self.format = evaluator, evaluator.b, format
        self.width, self.length, self.wanted, self.count = width, length, wanted, count or 0
        self.network = BitonicNetwork(self.b)
        buffered = round_up(max(2 * self.count, wanted) + SCANNED, width)
        self.filters = count is not None and (is_symbolic(length) or 3 * buffered < length)
        self.size = buffered if self.filters else length
        """A sort takes so many keys."""
        self.side = (wanted if is_symbolic(self.size) else self.size) + width
        """The scratch has two sides this far apart, and each pass merges from one into the other."""
        self.scratch = self._allocate(2 * self.side)

    def _allocate(self, count: int) -> KeyArray:
        buffers = (self.b.allocate_scratch(dtype, count) for dtype in self.format.types)
        return KeyArray(self.evaluator.memory, tuple(buffers))

    def _locate(self, first: Value, count: int = 1) -> Expr:
        return self.b.bind_variable(first, 2 * self.side) + key_axis(count).expr

    def select(self, row: Point, start: Expr) -> None:
        """Select from the part of a row that begins at `start`."""
        if self.filters:
            self._filter(row, start)
        else:
            self._sort(lambda i: self.format.read(self.evaluator, row, start + i, self.width))

    def _filter(self, row: Point, start: Expr) -> None:
        b, format, spec, own = self.b, self.format, self.format.spec, key_axis(SCANNED)
        steps, pending = ceil_div(self.length, SCANNED), self._allocate(SCANNED)
        count, limit = IterArg(b.index(ZERO)), CarriedKeys(format.make_padding(b))
        with b.loop(steps, [count, *limit.state]) as step:
            position = start + step * SCANNED + own.expr
            value = self.evaluator.evaluate(spec.source, row.along(spec.candidates, position))
            may_beat = format.unpack_rank(limit.keys) >= format.rank(value)
            is_last = b.index(step).equals(steps - 1)
            with b.if_then(may_beat.reduce("arith.ori", [own]) | is_last, [count, *limit.state]):
                pending.store(format.read(self.evaluator, row, position, SCANNED), own.expr)
                for i in range(SCANNED):  # Each is written, and the next overwrites one that loses.
                    key = pending.load(ZERO + i)
                    self.scratch.store(key, self._locate(count.value))
                    count.value += (key < limit.keys).to(count.value.dtype)
                is_full = count.value > self.size - SCANNED
                with b.if_then(is_full | is_last, [count, *limit.state]):
                    self._sort(partial(self._read_buffered, count.value))
                    count.value = b.index(ZERO + self.count)
                    limit.keys = self.scratch.load(ZERO + (self.count - 1))

    def _read_buffered(self, count: Value, i: Expr) -> Keys:
        padding = self.format.make_padding(self.b, self.width)
        return self.scratch.load(i, self.width).replace_if(self.b.index(i) >= count, padding)

    def _sort(self, read: Callable[[Expr], Keys]) -> None:
        """Sort runs in registers, and then merge them in passes, the last of which writes side 0."""
        b, width = self.b, self.width
        passes = count_bits(b, self.size // width - 1)
        with b.loop(self.size // width) as i:
            place = i * width + key_axis(width).expr
            self.scratch.store(
                self.network.sort(read(place), width), place + passes % 2 * self.side
            )
        if passes == ZERO:
            return
        count = b.index(passes) if passes.terms else passes.constant
        with loop_in_steps(b, count, passes.bounds[1]) as number:
            source, destination = (b.index((passes + n - number) % 2 * self.side) for n in (0, 1))
            pair_bits = b.index(number + width.bit_length())
            run = b.index(ZERO + width) << b.index(number)
            pairs = (run * 2 + (self.size - 1)) >> pair_bits
            with b.for_range(b.index(ZERO), pairs) as pair:
                first = pair << pair_bits
                middle = (first + run).min(self.size)
                end = (middle + run).min(self.size)
                self._merge(source + first, source + middle, source + end, destination + first)

    def _merge(self, first: Value, middle: Value, end: Value, destination: Value) -> None:
        """Each step takes a vector from the run with the lesser head, and puts out the lesser half."""
        b, width, scratch = self.b, self.width, self.scratch
        left_end, right_end = middle.min(first + self.wanted), end.min(middle + self.wanted)
        left, right = IterArg(first + width), IterArg(middle)
        held = CarriedKeys(scratch.load(self._locate(first, width), width))
        stop = destination + (end - first).min(self.wanted)
        with b.for_range(destination, stop, width, [left, right, *held.state]) as out:
            left_head, right_head = (scratch.load(self._locate(x.value)) for x in (left, right))
            has_left, right_is_done = left.value < left_end, right.value >= right_end
            takes_left = has_left & (right_is_done | (left_head < right_head))
            taken = takes_left.select(left.value, right.value)
            fresh = scratch.load(self._locate(taken, width), width)
            fresh = fresh.replace_if(
                right_is_done & (has_left ^ 1), self.format.make_padding(b, width)
            )
            least, held.keys = self.network.merge(held.keys, fresh)
            scratch.store(least, self._locate(out, width))
            step = takes_left.to(taken.dtype) * width
            left.value, right.value = left.value + step, right.value + (width - step)
