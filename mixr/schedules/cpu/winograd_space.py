"""This module lists the Winograd candidates of a convolution, each with its estimated cycles.

They have the knobs of a GEMM, and `winograd` is m, the side of a tile of results.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.index import num_points
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import f32, i8, i16
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.space import Candidate
from mixr.schedules.cpu.access import count_lanes
from mixr.schedules.cpu.blocking import BlockGrid, choose_block_size
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.even_blocks import EvenGrid, Grid
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.gemm_space import (
    RankedCandidate,
    list_knobs,
    list_n_grids,
    list_problem_microkernels,
)
from mixr.schedules.cpu.integer_ranges import fits
from mixr.schedules.cpu.integer_winograd import MAX_CHANNELS, TILE, build_integer_winograd
from mixr.schedules.cpu.quantized_winograd import build_quantized_winograd
from mixr.schedules.cpu.winograd import INTERPOLATION_POINTS, TAPS, build_winograd

MIN_CHANNELS = 16
TILES_PER_TASK = 6, 8, 12, 16, 24, 32, 48, 64
INTEGER_TILES_PER_TASK = 16, 32, 64, 96, 128
SYMBOLIC_TILES_PER_TASK = 36, 48, 24, 72, 18, 12
"""Of those that are alike at a typical size, the first is best at others."""
BLOCK_N_SIZES = 32, 64, 128, 256


def estimate_candidates(problem: CpuGemmProblem) -> Iterator[RankedCandidate]:
    """Yield the Winograd candidates, of which most GEMMs have none."""
    if not _is_three_by_three(problem):
        return
    spec = problem.spec
    if spec.accumulator is not f32:
        yield from _estimate_integer_candidates(replace(problem, allows_short_pairs=False))
        return
    k_grid = BlockGrid.fit(problem.k_groups, num_points(spec.k))
    limits = SYMBOLIC_TILES_PER_TASK if is_symbolic(num_points(spec.m)) else TILES_PER_TASK
    build = build_quantized_winograd if problem.quantized else build_winograd
    for m in INTERPOLATION_POINTS:
        for m_grid in dict.fromkeys(_fit_m_grid(problem, m, tiles) for tiles in limits):
            microkernel = list_problem_microkernels(problem, m_grid.size // m**2)[0]
            for n_grid in list_n_grids(problem, microkernel, BLOCK_N_SIZES):
                blocking = CacheBlocking(problem, microkernel, m_grid, n_grid, k_grid).spread()
                candidate = Candidate(list_knobs(blocking, winograd=m), partial(build, blocking, m))
                yield RankedCandidate(_estimate_cycles(blocking.typical, m), candidate)


def _estimate_integer_candidates(problem: CpuGemmProblem) -> Iterator[RankedCandidate]:
    spec, k = problem.spec, num_points(problem.spec.k)
    if not problem.widens_bytes or is_symbolic(num_points(spec.m)):
        return
    if not (fits(spec.lhs, i8) and fits(spec.rhs, i8)) or k // TAPS**2 > MAX_CHANNELS:
        return
    k_grid = BlockGrid.fit(problem.k_groups, k)
    for m_grid in dict.fromkeys(
        _fit_m_grid(problem, TILE, tiles) for tiles in INTEGER_TILES_PER_TASK
    ):
        microkernel = list_problem_microkernels(problem, m_grid.size // TILE**2)[0]
        for n_grid in list_n_grids(problem, microkernel, [*BLOCK_N_SIZES, 512]):
            blocking = CacheBlocking(problem, microkernel, m_grid, n_grid, k_grid)
            build = partial(build_integer_winograd, blocking)
            candidate = Candidate(list_knobs(blocking, winograd=TILE), build)
            yield RankedCandidate(_estimate_integer_cycles(blocking), candidate)


def _estimate_integer_cycles(blocking: CacheBlocking) -> float:
    spec, cpu, microkernel = blocking.problem.spec, blocking.problem.cpu, blocking.microkernel
    area, channels = (TILE + TAPS - 1) ** 2, num_points(spec.k) // TAPS**2
    tiles, block_n, lanes = blocking.m.size // TILE**2, blocking.n.size, count_lanes(cpu, i16)
    calls = ceil_div(tiles, microkernel.mr) * (block_n // microkernel.nr)
    cycles = area * microkernel.estimate_cycles(tiles, block_n) * channels
    cycles += area * calls * COSTS.winograd_microkernel_call
    cycles += COSTS.winograd_filter_transform * channels * block_n / lanes
    cycles += (
        tiles
        * (channels + block_n)
        * (COSTS.winograd_transform * area / lanes + COSTS.transpose * TILE**2)
    )
    working_set = i16.bytes * area * channels * (tiles + microkernel.nr)
    cycles *= COSTS.estimate_cache_slowdown(
        working_set, cpu.cache_bytes, COSTS.winograd_cache_share
    )
    return COSTS.estimate_makespan(cycles * blocking.tasks, blocking.tasks, cpu.threads)


def _is_three_by_three(problem: CpuGemmProblem) -> bool:
    """Tell whether a GEMM is a dense 3x3 convolution, with constant weights and stride 1."""
    spec, axes = problem.spec, problem.conv_axes
    if len(axes) != 2 or problem.is_depthwise:
        return False
    if any(axis.tap.extent != TAPS or axis.stride != 1 or axis.dilation != 1 for axis in axes):
        return False
    if problem.m_groups[-2:] != [(axis.row,) for axis in axes]:
        return False
    if len(problem.k_groups) != 3:  # Beside the two axes of taps, the channels must be one group.
        return False
    if not problem.prepacks_rhs or spec.count_combined(spec.m) > 1:
        return False
    return min(num_points(spec.k) // TAPS**2, num_points(spec.n)) >= MIN_CHANNELS


def _fit_m_grid(problem: CpuGemmProblem, m: int, tiles: int) -> Grid:
    """Choose blocks of about so many whole tiles. The last two groups are the image's."""
    if is_symbolic(num_points(problem.spec.m)):
        units = [*(1 for _ in problem.m_groups[:-2]), m, m]
        return EvenGrid.fit(problem.m_groups, tiles * m**2, units, is_image=True)
    sizes: list[int] = []
    for group in reversed(problem.m_groups):
        tile_side = m if len(sizes) < 2 else 1
        tiles_along = ceil_div(num_points(group), tile_side)
        sizes.insert(0, tile_side * choose_block_size(tiles_along, max(tiles, 1)))
        tiles //= tiles_along
    return BlockGrid(tuple(problem.m_groups), tuple(sizes))


