"""The ways to tile an attention kernel, from its sizes and the chip."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.gpu.common.kv_blocks import arranged, score_matrices
from mixr.schedules.gpu.common.layout import PART
from mixr.schedules.gpu.common.mma import Fma, depth_step
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.hopper.attention_cost import estimate
from mixr.schedules.gpu.hopper.attention_tiles import Tiling
from mixr.schedules.gpu.hopper.split_k import splits
from mixr.schedules.gpu.hopper.wgmma import Wgmma, matrix_input
from mixr.schedules.gpu.tma.warp_specialization import ROWS
from mixr.targets import Gpu

MAX_RESIDENT_DEPTH = 256
"""Deeper queries do not stay in shared memory: they come again with each block of keys."""


def tilings(spec: Attention, gpu: Gpu) -> Iterator[Tiling]:
    """By their estimates, and then each again with its finer settings changed."""
    spec = arranged(spec, ROWS)
    fitting = (t for t in _coarse(spec, gpu) if t.fits(gpu) and t.fits_registers)
    ranked = sorted(fitting, key=lambda tiling: (tiling.depth_steps > 1, estimate(tiling, gpu)))
    yield from (_completed(tiling, gpu) for tiling in ranked)
    for t in (_completed(tiling, gpu) for tiling in ranked):
        finer = [replace(t, stages=n) for n in (2, 3, 4, 6) if n != t.stages]
        finer += [replace(t, lazy=not t.lazy)] * t.may_be_lazy
        yield from (each for each in finer if each.fits(gpu))


def _completed(t: Tiling, gpu: Gpu) -> Tiling:
    """With the shared memory that is left put to use, and hints for the cache."""
    tiles = ceil_div(math.prod(t.shape), gpu.multiprocessors)
    extras = [{"slots": min(2, ceil_div(t.piece, PART))}, {"query_stages": min(2, tiles)}]
    extras += [{"stages": n} for n in (3, 4) if n <= t.key_blocks * t.depth_steps * tiles]
    for extra in extras:
        if (roomier := replace(t, **extra)).fits(gpu):
            t = roomier
    _, rows, columns = t.shape
    once = rows == 1 and t.spec.key.vars >= set(t.spec.batch)
    key, value = replace(t.key, once=once and columns == 1), replace(t.value, once=once)
    lazy = t.may_be_lazy and t.value.width > PART and t.key_blocks >= 16 * t.split
    return replace(t, key=key, value=value, lazy=lazy)


def _coarse(spec: Attention, gpu: Gpu) -> Iterator[Tiling]:
    scores = matrix_input(gpu, (spec.query, spec.key), spec.qk_type)
    weights = matrix_input(gpu, (spec.value,), spec.accumulator)
    if scores and weights:
        first, second = Wgmma(scores, spec.qk_type), Wgmma(weights, spec.accumulator)
    else:
        first, second = Fma(spec.qk_type), Fma(spec.accumulator)
    query = first.operand(spec.query, spec.seq_q, spec.head_dim)
    key = first.operand(spec.key, spec.seq_kv, spec.head_dim)
    value = second.operand(spec.value, spec.head_dim_v, spec.seq_kv)
    matrices = (Operand(load, spec.seq_q, spec.seq_kv) for load in score_matrices(spec))
    biases = [m for m in matrices if m.value.type.bytes == 2 and m.box and not m.transposed]
    biases = biases[:2] if isinstance(first, Wgmma) else []

    depth = num_points(spec.head_dim)
    resident = [round_up(depth, first.depth_granule)] if depth <= MAX_RESIDENT_DEPTH else []
    granule = max(first.granule_for(key), second.depth_granule, 16)
    all_keys = round_up(num_points(spec.seq_kv), granule)
    all_columns = round_up(num_points(spec.head_dim_v), second.granule_for(value))
    even = round_up(ceil_div(all_keys, ceil_div(all_keys, 128)), granule)
    for step in dict.fromkeys([*resident, depth_step(first, depth)]):
        for rows in 3 * ROWS, 2 * ROWS, ROWS:
            for keys in dict.fromkeys(min(all_keys, n) for n in (128, even, 96, 64, 32, 176)):
                for columns in dict.fromkeys(min(all_columns, n) for n in (256, 128, 64, 32)):
                    tiles = (
                        query.tiled(rows, step),
                        key.tiled(keys, step),
                        value.tiled(columns, keys),
                    )
                    staged = tuple(x.tiled(rows, keys) for x in biases)
                    whole = Tiling(spec, first, second, *tiles, staged)
                    for split in splits(gpu, math.prod(whole.shape), whole.key_blocks):
                        yield replace(whole, split=split)
