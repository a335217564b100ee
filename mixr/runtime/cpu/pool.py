"""A pool of native threads that runs a list of launches with no Python and no GIL.

Each launch's tasks are dealt out in one run for each thread, so that a thread meets the same data
from one launch to the next. A thread that has ended its run takes tasks from the others'. The
caller works too, and waits only for workers that have joined, so one that is slow to wake costs
nothing. While another caller has the pool, it runs its launch alone.

Workers spin for a few hundred microseconds after a launch, and then sleep. Threads and locks are
CPython's portable ones, which need no interpreter.
"""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_ulong, c_void_p
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from mixr.runtime.cpu.linker import Linker
from mixr.support.errors import Error
from mixr.targets import host_machine

SPINS = 1 << 13
PAUSES = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
}
LINE = 16
"""Words in each part of `%Pool`. Parts that different threads write share no cache line."""

Run = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p, c_int64)


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _address(name: str) -> int:
    return ctypes.cast(_python(name, None), c_void_p).value or 0


def render_source(architecture: str) -> str:
    text = Template(Path(__file__).with_suffix(".ll").read_text())
    return text.substitute(PAUSE=PAUSES.get(architecture, ""), SPINS=SPINS)


@cache
def _code() -> dict[str, int]:
    linker = Linker()
    _python("Py_IncRef", None, ctypes.py_object)(linker)  # Workers outlive the interpreter.
    return linker.link(render_source(host_machine().architecture), ["run", "serve"])


def _held_lock() -> int:
    lock = _python("PyThread_allocate_lock", c_void_p)()
    _python("PyThread_acquire_lock", c_int, c_void_p, c_int)(lock, 0)
    return lock


class Pool:
    """`run(address, steps, count, scratch, scratch bytes a thread)` runs `count` of `%Step`."""

    def __init__(self, threads: int):
        count = LINE * (2 + threads)
        memory = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(count + LINE, 8)
        self.address, self.run = memory + -memory % (8 * LINE), Run(_code()["run"])
        words = (ctypes.c_uint64 * count).from_address(self.address)
        calls = map(_address, ["PyThread_acquire_lock_timed", "PyThread_release_lock"])
        words[LINE + 1 : LINE + 5] = threads, *calls, _held_lock()
        start = _python("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
        for number in range(1, threads):
            seat = LINE * (2 + number)
            words[seat : seat + 3] = self.address, number, _held_lock()
            if start(_code()["serve"], self.address + 8 * seat) == c_ulong(-1).value:
                raise Error(f"cannot start {threads} threads; set MIXR_THREADS to fewer")


pool_of = cache(Pool)

if hasattr(os, "register_at_fork"):  # A fork leaves the threads behind.
    os.register_at_fork(after_in_child=pool_of.cache_clear)
