"""This schedule reduces down the columns of a matrix, and still reads its memory in order.

    parallel for each block of results:
        for each reduction, and each chunk of its terms:
            for each vector of the block:
                totals[vector] += the chunk's terms, combined in registers
        store the block

To follow one vector of columns all the way down would take a few cache lines from each page, which no
prefetcher foresees. A chunk of a wide matrix has only as many rows as the cache can stream at once.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.kernel_spec import MapReduce, measure_step, order_by_stride
from mixr.algebra.scalar import Reduce, Scalar
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, previous_power_of_two
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.traits import SHORT_ROW, find_main_reduction, never_exceeds
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import BlockGrid, Span, choose_block_size, merge_axes
from mixr.schedules.cpu.extreme_keys import KeyedCombiner
from mixr.schedules.cpu.loops import MAX_SERIAL_SUM, assume_below, clamp_below, loop_over_span
from mixr.schedules.cpu.scratch import ScratchVector
from mixr.targets import Cpu

MIN_BLOCK, MAX_BLOCK = 256, 2048
"""A block has so many adjacent results. A narrower one would make short streams."""
MAX_SHARING_ROWS = 8
"""A block has up to so many rows of results that read the same terms, as a small GEMM's do."""
STREAMS = 8
"""A chunk has so many terms if they are far apart."""
NARROW_CHUNK = 64
"""A chunk has so many terms if the results fit in a few vectors."""
CHAINS = 4
"""So many vectors are added side by side, since each sum waits for the one before."""


def reduces_down_columns(spec: MapReduce) -> bool:
    """Tell whether a long reduction's terms lie apart, while those of neighbouring results adjoin."""
    if not spec.rows or not scalar.find_reductions(spec.roots):
        return False
    node, last = find_main_reduction(spec), spec.rows[-1]
    loads = scalar.find_loads([node.body])
    if never_exceeds(num_points(node.axes), SHORT_ROW) or any(load.predicate for load in loads):
        return False
    steps = [measure_step(load.offset, last) for load in loads]
    return max(steps, default=0) == 1 and all(
        measure_step(load.offset, axis) != 1
        for load, step in zip(loads, steps)
        for axis in node.axes
        if step
    )


def build_column_reduction(spec: MapReduce, cpu: Cpu, vector_width: int) -> ScheduledKernel:
    *outer, inner = merge_axes(spec.rows, spec.indices)
    width = min(vector_width, previous_power_of_two(hint(num_points(inner))))
    if sizes.is_symbolic(num_points(inner)):
        width = max(width, count_lanes(cpu))
    heights = [1] * len(outer)
    offsets = [load.offset for load in scalar.find_loads([find_main_reduction(spec).body])]
    if outer and any(inner[-1] in x.vars and x.vars.isdisjoint(outer[-1]) for x in offsets):
        heights[-1] = choose_block_size(num_points(outer[-1]), MAX_SHARING_ROWS)
    share = ceil_div(hint(num_points(spec.rows)), cpu.threads)
    limit = min(max(share, MIN_BLOCK), MAX_BLOCK)
    grid = BlockGrid(
        (*outer, inner), (*heights, choose_block_size(num_points(inner), limit, width))
    )
    evaluator = CpuEvaluator(cpu)
    with evaluator.b.parallel(grid.count) as task:
        _ColumnBlock(evaluator, spec, grid.locate_box(task), width).compute()
    return ScheduledKernel(evaluator.b, grid.count)


