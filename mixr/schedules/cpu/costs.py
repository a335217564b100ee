"""This module names every coefficient of the estimates that rank the CPU's candidate schedules.

Their values are data, in `mixr/targets/costs/cpu.json`. One set serves all processors: the vector
width, the registers, the L2 size and the threads come from the target. An estimate only orders
candidates, so it need not predict a time.
"""

from dataclasses import dataclass

from mixr.schedules.builder import ceil_div
from mixr.targets.costs import CostModel, load_costs


@dataclass(frozen=True)
class CpuCosts(CostModel):
    """Each coefficient is in cycles of one core, unless its docstring gives another unit."""

    NAME = "cpu"

    # ---- The micro-kernel
    fmas_per_cycle: float
    """A core starts so many vector multiply-adds in a cycle."""
    separate_add_factor: float
    """A product of integers and its addition take so many times as long as a multiply-add."""
    short_pair_factor: float
    """A product of bytes without VNNI takes so many times as long as a multiply-add."""
    loads_per_cycle: float
    """A core starts so many loads in a cycle."""
    fma_latency: float
    """A step of k takes at least this long, since each accumulator waits for its last sum."""
    k_step: float
    """Each step of k pays this for its loop."""
    k_step_per_vector: float
    """Each step of k pays this for each vector of B, which streams from L2."""
    k_step_per_row: float
    """Each step of k pays this for each element of A that it broadcasts."""
    microkernel_call: float
    """Each register tile pays this to begin and end, for each block of k."""
    accumulator_store: float
    """Each register tile also pays this for each of its vectors."""

    # ---- Moving one element
    copy: float
    """This packs an element that is read and written along the same axis."""
    transpose: float
    """This packs or stores an element through a transpose in registers."""
    gather: float
    """This packs an element of an image by im2col."""
    scatter: float
    """This stores a result apart from its neighbours in a vector."""
    in_place: float
    """This reads or writes an element where it is, beyond the core's own caches."""
    prepacked: float
    """This reads a weight that was packed ahead of the call."""
    center: float
    """This centers a byte of A, and tells whether it is an outlier."""
    decode: float
    """This widens a narrow weight that was packed ahead of the call."""

    # ---- Caches
    stream_start: float
    """Each short piece of a row pays this, since it starts the hardware's prefetcher anew."""
    gemv_stream_factor: float
    """This factor multiplies `stream_start` for the rows of B when A has few rows."""
    cache_overflow: float
    """The time grows by this fraction for each L2 size by which a task's data exceeds its share."""
    gemm_cache_share: float
    """A GEMM's task may fill this fraction of L2 at no cost."""
    other_block_k_factor: float
    """Each further `block_k` ranks behind the one before by this factor. Only tuning picks them."""

    # ---- Winograd
    winograd_microkernel_call: float
    """Each register tile pays this to begin, and to store its products."""
    winograd_weight_from_memory: float
    """This reads a transformed weight from main memory."""
    winograd_cached_weights: float
    """Transformed weights come from main memory if they exceed L2's size by this factor."""
    winograd_unhidden_fraction: float
    """Multiplying overlaps the fetching of weights, but for this fraction of the shorter one."""
    winograd_transform: float
    """This takes one vector through the input transform or the output transform."""
    winograd_filter_transform: float
    """This transforms one vector of integer filters, which each task does again."""
    winograd_quantized_filter: float
    """This makes one vector of one element of a transformed filter, from decoded weights."""
    winograd_cache_share: float
    """A Winograd task may fill this fraction of L2 at no cost."""
    winograd_weight_cache_share: float
    """One block of weights may fill this fraction of L2. Beyond, time grows as the square root."""

    # ---- Convolutions on planes
    planar_load: float
    """This loads a vector of pixels, which is seldom aligned."""
    planar_k_step: float
    """Each step of k pays this for its loops."""
    planar_unpacked_weight: float
    """Each step of k pays this for each weight that it reads in place."""
    planar_copy: float
    """This stages a pixel, or stores a result."""
    planar_row: float
    """Each row of pixels or of results pays this to begin."""
    planar_stream_start: float
    """Each piece of a channel that a block reads or writes pays this for its first cache lines."""
    planar_cache_share: float
    """A task may fill this fraction of L2 at no cost."""

    # ---- Threads
    task: float
    """Each task pays this to be handed to a thread."""
    imbalance: float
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


COSTS = load_costs(CpuCosts, "cpu")
