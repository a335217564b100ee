"""This module lists a GEMM's candidate schedules on a CPU, each with its estimated cycles.

A candidate has a register tile (the knobs `mr` and `nr`) and cache blocks (`block_m`, `block_n` and
`block_k`, which BLIS calls mc, nc and kc).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import ceil_div, previous_power_of_two, round_up
from mixr.schedules.common.space import Candidate, Knobs
from mixr.schedules.cpu.access import TRANSPOSE_TILE
from mixr.schedules.cpu.blocking import BlockGrid, choose_block_size
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.even_blocks import EvenGrid, Grid
from mixr.schedules.cpu.gemm import build_gemm
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.gemm_cost import CpuGemmEstimator
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.microkernel import (
    K_BLOCK_STEPS,
    K_UNROLL,
    MAX_VECTORS,
    MIN_SHORT_STRIP,
    MicroKernel,
    list_microkernels,
)

BLOCK_M_SIZES = 12, 24, 48, 96, 192, 288, 512
SYMBOLIC_BLOCK_M_SIZES = 192, 288, 96, 512, 48
"""Of those that are alike at a typical size, the first is best at others."""
BLOCK_N_SIZES = 32, 64, 128, 256, 512
GEMV_BLOCK_N_SIZES = *BLOCK_N_SIZES, 1024, 2048, 4096
GEMV_STREAMS = 4, 8, 16
"""A block of a B that is read in place may have so many rows. Each is one stream from memory."""
MIN_GEMV_BLOCK = 8192
"""Such a block gets more rows if it would have fewer elements than this."""
DECODED_BLOCK_K_SIZES = 4096, 1024
"""Weights that are decoded in registers are summed by units, so a long block of k stays accurate."""
DECODING_REGISTERS = 4
"""A tile that decodes its weights needs so many registers, and 2 more for each of its vectors."""
MICROKERNELS_TRIED = 3
DEPTHWISE_MR = 8, 6


class RankedCandidate(NamedTuple):
    """This is a candidate with its estimated time."""

    cycles: float
    candidate: Candidate


def estimate_candidates(problem: CpuGemmProblem) -> Iterator[RankedCandidate]:
    """Yield each combination of a micro-kernel and cache blocks, in no particular order."""
    estimator = CpuGemmEstimator(problem)
    n_sizes = GEMV_BLOCK_N_SIZES if problem.has_few_rows else BLOCK_N_SIZES
    for microkernel in _choose_microkernels(problem):
        for m in _list_m_grids(problem, microkernel):
            for n in list_n_grids(problem, microkernel, n_sizes):
                blockings = [
                    CacheBlocking(problem, microkernel, m, n, k).spread()
                    for k in _list_k_grids(problem, n)
                ]
                cycles = estimator.estimate_cycles(blockings[0])
                for blocking in blockings:
                    candidate = Candidate(list_knobs(blocking), partial(build_gemm, blocking))
                    yield RankedCandidate(cycles, candidate)
                    cycles *= COSTS.other_block_k_factor


def list_knobs(blocking: CacheBlocking, winograd: int = 0) -> Knobs:
    return {
        "block_m": blocking.m.size,
        "block_n": blocking.n.size,
        "block_k": blocking.k.size,
        "mr": blocking.microkernel.mr,
        "nr": blocking.microkernel.nr,
        "vectorize_m": int(blocking.problem.is_swapped),
        "winograd": winograd,
    }


def list_balanced_sizes(length: int, limits: Sequence[int], threads: int) -> list[int]:
    """List block sizes within these limits, and smaller ones whose blocks divide among the threads."""
    counts = [ceil_div(length, limit) for limit in limits]
    counts += [round_up(count, threads) for count in counts]
    return [ceil_div(length, count) for count in dict.fromkeys(counts)]


def list_problem_microkernels(problem: CpuGemmProblem, m: int) -> list[MicroKernel]:
    """List the micro-kernels that can read a GEMM's B, the quickest for so many rows first."""
    spec = problem.spec
    if is_symbolic(m) and hint(m) >= MIN_SHORT_STRIP:
        m = SYMBOLIC_BLOCK_M_SIZES[0]  # With short strips, one tile serves all but the least m.
    ranked = list_microkernels(
        problem.cpu, problem.instruction, m, num_points(spec.n), problem.has_every_tile
    )
    if is_symbolic(num_points(spec.m)) and not problem.keeps_strips_in_lines:
        ranked = [kernel.allow_short_strips() for kernel in ranked]
    return [kernel for kernel in ranked if kernel.nr % (problem.shared_width or 1) == 0]


