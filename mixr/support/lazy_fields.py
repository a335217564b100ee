"""Immutable data caches what it works out, in fields that are filled at their first use.

This `cached_property` takes no lock. Python 3.11's does, which costs more than most uses save.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, compute: Callable[[Any], Any]):
            self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._compute(instance)
            return value


def copy_with_caches(value: T, *stale: str, **changes: object) -> T:
    """Do as `dataclasses.replace`, but keep the cached properties other than the `stale` ones."""
    copy, fields = object.__new__(type(value)), vars(value) | changes
    for name in stale:
        fields.pop(name, None)
    object.__setattr__(copy, "__dict__", fields)
    return copy
