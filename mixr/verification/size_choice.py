"""Choose the sizes at which a program with open axes is checked.

A goal is something that some size should show, such as a variant with one row past its last whole
tile. One size meets goals of many kernels at once, so sizes are chosen as a greedy set cover: each is
the one that meets the most goals, among those that are nearly the cheapest for them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import KernelSpec
from mixr.algebra.sizes import Size, Values
from mixr.verification.kernel_variants import KernelVariant
from mixr.verification.size_space import FARTHEST, Mask, Points, SizeSpace

SMALL_LENGTHS = (3, 5, 7, 2, 9, 11), (7, 3, 2, 5, 11, 9)
"""The symbols that a line does not vary take these. They differ, so that a swap of two shows."""
SCATTERED_POINTS = 4000
SLACK_WORK = 10**7
"""A size is nearly the cheapest if it takes at most twice the work, and this much more."""

Goal = Callable[[], Mask]
"""A goal tells which points meet it. It is a function, since the masks of all would fill the memory."""


@dataclass(frozen=True)
class Budget:
    """A budget is in the reference's multiply-adds."""

    each: float
    """No size may take more."""
    total: float
    """Nor may all of them together."""
    edges: float
    """The sizes that only add tile edges may take this much of it."""
    count: int
    """No size is added for a tile edge beyond so many in all, and none at all beyond twice as many."""


USUAL_BUDGET = Budget(each=1e11, total=2e11, edges=2e10, count=24)
"""The reference does a few 10^9 of these in a second."""
RANGE_BUDGET = Budget(each=5e11, total=12e11, edges=5e10, count=24)
"""Someone who gives a range asks for its largest sizes, and so for a longer wait."""
SIMULATED_BUDGET = Budget(each=4e9, total=1e10, edges=2e9, count=16)


@dataclass(frozen=True)
class Tiling:
    """A tiling is a variant with the symbolic lengths that its kernel cuts into blocks."""

    variant: KernelVariant
    lengths: tuple[int, ...]


@dataclass
class SizeChoice:
    chosen: list[dict[str, int]]
    """The first is the one that was asked for, and the others rise in cost."""
    too_large: list[dict[str, int]] = field(default_factory=list)
    """These are the largest sizes, if they are beyond the budget."""
    possible: set[tuple[int, ...]] = field(default_factory=set)
    """These conditions of variants hold somewhere in the space."""
    edges: tuple[int, int] = (0, 0)
    """The chosen sizes lie on this many tile edges, of that many."""


