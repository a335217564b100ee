"""This is the GPU schedule of a resize.

A thread computes a few columns of the result, for `tile_height` rows. If the tile is `unrolled`, all
its loads are in flight at once, and rows share the loads that they have in common. Otherwise the
thread loops down a strip, and keeps a sliding window of filtered source rows in registers.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Resample
from mixr.algebra.sizes import find_multiple, is_symbolic
from mixr.schedules.builder import RegisterAxis, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.resample import StripAxes, compute_strip
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.taps import find_shared_starts, read_table
from mixr.schedules.gpu.common.streaming import (
    VECTOR_BYTES,
    begin_kernel,
    list_pdl_choices,
    map_to_threads,
)
from mixr.targets import Gpu

MAX_TILE_ELEMENTS = 32
MAX_TILE_LOADS = 128
"""An unrolled tile has all its loads in flight at once, and each takes a register."""
MAX_ROW_LOADS = 32
"""A thread makes at most this many loads for one row of its tile, unless it has one column."""
THREADS_PER_MULTIPROCESSOR = 4096
"""A grid should have at least this many, so that it fills the chip a few times."""


def list_candidates(spec: Resample, gpu: Gpu) -> Iterator[Candidate]:
    axes = StripAxes.classify(spec)
    width = _choose_vector_width(axes)
    unrolled_height = _choose_unrolled_height(axes, width)
    wanted_threads = THREADS_PER_MULTIPROCESSOR * gpu.multiprocessors
    planes = _choose_planes(axes, width, unrolled_height or 1, wanted_threads)

    vectors = hint(num_points(axes.inner)) // width
    heights = [
        unrolled_height or axes.choose_strip_height(vectors, wanted_threads * planes, tallest=32)
    ]
    unrolled = [bool(unrolled_height)]
    if axes.row_axis is not None:
        heights += [min(n, hint(axes.height)) for n in (1, 2, 4, 8)]
        unrolled.append(not unrolled_height)
    wider = math.gcd(find_multiple(num_points(axes.inner[-1:])), min(8, 2 * width))
    return enumerate_candidates(
        partial(_build, axes),
        vector_width=(width, max(1, width // 2), wider),
        tile_height=heights,
        unrolled=unrolled,
        planes=(planes, *(math.gcd(find_multiple(num_points(axes.outer)), n) for n in (1, 2, 4))),
        threads=(128, 256),
        pdl=list_pdl_choices(gpu, preferred=bool(unrolled_height)),
    )


def _build(
    axes: StripAxes,
    vector_width: int,
    tile_height: int,
    unrolled: int,
    planes: int,
    threads: int,
    pdl: int,
) -> ScheduledKernel:
    b = begin_kernel(pdl)
    shape = [
        num_points(axes.outer) // planes,
        ceil_div(axes.height, tile_height),
        num_points(axes.inner) // vector_width,
    ]
    with map_to_threads(b, shape, threads) as (outer, tile, vector):
        plane = outer * planes + RegisterAxis("y", planes).expr
        column = vector * vector_width + RegisterAxis("z", vector_width).expr
        point = Point().along(axes.outer, plane).along(axes.inner, column)
        if unrolled and axes.row_axis is not None:
            row = tile * tile_height + RegisterAxis("x", tile_height).expr
            point = point.along([axes.spec.outputs[axes.row_axis]], row)
            axes = replace(axes, row_axis=None)
        compute_strip(Evaluator(b), axes, point, tile * tile_height, tile_height)
    return ScheduledKernel(b, ceil_div(math.prod(shape), threads), threads)


def _choose_vector_width(axes: StripAxes) -> int:
    if axes.downsamples_inner:
        # The source is the larger side, so its loads must be dense across a warp.
        return 1
    limit = min(8, VECTOR_BYTES // axes.spec.stores[0].value.type.bytes)
    width = math.gcd(find_multiple(num_points(axes.inner[-1:])), limit)
    while width > 1 and width * axes.loads_per_element > MAX_ROW_LOADS:
        width //= 2
    return width


def _choose_planes(axes: StripAxes, width: int, height: int, wanted_threads: int) -> int:
    """A thread with little to do takes several planes, which share their taps and their latency."""
    elements = hint(num_points(axes.spec.kept + axes.spec.outputs))
    planes = math.gcd(find_multiple(num_points(axes.outer)), 4)
    # A symbolic width allows only narrow vectors, and planes make up for those at any size.
    elements_per_plane = width if is_symbolic(num_points(axes.inner[-1:])) else 16
    while planes > 1:
        has_little_work = planes * width * max(4 * height, axes.loads_per_element) <= 16
        fills_chip = elements >= elements_per_plane * planes * wanted_threads
        if has_little_work and fills_chip:
            break
        planes //= 2
    return planes


def _choose_unrolled_height(axes: StripAxes, width: int) -> int | None:
    """Return how many rows to compute with no loop, or None if a sliding window saves more."""
    if axes.row_axis is None:
        return None
    spec, row_taps = axes.spec, axes.spec.taps[axes.row_axis]
    loads_per_row = width * axes.loads_per_element
    if hint(spec.sources[axes.row_axis].extent) > hint(axes.height):
        # The rows shrink, so they share few loads.
        return 1 if row_taps.count * loads_per_row <= MAX_TILE_LOADS // 4 else None
    if read_table(row_taps.first) is None:  # It is not known which rows share their loads.
        return min(4, MAX_TILE_ELEMENTS // width) if row_taps.count == 1 else None
    if axes.inner[-1] in spec.outputs:
        column_taps = spec.taps[spec.outputs.index(axes.inner[-1])]
        if (starts := find_shared_starts(column_taps, width)) is not None:
            loads_per_row = (
                axes.loads_per_element // column_taps.count * (starts.max() + column_taps.count)
            )
    for height in range(min(16, MAX_TILE_ELEMENTS // width), 1, -1):
        if (starts := find_shared_starts(row_taps, height)) is not None:
            source_rows = starts.max() + row_taps.count
            if ceil_div(spec.source.type.bytes, 4) * loads_per_row * source_rows <= MAX_TILE_LOADS:
                return height
    return None
