"""Give each job to a site that has its chip, and again to another if that one is lost."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mixr.distributed.fleet import Fleet, Job, WorkerNode
from mixr.distributed.machine import ComputeDevice
from mixr.support.errors import Error, note
from mixr.support.workers import Message

ATTEMPTS = 3
JOBS_PER_CARD = 8
"""Each has a context, which takes some of the card's memory."""
WORKER_WAIT_SECONDS = 60
"""For a worker to come, while none can take the jobs that are left."""
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Running:
    job: Job
    site: WorkerNode
    unit: ComputeDevice
    alone: bool
    future: Any


def count_job_slots(site: WorkerNode, target: str, times: bool) -> int:
    """How many jobs for one target it can have at once."""
    units = site.devices_for(target) or [site.machine.processor]
    each = 1 if times else JOBS_PER_CARD if units[0].selector else site.slots
    return min(site.slots, each * len(units))


def dispatch(fleet: Fleet, jobs: Sequence[Job]) -> Iterator[tuple[Job, str, Message]]:
    """Each job once, as it ends, with the name of its site and its reply or an `error`.

    A chip that no site has at the start is simulated by any. One that is lost later is not.
    """
    return _Dispatch(fleet, jobs).run()


class _Dispatch:
    def __init__(self, fleet: Fleet, jobs: Sequence[Job]):
        self.fleet, self.sites, self.running = fleet, fleet.list_nodes(), list[_Running]()
        self.attempts, self.taken = Counter[Job](), Counter[str]()
        self.has_queued = False
        self.queues: dict[tuple[str, bool], deque[Job]] = {}
        """By target, and by whether the job must have its site to itself."""
        for job in jobs:
            self.queues.setdefault((job.target, False), deque()).append(job)
        wanted = {job.target for job in jobs}
        self.real = {target for target in wanted if any(s.devices_for(target) for s in self.sites)}

    def run(self) -> Iterator[tuple[Job, str, Message]]:
        active = time.monotonic()
        try:
            while self.running or any(self.queues.values()):
                self.sites = self.fleet.list_nodes()
                yield from self._collect()
                yield from self._start()
                if self.running:
                    active = time.monotonic()
                elif time.monotonic() - active > WORKER_WAIT_SECONDS:
                    left = " or ".join(sorted({key[0] for key, q in self.queues.items() if q}))
                    raise Error(f"no worker for {left} came within {WORKER_WAIT_SECONDS} s")
                time.sleep(POLL_SECONDS)
        except Error as fault:
            waiting = (job for queue in self.queues.values() for job in queue)
            for job in (*(each.job for each in self.running), *waiting):
                yield job, "", {"error": f"it was not run, since {fault.message}", "cause": fault}

    def _collect(self) -> Iterator[tuple[Job, str, Message]]:
        for each in list(self.running):
            job, is_lost = each.job, each.site not in self.sites
            if is_lost:
                each.future.cancel()
                reply: Message = {"error": f"the worker {each.site.name} was lost", "died": True}
            elif each.future.done():
                reply = self.fleet.finish(job, each.future)
            else:
                continue
            self.running.remove(each)
            # The jobs beside it may have taken the memory that it needed.
            failed = reply.get("died") or reply.get("out_of_memory")
            if failed and self.attempts[job] < ATTEMPTS and (is_lost or not each.alone):
                if "error" in reply:
                    note(f"{job.options['file']} runs again, since {reply['error']}")
                self.queues.setdefault((job.target, not is_lost), deque()).appendleft(job)
            else:
                yield job, each.site.name, reply

    def _start(self) -> Iterator[tuple[Job, str, Message]]:
        for (_, alone), queue in sorted(self.queues.items(), key=lambda item: item[0][1]):
            while queue and (seat := self._seat(queue[0], alone)):
                job, (site, unit) = queue.popleft(), seat
                self.attempts[job] += 1
                self.taken[site.name] += 1
                if site.busy_slots >= site.slots and not self.has_queued:
                    self.has_queued = True
                    note("the workers are busy with others' work, so jobs wait their turn")
                try:
                    future = self.fleet.start(job, site, self._environment(job, *seat), alone)
                except Error as fault:
                    yield job, site.name, {"error": fault.message, "location": fault.location}
                else:
                    self.running.append(_Running(job, site, unit, alone, future))

    def _seat(self, job: Job, alone: bool) -> tuple[WorkerNode, ComputeDevice] | None:
        """The least busy unit that may take it.

        Behind others' work it could wait for hours, so it queues there only if nothing else runs.
        """
        on_site = Counter(each.site.name for each in self.running)
        on_unit = Counter(each.unit for each in self.running)
        on_host = Counter(each.unit.host for each in self.running)
        reserved = {each.site.name for each in self.running if each.alone}
        free = []
        for site in self.sites:
            processor, busy = site.machine.processor, on_site[site.name]
            if busy >= (1 if alone else site.slots) or site.name in reserved:
                continue
            if (load := (busy + site.busy_slots) / site.slots) >= 1 and self.running:
                continue
            for unit in site.devices_for(job.target) if job.target in self.real else [processor]:
                if job.is_timed:  # Compiling for a card disturbs a timing on the processor.
                    others = on_host[unit.host] if unit is processor else on_unit[processor]
                    fits = not on_unit[unit] and not others
                else:
                    fits = unit is processor or on_unit[unit] < JOBS_PER_CARD
                if fits:
                    free.append(((load, on_unit[unit], self.taken[site.name]), site, unit))
        return min(free, key=lambda seat: seat[0])[1:] if free else None

    def _environment(self, job: Job, site: WorkerNode, unit: ComputeDevice) -> dict[str, str]:
        threads = str(max(1, site.machine.cores // count_job_slots(site, job.target, job.is_timed)))
        found = dict.fromkeys(["MIXR_THREADS", "OPENBLAS_NUM_THREADS"], threads)
        return found | dict([unit.selector] if unit.selector else [])
