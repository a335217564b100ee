"""This GPU schedule reduces long contiguous rows, as in a softmax or a layer norm.

Several neighbouring threads share each row. They combine their partial results by warp shuffles, then
through shared memory, and for the longest rows across the blocks of a cluster. Rows that are
interleaved in memory are in `column_reduction.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import MapReduce, find_main_load
from mixr.algebra.reductions import canonicalize_reductions
from mixr.algebra.sizes import find_multiple
from mixr.dtypes import i1
from mixr.schedules.builder import ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import (
    RowPartition,
    branch_on_length,
    compute_rows,
    load_for_stores,
)
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    count_passes,
    has_symbolic_length,
    list_row_lengths,
    measure_held_row,
    measure_longest_row,
)
from mixr.schedules.gpu.common.all_reduce import BlockAllReduce
from mixr.schedules.gpu.common.streaming import (
    LARGE_BLOCK,
    MAX_THREADS,
    MIN_THREADS,
    THREADS_PER_MULTIPROCESSOR,
    UNROLL,
    USUAL_THREADS,
    begin_kernel,
    find_full_vector_width,
    list_pdl_choices,
)
from mixr.targets import Gpu

MIN_VECTORS_TO_PEEL = 4
"""A row of symbolic length is peeled if it typically has so many vectors."""


@dataclass(frozen=True)
class RowTiling:
    """A row has `threads_per_row` neighbouring threads in each block of a cluster."""

    spec: MapReduce
    gpu: Gpu
    vector_width: int
    row_start: Expr | None
    """This is where a row begins, if its vectors go between unaligned ends."""
    threads_per_row: int
    cluster_size: int
    unroll: int

    @property
    def rows_per_block(self) -> int:
        return max(1, MIN_THREADS // self.threads_per_row) if self.cluster_size == 1 else 1

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_block

    @property
    def blocks(self) -> int:
        return ceil_div(num_points(self.spec.rows), self.rows_per_block) * self.cluster_size

    @property
    def step(self) -> int:
        """One iteration takes this many elements of a row."""
        return self.threads_per_row * self.cluster_size * self.unroll * self.vector_width


def choose_tiling(spec: MapReduce, gpu: Gpu) -> RowTiling:
    """Return the default tiling, which keeps a row in registers if it has several passes and fits."""
    full = min(8, find_full_vector_width(spec))
    width = math.gcd(full, *map(find_multiple, list_row_lengths(spec)[1:]))
    # If the rows allow only narrow vectors, full ones go between their unaligned ends.
    may_peel = True
    if has_symbolic_length(spec):
        may_peel = measure_longest_row(spec) >= MIN_VECTORS_TO_PEEL * full
        spec = _flatten_passes(spec) if may_peel and width * 4 <= full else spec
    row_start = _find_row_start(spec) if may_peel else None
    if row_start is not None and math.gcd(width, row_start.alignment) * 4 <= full:
        width = full
    else:
        row_start = None
    vectors = ceil_div(measure_held_row(spec), width)
    to_fill_chip = _count_to_fill_chip(spec, gpu)

    threads_per_row = next_power_of_two(
        max(ceil_div(vectors, UNROLL), min(to_fill_chip, vectors, LARGE_BLOCK))
    )
    if count_passes(spec) == 1 and to_fill_chip <= LARGE_BLOCK:
        threads_per_row = min(threads_per_row, LARGE_BLOCK)
    cluster_size, unroll = 1, UNROLL
    if threads_per_row > LARGE_BLOCK:
        threads_per_row, unroll = threads_per_row // 2, 2 * UNROLL
    if threads_per_row > LARGE_BLOCK:
        cluster_size = min(gpu.max_cluster, 2 * threads_per_row // LARGE_BLOCK)
        threads_per_row = min(threads_per_row // cluster_size, LARGE_BLOCK)
    if cluster_size == 1 and vectors >= LARGE_BLOCK * UNROLL:
        spare = min(gpu.max_cluster, gpu.multiprocessors // hint(num_points(spec.rows)))
        if spare > 1:  # With so few rows, one block for each would leave half of the chip idle.
            cluster_size = previous_power_of_two(min(spare, vectors // (USUAL_THREADS * UNROLL)))
            threads_per_row, unroll = USUAL_THREADS, 2 * UNROLL
    return RowTiling(spec, gpu, width, row_start, threads_per_row, cluster_size, unroll)


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    default = choose_tiling(spec, gpu)
    vectors = ceil_div(measure_longest_row(spec), default.vector_width)
    thread_counts = [n for n in (32, 64, 128, 256, 512, MAX_THREADS) if n < 2 * vectors]
    largest_cluster = min(gpu.max_cluster, max(1, vectors // 256))
    return enumerate_candidates(
        lambda pdl, **knobs: _build(replace(default, **knobs), pdl),
        threads_per_row=(default.threads_per_row, *thread_counts),
        cluster_size=(default.cluster_size, *(n for n in (1, 2, 4, 8) if n <= largest_cluster)),
        unroll=(default.unroll, 2, 4, 8),
        pdl=list_pdl_choices(gpu),
    )


def _build(t: RowTiling, pdl: int) -> ScheduledKernel:
    b, spec = begin_kernel(pdl), t.spec
    evaluator, thread, block = Evaluator(b), b.thread_id(t.threads), b.block_id(t.blocks)
    row = block // t.cluster_size * t.rows_per_block + thread // t.threads_per_row
    point = Point().along(spec.rows, row)
    rank_in_row = block % t.cluster_size * t.threads_per_row + thread % t.threads_per_row
    start = None if t.row_start is None else t.row_start.substitute(point.at)
    all_reduce = BlockAllReduce(
        evaluator, t.gpu, thread, t.threads, t.threads_per_row, 1, t.cluster_size
    )

    def compute(partition: RowPartition) -> None:
        if _count_to_fill_chip(spec, t.gpu) > 1:  # It is bound by latency.
            load_for_stores(evaluator, spec, point, partition)
        compute_rows(evaluator, spec, point, partition, all_reduce.combine)

    sharing = t.threads_per_row * t.cluster_size
    partition = RowPartition(t.vector_width, t.unroll, sharing, rank_in_row, start)
    branch_on_length(b, spec, partition, compute)
    if t.cluster_size > 1:  # A block's shared memory lasts only as long as the block.
        b.cluster_barrier(t.cluster_size, release=b.constant(i1, 0))
    return ScheduledKernel(b, t.blocks, t.threads)


def _count_to_fill_chip(spec: MapReduce, gpu: Gpu) -> int:
    """Return the threads that each row needs for the grid to fill the chip."""
    return ceil_div(gpu.multiprocessors * THREADS_PER_MULTIPROCESSOR, hint(num_points(spec.rows)))


def _flatten_passes(spec: MapReduce) -> MapReduce:
    """Return the kernel with one axis for its columns, and one for each contiguous reduction."""
    spec = canonicalize_reductions(spec)
    if len(spec.columns) < 2:
        return spec
    column = Var("column", num_points(spec.columns))
    return replace(spec.substitute(delinearize_onto(column.expr, spec.columns)), columns=(column,))


def _find_row_start(spec: MapReduce) -> Expr | None:
    """Return the offset at which a row begins, if each reduction is over one contiguous axis."""
    reductions = scalar.find_reductions(spec.roots)
    if len(spec.columns) > 1 or any(len(reduction.axes) > 1 for reduction in reductions):
        return None
    first = reductions[0]
    load = find_main_load(first.body)
    if not load or not first.axes or load.offset.stride(first.axes[0]) != 1:
        return None
    start = load.offset - first.axes[0].expr
    return start if start.vars <= set(spec.rows) else None
