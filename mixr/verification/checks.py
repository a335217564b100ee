"""`run_checks` drives a whole verification: the checks, and then the diagnosis of a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import find_rounded_values, is_selection
from mixr.reference import structure
from mixr.reference.coverage import Coverage
from mixr.reference.draws import Draws
from mixr.reference.expectations import WIDENED, ease_near_misses
from mixr.reference.plugin_checks import describe_unchecked_meanings, find_faulty_decomposition
from mixr.reference.rounding import Rounding
from mixr.reference.structure import has_nan_literal, list_ops
from mixr.runtime.arrays import Array
from mixr.runtime.program import plan_of
from mixr.verification import kernel_isolation
from mixr.verification.cross_check import cross_check
from mixr.verification.extra_draws import draw_extra_runs
from mixr.verification.findings import (
    Findings,
    ResultCheck,
    format_op_entry,
    has_images,
    make_op_entry,
)
from mixr.verification.foreign_results import (
    ForeignResults,
    list_missing_results,
    numerics_of_others,
)
from mixr.verification.outcomes import INCONCLUSIVE
from mixr.verification.reference_run import ReferenceRun, numerics_of
from mixr.verification.sources import check_sources
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_kernel import UserKernel
from mixr.verification.user_tolerances import UserTolerances

COARSE_RMS = 0.02
"""A result whose RMS error may be this share of it can hide a fault in one of its kernels."""


def run_checks(
    subject: ProgramUnderTest,
    inputs: Sequence[Array],
    tolerances: UserTolerances,
    expected: Mapping[str, Array] | None = None,
    against: Sequence[str] = (),
    notes: Sequence[str] = (),
    draws: Draws | None = None,
    is_brief: bool = False,
    kernel: UserKernel | None = None,
) -> Findings:
    """Check a program on `inputs`, and if it passes, on further `draws`.

    `expected` has a user's own results, and `against` names the runtimes to cross-check with. A
    brief check is one of many, at further sizes: it takes few draws, and leaves out what is slow.
    A user's `kernel` is checked in the program's place.
    """
    program, names = subject.program, subject.program.output_names
    run = subject.make_run(inputs, tolerances)
    run.coverage = Coverage(run.function, len(inputs))
    foreign = _run_kernel(subject, run, kernel) if kernel else None
    first_check = foreign.check() if foreign else _check_program(subject, run)
    notes = [*subject.notes, *notes, describe_unchecked_meanings(run.function) or ""]
    findings = Findings(subject, run, first_check, notes=list(filter(None, notes)))
    _note_numerics(findings)
    degenerate = _find_degenerate_results(run, names)
    if draws and first_check.is_within_bounds and not findings.precision_overflows:
        _check_extra_draws(findings, draws, degenerate, is_brief, kernel)
    is_in_doubt = len(plan_of(program).launch_groups) > 1 and _may_hide_a_fault(first_check)
    if kernel and foreign:
        findings.order = None if first_check.is_within_bounds else foreign.find_matching_order()
        findings.stray_writes, remarks = kernel.take_remarks()
        findings.notes += remarks
    elif is_in_doubt or not findings.program_check.is_within_bounds:
        _find_wrong_kernel(findings)
    if findings.program_check.is_within_bounds and not findings.precision_overflows:
        _note_coverage(findings, run.coverage, degenerate)
    if expected is not None:
        _check_expected(findings, run, expected)
    for name in against:
        producer, verdicts = cross_check(subject, run, name)
        findings.cross_checks.append(
            ResultCheck(producer, dict(zip(names, verdicts)), first_check.is_image)
        )
    check_sources(findings, run, against, draws, is_brief)
    return findings


def _check_program(subject: ProgramUnderTest, run: ReferenceRun) -> ResultCheck:
    program, verdicts = subject.program, run.check(subject.program)
    # One rare rounding between kernels can move many elements in step, a little past their bounds.
    eased = ease_near_misses(verdicts)
    if eased and kernel_isolation.passes_chained_check(program, run):
        verdicts = eased
    return ResultCheck("", dict(zip(program.output_names, verdicts)), has_images(run))


def _run_kernel(subject: ProgramUnderTest, run: ReferenceRun, kernel: UserKernel) -> ForeignResults:
    plan = plan_of(subject.program)
    run.prepare_for(numerics_of_others(subject), subject.target.name)
    arguments = list(zip(run.flat_arguments, plan.arguments))
    given = kernel.call(arguments, plan.results, lambda: run.make_blank_results(subject.program))
    return ForeignResults(subject, run, given, "your kernel", "the kernel's {}")


def _check_extra_draws(
    findings: Findings,
    draws: Draws,
    degenerate: dict[str, str],
    is_brief: bool,
    kernel: UserKernel | None,
) -> None:
    """Check further inputs. The first draw that fails replaces the first run in the findings."""
    subject, names = findings.subject, findings.subject.program.output_names
    foreign = numerics_of_others(subject) if kernel else None
    for name, run in draw_extra_runs(subject, findings.run, draws, is_brief, foreign):
        findings.draws += 1
        check = (
            _run_kernel(subject, run, kernel).check() if kernel else _check_program(subject, run)
        )
        if not check.is_within_bounds:
            findings.run, findings.program_check = run, check
            findings.notes.append(
                f"it passes on the first inputs, and fails on draw {findings.draws}: {name}"
            )
            return
        for filled in degenerate.keys() - _find_degenerate_results(run, names).keys():
            del degenerate[filled]
        if check.outcome == findings.program_check.outcome == INCONCLUSIVE:
            return  # It is the graph that magnifies rounding, and not one draw.


def _may_hide_a_fault(check: ResultCheck) -> bool:
    """Return whether a check is inconclusive, or its bounds are wide enough to miss a wrong kernel."""
    tolerances = (verdict.tolerance for verdict in check.verdicts.values())
    derived = [tolerance for tolerance in tolerances if tolerance.basis != "given"]
    return not check.passed or any(
        WIDENED in x.basis or COARSE_RMS < x.rms < np.inf for x in derived
    )


def _find_degenerate_results(run: ReferenceRun, names: Sequence[str]) -> dict[str, str]:
    """Find the results whose every element is 0, NaN or infinite in the reference, and say which."""
    degenerate = {}
    for name, reference in zip(names, run.references):
        with np.errstate(invalid="ignore"):
            values = reference.astype(np.float64)
        if values.size > 1 and not (np.isfinite(values) & (values != 0)).any():
            kinds = {"0": values == 0, "NaN": np.isnan(values), "infinite": np.isinf(values)}
            degenerate[name] = " or ".join(kind for kind, places in kinds.items() if places.any())
    return degenerate


def _note_coverage(findings: Findings, coverage: Coverage, degenerate: Mapping[str, str]) -> None:
    """Record what no input reached, and which results are too degenerate to show much."""
    findings.unreached = coverage.list_gaps()
    if coverage.flat:
        fact = f"on these inputs {structure.describe(coverage.flat[0])} is nearly flat"
        findings.notes.append(f"{fact}, so wrong scores may pass")
    for name, what in degenerate.items():
        if what == "NaN" and not has_nan_literal(list_ops(findings.run.function)):
            findings.program_check = replace(
                findings.program_check, all_nan=findings.program_check.all_nan | {name}
            )
        else:
            fact = f"every element of {name} is {what} in the reference"
            findings.notes.append(f"{fact}, so this check shows little")


def _note_numerics(findings: Findings) -> None:
    """Record the first fp16 overflow, and any subnormals that the target flushes to zero."""
    subject, run = findings.subject, findings.run
    numerics = numerics_of(subject.program)
    if overflows := run.monitor.overflows:
        stored = run.find_stored_values(subject.program)
        narrowed = Rounding(run.function, numerics, stored).narrowed
        narrowed |= find_rounded_values(list_ops(run.function), run.returned)
        rounded = [op for op in overflows if op.result in narrowed or isinstance(op, mx.ConvertOp)]
        op = next(iter(rounded or overflows))
        findings.overflow = make_op_entry(op) | {"largest": overflows[op], "rounded": bool(rounded)}
        findings.overflow["made_by"] = _find_origin(op)
        findings.precision_overflows = bool(subject.precision and run.overflowing_converts)
    if numerics.flushes and not findings.program_check.is_within_bounds:
        for op in list(run.monitor.subnormal)[:1]:
            where = format_op_entry(make_op_entry(op))
            findings.notes.append(
                f"{where} has f16 subnormals, which {numerics.name} multiplies as 0"
            )


def _find_origin(op: mx.TensorOp) -> dict[str, Any] | None:
    """For a convert, return the entry of the last op before it that changes a value's magnitude."""
    if not isinstance(op, mx.ConvertOp):
        return None
    source = op.operands[0].owner
    while isinstance(source, mx.TensorOp) and is_selection(source):
        source = source.operands[0].owner
    return make_op_entry(source) if isinstance(source, mx.TensorOp) else None


