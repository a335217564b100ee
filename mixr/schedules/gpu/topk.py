"""This GPU schedule selects the top k of each row, or sorts it, by bitonic networks.

Some threads share a row, from one for a router's few experts to a whole block. They go through it in
chunks, and keep the best k so far in their registers. Two things extend that:

- If k is a small share of the row, the best k elements lie in the k groups of adjacent elements
  whose own best are best. So the network ranks groups, and then the elements of just those.
- A long row is cut into parts, each of which leaves a sorted run in the workspace. One more launch
  selects from short runs. Long ones are merged in pairs, which sorts a row of any length. A symbolic
  number of runs is merged by rank.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, RangeCheck, num_points, simplify_predicate
from mixr.algebra.kernel_spec import TopK
from mixr.algebra.sizes import find_multiple, is_symbolic
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.bitonic import BitonicNetwork
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.merge_path import SortedRuns, merge_runs
from mixr.schedules.common.merge_ranks import merge_by_rank
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.sort_keys import KeyFormat, Keys, bound_count, key_axis
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import is_strided
from mixr.schedules.gpu.common.row_threads import THREADS_TO_FILL, RowThreads, launch_map
from mixr.schedules.gpu.common.streaming import VECTOR_BYTES, list_pdl_choices
from mixr.targets import Gpu

MAX_THREADS = 512
MAX_CHUNK = 4096
"""A block holds at most so many keys, which its shared memory must have room to exchange."""
MAX_SELECTED_RUN = 256
"""The parts' runs are merged in pairs if they are longer than this."""
MAX_GROUPED_K = 1024
MAX_GROUP_BYTES = 64
INTERLEAVED_ROWS = 16
"""So many neighbouring threads take neighbouring rows, if those are adjacent in memory."""
MERGED_PER_THREAD = 8
SEARCHED_AT_ONCE = 4


@dataclass(frozen=True)
class TopKTiling:
    """The fields are the schedule's knobs."""

    threads_per_row: int
    keys_per_thread: int
    group_size: int
    row_parts: int
    pdl: int

    @property
    def chunk(self) -> int:
        return self.threads_per_row * self.keys_per_thread


def list_candidates(spec: TopK, gpu: Gpu) -> Iterator[Candidate]:
    def build(tiling: TopKTiling) -> ScheduledKernel:
        add_launches(launches := Launches(), spec, gpu, tiling)
        return launches.finish_with_first_as_main()

    default = choose_tiling(spec, gpu)
    tilings = [default, *(replace(default, pdl=int(pdl)) for pdl in list_pdl_choices(gpu))]
    for group_size in dict.fromkeys((default.group_size, 1, 8, 16)):
        tilings += [choose_tiling(spec, gpu, group_size, keys) for keys in (None, 4, 8, 16)]
        tilings += [choose_tiling(spec, gpu, group_size, None, n) for n in (1, 32, 128, 512)]
    for parts in 1, 2 * default.row_parts:
        tilings.append(choose_tiling(spec, gpu, default.group_size, parts=parts))
    return (Candidate(asdict(each), partial(build, each)) for each in dict.fromkeys(tilings))


