"""Refine the symbols of a model's inputs until the lengths that its nodes join are equal.

    total = past? + length            total := past? + length
    2*(height // 8) = height // 4     height := 8*height_by_8
    min(length, 77) = 77              length >= 77

A call whose shapes do not have the refined form gets a static program. So of several solutions, the
one that ordinary calls meet is taken.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Atom, NeedsStatic
from mixr.frontend.builder.assumptions import Assumptions, list_bounds

MAX_FACTOR = 1024
"""An axis is taken to be a multiple of at most this."""
MAX_RESIDUES = 64
"""So many remainders are tried for an axis, as a UNet without padding needs."""
MAX_FITTING_STEPS = 24
FROM_DATA = "\0"
"""This starts the name under which `shapes` has a size from data."""


class OpenAxes:
    """This holds the shapes of a model's inputs as refined so far, and the ranges of their symbols."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        ranges: Mapping[str, SizeRange],
        guesses: Mapping[str, SizeRange],
    ):
        """`guesses` has a range for every symbol. It counts for those that `ranges` does not state."""
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.ranges = {name: ranges.get(name, x) for name, x in guesses.items()}
        self.replaced: dict[str, int] = {}
        """Each symbol that was replaced since the import began has its new value here."""
        self.revision = 0
        """This counts the refinements."""
        self._stated = set(ranges) & set(self.ranges)
        self._facts: list[int] = []
        self._origins = {name: (name, 1) for name in self.ranges}
        """Each symbol counts one of the caller's in steps of so many."""
        self.node: tuple[str, ...] = ()
        """These are the outputs of the node that is being imported."""
        self.definitions: list[tuple[object, ...]] = []
        """This lists where sizes from data were defined so far. Each import names them the same."""
        self._data_names: dict[tuple[object, ...], str] = {}
        retyped = {name: sizes.symbol(name, ranges[name].low == 0) for name in self._stated}
        self._substitute(retyped)

    @property
    def symbols(self) -> dict[str, int]:
        """The symbols come in the order of their first axes."""
        lengths = (n for shape in self.shapes.values() for n in shape)
        return sizes.find_symbols(*lengths)

    def begin_import(self) -> Assumptions:
        self.replaced.clear()
        self.definitions.clear()
        inputs = (shape for name, shape in self.shapes.items() if not name.startswith(FROM_DATA))
        symbols = sizes.find_symbols(*(n for shape in inputs for n in shape))
        assumptions = Assumptions(symbols, self.ranges, self._name_size)
        assumptions.replaced, assumptions.bound_parts = self.replaced, self._bound_parts
        assumptions.assume(*self._facts)
        return assumptions

    def _name_size(self, stem: str, typical: int) -> int:
        """A size from data is refined as the length of one more input would be."""
        place = self.node, stem
        key = *place, self.definitions.count(place)
        self.definitions.append(place)
        if key not in self._data_names:
            names = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
            name = self._data_names[key] = next(x for x in names if x not in self._origins)
            self.shapes[FROM_DATA + name] = (sizes.symbol(name, may_be_zero=True),)
            self.ranges[name], self._origins[name] = SizeRange(0, typical), (name, 1)
        return self.shapes[FROM_DATA + self._data_names[key]][0]

    def restate(self, need: NeedsStatic) -> NeedsStatic:
        """Return the same error, with the symbols that the caller gave."""
        names = {self._origins[name][0] for name in need.symbols}
        return NeedsStatic(need.message, need.location, names)

    def equate(self, a: int, b: int) -> None:
        """Refine the symbols towards a = b, or raise NeedsStatic if no refinement helps."""
        a, b = (sizes.drop_assumptions(sizes.substitute(n, self.replaced)) for n in (a, b))
        if not self._solve(a - b):
            raise sizes.refuse(f"{a} must equal {b}", a, b)

    def match_masks(self, assumptions: Assumptions) -> None:
        """Give a mask the length that the graph reads of it, where a longer one would do too."""
        masks = self._list_masks()
        others = (n for name, shape in self.shapes.items() if name not in masks for n in shape)
        own = sizes.find_symbols(*(self.shapes[name][-1] for name in masks))
        own = own.keys() - sizes.find_symbols(*others).keys()
        for size in assumptions.requirements:
            size = sizes.substitute(size, self.replaced)
            for name, value in self._list_linear_solutions(size):
                if value == 0 and self._lengthen_masks(self.symbols[name]):
                    return
                if name in own and sizes.is_symbolic(value) and self._is_length(name, value):
                    self._eliminate(name, value)
                    break

    def exclude_zero(self, names: frozenset[str]) -> bool:
        """Take those of some symbols that may be 0 to be at least 1. Tell whether there were any."""
        symbols = {name: x for name, x in self.symbols.items() if name in names}
        found = [name for name, x in symbols.items() if not sizes.find_least(x)]
        for name in found:
            self.ranges[name] = _narrow(self.ranges[name], 1, None)
        self._substitute({name: sizes.symbol(name) for name in found})
        return bool(found)

    def fit_ranges(self, assumptions: Assumptions) -> dict[str, SizeRange]:
        """Return the ranges, with typical values that are moved to where the requirements hold."""
        for _ in range(MAX_FITTING_STEPS):
            unmet = [size for size in assumptions.requirements if assumptions.estimate(size) < 0]
            if not unmet:
                break
            for name in sizes.find_symbols(unmet[0]):
                if assumptions.estimate(unmet[0]) < 0:
                    self._move_typical(name, unmet[0], assumptions)
        return {name: self.ranges[name] for name in self.symbols}

    def _move_typical(self, name: str, size: int, assumptions: Assumptions) -> None:
        """Halve or double a symbol's typical value, if that makes a size larger."""
        old, before = self.ranges[name], assumptions.estimate(size)
        for typical in old.typical // 2, max(2 * old.typical, 1):
            self.ranges[name] = _narrow(replace(old, typical=typical), 0, None)
            if assumptions.estimate(size) > before:
                return
        self.ranges[name] = old

    def _solve(self, difference: int) -> bool:
        if not sizes.is_symbolic(difference):
            return False
        difference = _cancel_factors(difference)
        solutions = list(self._list_linear_solutions(difference))
        for name, value in solutions:
            if value == 0 and self._lengthen_masks(self.symbols[name]):
                return True
            if self._is_length(name, value):
                return self._eliminate(name, value)
        moduli = _find_moduli(difference)
        if found := self._find_steps(difference, moduli):
            return self._count_in_steps(*found)
        if self._choose_extreme(difference):
            return True
        for name, value in solutions:
            if FROM_DATA + name in self.shapes and self._bound_parts(value, name):
                return True
            if sizes.is_symbolic(value) and not sizes.is_at_most(value, 0):
                return self._eliminate(name, value)
        return self._count_in_steps(moduli, 0) if moduli else self._solve_multiple(difference)

    def _bound_parts(self, remainder: int, name: str | None = None) -> bool:
        """Limit the parts from data in `whole - parts`, so that this is a length that may be 0.

        The symbol of this `name` is then replaced by it.
        """
        symbols = sizes.find_symbols(remainder)
        own = {x: symbols[x] for x in self.symbols if x in symbols and FROM_DATA + x in self.shapes}
        parts = {x: y for x, y in own.items() if (sizes.solve_for(remainder, y) or (0,))[0] == -1}
        rest = remainder + sum(parts.values())
        if not parts or not sizes.is_nonnegative(rest):
            return False
        bounded: dict[str, int] = {}
        for part, symbol in parts.items():  # They come in the order of their definitions.
            bounded[part] = sizes.minimum(symbol, rest)
            rest -= bounded[part]
        self._substitute(bounded | ({name: rest} if name else {}))
        return True

    def _find_steps(
        self, difference: int, moduli: Mapping[str, int]
    ) -> tuple[Mapping[str, int], int] | None:
        """Return the moduli and the residue that make a difference 0.

        Where one symbol will do, as in a product, it is the latest, which is not the batch.
        """
        symbols = self.symbols
        choices = [*({name: moduli[name]} for name in reversed(symbols) if name in moduli), moduli]
        for residue in range(min(max(moduli.values(), default=0), MAX_RESIDUES)):
            for chosen in choices:
                trial = {name: k * symbols[name] + residue % k for name, k in chosen.items()}
                if sizes.substitute(difference, trial) == 0:
                    return chosen, residue
        return None

    def _list_linear_solutions(self, difference: int) -> Iterator[tuple[str, int]]:
        """Yield each symbol that can be solved for, the latest first, and its value."""
        used = sizes.find_symbols(difference)
        for name, symbol in reversed(self.symbols.items()):
            if name in used:
                factor, rest = sizes.divide_terms(difference, symbol)
                if factor in (1, -1) and name not in sizes.find_symbols(rest):
                    yield name, -factor * rest

    def _is_length(self, name: str, value: int) -> bool:
        return sizes.is_at_most(sizes.find_least(self.symbols[name]), value)

    def _solve_multiple(self, difference: int) -> bool:
        """Solve k*x = rest by making the rest a multiple of k."""
        for name, symbol in sizes.find_symbols(difference).items():
            factor, rest = sizes.divide_terms(difference, symbol)
            if not sizes.is_symbolic(factor) and abs(factor) > 1:
                return name not in sizes.find_symbols(rest) and self._solve(rest % abs(factor))
        return False

    def _choose_extreme(self, difference: int) -> bool:
        """Assume which argument a minimum or a maximum takes, if that makes the difference 0."""
        for atom in sizes.walk_atoms(difference):
            if isinstance(atom, sizes.Minimum | sizes.Maximum):
                for taken, other in atom.args, atom.args[::-1]:
                    fact = atom.SIGN * (taken - other)
                    if _replace_atom(difference, atom, taken) == 0 and fact not in self._facts:
                        self._facts.append(fact)
                        self.revision += 1
                        return True
        return False

    def _list_masks(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if "mask" in name.lower() and shape]

    def _lengthen_masks(self, past: int) -> bool:
        """Add the past to the masks' lengths. An exporter may have named them as the new tokens."""
        lengths = {name: self.shapes[name][-1] for name in self._list_masks()}
        names = sizes.find_symbols(past).keys()
        short = [
            name
            for name, n in lengths.items()
            if sizes.is_symbolic(n) and names.isdisjoint(sizes.find_symbols(n))
        ]
        for name in short:
            self.shapes[name] = (*self.shapes[name][:-1], lengths[name] + past)
            self.revision += 1
        return bool(short)

    def _eliminate(self, name: str, value: int) -> bool:
        """Replace a symbol by a size of the others, whose ranges then narrow to fit its own."""
        old = self.ranges[name]
        if not sizes.is_symbolic(value) and min(list_bounds(value, old)) < 0:
            return False
        self._facts += list_bounds(value, old)
        if name in self._stated:
            self._share_range(old, value)
        self._substitute({name: value})
        return True

    def _share_range(self, whole: SizeRange, value: int) -> None:
        symbols = sizes.find_symbols(value)
        for name, symbol in symbols.items():
            factor, rest = sizes.divide_terms(value, symbol)
            if sizes.is_symbolic(factor) or factor < 1 or name in sizes.find_symbols(rest):
                continue
            own, low, high = self.ranges[name], 0, None
            if not sizes.is_symbolic(rest):
                low = -((rest - whole.low) // factor)
            if whole.high is not None and (len(symbols) == 1 or sizes.is_nonnegative(rest)):
                high = (whole.high - sizes.find_least(rest)) // factor
            if name not in self._stated:
                own = replace(own, typical=whole.typical // (factor * len(symbols)))
            self.ranges[name] = self._require_values(name, _narrow(own, low, high))
        self._stated.update(symbols)

    def _count_in_steps(self, moduli: Mapping[str, int], residue: int) -> bool:
        """Replace each symbol x by k*y + residue % k, for its modulus k and a new symbol y."""
        if any(self._origins[name][1] * k > MAX_FACTOR for name, k in moduli.items()):
            return False
        for name, k in moduli.items():
            (origin, step), old, rest = self._origins[name], self.ranges[name], residue % k
            new, least = f"{origin}_by_{step * k}", sizes.find_least(self.symbols[name])
            while new in self._origins:
                new += "_"
            high = None if old.high is None else (old.high - rest) // k
            steps = _narrow(SizeRange(least, old.typical // k), -((rest - old.low) // k), high)
            self._origins[new], self.ranges[new] = (origin, step * k), steps
            self._require_values(new, steps)
            if name in self._stated:
                self._stated.add(new)
            self._substitute({name: k * sizes.symbol(new, not least) + rest})
        return True

    def _require_values(self, name: str, range: SizeRange) -> SizeRange:
        if range.high is not None and range.high < range.low:
            raise sizes.refuse(f"no value in the range of {name} fits", sizes.symbol(name))
        return range

    def _substitute(self, values: Mapping[str, int]) -> None:
        def substitute(size: int) -> int:
            return sizes.substitute(size, values)

        try:
            self.shapes = {
                name: tuple(sizes.as_length(substitute(n)) for n in shape)
                for name, shape in self.shapes.items()
            }
        except sizes.Unfit as unfit:
            raise sizes.refuse(unfit.message, *map(sizes.symbol, values)) from None
        self._facts = list(map(substitute, self._facts))
        self.replaced |= {name: substitute(n) for name, n in self.replaced.items()} | dict(values)
        self.revision += len(values)


def _narrow(range: SizeRange, low: int, high: int | None) -> SizeRange:
    """Return the part of a range from `low` to `high`, with its typical value moved into it."""
    low = max(low, range.low)
    high = min((n for n in (high, range.high) if n is not None), default=None)
    typical = max(range.typical, low)
    return SizeRange(low, typical if high is None else min(typical, high), high)


def _cancel_factors(difference: int) -> int:
    """Divide a size by the number and the symbols that all of its terms have, but keep one symbol."""
    difference //= sizes.find_multiple(difference)
    for symbol in sizes.find_symbols(difference).values():
        while sizes.divides(symbol, difference) and sizes.is_symbolic(difference // symbol):
            difference //= symbol
    return difference


def _find_moduli(size: int) -> dict[str, int]:
    """Return for each symbol the least number whose multiples the quotients of a size divide."""
    moduli: dict[str, int] = {}
    for atom in sizes.walk_atoms(size):
        if isinstance(atom, sizes.Floor) and not sizes.is_symbolic(divisor := atom.args[1]):
            for name in sizes.find_symbols(atom.args[0]):
                moduli[name] = math.lcm(moduli.get(name, 1), divisor)
    return moduli


def _replace_atom(size: int, old: Atom, new: int) -> int:
    def visit(atom: Atom) -> int:
        if isinstance(atom, sizes.Symbol):
            return sizes.symbol(atom.name, not atom.least)
        return new if atom == old else atom.rebuild(*(sizes.map_atoms(x, visit) for x in atom.args))

    return sizes.map_atoms(size, visit)
