"""These GPU schedules cover elementwise kernels of symbolic size, whose runs need not be whole vectors.

A run is the innermost axes along which every index has one stride. For a bias on an NCHW image it is
a plane of H*W, and for a sum of two like tensors it is all of them. Vectors are aligned in memory and
ignore the runs. One that lies within a run finds its coordinates once, and only one that crosses an
end finds them for each element.
"""

import math
from collections.abc import Iterator
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, RangeCheck, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.algebra.reductions import merge_rows
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import RegisterAxis, ceil_div, previous_power_of_two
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

MIN_VECTORS_IN_RUN = 16
"""With shorter runs each warp would take both branches, so all elements find their own coordinates."""
MAX_SCALARS = 8
"""A thread that cannot use vectors has up to so many loads of an operand in flight."""


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate] | None:
    """Yield the schedules of an elementwise kernel, or return None if the plain ones serve it as well."""
    count, full = num_points(spec.rows), find_full_vector_width(spec)
    if (
        spec.columns
        or not is_symbolic(count)
        or 4 * find_vector_width(spec, spec.rows, full) > full
    ):
        return None
    merged = merge_rows(spec)
    run = hint(merged.rows[-1].extent)
    launch = {"threads": (USUAL_THREADS, 128, 512), "pdl": list_pdl_choices(gpu)}
    for form in (merged, _flatten(spec)) if run >= MIN_VECTORS_IN_RUN * full else (_flatten(spec),):
        if _has_aligned_stores(form, full):
            waves = hint(count) // (gpu.multiprocessors * USUAL_THREADS * full)
            return enumerate_candidates(
                partial(_build_vectors, form),
                vector_width=(full, full // 2),
                vectors_per_thread=(2 if waves >= 16 and len(form.rows) == 1 else 1, 1, 2),
                **launch,
            )
    if run < 2 * gpu.warp_size:
        return None
    spare = max(2, hint(count) // (gpu.multiprocessors * USUAL_THREADS))
    scalars = previous_power_of_two(min(MAX_SCALARS, run // gpu.warp_size, spare))
    build = partial(_build_scalars, merged)
    return enumerate_candidates(build, vectors_per_thread=(scalars, 2, 4, 8), **launch)


def _flatten(spec: MapReduce) -> MapReduce:
    axis = Var("flat", num_points(spec.rows))
    return MapReduce(spec.substitute(delinearize_onto(axis.expr, spec.rows)).stores, (axis,), ())


def _locate_in_run(spec: MapReduce, first: Expr, element: Expr) -> dict[Var, Expr]:
    """Return the coordinates of a vector's elements, if they are all in the run of the first."""
    at = delinearize_onto(first, spec.rows)
    return at | {spec.rows[-1]: at[spec.rows[-1]] + element}


def _has_aligned_stores(spec: MapReduce, width: int) -> bool:
    vector, element = Var("vector", ceil_div(num_points(spec.rows), width)), Var("element", width)
    at = _locate_in_run(spec, vector.expr * width, element.expr)
    starts = (store.offset.substitute(at) - element.expr for store in spec.stores)
    return all(element not in start.vars and start.alignment % width == 0 for start in starts)


def _build_vectors(
    spec: MapReduce, vector_width: int, vectors_per_thread: int, threads: int, pdl: int
) -> ScheduledKernel:
    b, count, run = begin_kernel(pdl), num_points(spec.rows), spec.rows[-1]
    evaluator, blocks = Evaluator(b), ceil_div(count, threads * vectors_per_thread * vector_width)
    start = b.block_id(blocks) * (vectors_per_thread * threads) + b.thread_id(threads)
    first = (start + RegisterAxis("e0", vectors_per_thread).expr * threads) * vector_width
    element = RegisterAxis("e1", vector_width).expr
    at = _locate_in_run(spec, first, element)
    last = at[run] - element + (vector_width - 1)
    is_whole = b.test_predicate((RangeCheck(first, count), RangeCheck(last, run.extent)))
    with b.if_then(is_whole.reduce("arith.andi", is_whole.axes)):
        evaluator.store(spec.stores, Point(at), {})
    with b.or_else():
        if len(spec.rows) > 1:
            evaluator.store(spec.stores, Point().along(spec.rows, first + element), {})
        else:  # Only the last block comes here, so its code is kept small.
            with b.loop(vectors_per_thread) as vector:
                position = (start + vector * threads) * vector_width + element
                evaluator.store(spec.stores, Point().along(spec.rows, position), {})
    return ScheduledKernel(b, blocks, threads)


def _build_scalars(
    spec: MapReduce, vectors_per_thread: int, threads: int, pdl: int
) -> ScheduledKernel:
    """A thread takes elements that are far apart in one run, and its neighbours the adjacent ones."""
    b, (*outer, run) = begin_kernel(pdl), spec.rows
    leap = ceil_div(run.extent, vectors_per_thread)
    shape = [num_points(outer), leap]
    with map_to_threads(b, shape, threads) as (number, first):
        position = RegisterAxis("e0", vectors_per_thread).expr * leap + first
        Evaluator(b).store(spec.stores, Point().along(outer, number).along([run], position), {})
    return ScheduledKernel(b, ceil_div(math.prod(shape), threads), threads)
