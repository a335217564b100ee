"""A size is a polynomial in one canonical form. The modules beside this one divide and compare sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mixr.algebra.monomials import (
    Atom,
    Monomial,
    Terms,
    add_terms,
    bound_text_length,
    format_terms,
    multiply_terms,
    sort_terms,
)
from mixr.support.errors import Error
from mixr.support.interning import Interned
from mixr.support.lazy_fields import cached_property

MAX_TERMS, MAX_CHARACTERS = 512, 1 << 18
"""No size of a model comes near these. They bound the work that a made-up file can cause."""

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


# To the type checker a size is an `int`, since it goes wherever one does. At run time it is not, so
# that Python and NumPy cannot take it for a number.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(Interned, _Integer):
    """A size is a sum of products of atoms, in one canonical form. Constants are plain integers."""

    __array_ufunc__, __match_args__ = None, ("terms",)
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
        return _combine(division.floor_divide, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _combine(division.floor_divide, other, self)

    def __mod__(self, other: int) -> int:
        return _combine(division.take_remainder, self, other)

    def __rmod__(self, other: int) -> int:
        return _combine(division.take_remainder, other, self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __abs__(self) -> int:
        return lengths.maximum(self, -self)

    def __gt__(self, other: int) -> bool:
        """`length > 1` asks whether an axis is real. One that only may be 1 never broadcasts."""
        if other == 1 and lengths.is_length(self):
            return True
        return proofs.is_less(other, self)

    def __le__(self, other: int) -> bool:
        return not self > other

    def __lt__(self, other: int) -> bool:
        return proofs.is_less(self, other)

    def __ge__(self, other: int) -> bool:
        return not proofs.is_less(self, other)

    def __bool__(self) -> bool:
        if proofs.is_nonnegative(self - 1) or proofs.is_nonnegative(-self - 1):
            return True
        raise refuse(f"it matters whether {self} is 0", self)

    def _refuse_number(self, *_: Any, **__: Any) -> Any:
        raise refuse(f"{self} is needed as a number", self)

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _refuse_number
    __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse_number
    __and__ = __rand__ = __round__ = bit_length = bit_count = _refuse_number


_PLAIN = int, Size


def is_symbolic(*values: object) -> bool:
    """Tell whether any of the values is a symbolic size."""
    return Size in map(type, values)


def refuse(cause: str, *sizes: int) -> NeedsStatic:
    """Return the error which says that the symbols of some sizes must be fixed."""
    return NeedsStatic(f"this needs a static size: {cause}", None, atoms.find_symbols(*sizes))


def find_degree(size: int) -> int:
    """Return the most atoms that a term multiplies. A length mostly has 1, and a count of elements more."""
    return len(size.terms[0][0]) if isinstance(size, Size) else 0


def split_constant(size: int) -> tuple[int, int]:
    """Return the symbolic terms of a size, and its constant."""
    if not isinstance(size, Size):
        return 0, int(size)
    constant = read_terms(size).get((), 0)
    return size - constant, constant


def bound_magnitude(size: int) -> int:
    """Return a size that no sum of some of this one's terms exceeds, with either sign."""
    return _bound_magnitude(size) if isinstance(size, Size) else abs(size)


@lru_cache(maxsize=1 << 14)
def _bound_magnitude(size: Size) -> int:
    return from_terms({monomial: abs(k) for monomial, k in size.terms})


def sum_terms(terms: Iterable[tuple[Iterable[Atom], int]]) -> int:
    """Return the size that has these terms, each of some atoms and a coefficient."""
    summed: Terms = {}
    for factors, k in terms:
        monomial = tuple(sorted(factors))
        summed[monomial] = summed.get(monomial, 0) + k
    return from_terms(summed)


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
    return from_terms(add_terms(read_terms(a), read_terms(b)))


@lru_cache(maxsize=1 << 15)
def _subtract(a: int, b: int) -> int:
    return from_terms(add_terms(read_terms(a), {x: -k for x, k in read_terms(b).items()}))


@lru_cache(maxsize=1 << 15)
def _multiply(a: int, b: int) -> int:
    return from_terms(multiply_terms(read_terms(a), read_terms(b)))


def read_terms(size: int) -> Terms:
    if isinstance(size, Size):
        return dict(size.terms)
    return {(): int(size)} if size else {}


@lru_cache(maxsize=1 << 12)
def from_atom(atom: Atom) -> int:
    return from_terms({(atom,): 1})


def from_terms(terms: Terms) -> int:
    kept = sort_terms(terms)
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    size = Size.from_terms(tuple(kept))
    is_long = bound_text_length(kept) > MAX_CHARACTERS and len(size.text) > MAX_CHARACTERS
    if len(kept) > MAX_TERMS or is_long:
        raise refuse(f"a size has over {MAX_TERMS} terms or {MAX_CHARACTERS} characters", size)
    return size


def format_bare(size: int) -> str:
    """Return a size as it is written between square brackets."""
    if not isinstance(size, Size):
        return str(size)
    (monomial, k), *others = size.terms
    is_quotient = (
        not others and k == 1 and len(monomial) == 1 and isinstance(monomial[0], atoms.Floor)
    )
    return size.text[1:-1] if is_quotient else size.text


# These build on `Size`, whose operators call them in turn.
from mixr.algebra.sizes import atoms, division, lengths, proofs  # noqa: E402
