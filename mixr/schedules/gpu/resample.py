"""Resize on a GPU: a thread for each small tile of the result, or for each strip of a few columns."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Resample
from mixr.schedules.builder import RegisterAxis, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.common.resample import Walk, compute_strip
from mixr.schedules.common.space import Candidate, varied
from mixr.schedules.common.taps import shared_starts
from mixr.schedules.gpu.common.streaming import early_starts, one_each, starting
from mixr.targets import Gpu

MAX_TILE = 32
MAX_LOADS = 128
"""For one tile. They are all in flight at once."""


def resample(spec: Resample, gpu: Gpu) -> Iterator[Candidate]:
    walk = Walk.of(spec)
    # Where the source is the larger side, it is the loads that must be dense across a warp.
    most = 1 if walk.shrinks else min(8, 16 // spec.stores[0].value.type.bytes)
    run = math.gcd(num_points(walk.inner[-1:]), most)
    while run > 1 and run * walk.loads > 32:
        run //= 2
    wanted, height = 4096 * gpu.multiprocessors, _tile_height(walk, run)

    # A thread with little to do takes several planes, which share their taps and their latency.
    planes = math.gcd(num_points(walk.outer), 4)
    while planes > 1 and (
        planes * run * max(4 * (height or 1), walk.loads) > 16
        or num_points(spec.kept + spec.outputs) < 16 * planes * wanted
    ):
        planes //= 2
    strip = walk.strip_length(num_points(walk.inner) // run, wanted * planes, longest=32)
    heights = () if walk.walked is None else (1, 2, 4, 8)
    return varied(
        partial(_resample, walk),
        run=(run, max(1, run // 2), math.gcd(num_points(walk.inner[-1:]), min(8, 2 * run))),
        rows=(height or strip, *(min(n, walk.length) for n in heights)),
        unrolled=(bool(height), *[not height] * bool(heights)),
        planes=(planes, *(math.gcd(num_points(walk.outer), n) for n in (1, 2, 4))),
        threads=(128, 256),
        early=early_starts(gpu, bool(height)),
    )


def _resample(
    walk: Walk, run: int, rows: int, unrolled: int, planes: int, threads: int, early: int
) -> Scheduled:
    b, spec = starting(early), walk.spec
    vector, chunks = RegisterAxis("z", run), num_points(walk.inner) // run
    shape = [num_points(walk.outer) // planes, ceil_div(walk.length, rows), chunks]
    with one_each(b, shape, threads) as (outer, part, chunk):
        point = Point().along(walk.outer, outer * planes + RegisterAxis("y", planes).expr)
        point = point.along(walk.inner, chunk * run + vector.expr)
        if unrolled and walk.walked is not None:
            row = part * rows + RegisterAxis("x", rows).expr
            point, walk = point.along([spec.outputs[walk.walked]], row), replace(walk, walked=None)
        compute_strip(Evaluator(b), walk, point, part * rows, rows)
    return Scheduled(b, ceil_div(math.prod(shape), threads), threads)


def _tile_height(walk: Walk, run: int) -> int | None:
    """Rows to compute at once, with no loop. None where a strip's window saves more."""
    if walk.walked is None:
        return None
    spec, taps = walk.spec, walk.spec.taps[walk.walked]
    if spec.sources[walk.walked].extent > walk.length:
        return 1 if taps.count * run * walk.loads <= MAX_LOADS // 4 else None
    loads = run * walk.loads
    if walk.inner[-1] in spec.outputs:
        across = spec.taps[spec.outputs.index(walk.inner[-1])]
        if (starts := shared_starts(across, run)) is not None:
            loads = walk.loads // across.count * (starts.max() + across.count)
    for height in range(min(16, MAX_TILE // run), 1, -1):
        if (starts := shared_starts(taps, height)) is not None:
            words = ceil_div(spec.source.type.bytes, 4) * loads * (starts.max() + taps.count)
            if words <= MAX_LOADS:
                return height
    return None
