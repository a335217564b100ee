"""A size is an integer, or a polynomial in symbols whose values are known only at a call.

    batch, length = symbol("batch"), symbol("length")
    rows = batch * length                # [batch*length]
    (768 * rows - 1) // (768 * length)   # [batch - 1]

A `Size` takes the place of an `int` in shapes, strides and indices, and nothing is assumed of it in
silence. `==` means "equal for all values", so `n % 8 == 0` means "always a multiple of 8". An order
that does not hold for all values, like any use as a number, raises `NeedsStatic`. Code that only
chooses between right answers asks for a typical value instead, with `hints.hint`.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, Self, cast

from mixr.algebra.monomials import Atom as Atom
from mixr.algebra.monomials import Monomial as Monomial
from mixr.algebra.monomials import (
    Terms,
    add_terms,
    bound_text_length,
    format_terms,
    intersect,
    multiply_terms,
    remove_factor,
    sort_terms,
)
from mixr.support.errors import Error
from mixr.support.interning import Interned
from mixr.support.lazy_fields import cached_property

MAX_TERMS, MAX_CHARACTERS = 512, 1 << 18
"""No size of a model comes near these. They bound the work that a made-up file can cause."""
PROOF_DEPTH = 4
"""A proof may replace this many quotients, minima and maxima by their bounds."""
LARGE = 1 << 12
"""Sizes are put in order as if each symbol had this value."""
TRIALS = 1, 2, 37, LARGE
"""A claim is tried with each of these for all its symbols, which costs far less than a failed proof."""
KEYWORDS = "floordiv", "mod", "min", "max", "nonempty"
"""No symbol may have one of these names."""

Values = Mapping[str, int]
"""These are the values of symbols, by their names."""


class NeedsStatic(Error):
    """Something needs a number where it has a symbolic size. `symbols` must then be fixed."""

    def __init__(self, message: str, location: str | None = None, symbols: Iterable[str] = ()):
        super().__init__(message, location)
        self.symbols = frozenset(symbols)

    def at(self, location: str | None) -> NeedsStatic:
        return NeedsStatic(self.message, self.location or location, self.symbols)


class Unfit(Error):
    """The symbols have values at which a program that was compiled for all sizes does not hold."""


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
        least = 0 if is_symbolic(divisor) else find_least(dividend) // divisor
        text = f"({_format_operand(dividend)} floordiv {_format_operand(divisor)})"
        return cls._make(text, least, dividend, divisor)

    def rebuild(self, *args: int) -> int:
        return args[0] // (args[1] if args[1] != 0 else 1)

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        dividend, divisor = self.args
        if is_nonnegative(divisor - 1):  # An integer above -1 is at least 0.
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
        least = min(find_least(a), find_least(b))
        return cls._make(f"min({format_bare(a)}, {format_bare(b)})", least, a, b)

    def rebuild(self, *args: int) -> int:
        return minimum(*args)


class Maximum(_Extreme):
    SIGN = 1

    def __new__(cls, a: int, b: int) -> Self:
        least = max(find_least(x) for x in (a, b) if is_nonnegative(x))
        return cls._make(f"max({format_bare(a)}, {format_bare(b)})", least, a, b)

    def rebuild(self, *args: int) -> int:
        return maximum(*args)


class NonEmpty(Atom):
    """This is a length such as `height - 2`. A program holds only where each of these is at least 1."""

    def __new__(cls, length: int) -> Self:
        return cls._make(f"nonempty({format_bare(length)})", 1, length)

    def rebuild(self, *args: int) -> int:
        if not is_symbolic(args[0]) and args[0] < 1:
            raise Unfit(f"an axis of length {self.args[0]} would have {args[0]} elements")
        return as_length(args[0])

    def list_proofs(self, factor: int, rest: int, sign: int) -> Iterable[list[int]]:
        yield [factor * self.args[0] + rest]


# To the type checker a size is an `int`, since it goes wherever one does. At run time it is not, so
# that Python and NumPy cannot take it for a number.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(Interned, _Integer):
    """A size is a sum of products of atoms, in one canonical form. Constants are plain integers."""

    __array_ufunc__ = None
    terms: tuple[tuple[Monomial, int], ...]
    """The terms of the highest degree come first, and the constant last."""

    @cached_property
    def text(self) -> str:
        return format_terms(self.terms)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__

    @classmethod
    def from_terms(cls, terms: tuple[tuple[Monomial, int], ...]) -> Size:
        """The terms must be in order, and none may be 0."""
        if (found := cls._find(terms)) is None:
            found = cls._make(terms=terms)
        return found

    def __repr__(self) -> str:
        return f"[{format_bare(self)}]"

    def __add__(self, other: int) -> int:
        return _add(self, other) if type(other) in _PLAIN else _combine(_add, self, other)

    __radd__ = __add__

    def __mul__(self, other: int) -> int:
        return _multiply(self, other) if type(other) in _PLAIN else _combine(_multiply, self, other)

    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return _subtract(self, other) if type(other) in _PLAIN else _combine(_subtract, self, other)

    def __rsub__(self, other: int) -> int:
        return _combine(_subtract, other, self)

    def __floordiv__(self, other: int) -> int:
        return _combine(_floor_divide, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _combine(_floor_divide, other, self)

    def __mod__(self, other: int) -> int:
        return _combine(_take_remainder, self, other)

    def __rmod__(self, other: int) -> int:
        return _combine(_take_remainder, other, self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __gt__(self, other: int) -> bool:
        """`length > 1` asks whether an axis is real. One that only may be 1 never broadcasts."""
        if other == 1 and is_length(self):
            return True
        return _is_less(other, self)

    def __le__(self, other: int) -> bool:
        return not self > other

    def __lt__(self, other: int) -> bool:
        return _is_less(self, other)

    def __ge__(self, other: int) -> bool:
        return not _is_less(self, other)

    def __bool__(self) -> bool:
        if is_nonnegative(self - 1) or is_nonnegative(-self - 1):
            return True
        raise refuse(f"it matters whether {self} is 0", self)

    def _refuse_number(self, *_: Any, **__: Any) -> Any:
        raise refuse(f"{self} is needed as a number", self)

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _refuse_number
    __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse_number
    __and__ = __rand__ = __round__ = bit_length = bit_count = _refuse_number


_PLAIN = int, Size


def symbol(name: str, may_be_zero: bool = False) -> int:
    """Return the size that is one symbol. Its name is an identifier."""
    return _from_atom(Symbol(name, may_be_zero))


def is_symbol_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) and name not in KEYWORDS


def is_symbolic(*values: object) -> bool:
    """Tell whether any of the values is a symbolic size."""
    return Size in map(type, values)


def refuse(cause: str, *sizes: int) -> NeedsStatic:
    """Return the error which says that the symbols of some sizes must be fixed."""
    return NeedsStatic(f"this needs a static size: {cause}", None, find_symbols(*sizes))


def walk_atoms(*sizes: int) -> Iterator[Atom]:
    """Yield the atoms of some sizes, those in the arguments of others too, and maybe more than once."""
    for size in sizes:
        if isinstance(size, Size):
            for atom in {atom: None for monomial, _ in size.terms for atom in monomial}:
                yield from walk_atoms(*atom.args)
                yield atom


def find_symbols(*sizes: int) -> dict[str, int]:
    """Return the symbols that some sizes depend on, by name."""
    return {x.name: _from_atom(x) for x in walk_atoms(*sizes) if isinstance(x, Symbol)}


def substitute(size: int, values: Values) -> int:
    """Put numbers or other sizes in place of some symbols. An axis that this empties raises `Unfit`."""
    if not isinstance(size, Size):
        return size

    def replace(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else _from_atom(atom)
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


# ---- Facts that hold for all values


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


def find_degree(size: int) -> int:
    """Return the most atoms that a term multiplies. A length mostly has 1, and a count of elements more."""
    return len(size.terms[0][0]) if isinstance(size, Size) else 0


def solve_for(size: int, unknown: int) -> tuple[int, int] | None:
    """Return (k, rest) with size = k*unknown + rest, if k is a number and `rest` lacks that symbol."""
    factor, rest = divide_terms(drop_assumptions(size), unknown)
    is_linear = factor != 0 and not is_symbolic(factor)
    return (factor, rest) if is_linear and unknown not in find_symbols(rest).values() else None


def find_least(size: int) -> int:
    """Return a number that a size, which is known not to be negative, is never below."""
    if not isinstance(size, Size):
        return size
    if all(k > 0 for monomial, k in size.terms if monomial):
        return max(0, map_atoms(size, lambda atom: atom.least))
    return int(is_nonnegative(size - 1))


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
        if is_nonnegative(whole) and divides(whole, other):
            return number * whole
    monomials = [*_read_terms(a), *_read_terms(b)]
    return _from_terms({reduce(intersect, monomials): number})


@lru_cache(maxsize=1 << 14)
def is_at_most_by_terms(a: int, b: int) -> bool:
    """Tell whether a <= b term by term, which is far quicker than a proof."""
    left, right = _read_terms(a), _read_terms(b)
    return all(left.get(x, 0) <= right.get(x, 0) for x in left | right)


def split_constant(size: int) -> tuple[int, int]:
    """Return the symbolic terms of a size, and its constant."""
    if not isinstance(size, Size):
        return 0, int(size)
    constant = _read_terms(size).get((), 0)
    return size - constant, constant


def bound_magnitude(size: int) -> int:
    """Return a size that no sum of some of this one's terms exceeds, with either sign."""
    return _bound_magnitude(size) if isinstance(size, Size) else abs(size)


