"""Index expressions, simplified with the range of each variable.

Views leave divisions behind, and ranges remove most of them. With
0 <= j < 4, (4*i + j) // 4 is i and (4*i + j) % 4 is j.

An expression is a constant plus multiples of atoms: variables, quotients and
remainders. Division rounds down. Every rule is exact over the stated ranges.

Extents, coefficients, constants and divisors may be symbolic sizes. With
0 <= j < n, (n*i + j) // n is i for every n. A rule applies only if it is proved.

Atoms and expressions are interned. The kernels of one model repeat most of each other's arithmetic,
which then takes only a look-up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from numbers import Integral
from typing import Any, Self

from mixr.algebra import sizes
from mixr.algebra.sizes import Size
from mixr.support.interning import Interned
from mixr.support.lazy_fields import cached_property


def _as_plain(number: int) -> int:
    """Turn NumPy's integers into Python's, since all users of an interned value see the first's."""
    return number if type(number) is int or not isinstance(number, Integral) else int(number)


@dataclass(frozen=True, eq=False, init=False)
class Var(Interned):
    """A variable is an integer in [0, extent)."""

    name: str
    extent: int

    def __new__(cls, name: str, extent: int) -> Self:
        return cls._find(name, extent) or cls._make(name=name, extent=_as_plain(extent))

    def __str__(self) -> str:
        return self.name

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset([self])

    @property
    def is_symbolic(self) -> bool:
        return isinstance(self.extent, Size)

    @property
    def expr(self) -> Expr:
        return _express(self)


@lru_cache(maxsize=1 << 12)
def _express(var: Var) -> Expr:
    return Expr(((var, 1),)) if isinstance(var.extent, Size) or var.extent > 1 else ZERO


@dataclass(frozen=True, eq=False, init=False)
class _Division(Interned):
    of: Expr
    by: int

    def __new__(cls, of: Expr, by: int) -> Self:
        return cls._find(of, by) or cls._make(of=of, by=_as_plain(by))

    @property
    def vars(self) -> frozenset[Var]:
        return self.of.vars

    @property
    def is_symbolic(self) -> bool:
        return isinstance(self.by, Size) or self.of.is_symbolic

    def _text(self, sign: str) -> str:
        return f"({self.of if self.of.atom else f'({self.of})'} {sign} {self.by})"


class Quotient(_Division):
    def __str__(self) -> str:
        return self._text("//")

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = self.of.bounds
        return low // self.by, high // self.by


class Remainder(_Division):
    def __str__(self) -> str:
        return self._text("%")

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.by - 1


Atom = Var | Quotient | Remainder
Term = tuple[Atom, int]


