"""Fit the coefficients of the GPU cost models to a file that `time_schedules.py` wrote.

    python benchmarks/fit_costs.py benchmarks/timings/FILE.tsv           # report only
    python benchmarks/fit_costs.py benchmarks/timings/FILE.tsv --write   # and store the new ones

A quarter of the problems are held out of a first fit, and the stored and the new coefficients are
judged on those. The error is that of the predicted times. The regret is how much slower the schedule
that the model would choose is than the fastest one that was timed. What is written is a second fit,
to all the problems. This needs no card.
"""

import argparse
import statistics
import sys
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from least_squares import Fit, Problems, Sample, fit_costs
from schedule_problems import find_main_kernel, list_ranked_candidates, make_graph
from timings_file import Timings, read_timings

from mixr import targets
from mixr.schedules.common.space import PerfConfig
from mixr.support.errors import Error
from mixr.targets.costs import CostModel, save_costs
from mixr.tuning.tunable_kernels import KernelSequence

HELD_OUT = 4
"""One problem in so many is held out. A model needs at least this many."""
PRIOR = 0.1


def load_samples(timings: Timings) -> dict[CostModel, dict[str, list[Sample]]]:
    """Match each row with its schedule. Return the samples by their stored model and their problem."""
    gpu = targets.get_target(timings.target)
    if not isinstance(gpu, targets.Gpu):
        raise Error(f"these timings are of {gpu.name}, and only the cost models of GPUs are data")
    models: dict[CostModel, dict[str, list[Sample]]] = {}
    failed = unmatched = 0
    for problem, rows in timings.rows.items():
        timed = [(knobs, microseconds) for knobs, microseconds in rows if microseconds]
        failed += len(rows) - len(timed)
        if not timed:
            continue
        kernel = find_main_kernel(KernelSequence(make_graph(problem), gpu))
        estimates = {frozenset(x.knobs.items()): x.estimate for x in list_ranked_candidates(kernel)}
        for knobs, microseconds in timed:
            current = PerfConfig(gpu.name, kernel.op.kind, knobs).upgrade().knobs
            if estimate := estimates.get(frozenset(current.items())):
                sample = Sample(estimate.compute, microseconds * gpu.megahertz, estimate.tier)
                models.setdefault(estimate.costs, {}).setdefault(problem, []).append(sample)
            else:
                unmatched += 1
    if failed or unmatched:
        print(
            f"Left out: {failed} rows that failed, and {unmatched} whose schedules no longer exist."
        )
    return models


@dataclass(frozen=True)
class Score:
    """Each figure is a fraction, so 0.05 is 5%."""

    median_error: float
    mean_regret: float
    worst_regret: float


def score_fit(fit: Fit, problems: Problems) -> Score:
    errors, slowdowns = [], []
    for samples in problems:
        errors += [abs(fit.predict(sample) / sample.cycles - 1) for sample in samples]
        chosen = min(samples, key=lambda sample: (sample.tier, sample.estimate(fit.costs)))
        slowdowns.append(chosen.cycles / min(sample.cycles for sample in samples))
    mean_slowdown = statistics.geometric_mean(slowdowns)
    return Score(statistics.median(errors), mean_slowdown - 1, max(slowdowns) - 1)


def validate(stored: CostModel, by_name: dict[str, list[Sample]], prior: float) -> dict[str, Score]:
    """Score the stored coefficients and new ones on problems that neither fit here has seen."""
    names = sorted(by_name, key=lambda name: zlib.crc32(name.encode()))
    held_out = [by_name[name] for name in names[: len(names) // HELD_OUT]]
    training = [by_name[name] for name in names[len(held_out) :]]
    return {
        "stored": score_fit(fit_costs(stored, training, prior, keep_coefficients=True), held_out),
        "new": score_fit(fit_costs(stored, training, prior), held_out),
    }


def round_costs(costs: CostModel) -> CostModel:
    return replace(costs, **{name: float(f"{x:.3g}") for name, x in asdict(costs).items()})


def print_report(stored: CostModel, new: CostModel, scores: dict[str, Score]) -> None:
    print("\n| Held out | Median error | Mean regret | Worst regret |\n|---|--:|--:|--:|")
    for label, score in scores.items():
        print(f"| {label} | {' | '.join(f'{x:.1%}' for x in asdict(score).values())} |")
    print("\n| Coefficient | Stored | New |\n|---|--:|--:|")
    for name, value in asdict(stored).items():
        print(f"| {name} | {value:g} | {getattr(new, name):g} |")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("timings", type=Path)
    add("--write", action="store_true", help="store the result in mixr/targets/costs/TARGET.json")
    add("--model", help="only this one, such as hopper_gemm")
    add("--prior", type=float, default=PRIOR, help=f"the pull toward the stored values ({PRIOR})")
    flags = parser.parse_args(arguments)
    if not 0 < flags.prior < 1e6:
        parser.error("--prior must be a positive number")

    timings, fitted = read_timings(flags.timings), 0
    for stored, by_name in load_samples(timings).items():
        if flags.model not in (None, stored.NAME):
            continue
        size = f"{sum(map(len, by_name.values()))} schedules of {len(by_name)} problems"
        print(f"\n{stored.NAME}: {size} on {timings.card}")
        if len(by_name) < HELD_OUT:
            print(f"It was not fitted, since that takes at least {HELD_OUT} problems.")
            continue
        new = round_costs(fit_costs(stored, list(by_name.values()), flags.prior).costs)
        print_report(stored, new, validate(stored, by_name, flags.prior))
        fitted += 1
        if flags.write:
            source = f"A fit by benchmarks/fit_costs.py to {size} on {timings.card}"
            path = save_costs(new, timings.target, f"{source}, in {flags.timings.name}.")
            print(f"\nThey are now in {path}.")
    if not fitted:
        wanted = flags.model or "any cost model"
        raise Error(f"it has too few timings to fit {wanted}", str(flags.timings))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
