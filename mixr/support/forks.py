"""These locks are fork-safe: a child never waits on a lock that another thread of its parent held.

A fork copies every lock as it is, but only the thread that forks. Locks around long work, such as
a compile, are reset in the child. Short sections that must not be cut in two, such as a call into
LLVM, hold a lock that the fork waits for.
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
"""No other thread forks while one is in `with forks.fork_guard:`."""

_locks_held_during_fork: list[AbstractContextManager[Any]] = [fork_guard]
_locks_reset_in_child: "WeakSet[ForkSafeLock]" = WeakSet()
_forking = threading.local()


class ForkSafeLock:
    """This lock is free in a forked child, so what it guards must be consistent at every step."""

    def __init__(self) -> None:
        self.reset()
        _locks_reset_in_child.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def hold_during_fork(lock: AbstractContextManager[Any]) -> None:
    """Make every fork take this lock first. Its holders must not go on to take `fork_guard`."""
    _locks_held_during_fork.append(lock)


def _acquire_before_fork() -> None:
    _forking.held = ExitStack()
    for lock in _locks_held_during_fork:
        _forking.held.enter_context(lock)


def _release_after_fork() -> None:
    _forking.held.close()


def _reset_child() -> None:
    _release_after_fork()
    for lock in _locks_reset_in_child:
        lock.reset()
    _forget_unfinished_imports()
    if sys.version_info < (3, 12):
        _reset_property_locks()


def _forget_unfinished_imports() -> None:
    """Treat an import that another thread had begun as one that failed, so that it starts again."""
    locks = getattr(importlib._bootstrap, "_module_locks", {})  # pyright: ignore[reportAttributeAccessIssue]
    for name, link in list(locks.items()):
        if getattr(link(), "owner", None) != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _reset_property_locks() -> None:
    """Reset each `cached_property`'s lock, which before Python 3.12 all instances share."""
    modules = [m for name, m in sys.modules.items() if name.startswith(("mixr.", "xdsl.")) and m]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property):
            member.lock = threading.RLock()  # pyright: ignore[reportAttributeAccessIssue]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_reset_child,
    )
