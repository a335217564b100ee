"""Print simt functions as LLVM text, and compile those side by side."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from xdsl.dialects.func import FuncOp

from mixr.backends.llvm import amdgpu, cpu, nvptx
from mixr.backends.machine_code import Kernel, platform_of, rename_entry, run_llvm
from mixr.dialects import simt
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error
from mixr.support.progress import with_progress
from mixr.targets import Cpu, Gpu, Target, count_cores

MAX_WORKERS = 8
"""One thread that emits LLVM text keeps about so many processes busy."""


def _emit_llvm(function: FuncOp, target: Target) -> str:
    if (own := get_attr(function, simt.TARGET)) != target.name:
        message = f"@{function.sym_name.data} is already scheduled for {own}, not {target.name}"
        raise Error(message, location_of(function))
    if isinstance(target, Gpu):
        return {"cuda": nvptx, "hip": amdgpu}[target.platform].emit_llvm(function, target)
    assert isinstance(target, Cpu)
    return cpu.emit_llvm(function, target)


def defer_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    """Emit each kernel's LLVM text, and leave LLVM until its code is asked for."""
    kernels = {
        function: Kernel(function.sym_name.data, None, target, _emit_llvm(function, target))
        for function in dict.fromkeys(functions)
    }
    return [kernels[function] for function in functions]


class KernelQueue(AbstractContextManager["KernelQueue"]):
    """A queue runs LLVM on some kernels while the caller goes on to make others.

    `on_compiled` gets each new code as soon as it is there, in one of the queue's threads.
    """

    def __init__(self, target: Target, on_compiled: Callable[[Kernel], object] = lambda _: None):
        self._target, self._on_compiled = target, on_compiled
        self._started = dict[FuncOp, Future[Kernel]]()
        self._by_text = dict[bytes, Future[Kernel]]()
        self._pool = ThreadPoolExecutor(min(count_cores(), MAX_WORKERS))

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, function: FuncOp) -> None:
        """The function must not change after this."""
        if function in self._started:
            return
        text = known = _emit_llvm(function, self._target)
        if platform_of(self._target) == "cuda":
            # Kernels often differ only in their tensor maps, and PTX is easy to rename.
            known = text.replace(f'@"{function.sym_name.data}"', "@", 1)
        if (key := hashlib.sha256(known.encode()).digest()) not in self._by_text:
            self._by_text[key] = self._pool.submit(self._compile, function, text)
        self._started[function] = self._by_text[key]

    def _compile(self, function: FuncOp, text: str) -> Kernel:
        name, kept = function.sym_name.data, "" if platform_of(self._target) == "cuda" else text
        try:
            kernel = Kernel(name, run_llvm(name, text, self._target, False), self._target, kept)
        except Error as error:
            raise error.at(location_of(function)) from None
        self._on_compiled(kernel)
        return kernel

    def _wait_for(self, function: FuncOp) -> Kernel:
        first, name = self._started[function].result(), function.sym_name.data
        if first.name == name:
            return first
        return Kernel(name, rename_entry(first.binary, first.name, name), self._target, "")

    def finish(self, functions: Sequence[FuncOp]) -> list[Kernel]:
        """Return each function's kernel. One that is listed several times is compiled once."""
        for function in (distinct := [*dict.fromkeys(functions)]):
            self.start(function)
        waits = map(self._wait_for, distinct)
        kernels = dict(zip(distinct, [*with_progress(waits, len(distinct), "Compiling")]))
        return [kernels[function] for function in functions]


def compile_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    with KernelQueue(target) as queue:
        return queue.finish(functions)
