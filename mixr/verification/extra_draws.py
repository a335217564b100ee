"""Check a program on further sets of inputs, for what the first set does not reach."""

from collections.abc import Iterator

from mixr import targets
from mixr.reference.draws import Draws
from mixr.reference.structure import estimate_work, list_ops
from mixr.runtime.program import plan_of
from mixr.verification.reference_run import ReferenceRun, numerics_of
from mixr.verification.under_test import ProgramUnderTest

WORK, SIMULATED_WORK = 10**10, 10**8
"""What the reference may spend on further draws that only might show something."""
KEY_WORK = 4 * 10**11
"""What it may spend on draws for keys that have not counted yet. It always takes one."""
MOST_DRAWS, MOST_SIMULATED_DRAWS = 48, 12


def draw_further_trials(
    subject: ProgramUnderTest, first: ReferenceRun, draws: Draws
) -> Iterator[tuple[str, ReferenceRun]]:
    """Yield each further trial, with what sets its inputs apart. The reference has run on it."""
    program, coverage = subject.program, first.coverage
    assert coverage is not None
    is_slow = subject.simulates and isinstance(subject.target, targets.Gpu)
    work, count = max(1, estimate_work(list_ops(first.function))), len(program.input_names)
    most = MOST_SIMULATED_DRAWS if is_slow else MOST_DRAWS
    optional = (SIMULATED_WORK if is_slow else WORK) // work
    for_keys = max(1, (WORK if is_slow else KEY_WORK) // work)
    has_own_bounds = bool(first.tolerances.tolerance_for(subject.target.name))
    for taken, recipe in enumerate(draws.plan_further(coverage)):
        if taken == most:
            return
        if taken >= optional or has_own_bounds:
            if taken >= for_keys or not any(gap.keys for gap in coverage.list_gaps()):
                return
            if has_own_bounds or not recipe.spread:  # A user's bounds hold for one size of values.
                recipe = draws.plan_for_keys(recipe.turn)
        arguments = draws.draw(recipe).arguments[:count]
        inputs = [x.view(t.dtype.numpy) for x, t in zip(arguments, plan_of(program).arguments)]
        trial = first.with_inputs(program, inputs)
        trial.prepare(program)
        # Either would fail a right kernel, for a reason that is only in these inputs.
        if not trial.monitor.overflows and not (
            numerics_of(program).flushes and trial.monitor.subnormal
        ):
            yield recipe.name, trial
