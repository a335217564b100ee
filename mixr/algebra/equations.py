"""Plan how the values of symbols follow from those of some lengths.

Each length gives an equation, such as `past + S = #0`, where `#k` is the value of the k-th length. A
symbol is solved from an equation in which it is the only unknown. Where there is none, one equation
eliminates it from the others.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mixr.algebra import sizes


class Step(NamedTuple):
    """A step says that factor*symbol + rest is 0. It comes from the length with this `number`."""

    name: str
    factor: int
    rest: int
    number: int


def plan_steps(lengths: Iterable[int]) -> tuple[list[Step], list[str]]:
    """Return the steps that give the symbols in turn, and the names of any that the lengths do not tell."""
    plain = list(map(sizes.drop_assumptions, lengths))
    equations = [(n - sizes.symbol(f"#{k}", may_be_zero=True), k) for k, n in enumerate(plain)]
    equations.sort(key=lambda each: len(repr(each[0])))
    unknown, steps, pivots = sizes.find_symbols(*plain), list[Step](), list[Step]()
    while unknown:
        found = [
            step
            for equation, number in equations
            for name, symbol in unknown.items()
            if (step := _isolate(equation, name, symbol, number))
        ]
        direct = (x for x in found if unknown.keys().isdisjoint(sizes.find_symbols(*x[1:3])))
        if step := next(direct, None):
            steps.append(step)
        elif step := next((x for x in found if not sizes.is_symbolic(x.factor)), None):
            pivots.append(step)
            equations = list(_eliminate(step, unknown[step.name], equations))
        else:
            return [], [*(pivot.name for pivot in pivots), *unknown]
        del unknown[step.name]
    return steps + pivots[::-1], []


def _isolate(equation: int, name: str, symbol: int, number: int) -> Step | None:
    """Return an equation as a step for a symbol, if it is linear in that."""
    factor, rest = sizes.divide_terms(equation, symbol)
    is_linear = factor != 0 and name not in sizes.find_symbols(factor, rest)
    return Step(name, factor, rest, number) if is_linear else None


def _eliminate(
    pivot: Step, symbol: int, equations: list[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield the equations that are left without a symbol, once the pivot is subtracted from each."""
    for equation, number in equations:
        if pivot.name not in sizes.find_symbols(equation):
            yield equation, number
        elif own := _isolate(equation, pivot.name, symbol, number):
            yield own.rest * pivot.factor - pivot.rest * own.factor, number
