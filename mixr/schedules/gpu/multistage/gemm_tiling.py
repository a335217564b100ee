"""This lists the tilings of the multistage GEMM."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.schedules.builder import next_power_of_two
from mixr.schedules.gpu.common.layout import EPILOGUE_N, WARP_M
from mixr.schedules.gpu.common.lengths import count_tiles, count_typical
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.multistage.pipeline import (
    MAX_THREADS,
    can_use_cp_async,
    count_stage_bytes,
    count_staging_registers,
)
from mixr.schedules.gpu.multistage.warp_mma import WarpMma, select_warp_mma
from mixr.targets import Gpu

SPARE_REGISTERS = 40
"""A thread keeps this many for addresses and counters."""


@dataclass(frozen=True)
class MultistageGemmTiling:
    """A block's tile is `block_m` by `block_n`, and a grid of warps cuts it into warp tiles."""

    spec: Contract
    gpu: Gpu
    mma: Mma
    lhs: TiledOperand
    rhs: TiledOperand
    warps_along_m: int
    warps_along_n: int
    stages: int

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.block_m,
            "block_n": self.block_n,
            "warps": self.warps,
            "stages": self.stages,
        }

    @property
    def block_m(self) -> int:
        return self.lhs.block_mn

    @property
    def block_n(self) -> int:
        return self.rhs.block_mn

    @property
    def block_k(self) -> int:
        return self.lhs.block_k

    @property
    def warp_m(self) -> int:
        return self.block_m // self.warps_along_m

    @property
    def warp_n(self) -> int:
        return self.block_n // self.warps_along_n

    @property
    def warps(self) -> int:
        return self.warps_along_m * self.warps_along_n

    @property
    def threads(self) -> int:
        return self.warps * self.gpu.warp_size

    @property
    def grid(self) -> tuple[int, int, int]:
        """This counts the tiles along the batch, m and n."""
        return num_points(self.spec.batch), self.lhs.num_tiles, self.rhs.num_tiles

    @property
    def epilogue_width(self) -> int:
        """The epilogue takes this many of a warp's columns at a time."""
        return EPILOGUE_N

    @property
    def registers(self) -> int:
        """This estimates the registers of a thread."""
        acc = self.warp_m * self.warp_n // self.gpu.warp_size * self.mma.accumulator.bytes // 4
        count = SPARE_REGISTERS + acc
        count += count_staging_registers((self.lhs, self.rhs), self.threads, self.gpu)
        if not isinstance(self.mma, WarpMma):
            return count + 2 * acc  # Multiply-adds hold their operands, and sum each stage apart.
        # Fragments are read one slice ahead, so there are two sets of them.
        count += 2 * self.mma.count_fragment_registers(self.warp_m, self.warp_n)
        return count + acc if self.mma.sums_slices_apart else count

    @property
    def shared_bytes(self) -> int:
        return self.stages * count_stage_bytes((self.lhs, self.rhs), self.threads)

    @property
    def fits(self) -> bool:
        return (
            self.shared_bytes <= self.gpu.shared_bytes_per_block
            and self.registers <= self.gpu.registers_per_thread
            and self.warp_n % self.spec.count_combined(self.spec.n) == 0
        )


def list_tilings(spec: Contract, gpu: Gpu) -> Iterator[MultistageGemmTiling]:
    mma = select_warp_mma(gpu, (spec.lhs, spec.rhs), spec.accumulator, spec.tf32)
    if mma is None:
        mma = Fma(spec.accumulator)
    lhs = mma.make_operand(spec.lhs, spec.m, spec.k)
    rhs = mma.make_operand(spec.rhs, spec.n, spec.k)
    block_k = mma.choose_block_k(num_points(spec.k))
    steps = count_steps(spec, block_k)
    # A tile that goes through registers can be only one stage ahead.
    max_stages = 4 if can_use_cp_async(lhs, gpu) and can_use_cp_async(rhs, gpu) else 2
    warp_counts = [n for n in (8, 4, 2, 1) if n * gpu.warp_size <= MAX_THREADS]

    for block_m, block_n, warps in itertools.product(
        list_block_sizes(lhs), list_block_sizes(rhs), warp_counts
    ):
        if warp_grid := choose_warp_grid(block_m, block_n, warps, mma.find_n_granule(rhs)):
            tiles = lhs.with_tile(block_m, block_k), rhs.with_tile(block_n, block_k)
            for stages in range(min(steps, 2), min(steps, max_stages) + 1):
                yield MultistageGemmTiling(spec, gpu, mma, *tiles, *warp_grid, stages)


def count_steps(spec: Contract, block_k: int) -> int:
    """Return the steps of the main loop. A symbolic count is typical, and allows two stages."""
    steps = count_tiles(num_points(spec.k), block_k)
    return max(hint(steps), 2) if sizes.is_symbolic(steps) else steps


def list_block_sizes(operand: TiledOperand) -> list[int]:
    limit = max(32, next_power_of_two(count_typical(operand.mn_axes)))
    return [size for size in (256, 128, 64, 32, 16) if size <= limit]


def choose_warp_grid(
    block_m: int, block_n: int, warps: int, n_granule: int
) -> tuple[int, int] | None:
    """Return the warps along m and n that make the squarest warp tile, since that reads least."""
    if warps < 4 and (block_m // WARP_M) * (block_n // n_granule) > warps:
        return None  # So few warps serve only a tile that has no work for more.
    grids = [(along_m, warps // along_m) for along_m in (8, 4, 2, 1) if along_m <= warps]
    even = [(m, n) for m, n in grids if block_m % (m * WARP_M) == block_n % (n * n_granule) == 0]
    return min(even, key=lambda grid: block_m // grid[0] + block_n // grid[1], default=None)
