"""A tiling is one configuration of Hopper's GEMM, and says what that needs of the chip."""

import math
from dataclasses import dataclass
from typing import Self

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract, measure_step
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.lengths import bound_within, count_tiles, count_typical
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.staged_stores import StagedStore
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT
from mixr.schedules.gpu.hopper.epilogue import (
    PANEL_BYTES,
    TmaStores,
    count_epilogue_stage_bytes,
    count_load_registers,
    count_panel_columns,
    count_staging_bytes,
    find_epilogue_loads,
    find_staged_stores,
    find_tma_stores,
)
from mixr.schedules.gpu.hopper.patches import ImagePatch
from mixr.schedules.gpu.hopper.read_backs import Sources, find_source_registers, reads_back
from mixr.schedules.gpu.hopper.residuals import find_residuals
from mixr.schedules.gpu.hopper.split_k import (
    choose_slice_width,
    count_clusters_at_once,
    count_partial_bytes,
)
from mixr.schedules.gpu.hopper.wgmma import Wgmma, is_promoted
from mixr.schedules.gpu.tma.warp_specialization import MBARRIER_BYTES, WARPS_PER_GROUP, WGMMA_M
from mixr.support.lazy_fields import cached_property, copy_with_caches
from mixr.targets import Gpu

MAX_STAGES = 12
MAX_RESIDENT_STEPS = 16
MAX_PRELOAD_REGISTERS = 48
L1_RESERVE_BYTES, ENOUGH_STAGES = 32 * 1024, 5
"""The L1 cache has what shared memory leaves. A single wave's loads were measured to be up to a
tenth slower when blocks take the last 32 KiB, so those take it only for want of stages."""


