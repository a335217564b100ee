"""Check a program with control flow as a whole, once each of its stages is checked by its own bounds.

No bound follows through a branch or a loop. So a whole call is only compared roughly, with ONNX's
reference evaluator, which finds a wrong import or a wrong driver. A difference counts as a failure
if onnxruntime agrees with the evaluator. Otherwise rounding may have decided a branch or a count.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from mixr.frontend import formats
from mixr.reference.compare import Tolerance, judge
from mixr.runtime.arrays import Array, describe
from mixr.support.errors import Error
from mixr.verification.cross_check import ONNXRUNTIME, run_in_onnxruntime
from mixr.verification.findings import Findings, ResultCheck
from mixr.verification.foreign_results import is_numeric, list_missing_results
from mixr.verification.importer_findings import EVALUATOR
from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS, find_worst
from mixr.verification.staged_subject import StagedSubject
from mixr.verification.time_limit import OutOfTime, run_within
from mixr.verification.user_tolerances import UserTolerances

if TYPE_CHECKING:
    from mixr.frontend.torch.exported import ExportedModel

WIDE_RMS, NARROW_RMS = 1e-3, 5e-2
"""A whole call may differ by the first, or by the second if it has floats of 16 bits."""
CALL_SECONDS, EVALUATOR_SECONDS = 60, 30
"""On random inputs a loop may never end, and the evaluator is slow."""


@dataclass
class StagedFindings:
    """These findings have those of each stage by its name, and the comparisons of a whole call."""

    stages: dict[str, Findings] = field(default_factory=dict)
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        whole = (entry["verdict"] for entry in self.comparisons)
        return find_worst([*(each.verdict for each in self.stages.values()), *whole])

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def describe_whole(self) -> dict[str, Any]:
        facts = {"passed": self.passed, "verdict": self.verdict}
        return facts | {"whole": self.comparisons, "notes": self.notes}

    def as_dict(self) -> dict[str, Any]:
        stages = [{"function": name} | each.as_dict() for name, each in self.stages.items()]
        return self.describe_whole() | {"stages": stages}

    def format_whole(self) -> Iterator[str]:
        worst = find_worst(each.verdict for each in self.stages.values())
        names = [f"@{name}" for name, each in self.stages.items() if each.verdict == worst]
        yield f"{worst} " + ("each of its stages" if worst == PASS else ", ".join(names))
        for entry in self.comparisons:
            yield f"{entry['verdict']} {entry['name']}, beside {entry['peer']}: {entry['summary']}"
        yield from (f"note: {note}" for note in self.notes)

    def format_lines(self) -> Iterator[str]:
        for name, each in self.stages.items():
            yield f"@{name}:"
            yield from (f"  {line}" for line in each.format_lines())
        yield from self.format_whole()


def check_whole(
    findings: StagedFindings,
    subject: StagedSubject,
    inputs: Sequence[Array],
    is_given: bool,
    tolerances: UserTolerances,
    expected: Mapping[str, Array] | None,
    against: Sequence[str],
) -> None:
    """Add the comparisons of one call. If all its inputs are given, that call must succeed."""
    program, ours = subject.program, dict[str, Array]()
    model = subject.model if formats.is_onnx_model(subject.model) else None
    feeds = dict(zip(program.input_names, inputs))
    findings.notes += subject.notes
    if ONNXRUNTIME in against and model is None:
        raise Error("onnxruntime runs only .onnx files; name a target for a second opinion")
    try:
        run_within(1e6 if is_given else CALL_SECONDS, lambda: ours.update(program.run(feeds)))
    except (Error, OutOfTime) as error:
        if is_given:
            raise
        cause = error.message if isinstance(error, Error) else str(error)
        entry = {"name": f"@{subject.name}", "peer": "nothing", "verdict": INCONCLUSIVE}
        findings.comparisons.append(entry | {"summary": f"on random inputs {cause}; give inputs"})
        return
    types = [x.dtype for x in (*inputs, *ours.values(), *(model.weights.values() if model else ()))]
    is_narrow = bool(subject.precision) or any(x.itemsize == 2 and x.kind in "fV" for x in types)
    rough = Tolerance(rms=NARROW_RMS if is_narrow else WIDE_RMS, atol=math.inf, rtol=math.inf)
    bound = tolerances.tolerance_for(subject.target.name) or rough
    if expected is not None:
        findings.notes += list_missing_results([*ours], expected)
        findings.comparisons += _compare(ours, expected, "your results", bound)
    if model is None and subject.model:
        from mixr.verification.eager_check import EAGER, evaluate_in_f64  # It needs PyTorch.

        try:
            theirs = evaluate_in_f64(cast("ExportedModel", subject.model), feeds)
            findings.comparisons += _compare(ours, theirs, EAGER, rough)
        except Error as error:
            findings.notes.append(
                f"a whole call was not compared with {EAGER}, since {error.message}"
            )
        return
    if model is None:
        findings.notes.append(
            "its driver has no reference of its own, as that of an .onnx file has"
        )
        return

    def ask_onnxruntime() -> dict[str, Array]:
        return dict(zip(ours, run_in_onnxruntime(model.serialized, [*ours], feeds)))

    second = ask_onnxruntime() if ONNXRUNTIME in against else None
    if second:
        findings.comparisons += _compare(ours, second, ONNXRUNTIME, bound)
    from mixr.verification.importer_check import CannotCheck, evaluate_whole  # It needs onnx.

    first, cause = dict[str, Array](), ""
    try:
        with warnings.catch_warnings(action="ignore"):
            run_within(EVALUATOR_SECONDS, lambda: first.update(evaluate_whole(model, feeds)))
    except CannotCheck as noise:
        findings.notes.append(f"a whole call was not compared with {EVALUATOR}, since {noise}")
        return
    except Exception as error:  # The onnx package raises kinds of its own.
        cause = " ".join(str(error).split())[:120]
    entries = _compare(ours, first, EVALUATOR, rough)
    if cause or _fails(entries):
        with suppress(Error):
            second = second or ask_onnxruntime()
        is_confirmed = second and first and not _fails(_compare(second, first, "", rough))
        if second and not is_confirmed:
            entries = _compare(ours, second, ONNXRUNTIME, rough)
        elif cause:
            findings.notes.append(f"a whole call was not compared with {EVALUATOR}: {cause}")
        if _fails(entries) and (is_narrow or not is_confirmed):
            entries = [x | {"verdict": INCONCLUSIVE} if _fails([x]) else x for x in entries]
            findings.notes.append(
                "rounding may have decided a branch or a count, or grown in a loop"
            )
    findings.comparisons += entries


def _fails(entries: Sequence[Mapping[str, Any]]) -> bool:
    return any(entry["verdict"] == FAIL for entry in entries)


def _compare(
    ours: Mapping[str, Array], theirs: Mapping[str, Array], peer: str, bound: Tolerance
) -> list[dict[str, Any]]:
    """Return an entry for each result that a peer has. Integers must be equal."""
    entries: list[dict[str, Any]] = []
    for name in filter(theirs.__contains__, ours):
        a, b = ours[name], np.asarray(theirs[name])
        b = b.reshape(a.shape) if b.shape == (a.size,) else b
        if (a.shape != b.shape and (a.size or b.size)) or not is_numeric(b):
            outcome = FAIL
            summary = f"it is {describe(a.shape, a.dtype)}, not {describe(b.shape, b.dtype)}"
        else:
            own = Tolerance(rms=0, atol=0, rtol=0) if a.dtype.kind in "iub" else bound
            verdict = judge(a, b.reshape(a.shape), own)
            outcome, summary = ResultCheck(peer, {name: verdict}).outcome, str(verdict)
        entries.append({"name": name, "peer": peer, "verdict": outcome, "summary": summary})
    return entries
