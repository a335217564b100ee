"""The most that mixr takes of each thing. All are far above real use; docs/limits.md lists them."""

from typing import NamedTuple

from mixr.support.errors import Error


class Limit(NamedTuple):
    maximum: int
    unit: str

    def check(self, found: int, whose: str, place: str | None = None) -> None:
        if found > self.maximum:
            raise Error(
                f"{whose} has more than {self.maximum:,} {self.unit}, which is the limit", place
            )


TEXT = Limit(1 << 28, "bytes")
WIDE_TEXT = Limit(1 << 26, "bytes, not all of them ASCII")
"""One wide character makes Python spend up to four bytes on each."""
TEXT_OPS = Limit(1_000_000, "ops")
"""Of any dialect, so a lowered model fits."""
LIST_ITEMS = Limit(5_000_000, "list items")
ALIASES = Limit(10_000, "aliases inside it")
GRAPH_OPS = Limit(100_000, "graph ops")
"""Once calls are inlined and loops unrolled."""
NESTING = Limit(64, "levels of nesting")
RANK = Limit(24, "axes")
"""NumPy takes 32, and the reference adds a few."""
ELEMENTS = Limit(1 << 40, "elements")
"""So no sum of offsets can overflow 64 bits."""
TABLE = Limit(1 << 26, "entries")
"""Of positions or weights that a compile works out in advance."""
