"""What a verification found, as text and as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import location_of
from mixr.reference.compare import Verdict
from mixr.reference.coverage import Gap
from mixr.reference.derived import DerivedVerdict
from mixr.reference.rounding import EXACTLY
from mixr.reference.structure import describe
from mixr.runtime.program import plan_of
from mixr.verification import error_patterns, kernel_isolation
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS, find_worst
from mixr.verification.precision_loss import PrecisionLoss
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest

MOST_GAPS = 3
"""How many of the parts that no input reached are printed."""


def make_op_entry(op: mx.TensorOp | None) -> dict[str, Any]:
    return {"op": op.name if op else "a copy", "place": location_of(op)}


def format_op_entry(entry: Mapping[str, Any]) -> str:
    return entry["op"] + (f" at {entry['place']}" if entry["place"] else "")


def _symptoms(entry: Mapping[str, Any]) -> str:
    return "; ".join(filter(None, [entry["pattern"], entry["values"]]))


@dataclass(frozen=True)
class ResultCheck:
    """Of one party's results against the reference."""

    producer: str
    verdicts: dict[str, Verdict]
    is_image: bool = False
    blank: frozenset[str] = frozenset()
    """The results of which the reference is all NaN."""
    is_vouched_for: bool = False
    """Whether its kernels, checked in a chain, show what bounds that are too wide do not."""

    @property
    def is_within_bounds(self) -> bool:
        return self.outcome != FAIL

    @property
    def passed(self) -> bool:
        return self.outcome == PASS

    @property
    def outcome(self) -> str:
        return find_worst(map(self._find_outcome, self.verdicts))

    def _find_outcome(self, name: str) -> str:
        if not self.verdicts[name].passed:
            return FAIL
        is_shown = self.is_vouched_for or self.verdicts[name].is_conclusive
        return PASS if is_shown and name not in self.blank else INCONCLUSIVE

    def entries(self) -> list[dict[str, Any]]:
        entries = []
        for name, verdict in self.verdicts.items():
            d, bound = verdict.difference, verdict.tolerance
            entry = {
                "name": name,
                "passed": self._find_outcome(name) == PASS,
                "verdict": self._find_outcome(name),
                "unchecked": int(verdict.loose.sum()) if isinstance(verdict, DerivedVerdict) else 0,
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
                    "pattern": error_patterns.where(verdict, self.is_image),
                    "values": error_patterns.how(verdict),
                }
            entries.append(entry)
        return entries

    def format_lines(self) -> Iterator[str]:
        for entry, verdict in zip(self.entries(), self.verdicts.values()):
            label = entry["name"] + f", from {self.producer}" * bool(self.producer)
            yield f"{entry['verdict']} {label}: {verdict}"
            basis = verdict.tolerance.basis
            plain = {"given": "the bounds are those given", EXACTLY: EXACTLY}
            yield "  " + plain.get(basis, f"the bounds follow from {basis}")
            if entry["name"] in self.blank:
                yield "  every element is NaN in the reference, so nothing could be checked"
            elif verdict.passed and entry["unchecked"]:
                count = f"{entry['unchecked']} of {verdict.off.size} elements"
                yield f"  rounding alone can move {count} so far that their bounds show nothing"
            elif not verdict.passed and not entry["off"]:
                yield f"  {_symptoms(entry)}"
            elif not verdict.passed:
                share = f"{entry['off']} of {verdict.off.size} elements ({100 * entry['share_off']:.3g}%)"
                yield f"  {share} are off: {_symptoms(entry)}"


