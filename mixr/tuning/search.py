"""The search: the best candidates by estimate, then the neighbours of the fastest, then a final."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import TensorOp
from mixr.dialects.syntax import dtype_of, get_attr, location_of
from mixr.dtypes import f16, f32
from mixr.records import Records, Trial, Winner
from mixr.reference.compare import Tolerance, size_of
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of, executable_of
from mixr.schedules.common.space import Config, configs
from mixr.support.errors import Error
from mixr.support.progress import progress_bar
from mixr.tuning.benchmark_pool import BenchmarkCase, BenchmarkPool
from mixr.tuning.tunable_kernels import KernelSequence, TunableKernel
from mixr.verification import reference_run as checking

FINALISTS, FINAL_ROUNDS = 3, 3
LEAST_GAIN = 1.01
"""A smaller one is noise, and the untuned schedule stays."""
SLOW_SECONDS = 5e-3
"""A kernel that takes longer is timed once in a trial."""


@dataclass(frozen=True)
class TuningResult:
    """A pinned kernel has no winner."""

    number: int
    kernel: TunableKernel
    launches: int
    winner: Winner | None
    trials: Sequence[Trial] = ()
    resumed: int = 0
    """How many of the trials an earlier run made."""


@dataclass(frozen=True)
class Tuner:
    records: Records
    bench: BenchmarkPool
    budget: int
    """The most candidates to try for one kernel."""
    share: tuple[int, int] = (0, 1)
    """With (i, n), it takes every nth kernel from the ith. Other tuners take the rest."""

    def tune(
        self, program: Program, meaning: FuncOp, inputs: Sequence[Array], again: bool = False
    ) -> Iterator[TuningResult]:
        """One outcome for each distinct kernel, as its search ends."""
        pieces = KernelSequence(executable_of(program).graph, executable_of(program).target)
        equal: dict[str, list[TunableKernel]] = {}
        for piece in pieces.kernels:
            equal.setdefault(piece.identity.key + str(piece.pin), []).append(piece)
        target, device = program.target, device_of(program).name
        own = list(enumerate(equal.values(), 1))[self.share[0] :: self.share[1]]
        free = [piece for _, (piece, *_) in own if not piece.pin]
        for piece in free:
            if again or _is_stale(self.records.winner(target, piece.identity.key), piece):
                self.records.forget(target, piece.identity.key)
        left = [piece for piece in free if not self.records.winner(target, piece.identity.key)]
        whole = checking.ReferenceRun.for_program(program, meaning, inputs)
        cases = self._cases(pieces, left, program, whole) if left else {}

        for number, (piece, *others) in own:
            key = piece.identity.key
            trials = {} if piece.pin else self.records.trials(target, key, device)
            resumed = len(trials)
            if piece in cases:
                steps = min(self.budget, len(piece.candidates))
                with progress_bar(
                    f"Tuning kernel {number} of {len(equal)}", steps, resumed
                ) as advance:
                    self._search(cases[piece], device, trials, advance)
                    for winner in self._final(cases[piece], trials):
                        fault = _find_fault(pieces, piece, winner.config, program, whole)
                        found = Trial(winner.config, fault=fault) if fault else winner
                        self.records.add(target, key, device, found)
                        if not isinstance(found, Trial):
                            break
                        trials[winner.config] = found
            winner = None if piece.pin else self.records.winner(target, key)
            yield TuningResult(
                number, piece, 1 + len(others), winner, list(trials.values()), resumed
            )

    def _cases(
        self,
        pieces: KernelSequence,
        wanted: list[TunableKernel],
        program: Program,
        whole: checking.ReferenceRun,
    ) -> dict[TunableKernel, BenchmarkCase]:
        """The untuned kernels are checked against the reference, and candidates against them."""
        meaning, cases = whole.function, {}
        for piece, read, written in pieces.run(whole.flat_arguments):
            if piece in wanted:
                bounds = [
                    _between_schedules(meaning, *pair) for pair in zip(piece.written, written)
                ]
                cases[piece] = self.bench.add_case(piece, read, written, bounds)
        verdicts = whole.check(program, whole.view_results(pieces.results))
        for name, verdict in zip(program.output_names, verdicts):
            if not verdict.passed:
                message = f"{name} is wrong even untuned, so nothing was tuned: {verdict}"
                raise Error(message, location_of(meaning))
        return cases

    def _search(
        self,
        case: BenchmarkCase,
        device: str,
        trials: dict[str, Trial],
        advance: Callable[[], None],
    ) -> None:
        piece, space = case.piece, {str(config): config for config in case.piece.candidates}

        def attempt(wanted: Sequence[str]) -> None:
            fresh = [config for config in wanted if config not in trials]
            for trial in self.bench.run_trials(
                case, fresh[: self.budget - len(trials)], _repeats(trials)
            ):
                self.records.add(piece.target.name, piece.identity.key, device, trial)
                trials[trial.config] = trial
                advance()

        attempt(list(space)[:1])
        attempt(list(space)[: -(-self.budget // 2)])
        while len(trials) < self.budget and (untried := [c for c in space if c not in trials]):
            best = next((space[c] for c in _fastest(trials) if c in space), piece.candidates[0])
            untried.sort(key=lambda config: _distance(space[config], best))
            attempt(untried[: max(4, self.budget // 6)])

    def _final(self, case: BenchmarkCase, trials: dict[str, Trial]) -> list[Winner]:
        """Rank the fastest few and the untuned schedule. They take turns, so drift favours none."""
        untuned, *others = map(str, case.piece.candidates)
        finalists = [untuned, *[c for c in _fastest(trials) if c in others][:FINALISTS]]
        rounds: dict[str, list[Trial]] = {config: [] for config in finalists}
        for _ in range(FINAL_ROUNDS):
            for trial in self.bench.run_trials(case, finalists, _repeats(trials)):
                rounds[trial.config].append(trial)
                if trial.fault and trial.config == untuned:
                    message = f"the untuned kernel could not be timed: {trial.fault}"
                    raise Error(message, location_of(case.piece.op))
        times = {
            config: statistics.median(trial.seconds or 0 for trial in each)
            for config, each in rounds.items()
            if not any(trial.fault for trial in each)
        }
        ranked = sorted(times, key=lambda x: times[x] * (LEAST_GAIN if x != untuned else 1))
        return [Winner(config, times[config], times[untuned]) for config in ranked]


def _find_fault(
    pieces: KernelSequence,
    piece: TunableKernel,
    config: str,
    program: Program,
    whole: checking.ReferenceRun,
) -> str:
    """Judge the whole program by each element's own bound, with one kernel's schedule changed."""
    if config == str(piece.candidates[0]):
        return ""
    for _ in pieces.run(whole.flat_arguments, {piece.identity.key: config}):
        pass
    numerics, stored = checking.numerics_of(program, config), whole.find_stored_values(program)
    verdicts = whole.judge(whole.view_results(pieces.results), numerics, program.target, stored)
    return next((f"the program's result is wrong: {x}" for x in verdicts if not x.passed), "")


def _is_stale(winner: Winner | None, piece: TunableKernel) -> bool:
    """Whether it names no schedule that the kernel has."""
    try:
        named = configs(winner.config, strict=True) if winner else []
    except Error:
        return True
    found = (x.knobs.items() <= config.knobs.items() for x in named for config in piece.candidates)
    return winner is not None and not any(found)


def _fastest(trials: dict[str, Trial]) -> list[str]:
    timed = {config: trial.seconds for config, trial in trials.items() if trial.seconds is not None}
    return sorted(timed, key=timed.__getitem__)


def _repeats(trials: dict[str, Trial]) -> int:
    return 1 if trials and all((t.seconds or 0) > SLOW_SECONDS for t in trials.values()) else 5


def _distance(a: Config, b: Config) -> int:
    return sum(value != b.knobs[name] for name, value in a.knobs.items())


def _between_schedules(meaning: FuncOp, buffer: SSAValue, untuned: Array) -> Tolerance:
    """Two schedules of one kernel differ in the order of their sums, and in how scores round."""
    dtype = dtype_of(buffer.type)
    if not dtype.is_float:
        return Tolerance(rms=0.0, atol=0.0, rtol=0.0)
    types = [op.type.dtype for op in meaning.body.ops if isinstance(op, TensorOp)]
    epsilons = [each.epsilon for each in (*types, dtype) if each.is_float and each.bits >= 16]
    epsilons += [f16.epsilon for op in meaning.body.ops if get_attr(op, "precision")]
    coarsest, last = max(epsilons, default=f16.epsilon), dtype.epsilon * (dtype.bits < 16)
    rms = coarsest * (2 if coarsest > f32.epsilon else 64)
    return Tolerance(rms=rms + last / 8, atol=4 * rms * size_of(untuned)[1], rtol=last)
