"""Run a plan as compiled host code, with each launch's tasks shared among threads."""

import ctypes
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from mixr.backends.codegen import Kernel
from mixr.errors import Error
from mixr.runtime.arrays import Array, aligned_bytes
from mixr.runtime.device import Device, Timing
from mixr.runtime.plan import Buffer, Launch, Plan
from mixr.workers import cores

ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_library_numbers = itertools.count()


def thread_count() -> int:
    given = os.environ.get("MIXR_THREADS")
    if given and not (given.isdecimal() and int(given) > 0):
        raise Error(f"MIXR_THREADS must be a positive integer, but is '{given}'")
    return int(given) if given else cores()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Keyed on the process too, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(threads, "mixr")


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _link(kernel: Kernel) -> Any:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(kernel.binary).add_current_process()
    return builder.export_symbol(kernel.name).link(_linker(), f"mixr{next(_library_numbers)}")


class CpuDevice(Device):
    name = "the CPU"

    def __init__(self, plan: Plan, kernels: Sequence[Kernel]):
        self.plan = plan
        self.libraries = {k.name: _link(k) for k in dict.fromkeys(kernels)}  # They own the code.
        self.entries = [ENTRY(self.libraries[k.name][k.name]) for k in kernels]

    def _bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Callable[[], None]]:
        workspace = [aligned_bytes(self.plan.workspace_bytes)]
        memory = {
            "argument": inputs,
            "result": outputs,
            "constant": self.plan.constants,
            "workspace": workspace,
        }
        threads = thread_count()

        def bound(launch: Launch, entry: Any) -> Callable[[], None]:
            def run() -> None:
                buffers = (a for a in launch.arguments if isinstance(a, Buffer))
                addresses = [memory[b.space][b.number].ctypes.data + b.offset for b in buffers]
                _share_out(entry, (ctypes.c_void_p * len(addresses))(*addresses), launch, threads)

            return run

        return list(map(bound, self.plan.launches, self.entries))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for launch in self._bind(inputs, outputs):
            launch()

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        def seconds(launch: Callable[[], None]) -> float:
            start = time.perf_counter()
            launch()
            return time.perf_counter() - start

        launches = self._bind(inputs, outputs)
        rounds = [[seconds(launch) for launch in launches] for _ in range(repeats + 1)]
        each = [statistics.median(samples) for samples in zip(*rounds[1:])]
        return Timing(each, statistics.median(map(sum, rounds[1:])))


def _share_out(entry: Any, buffers: Any, launch: Launch, threads: int) -> None:
    parts = min(threads, launch.blocks)

    def run(part: int) -> None:
        scratch = aligned_bytes(launch.scratch_bytes)
        entry(
            buffers,
            scratch.ctypes.data,
            launch.blocks * part // parts,
            launch.blocks * (part + 1) // parts,
        )

    others = [_pool(threads - 1, os.getpid()).submit(run, part) for part in range(1, parts)]
    try:
        run(0)
    finally:  # The buffers must outlive every thread that uses them.
        for other in others:
            other.result()
