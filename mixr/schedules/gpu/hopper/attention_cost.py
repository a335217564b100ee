"""This cost model ranks the tilings of Hopper's flash attention by their estimated cycles.

The coefficients are in `targets/costs/`, and `benchmarks/fit_costs.py` fits them to timings.
"""

from dataclasses import dataclass

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.edges import VisibleEdges
from mixr.schedules.gpu.common.estimates import smooth_max
from mixr.schedules.gpu.common.kv_blocks import choose_data_skipping
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.visits import estimate_visits
from mixr.schedules.gpu.hopper.attention_tiling import HopperAttentionTiling
from mixr.schedules.gpu.hopper.load_cost import RegisterLoadCosts
from mixr.schedules.gpu.hopper.split_k import count_partial_bytes
from mixr.schedules.gpu.hopper.wgmma import Wgmma

BYTES_IN_FLIGHT = 96 << 10
"""Each multiprocessor must have asked for about this much, for memory to run at its peak."""


@dataclass(frozen=True)
class HopperAttentionCosts(RegisterLoadCosts):
    """A coefficient is in cycles of one multiprocessor, unless its name gives another unit.

    A `_factor` multiplies a time, and a `_share` is a fraction of one.
    """

    NAME = "hopper_attention"

    # ---- One block of keys, for a consumer's 64 queries
    wgmma_terms_per_cycle: float
    """The tensor cores add this many terms to each of the 64 rows in a cycle."""
    fma_terms_per_cycle: float
    softmax_per_key: float
    operation_per_key: float
    """This is added for each operation of the score."""
    function_per_key: float
    direct_bias_per_key: float
    """This is added for each access to a bias that TMA does not load."""
    staged_bias_per_key: float
    """A consumer waits this long for each bias in shared memory, while the others can compute."""
    rescale_per_column: float
    softmax_serial_share: float
    """This much of one consumer's softmax cannot overlap another's."""
    turn_overhead: float
    kv_block_overhead: float
    """This is added where one consumer's products and softmax, end to end, are the bound."""
    memory_latency: float
    """The stages in flight divide this among them."""
    tma_bytes_per_cycle: float
    unaligned_tma_bytes_per_cycle: float
    """TMA is slower over lines that do not start on a 32-byte sector."""

    # ---- One tile
    tile_overhead: float
    store_per_column: float
    direct_store_overhead: float
    """A tile that is narrower than a panel cannot be stored by TMA."""

    # ---- The whole kernel
    stagger_factor: float
    """Each consumer starts after the one before, by this multiple of one block's products."""
    wide_block_per_column: float
    """Blocks of over 128 keys leave few registers. Each column of the result adds this share."""
    spill_factor: float
    key_reread_share: float
    """Under split-KV, each further tile of output columns reads this much of K from memory again,
    since L2 is slow to share between clusters."""
    roofline_factor: float
    """This weighs the longer of the times for arithmetic and for memory."""
    compute_factor: float
    """This weighs the time for arithmetic alone, which breaks ties among memory-bound tilings."""
    split_kv_setup: float
    split_kv_per_peer: float
    split_kv_bytes_per_cycle: float


def estimate_cycles(t: HopperAttentionTiling, costs: HopperAttentionCosts) -> float:
    """Return the estimated time of the kernel. Consumers hide each other's softmax behind products."""
    is_wgmma = isinstance(t.qk_mma, Wgmma)
    rate = costs.wgmma_terms_per_cycle if is_wgmma else costs.fma_terms_per_cycle
    waves, d_steps, kv_blocks = t.waves, hint(t.d_steps), t.typical_kv_blocks
    products = t.block_n * (t.block_d * d_steps + t.block_dv) / rate
    biases = tuple(bias.value for bias in t.biases)
    share, score = estimate_visits(t.spec, t.block_m, t.block_n, waves, biases)
    per_key = costs.operation_per_key * score.operations + costs.function_per_key * score.functions
    softmax = (per_key + costs.direct_bias_per_key * score.accesses) * t.block_n
    if t.spec.softmax:
        softmax += costs.softmax_per_key * t.block_n + costs.rescale_per_column * t.block_dv
    streamed = [t.key] * d_steps + [t.value, *t.biases]
    if t.streams_query:
        streamed += [t.query] * d_steps
    loads = sum(_estimate_load(operand, costs) for operand in streamed)
    turn = max(products, costs.softmax_serial_share * softmax) + costs.turn_overhead
    latency = costs.memory_latency / (t.stages - 1)
    serial = products + softmax + costs.kv_block_overhead
    serial += costs.staged_bias_per_key * len(t.biases) * t.block_n
    kv_block = smooth_max(t.consumers * turn, serial, loads, latency)

    epilogue = costs.store_per_column * t.block_dv
    if t.block_dv < min(EPILOGUE_N, count_typical(t.spec.head_dim_v)):
        epilogue += costs.direct_store_overhead
    visited = ceil_div(kv_blocks, t.split_kv) if t.split_kv > 1 else share * kv_blocks
    main_loop = visited * kv_block
    tile = main_loop + _estimate_load(t.query, costs) + costs.tile_overhead + epilogue

    compute = waves * tile + costs.stagger_factor * (t.consumers - 1) * products
    if t.block_n > 128:
        compute *= 1 + costs.wide_block_per_column * t.block_dv
    if t.may_spill:
        compute *= costs.spill_factor
    memory = _count_bytes_moved(t, costs) / t.gpu.bytes_per_cycle
    if isinstance(choose_data_skipping(t.spec), VisibleEdges):
        # A longer block reads more keys past a cache's length, and a shorter one starves memory.
        in_flight = t.stages * (t.key.tile_bytes + t.value.tile_bytes)
        memory *= share * max(1, BYTES_IN_FLIGHT / in_flight)
    cycles = costs.roofline_factor * max(compute, memory) + costs.compute_factor * compute
    if t.split_kv > 1:
        rows = min(t.block_m, count_typical(t.spec.seq_q))
        moved = count_partial_bytes(t.spec.accumulator, rows, t.block_dv, t.epilogue_n)
        exchange = moved / costs.split_kv_bytes_per_cycle
        cycles += costs.split_kv_setup + costs.split_kv_per_peer * t.split_kv + exchange
    return cycles


def _estimate_load(operand: TiledOperand, costs: HopperAttentionCosts) -> float:
    if not operand.tma_view:
        return costs.estimate_register_load(operand)
    if sizes.find_multiple(operand.tma_view.line_stride) * operand.value.type.bytes % 32:
        return operand.tile_bytes / costs.unaligned_tma_bytes_per_cycle
    return operand.tile_bytes / costs.tma_bytes_per_cycle


def _count_bytes_moved(t: HopperAttentionTiling, costs: HopperAttentionCosts) -> float:
    key_bytes = count_typical(t.key.value.vars) * t.key.value.type.bytes
    value_bytes = count_typical(t.value.value.vars) * t.value.value.type.bytes
    key_reads = 1 + costs.key_reread_share * (t.typical_grid[2] - 1) if t.split_kv > 1 else 1
    queries = count_typical(t.spec.batch + t.spec.seq_q)
    row_bytes = (
        count_typical(t.spec.head_dim) + count_typical(t.spec.head_dim_v)
    ) * t.query.value.type.bytes
    return key_bytes * key_reads + value_bytes + queries * row_bytes
