"""A kernel's machine code is made from its LLVM text, in a pool of long-lived worker processes."""

import atexit
import base64
import os
from dataclasses import astuple, dataclass, field
from functools import cached_property

from mixr.support.errors import Error
from mixr.support.workers import Worker
from mixr.targets import Cpu, Gpu, Target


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
            return run_llvm(self.name, self._llvm, self._target, False)
        return self._binary

    @cached_property
    def assembly(self) -> str:
        if platform_of(self._target) == "cuda":  # PTX is its own listing.
            return self.binary.decode()
        return run_llvm(self.name, self._llvm, self._target, True).decode()


def platform_of(target: Target) -> str:
    return target.platform if isinstance(target, Gpu) else "cpu"


def rename_entry(ptx: bytes, old: str, new: str) -> bytes:
    """Give a kernel and its parameters another name. The old one may also be an instruction's."""
    for place in ".globl\t{}\n", ".entry {}(", "{}_param_":
        ptx = ptx.replace(place.format(old).encode(), place.format(new).encode())
    return ptx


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


def run_llvm(name: str, text: str, target: Target, assembly: bool) -> bytes:
    request = {
        "text": text,
        "platform": platform_of(target),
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
