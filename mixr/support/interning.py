"""Interned values exist once, so that they compare and hash by identity, and share what they cache."""

from collections.abc import Hashable
from typing import Any, Self
from weakref import WeakValueDictionary

from mixr.support import forks

_objects = WeakValueDictionary[Hashable, Any]()
_lock = forks.ForkSafeLock()


class Interned:
    """A subclass is immutable, and its `__new__` returns `cls._find(*fields)` or else `cls._make`."""

    @classmethod
    def _find(cls, *fields: Hashable) -> Self | None:
        return _objects.get((cls, *fields))

    @classmethod
    def _make(cls, **fields: Hashable) -> Self:
        """Return the object with these attributes. Threads that ask at once get the same one."""
        made = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(made, name, value)
        with _lock:
            return _objects.setdefault((cls, *fields.values()), made)

    def __deepcopy__(self, _: object = None) -> Self:
        return self

    __copy__ = __deepcopy__
