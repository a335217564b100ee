"""Time the candidate schedules of many GEMMs, convolutions and attentions, for `fit_costs.py`.

    python benchmarks/time_schedules.py --seconds 540
    python benchmarks/time_schedules.py gemm-4096 "gemm m=512 n=768 k=3072 epilogue=bias+relu"

Each problem is compiled in a worker process. The workers take turns at the card, where each candidate
is timed with a cold cache and a timeout, and checked against the default schedule. A problem's times
are appended to the file at once, and a later run goes on with further problems.
"""

import argparse
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from schedule_problems import list_problems, make_graph
from timings_file import TimingsWriter

from mixr import targets
from mixr.runtime.gpu import PLATFORMS, find_card, find_current_card, needs_simulation
from mixr.support.errors import Error
from mixr.support.workers import Message, Worker

FOLDER = Path(__file__).parent / "timings"
WORKER = "schedule_worker"


class TimingRun:
    """This times problems until they or its seconds run out."""

    def __init__(self, target: targets.Target, writer: TimingsWriter, flags: argparse.Namespace):
        self.target, self.writer, self.flags = target, writer, flags
        self.deadline = time.monotonic() + flags.seconds
        self.timed = self.failed = 0
        self._lock = threading.Lock()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def time_all(self, problems: Iterable[str]) -> None:
        self._waiting, jobs = iter(problems), self.flags.jobs
        with tempfile.NamedTemporaryFile() as turns, ThreadPoolExecutor(jobs) as threads:
            list(threads.map(self._feed_worker, [turns.name] * jobs))

    def _take_problem(self) -> str | None:
        with self._lock:
            return next(self._waiting, None) if self.seconds_left > 0 else None

    def _feed_worker(self, turns: str) -> None:
        flags, worker = self.flags, None
        settings = {"candidates": flags.candidates, "lock": turns, "timeout": flags.timeout}
        try:
            while problem := self._take_problem():
                worker = worker or Worker(WORKER, {"MIXR_CACHE": ""})
                request = {"problem": problem, "target": self.target.name, **settings}
                reply = worker.request(request, max(0.01, self.seconds_left))
                if "error" in reply:  # After a fault, a GPU's context is of no more use.
                    worker.stop()
                    worker = None
                if "rows" in reply or self.seconds_left > 0:  # Or else the run's end stopped it.
                    self._record(problem, reply)
        finally:
            if worker:
                worker.stop()

    def _record(self, problem: str, reply: Message) -> None:
        cause = reply.get("error", "no cost model ranks its schedules")
        with self._lock:
            for knobs, result in reply.get("rows") or [({}, cause)]:
                if isinstance(result, str):
                    self.writer.add_failure(problem, knobs, result)
                    self.failed += 1
                    print(f"{problem}: {knobs or 'all of it'} failed: {result}", file=sys.stderr)
                else:
                    self.writer.add_time(problem, knobs, result)
                    self.timed += 1


def skip_repeats(problems: Iterable[str], done: Iterable[str]) -> Iterator[str]:
    seen = set(done)
    for name in problems:
        if name not in seen:
            seen.add(name)
            yield name


def find_target_and_card(name: str | None) -> tuple[targets.Target, str]:
    """Return the target of this name, or else that of the card that is here, and the card's name."""
    if name is None:
        cards = filter(None, map(find_current_card, PLATFORMS))
        name = next((target for card in cards for target in card.targets), None)
        if name is None:
            raise Error("there is no GPU here to time schedules on")
    target = targets.get_target(name)
    if needs_simulation(target):
        raise Error(f"there is no {target.name} here to time schedules on")
    card = find_card(target)
    return target, card.name if card else targets.host_machine().model


def parse_flags(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("problems", nargs="*", help="names as in schedule_problems.py (default: its seeded set)")
    add("--target", help="default: that of the card")
    add("--output", type=Path, help="default: benchmarks/timings/TARGET-CARD.tsv")
    add("--seconds", type=float, default=540, help="to run for, once started (default 540)")
    add("--timeout", type=float, default=20, help="to time one kernel (default 20)")
    add("--candidates", type=int, default=16, help="for each problem (default 16)")
    add("--jobs", type=int, default=min(16, targets.count_cores()), help="compilers at once")
    add("--seed", type=int, default=0, help="of the random problems")
    flags = parser.parse_args(arguments)
    for name in "seconds", "timeout", "candidates", "jobs":
        if not getattr(flags, name) > 0:
            parser.error(f"--{name} must be positive")
    return flags


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parse_flags(arguments)
    given = [" ".join(name.split()) for name in flags.problems]
    for name in given:
        make_graph(name)  # A misspelt name is refused before anything runs.
    target, card = find_target_and_card(flags.target)
    stem = re.sub(r"\W+", "-", f"{target.name} {card}".lower())
    writer = TimingsWriter(flags.output or FOLDER / f"{stem}.tsv", target.name, card)

    run = TimingRun(target, writer, flags)
    run.time_all(skip_repeats(given or list_problems(flags.seed), writer.earlier.rows))
    print(f"{run.timed} schedules were timed, and {run.failed} failed. They are in {writer.path}.")
    return 1 if run.failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
