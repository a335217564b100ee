"""Bad input raises `Error`, a diagnostic with a location. A note informs and stops nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class Error(Exception):
    """Something is wrong with a file, a flag, an array or the machine. `location` is `file:line:col`."""

    def __init__(self, message: str, location: str | None = None):
        super().__init__(f"{location}: error: {message}" if location else message)
        self.message = message
        self.location = location

    def at(self, location: str | None) -> "Error":
        """Return the same error with this location, unless it already has one."""
        return type(self)(self.message, self.location or location)


class OutOfMemory(Error):
    """The host or the GPU has too little memory. The same work may succeed when less else runs."""


class GpuFault(Error):
    """A kernel faulted on the GPU, and this process cannot use the card again."""


def convert_resource_error(
    error: MemoryError | RecursionError, location: str | None = None
) -> Error:
    """Return the diagnostic for running out of memory or out of stack."""
    if isinstance(error, RecursionError):
        return Error("this is nested or chained too deeply for Python's stack", location)
    detail = f": {error}" if str(error) else ""
    return OutOfMemory(f"out of memory{detail}", location)


@contextmanager
def report_resource_errors(location: str | None = None) -> Iterator[None]:
    """Raise an Error for exhausted memory or stack that no limit or check foresaw."""
    try:
        yield
    except (MemoryError, RecursionError) as error:
        raise convert_resource_error(error, location) from None


def describe_os_error(error: Exception) -> str:
    """Return the system's message, without its error number and its path."""
    return getattr(error, "strerror", None) or str(error)


def note(message: str) -> None:
    """Tell the user of something that is not an error."""
    print(f"mixr: note: {escape_unprintable(message)}", file=sys.stderr)


note_once = cache(note)


def escape_unprintable(text: str) -> str:
    """Escape newlines, terminal escapes and the like, since names come from users' files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
