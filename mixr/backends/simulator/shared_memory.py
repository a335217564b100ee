"""A block's shared memory and mbarriers, and who touched each part last."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.clocks import MAX_MBARRIERS, Clocks
from mixr.support.errors import note_once


class Fault(Exception):
    """A fault says what a kernel did wrong. The interpreter adds the op and its location."""


def report_lapped_wait() -> None:
    """This is a note and no fault, since lowered IR of earlier versions has such waits."""
    note_once(
        "a warp waits at an mbarrier whose next phase does not wait for that warp; "
        "on a card it can fall a lap behind, and hang"
    )


@dataclass
class Mbarrier:
    """The state of an mbarrier. `agent` is its column in the vector clocks."""

    agent: int
    arrivals: int
    initialized_by: tuple[int, int]
    """The warp that initialised it, and when."""
    pending_clock: Array
    completed_clock: Array
    missing_arrivals: int
    phases: int = 0
    expected_bytes: int = 0
    copies: list[Callable[[], int]] = field(default_factory=list)
    """These copies are in flight. Each moves its data when called, and returns its bytes."""
    waited_at: dict[int, int] = field(default_factory=dict)
    """This says when each warp passed a wait during this phase."""

    def advance_if_complete(self) -> None:
        if self.missing_arrivals == 0 and self.expected_bytes == 0:
            if any(self.pending_clock[warp] < time for warp, time in self.waited_at.items()):
                report_lapped_wait()
            self.waited_at.clear()
            self.phases, self.missing_arrivals = self.phases + 1, self.arrivals
            self.pending_clock[self.agent] = self.phases
            self.completed_clock = self.pending_clock.copy()


class SharedMemory:
    """The shared memory of block `rank` of a cluster. `granule` is the smallest access, in bytes."""

    def __init__(self, size: int, granule: int, clocks: Clocks, rank: int):
        self.bytes = np.zeros(-(-size // 16) * 16, np.uint8)
        self.granule, self.clocks, self.rank = granule, clocks, rank
        count = len(self.bytes) // granule
        self.writer = np.full(count, -1, np.int32)
        self.written_at = np.zeros(count, np.int32)
        self.read_at: dict[int, Array] = defaultdict(lambda: np.zeros(count, np.int32))
        """When each warp last read each granule."""
        self.readers_in_flight = np.zeros(count, np.int16)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.remote_access_at = np.zeros(clocks.warps, np.int32)
        """When each warp last reached in by a cluster's address, since the cluster's last barrier."""

    def note_remote_access(self, warps: Array) -> None:
        self.remote_access_at[warps] = self.clocks.now(warps)

    @property
    def outlives_remote_accesses(self) -> bool:
        """This says whether the block, now that it has ended, waited for those of other blocks."""
        clocks, first = self.clocks, self.rank * self.clocks.warps_per_block
        known = clocks.known[first : first + clocks.warps_per_block, : clocks.warps].max(0)
        return bool((known >= self.remote_access_at).all())

    def granules(self, starts: Array, size: int) -> Array:
        """Return the granules of accesses of `size` bytes each, along a new last axis."""
        if starts.size and (starts.min() < 0 or starts.max() + size > len(self.bytes)):
            raise Fault(f"is out of bounds: the block has {len(self.bytes)} bytes of shared memory")
        return starts[..., None] // self.granule + np.arange(size // self.granule)

    def _name_byte(self, granules: Array, where: Array) -> str:
        return f"byte {np.broadcast_to(granules, where.shape)[where][0] * self.granule} of shared memory"

    def read(self, warps: Array, granules: Array) -> None:
        self.check_read(warps, granules, asynchronous=False)
        for warp in np.unique(warps).tolist():
            self.read_at[warp][granules[warps[:, 0] == warp]] = self.clocks.now(warp)

    def check_read(self, warps: Array, granules: Array, asynchronous: bool) -> None:
        writer, when = self.writer[granules], self.written_at[granules]
        if (unwritten := writer < 0).any():
            raise Fault(f"reads {self._name_byte(granules, unwritten)}, which nothing has written")
        if (racing := self.clocks.known[warps, writer] < when).any():
            raise Fault(
                f"races with a write to {self._name_byte(granules, racing)}: no barrier orders them"
            )
        if asynchronous:
            fence = np.where(writer < self.clocks.warps, writer + self.clocks.warps, writer)
            if (stale := self.clocks.known[warps, fence] < when).any():
                raise Fault(
                    f"races with a write to {self._name_byte(granules, stale)}: no proxy fence follows it"
                )

    def start_read(self, warps: Array, granules: Array) -> None:
        """Begin an asynchronous read by wgmma or TMA, on behalf of some warps."""
        self.check_read(warps[:, None], granules, asynchronous=True)
        self.readers_in_flight[granules] += 1

    def finish_read(self, warps: Array, granules: Array) -> None:
        self.readers_in_flight[granules] -= 1
        for warp in warps.tolist():
            self.read_at[warp][granules] = self.clocks.now(warp)

    def write(self, warps: Array, granules: Array, barrier: Mbarrier | None = None) -> None:
        """Record a write by the warps, or by a copy that they start and that completes on `barrier`."""
        writer = self.writer[granules]
        overwrites = (writer >= 0) & (self.clocks.known[warps, writer] < self.written_at[granules])
        unfinished = self.readers_in_flight[granules] > 0
        for reader, times in self.read_at.items():
            unfinished |= times[granules] > self.clocks.known[warps, reader]
        for racing, other in (overwrites, "a write to"), (unfinished, "a read of"):
            if racing.any():
                raise Fault(
                    f"races with {other} {self._name_byte(granules, racing)}: no barrier orders them"
                )
        if barrier:
            self.writer[granules], self.written_at[granules] = barrier.agent, barrier.phases + 1
            return
        self.writer[granules], self.written_at[granules] = warps, self.clocks.now(warps)
        if (shared := self.writer[granules] != warps).any():
            raise Fault(f"races with itself: two warps write {self._name_byte(granules, shared)}")

    def initialize(self, address: int, warp: int, arrivals: int) -> None:
        if len(self.mbarriers) == MAX_MBARRIERS:
            raise Fault(f"makes more than the {MAX_MBARRIERS} mbarriers that the simulator follows")
        first = 2 * self.clocks.warps + self.rank * MAX_MBARRIERS
        agent, initialized_by = first + len(self.mbarriers), (warp, int(self.clocks.now(warp)))
        self.mbarriers[address] = Mbarrier(
            agent,
            arrivals,
            initialized_by,
            self.clocks.make_empty_clock(),
            self.clocks.make_empty_clock(),
            arrivals,
        )

    def mbarrier(self, address: int, warps: Array) -> Mbarrier:
        barrier = self.mbarriers.get(address)
        if (
            barrier is None
            or (
                self.clocks.known[warps, barrier.initialized_by[0]] < barrier.initialized_by[1]
            ).any()
        ):
            raise Fault("races with the initialisation of its mbarrier: no barrier orders them")
        return barrier
