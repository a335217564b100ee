"""These GPU schedules cover elementwise work, copies, transposes and reductions of short rows.

Such kernels are bound by memory, so each makes one pass over its data, in 16-byte accesses where the
index maps allow. Reductions of long rows are in `row_reduction.py` and `column_reduction.py`, and
`short_rows.py` and `broadcasts.py` have the sizes that would leave these schedules narrow accesses.
"""

import math
from collections.abc import Iterator
from itertools import chain

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    SHORT_ROW,
    find_transposition,
    measure_longest_row,
    runs_along_rows,
)
from mixr.schedules.gpu import broadcasts, column_reduction, row_reduction, short_rows
from mixr.schedules.gpu.common.streaming import (
    USUAL_THREADS,
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
    map_to_threads,
)
from mixr.targets import Gpu

MAX_HELD_ELEMENTS = 96
"""A thread of interleaved rows may hold this many elements, so that its vectors are not too narrow."""


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    if scalar.find_reductions(spec.roots):
        return chain(short_rows.list_candidates(spec, gpu) or (), _list_reductions(spec, gpu))
    if transposed_axes := find_transposition(spec):
        return _list_transposes(spec, gpu, *transposed_axes)
    return broadcasts.list_candidates(spec, gpu) or _list_thread_per_row(spec, gpu)


def list_reductions_as_written(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the schedules of long rows with the kernel's axes as they are, which only a pin asks for.

    The usual ones first split and reorder the axes. That can turn a reduction down columns into one
    along rows, or the reverse, and those have different knobs.
    """
    if scalar.find_reductions(spec.roots) and measure_longest_row(spec) > SHORT_ROW:
        schedule = column_reduction if runs_along_rows(spec) else row_reduction
        yield from schedule.list_candidates(spec, gpu)


def _list_reductions(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    if measure_longest_row(spec) <= SHORT_ROW:
        return _list_thread_per_row(spec, gpu)
    if interleaved := column_reduction.match(spec):
        return column_reduction.list_candidates(interleaved, gpu)
    return row_reduction.list_candidates(spec, gpu)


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
    widths = width, max(1, width // 2), find_vector_width(spec, spec.rows, min(2 * width, full))
    if row_length > SHORT_ROW // 3 and _has_many_interleaved_rows(spec, gpu):
        widest = previous_power_of_two(MAX_HELD_ELEMENTS // row_length)
        width = find_vector_width(spec, spec.rows, min(full // 2, widest))
    vectors = 1
    if (
        hint(rows) >= 16 * USUAL_THREADS * width * gpu.multiprocessors
    ):  # The chip stays full even so.
        vectors = max(1, min(4, 16 // (width * row_length)))
    threads = min(USUAL_THREADS, max(gpu.warp_size, next_power_of_two(hint(rows) // width)))
    return enumerate_candidates(
        build,
        vector_width=(width, *widths),
        vectors_per_thread=(vectors, 1, 2, 4),
        threads=(threads, 128, 512),
        pdl=list_pdl_choices(gpu),
    )


def _has_many_interleaved_rows(spec: MapReduce, gpu: Gpu) -> bool:
    """Tell whether a kernel reduces rows that lie side by side, and fill the chip even in vectors."""
    if num_points(spec.rows) < 2 * USUAL_THREADS * gpu.multiprocessors:
        return False
    return bool(scalar.find_reductions(spec.roots)) and runs_along_rows(spec)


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
        threads=(USUAL_THREADS, 128, 512),
        pdl=list_pdl_choices(gpu),
    )
