"""Judge a function's results by their derived bounds, and probe those that are in doubt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array, drop_non_finite, narrow
from mixr.reference.arrays import drop_repeats
from mixr.reference.compare import Difference, Verdict
from mixr.reference.derived import DerivedVerdict, Expectation
from mixr.reference.estimates import Estimator, probe, tighten_errors, widen_errors
from mixr.reference.evaluate import Interpreter, Watcher, widen_arguments
from mixr.reference.rankings import Ranking, find_ranked_candidates
from mixr.reference.rounding import Rounding
from mixr.reference.structure import estimate_work, list_ops

WIDENED = "how far these inputs magnify rounding"
FEWEST_PROBES, USUAL_PROBES, MOST_PROBES = 2, 4, 32
PROBE_WORK = 2 * 10**11
HOPELESS = 3.0
"""After the usual probes, more cannot explain an error of this many times its bound."""
NEAR_MISS = 3.0
NOISE_MARGIN, NOISE_DEVIATIONS = 1.3, 5.0
"""The noise may be this many times the probes' mean, and this many of their deviations more."""
NUDGE = 0.25
"""The share by which inputs change, to show how large a result can be."""


class Expectations:
    """This runs the reference once, with errors, and then judges results. The function has no calls."""

    def __init__(
        self, function: FuncOp, arguments: Sequence[Array], rounding: Rounding, watch: Watcher
    ):
        self.function, self.arguments, self.rounding = function, arguments, rounding
        self.types = functions.result_types(function)
        returned = list(function.body.ops)[-1].operands
        candidates = [find_ranked_candidates(value) for value in returned]
        self._ranked = list(dict.fromkeys(value for each in candidates for value in each))
        found = Estimator(function, rounding, watch).estimate(arguments, self._ranked)
        self.values = [estimate.value for estimate in found[: len(returned)]]

        self._each: list[Expectation] = []
        self._sources: list[int] = []
        """For each result, which of the evaluated values decides its bounds."""
        for number, (value, type) in enumerate(zip(returned, self.types)):
            estimate, ranking, source = drop_repeats(found[number], type), None, number
            for candidate in candidates[number] if estimate.error is not None else ():
                at = len(returned) + self._ranked.index(candidate)
                if ranking := Ranking.find(estimate.value, found[at]):
                    source = at
                    break
            basis = "" if estimate.error is None else rounding.describe(value)
            self._each.append(Expectation(estimate, type.dtype, basis, ranking))
            self._sources.append(source)
        self._probes: list[list[Array]] = []

    def judge(self, results: Sequence[Array], seeks_faults: bool = False) -> list[DerivedVerdict]:
        """Judge each result. If it only `seeks_faults`, a verdict may stay inconclusive."""
        return [self._judge(number, x, seeks_faults) for number, x in enumerate(results)]

    def _judge(self, number: int, result: Array, seeks_faults: bool) -> DerivedVerdict:
        expectation = self._each[number]
        verdict = expectation.judge(result)
        affordable = PROBE_WORK // max(1, estimate_work(list_ops(self.function)))
        most, count = min(MOST_PROBES, max(FEWEST_PROBES, affordable)), 0
        # Probes can only widen a bound, so they are tried only while one fails.
        while _may_widen(expectation, verdict) and count < most:
            if count and verdict.overshoot > HOPELESS:
                break
            count = min(most, 2 * count or USUAL_PROBES)
            expectation = self._widen(number, count)
            verdict = expectation.judge(result)
        if seeks_faults or not verdict.passed or verdict.is_conclusive:
            return verdict
        if not expectation.ranking:
            expectation = replace(expectation, sensitivity=self._nudge(number))
            verdict = expectation.judge(result)
        if not verdict.is_conclusive:
            # Measured errors may miss a rare step, so being outside them is no failure.
            tight = self._tighten(expectation, number, min(most, USUAL_PROBES)).judge(result)
            verdict = tight if tight.passed and tight.is_conclusive else verdict
        return verdict

    def _probe(self, number: int, count: int) -> list[Array]:
        """Return at least `count` probes of the value that decides a result's bounds."""
        for seed in range(len(self._probes), count):
            self._probes.append(
                probe(self.function, self.rounding, self.arguments, self._ranked, seed)
            )
        probes = [each[self._sources[number]] for each in self._probes]
        return (
            probes
            if self._each[number].ranking
            else [drop_repeats(x, self.types[number]) for x in probes]
        )

    def _tighten(self, old: Expectation, number: int, count: int) -> Expectation:
        probes, new = self._probe(number, count), replace(old, basis=f"{old.basis}, {WIDENED}")
        if old.ranking:
            values = tighten_errors(old.ranking.values, probes)
            return replace(new, ranking=replace(old.ranking, values=values))
        return replace(new, estimate=tighten_errors(old.estimate, probes))

    def _widen(self, number: int, count: int) -> Expectation:
        old, probes = self._each[number], self._probe(number, count)
        if old.ranking:
            values = widen_errors(old.ranking.values, probes)
            new = replace(old, ranking=replace(old.ranking, values=values))
            is_wider = bool((values.errors > old.ranking.values.errors).any())
        else:
            new = replace(old, estimate=widen_errors(old.estimate, probes))
            moved = (Difference(narrow(x, old.dtype), old.reference) for x in probes)
            noises = np.array([new.measure_noise(each.gaps) for each in moved])
            limit = NOISE_MARGIN * noises.mean() + NOISE_DEVIATIONS * noises.std()
            new = replace(new, noise_limit=float(limit))
            is_wider = bool((new.estimate.errors > old.estimate.errors).any())
        return replace(new, basis=f"{old.basis}, {WIDENED}") if is_wider else new

    def _nudge(self, number: int) -> Array:
        """Return a size that each element reaches on nearby arguments, even if it cancels on these."""
        random, arguments = np.random.default_rng(0), []
        for x, value in zip(widen_arguments(self.function, self.arguments), self.function.args):
            if shaped(value).dtype.is_float:
                x = x * (1 + NUDGE * random.standard_normal(x.shape, np.float32))
            arguments.append(x)
        moved = drop_repeats(Interpreter(self.function).run(arguments)[number], self.types[number])
        with np.errstate(all="ignore"):
            change = np.abs(drop_non_finite(moved - self._each[number].estimate.real))
        return NUDGE * np.minimum(change, np.median(change))


def ease_near_misses(verdicts: Sequence[Verdict]) -> list[Verdict] | None:
    """Return the verdicts with bounds that pass, if some fail and none by much."""
    eased = list(verdicts)
    for number, verdict in enumerate(verdicts):
        if verdict.passed:
            continue
        if not isinstance(verdict, DerivedVerdict) or verdict.overshoot > NEAR_MISS:
            return None
        bound = verdict.tolerance
        basis = bound.basis if WIDENED in bound.basis else f"{bound.basis}, {WIDENED}"
        bound = replace(bound, rms=bound.rms * NEAR_MISS, atol=bound.atol * NEAR_MISS, basis=basis)
        wider = {
            "allowed": verdict.allowed * NEAR_MISS,
            "noise_limit": verdict.noise_limit * NEAR_MISS,
        }
        eased[number] = replace(verdict, tolerance=bound, **wider)
    return None if all(verdict.passed for verdict in verdicts) else eased


def _may_widen(expectation: Expectation, verdict: DerivedVerdict) -> bool:
    """Return whether it fails in a way that more rounding could explain."""
    is_inexact = expectation.estimate.error is not None
    is_finite = bool(np.isfinite(verdict.difference.gaps[verdict.off]).all())
    return is_inexact and not verdict.passed and is_finite