def _estimate_cycles(blocking: CacheBlocking, m: int) -> float:
    spec, cpu, microkernel = blocking.problem.spec, blocking.problem.cpu, blocking.microkernel
    area, channels = (m + TAPS - 1) ** 2, num_points(spec.k) // TAPS**2
    tiles, block_n = blocking.m.size // m**2, blocking.n.size

    # Each of the `area` GEMMs overlaps with fetching the next one's weights.
    calls = ceil_div(tiles, microkernel.mr) * (block_n // microkernel.nr)
    multiplying = microkernel.estimate_cycles(tiles, block_n) * channels
    multiplying += calls * COSTS.winograd_microkernel_call
    weight_bytes = area * channels * num_points(spec.n) * f32.bytes
    if weight_bytes > COSTS.winograd_cached_weights * cpu.cache_bytes:
        per_weight = COSTS.winograd_weight_from_memory
    else:
        per_weight = COSTS.copy
    shorter, longer = sorted((multiplying, per_weight * channels * block_n))
    cycles = area * (longer + COSTS.winograd_unhidden_fraction * shorter)
    if blocking.problem.quantized:  # It fetches little, but transforms its filters itself.
        vectors = channels * block_n / microkernel.lanes
        cycles = area * (multiplying + COSTS.winograd_quantized_filter * vectors)
        cycles += COSTS.decode * TAPS**2 * channels * block_n

    # Each channel of a tile, in or out, is transformed once and copied twice.
    per_channel = COSTS.winograd_transform * area / count_lanes(cpu) + 2 * COSTS.copy * m * m
    cycles += tiles * (channels + block_n) * per_channel

    working_set = f32.bytes * (tiles * area + blocking.m.size) * (channels + block_n)
    cycles *= COSTS.estimate_cache_slowdown(
        working_set, cpu.cache_bytes, COSTS.winograd_cache_share
    )
    if not blocking.problem.quantized:
        room_for_weights = COSTS.winograd_weight_cache_share * cpu.cache_bytes
        cycles *= max(1, f32.bytes * channels * block_n / room_for_weights) ** 0.5
    return COSTS.estimate_makespan(cycles * blocking.tasks, blocking.tasks, cpu.threads)
