"""Judge results that are indices of the best values, as those of ArgMax and TopK are.

A graph may spell these out in comparisons, in any of many ways. So one is recognised by what it
gives: the reference's indices pick the best values, in order, along an axis of a value that the
graph compares. Another index is then right only if its value ties with the best within their errors.
"""

from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.error_bounds import REACH, Estimate
from mixr.dialects.migraphx.rounding import is_selection
from mixr.dialects.migraphx.values import Array
from mixr.reference.structure import find_ops_before

MOST_CANDIDATES = 6


def find_ranked_candidates(result: SSAValue) -> list[SSAValue]:
    """Find the values whose ranking a result could be, with the nearest to it first."""
    if mx.shaped(result).dtype.is_float:
        return []
    reached, found = {result}, []
    for op in reversed(find_ops_before(result)):
        if op.result not in reached:
            continue
        is_float, compares = op.type.dtype.is_float, isinstance(op, mx.ComparisonOp)
        if not is_float or compares or is_selection(op) or isinstance(op, mx.ConvertOp):
            reached.update(op.operands)
        repeats = isinstance(op, mx.AnyBroadcastOp | mx.LiteralOp | mx.ReduceOp)
        is_flag = compares or isinstance(op, mx.IsNanOp)
        if is_float and not is_flag and not repeats and op.type.count > 1:
            found.append(op.result)
        if isinstance(op, mx.TopKIndicesOp) and isinstance(op.input.owner, mx.TensorOp):
            found.append(op.input)
    return list(dict.fromkeys(found))[:MOST_CANDIDATES]


@dataclass(frozen=True)
class Ranking:
    """Indices of the given `shape` pick the best of `values` along an `axis`, in order."""

    values: Estimate
    axis: int
    shape: tuple[int, ...]

    @staticmethod
    def find(indices: Array, values: Estimate) -> "Ranking | None":
        """Find the axis along which some indices rank some values, if there is one."""
        shape = values.value.shape
        for axis, length in reversed(list(enumerate(shape))):
            count, rest = divmod(indices.size * length, max(1, values.value.size))
            ranking = Ranking(values, axis, (*shape[:axis], count, *shape[axis + 1 :]))
            if not rest and length > 1 and 0 < count <= length and ranking._gives(indices):
                return ranking
        return None

    def _gives(self, indices: Array) -> bool:
        if (
            not self._is_inside(indices).all()
            or self._is_repeated(indices.reshape(self.shape)).any()
        ):
            return False
        picked, count = self._pick(self.values.value, indices), self.shape[self.axis]
        rising = np.sort(self.values.value, self.axis)
        orders = rising, np.flip(rising, self.axis)
        bests = (np.take(order, range(count), self.axis) for order in orders)
        return any(((picked == best) | np.isnan(picked)).all() for best in bests)

    def _is_inside(self, indices: Array) -> Array:
        return (indices >= 0) & (indices < self.values.value.shape[self.axis])

    def _pick(self, values: Array, indices: Array) -> Array:
        inside = np.where(self._is_inside(indices), indices, 0).astype(np.int64)
        return np.take_along_axis(values, inside.reshape(self.shape), self.axis)

    def find_ties(self, given: Array, reference: Array) -> Array:
        """Return which of the `given` indices are as right as the reference's."""
        ours, theirs = (self._pick(self.values.value, x) for x in (reference, given))
        reach = REACH * np.hypot(*(self._pick(self.values.errors, x) for x in (reference, given)))
        # A rival can also push a certain value down one place.
        reach = np.maximum(reach, self._find_displacement(reference))
        with np.errstate(invalid="ignore"):
            ties = (np.abs(ours - theirs) <= reach) & (reach > 0) | np.isinf(reach)
        ties |= (ours == theirs) & self._can_shift(given, reference)
        is_single = ~self._is_repeated(given.reshape(self.shape))
        return (ties & is_single).reshape(given.shape) & self._is_inside(given)

    def _find_displacement(self, reference: Array) -> Array:
        """Return how far the value at each place can move, if every value moves within its reach."""
        if self.shape[self.axis] == 1:
            return np.zeros(self.shape)
        values, reach = self.values.value, REACH * self.values.errors
        with np.errstate(invalid="ignore"):
            low, high = (np.sort(end, self.axis) for end in (values - reach, values + reach))
            ranks = np.argsort(np.argsort(values, self.axis), self.axis)
            spans = np.take_along_axis(high - low, self._pick(ranks, reference), self.axis)
        return np.where(np.isnan(spans), 0, spans)

    def _can_shift(self, given: Array, reference: Array) -> Array:
        """Return whether rivals could move one of several equal values to the place of another.

        Equal values keep their order, and each rival that passes them shifts them by one place.
        """
        values, reach = self.values.real, REACH * self.values.errors
        with np.errstate(invalid="ignore"):
            ends = np.concatenate([values - reach, values, values + reach], self.axis)
        is_rival = ((reach > 0) & np.isfinite(values)).astype(np.int64)
        steps = np.concatenate([is_rival, np.zeros_like(is_rival), -is_rival], self.axis)
        order, rivals = np.argsort(ends, self.axis, kind="stable"), np.empty_like(steps)
        counts = np.take_along_axis(steps, order, self.axis).cumsum(self.axis)
        np.put_along_axis(rivals, order, counts, self.axis)
        ranks = np.argsort(np.argsort(values, self.axis, kind="stable"), self.axis)
        distance = np.abs(self._pick(ranks, given) - self._pick(ranks, reference))
        return distance <= self._pick(np.split(rivals, 3, self.axis)[1], reference)

    def _is_repeated(self, indices: Array) -> Array:
        order = np.argsort(indices, self.axis)
        ordered = np.moveaxis(np.take_along_axis(indices, order, self.axis), self.axis, 0)
        repeats = np.zeros(ordered.shape, np.bool_)
        repeats[1:] |= ordered[1:] == ordered[:-1]
        repeats[:-1] |= ordered[1:] == ordered[:-1]
        return np.take_along_axis(
            np.moveaxis(repeats, 0, self.axis), np.argsort(order, self.axis), self.axis
        )

    def find_loose(self, reference: Array) -> Array:
        """Return the places at which most of the values tie with the best."""
        values, errors = self.values.value, self.values.errors
        first = np.take(reference.reshape(self.shape), [0], self.axis).astype(np.int64)
        best, own = (np.take_along_axis(x, first, self.axis) for x in (values, errors))
        reach = REACH * np.hypot(own, errors)
        with np.errstate(invalid="ignore"):
            ties = (np.abs(values - best) <= reach) & (reach > 0)
        is_loose = ties.sum(self.axis, keepdims=True) > max(1, values.shape[self.axis] // 2)
        return np.broadcast_to(is_loose, self.shape).reshape(reference.shape)
