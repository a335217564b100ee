"""Worker processes compile candidate schedules in parallel, and then time them one at a time."""

import hashlib
import json
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mixr.records import Trial
from mixr.reference.compare import Tolerance
from mixr.runtime.arrays import Array
from mixr.support.workers import Message, Worker
from mixr.tuning.tunable_kernels import TunableKernel

WORKER = "mixr.tuning.worker"


@dataclass(frozen=True)
class BenchmarkCase:
    """A case is one kernel, with its inputs and its default schedule's outputs in `folder`."""

    kernel: TunableKernel
    folder: Path
    tolerances: list[Message]

    def path_for(self, config: str) -> Path:
        """Return where the program that is compiled with this perf_config is saved."""
        return self.folder / f"{hashlib.sha256(config.encode()).hexdigest()[:16]}.mixr"


def write_case(
    folder: Path, kernel: TunableKernel, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    """Write the files of a case, where the workers look for them."""
    (folder / "kernel.mlir").write_text(kernel.text)
    (folder / "sizes.json").write_text(json.dumps(kernel.values))
    for role, arrays in ("input", inputs), ("output", outputs):
        for i, array in enumerate(arrays):
            (folder / f"{role}{i}").write_bytes(array.view(np.uint8).data)


class BenchmarkPool:
    """The pool owns the worker processes, and the temporary folder that holds the cases.

    A request may take `timeout` seconds, but none runs past the `deadline`, a `time.monotonic()`.
    """

    def __init__(self, jobs: int, timeout: float, deadline: float = math.inf):
        self.jobs, self.timeout, self.deadline = jobs, timeout, deadline
        self._folder = tempfile.TemporaryDirectory(prefix="mixr-tune-")
        self._threads = ThreadPoolExecutor(jobs)
        self._idle: dict[str, list[Worker]] = {"build": [], "measure": []}
        self._started: list[Worker] = []

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._started:
            worker.stop()
        self._folder.cleanup()

    def add_case(
        self,
        kernel: TunableKernel,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        tolerances: Sequence[Tolerance],
    ) -> BenchmarkCase:
        """Write a kernel and its data to a folder that the workers read."""
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        write_case(folder, kernel, inputs, outputs)
        return BenchmarkCase(kernel, folder, list(map(asdict, tolerances)))

    def run_trials(
        self, case: BenchmarkCase, configs: Sequence[str], repeats: int
    ) -> Iterator[Trial]:
        """Compile, time and check each perf_config. Nothing compiles while a candidate is timed."""

        def build(config: str) -> Message:
            if (path := case.path_for(config)).exists():
                return {}
            return self._request(
                "build", case, target=case.kernel.target.name, config=config, path=path
            )

        for first in range(0, len(configs), 2 * self.jobs):
            batch = configs[first : first + 2 * self.jobs]
            for config, built in zip(batch, list(self._threads.map(build, batch))):
                if "error" in built:
                    yield Trial(config, fault=f"it did not compile: {_abbreviate(built['error'])}")
                    continue
                path = case.path_for(config)
                ran = self._request(
                    "measure", case, path=path, repeats=repeats, tolerances=case.tolerances
                )
                error = ran.get("error") or ran.get("wrong")
                yield Trial(config, ran.get("seconds"), _abbreviate(error) if error else None)

    def _request(self, job: str, case: BenchmarkCase, path: Path, **request: object) -> Message:
        try:
            worker = self._idle[job].pop()
        except IndexError:
            worker = Worker(WORKER)
            self._started.append(worker)
        paths = {"folder": str(case.folder), "path": str(path)}
        seconds = min(self.timeout, max(0.01, self.deadline - time.monotonic()))
        reply = worker.request({"job": job, **paths, **request}, seconds)
        if "error" in reply:
            worker.stop()  # After a fault, a GPU's context is of no more use.
        else:
            self._idle[job].append(worker)
        return reply


def _abbreviate(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 300 else f"{words[:100]} ... {words[-195:]}"
