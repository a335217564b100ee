"""This cost model ranks the tilings of Hopper's GEMM by their estimated cycles.

A step of the main loop takes as long as its slowest resource: the tensor cores, shared memory, the
loads, or their latency. A tile is its steps and its epilogue, and the kernel is its waves of tiles,
unless device memory is slower.

The coefficients are in `targets/costs/`, and `benchmarks/fit_costs.py` fits them to timings. They
are fitted together, so each is only roughly what its name says.
"""

import math
from dataclasses import dataclass

from mixr.algebra import sizes, work
from mixr.algebra.hints import at_hints, cache_in_scenario, hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.read_backs import find_read_backs, list_later_stores
from mixr.algebra.scalar import Scalar, substitute
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import length_of
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.gpu.common.estimates import ElementWork, measure_element, smooth_max
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.hopper.gemm_tiling import HopperGemmTiling
from mixr.schedules.gpu.hopper.load_cost import RegisterLoadCosts
from mixr.schedules.gpu.hopper.patches import ImagePatch
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.im2col import TmaIm2colView
from mixr.schedules.gpu.tma.warp_specialization import WGMMA_M

WIDE_TILE = 128 * 256
PROMOTION_WAIT, PROMOTION_PER_COLUMN = 100, 0.6
"""A consumer takes about so many cycles to wait for a product of f8, and to add each column of it."""


@dataclass(frozen=True)
class HopperGemmCosts(RegisterLoadCosts):
    """A coefficient is in cycles of one multiprocessor, unless its name gives another unit.

    A `_factor` multiplies a time, and a `_share` is a fraction of one. A line is 128 bytes, and a
    product is the wgmmas of 64 rows over one line of k.
    """

    NAME = "hopper_gemm"

    # ---- TMA loads, for each line
    tma_line_aligned_128: float
    """The line's cost depends on whether the lines are 128, 64, 32 or only 16 bytes aligned."""
    tma_line_aligned_64: float
    tma_line_aligned_32: float
    tma_line_aligned_16: float
    tma_line_im2col: float
    """A line costs at least this much in im2col mode."""
    tma_line_out_of_bounds: float
    """This is added for a line that TMA fills with zeros."""
    contention_share: float
    """This much of a load's cost comes from the other multiprocessors' loads."""

    # ---- Loads that blocks share. L2 serves together the lines that neighbours want at once.
    multicast_factor: float
    neighbour_factor: float
    multicast_and_neighbour_factor: float
    unaligned_neighbour_factor: float
    """L2 shares less for lines that straddle its 32-byte sectors."""
    split_k_load_factor: float
    """Under split-K, no two blocks of a cluster want the same lines."""
    split_k_neighbour_factor: float
    """L2 shares less between clusters."""

    # ---- One step of the main loop
    product_per_column: float
    product_overhead: float
    shared_read_per_column: float
    """Shared memory takes this long to feed one column of a product."""
    shared_write_per_line: float
    min_step: float
    memory_latency: float
    """The stages in flight divide this among them."""
    fma_terms_per_cycle: float
    """This and the next two are for types that wgmma does not take."""
    fma_edge_elements: float
    """Reading the operands costs as much as a tile that is this much longer on both sides."""
    fma_min_step: float

    # ---- The epilogue, for each column of 64 rows
    store_per_column: float
    math_function_per_column: float
    """This is added for each function, such as exp or erf."""
    direct_load_per_column: float
    """This is added for each access to a residual that is not loaded ahead."""
    residual_wait: float
    """A consumer waits this long each time that it has used up its prefetched panels of a residual."""
    direct_store_per_column: float
    """This is added if the stores go straight from registers."""

    # ---- The whole kernel
    turn_overhead: float
    """A ping-pong consumer takes this long to hand over the tensor cores."""
    ramp_steps: float
    """Filling the pipeline takes as long as this many steps."""
    three_consumer_factor: float
    widest_tile_factor: float
    """A tile of over 128x256 leaves shared memory for only three stages."""
    paired_factor: float
    multicast_setup: float
    split_k_setup: float
    split_k_per_peer: float
    split_k_per_column: float
    split_k_per_column_and_peer: float
    bandwidth_share: float
    """The kernel can reach this much of the chip's peak bandwidth."""

    # ---- Convolutions whose A operand is read from a patch into registers
    patch_product_per_column: float
    patch_read_per_product: float
    """ldmatrix takes this long to read A."""
    patch_shared_per_column: float
    patch_wait_share: float
    """A warpgroup waits for this much of its own products, while others can multiply."""
    patch_wait_per_tap: float
    patch_wait_per_patch: float
    patch_overlap_factor: float
    """This scales those waits for ping-pong consumers with a resident filter, which need no turns."""
    patch_single_product_factor: float
    """This scales those waits if the tile has only 64 rows."""
    patch_line: float
    patch_latency: float
    patch_setup: float
    patch_short_line_factor: float
    """This scales a filter's lines if its channels do not fill one."""


