"""These importers handle gathers, scatters and TopK. A negative index counts from the end."""

import math

import numpy as np

from mixr.algebra.index import packed_strides
from mixr.dtypes import f64, i64
from mixr.frontend.onnx.nodes import Node, imports, require_constant
from mixr.frontend.onnx.tensors import Tensor, arange
from mixr.support.errors import Error

MAX_COMPARISONS = 1 << 34
"""Scatters and TopK compare all pairs, so their size is bounded."""


def _normalize_indices(indices: Tensor, length: int) -> Tensor:
    """Count negative indices from the end, and clamp all of them to the axis.

    Once flattened, an index that is out of range would name an element of another row.
    """
    indices = indices.to(i64)
    if (
        indices.data is not None
        and ((require_constant(indices) < -length) | (indices.data >= length)).any()
    ):
        raise Error(f"it has an index that is out of range for the length {length}")
    return (indices < 0).select(indices + length, indices).op("max", 0).op("min", length - 1)


@imports("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node[0], node[1]
    axis = x.normalize_axis(node.get("axis", 0))
    if indices.data is None:
        return x.op("gather", indices, axis=axis)
    positions = require_constant(_normalize_indices(indices, x.shape[axis]))
    if positions.ndim:
        return x.take(axis, positions)
    sliced = x.take(axis, range(int(positions), int(positions) + 1))
    return sliced.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def _flatten_element_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return the row-major offset in `x` that each index of Gather- or ScatterElements names."""
    if indices.rank != x.rank:
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    offsets = _normalize_indices(indices, x.shape[axis]) * packed_strides(x.shape)[axis]
    for other, stride in enumerate(packed_strides(x.shape)):
        if other != axis:
            offsets += indices.iota(other) * stride
    return offsets


def _flatten_nd_indices(x: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Return `x` with its indexed axes merged into one, and the row that each index tuple names."""
    indexed_rank = batch + indices.shape[-1]
    rows = x.builder.constant(0, i64)
    for axis, stride in enumerate(packed_strides(x.shape[:indexed_rank])):
        if axis < batch:
            coordinate = indices.iota(axis)
        else:
            component = indices.take(indices.rank - 1, range(axis - batch, axis - batch + 1))
            coordinate = _normalize_indices(component, x.shape[axis])
        rows += coordinate * stride
    rows = rows.broadcast((*indices.shape[:-1], 1)).reshape(*indices.shape[:-1])
    return x.reshape(math.prod(x.shape[:indexed_rank]), *x.shape[indexed_rank:]), rows


@imports("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x = node[0]
    flat = x.reshape(x.count)
    offsets = _flatten_element_indices(x, node[1], x.normalize_axis(node.get("axis", 0)))
    return flat.op("gather", offsets, axis=0)


@imports("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, rows = _flatten_nd_indices(node[0], node[1], node.get("batch_dims", 0))
    return x.op("gather", rows, axis=0)


def _check_comparisons(pairs: int) -> None:
    if pairs > MAX_COMPARISONS:
        raise Error(
            f"it would compare {pairs} pairs of positions, and the limit is {MAX_COMPARISONS}"
        )


def _scatter(x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Scatter `updates` into the `rows` of `x`, by letting each row search for its own updates.

    Without a reduction, the last of several updates to one row wins.
    """
    count, rest = rows.count, x.shape[1:]
    if not count:
        return x
    _check_comparisons(x.count * count)
    matches = rows.reshape(1, count, *[1] * len(rest)).equals(
        x.reshape(x.shape[0], 1, *rest).iota(0)
    )
    updates = updates.reshape(count, *rest)
    if reduction == "none":
        last = matches.select(matches.iota(1), -1).reduce("max", [1], keep=False)
        return (last < 0).select(x, updates.op("gather", last.reshape(x.shape[0]), axis=0))
    if reduction == "mean":
        wide = f64 if x.dtype.is_float else i64
        total = x.to(wide) + matches.select(updates.to(wide), 0).reduce("sum", [1], keep=False)
        terms = matches.to(wide).reduce("sum", [1], keep=False) + 1
        mean = total / terms
        if wide is i64:  # Division truncates toward zero, and the mean is to round down.
            mean -= (mean * terms > total).to(i64)
        return mean.to(x.dtype)
    low, high = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
    kinds = {
        "add": ("sum", 0),
        "sub": ("sum", 0),
        "mul": ("prod", 1),
        "max": ("max", low),
        "min": ("min", high),
    }
    if reduction not in kinds:
        raise Error(f"the reduction '{reduction}' is not supported")
    kind, neutral = kinds[reduction]
    return x.op(reduction, matches.select(updates, neutral).reduce(kind, [1], keep=False))


@imports("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    x, rows = _flatten_nd_indices(node[0], node[1], 0)
    return _scatter(x, rows, node[2], node.get("reduction", "none")).reshape(*node[0].shape)


@imports("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> Tensor:
    x = node[0]
    rows = _flatten_element_indices(x, node[1], x.normalize_axis(node.get("axis", 0)))
    return _scatter(x.reshape(x.count), rows, node[2], node.get("reduction", "none")).reshape(
        *x.shape
    )


@imports("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, depth, values = node[0].to(i64), int(require_constant(node[1]).reshape(-1)[0]), node[2]
    axis = indices.normalize_axis(node.get("axis", -1), extra=1)
    indices = (indices < 0).select(indices + depth, indices) if node.opset >= 11 else indices
    spaced = indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    classes = node.builder.constant(arange(depth).reshape(depth, *[1] * (indices.rank - axis)), i64)
    off, on = (values.take(0, range(i, i + 1)).reshape() for i in (0, 1))
    return spaced.equals(classes).select(on, off)


@imports("Trilu")
def _trilu(node: Node) -> Tensor:
    x, k = node[0], node.optional(1) or 0
    diagonal = x.iota(x.rank - 1) - x.iota(x.rank - 2)
    return (diagonal >= k if node.get("upper", 1) else diagonal <= k).select(x, 0)


@imports("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    x, time = node[0], node.get("time_axis", 0)
    lengths = node[1].reshape(*(-1 if i == 1 - time else 1 for i in range(x.rank)))
    steps = x.iota(time)
    source = (steps < lengths).select(lengths - 1 - steps, steps).broadcast(x.shape)
    return x.reshape(x.count).op("gather", _flatten_element_indices(x, source, time), axis=0)


@imports("TopK")
def _top_k(node: Node) -> list[Tensor]:
    """Select by rank: an element's rank counts the better elements, and the equal earlier ones."""
    axis = node[0].normalize_axis(node.get("axis", -1))
    x, count = node[0].move_axis(axis, -1), int(np.reshape(node.get_list("k", 1) or 0, -1)[0])
    *outer, length = x.shape
    _check_comparisons(x.count * length)
    if not 0 <= count <= length:
        raise Error(f"it cannot take {count} of the {length} elements along its axis")
    key, order = x, x.iota(x.rank - 1)
    if x.dtype.is_float:
        # NaN ranks above infinity: it takes infinity's key, and the tie is broken that way.
        key = x.is_nan().select(math.inf, x)
        order = x.is_nan().select(order + (-length if node.get("largest", 1) else length), order)
    own, other = key.reshape(*outer, length, 1), key.reshape(*outer, 1, length)
    earlier = order.reshape(*order.shape[:-1], 1, length) < order.reshape(*order.shape, 1)
    is_better = other > own if node.get("largest", 1) else other < own
    before = is_better | (other.equals(own) & earlier)
    ranks = before.to(i64).reduce("sum", [-1]).reshape(*outer, 1, length)
    wanted = ranks.equals(node.builder.constant(arange(count)[:, None], i64))
    indices = wanted.select(wanted.iota(x.rank), 0).reduce("max", [-1], keep=False)
    values = x.reshape(x.count).op(
        "gather", _flatten_element_indices(x, indices, x.rank - 1), axis=0
    )
    return [values.move_axis(-1, axis), indices.move_axis(-1, axis)]
