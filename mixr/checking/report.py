"""A whole verification: the checks, what explains a failure, and both as text and as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mixr import targets
from mixr.checking import kernels, orders, patterns
from mixr.checking.bounds import Bounds
from mixr.checking.opinions import opinion
from mixr.checking.subject import Subject
from mixr.checking.trial import WIDENED, Trial, foreign, numerics_of
from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import place_of
from mixr.errors import Error, printable
from mixr.reference.compare import Verdict
from mixr.reference.rounding import EXACT, Rounding, kind_of
from mixr.runtime.arrays import Array, describe

WIDE = 0.2


def op_entry(op: mx.TensorOp | None) -> dict[str, Any]:
    return {"op": op.name if op else "a copy", "place": place_of(op)}


def op_text(entry: Mapping[str, Any]) -> str:
    return entry["op"] + (f" at {entry['place']}" if entry["place"] else "")


@dataclass(frozen=True)
class Check:
    """Of one party's results against the reference."""

    party: str
    verdicts: dict[str, Verdict]
    is_image: bool = False

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts.values())

    def entries(self) -> list[dict[str, Any]]:
        entries = []
        for name, verdict in self.verdicts.items():
            d, bound = verdict.difference, verdict.tolerance
            entry = {
                "name": name,
                "passed": verdict.passed,
                "rms": verdict.rms,
                "largest": d.absolute,
            }
            entry |= {
                "bounds": {key: getattr(bound, key) for key in ("rms", "atol", "rtol", "basis")}
            }
            if not verdict.passed:
                at = verdict.worst
                entry["worst"] = {
                    "index": list(at),
                    "actual": float(d.actual[at]),
                    "reference": float(d.expected[at]),
                }
                entry |= {"off": int(verdict.off.sum()), "share_off": float(verdict.off.mean())}
                entry |= {
                    "pattern": patterns.where(verdict, self.is_image),
                    "values": patterns.how(verdict),
                }
            entries.append(entry)
        return entries

    def lines(self) -> Iterator[str]:
        for entry, verdict in zip(self.entries(), self.verdicts.values()):
            label = entry["name"] + f", from {self.party}" * bool(self.party)
            yield f"{'PASS' if verdict.passed else 'FAIL'} {label}: {verdict}"
            basis = verdict.tolerance.basis
            yield (
                "  the bounds are those given"
                if basis == "given"
                else f"  the bounds follow from {basis}"
            )
            if not verdict.passed:
                share = f"{entry['off']} of {verdict.off.size} elements ({100 * entry['share_off']:.3g}%)"
                yield f"  {share} are off: " + "; ".join(
                    filter(None, [entry["pattern"], entry["values"]])
                )


@dataclass
class Report:
    """What `mixr.verify` found. See docs/verifying.md."""

    _subject: Subject
    _trial: Trial
    _own: Check
    _expected: Check | None = None
    _order: dict[str, Any] | None = None
    _opinions: list[Check] = field(default_factory=list)
    _wrong: kernels.Part | None = None
    _overflow: dict[str, Any] | None = None
    _notes: list[str] = field(default_factory=list)
    _is_spoilt: bool = False
    """Whether a lower precision overflows, in the reference too."""

    @property
    def passed(self) -> bool:
        checks = self._own, *filter(None, [self._expected]), *self._opinions
        return all(check.passed for check in checks) and not self._is_spoilt and not self._wrong

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def as_dict(self) -> dict[str, Any]:
        def other(check: Check) -> dict[str, Any]:
            return {"name": check.party, "passed": check.passed, "outputs": check.entries()}

        return {
            "passed": self.passed,
            "outputs": self._own.entries(),
            "first_wrong_kernel": self._kernel(),
            "first_overflow": self._overflow,
            "expected": self._expected and other(self._expected) | {"matching_order": self._order},
            "against": list(map(other, self._opinions)),
            "notes": self._notes,
        }

    def _kernel(self) -> dict[str, Any] | None:
        if not (part := self._wrong):
            return None
        number, launches = part.groups[-1].number, self._subject.program._plan.launches
        verdicts = {f"its result {i}": verdict for i, verdict in enumerate(part.verdicts)}
        ops = [op for group in part.groups for op in group.ops]
        return {
            "number": number + 1,
            "name": launches[number].kernel,
            "with": [group.number + 1 for group in part.groups[:-1]],
            "perf_config": launches[number].config,
            **op_entry(part.groups[0].main),
            "places": list(dict.fromkeys(filter(None, map(place_of, ops)))),
            "outputs": Check("", verdicts, _has_images(part.trial)).entries(),
        }

    def _lines(self) -> Iterator[str]:
        yield from () if self._is_spoilt and self._own.passed else self._own.lines()
        if (kernel := self._kernel()) and self._wrong:
            count = len(self._subject.program.kernels)
            began = "".join(f", with kernel {n}" for n in kernel["with"])
            which = f"{kernel['number']} of {count}, {kernel['name']}{began}"
            yield f"{'FAIL ' * self._own.passed}the first wrong kernel is {which}: {op_text(kernel)}"
            for entry, verdict in zip(kernel["outputs"], self._wrong.verdicts) if count > 1 else ():
                if not verdict.passed:
                    yield f"  on reference inputs: {verdict}"
                    yield f"  {100 * entry['share_off']:.3g}% are off: " + "; ".join(
                        filter(None, [entry["pattern"], entry["values"]])
                    )
        if overflow := self._overflow:
            harm = "" if overflow["rounded"] else "; mixr keeps it in f32, but others may not"
            size = f"it reaches {overflow['largest']:.6g}, and fp16 ends at 65504{harm}"
            yield f"{'FAIL ' * self._is_spoilt}the first fp16 overflow is in {op_text(overflow)}: {size}"
            if origin := overflow["made_by"]:
                yield f"  that value is made by {op_text(origin)}"
        if self._expected:
            yield from self._expected.lines()
        if order := self._order:
            how = "in alphabetical order" if order["alphabetical"] else "in another order"
            yield f"your results would match with the arguments {how}: {', '.join(order['given'])}"
            yield f"  the function takes them by position: {', '.join(order['declared'])}"
        for check in self._opinions:
            yield from check.lines()
        yield from (f"note: {note}" for note in self._notes)


