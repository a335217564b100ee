"""A whole verification: the checks, and the search for what explains a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import find_rounded_values, is_selection
from mixr.reference import structure
from mixr.reference.compare import Verdict
from mixr.reference.coverage import Coverage
from mixr.reference.draws import Draws
from mixr.reference.expectations import WIDENED, ease_near_misses
from mixr.reference.plugin_checks import describe_unchecked_meanings, find_faulty_decomposition
from mixr.reference.rounding import Rounding
from mixr.reference.structure import has_nan_literal, list_ops
from mixr.runtime.arrays import Array, describe
from mixr.runtime.program import plan_of
from mixr.support.errors import Error
from mixr.verification import argument_order, kernel_isolation
from mixr.verification.cross_check import cross_check, make_full_precision_run
from mixr.verification.extra_draws import draw_further_trials
from mixr.verification.findings import (
    Findings,
    ResultCheck,
    format_op_entry,
    has_images,
    make_op_entry,
)
from mixr.verification.outcomes import INCONCLUSIVE
from mixr.verification.reference_run import ReferenceRun, foreign_numerics, numerics_of
from mixr.verification.sources import check_sources
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_tolerances import UserTolerances

COARSE = 0.02
"""A result whose RMS error may be this share of it can hide a fault in one of its kernels."""


def run_checks(
    subject: ProgramUnderTest,
    inputs: Sequence[Array],
    bounds: UserTolerances,
    expected: Mapping[str, Array] | None = None,
    against: Sequence[str] = (),
    notes: Sequence[str] = (),
    draws: Draws | None = None,
) -> Findings:
    """Check a program on some inputs, and if it passes, on further `draws`."""
    program, names = subject.program, subject.program.output_names
    trial = ReferenceRun.for_program(program, subject.function, inputs, bounds)
    trial.coverage = Coverage(trial.function, len(inputs))
    own = _check_program(subject, trial)
    notes = [*notes, describe_unchecked_meanings(trial.function) or ""]
    found = Findings(subject, trial, own, notes=list(filter(None, notes)))
    _note_hazards(found)
    blanks = _find_blanks(trial, names)
    if draws and own.is_within_bounds and not found.precision_overflows:
        _check_further(found, draws, blanks)
    if not found.program_check.is_within_bounds or (
        len(program.kernels) > 1 and _may_hide_a_fault(own)
    ):
        _locate(found)
    if found.program_check.is_within_bounds and not found.precision_overflows:
        _note_coverage(found, trial.coverage, blanks)
    if expected is not None:
        _check_expected(found, trial, expected)
    for name in against:
        party, verdicts = cross_check(subject, trial, name)
        found.cross_checks.append(ResultCheck(party, dict(zip(names, verdicts)), own.is_image))
    check_sources(found, trial, against, draws)
    return found


def _check_program(subject: ProgramUnderTest, trial: ReferenceRun) -> ResultCheck:
    program, verdicts = subject.program, trial.check(subject.program)
    # One rare rounding between kernels can move many elements in step, a little past their bounds.
    if (eased := ease_near_misses(verdicts)) and kernel_isolation.passes_chained_check(
        program, trial
    ):
        verdicts = eased
    return ResultCheck("", dict(zip(program.output_names, verdicts)), has_images(trial))


def _check_further(found: Findings, draws: Draws, blanks: dict[str, str]) -> None:
    """Stop at the first draw that fails, which then stands in the findings for the first."""
    names = found.subject.program.output_names
    for name, trial in draw_further_trials(found.subject, found.run, draws):
        found.draws += 1
        if not (check := _check_program(found.subject, trial)).is_within_bounds:
            found.run, found.program_check = trial, check
            found.notes.append(
                f"it passes on the first inputs, and fails on draw {found.draws}: {name}"
            )
            return
        for filled in blanks.keys() - _find_blanks(trial, names).keys():
            del blanks[filled]
        if check.outcome == found.program_check.outcome == INCONCLUSIVE:
            return  # It is the graph that magnifies rounding, and not one draw.


def _may_hide_a_fault(check: ResultCheck) -> bool:
    bounds = (verdict.tolerance for verdict in check.verdicts.values())
    derived = [bound for bound in bounds if bound.basis != "given"]
    return not check.passed or any(WIDENED in x.basis or COARSE < x.rms < np.inf for x in derived)


def _find_blanks(trial: ReferenceRun, names: Sequence[str]) -> dict[str, str]:
    """Find the results that have no ordinary element in the reference, and what they have."""
    blanks = {}
    for name, reference in zip(names, trial.references):
        with np.errstate(invalid="ignore"):
            values = reference.astype(np.float64)
        if values.size > 1 and not (np.isfinite(values) & (values != 0)).any():
            kinds = {"0": values == 0, "NaN": np.isnan(values), "infinite": np.isinf(values)}
            blanks[name] = " or ".join(kind for kind, places in kinds.items() if places.any())
    return blanks


def _note_coverage(found: Findings, coverage: Coverage, blanks: Mapping[str, str]) -> None:
    found.unreached = coverage.list_gaps()
    for op in coverage.flat[:1]:
        fact = f"on these inputs {structure.describe(op)} is nearly flat"
        found.notes.append(f"{fact}, so wrong scores may pass")
    for name, what in blanks.items():
        if what == "NaN" and not has_nan_literal(list_ops(found.run.function)):
            found.program_check = replace(
                found.program_check, blank=found.program_check.blank | {name}
            )
        else:
            fact = f"every element of {name} is {what} in the reference"
            found.notes.append(f"{fact}, so this check shows little")


def _note_hazards(found: Findings) -> None:
    subject, trial = found.subject, found.run
    numerics = numerics_of(subject.program)
    if overflows := trial.monitor.overflows:
        narrowed = Rounding(
            trial.function, numerics, trial.find_stored_values(subject.program)
        ).narrowed
        narrowed |= find_rounded_values(list_ops(trial.function), trial.returned)
        rounded = [op for op in overflows if op.result in narrowed or isinstance(op, mx.ConvertOp)]
        op = next(iter(rounded or overflows))
        found.overflow = make_op_entry(op) | {"largest": overflows[op], "rounded": bool(rounded)}
        found.overflow["made_by"] = _origin(op)
        found.precision_overflows = bool(subject.precision and trial.overflowing_converts)
    if numerics.flushes and not found.program_check.is_within_bounds:
        for op in list(trial.monitor.subnormal)[:1]:
            where = format_op_entry(make_op_entry(op))
            found.notes.append(f"{where} has f16 subnormals, which {numerics.name} multiplies as 0")


def _origin(op: mx.TensorOp) -> dict[str, Any] | None:
    """For a convert, the last op before it that changes the size of a value."""
    source = op
    while source is op or is_selection(source):
        if not isinstance(op, mx.ConvertOp) or not isinstance(
            source := source.operands[0].owner, mx.TensorOp
        ):
            return None
    return make_op_entry(source)


def _locate(found: Findings) -> None:
    program, trial = found.subject.program, found.run
    if not found.program_check.is_within_bounds and (
        cause := find_faulty_decomposition(trial.function, trial.arguments, numerics_of(program))
    ):
        found.notes.append(cause)
        return
    if not kernel_isolation.can_isolate_kernels(program, trial.fusion_report):
        found.notes.append(
            "its launches are not those of its graph, so they were not tried one by one"
        )
        return
    if found.program_check.outcome == INCONCLUSIVE and kernel_isolation.passes_chained_check(
        program, trial
    ):
        found.program_check = replace(found.program_check, is_vouched_for=True)
        found.notes.append(
            "each kernel is right on what the earlier ones give it, and together they give these results"
        )
        return
    found.wrong_kernel = next(
        (part for part in kernel_isolation.check_kernels(program, trial) if not part.passed), None
    )
    if not found.wrong_kernel and found.program_check.is_within_bounds:
        found.notes.append("each kernel is also right by itself, on reference inputs")
    elif not found.wrong_kernel:
        cause = (
            "the overflow"
            if found.overflow and found.overflow["rounded"]
            else "errors that pile up"
        )
        found.notes.append(f"no kernel is wrong on reference inputs, which points to {cause}")


def _check_expected(found: Findings, trial: ReferenceRun, given: Mapping[str, Array]) -> None:
    subject = found.subject
    tensors, results = plan_of(subject.program).results, list(trial.full_references)
    for i, tensor in enumerate(tensors):
        if (array := given.get(tensor.name)) is not None:
            if array.shape != tensor.shape or array.dtype.kind not in "fiubV":
                wanted, got = (
                    describe(tensor.shape, tensor.dtype.numpy),
                    describe(array.shape, array.dtype),
                )
                raise Error(f"the expected {tensor.name} must be {wanted}, but is {got}")
            with np.errstate(all="ignore"):
                results[i] = array.astype(results[i].dtype) if tensor.dtype.is_float else array

    def judged(each: ReferenceRun) -> dict[str, Verdict]:
        verdicts = each.judge(
            results, foreign_numerics("other compilers", subject.target), subject.target.name
        )
        return {t.name: verdict for t, verdict in zip(tensors, verdicts) if t.name in given}

    found.expected = ResultCheck("your results", judged(trial), found.program_check.is_image)
    if not found.expected.is_within_bounds and subject.unrounded:
        # Results in full precision are right too.
        full = replace(found.expected, verdicts=judged(make_full_precision_run(subject, trial)))
        is_better = full.is_within_bounds and not trial.tolerances.values_for(subject.target.name)
        found.expected = full if is_better else found.expected
    if found.expected.is_within_bounds:
        return
    names, compared = (
        subject.program.input_names,
        [i for i, t in enumerate(tensors) if t.name in given],
    )
    order = argument_order.matching_order(
        trial, names, results, compared, lambda each: list(judged(each).values())
    )
    if order:
        is_sorted = order in argument_order.alphabetical(trial, names)
        found.order = {
            "given": [names[i] for i in order],
            "declared": names,
            "alphabetical": is_sorted,
        }
