"""These GPU schedules reduce long rows, as in a softmax or a layer norm.

Several threads share each row. They combine their partial results by warp shuffles, then through
shared memory, and for the longest rows across the blocks of a cluster. Neighbouring threads always
read neighbouring memory: they take one row if it is contiguous, and else neighbouring rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points
from mixr.algebra.kernel_spec import MapReduce, find_main_load
from mixr.dtypes import i1
from mixr.schedules.builder import Address, RegisterAxis, Value, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows, load_for_stores
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import measure_longest_row, runs_along_rows
from mixr.schedules.gpu.common.streaming import (
    VECTOR_BYTES,
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
)
from mixr.targets import Gpu

MIN_THREADS, MAX_THREADS = 128, 1024
LARGE_BLOCK = 512
"""A multiprocessor holds too few larger blocks to overlap one's loads with another's arithmetic."""
THREADS_PER_MULTIPROCESSOR = 512
"""With this many, a grid fills the chip."""
UNROLL = 4


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    if runs_along_rows(spec):
        return _list_strided(spec, gpu)
    return _list_contiguous(spec, gpu)


# ---- Strided rows, as in a sum down the columns of a matrix


def _list_strided(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    rows, row_length = num_points(spec.rows), measure_longest_row(spec)
    chip_threads = gpu.multiprocessors * THREADS_PER_MULTIPROCESSOR
    widest = find_vector_width(spec, spec.rows, min(8, find_full_vector_width(spec)))
    width = widest if rows >= chip_threads else 1
    vectors_per_block = min(gpu.warp_size, next_power_of_two(rows // width))
    to_fill_chip = max(ceil_div(chip_threads, rows), chip_threads * width // rows)
    threads_per_row = min(
        MAX_THREADS // vectors_per_block, next_power_of_two(min(to_fill_chip, row_length // 8))
    )
    return enumerate_candidates(
        partial(_build_strided, spec, gpu),
        threads_per_row=(threads_per_row, *(n for n in (1, 4, 16, 32) if n <= row_length)),
        vector_width=(width, widest, 1),
        unroll=(UNROLL, 2, 8),
        pdl=list_pdl_choices(gpu),
    )


def _build_strided(
    spec: MapReduce, gpu: Gpu, threads_per_row: int, vector_width: int, unroll: int, pdl: int
) -> ScheduledKernel:
    """Neighbouring threads take neighbouring vectors of rows."""
    rows = num_points(spec.rows)
    vectors_per_block = min(gpu.warp_size, next_power_of_two(rows // vector_width))
    vectors_per_block = max(vectors_per_block, MIN_THREADS // threads_per_row)
    vectors_per_block = min(vectors_per_block, MAX_THREADS // threads_per_row)
    threads = threads_per_row * vectors_per_block
    blocks = ceil_div(rows, vectors_per_block * vector_width)

    b = begin_kernel(pdl)
    evaluator, thread = Evaluator(b), b.thread_id(threads)
    vector = b.block_id(blocks) * vectors_per_block + thread % vectors_per_block
    row = vector * vector_width + RegisterAxis("e0", vector_width).expr
    partition = RowPartition(1, unroll, threads_per_row, thread // vectors_per_block)
    all_reduce = _AllReduce(evaluator, gpu, thread, threads, threads_per_row, vectors_per_block)
    compute_rows(evaluator, spec, Point().along(spec.rows, row), partition, all_reduce.combine)
    return ScheduledKernel(b, blocks, threads)


# ---- Contiguous rows


def _list_contiguous(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    full = min(8, find_full_vector_width(spec))
    width = math.gcd(full, *(num_points(r.axes) for r in scalar.find_reductions(spec.roots)))
    # If the rows' length allows only narrow vectors, full ones go between their unaligned ends.
    row_start = _find_row_start(spec) if width * 4 <= full else None
    if row_start is not None:
        width = full
    vectors = ceil_div(measure_longest_row(spec), width)

    to_fill_chip = ceil_div(gpu.multiprocessors * THREADS_PER_MULTIPROCESSOR, num_points(spec.rows))
    threads_per_row = next_power_of_two(
        max(ceil_div(vectors, UNROLL), min(to_fill_chip, vectors, LARGE_BLOCK))
    )
    cluster_size, unroll = 1, UNROLL
    if threads_per_row > LARGE_BLOCK:
        threads_per_row, unroll = threads_per_row // 2, 2 * UNROLL
    if threads_per_row > LARGE_BLOCK:
        cluster_size = min(gpu.max_cluster, 2 * threads_per_row // LARGE_BLOCK)
        threads_per_row = min(threads_per_row // cluster_size, LARGE_BLOCK)

    thread_counts = [n for n in (32, 64, 128, 256, 512, MAX_THREADS) if n < 2 * vectors]
    largest_cluster = min(gpu.max_cluster, max(1, vectors // 256))
    is_latency_bound = to_fill_chip > 1
    return enumerate_candidates(
        partial(_build_contiguous, spec, gpu, width, row_start, is_latency_bound),
        threads_per_row=(threads_per_row, *thread_counts),
        cluster_size=(cluster_size, *(n for n in (1, 2, 4, 8) if n <= largest_cluster)),
        unroll=(unroll, 2, 4, 8),
        pdl=list_pdl_choices(gpu),
    )


def _build_contiguous(
    spec: MapReduce,
    gpu: Gpu,
    vector_width: int,
    row_start: Expr | None,
    is_latency_bound: bool,
    threads_per_row: int,
    cluster_size: int,
    unroll: int,
    pdl: int,
) -> ScheduledKernel:
    """A row has `threads_per_row` neighbouring threads in each block of a cluster."""
    rows_per_block = max(1, MIN_THREADS // threads_per_row) if cluster_size == 1 else 1
    threads = threads_per_row * rows_per_block
    blocks = ceil_div(num_points(spec.rows), rows_per_block) * cluster_size

    b = begin_kernel(pdl)
    evaluator, thread, block = Evaluator(b), b.thread_id(threads), b.block_id(blocks)
    row = block // cluster_size * rows_per_block + thread // threads_per_row
    point = Point().along(spec.rows, row)
    rank_in_row = block % cluster_size * threads_per_row + thread % threads_per_row
    start = None if row_start is None else row_start.substitute(point.at)
    partition = RowPartition(
        vector_width, unroll, threads_per_row * cluster_size, rank_in_row, start
    )
    if is_latency_bound:
        load_for_stores(evaluator, spec, point, partition)
    all_reduce = _AllReduce(evaluator, gpu, thread, threads, threads_per_row, 1, cluster_size)
    compute_rows(evaluator, spec, point, partition, all_reduce.combine)
    if cluster_size > 1:  # A block's shared memory lasts only as long as the block.
        b.cluster_barrier(cluster_size, release=b.constant(i1, 0))
    return ScheduledKernel(b, blocks, threads)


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


@dataclass
class _AllReduce:
    """This combines a value over the threads of a row, and gives each of them the result.

    In each block of the cluster, a row has `threads_per_row` threads that are `stride` apart.
    """

    evaluator: Evaluator
    gpu: Gpu
    thread: Expr
    threads: int
    threads_per_row: int
    stride: int
    cluster_size: int = 1

    def combine(self, value: Value, combiner: str) -> Value:
        value = self._combine_in_block(value, combiner)
        if self.cluster_size > 1:
            value = self._combine_in_cluster(value, combiner)
        return value

    def _combine_in_block(self, value: Value, combiner: str) -> Value:
        """Combine by butterfly shuffles within a warp, and then through shared memory."""
        b, memory = self.evaluator.b, self.evaluator.memory
        parts, stride = self.threads_per_row, self.stride
        while parts > 1 and stride < self.gpu.warp_size:
            value = b.apply(combiner, value, b.shuffle_xor(value, stride))
            parts, stride = parts // 2, stride * 2
        if parts == 1:
            return value
        partials = b.allocate_scratch(value.dtype, self.threads * num_points(value.axes))
        slot = value.axes[0].expr * self.threads if value.axes else 0
        memory.store(value, partials, self.thread + slot)
        b.barrier(self.threads)
        part, span = RegisterAxis("w", parts), stride * parts
        peer = self.thread // span * span + part.expr * stride + self.thread % stride
        return memory.load(partials, peer + slot).reduce(combiner, [part])

    def _combine_in_cluster(self, value: Value, combiner: str) -> Value:
        """Publish the block's result, and combine those of all through distributed shared memory."""
        b = self.evaluator.b
        vector = RegisterAxis("z", VECTOR_BYTES // value.dtype.bytes)
        published = b.allocate_scratch(value.dtype, vector.extent)
        is_first_thread = (RangeCheck(self.thread, 1),)
        self.evaluator.memory.store(
            value.broadcast([vector]), published, vector.expr, is_first_thread
        )
        b.cluster_barrier(self.cluster_size, release=b.index(self.thread) < self.gpu.warp_size)
        parts = [
            b.cluster_load(Address(published, 0), (vector,), rank=rank).take({vector: ZERO})
            for rank in range(self.cluster_size)
        ]
        block = RegisterAxis("w", self.cluster_size)
        return b.concat(parts, (block,)).reduce(combiner, [block])
