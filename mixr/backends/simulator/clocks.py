"""Vector clocks, which say which accesses of a cluster's warps are ordered.

Each warp has a row of clocks: what it knows of every agent's progress. The agents are the warps,
then each warp's latest proxy fence, then the mbarriers, on whose behalf the copy engine writes.
Two accesses race if one is a write and neither is known to the agent that makes the other.
"""

from dataclasses import dataclass

import numpy as np

from mixr.backends.simulator.arithmetic import Array

MAX_MBARRIERS = 128
"""Of one block."""


@dataclass
class Meeting:
    """One use of a barrier."""

    clock: Array
    arrived: int = 0
    done: bool = False


class Clocks:
    """Warps are numbered through the cluster, block after block."""

    def __init__(self, blocks: int, warps_a_block: int):
        self.warps, self.warps_a_block = blocks * warps_a_block, warps_a_block
        self.known = np.eye(self.warps, 2 * self.warps + blocks * MAX_MBARRIERS, dtype=np.int32)
        self.events = 0
        """Counts all that could let a waiting warp go on."""
        self.meetings: dict[tuple[int, int] | None, Meeting] = {}
        """The open ones, by block and number. None is the cluster's barrier."""

    def now(self, warps: Array | int) -> Array:
        return self.known[warps, warps]

    def blank(self) -> Array:
        return np.zeros_like(self.known[0])

    def publish(self, warps: Array, into: Array) -> None:
        np.maximum(into, self.known[warps].max(0, initial=0), out=into)
        self.known[warps, warps] += 1
        self.events += 1

    def learn(self, warps: Array, clock: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clock)

    def proxy_fence(self, warps: Array) -> None:
        self.known[warps, self.warps + warps] = self.now(warps)
        self.known[warps, warps] += 1

    def arrive(
        self, barrier: tuple[int, int] | None, count: int, expected: int, publishing: Array
    ) -> Meeting:
        """Counts are of warps."""
        meeting = self.meetings.setdefault(barrier, Meeting(self.blank()))
        self.publish(publishing, meeting.clock)
        meeting.arrived += count
        if meeting.arrived == expected:
            self.meetings.pop(barrier).done = True
        return meeting
