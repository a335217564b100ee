"""This cost model ranks the tilings of a direct convolution by their estimated cycles.

A warp's arithmetic and its accesses to the L1 cache overlap. It also waits for each line of pixels,
which only other warps can hide, so a tile that takes many registers pays for that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mixr.algebra.hints import hint
from mixr.algebra.index import Var, num_points
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.traits import LINE_BYTES
from mixr.schedules.gpu.common.estimates import BlockUsage, estimate_blocks, smooth_max
from mixr.schedules.gpu.convolution.direct_tiling import DirectTiling, count_line_pixels
from mixr.targets import Gpu
from mixr.targets.costs import CostModel

SPARE_REGISTERS = 32
"""A thread keeps this many for addresses and predicates."""


@dataclass(frozen=True)
class DirectCosts(CostModel):
    """A coefficient is in cycles of one multiprocessor for one warp, unless its name gives another unit."""

    NAME = "direct_convolution"

    fma: float
    operation: float
    """This is for a conversion of a pixel, or one operation of the epilogue."""
    access: float
    """A load comes with its address, its predicate, and the zeros that stand for padding."""
    warp_setup: float
    pixel_line: float
    """The caches take this long to serve one of the lines that a load of pixels touches."""
    weight_line: float
    store_line: float
    line_latency: float
    """A thread waits this long for each row of the image, if its window is unrolled."""
    rolled_line_latency: float
    load_latency: float
    """It waits this much longer for each load."""
    block_latency: float
    cold_code: float
    """Each multiprocessor takes this long to fetch the code of one unrolled multiply-add."""
    cold_access: float
    """It takes this long to fetch the code of one unrolled load."""
    masked_access: float
    """A load that may fall outside the image costs this much more."""
    masked_latency: float
    """A thread waits this much longer for such a load."""
    fma_latency: float
    """It waits this long for each multiply-add."""
    bandwidth_share: float


def estimate_cycles(t: DirectTiling, threads: int, gpu: Gpu, costs: DirectCosts) -> float:
    conv, spec, steps = t.conv, t.conv.spec, hint(num_points(t.conv.looped_taps))
    taps = steps * num_points([conv.height.tap, conv.width.tap])
    weight_bytes = t.weights_per_tap * spec.accumulator.bytes
    weight_loads = taps * ceil_div(weight_bytes, GPU_VECTOR_BYTES)
    rows = steps * count_line_pixels(conv.height, t.tile_height)
    loads, size = rows * _count_row_loads(t), spec.stores[0].value.type.bytes
    stores = t.sums / _measure_vector(conv.result_steps, t.extents, size)

    conversions = 0 if spec.lhs.type is spec.accumulator else rows * t.line_elements
    arithmetic = costs.warp_setup + costs.fma * (steps * t.unrolled_fmas)
    arithmetic += costs.operation * (conversions + t.sums * conv.epilogue_ops)
    arithmetic += costs.access * (loads + weight_loads + stores)
    pixel_steps = dict(conv.image_steps)
    for axis in conv.height, conv.width:
        pixel_steps[axis.row] = pixel_steps.get(axis.pixel, 0) * axis.stride
    caches = costs.pixel_line * (loads * _count_lines(t, pixel_steps, spec.lhs.type.bytes, gpu))
    caches += costs.weight_line * (taps * weight_bytes * gpu.warp_size / LINE_BYTES)
    caches += costs.store_line * (stores * _count_lines(t, conv.result_steps, size, gpu))

    busy = threads / gpu.warp_size * smooth_max(arithmetic, caches, sharpness=2)
    waits = rows * (costs.rolled_line_latency if steps > 1 else costs.line_latency)
    waits += costs.block_latency + costs.load_latency * (loads + weight_loads)
    masked = loads * _estimate_masked_share(t)
    busy += threads / gpu.warp_size * costs.masked_access * masked
    waits += costs.masked_latency * masked + costs.fma_latency * steps * t.unrolled_fmas
    usage = BlockUsage(threads, SPARE_REGISTERS + t.tile_bytes // 4, 0)
    compute = estimate_blocks(gpu, ceil_div(t.typical_threads, threads), usage, busy, waits)
    memory = conv.bytes_moved / (costs.bandwidth_share * gpu.bytes_per_cycle)
    fetch = costs.cold_code * t.unrolled_fmas + costs.cold_access * (loads + weight_loads) / steps
    return smooth_max(compute, memory, sharpness=3) + fetch


def _estimate_masked_share(t: DirectTiling) -> float:
    """Return the share of a tile's pixels that lie outside the image for some thread."""
    share = 1.0
    for axis, n in (t.conv.height, t.tile_height), (t.conv.width, t.tile_width):
        pixels = count_line_pixels(axis, n)
        overhang = -axis.row.extent % n
        unsafe = axis.tap.extent - 1 + (n - 1 if is_symbolic(overhang) else overhang) * axis.stride
        share *= max(0, pixels - unsafe) / pixels
    return 1 - share


def _count_row_loads(t: DirectTiling) -> float:
    """Return the loads of the pixels that a tile reads from one row of the image."""
    conv, width, size = t.conv, t.conv.width, t.conv.spec.lhs.type.bytes
    held = {conv.channel: t.vector_width, conv.depth: conv.depth.extent}
    halo = max(0, width.tap.extent - width.stride) * math.prod(held.values())
    loads = halo / _measure_vector(conv.image_steps, held, size)
    if width.dilation == 1:
        held[width.pixel] = width.stride * t.tile_width
    return loads + (t.line_elements - halo) / _measure_vector(conv.image_steps, held, size)


def _count_lines(t: DirectTiling, steps: Mapping[Var, int], size: int, gpu: Gpu) -> float:
    """Return the cache lines that the lanes of one access touch."""
    moving = [axis for axis, count in t.grid.items() if hint(count) > 1 and steps.get(axis)]
    if not moving:
        return 1
    lanes = min(gpu.warp_size, hint(t.grid[moving[-1]]))
    gap = steps[moving[-1]] * t.extents.get(moving[-1], 1) * size
    return gpu.warp_size / lanes * min(lanes, max(1, lanes * gap / LINE_BYTES))


def _measure_vector(steps: Mapping[Var, int], held: Mapping[Var, int], size: int) -> int:
    """Return the elements that one access moves, if a thread holds so many along some axes."""
    run, alignment = 1, GPU_VECTOR_BYTES // size
    for axis, step in steps.items():
        if step == run and held.get(axis, 1) > 1:
            run *= held[axis]
        else:
            alignment = math.gcd(alignment, step)
    return math.gcd(run, alignment)
