"""A check ends in one of three verdicts, and each has an exit status."""

from collections.abc import Iterable

PASS, INCONCLUSIVE, FAIL = "PASS", "INCONCLUSIVE", "FAIL"
EXIT_STATUSES = {PASS: 0, FAIL: 1, INCONCLUSIVE: 3}
"""The status 2 is left for a command line that cannot be parsed."""


def find_worst(verdicts: Iterable[str]) -> str:
    """Return the worst of some verdicts. FAIL is worse than INCONCLUSIVE, and an empty list gives PASS."""
    return max(verdicts, key=[PASS, INCONCLUSIVE, FAIL].index, default=PASS)
