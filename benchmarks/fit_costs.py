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
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from least_squares import Fit, Problems, Sample, fit_costs
from schedule_problems import find_main_kernel, list_ranked_candidates, make_graph
from timings_file import Timings, read_timings

from mixr import targets
from mixr.schedules.common.space import Knobs, PerfConfig
from mixr.support.errors import Error
from mixr.targets.costs import CostModel, save_costs
from mixr.tuning.tunable_kernels import KernelSequence

HELD_OUT = 4
"""One problem in so many is held out. A model needs at least this many."""
PRIOR = 0.3


def load_samples(timings: Timings) -> dict[str, list[Sample]]:
    """Match each row with its schedule, and return the samples of each problem."""
    gpu = targets.get_target(timings.target)
    if not isinstance(gpu, targets.Gpu):
        raise Error(f"these timings are of {gpu.name}, and only the cost models of GPUs are data")
    problems: dict[str, list[Sample]] = {}
    failed = unmatched = 0
    for problem, rows in timings.rows.items():
        timed = [(knobs, microseconds) for knobs, microseconds in rows if microseconds]
        failed += len(rows) - len(timed)
        if not timed:
            continue
        kernel = find_main_kernel(KernelSequence(make_graph(problem), gpu))
        estimates = {_drop_zeros(x.knobs): x.estimate for x in list_ranked_candidates(kernel)}
        for knobs, microseconds in timed:
            current = PerfConfig(gpu.name, kernel.op.kind, knobs).upgrade().knobs
            if estimate := estimates.get(_drop_zeros(current)):
                sample = Sample(estimate, microseconds * gpu.megahertz)
                problems.setdefault(problem, []).append(sample)
            else:
                unmatched += 1
    if failed or unmatched:
        print(f"Left out: {failed} rows that failed, and {unmatched} that no model ranks any more.")
    return problems


def _drop_zeros(knobs: Knobs) -> frozenset[tuple[str, int]]:
    return frozenset((name, value) for name, value in knobs.items() if value)


def group_by_model(problems: dict[str, list[Sample]]) -> dict[CostModel, dict[str, list[Sample]]]:
    """Return each stored model with the problems that have some schedule which it estimates."""
    groups: dict[CostModel, dict[str, list[Sample]]] = {}
    for name, samples in problems.items():
        for model in dict.fromkeys(part.costs for sample in samples for part in sample.parts):
            groups.setdefault(model, {})[name] = samples
    return groups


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
        chosen = min(samples, key=lambda sample: (sample.estimate.tier, sample.compute(fit.models)))
        slowdowns.append(chosen.cycles / min(sample.cycles for sample in samples))
    mean_slowdown = statistics.geometric_mean(slowdowns)
    return Score(statistics.median(errors), mean_slowdown - 1, max(slowdowns) - 1)


def is_held_out(name: str) -> bool:
    return zlib.crc32(name.encode()) % HELD_OUT == 0


def validate(
    stored: Collection[CostModel], problems: dict[str, list[Sample]], prior: float
) -> dict[str, Fit]:
    """Return the stored coefficients and new ones, as fits that have not seen the held-out problems."""
    training = [samples for name, samples in problems.items() if not is_held_out(name)]
    return {"stored": fit_costs((), training, prior), "new": fit_costs(stored, training, prior)}


def round_costs(costs: CostModel) -> CostModel:
    return replace(costs, **{name: float(f"{x:.3g}") for name, x in asdict(costs).items()})


def print_report(stored: CostModel, new: CostModel, scores: dict[str, Score]) -> None:
    if scores:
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

    timings = read_timings(flags.timings)
    groups = {
        model: problems
        for model, problems in group_by_model(load_samples(timings)).items()
        if flags.model in (None, model.NAME) and len(problems) >= HELD_OUT
    }
    if not groups:
        wanted = flags.model or "any cost model"
        raise Error(f"it has too few timings to fit {wanted}", str(flags.timings))
    problems = {name: samples for group in groups.values() for name, samples in group.items()}
    fits = validate(groups, problems, flags.prior)
    final = fit_costs(groups, list(problems.values()), flags.prior)
    for stored, group in groups.items():
        size = f"{sum(map(len, group.values()))} schedules of {len(group)} problems"
        print(f"\n{stored.NAME}: {size} on {timings.card}")
        new = round_costs(final.models[stored.NAME])
        held_out = [samples for name, samples in group.items() if is_held_out(name)]
        scores = {label: score_fit(fit, held_out) for label, fit in fits.items() if held_out}
        print_report(stored, new, scores)
        if flags.write:
            source = f"A fit by benchmarks/fit_costs.py to {size} on {timings.card}"
            path = save_costs(new, timings.target, f"{source}, in {flags.timings.name}.")
            print(f"\nThey are now in {path}.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
