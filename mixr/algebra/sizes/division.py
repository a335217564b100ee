"""Divide sizes. A quotient becomes an atom only where no rule removes it."""

from __future__ import annotations

import math
from functools import lru_cache, reduce

from mixr.algebra.monomials import Monomial, intersect, remove_factor, sort_terms
from mixr.algebra.sizes import atoms, lengths, proofs
from mixr.algebra.sizes.polynomial import (
    Size,
    from_atom,
    from_terms,
    is_symbolic,
    read_terms,
    refuse,
    split_constant,
)


def solve_for(size: int, unknown: int) -> tuple[int, int] | None:
    """Return (k, rest) with size = k*unknown + rest, if k is a number and `rest` lacks that symbol."""
    factor, rest = divide_terms(lengths.drop_assumptions(size), unknown)
    is_linear = factor != 0 and not is_symbolic(factor)
    return (
        (factor, rest) if is_linear and unknown not in atoms.find_symbols(rest).values() else None
    )


def find_multiple(size: int) -> int:
    """Return the largest number that is known to divide a size. It is 0 for 0."""
    return math.gcd(*(k for _, k in size.terms)) if isinstance(size, Size) else abs(size)


def divides(divisor: int, size: int) -> bool:
    """Tell whether a size is a multiple of another for all values."""
    if isinstance(divisor, Size) or isinstance(size, Size):
        return divide_terms(size, divisor)[1] == 0
    return size % divisor == 0


def gcd(a: int, b: int) -> int:
    """Return a common factor of two sizes, which may be symbolic itself."""
    if not is_symbolic(a, b):
        return math.gcd(a, b)
    number = math.gcd(find_multiple(a), find_multiple(b))
    for size, other in (a, b), (b, a):
        whole = size // find_multiple(size) if size != 0 else -1
        if proofs.is_nonnegative(whole) and divides(whole, other):
            return number * whole
    monomials = [*read_terms(a), *read_terms(b)]
    return from_terms({reduce(intersect, monomials): number})


@lru_cache(maxsize=1 << 14)
def divide_terms(size: int, divisor: int) -> tuple[int, int]:
    """Return (q, r) with size = q*divisor + r, where r has the terms that the divisor does not divide."""
    (lead, lead_k), *_ = sort_terms(read_terms(divisor))
    quotient, remainder = dict[Monomial, int](), dict[Monomial, int]()
    while size != 0:
        monomial, k = size.terms[0] if isinstance(size, Size) else ((), size)
        if k % lead_k == 0 and intersect(monomial, lead) == lead:
            quotient[rest := remove_factor(monomial, lead)] = k // lead_k
            size -= from_terms({rest: k // lead_k}) * divisor
        else:
            remainder[monomial] = k
            size -= from_terms({monomial: k})
    return from_terms(quotient), from_terms(remainder)


@lru_cache(maxsize=1 << 14)
def floor_divide(size: int, divisor: int) -> int:
    if not proofs.is_nonnegative(divisor):
        if not proofs.is_nonnegative(-divisor):
            raise refuse(f"it matters whether {divisor} is negative", divisor)
        return -size // -divisor
    if not isinstance(divisor, Size):
        return _divide_by_number(size, divisor)
    quotient, rest = divide_terms(size, divisor)
    if rest == 0 or (proofs.is_nonnegative(rest) and proofs.is_below(rest, divisor)):
        return quotient
    if rest == -1 or (proofs.is_below(rest, 0) and proofs.is_at_most(-divisor, rest)):
        return quotient - 1
    if (factor := gcd(rest, divisor)) != 1:
        return quotient + rest // factor // (divisor // factor)
    shift = proofs.find_deficit(rest)
    return quotient - shift + from_atom(atoms.Floor(rest + shift * divisor, divisor))


def _divide_by_number(size: int, divisor: int) -> int:
    if isinstance(size, Size) and size.terms[0][1] < 0:  # So -(-n // 8) is (n + 7) // 8.
        return -((divisor - 1 - size) // divisor)
    quotient = from_terms({monomial: k // divisor for monomial, k in read_terms(size).items()})
    symbolic, constant = split_constant(rest := size - quotient * divisor)
    if not isinstance(symbolic, Size):
        return quotient
    if (factor := math.gcd(find_multiple(symbolic), divisor)) > 1:
        return quotient + (symbolic // factor + constant // factor) // (divisor // factor)
    (monomial, k), *others = symbolic.terms
    if not others and k == 1 and len(monomial) == 1 and isinstance(monomial[0], atoms.Floor):
        dividend, inner = monomial[0].args
        return quotient + (dividend + constant * inner) // (inner * divisor)
    if proofs.is_below(rest, divisor):
        return quotient
    return quotient + from_atom(atoms.Floor(rest, divisor))


def take_remainder(size: int, divisor: int) -> int:
    return size - size // divisor * divisor
