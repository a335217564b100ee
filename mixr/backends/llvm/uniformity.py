"""Split an index into a part that a wave's lanes share, and a small part that is each lane's own.

The first can then move a buffer's base in scalar registers, and the second often stays the same
throughout a loop. Values are known by their names in LLVM's text, so shuffles of registers vanish.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_I32 = 2**31 - 1
MAX_TERMS = 32
"""A longer sum stays whole, since sums that share their terms could otherwise grow without bound."""


class SplitIndex(NamedTuple):
    uniform: list[str]
    divergent: list[str]
    limit: int
    """The sum of the divergent terms is between 0 and this."""


class IndexFacts:
    """A printer notes here each integer that it emits. Of any other value, nothing is known."""

    def __init__(self) -> None:
        self._uniform = set[str]()
        self._limits = dict[str, int]()
        """These values are between 0 and their limits."""
        self._addends = dict[str, Sequence[str]]()

    def is_uniform(self, value: str) -> bool:
        return value in self._uniform or not value.startswith("%")

    def note_uniform(self, value: str) -> None:
        self._uniform.add(value)

    def note_limit(self, value: str, limit: int | None) -> None:
        if limit is not None and limit <= MAX_I32:
            self._limits[value] = limit

    def find_limit(self, value: str) -> int | None:
        return int(value) if value.isdigit() else self._limits.get(value)

    def note_op(self, kind: str, result: str, operands: Sequence[str]) -> None:
        """Derive the facts of an `arith` op's result."""
        if all(map(self.is_uniform, operands)):
            self.note_uniform(result)
        if kind == "addi":
            self._addends[result] = operands
        self.note_limit(result, self._derive_limit(kind, operands))

    def _derive_limit(self, kind: str, operands: Sequence[str]) -> int | None:
        first, last = self.find_limit(operands[0]), self.find_limit(operands[-1])
        constant = last if operands[-1].isdigit() else None
        if kind == "remui" and constant:
            return constant - 1 if first is None else min(first, constant - 1)
        if first is None or last is None:
            return None
        match kind:
            case "addi":
                return first + last
            case "muli":
                return first * last
            case "divui":
                return first // (constant or 1)
            case "xori":
                return (1 << max(first, last).bit_length()) - 1
            case "extsi":
                return first
        return None

    def split(self, index: str) -> SplitIndex | None:
        """Return the terms of an index, or None if those that differ between lanes have no limit."""
        uniform: list[str] = []
        divergent: list[str] = []
        terms, total = [index], 0
        while terms:
            if self.is_uniform(term := terms.pop()):
                uniform.append(term)
            elif term in self._addends:
                terms += self._addends[term]
            elif (limit := self.find_limit(term)) is None:
                return None
            else:
                divergent.append(term)
                total += limit
            if len(uniform) + len(divergent) > MAX_TERMS:
                return None
        return SplitIndex(uniform, divergent, total)
