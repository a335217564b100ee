"""These cost models rank the tilings of the multistage GEMM and attention by their estimated cycles.

A block keeps its multiprocessor busy with products, loads and stores, and waits for memory between
them. Other blocks on the multiprocessor fill those waits, so small blocks hide latency best.

The coefficients are in `targets/costs/`, and `benchmarks/fit_costs.py` fits them to timings.
"""

import math
from dataclasses import dataclass

from mixr.algebra import sizes, work
from mixr.algebra.hints import at_hints, hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import length_of
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.gpu.common.estimates import (
    BlockUsage,
    estimate_blocks,
    measure_element,
    smooth_max,
)
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.visits import estimate_visits
from mixr.schedules.gpu.multistage.attention_tiling import MultistageAttentionTiling
from mixr.schedules.gpu.multistage.gemm_tiling import MultistageGemmTiling
from mixr.schedules.gpu.multistage.pinned_tiling import PinnedGemmTiling
from mixr.schedules.gpu.multistage.pipeline import count_stage_bytes, skips_registers
from mixr.targets import Gpu
from mixr.targets.costs import CostModel

Tiling = MultistageGemmTiling | MultistageAttentionTiling


@dataclass(frozen=True)
class MultistageCosts(CostModel):
    """A coefficient is in cycles of one multiprocessor, unless its name gives another unit.

    A `_factor` multiplies a time, and a `_share` is a fraction of one. A line is 128 bytes.
    """

    product_factor: float
    """Matrix instructions take this many times as long as at the chip's peak rate."""
    fma_factor: float
    shared_read_per_line: float
    load_per_line: float
    stage_per_line: float
    """This is for each line of a stage, whether or not it is inside its operand."""
    register_access: float
    """This is added for each load of a thread that goes through its registers."""
    operation: float
    """This is for one operation on one element of an operand, a score or a result."""
    function: float
    direct_load: float
    """This is for one load of a thread, in an accumulator's layout."""
    direct_store: float
    warp_setup: float
    memory_latency: float
    """A step waits this long, divided among the stages in flight."""
    register_latency: float
    """A step that loads through registers waits this much longer."""
    block_latency: float
    """A block waits this long for its first loads and its last stores."""
    lone_warp_factor: float
    """A single warp stalls for this many times as long as it keeps its multiprocessor busy."""
    bandwidth_share: float

    def estimate_products(self, mma: Mma, terms: int, gpu: Gpu) -> float:
        rates = dict(gpu.rates)
        factor = self.fma_factor if isinstance(mma, Fma) else self.product_factor
        return factor * (2 * terms / rates.get(mma.unit, rates["f32"]))

    def estimate_load(self, operand: TiledOperand, threads: int, gpu: Gpu) -> float:
        rows = count_typical(operand.mn_axes) / hint(operand.num_tiles)
        k = count_typical(operand.k_axes)
        inside = rows * k / ceil_div(k, operand.block_k)
        cycles = self.load_per_line * (inside * operand.value.type.bytes / SWIZZLE_BYTES)
        cycles += self.stage_per_line * (count_stage_bytes([operand], threads) / SWIZZLE_BYTES)
        if skips_registers(operand, gpu):
            return cycles
        work = operand.work
        arithmetic = self.operation * work.operations + self.function * work.functions
        return (
            cycles
            + inside * work.accesses * self.register_access
            + operand.tile_elements * arithmetic
        )

    def estimate_wait(self, operands: list[TiledOperand], stages: int, gpu: Gpu) -> float:
        wait = self.memory_latency / max(stages - 1, 1)
        is_async = all(skips_registers(operand, gpu) for operand in operands)
        return wait if is_async else wait + self.register_latency

    def estimate_pinned_wait(self, step: float, ahead: int, barriers: int) -> float:
        """Return the wait in a step of this length, whose own work hides that much of the latency."""
        return max(self.memory_latency / ahead - step, 0) + barriers * self.register_latency

    def estimate_epilogue(self, t: Tiling, columns: int) -> float:
        values = tuple(store.value for store in t.spec.stores)
        element = measure_element(values, t.spec.m, t.spec.n, held=2)
        stores = len(values) / math.gcd(2, sizes.find_multiple(num_points(t.spec.n)))
        arithmetic = self.operation * element.operations + self.function * element.functions
        inside = count_typical(t.spec.m + t.spec.n) / math.prod(map(hint, t.grid[1:]))
        accesses = self.direct_store * stores + self.direct_load * element.accesses
        return t.block_m * columns * arithmetic + inside * accesses

    def estimate_kernel(self, t: Tiling, busy: float, waits: float) -> float:
        usage = BlockUsage(t.threads, t.registers, t.shared_bytes)
        busy += self.warp_setup * t.warps
        waits += self.block_latency + busy * self.lone_warp_factor / t.warps
        compute = estimate_blocks(t.gpu, math.prod(map(hint, t.grid)), usage, busy, waits)
        memory = _count_bytes(at_hints(t.spec)) / (self.bandwidth_share * t.gpu.bytes_per_cycle)
        return smooth_max(compute, memory, sharpness=3)


