"""What an import assumes of symbolic sizes, since it has no example of them.

Each inequality that no proof decides is recorded, and each call checks it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.frontend.builder.origins import Origin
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
        name_size: Callable[[str, int], int] | None = None,
    ):
        """`symbols` are those of the inputs. `name_size` does the work of `define`."""
        self.ranges = {} if ranges is None else ranges
        self.requirements: list[int] = []
        self.replaced: Mapping[str, int] = {}
        """These symbols have been refined since the import began, which must then be done again."""
        self.known = set(symbols or ())
        """These symbols have values where the next op is built."""
        self.outer = set[str]()
        """These had values before the current region began."""
        self.bound_parts: Callable[[int], bool] = lambda _: False
        """This refines the sizes from data that a size subtracts, so that it cannot be negative."""
        self.origins: dict[str, Origin] = {}
        """Each symbol from data has the origin of that data here."""
        self._inputs, self._held, self._name_size = frozenset(self.known), set[str](), name_size
        self._bounds = [
            bound
            for name, symbol in (symbols or {}).items()
            for bound in list_bounds(symbol, self.ranges[name])
            if not sizes.is_nonnegative(bound)
        ]

    def define(self, stem: str, typical: int, origin: Origin | None = None) -> int:
        """Return a size that only the data of a call tell. It is a new symbol, unless that is refined."""
        assert self._name_size
        size = self._name_size(stem, max(typical, 1))
        for name in sizes.find_symbols(size).keys() - self.known:
            self.known.add(name)
            self.origins |= {name: origin} if origin else {}
        return size

    def allow_zero(self, lengths: Sequence[int]) -> Sequence[int]:
        """Return some lengths. One such as `100 - count`, which pads what was found, may then be 0."""
        for size in lengths:
            own = set(sizes.find_symbols(size)) - self._inputs
            is_local = own and own.isdisjoint(self.outer) and self.may_refine(size)
            if is_local and not sizes.is_length(size := self.refine(size)):
                self.bound_parts(size)
        return lengths

    def refine(self, size: int) -> int:
        return sizes.substitute(size, self.replaced) if self.replaced else size

    def is_from_data(self, *given: int) -> bool:
        """Tell whether sizes have a symbol from data. No other program could serve where a guess fails."""
        return not self._inputs.issuperset(sizes.find_symbols(*given))

    def may_fix(self, *given: int) -> bool:
        """Tell whether a program for one call would have a number for a symbol of some sizes."""
        origins = self.origins
        names = sizes.find_symbols(*given)
        return any(x in self._inputs or (x in origins and origins[x].is_small) for x in names)

    def take_data_requirements(self, start: int) -> list[int]:
        """Remove and return the requirements of symbols from data, from a position in the list on."""
        later = self.requirements[start:]
        self.requirements[start:] = [size for size in later if not self.is_from_data(size)]
        return [size for size in later if self.is_from_data(size)]

    @contextmanager
    def hold(self, names: Iterable[str]) -> Iterator[None]:
        """Keep some symbols from being refined inside the block."""
        before, self._held = self._held, self._held.union(names)
        try:
            yield
        finally:
            self._held = before

    def may_refine(self, *given: int) -> bool:
        names = sizes.find_symbols(*given)
        return self._held.isdisjoint(names) and not self._is_given(names)

    def _is_given(self, names: Collection[str]) -> bool:
        """Nothing is assumed of a size that a caller gives, since a compile for its value is exact."""
        return any(self.origins[name].is_given for name in names if name in self.origins)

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
            if self.origins and self._is_given(sizes.find_symbols(size)):
                raise sizes.refuse(f"{size} must be at least 0", size)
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
