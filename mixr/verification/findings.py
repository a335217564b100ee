"""`Findings` holds what a verification found, and formats it as text or as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import location_of
from mixr.reference.compare import Verdict
from mixr.reference.coverage import CoverageGap
from mixr.reference.derived import DerivedVerdict
from mixr.reference.rounding import EXACTLY
from mixr.reference.structure import describe
from mixr.runtime.program import plan_of
from mixr.verification import error_causes, error_patterns, kernel_isolation
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS, find_worst
from mixr.verification.precision_loss import PrecisionLoss
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.size_findings import SizeFindings
from mixr.verification.under_test import ProgramUnderTest

MAX_SHOWN_GAPS = 3
"""The text lists this many of the keys and branches that no input reached."""


def make_op_entry(op: mx.TensorOp | None) -> dict[str, Any]:
    """Return an op's name and location, as the JSON report has them."""
    return {"op": op.name if op else "a copy", "place": location_of(op)}


def format_op_entry(entry: Mapping[str, Any]) -> str:
    """Return an op's entry as text, such as "migraphx.dot at model.mlir:4:5"."""
    return entry["op"] + (f" at {entry['place']}" if entry["place"] else "")


def _format_symptoms(entry: Mapping[str, Any]) -> str:
    return "; ".join(filter(None, [entry["pattern"], entry["values"]]))


@dataclass(frozen=True)
class ResultCheck:
    """A check has a verdict on each result of one `producer`, which is "" for the program itself."""

    producer: str
    verdicts: dict[str, Verdict]
    is_image: bool = False
    all_nan: frozenset[str] = frozenset()
    """Every element of these results is NaN in the reference, so they show nothing."""
    kernels_pass_in_chain: bool = False
    """If each kernel is right on the earlier ones' outputs, bounds that are too wide do not matter."""

    @property
    def is_within_bounds(self) -> bool:
        return self.outcome != FAIL

    @property
    def passed(self) -> bool:
        return self.outcome == PASS

    @property
    def outcome(self) -> str:
        """The outcome is PASS, INCONCLUSIVE or FAIL, whichever is the worst among the results."""
        return find_worst(map(self._find_outcome, self.verdicts))

    def _find_outcome(self, name: str) -> str:
        if not self.verdicts[name].passed:
            return FAIL
        is_shown = self.kernels_pass_in_chain or self.verdicts[name].is_conclusive
        return PASS if is_shown and name not in self.all_nan else INCONCLUSIVE

    def make_entries(self) -> list[dict[str, Any]]:
        """Return the JSON report's entry for each result."""
        entries = []
        for name, verdict in self.verdicts.items():
            difference, tolerance = verdict.difference, verdict.tolerance
            entry = {
                "name": name,
                "passed": self._find_outcome(name) == PASS,
                "verdict": self._find_outcome(name),
                "unchecked": int(verdict.loose.sum()) if isinstance(verdict, DerivedVerdict) else 0,
                "rms": verdict.rms,
                "largest": difference.absolute,
                "bounds": {
                    key: getattr(tolerance, key) for key in ("rms", "atol", "rtol", "basis")
                },
            }
            if not verdict.passed:
                at = verdict.worst
                entry["worst"] = {
                    "index": list(at),
                    "actual": float(difference.actual[at]),
                    "reference": float(difference.expected[at]),
                }
                entry |= {
                    "off": int(verdict.off.sum()),
                    "share_off": float(verdict.off.mean()),
                    "pattern": error_patterns.describe_positions(verdict, self.is_image),
                    "values": error_causes.describe_values(verdict),
                }
            entries.append(entry)
        return entries

    def format_lines(self) -> Iterator[str]:
        for entry, verdict in zip(self.make_entries(), self.verdicts.values()):
            label = f"{entry['name']}, from {self.producer}" if self.producer else entry["name"]
            yield f"{entry['verdict']} {label}: {verdict}"
            basis = verdict.tolerance.basis
            plain = {"given": "the bounds are those given", EXACTLY: EXACTLY}
            yield "  " + plain.get(basis, f"the bounds follow from {basis}")
            if entry["name"] in self.all_nan:
                yield "  every element is NaN in the reference, so nothing could be checked"
            elif verdict.passed and entry["unchecked"]:
                count = f"{entry['unchecked']} of {verdict.off.size} elements"
                yield f"  rounding alone can move {count} so far that their bounds show nothing"
            elif not verdict.passed and not entry["off"]:
                yield f"  {_format_symptoms(entry)}"
            elif not verdict.passed:
                share = f"{entry['off']} of {verdict.off.size} elements ({100 * entry['share_off']:.3g}%)"
                yield f"  {share} are off: {_format_symptoms(entry)}"