@cache_while_scheduling
def _count_bytes(spec: KernelSpec) -> int:
    return work.count_bytes(spec, lambda buffer: hint(length_of(buffer.type)))


@dataclass(frozen=True)
class MultistageGemmCosts(MultistageCosts):
    NAME = "multistage_gemm"


@dataclass(frozen=True)
class PinnedGemmCosts(MultistageGemmCosts):
    """Here `register_latency` is the wait at each barrier."""

    NAME = "pinned_gemm"


def estimate_gemm(t: MultistageGemmTiling, costs: MultistageGemmCosts) -> float:
    operands, steps = [t.lhs, t.rhs], ceil_div(count_typical(t.spec.k), t.block_k)
    bytes_read = t.warps * (t.warp_m + t.warp_n) * t.block_k * t.mma.inputs.bytes
    products = costs.estimate_products(t.mma, t.block_m * t.block_n * t.block_k, t.gpu)
    reads = costs.shared_read_per_line * (bytes_read / SWIZZLE_BYTES)
    loads = sum(costs.estimate_load(operand, t.threads, t.gpu) for operand in operands)
    # The last steps load their last tile again, to keep the pipeline full.
    busy = smooth_max(steps * products, steps * reads + (steps + t.stages - 1) * loads, sharpness=2)
    if isinstance(t, PinnedGemmTiling):
        is_direct = all(skips_registers(operand, t.gpu) for operand in operands)
        ahead, barriers = max(t.stages - 1, 1) if is_direct else 1, 2 if t.stages == 1 else 1
        wait = costs.estimate_pinned_wait(busy / steps, ahead, barriers)
    else:
        wait = costs.estimate_wait(operands, t.stages, t.gpu)
    busy += costs.estimate_epilogue(t, t.block_n)
    return costs.estimate_kernel(t, busy, steps * wait)


@dataclass(frozen=True)
class MultistageAttentionCosts(MultistageCosts):
    NAME = "multistage_attention"

    softmax_per_score: float
    rescale_per_element: float
    """This is for each element of the result, in each block of keys."""
    lazy_rescale_share: float


def estimate_attention(t: MultistageAttentionTiling, costs: MultistageAttentionCosts) -> float:
    spec, head_dim = t.spec, round_up(count_typical(t.spec.head_dim), t.block_d)
    kv_elements, d_steps = t.block_n * (head_dim + t.block_dv), head_dim // t.block_d
    elements_read = t.warps * kv_elements + (0 if t.q_in_registers else t.block_m * head_dim)
    step = costs.estimate_products(t.qk_mma, t.block_m * kv_elements, t.gpu)
    step += costs.shared_read_per_line * (t.qk_mma.inputs.bytes * elements_read / SWIZZLE_BYTES)

    waves = ceil_div(math.prod(map(hint, t.grid)), t.gpu.multiprocessors)
    share, score = estimate_visits(spec, t.block_m, t.block_n, waves)
    per_score = costs.operation * score.operations + costs.function * score.functions
    step += t.block_m * t.block_n * (per_score + costs.direct_load * score.accesses)
    if spec.softmax:
        rescale = costs.rescale_per_element * (costs.lazy_rescale_share if t.lazy_rescale else 1)
        step += t.block_m * (costs.softmax_per_score * t.block_n + rescale * t.block_dv)

    query, key, value = (
        costs.estimate_load(x, t.threads, t.gpu) for x in (t.query, t.key, t.value)
    )
    step += d_steps * key + value + (d_steps * query if t.streams_query else 0)
    wait = costs.estimate_wait([t.key, t.value], 2, t.gpu) * (1 + d_steps * t.streams_query)
    steps = hint(t.key.num_tiles) * share
    busy = query + steps * step + costs.estimate_epilogue(t, t.block_dv)
    return costs.estimate_kernel(t, busy, steps * wait)
