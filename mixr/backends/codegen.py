"""Print simt functions as LLVM text, and compile those side by side."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from xdsl.dialects.func import FuncOp

from mixr.backends.llvm import amdgpu, cpu, nvptx
from mixr.backends.machine_code import Kernel, platform_of, run_llvm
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
    """A queue runs LLVM on some kernels while the caller goes on to make others."""

    def __init__(self, target: Target):
        self._target, self._started = target, dict[FuncOp, Future[Kernel]]()
        self._pool = ThreadPoolExecutor(min(count_cores(), MAX_WORKERS))

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, function: FuncOp) -> None:
        """The function must not change after this."""
        if function not in self._started:
            text = _emit_llvm(function, self._target)
            self._started[function] = self._pool.submit(self._compile, function, text)

    def _compile(self, function: FuncOp, text: str) -> Kernel:
        name, kept = function.sym_name.data, "" if platform_of(self._target) == "cuda" else text
        try:
            return Kernel(name, run_llvm(name, text, self._target, False), self._target, kept)
        except Error as error:
            raise error.at(location_of(function)) from None

    def finish(self, functions: Sequence[FuncOp]) -> list[Kernel]:
        """Return each function's kernel. One that is listed several times is compiled once."""
        for function in (distinct := [*dict.fromkeys(functions)]):
            self.start(function)
        waits = (self._started[function].result() for function in distinct)
        kernels = dict(zip(distinct, [*with_progress(waits, len(distinct), "Compiling")]))
        return [kernels[function] for function in functions]


def compile_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    with KernelQueue(target) as queue:
        return queue.finish(functions)
