"""Vector clocks, which say which accesses of a cluster's warps are ordered.

Each warp has a row of clocks: what it knows of every agent's progress. The agents are the warps,
then each warp's latest proxy fence, then the mbarriers, on whose behalf TMA writes.
Two accesses race if one is a write and neither is known to the agent that makes the other.
"""

from dataclasses import dataclass

import numpy as np

from mixr.backends.simulator.arithmetic import Array

MAX_MBARRIERS = 128
"""The most mbarriers that one block may have."""


@dataclass
class BarrierPhase:
    """One use of a barrier, from the first arrival until the last."""

    clock: Array
    arrived: int = 0
    done: bool = False


class Clocks:
    """Warps are numbered through the cluster, block after block."""

    def __init__(self, blocks: int, warps_per_block: int):
        self.warps, self.warps_per_block = blocks * warps_per_block, warps_per_block
        self.known = np.eye(self.warps, 2 * self.warps + blocks * MAX_MBARRIERS, dtype=np.int32)
        self.events = 0
        """This counts all that could let a waiting warp go on."""
        self.open_phases: dict[tuple[int, int] | None, BarrierPhase] = {}
        """The phases in progress, by block and barrier number. None is the cluster's barrier."""

    def now(self, warps: Array | int) -> Array:
        return self.known[warps, warps]

    def make_empty_clock(self) -> Array:
        return np.zeros_like(self.known[0])

    def release(self, warps: Array, into: Array) -> None:
        """Merge what these warps know into a barrier's clock, and move their own clocks on."""
        np.maximum(into, self.known[warps].max(0, initial=0), out=into)
        self.known[warps, warps] += 1
        self.events += 1

    def acquire(self, warps: Array, clock: Array) -> None:
        """Order all that a barrier's clock knows before what these warps do next."""
        self.known[warps] = np.maximum(self.known[warps], clock)

    def proxy_fence(self, warps: Array) -> None:
        self.known[warps, self.warps + warps] = self.now(warps)
        self.known[warps, warps] += 1

    def arrive(
        self, barrier: tuple[int, int] | None, count: int, expected: int, releasing: Array
    ) -> BarrierPhase:
        """Let `count` warps arrive at a barrier that waits for `expected` warps."""
        phase = self.open_phases.setdefault(barrier, BarrierPhase(self.make_empty_clock()))
        self.release(releasing, phase.clock)
        phase.arrived += count
        if phase.arrived == expected:
            self.open_phases.pop(barrier).done = True
        return phase
