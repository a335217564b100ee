"""A monomial is a sorted product of atoms, and a polynomial maps monomials to their coefficients.

This is the bookkeeping beneath `sizes.Size`. It knows nothing of what an atom means.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Self


class Atom(str):
    """An atom is a factor of a term. None is ever negative, and `least` is the least that it can be.

    It is its own text, so that monomials compare, hash and sort with no call into Python.
    """

    least: int
    args: tuple[int, ...]

    @classmethod
    def _make(cls, text: str, least: int, *args: int) -> Self:
        atom = str.__new__(cls, text)
        atom.least, atom.args = least, args
        return atom

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (self.text, self.least, *self.args), vars(self)

    @property
    def text(self) -> str:
        return str(self)

    def rebuild(self, *args: int) -> int:
        """Return the same function of other arguments."""
        raise NotImplementedError

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        """Yield lists of sizes without this atom. If those of one are >= 0, so is factor*atom + rest."""
        return ()


Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]
Terms = dict[Monomial, int]


def sort_terms(terms: Terms) -> list[Term]:
    """Return the terms that are not 0, from the highest degree to the constant."""
    order = sorted([(-len(monomial), monomial, k) for monomial, k in terms.items() if k])
    return [(monomial, k) for _, monomial, k in order]


def add_terms(a: Terms, b: Terms) -> Terms:
    return a | {monomial: a.get(monomial, 0) + k for monomial, k in b.items()}


def multiply_terms(a: Terms, b: Terms) -> Terms:
    terms: Terms = {}
    for left, j in a.items():
        for right, k in b.items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + j * k
    return terms


def intersect(a: Monomial, b: Monomial) -> Monomial:
    """Return the greatest common factor of two monomials."""
    return tuple(x for x, run in groupby(a) for _ in range(min(len([*run]), b.count(x))))


def remove_factor(monomial: Monomial, factor: Monomial) -> Monomial:
    return tuple(x for x, run in groupby(monomial) for _ in range(len([*run]) - factor.count(x)))


def format_terms(terms: Iterable[Term]) -> str:
    return " + ".join(map(_format_term, terms)).replace("+ -", "- ")


def bound_text_length(terms: Iterable[Term]) -> int:
    """Return at least the length of `format_terms`, without making that."""
    return sum([len("*".join(monomial)) + k.bit_length() + 5 for monomial, k in terms])


def _format_term(term: Term) -> str:
    monomial, k = term
    product = "*".join(monomial)
    if not monomial:
        return str(k)
    return product if k == 1 else f"-{product}" if k == -1 else f"{k}*{product}"
