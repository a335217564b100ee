"""Keep a forked child from waiting on a lock that another thread of its parent held.

A fork copies every lock as it is, but only the thread that forks. Locks around long work, such as
a compile, are made new in the child. Short sections that must not be cut in two, such as a call
into LLVM, hold a lock that the fork waits for.
"""

import importlib
import os
import sys
import threading
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any
from weakref import WeakSet

fork_guard = threading.RLock()
"""No other thread forks while one is in `with forks.postponed:`."""

_awaited: list[AbstractContextManager[Any]] = [fork_guard]
_renewed: "WeakSet[ForkSafeLock]" = WeakSet()
_forking = threading.local()


class ForkSafeLock:
    """A lock that is free in a forked child. What it guards must be whole at every step."""

    def __init__(self) -> None:
        self.renew()
        _renewed.add(self)

    def renew(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def hold_during_fork(lock: AbstractContextManager[Any]) -> None:
    """Make every fork take this lock first. Its holders must not go on to take `postponed`."""
    _awaited.append(lock)


def _take_awaited() -> None:
    _forking.held = ExitStack()
    for lock in _awaited:
        _forking.held.enter_context(lock)


def _release_awaited() -> None:
    _forking.held.close()


def _start_child() -> None:
    _release_awaited()
    for lock in _renewed:
        lock.renew()
    _forget_unfinished_imports()
    if sys.version_info < (3, 12):
        _renew_property_locks()


def _forget_unfinished_imports() -> None:
    """Treat an import that another thread had begun as one that failed, so that it starts again."""
    locks = getattr(importlib._bootstrap, "_module_locks", {})  # pyright: ignore[reportAttributeAccessIssue]
    for name, link in list(locks.items()):
        if getattr(link(), "owner", None) != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _renew_property_locks() -> None:
    """Until Python 3.12, each `cached_property` has one lock for all the objects of its class."""
    modules = [m for name, m in sys.modules.items() if name.startswith(("mixr.", "xdsl.")) and m]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property):
            member.lock = threading.RLock()  # pyright: ignore[reportAttributeAccessIssue]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_awaited, after_in_parent=_release_awaited, after_in_child=_start_child
    )