@lru_cache(maxsize=1 << 14)
def _bound_magnitude(size: Size) -> int:
    return _from_terms({monomial: abs(k) for monomial, k in size.terms})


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
        factor, rest = divide_terms(size, _from_atom(atom))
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
    for monomial, k in _read_terms(size).items():
        for trial, factors in enumerate(zip(values, *map(_evaluate_atom, monomial))):
            total, *rest = cast(tuple[int, ...], factors)
            values[trial] = None if None in factors else total + math.prod(rest, start=k)
    return values


@lru_cache(maxsize=1 << 12)
def _evaluate_atom(atom: Atom) -> tuple[int | None, ...]:
    if isinstance(atom, Symbol):
        return TRIALS
    values: list[int | None] = []
    for args in zip(*map(_evaluate_trials, atom.args)):
        known = [n for n in args if n is not None]
        holds = len(known) == len(args) and not (isinstance(atom, NonEmpty) and known[0] < 1)
        values.append(atom.rebuild(*known) if holds else None)
    return tuple(values)


def _has_no_negative_term(size: int) -> bool:
    """Tell whether a size has no negative term once each atom counts from its least value."""
    shifted: Terms = {}
    for monomial, k in _read_terms(size).items():
        for part, j in _shift_monomial(monomial).items():
            shifted[part] = shifted.get(part, 0) + j * k
    return min(shifted.values(), default=0) >= 0


