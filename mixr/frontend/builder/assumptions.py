"""What an import assumes of symbolic sizes, since it has no example of them.

Each inequality that no proof decides is recorded, and each call checks it.
"""

from collections.abc import Mapping

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.support.errors import Error

ENDLESS = 2**30
"""A constant this large stands for no limit, as the end of a Slice does."""
UNREACHABLE = 2**50
"""No size comes near this, so no call has to check it."""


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
