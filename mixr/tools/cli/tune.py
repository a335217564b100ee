"""`mixr tune` searches the schedules of each kernel, and reports the winners."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from mixr import records
from mixr.support.errors import Error
from mixr.targets import count_cores
from mixr.tools.cli.tasks import Task
from mixr.tuning.benchmark_pool import BenchmarkPool
from mixr.tuning.search import Tuner, TuningResult

DEFAULT_MAX_JOBS = 8
"""On a GPU each job has a context, which takes some of the card's memory."""


def open_tuning_file() -> records.Records:
    if (path := records.default_path()) is None:
        raise Error("MIXR_TUNING or MIXR_CACHE is empty, so give --tuning FILE to keep the winners")
    (kept := records.Records(path)).create()
    return kept


def tune(task: Task, given: Namespace) -> Iterator[dict[str, Any]]:
    """Yield an entry for each distinct kernel, as its search ends."""
    task.subject.require_memory(checked=True)
    jobs = given.jobs or min(given.cores or count_cores(), DEFAULT_MAX_JOBS)
    with closing(BenchmarkPool(jobs, given.timeout)) as pool:
        part, parts = given.share
        tuner = Tuner(
            open_tuning_file(), pool, given.candidates, ((part + task.number) % parts, parts)
        )
        inputs = task.make_inputs(given)[0]
        yield from map(
            _make_entry, tuner.tune(task.program, task.subject.function, inputs, given.again)
        )


def _make_entry(result: TuningResult) -> dict[str, Any]:
    kernel, winner = result.kernel, result.winner
    return {
        "number": result.number,
        "kernel": kernel.description,
        "launches": result.launches,
        "pinned": winner is None,
        "perf_config": winner.config if winner else str(kernel.pin),
        "microseconds": 1e6 * winner.seconds if winner else None,
        "untuned_microseconds": 1e6 * winner.untuned_seconds if winner else None,
        "candidates": len(kernel.candidates),
        "tried": len(result.trials),
        "tried_earlier": result.resumed,
        "failed": {trial.config: trial.fault for trial in result.trials if trial.fault},
    }


def format_lines(entry: dict[str, Any]) -> list[str]:
    head = entry["kernel"]
    if entry["launches"] > 1:
        head += f" ({entry['launches']} launches)"
    if entry["pinned"]:
        return [f"{head}: pinned to {entry['perf_config']}"]
    times = f"{entry['untuned_microseconds']:.1f} us untuned, {entry['microseconds']:.1f} us tuned"
    tried = f"{entry['tried']} of {entry['candidates']} tried"
    if entry["tried_earlier"]:
        tried += f", {entry['tried_earlier']} of them earlier"
    failures = [f"  dropped {config}: {reason}" for config, reason in entry["failed"].items()]
    return [f"{head}: {times} ({tried})", f"  {entry['perf_config']}", *failures]
