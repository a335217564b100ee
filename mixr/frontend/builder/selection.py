"""Select elements by data, as NonZero, Compress and Unique do. How many there are becomes a symbol."""

from collections.abc import Sequence

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dtypes import i1, i32, i64
from mixr.frontend.builder.control import Trip, scan
from mixr.frontend.builder.data_sizes import read_sizes
from mixr.frontend.builder.tensors import Tensor, stack


def find_true(mask: Tensor) -> Tensor:
    """Return the row-major positions at which a mask holds, in order."""
    builder, total = mask.builder, mask.count
    if (data := mask.evaluate().data) is not None or mask.is_empty:
        return builder.constant(np.flatnonzero(() if data is None else data), i64)
    key = builder.value_of(mask)
    while isinstance(key.owner, mx.ReshapeOp):
        key = key.owner.input
    if key not in builder.memo:
        flat, dtype = (
            mask.reshape(total),
            i32 if builder.assumptions.proves(2**31 - 2 - total) else i64,
        )
        ends = flat.to(dtype).op("pad", 0, pads=[1, 0]).op("prefix_scan_sum", axis=0)
        # The elements that are not selected all go to the slot before the first.
        slots = flat.select(ends.take_run(0, 1, total), 0)
        table = ends.like(0).broadcast([total + 1])
        table = scatter(table, slots, builder.iota([total], 0, dtype), 0)
        typical = builder.assumptions.estimate(total) // 2
        (count,) = read_sizes(ends.take_run(0, total, 1), "count", typical)
        builder.memo[key] = table.take_run(0, 1, count).to(i64)
    return builder.substitute(builder.memo[key], builder.assumptions.replaced)


def unravel(positions: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """Return the coordinates of row-major positions in a shape, stacked along a new axis."""
    coordinates: list[Tensor] = []
    for length, stride in zip(shape, packed_strides(shape)):
        # With no elements there are no positions, but a divisor of 0 would be refused.
        whole = positions if stride == 1 else positions / sizes.maximum(stride, 1)
        if length == 1:
            coordinates.append(positions.like(0).broadcast(positions.shape))
        else:
            coordinates.append(whole.op("fmod", sizes.maximum(length, 1)) if coordinates else whole)
    return stack(coordinates, axis)


def take_rows(x: Tensor, positions: Tensor) -> Tensor:
    return x.op("gather", positions, axis=0)


def _argsort(keys: Tensor) -> Tensor:
    """Return the stable ascending order of a vector."""
    keys = keys.to(i32) if keys.dtype is i1 else keys
    return keys.op("topk_indices", dtype=i64, axis=0, k=keys.shape[0], largest=0)


def _scatter_back(values: Tensor, order: Tensor) -> Tensor:
    """Return the vector that `order` would permute into these values."""
    return scatter(values.like(0).broadcast(values.shape), order, values, 0)


def find_unique(rows: Tensor, is_sorted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first position of each distinct row, the number of each row's kind, and their counts.

    The kinds are in lexicographic order, or else in the order in which they first appear.
    """
    builder, (length, width) = rows.builder, rows.shape
    if length == 0:
        return (empty := builder.make_empty([0], i64)), empty, empty

    def sort_by(_: Tensor, states: list[Tensor], columns: list[Tensor]) -> Trip:
        return Trip([take_rows(states[0], _argsort(take_rows(columns[0], states[0])))])

    steps = builder.iota([length], 0, i64)
    if width == 1:
        order = _argsort(rows.reshape(length))
    else:
        (order,) = scan(sort_by, [steps], [rows.transpose(1, 0)], is_reversed=True)
    ordered = take_rows(rows, order)
    differs = ~ordered.equals(take_rows(ordered, (steps - 1).op("max", 0)))
    is_first = (differs.to(i32).reduce("sum", [1], keep=False) > 0) | steps.equals(0)
    kinds = _scatter_back(is_first.to(i64).op("prefix_scan_sum", axis=0) - 1, order)
    starts = find_true(is_first)
    ends = starts.op("pad", starts.like(length), pads=[0, 1]).take_run(0, 1, starts.shape[0])
    firsts, counts = take_rows(order, starts), ends - starts
    if is_sorted:
        return firsts, kinds, counts
    met = _argsort(firsts)
    renumbered = _scatter_back(builder.iota(met.shape, 0, i64), met)
    return take_rows(firsts, met), take_rows(renumbered, kinds), take_rows(counts, met)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, kind: str = "none") -> Tensor:
    """Build a scatter. It needs an update, so where data may give none, one more goes to a spare slot."""
    assumptions, length = x.builder.assumptions, x.shape[axis]
    if all(
        assumptions.proves(n - 1) or not assumptions.is_from_data(n)
        for n in (length, updates.shape[axis])
    ):
        return x.op(f"scatter_{kind}", indices, updates, axis=axis)
    pads = [int(i == x.rank + axis) for i in range(2 * x.rank)]
    at = indices.to(i64)
    at = (
        (at < 0)
        .select(at + length, at)
        .op("min", length - 1)
        .op("max", 0)
        .op("pad", length, pads=pads)
    )
    wider = x.op("pad", 0, pads=pads).op(
        f"scatter_{kind}", at, updates.op("pad", 0, pads=pads), axis=axis
    )
    return wider.take_run(axis, 0, length)