@lru_cache(maxsize=1 << 12)
def _shift_monomial(monomial: Monomial) -> Terms:
    factors = (_read_terms(_from_atom(atom) + atom.least) for atom in monomial)
    return reduce(multiply_terms, factors, _read_terms(1))


def _is_less(a: Any, b: Any) -> bool:
    if math.inf in (a, b):
        return b == math.inf
    if -math.inf in (a, b):
        return a == -math.inf
    if is_below(a, b):
        return True
    if is_at_most(b, a):
        return False
    raise refuse(f"it matters whether {a} is less than {b}", a, b)


def is_length(size: int) -> bool:
    """Tell whether a size is never below 1, or else never below 0 and has a symbol that may be 0."""
    if not isinstance(size, Size):
        return size >= 0
    if _is_product_of_symbols(size):
        return True
    may_be_zero = any(not atom.least for atom in walk_atoms(size) if isinstance(atom, Symbol))
    return is_nonnegative(size if may_be_zero else size - 1)


def _is_product_of_symbols(size: Size) -> bool:
    (monomial, k), *others = size.terms
    return not others and k > 0 and all(isinstance(x, Symbol) or x.least for x in monomial)


# ---- Arithmetic


def sum_terms(terms: Iterable[tuple[Iterable[Atom], int]]) -> int:
    """Return the size that has these terms, each of some atoms and a coefficient."""
    summed: Terms = {}
    for atoms, k in terms:
        monomial = tuple(sorted(atoms))
        summed[monomial] = summed.get(monomial, 0) + k
    return _from_terms(summed)


