"""`ImporterFindings` holds what the check of an importer found, as text or as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mixr.verification.cross_check import ONNXRUNTIME

EVALUATOR = "ONNX's reference evaluator"
SHOWN_NODES = 3


@dataclass
class ImporterFindings:
    """The findings have the first difference from another runtime, and what could not be checked."""

    skipped: str | None = None
    """If there was no check, this says why."""
    difference: str | None = None
    node: str | None = None
    """This is the first node that is imported wrongly."""
    is_wrong_alone: bool = True
    """This is true if that node is wrong by itself, and not only together with those before it."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """mixr's own value stood in for these nodes, each for the reason given."""
    confirmed_by_onnxruntime: list[str] = field(default_factory=list)
    """onnxruntime confirms these nodes, on which the evaluator differs, fails or is too slow."""
    oracle: str = EVALUATOR
    """This names the runtime."""

    @property
    def passed(self) -> bool:
        return self.difference is None

    def note_confirmed(self, node: str) -> None:
        if node not in self.confirmed_by_onnxruntime[-1:]:
            self.confirmed_by_onnxruntime.append(node)

    def as_dict(self) -> dict[str, Any]:
        return {
            "checked": self.skipped is None,
            "passed": None if self.skipped else self.passed,
            "reason": self.skipped or self.difference,
            "first_wrong_node": self.node,
            "unchecked": [{"node": node, "reason": why} for node, why in self.unchecked.items()],
            "by_onnxruntime": self.confirmed_by_onnxruntime,
        }

    def format_lines(self) -> Iterator[str]:
        if self.skipped:
            yield f"note: the importer was not checked against {self.oracle}, since {self.skipped}"
        elif not self.passed:
            yield f"FAIL the importer differs from {self.oracle}: {self.difference}"
            if self.node:
                how = "" if self.is_wrong_alone else ", though it is right by itself"
                yield f"  the first node that is imported wrongly is {self.node}{how}"
        else:
            yield f"the importer agrees with {self.oracle}"
            yield from (f"  {line}" for line in self._format_exceptions())

    def _format_exceptions(self) -> Iterator[str]:
        for node, why in list(self.unchecked.items())[:SHOWN_NODES]:
            yield f"{node} is not checked: {why}"
        if (more := len(self.unchecked) - SHOWN_NODES) > 0:
            yield f"{more} more nodes are not checked, which --json lists"
        if self.confirmed_by_onnxruntime:
            first, *rest = self.confirmed_by_onnxruntime
            others = f" and {len(rest)} more" if rest else ""
            yield f"for {first}{others}, {ONNXRUNTIME} stood in for the evaluator"
