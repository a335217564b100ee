"""A tiling is one configuration of Hopper's flash attention, and says what that needs of the chip."""

import math
from dataclasses import dataclass

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.common.kv_blocks import find_per_key_loads, find_score_matrices
from mixr.schedules.gpu.common.lengths import bound_within, count_tiles
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.hopper.epilogue import count_epilogue_stage_bytes
from mixr.schedules.gpu.hopper.split_k import (
    choose_slice_width,
    count_clusters_at_once,
    count_partial_bytes,
)
from mixr.schedules.gpu.tma.warp_specialization import MBARRIER_BYTES, WARPS_PER_GROUP, WGMMA_M
from mixr.support.lazy_fields import cached_property
from mixr.targets import Gpu

TILE_REGISTERS_WITH_TMA = {1: 200, 2: 196, 3: 128}
"""A consumer's thread may give this many registers to its tiles, by the number of consumers."""
TILE_REGISTERS_WITHOUT_TMA = {1: 200, 2: 150, 3: 0}
"""A producer that loads through its registers leaves the consumers fewer."""


@dataclass(frozen=True)
class HopperAttentionTiling:
    """A tile of the output is `block_m` queries by `block_dv` columns of V.

    Each iteration takes `block_n` keys, and Q K^T sums over the head in steps of `block_d`.
    """

    spec: Attention
    gpu: Gpu
    qk_mma: Mma
    pv_mma: Mma
    query: TiledOperand
    key: TiledOperand
    value: TiledOperand
    biases: tuple[TiledOperand, ...]
    """TMA brings these loads of the score, which vary with both the query and the key."""
    stages: int = 2
    query_stages: int = 1
    epilogue_stages: int = 1
    split_kv: int = 1
    lazy_rescale: bool = False

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.block_m,
            "block_n": self.block_n,
            "block_dv": self.block_dv,
            "block_d": self.block_d,
            "split_kv": self.split_kv,
            "stages": self.stages,
            "lazy_rescale": int(self.lazy_rescale),
        }

    @property
    def block_m(self) -> int:
        return self.query.block_mn

    @property
    def block_n(self) -> int:
        return self.key.block_mn

    @property
    def block_d(self) -> int:
        return self.key.block_k

    @property
    def block_dv(self) -> int:
        return self.value.block_mn

    @property
    def consumers(self) -> int:
        return self.block_m // WGMMA_M

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """This counts the tiles along the batch, the queries and the columns of V."""
        return num_points(self.spec.batch), self.query.num_tiles, self.value.num_tiles

    @cached_property
    def typical_grid(self) -> tuple[int, ...]:
        return tuple(map(hint, self.grid))

    @property
    def waves(self) -> int:
        """A block typically has this many tiles."""
        at_once = self.gpu.multiprocessors
        if self.split_kv > 1:
            at_once = count_clusters_at_once(self.gpu, self.split_kv)
        return ceil_div(math.prod(self.typical_grid), at_once)

    @cached_property
    def typical_kv_blocks(self) -> int:
        return hint(self.num_kv_blocks)

    @property
    def num_kv_blocks(self) -> int:
        return self.key.num_tiles

    @property
    def d_steps(self) -> int:
        return count_tiles(num_points(self.spec.head_dim), self.block_d)

    @property
    def streams_query(self) -> bool:
        """If this holds, Q does not stay in shared memory, but comes again with each block of keys."""
        return self.d_steps != 1

    @cached_property
    def valid_rows(self) -> int:
        """At most this many rows of a tile are in bounds."""
        return bound_within(num_points(self.spec.seq_q), self.block_m)

    @property
    def epilogue_n(self) -> int:
        """One warp writes this many columns of a tile."""
        if self.split_kv == 1:
            return self.block_dv
        warps = WARPS_PER_GROUP * self.consumers * self.split_kv
        granule = self.pv_mma.find_n_granule(self.value)
        return choose_slice_width(self.valid_rows, self.block_dv, granule, warps)

    @property
    def split_kv_bytes(self) -> int:
        """A block's partial result takes this much of the shared memory where its operands were."""
        if self.split_kv == 1:
            return 0
        return count_partial_bytes(
            self.spec.accumulator, self.valid_rows, self.block_dv, self.epilogue_n
        )

    @property
    def fits_shared_memory(self) -> bool:
        query_stages = self.stages if self.streams_query else self.query_stages
        stage_bytes = sum(operand.tile_bytes for operand in (self.key, self.value, *self.biases))
        operands = query_stages * self.query.tile_bytes + self.stages * stage_bytes
        epilogue = self.epilogue_stages * count_epilogue_stage_bytes(
            self.spec, self.pv_mma, self.epilogue_n, self.consumers, True
        )
        weights = self.pv_mma.count_scratch_bytes(self.block_m, self.block_n)
        total = max(operands, self.split_kv_bytes) + epilogue + weights + MBARRIER_BYTES
        return total <= self.gpu.shared_bytes_per_block

    @property
    def fits_registers(self) -> bool:
        return self._spare_registers >= 0

    @property
    def may_spill(self) -> bool:
        """If this holds, a block of biases, widened all at once, would not fit beside the scores."""
        return (
            bool(self.biases)
            and self.consumers == 3
            and 8 * self._spare_registers < 3 * self.block_n
        )

    @property
    def _spare_registers(self) -> int:
        """A thread holds its part of the output, of the scores, and of the weights before them."""
        registers_per_element = self.spec.accumulator.bytes // 4
        # A warpgroup's 128 threads share 64 rows, so each has one element for two columns.
        output, scores = self.block_dv // 2, self.block_n // 2
        weights = self.block_n * self.pv_mma.inputs.bytes // 8 // registers_per_element
        elements = output + scores + weights
        if isinstance(self.pv_mma, Fma):  # It sums each block apart.
            elements += output

        by_tma = [bias.value for bias in self.biases]
        other_matrices = [load for load in find_score_matrices(self.spec) if load not in by_tma]
        elements += min(len(other_matrices), 2) * self.block_n // 4
        if any(load.vars.isdisjoint(self.spec.seq_q) for load in find_per_key_loads(self.spec)):
            elements += self.block_n // 8

        all_by_tma = all(operand.tma_view for operand in (self.query, self.key, self.value))
        limits = TILE_REGISTERS_WITH_TMA if all_by_tma else TILE_REGISTERS_WITHOUT_TMA
        return limits[self.consumers] - elements * registers_per_element
