"""Jobs, the sites that take them, and the fleet that is just this machine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mixr import records
from mixr.distributed.machine import ComputeDevice, MachineInfo, ProcessPool, probe_machine
from mixr.support.workers import Message


@dataclass(frozen=True, eq=False)
class Job:
    """Its process gets `options`, and then `reads`, `writes` and `tuning` as its own machine has them."""

    target: str
    options: Message
    reads: Mapping[str, Sequence[str]]
    """Files and folders, by their role."""
    writes: str | None = None
    """A file. Any that the job writes beside it count too."""
    is_timed: bool = False
    """Whether it times kernels, and so needs its card or its processor to itself."""
    timeout: float | None = None


@dataclass(frozen=True)
class WorkerNode:
    """A Dask worker, or this machine. It takes `slots` jobs at once."""

    name: str
    machine: MachineInfo
    slots: int
    busy_slots: int = field(default=0, compare=False)
    """Those of its slots that others' work has now."""

    def devices_for(self, target: str) -> list[ComputeDevice]:
        units = *self.machine.cards, self.machine.processor
        return [unit for unit in units if target in unit.targets]


class Fleet:
    """Its jobs share this machine's files, and so its tuning file."""

    def __init__(self, module: str, slots: int | None):
        machine, self._processes = probe_machine(), ProcessPool(module)
        self._site = WorkerNode("", machine, slots or max(machine.cores, len(machine.cards)))
        self._threads = ThreadPoolExecutor(self._site.slots)

    def list_nodes(self) -> list[WorkerNode]:
        """Those that are there now."""
        return [self._site]

    def start(
        self, job: Job, site: WorkerNode, environment: Mapping[str, str], afresh: bool
    ) -> Any:
        """A future. A job that starts `afresh` first gets the memory of the site's idle processes."""
        if afresh:
            self._processes.rest()
        tuning = str(records.default_path() or "")
        request = {
            "options": job.options,
            "reads": job.reads,
            "writes": job.writes,
            "tuning": tuning,
        }
        return self._threads.submit(self._processes.ask, request, environment, job.timeout)

    def finish(self, job: Job, future: Any) -> Message:
        """The reply, once the future is done. It says `died` if the job is worth trying again."""
        return future.result()

    def close(self) -> None:
        self._processes.close()
        self._threads.shutdown(cancel_futures=True)