class _ColumnBlock:
    """This class emits the passes over one block. Each vector of it has a slot in scratch memory."""

    def __init__(self, evaluator: CpuEvaluator, spec: MapReduce, box: Sequence[Span], width: int):
        self.evaluator, self.b, self.spec, self.box = evaluator, evaluator.b, spec, box
        self.lane = RegisterAxis("z", width)
        self.slots = math.prod(span.size for span in box)
        is_narrow = hint(box[-1].extent) <= NARROW_CHUNK
        self.chunk = NARROW_CHUNK if is_narrow else STREAMS
        self.unroll = ceil_div(CHAINS, ceil_div(width, count_lanes(evaluator.cpu)))
        self.totals: dict[Reduce, ScratchVector] = {}

    def compute(self) -> None:
        for node in scalar.find_reductions(self.spec.roots):
            self.totals[node] = self._reduce(node)
        columns = self.spec.columns

        def store(first: Expr, count: int) -> None:
            with self._loop_over_vectors() as (slot, point):
                given = self._load_totals(slot)
                with self.b.loop(count) as i:
                    self.evaluator.store(self.spec.stores, point.along(columns, first + i), given)

        chunks, rest = divmod(num_points(columns), self.chunk)
        if chunks != 0:
            with self.b.loop(chunks) as chunk:
                store(chunk * self.chunk, self.chunk)
        if rest != 0:
            store(ZERO + chunks * self.chunk, rest)

    def _reduce(self, node: Reduce) -> ScratchVector:
        """Emit the pass for one reduction, and return its results as the combiner encodes them."""
        b, combiner = self.b, KeyedCombiner.choose(node, self.evaluator.cpu)
        axes, combine = order_by_stride(node.axes, node.body), partial(b.apply, combiner.name)

        def add_chunk(totals: ScratchVector, first: Expr, count: int) -> None:
            unroll = math.gcd(self.unroll, sizes.find_multiple(count))
            with self._loop_over_vectors() as (slot, point):
                given = self._load_totals(slot)
                acc = IterArg(b.constant(combiner.dtype, combiner.identity, [self.lane]))
                with b.loop(count // unroll, [acc]) as i:
                    places = [point.along(axes, first + i * unroll + j) for j in range(unroll)]
                    terms = [self.evaluator.evaluate(node.body, here, given) for here in places]
                    acc.value = combine(acc.value, reduce(combine, map(combiner.encode, terms)))
                totals.store(slot, combine(totals.load(slot), acc.value))

        totals = ScratchVector(self.evaluator, combiner.dtype, self.slots)
        self._reset(totals, combiner)
        chunks, rest = divmod(num_points(axes), self.chunk)
        if chunks != 0:
            most = find_upper_bound(chunks) or max(MAX_SERIAL_SUM, 64 * hint(chunks))
            with self._loop_to_reduce(chunks, most, combiner, totals) as (chunk, partial_totals):
                add_chunk(partial_totals, chunk * self.chunk, self.chunk)
        if rest != 0:
            add_chunk(totals, ZERO + chunks * self.chunk, rest)
        return totals

    @contextmanager
    def _loop_to_reduce(
        self, count: int, most: int, combiner: KeyedCombiner, totals: ScratchVector
    ) -> Iterator[tuple[Expr, ScratchVector]]:
        """Loop over [0, count), and yield where to add. A long float sum is a cascade of short ones.

        The cascade is deep enough for a count of `most`.
        """
        b, size = self.b, MAX_SERIAL_SUM // 2
        if combiner.name != "arith.addf" or most <= size:
            with b.loop(count) as i:
                yield i, totals
            return
        sums = ScratchVector(self.evaluator, combiner.dtype, self.slots)
        parts, most_parts = ceil_div(count, size), ceil_div(most, size)
        with self._loop_to_reduce(parts, most_parts, combiner, totals) as (part, earlier):
            self._reset(sums, combiner)
            span = Span((Var("i", count),), size, part * size)
            with loop_over_span(b, span) as i:
                yield assume_below(b, span.start + i, count), sums
            with self._loop_over_vectors() as (slot, _):
                earlier.store(slot, earlier.load(slot) + sums.load(slot))

    def _reset(self, totals: ScratchVector, combiner: KeyedCombiner) -> None:
        with self._loop_over_vectors() as (slot, _):
            totals.store(slot, self.b.constant(combiner.dtype, combiner.identity))

    def _load_totals(self, slot: Expr) -> dict[Scalar, Value]:
        """Load the results of the reductions that are done."""
        return {
            node: KeyedCombiner.choose(node, self.evaluator.cpu).decode(totals.load(slot))
            for node, totals in self.totals.items()
        }

    @contextmanager
    def _loop_over_vectors(self) -> Iterator[tuple[Expr, Point]]:
        """Yield each vector's slot and point. The last vector of a row is shifted back to end with it."""
        b, (*outer, inner), width = self.b, self.box, self.lane.extent
        slot, point = ZERO, Point()
        with ExitStack() as loops:
            for span in outer:
                i = loops.enter_context(loop_over_span(b, span))
                slot = slot * span.size + i
                point = point.along(span.group, assume_below(b, span.start + i, span.extent))
            first = loops.enter_context(loop_over_span(b, inner, width)) * width
            start = clamp_below(b, inner.start + first, sizes.maximum(inner.extent - width, 0) + 1)
            slot = slot * inner.size + first + self.lane.expr
            yield slot, point.along(inner.group, start + self.lane.expr)
