"""Index expressions as they are written down: over the names of axes, with no sizes.

An `Expr` knows the size of each variable, and simplifies itself with it. A `Formula` is what the IR
holds. It stays as it was written, so that a size is stated only where its axis is declared.
`Formula.bind` joins the two.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from mixr.algebra.index import Expr, Quotient, Var, sum_exprs


@dataclass(frozen=True)
class Division:
    """A formula is divided by a positive size. Both operators round down, as MLIR's do."""

    dividend: Formula
    operator: Literal["floordiv", "mod"]
    divisor: int

    def __str__(self) -> str:
        dividend = str(self.dividend) if self.dividend.is_atom else f"({self.dividend})"
        return f"{dividend} {self.operator} {self.divisor}"

    def bind(self, axes: Mapping[str, Var]) -> Expr:
        dividend = self.dividend.bind(axes)
        return dividend // self.divisor if self.operator == "floordiv" else dividend % self.divisor


@dataclass(frozen=True)
class Formula:
    """A formula is a constant plus multiples of axes, which it names, and of divisions."""

    terms: tuple[tuple[str | Division, int], ...] = ()
    constant: int = 0

    @staticmethod
    def from_atom(atom: str | Division) -> Formula:
        return Formula(((atom, 1),))

    @staticmethod
    def from_expr(expr: Expr, names: Mapping[Var, str]) -> Formula:
        """Write an expression down, with its terms in their order."""
        terms: list[tuple[str | Division, int]] = []
        for atom, coefficient in expr.terms:
            if isinstance(atom, Var):
                terms.append((names[atom], coefficient))
            else:
                operator = "floordiv" if isinstance(atom, Quotient) else "mod"
                dividend = Formula.from_expr(atom.of, names)
                terms.append((Division(dividend, operator, atom.by), coefficient))
        return Formula(tuple(terms), expr.constant)

    @property
    def is_atom(self) -> bool:
        """This is true of a lone axis or division."""
        return len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0

    def find_names(self) -> Iterator[str]:
        for atom, _ in self.terms:
            if isinstance(atom, str):
                yield atom
            else:
                yield from atom.dividend.find_names()

    def find_numbers(self) -> Iterator[int]:
        """Yield the constants, the coefficients and the divisors."""
        yield self.constant
        for atom, coefficient in self.terms:
            yield coefficient
            if not isinstance(atom, str):
                yield from (atom.divisor, *atom.dividend.find_numbers())

    def bind(self, axes: Mapping[str, Var]) -> Expr:
        """Return the simplified expression, given the variable that each name stands for."""
        parts = [
            (axes[atom].expr if isinstance(atom, str) else atom.bind(axes)) * coefficient
            for atom, coefficient in self.terms
        ]
        return sum_exprs([*parts, self.constant])

    def __add__(self, other: Formula) -> Formula:
        terms = dict(self.terms)
        for atom, coefficient in other.terms:
            terms[atom] = terms.get(atom, 0) + coefficient
        return Formula(tuple(terms.items()), self.constant + other.constant)

    def __mul__(self, factor: int) -> Formula:
        terms = tuple((atom, coefficient * factor) for atom, coefficient in self.terms)
        return Formula(terms, self.constant * factor)

    def __str__(self) -> str:
        parts: list[str] = []
        for atom, coefficient in self.terms:
            text = str(atom) if isinstance(atom, str) or self.is_atom else f"({atom})"
            if coefficient not in (1, -1):
                parts.append(f"{coefficient}*{text}")
            else:
                parts.append(text if coefficient == 1 else f"-{text}")
        if self.constant != 0 or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")
