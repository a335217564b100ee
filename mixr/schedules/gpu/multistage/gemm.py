"""A contraction in lockstep: a block makes one tile, and its warps form a grid over that."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra.index import delinearize, num_points
from mixr.algebra.kernel_spec import Contract
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.layout import PART, WARP_ROWS
from mixr.schedules.gpu.common.mma import Fma, Mma, depth_step
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.common.order import in_bands, with_inner_columns
from mixr.schedules.gpu.multistage.fragments import WarpMma, matrix_unit
from mixr.schedules.gpu.multistage.pipeline import (
    Pipeline,
    copies_itself,
    stage_bytes,
    staging_words,
)
from mixr.targets import Gpu

BAND = 8
SPARE_REGISTERS = 40
"""For addresses and counters."""
MAX_THREADS = 256


@dataclass(frozen=True)
class Tiling:
    spec: Contract
    gpu: Gpu
    mma: Mma
    lhs: Operand
    rhs: Operand
    grid: tuple[int, int]
    """Warps down the rows, and across the columns."""
    stages: int

    @property
    def knobs(self) -> dict[str, int]:
        sizes = {"block_m": self.lhs.width, "block_n": self.rhs.width}
        return sizes | {"warps": math.prod(self.grid), "stages": self.stages}

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * self.gpu.warp_size

    @property
    def part(self) -> tuple[int, int]:
        """A warp's rows and columns."""
        return self.lhs.width // self.grid[0], self.rhs.width // self.grid[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns = (ceil_div(num_points(o.across), o.width) for o in (self.lhs, self.rhs))
        return num_points(self.spec.batch), rows, columns

    @property
    def shared_bytes(self) -> int:
        return self.stages * stage_bytes((self.lhs, self.rhs), self.threads)

    @property
    def registers(self) -> int:
        sums = math.prod(self.part) // self.gpu.warp_size * self.mma.accumulator.bytes // 4
        # Fragments are read a slice ahead. Multiply-adds sum each stage apart.
        more = 2 * sums
        if isinstance(self.mma, WarpMma):
            more = 2 * self.mma.fragment_words(*self.part) + sums * self.mma.sums_apart
        staged = staging_words((self.lhs, self.rhs), self.threads, self.gpu)
        return sums + more + staged + SPARE_REGISTERS

    @property
    def fits(self) -> bool:
        gpu, spec = self.gpu, self.spec
        return (
            self.shared_bytes <= gpu.shared_bytes_per_block
            and self.registers <= gpu.registers_per_thread
            and self.part[1] % spec.count_combined(spec.n) == 0
        )

    @property
    def cycles(self) -> float:
        """An estimate for one multiprocessor, from the chip's rates."""
        operands, rates = (self.lhs, self.rhs), dict(self.gpu.rates)
        terms = 2 * self.lhs.width * self.rhs.width * self.lhs.step
        arithmetic = terms / rates.get(self.mma.unit, rates["f32"])
        read = math.prod(self.grid) * sum(self.part) * self.lhs.step * self.mma.inputs.bytes
        moved = sum(
            stage_bytes([o], self.threads) * (1 if o.loads_in_runs else 4) for o in operands
        )
        work = arithmetic + 0.3 * read / SWIZZLE_BYTES + moved / 100
        # Smaller blocks share a multiprocessor, and fill each other's waits.
        waits = 700 / max(self.stages - 1, 1) * self.threads / MAX_THREADS
        steps = ceil_div(num_points(self.spec.k), self.lhs.step)
        waves = ceil_div(math.prod(self.shape), self.gpu.multiprocessors)
        return waves * (steps * (work + waits) + 500 + self.lhs.width * self.rhs.width / 16)


def contract(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    fitting = (tiling for tiling in _tilings(with_inner_columns(spec), gpu) if tiling.fits)
    ranked = sorted(fitting, key=lambda tiling: tiling.cycles)
    return (Candidate(tiling.knobs, partial(_contract, tiling)) for tiling in ranked)


def _tilings(spec: Contract, gpu: Gpu) -> Iterator[Tiling]:
    mma = matrix_unit(gpu, (spec.lhs, spec.rhs), spec.accumulator, spec.tf32) or Fma(
        spec.accumulator
    )
    lhs = mma.operand(spec.lhs, spec.m, spec.k)
    rhs = mma.operand(spec.rhs, spec.n, spec.k)
    step = depth_step(mma, num_points(spec.k))
    steps, granule = ceil_div(num_points(spec.k), step), mma.granule_for(rhs)
    deepest = 4 if copies_itself(lhs, gpu) and copies_itself(rhs, gpu) else 2
    heights, widths = (
        [n for n in (256, 128, 64, 32, 16) if n <= max(32, next_power_of_two(num_points(o.across)))]
        for o in (lhs, rhs)
    )
    for rows, columns, warps in itertools.product(heights, widths, (8, 4, 2, 1)):
        grids = [(n, warps // n) for n in (8, 4, 2, 1) if n <= warps]
        grids = [(n, m) for n, m in grids if rows % (n * WARP_ROWS) == columns % (m * granule) == 0]
        few = warps < 4 and (rows // WARP_ROWS) * (columns // granule) > warps
        if grids and warps * gpu.warp_size <= MAX_THREADS and not few:
            grid = min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])
            tiles = lhs.tiled(rows, step), rhs.tiled(columns, step)
            for stages in range(min(steps, 2), min(steps, deepest) + 1):
                yield Tiling(spec, gpu, mma, *tiles, grid, stages)


def _contract(t: Tiling) -> Scheduled:
    spec, (batches, rows, columns), (height, width) = t.spec, t.shape, t.part
    block = Block(t.gpu, t.threads, math.prod(t.shape))
    warp = block.b.bind_variable(block.warp_value, math.prod(t.grid))
    layout = t.mma.layout(block, t.rhs.tiled(width, t.rhs.step), warp // t.grid[1])
    layout = replace(layout, height=height, left=warp % t.grid[1] * width)
    batch, within = delinearize(block.number, [batches, rows * columns])
    row, column = in_bands(block.b, within, rows, columns, min(rows, BAND))
    point, starts = Point().along(spec.batch, batch), (row * t.lhs.width, column * t.rhs.width)

    total = Pipeline(block, (t.lhs, t.rhs), t.stages).sum_over(t.mma, layout, point, starts)
    point = point.along(spec.m, starts[0] + layout.row)
    whole = point.along(spec.n, starts[1] + layout.column)
    total = repair_registers(block.evaluator, spec.terms, total, whole)
    for start in range(0, width, PART):
        part, value = layout.part(total, start, min(PART, width - start))
        here = point.along(spec.n, starts[1] + start + part.column)
        block.evaluator.store(spec.stores, here, {spec.acc: value}, partial(part.combine, spec))
    return block.scheduled(t.mma.unit)