class GemmEstimator:
    """This estimates the tilings of one GEMM, and keeps the facts that they all share."""

    def __init__(self, spec: Contract):
        self._spec = spec
        self._counted: tuple[Contract | None, int] = None, 0

    @property
    def bytes_moved(self) -> int:
        """This follows the hints, so that a tiling can be estimated at other sizes than its own."""
        if (typical := at_hints(self._spec)) is not self._counted[0]:
            self._counted = typical, _count_bytes(self._spec)
        return self._counted[1]

    def estimate_cycles(self, t: HopperGemmTiling, costs: HopperGemmCosts) -> float:
        step = _estimate_patch_step(t, t.patch, costs) if t.patch else _estimate_step(t, costs)
        main_loop, epilogue = hint(t.k_steps) * step, self._estimate_epilogue(t, costs)
        if t.ping_pong:
            tile = smooth_max(main_loop + costs.turn_overhead, (main_loop + epilogue) / 2)
            compute = t.waves * tile + epilogue
        else:
            compute = t.waves * (main_loop + epilogue)
        if t.consumers == 3 and not t.patch:
            compute *= costs.three_consumer_factor
        if t.block_m * t.block_n > WIDE_TILE and not t.patch:
            compute *= costs.widest_tile_factor
        if t.is_paired:
            compute *= costs.paired_factor
        memory = self.bytes_moved / (costs.bandwidth_share * t.gpu.bytes_per_cycle)
        steady_state = smooth_max(compute, memory, sharpness=4)
        return steady_state + costs.ramp_steps * step + _estimate_setup(t, costs)

    def _estimate_epilogue(self, t: HopperGemmTiling, costs: HopperGemmCosts) -> float:
        element = _measure_epilogue(t.spec)
        column = costs.store_per_column + costs.math_function_per_column * element.functions
        if not t.residual_stages and not t.preloads_epilogue:
            column += (
                costs.direct_load_per_column * element.accesses * min(t.typical_rows / WGMMA_M, 1)
            )
        if staged := t.staged_stores:
            # A warp's store then writes one or two cache lines, where a direct one writes eight.
            column += costs.direct_store_per_column / (2 * min(x.vector_width for x in staged))
        elif not t.tma_stores:
            column += costs.direct_store_per_column * min(t.typical_rows / WGMMA_M, 1)
        cycles = t.m_repeats * t.epilogue_n * column
        if not t.ping_pong:  # Cooperative consumers run their epilogues at once, and contend.
            cycles *= math.sqrt(t.consumers / 2)
        if t.residual_stages:
            cycles += costs.residual_wait * (t.epilogue_panels // t.residual_stages - 1)
        return cycles


@cache_in_scenario
def _count_bytes(spec: Contract) -> int:
    return work.count_bytes(at_hints(spec), lambda x: hint(length_of(x.type)))


@cache_while_scheduling
def _measure_epilogue(spec: Contract) -> ElementWork:
    """Count what a panel computes. It has one of the stores that read back, and those loads are free."""
    later = list_later_stores(spec)
    free: dict[Scalar, Scalar] = dict.fromkeys(find_read_backs(spec), spec.stores[0].value)
    values = tuple(substitute(x.value, {}, free) for x in spec.stores if x not in later[1:])
    return measure_element(values, spec.m, spec.n, held=2)


def _estimate_setup(t: HopperGemmTiling, costs: HopperGemmCosts) -> float:
    """Return the time of what a block does before its first tile, or after its last."""
    cycles = costs.multicast_setup if t.is_paired else 0.0
    if t.split_k > 1:
        column = costs.split_k_per_column + costs.split_k_per_column_and_peer * t.split_k
        exchange = column * t.block_n * t.typical_rows / WGMMA_M
        cycles += costs.split_k_setup + costs.split_k_per_peer * t.split_k + exchange
    if t.patch:
        filter_load = (
            hint(t.k_steps) * _estimate_load(t, t.rhs, costs) if t.rhs_is_resident else 0.0
        )
        cycles += costs.patch_setup + filter_load
    return cycles


def _estimate_step(t: HopperGemmTiling, costs: HopperGemmCosts) -> float:
    m_products = t.block_m // WGMMA_M
    loads = sum(_estimate_load(t, operand, costs) for operand in t.streamed)
    if not isinstance(t.mma, Wgmma):
        area = (t.block_m + costs.fma_edge_elements) * (t.block_n + costs.fma_edge_elements)
        arithmetic = area * t.block_k / costs.fma_terms_per_cycle
        return max(arithmetic, loads, costs.fma_min_step / m_products)

    products = m_products * t.block_k * t.mma.inputs.bytes / SWIZZLE_BYTES
    tensor_cores = products * (costs.product_per_column * t.block_n + costs.product_overhead)
    lines_written = sum(operand.tile_bytes for operand in t.streamed) / SWIZZLE_BYTES - hint(
        t.oob_rows
    )
    shared_memory = costs.shared_read_per_column * products * t.block_n
    shared_memory += costs.shared_write_per_line * lines_written
    latency = costs.memory_latency / max(t.stages - 1, 1) if hint(t.k_steps) > t.stages else 0.0
    if t.promotes_sums:
        own_share = t.m_repeats / m_products
        adding = t.m_repeats * (PROMOTION_WAIT + PROMOTION_PER_COLUMN * t.block_n)
        tensor_cores = smooth_max(tensor_cores, own_share * tensor_cores + adding)
    return smooth_max(tensor_cores, shared_memory, loads, costs.min_step, latency)


def _estimate_patch_step(t: HopperGemmTiling, patch: ImagePatch, costs: HopperGemmCosts) -> float:
    """Such a step can also be bound by one warpgroup's waits for its own reads and products."""
    taps, m_products = num_points(patch.taps), t.block_m // WGMMA_M
    product = smooth_max(
        costs.patch_product_per_column * t.block_n,
        costs.patch_read_per_product + costs.patch_shared_per_column * t.block_n,
    )
    product *= t.block_k * t.mma.inputs.bytes / SWIZZLE_BYTES

    waits = t.m_repeats * (costs.patch_wait_share * product + costs.patch_wait_per_tap)
    waits += costs.patch_wait_per_patch / taps
    wait_factor = costs.patch_overlap_factor if t.ping_pong and t.rhs_is_resident else 1.0
    if m_products == 1:
        wait_factor *= costs.patch_single_product_factor

    loads = sum(_estimate_load(t, operand, costs) for operand in t.streamed)
    loads += costs.patch_line * patch.lines / taps
    latency = costs.patch_latency / max(t.stages - 1, 1)
    if t.rhs_is_resident:  # A stage is then a patch, which lasts for all its taps.
        latency /= taps
    return smooth_max(m_products * product, waits * wait_factor, loads, latency, sharpness=4)


def _estimate_load(t: HopperGemmTiling, operand: TiledOperand, costs: HopperGemmCosts) -> float:
    """Return the time to load one tile of an operand."""
    view, element_bytes = operand.tma_view, operand.value.type.bytes
    if view is None:
        return costs.estimate_register_load(operand)
    alignment = math.gcd(sizes.find_multiple(view.line_stride) * element_bytes, SWIZZLE_BYTES)
    line = {
        128: costs.tma_line_aligned_128,
        64: costs.tma_line_aligned_64,
        32: costs.tma_line_aligned_32,
        16: costs.tma_line_aligned_16,
    }[alignment]
    if isinstance(view, TmaIm2colView):
        line = max(line, costs.tma_line_im2col)
    if t.patch and count_typical(operand.k_axes) * element_bytes < SWIZZLE_BYTES:
        line *= costs.patch_short_line_factor

    skipped = hint(t.oob_rows) if operand is t.lhs else 0
    zero_filled = max(0, operand.block_mn - count_typical(operand.mn_axes)) - skipped
    cycles = (operand.tile_bytes / SWIZZLE_BYTES - skipped) * line
    cycles += zero_filled * costs.tma_line_out_of_bounds
    cycles *= _find_sharing_factor(t, operand, alignment, costs)
    blocks = math.prod(t.typical_grid) * t.cluster_size
    occupancy = min(1, blocks / t.gpu.multiprocessors)
    return cycles * (1 - costs.contention_share + costs.contention_share * occupancy)


def _find_sharing_factor(
    t: HopperGemmTiling, operand: TiledOperand, alignment: int, costs: HopperGemmCosts
) -> float:
    # Neighbouring blocks want the same tile of A if they go along n, and else the same tile of B.
    with_neighbours = operand is (t.lhs if t.raster_n else t.rhs)
    if operand.multicast:
        return costs.multicast_and_neighbour_factor if with_neighbours else costs.multicast_factor
    if t.split_k > 1:
        return costs.split_k_neighbour_factor if with_neighbours else costs.split_k_load_factor
    if with_neighbours:
        return costs.neighbour_factor if alignment >= 32 else costs.unaligned_neighbour_factor
    return 1.0
