"""Recognise the constants that only describe positions, so that they can be built from `iota`.

It does not matter whether a constant comes from a Range or was folded by the exporter. Each pattern
is matched on the elements, bit for bit, so building it again changes no value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, i1

if TYPE_CHECKING:
    from mixr.frontend.builder.tensors import Tensor, TensorBuilder

LEAST_ELEMENTS = 16
"""A smaller constant could match by chance."""
LARGEST = 2**24
"""Positions are smaller than this, so that both i32 and f32 hold them."""
MASKED = -1e4
"""A row of two values is taken for a mask if one of them is at most this."""
CORNER = 8
"""So many elements along each axis are tried first, which turns away ordinary weights at once."""


@dataclass(frozen=True)
class Ramp:
    """The element at some coordinates is `first`, and a step for each position along each axis."""

    shape: tuple[int, ...]
    first: int
    steps: tuple[int, ...]

    def build(self, builder: TensorBuilder, dtype: DType) -> Tensor:
        moving = [(axis, step) for axis, step in enumerate(self.steps) if step]
        terms = [_scale(builder.iota(self.shape, axis), step) for axis, step in moving]
        total = sum(terms[1:], terms[0])
        return (total + self.first if self.first else total).to(dtype)


@dataclass(frozen=True)
class Staircase:
    """Element i of a vector is first + step * ((i + skipped) // run), as the numbers of chunks are."""

    shape: tuple[int, ...]
    first: int
    step: int
    run: int
    skipped: int

    def build(self, builder: TensorBuilder, dtype: DType) -> Tensor:
        end = self.skipped + max(self.shape)
        stairs = -(-end // self.run)
        levels = builder.iota((stairs, 1), 0).broadcast((stairs, self.run))
        taken = levels.reshape(stairs * self.run).take(0, range(self.skipped, end))
        return (_scale(taken.reshape(*self.shape), self.step) + self.first).to(dtype)


@dataclass(frozen=True)
class Band:
    """A matrix is `inside` on the diagonals that `diagonals` numbers by column - row, else `outside`."""

    shape: tuple[int, ...]
    diagonals: range
    inside: Array
    outside: Array

    def build(self, builder: TensorBuilder, dtype: DType) -> Tensor:
        row_axis, column_axis = len(self.shape) - 2, len(self.shape) - 1
        diagonal = builder.iota(self.shape, column_axis)
        if row_axis >= 0:
            diagonal -= builder.iota(self.shape, row_axis)
        is_inside = diagonal >= self.diagonals.start
        if self.diagonals.stop < self.shape[-1]:
            is_inside &= diagonal < self.diagonals.stop
        if dtype is i1:
            return is_inside if self.inside else ~is_inside
        return is_inside.select(*(builder.constant(x, dtype) for x in (self.inside, self.outside)))


def match_positions(data: Array, dtype: DType) -> Ramp | Staircase | Band | None:
    """Return the pattern of a constant, whose shape has 1 at each axis along which it repeats."""
    if data.size < LEAST_ELEMENTS or (dtype.bits < 8 and dtype is not i1):
        return None
    corner = data[(slice(CORNER),) * data.ndim]
    numbers = read_whole_numbers(corner)
    if numbers is None and len(np.unique(_view_bits(corner))) > 2:
        return None
    data = drop_repeats(data)
    if data.size < LEAST_ELEMENTS:
        return None
    if numbers is not None and dtype is not i1 and (ramp := _match_ramp(data)):
        return ramp
    return _match_band(data, dtype) or _match_staircase(data, dtype)


def drop_repeats(data: Array) -> Array:
    """Cut to length 1 each axis along which the elements are the same."""
    for axis, length in enumerate(data.shape):
        first, second = (data[(*[slice(None)] * axis, slice(i, i + 1))] for i in (0, 1))
        if length < 2:
            continue
        if data.strides[axis] == 0 or (
            _has_same_bits(first, second) and _has_same_bits(first, data)
        ):
            data = first
    return data


def _match_ramp(data: Array) -> Ramp | None:
    """The first elements give the steps, and then the whole is compared."""
    origin = (0,) * data.ndim
    beside = [
        data[(*origin[:i], min(1, n - 1), *origin[i + 1 :])] for i, n in enumerate(data.shape)
    ]
    known = read_whole_numbers(np.array([data[origin], *beside], data.dtype))
    if known is None:
        return None
    first, steps = int(known[0]), (known[1:] - known[0]).tolist()
    if not all(step or n == 1 for step, n in zip(steps, data.shape)):
        return None
    for part in data[(slice(CORNER),) * data.ndim], data:
        positions = np.indices(part.shape, sparse=True)
        counted = first + sum(step * position for step, position in zip(steps, positions))
        numbers = read_whole_numbers(part)
        if numbers is None or (numbers != counted).any():
            return None
    return Ramp(data.shape, first, tuple(steps))


def _match_staircase(data: Array, dtype: DType) -> Staircase | None:
    is_vector = data.size == max(data.shape) and dtype is not i1
    numbers = read_whole_numbers(data.reshape(-1)) if is_vector else None
    if numbers is None or len(edges := np.flatnonzero(np.diff(numbers)) + 1) < 2:
        return None
    first, step = int(numbers[0]), int(numbers[edges[0]] - numbers[0])
    run = int(edges[1] - edges[0])
    skipped = run - int(edges[0])
    if skipped < 0 or (numbers != first + step * ((np.arange(data.size) + skipped) // run)).any():
        return None
    return Staircase(data.shape, first, step, run, skipped)


def _match_band(data: Array, dtype: DType) -> Band | None:
    rows, columns = (1, *data.shape)[-2:]
    if data.size != rows * columns:
        return None
    matrix = data.reshape(rows, columns)
    by_diagonal = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    bits = _view_bits(by_diagonal)
    edges = (np.flatnonzero(bits[1:] != bits[:-1]) + 1).tolist()
    if len(edges) not in (1, 2) or (len(edges) == 2 and bits[0] != bits[-1]):
        return None
    if not _has_same_bits(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    inside, outside = np.asarray(by_diagonal[edges[0]]), np.asarray(by_diagonal[0])
    is_mask = dtype is i1 or min(float(inside), float(outside)) <= MASKED
    if min(rows, columns) == 1 and not is_mask:
        return None
    start, stop = (*edges, len(bits))[:2]
    return Band(data.shape, range(start - rows + 1, stop - rows + 1), inside, outside)


def _scale(x: Tensor, factor: int) -> Tensor:
    return x if factor == 1 else x * factor


def read_whole_numbers(data: Array) -> Array | None:
    """Return the elements as integers, if they are all whole and small, and none is -0."""
    with np.errstate(invalid="ignore"):
        values = data.astype(np.float64)
        is_whole = (np.abs(values) < LARGEST) & (values == np.rint(values))
    if not is_whole.all() or np.signbit(values[values == 0]).any():
        return None
    return values.astype(np.int64)


def _view_bits(data: Array) -> Array:
    return data.view(f"u{data.itemsize}")


def _has_same_bits(first: Array, second: Array) -> bool:
    return bool((_view_bits(first) == _view_bits(second)).all())
