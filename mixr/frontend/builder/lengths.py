"""Match the lengths that an operator needs to be equal.

Two such lengths have to be the same size in the IR. Symbolic ones that are not raise `NeedsEqual`,
and the importer then refines their symbols.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest

from mixr.algebra import sizes
from mixr.support import limits
from mixr.support.errors import Error


class NeedsEqual(Exception):
    """A node needs two sizes to be equal, which they are only for some values of their symbols."""

    def __init__(self, a: int, b: int):
        self.a, self.b = a, b


def match_lengths(a: int, b: int) -> bool:
    """Tell whether two lengths are equal. Symbolic ones that only may be equal raise NeedsEqual."""
    if a == b or not sizes.is_symbolic(a, b):
        return a == b
    if sizes.drop_assumptions(a - b) != 0:
        raise NeedsEqual(a, b)
    return True


def match_shapes(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(match_lengths, a, b))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that these shapes broadcast to. A symbolic length never repeats."""
    limits.RANK.check(max(map(len, shapes)), "a tensor")
    result = []
    for axis in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [sizes.as_length(n) for n in axis if n != 1] or [1]
        if sizes.is_below(first, 0) or not all(match_lengths(first, n) for n in others):
            raise Error(f"cannot broadcast the shapes {' and '.join(map(str, shapes))}")
        result.append(first)
    return tuple(reversed(result))


def fit_shape(old: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
    """Work out the -1 of a reshape with symbolic lengths, and make both shapes hold as much."""
    count, known = math.prod(old), math.prod(sizes.as_length(n) for n in new if n != -1)
    if new.count(-1) > 1 or sizes.is_at_most(known, 0 if -1 in new else -1):
        return tuple(new)
    if -1 in new and not sizes.divides(known, count):
        count, known = sizes.drop_assumptions(count), sizes.drop_assumptions(known)
    divisor = known if sizes.is_nonnegative(known) else sizes.as_length(known)
    rest = count // divisor if -1 in new else 1
    if sizes.drop_assumptions(rest * known - count) != 0:
        _match_moved_symbols(old, new)
        match_lengths(count, rest * known)
    return tuple(sizes.as_length(rest if n == -1 else n) for n in new)


def _match_moved_symbols(old: Sequence[int], new: Sequence[int]) -> None:
    """Take the first symbol that a reshape drops to be the first that it brings, as a batch would be."""
    before, after = sizes.find_symbols(*old), sizes.find_symbols(*new)
    dropped = [n for n in old if n in before.values() and n not in after.values()]
    brought = [n for n in new if n in after.values() and n not in before.values()]
    if not dropped or not brought:
        return
    is_aligned = (old[0], new[0]) == (dropped[0], brought[0])
    if is_aligned if -1 in new else len(dropped) == len(brought) > 1:
        match_lengths(dropped[0], brought[0])
