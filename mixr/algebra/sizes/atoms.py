"""Atoms are the factors of a size's terms: symbols, and functions of other sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Self

from mixr.algebra.monomials import Atom
from mixr.algebra.sizes import lengths, proofs
from mixr.algebra.sizes.polynomial import Size, Unfit, Values, format_bare, from_atom, is_symbolic

LARGE = 1 << 12
"""Sizes are put in order as if each symbol had this value."""
KEYWORDS = "floordiv", "mod", "min", "max", "nonempty"
"""No symbol may have one of these names."""


class Symbol(Atom):
    """A symbol is the length of an open axis. It is at least 1, unless it is written `name?`."""

    name: str

    def __new__(cls, name: str, may_be_zero: bool) -> Self:
        symbol = cls._make(f"{name}?" if may_be_zero else name, int(not may_be_zero))
        symbol.name = name
        return symbol


class Floor(Atom):
    """This is a quotient that rounds down. A divisor of 0, which only empty tensors have, counts as 1."""

    def __new__(cls, dividend: int, divisor: int) -> Self:
        least = 0 if is_symbolic(divisor) else proofs.find_least(dividend) // divisor
        text = f"({_format_operand(dividend)} floordiv {_format_operand(divisor)})"
        return cls._make(text, least, dividend, divisor)

    def rebuild(self, *args: int) -> int:
        return args[0] // (args[1] if args[1] != 0 else 1)

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        dividend, divisor = self.args
        if proofs.is_nonnegative(divisor - 1):  # An integer above -1 is at least 0.
            multiple = dividend - divisor + 1 if sign > 0 else dividend
            yield [factor * multiple + divisor * rest + divisor - 1]


class _Extreme(Atom):
    SIGN: int

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        cases = [factor * arg + rest for arg in self.args]
        return [[case] for case in cases] if sign == self.SIGN else [cases]


class Minimum(_Extreme):
    SIGN = -1

    def __new__(cls, a: int, b: int) -> Self:
        least = min(proofs.find_least(a), proofs.find_least(b))
        return cls._make(f"min({format_bare(a)}, {format_bare(b)})", least, a, b)

    def rebuild(self, *args: int) -> int:
        return lengths.minimum(*args)


class Maximum(_Extreme):
    SIGN = 1

    def __new__(cls, a: int, b: int) -> Self:
        least = max(proofs.find_least(x) for x in (a, b) if proofs.is_nonnegative(x))
        return cls._make(f"max({format_bare(a)}, {format_bare(b)})", least, a, b)

    def rebuild(self, *args: int) -> int:
        return lengths.maximum(*args)


class NonEmpty(Atom):
    """This is a length such as `height - 2`. A program holds only where each of these is at least 1."""

    def __new__(cls, length: int) -> Self:
        return cls._make(f"nonempty({format_bare(length)})", 1, length)

    def rebuild(self, *args: int) -> int:
        if not is_symbolic(args[0]) and args[0] < 1:
            raise Unfit(f"an axis of length {self.args[0]} would have {args[0]} elements")
        return lengths.as_length(args[0])

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        yield [factor * self.args[0] + rest]


def symbol(name: str, may_be_zero: bool = False) -> int:
    """Return the size that is one symbol. Its name is an identifier."""
    return from_atom(Symbol(name, may_be_zero))


def is_symbol_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) and name not in KEYWORDS


def walk_atoms(*sizes: int) -> Iterator[Atom]:
    """Yield the atoms of some sizes, those in the arguments of others too, and maybe more than once."""
    for size in sizes:
        if isinstance(size, Size):
            for atom in {atom: None for monomial, _ in size.terms for atom in monomial}:
                yield from walk_atoms(*atom.args)
                yield atom


def find_symbols(*sizes: int) -> dict[str, int]:
    """Return the symbols that some sizes depend on, by name."""
    return {x.name: from_atom(x) for x in walk_atoms(*sizes) if isinstance(x, Symbol)}


def substitute(size: int, values: Values) -> int:
    """Put numbers or other sizes in place of some symbols. An axis that this empties raises `Unfit`."""
    if not isinstance(size, Size):
        return size

    def replace(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else from_atom(atom)
        return atom.rebuild(*(map_atoms(arg, replace) for arg in atom.args))

    return map_atoms(size, replace)


def map_atoms(size: int, replace: Callable[[Atom], int]) -> int:
    if not isinstance(size, Size):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            term *= replace(atom)
        total += term
    return total


def estimate(size: int, value_of: Callable[[str], int]) -> int:
    """Return the value of a size, where an axis that would be empty counts as 1."""

    def replace(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return value_of(atom.name)
        args = [map_atoms(arg, replace) for arg in atom.args]
        return max(args[0], 1) if isinstance(atom, NonEmpty) else atom.rebuild(*args)

    return map_atoms(size, replace)


def measure_magnitude(size: int) -> int:
    """Return a number by which sizes are put in one fixed order, such as strides from outer to inner."""
    return _measure_magnitude(size) if isinstance(size, Size) else size


@lru_cache(maxsize=1 << 12)
def _measure_magnitude(size: Size) -> int:
    return estimate(size, lambda _: LARGE)


def _format_operand(size: int) -> str:
    if not isinstance(size, Size):
        return str(size)
    (monomial, k), *others = size.terms
    return size.text if not others and k == 1 and len(monomial) == 1 else f"({size.text})"
