"""The workers of a Dask scheduler as a fleet.

Dask carries each job to the worker that `dispatch` chose, and knows which workers are alive. The
job runs in a process of that worker's, so a faulted card or an abort costs the cluster nothing.
"""

import logging
import threading
import time
import uuid
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import mixr
from mixr.distributed import bundles
from mixr.distributed.fleet import Fleet, Job, WorkerNode
from mixr.distributed.machine import MachineInfo, ProcessPool, probe_machine
from mixr.support.errors import Error, describe_os_error, note
from mixr.support.workers import Message

CONNECT_SECONDS = 10
FETCH_SECONDS = 120
LOOK_SECONDS = 0.5
"""Between two looks at the list of workers."""

_runs: dict[str, ProcessPool] = {}
"""On a worker: the processes of each command that is using it."""


def _run(
    run: str,
    key: str,
    module: str,
    parcel: bundles.Parcel,
    environment: Mapping[str, str],
    afresh: bool,
) -> Message:
    from distributed import get_worker

    processes = _runs.setdefault(run, ProcessPool(module))
    task, ended = get_worker().state.tasks[key], threading.Event()

    def watch() -> None:
        """Dask cancels the tasks of a client that is gone, but lets their threads run on."""
        while not ended.wait(LOOK_SECONDS):
            if task.state == "cancelled":
                return _end(run)

    threading.Thread(target=watch, daemon=True).start()
    try:
        if afresh:
            processes.rest()
        return bundles.opened(parcel, processes, environment)
    finally:
        ended.set()


def _end(run: str) -> None:
    if processes := _runs.pop(run, None):
        processes.close()


class Cluster(Fleet):
    def __init__(self, module: str, slots: int | None, address: str):
        """`slots` bounds each worker's jobs at once. Its threads do too."""
        try:
            import distributed
        except ImportError:
            raise Error(
                "--scheduler needs Dask: install mixr with its extra, as '.[fleet]'"
            ) from None
        # Dask logs and warns of what is reported here in one line.
        logging.disable(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="distributed")
        self.module, self.slots, self.address, self.run = module, slots, address, uuid.uuid4().hex
        self._known: dict[str, WorkerNode | None] = {}
        self._sites, self._looked = list[WorkerNode](), -LOOK_SECONDS
        try:
            self.client: Any = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except Exception as fault:
            raise Error(f"cannot reach the scheduler {address}: {_brief(fault)}") from None

    def list_nodes(self) -> list[WorkerNode]:
        if time.monotonic() - self._looked > LOOK_SECONDS:
            try:
                threads, tasks = self.client.nthreads(), self.client.processing()
            except Exception as fault:
                raise Error(f"the scheduler {self.address} was lost") from fault
            if new := sorted(threads.keys() - self._known.keys()):
                found = self._surveys(new)
                self._known |= {
                    name: self._site_of(name, found.get(name), threads[name]) for name in new
                }
            self._known = {name: self._known[name] for name in sorted(threads)}
            self._sites, self._looked = [], time.monotonic()
            for site in filter(None, self._known.values()):
                others = sum(self.run not in str(key) for key in tasks.get(site.name, ()))
                spare = threads[site.name] - site.slots
                self._sites.append(replace(site, lent=max(0, others - spare)))
        return self._sites

    def _surveys(self, names: list[str]) -> dict[str, object]:
        """A worker that cannot answer has its exception in the place of its machine."""
        try:
            return self.client.run(
                probe_machine, workers=names, on_error="return", callback_timeout=FETCH_SECONDS
            )
        except Exception as fault:
            return dict.fromkeys(names, fault)

    def _site_of(self, name: str, machine: object, threads: int) -> WorkerNode | None:
        if not isinstance(machine, MachineInfo):
            note(f"the worker {name} is not used, since it cannot run mixr: {_brief(machine)}")
        elif machine.version != mixr.__version__:
            note(
                f"the worker {name} is not used: it has mixr {machine.version}, not {mixr.__version__}"
            )
        else:
            return WorkerNode(name, machine, min(threads, self.slots or threads))
        return None

    def start(
        self, job: Job, site: WorkerNode, environment: Mapping[str, str], afresh: bool
    ) -> Any:
        key = f"mixr-{self.run}-{uuid.uuid4().hex}"
        # A partial is one thing to Dask, which would otherwise search the parcel for its futures.
        task = partial(_run, self.run, key, self.module, bundles.packed(job), environment, afresh)
        try:
            return self.client.submit(task, key=key, workers=[site.name])
        except Exception as fault:
            raise Error(f"the scheduler {self.address} was lost") from fault

    def finish(self, job: Job, future: Any) -> Message:
        try:
            reply = future.result(FETCH_SECONDS)
        except Exception as fault:
            if self.client.status != "running":
                raise Error(f"the scheduler {self.address} was lost") from None
            return {"error": f"its worker failed: {_brief(fault)}", "died": True}
        finally:
            future.release()
        return bundles.delivered(job, reply)

    def close(self) -> None:
        with suppress(Exception):
            self.client.run(_end, self.run, on_error="ignore", callback_timeout=CONNECT_SECONDS)
        with suppress(Exception):
            self.client.close(CONNECT_SECONDS)


def _brief(fault: object) -> str:
    text = describe_os_error(fault) if isinstance(fault, Exception) else str(fault)
    return " ".join(text.split())[:200] or type(fault).__name__
