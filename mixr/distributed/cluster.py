"""A `Cluster` is the fleet that the workers of a Dask scheduler form.

Dask carries each job to the worker that `dispatch` chose, and knows which workers are alive. The
job runs in a subprocess of that worker, so a faulted GPU or an abort costs the cluster nothing.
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
REFRESH_SECONDS = 0.5
"""The list of workers is fetched at most this often."""

_pools: dict[str, ProcessPool] = {}
"""On a worker, this holds the processes of each command that is using it, by the run's id."""


def _run_on_worker(
    run: str,
    key: str,
    module: str,
    bundle: bundles.JobBundle,
    environment: Mapping[str, str],
    exclusive: bool,
) -> Message:
    """Run one job. This is the Dask task, so it runs in a thread of the worker."""
    from distributed import get_worker

    processes = _pools.setdefault(run, ProcessPool(module))
    task, ended = get_worker().state.tasks[key], threading.Event()

    def watch() -> None:
        """Stop the job if its client goes. Dask cancels the task, but lets its thread run on."""
        while not ended.wait(REFRESH_SECONDS):
            if task.state == "cancelled":
                return _close_pool(run)

    threading.Thread(target=watch, daemon=True).start()
    try:
        if exclusive:
            processes.stop_idle()
        return bundles.run_bundle(bundle, processes, environment)
    finally:
        ended.set()


def _close_pool(run: str) -> None:
    if processes := _pools.pop(run, None):
        processes.close()


class Cluster(Fleet):
    """A cluster sends each job, with its files, to one of a Dask scheduler's workers."""

    def __init__(self, module: str, slots: int | None, address: str):
        """Connect to the scheduler. A worker runs at most `slots` jobs at once, and one a thread."""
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
        self._probed: dict[str, WorkerNode | None] = {}
        self._nodes, self._refreshed_at = list[WorkerNode](), -REFRESH_SECONDS
        try:
            self.client: Any = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except Exception as error:
            raise Error(f"cannot reach the scheduler {address}: {_abbreviate(error)}") from None

    def list_nodes(self) -> list[WorkerNode]:
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            try:
                threads, tasks = self.client.nthreads(), self.client.processing()
            except Exception as error:
                raise Error(f"the scheduler {self.address} was lost") from error
            if new := sorted(threads.keys() - self._probed.keys()):
                found = self._probe_workers(new)
                self._probed |= {
                    name: self._make_node(name, found.get(name), threads[name]) for name in new
                }
            self._probed = {name: self._probed[name] for name in sorted(threads)}
            self._nodes, self._refreshed_at = [], time.monotonic()
            for node in filter(None, self._probed.values()):
                foreign_tasks = sum(self.run not in str(key) for key in tasks.get(node.name, ()))
                spare = threads[node.name] - node.slots
                self._nodes.append(replace(node, busy_slots=max(0, foreign_tasks - spare)))
        return self._nodes

    def _probe_workers(self, names: list[str]) -> dict[str, object]:
        """Return each worker's MachineInfo, or the exception of one that cannot answer."""
        try:
            return self.client.run(
                probe_machine, workers=names, on_error="return", callback_timeout=FETCH_SECONDS
            )
        except Exception as error:
            return dict.fromkeys(names, error)

    def _make_node(self, name: str, machine: object, threads: int) -> WorkerNode | None:
        """Return the node for a worker. If it has no mixr of this version, say so and return None."""
        if not isinstance(machine, MachineInfo):
            note(f"the worker {name} is not used, since it cannot run mixr: {_abbreviate(machine)}")
        elif machine.version != mixr.__version__:
            note(
                f"the worker {name} is not used: it has mixr {machine.version}, not {mixr.__version__}"
            )
        else:
            return WorkerNode(name, machine, min(threads, self.slots or threads))
        return None

    def start(
        self, job: Job, node: WorkerNode, environment: Mapping[str, str], exclusive: bool
    ) -> Any:
        key = f"mixr-{self.run}-{uuid.uuid4().hex}"
        # A partial is one thing to Dask, which would otherwise search the bundle for its futures.
        task = partial(
            _run_on_worker,
            self.run,
            key,
            self.module,
            bundles.pack_job(job),
            environment,
            exclusive,
        )
        try:
            return self.client.submit(task, key=key, workers=[node.name])
        except Exception as error:
            raise Error(f"the scheduler {self.address} was lost") from error

    def finish(self, job: Job, future: Any) -> Message:
        try:
            reply = future.result(FETCH_SECONDS)
        except Exception as error:
            if self.client.status != "running":
                raise Error(f"the scheduler {self.address} was lost") from None
            return {"error": f"its worker failed: {_abbreviate(error)}", "died": True}
        finally:
            future.release()
        return bundles.collect_results(job, reply)

    def close(self) -> None:
        with suppress(Exception):
            self.client.run(
                _close_pool, self.run, on_error="ignore", callback_timeout=CONNECT_SECONDS
            )
        with suppress(Exception):
            self.client.close(CONNECT_SECONDS)


def _abbreviate(error: object) -> str:
    text = describe_os_error(error) if isinstance(error, Exception) else str(error)
    return " ".join(text.split())[:200] or type(error).__name__