def _find_wrong_kernel(findings: Findings) -> None:
    """Check each kernel in isolation, and record the first that is wrong, or why none is."""
    program, run, notes = findings.subject.program, findings.run, findings.notes
    if not findings.program_check.is_within_bounds:
        cause = find_faulty_decomposition(run.function, run.arguments, numerics_of(program))
        if cause:
            notes.append(cause)
            return
    if plan_of(program).is_checked:
        notes.append("its loop nests run as one function, so they were not tried one by one")
        return
    if not kernel_isolation.can_isolate_kernels(program, run.fusion_report):
        notes.append("its launches are not those of its graph, so they were not tried one by one")
        return
    is_inconclusive = findings.program_check.outcome == INCONCLUSIVE
    if is_inconclusive and kernel_isolation.passes_chained_check(program, run):
        findings.program_check = replace(findings.program_check, kernels_pass_in_chain=True)
        notes.append(
            "each kernel is right on what the earlier ones give it, and together they give these results"
        )
        return
    for check in kernel_isolation.check_kernels(program, run):
        if not check.passed:
            findings.wrong_kernel = check
            return
    if findings.program_check.is_within_bounds:
        notes.append("each kernel is also right by itself, on reference inputs")
    else:
        overflows = findings.overflow and findings.overflow["rounded"]
        cause = "the overflow" if overflows else "errors that pile up"
        notes.append(f"no kernel is wrong on reference inputs, which points to {cause}")


def _check_expected(findings: Findings, run: ReferenceRun, given: Mapping[str, Array]) -> None:
    """Judge a user's own results. If they fail, look for an order of arguments that explains them."""
    findings.notes += list_missing_results(findings.subject.program.output_names, given)
    results = ForeignResults(findings.subject, run, given, "your results", "the expected {}")
    findings.expected = results.check()
    if not findings.expected.is_within_bounds:
        findings.order = results.find_matching_order()
