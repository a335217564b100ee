"""A block's shared memory and barriers, with vector clocks that say which accesses are ordered.

Each warp has a row of clocks: what it knows of every agent's progress. The agents are the warps,
then each warp's latest proxy fence, then the mbarriers, on whose behalf the copy engine writes.
Two accesses race if one is a write and neither is known to the agent that makes the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mixr.backends.simulator.arithmetic import Array

MAX_MBARRIERS = 96


class Fault(Exception):
    """What a kernel did wrong. The machine adds the op and its place."""


@dataclass
class Mbarrier:
    agent: int
    arrivals: int
    made_by: tuple[int, int]
    """The warp that initialised it, and when."""
    gathering: Array
    published: Array
    missing: int
    phases: int = 0
    expected_bytes: int = 0
    copies: list[Callable[[], int]] = field(default_factory=list)
    """Copies in flight. Each moves its data when called, and returns its bytes."""

    def settle(self) -> None:
        if self.missing == 0 and self.expected_bytes == 0:
            self.phases, self.missing = self.phases + 1, self.arrivals
            self.gathering[self.agent] = self.phases
            self.published = self.gathering.copy()


@dataclass
class NamedBarrier:
    clock: Array
    arrived: int = 0
    done: bool = False


class SharedMemory:
    """`granule` is the smallest access, in bytes. Each granule remembers who touched it last."""

    def __init__(self, size: int, warps: int, granule: int):
        self.bytes = np.zeros(-(-size // 16) * 16, np.uint8)
        self.warps, self.granule = warps, granule
        count = len(self.bytes) // granule
        self.clocks = np.eye(warps, 2 * warps + MAX_MBARRIERS, dtype=np.int32)
        self.writer = np.full(count, -1, np.int32)
        self.written_at = np.zeros(count, np.int32)
        self.read_at = np.zeros((warps, count), np.int32)
        self.readers_in_flight = np.zeros(count, np.int16)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.named: dict[int, NamedBarrier] = {}
        self.events = 0
        """Counts all that could let a waiting warp go on."""
        self.cluster: list[SharedMemory] = []
        self.cluster_phases = self.arrived = 0
        self.arriving, self.known_to_cluster = self.new_clock(), self.new_clock()
        self.lent = np.zeros(count, np.bool_)
        """What other blocks have read since the latest cluster barrier."""

    def pass_cluster_barrier(self) -> None:
        self.known_to_cluster, self.lent[:] = self.arriving.copy(), False
        self.cluster_phases, self.arrived = self.cluster_phases + 1, 0

    def read_from_cluster(self, granules: Array) -> None:
        writer = self.writer[granules]
        unknown = (writer < 0) | (self.known_to_cluster[writer] < self.written_at[granules])
        if unknown.any():
            where = self._first(granules, unknown)
            raise Fault(f"races with a write to {where} of another block: no barrier orders them")
        self.lent[granules] = True

    def granules(self, starts: Array, size: int) -> Array:
        """The granules of accesses of `size` bytes each, along a new last axis."""
        if starts.size and (starts.min() < 0 or starts.max() + size > len(self.bytes)):
            raise Fault(f"is out of bounds: the block has {len(self.bytes)} bytes of shared memory")
        return starts[..., None] // self.granule + np.arange(size // self.granule)

    def _first(self, granules: Array, where: Array) -> str:
        return f"byte {np.broadcast_to(granules, where.shape)[where][0] * self.granule} of shared memory"

    def read(self, warps: Array, granules: Array) -> None:
        self.check_read(warps, granules, asynchronous=False)
        self.read_at[warps, granules] = self.clocks[warps, warps]

    def check_read(self, warps: Array, granules: Array, asynchronous: bool) -> None:
        writer, when = self.writer[granules], self.written_at[granules]
        if (unwritten := writer < 0).any():
            raise Fault(f"reads {self._first(granules, unwritten)}, which nothing has written")
        if (racing := self.clocks[warps, writer] < when).any():
            raise Fault(
                f"races with a write to {self._first(granules, racing)}: no barrier orders them"
            )
        if asynchronous:
            fence = np.where(writer < self.warps, writer + self.warps, writer)
            if (stale := self.clocks[warps, fence] < when).any():
                raise Fault(
                    f"races with a write to {self._first(granules, stale)}: no proxy fence follows it"
                )

    def start_read(self, warps: Array, granules: Array) -> None:
        """By the tensor cores or the copy engine, on behalf of some warps."""
        self.check_read(warps[:, None], granules, asynchronous=True)
        self.readers_in_flight[granules] += 1

    def finish_read(self, warps: Array, granules: Array) -> None:
        self.readers_in_flight[granules] -= 1
        self.read_at[warps[:, None], granules] = self.clocks[warps, warps][:, None]

    def write(self, warps: Array, granules: Array, barrier: Mbarrier | None = None) -> None:
        """By the warps themselves, or by a copy that they start and that completes on `barrier`."""
        writer = self.writer[granules]
        overwrites = (writer >= 0) & (self.clocks[warps, writer] < self.written_at[granules])
        known = np.moveaxis(self.clocks[warps, : self.warps], -1, 0)
        unfinished = (self.read_at[:, granules] > known).any(0) | (
            self.readers_in_flight[granules] > 0
        )
        unfinished |= self.lent[granules]
        for racing, other in (overwrites, "a write to"), (unfinished, "a read of"):
            if racing.any():
                raise Fault(
                    f"races with {other} {self._first(granules, racing)}: no barrier orders them"
                )
        if barrier:
            self.writer[granules], self.written_at[granules] = barrier.agent, barrier.phases + 1
            return
        self.writer[granules], self.written_at[granules] = warps, self.clocks[warps, warps]
        if (shared := self.writer[granules] != warps).any():
            raise Fault(f"races with itself: two warps write {self._first(granules, shared)}")

    def publish(self, warps: Array, into: Array) -> None:
        np.maximum(into, self.clocks[warps].max(0), out=into)
        self.clocks[warps, warps] += 1
        self.events += 1

    def learn(self, warps: Array, clock: Array) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def proxy_fence(self, warps: Array) -> None:
        self.clocks[warps, self.warps + warps] = self.clocks[warps, warps]
        self.clocks[warps, warps] += 1

    def new_clock(self) -> Array:
        return np.zeros_like(self.clocks[0])

    def initialize(self, address: int, warp: int, arrivals: int) -> None:
        if len(self.mbarriers) == MAX_MBARRIERS:
            raise Fault(f"makes more than the {MAX_MBARRIERS} mbarriers that the simulator follows")
        agent, made_by = 2 * self.warps + len(self.mbarriers), (warp, int(self.clocks[warp, warp]))
        self.mbarriers[address] = Mbarrier(
            agent, arrivals, made_by, self.new_clock(), self.new_clock(), arrivals
        )

    def mbarrier(self, address: int, warps: Array) -> Mbarrier:
        barrier = self.mbarriers.get(address)
        if barrier is None or (self.clocks[warps, barrier.made_by[0]] < barrier.made_by[1]).any():
            raise Fault("races with the initialisation of its mbarrier: no barrier orders them")
        return barrier
