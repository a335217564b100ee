"""These are the settings of a run and its outcomes. They need no PyTorch, so its parent starts at once."""

from collections import Counter
from dataclasses import dataclass

PASSED, REFUSED, UNTRACED, WRONG, CRASHED = "passed", "refused", "untraced", "wrong", "crashed"
IMPRECISE = "imprecise"
"""Such a sample does not pass, but its rounding errors are within a few bits of eager's."""
COUNTED = PASSED, IMPRECISE, REFUSED, UNTRACED, WRONG, CRASHED
"""The pass rate is over these. A sample is untraced if Dynamo or AOTAutograd fails on it."""
RANDOM, INVALID = "random", "invalid"
"""Eager PyTorch draws random numbers for such a sample, or raises an error."""


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: str = "float32"
    share: float = 1.0
    per_op: int = 0
    seed: int = 0
    batch: int = 8
    dynamic: bool = False
    layout: str = "given"
    reference_inputs: bool = False
    target: str = "auto"


@dataclass(frozen=True)
class Outcome:
    op: str
    sample: int
    status: str
    reason: str = ""
    arguments: str = ""

    def __str__(self):
        return f"{self.op}:{self.sample} {self.status}: {self.reason}\n    {self.arguments}"


def summarize(outcomes):
    """Return the report: each fault, the reasons for which each op does not pass, and the totals."""
    outcomes = sorted(outcomes, key=lambda each: (each.op, each.sample))
    lines = [str(each) for each in outcomes if each.status in (IMPRECISE, WRONG, CRASHED)]
    for status in REFUSED, UNTRACED:
        reasons = Counter((each.op, each.reason) for each in outcomes if each.status == status)
        lines += [f"{n:5} {status} {op}: {why}" for (op, why), n in reasons.most_common()]
    counts = Counter(each.status for each in outcomes)
    counted = [each for each in outcomes if each.status in COUNTED]
    ops, failing = {x.op for x in counted}, {x.op for x in counted if x.status != PASSED}
    lines.append(", ".join(f"{counts[status]} {status}" for status in (*COUNTED, RANDOM, INVALID)))
    lines.append(
        f"{counts[PASSED] / max(len(counted), 1):.1%} of {len(counted)} samples pass, "
        f"and all those of {len(ops - failing)} of {len(ops)} ops"
    )
    return "\n".join(lines)