def choose_tiling(
    spec: TopK,
    gpu: Gpu,
    group_size: int | None = None,
    keys: int | None = None,
    threads: int | None = None,
    parts: int | None = None,
) -> TopKTiling:
    """Return a tiling that works, as near as can be to the values that are given."""
    count = bound_count(spec) or max(hint(spec.length), MAX_CHUNK // 2)
    run, rows, length = (
        next_power_of_two(count),
        hint(num_points(spec.rows)),
        max(hint(spec.length), count),
    )
    if group_size is None:
        balanced = previous_power_of_two(math.isqrt(length // count))
        group_size = min(balanced, 16, MAX_GROUP_BYTES // spec.source.type.bytes)
        if run <= 2 or group_size < 8:
            group_size = 1
    if run > MAX_GROUPED_K or length < 2 * group_size * count:
        group_size = 1
    items = ceil_div(length, group_size)

    if group_size > 1:
        keys = min(keys or 4, 8)
    elif keys is None:
        is_long = run >= MAX_CHUNK // 2 and KeyFormat.of(spec).bytes <= 8
        keys = 16 if items <= 16 or is_long else 8
    keys = min(keys, next_power_of_two(items))

    stride = _count_interleaved_rows(spec)
    to_fill = ceil_div(gpu.multiprocessors * THREADS_TO_FILL, rows)
    most = min(MAX_THREADS, MAX_CHUNK // keys, next_power_of_two(ceil_div(items, keys)))
    if threads is None:
        threads = next_power_of_two(to_fill if stride > 1 else max(to_fill, 8))
        is_split = items > 4 * most * keys and to_fill > most
        threads = min(threads, (MAX_THREADS // 2 if is_split else MAX_THREADS) // stride)
    threads = min(max(threads, run // keys), most)

    chunks = ceil_div(items, threads * keys)
    if run > threads * keys:
        parts = chunks
    elif parts is None:
        parts = ceil_div(to_fill, threads) if chunks > 4 else 1
        if run <= MAX_SELECTED_RUN:  # Neither launch should be much the longer.
            parts = min(parts, math.isqrt(items // run))
    parts = ceil_div(chunks, ceil_div(chunks, max(parts, 1)))
    if parts > 1 and run > MAX_SELECTED_RUN and group_size > 1:
        # Merges cannot follow groups, so this is a choice between less work and more blocks.
        grouped = items + count * group_size
        if grouped > rows * length // gpu.multiprocessors + 2 * MAX_CHUNK:
            return choose_tiling(spec, gpu, 1)
        parts = 1
    return TopKTiling(threads, keys, group_size, parts, int(gpu.has_pdl))


def _count_interleaved_rows(spec: TopK) -> int:
    if not is_strided(spec.source, spec.rows, spec.candidates):
        return 1
    return min(INTERLEAVED_ROWS, next_power_of_two(hint(num_points(spec.rows))))


def add_launches(launches: Launches, spec: TopK, gpu: Gpu, tiling: TopKTiling) -> None:
    count = bound_count(spec)
    run = min(next_power_of_two(count or tiling.chunk), tiling.chunk)
    sorts_chunks = is_symbolic(spec.length) and (count is None or count > run)
    if sorts_chunks:
        tiling = replace(tiling, row_parts=ceil_div(spec.length, tiling.chunk))
    stride = min(
        _count_interleaved_rows(spec),
        MAX_THREADS // tiling.threads_per_row,
        MAX_CHUNK // tiling.chunk,
    )
    first = _Selection(spec, gpu, tiling, stride)
    best = first.select_from_source(run)
    if tiling.row_parts == 1:
        first.store_results(best)
        launches.add(first.threads.finish())
        return

    size = min(run, MERGED_PER_THREAD)
    runs = SortedRuns.allocate(launches, first.ranked, run, tiling.row_parts * run, size)
    first.store_run(best, runs)
    launches.add(first.threads.finish())
    launch = partial(launch_map, launches, tiling.pdl)
    if sorts_chunks:
        merge_by_rank(launches, launch, first.ranked, runs, SEARCHED_AT_ONCE)
        return
    if run > MAX_SELECTED_RUN:
        merge_runs(launches, launch, first.ranked, runs, size)
        return
    refined = (count or run) * tiling.group_size
    threads = min(MAX_THREADS, next_power_of_two(ceil_div(max(runs.total, refined), 4)))
    last = _Selection(
        spec, gpu, replace(tiling, threads_per_row=threads, keys_per_thread=4, row_parts=1)
    )
    last.store_results(last.select_from_runs(runs))
    launches.add(last.threads.finish())


class _Selection:
    """This class emits one launch in which threads select from a row, or from a part of one."""

    def __init__(self, spec: TopK, gpu: Gpu, tiling: TopKTiling, stride: int = 1):
        self.spec, self.tiling, self.size = spec, tiling, tiling.keys_per_thread
        rows, threads = num_points(spec.rows), tiling.threads_per_row
        self.threads = RowThreads(
            gpu, tiling.pdl, rows, tiling.row_parts, threads, stride, self.size
        )
        self.b, self.evaluator = self.threads.b, self.threads.evaluator
        self.row = Point().along(spec.rows, self.threads.row)
        self.format = self.ranked = KeyFormat.of(spec)
        """The network first ranks keys of the second format, which are of groups if there are any."""
        if tiling.group_size > 1:
            self.ranked = KeyFormat(spec, ceil_div(spec.length, tiling.group_size), False)

    def _select(
        self, format: KeyFormat, read: Callable[[Expr], Keys], length: int, count: int, width: int
    ) -> Keys:
        """Select from `length` keys, which `read` gives by their numbers, in vectors of `width`."""
        own, threads = key_axis(self.size).expr, self.threads

        def read_chunk(chunk: Expr) -> Keys:
            vector = own // width * threads.size + threads.member
            return read(chunk * self.tiling.chunk + vector * width + own % width)

        chunks, padding = (
            ceil_div(length, self.tiling.chunk),
            format.make_padding(self.b, self.size),
        )
        return BitonicNetwork(self.b, threads).select(read_chunk, chunks, count, padding)

    def _number(self, best: Keys) -> Expr:
        """Return each key's place in the order. Copies have places past the end."""
        return self.threads.member * best.size + key_axis(best.size).expr

    def select_from_source(self, count: int) -> Keys:
        tiling = self.tiling
        length = tiling.chunk
        if not is_symbolic(tiling.row_parts):
            length *= ceil_div(self.ranked.length, tiling.row_parts * tiling.chunk)
        start = self.threads.part * length
        if tiling.group_size > 1:
            return self._select(
                self.ranked, lambda i: self._read_groups(start + i), length, count, 1
            )

        def read(i: Expr) -> Keys:
            return self.format.read(self.evaluator, self.row, start + i, self.size)

        full = VECTOR_BYTES // self.spec.source.type.bytes
        width = min(self.size, math.gcd(find_multiple(self.spec.length), full))
        return self._select(self.format, read, length, count, width)

    def _read_groups(self, group: Expr) -> Keys:
        """A group's key has the rank of its best element, and the group's own number."""
        spec, format, within = self.spec, self.ranked, RegisterAxis("g", self.tiling.group_size)
        position = group * within.extent + within.expr
        point = self.row.along(spec.candidates, position)
        rank = format.rank(self.evaluator.evaluate(spec.source, point))
        if spec.length % within.extent != 0:
            exists = self.b.test_predicate((RangeCheck(position, spec.length),))
            rank = exists.select(rank, 2 ** (format.rank_bits - 1) - 1)
        keys = Keys.of(format.pack(rank.reduce("arith.minsi", [within]), group), self.size)
        return format.pad(keys, simplify_predicate([RangeCheck(group, format.length)]))

    def store_run(self, best: Keys, runs: SortedRuns) -> None:
        threads, place = self.threads, self._number(best)
        exists = simplify_predicate([RangeCheck(place, runs.run), *self.row.in_bounds])
        start = threads.row * runs.total + threads.part * runs.run
        runs.bind(self.evaluator).store(best, start + place, exists)

    def select_from_runs(self, runs: SortedRuns) -> Keys:
        def read(i: Expr) -> Keys:
            exists = simplify_predicate([RangeCheck(i, runs.total), *self.row.in_bounds])
            keys = runs.bind(self.evaluator).load(
                self.threads.row * runs.total + i, self.size, exists
            )
            return self.ranked.pad(keys, exists)

        return self._select(self.ranked, read, runs.total, runs.run, self.size)

    def store_results(self, best: Keys) -> None:
        if self.tiling.group_size > 1:
            best = self._select_from_groups(best)
        self.format.store_results(self.evaluator, self.row, self._number(best), best)

    def _select_from_groups(self, groups: Keys) -> Keys:
        """Select from the elements of the best k groups, whose numbers pass through shared memory."""
        b, memory, threads = self.b, self.evaluator.memory, self.threads
        count, group_size = bound_count(self.spec), self.tiling.group_size
        assert count is not None
        # A symbolic row may have fewer than k groups. The missing ones then lie past its end.
        last = self.ranked.length - (0 if is_symbolic(self.spec.length) else 1)
        numbers = self.ranked.unpack_position(groups).min(last)
        chosen = b.allocate_scratch(numbers.dtype, threads.rows_per_block * count)
        start, place = threads.row_in_block * count, self._number(groups)
        memory.store(numbers, chosen, start + place, simplify_predicate([RangeCheck(place, count)]))
        b.barrier(threads.threads)

        def read(i: Expr) -> Keys:
            exists = simplify_predicate([RangeCheck(i // group_size, count)])
            group = b.bind_variable(memory.load(chosen, start + i // group_size, exists), last + 1)
            position = group * group_size + i % group_size
            return self.format.pad(
                self.format.read(self.evaluator, self.row, position, self.size), exists
            )

        return self._select(
            self.format, read, count * group_size, next_power_of_two(count), self.size
        )
