"""Compile simt functions to machine code, in a pool of long-lived worker processes."""

import atexit
import base64
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from functools import cached_property

from xdsl.dialects.func import FuncOp

from mixr.backends.llvm import amdgpu, cpu, nvptx
from mixr.dialects import simt
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error
from mixr.support.progress import with_progress
from mixr.support.workers import Worker
from mixr.targets import Cpu, Gpu, Target, count_cores

MAX_WORKERS = 8
"""One thread that emits LLVM text keeps about so many processes busy."""


@dataclass(frozen=True)
class Kernel:
    """The code of one launch."""

    name: str
    _binary: bytes | None = field(repr=False)
    """This is None if LLVM is to run only when the code is asked for."""
    _target: Target = field(repr=False)
    _llvm: str = field(repr=False)
    """The LLVM IR from which the code and its listing are made. It is dropped once there is PTX."""

    @cached_property
    def binary(self) -> bytes:
        """The code that the loader takes: PTX, a linked AMD code object, or a host object file."""
        if self._binary is None:
            return _compile(self.name, self._llvm, self._target, False)
        return self._binary

    @cached_property
    def assembly(self) -> str:
        if _platform_of(self._target) == "cuda":  # PTX is its own listing.
            return self.binary.decode()
        return _compile(self.name, self._llvm, self._target, True).decode()


def _platform_of(target: Target) -> str:
    return target.platform if isinstance(target, Gpu) else "cpu"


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


def compile_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    """Compile the kernels in parallel. A function that is listed several times is compiled once."""

    def compile_one(function: FuncOp) -> Kernel:
        text = _emit_llvm(function, target)
        name, kept = function.sym_name.data, "" if _platform_of(target) == "cuda" else text
        try:
            return Kernel(name, _compile(name, text, target, False), target, kept)
        except Error as error:
            raise error.at(location_of(function)) from None

    distinct = list(dict.fromkeys(functions))
    if len(distinct) <= 1:
        return list(map(compile_one, distinct)) * len(functions)
    with ThreadPoolExecutor(min(count_cores(), MAX_WORKERS)) as pool:
        done = list(with_progress(pool.map(compile_one, distinct), len(distinct), "Compiling"))
    kernels = dict(zip(distinct, done))
    return [kernels[function] for function in functions]


WORKER = "mixr.backends.llvm.worker"
_idle: list[Worker] = []


def warm_up() -> None:
    """Start a worker now, so that it loads LLVM while the passes run."""
    if not _idle:
        _idle.append(Worker(WORKER))


def _take_worker() -> Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return Worker(WORKER)
        if worker.process.poll() is None:
            return worker
        worker.stop()


def _compile(name: str, text: str, target: Target, assembly: bool) -> bytes:
    request = {
        "text": text,
        "platform": _platform_of(target),
        "target": astuple(target.machine) if isinstance(target, Cpu) else target.name,
        "assembly": assembly,
    }
    worker, reply = _take_worker(), {}
    try:
        reply = worker.request(request)
    finally:
        if "code" in reply:
            _idle.append(worker)
        else:
            worker.stop()
    if "code" not in reply:
        raise Error(f"LLVM could not compile {name}: {' '.join(reply['error'].split())[:400]}")
    return base64.b64decode(reply["code"])


@atexit.register
def stop_workers() -> None:
    while _idle:
        _idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
