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
from mixr.reference.rounding import Rounding
from mixr.reference.structure import has_nan_literal, list_ops
from mixr.runtime.arrays import Array, describe
from mixr.support.errors import Error
from mixr.verification import kernels, orders
from mixr.verification.bounds import Bounds
from mixr.verification.findings import Check, Findings, has_images, op_entry, op_text
from mixr.verification.further import draw_further_trials
from mixr.verification.opinions import make_unrounded_trial, opinion
from mixr.verification.outcomes import INCONCLUSIVE
from mixr.verification.sources import check_sources
from mixr.verification.trial import Trial, foreign, numerics_of
from mixr.verification.under_test import ProgramUnderTest

COARSE = 0.02
"""A result whose RMS error may be this share of it can hide a fault in one of its kernels."""


def examine(
    subject: ProgramUnderTest,
    inputs: Sequence[Array],
    bounds: Bounds,
    expected: Mapping[str, Array] | None = None,
    against: Sequence[str] = (),
    notes: Sequence[str] = (),
    draws: Draws | None = None,
) -> Findings:
    """Check a program on some inputs, and if it passes, on further `draws`."""
    program, names = subject.program, subject.program.output_names
    trial = Trial.of(program, subject.function, inputs, bounds)
    trial.coverage = Coverage(trial.function, len(inputs))
    own = _check_program(subject, trial)
    found = Findings(subject, trial, own, notes=list(filter(None, notes)))
    _note_hazards(found)
    blanks = _find_blanks(trial, names)
    if draws and own.is_within_bounds and not found.is_spoilt:
        _check_further(found, draws, blanks)
    if not found.own.is_within_bounds or (len(program.kernels) > 1 and _may_hide_a_fault(own)):
        _locate(found)
    if found.own.is_within_bounds and not found.is_spoilt:
        _note_coverage(found, trial.coverage, blanks)
    if expected is not None:
        _check_expected(found, trial, expected)
    for name in against:
        party, verdicts = opinion(subject, trial, name)
        found.opinions.append(Check(party, dict(zip(names, verdicts)), own.is_image))
    check_sources(found, trial, against, draws)
    return found


def _check_program(subject: ProgramUnderTest, trial: Trial) -> Check:
    program, verdicts = subject.program, trial.check(subject.program)
    # One rare rounding between kernels can move many elements in step, a little past their bounds.
    if (eased := ease_near_misses(verdicts)) and kernels.can_vouch(program, trial):
        verdicts = eased
    return Check("", dict(zip(program.output_names, verdicts)), has_images(trial))


def _check_further(found: Findings, draws: Draws, blanks: dict[str, str]) -> None:
    """Stop at the first draw that fails, which then stands in the findings for the first."""
    names = found.subject.program.output_names
    for name, trial in draw_further_trials(found.subject, found.trial, draws):
        found.draws += 1
        if not (check := _check_program(found.subject, trial)).is_within_bounds:
            found.trial, found.own = trial, check
            found.notes.append(
                f"it passes on the first inputs, and fails on draw {found.draws}: {name}"
            )
            return
        for filled in blanks.keys() - _find_blanks(trial, names).keys():
            del blanks[filled]
        if check.outcome == found.own.outcome == INCONCLUSIVE:
            return  # It is the graph that magnifies rounding, and not one draw.


def _may_hide_a_fault(check: Check) -> bool:
    bounds = (verdict.tolerance for verdict in check.verdicts.values())
    derived = [bound for bound in bounds if bound.basis != "given"]
    return not check.passed or any(WIDENED in x.basis or COARSE < x.rms < np.inf for x in derived)


def _find_blanks(trial: Trial, names: Sequence[str]) -> dict[str, str]:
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
        if what == "NaN" and not has_nan_literal(list_ops(found.trial.function)):
            found.own = replace(found.own, blank=found.own.blank | {name})
        else:
            fact = f"every element of {name} is {what} in the reference"
            found.notes.append(f"{fact}, so this check shows little")


def _note_hazards(found: Findings) -> None:
    subject, trial = found.subject, found.trial
    numerics = numerics_of(subject.program)
    if overflows := trial.hazards.overflows:
        narrowed = Rounding(trial.function, numerics, trial.stored_by(subject.program)).narrowed
        narrowed |= find_rounded_values(list_ops(trial.function), trial.returned)
        rounded = [op for op in overflows if op.result in narrowed or isinstance(op, mx.ConvertOp)]
        op = next(iter(rounded or overflows))
        found.overflow = op_entry(op) | {"largest": overflows[op], "rounded": bool(rounded)}
        found.overflow["made_by"] = _origin(op)
        found.is_spoilt = bool(subject.precision and trial.overflowing_converts)
    if numerics.flushes and not found.own.is_within_bounds:
        for op in list(trial.hazards.subnormal)[:1]:
            where = op_text(op_entry(op))
            found.notes.append(f"{where} has f16 subnormals, which {numerics.name} multiplies as 0")


def _origin(op: mx.TensorOp) -> dict[str, Any] | None:
    """For a convert, the last op before it that changes the size of a value."""
    source = op
    while source is op or is_selection(source):
        if not isinstance(op, mx.ConvertOp) or not isinstance(
            source := source.operands[0].owner, mx.TensorOp
        ):
            return None
    return op_entry(source)


def _locate(found: Findings) -> None:
    program, trial = found.subject.program, found.trial
    if not kernels.can_be_split(program, trial.account):
        found.notes.append(
            "its launches are not those of its graph, so they were not tried one by one"
        )
        return
    if found.own.outcome == INCONCLUSIVE and kernels.can_vouch(program, trial):
        found.own = replace(found.own, is_vouched_for=True)
        found.notes.append(
            "each kernel is right on what the earlier ones give it, and together they give these results"
        )
        return
    found.wrong = next((part for part in kernels.parts(program, trial) if not part.passed), None)
    if not found.wrong and found.own.is_within_bounds:
        found.notes.append("each kernel is also right by itself, on reference inputs")
    elif not found.wrong:
        cause = (
            "the overflow"
            if found.overflow and found.overflow["rounded"]
            else "errors that pile up"
        )
        found.notes.append(f"no kernel is wrong on reference inputs, which points to {cause}")


def _check_expected(found: Findings, trial: Trial, given: Mapping[str, Array]) -> None:
    subject = found.subject
    tensors, results = subject.program._plan.results, list(trial.whole_references)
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

    def judged(each: Trial) -> dict[str, Verdict]:
        verdicts = each.judge(
            results, foreign("other compilers", subject.target), subject.target.name
        )
        return {t.name: verdict for t, verdict in zip(tensors, verdicts) if t.name in given}

    found.expected = Check("your results", judged(trial), found.own.is_image)
    if not found.expected.is_within_bounds and subject.unrounded:
        # Results in full precision are right too.
        full = replace(found.expected, verdicts=judged(make_unrounded_trial(subject, trial)))
        is_better = full.is_within_bounds and not trial.bounds.on(subject.target.name)
        found.expected = full if is_better else found.expected
    if found.expected.is_within_bounds:
        return
    names, compared = (
        subject.program.input_names,
        [i for i, t in enumerate(tensors) if t.name in given],
    )
    order = orders.matching_order(
        trial, names, results, compared, lambda each: list(judged(each).values())
    )
    if order:
        is_sorted = order in orders.alphabetical(trial, names)
        found.order = {
            "given": [names[i] for i in order],
            "declared": names,
            "alphabetical": is_sorted,
        }