def _has_images(trial: Trial) -> bool:
    return any(isinstance(op, mx.AnyConvolutionOp | mx.ResizeOp) for op in trial.function.body.ops)


def examine(
    subject: Subject,
    inputs: Sequence[Array],
    bounds: Bounds,
    expected: Mapping[str, Array] | None = None,
    against: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Report:
    program, names = subject.program, subject.program.output_names
    trial = Trial.of(program, subject.function, inputs, bounds)
    own = Check("", dict(zip(names, trial.check(program))), _has_images(trial))
    report = Report(subject, trial, own, _notes=list(filter(None, notes)))
    _note_hazards(report)
    # A bound that had to be widened could hide a fault that each kernel's own bound shows.
    is_wide = any(WIDENED in verdict.tolerance.basis for verdict in own.verdicts.values())
    if not own.passed or (is_wide and len(program.kernels) > 1):
        _locate(report)
    if expected is not None:
        _check_expected(report, expected)
    for name in against:
        party, verdicts = opinion(subject, trial, name)
        report._opinions.append(Check(party, dict(zip(names, verdicts)), own.is_image))
    return report


def _note_hazards(report: Report) -> None:
    subject, trial, notes = report._subject, report._trial, report._notes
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
        report._overflow = op_entry(op) | {"largest": overflows[op], "rounded": bool(rounded)}
        report._overflow["made_by"] = _origin(op)
        report._is_spoilt = bool(subject.precision and trial.overflowing_converts)
    for op in list(trial.hazards.flat)[:1]:
        notes.append(
            f"on these inputs the softmax of {op_text(op_entry(op))} is nearly flat, so wrong scores may pass"
        )
    for name, reference in zip(subject.program.output_names, trial.references):
        with np.errstate(invalid="ignore"):
            values = reference.astype(np.float64)
        bound = report._own.verdicts[name].tolerance
        if WIDE < bound.rms < np.inf and bound.basis != "given" and values.any():
            notes.append(
                f"rounding alone can move {name} by {bound.rms:.2g} of its size, so its bound shows little"
            )
        elif (
            values.size > 1
            and not report._is_spoilt
            and not (np.isfinite(values) & (values != 0)).any()
        ):
            what = "0" if not values.any() else "0, NaN or infinite"
            notes.append(
                f"every element of {name} is {what} in the reference, so this check shows little"
            )
    target = subject.target
    if isinstance(target, targets.Gpu) and any(each.flushes for each in target.instructions):
        for op in list(trial.hazards.subnormal)[:1] if not report._own.passed else ():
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


def _locate(report: Report) -> None:
    program, trial = report._subject.program, report._trial
    if not kernels.can_be_split(program, trial.account):
        report._notes.append(
            "its launches are not those of its graph, so they were not tried one by one"
        )
        return
    report._wrong = next((part for part in kernels.parts(program, trial) if not part.passed), None)
    if not report._wrong and report._own.passed:
        report._notes.append("each kernel is also right by itself, on reference inputs")
    elif not report._wrong:
        cause = (
            "the overflow"
            if report._overflow and report._overflow["rounded"]
            else "errors that pile up"
        )
        report._notes.append(f"no kernel is wrong on reference inputs, which points to {cause}")


def _check_expected(report: Report, given: Mapping[str, Array]) -> None:
    subject, trial = report._subject, report._trial
    tensors, results = subject.program._plan.results, list(trial.whole_references)
    for i, tensor in enumerate(tensors):
        if (array := given.get(tensor.name)) is not None:
            if array.shape != tensor.shape or array.dtype.kind not in "fiubV":
                wanted, found = (
                    describe(tensor.shape, tensor.dtype.numpy),
                    describe(array.shape, array.dtype),
                )
                raise Error(f"the expected {tensor.name} must be {wanted}, but is {found}")
            with np.errstate(all="ignore"):
                results[i] = array.astype(results[i].dtype) if tensor.dtype.is_float else array

    def judged(each: Trial) -> dict[str, Verdict]:
        verdicts = each.judge(
            results, foreign("other compilers", subject.target), subject.target.name
        )
        return {t.name: verdict for t, verdict in zip(tensors, verdicts) if t.name in given}

    report._expected = Check("your results", judged(trial), report._own.is_image)
    if report._expected.passed:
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
        report._order = {
            "given": [names[i] for i in order],
            "declared": names,
            "alphabetical": is_sorted,
        }
