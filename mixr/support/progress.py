"""Long work shows a progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
MIN_STEPS = 4


@contextmanager
def progress_bar(description: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield the function that advances it by one step."""
    if total < MIN_STEPS or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Rich prints above the bar what goes to stdout, which is wrong if that is a file or a pipe.
    stdout_is_terminal = bool(sys.stdout and sys.stdout.isatty())
    with Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=stdout_is_terminal
    ) as progress:
        task = progress.add_task(description, total=total, completed=done)
        yield lambda: progress.advance(task)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield the items, and advance a progress bar after each."""
    with progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance()
