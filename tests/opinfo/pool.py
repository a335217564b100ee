"""Share the samples among worker processes. One that crashes or hangs costs only its sample.

Each worker imports PyTorch itself, since OpInfo's import starts CUDA, which a fork does not survive.
"""

import gc
import logging
import math
import multiprocessing
import os
import random
import time
from collections import deque
from functools import cache
from multiprocessing.connection import wait
from typing import NamedTuple

from opinfo.outcomes import CRASHED, Outcome

ROUNDS = 8
"""With a time limit, each round takes a part of every op's samples, so what is done is a fair share."""
PATIENCE = 300
"""A worker that says nothing for so many seconds is taken to hang."""


class Task(NamedTuple):
    op: str
    ranks: tuple[float, float]
    numbers: tuple[int, ...] | None = None
    """If these are given, the task has just those samples."""


def _serve(connection, settings, patterns):
    """Send the names of the ops. Then send the samples of each task, and their outcomes batch by batch."""
    os.environ.setdefault("MIXR_CACHE", "")
    import torch

    from opinfo import check, samples

    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    rank_samples = cache(samples.rank_samples)
    connection.send(samples.list_ops(settings, patterns))
    gc.freeze()
    while task := connection.recv():
        ranked, (low, high) = rank_samples(task.op, settings), task.ranks
        chosen = [
            sample
            for rank, sample in ranked
            if (sample.number in task.numbers if task.numbers else low <= rank < high)
        ]
        for first in range(0, len(chosen), settings.batch):
            connection.send(tuple(sample.number for sample in chosen[first:]))
            connection.send(check.check_samples(chosen[first : first + settings.batch], settings))
        connection.send(None)


class _Worker:
    def __init__(self, settings, patterns):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings, patterns))
        self.process.start()
        theirs.close()
        self.task, self.numbers, self.heard = None, (), time.monotonic()

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def _plan_tasks(ops, seed, rounds):
    ops = random.Random(seed).sample(ops, len(ops))
    return deque(Task(op, (i / rounds, (i + 1) / rounds)) for i in range(rounds) for op in ops)


def _recover(worker, tasks, batch):
    """Queue again what a lost worker had left. Return the outcome of its sample, if it had only one."""
    task, running, rest = worker.task, worker.numbers[:batch], worker.numbers[batch:]
    if task is None:
        raise SystemExit("a worker could not start")
    if rest:
        tasks.appendleft(task._replace(numbers=rest))
    if len(running) > 1:
        tasks.extendleft(task._replace(numbers=(number,)) for number in running)
        return []
    reason = f"its process hung or ended, with the code {worker.process.exitcode}"
    return [Outcome(task.op, running[0] if running else -1, CRASHED, reason)]


def run_suite(settings, patterns, jobs, seconds):
    """Yield outcomes until all samples have one, or the time is over."""
    deadline, tasks = time.monotonic() + seconds, None
    rounds = ROUNDS if settings.share and seconds < math.inf else 1
    workers = [_Worker(settings, patterns) for _ in range(jobs)]
    try:
        while workers and time.monotonic() < deadline:
            ready = wait([worker.connection for worker in workers], timeout=1)
            for worker in list(workers):
                if worker.connection not in ready:
                    if time.monotonic() - worker.heard > PATIENCE:
                        worker.process.kill()
                    continue
                try:
                    message, worker.heard = worker.connection.recv(), time.monotonic()
                except (EOFError, OSError):
                    worker.stop()
                    yield from _recover(worker, tasks, settings.batch)
                    workers[workers.index(worker)] = _Worker(settings, patterns)
                    continue
                if isinstance(message, tuple):
                    worker.numbers = message
                elif message and worker.task:
                    yield from message
                else:
                    tasks = _plan_tasks(message, settings.seed, rounds) if tasks is None else tasks
                    worker.task, worker.numbers = tasks.popleft() if tasks else None, ()
                    worker.connection.send(worker.task)
                    if not worker.task:
                        workers.remove(worker)
                        worker.stop()
    finally:
        for worker in workers:
            worker.stop()
