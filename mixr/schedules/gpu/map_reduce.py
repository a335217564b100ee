"""Elementwise work, copies and reductions on a GPU. The aim is one pass in 16-byte accesses."""

import math
from collections.abc import Iterator

from mixr.algebra import scalar
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.schedules.builder import RegisterAxis, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.common.rows import Sweep, compute_rows
from mixr.schedules.common.space import Candidate, varied
from mixr.schedules.common.traits import SHORT_ROW, longest_row, transposition
from mixr.schedules.gpu.common.streaming import (
    early_starts,
    full_run,
    one_each,
    run_along,
    starting,
)
from mixr.schedules.gpu.shared_rows import shared_rows
from mixr.targets import Gpu

THREADS = 256


def map_reduce(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    reduces = bool(scalar.find_reductions(spec.roots))
    if reduces and longest_row(spec) > SHORT_ROW:
        return shared_rows(spec, gpu)
    if not reduces and (crossing := transposition(spec)):
        return _transposing(spec, gpu, *crossing)
    return _whole_rows(spec, gpu)


def _whole_rows(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Each thread computes a few whole rows, which are short or single elements."""
    rows, length = num_points(spec.rows), longest_row(spec)

    def build(run: int, repeat: int, threads: int, early: int) -> Scheduled:
        b, blocks = starting(early), ceil_div(rows, threads * run * repeat)
        turn = b.block_id(blocks) * repeat + RegisterAxis("e0", repeat).expr
        chunk = turn * threads + b.thread_id(threads)
        point = Point().along(spec.rows, chunk * run + RegisterAxis("e1", run).expr)
        compute_rows(Evaluator(b), spec, point, Sweep(run=length))
        return Scheduled(b, blocks, threads)

    run = run_along(spec, spec.rows, min(full_run(spec), next_power_of_two(SHORT_ROW // length)))
    plenty = rows >= 16 * THREADS * run * gpu.multiprocessors
    return varied(
        build,
        run=(run, max(1, run // 2), run_along(spec, spec.rows, min(2 * run, full_run(spec)))),
        repeat=(max(1, min(4, 16 // (run * length))) if plenty else 1, 1, 2, 4),
        threads=(min(THREADS, max(gpu.lanes, next_power_of_two(rows // run))), 128, 512),
        early=early_starts(gpu),
    )


def _transposing(
    spec: MapReduce, gpu: Gpu, read: list[Var], written: list[Var]
) -> Iterator[Candidate]:
    """Each thread transposes a small tile in registers. A warp spans whole sectors both ways."""
    most = min(8, full_run(spec))
    down = RegisterAxis("e0", run_along(spec, read, most))
    others = [axis for axis in spec.rows if axis not in read + written]

    def build(lanes: int, run: int, threads: int, early: int) -> Scheduled:
        b, across = starting(early), RegisterAxis("e1", run)
        shape = [num_points(others), ceil_div(num_points(read), lanes * down.extent)]
        shape += [num_points(written) // run, lanes]
        with one_each(b, shape, threads) as (rest, group, chunk, lane):
            point = Point().along(others, rest).along(written, chunk * run + across.expr)
            point = point.along(read, (group * lanes + lane) * down.extent + down.expr)
            compute_rows(Evaluator(b), spec, point, Sweep())
        return Scheduled(b, ceil_div(math.prod(shape), threads), threads)

    needed = next_power_of_two(num_points(read) // down.extent)
    return varied(
        build,
        lanes=(min(n, needed) for n in (max(8, 16 // down.extent), 4, 8, 16, 32)),
        run=(run_along(spec, written, n) for n in (most, 2 * most)),
        threads=(THREADS, 128, 512),
        early=early_starts(gpu),
    )
