"""These limits bound the size of mixr's input. All are far above real use; see docs/limits.md."""

from typing import NamedTuple

from mixr.support.errors import Error


class Limit(NamedTuple):
    """A limit is a maximum, with the unit that its error message names."""

    maximum: int
    unit: str

    def check(self, count: int, subject: str, location: str | None = None) -> None:
        """Raise an Error if `count` is over the limit. `subject` begins the message."""
        if count > self.maximum:
            raise Error(
                f"{subject} has more than {self.maximum:,} {self.unit}, which is the limit",
                location,
            )


TEXT = Limit(1 << 28, "bytes")
WIDE_TEXT = Limit(1 << 26, "bytes, not all of them ASCII")
"""One wide character makes Python spend up to four bytes on each."""
TEXT_OPS = Limit(1_000_000, "ops")
"""This counts ops of any dialect, and is high enough for a lowered model."""
LIST_ITEMS = Limit(5_000_000, "list items")
ALIASES = Limit(10_000, "aliases inside it")
GRAPH_OPS = Limit(100_000, "graph ops")
"""This counts graph ops once calls are inlined and loops are unrolled."""
NESTING = Limit(64, "levels of nesting")
RANK = Limit(24, "axes")
"""NumPy takes 32, and the reference adds a few."""
ELEMENTS = Limit(1 << 40, "elements")
"""With no more elements than this, no sum of offsets can overflow 64 bits."""
TABLE = Limit(1 << 26, "entries")
"""This bounds a table of positions or weights that is computed at compile time."""
