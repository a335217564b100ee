"""What an import assumes of symbolic sizes, since it has no example of them.

An inequality is recorded, and each call checks it. Two lengths that must be equal have to be the same
size in the IR, so they raise `NeedsEqual`, and the symbols are refined. Numbers need neither.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.support import limits
from mixr.support.errors import Error

ENDLESS = 2**30
"""A constant this large stands for no limit, as the end of a Slice does."""
UNREACHABLE = 2**50
"""No size comes near this, so no call has to check it."""


class NeedsEqual(Exception):
    """A node needs two sizes to be equal, which they are only for some values of their symbols."""

    def __init__(self, a: int, b: int):
        self.a, self.b = a, b


def match_lengths(a: int, b: int) -> bool:
    """Tell whether two lengths are equal. Symbolic ones that only may be equal raise NeedsEqual."""
    if a == b or not sizes.is_symbolic(a, b):
        return a == b
    if sizes.drop_assumptions(a - b) != 0:
        raise NeedsEqual(a, b)
    return True


def match_shapes(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(match_lengths, a, b))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that these shapes broadcast to. A symbolic length never repeats."""
    limits.RANK.check(max(map(len, shapes)), "a tensor")
    result = []
    for axis in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [sizes.as_length(n) for n in axis if n != 1] or [1]
        if sizes.is_below(first, 0) or not all(match_lengths(first, n) for n in others):
            raise Error(f"cannot broadcast the shapes {' and '.join(map(str, shapes))}")
        result.append(first)
    return tuple(reversed(result))


class Assumptions:
    """These are the ranges of the symbols, and the sizes that are assumed to be at least 0."""

    def __init__(
        self,
        symbols: Mapping[str, int] | None = None,
        ranges: Mapping[str, SizeRange] | None = None,
    ):
        self.ranges = ranges or {}
        self.requirements: list[int] = []
        self._bounds = [
            bound
            for name, symbol in (symbols or {}).items()
            for bound in list_bounds(symbol, self.ranges[name])
            if not sizes.is_nonnegative(bound)
        ]

    def proves(self, size: int) -> bool:
        """Tell whether a size is at least 0. A call checks that it stays below a constant without end."""
        if not sizes.is_symbolic(size):
            return size >= 0
        plain = sizes.drop_assumptions(size)
        if sizes.is_nonnegative(size) or sizes.follows_from(
            plain, self._bounds + self.requirements
        ):
            return True
        constant = sizes.split_constant(plain)[1]
        if ENDLESS <= constant < UNREACHABLE:
            self.requirements.append(plain)
        return constant >= ENDLESS

    def assume(self, *conditions: int) -> None:
        """Require that each of some sizes is at least 0."""
        for size in conditions:
            if self.proves(size):
                continue
            if self.proves(-size - 1):
                raise Error(f"it needs {size} to be at least 0")
            self.requirements.append(sizes.drop_assumptions(size))

    def assume_nonempty(self, *lengths: int) -> None:
        """Require what some lengths assume, since their tensor may be used only for its shape."""
        atoms = (x for x in sizes.walk_atoms(*lengths) if isinstance(x, sizes.NonEmpty))
        for size in (sizes.drop_assumptions(atom.args[0] - 1) for atom in atoms):
            if size not in self.requirements:
                self.assume(size)

    def decide(self, size: int) -> bool:
        """Tell whether a size is at least 0. If that varies, require the typical answer of each call."""
        if self.proves(size) or self.proves(-size - 1):
            return self.proves(size)
        holds = self.estimate(size) >= 0
        self.assume(size if holds else -size - 1)
        return holds

    def estimate(self, size: int) -> int:
        return sizes.estimate(size, lambda name: self.ranges.get(name, SizeRange()).typical)

    def minimum(self, a: int, b: int) -> int:
        return a if self.proves(b - a) else b if self.proves(a - b) else sizes.minimum(a, b)

    def maximum(self, a: int, b: int) -> int:
        return a if self.proves(a - b) else b if self.proves(b - a) else sizes.maximum(a, b)


def list_bounds(size: int, range: SizeRange) -> list[int]:
    """Return the sizes that are at least 0 where a size is in a range."""
    return [size - range.low, *([] if range.high is None else [range.high - size])]
