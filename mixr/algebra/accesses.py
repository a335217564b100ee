"""Find the points at which a load or a store leaves its buffer, or two stores collide.

Ranges prove most accesses safe at once. For the rest, a bounded search looks for a point that
shows the fault. So a fault that is reported is real, and comes with an example.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import gcd
from typing import Any

from mixr.algebra.index import Expr, Predicate, Quotient, Var, num_points
from mixr.algebra.sizes import maximum, minimum

MAX_BOXES = 4096
"""The search for an offset that is out of bounds gives up after this many steps."""
MAX_SAMPLES = 1 << 16
"""The search for a collision tries this many points of each store."""

Position = dict[Var, int]
Interval = tuple[int, int]
"""An interval is given by its least and its greatest value."""


def bound_under_predicate(expr: Expr, predicate: Predicate) -> Interval:
    """Return an interval that holds the expression wherever the predicate is true.

    With the check 0 <= i + j - 1 < 15, the offset 15*c + i + j - 1 is 15*c plus the checked index.
    """
    rest, low, high = expr, 0, 0
    for check in predicate:
        terms = dict(rest.terms)
        factors = {terms.get(atom, 0) // k for atom, k in check.index.terms}
        if len(factors) == 1 and (factor := factors.pop()) != 0:
            least, greatest = check.index.bounds
            ends = factor * maximum(least, 0), factor * minimum(greatest, check.limit - 1)
            rest, low, high = (
                rest - check.index * factor,
                low + minimum(*ends),
                high + maximum(*ends),
            )
    low, high = low + rest.bounds[0], high + rest.bounds[1]
    return maximum(expr.bounds[0], low), minimum(expr.bounds[1], high)


@lru_cache(maxsize=4096)
def find_out_of_bounds(offset: Expr, predicate: Predicate, length: int) -> Position | None:
    """Find a point at which the predicate holds and the offset is not in [0, length)."""
    low, high = bound_under_predicate(offset, predicate)
    if low >= 0 and high < length:
        return None
    axes = sorted(offset.vars.union(*(check.index.vars for check in predicate)), key=str)
    boxes = [{axis: axis.bounds for axis in axes}]
    for _ in range(MAX_BOXES):
        if not boxes:
            break
        box = boxes.pop()
        low, high = _bound_in_box(offset, box)
        if low >= 0 and high < length:
            continue
        checked = [(check, _bound_in_box(check.index, box)) for check in predicate]
        if any(last < 0 or first >= check.limit for check, (first, last) in checked):
            continue
        if all(first == last for first, last in box.values()):
            return {axis: first for axis, (first, _) in box.items()}
        # An axis that no open question depends on is cut last, or it would multiply the boxes.
        undecided = [c.index for c, (first, last) in checked if first < 0 or last >= c.limit]
        axis = _choose_cut(box, [offset, *undecided])
        first, last = box[axis]
        middle = (first + last) // 2
        boxes += [box | {axis: (middle + 1, last)}, box | {axis: (first, middle)}]
    return None


def _choose_cut(box: Mapping[Var, Interval], exprs: Sequence[Expr]) -> Var:
    """Choose the axis that adds the most to the spread of some expressions over a box."""

    def measure_spread(axis: Var) -> int:
        pinned = {**box, axis: (box[axis][0], box[axis][0])}
        return sum(high - low for low, high in (_bound_in_box(expr, pinned) for expr in exprs))

    return min((axis for axis, (first, last) in box.items() if first < last), key=measure_spread)


def _bound_in_box(expr: Expr, box: Mapping[Var, Interval]) -> Interval:
    low = high = expr.constant
    for atom, coefficient in expr.terms:
        if isinstance(atom, Var):
            first, last = box[atom]
        else:
            first, last = _bound_in_box(atom.of, box)
            if isinstance(atom, Quotient):
                first, last = first // atom.by, last // atom.by
            elif first // atom.by == last // atom.by:
                first, last = first % atom.by, last % atom.by
            else:
                first, last = atom.bounds
        if coefficient < 0:
            first, last = last, first
        low, high = low + coefficient * first, high + coefficient * last
    return low, high


@dataclass(frozen=True)
class Access:
    """An access reaches `offset` at each point of `axes` where the predicate holds."""

    axes: tuple[Var, ...]
    offset: Expr
    predicate: Predicate

    def is_made_at(self, position: Position) -> bool:
        return all(0 <= check.index.evaluate(position) < check.limit for check in self.predicate)


@dataclass(frozen=True)
class Collision:
    """Two points reach the same offset. Each is given with the number of its access."""

    offset: int
    first: tuple[int, Position]
    second: tuple[int, Position]


@lru_cache(maxsize=4096)
def find_collision(accesses: tuple[Access, ...]) -> Collision | None:
    """Find two points of some accesses to one buffer that reach the same element."""
    if len(accesses) == 1 and _has_nested_strides(accesses[0]):
        return None
    for number, access in enumerate(accesses):
        if pair := _find_cancelling_steps(access):
            return Collision(access.offset.evaluate(pair[0]), (number, pair[0]), (number, pair[1]))
    return _find_collision_in_sample(accesses)


def _has_nested_strides(access: Access) -> bool:
    """Tell whether each axis steps over all that the axes with smaller strides can reach."""
    pinned = {check.index.atom for check in access.predicate if check.limit == 1}
    axes = [axis for axis in access.axes if axis not in pinned]
    reach = 0
    for stride, extent in sorted((abs(access.offset.stride(a) or 0), a.extent) for a in axes):
        if stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True


def _find_cancelling_steps(access: Access) -> tuple[Position, Position] | None:
    """Find a step along one axis that a step along another undoes, as in 128*i + j with j < 256."""
    origin = dict.fromkeys(access.axes, 0)
    strides = {axis: stride for axis in access.axes if (stride := access.offset.stride(axis))}
    for (a, a_stride), (b, b_stride) in combinations(strides.items(), 2):
        a_step, b_step = (abs(k) // gcd(a_stride, b_stride) for k in (b_stride, a_stride))
        if a_step >= a.extent or b_step >= b.extent:
            continue
        if a_stride * b_stride > 0:
            pair = origin | {b: b_step}, origin | {a: a_step}
        else:
            pair = origin, origin | {a: a_step, b: b_step}
        if all(access.is_made_at(position) for position in pair):
            return pair
    return None


def _find_collision_in_sample(accesses: Sequence[Access]) -> Collision | None:
    import numpy as np  # Most kernels never get here, and a command that only reads need not wait.

    samples = [_sample_points(access) for access in accesses]
    offsets = np.concatenate([each for each, _ in samples])
    order = np.argsort(offsets, kind="stable")
    repeats = np.flatnonzero(np.diff(offsets[order]) == 0)
    if not len(repeats):
        return None

    def locate(sample: int) -> tuple[int, Position]:
        number = 0
        while sample >= len(samples[number][0]):
            sample, number = sample - len(samples[number][0]), number + 1
        return number, {axis: int(at[sample]) for axis, at in samples[number][1].items()}

    first, second = int(order[repeats[0]]), int(order[repeats[0] + 1])
    return Collision(int(offsets[first]), locate(first), locate(second))


def _sample_points(access: Access) -> tuple[Any, dict[Var, Any]]:
    """Return the offsets and the coordinates of all points, or of those near each axis's ends."""
    import numpy as np

    counts = {axis: axis.extent for axis in access.axes}
    points = num_points(access.axes)
    while points > MAX_SAMPLES:
        longest = max(counts, key=counts.__getitem__)
        points = points // counts[longest] * (counts[longest] // 2)
        counts[longest] //= 2
    coordinates: dict[Var, Any] = {}
    numbers = np.arange(points)
    for axis, count in reversed(counts.items()):
        numbers, at = np.divmod(numbers, count)
        coordinates[axis] = np.where(at < (count + 1) // 2, at, at + (axis.extent - count))
    is_made = np.ones(points, bool)
    for check in access.predicate:
        index = check.index.evaluate(coordinates)
        is_made &= (index >= 0) & (index < check.limit)
    offsets = np.broadcast_to(access.offset.evaluate(coordinates), points)
    return offsets[is_made], {axis: coordinates[axis][is_made] for axis in access.axes}
