"""Typical values of symbolic sizes, by which a compile chooses between answers that are all right.

A pass says what it expects with `expecting`. A heuristic then asks for `hint(size)`, and a cost model
runs on `at_hints(tiling)`, which is a copy with numbers for sizes. No result may depend on either for
being right. `find_upper_bound` is different: each launch is guaranteed what it returns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Expr, Quotient, Var, sum_exprs
from mixr.algebra.scalar import Scalar
from mixr.algebra.sizes import Size

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class SizeRange:
    """A symbol takes values from `low` to `high`, or with no limit. `typical` is one of them."""

    low: int = 1
    typical: int = 128
    high: int | None = None


@dataclass(frozen=True)
class Scenario:
    """A scenario is the sizes that one compile, or one variant of a kernel, is meant for."""

    ranges: Mapping[str, SizeRange] = field(default_factory=dict[str, SizeRange])
    bounds: Mapping[int, int] = field(default_factory=dict[int, int])
    """A variant runs only where each of these sizes is at most its number."""
    is_compact: bool = False
    """The kernel is one of very many, so that less code is worth a little of its speed."""
    copier: _Copier = field(init=False, repr=False, compare=False)
    """This puts typical values in the place of sizes."""
    memo: dict[Hashable, Any] = field(init=False, repr=False, compare=False)
    """This holds the typical value of each size, and the results of `cache_in_scenario`."""

    def __post_init__(self) -> None:
        def evaluate(size: int) -> int:
            value = sizes.estimate(size, lambda x: max(self.ranges.get(x, SizeRange()).typical, 1))
            # A length may be 0 at just the typical sizes, and no schedule is meant for that.
            return 1 if value == 0 and sizes.is_symbolic(size) and sizes.is_length(size) else value

        object.__setattr__(self, "copier", _Copier(evaluate))
        object.__setattr__(self, "memo", {})


_scenario = ContextVar[Scenario | None]("scenario", default=None)


@contextmanager
def expecting(scenario: Scenario) -> Generator[None]:
    token = _scenario.set(scenario)
    try:
        yield
    finally:
        _scenario.reset(token)


def get_scenario() -> Scenario:
    return _scenario.get() or Scenario()


def cache_in_scenario(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Keep a function's results, which may depend on the scenario, for as long as that lives."""

    @wraps(function)
    def look_up(*arguments: *Arguments) -> T:
        if (scenario := _scenario.get()) is None:
            return function(*arguments)
        memo, key = scenario.memo, (function, *arguments)
        try:
            return memo[key]
        except KeyError:
            pass
        return memo.setdefault(key, function(*arguments))

    return look_up


def hint(size: int) -> int:
    """Return a typical value of a size. A number is its own."""
    if type(size) is not Size:
        return size
    scenario = _scenario.get() or Scenario()
    if (value := scenario.memo.get(size)) is None:
        value = scenario.memo[size] = scenario.copier.copy(size)
    return value


def at_hints(value: T) -> T:
    """Return a spec, a tiling or the like with typical values for its sizes. Its buffers keep theirs."""
    scenario = _scenario.get()
    return scenario.copier.copy(value) if scenario and scenario.ranges else value


def at_values(value: T, values: sizes.Values) -> T:
    """Do as `at_hints`, with the given values of some symbols."""
    return _Copier(lambda size: sizes.substitute(size, values)).copy(value)


def find_upper_bound(size: int) -> int | None:
    """Return a number that a size never exceeds in this scenario, or None if there is none."""
    return _find_upper_bound(size) if isinstance(size, Size) else size


@cache_in_scenario
def _find_upper_bound(size: Size) -> int | None:
    scenario = get_scenario()
    found = [most for bounded, most in scenario.bounds.items() if sizes.is_at_most(size, bounded)]
    bounds = [_bound_term(monomial, k, scenario) for monomial, k in size.terms]
    if None not in bounds:
        found.append(sum(filter(None, bounds)))
    return min(found, default=None)


def _bound_term(monomial: sizes.Monomial, k: int, scenario: Scenario) -> int | None:
    is_added = k > 0
    for atom in monomial:
        if (bound := _bound_atom(atom, scenario) if is_added else atom.least) is None:
            return None
        k *= bound
    return k


def _bound_atom(atom: sizes.Atom, scenario: Scenario) -> int | None:
    if isinstance(atom, sizes.Symbol):
        return scenario.ranges.get(atom.name, SizeRange()).high
    known = [bound for arg in atom.args if (bound := find_upper_bound(arg)) is not None]
    if isinstance(atom, sizes.Floor):
        dividend = find_upper_bound(atom.args[0])
        return None if dividend is None else dividend // max(sizes.find_least(atom.args[1]), 1)
    if isinstance(atom, sizes.Minimum):
        return min(known, default=None)
    return max(0, *known) if len(known) == len(atom.args) else None


class _Copier:
    """This replaces the sizes inside of immutable data. What has none is returned as it is."""

    def __init__(self, replace: Callable[[int], int]):
        self._replace = replace
        self._done: dict[int, tuple[object, Any]] = {}
        """Each original is kept beside its copy, so that its id stays its own."""

    def copy(self, value: T) -> T:
        if isinstance(value, int | float | str | None):
            return value
        if id(value) not in self._done:
            if isinstance(value, Scalar):  # Operands come first, since chains are deep.
                for node in scalar.walk([value], lambda node: id(node) in self._done):
                    if id(node) not in self._done:
                        self._done[id(node)] = node, self._copy_fields(node)
            else:
                self._done[id(value)] = value, self._copy_anew(value)
        return self._done[id(value)][1]

    def _copy_anew(self, value: Any) -> Any:
        if isinstance(value, Size):
            return self._replace(value)
        if isinstance(value, Expr):
            return self._copy_expr(value)
        kind: Any = value.__class__
        if issubclass(value.__class__, dict):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        if issubclass(value.__class__, tuple | list | frozenset):
            items: list[Any] = [self.copy(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return getattr(kind, "_make", kind)(items)
        is_ours = kind.__module__.startswith(("mixr.algebra", "mixr.schedules"))
        return self._copy_fields(value) if is_ours and dataclasses.is_dataclass(value) else value

    def _copy_fields(self, value: Any) -> Any:
        old = {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init
        }
        new = {name: self.copy(item) for name, item in old.items()}
        if all(new[name] is item for name, item in old.items()):
            return value
        return type(value)(*new.values()) if isinstance(value, Scalar) else type(value)(**new)

    def _copy_expr(self, expr: Expr) -> Expr:
        if not expr.is_symbolic:
            return expr
        parts: list[Expr | int] = [self.copy(expr.constant)]
        for atom, k in expr.terms:
            if isinstance(atom, Var):
                part = self.copy(atom).expr
            else:
                dividend, divisor = self.copy(atom.of), self.copy(atom.by)
                divisor = divisor if divisor != 0 else 1
                part = dividend // divisor if isinstance(atom, Quotient) else dividend % divisor
            parts.append(part * self.copy(k))
        return sum_exprs(parts)
