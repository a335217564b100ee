"""A fleet is a set of nodes that run jobs. The plain `Fleet` has just this machine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mixr import records
from mixr.distributed.machine import ComputeDevice, MachineInfo, ProcessPool, probe_machine
from mixr.support.workers import Message


@dataclass(frozen=True, eq=False)
class Job:
    """A job's process is sent `options`, and its own paths for `reads`, `writes` and the tuning file."""

    target: str
    options: Message
    reads: Mapping[str, Sequence[str]]
    """The job reads these files and folders, which are listed by their role."""
    writes: str | None = None
    """The job writes this file. Any that it writes beside it are collected too."""
    is_timed: bool = False
    """A job that times kernels needs its card or its processor to itself."""
    timeout: float | None = None


@dataclass(frozen=True)
class WorkerNode:
    """A node is a Dask worker, or this machine. It runs `slots` jobs at once."""

    name: str
    machine: MachineInfo
    slots: int
    busy_slots: int = field(default=0, compare=False)
    """Other clients' work now fills this many of its slots."""

    def devices_for(self, target: str) -> list[ComputeDevice]:
        """Return the node's devices that run this target without the simulator."""
        devices = *self.machine.cards, self.machine.processor
        return [device for device in devices if target in device.targets]


class Fleet:
    """This fleet runs jobs in local processes, which share this machine's files and tuning file."""

    def __init__(self, module: str, slots: int | None):
        machine, self._processes = probe_machine(), ProcessPool(module)
        self._node = WorkerNode("", machine, slots or max(machine.cores, len(machine.cards)))
        self._threads = ThreadPoolExecutor(self._node.slots)

    def list_nodes(self) -> list[WorkerNode]:
        """Return the nodes that are available now."""
        return [self._node]

    def start(
        self, job: Job, node: WorkerNode, environment: Mapping[str, str], exclusive: bool
    ) -> Any:
        """Start a job, and return its future. For an `exclusive` job, idle processes first exit."""
        if exclusive:
            self._processes.stop_idle()  # The job may need their memory.
        tuning = str(records.default_path() or "")
        request = {
            "options": job.options,
            "reads": job.reads,
            "writes": job.writes,
            "tuning": tuning,
        }
        return self._threads.submit(self._processes.request, request, environment, job.timeout)

    def finish(self, job: Job, future: Any) -> Message:
        """Return the reply of a finished future. It says `died` if the job is worth trying again."""
        return future.result()

    def close(self) -> None:
        self._processes.close()
        self._threads.shutdown(cancel_futures=True)
