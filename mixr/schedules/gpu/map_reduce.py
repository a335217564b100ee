"""These GPU schedules cover elementwise work, copies and reductions of short rows.

Such kernels are bound by memory, so each makes one pass over its data, in 16-byte accesses where the
index maps allow. Reductions of long rows are in `row_reduction.py` and `column_reduction.py`, and
transposes in `transposes.py`. `short_rows.py`, `broadcasts.py` and `unaligned_runs.py` have the sizes
that would leave these schedules narrow accesses.
"""

from collections.abc import Iterator
from itertools import chain

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    SHORT_ROW,
    find_transposition,
    has_short_rows,
    has_symbolic_length,
    measure_longest_row,
    runs_along_rows,
)
from mixr.schedules.gpu import (
    broadcasts,
    column_reduction,
    row_reduction,
    short_rows,
    transposes,
    unaligned_runs,
)
from mixr.schedules.gpu.common.streaming import (
    USUAL_THREADS,
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
)
from mixr.targets import Gpu

MAX_HELD_ELEMENTS = 96
"""A thread of interleaved rows may hold this many elements, so that its vectors are not too narrow."""


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    if scalar.find_reductions(spec.roots):
        return chain(short_rows.list_candidates(spec, gpu) or (), _list_reductions(spec, gpu))
    if updates_in_place(spec):  # The other schedules may compute an element twice.
        return _list_thread_per_row(spec, gpu)
    if transposed_axes := find_transposition(spec):
        return transposes.list_candidates(spec, gpu, *transposed_axes)
    special = broadcasts.list_candidates(spec, gpu) or unaligned_runs.list_candidates(spec, gpu)
    return special or _list_thread_per_row(spec, gpu)


def list_reductions_as_written(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the schedules of long rows with the kernel's axes as they are, which only a pin asks for.

    The usual ones first split and reorder the axes. That can turn a reduction down columns into one
    along rows, or the reverse, and those have different knobs.
    """
    if scalar.find_reductions(spec.roots) and not has_short_rows(spec):
        schedule = column_reduction if runs_along_rows(spec) else row_reduction
        yield from schedule.list_candidates(spec, gpu)


def _list_reductions(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    if has_short_rows(spec):
        return _list_thread_per_row(spec, gpu)
    if interleaved := column_reduction.match(spec):
        return column_reduction.list_candidates(interleaved, gpu)
    return row_reduction.list_candidates(spec, gpu)


def _list_thread_per_row(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Each thread computes a few vectors of whole rows, which are short or single elements."""
    rows, row_length = num_points(spec.rows), measure_longest_row(spec)
    if has_symbolic_length(spec):  # These are columns, which it loops over.
        row_length = min(row_length, SHORT_ROW)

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
    # With so many rows, the chip stays full even if each thread takes several vectors.
    if hint(rows) >= 16 * USUAL_THREADS * width * gpu.multiprocessors:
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
    if hint(num_points(spec.rows)) < 2 * USUAL_THREADS * gpu.multiprocessors:
        return False
    return bool(scalar.find_reductions(spec.roots)) and runs_along_rows(spec)
