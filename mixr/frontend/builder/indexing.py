"""Gather, scatter and accumulate along axes. A negative index counts from the end."""

import operator
from collections.abc import Sequence
from functools import reduce

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dtypes import f64, i1, i64
from mixr.frontend.builder.index_tracing import EvenPositions, trace_positions
from mixr.frontend.builder.lengths import match_shapes
from mixr.frontend.builder.positions import LARGEST
from mixr.frontend.builder.selection import scatter
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.support.errors import Error


def check_indices(indices: Tensor, length: int) -> None:
    """Refuse constant indices that are out of range."""
    data = indices.evaluate().data
    if data is None or not data.size:
        return
    if sizes.is_symbolic(length):
        indices.builder.assumptions.assume(length + int(data.min()), length - 1 - int(data.max()))
    elif ((data < -length) | (data >= length)).any():
        raise Error(f"it has an index that is out of range for the length {length}")


def find_even_positions(indices: Tensor, length: int) -> EvenPositions | None:
    """Return the positions along an axis, if symbolic sizes keep evenly spaced ones from being folded.

    They are assumed to be in range, as constant ones have to be.
    """
    builder, assumptions = indices.builder, indices.builder.assumptions
    is_folded = indices.is_known and not sizes.is_symbolic(length)
    if not builder.has_symbols or is_folded or indices.is_empty:
        return None
    found = trace_positions(builder.value_of(indices), assumptions)
    if found and assumptions.proves(-found.greatest - 1):
        ends = found.least + length, found.greatest + length
        found = EvenPositions(found.first + length, found.steps, *ends)
    elif not found or not assumptions.proves(found.least):
        return None
    assumptions.assume(found.least, length - 1 - found.greatest)
    return found


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if found := find_even_positions(indices, x.shape[axis]):
        return x.take_traced(axis, found.first, found.steps, indices.shape)
    return x.op("gather", indices, axis=axis)


def normalize_indices(indices: Tensor, length: int) -> Tensor:
    """Count negative indices from the end, and clamp all of them to the axis.

    Once flattened, an index that is out of range would name an element of another row.
    """
    indices = indices.to(i64)
    check_indices(indices, length)
    if found := find_even_positions(indices, length):
        moving = [(axis, step) for axis, step in enumerate(found.steps) if step != 0]
        terms = (indices.iota(axis) * step for axis, step in moving)
        return sum(terms, indices.like(found.first)).broadcast(indices.shape)
    if not indices.is_known and not indices.is_empty:
        assumptions = indices.builder.assumptions
        found = trace_positions(indices.builder.value_of(indices), assumptions)
        if (
            found
            and assumptions.proves(found.least)
            and assumptions.proves(length - 1 - found.greatest)
        ):
            return indices  # Fusion can then read a gather by them as a view.
    return (indices < 0).select(indices + length, indices).op("max", 0).op("min", length - 1)


def _fit_corner(x: Tensor, indices: Tensor, axis: int) -> None:
    """Assume that the indices are no longer than the data along the other axes, where that may vary."""
    spare = (n - m for i, (n, m) in enumerate(zip(x.shape, indices.shape)) if i != axis)
    x.builder.assumptions.assume(*filter(sizes.is_symbolic, spare))


