"""This GPU schedule reduces rows that are interleaved in memory, as in a sum down a matrix's columns.

Neighbouring threads take neighbouring vectors of rows, so that a block reads a strip of whole lines.
The threads that share a row are spread over the block's warps. With f16 and 256 threads, a strip is
8 threads or 64 rows wide, and 32 threads go down it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import MapReduce, order_by_stride
from mixr.algebra.reductions import find_streamed_load
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, branch_on_length, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    LINE_BYTES,
    count_passes,
    find_main_reduction,
    measure_held_row,
    measure_longest_row,
    measure_term_bytes,
    runs_along_rows,
)
from mixr.schedules.gpu.common.all_reduce import BlockAllReduce, TwoStageAllReduce
from mixr.schedules.gpu.common.streaming import (
    MAX_THREADS,
    MIN_THREADS,
    SECTOR_BYTES,
    THREADS_PER_MULTIPROCESSOR,
    UNROLL,
    USUAL_THREADS,
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
)
from mixr.targets import Gpu

MAX_ACCUMULATORS = 4096
"""A block's threads hold at most this many partial results, which all pass through shared memory."""
FEW_THREADS_PER_ROW = 8
"""With no more than this, a strip is a warp wide, and each thread joins its rows' values itself."""
MAX_WIDE_THREADS_PER_ROW = 64
LONG_ROW = 64
"""Eight threads can share this much of a row. That makes up for vectors of eight rows."""
WARPS_TO_WIDEN = 8
"""Vectors are used if they still leave work for about this many warps on each multiprocessor."""


@dataclass(frozen=True)
class ColumnTiling:
    """A block has `threads_per_row` threads for each of some neighbouring vectors of rows."""

    spec: MapReduce
    gpu: Gpu
    threads_per_row: int
    vector_width: int
    unroll: int

    @property
    def vectors_per_block(self) -> int:
        width, depth = self.vector_width, self.threads_per_row
        to_fill_line = LINE_BYTES // (width * measure_term_bytes(self.spec))
        all_vectors = next_power_of_two(hint(num_points(self.spec.rows)) // width)
        wanted = min(self.gpu.warp_size, all_vectors)
        if depth > FEW_THREADS_PER_ROW:
            wanted = min(wanted, max(to_fill_line, USUAL_THREADS // depth))
        most = min(MAX_THREADS, MAX_ACCUMULATORS // width) // depth
        return min(max(wanted, MIN_THREADS // depth), most)

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.vectors_per_block

    @property
    def blocks(self) -> int:
        return ceil_div(num_points(self.spec.rows), self.vectors_per_block * self.vector_width)

    @property
    def step(self) -> int:
        """One iteration takes this many elements of a row."""
        return self.threads_per_row * self.unroll


def match(spec: MapReduce) -> MapReduce | None:
    """Return a kernel with its rows in the order that this schedule takes, if they are interleaved."""
    load = find_streamed_load(find_main_reduction(spec).body)
    if load and not spec.columns:  # It reads far more than it writes.
        spec = replace(spec, rows=order_by_stride(spec.rows, load.offset))
    return spec if runs_along_rows(spec) else None


def choose_tiling(spec: MapReduce, gpu: Gpu) -> ColumnTiling:
    """Return the default tiling. A small problem is bound by latency, so it has many narrow strips."""
    rows, row_length = hint(num_points(spec.rows)), measure_longest_row(spec)
    is_large = rows * max(1, row_length // LONG_ROW) >= (
        gpu.multiprocessors * WARPS_TO_WIDEN * gpu.warp_size
    )
    strips = rows * measure_term_bytes(spec) // LINE_BYTES
    has_many_strips = row_length >= LONG_ROW and 2 * strips >= gpu.multiprocessors
    width = _find_widest_vector(spec) if is_large or has_many_strips else 1
    to_fill_chip = ceil_div(gpu.multiprocessors * THREADS_PER_MULTIPROCESSOR, rows)
    to_fill_chip = max(
        to_fill_chip, gpu.multiprocessors * THREADS_PER_MULTIPROCESSOR * width // rows
    )
    wanted = min(to_fill_chip, row_length // (2 * UNROLL))

    most = MAX_WIDE_THREADS_PER_ROW
    if width == 1:
        most = MAX_THREADS // min(SECTOR_BYTES // measure_term_bytes(spec), next_power_of_two(rows))
    unroll = 2 * UNROLL if wanted > most else UNROLL  # Each of too few threads loads more at once.
    if count_passes(spec) > 1 and row_length <= most * 2 * UNROLL:  # It can stay in registers.
        wanted = ceil_div(measure_held_row(spec), UNROLL)
        unroll = UNROLL if wanted <= most else 2 * UNROLL
    return ColumnTiling(spec, gpu, min(most, next_power_of_two(wanted)), width, unroll)


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    default, row_length = choose_tiling(spec, gpu), measure_longest_row(spec)
    return enumerate_candidates(
        lambda pdl, **knobs: _build(replace(default, **knobs), pdl),
        threads_per_row=(
            default.threads_per_row,
            *(n for n in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512) if n <= row_length),
        ),
        vector_width=(default.vector_width, _find_widest_vector(spec), 1),
        unroll=(default.unroll, UNROLL, 2, 8),
        pdl=list_pdl_choices(gpu),
    )


def _find_widest_vector(spec: MapReduce) -> int:
    return find_vector_width(spec, spec.rows, min(8, find_full_vector_width(spec)))


def _build(t: ColumnTiling, pdl: int) -> ScheduledKernel:
    b, spec, across = begin_kernel(pdl), t.spec, t.vectors_per_block
    evaluator, thread = Evaluator(b), b.thread_id(t.threads)
    vector = b.block_id(t.blocks) * across + thread % across
    row = vector * t.vector_width + RegisterAxis("e0", t.vector_width).expr
    partition = RowPartition(1, t.unroll, t.threads_per_row, thread // across)
    if t.threads_per_row > FEW_THREADS_PER_ROW:
        size = max(node.type.bytes for node in scalar.find_reductions(spec.roots))
        all_reduce = TwoStageAllReduce(
            evaluator, t.gpu, thread, t.threads_per_row, across, t.vector_width, size
        )
    else:
        all_reduce = BlockAllReduce(evaluator, t.gpu, thread, t.threads, t.threads_per_row, across)
    point = Point().along(spec.rows, row)
    compute = partial(compute_rows, evaluator, spec, point, all_reduce=all_reduce.combine)
    branch_on_length(b, spec, partition, compute)
    return ScheduledKernel(b, t.blocks, t.threads)
