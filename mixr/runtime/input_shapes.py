"""Find the values of symbols from the shapes of a call's inputs, and explain shapes that do not fit."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from mixr.algebra import sizes
from mixr.algebra.equations import Step, plan_steps
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Unfit
from mixr.support.errors import Error

Shape = tuple[int, ...]


class _Place(NamedTuple):
    input: int
    axis: int


def check_shape(given: Any, name: str) -> Shape:
    """Return the shape that a user gives for an input as a tuple, and refuse anything else."""
    with suppress(TypeError):
        if min(shape := tuple(map(operator.index, given)), default=0) >= 0:
            return shape
    raise Error(f"the shape of input '{name}' must be a tuple of lengths, but is {given!r}")


def format_size(size: int) -> str:
    """Return a size as users see it, without the marks of what is assumed."""
    return sizes.format_bare(sizes.drop_assumptions(size)).replace("?", "")


class InputShapes:
    """These are the names of a program's inputs, and their shapes, which may have symbols."""

    def __init__(self, names: Sequence[str], shapes: Sequence[Sequence[int]]):
        self.names, self.shapes = list(names), [tuple(shape) for shape in shapes]
        self.key = repr(self.shapes)
        plain = {shape: tuple(map(sizes.drop_assumptions, shape)) for shape in set(self.shapes)}
        self._distinct = list(plain.values())
        self._kinds = [self._distinct.index(plain[shape]) for shape in self.shapes]
        self._places: dict[int, _Place] = {}
        """Each symbolic length maps to the first axis that has it."""
        for i, shape in enumerate(self.shapes):
            for axis, n in enumerate(plain[shape]):
                if sizes.is_symbolic(n):
                    self._places.setdefault(n, _Place(i, axis))
        self.symbols = sizes.find_symbols(*self._places)

    def substitute(self, values: sizes.Values) -> "InputShapes":
        """Return the same inputs with numbers for some symbols."""
        if not values:
            return self
        shapes = {x: [sizes.substitute(n, values) for n in x] for x in set(self.shapes)}
        return InputShapes(self.names, [shapes[shape] for shape in self.shapes])

    def solve(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """Return the value of each symbol, or raise `Unfit` if no values give these shapes."""
        for i, shape in enumerate(shapes):
            if len(shape) != len(self.shapes[i]):
                raise self._refuse_shape(i, shape)
        known = {f"#{k}": shapes[i][axis] for k, (i, axis) in enumerate(self._places.values())}
        values: dict[str, int] = {}
        for name, factor, rest, number in self._steps:
            factor, rest = sizes.substitute(factor, known), sizes.substitute(rest, known)
            # A factor of 0 makes its axis empty whatever the symbol is.
            value, remainder = divmod(-rest, factor) if factor else (1, 0)
            if remainder or value < 0:
                place = list(self._places.values())[number]
                raise self._refuse_length(place, shapes, f"which no value of {name} gives", values)
            known[name] = values[name] = value
        wanted = [tuple([sizes.substitute(n, values) for n in shape]) for shape in self._distinct]
        for i, (kind, shape) in enumerate(zip(self._kinds, shapes)):
            if wanted[kind] != shape:
                axis = next(k for k, n in enumerate(shape) if n != wanted[kind][k])
                if not sizes.is_symbolic(self.shapes[i][axis]):
                    raise self._refuse_shape(i, shape)
                problem = f"which is {wanted[kind][axis]}"
                raise self._refuse_length(_Place(i, axis), shapes, problem, values)
        return values

    def check_ranges(self, values: sizes.Values, ranges: Mapping[str, SizeRange]) -> None:
        """Raise `Unfit` for a symbol that is outside its range."""
        for name, each in ranges.items():
            value = values.get(name, each.low)
            if value < each.low or (each.high is not None and value > each.high):
                limit = f"from {each.low} to {each.high}" if each.high else f"at least {each.low}"
                raise Unfit(f"{self._describe_value(name, value)}, but it must be {limit}")

    @cached_property
    def least_ranges(self) -> dict[str, SizeRange]:
        """These are the ranges that the symbols have by their kind: from 1, or from 0."""
        return {name: SizeRange(sizes.find_least(x)) for name, x in self.symbols.items()}

    @cached_property
    def _steps(self) -> list[Step]:
        """The steps give the symbols in turn. In them, `#k` is the length of the k-th open axis."""
        steps, unknown = plan_steps(self._places)
        if unknown:
            raise Error(f"the inputs' shapes do not tell the value of {', '.join(unknown)}")
        return steps

    def _describe_value(self, name: str, value: int) -> str:
        places = (place for n, place in self._places.items() if name in sizes.find_symbols(n))
        own = self._places.get(self.symbols.get(name, 0)) or next(places, None)
        origin = f" (by axis {own.axis} of input '{self.names[own.input]}')" if own else ""
        return f"{name} is {value}{origin}"

    def _refuse_shape(self, i: int, shape: Shape) -> Unfit:
        wanted = ", ".join(map(format_size, self.shapes[i]))
        return Unfit(f"input '{self.names[i]}' must have shape ({wanted}), but has {tuple(shape)}")

    def _refuse_length(
        self, place: _Place, shapes: Sequence[Shape], problem: str, values: sizes.Values
    ) -> Unfit:
        size = self.shapes[place.input][place.axis]
        known = [
            self._describe_value(x, values[x]) for x in sizes.find_symbols(size) if x in values
        ]
        return Unfit(
            f"axis {place.axis} of input '{self.names[place.input]}' has length "
            f"{shapes[place.input][place.axis]}, but must be {format_size(size)}, {problem}"
            + (f": {' and '.join(known)}" if known else "")
        )