def flatten_element_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return the row-major offset in `x` that each index of Gather- or ScatterElements names."""
    if indices.rank != x.rank:
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    _fit_corner(x, indices, axis)
    offsets = normalize_indices(indices, x.shape[axis]) * packed_strides(x.shape)[axis]
    for other, stride in enumerate(packed_strides(x.shape)):
        if other != axis:
            offsets += indices.iota(other) * stride
    return offsets


def scatter_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """Scatter along an axis, with the operands of `migraphx.scatter_none` and the like."""
    if reduction not in ("none", "add", "sub", "mul", "max", "min", "mean"):
        raise Error(f"the reduction '{reduction}' is not supported")
    if updates.is_empty:
        return x
    if x.dtype is i1:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction == "sub":
        return scatter_along(x, indices, updates.op("neg"), axis, "add")
    if reduction != "mean":
        return scatter(x, indices, updates, axis, reduction)
    wide = f64 if x.dtype.is_float else i64
    total = scatter_along(x.to(wide), indices, updates.to(wide), axis, "add")
    one = total.like(1)
    terms = scatter_along(
        one.broadcast(x.shape), indices, one.broadcast(updates.shape), axis, "add"
    )
    mean = total / terms
    if wide is i64:  # Division truncates toward zero, and the mean is to round down.
        mean -= (mean * terms > total).to(i64)
    return mean.to(x.dtype)


def assign_slice(x: Tensor, starts: Sequence[int], updates: Tensor) -> Tensor:
    """Return `x` with the box at `starts` of its first axes replaced. This needs no kernel of its own."""
    pads, inside = [0] * (2 * x.rank), list[Tensor]()
    for axis, first in enumerate(starts):
        end = first + updates.shape[axis]
        pads[axis], pads[x.rank + axis] = first, x.shape[axis] - end
        inside.append((x.iota(axis) >= first) & (x.iota(axis) < end))
    if x.is_symbolic and not (
        inside := [m for m, a, b in zip(inside, x.shape, updates.shape) if a != b]
    ):
        return updates
    return reduce(operator.and_, inside).select(updates.op("pad", 0, pads=pads), x)


def _find_repeated_term(x: Tensor, axis: int) -> int | None:
    """Return 0 or 1 if that is each element of a symbolic tensor, as in a mask that hides nothing.

    Its running sums then only count positions, and a mask that is made of them can still skip blocks.
    """
    if not x.is_symbolic or x.is_empty or (x.dtype.bits < 32 and not x.dtype.is_float):
        return None
    found = trace_positions(x.builder.value_of(x), x.builder.assumptions)
    if not found or found.least != found.greatest or found.first not in (int(x.dtype.is_float), 1):
        return None
    if x.dtype.is_float:
        x.builder.assumptions.assume(LARGEST - x.shape[axis])
    return found.first


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Do as `np.take`. Constant indices are checked, and one of rank 0 makes a slice."""
    indices = indices.evaluate()
    if indices.data is None or sizes.is_symbolic(x.shape[axis]):
        if indices.data is not None:
            check_indices(indices, x.shape[axis])
        return take(x, indices, axis)
    positions = normalize_indices(indices, x.shape[axis]).evaluate().data
    assert positions is not None
    if positions.ndim:
        return x.take(axis, positions)
    sliced = x.take(axis, range(int(positions), int(positions) + 1))
    return sliced.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    """Scatter with an index for each update. On the other axes they may be shorter than `x`."""
    others = [i for i in range(min(x.rank, indices.rank)) if i != axis]
    if indices.rank != x.rank or any(sizes.is_below(x.shape[i], indices.shape[i]) for i in others):
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    if not match_shapes(indices.shape, updates.shape):
        raise Error(f"its indices have shape {indices.shape}, but its updates {updates.shape}")
    _fit_corner(x, indices, axis)
    if all(indices.shape[i] == x.shape[i] for i in others):
        check_indices(indices, x.shape[axis])
        return scatter_along(x, indices, updates, axis, reduction)
    # The updates cover only a corner of the data.
    offsets = flatten_element_indices(x, indices, axis).reshape(indices.count)
    flat = scatter_along(x.reshape(x.count), offsets, updates.reshape(updates.count), 0, reduction)
    return flat.reshape(*x.shape)


def accumulate(x: Tensor, kind: str, axis: int, **flags: int) -> Tensor:
    """Return the running "sum" or "prod", with the flags of `migraphx.prefix_scan_sum`."""
    if kind == "sum" and (term := _find_repeated_term(x, axis)) is not None:
        counts = x.iota(axis) + int("exclusive" not in flags)
        if "reverse" in flags:
            counts = counts.like(x.shape[axis] - int("exclusive" in flags)) - x.iota(axis)
        return (counts if term else counts.like(0)).to(x.dtype).broadcast(x.shape)
    return widen_to_f32(x).op(f"prefix_scan_{kind}", axis=axis, **flags).to(x.dtype)
