"""The one exception that input can cause, and notes that stop nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class Error(Exception):
    """A fault in a file, a flag, an array or the machine. `location` is `file:line:col`, if known."""

    def __init__(self, message: str, location: str | None = None):
        super().__init__(f"{location}: error: {message}" if location else message)
        self.message = message
        self.location = location

    def at(self, location: str | None) -> "Error":
        """The same fault, with this place unless it has one."""
        return type(self)(self.message, self.location or location)


class OutOfMemory(Error):
    """The same work may succeed when less else is running."""


class GpuFault(Error):
    """The process cannot use its card again."""


def convert_resource_error(
    fault: MemoryError | RecursionError, location: str | None = None
) -> Error:
    if isinstance(fault, RecursionError):
        return Error("this is nested or chained too deeply for Python's stack", location)
    return OutOfMemory(f"out of memory{f': {fault}' if str(fault) else ''}", location)


@contextmanager
def report_resource_errors(location: str | None = None) -> Iterator[None]:
    """For what the limits and the checks of memory did not foresee."""
    try:
        yield
    except (MemoryError, RecursionError) as fault:
        raise convert_resource_error(fault, location) from None


def describe_os_error(fault: Exception) -> str:
    """What the system said, without its number and its path."""
    return getattr(fault, "strerror", None) or str(fault)


def note(message: str) -> None:
    """Tell the user of something that is not an error."""
    print(f"mixr: note: {escape_unprintable(message)}", file=sys.stderr)


note_once = cache(note)


def escape_unprintable(text: str) -> str:
    """With line ends, terminal escapes and the like spelled out, since names come from files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