def minimum(a: int, b: int) -> int:
    if is_at_most(a, b) or is_at_most(b, a):
        return a if is_at_most(a, b) else b
    shift = _find_deficit(a) + _find_deficit(b)
    return _from_atom(Minimum(*sorted((a + shift, b + shift), key=repr, reverse=True))) - shift


def maximum(a: int, b: int) -> int:
    if is_at_most(a, b) or is_at_most(b, a):
        return b if is_at_most(a, b) else a
    a, b = sorted((a, b), key=repr, reverse=True)
    shift = 0 if is_nonnegative(a) else _find_deficit(b)
    return _from_atom(Maximum(*sorted((a + shift, b + shift), key=repr, reverse=True))) - shift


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
    factor = reduce(gcd, (_from_terms({monomial: abs(k)}) for monomial, k in size.terms))
    if factor != 1:
        return as_length(factor) * as_length(size // factor)
    if (plain := drop_assumptions(size)) != size:
        return as_length(plain)
    if not is_length(size):
        return _from_atom(NonEmpty(size))
    # As one atom, a difference keeps its sign in a product, where no proof might find it.
    is_difference = any(monomial and k < 0 for monomial, k in size.terms)
    return _from_atom(NonEmpty(size)) if is_difference and is_below(0, size) else size


def _assume_nonempty(atom: Atom) -> int:
    if atom.least or is_length(_from_atom(atom)):
        return _from_atom(atom)
    if (plain := drop_assumptions(_from_atom(atom))) != _from_atom(atom):
        return as_length(plain)
    return _from_atom(NonEmpty(plain))


def drop_assumptions(size: int) -> int:
    """Return a size with `nonempty(x)` as `x`. Two lengths are equal if they are so in this form."""

    def replace(atom: Atom) -> int:
        args = [map_atoms(arg, replace) for arg in atom.args]
        if not args:
            return _from_atom(atom)
        return args[0] if isinstance(atom, NonEmpty) else atom.rebuild(*args)

    return map_atoms(size, replace)


@lru_cache(maxsize=1 << 14)
def divide_terms(size: int, divisor: int) -> tuple[int, int]:
    """Return (q, r) with size = q*divisor + r, where r has the terms that the divisor does not divide."""
    (lead, lead_k), *_ = sort_terms(_read_terms(divisor))
    quotient, remainder = dict[Monomial, int](), dict[Monomial, int]()
    while size != 0:
        monomial, k = size.terms[0] if isinstance(size, Size) else ((), size)
        if k % lead_k == 0 and intersect(monomial, lead) == lead:
            quotient[rest := remove_factor(monomial, lead)] = k // lead_k
            size -= _from_terms({rest: k // lead_k}) * divisor
        else:
            remainder[monomial] = k
            size -= _from_terms({monomial: k})
    return _from_terms(quotient), _from_terms(remainder)


@lru_cache(maxsize=1 << 14)
def _floor_divide(size: int, divisor: int) -> int:
    if not is_nonnegative(divisor):
        if not is_nonnegative(-divisor):
            raise refuse(f"it matters whether {divisor} is negative", divisor)
        return -size // -divisor
    if not isinstance(divisor, Size):
        return _divide_by_number(size, divisor)
    quotient, rest = divide_terms(size, divisor)
    if rest == 0 or (is_nonnegative(rest) and is_below(rest, divisor)):
        return quotient
    if rest == -1 or (is_below(rest, 0) and is_at_most(-divisor, rest)):
        return quotient - 1
    if (factor := gcd(rest, divisor)) != 1:
        return quotient + rest // factor // (divisor // factor)
    shift = _find_deficit(rest)
    return quotient - shift + _from_atom(Floor(rest + shift * divisor, divisor))


def _divide_by_number(size: int, divisor: int) -> int:
    if isinstance(size, Size) and size.terms[0][1] < 0:  # So -(-n // 8) is (n + 7) // 8.
        return -((divisor - 1 - size) // divisor)
    quotient = _from_terms({monomial: k // divisor for monomial, k in _read_terms(size).items()})
    symbolic, constant = split_constant(rest := size - quotient * divisor)
    if not isinstance(symbolic, Size):
        return quotient
    if (factor := math.gcd(find_multiple(symbolic), divisor)) > 1:
        return quotient + (symbolic // factor + constant // factor) // (divisor // factor)
    (monomial, k), *others = symbolic.terms
    if not others and k == 1 and len(monomial) == 1 and isinstance(monomial[0], Floor):
        dividend, inner = monomial[0].args
        return quotient + (dividend + constant * inner) // (inner * divisor)
    if is_below(rest, divisor):
        return quotient
    return quotient + _from_atom(Floor(rest, divisor))


def _take_remainder(size: int, divisor: int) -> int:
    return size - size // divisor * divisor


def _find_deficit(size: int) -> int:
    """Return a size, itself not negative, whose sum with this one is not negative."""
    if is_nonnegative(size):
        return 0
    return _from_terms({monomial: -k for monomial, k in _read_terms(size).items() if k < 0})


def _combine(function: Callable[[int, int], int], a: Any, b: Any) -> int:
    """Apply an operator to a size and an integer of any type. Another class may have its own."""
    other = b if isinstance(a, Size) else a
    if isinstance(other, int | Size):
        return function(a, b)
    if not hasattr(other, "__index__") and not hasattr(other, "__float__"):
        return NotImplemented
    try:
        number = operator.index(other)
    except TypeError:
        size = a if isinstance(a, Size) else b
        raise refuse(f"{size} is needed as a number", size) from None
    return function(a, number) if isinstance(a, Size) else function(number, b)


@lru_cache(maxsize=1 << 15)
def _add(a: int, b: int) -> int:
    return _from_terms(add_terms(_read_terms(a), _read_terms(b)))


@lru_cache(maxsize=1 << 15)
def _subtract(a: int, b: int) -> int:
    return _from_terms(add_terms(_read_terms(a), {x: -k for x, k in _read_terms(b).items()}))


@lru_cache(maxsize=1 << 15)
def _multiply(a: int, b: int) -> int:
    return _from_terms(multiply_terms(_read_terms(a), _read_terms(b)))


def _read_terms(size: int) -> Terms:
    if isinstance(size, Size):
        return dict(size.terms)
    return {(): int(size)} if size else {}


@lru_cache(maxsize=1 << 12)
def _from_atom(atom: Atom) -> int:
    return _from_terms({(atom,): 1})


def _from_terms(terms: Terms) -> int:
    kept = sort_terms(terms)
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    size = Size.from_terms(tuple(kept))
    is_long = bound_text_length(kept) > MAX_CHARACTERS and len(size.text) > MAX_CHARACTERS
    if len(kept) > MAX_TERMS or is_long:
        raise refuse(f"a size has over {MAX_TERMS} terms or {MAX_CHARACTERS} characters", size)
    return size


# ---- Text


def format_bare(size: int) -> str:
    """Return a size as it is written between square brackets."""
    if not isinstance(size, Size):
        return str(size)
    (monomial, k), *others = size.terms
    is_quotient = not others and k == 1 and len(monomial) == 1 and isinstance(monomial[0], Floor)
    return size.text[1:-1] if is_quotient else size.text


def _format_operand(size: int) -> str:
    if not isinstance(size, Size):
        return str(size)
    (monomial, k), *others = size.terms
    return size.text if not others and k == 1 and len(monomial) == 1 else f"({size.text})"
