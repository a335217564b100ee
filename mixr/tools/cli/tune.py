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
    """Yield an entry for each distinct kernel, as its search ends. A range is tuned at a few sizes."""
    tasks = task.sample_ranges()
    for each in tasks:
        each.subject.require_memory(checked=True)
    jobs = given.jobs or min(given.cores or count_cores(), DEFAULT_MAX_JOBS)
    with closing(BenchmarkPool(jobs, given.timeout)) as pool:
        part, parts = given.share
        tuner = Tuner(
            open_tuning_file(), pool, given.candidates, ((part + task.number) % parts, parts)
        )
        planned = [each.subject.sizes for each in tasks]
        for each in tasks:
            subject, inputs = each.subject, each.make_inputs(given)[0]
            named = {"sizes": subject.origin.name_sizes(subject.sizes)} if subject.origin else {}
            for result in tuner.tune(subject, inputs, given.again, planned):
                yield _make_entry(result) | named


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
