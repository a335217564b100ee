"""Jobs, the sites that take them, and the fleet that is just this machine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mixr import records
from mixr.distributed.machine import Machine, Processes, Unit, survey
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
    times: bool = False
    """Whether it times kernels, and so needs its card or its processor to itself."""
    seconds: float | None = None


@dataclass(frozen=True)
class Site:
    """A Dask worker, or this machine. It takes `slots` jobs at once."""

    name: str
    machine: Machine
    slots: int
    lent: int = field(default=0, compare=False)
    """Those of its slots that others' work has now."""

    def units_for(self, target: str) -> list[Unit]:
        units = *self.machine.cards, self.machine.processor
        return [unit for unit in units if target in unit.targets]


class Fleet:
    """Its jobs share this machine's files, and so its tuning file."""

    def __init__(self, module: str, slots: int | None):
        machine, self._processes = survey(), Processes(module)
        self._site = Site("", machine, slots or max(machine.cores, len(machine.cards)))
        self._threads = ThreadPoolExecutor(self._site.slots)

    def sites(self) -> list[Site]:
        """Those that are there now."""
        return [self._site]

    def start(self, job: Job, site: Site, environment: Mapping[str, str], afresh: bool) -> Any:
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
        return self._threads.submit(self._processes.ask, request, environment, job.seconds)

    def finish(self, job: Job, future: Any) -> Message:
        """The reply, once the future is done. It says `died` if the job is worth trying again."""
        return future.result()

    def close(self) -> None:
        self._processes.close()
        self._threads.shutdown(cancel_futures=True)
