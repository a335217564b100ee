"""A contraction's candidate schedules on a CPU, in the order of their estimated cycles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.index import num_points
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.common.space import Candidate
from mixr.schedules.cpu.boxes import Blocks, block_size
from mixr.schedules.cpu.gemm import Blocking, contract
from mixr.schedules.cpu.problem import Problem
from mixr.schedules.cpu.staging import distance
from mixr.schedules.cpu.tiles import UNROLL, Tile
from mixr.schedules.cpu.windows import windows_of

DEPTHS = 256, 128, 512
"""In steps of a tile. The first is the default: longer sums in one register lose accuracy."""
TASK_CYCLES, RUN_CYCLES = 400, 40
COPY, TRANSPOSE, GATHER, FETCH = 0.3, 0.8, 3.0, 0.15
"""Cycles for an element: copied in each way, and read in place from beyond the core's caches."""

Estimate = tuple[float, Candidate]


def makespan(total: float, tasks: int, threads: int) -> float:
    """Threads end up to a task apart, even where the tasks divide evenly."""
    each = total / tasks + TASK_CYCLES
    return (ceil_div(tasks, threads) + 0.15 * (threads > 1)) * each


def part_sizes(length: int, sizes: list[int], threads: int) -> list[int]:
    """Those sizes, and smaller ones with which the parts divide among the threads."""
    counts = [ceil_div(length, size) for size in sizes]
    counts += [round_up(count, threads) for count in counts]
    return [ceil_div(length, count) for count in dict.fromkeys(counts)]


def column_blocks(problem: Problem, tile: Tile, sizes: list[int]) -> list[Blocks]:
    group, length = problem.spec.n, num_points(problem.spec.n)
    unit = math.lcm(tile.width, problem.spec.count_combined(group))
    sizes = [block_size(length, n, unit) for n in part_sizes(length, sizes, problem.cpu.threads)]
    return [Blocks((group,), (size,)) for size in dict.fromkeys(sizes)]


def estimates(problem: Problem, across: int) -> Iterator[Estimate]:
    spec, cpu, factors = problem.spec, problem.cpu, problem.factors
    rows, columns = num_points(spec.m), num_points(spec.n)
    tall = problem.spec.count_combined(spec.m)
    moves = _moves(problem)
    tiles = Tile.choices(cpu, factors, rows, columns)[:3]
    if problem.is_depthwise:  # Neighbours along one line of the image share their loads.
        line = num_points(problem.rows[-1])
        tiles = [replace(tiles[0], rows=block_size(line, n), vectors=1) for n in (8, 6)]
    for tile in tiles:
        sizes = part_sizes(rows, [12, 24, 48, 96, 192, 288, 512], cpu.threads)
        unit = tall if tall > 1 else tile.rows
        boxes = [Blocks.fit(problem.rows, n, unit) for n in sizes]
        if problem.is_depthwise:
            boxes = [replace(x, sizes=(*x.sizes[:-1], round_up(x.sizes[-1], unit))) for x in boxes]
        for row_blocks in dict.fromkeys(boxes):
            widths = [32, 64, 128, 256, 512] + [1024, 2048, 4096] * problem.has_few_rows
            for blocks in column_blocks(problem, tile, widths):
                depths = [n * factors.together for n in DEPTHS]
                if problem.reads_right_in_place:  # Each step of depth is a stream from memory.
                    depths = [min(max(n, 8192 // blocks.size), depths[0]) for n in (4, 8, 16)]
                fits = (_depth_blocks(problem, n) for n in depths)
                cycles = 0.0
                for rank, depth in enumerate(dict.fromkeys(fits)):
                    blocking = Blocking(problem, tile, row_blocks, blocks, depth)
                    knobs = {
                        "block_m": row_blocks.size,
                        "block_n": blocks.size,
                        "block_k": depth.size,
                    }
                    knobs |= {
                        "mr": tile.rows,
                        "nr": tile.width,
                        "vectorize_m": across,
                        "winograd": 0,
                    }
                    # Other depths are left to the tuner.
                    cycles = cycles * 1.1 if rank else _cycles(blocking, moves)
                    yield cycles, Candidate(knobs, partial(contract, blocking))


def _depth_blocks(problem: Problem, most: int) -> Blocks:
    """With whole trips of the unrolled loop, unless many taps would then make the sums too long."""
    together = problem.factors.together
    unit, fewer = UNROLL * together * (1 + bool(problem.windows)), most * 4 // 5
    options = [(most, unit), (fewer, unit), (fewer, together)]
    fits = [Blocks.fit(problem.depth, *option, problem.taps) for option in options]
    return next((blocks for blocks in fits if blocks.size <= 1.2 * most), fits[-1])


def _moves(problem: Problem) -> tuple[float, float, float]:
    """Cycles for an element of the left operand, of the right one, and of the result."""
    spec = problem.spec
    left = COPY if problem.windows or distance(spec.lhs, problem.depth[-1]) == 1 else TRANSPOSE
    right = COPY if distance(spec.rhs, spec.n) == 1 else TRANSPOSE
    right = GATHER if windows_of(spec.transpose()) else right
    return (
        FETCH if problem.reads_left_in_place else left,
        FETCH / 2 if problem.is_prepared else right,
        TRANSPOSE if problem.epilogue.transposes else FETCH,
    )


def _cycles(blocking: Blocking, moves: tuple[float, float, float]) -> float:
    problem, tile, rows, columns = blocking.problem, blocking.tile, blocking.rows, blocking.columns
    spec, cpu = problem.spec, problem.cpu
    height, width, depth = num_points(spec.m), num_points(spec.n), num_points(spec.k)
    short = -num_points(rows.groups[-1]) % rows.sizes[-1] if rows.size == rows.sizes[-1] else 0
    strips = rows.count * ceil_div(rows.size, tile.rows) - short // tile.rows
    visit = 20 + tile.rows * tile.vectors
    tiles = strips * ceil_div(width, tile.width)
    total = tiles * (tile.cycles(1, 1) * depth + visit * blocking.depth.count)

    kept = math.prod(
        w.length(n := rows.sizes[rows.groups.index((w.row,))], w.tap.extent) / (n * w.tap.extent)
        for w in problem.windows
    )
    left, right, stored = moves
    total += height * depth * kept * left * (width if problem.is_depthwise else columns.count)
    total += width * depth * right * rows.count
    # A short run of a row starts the hardware's prefetcher anew.
    runs = height + depth * rows.count * (right == COPY) * (16 if problem.has_few_rows else 1)
    total += runs * (columns.count - 1) * RUN_CYCLES + height * width * stored

    size = spec.accumulator.bytes
    held = (1 + problem.is_prepared) * blocking.depth.size * columns.size * tile.factors.dtype.bytes
    held += (
        rows.size
        * columns.size
        * size
        * (blocking.depth.count > 1 or not problem.epilogue.goes_by_row)
    )
    if not problem.reads_left_in_place:
        held += (
            rows.size
            * blocking.depth.size
            * kept
            * size
            * (columns.size if problem.is_depthwise else 1)
        )
    if not problem.has_few_rows:
        total *= 1 + 0.1 * max(0, held / cpu.cache_bytes - 0.75)
    return makespan(total * num_points(spec.batch), blocking.tasks, cpu.threads)
