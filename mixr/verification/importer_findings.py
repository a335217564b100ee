"""What the check of the ONNX importer found, as text and as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mixr.verification.cross_check import ONNXRUNTIME

EVALUATOR = "ONNX's reference evaluator"
SHOWN_NODES = 3


@dataclass
class ImporterFindings:
    skipped: str | None = None
    """Why there was no check."""
    difference: str | None = None
    node: str | None = None
    """The first that is imported wrongly."""
    is_wrong_alone: bool = True
    """Whether that node is wrong by itself, and not only together with those before it."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """The nodes for which mixr's own value stood in, and why."""
    by_peer: list[str] = field(default_factory=list)
    """The nodes that onnxruntime confirms, where the evaluator differs, fails or is too slow."""

    @property
    def passed(self) -> bool:
        return self.difference is None

    def note_by_peer(self, node: str) -> None:
        if node not in self.by_peer[-1:]:
            self.by_peer.append(node)

    def as_dict(self) -> dict[str, Any]:
        return {
            "checked": self.skipped is None,
            "passed": None if self.skipped else self.passed,
            "reason": self.skipped or self.difference,
            "first_wrong_node": self.node,
            "unchecked": [{"node": node, "reason": why} for node, why in self.unchecked.items()],
            "by_onnxruntime": self.by_peer,
        }

    def format_lines(self) -> Iterator[str]:
        if self.skipped:
            yield f"note: the importer was not checked against {EVALUATOR}, since {self.skipped}"
        elif not self.passed:
            yield f"FAIL the importer differs from {EVALUATOR}: {self.difference}"
            if self.node:
                how = "" if self.is_wrong_alone else ", though it is right by itself"
                yield f"  the first node that is imported wrongly is {self.node}{how}"
        else:
            yield f"the importer agrees with {EVALUATOR}"
            yield from (f"  {line}" for line in self._exception_lines())

    def _exception_lines(self) -> Iterator[str]:
        for node, why in list(self.unchecked.items())[:SHOWN_NODES]:
            yield f"{node} is not checked: {why}"
        if (more := len(self.unchecked) - SHOWN_NODES) > 0:
            yield f"{more} more nodes are not checked, which --json lists"
        if self.by_peer:
            others = f" and {len(self.by_peer) - 1} more" * (len(self.by_peer) > 1)
            yield f"for {self.by_peer[0]}{others}, {ONNXRUNTIME} stood in for the evaluator"
