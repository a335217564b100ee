"""The tuner runs a local search over each kernel's schedules.

It times the best candidates by estimate, and then the nearest neighbours of the fastest so far.
Last, it times the fastest few again, interleaved with the default schedule.
"""

import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.algebra.sizes import Values
from mixr.dialects.migraphx import TensorOp
from mixr.dialects.syntax import dtype_of, get_attr, location_of
from mixr.dtypes import f16, f32
from mixr.records import Records, Trial, Winner
from mixr.reference.compare import Tolerance, measure_size
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of, executable_of
from mixr.schedules.common.space import PerfConfig, has_values, parse_perf_configs
from mixr.support.errors import Error, note_once
from mixr.support.progress import progress_bar
from mixr.tuning.benchmark_pool import BenchmarkCase, BenchmarkPool
from mixr.tuning.tunable_kernels import KernelSequence, TunableKernel
from mixr.verification.reference_run import ReferenceRun, numerics_of
from mixr.verification.under_test import ProgramUnderTest

FINALISTS, FINAL_ROUNDS = 3, 3
MIN_SPEEDUP = 1.01
"""A smaller speedup is noise, and the default schedule stays."""
SLOW_SECONDS = 5e-3
"""A kernel that takes longer is timed once in a trial."""


@dataclass(frozen=True)
class TuningResult:
    """This is the result for one kernel, which the program has `launches` of. If pinned, it has no winner."""

    number: int
    kernel: TunableKernel
    launches: int
    winner: Winner | None
    trials: Sequence[Trial] = ()
    resumed: int = 0
    """An earlier run made this many of the trials."""


