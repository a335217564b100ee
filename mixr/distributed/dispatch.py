"""The dispatcher gives each job to a node that has its chip, and retries it if that node is lost."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mixr.distributed.fleet import Fleet, Job, WorkerNode
from mixr.distributed.machine import ComputeDevice
from mixr.support.errors import Error, note
from mixr.support.workers import Message

MAX_ATTEMPTS = 3
JOBS_PER_CARD = 8
"""Each job has a GPU context, which takes some of the card's memory."""
WORKER_WAIT_SECONDS = 60
"""While no node can take the jobs that are left, the dispatcher waits this long for one."""
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _RunningJob:
    job: Job
    node: WorkerNode
    device: ComputeDevice
    exclusive: bool
    future: Any


def count_job_slots(node: WorkerNode, target: str, is_timed: bool) -> int:
    """Return how many jobs for one target a node can run at once."""
    devices = node.devices_for(target) or [node.machine.processor]
    if is_timed:
        per_device = 1
    elif devices[0].selector:
        per_device = JOBS_PER_CARD
    else:
        per_device = node.slots
    return min(node.slots, per_device * len(devices))


def dispatch(fleet: Fleet, jobs: Sequence[Job]) -> Iterator[tuple[Job, str, Message]]:
    """Yield each job as it ends, with the name of its node, and its reply or an `error`.

    A chip that no node has at the start is simulated by any. One that is lost later is not.
    """
    return _Dispatcher(fleet, jobs).run()


class _Dispatcher:
    def __init__(self, fleet: Fleet, jobs: Sequence[Job]):
        self.fleet, self.nodes = fleet, fleet.list_nodes()
        self.running: list[_RunningJob] = []
        self.attempts = Counter[Job]()
        self.jobs_started = Counter[str]()
        self.has_queued = False
        self.queues: dict[tuple[str, bool], deque[Job]] = {}
        """The key is a target, and whether the job must have its node to itself."""
        for job in jobs:
            self.queues.setdefault((job.target, False), deque()).append(job)
        wanted = {job.target for job in jobs}
        self.native_targets = {
            target for target in wanted if any(s.devices_for(target) for s in self.nodes)
        }

    def run(self) -> Iterator[tuple[Job, str, Message]]:
        last_active = time.monotonic()
        try:
            while self.running or any(self.queues.values()):
                self.nodes = self.fleet.list_nodes()
                yield from self._collect_finished()
                yield from self._start_waiting()
                if self.running:
                    last_active = time.monotonic()
                elif time.monotonic() - last_active > WORKER_WAIT_SECONDS:
                    left = " or ".join(sorted({key[0] for key, q in self.queues.items() if q}))
                    raise Error(f"no worker for {left} came within {WORKER_WAIT_SECONDS} s")
                time.sleep(POLL_SECONDS)
        except Error as error:
            waiting = (job for queue in self.queues.values() for job in queue)
            for job in (*(each.job for each in self.running), *waiting):
                yield job, "", {"error": f"it was not run, since {error.message}", "cause": error}

    def _collect_finished(self) -> Iterator[tuple[Job, str, Message]]:
        for each in list(self.running):
            job, is_lost = each.job, each.node not in self.nodes
            if is_lost:
                each.future.cancel()
                reply: Message = {"error": f"the worker {each.node.name} was lost", "died": True}
            elif each.future.done():
                reply = self.fleet.finish(job, each.future)
            else:
                continue
            self.running.remove(each)
            # The jobs beside it may have taken the memory that it needed.
            failed = reply.get("died") or reply.get("out_of_memory")
            if failed and self.attempts[job] < MAX_ATTEMPTS and (is_lost or not each.exclusive):
                if "error" in reply:
                    note(f"{job.options['file']} runs again, since {reply['error']}")
                self.queues.setdefault((job.target, not is_lost), deque()).appendleft(job)
            else:
                yield job, each.node.name, reply

    def _start_waiting(self) -> Iterator[tuple[Job, str, Message]]:
        for (_, exclusive), queue in sorted(self.queues.items(), key=lambda item: item[0][1]):
            while queue and (slot := self._find_slot(queue[0], exclusive)):
                job, (node, device) = queue.popleft(), slot
                self.attempts[job] += 1
                self.jobs_started[node.name] += 1
                if node.busy_slots >= node.slots and not self.has_queued:
                    self.has_queued = True
                    note("the workers are busy with others' work, so jobs wait their turn")
                try:
                    environment = self._make_environment(job, node, device)
                    future = self.fleet.start(job, node, environment, exclusive)
                except Error as error:
                    yield job, node.name, {"error": error.message, "location": error.location}
                else:
                    self.running.append(_RunningJob(job, node, device, exclusive, future))

    def _find_slot(self, job: Job, exclusive: bool) -> tuple[WorkerNode, ComputeDevice] | None:
        """Return the least busy device that may take a job, and its node.

        Behind another client's work it could wait for hours, so it queues there only if nothing else
        of ours is running.
        """
        on_node = Counter(each.node.name for each in self.running)
        on_device = Counter(each.device for each in self.running)
        on_host = Counter(each.device.host for each in self.running)
        reserved = {each.node.name for each in self.running if each.exclusive}
        free = []
        for node in self.nodes:
            processor, busy = node.machine.processor, on_node[node.name]
            if busy >= (1 if exclusive else node.slots) or node.name in reserved:
                continue
            if (load := (busy + node.busy_slots) / node.slots) >= 1 and self.running:
                continue
            is_native = job.target in self.native_targets
            devices = node.devices_for(job.target) if is_native else [processor]
            for device in devices:
                if job.is_timed:  # Compiling for a card disturbs a timing on the processor.
                    others = on_host[device.host] if device is processor else on_device[processor]
                    fits = not on_device[device] and not others
                else:
                    fits = device is processor or on_device[device] < JOBS_PER_CARD
                if fits:
                    rank = load, on_device[device], self.jobs_started[node.name]
                    free.append((rank, node, device))
        return min(free, key=lambda slot: slot[0])[1:] if free else None

    def _make_environment(
        self, job: Job, node: WorkerNode, device: ComputeDevice
    ) -> dict[str, str]:
        """Return the variables that give a job its share of the cores, and only its own GPU."""
        threads = max(1, node.machine.cores // count_job_slots(node, job.target, job.is_timed))
        environment = dict.fromkeys(["MIXR_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
        if device.selector:
            variable, value = device.selector
            environment[variable] = value
        return environment
