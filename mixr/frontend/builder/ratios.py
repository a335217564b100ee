"""Follow sizes through floats, as exporters spell `floor(height * 2.0)` and `ceil(length / 3)`.

A float is held as an exact ratio of sizes. Rounding may have moved the float itself, so the ratio says
whether both still have the same floor and the same ceiling. A call checks that the sizes are small
enough for that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from mixr.algebra import sizes
from mixr.dtypes import DType
from mixr.frontend.builder.assumptions import Assumptions

MAX_DENOMINATOR = 1024
"""A factor such as 0.7 is read as the fraction that it is the nearest float to, up to this."""


@dataclass(frozen=True)
class Ratio:
    numerator: int
    denominator: int = 1
    needs: tuple[int, ...] = ()
    """The rest holds where each of these sizes is at least 0."""
    roundings: int = 0
    """So many ops have rounded the float. With none, it equals the ratio."""
    has_floor: bool = True
    has_ceiling: bool = True

    def __neg__(self) -> Ratio:
        flipped = {"has_floor": self.has_ceiling, "has_ceiling": self.has_floor}
        return replace(self, numerator=-self.numerator, **flipped)

    def held_in(self, dtype: DType) -> Ratio:
        """Return the ratio in its lowest terms, with the need that a type has the bits for it.

        A ratio that is not whole lies 1/denominator from an integer, and its errors add up to less.
        """
        factor = sizes.gcd(self.numerator, self.denominator)
        numerator, denominator = self.numerator // factor, self.denominator // factor
        most = int(2 / dtype.epsilon) >> (self.roundings + 1 if self.roundings else 0)
        needs = *self.needs, most - sizes.bound_magnitude(numerator)
        return replace(self, numerator=numerator, denominator=denominator, needs=needs)


def fold_ratios(kind: str, args: Sequence[Any], to: DType, assumptions: Assumptions) -> Any:
    """Return the element that an op gives, or None. A comparison gives a size with the sign of a - b."""
    if kind == "mul" and isinstance(args[0], float):
        args = args[::-1]
    if not all(math.isfinite(x) for x in args if isinstance(x, float)):
        return None
    a, b = (_read_ratio(x) for x in (args[0], args[-1]))
    if kind in ("floor", "ceil") or (kind == "convert" and not to.is_float):
        result = _round(a, kind, assumptions)
    elif kind in ("mul", "div"):
        result = _multiply(a, b, kind == "div", to, assumptions)
    elif kind in ("add", "sub"):
        result = _add(a, b if kind == "add" else -b)
    elif kind == "convert":
        result = replace(a, roundings=a.roundings and a.roundings + 1)
    elif kind == "neg":
        result = -a if assumptions.proves(a.numerator - 1) else None  # No ratio is -0.
    elif a.roundings or b.roundings:
        return None
    elif kind in ("min", "max"):
        choose = assumptions.minimum if kind == "min" else assumptions.maximum
        chosen = choose(a.numerator * b.denominator, b.numerator * a.denominator)
        result = Ratio(chosen, a.denominator * b.denominator, a.needs + b.needs)
    elif kind.startswith(("equal", "less", "greater")):
        assumptions.assume(*a.needs, *b.needs)
        return a.numerator * b.denominator - b.numerator * a.denominator
    else:
        return None
    return None if result is None else _to_element(result, to, assumptions)


def _to_element(x: Ratio, dtype: DType, assumptions: Assumptions) -> Any:
    if not dtype.is_float:
        assumptions.assume(*x.needs)
        return x.numerator
    x = x.held_in(dtype)
    if any(sizes.is_below(need, 0) for need in x.needs):
        return None
    if sizes.is_symbolic(x.numerator, x.denominator):
        return x
    if x.roundings:
        return None
    assumptions.assume(*x.needs)
    return x.numerator / x.denominator


def _read_ratio(x: Any) -> Ratio:
    if isinstance(x, Ratio):
        return x
    return Ratio(*x.as_integer_ratio()) if isinstance(x, float) else Ratio(x)


def _round(x: Ratio, kind: str, assumptions: Assumptions) -> Ratio | None:
    """Take the floor or the ceiling. A convert to an integer truncates toward zero."""
    if x.denominator == 1 and not x.roundings:
        return x
    if kind == "ceil" or (kind == "convert" and not assumptions.decide(x.numerator)):
        return Ratio(-(-x.numerator // x.denominator), 1, x.needs) if x.has_ceiling else None
    return Ratio(x.numerator // x.denominator, 1, x.needs) if x.has_floor else None


def _add(a: Ratio, b: Ratio) -> Ratio | None:
    """A rounded float keeps its floor only if an integer is added."""
    a, b = (b, a) if b.roundings else (a, b)
    if b.roundings or (a.roundings and b.denominator != 1):
        return None
    numerator = a.numerator * b.denominator + b.numerator * a.denominator
    roundings, needs = a.roundings and a.roundings + 1, a.needs + b.needs
    denominator = a.denominator * b.denominator
    return Ratio(numerator, denominator, needs, roundings, a.has_floor, a.has_ceiling)


def _multiply(
    a: Ratio, b: Ratio, divides: bool, dtype: DType, assumptions: Assumptions
) -> Ratio | None:
    if a.roundings or b.roundings or not assumptions.proves(b.numerator - 1):
        return None
    top, bottom, error = b.numerator, b.denominator, Fraction(0)
    if not sizes.is_symbolic(top) and bottom > MAX_DENOMINATOR:
        near = (given := Fraction(top, bottom)).limit_denominator(MAX_DENOMINATOR)
        if near and abs(given / near - 1) <= dtype.epsilon / 2:
            (top, bottom), error = near.as_integer_ratio(), given / near - 1
    if divides:
        top, bottom, error = bottom, top, 1 / (1 + error) - 1
    if not sizes.is_nonnegative(bottom):
        return None
    product = Ratio(a.numerator * top, a.denominator * bottom, a.needs + b.needs)
    denominator = product.denominator // sizes.gcd(product.numerator, product.denominator)
    if not error and not sizes.is_symbolic(denominator) and denominator.bit_count() == 1:
        return product
    # Where the ratio is whole, an error below half of the last place is rounded away.
    half = dtype.epsilon / 4
    if error and assumptions.proves(-a.numerator):
        error = -error  # It moves a negative product the other way.
    elif error:
        product = replace(product, needs=(*product.needs, a.numerator))
    return replace(product, roundings=1, has_floor=error > -half, has_ceiling=error < half)
