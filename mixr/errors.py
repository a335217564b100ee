"""The one exception that input can cause, and notes that stop nothing."""

import sys


class Error(Exception):
    """A fault in a file, a flag, an array or the machine. `place` is `file:line:col`, if known."""

    def __init__(self, message: str, place: str | None = None):
        super().__init__(f"{place}: error: {message}" if place else message)
        self.message = message
        self.place = place


def note(message: str) -> None:
    """Tell the user of something that is not an error."""
    print(f"mixr: note: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """With line ends, terminal escapes and the like spelled out, since names come from files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
