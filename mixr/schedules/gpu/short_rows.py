"""This GPU schedule takes many short rows whose length is not a multiple of a vector.

A softmax over 21 classes and an average over 7x7 pixels are such. A block copies its rows to shared
memory in whole vectors, and then each thread computes one row from there. Results of the same shape
go back the same way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import (
    Expr,
    Predicate,
    RangeCheck,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import MapReduce, Store
from mixr.algebra.reductions import find_streamed_load
from mixr.algebra.scalar import Load
from mixr.algebra.sizes import is_at_most
from mixr.dialects.syntax import dtype_of, length_of
from mixr.schedules.builder import Builder, RegisterAxis, Value, ceil_div
from mixr.schedules.common.access import Memory
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    find_main_reduction,
    has_symbolic_length,
    measure_longest_row,
)
from mixr.schedules.gpu.common.streaming import (
    MIN_THREADS,
    VECTOR_BYTES,
    begin_kernel,
    list_pdl_choices,
)
from mixr.targets import Gpu
from mixr.targets.chips import KiB

MIN_LENGTH, MAX_LENGTH = 9, 64
"""A thread takes several shorter rows in whole vectors, and several threads share a longer one."""
MAX_SHARED_BYTES = 32 * KiB
"""Several blocks must share a multiprocessor, so that one's loads overlap another's arithmetic."""


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate] | None:
    """Yield the schedules of a kernel with reductions, or return None if its rows do not call for them."""
    length = measure_longest_row(spec)
    load = find_streamed_load(find_main_reduction(spec).body)
    if (
        not load
        or has_symbolic_length(spec)
        or not MIN_LENGTH <= length <= MAX_LENGTH
        or length * load.type.bytes % VECTOR_BYTES == 0
    ):
        return None
    if hint(num_points(spec.rows)) < gpu.multiprocessors * MIN_THREADS:
        return None
    row = Var("row", num_points(spec.rows))
    flat = replace(spec.substitute(delinearize_onto(row.expr, spec.rows)), rows=(row,))
    read = _find_dense_buffers(scalar.find_loads(flat.roots), row, length)
    written = (
        _find_dense_buffers(flat.stores, row, length) if num_points(spec.columns) == length else []
    )
    row_bytes = length * sum(dtype_of(buffer.type).bytes for buffer in (*read, *written))
    counts = [
        n for n in (128, 64, 32, 256) if n >= gpu.warp_size and n * row_bytes <= MAX_SHARED_BYTES
    ]
    if load.buffer not in read or not counts:
        return None
    build = partial(_build, flat, read, written)
    return enumerate_candidates(build, staged_rows=counts, pdl=list_pdl_choices(gpu))


def _find_dense_buffers(accesses: Sequence[Load | Store], row: Var, length: int) -> list[SSAValue]:
    """Find the buffers that are whole rows end to end, and where each access stays within its row."""
    is_dense: dict[SSAValue, bool] = {}
    for access in accesses:
        within = access.offset - row.expr * length
        fits = row not in within.vars and RangeCheck(within, length).always and not access.predicate
        fits = fits and is_at_most(row.extent * length, length_of(access.buffer.type))
        if isinstance(access, Store):
            fits = fits and num_points(within.vars) == length
        is_dense[access.buffer] = fits and is_dense.get(access.buffer, True)
    return [buffer for buffer, holds in is_dense.items() if holds]


class _StagedMemory(Memory):
    """This sends the accesses of some buffers to `tiles`, which hold them from offset `start` on."""

    def __init__(self, b: Builder, tiles: Mapping[SSAValue, SSAValue], start: Expr):
        super().__init__(b)
        self.tiles, self.start = tiles, start

    def load(self, buffer: SSAValue, offset: Expr, predicate: Predicate = ()) -> Value:
        if buffer in self.tiles:
            return super().load(self.tiles[buffer], offset - self.start, predicate)
        return super().load(buffer, offset, predicate)

    def store(
        self, value: Value, buffer: SSAValue, offset: Expr, predicate: Predicate = ()
    ) -> None:
        if buffer in self.tiles:
            buffer, offset = self.tiles[buffer], offset - self.start
        super().store(value, buffer, offset, predicate)


def _build(
    spec: MapReduce,
    read: Sequence[SSAValue],
    written: Sequence[SSAValue],
    staged_rows: int,
    pdl: int,
) -> ScheduledKernel:
    rows, length, threads = num_points(spec.rows), measure_longest_row(spec), staged_rows
    b, blocks, size = begin_kernel(pdl), ceil_div(rows, staged_rows), staged_rows * length
    memory, block, thread = Memory(b), b.block_id(blocks), b.thread_id(threads)
    start = block * size
    tiles = {
        b.argument(each): b.allocate_scratch(dtype_of(each.type), size)
        for each in (*read, *written)
    }

    def list_copies(buffer: SSAValue) -> Iterator[tuple[Expr, Predicate]]:
        """Yield the thread's places in a tile: its vectors, then any elements after the last of all."""
        width = VECTOR_BYTES // dtype_of(buffer.type).bytes
        left_over = rows * length % width
        in_vectors = rows * length - left_over
        vector = RegisterAxis("e0", ceil_div(size, threads * width)).expr * threads + thread
        place = vector * width + RegisterAxis("e1", width).expr
        yield (
            place,
            simplify_predicate([RangeCheck(place, size), RangeCheck(start + place, in_vectors)]),
        )
        if left_over != 0:
            is_last_block = RangeCheck(block - (blocks - 1), 1)
            yield (
                thread + in_vectors % size,
                simplify_predicate([is_last_block, RangeCheck(thread, left_over)]),
            )

    for buffer in map(b.argument, read):
        for place, predicate in list_copies(buffer):
            memory.store(
                memory.load(buffer, start + place, predicate), tiles[buffer], place, predicate
            )
    b.barrier(threads)
    evaluator = Evaluator(b)
    evaluator.memory = _StagedMemory(b, tiles, start)
    point = Point().along(spec.rows, block * staged_rows + thread)
    compute_rows(evaluator, spec, point, RowPartition(vector_width=length))
    if written:
        b.barrier(threads)
    for buffer in map(b.argument, written):
        for place, predicate in list_copies(buffer):
            memory.store(
                memory.load(tiles[buffer], place, predicate), buffer, start + place, predicate
            )
    return ScheduledKernel(b, blocks, threads)
