"""What `mixr tune` does with its files, and what it reports."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from mixr import records
from mixr.support.errors import Error
from mixr.targets import cores
from mixr.tools.cli.tasks import Task
from mixr.tuning.benchmark_pool import BenchmarkPool
from mixr.tuning.search import Tuner, TuningResult

MOST_JOBS = 8
"""By default. On a GPU each has a context, which takes some of the card's memory."""


def tuning_file() -> records.Records:
    if (path := records.default_path()) is None:
        raise Error("MIXR_TUNING or MIXR_CACHE is empty, so give --tuning FILE to keep the winners")
    (kept := records.Records(path)).create()
    return kept


def tune(task: Task, given: Namespace) -> Iterator[dict[str, Any]]:
    """An entry for each distinct kernel, as its search ends."""
    task.subject.require_memory(checked=True)
    with closing(
        BenchmarkPool(given.jobs or min(given.cores or cores(), MOST_JOBS), given.timeout)
    ) as bench:
        part, parts = given.share
        tuner = Tuner(tuning_file(), bench, given.candidates, ((part + task.number) % parts, parts))
        inputs = task.inputs(given)[0]
        yield from map(_entry, tuner.tune(task.program, task.subject.function, inputs, given.again))


def _entry(outcome: TuningResult) -> dict[str, Any]:
    piece, winner = outcome.kernel, outcome.winner
    return {
        "number": outcome.number,
        "kernel": piece.description,
        "launches": outcome.launches,
        "pinned": winner is None,
        "perf_config": winner.config if winner else str(piece.pin),
        "microseconds": winner and 1e6 * winner.seconds,
        "untuned_microseconds": winner and 1e6 * winner.untuned_seconds,
        "candidates": len(piece.candidates),
        "tried": len(outcome.trials),
        "tried_earlier": outcome.resumed,
        "failed": {trial.config: trial.fault for trial in outcome.trials if trial.fault},
    }


def lines(entry: dict[str, Any]) -> list[str]:
    head = entry["kernel"] + f" ({entry['launches']} launches)" * (entry["launches"] > 1)
    if entry["pinned"]:
        return [f"{head}: pinned to {entry['perf_config']}"]
    times = f"{entry['untuned_microseconds']:.1f} us untuned, {entry['microseconds']:.1f} us tuned"
    tried = f"{entry['tried']} of {entry['candidates']} tried"
    tried += f", {entry['tried_earlier']} of them earlier" * bool(entry["tried_earlier"])
    failures = [f"  dropped {config}: {fault}" for config, fault in entry["failed"].items()]
    return [f"{head}: {times} ({tried})", f"  {entry['perf_config']}", *failures]