@dataclass
class Findings:
    """The findings gather every check of one program, and the diagnosis of any failure."""

    subject: ProgramUnderTest
    run: ReferenceRun
    program_check: ResultCheck
    expected: ResultCheck | None = None
    """This is the check of the user's own results."""
    order: dict[str, Any] | None = None
    """With the arguments in this order, the user's results would match."""
    cross_checks: list[ResultCheck] = field(default_factory=list)
    wrong_kernel: kernel_isolation.KernelCheck | None = None
    overflow: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    precision_overflows: bool = False
    """This is true if a lower precision overflows, in the reference too."""
    draws: int = 1
    """The program ran on this many sets of inputs."""
    unreached: list[CoverageGap] = field(default_factory=list)
    importer: ImporterFindings | None = None
    loss: PrecisionLoss | None = None
    sizes: SizeFindings | None = None
    """A program with open axes is checked at several sizes, and these findings are the worst."""
    stray_writes: list[str] = field(default_factory=list)
    """Each sentence tells of memory that a user's kernel should have left alone."""

    @property
    def verdict(self) -> str:
        sources = filter(None, [self.importer, self.loss])
        if (
            self.precision_overflows
            or self.wrong_kernel
            or self.stray_writes
            or not all(each.passed for each in sources)
        ):
            return FAIL
        checks = self.program_check, *filter(None, [self.expected]), *self.cross_checks
        return find_worst(check.outcome for check in checks)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON report, whose keys docs/verifying.md lists."""

        def make_entry(check: ResultCheck) -> dict[str, Any]:
            return {"name": check.producer, "passed": check.passed, "outputs": check.make_entries()}

        expected, of_kernel = (
            None,
            {"matching_order": self.order, "stray_writes": self.stray_writes},
        )
        if self.expected:
            expected = make_entry(self.expected) | {"matching_order": self.order}
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "draws": self.draws,
            "unreached": [gap.as_dict() for gap in self.unreached],
            "outputs": self.program_check.make_entries(),
            "first_wrong_kernel": self._make_kernel_entry(),
            "first_overflow": self.overflow,
            "expected": expected,
            **(of_kernel if self.program_check.producer else {}),
            "against": list(map(make_entry, self.cross_checks)),
            "importer": self.importer.as_dict() if self.importer else None,
            "precision_loss": self.loss.as_dict() if self.loss else None,
            "notes": self.notes,
            "sizes": self.sizes.as_dict() if self.sizes else None,
        }

    def _make_kernel_entry(self) -> dict[str, Any] | None:
        if not (check := self.wrong_kernel):
            return None
        plan = plan_of(self.subject.program)
        launches, launch_groups = plan.launches, plan.launch_groups
        checked = [number for group in check.groups for number in launch_groups[group.number]]
        number = launch_groups[check.groups[-1].number][0]
        verdicts = {f"its result {i}": verdict for i, verdict in enumerate(check.verdicts)}
        ops = [op for group in check.groups for op in group.ops]
        return {
            "number": number + 1,
            "name": launches[number].kernel,
            "with": [other + 1 for other in checked if other != number],
            "perf_config": launches[number].config,
            **make_op_entry(check.groups[0].main),
            "places": list(dict.fromkeys(filter(None, map(location_of, ops)))),
            "outputs": ResultCheck("", verdicts, has_images(check.run)).make_entries(),
        }

    def _format_coverage(self) -> Iterator[str]:
        if self.draws > 1 and self.program_check.is_within_bounds:
            yield f"it is within its bounds on {self.draws} draws of the inputs"
        for gap in self.unreached[:MAX_SHOWN_GAPS]:
            yield f"not reached: {describe(gap.op)} {gap.what}"
        if more := len(self.unreached[MAX_SHOWN_GAPS:]):
            yield f"not reached: {more} more, which --json lists"

    def _format_wrong_kernel(self) -> Iterator[str]:
        if not self.wrong_kernel or not (kernel := self._make_kernel_entry()):
            return
        count = len(self.subject.program.kernels)
        earlier = "".join(f", with kernel {n}" for n in kernel["with"])
        which = f"{kernel['number']} of {count}, {kernel['name']}{earlier}"
        label = "FAIL " if self.program_check.is_within_bounds else ""
        yield f"{label}the first wrong kernel is {which}: {format_op_entry(kernel)}"
        if count <= 1:
            return  # The program's own verdict has said the rest.
        for entry, verdict in zip(kernel["outputs"], self.wrong_kernel.verdicts):
            if not verdict.passed:
                yield f"  on reference inputs: {verdict}"
                yield f"  {100 * entry['share_off']:.3g}% are off: {_format_symptoms(entry)}"

    def _format_overflow(self) -> Iterator[str]:
        if not (overflow := self.overflow):
            return
        caveat = "" if overflow["rounded"] else "; mixr keeps it in f32, but others may not"
        size = f"it reaches {overflow['largest']:.6g}, and fp16 ends at 65504{caveat}"
        label = "FAIL " if self.precision_overflows else ""
        yield f"{label}the first fp16 overflow is in {format_op_entry(overflow)}: {size}"
        if origin := overflow["made_by"]:
            yield f"  that value is made by {format_op_entry(origin)}"

    def format_lines(self) -> Iterator[str]:
        """Yield the lines that `mixr verify` prints."""
        if self.sizes:
            yield self.sizes.format_heading(self.verdict)
        # Agreeing with a reference that has itself overflowed is no PASS.
        if not (self.precision_overflows and self.program_check.is_within_bounds):
            yield from self.program_check.format_lines()
        yield from self._format_coverage()
        yield from (f"FAIL {text}" for text in self.stray_writes)
        yield from self._format_wrong_kernel()
        yield from self._format_overflow()
        if self.expected:
            yield from self.expected.format_lines()
        if order := self.order:
            how = "in alphabetical order" if order["alphabetical"] else "in another order"
            yield f"your results would match with the arguments {how}: {', '.join(order['given'])}"
            yield f"  the function takes them by position: {', '.join(order['declared'])}"
        for check in filter(None, [*self.cross_checks, self.importer, self.loss]):
            yield from check.format_lines()
        if self.sizes:
            yield from self.sizes.format_lines()
        yield from (f"note: {note}" for note in self.notes)


def has_images(run: ReferenceRun) -> bool:
    """Return whether a graph convolves or resizes, so that its axes are named as an image's."""
    return any(isinstance(op, mx.AnyConvolutionOp | mx.ResizeOp) for op in run.function.body.ops)