@dataclass(frozen=True, eq=False, init=False)
class Expr(Interned):
    terms: tuple[Term, ...]
    constant: int

    def __new__(cls, terms: tuple[Term, ...] = (), constant: int = 0) -> Self:
        return cls._find(terms, constant) or cls._make(
            terms=tuple([(atom, _as_plain(k)) for atom, k in terms]), constant=_as_plain(constant)
        )

    @cached_property
    def _text(self) -> str:
        parts = [str(atom) if k == 1 else f"{k}*{atom}" for atom, k in self.terms]
        if self.constant != 0 or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The bounds hold every value that it can have, and may be wider."""
        ends = [_scale_bounds(atom.bounds, k) for atom, k in self.terms]
        return self.constant + sum(e[0] for e in ends), self.constant + sum(e[1] for e in ends)

    @cached_property
    def is_symbolic(self) -> bool:
        """This says whether a symbolic size is among its numbers, or the extent of a variable."""
        return isinstance(self.constant, Size) or any(
            isinstance(k, Size) or atom.is_symbolic for atom, k in self.terms
        )

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset[Var]().union(*(atom.vars for atom, _ in self.terms))

    @property
    def atom(self) -> Atom | None:
        """This is the atom that is the whole expression, if there is one."""
        alone = len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0
        return self.terms[0][0] if alone else None

    @cached_property
    def alignment(self) -> int:
        """The alignment divides every value. It is 0 for the constant 0."""
        return math.gcd(*map(sizes.find_multiple, (self.constant, *(k for _, k in self.terms))))

    def stride(self, var: Var) -> int | None:
        """Return the change when `var` grows by one, or None if that is not always the same."""
        if any(atom != var and var in atom.vars for atom, _ in self.terms):
            return None
        return dict(self.terms).get(var, 0)

    def __add__(self, other: Expr | int) -> Expr:
        return _sum((self, other))

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __mul__(self, factor: int) -> Expr:
        return _multiply(self, factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Expr:
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return _remainder(self, divisor)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.vars.isdisjoint(values):
            return self
        parts: list[Expr | int] = [self.constant]
        for atom, k in self.terms:
            if isinstance(atom, Var):
                parts.append(values.get(atom, atom.expr) * k)
            else:
                inner = atom.of.substitute(values)
                parts.append(
                    (inner // atom.by if isinstance(atom, Quotient) else inner % atom.by) * k
                )
        return sum_exprs(parts)

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """Return the value, given an integer or an integer array for each variable."""
        result = self.constant
        for atom, k in self.terms:
            if isinstance(atom, Var):
                result = result + values[atom] * k
            elif isinstance(atom, Quotient):
                result = result + atom.of.evaluate(values) // atom.by * k
            else:
                result = result + atom.of.evaluate(values) % atom.by * k
        return result

    def find_divisions(self) -> Iterable[Quotient | Remainder]:
        """Yield every quotient and remainder, innermost first."""
        for atom, _ in self.terms:
            if not isinstance(atom, Var):
                yield from atom.of.find_divisions()
                yield atom


ZERO = Expr()


def _scale_bounds(bounds: tuple[int, int], factor: int) -> tuple[int, int]:
    low, high = factor * bounds[0], factor * bounds[1]
    if not isinstance(factor, Size):
        return (low, high) if factor > 0 else (high, low)
    if sizes.is_nonnegative(factor):
        return low, high
    if sizes.is_nonnegative(-factor):
        return high, low
    return sizes.minimum(low, high), sizes.maximum(low, high)


@dataclass(frozen=True)
class RangeCheck:
    """A range check is the condition 0 <= index < limit."""

    index: Expr
    limit: int

    def __str__(self) -> str:
        return f"0 <= {self.index} < {self.limit}"

    @property
    def always(self) -> bool:
        low, high = self.index.bounds
        return sizes.is_nonnegative(low) and sizes.is_below(high, self.limit)

    @property
    def never(self) -> bool:
        low, high = self.index.bounds
        return sizes.is_below(high, 0) or sizes.is_at_most(self.limit, low)


Predicate = tuple[RangeCheck, ...]
"""A predicate is true where all of its checks are."""


def simplify_predicate(
    checks: Iterable[RangeCheck], values: Mapping[Var, Expr] | None = None
) -> Predicate:
    """Return the checks that can fail after the substitution, each once."""
    moved = (RangeCheck(check.index.substitute(values or {}), check.limit) for check in checks)
    return tuple(sorted({check for check in moved if not check.always}, key=str))


def is_unsatisfiable(checks: Iterable[RangeCheck]) -> bool:
    """Tell whether one check never holds, or two of them leave one index no value between them."""
    checks = list(checks)
    return any(check.never for check in checks) or any(
        a.index.terms == b.index.terms
        and sizes.is_at_most(a.limit - a.index.constant, -b.index.constant)
        for a, b in permutations(checks, 2)
    )


@lru_cache(maxsize=1 << 14)
def _multiply(expr: Expr, factor: int) -> Expr:
    if factor == 0:
        return ZERO
    factor = _as_plain(factor)
    return Expr(tuple((atom, k * factor) for atom, k in expr.terms), expr.constant * factor)


def sum_exprs(parts: Iterable[Expr | int]) -> Expr:
    return _sum(tuple(parts))


@lru_cache(maxsize=1 << 15)
def _sum(parts: tuple[Expr | int, ...]) -> Expr:
    terms: dict[Atom, int] = {}
    constant = 0
    for part in parts:
        if isinstance(part, Expr):
            constant += part.constant
            for atom, k in part.terms:
                terms[atom] = terms.get(atom, 0) + k
        else:
            constant += part if isinstance(part, Size) else int(part)
    order = sorted((term for term in terms.items() if term[1] != 0), key=_order_terms)
    return _recombine(Expr(tuple(order), constant))


def _order_terms(term: Term) -> tuple[int, str]:
    atom, k = term
    return -abs(sizes.measure_magnitude(k) if isinstance(k, Size) else k), str(atom)


def _recombine(expr: Expr) -> Expr:
    """Rewrite x % a + a*(x // a) as x, and x % a + a*(x // a % b) as x % (a*b)."""
    terms = dict(expr.terms)

    def replace_terms(old: list[Expr], new: Expr) -> Expr:
        return sum_exprs([expr, new, *(part * -1 for part in old)])

    for atom, k in expr.terms:
        if not isinstance(atom, Remainder):
            continue
        low, above = Expr(((atom, k),)), atom.of // atom.by
        wider = [other.by for other in terms if isinstance(other, Remainder) and other != atom]
        for by in [None, *wider]:
            high = (above if by is None else above % by) * (k * atom.by)
            if high.terms and all(terms.get(a) == c for a, c in high.terms):
                whole = atom.of if by is None else atom.of % (atom.by * by)
                if atom not in dict(whole.terms):
                    return replace_terms([low, high], whole * k)
    return expr


def _split(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Return (high, low) with expr = divisor*high + low, where high has all the terms that divide."""
    if isinstance(divisor, Size) or expr.is_symbolic:
        return _split_symbolic(expr, divisor)
    high = tuple((atom, k // divisor) for atom, k in expr.terms if k % divisor == 0)
    low = tuple((atom, k) for atom, k in expr.terms if k % divisor)
    return Expr(high, expr.constant // divisor), Expr(low, expr.constant % divisor)


def _split_symbolic(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    high = tuple((atom, k // divisor) for atom, k in expr.terms if sizes.divides(divisor, k))
    low = tuple((atom, k) for atom, k in expr.terms if not sizes.divides(divisor, k))
    whole, rest = sizes.divide_terms(expr.constant, divisor)
    if not isinstance(divisor, Size):
        carry = sizes.split_constant(rest)[1] // divisor
        whole, rest = whole + carry, rest - carry * divisor
    return Expr(high, whole), Expr(low, rest)


def _factor(expr: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """Find (g, high, low) with expr = g*high + low, 0 <= low < g, and g a factor of the divisor."""
    factors = {sizes.gcd(divisor, k) for _, k in expr.terms} - {1}
    for g in sorted(factors, key=lambda g: (sizes.measure_magnitude(g), str(g)), reverse=True):
        high, low = _split(expr, g)
        first, last = (end // g for end in low.bounds)
        if first == last:
            return g, high + first, low - first * g
    return None


@lru_cache(maxsize=1 << 14)
def _quotient(expr: Expr, divisor: int) -> Expr:
    high, low = _split(expr, divisor)
    first, last = (end // divisor for end in low.bounds)
    if first == last:
        return high + first
    if factored := _factor(low, divisor):
        g, inner, _ = factored
        return high + inner // (divisor // g)
    for atom, k in low.terms:
        if isinstance(atom, Quotient) and k == 1:
            rest = low - Expr(((atom, 1),))
            if not any(isinstance(other, Quotient) for other, _ in rest.terms):
                return high + (atom.of + rest * atom.by) // (atom.by * divisor)
    if isinstance(atom := low.atom, Remainder) and sizes.divides(divisor, atom.by):
        return high + atom.of // divisor % (atom.by // divisor)
    return high + Expr(((Quotient(low, divisor), 1),))


@lru_cache(maxsize=1 << 14)
def _remainder(expr: Expr, divisor: int) -> Expr:
    _, low = _split(expr, divisor)
    first, last = (end // divisor for end in low.bounds)
    if first == last:
        return low - first * divisor
    if factored := _factor(low, divisor):
        g, inner, rest = factored
        return inner % (divisor // g) * g + rest
    for atom, k in low.terms:
        if isinstance(atom, Remainder) and sizes.divides(divisor, atom.by * k):
            return (low - Expr(((atom, k),)) + atom.of * k) % divisor
    return Expr(((Remainder(low, divisor), 1),))


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    lengths = [n if isinstance(n, Size) else max(n, 1) for n in shape]
    return tuple(math.prod(lengths[i + 1 :]) for i in range(len(shape)))


def linearize(coordinates: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum_exprs(c * stride for c, stride in zip(coordinates, strides))


def delinearize(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """Return the row-major coordinates of `flat`. Past the end, the outermost one keeps growing."""
    outermost = next((i for i, n in enumerate(shape) if n not in (0, 1)), None)
    return tuple(
        ZERO if n == 1 else flat // stride if i == outermost else flat // stride % n
        for i, (n, stride) in enumerate(zip(shape, packed_strides(shape)))
    )


def reshape(
    coordinates: Sequence[Expr], old: Sequence[int], new: Sequence[int]
) -> tuple[Expr, ...]:
    """Return the same row-major position in another shape.

    Runs of axes with equal products are mapped apart, so that a coordinate which may be out
    of range (under a predicate) does not entangle the others.
    """
    result: list[Expr] = []
    i = j = 0
    while j < len(new):
        first_old, first_new = i, j
        j += 1
        while (have := math.prod(old[first_old:i])) != (want := math.prod(new[first_new:j])):
            is_short = sizes.measure_magnitude(have) < sizes.measure_magnitude(want)
            if sizes.is_symbolic(have, want):
                is_same = sizes.drop_assumptions(have) == sizes.drop_assumptions(want)
                if is_same or (i == len(old) and j == len(new)):
                    break  # The counts are equal under the function's requirements.
                if i == len(old) or j == len(new):
                    is_short = j == len(new)
            i, j = (i + 1, j) if is_short else (i, j + 1)
        flat = linearize(coordinates[first_old:i], packed_strides(old[first_old:i]))
        result += delinearize(flat, new[first_new:j])
    return tuple(result)


def num_points(axes: Iterable[Var]) -> int:
    count = 1
    for axis in axes:
        count *= axis.extent
    return count


def flatten(axes: Sequence[Var]) -> Expr:
    """Return the index that counts through some axes, the last fastest."""
    return linearize([axis.expr for axis in axes], packed_strides([axis.extent for axis in axes]))


def delinearize_onto(flat: Expr, axes: Sequence[Var]) -> dict[Var, Expr]:
    """Return each axis's coordinate when `flat` counts through all of them, the last fastest."""
    return dict(zip(axes, delinearize(flat, [axis.extent for axis in axes])))