@dataclass(frozen=True)
class Tuner:
    """A tuner searches on `bench`, and stores each trial and each winner in `records`."""

    records: Records
    bench: BenchmarkPool
    budget: int
    """At most this many candidates are tried for one kernel."""
    share: tuple[int, int] = (0, 1)
    """With (i, n), this tuner takes every nth kernel from the ith. Other tuners take the rest."""
    _seen: set[Hashable] = field(default_factory=set[Hashable])
    """These symbolic kernels have had their turn. Other sizes of a program may leave one as it is."""

    def tune(
        self,
        subject: ProgramUnderTest,
        inputs: Sequence[Array],
        again: bool = False,
        planned: Sequence[Values] = (),
    ) -> Iterator[TuningResult]:
        """Yield a result for each distinct kernel as its search ends. `again` discards old records.

        A subject with open axes is tuned at its sizes. `planned` has all that it is to be tuned at.
        """
        program, origin = subject.program, subject.origin
        graph = (origin.executable if origin else executable_of(program)).graph
        sequence = KernelSequence(graph, subject.target, subject.sizes, planned)
        duplicates: dict[str, list[TunableKernel]] = {}
        for kernel in sequence.kernels:
            is_timed = not kernel.is_idle and kernel.op not in sequence.joined
            if is_timed and not (origin and _identify(kernel) in self._seen):
                duplicates.setdefault(kernel.key + str(kernel.pin), []).append(kernel)
        self._seen.update(map(_identify, sequence.kernels if origin else ()))
        target, device = program.target, device_of(program).name
        if sequence.joined:
            note_once(
                f"{len(sequence.joined)} of {len(sequence.kernels)} kernels are not tuned:"
                " they are products of a few rows, or join those, and their launches overlap"
            )
        for kernel in sequence.kernels if again else ():
            if kernel.op in sequence.joined and kernel.op.kind == "contract":
                for key in kernel.identity.keys:  # Its winner would keep it from joining.
                    self.records.forget(target, key)
        assigned = list(enumerate(duplicates.values(), 1))[self.share[0] :: self.share[1]]
        unpinned = [kernel for _, (kernel, *_) in assigned if not kernel.pin]
        for kernel in unpinned:
            if again or _is_stale(self.records.winner(target, kernel.key), kernel):
                self.records.forget(target, kernel.key)
        unfinished = [kernel for kernel in unpinned if not self.records.winner(target, kernel.key)]
        run = subject.make_run(inputs)
        cases = self._prepare_cases(sequence, unfinished, program, run) if unfinished else {}

        for number, (kernel, *others) in assigned:
            key = kernel.key
            trials = {} if kernel.pin else _upgrade_trials(self.records.trials(target, key, device))
            resumed = len(trials)
            if kernel in cases:
                steps = min(self.budget, len(kernel.candidates))
                title = f"Tuning kernel {number} of {len(duplicates)}"
                with progress_bar(title, steps, resumed) as advance:
                    self._search(cases[kernel], device, trials, advance)
                    for winner in self._rank_finalists(cases[kernel], trials):
                        error = _check_whole_program(sequence, kernel, winner.config, program, run)
                        if not error:
                            self.records.add(target, key, device, winner)
                            break
                        trials[winner.config] = Trial(winner.config, fault=error)
                        self.records.add(target, key, device, trials[winner.config])
            winner = None if kernel.pin else self.records.winner(target, key)
            yield TuningResult(
                number, kernel, 1 + len(others), winner, list(trials.values()), resumed
            )

    def _prepare_cases(
        self,
        sequence: KernelSequence,
        wanted: list[TunableKernel],
        program: Program,
        run: ReferenceRun,
    ) -> dict[TunableKernel, BenchmarkCase]:
        """Run the default schedules, check the program's results, and keep each kernel's data.

        Each candidate is then compared with the default schedule's outputs.
        """
        reference, cases = run.function, {}
        for kernel, read, written in sequence.run(run.flat_arguments):
            if kernel in wanted:
                tolerances = [
                    derive_tolerance(reference, *pair) for pair in zip(kernel.written, written)
                ]
                cases[kernel] = self.bench.add_case(kernel, read, written, tolerances)
        verdicts = run.check(program, run.view_results(sequence.results))
        for name, verdict in zip(program.output_names, verdicts):
            if not verdict.passed:
                message = f"{name} is wrong even untuned, so nothing was tuned: {verdict}"
                raise Error(message, location_of(reference))
        return cases

    def _search(
        self,
        case: BenchmarkCase,
        device: str,
        trials: dict[str, Trial],
        advance: Callable[[], None],
    ) -> None:
        """Add trials until the budget is spent: half by estimate, and the rest near the fastest."""
        kernel, space = case.kernel, {str(config): config for config in case.kernel.candidates}

        def attempt(wanted: Sequence[str]) -> None:
            fresh = [config for config in wanted if config not in trials]
            for trial in self.bench.run_trials(
                case, fresh[: self.budget - len(trials)], _choose_repeats(trials)
            ):
                self.records.add(kernel.target.name, kernel.key, device, trial)
                trials[trial.config] = trial
                advance()

        attempt(list(space)[:1])
        attempt(list(space)[: -(-self.budget // 2)])
        while len(trials) < self.budget and (untried := [c for c in space if c not in trials]):
            best = next(
                (space[c] for c in _sort_by_time(trials) if c in space), kernel.candidates[0]
            )
            untried.sort(key=lambda config: _count_differing_knobs(space[config], best))
            attempt(untried[: max(4, self.budget // 6)])

    def _rank_finalists(self, case: BenchmarkCase, trials: dict[str, Trial]) -> list[Winner]:
        """Rank the fastest few and the default. They are interleaved, so clock drift favours none."""
        default, *others = map(str, case.kernel.candidates)
        finalists = [default, *[c for c in _sort_by_time(trials) if c in others][:FINALISTS]]
        rounds: dict[str, list[Trial]] = {config: [] for config in finalists}
        for _ in range(FINAL_ROUNDS):
            for trial in self.bench.run_trials(case, finalists, _choose_repeats(trials)):
                rounds[trial.config].append(trial)
                if trial.fault and trial.config == default:
                    message = f"the untuned kernel could not be timed: {trial.fault}"
                    raise Error(message, location_of(case.kernel.op))
        times = {
            config: statistics.median(trial.seconds or 0 for trial in each)
            for config, each in rounds.items()
            if not any(trial.fault for trial in each)
        }
        ranked = sorted(times, key=lambda x: times[x] * (MIN_SPEEDUP if x != default else 1))
        return [Winner(config, times[config], times[default]) for config in ranked]


def _identify(kernel: TunableKernel) -> Hashable:
    return kernel.identity.key, kernel.lengths


def _check_whole_program(
    sequence: KernelSequence,
    kernel: TunableKernel,
    config: str,
    program: Program,
    run: ReferenceRun,
) -> str:
    """Return what is wrong with the program if one kernel has this schedule, or else "".

    Each element of its results is held to its own bound, as in `mixr verify`.
    """
    if config == str(kernel.candidates[0]):
        return ""
    for _ in sequence.run(run.flat_arguments, {kernel.key: config}):
        pass
    numerics, stored = numerics_of(program, config), run.find_stored_values(program)
    verdicts = run.judge(run.view_results(sequence.results), numerics, program.target, stored)
    return next((f"the program's result is wrong: {x}" for x in verdicts if not x.passed), "")


def _is_stale(winner: Winner | None, kernel: TunableKernel) -> bool:
    """Return whether a stored winner names none of the schedules that the kernel has now."""
    if winner is None:
        return False
    try:
        named = parse_perf_configs(winner.config, strict=True)
    except Error:
        return True
    return not any(
        has_values(candidate.knobs, config.upgrade().knobs)
        for config in named
        for candidate in kernel.candidates
    )


def _upgrade_trials(stored: dict[str, Trial]) -> dict[str, Trial]:
    """Return stored trials under the current knob names, so that an older search can resume."""
    trials = {}
    for text, trial in stored.items():
        with suppress(Error):  # Text that names no schedule matches no candidate either.
            text = " ".join(
                str(config.upgrade()) for config in parse_perf_configs(text, strict=True)
            )
        trials[text] = replace(trial, config=text)
    return trials


def _sort_by_time(trials: dict[str, Trial]) -> list[str]:
    timed = {config: trial.seconds for config, trial in trials.items() if trial.seconds is not None}
    return sorted(timed, key=timed.__getitem__)


def _choose_repeats(trials: dict[str, Trial]) -> int:
    return 1 if trials and all((t.seconds or 0) > SLOW_SECONDS for t in trials.values()) else 5


def _count_differing_knobs(a: PerfConfig, b: PerfConfig) -> int:
    return sum(a.knobs.get(name) != b.knobs.get(name) for name in {*a.knobs, *b.knobs})


def derive_tolerance(reference: FuncOp, buffer: SSAValue, default: Array) -> Tolerance:
    """Return how far a candidate's output may be from the default schedule's.

    Two schedules of one kernel differ in the order of their sums, and in how scores are rounded.
    """
    dtype = dtype_of(buffer.type)
    if not dtype.is_float:
        return Tolerance(rms=0.0, atol=0.0, rtol=0.0)
    types = [op.type.dtype for op in reference.body.ops if isinstance(op, TensorOp)]
    epsilons = [each.epsilon for each in (*types, dtype) if each.is_float and each.bits >= 16]
    epsilons += [f16.epsilon for op in reference.body.ops if get_attr(op, "precision")]
    coarsest = max(epsilons, default=f16.epsilon)
    # Below 16 bits, the result's own rounding can differ by one step between schedules.
    last_place = dtype.epsilon if dtype.bits < 16 else 0.0
    rms = coarsest * (2 if coarsest > f32.epsilon else 64)
    return Tolerance(
        rms=rms + last_place / 8, atol=4 * rms * measure_size(default)[1], rtol=last_place
    )
