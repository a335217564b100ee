"""The lanes that the simulator runs in lockstep, and what an op may ask of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.targets import Gpu

CommitGroup = list[Callable[[], None]]


def require_writable(elements: Array) -> None:
    if not elements.flags.writeable:
        raise Fault("writes to an input that is read-only")


@dataclass(frozen=True)
class BufferView:
    """A memref's value. `address` is its first byte in shared memory, or None if it is global."""

    elements: Array
    address: int | None = None

    def address_of(self, index: int) -> int:
        """Return the address of an element in shared memory."""
        if self.address is None or not 0 <= index < len(self.elements):
            raise Fault(f"is out of bounds: index {index} is not in its buffer of shared memory")
        return self.address + index * self.elements.itemsize


@dataclass
class AsyncQueue:
    """Asynchronous work in commit groups: the open group, and the committed ones, oldest first."""

    open: CommitGroup = field(default_factory=list)
    committed: list[CommitGroup] = field(default_factory=list)

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = []

    def wait(self, pending: int) -> None:
        while len(self.committed) > pending:
            for finish in self.committed.pop(0):
                finish()

    @property
    def busy(self) -> bool:
        return bool(self.open or any(self.committed))


class LaneGroup:
    """Lanes that run as one coroutine.

    They are a warp group under warp specialization, or else a block, or many blocks if the
    kernel's threads never interact.
    """

    def __init__(
        self,
        threads: Array,
        blocks: Array,
        cluster: Sequence[SharedMemory],
        rank: int,
        values: dict[SSAValue, Any],
        gpu: Gpu,
    ):
        self.gpu, self.warp_size = gpu, gpu.warp_size
        self.threads, self.blocks, self.values = threads, blocks, values
        self.cluster, self.shared, self.clocks = cluster, cluster[rank], cluster[rank].clocks
        self.warp_of = threads // self.warp_size + rank * self.clocks.warps_per_block
        """Each lane's warp, as the clocks number it."""
        self.size = len(threads)
        self.active: Array = np.ones(self.size, np.bool_)
        self.wgmmas, self.copies = AsyncQueue(), AsyncQueue()
        self.fenced = False
        self.precedes_grid_wait = False
        """Whether the launch before this one may still be running."""
        self.settled: list[BufferView] = []
        """These buffers may be read even then."""
        self.stores = {int(warp): AsyncQueue() for warp in np.unique(self.warp_of)}

    def per_lane(self, value: Array) -> Array:
        """Return a value with a row for each lane."""
        return np.broadcast_to(value, (self.size, value.shape[1]))

    def warps(self, where: Array | None = None) -> Array:
        """Return the warps with an active lane."""
        lanes = self.active if where is None else where
        return self.warp_of[:: self.warp_size][lanes.reshape(-1, self.warp_size).any(1)]

    def where(self, predicate: Array) -> Array:
        return self.active & predicate[:, 0]

    def require_converged(self, lanes: int) -> None:
        sets = self.active.reshape(-1, lanes)
        if (sets.any(1) != sets.all(1)).any():
            raise Fault(f"needs {lanes} threads to run it together, but only some do")

    def require_grid_wait(self) -> None:
        if self.precedes_grid_wait:
            raise Fault("races with the launch before: it comes ahead of simt.grid_dependency_wait")

    def uniform(self, value: Array) -> int:
        """Return what all the active lanes hold."""
        if len(value) == 1:
            return int(value[0, 0])
        held = value[self.active, 0]
        if (held != held[0]).any():
            raise Fault("has an operand that differs within a warp group")
        return int(held[0])

    def group_by_value(self, value: Array, lanes: Array) -> list[tuple[int, Array]]:
        """Return each value that some of these lanes hold, and which of them do."""
        if len(value) == 1:
            return [(int(value[0, 0]), lanes)] if lanes.any() else []
        return [(x, lanes & (value[:, 0] == x)) for x in np.unique(value[lanes, 0]).tolist()]

    def peer(self, rank: int) -> SharedMemory:
        if not 0 <= rank < len(self.cluster):
            raise Fault(f"is out of bounds: block {rank} of a cluster of {len(self.cluster)}")
        return self.cluster[rank]

    def check_access(
        self, buffer: BufferView, starts: Array, run: int, lanes: Array, writes: bool
    ) -> None:
        """Check accesses of `run` elements from `starts` on, each made by the given lane."""
        if not starts.size:
            return
        count, size = len(buffer.elements), buffer.elements.itemsize
        if (wrong := (starts < 0) | (starts > count - run)).any():
            raise Fault(
                f"is out of bounds: index {starts[wrong][0]} of a buffer of {count} elements"
            )
        if run > 1 and ((starts + (buffer.address or 0) // size) % run).any():
            raise Fault(f"moves {run * size} bytes at an address that is not a multiple of that")
        if buffer.address is None:
            if writes or not any(buffer is each for each in self.settled):
                self.require_grid_wait()
            if writes:
                require_writable(buffer.elements)
        else:
            granules = self.shared.granules(buffer.address + starts * size, run * size)
            access = self.shared.write if writes else self.shared.read
            access(self.warp_of[lanes][:, None], granules)
