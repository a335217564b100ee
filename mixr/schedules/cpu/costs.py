"""This module holds every coefficient of the estimates that rank the CPU's candidate schedules.

One set serves all processors: the vector width, the registers, the L2 size and the threads come from
the target. An estimate only orders candidates, so it need not predict a time. No timings are kept from
which to fit these again. `mixr tune` measures the candidates themselves.
"""

from dataclasses import dataclass

from mixr.schedules.builder import ceil_div


@dataclass(frozen=True)
class CpuCostModel:
    """Each coefficient is in cycles of one core, unless its docstring gives another unit."""

    # ---- The micro-kernel
    fmas_per_cycle: int = 2
    """A core starts so many vector multiply-adds in a cycle."""
    loads_per_cycle: int = 2
    """A core starts so many loads in a cycle."""
    fma_latency: int = 5
    """A step of k takes at least this long, since each accumulator waits for its last sum."""
    k_step: float = 0.15
    """Each step of k pays this for its loop."""
    k_step_per_vector: float = 0.3
    """Each step of k pays this for each vector of B, which streams from L2."""
    k_step_per_row: float = 0.06
    """Each step of k pays this for each element of A that it broadcasts."""
    microkernel_call: int = 20
    """Each register tile pays this to begin and end, for each block of k."""
    accumulator_store: int = 1
    """Each register tile also pays this for each of its vectors."""

    # ---- Moving one element
    copy: float = 0.3
    """This packs an element that is read and written along the same axis."""
    transpose: float = 0.8
    """This packs or stores an element through a transpose in registers."""
    gather: float = 3.0
    """This packs an element of an image by im2col."""
    in_place: float = 0.15
    """This reads or writes an element where it is, beyond the core's own caches."""
    prepacked: float = 0.075
    """This reads a weight that was packed ahead of the call."""

    # ---- Caches
    stream_start: int = 40
    """Each short piece of a row pays this, since it starts the hardware's prefetcher anew."""
    gemv_stream_factor: int = 16
    """This factor multiplies `stream_start` for the rows of B when A has few rows."""
    cache_overflow: float = 0.1
    """The time grows by this fraction for each L2 size by which a task's data exceeds its share."""
    gemm_cache_share: float = 0.75
    """A GEMM's task may fill this fraction of L2 at no cost."""
    other_block_k_factor: float = 1.1
    """Each further `block_k` ranks behind the one before by this factor. Only tuning picks them."""

    # ---- Winograd
    winograd_microkernel_call: int = 35
    """Each register tile pays this to begin, and to store its products."""
    winograd_weight_from_memory: float = 0.9
    """This reads a transformed weight from main memory."""
    winograd_cached_weights: int = 2
    """Transformed weights come from main memory if they exceed L2's size by this factor."""
    winograd_unhidden_fraction: float = 0.3
    """Multiplying overlaps the fetching of weights, but for this fraction of the shorter one."""
    winograd_transform: float = 4.5
    """This takes one vector through the input transform or the output transform."""
    winograd_cache_share: float = 0.6
    """A Winograd task may fill this fraction of L2 at no cost."""
    winograd_weight_cache_share: float = 0.25
    """One block of weights may fill this fraction of L2. Beyond, time grows as the square root."""

    # ---- Threads
    task: int = 400
    """Each task pays this to be handed to a thread."""
    imbalance: float = 0.15
    """Threads end this fraction of a task apart, even where the tasks divide evenly."""

    def estimate_makespan(self, cycles: float, tasks: int, threads: int) -> float:
        """Estimate when the last thread ends, if some cycles of work are cut into equal tasks."""
        rounds: float = ceil_div(tasks, threads)
        if threads > 1:
            rounds += self.imbalance
        return rounds * (cycles / tasks + self.task)

    def estimate_cache_slowdown(self, working_set: float, cache_bytes: int, share: float) -> float:
        """Return the factor by which a task slows down if its bytes exceed their share of L2."""
        return 1 + self.cache_overflow * max(0, working_set / cache_bytes - share)


COSTS = CpuCostModel()
