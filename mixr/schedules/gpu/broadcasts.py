"""These GPU schedules cover large elementwise kernels with small operands that are broadcast.

The last kernel of a norm is one: it streams an image, and reads a mean and a scale for each channel.
Only the streamed accesses reach memory, so they alone decide the width of the vectors.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes, MapReduce, Store
from mixr.algebra.scalar import Load
from mixr.algebra.sizes import is_symbolic, measure_magnitude
from mixr.schedules.builder import RegisterAxis, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point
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

MIN_REUSE = 8
"""An operand is small if each of its elements is used at least this often."""


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate] | None:
    """Yield the schedules of an elementwise kernel, or return None if the plain ones serve it as well."""
    rows, full = num_points(spec.rows), find_full_vector_width(spec)
    waves = hint(rows) // (gpu.multiprocessors * USUAL_THREADS * full)
    if spec.columns or not waves:
        return None
    if axes := _find_shared_axes(spec, full):
        width = find_vector_width(spec, axes[-1], full)
        return _enumerate(partial(_build_sharing, spec, *axes), gpu, width, 4 if waves >= 8 else 2)
    if is_symbolic(rows):  # `unaligned_runs.py` has the counterpart of the flat schedule.
        return None
    if 4 * find_vector_width(spec, spec.rows, full) <= full and (flat := _flatten(spec, full)):
        return _enumerate(partial(_build_flat, flat), gpu, full, 2 if waves >= 16 else 1)
    return None


def _enumerate(
    build: Callable[..., ScheduledKernel], gpu: Gpu, width: int, vectors: int
) -> Iterator[Candidate]:
    return enumerate_candidates(
        build,
        vector_width=(n for n in (16, 8, 4, 2, 1) if n <= width),
        vectors_per_thread=(vectors, 1, 2, 4),
        threads=(USUAL_THREADS, 128, 512),
        pdl=list_pdl_choices(gpu),
    )


def _classify_accesses(spec: MapReduce) -> tuple[list[Load | Store], list[Load]]:
    """Return the accesses that stream memory, and the loads of small operands."""
    loads, rows = scalar.find_loads(spec.roots), measure_magnitude(num_points(spec.rows))
    small = [load for load in loads if measure_magnitude(num_points(load.vars)) * MIN_REUSE <= rows]
    return [*(load for load in loads if load not in small), *spec.stores], small


# ---- Operands that vary within a vector, such as those for each channel of a channels-last image


def _find_shared_axes(spec: MapReduce, width: int) -> tuple[Axes, Axes, Axes] | None:
    """Find axes along which a thread can reuse small operands, if those are most of what it loads.

    The result has the axes before them, those axes, and the axes after them.
    """
    streamed, small = _classify_accesses(spec)
    varying = [load for load in small if spec.rows[-1] in load.vars]
    streamed_bytes = sum((x.value if isinstance(x, Store) else x).type.bytes for x in streamed)
    if sum(load.type.bytes for load in varying) <= streamed_bytes:
        return None
    used = {axis for load in varying for axis in load.vars}
    inner = tuple(takewhile(lambda axis: axis in used, reversed(spec.rows)))[::-1]
    before = spec.rows[: -len(inner)]
    shared = tuple(takewhile(lambda axis: axis not in used, reversed(before)))[::-1]
    if hint(num_points(shared)) < MIN_REUSE or 2 * find_vector_width(spec, inner, width) < width:
        return None
    return before[: -len(shared)], shared, inner


def _build_sharing(
    spec: MapReduce,
    outer: Axes,
    shared: Axes,
    inner: Axes,
    vector_width: int,
    vectors_per_thread: int,
    threads: int,
    pdl: int,
) -> ScheduledKernel:
    """A thread takes the same channels of several pixels, so it loads their operands once.

    Its pixels are far apart, and those of neighbouring threads adjacent.
    """
    b, leap = begin_kernel(pdl), ceil_div(num_points(shared), vectors_per_thread)
    shape = [num_points(outer), leap, num_points(inner) // vector_width]
    with map_to_threads(b, shape, threads) as (image, first_pixel, vector):
        pixel = RegisterAxis("e0", vectors_per_thread).expr * leap + first_pixel
        channel = vector * vector_width + RegisterAxis("e1", vector_width).expr
        point = Point().along(outer, image).along(shared, pixel).along(inner, channel)
        Evaluator(b).store(spec.stores, point, {})
    return ScheduledKernel(b, ceil_div(math.prod(shape), threads), threads)


# ---- Sizes that whole vectors do not divide, such as images of 7x7


def _flatten(spec: MapReduce, width: int) -> MapReduce | None:
    """Return the kernel with one axis, if each streamed access is contiguous and aligned along that."""
    axis = Var("flat", num_points(spec.rows))
    positions = delinearize_onto(axis.expr, spec.rows)
    for access in _classify_accesses(spec)[0]:
        start = access.offset.substitute(positions) - axis.expr
        if access.predicate or start.terms or start.constant % width:
            return None
    return MapReduce(spec.substitute(positions).stores, (axis,), ())


def _build_flat(
    spec: MapReduce, vector_width: int, vectors_per_thread: int, threads: int, pdl: int
) -> ScheduledKernel:
    """Vectors ignore the ends of rows, and the small operands are loaded for each element."""
    (axis,) = spec.rows
    vectors, left_over = divmod(axis.extent, vector_width)
    b, blocks = begin_kernel(pdl), ceil_div(vectors, threads * vectors_per_thread)
    evaluator, block, thread = Evaluator(b), b.block_id(blocks), b.thread_id(threads)

    def store(position: Expr, limit: int, start: Expr = ZERO) -> None:
        point = Point({axis: start + position}, ((spec.rows, RangeCheck(position, limit)),))
        evaluator.store(spec.stores, point, {})

    own_vector = RegisterAxis("e0", vectors_per_thread).expr
    vector = (block * vectors_per_thread + own_vector) * threads + thread
    store(vector * vector_width + RegisterAxis("e1", vector_width).expr, vectors * vector_width)
    if left_over:
        with b.if_then(b.test_predicate((RangeCheck(block, 1),))):
            store(thread, left_over, ZERO + vectors * vector_width)
    return ScheduledKernel(b, blocks, threads)
