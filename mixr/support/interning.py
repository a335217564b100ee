"""Interned values exist once, so that they compare and hash by identity, and share what they cache."""

from collections.abc import Hashable
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

from mixr.support import forks

_objects = WeakValueDictionary[Hashable, Any]()
_lock = forks.ForkSafeLock()


class Interned:
    """A subclass is immutable, and its `__new__` returns `cls._find(*fields)` or else `cls._make`."""

    __match_args__: ClassVar[tuple[str, ...]]
    """These are the fields, in order. A dataclass lists them itself."""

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

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or one that is unpickled, is the object itself."""
        return _restore, (type(self), {name: getattr(self, name) for name in self.__match_args__})


def _restore(kind: type[Interned], fields: dict[str, Hashable]) -> Interned:
    return kind._make(**fields)
