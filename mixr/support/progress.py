"""A progress bar on standard error, for long work at a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
FEWEST_STEPS = 4


@contextmanager
def progress_bar(description: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives the function that counts one step."""
    if total < FEWEST_STEPS or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Rich prints above the bar what goes to stdout, which is wrong if that is a file or a pipe.
    shared = bool(sys.stdout and sys.stdout.isatty())
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=shared) as progress:
        task = progress.add_task(description, total=total, completed=done)
        yield lambda: progress.advance(task)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    with progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance()
