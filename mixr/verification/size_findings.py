"""`SizeFindings` says at which sizes a program with open axes was checked, and what those leave out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS
from mixr.verification.size_requests import format_sizes

MAX_SHOWN_VARIANTS = 3
OUTSIDE = "no size that was asked for selects it"
TOO_COSTLY = "the reference would take too long at the sizes that select it"
TOO_LARGE = "the reference would take too long, unless just those sizes are asked for"
CUT_SHORT = "the check ended before its sizes"


@dataclass
class SizeFindings:
    """Each set of sizes here has the length of each open axis, by its name."""

    shown: dict[str, int]
    """The rest of the report is about these sizes: the first of those with the worst verdict."""
    checked: list[tuple[dict[str, int], str]] = field(default_factory=list)
    """Each has its verdict."""
    skipped: list[tuple[dict[str, int], str]] = field(default_factory=list)
    """Each has the reason."""
    requires: list[str] = field(default_factory=list)
    """The kernels take only sizes that meet these."""
    variant_count: int = 0
    unreached: list[dict[str, Any]] = field(default_factory=list)
    """Each of these variants has its `reason`."""
    edges: tuple[int, int] = (0, 0)
    """The sizes lie on this many tile edges, of that many."""
    is_foreign: bool = False
    """A user's kernel was checked at these sizes, and none of mixr's variants ran."""

    def as_dict(self) -> dict[str, Any]:
        return {
            "shown": self.shown,
            "checked": [{"sizes": sizes, "verdict": verdict} for sizes, verdict in self.checked],
            "skipped": [{"sizes": sizes, "reason": reason} for sizes, reason in self.skipped],
            "requires": self.requires,
            "variants": self.variant_count,
            "unreached_variants": self.unreached,
            "tile_edges": {"checked": self.edges[0], "found": self.edges[1]},
        }

    def format_heading(self, verdict: str) -> str:
        if verdict == PASS or len(self.checked) == 1:
            return f"at {format_sizes(self.shown)}:"
        return f"at {format_sizes(self.shown)}, which {format_flags(self.shown)} checks alone:"

    def format_lines(self) -> Iterator[str]:
        for verdict in PASS, INCONCLUSIVE, FAIL:
            if len(self.checked) > 1 and (each := [x for x, v in self.checked if v == verdict]):
                listed = " ".join(f"({', '.join(map(str, sizes.values()))})" for sizes in each)
                count = f"{len(each)} of {len(self.checked)} sizes"
                yield f"{verdict} at {count} ({', '.join(self.shown)}): {listed}"
        ran, (met, found) = self.variant_count - len(self.unreached), self.edges
        share = f"{ran} of their {self.variant_count}"
        edges = f", on {met} of {found} tile edges" if found else ""
        if not self.is_foreign:
            yield f"the kernels take their sizes at run time; {share} variants ran{edges}"
        if self.requires and len(self.checked) > 1:
            who, facts = (
                "mixr's kernels" if self.is_foreign else "they",
                " and ".join(self.requires),
            )
            yield f"{who} take only sizes where {facts}, and no others were checked"
        costly = [each for each in self.unreached if each["reason"] == TOO_COSTLY]
        outside = [each for each in self.unreached if each["reason"] == OUTSIDE]
        missed = costly + outside if len(self.checked) > 1 else costly
        for each in missed[:MAX_SHOWN_VARIANTS]:
            when = " and ".join(each["when"]) or "all sizes"
            yield f"not reached: {each['name']}, for {when}: {each['reason']}"
        if more := len(missed[MAX_SHOWN_VARIANTS:]):
            yield f"not reached: {more} more variants, which --json lists"
        for sizes, reason in self.skipped:
            yield f"not checked at {format_sizes(sizes)}: {reason}"


def format_flags(sizes: Mapping[str, int]) -> str:
    """Return the flags that ask for just these sizes."""
    return " ".join(f"--dim {name}={n}" for name, n in sizes.items())
