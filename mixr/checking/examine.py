"""A whole verification: the checks, and the search for what explains a failure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mixr import targets
from mixr.checking import kernels, orders
from mixr.checking.bounds import Bounds
from mixr.checking.findings import Check, Findings, has_images, op_entry, op_text
from mixr.checking.opinions import opinion
from mixr.checking.subject import Subject
from mixr.checking.trial import WIDENED, Trial, foreign, numerics_of
from mixr.dialects import migraphx as mx
from mixr.errors import Error
from mixr.reference.compare import Verdict
from mixr.reference.rounding import EXACT, Rounding, kind_of
from mixr.runtime.arrays import Array, describe

WIDE = 0.2


def examine(
    subject: Subject,
    inputs: Sequence[Array],
    bounds: Bounds,
    expected: Mapping[str, Array] | None = None,
    against: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Findings:
    program, names = subject.program, subject.program.output_names
    trial = Trial.of(program, subject.function, inputs, bounds)
    own = Check("", dict(zip(names, trial.check(program))), has_images(trial))
    found = Findings(subject, trial, own, notes=list(filter(None, notes)))
    _note_hazards(found)
    # A bound that had to be widened could hide a fault that each kernel's own bound shows.
    is_wide = any(WIDENED in verdict.tolerance.basis for verdict in own.verdicts.values())
    if not own.passed or (is_wide and len(program.kernels) > 1):
        _locate(found)
    if expected is not None:
        _check_expected(found, expected)
    for name in against:
        party, verdicts = opinion(subject, trial, name)
        found.opinions.append(Check(party, dict(zip(names, verdicts)), own.is_image))
    return found


def _note_hazards(found: Findings) -> None:
    subject, trial, notes = found.subject, found.trial, found.notes
    if overflows := trial.hazards.overflows:
        rounding = Rounding(
            trial.function,
            numerics_of(subject.target),
            [*trial.stored_by(subject.program), *trial.returned],
        )
        rounded = [
            op for op in overflows if op.result in rounding.narrowed or isinstance(op, mx.ConvertOp)
        ]
        op = next(iter(rounded or overflows))
        found.overflow = op_entry(op) | {"largest": overflows[op], "rounded": bool(rounded)}
        found.overflow["made_by"] = _origin(op)
        found.is_spoilt = bool(subject.precision and trial.overflowing_converts)
    for op in list(trial.hazards.flat)[:1]:
        notes.append(
            f"on these inputs the softmax of {op_text(op_entry(op))} is nearly flat, so wrong scores may pass"
        )
    for name, reference in zip(subject.program.output_names, trial.references):
        with np.errstate(invalid="ignore"):
            values = reference.astype(np.float64)
        bound = found.own.verdicts[name].tolerance
        if WIDE < bound.rms < np.inf and bound.basis != "given" and values.any():
            notes.append(
                f"rounding alone can move {name} by {bound.rms:.2g} of its size, so its bound shows little"
            )
        elif (
            values.size > 1
            and not found.is_spoilt
            and not (np.isfinite(values) & (values != 0)).any()
        ):
            what = "0" if not values.any() else "0, NaN or infinite"
            notes.append(
                f"every element of {name} is {what} in the reference, so this check shows little"
            )
    target = subject.target
    if isinstance(target, targets.Gpu) and any(each.flushes for each in target.instructions):
        for op in list(trial.hazards.subnormal)[:1] if not found.own.passed else ():
            notes.append(
                f"{op_text(op_entry(op))} has f16 subnormals, which {target.name} multiplies as 0"
            )


def _origin(op: mx.TensorOp) -> dict[str, Any] | None:
    """For a convert, the last op before it that changes the size of a value."""
    source = op
    while source is op or isinstance(source, mx.ViewOp) or kind_of(source) in EXACT:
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
    found.wrong = next((part for part in kernels.parts(program, trial) if not part.passed), None)
    if not found.wrong and found.own.passed:
        found.notes.append("each kernel is also right by itself, on reference inputs")
    elif not found.wrong:
        cause = (
            "the overflow"
            if found.overflow and found.overflow["rounded"]
            else "errors that pile up"
        )
        found.notes.append(f"no kernel is wrong on reference inputs, which points to {cause}")


def _check_expected(found: Findings, given: Mapping[str, Array]) -> None:
    subject, trial = found.subject, found.trial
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
    if found.expected.passed:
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
