"""This lists the tilings of the multistage flash attention."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention
from mixr.schedules.builder import round_up
from mixr.schedules.common.masks import is_positional
from mixr.schedules.gpu.common.kv_blocks import find_score_matrices
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.lengths import bound_within, count_typical, is_within
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.online_softmax import may_rescale_lazily
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.multistage.occupancy import list_warp_counts
from mixr.schedules.gpu.multistage.pipeline import (
    MAX_THREADS,
    count_stage_bytes,
    count_staging_registers,
)
from mixr.schedules.gpu.multistage.warp_mma import WarpMma, select_warp_mma
from mixr.targets import Gpu

MAX_RESIDENT_HEAD_DIM = 256
"""Deeper queries do not stay on the chip: they come again with each block of keys."""
SPARE_REGISTERS = 64
"""A thread keeps this many for addresses, counters and the softmax's state."""
MASK_REGISTERS = 8
"""A mask that is computed from positions takes about this many more."""


@dataclass(frozen=True)
class MultistageAttentionTiling:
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
    warps: int
    q_in_registers: bool
    lazy_rescale: bool

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.block_m,
            "block_n": self.block_n,
            "block_dv": self.block_dv,
            "block_d": self.block_d,
            "warps": self.warps,
            "q_in_registers": int(self.q_in_registers),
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
    def warp_m(self) -> int:
        return self.block_m // self.warps

    @property
    def threads(self) -> int:
        return self.warps * self.gpu.warp_size

    @property
    def grid(self) -> tuple[int, int, int]:
        """This counts the tiles along the batch, the queries and the columns of V."""
        return num_points(self.spec.batch), self.query.num_tiles, self.value.num_tiles

    @property
    def streams_query(self) -> bool:
        """If this holds, Q is too deep to stay, and comes again with each block of keys."""
        return not is_within(num_points(self.spec.head_dim), self.block_d)

    @property
    def q_pipeline(self) -> tuple[list[TiledOperand], int]:
        """The pipeline that brings Q has these operands, and this many stages."""
        if self.streams_query:
            return [self.query, self.key], 2
        return [] if self.q_in_registers else [self.query], 1

    @property
    def v_pipeline(self) -> tuple[list[TiledOperand], int]:
        """The pipeline that brings V has these operands, and this many stages."""
        if self.streams_query:
            return [self.value], 1
        return [self.key, self.value], 1 if self.key.num_tiles == 1 else 2

    @property
    def shared_bytes(self) -> int:
        size = self.pv_mma.count_scratch_bytes(self.block_m, self.block_n)
        for operands, stages in self.q_pipeline, self.v_pipeline:
            size += stages * count_stage_bytes(operands, self.threads)
        return size

    @property
    def registers(self) -> int:
        """This estimates the registers of a thread."""
        spec, lanes, warp_m = self.spec, self.gpu.warp_size, self.warp_m
        accs = warp_m * (self.block_n + self.block_dv) // lanes * spec.accumulator.bytes // 4
        count = SPARE_REGISTERS + accs
        count += len(find_score_matrices(spec)) * warp_m * self.block_n // lanes // 2
        if spec.softmax and is_positional(spec):
            count += MASK_REGISTERS
        prefetched, _ = self.q_pipeline if self.streams_query else self.v_pipeline
        count += count_staging_registers(prefetched, self.threads, self.gpu)

        mma = self.qk_mma
        if not isinstance(mma, WarpMma):
            return count + accs  # Multiply-adds sum each block apart.
        if self.q_in_registers:
            count += self.block_d // mma.k_granule * mma.count_fragment_registers(warp_m, 0)
        count += mma.count_fragment_registers(warp_m, 64 if self.streams_query else 32)
        if mma.sums_slices_apart:
            count += warp_m * EPILOGUE_N // lanes
        return count

    @property
    def fits(self) -> bool:
        fits_shared_memory = self.shared_bytes <= self.gpu.shared_bytes_per_block
        most = min(self.gpu.registers_per_thread, self.gpu.registers_per_block // self.threads)
        return fits_shared_memory and self.registers <= most


def list_tilings(spec: Attention, gpu: Gpu) -> Iterator[MultistageAttentionTiling]:
    qk_mma = select_warp_mma(gpu, (spec.query, spec.key), spec.qk_type)
    pv_mma = select_warp_mma(gpu, (spec.value,), spec.accumulator, min_bits=16)
    if not qk_mma or not pv_mma:
        qk_mma, pv_mma = Fma(spec.qk_type), Fma(spec.accumulator)
    query = qk_mma.make_operand(spec.query, spec.seq_q, spec.head_dim)
    key = qk_mma.make_operand(spec.key, spec.seq_kv, spec.head_dim)
    value = pv_mma.make_operand(spec.value, spec.head_dim_v, spec.seq_kv)

    head_dim = num_points(spec.head_dim)
    block_ds = [qk_mma.choose_block_k(head_dim)]
    if is_within(head_dim, MAX_RESIDENT_HEAD_DIM):
        block_ds.insert(
            0, round_up(bound_within(head_dim, MAX_RESIDENT_HEAD_DIM), qk_mma.k_granule)
        )
    granule = max(qk_mma.find_n_granule(key), pv_mma.k_granule, 16)
    all_keys = round_up(count_typical(spec.seq_kv), granule)
    all_columns = round_up(count_typical(spec.head_dim_v), pv_mma.find_n_granule(value))

    warp_counts = [n for n in (8, 4) if n * gpu.warp_size <= MAX_THREADS]
    if gpu.pins_order and isinstance(qk_mma, WarpMma):
        warp_counts = [n for n in list_warp_counts(gpu) if n >= 4]

    for block_d, warps, warp_m, block_n, block_dv in itertools.product(
        dict.fromkeys(block_ds),
        warp_counts,
        (32, 16),
        dict.fromkeys(min(all_keys, round_up(n, granule)) for n in (128, 64, 48, 32, 16)),
        dict.fromkeys(min(all_columns, n) for n in (256, 128, 64, 32)),
    ):
        tiles = (
            query.with_tile(warps * warp_m, block_d),
            key.with_tile(block_n, block_d),
            value.with_tile(block_dv, block_n),
        )
        may_hold_q = is_within(head_dim, block_d) and isinstance(qk_mma, WarpMma)
        may_be_lazy = may_rescale_lazily(spec) and block_n < all_keys
        for q_in_registers in (True, False) if may_hold_q else (False,):
            for lazy in (True, False) if may_be_lazy else (False,):
                yield MultistageAttentionTiling(
                    spec, gpu, qk_mma, pv_mma, *tiles, warps, q_in_registers, lazy
                )
