"""These functions count the points and the tiles of axes whose lengths may be symbolic."""

from collections.abc import Iterable

from mixr.algebra import sizes
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import Var
from mixr.schedules.builder import ceil_div


def count_typical(axes: Iterable[Var]) -> int:
    """Return how many points some axes typically have. Only speed may depend on that."""
    count = 1
    for axis in axes:
        count *= hint(axis.extent)
    return count


def find_longest(length: int) -> int | None:
    """Return a number that a length never exceeds at any launch, if there is one."""
    if not sizes.is_symbolic(length):
        return length
    factor = sizes.find_multiple(length)  # A variant's bound is on a size with no such factor.
    most = find_upper_bound(length // factor)
    return None if most is None else most * factor


def bound_within(length: int, limit: int) -> int:
    """Return a number that the lesser of a length and a number never exceeds."""
    return min(find_longest(length) or limit, limit)


def is_within(length: int, limit: int) -> bool:
    """Tell whether a length is at most a number at every launch."""
    return (most := find_longest(length)) is not None and most <= limit


def count_tiles(length: int, tile: int) -> int:
    """Return how many tiles cover a length. That is the number 1 if one always does."""
    return 1 if is_within(length, tile) else ceil_div(length, tile)