def list_tiled_lengths(spec: KernelSpec) -> tuple[int, ...]:
    """Return the symbolic counts of a kernel's groups of axes, and of the last axis of each."""
    reduced = (node.axes for node in scalar.find_reductions(spec.roots))
    groups = [axes for axes in (*spec.groups.values(), *reduced) if axes]
    counts = (n for axes in groups for n in (num_points(axes), axes[-1].extent))
    return tuple(dict.fromkeys(n // sizes.find_multiple(n) for n in counts if isinstance(n, Size)))


def choose_sizes(
    space: SizeSpace, first: Values, tilings: Sequence[Tiling], work: int, budget: Budget
) -> SizeChoice:
    """Return the sizes to check, `first` among them. A check takes `work`, which is symbolic."""
    distinct = list(
        {(x.variant.when, x.lengths, *x.variant.block_sizes): x for x in tilings}.values()
    )
    points = _gather_points(space, first, [tiling.variant for tiling in tilings])
    possible = {when for when in {x.variant.when for x in distinct} if points.test(when).any()}
    cover = _Cover(points.select(points.evaluate(work) <= budget.each), work, budget, first)
    for values in _list_smallest(space):
        cover.add(values)
    cover.meet(
        [partial(cover.find_ragged, tiling) for tiling in distinct], budget.total, 2 * budget.count
    )
    largest, too_large = _find_largest(space, space.ranges, first), []
    if largest and not cover.add(largest):
        too_large.append(largest)
    least = dict.fromkeys(space.ranges, 1)
    for name in space.ranges:
        if (
            (alone := _find_largest(space, [name], least))
            and not cover.add(alone)
            and alone not in too_large
        ):
            too_large.append(alone)
    limits = {
        (x.variant.when, size) for x in distinct for size in x.variant.when if _is_upper_limit(size)
    }
    cover.meet(
        [partial(cover.find_limit, *each) for each in sorted(limits, key=repr)],
        budget.total,
        budget.count,
    )
    edges = dict.fromkeys(
        (x.variant.when, length, block, rest)
        for x in distinct
        for length in x.lengths
        for block in x.variant.block_sizes
        for rest in (1, block - 1, 0)
    )
    spare = min(budget.total, cover.spent + budget.edges)
    met = cover.meet([partial(cover.find_edge, *edge) for edge in edges], spare, budget.count)
    return SizeChoice(
        [dict(first), *sorted(cover.chosen[1:], key=cover.cost)], too_large, possible, met
    )


def _is_upper_limit(condition: int) -> bool:
    return isinstance(condition, Size) and condition.terms[0][1] < 0


def _make_small(space: SizeSpace, lengths: Sequence[int] = SMALL_LENGTHS[0]) -> dict[str, int]:
    return {name: lengths[i % len(lengths)] for i, name in enumerate(space.ranges)}


def _list_smallest(space: SizeSpace) -> Iterator[dict[str, int]]:
    """Yield the least sizes, all ones, and each symbol at its least while the others are not."""
    small = _make_small(space)
    wanted = [dict.fromkeys(small, 0), dict.fromkeys(small, 1)]
    wanted += (small | {name: 0} for name in list(small)[: len(SMALL_LENGTHS[0])])
    return filter(None, map(space.find_nearest, wanted))


def _find_largest(space: SizeSpace, names: Iterable[str], others: Values) -> dict[str, int] | None:
    """Return sizes at which those of the named symbols that have a range are at its end."""
    ranges = ((name, space.ranges[name]) for name in names)
    ends = {name: x.high for name, x in ranges if x.high is not None and x.low < x.high < FARTHEST}
    return space.find_nearest({**others, **ends}) if ends else None


def _gather_points(space: SizeSpace, first: Values, variants: Sequence[KernelVariant]) -> Points:
    """Return many points of the space, at each of which the launches' own requirements hold too."""
    wanted = [
        dict.fromkeys(first, 1),
        *(_make_small(space, each) for each in SMALL_LENGTHS),
        space.typical,
    ]
    bases = [first, *map(space.find_nearest, wanted), _find_largest(space, first, space.typical)]
    marks = list(dict.fromkeys(size for variant in variants for size in variant.when))
    distinct = {tuple(base.values()): base for base in bases if base}.values()
    lines = [line for base in distinct for line in space.list_lines(base, marks)]
    points = Points.join([*lines, space.scatter_points(SCATTERED_POINTS)])
    fits = points.test(space.conditions)
    needs = {(x.when, x.requires) for variant in variants for x in variant.launches if x.requires}
    for when, requires in needs:
        fits &= ~points.test(when) | points.test(requires)
    return points.select(fits)


class _Cover:
    """A cover gathers sizes within a budget. It chooses them among `points`."""

    def __init__(self, points: Points, work: int, budget: Budget, first: Values):
        own = Points({name: np.array([float(n)]) for name, n in first.items()})
        self.points, self._work, self._budget = Points.join([own, points]), work, budget
        self._costs = self.points.evaluate(work)
        self.chosen, self.spent = [dict(first)], 0.0
        self._test = cache(self.points.test)
        self._evaluate = cache(lambda size: self.points.evaluate(size).astype(np.int64))
        self._is_chosen = self._locate(first)

    def cost(self, values: Values) -> int:
        return sizes.estimate(self._work, values.__getitem__)

    def _locate(self, values: Values) -> Mask:
        return np.logical_and.reduce([self.points.columns[name] == n for name, n in values.items()])

    def add(self, values: dict[str, int]) -> bool:
        """Choose some sizes, and tell whether the budget allows that."""
        if values not in self.chosen:
            if (cost := self.cost(values)) > min(
                self._budget.each, self._budget.total - self.spent
            ):
                return False
            self.chosen.append(values)
            self.spent += cost
            self._is_chosen |= self._locate(values)
        return True

    def meet(self, goals: Sequence[Goal], most_work: float, most_count: int) -> tuple[int, int]:
        """Add sizes for some goals. Return how many of them are then met, and how many can be."""
        votes, unmet, possible = np.zeros(len(self.points), np.int32), list[Any](), 0
        for goal in goals:
            if (mask := goal()).any():
                possible += 1
                if not (mask & self._is_chosen).any():
                    cheap = np.flatnonzero(
                        mask & (self._costs <= 2 * self._costs[mask].min() + SLACK_WORK)
                    )
                    votes[cheap] += 1
                    unmet.append((np.packbits(mask, bitorder="little"), cheap))
        while len(self.chosen) < most_count:
            affordable = np.where(self._costs <= most_work - self.spent, votes, 0)
            if not affordable.any():
                break
            tied = np.flatnonzero(affordable == affordable.max())
            best = tied[self._costs[tied].argmin()]
            self.add(self.points[best])
            are_met = [bits[best // 8] >> best % 8 & 1 for bits, _ in unmet]
            for (_, cheap), is_met in zip(unmet, are_met):
                votes[cheap] -= is_met
            unmet = [each for each, is_met in zip(unmet, are_met) if not is_met]
        return possible - len(unmet), possible

    def find_ragged(self, tiling: Tiling) -> Mask:
        """Find where a variant runs: if it can, with a tail, no axis of 1, and more than one tile."""
        mask, blocks = self._test(tiling.variant.when), tiling.variant.block_sizes
        lengths = list(map(self._evaluate, tiling.lengths))
        wishes = [length % block != 0 for length in lengths for block in blocks]
        wishes += (column > 1 for column in self.points.columns.values())
        wishes += (length > block for length in lengths for block in blocks[-1:])
        for wish in wishes:
            mask = both if (both := mask & wish).any() else mask
        return mask

    def find_limit(self, when: tuple[int, ...], limit: int) -> Mask:
        """Find where a variant runs as near as it can to the end of its range."""
        mask, room = self._test(when), self._evaluate(limit)
        return mask & (room == room[mask].min()) if mask.any() else mask

    def find_edge(self, when: tuple[int, ...], length: int, block: int, rest: int) -> Mask:
        """Find where a variant runs with a length of about whole blocks, and this remainder."""
        lengths = self._evaluate(length)
        return self._test(when) & (lengths % block == rest) & (lengths >= block - 1)
