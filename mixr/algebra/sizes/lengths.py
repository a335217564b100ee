"""Bound sizes by minima and maxima, and by the assumption that an axis is not empty."""

from __future__ import annotations

import math
from functools import lru_cache, reduce

from mixr.algebra.monomials import Atom
from mixr.algebra.sizes import atoms, division, proofs
from mixr.algebra.sizes.polynomial import Size, from_atom, from_terms


def is_length(size: int) -> bool:
    """Tell whether a size is never below 1, or else never below 0 and has a symbol that may be 0."""
    if not isinstance(size, Size):
        return size >= 0
    if _is_product_of_symbols(size):
        return True
    may_be_zero = any(
        not atom.least for atom in atoms.walk_atoms(size) if isinstance(atom, atoms.Symbol)
    )
    return proofs.is_nonnegative(size if may_be_zero else size - 1)


def _is_product_of_symbols(size: Size) -> bool:
    (monomial, k), *others = size.terms
    return not others and k > 0 and all(isinstance(x, atoms.Symbol) or x.least for x in monomial)


def minimum(a: int, b: int) -> int:
    if proofs.is_at_most(a, b) or proofs.is_at_most(b, a):
        return a if proofs.is_at_most(a, b) else b
    shift = proofs.find_deficit(a) + proofs.find_deficit(b)
    return from_atom(atoms.Minimum(*sorted((a + shift, b + shift), key=repr, reverse=True))) - shift


def maximum(a: int, b: int) -> int:
    if proofs.is_at_most(a, b) or proofs.is_at_most(b, a):
        return b if proofs.is_at_most(a, b) else a
    a, b = sorted((a, b), key=repr, reverse=True)
    shift = 0 if proofs.is_nonnegative(a) else proofs.find_deficit(b)
    return from_atom(atoms.Maximum(*sorted((a + shift, b + shift), key=repr, reverse=True))) - shift


def as_length(size: int) -> int:
    """Return a size as the length of an axis. One that might be 0 or less is assumed not to be.

    A length can be 0 only by a symbol that may be 0, as that of an empty cache is.
    """
    return _as_length(size) if isinstance(size, Size) else size


@lru_cache(maxsize=1 << 12)
def _as_length(size: Size) -> int:
    if _is_product_of_symbols(size):
        return size
    (monomial, k), *others = size.terms
    if not others and k > 0:
        return math.prod(map(_assume_nonempty, monomial), start=k)
    factor = reduce(division.gcd, (from_terms({monomial: abs(k)}) for monomial, k in size.terms))
    if factor != 1:
        return as_length(factor) * as_length(size // factor)
    if (plain := drop_assumptions(size)) != size:
        return as_length(plain)
    if not is_length(size):
        return from_atom(atoms.NonEmpty(size))
    # As one atom, a difference keeps its sign in a product, where no proof might find it.
    is_difference = any(monomial and k < 0 for monomial, k in size.terms)
    return from_atom(atoms.NonEmpty(size)) if is_difference and proofs.is_below(0, size) else size


def _assume_nonempty(atom: Atom) -> int:
    if atom.least or is_length(from_atom(atom)):
        return from_atom(atom)
    if (plain := drop_assumptions(from_atom(atom))) != from_atom(atom):
        return as_length(plain)
    return from_atom(atoms.NonEmpty(plain))


def drop_assumptions(size: int) -> int:
    """Return a size with `nonempty(x)` as `x`. Two lengths are equal if they are so in this form."""

    def replace(atom: Atom) -> int:
        args = [atoms.map_atoms(arg, replace) for arg in atom.args]
        if not args:
            return from_atom(atom)
        return args[0] if isinstance(atom, atoms.NonEmpty) else atom.rebuild(*args)

    return atoms.map_atoms(size, replace)
