"""These GPU schedules cover elementwise work, copies, transposes and reductions of short rows.

Such kernels are bound by memory, so each makes one pass over its data, in 16-byte accesses where the
index maps allow. Reductions of long rows are in `row_reduction.py` and `column_reduction.py`.
"""

import math
from collections.abc import Iterator

from mixr.algebra import scalar
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import SHORT_ROW, find_transposition, measure_longest_row
from mixr.schedules.gpu import column_reduction, row_reduction
from mixr.schedules.gpu.common.streaming import (
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
    map_to_threads,
)
from mixr.targets import Gpu

THREADS = 256


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    reduces = bool(scalar.find_reductions(spec.roots))
    if reduces and measure_longest_row(spec) > SHORT_ROW:
        if interleaved := column_reduction.match(spec):
            return column_reduction.list_candidates(interleaved, gpu)
        return row_reduction.list_candidates(spec, gpu)
    if not reduces and (transposed_axes := find_transposition(spec)):
        return _list_transposes(spec, gpu, *transposed_axes)
    return _list_thread_per_row(spec, gpu)


def _list_thread_per_row(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Each thread computes a few vectors of whole rows, which are short or single elements."""
    rows, row_length = num_points(spec.rows), measure_longest_row(spec)

    def build(
        vector_width: int, vectors_per_thread: int, threads: int, pdl: int
    ) -> ScheduledKernel:
        b = begin_kernel(pdl)
        blocks = ceil_div(rows, threads * vector_width * vectors_per_thread)
        # A thread's vectors are a block's width apart, so each access of a warp is coalesced.
        own_vector = RegisterAxis("e0", vectors_per_thread).expr
        first_vector = (b.block_id(blocks) * vectors_per_thread + own_vector) * threads
        vector = first_vector + b.thread_id(threads)
        row = vector * vector_width + RegisterAxis("e1", vector_width).expr
        compute_rows(
            Evaluator(b), spec, Point().along(spec.rows, row), RowPartition(vector_width=row_length)
        )
        return ScheduledKernel(b, blocks, threads)

    full = find_full_vector_width(spec)
    width = find_vector_width(
        spec, spec.rows, min(full, next_power_of_two(SHORT_ROW // row_length))
    )
    wider = find_vector_width(spec, spec.rows, min(2 * width, full))
    vectors = 1
    if rows >= 16 * THREADS * width * gpu.multiprocessors:  # The chip stays full even so.
        vectors = max(1, min(4, 16 // (width * row_length)))
    threads = min(THREADS, max(gpu.warp_size, next_power_of_two(rows // width)))
    return enumerate_candidates(
        build,
        vector_width=(width, max(1, width // 2), wider),
        vectors_per_thread=(vectors, 1, 2, 4),
        threads=(threads, 128, 512),
        pdl=list_pdl_choices(gpu),
    )


def _list_transposes(
    spec: MapReduce, gpu: Gpu, read_axes: list[Var], written_axes: list[Var]
) -> Iterator[Candidate]:
    """Each thread transposes a small tile in registers, and a warp spans whole sectors both ways.

    The source is contiguous along `read_axes`, and the result along `written_axes`.
    """
    max_width = min(8, find_full_vector_width(spec))
    read_width = find_vector_width(spec, read_axes, max_width)
    other_axes = [axis for axis in spec.rows if axis not in read_axes + written_axes]

    def build(threads_per_row: int, vector_width: int, threads: int, pdl: int) -> ScheduledKernel:
        b = begin_kernel(pdl)
        shape = [
            num_points(other_axes),
            ceil_div(num_points(read_axes), threads_per_row * read_width),
            num_points(written_axes) // vector_width,
            threads_per_row,
        ]
        with map_to_threads(b, shape, threads) as (outer, read_group, written_vector, lane):
            written = written_vector * vector_width + RegisterAxis("e1", vector_width).expr
            read_vector = read_group * threads_per_row + lane
            read = read_vector * read_width + RegisterAxis("e0", read_width).expr
            point = Point().along(other_axes, outer).along(written_axes, written)
            compute_rows(Evaluator(b), spec, point.along(read_axes, read), RowPartition())
        return ScheduledKernel(b, ceil_div(math.prod(shape), threads), threads)

    useful = next_power_of_two(num_points(read_axes) // read_width)
    return enumerate_candidates(
        build,
        threads_per_row=(min(n, useful) for n in (max(8, 16 // read_width), 4, 8, 16, 32)),
        vector_width=(find_vector_width(spec, written_axes, n) for n in (max_width, 2 * max_width)),
        threads=(THREADS, 128, 512),
        pdl=list_pdl_choices(gpu),
    )
