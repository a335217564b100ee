"""A work-stealing pool of native threads runs a list of launches, with no Python and no GIL.

Each thread first gets one contiguous range of a launch's tasks, so that it meets the same data from
one launch to the next. A thread that has finished its range steals tasks from the others. The
caller works too, and waits only for workers that have joined, so one that is slow to wake costs
nothing. A caller that finds the pool in use by another runs its launch by itself.

Workers spin for a few hundred microseconds after a launch, and then sleep. Threads and locks are
CPython's portable ones, which need no interpreter. The pool's own code is in pool.ll.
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
SECTION_WORDS = 16
"""Each section of `%Pool` has this many words, so that threads never write the same cache line."""

RunFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p, c_int64)


def _bind_python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _find_python_symbol(name: str) -> int:
    return ctypes.cast(_bind_python_api(name, None), c_void_p).value or 0


def render_source(architecture: str) -> str:
    """Return the pool's LLVM IR, with the spin-wait instruction of this architecture."""
    text = Template(Path(__file__).with_suffix(".ll").read_text())
    return text.substitute(PAUSE=PAUSES.get(architecture, ""), SPINS=SPINS)


@cache
def _link_pool_code() -> dict[str, int]:
    linker = Linker()
    _bind_python_api("Py_IncRef", None, ctypes.py_object)(
        linker
    )  # Workers outlive the interpreter.
    return linker.link(render_source(host_machine().architecture), ["run", "serve"])


def _allocate_held_lock() -> int:
    lock = _bind_python_api("PyThread_allocate_lock", c_void_p)()
    _bind_python_api("PyThread_acquire_lock", c_int, c_void_p, c_int)(lock, 0)
    return lock


class ThreadPool:
    """The pool's `run(address, steps, count, scratch, scratch_per_thread)` runs `count` `%Step`s."""

    def __init__(self, threads: int):
        count = SECTION_WORDS * (2 + threads)
        memory = _bind_python_api("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(
            count + SECTION_WORDS, 8
        )
        self.address, self.run = (
            memory + -memory % (8 * SECTION_WORDS),
            RunFunction(_link_pool_code()["run"]),
        )
        words = (ctypes.c_uint64 * count).from_address(self.address)
        lock_functions = map(
            _find_python_symbol, ["PyThread_acquire_lock_timed", "PyThread_release_lock"]
        )
        words[SECTION_WORDS + 1 : SECTION_WORDS + 5] = (
            threads,
            *lock_functions,
            _allocate_held_lock(),
        )
        start = _bind_python_api("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
        for number in range(1, threads):
            worker_section = SECTION_WORDS * (2 + number)
            words[worker_section : worker_section + 3] = self.address, number, _allocate_held_lock()
            if (
                start(_link_pool_code()["serve"], self.address + 8 * worker_section)
                == c_ulong(-1).value
            ):
                raise Error(f"cannot start {threads} threads; set MIXR_THREADS to fewer")


pool_of = cache(ThreadPool)

if hasattr(os, "register_at_fork"):  # A fork leaves the threads behind.
    os.register_at_fork(after_in_child=pool_of.cache_clear)
