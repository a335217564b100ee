"""The tensors that pass between stages stay in the memory of the device that runs them."""

import ctypes
import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mixr.runtime.arrays import Array, address_of, allocate_aligned, wrap_address
from mixr.runtime.binding import Words
from mixr.runtime.program import StaticProgram
from mixr.support import memory
from mixr.support.lru import LruCache

MIN_BLOCK_BYTES = 256
MAX_IDLE_HOST_BLOCKS = 8
"""Results that a user has held and then drops are kept only up to so many of a size."""


class Span(NamedTuple):
    """A span is the memory from an address on, for as long as its `owner` lives."""

    address: int
    owner: object

    def advance(self, offset: int) -> "Span":
        return Span(self.address + offset, self.owner)


class Lease:
    """A lease gives its block back to the pool once nothing refers to it."""

    __slots__ = "_entry", "_idle", "_most_idle"

    def __init__(self, entry: tuple[int, Span], idle: list[tuple[int, Span]], most_idle: float):
        self._entry, self._idle, self._most_idle = entry, idle, most_idle

    def __del__(self, give_back: Callable[..., None] = heapq.heappush) -> None:
        if len(self._idle) < self._most_idle:
            give_back(self._idle, self._entry)


class BlockPool:
    """The pool reuses blocks, the oldest first. So equal calls get equal addresses, as graphs need."""

    def __init__(self, allocate: Callable[[int], Span], most_idle: float):
        self._allocate, self._most_idle, self._numbers = allocate, most_idle, count()
        self._idle = defaultdict[int, list[tuple[int, Span]]](list)

    def take(self, size: int) -> Span:
        size += -size % max(MIN_BLOCK_BYTES, 1 << max(size.bit_length() - 3, 0))
        idle = self._idle[size := max(size, MIN_BLOCK_BYTES)]
        try:
            entry = heapq.heappop(idle)
        except IndexError:
            entry = next(self._numbers), self._allocate(size)
        return Span(entry[1].address, Lease(entry, idle, self._most_idle))


class StageMemory(ABC):
    """One call of a staged program has this view of its device. Its work happens in the order asked."""

    ALIGNMENT = 1
    """A stage takes addresses that are multiples of this, and of its elements' size."""

    def __init__(self, pool: BlockPool):
        self.allocate = pool.take

    @abstractmethod
    def run(self, stage: StaticProgram, addresses: Sequence[int]) -> None:
        """Run a stage on the arguments and results at these addresses."""

    @abstractmethod
    def repeat(self, stage: StaticProgram, table: Words) -> None:
        """Do as `run` for each row of a table, in order."""

    def run_or_replay(
        self, call: Callable[[], None], key: Hashable | None, recordings: LruCache[Any]
    ) -> None:
        """Make a call, or replay an earlier one with the same key. Without a key, it never recurs."""
        call()

    @abstractmethod
    def adopt(self, flat: Array) -> Span:
        """Return device memory that holds a host array. It must not be written."""

    @abstractmethod
    def read(self, span: Span, count: int, dtype: np.dtype[Any]) -> Array:
        """Wait for some elements, and return them on the host. They may be the span's own."""

    @abstractmethod
    def copy(self, to: Span, source: Span, size: int) -> None: ...

    @abstractmethod
    def copy_rows(
        self, to: Span, source: Span, size: int, rows: int, pitches: tuple[int, int]
    ) -> None:
        """Copy rows of `size` bytes. They are the first pitch apart in `to`, and the second in `source`."""


class HostMemory(StageMemory):
    """This serves the CPU and the simulator."""

    def run(self, stage: StaticProgram, addresses: Sequence[int]) -> None:
        stage._device.run_at(addresses, 0)

    def repeat(self, stage: StaticProgram, table: Words) -> None:
        stage._device.repeat_at(table, 0)

    def adopt(self, flat: Array) -> Span:
        return Span(address_of(flat), flat)

    def read(self, span: Span, count: int, dtype: np.dtype[Any]) -> Array:
        return wrap_address(span.address, count, dtype, span)

    def copy(self, to: Span, source: Span, size: int) -> None:
        ctypes.memmove(to.address, source.address, size)

    def copy_rows(
        self, to: Span, source: Span, size: int, rows: int, pitches: tuple[int, int]
    ) -> None:
        for row in range(rows):
            self.copy(to.advance(row * pitches[0]), source.advance(row * pitches[1]), size)


def make_host_pool() -> BlockPool:
    def allocate(size: int) -> Span:
        memory.require(size, "a tensor between two stages")
        return Span(address_of(block := allocate_aligned(size)), block)

    return BlockPool(allocate, MAX_IDLE_HOST_BLOCKS)
