"""A progress bar on standard error, for long work at a terminal."""

import sys
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")
FEWEST_STEPS = 4


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    if total < FEWEST_STEPS or not (sys.stderr and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)