def _choose_microkernels(problem: CpuGemmProblem) -> list[MicroKernel]:
    ranked = list_problem_microkernels(problem, num_points(problem.spec.m))
    if problem.decodes_in_registers:  # One strip has all the rows, so no weight is decoded twice.
        mr, lanes = max(hint(num_points(problem.spec.m)), 1), ranked[0].lanes
        vectors = (problem.cpu.vector_registers - DECODING_REGISTERS) // (mr + 2)
        vectors = previous_power_of_two(min(vectors, MAX_VECTORS))
        return [MicroKernel(problem.instruction, mr, vectors, lanes)]
    if problem.has_every_tile and not problem.is_depthwise:
        return ranked
    if not problem.is_depthwise:  # No other tile may win by dividing a typical m.
        return ranked[: 1 if is_symbolic(num_points(problem.spec.m)) else MICROKERNELS_TRIED]
    # Neighbours along one line of the image share their loads, so the tile is tall and narrow.
    line = num_points(problem.m_groups[-1])
    return [replace(ranked[0], mr=choose_block_size(line, mr), vectors=1) for mr in DEPTHWISE_MR]


def _list_m_grids(problem: CpuGemmProblem, microkernel: MicroKernel) -> Sequence[Grid]:
    """List blocks of m that hold whole strips, or whole segments of a store's reduction."""
    spec = problem.spec
    combined_rows = spec.count_combined(spec.m)
    unit = combined_rows if combined_rows > 1 else microkernel.mr
    if is_symbolic(num_points(spec.m)):
        return _list_even_m_grids(problem, unit)
    grids: list[BlockGrid] = []
    for size in list_balanced_sizes(num_points(spec.m), BLOCK_M_SIZES, problem.cpu.threads):
        grid = BlockGrid.fit(problem.m_groups, size, unit)
        if problem.is_depthwise:  # No strip may cross from one line of the image to the next.
            grid = replace(grid, sizes=(*grid.sizes[:-1], round_up(grid.sizes[-1], unit)))
        grids.append(grid)
    return list(dict.fromkeys(grids))


def _list_even_m_grids(problem: CpuGemmProblem, unit: int) -> list[EvenGrid]:
    """List the grids of a symbolic m. Where strips may cross lines, those need no multiple of `unit`."""
    spec, (*outer, line) = problem.spec, problem.m_groups
    if outer and spec.count_combined(spec.m) == 1 and not problem.keeps_strips_in_lines:
        is_cut = is_symbolic(num_points(line))
        unit = TRANSPOSE_TILE if problem.epilogue.transposes and is_cut else 1
    units, is_image = [*(1 for _ in outer), unit], len(problem.conv_axes) > 1
    fit = partial(EvenGrid.fit, problem.m_groups, units=units, is_image=is_image)
    return list(dict.fromkeys(map(fit, SYMBOLIC_BLOCK_M_SIZES)))


def list_n_grids(
    problem: CpuGemmProblem, microkernel: MicroKernel, limits: Sequence[int]
) -> Sequence[Grid]:
    """List blocks of n that hold whole panels, and whole segments of a store's reduction."""
    axes, n = problem.spec.n, num_points(problem.spec.n)
    unit = math.lcm(microkernel.nr, problem.spec.count_combined(axes))
    if is_symbolic(n):
        return list(dict.fromkeys(EvenGrid.fit([axes], size, [unit]) for size in reversed(limits)))
    balanced = list_balanced_sizes(n, limits, problem.cpu.threads)
    sizes = [choose_block_size(n, size, unit) for size in balanced]
    return [BlockGrid((axes,), (size,)) for size in dict.fromkeys(sizes)]


def _list_k_grids(problem: CpuGemmProblem, n: Grid) -> list[BlockGrid]:
    """List blocks of k, the default first."""
    limits = [steps * problem.instruction.k_pack for steps in K_BLOCK_STEPS]
    if problem.decodes_in_registers:
        limits = DECODED_BLOCK_K_SIZES
    elif problem.reads_rhs_in_place:
        # Too many streams cost a wide block more than too few cost a narrow one.
        width = min(2 * n.typical.size, n.size) if isinstance(n, EvenGrid) else n.size
        limits = [min(max(rows, MIN_GEMV_BLOCK // width), limits[0]) for rows in GEMV_STREAMS]
    return list(dict.fromkeys(_fit_k_grid(problem, limit) for limit in limits))


def _fit_k_grid(problem: CpuGemmProblem, limit: int) -> BlockGrid:
    """Fit whole iterations of the unrolled loop, unless many taps would make the sums too long."""
    k_pack = problem.instruction.k_pack
    unrolled = K_UNROLL * k_pack
    if problem.conv_axes:
        unrolled *= 2
    unrolled = max(unrolled, problem.lhs_unit)
    lower_limit = limit * 4 // 5
    for size, multiple in (limit, unrolled), (lower_limit, unrolled):
        grid = BlockGrid.fit(problem.k_groups, size, multiple, problem.tap_groups)
        if grid.size <= 1.2 * limit:
            return grid
    return BlockGrid.fit(problem.k_groups, lower_limit, problem.lhs_unit, problem.tap_groups)
