"""This module lists flash attention's candidate schedules on a CPU.

The knobs are `block_m`, the queries of one task, and `block_n`, the keys of one block.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.common.data_masks import find_data_mask
from mixr.schedules.common.masks import is_positional
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.cpu.access import count_lanes
from mixr.schedules.cpu.attention import MAX_BLOCK_DV, build_attention
from mixr.schedules.cpu.blocking import choose_block_size
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.gemm_space import list_balanced_sizes
from mixr.schedules.cpu.microkernel import K_BLOCK_STEPS, MAX_MR, MicroKernel, list_microkernels
from mixr.schedules.cpu.multiply_add import MultiplyAdd
from mixr.targets import Cpu

BLOCK_M_SIZES = 24, 48, 96, 192, 384
SYMBOLIC_BLOCK_M_SIZES = 384, 192, 96, 48, 24
"""A symbolic seq_q is cut evenly and spread over the threads at run time, so large blocks do no harm."""
MAX_BLOCK_N = 512
MAX_MASKED_BLOCK = 192
"""Under a mask of positions, blocks of symbolic lengths are at most this large, so that it hides some."""
MIN_SPARSE_BLOCK = 64
OTHER_BLOCK_N_SIZES = 128, 64, 256
CACHE_BYTES_PER_KV_ELEMENT = 10
"""By default a block of K and V has one element for so many bytes of L2, so f32 fills 40% of it."""


def list_candidates(spec: Attention, cpu: Cpu) -> Iterator[Candidate]:
    # A box tells its groups apart by their axes, so an empty group gets an axis of its own.
    empty_groups = [name for name, axes in spec.groups.items() if not axes]
    spec = replace(spec, **{name: (Var(name, 1),) for name in empty_groups})
    seq_q, seq_kv = num_points(spec.seq_q), num_points(spec.seq_kv)
    _, _, head_dim, head_dim_v = _measure_sides(spec)
    if is_symbolic(num_points(spec.head_dim)):
        head_dim = min(head_dim, K_BLOCK_STEPS[0])
    qk, pv = _choose_microkernels(spec, cpu)
    data_mask = find_data_mask(spec)
    largest = MAX_MASKED_BLOCK if is_positional(spec) or data_mask else MAX_BLOCK_N

    max_block_m = max(qk.mr, cpu.cache_bytes // head_dim)  # A task packs all of its queries.
    if is_symbolic(seq_q):
        # A few queries have micro-kernels of their own, and a block that tells their variant apart.
        limits = [MAX_MR] if hint(seq_q) <= MAX_MR else []
        limits += [min(size, max_block_m, largest) for size in SYMBOLIC_BLOCK_M_SIZES]
        block_ms = [round_up(size, qk.mr) for size in limits]
    else:
        limits = [min(size, max_block_m) for size in BLOCK_M_SIZES]
        balanced = list_balanced_sizes(seq_q, limits, cpu.threads)
        block_ms = [choose_block_size(seq_q, size, qk.mr) for size in balanced]
        block_ms.sort(key=partial(_estimate_cycles, spec, cpu))

    elements_per_key = head_dim + min(head_dim_v, MAX_BLOCK_DV)
    cached_keys = cpu.cache_bytes // (CACHE_BYTES_PER_KV_ELEMENT * elements_per_key)
    limits = [max(1, min(cached_keys, MAX_BLOCK_N)), *OTHER_BLOCK_N_SIZES]
    if is_symbolic(seq_kv):
        block_ns = [round_up(limit, qk.nr) for limit in (min(limits[0], largest), *limits)]
    else:
        block_ns = [choose_block_size(seq_kv, limit, qk.nr) for limit in limits]
    if data_mask and data_mask.is_coarse:  # A block that straddles cells is seldom hidden or full.
        cell = data_mask.cell[1] * ceil_div(MIN_SPARSE_BLOCK, data_mask.cell[1])
        block_ns.insert(0, round_up(min(cell, limits[0]), qk.nr))
        block_ms.sort(key=lambda size: size > max(data_mask.cell[0], MIN_SPARSE_BLOCK))
    elif (
        data_mask and hint(seq_q) <= MAX_MR
    ):  # Hidden keys are packed too, if their block shows any.
        block_ns.insert(0, round_up(min(MIN_SPARSE_BLOCK, block_ns[0]), qk.nr))
    build = partial(build_attention, spec, cpu, qk, pv)
    return enumerate_candidates(build, block_m=block_ms, block_n=block_ns)


def _measure_sides(spec: Attention) -> list[int]:
    """Return the typical seq_q, seq_kv, head_dim and head_dim_v."""
    sides = spec.seq_q, spec.seq_kv, spec.head_dim, spec.head_dim_v
    return [max(hint(num_points(axes)), 1) for axes in sides]


def _choose_microkernels(spec: Attention, cpu: Cpu) -> tuple[MicroKernel, MicroKernel]:
    """Choose the micro-kernels of Q K^T and of P V together. The second works on the first's rows."""
    seq_q, seq_kv, head_dim, head_dim_v = _measure_sides(spec)
    if is_symbolic(num_points(spec.seq_q)) and seq_q > MAX_MR:
        seq_q = SYMBOLIC_BLOCK_M_SIZES[0]  # No tile may win by dividing the typical length.
    if is_symbolic(num_points(spec.seq_kv)):
        seq_kv = MAX_BLOCK_N
    qk_instruction = MultiplyAdd.choose(cpu, spec.qk_type, spec.query, spec.key)
    pv_instruction = MultiplyAdd(spec.accumulator, spec.accumulator)
    qk_kernels = list_microkernels(cpu, qk_instruction, seq_q, seq_kv)
    pv_kernels = list_microkernels(cpu, pv_instruction, seq_q, num_points(spec.head_dim_v))

    def estimate_cycles(pair: tuple[MicroKernel, MicroKernel]) -> float:
        qk, pv = pair
        pv_cycles = pv.estimate_cycles(qk.mr, head_dim_v) * ceil_div(seq_q, qk.mr) * seq_kv
        return qk.estimate_cycles(seq_q, seq_kv) * head_dim + pv_cycles

    pairs = [
        (qk, pv)
        for qk in qk_kernels
        for pv in pv_kernels
        if qk.mr % pv.mr == 0 or qk is qk_kernels[0]
    ]
    return min(pairs, key=estimate_cycles)


def _estimate_cycles(spec: Attention, cpu: Cpu, block_m: int) -> float:
    """Estimate a launch's cycles. Every task packs K and V again, which favours large blocks."""
    seq_q, seq_kv, head_dim, head_dim_v = _measure_sides(spec)
    tasks = max(hint(num_points(spec.batch)), 1) * ceil_div(head_dim_v, MAX_BLOCK_DV)
    tasks *= ceil_div(seq_q, block_m)
    multiplying = block_m * (head_dim + head_dim_v) / (COSTS.fmas_per_cycle * count_lanes(cpu))
    per_key = multiplying + COSTS.transpose * head_dim + COSTS.copy * head_dim_v
    return COSTS.estimate_makespan(tasks * per_key * seq_kv, tasks, cpu.threads)
