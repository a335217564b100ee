"""What one machine can run, and the processes in which it runs jobs."""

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
    """A card, or the processor. Workers on one host that see the same card have equal units."""

    host: str
    targets: tuple[str, ...]
    """Those that it runs without the simulator, the best first."""
    selector: tuple[str, str] | None = None
    """The variable of the environment, and its value, that leave a process only this card."""


@dataclass(frozen=True)
class MachineInfo:
    version: str
    cores: int
    processor: ComputeDevice
    cards: tuple[ComputeDevice, ...]


def probe_machine() -> MachineInfo:
    host, cards = socket.gethostname(), []
    for card in gpu.list_cards():
        variable = card.driver.VISIBLE
        listed = os.environ.get(variable, "").split(",")
        name = listed[card.ordinal].strip() if any(listed) else str(card.ordinal)
        if able := tuple(each for each in card.targets if each in targets.GPUS):
            cards.append(ComputeDevice(host, able, (variable, name)))
    named = (name for name, cpu in targets.CPUS.items() if not gpu.needs_simulation(cpu))
    return MachineInfo(
        mixr.__version__, targets.cores(), ComputeDevice(host, ("cpu", *named)), tuple(cards)
    )


class ProcessPool:
    """Each is kept for the next job that wants its environment, unless a reply says it is `spent`."""

    def __init__(self, module: str):
        self.module, self._lock, self._closed = module, threading.Lock(), False
        self._idle: dict[Worker, tuple[Mapping[str, str], threading.Timer]] = {}
        self._busy: set[Worker] = set()

    def ask(
        self, request: Message, environment: Mapping[str, str], seconds: float | None
    ) -> Message:
        """What the machine's own environment says of threads wins."""
        wanted = {k: v for k, v in environment.items() if "THREADS" not in k or k not in os.environ}
        with self._lock:
            if self._closed:
                return {"error": "the run was stopped"}
            worker = next((w for w, (its, _) in self._idle.items() if its == wanted), None)
            if worker:
                self._idle.pop(worker)[1].cancel()
            self._busy.add(worker := worker or Worker(self.module, wanted))
        reply = worker.request(request, seconds)
        with self._lock:
            self._busy.remove(worker)
            if "error" in reply or reply.get("must_restart") or self._closed:
                worker.stop()
            else:
                self._idle[worker] = wanted, (timer := threading.Timer(IDLE_SECONDS, self.rest))
                timer.daemon = True
                timer.start()
        return reply

    def rest(self) -> None:
        """Stop those that are idle."""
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
        self.rest()
