"""On AMD's chips a SIMD should hold two waves, so that one multiplies while the other waits."""

from dataclasses import replace

from mixr.schedules.builder import ceil_div
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.targets import Gpu

WAVES = 8
"""This many waves are two for each of a multiprocessor's four SIMDs."""


def count_blocks_for_two_waves(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """Return how many blocks give each SIMD two waves, or 0 if so many do not fit together."""
    blocks = ceil_div(WAVES * gpu.warp_size, threads)
    fits = blocks * shared_bytes <= gpu.shared_bytes_per_block
    return blocks if fits and blocks * threads * registers <= gpu.registers_per_block else 0


def ask_for_two_waves(kernel: ScheduledKernel, gpu: Gpu, registers: int) -> ScheduledKernel:
    """Limit a kernel's registers to those that leave room for two waves, if it needs no more."""
    if not gpu.pins_order:
        return kernel
    blocks = count_blocks_for_two_waves(
        gpu, kernel.threads, registers, kernel.builder.scratch_bytes
    )
    return replace(kernel, min_blocks=blocks)
