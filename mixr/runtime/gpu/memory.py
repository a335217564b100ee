"""The memory on one card that all the programs of one source share, at all of their sizes."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from ctypes import c_uint64, c_void_p
from itertools import accumulate
from weakref import WeakValueDictionary

from mixr.runtime.arrays import Array
from mixr.runtime.gpu.driver import Card
from mixr.runtime.packings import Placement
from mixr.support import forks
from mixr.support.arena import align
from mixr.support.errors import Error, OutOfMemory

NON_BLOCKING = 1
MAX_RETIRED_BYTES = 1 << 24
"""An outgrown workspace this small is kept, since to free it would wait for the card."""
PER_THREAD_STREAM = 2
"""This handle names another stream in each thread."""
MAX_ADVANCE_BYTES = 1 << 30
"""A workspace starts at the largest size that the ranges allow, if that is no more than this."""


def release_with(owner: object, card: Card, release: Callable[..., object], *given: object) -> None:
    """Call a function on a card once an object is gone, unless the process is ending."""
    weakref.finalize(owner, _release, card, release, given).atexit = False


def _release(card: Card, release: Callable[..., object], given: Sequence[object]) -> None:
    with suppress(Error), card.make_current():
        release(*given)


class Block:
    """A block is one allocation, which is freed when nothing refers to it."""

    def __init__(self, card: Card, size: int):
        self.address, self.size = card.driver.allocate(size), size
        self.is_captured = False
        """A graph that the user has captured may use it at any time."""
        release_with(self, card, card.driver.call, "Free", c_uint64(self.address))


class CardMemory:
    """This holds weights, workspaces and staging memory. Its user takes `lock`, on the current card."""

    def __init__(self, card: Card):
        self.card, self.driver, self.lock = card, card.driver, forks.ForkSafeLock()
        self.stream: c_void_p = self.driver.call_for_result("StreamCreate", NON_BLOCKING)
        release_with(self, card, self.driver.call, "StreamDestroy", self.stream)
        self.kept: set[object] = set()
        """Work in a stream, or a graph of the user's, may still need these."""
        self._placements = WeakValueDictionary[Hashable, Placement]()
        self._growing: dict[int | None, Block] = {}
        """Each stream has a workspace, and None has the staging memory."""

    def place(
        self,
        keys: Sequence[Hashable],
        sizes: Sequence[int],
        fill: Callable[[int, int], Sequence[Array]],
    ) -> list[Placement]:
        """Return where the fixed data with each key is. What is new goes in one block.

        `fill` gets the position of a new key and its address, and returns the arrays that it read.
        """
        found = {key: each for key in keys if (each := self._placements.get(key))}
        if missing := {key: i for i, key in enumerate(keys) if key not in found}:
            *starts, total = accumulate((align(sizes[i]) for i in missing.values()), initial=0)
            block = Block(self.card, total)
            for (key, i), start in zip(missing.items(), starts):
                address = block.address + start
                found[key] = Placement(address, block, fill(i, address))
            self.driver.call("StreamSynchronize", self.stream)
            self._placements.update(found)
        return [found[key] for key in keys]

    def upload(self, address: int, array: Array) -> None:
        self.driver.copy("HtoD", address, array.ctypes.data, array.nbytes, self.stream)

    def reserve_staging(self, sizes: Sequence[int]) -> list[int]:
        """Return an address for each host array of a call."""
        *starts, total = accumulate(map(align, sizes), initial=0)
        block = self._reserve(None, self.stream, total, total, is_capturing=False)
        return [block.address + start for start in starts]

    def reserve_workspace(
        self, stream: c_void_p, size: int, largest: int, is_capturing: bool = False
    ) -> int:
        """Return the address of a stream's workspace. `largest` is the most that calls may need."""
        if not size:
            return 0
        wanted = largest if largest <= MAX_ADVANCE_BYTES else size
        key = stream.value or 0
        if key == PER_THREAD_STREAM:
            key = -threading.get_ident()
        block = self._reserve(key, stream, size, wanted, is_capturing)
        block.is_captured |= is_capturing
        return block.address

    def _reserve(
        self, key: int | None, stream: c_void_p, size: int, wanted: int, is_capturing: bool
    ) -> Block:
        block = self._growing.get(key)
        if block and block.size >= size:
            return block
        if block:
            wanted = max(wanted, block.size * 3 // 2)
            # A stream that is being captured cannot be waited for.
            if is_capturing or block.is_captured or block.size <= MAX_RETIRED_BYTES:
                self.kept.add(block)
            else:
                self.driver.call("StreamSynchronize", stream)
            del self._growing[key], block
        try:
            block = Block(self.card, max(size, wanted))
        except OutOfMemory:
            if wanted <= size:
                raise
            block = Block(self.card, size)
        self._growing[key] = block
        return block
