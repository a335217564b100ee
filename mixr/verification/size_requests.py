"""A request is what a user says of sizes: ranges and lengths of axes, and the shapes of inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Unfit, Values
from mixr.compiler.ranges import read_dims
from mixr.runtime.input_shapes import format_size
from mixr.support.errors import Error
from mixr.verification.size_space import SizeSpace, format_condition, format_range

T = TypeVar("T")
Shapes = Mapping[str, Sequence[int]]
Axes = Mapping[str, int]
"""This has the length of each open axis by its name. A length is a symbol, or is made of symbols."""


@dataclass(frozen=True)
class SizeRequest:
    """A program is compiled for the `ranges`, and used where every part of the request holds."""

    ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)
    lengths: Mapping[str, int] = field(default_factory=dict)
    """These axes stay open, and are used at only this length."""
    shapes: Shapes = field(default_factory=dict)
    """The given inputs have these shapes."""
    fixed: Mapping[str, int] = field(default_factory=dict)
    """These axes get these numbers before the compile, and so are not open."""

    @property
    def names_axes(self) -> bool:
        return bool(self.ranges or self.lengths or self.fixed)

    def read_ranges(self, symbols: Mapping[str, str]) -> dict[str, SizeRange]:
        """Return the ranges by symbol, and refuse an unknown name or a length outside of its range."""
        for name in *self.ranges, *self.lengths, *self.fixed:
            if name not in symbols and name not in symbols.values():
                known = f"the open axes are {', '.join(symbols)}" if symbols else "it has none"
                raise Error(f"there is no open axis '{name}'; {known}")
        ranges = read_dims(self.ranges, symbols)
        for name, n in *self.lengths.items(), *self.fixed.items():
            require_within(name, n, ranges.get(symbols.get(name, name)))
        return ranges

    def drop(self, names: Collection[str]) -> "SizeRequest":
        """Return the request without some axes, which are those of another function."""
        return self._map_names(lambda name: None if name in names else name)

    def rename(self, symbols: Mapping[str, str]) -> "SizeRequest":
        """Return the request with each axis called by its symbol."""
        return self._map_names(lambda name: symbols.get(name, name))

    def _map_names(self, rename: Callable[[str], str | None]) -> "SizeRequest":
        def convert(part: Mapping[str, T]) -> dict[str, T]:
            return {new: x for name, x in part.items() if (new := rename(name)) is not None}

        return SizeRequest(
            convert(self.ranges), convert(self.lengths), self.shapes, convert(self.fixed)
        )


def require_within(name: str, length: int, limits: SizeRange | None) -> None:
    if limits and not limits.low <= length <= (length if limits.high is None else limits.high):
        raise Error(f"'{name}' is {length}, and its range is {format_range(limits)}")


def narrow_space(whole: SizeSpace, axes: Axes, inputs: Shapes, request: SizeRequest) -> SizeSpace:
    """Return the part of a space that a request asks for. Raise Unfit if there is none."""
    space, earlier = whole, list[str]()
    for what, conditions in _list_demands(axes, inputs, request):
        if (space := space.require(conditions)).is_empty:
            others = (
                "" if whole.require(conditions).is_empty else f" beside {' and '.join(earlier)}"
            )
            used = sizes.find_symbols(*conditions).keys()
            related = (
                (name, size)
                for name, size in axes.items()
                if used & sizes.find_symbols(size).keys()
            )
            facts = [f"{name} is {format_size(size)}" for name, size in related if name not in used]
            facts += (f"{name} is {format_range(whole.ranges[name])}" for name in used)
            facts += (
                format_condition(x) for x in whole.conditions if used & sizes.find_symbols(x).keys()
            )
            raise Unfit(
                f"it cannot take {what}{others}{': ' if facts else ''}{', and '.join(facts)}"
            )
        earlier.append(what)
    return space


def _list_demands(
    axes: Axes, inputs: Shapes, request: SizeRequest
) -> Iterator[tuple[str, list[int]]]:
    """Yield each part of a request, in words and as sizes that must be at least 0."""
    for name, (low, *_, high) in request.ranges.items():
        yield f"{name} from {low} to {high}", [axes[name] - low, high - axes[name]]
    for name, n in request.lengths.items():
        yield f"{name}={n}", [axes[name] - n, n - axes[name]]
    for name, shape in request.shapes.items():
        if name in inputs:
            gaps = [size - n for size, n in zip(inputs[name], shape)]
            if len(shape) != len(inputs[name]) or any(
                x != 0 for x in gaps if not sizes.is_symbolic(x)
            ):
                wanted = ", ".join(map(format_size, inputs[name]))
                raise Unfit(f"input '{name}' must have shape ({wanted}), but has {tuple(shape)}")
            yield f"the shape {tuple(shape)} for '{name}'", [*gaps, *(-gap for gap in gaps)]


def aim_at(axes: Axes, lengths: Mapping[str, int], others: Values) -> dict[str, int]:
    """Return values of the symbols that give some axes about these lengths. `others` has the rest."""
    values: dict[str, int] = {}
    for name, length in lengths.items():
        for symbol_name, symbol in sizes.find_symbols(axes[name]).items():
            factor, rest = sizes.divide_terms(axes[name], symbol)
            if not sizes.is_symbolic(factor, rest):
                values.setdefault(symbol_name, max((length - rest) // factor, 0))
    return {**others, **values}


def format_sizes(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={n}" for name, n in lengths.items())
