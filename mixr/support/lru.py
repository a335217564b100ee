"""A bounded cache that threads share without a lock."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """The cache drops what was used longest ago.

    Keys are made of numbers, strings and tuples, so that no step runs Python code and each is atomic.
    """

    def __init__(self, capacity: int):
        self._capacity, self._entries = capacity, OrderedDict[Hashable, Value]()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: Hashable, value: Value) -> bool:
        """Store a value, and return whether another had to go."""
        self._entries[key] = value
        if is_full := len(self._entries) > self._capacity:
            with suppress(KeyError):
                self._entries.popitem(last=False)
        return is_full

    def clear(self) -> None:
        self._entries.clear()
