"""Compile simt functions to machine code, in a pool of long-lived worker processes.

They are plain subprocesses: `multiprocessing` would import the user's script again, and cannot
start inside a daemon.
"""

import atexit
import base64
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from xdsl.dialects.func import FuncOp

from mixr.backends import cpu, nvptx
from mixr.errors import Error
from mixr.progress import with_progress
from mixr.targets import Cpu, Gpu, Target


@dataclass(frozen=True)
class Kernel:
    """The code of one launch. `binary` is what the loader takes: PTX, or a host object file."""

    name: str
    binary: bytes = field(repr=False)
    _target: str = field(repr=False)
    _llvm: str = field(repr=False)

    @cached_property
    def assembly(self) -> str:
        listing = (
            _compile(self.name, self._llvm, "cpu", True) if self._target == "cpu" else self.binary
        )
        return listing.decode()


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def compile_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    def compile_one(function: FuncOp) -> Kernel:
        if isinstance(target, Gpu):
            text = nvptx.llvm_text(function, target)
        else:
            assert isinstance(target, Cpu)
            text = cpu.llvm_text(function, target)
        name = function.sym_name.data
        return Kernel(
            name, _compile(name, text, target.name, isinstance(target, Gpu)), target.name, text
        )

    distinct = list(dict.fromkeys(functions))
    if len(distinct) <= 1:
        return list(map(compile_one, distinct)) * len(functions)
    with ThreadPoolExecutor(min(cores(), 8)) as pool:
        done = list(with_progress(pool.map(compile_one, distinct), len(distinct), "Compiling"))
    kernels = dict(zip(distinct, done))
    return [kernels[function] for function in functions]


class _Worker:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
        paths = [str(Path(__file__).parents[2]), *sys.path]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mixr.backends.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,  # Ctrl-C is for the parent, which then stops it.
        )

    def ask(self, request: dict[str, object]) -> dict[str, str]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        self.log.seek(0)
        return {
            "error": f"the compile worker died (status {self.process.wait()}) {self.log.read().decode()}"
        }

    def stop(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process, self.log:
            pass


_idle: list[_Worker] = []


def warm_up() -> None:
    """Start a worker now, so that it loads LLVM while the passes run."""
    if not _idle:
        _idle.append(_Worker())


def _compile(name: str, text: str, target: str, assembly: bool) -> bytes:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    reply: dict[str, str] = {}
    try:
        reply = worker.ask({"text": text, "target": target, "assembly": assembly})
    finally:
        _idle.append(worker) if "code" in reply else worker.stop()
    if "code" not in reply:
        raise Error(f"LLVM could not compile {name}: {' '.join(reply['error'].split())[:400]}")
    return base64.b64decode(reply["code"])


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