@dataclass
class Findings:
    subject: ProgramUnderTest
    run: ReferenceRun
    program_check: ResultCheck
    expected: ResultCheck | None = None
    order: dict[str, Any] | None = None
    cross_checks: list[ResultCheck] = field(default_factory=list)
    wrong_kernel: kernel_isolation.KernelCheck | None = None
    overflow: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    precision_overflows: bool = False
    """Whether a lower precision overflows, in the reference too."""
    draws: int = 1
    """How many sets of inputs the program ran on."""
    unreached: list[Gap] = field(default_factory=list)
    importer: ImporterFindings | None = None
    loss: PrecisionLoss | None = None

    @property
    def verdict(self) -> str:
        sources = filter(None, [self.importer, self.loss])
        if (
            self.precision_overflows
            or self.wrong_kernel
            or not all(each.passed for each in sources)
        ):
            return FAIL
        checks = self.program_check, *filter(None, [self.expected]), *self.cross_checks
        return find_worst(check.outcome for check in checks)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def as_dict(self) -> dict[str, Any]:
        def other(check: ResultCheck) -> dict[str, Any]:
            return {"name": check.producer, "passed": check.passed, "outputs": check.entries()}

        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "draws": self.draws,
            "unreached": [gap.as_dict() for gap in self.unreached],
            "outputs": self.program_check.entries(),
            "first_wrong_kernel": self._kernel(),
            "first_overflow": self.overflow,
            "expected": self.expected and other(self.expected) | {"matching_order": self.order},
            "against": list(map(other, self.cross_checks)),
            "importer": self.importer and self.importer.as_dict(),
            "precision_loss": self.loss and self.loss.as_dict(),
            "notes": self.notes,
        }

    def _kernel(self) -> dict[str, Any] | None:
        if not (part := self.wrong_kernel):
            return None
        number, launches = part.groups[-1].number, plan_of(self.subject.program).launches
        verdicts = {f"its result {i}": verdict for i, verdict in enumerate(part.verdicts)}
        ops = [op for group in part.groups for op in group.ops]
        return {
            "number": number + 1,
            "name": launches[number].kernel,
            "with": [group.number + 1 for group in part.groups[:-1]],
            "perf_config": launches[number].config,
            **make_op_entry(part.groups[0].main),
            "places": list(dict.fromkeys(filter(None, map(location_of, ops)))),
            "outputs": ResultCheck("", verdicts, has_images(part.run)).entries(),
        }

    def _coverage_lines(self) -> Iterator[str]:
        if self.draws > 1 and self.program_check.is_within_bounds:
            yield f"it is within its bounds on {self.draws} draws of the inputs"
        for gap in self.unreached[:MOST_GAPS]:
            yield f"not reached: {describe(gap.op)} {gap.what}"
        if more := len(self.unreached[MOST_GAPS:]):
            yield f"not reached: {more} more, which --json lists"

    def format_lines(self) -> Iterator[str]:
        yield from (
            ()
            if self.precision_overflows and self.program_check.is_within_bounds
            else self.program_check.format_lines()
        )
        yield from self._coverage_lines()
        if (kernel := self._kernel()) and self.wrong_kernel:
            count = len(self.subject.program.kernels)
            began = "".join(f", with kernel {n}" for n in kernel["with"])
            which = f"{kernel['number']} of {count}, {kernel['name']}{began}"
            label = "FAIL " if self.program_check.is_within_bounds else ""
            yield f"{label}the first wrong kernel is {which}: {format_op_entry(kernel)}"
            for entry, verdict in (
                zip(kernel["outputs"], self.wrong_kernel.verdicts) if count > 1 else ()
            ):
                if not verdict.passed:
                    yield f"  on reference inputs: {verdict}"
                    yield f"  {100 * entry['share_off']:.3g}% are off: {_symptoms(entry)}"
        if overflow := self.overflow:
            harm = "" if overflow["rounded"] else "; mixr keeps it in f32, but others may not"
            size = f"it reaches {overflow['largest']:.6g}, and fp16 ends at 65504{harm}"
            label = "FAIL " if self.precision_overflows else ""
            yield f"{label}the first fp16 overflow is in {format_op_entry(overflow)}: {size}"
            if origin := overflow["made_by"]:
                yield f"  that value is made by {format_op_entry(origin)}"
        if self.expected:
            yield from self.expected.format_lines()
        if order := self.order:
            how = "in alphabetical order" if order["alphabetical"] else "in another order"
            yield f"your results would match with the arguments {how}: {', '.join(order['given'])}"
            yield f"  the function takes them by position: {', '.join(order['declared'])}"
        for check in self.cross_checks:
            yield from check.format_lines()
        for each in filter(None, [self.importer, self.loss]):
            yield from each.format_lines()
        yield from (f"note: {note}" for note in self.notes)


def has_images(trial: ReferenceRun) -> bool:
    return any(isinstance(op, mx.AnyConvolutionOp | mx.ResizeOp) for op in trial.function.body.ops)
