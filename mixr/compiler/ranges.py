"""Read the ranges that a caller gives for open axes, as in `dims={"batch": (1, 64)}`."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from mixr.algebra.hints import SizeRange
from mixr.support import limits
from mixr.support.errors import Error

Dims = Mapping[str, int | Sequence[int]]
"""Each name has (low, high), (low, typical, high), or the one length that it is fixed at."""
MAX_GUESSED_TYPICAL = 1024


def read_dims(dims: Dims | None, symbols: Mapping[str, str]) -> dict[str, SizeRange]:
    """Return the ranges by symbol. `symbols` has the symbol for each name that a caller may use."""
    if dims is None:
        return {}
    if not isinstance(dims, Mapping):
        raise Error("dims must be a dict of ranges by the name of an axis")
    ranges: dict[str, SizeRange] = {}
    for name, given in dims.items():
        if name not in symbols and name not in symbols.values():
            known = f"the open axes are {', '.join(symbols)}" if symbols else "no axis is open"
            raise Error(f"dims has {name!r}, but {known}")
        ranges[symbols.get(name, name)] = _read_range(name, given)
    return ranges


def find_fixed(dims: Dims | None, symbols: Mapping[str, str]) -> dict[str, int]:
    """Return the length of each symbol that `dims` gives as one integer."""
    lengths = {name: n for name, n in (dims or {}).items() if _is_length(n)}
    return {name: each.low for name, each in read_dims(lengths, symbols).items()}


def _is_length(given: Any) -> bool:
    return isinstance(given, Integral) and not isinstance(given, bool)


def _read_range(name: str, given: Any) -> SizeRange:
    if _is_length(given) and 0 <= given <= limits.ELEMENTS.maximum:
        return SizeRange(length := int(given), length, length)
    try:
        numbers = [*map(operator.index, given)] if isinstance(given, tuple | list) else []
    except TypeError:
        numbers = []
    is_rising = len(numbers) in (2, 3) and numbers == sorted(numbers)
    if not is_rising or numbers[0] < 0 or not 1 <= numbers[-1] <= limits.ELEMENTS.maximum:
        raise Error(
            f"the range of '{name}' must be a length, (low, high) or (low, typical, high), "
            f"in order and from 0 to 2^40, but is {given!r}"
        )
    low, *typical, high = numbers
    return SizeRange(low, max(*typical or [min(high // 4, MAX_GUESSED_TYPICAL)], low, 1), high)
