"""Where candidates are tried: several processes compile them, and then one runs each in turn."""

import hashlib
import tempfile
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
    """A kernel with real data, in a folder that workers read."""

    piece: TunableKernel
    folder: Path
    bounds: list[Message]

    def path_for(self, config: str) -> Path:
        return self.folder / f"{hashlib.sha256(config.encode()).hexdigest()[:16]}.mixr"


class BenchmarkPool:
    def __init__(self, jobs: int, timeout: float):
        self.jobs, self.timeout = jobs, timeout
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
        piece: TunableKernel,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        tolerances: Sequence[Tolerance],
    ) -> BenchmarkCase:
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        (folder / "kernel.mlir").write_text(piece.text)
        for role, arrays in ("input", inputs), ("output", outputs):
            for i, array in enumerate(arrays):
                (folder / f"{role}{i}").write_bytes(array.view(np.uint8).data)
        return BenchmarkCase(piece, folder, list(map(asdict, tolerances)))

    def run_trials(
        self, case: BenchmarkCase, configs: Sequence[str], repeats: int
    ) -> Iterator[Trial]:
        """Nothing compiles while a candidate is timed."""

        def build(config: str) -> Message:
            if (path := case.path_for(config)).exists():
                return {}
            return self._ask("build", case, target=case.piece.target.name, config=config, path=path)

        for first in range(0, len(configs), 2 * self.jobs):
            batch = configs[first : first + 2 * self.jobs]
            for config, built in zip(batch, list(self._threads.map(build, batch))):
                if "error" in built:
                    yield Trial(config, fault=f"it did not compile: {_short(built['error'])}")
                    continue
                path = case.path_for(config)
                ran = self._ask("measure", case, path=path, repeats=repeats, bounds=case.bounds)
                fault = ran.get("error") or ran.get("wrong")
                yield Trial(config, ran.get("seconds"), fault and _short(fault))

    def _ask(self, job: str, case: BenchmarkCase, path: Path, **request: object) -> Message:
        try:
            worker = self._idle[job].pop()
        except IndexError:
            self._started.append(worker := Worker(WORKER))
        places = {"folder": str(case.folder), "path": str(path)}
        reply = worker.request({"job": job, **places, **request}, self.timeout)
        # After a fault, a GPU's context is of no more use.
        worker.stop() if "error" in reply else self._idle[job].append(worker)
        return reply


def _short(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 300 else f"{words[:100]} ... {words[-195:]}"
