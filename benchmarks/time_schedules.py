"""Time the candidate schedules of many GEMMs, convolutions and attentions, for `fit_costs.py`.

    python benchmarks/time_schedules.py --seconds 540
    python benchmarks/time_schedules.py gemm-4096 "gemm m=512 n=768 k=3072 epilogue=bias+relu"

Candidates are compiled in parallel, and then timed one at a time as `mixr tune` does it: in another
process, with a timeout and a cold cache, and with a check of each result against the default
schedule's. Each time is appended to the file at once, and a later run goes on with further problems.
"""

import argparse
import itertools
import random
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from schedule_problems import find_main_kernel, list_problems, list_ranked_candidates, make_graph
from timings_file import TimingsWriter

from mixr import targets
from mixr.runtime.gpu import PLATFORMS, find_card, find_current_card, needs_simulation
from mixr.schedules.common.space import Candidate, PerfConfig
from mixr.support.errors import Error
from mixr.support.workers import Message, Worker
from mixr.tuning.benchmark_pool import BenchmarkCase, BenchmarkPool
from mixr.tuning.tunable_kernels import KernelSequence

FOLDER = Path(__file__).parent / "timings"
REPEATS = 5


def sample_candidates(ranked: Sequence[Candidate], count: int, seed: str) -> list[Candidate]:
    """Return the best by estimate, up to half of `count`, and a sample of the rest.

    The sample favours early ranks, among which the true best mostly is, but it can reach any.
    """
    best, rng = -(-count // 2), random.Random(seed)
    rest = sorted(range(best, len(ranked)), key=lambda rank: rng.expovariate(1 / (rank + 1)))
    return [*ranked[:best], *(ranked[rank] for rank in sorted(rest[: count - best]))]


class TimingRun:
    """This times problems until they or its seconds run out."""

    def __init__(self, target: targets.Target, writer: TimingsWriter, flags: argparse.Namespace):
        self.target, self.writer, self.flags = target, writer, flags
        self.deadline = time.monotonic() + flags.seconds
        self.timed = self.failed = 0

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def time_all(self, problems: Iterable[str]) -> None:
        waiting, jobs = iter(problems), self.flags.jobs
        with (
            tempfile.TemporaryDirectory(prefix="mixr-timings-") as scratch,
            closing(BenchmarkPool(jobs, self.flags.timeout, self.deadline)) as pool,
            ThreadPoolExecutor(jobs) as threads,
        ):
            while self.seconds_left > 0 and (batch := list(itertools.islice(waiting, jobs))):
                folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in batch]
                # All of these end before any candidate is timed, so that the card is quiet then.
                replies = list(threads.map(self._prepare, batch, folders))
                for problem, folder, reply in zip(batch, folders, replies):
                    if self.seconds_left <= 0:
                        return
                    if "error" in reply:
                        self._record_failure(problem, None, reply["error"])
                    else:
                        self._time_problem(problem, folder, reply["tolerances"], pool)
                    shutil.rmtree(folder)

    def _prepare(self, problem: str, folder: Path) -> Message:
        worker = Worker("schedule_worker")
        try:
            request = {"problem": problem, "target": self.target.name, "folder": str(folder)}
            # It must also start, draw the inputs and compile.
            seconds = min(3 * self.flags.timeout, max(0.01, self.seconds_left))
            return worker.request(request, seconds)
        finally:
            worker.stop()

    def _time_problem(
        self, problem: str, folder: Path, tolerances: list[Message], pool: BenchmarkPool
    ) -> None:
        kernel = find_main_kernel(KernelSequence(make_graph(problem), self.target))
        chosen = sample_candidates(list_ranked_candidates(kernel), self.flags.candidates, problem)
        if not chosen:
            self._record_failure(problem, None, "no cost model ranks its schedules")
            return
        configs = [PerfConfig(self.target.name, kernel.op.kind, each.knobs) for each in chosen]
        case, times = BenchmarkCase(kernel, folder, tolerances), []
        for config, trial in zip(configs, pool.run_trials(case, list(map(str, configs)), REPEATS)):
            if trial.seconds and not trial.fault:
                self.writer.add_time(problem, config.knobs, trial.seconds * 1e6)
                self.timed += 1
                times.append(trial.seconds * 1e6)
            elif self.seconds_left > 0:  # Otherwise the end of the run may have stopped it.
                self._record_failure(problem, config, trial.fault or "it took no time")
            if self.seconds_left <= 0:
                break
        if times:
            print(
                f"{problem}: {len(times)} timed, {min(times):.1f} to {max(times):.1f} us",
                flush=True,
            )

    def _record_failure(self, problem: str, config: PerfConfig | None, cause: str) -> None:
        self.writer.add_failure(problem, config.knobs if config else {}, cause)
        self.failed += 1
        print(f"{problem}: {config or 'all of it'} failed: {cause}", file=sys.stderr, flush=True)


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
    add("--timeout", type=float, default=20, help="to compile or to time one kernel (default 20)")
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
    run.time_all(
        name for name in given or list_problems(flags.seed) if name not in writer.earlier.rows
    )
    print(f"{run.timed} schedules were timed, and {run.failed} failed. They are in {writer.path}.")
    return 1 if run.failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
