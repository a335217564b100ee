"""A size space is the set of values that a program's symbols may take together.

The conditions on them are polynomials with quotients, which nothing solves in general. So the space is
searched: along lines on which one symbol varies, with each condition evaluated for a whole line at once.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Size, Values
from mixr.runtime.input_shapes import format_size

DENSE_POINTS, MIN_DENSE_POINTS = 8400, 300
"""The lines through a point have every value near their start: so many in all, or at least on each."""
FARTHEST = 1 << 24
"""A line ends here if its symbol has no upper limit."""
MARGIN = 260
"""A line also has every value this near to where a condition begins to hold, which is over a tile."""

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]


class Points:
    """These are many values of the symbols. They are floats, so that a product cannot overflow."""

    def __init__(self, columns: Mapping[str, Numbers]):
        self.columns, self._atoms = columns, dict[sizes.Atom, Any]()

    @staticmethod
    def join(parts: Sequence["Points"]) -> "Points":
        names = parts[0].columns
        return Points({name: np.concatenate([x.columns[name] for x in parts]) for name in names})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, i: int | np.integer) -> dict[str, int]:
        return {name: int(column[i]) for name, column in self.columns.items()}

    def select(self, mask: Mask) -> "Points":
        return Points({name: column[mask] for name, column in self.columns.items()})

    def evaluate(self, size: int) -> Numbers:
        return sizes.map_atoms(size, self._evaluate_atom) + np.zeros(len(self))

    def test(self, conditions: Iterable[int]) -> Mask:
        """Tell for each point whether all of some sizes are at least 0 there."""
        return self.count_violations(conditions) == 0

    def count_violations(self, conditions: Iterable[int]) -> Numbers:
        counts = np.zeros(len(self))
        for size in conditions:
            counts += self.evaluate(size) < 0
        return counts

    def measure_distance(self, values: Values) -> Numbers:
        """Return how far each point is from some values, by the ratios of its own to them."""
        gaps = (np.log((self.columns[name] + 1) / (n + 1)) ** 2 for name, n in values.items())
        return sum(gaps, np.zeros(len(self)))

    def _evaluate_atom(self, atom: sizes.Atom) -> Any:
        if isinstance(atom, sizes.Symbol):
            return self.columns[atom.name]
        if atom not in self._atoms:
            first, *others = map(self.evaluate, atom.args)
            if isinstance(atom, sizes.Floor):
                first = np.floor(first / np.maximum(others[0], 1))
            elif others:
                first = (np.minimum if isinstance(atom, sizes.Minimum) else np.maximum)(
                    first, *others
                )
            self._atoms[atom] = first
        return self._atoms[atom]


@dataclass(frozen=True)
class SizeSpace:
    """In a space, each symbol is within its range, and each of the `conditions` is at least 0."""

    ranges: Mapping[str, SizeRange]
    conditions: tuple[int, ...] = ()

    def require(self, conditions: Iterable[int]) -> "SizeSpace":
        """Return the part in which further sizes are at least 0. Those of one symbol become its range."""
        ranges, pending = dict(self.ranges), [*dict.fromkeys([*self.conditions, *conditions])]
        while True:
            fixed = {name: each.low for name, each in ranges.items() if each.low == each.high}
            left = [size for size in pending if not _narrow(ranges, size, fixed)]
            if len(left) == len(pending):
                break
            pending = left
        for size in filter(
            _only_falls, left
        ):  # No symbol can pass what it may be with the others least.
            for name in sizes.find_symbols(size):
                _narrow(ranges, size, {x: each.low for x, each in ranges.items() if x != name})
        return SizeSpace(ranges, tuple(left))

    def restrict(self, size: int, low: int, high: int) -> "SizeSpace":
        return self.require([size - low, high - size])

    @property
    def typical(self) -> dict[str, int]:
        return {name: each.typical for name, each in self.ranges.items()}

    @property
    def is_empty(self) -> bool:
        return self.find_nearest(self.typical) is None

    def require_nearest(self, wanted: Values) -> dict[str, int]:
        if (values := self.find_nearest(wanted)) is None:
            raise sizes.Unfit("no sizes within its ranges meet its requirements")
        return values

    def find_nearest(self, wanted: Values) -> dict[str, int] | None:
        """Return values in the space that are near the wanted ones, or None if none can be found."""
        if any(x.high is not None and x.high < x.low for x in self.ranges.values()):
            return None
        values = {name: _clamp(wanted[name], each) for name, each in self.ranges.items()}
        aim, fewest = values, sum(not holds([size], values) for size in self.conditions)
        while fewest:
            if not self.ranges:
                return None
            points = Points.join([*self.list_lines(values)])
            violations = points.count_violations(self.conditions)
            best = np.lexsort((points.measure_distance(aim), violations))[0]
            if violations[best] >= fewest:
                return None
            values, fewest = points[best], violations[best]
        return values

    def list_lines(self, through: Values, marks: Sequence[int] = ()) -> Iterator[Points]:
        """Yield a line for each symbol, within its range. It is dense where a mark changes its sign."""
        count = max(DENSE_POINTS // len(self.ranges), MIN_DENSE_POINTS)
        for name, each in self.ranges.items():
            end = max(each.low, FARTHEST) if each.high is None else each.high
            sparse = range(min(each.low + count, end), end + 1)
            steps = np.round(np.geomspace(max(sparse.start, 1), max(end, 1), 64))
            parts = [each.low + np.arange(count), steps, [through[name]]]
            for size in (*self.conditions, *marks) if len(sparse) > 1 else ():
                if (root := _find_sign_change(size, through, name, sparse)) is not None:
                    parts.append(root + np.arange(-MARGIN, MARGIN))
            line = np.unique(np.clip(np.concatenate(parts), each.low, end)).astype(np.float64)
            yield Points(
                {
                    x: line if x == name else np.full(len(line), float(through[x]))
                    for x in self.ranges
                }
            )

    def scatter_points(self, count: int) -> Points:
        """Return points within the ranges, the same each time, and evenly spread in their logarithms."""
        random, columns = np.random.default_rng(0), dict[str, Numbers]()
        for name, each in self.ranges.items():
            end = 8 * max(each.typical, 1) if each.high is None else each.high
            logarithms = random.uniform(math.log(each.low + 1), math.log(end + 2), count)
            columns[name] = np.clip(np.floor(np.exp(logarithms)) - 1, each.low, end)
        return Points(columns)


def holds(conditions: Iterable[int], values: Values) -> bool:
    """Tell whether each of some sizes is at least 0 at these values."""
    return all(sizes.estimate(size, values.__getitem__) >= 0 for size in conditions)


def is_remote(condition: int) -> bool:
    """Tell whether a condition is a limit that only huge tensors meet, such as that of a 32-bit index."""
    return sizes.split_constant(condition)[1] >= FARTHEST


def format_condition(size: int) -> str:
    """Return `size >= 0` as one would write it, such as "batch*length <= 384"."""
    symbolic, constant = sizes.split_constant(size)
    if isinstance(symbolic, Size) and symbolic.terms[0][1] < 0:
        return f"{format_size(-symbolic)} <= {constant}"
    return f"{format_size(symbolic)} >= {-constant}"


def format_range(limits: SizeRange) -> str:
    if limits.high is None:
        return f"from {limits.low} up"
    return (
        f"only {limits.low}" if limits.low == limits.high else f"from {limits.low} to {limits.high}"
    )


def _clamp(value: int, limits: SizeRange) -> int:
    return max(limits.low, value if limits.high is None else min(value, limits.high))


def _only_falls(size: int) -> bool:
    """Tell whether a size never grows with any of its symbols."""
    terms = (term for term in size.terms if term[0]) if isinstance(size, Size) else ()
    return all(k < 0 and all(isinstance(x, sizes.Symbol) for x in atoms) for atoms, k in terms)


def _narrow(ranges: dict[str, SizeRange], size: int, fixed: Values) -> bool:
    """Make the ranges imply that a size is at least 0, and tell whether that could be done."""
    size = sizes.substitute(sizes.drop_assumptions(size), fixed)
    if len(symbols := sizes.find_symbols(size)) != 1:
        return sizes.is_nonnegative(size)
    ((name, symbol),) = symbols.items()
    factor, rest = sizes.divide_terms(size, symbol)
    if sizes.is_symbolic(factor, rest) or not factor:
        return False
    old = ranges[name]
    if factor > 0:
        new = replace(old, low=max(old.low, -(rest // factor)))
    else:
        most = rest // -factor
        new = replace(old, high=most if old.high is None else min(old.high, most))
    ranges[name] = replace(new, typical=_clamp(new.typical, new))
    return True


def _find_sign_change(size: int, through: Values, name: str, among: range) -> int | None:
    def holds_at(n: int) -> bool:
        return holds([size], {**through, name: n})

    if name not in sizes.find_symbols(size) or holds_at(among[0]) == (last := holds_at(among[-1])):
        return None
    return among[bisect_left(among, True, key=lambda n: holds_at(n) == last)]
