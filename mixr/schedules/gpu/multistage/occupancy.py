"""On AMD's chips a SIMD should hold two waves, so that one multiplies while the other waits."""

from dataclasses import replace

from mixr.schedules.builder import ceil_div
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.targets import Gpu

WAVES = 8
"""This many waves are two for each of a multiprocessor's four SIMDs."""


def list_warp_counts(gpu: Gpu) -> list[int]:
    """Return how many waves a block may have. Two on a SIMD would halve a split register file."""
    return [4, 2, 1] if gpu.has_split_registers else [WAVES, 4, 2, 1]


def ask_for_two_waves(kernel: ScheduledKernel, gpu: Gpu, registers: int) -> ScheduledKernel:
    """Limit a kernel's registers to those that leave room for two waves, if it needs no more."""
    blocks = ceil_div(WAVES * gpu.warp_size, kernel.threads)
    fits_lds = blocks * kernel.builder.scratch_bytes <= gpu.shared_bytes_per_block
    fits_registers = blocks * kernel.threads * registers <= gpu.registers_per_block
    if gpu.pins_order and fits_lds and fits_registers and not gpu.has_split_registers:
        return replace(kernel, min_blocks=blocks)
    return kernel
