"""Loads and stores of register arrays, in the longest runs that their index maps allow."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, Predicate, num_points
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import (
    Axes,
    Builder,
    RegisterAxis,
    Value,
    enumerate_coordinates,
    flatten_coordinates,
    sort_axes,
    split_static,
)


@dataclass(frozen=True)
class _Runs:
    elements: Any
    """For each element moved, in order, its number in the register array."""
    positions: Any
    """For each element of the register array, where it is among those moved."""
    index: Value
    offsets: list[int]
    mask: Value | None


class Memory:
    """A builder's accesses. A GPU moves aligned runs of up to 16 bytes, each under one mask bit.

    With `vector_bytes`, runs may be that long, unaligned, and masked element by element.
    """

    def __init__(self, b: Builder, vector_bytes: int | None = None):
        self.b, self.aligned, self.run_bytes = b, vector_bytes is None, vector_bytes or 16

    def load(self, buffer: SSAValue, offset: Expr, when: Predicate = ()) -> Value:
        """Elements whose guards fail are zero."""
        dtype, axes = dtype_of(buffer.type), self._axes(offset, when)
        runs = self._runs(dtype, offset, when, axes, drop_dead=False)
        assert runs is not None
        moved = sort_axes([RegisterAxis("moved", len(runs.elements))])
        loaded = self.b.load(buffer, runs.index, runs.offsets, moved, runs.mask)
        return loaded.shuffle(runs.positions, axes)

    def store(self, value: Value, buffer: SSAValue, offset: Expr, when: Predicate = ()) -> None:
        value = value.broadcast(self._axes(offset, when))
        if runs := self._runs(value.dtype, offset, when, value.axes, drop_dead=True):
            moved = _picked(value, runs.elements)
            self.b.store(moved, buffer, runs.index, runs.offsets, runs.mask)

    def copy(
        self, buffer: SSAValue, offset: Expr, when: Predicate, tile: SSAValue, place: Expr
    ) -> bool:
        """Start an asynchronous copy into scratch, if it can be made in runs of 16 bytes."""
        dtype, axes = dtype_of(buffer.type), self.b.axes_of(place)
        runs, places = (
            self._runs(dtype, *each, axes, False) for each in ((offset, when), (place, ()))
        )
        assert runs and places
        size = 16 // dtype.bytes
        if {len(runs.elements), len(runs.offsets) * size, len(places.offsets) * size} != {
            num_points(axes)
        }:
            return False
        # Each side has its own order of runs.
        order = places.positions[runs.elements].reshape(-1, size)
        if (order != order[:, :1] // size * size + np.arange(size)).any():
            return False
        chosen = order[:, 0] // size
        index = _picked(places.index, chosen) if places.index.axes else places.index
        self.b.async_copy(
            buffer,
            runs.index,
            runs.offsets,
            tile=tile,
            tile_index=index,
            tile_offsets=[places.offsets[i] for i in chosen],
            mask=runs.mask,
        )
        return True

    def _axes(self, offset: Expr, when: Predicate) -> Axes:
        expressions = offset, *(guard.index for guard in when)
        return sort_axes(axis for expr in expressions for axis in self.b.axes_of(expr))

    def _runs(
        self, dtype: DType, offset: Expr, when: Predicate, axes: Axes, drop_dead: bool
    ) -> _Runs | None:
        where, zeros = enumerate_coordinates(axes), np.zeros(num_points(axes), np.int64)
        number = partial(flatten_coordinates, coordinates=where, count=num_points(axes))

        # Elements of one class have the same mask whatever the thread: with n and the moving
        # part both multiples of g, `moving + fixed < n` depends only on fixed // g.
        classes, alive = [], zeros == 0
        for guard in when:
            fixed, moving = split_static(guard.index)
            at, (low, high) = zeros + fixed.evaluate(where), moving.bounds
            alive &= (at + high >= 0) & (at + low < guard.limit)
            certain = (at + low >= 0) & (at + high < guard.limit)
            bucket = at // max(math.gcd(moving.alignment, guard.limit), 1)
            varying = number(self.b.axes_of(moving))
            classes += [np.where(certain, -1, varying), np.where(certain, 0, bucket)]

        fixed, moving = split_static(offset)
        group, start = number(self.b.axes_of(moving)), zeros + fixed.evaluate(where)
        shared = [group, *classes] if self.aligned else [group]
        keys = np.stack([*shared, start, *([] if self.aligned else classes)], axis=1)
        kept = np.flatnonzero(alive) if drop_dead else np.arange(len(keys))
        if not len(kept):
            return None
        keys, first, positions = np.unique(
            keys[kept], axis=0, return_index=True, return_inverse=True
        )
        elements = kept[first]

        def fits(run: int) -> bool:
            if len(keys) % run:
                return False
            rows = keys[:, : len(shared) + 1].reshape(-1, run, len(shared) + 1)
            steps = rows - rows[:, :1]
            adjacent = (steps[:, :, -1] == np.arange(run)).all() and not steps[:, :, :-1].any()
            aligned = moving.alignment % run == 0 and not (rows[:, 0, -1] % run).any()
            return bool(adjacent) and (aligned or not self.aligned)

        run = self.run_bytes // dtype.bytes
        while not fits(run):
            run //= 2
        leaders = elements[::run]
        index, mask = self.b.index(moving), None
        if index.axes:
            index = _picked(index, group[leaders])
        if when:
            valid = self.b.test_predicate(when)
            masked = number(valid.axes)[leaders if self.aligned else elements]
            mask = _picked(valid, masked if len(set(masked)) > 1 else masked[:1])
        return _Runs(elements, positions.reshape(-1), index, start[leaders].tolist(), mask)


def _picked(value: Value, elements: Any) -> Value:
    return value.shuffle(elements, sort_axes([RegisterAxis("moved", len(elements))]))