@dataclass(frozen=True)
class HopperGemmTiling:
    """A tile of the result is `block_m` by `block_n`, and each step sums over `block_k`."""

    spec: Contract
    gpu: Gpu
    mma: Mma
    lhs: TiledOperand
    rhs: TiledOperand
    consumers: int
    ping_pong: bool = False
    patch: ImagePatch | None = None
    """With a patch, A is not loaded for each step, but once for several taps of a convolution."""
    raster_n: bool = False
    """If this is set, neighbouring blocks take neighbouring tiles along n, and else along m."""
    split_k: int = 1
    epilogue_stages: int = 2
    """Each warp has this many panels of shared memory for its TMA stores."""
    residual_stages: int = 0
    """Each warp prefetches this many panels of each residual by TMA."""
    max_stages: int | None = None
    max_raster_group: int = 16
    is_basic: bool = False
    """A basic tiling has no staged stores and no panels of bytes, widens f8 to f16, and takes the
    positions of its batch one after another."""

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.block_m,
            "block_n": self.block_n,
            "block_k": self.block_k,
            "by_tap": 1 if self.lhs.taps else 0,
            "patch_taps": num_points(self.patch.taps) if self.patch else 0,
            "consumers": self.consumers,
            "ping_pong": int(self.ping_pong),
            "multicast": 1 if self.lhs.multicast else 2 if self.rhs.multicast else 0,
            "raster_n": int(self.raster_n),
            "split_k": self.split_k,
            "stages": self.stages,
            "epilogue_stages": self.epilogue_stages,
            "residual_stages": self.residual_stages,
            "raster_group": self.raster_group,
        }

    def with_raster_order(self, raster_n: bool) -> Self:
        """Return the tiling in an order. None of the facts that it has cached depends on that."""
        return self if raster_n == self.raster_n else copy_with_caches(self, raster_n=raster_n)

    def with_rings(self, epilogue_stages: int, residual_stages: int) -> Self:
        """Return the tiling with other stages for its epilogue, which change what memory is left."""
        stale = "operand_capacity", "rhs_is_resident", "stages"
        return copy_with_caches(
            self, *stale, epilogue_stages=epilogue_stages, residual_stages=residual_stages
        )

    # ---- One tile

    @cached_property
    def block_m(self) -> int:
        return self.lhs.block_mn

    @cached_property
    def block_n(self) -> int:
        return self.rhs.block_mn

    @cached_property
    def block_k(self) -> int:
        return self.lhs.block_k

    @cached_property
    def m_repeats(self) -> int:
        """A consumer has this many accumulators of 64 rows."""
        sharing_consumers = 1 if self.ping_pong else self.consumers
        return self.block_m // WGMMA_M // sharing_consumers

    @cached_property
    def steps_per_tap(self) -> int:
        return count_tiles(num_points(self.lhs.k_axes), self.block_k * self.split_k)

    @cached_property
    def k_steps(self) -> int:
        """One block's main loop has this many steps for a tile."""
        return num_points(self.lhs.taps) * self.steps_per_tap

    @property
    def promotes_sums(self) -> bool:
        return is_promoted(self.mma) and self.k_steps != 1

    @property
    def patches_per_tile(self) -> int:
        return self.k_steps // num_points(self.patch.taps) if self.patch else 0

    @cached_property
    def valid_rows(self) -> int:
        """At most this many rows of a tile are in bounds."""
        return bound_within(num_points(self.spec.m), self.block_m)

    @property
    def typical_rows(self) -> int:
        return min(self.block_m, count_typical(self.spec.m))

    @cached_property
    def oob_rows(self) -> int:
        """This many rows of each tile of A are out of bounds, and are left out of its loads.

        TMA would take longer to fill them with zeros than to fetch real ones.
        """
        lhs = self.lhs
        if not lhs.tma_view or lhs.multicast or self.patch:
            return 0
        if lhs.transposed or lhs.tile_bytes != self.block_m * SWIZZLE_BYTES:
            return 0  # The rows would not be at the end of a single panel.
        return self.block_m - sizes.minimum(self.block_m, num_points(self.spec.m))

    def shifts_last_tile(self, operand: TiledOperand) -> bool:
        """Return whether an operand's last tile overlaps the one before, in place of overhanging.

        TMA is slow over lines that are out of bounds. Both tiles store the same bits.
        """
        extent = num_points(operand.mn_axes)
        if not operand.tma_view or operand.num_tiles == 1:
            return False
        if any(store.combiner for store in self.spec.stores):
            return False
        moves_by_whole_lines = operand is self.lhs and not operand.transposed
        return moves_by_whole_lines or extent * min(2, operand.value.type.bytes) % 16 == 0

    # ---- The grid

    @cached_property
    def is_paired(self) -> bool:
        return self.lhs.multicast or self.rhs.multicast

    @cached_property
    def cluster_size(self) -> int:
        return 2 if self.is_paired else self.split_k

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """This counts the tiles along the batch, m and n. A pair of tiles counts as one."""
        m_tiles = ceil_div(self.lhs.num_tiles, 2) if self.rhs.multicast else self.lhs.num_tiles
        n_tiles = ceil_div(self.rhs.num_tiles, 2) if self.lhs.multicast else self.rhs.num_tiles
        return num_points(self.spec.batch), m_tiles, n_tiles

    @property
    def typical_grid(self) -> tuple[int, int, int]:
        batches, m_tiles, n_tiles = self.grid
        return hint(batches), hint(m_tiles), hint(n_tiles)

    @cached_property
    def batch_is_innermost(self) -> bool:
        """If this holds, neighbouring blocks take the groups or the phases of the same pixels."""
        if self.is_basic or not self.lhs.taps or not self.spec.batch or not self.spec.m:
            return False
        offset = self.spec.stores[0].offset
        return all(
            measure_step(offset, axis) < measure_step(offset, self.spec.m[0])
            for axis in self.spec.batch
        )

    @property
    def waves(self) -> int:
        """A block typically has this many tiles. It must be right with any other number too."""
        at_once = self.gpu.multiprocessors // 2 if self.is_paired else self.gpu.multiprocessors
        if self.split_k > 1:
            at_once = count_clusters_at_once(self.gpu, self.split_k)
        return ceil_div(math.prod(self.typical_grid), at_once)

    @property
    def raster_group(self) -> int:
        """Blocks go this many tiles one way before a step the other way. See `rasterize`."""
        _, m_tiles, n_tiles = self.typical_grid
        if self.raster_n:
            fast, slow, pairs_along_fast = n_tiles, m_tiles, self.lhs.multicast
        else:
            fast, slow, pairs_along_fast = m_tiles, n_tiles, self.rhs.multicast
        if slow == 1:
            return 1
        limit = ceil_div(self.max_raster_group, 2) if pairs_along_fast else self.max_raster_group
        for group in range(limit, limit // 2, -1):
            if fast % group == 0:
                return group
        return ceil_div(fast, ceil_div(fast, limit))

    # ---- The epilogue

    @cached_property
    def epilogue_n(self) -> int:
        """One warp writes this many columns of a tile."""
        if self.split_k == 1:
            return self.block_n
        granule = math.lcm(self.mma.find_n_granule(self.rhs), self.spec.count_combined(self.spec.n))
        warps = WARPS_PER_GROUP * self.consumers * self.split_k
        return choose_slice_width(self.valid_rows, self.block_n, granule, warps)

    @cached_property
    def tma_stores(self) -> TmaStores:
        return find_tma_stores(self.spec, self.mma, self.epilogue_n, not self.is_basic)

    @property
    def panel_n(self) -> int:
        return count_panel_columns(self.tma_stores)

    @cached_property
    def epilogue_panels(self) -> int:
        """One warp writes this many panels of a tile."""
        return self.m_repeats * ceil_div(self.epilogue_n, self.panel_n)

    @cached_property
    def staged_stores(self) -> list[StagedStore]:
        return [] if self.is_basic else find_staged_stores(self.spec, self.mma, self.epilogue_n)

    @cached_property
    def read_back_sources(self) -> Sources | None:
        """This says which registers the later stores read back. It is None if a thread lacks some."""
        if not reads_back(self.spec):
            return {}
        if self.split_k > 1 or not isinstance(self.mma, Wgmma) or self.block_n % EPILOGUE_N:
            return None
        if self.m_repeats * self.block_n > (128 if self.consumers == 3 else 256):
            return None  # The later stores and their tables would spill.
        return find_source_registers(self.spec, self.block_n, self.shifts_last_tile(self.rhs))

    @property
    def preloads_epilogue(self) -> bool:
        """If this holds, a block with one small tile makes its epilogue's loads before its main loop."""
        if not isinstance(self.mma, Wgmma) or self.residual_stages:
            return False
        if self.waves > 1 or self.m_repeats > 1 or self.epilogue_n > 2 * EPILOGUE_N:
            return False
        return self._epilogue_registers <= MAX_PRELOAD_REGISTERS

    @cached_property
    def _epilogue_registers(self) -> float:
        return count_load_registers(self.spec, find_epilogue_loads(self.spec), self.epilogue_n)

    # ---- Shared memory and registers

    @cached_property
    def operand_capacity(self) -> int:
        """This many bytes of shared memory are left for the operands."""
        reserved = MBARRIER_BYTES + self.epilogue_stages * count_epilogue_stage_bytes(
            self.spec, self.mma, self.epilogue_n, self.consumers, not self.is_basic
        )
        reserved += count_staging_bytes(self.staged_stores, self.consumers)
        if self.residual_stages:
            panels = self.residual_stages * len(find_residuals(self.spec, self.mma, self.panel_n))
            reserved += panels * WARPS_PER_GROUP * self.consumers * PANEL_BYTES
        if self.patch:
            reserved += TILE_ALIGNMENT  # This is for its line of zeros.
        return self.gpu.shared_bytes_per_block - reserved

    @cached_property
    def rhs_is_resident(self) -> bool:
        """If this holds, B is the same for all of a block's tiles, and is loaded only once."""
        batches, _, n_tiles = self.grid
        if sizes.is_symbolic(n_tiles, self.k_steps):
            return False
        keeps_batch = sizes.divides(batches, self.gpu.multiprocessors) and self.batch_is_innermost
        if n_tiles > 1 or not (keeps_batch or self.rhs.value.vars.isdisjoint(self.spec.batch)):
            return False
        if self.waves == 1 or self.is_paired or self.k_steps > MAX_RESIDENT_STEPS:
            return False
        lhs_stages = min(4, self.k_steps + 1)
        lhs_bytes = 2 * self.patch.bytes if self.patch else lhs_stages * self.lhs.tile_bytes
        return self.k_steps * self.rhs.tile_bytes + lhs_bytes <= self.operand_capacity

    @property
    def streamed(self) -> list[TiledOperand]:
        """Each step loads a tile of these operands."""
        operands = []
        if not self.patch:
            operands.append(self.lhs)
        if not self.rhs_is_resident:
            operands.append(self.rhs)
        return operands

    @property
    def patch_stages(self) -> int:
        if self.rhs_is_resident:
            return self.stages
        return min(2, self._count_loads(self.patches_per_tile))

    def _count_loads(self, per_tile: int) -> int:
        """Return how many stages a block typically fills. Larger sizes need two to overlap any."""
        loads = hint(per_tile) * self.waves
        return max(loads, 2) if sizes.is_symbolic(per_tile, *self.grid) else loads

    @cached_property
    def stages(self) -> int:
        """The pipeline of the streamed operands has this many, or that of the patches if none is."""
        capacity = self.operand_capacity
        if self.rhs_is_resident:
            capacity -= self.k_steps * self.rhs.tile_bytes
        elif self.patch:
            capacity -= self.patch_stages * self.patch.bytes
        if self.patch and self.rhs_is_resident:
            stage_bytes, loads = self.patch.bytes, self._count_loads(self.patches_per_tile)
        else:
            stage_bytes = sum(operand.tile_bytes for operand in self.streamed)
            loads = self._count_loads(self.k_steps)

        if self.lhs.is_gathered:
            wanted = 2  # A gather needs far more of the L1 cache than TMA does.
        elif self.max_stages:
            wanted = self.max_stages
        else:
            reserve = L1_RESERVE_BYTES if self.waves == 1 and not self.patch else 0
            wanted = min(MAX_STAGES, max(ENOUGH_STAGES, (capacity - reserve) // stage_bytes))
        return min(wanted, capacity // stage_bytes, loads)

    @property
    def fits(self) -> bool:
        if self.read_back_sources is None:
            return False
        if self.split_k > 1:
            partial_bytes = count_partial_bytes(
                self.spec.accumulator, self.valid_rows, self.block_n, self.epilogue_n
            )
            if partial_bytes > self.operand_capacity:
                return False
        if self.patch:  # A thread then also holds its part of A, for two taps.
            line_bytes = self.block_k * self.mma.inputs.bytes
            registers = self.m_repeats * (self.block_n // 2 + line_bytes // 4)
            if registers > (112 if self.consumers == 3 else 192):
                return False
        with_product = (self.m_repeats + 1) * self.block_n // 2
        if self.promotes_sums and with_product > (128 if self.consumers == 3 else 200):
            return False
        needed_stages = 3 if self.split_k > 1 else 2
        # A step releases the stage of the one before, so with one stage a second would never come.
        steps = max(hint(self.k_steps), 2) if sizes.is_symbolic(self.k_steps) else self.k_steps
        return self.stages >= min(needed_stages, steps)
