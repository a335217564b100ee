"""A launch that reads nothing from the card does the same each time, so it replays as one graph."""

from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import partial

from mixr.runtime.binding import Words
from mixr.runtime.gpu.device import GpuDevice
from mixr.runtime.gpu.memory import CardMemory, release_with

MAX_LAUNCHES = 4096
"""With more, the host's share of a call is small, and its graph would be large."""

Enqueue = Callable[[c_void_p], None]


class Recording:
    """A recording has the work that one call put in a stream."""

    def __init__(self) -> None:
        self.is_complete = True
        """This is false if the call did anything that a graph cannot repeat."""
        self._steps: list[Callable[[c_void_p], Enqueue]] = []
        self._launches, self._graph = 0, c_void_p()

    def abandon(self) -> None:
        self.is_complete = False
        self._steps.clear()

    def add_runs(self, device: GpuDevice, rows: Sequence[Sequence[int]] | Words) -> None:
        self._add(partial(device.prepare_capture, rows), len(rows) * len(device.binding.launches))

    def add_copy(self, enqueue: Enqueue) -> None:
        self._add(lambda _: enqueue, 1)

    def _add(self, step: Callable[[c_void_p], Enqueue], launches: int) -> None:
        self._launches += launches
        if self._launches > MAX_LAUNCHES:
            self.abandon()
        elif self.is_complete:
            self._steps.append(step)

    def replay(self, memory: CardMemory, stream: c_void_p) -> None:
        """Put the work in the stream again. The card must be current, and `memory` locked."""
        driver = memory.driver
        if not self._graph:
            enqueues = [prepare(stream) for prepare in self._steps]

            def enqueue_all() -> None:
                for enqueue in enqueues:
                    enqueue(memory.stream)

            self._graph = driver.capture_graph(enqueue_all, memory.stream)
            release_with(self, memory.card, driver.call, "GraphExecDestroy", self._graph)
        driver.call("GraphLaunch", self._graph, stream)
