"""Prove facts that hold for all values of the symbols. What cannot be proved counts as unknown."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import Any, cast

from mixr.algebra.monomials import Atom, Monomial, Terms, multiply_terms
from mixr.algebra.sizes import atoms, division
from mixr.algebra.sizes.polynomial import Size, from_atom, from_terms, read_terms, refuse

PROOF_DEPTH = 4
"""A proof may replace this many quotients, minima and maxima by their bounds."""
TRIALS = 1, 2, 37, 1 << 12
"""A claim is tried with each of these for all its symbols, which costs far less than a failed proof."""


def is_nonnegative(size: int) -> bool:
    """Tell whether a size can be proved to be at least 0."""
    return _prove(size, PROOF_DEPTH) if isinstance(size, Size) else size >= 0


def is_at_most(a: int, b: int) -> bool:
    """Tell whether a <= b can be proved."""
    return is_nonnegative(b - a)


def is_below(a: int, b: int) -> bool:
    """Tell whether a < b can be proved."""
    return is_nonnegative(b - a - 1)


def follows_from(size: int, facts: Iterable[int]) -> bool:
    """Tell whether a size can be proved to be at least 0, given that some others are."""
    return is_nonnegative(size) or any(is_at_most(fact, size) for fact in facts)


def find_least(size: int) -> int:
    """Return a number that a size, which is known not to be negative, is never below."""
    if not isinstance(size, Size):
        return size
    if all(k > 0 for monomial, k in size.terms if monomial):
        return max(0, atoms.map_atoms(size, lambda atom: atom.least))
    return int(is_nonnegative(size - 1))


@lru_cache(maxsize=1 << 14)
def is_at_most_by_terms(a: int, b: int) -> bool:
    """Tell whether a <= b term by term, which is far quicker than a proof."""
    left, right = read_terms(a), read_terms(b)
    return all(left.get(x, 0) <= right.get(x, 0) for x in left | right)


@lru_cache(maxsize=1 << 14)
def _prove(size: int, depth: int) -> bool:
    if not isinstance(size, Size):
        return size >= 0
    if all(k >= 0 for _, k in size.terms):
        return True
    if _has_counterexample(size):
        return False
    if _has_no_negative_term(size):
        return True
    if not depth:
        return False
    for atom in sorted({atom for monomial, _ in size.terms for atom in monomial}):
        if not atom.args:
            continue
        factor, rest = division.divide_terms(size, from_atom(atom))
        sign = 1 if _prove(factor, depth - 1) else -1 if _prove(-factor, depth - 1) else 0
        for goals in atom.list_proofs(factor, rest, sign) if sign else ():
            if all(_prove(goal, depth - 1) for goal in goals):
                return True
    return False


def _has_counterexample(size: Size) -> bool:
    """Tell whether a size is negative at one of the trial values, and that meets what it assumes."""
    return any(value is not None and value < 0 for value in _evaluate_trials(size))


def _evaluate_trials(size: int) -> list[int | None]:
    """Return a size where all symbols have each of `TRIALS`, or None where it assumes otherwise."""
    values: list[int | None] = [0] * len(TRIALS)
    for monomial, k in read_terms(size).items():
        for trial, factors in enumerate(zip(values, *map(_evaluate_atom, monomial))):
            total, *rest = cast(tuple[int, ...], factors)
            values[trial] = None if None in factors else total + math.prod(rest, start=k)
    return values


@lru_cache(maxsize=1 << 12)
def _evaluate_atom(atom: Atom) -> tuple[int | None, ...]:
    if isinstance(atom, atoms.Symbol):
        return TRIALS
    values: list[int | None] = []
    for args in zip(*map(_evaluate_trials, atom.args)):
        known = [n for n in args if n is not None]
        holds = len(known) == len(args) and not (isinstance(atom, atoms.NonEmpty) and known[0] < 1)
        values.append(atom.rebuild(*known) if holds else None)
    return tuple(values)


def _has_no_negative_term(size: int) -> bool:
    """Tell whether a size has no negative term once each atom counts from its least value."""
    shifted: Terms = {}
    for monomial, k in read_terms(size).items():
        for part, j in _shift_monomial(monomial).items():
            shifted[part] = shifted.get(part, 0) + j * k
    return min(shifted.values(), default=0) >= 0


@lru_cache(maxsize=1 << 12)
def _shift_monomial(monomial: Monomial) -> Terms:
    factors = (read_terms(from_atom(atom) + atom.least) for atom in monomial)
    return reduce(multiply_terms, factors, read_terms(1))


def is_less(a: Any, b: Any) -> bool:
    if math.inf in (a, b):
        return b == math.inf
    if -math.inf in (a, b):
        return a == -math.inf
    if is_below(a, b):
        return True
    if is_at_most(b, a):
        return False
    raise refuse(f"it matters whether {a} is less than {b}", a, b)


def find_deficit(size: int) -> int:
    """Return a size, itself not negative, whose sum with this one is not negative."""
    if is_nonnegative(size):
        return 0
    return from_terms({monomial: -k for monomial, k in read_terms(size).items() if k < 0})
