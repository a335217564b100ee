"""A program that passes is checked on further inputs, to cover what the first set does not reach."""

from collections.abc import Iterator

from mixr import targets
from mixr.reference.draws import Draws
from mixr.reference.rounding import TargetNumerics
from mixr.reference.structure import estimate_work, list_ops
from mixr.runtime.program import plan_of
from mixr.verification.reference_run import ReferenceRun, numerics_of
from mixr.verification.under_test import ProgramUnderTest

WORK_BUDGET, SIMULATED_WORK_BUDGET = 10**10, 10**8
"""The reference may spend this much work on draws that only might show something."""
KEY_WORK_BUDGET = 4 * 10**11
"""It may spend this much on draws for attention keys that have not counted yet, and takes at least one."""
MAX_DRAWS, MAX_SIMULATED_DRAWS = 48, 12
BRIEF_WORK = 10**9
"""A brief check of at most this work takes one draw: that with large first and last elements."""


def draw_extra_runs(
    subject: ProgramUnderTest,
    first: ReferenceRun,
    draws: Draws,
    is_brief: bool = False,
    foreign: TargetNumerics | None = None,
) -> Iterator[tuple[str, ReferenceRun]]:
    """Yield a reference run for each further set of inputs, with a name for what sets it apart.

    With `foreign` numerics, the runs are for a user's kernel, and not for the subject's program.
    """
    program, coverage = subject.program, first.coverage
    assert coverage is not None
    is_slow = subject.simulates and isinstance(subject.target, targets.Gpu) and not foreign
    work, count = max(1, estimate_work(list_ops(first.function))), len(program.input_names)
    max_draws = MAX_SIMULATED_DRAWS if is_slow else MAX_DRAWS
    if is_brief:
        max_draws = int(work <= BRIEF_WORK)
    optional_draws = (SIMULATED_WORK_BUDGET if is_slow else WORK_BUDGET) // work
    key_draws = max(1, (WORK_BUDGET if is_slow else KEY_WORK_BUDGET) // work)
    has_own_bounds = bool(first.tolerances.tolerance_for(subject.target.name))
    for taken, recipe in enumerate(draws.plan_further(coverage)):
        if taken == max_draws:
            return
        if taken >= optional_draws or has_own_bounds:
            if is_brief or taken >= key_draws or not any(gap.keys for gap in coverage.list_gaps()):
                return
            if has_own_bounds or not recipe.spread:  # A user's bounds hold for one size of values.
                recipe = draws.plan_for_keys(recipe.turn)
        arguments = draws.draw(recipe).arguments[:count]
        inputs = [x.view(t.dtype.numpy) for x, t in zip(arguments, plan_of(program).arguments)]
        run = first.with_inputs(program, inputs)
        if foreign:
            run.prepare_for(foreign, subject.target.name)
        else:
            run.prepare(program)
        # An overflow or a flushed subnormal would fail a right kernel, only because of these inputs.
        is_flushed = numerics_of(program).flushes and run.monitor.subnormal
        if not run.monitor.overflows and not is_flushed:
            yield recipe.name, run
