"""These GPU schedules cover elementwise kernels whose source and result are contiguous along different axes.

With vectors on both sides, each thread transposes a small tile in its registers. A symbolic length
that allows no vectors would leave that tile too thin, so a block then transposes in shared memory.
"""

import math
from collections.abc import Iterator
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, Var, delinearize, num_points
from mixr.algebra.kernel_spec import MapReduce, find_main_load
from mixr.algebra.scalar import Load
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, compute_rows
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.gpu.common.streaming import (
    USUAL_THREADS,
    begin_kernel,
    find_full_vector_width,
    find_vector_width,
    list_pdl_choices,
    map_to_threads,
)
from mixr.targets import Gpu

TILE_SIDE, TILE_ELEMENTS = 64, 2048
"""A tile in shared memory has so many elements, and is that long where the result is contiguous."""
BANK_BYTES = 4


def list_candidates(
    spec: MapReduce, gpu: Gpu, read_axes: list[Var], written_axes: list[Var]
) -> Iterator[Candidate]:
    """The source is contiguous along `read_axes`, and the result along `written_axes`."""
    max_width, load = min(8, find_full_vector_width(spec)), find_main_load(spec.stores[0].value)
    lacks_vectors = any(
        is_symbolic(num_points(axes))
        and 2 * find_vector_width(spec, axes, max_width) < max(4, max_width)
        for axes in (read_axes, written_axes)
    )
    if lacks_vectors and load and load.vars <= set(spec.rows) and not spec.columns:
        build = partial(_build_staged, spec, load, read_axes, written_axes)
        return enumerate_candidates(build, threads=(USUAL_THREADS, 128), pdl=list_pdl_choices(gpu))
    return _list_in_registers(spec, gpu, read_axes, written_axes)


def _list_in_registers(
    spec: MapReduce, gpu: Gpu, read_axes: list[Var], written_axes: list[Var]
) -> Iterator[Candidate]:
    """Each thread transposes a small tile, and a warp spans whole sectors both ways."""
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

    useful = next_power_of_two(hint(num_points(read_axes)) // read_width)
    return enumerate_candidates(
        build,
        threads_per_row=(min(n, useful) for n in (max(8, 16 // read_width), 4, 8, 16, 32)),
        vector_width=(find_vector_width(spec, written_axes, n) for n in (max_width, 2 * max_width)),
        threads=(USUAL_THREADS, 128, 512),
        pdl=list_pdl_choices(gpu),
    )


def _choose_tile(read: int, written: int) -> tuple[int, int]:
    """Return a tile's sides along the two lengths. A short static one leaves more to the other."""
    if not is_symbolic(read) and read < TILE_ELEMENTS // TILE_SIDE:
        return next_power_of_two(read), TILE_ELEMENTS // next_power_of_two(read)
    side = TILE_SIDE if is_symbolic(written) else min(TILE_SIDE, next_power_of_two(written))
    return TILE_ELEMENTS // side, side


def _build_staged(
    spec: MapReduce,
    load: Load,
    read_axes: list[Var],
    written_axes: list[Var],
    threads: int,
    pdl: int,
) -> ScheduledKernel:
    """A block copies a tile of the main load to shared memory, and computes its results from there."""
    other_axes = [axis for axis in spec.rows if axis not in read_axes + written_axes]
    lengths = num_points(read_axes), num_points(written_axes)
    read_side, written_side = sides = _choose_tile(*lengths)
    shape = [num_points(other_axes), *map(ceil_div, lengths, sides)]
    b, blocks = begin_kernel(pdl), math.prod(shape)
    evaluator, thread = Evaluator(b), b.thread_id(threads)
    outer, read_tile, written_tile = delinearize(b.block_id(blocks), shape)
    # With an odd number of banks to a row, a column of the tile is in different banks.
    pitch = read_side + max(1, BANK_BYTES // load.type.bytes)
    tile = b.allocate_scratch(load.type, written_side * pitch)

    def distribute(axes: list[Var], side: int) -> tuple[Expr, Expr]:
        """Return a thread's places across some axes and along them, where threads are adjacent."""
        width = find_vector_width(spec, axes, min(8, side, find_full_vector_width(spec)))
        vector = RegisterAxis("e0", TILE_ELEMENTS // (threads * width)).expr * threads + thread
        across, along = delinearize(vector, [TILE_ELEMENTS // side, side // width])
        return across, along * width + RegisterAxis("e1", width).expr

    def locate(read: Expr, written: Expr) -> Point:
        point = Point().along(other_axes, outer).along(read_axes, read_tile * read_side + read)
        return point.along(written_axes, written_tile * written_side + written)

    written, read = distribute(read_axes, read_side)
    value = evaluator.evaluate(load, locate(read, written))
    evaluator.memory.store(value, tile, written * pitch + read)
    b.barrier(threads)
    read, written = distribute(written_axes, written_side)
    value = evaluator.memory.load(tile, written * pitch + read)
    evaluator.store(spec.stores, locate(read, written), {load: value})
    return ScheduledKernel(b, blocks, threads)
