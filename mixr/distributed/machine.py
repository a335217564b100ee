"""Each machine reports the devices that it has, and runs its jobs in a pool of processes."""

import os
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import mixr
from mixr import targets
from mixr.runtime import gpu
from mixr.support.workers import Message, Worker

IDLE_SECONDS = 60
"""An idle process holds memory on its card, and whoever asked for it may be gone."""


@dataclass(frozen=True)
class ComputeDevice:
    """This is a GPU or the CPU. Workers on one host that see the same GPU report equal devices."""

    host: str
    targets: tuple[str, ...]
    """The device runs these targets without the simulator. The best is first."""
    selector: tuple[str, str] | None = None
    """This environment variable and value let a process see only this GPU."""


@dataclass(frozen=True)
class MachineInfo:
    """A machine reports its version of mixr, and its devices."""

    version: str
    cores: int
    processor: ComputeDevice
    cards: tuple[ComputeDevice, ...]


def probe_machine() -> MachineInfo:
    """Describe the machine that this process runs on."""
    host, cards = socket.gethostname(), []
    for card in gpu.list_cards():
        variable = card.driver.VISIBLE
        listed = os.environ.get(variable, "").split(",")
        name = listed[card.ordinal].strip() if any(listed) else str(card.ordinal)
        if supported := tuple(each for each in card.targets if each in targets.GPUS):
            cards.append(ComputeDevice(host, supported, (variable, name)))
    named = (name for name, cpu in targets.CPUS.items() if not gpu.needs_simulation(cpu))
    return MachineInfo(
        mixr.__version__, targets.count_cores(), ComputeDevice(host, ("cpu", *named)), tuple(cards)
    )


class ProcessPool:
    """The pool reuses a process for jobs with the same environment, until it says `must_restart`."""

    def __init__(self, module: str):
        self.module, self._lock, self._closed = module, threading.Lock(), False
        self._idle: dict[Worker, tuple[Mapping[str, str], threading.Timer]] = {}
        self._busy: set[Worker] = set()

    def request(
        self, request: Message, environment: Mapping[str, str], timeout: float | None
    ) -> Message:
        """Run a job in a process with this environment. The machine's own thread counts win."""
        wanted = {k: v for k, v in environment.items() if "THREADS" not in k or k not in os.environ}
        with self._lock:
            if self._closed:
                return {"error": "the run was stopped"}
            worker = self._take_idle(wanted) or Worker(self.module, wanted)
            self._busy.add(worker)
        reply = worker.request(request, timeout)
        with self._lock:
            self._busy.remove(worker)
            if "error" in reply or reply.get("must_restart") or self._closed:
                worker.stop()
            else:
                timer = threading.Timer(IDLE_SECONDS, self.stop_idle)
                timer.daemon = True
                self._idle[worker] = wanted, timer
                timer.start()
        return reply

    def _take_idle(self, environment: Mapping[str, str]) -> Worker | None:
        for worker, (own_environment, timer) in self._idle.items():
            if own_environment == environment:
                timer.cancel()
                del self._idle[worker]
                return worker
        return None

    def stop_idle(self) -> None:
        """Stop the processes that have no job."""
        with self._lock:
            while self._idle:
                worker, (_, timer) = self._idle.popitem()
                timer.cancel()
                worker.stop()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.process.kill()
        self.stop_idle()
