"""Bitonic networks sort and select the keys that some threads hold in their registers.

Key number i is register `i % size` of thread `i // size`. Each step pairs key i with key
`i ^ mask`, and leaves the lesser at the lower number. Every run is sorted in rising order, so a
merge begins by pairing one run with the mirror image of the other.

To select the least k, the network sorts runs of k and keeps only the lesser half of each merge.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mixr.algebra.index import ZERO, Expr
from mixr.schedules.builder import Builder, Value, previous_power_of_two
from mixr.schedules.common.sort_keys import CarriedKeys, Keys


class Peers(Protocol):
    """These `size` threads share a row, and this one is number `member` among them."""

    size: int
    member: Expr

    def exchange(self, values: Sequence[Value], mask: int) -> list[Value]:
        """Return the values that the thread `member ^ mask` has."""
        ...


@dataclass(frozen=True)
class BitonicNetwork:
    """Without `peers`, a network stays within one thread. All lengths are powers of two."""

    b: Builder
    peers: Peers | None = None

    def sort(self, keys: Keys, run: int) -> Keys:
        """Sort each run of this many keys."""
        if run == 1:
            return keys
        keys = self._compare_exchange(self.sort(keys, run // 2), run - 1)
        return self.sort_bitonic(keys, run // 2)

    def sort_bitonic(self, keys: Keys, run: int) -> Keys:
        """Sort each run of this many keys, which rises and then falls, or the reverse."""
        while run > 1:
            run //= 2
            keys = self._compare_exchange(keys, run)
        return keys

    def merge(self, first: Keys, second: Keys) -> tuple[Keys, Keys]:
        """Merge two sorted runs of one thread, and return the lesser and the greater half."""
        mirrored = self._fetch(second, second.size - 1)
        low, high = first.min(mirrored), first.max(mirrored)
        return self.sort_bitonic(low, low.size), self.sort_bitonic(high, high.size)

    def keep_least(self, first: Keys, second: Keys, run: int) -> Keys:
        """Merge each sorted run of `first` with the one of `second`, and keep the lesser half."""
        return self.sort_bitonic(first.min(self._fetch(second, run - 1)), run)

    def select(self, read: Callable[[Expr], Keys], chunks: int, count: int, padding: Keys) -> Keys:
        """Return the least `count` keys of all the chunks that `read` gives, in order.

        The first threads hold them, and the others hold copies. `padding` is as large as a chunk.
        """
        if chunks == 1:
            best = self._select_in_chunk(read(ZERO), count)
        else:
            carried = CarriedKeys(padding.pick(range(min(padding.size, count))))
            with self.b.loop(chunks, carried.state) as chunk:
                fresh = self._select_in_chunk(read(chunk), count)
                carried.keys = self.keep_least(carried.keys, fresh, count)
            best = carried.keys
        distance, threads = count, self.peers.size if self.peers else 1
        while distance < threads * best.size:
            best = self.sort_bitonic(best.min(self._fetch(best, distance + count - 1)), count)
            distance *= 2
        return best

    def _select_in_chunk(self, keys: Keys, count: int) -> Keys:
        """Sort runs of `count`, and merge those of one thread into one."""
        keys = self.sort(keys, count)
        while keys.size > count:
            half = keys.size // 2
            keys = self.keep_least(keys.pick(range(half)), keys.pick(range(half, 2 * half)), count)
        return keys

    def _fetch(self, keys: Keys, mask: int) -> Keys:
        """Return key `i ^ mask` in the place of each key i."""
        of_threads, of_registers = divmod(mask, keys.size)
        if of_threads:
            assert self.peers is not None
            keys = replace(keys, words=tuple(self.peers.exchange(keys.words, of_threads)))
        return keys.pick([i ^ of_registers for i in range(keys.size)])

    def _compare_exchange(self, keys: Keys, mask: int) -> Keys:
        top = previous_power_of_two(mask)
        if top >= keys.size:
            assert self.peers is not None
            theirs = self._fetch(keys, mask)
            is_upper = (self.b.index(self.peers.member) & top // keys.size) > 0
            return keys.replace_if((theirs < keys) ^ is_upper, theirs)
        lower = [i for i in range(keys.size) if not i & top]
        upper = [i ^ mask for i in lower]
        first, second = keys.pick(lower), keys.pick(upper)
        places = [(lower + upper).index(i) for i in range(keys.size)]
        return first.min(second).pick(places, first.max(second))
