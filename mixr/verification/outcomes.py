"""The three verdicts of a check."""

from collections.abc import Iterable

PASS, INCONCLUSIVE, FAIL = "PASS", "INCONCLUSIVE", "FAIL"
EXIT_STATUSES = {PASS: 0, FAIL: 1, INCONCLUSIVE: 3}
"""2 is for a command line that cannot be read."""


def find_worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=[PASS, INCONCLUSIVE, FAIL].index, default=PASS)
