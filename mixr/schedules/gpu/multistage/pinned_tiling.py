"""This lists the tilings of the GEMM with a pinned main loop, which AMD's chips have."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra import scalar, sizes
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.common.repair import may_need_repair
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.multistage.block_scales import match_scaled_product
from mixr.schedules.gpu.multistage.gemm_tiling import (
    MultistageGemmTiling,
    choose_warp_grid,
    count_steps,
    list_block_sizes,
)
from mixr.schedules.gpu.multistage.occupancy import list_warp_counts
from mixr.schedules.gpu.multistage.pipeline import (
    can_load_directly,
    count_staging_registers,
    count_vectors,
)
from mixr.schedules.gpu.multistage.warp_mma import WarpMma, select_warp_mma
from mixr.support.lazy_fields import cached_property
from mixr.targets import Gpu

SPARE_REGISTERS = 28
"""A thread keeps this many for addresses in shared memory. Those in global memory are mostly scalar."""
REGISTERS_PER_PADDED_VECTOR = 12
"""A vector of a padded operand, such as a convolution's image, keeps this many for its index."""
WORK_REGISTERS = 16
"""An operand that is computed needs about this many more."""
TRANSPOSED_BYTES_REGISTERS = 8
"""LLVM takes about this many more where the threads transpose bytes for A, though not for B."""
MAX_EPILOGUE_REGISTERS = 32
"""An epilogue should take only so many of a thread's results at a time."""
MIN_SIDE_TO_HALVE = 128
"""Only a tile this large gains from half the usual depth, which leaves room for more stages."""


@dataclass(frozen=True)
class PinnedGemmTiling(MultistageGemmTiling):
    """With a scaled instruction, the operands lack their `scales`."""

    scales: tuple[Scalar, ...] = ()

    @property
    def knobs(self) -> dict[str, int]:
        return {**super().knobs, "block_k": self.block_k}

    @property
    def epilogue_width(self) -> int:
        half = EPILOGUE_N // 2
        is_tall = self.warp_m * half >= MAX_EPILOGUE_REGISTERS * self.gpu.warp_size
        return half if is_tall and half % self.spec.count_combined(self.spec.n) == 0 else EPILOGUE_N

    @cached_property
    def phase_width(self) -> int:
        """A phase takes this many of a warp's columns: fewer than usual if registers are short."""
        assert isinstance(self.mma, WarpMma)
        width, granule = (
            self.mma.choose_phase_width(self.warp_n, self.rhs),
            self.mma.find_n_granule(self.rhs),
        )
        return width if self._count_registers(width) <= self.gpu.registers_per_thread else granule

    @property
    def registers(self) -> int:
        count = self._count_registers(self.phase_width)
        if may_need_repair(self.spec):  # That takes a second accumulator.
            return max(count, SPARE_REGISTERS + 2 * self.warp_m * self.warp_n // self.gpu.warp_size)
        return count

    def _count_registers(self, width: int) -> int:
        mma = self.mma
        assert isinstance(mma, WarpMma)
        count = SPARE_REGISTERS + self.warp_m * self.warp_n // self.gpu.warp_size
        count += 2 * mma.count_fragment_registers(self.warp_m, width)
        count += sum(map(self._count_load_registers, (self.lhs, self.rhs)))
        if self.scales:  # There are those of two steps, and fragments that have been packed.
            count += 2 * (self.warp_m + self.warp_n) // 16 * self.block_k // mma.k_granule
            count += mma.count_fragment_registers(self.warp_m, width) // 2
        if mma.sums_slices_apart:  # One phase's sums may still wait while the next one's are made.
            count += 2 * self.warp_m * width // self.gpu.warp_size
        return count

    def _count_load_registers(self, operand: TiledOperand) -> int:
        """Estimate the registers for an operand's tile on its way, for its indices and for its work."""
        vectors, loads = count_vectors(operand, self.threads), scalar.find_loads([operand.value])
        count, dtype = 0, operand.value.type
        is_transposed_by_threads = operand.is_mn_major and not operand.transposed
        if not operand.has_vector_loads:
            count += count_staging_registers([operand], self.threads, self.gpu)
        elif not can_load_directly(operand, self.gpu):
            count += 4 * vectors * sum(load.type.bytes for load in loads) // dtype.bytes
            count += WORK_REGISTERS * (not isinstance(operand.value, Load))
        if is_transposed_by_threads:  # It has a load for each k of a vector, and reorders all.
            vectors = max(vectors, 16 // dtype.bytes)
            count += 16 // dtype.bytes
            count += TRANSPOSED_BYTES_REGISTERS * (dtype.bytes == 1 and operand is self.lhs)
        lengths = (operand.block_mn, operand.mn_axes), (operand.block_k, operand.k_axes)
        if any(load.predicate for load in loads):
            count += REGISTERS_PER_PADDED_VECTOR * vectors
        elif not all(sizes.divides(tile, num_points(axes)) for tile, axes in lengths):
            count += vectors  # Under a mask each load has an offset of its own.
        return count

    @property
    def fits(self) -> bool:
        return super().fits and self.registers * self.threads <= self.gpu.registers_per_block


def list_tilings(spec: Contract, gpu: Gpu, is_usual_depth: bool) -> Iterator[PinnedGemmTiling]:
    """Yield nothing if the chip has no matrix instruction for these types.

    The usual `block_k` is one line of shared memory, or all of k. The others are half and twice that.
    """
    values, scales = (spec.lhs, spec.rhs), ()
    if scaled := match_scaled_product(spec, gpu):
        mma, values, scales = scaled
    else:
        mma = select_warp_mma(gpu, values, spec.accumulator, spec.tf32)
    if mma is None:
        return
    lhs, rhs = (mma.make_operand(x, mn, spec.k) for x, mn in zip(values, (spec.m, spec.n)))
    usual_k = mma.choose_block_k(num_points(spec.k))
    # A direct load needs a stage for as long as it takes. Any other waits in registers.
    direct = [can_load_directly(operand, gpu) for operand in (lhs, rhs)]
    least_stages, most_stages = 2 if any(direct) else 1, 4 if all(direct) else 2

    for block_m, block_n, warps in itertools.product(
        list_block_sizes(lhs), list_block_sizes(rhs), list_warp_counts(gpu)
    ):
        if not (warp_grid := choose_warp_grid(block_m, block_n, warps, mma.find_n_granule(rhs))):
            continue
        others = _list_other_depths(spec, mma, usual_k, min(block_m, block_n))
        for block_k in [usual_k] if is_usual_depth else others:
            tiles = _cut(lhs, block_m, block_k, usual_k), _cut(rhs, block_n, block_k, usual_k)
            steps = count_steps(spec, block_k)
            for stages in range(min(steps, least_stages), min(steps, most_stages) + 1):
                yield PinnedGemmTiling(spec, gpu, mma, *tiles, *warp_grid, stages, scales)


def _list_other_depths(spec: Contract, mma: WarpMma, usual: int, shorter_side: int) -> list[int]:
    depths: list[int] = []
    if usual * mma.inputs.bytes == SWIZZLE_BYTES:
        if shorter_side >= MIN_SIDE_TO_HALVE and usual >= 2 * mma.k_granule:
            depths.append(usual // 2)
        if count_typical(spec.k) >= 2 * usual:
            depths.append(2 * usual)
    return depths


def _cut(operand: TiledOperand, block_mn: int, block_k: int, usual_k: int) -> TiledOperand:
    tile = operand.with_tile(block_mn, block_k)
    is_halved = block_k < usual_k and not tile.transposed
    return replace(tile, panel_bytes=SWIZZLE_BYTES // 2) if is_halved else tile
