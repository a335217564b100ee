"""One way to tile a contraction, and what it needs of the chip."""

import math
from dataclasses import dataclass
from functools import cached_property

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.common.layout import PART
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT
from mixr.schedules.gpu.hopper.epilogue import PANEL_BYTES, Epilogue, early_words
from mixr.schedules.gpu.hopper.patches import Patch
from mixr.schedules.gpu.hopper.residuals import matrices
from mixr.schedules.gpu.hopper.split_k import partial_bytes, piece_width
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.warp_specialization import BARRIER_BYTES, ROWS, WARPS
from mixr.targets import Gpu

MAX_STAGES = 12
MAX_RESIDENT_STEPS = 16
MAX_EARLY_WORDS = 48
LEFT_TO_CACHE, ENOUGH_STAGES = 32 * 1024, 5
"""The L1 cache has what shared memory leaves. A single wave's copies were measured to be up to a
tenth slower when blocks take the last 32 KiB, so those do that only for want of stages."""


@dataclass(frozen=True)
class Tiling:
    spec: Contract
    gpu: Gpu
    mma: Mma
    lhs: Operand
    rhs: Operand
    consumers: int
    alternate: bool = False
    patch: Patch | None = None
    """What comes of the left operand at once, if that is not a tile for each step."""
    across: bool = False
    """Whether neighbouring blocks take neighbouring columns, and not rows."""
    split: int = 1
    slots: int = 2
    """Panels of the result that each warp stages for the copy engine."""
    fetched: int = 0
    """Panels of each residual that each warp fetches ahead."""
    most_stages: int | None = None
    most_band: int = 16

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.lhs.width,
            "block_n": self.rhs.width,
            "block_k": self.lhs.step,
            "by_tap": int(bool(self.lhs.taps)),
            "patch_taps": num_points(self.patch.taps) if self.patch else 0,
            "consumers": self.consumers,
            "ping_pong": int(self.alternate),
            "multicast": self.lhs.multicast + 2 * self.rhs.multicast,
            "raster_n": int(self.across),
            "split_k": self.split,
            "stages": self.stages,
            "epilogue_stages": self.slots,
            "residual_stages": self.fetched,
            "raster_group": self.band,
        }

    @property
    def slabs(self) -> int:
        """Products of 64 rows that a consumer makes in each step."""
        return self.lhs.width // ROWS // (1 if self.alternate else self.consumers)

    @property
    def panels(self) -> int:
        """Those of a tile that each consumer warp writes."""
        return self.slabs * ceil_div(self.piece, PART)

    @property
    def paired(self) -> bool:
        return self.lhs.multicast or self.rhs.multicast

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Tiles, or pairs of them, along the batch, the rows and the columns."""
        rows, columns = (
            ceil_div(num_points(own.across), own.width * (1 + other.multicast))
            for own, other in ((self.lhs, self.rhs), (self.rhs, self.lhs))
        )
        return num_points(self.spec.batch), rows, columns

    @property
    def band(self) -> int:
        """Blocks go this many tiles one way before a step the other, so that a wave shares operands."""
        near, far = self.shape[1 + self.across], self.shape[2 - self.across]
        most = ceil_div(self.most_band, 1 + (self.lhs if self.across else self.rhs).multicast)
        even = ceil_div(near, ceil_div(near, most))
        return (
            next((n for n in range(most, most // 2, -1) if near % n == 0), even) if far > 1 else 1
        )

    @property
    def waves(self) -> int:
        return ceil_div(math.prod(self.shape), self.gpu.multiprocessors // (1 + self.paired))

    @property
    def steps_a_tap(self) -> int:
        return ceil_div(num_points(self.lhs.depth), self.lhs.step * self.split)

    @property
    def steps(self) -> int:
        """Those that one block takes for a tile."""
        return num_points(self.lhs.taps) * self.steps_a_tap

    @property
    def patch_steps(self) -> int:
        """The patches that one block takes for a tile."""
        return self.steps // num_points(self.patch.taps) if self.patch else 0

    @property
    def rows(self) -> int:
        """Those of a tile that can be in the result."""
        return min(self.lhs.width, num_points(self.spec.m))

    @property
    def absent(self) -> int:
        """Lines of the left operand's tiles that are past its last row, and are left out of copies.

        The copy engine would take longer to fill them with zeros than to fetch real ones.
        """
        lhs = self.lhs
        one_panel = lhs.bytes == lhs.width * SWIZZLE_BYTES and not lhs.transposed
        alone = lhs.box and not lhs.multicast and not self.patch
        return lhs.width - self.rows if alone and one_panel else 0

    @cached_property
    def piece(self) -> int:
        """The columns that one warp writes."""
        if self.split == 1:
            return self.rhs.width
        fold = self.spec.count_combined(self.spec.n)
        granule = math.lcm(self.mma.granule_for(self.rhs), fold)
        return piece_width(self.rows, self.rhs.width, granule, WARPS * self.consumers * self.split)

    @cached_property
    def room(self) -> int:
        """Shared memory for operands."""
        slot = Epilogue.bytes_a_slot(self.spec, self.mma, self.piece, self.consumers)
        ahead = self.fetched and self.fetched * len(matrices(self.spec, self.mma))
        others = self.slots * slot + ahead * WARPS * self.consumers * PANEL_BYTES
        others += TILE_ALIGNMENT * bool(self.patch)  # For its line of zeros.
        return self.gpu.shared_bytes_per_block - others - BARRIER_BYTES

    @cached_property
    def resident(self) -> bool:
        """Whether the right operand is the same for every tile, and stays in shared memory."""
        same = self.shape[2] == 1 and self.rhs.value.vars.isdisjoint(self.spec.batch)
        ahead = 2 * self.patch.bytes if self.patch else min(4, self.steps + 1) * self.lhs.bytes
        needed = self.steps * self.rhs.bytes + ahead
        fits = self.steps <= MAX_RESIDENT_STEPS and needed <= self.room
        return same and self.waves > 1 and fits and not self.paired

    @property
    def streamed(self) -> tuple[Operand, ...]:
        """The operands that come in a tile for each step."""
        return (self.lhs,) * (not self.patch) + (self.rhs,) * (not self.resident)

    @property
    def patch_stages(self) -> int:
        return self.stages if self.resident else min(2, self.patch_steps * self.waves)

    @cached_property
    def stages(self) -> int:
        room = self.room - self.resident * self.steps * self.rhs.bytes
        if self.patch and self.resident:
            size, needed = self.patch.bytes, self.patch_steps * self.waves
        else:
            room -= self.patch_stages * self.patch.bytes if self.patch else 0
            size, needed = sum(o.bytes for o in self.streamed), self.steps * self.waves
        left = LEFT_TO_CACHE if self.waves == 1 and not self.patch else 0
        usual = min(MAX_STAGES, max(ENOUGH_STAGES, (room - left) // size))
        # Gathers need far more of the L1 cache than copies do.
        return min(room // size, 2 if self.lhs.gathered else self.most_stages or usual, needed)

    @property
    def fits(self) -> bool:
        partials = partial_bytes(self.spec.accumulator, self.rows, self.rhs.width, self.piece)
        if self.split > 1 and partials > self.room:
            return False
        # From a patch, a thread also holds its part of the left operand, for two taps.
        registers = self.slabs * (self.rhs.width + self.lhs.step) // 2
        if self.patch and registers > (112 if self.consumers == 3 else 192):
            return False
        return self.stages >= min(2 + (self.split > 1), self.steps)

    def steps_back(self, operand: Operand) -> bool:
        """Whether its last tile overlaps the one before, in place of overhanging.

        The copy engine is slow over absent lines. Both tiles store the same bits.
        """
        extent, combines = num_points(operand.across), any(s.combiner for s in self.spec.stores)
        by_lines = operand is self.lhs and not operand.transposed
        aligned = by_lines or extent * min(2, operand.value.type.bytes) % 16 == 0
        return bool(operand.box) and extent > operand.width and aligned and not combines

    @property
    def loads_early(self) -> bool:
        """Whether a block with one small tile makes its epilogue's loads before its products."""
        alone = self.waves == 1 and self.slabs == 1 and self.piece <= 2 * PART
        few = early_words(self.spec, self.piece) <= MAX_EARLY_WORDS
        return alone and few and isinstance(self.mma, Wgmma) and not self.fetched
