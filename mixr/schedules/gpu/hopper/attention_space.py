"""This lists the tilings of Hopper's flash attention, from the problem's sizes and the chip."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.common.space import CycleEstimate
from mixr.schedules.gpu.common.kv_blocks import arrange_attention_axes, find_score_matrices
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.lengths import bound_within, count_typical, is_within
from mixr.schedules.gpu.common.mma import Fma
from mixr.schedules.gpu.common.online_softmax import may_rescale_lazily
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.hopper.attention_cost import HopperAttentionCosts, estimate_cycles
from mixr.schedules.gpu.hopper.attention_tiling import HopperAttentionTiling
from mixr.schedules.gpu.hopper.split_k import list_splits
from mixr.schedules.gpu.hopper.wgmma import Wgmma, select_wgmma
from mixr.schedules.gpu.tma.warp_specialization import WGMMA_M
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

MAX_RESIDENT_HEAD_DIM = 256
"""Deeper queries do not stay in shared memory: they come again with each block of keys."""
MAX_TMA_BIASES = 2
MIN_LAZY_KV_BLOCKS = 16
"""A lazy rescale is the default only over this many blocks, since the first few seldom skip one."""


def rank_tilings(
    spec: Attention, gpu: Gpu
) -> Iterator[tuple[HopperAttentionTiling, CycleEstimate | None]]:
    """Yield the tilings in the order of their estimates, and then variants that only a tuner tries.

    Tilings whose queries stay in shared memory come before all others.
    """
    costs = load_costs(HopperAttentionCosts, gpu.name)
    tilings = _list_tilings(arrange_attention_axes(spec, WGMMA_M), gpu)
    fitting = (_complete(t) for t in tilings if t.fits_shared_memory and t.fits_registers)
    ranked = sorted(fitting, key=lambda t: (t.streams_query, estimate_cycles(t, costs)))
    for tiling in ranked:
        estimate = CycleEstimate(costs, partial(estimate_cycles, tiling), int(tiling.streams_query))
        yield tiling, estimate
    for tiling in ranked:
        variants = [replace(tiling, stages=n) for n in (2, 3, 4, 6) if n != tiling.stages]
        if _may_be_lazy(tiling):
            variants.append(replace(tiling, lazy_rescale=not tiling.lazy_rescale))
        yield from ((variant, None) for variant in variants if variant.fits_shared_memory)


def _list_tilings(spec: Attention, gpu: Gpu) -> Iterator[HopperAttentionTiling]:
    qk_mma = select_wgmma(gpu, (spec.query, spec.key), spec.qk_type)
    pv_mma = select_wgmma(gpu, (spec.value,), spec.accumulator)
    if not qk_mma or not pv_mma:
        qk_mma, pv_mma = Fma(spec.qk_type), Fma(spec.accumulator)
    query = qk_mma.make_operand(spec.query, spec.seq_q, spec.head_dim)
    key = qk_mma.make_operand(spec.key, spec.seq_kv, spec.head_dim)
    value = pv_mma.make_operand(spec.value, spec.head_dim_v, spec.seq_kv)
    biases = _find_tma_biases(spec) if isinstance(qk_mma, Wgmma) else []

    head_dim = num_points(spec.head_dim)
    block_ds = [qk_mma.choose_block_k(head_dim)]
    if is_within(head_dim, MAX_RESIDENT_HEAD_DIM):
        block_ds.insert(
            0, round_up(bound_within(head_dim, MAX_RESIDENT_HEAD_DIM), qk_mma.k_granule)
        )
    granule = max(qk_mma.find_n_granule(key), pv_mma.k_granule, 16)
    all_keys = round_up(count_typical(spec.seq_kv), granule)
    even_share = round_up(ceil_div(all_keys, ceil_div(all_keys, 128)), granule)
    all_columns = round_up(count_typical(spec.head_dim_v), pv_mma.find_n_granule(value))

    for block_d, block_m, block_n, block_dv in itertools.product(
        dict.fromkeys(block_ds),
        (3 * WGMMA_M, 2 * WGMMA_M, WGMMA_M),
        dict.fromkeys(min(all_keys, n) for n in (128, even_share, 96, 64, 32, 176)),
        dict.fromkeys(min(all_columns, n) for n in (256, 128, 64, 32)),
    ):
        tiling = HopperAttentionTiling(
            spec,
            gpu,
            qk_mma,
            pv_mma,
            query.with_tile(block_m, block_d),
            key.with_tile(block_n, block_d),
            value.with_tile(block_dv, block_n),
            tuple(bias.with_tile(block_m, block_n) for bias in biases),
        )
        for split_kv in list_splits(gpu, math.prod(tiling.typical_grid), tiling.typical_kv_blocks):
            yield replace(tiling, split_kv=split_kv)


def _find_tma_biases(spec: Attention) -> list[TiledOperand]:
    """Return the score's matrices that TMA can load, and that ldmatrix can read as scores."""
    matrices = [TiledOperand(load, spec.seq_q, spec.seq_kv) for load in find_score_matrices(spec)]
    able = [x for x in matrices if x.value.type.bytes == 2 and x.tma_view and not x.transposed]
    return able[:MAX_TMA_BIASES]


def _may_be_lazy(t: HopperAttentionTiling) -> bool:
    return may_rescale_lazily(t.spec) and t.num_kv_blocks != 1


def _complete(t: HopperAttentionTiling) -> HopperAttentionTiling:
    """Put the remaining shared memory to use, and set the cache hints and the lazy rescale."""
    loads = t.typical_kv_blocks * hint(t.d_steps) * t.waves
    upgrades = [
        {"epilogue_stages": min(2, ceil_div(t.epilogue_n, EPILOGUE_N))},
        {"query_stages": min(2, t.waves)},
        *({"stages": n} for n in (3, 4) if n <= loads),
    ]
    for upgrade in upgrades:
        if (upgraded := replace(t, **upgrade)).fits_shared_memory:
            t = upgraded

    _, m_tiles, dv_tiles = t.typical_grid
    is_read_once = m_tiles == 1 and t.spec.key.vars >= set(t.spec.batch)
    has_many_blocks = t.typical_kv_blocks >= MIN_LAZY_KV_BLOCKS * t.split_kv
    return replace(
        t,
        key=replace(t.key, is_read_once=is_read_once and dv_tiles == 1),
        value=replace(t.value, is_read_once=is_read_once),
        lazy_rescale=_may_be_lazy(t) and t.block_dv > EPILOGUE_N and has_many_blocks,
    )
