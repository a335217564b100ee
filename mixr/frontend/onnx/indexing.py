"""These importers handle gathers, scatters, TopK and scans. A negative index counts from the end."""

import math

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dtypes import i64
from mixr.frontend.builder.indexing import (
    accumulate,
    assign_slice,
    find_even_positions,
    flatten_element_indices,
    gather,
    normalize_indices,
    scatter_along,
    scatter_elements,
    take,
)
from mixr.frontend.builder.lengths import match_shapes
from mixr.frontend.builder.tensors import Tensor, arange
from mixr.frontend.onnx.nodes import Node, imports, require_constant, require_sizes
from mixr.support.errors import Error


@imports("Gather")
def _gather(node: Node) -> Tensor:
    return gather(node[0], node[1], node[0].normalize_axis(node.get("axis", 0)))


def _flatten_nd_indices(x: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Return `x` with its indexed axes merged into one, and the row that each index tuple names."""
    if not indices.rank or batch + indices.shape[-1] > x.rank:
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    indexed_rank = batch + indices.shape[-1]
    match_shapes(indices.shape[:batch], x.shape[:batch])
    rows = x.builder.constant(0, i64)
    for axis, stride in enumerate(packed_strides(x.shape[:indexed_rank])):
        if axis < batch:
            coordinate = indices.iota(axis)
        else:
            component = indices.take(indices.rank - 1, range(axis - batch, axis - batch + 1))
            coordinate = normalize_indices(component, x.shape[axis])
        rows += coordinate * stride
    rows = rows.broadcast((*indices.shape[:-1], 1)).reshape(*indices.shape[:-1])
    return x.reshape(math.prod(x.shape[:indexed_rank]), *x.shape[indexed_rank:]), rows


@imports("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x = node[0]
    flat = x.reshape(x.count)
    offsets = flatten_element_indices(x, node[1], x.normalize_axis(node.get("axis", 0)))
    return take(flat, offsets, 0)


@imports("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, rows = _flatten_nd_indices(node[0], node[1], node.get("batch_dims", 0))
    return take(x, rows, 0)


def _find_box(x: Tensor, indices: Tensor) -> tuple[list[int], list[int]] | None:
    """Return the starts and the lengths of the box that ScatterND's indices run through in order."""
    starts, lengths = list[int](), list[int]()
    axes = [axis for axis, n in enumerate(indices.shape[:-1]) if n != 1]
    for i, length in enumerate(x.shape[: indices.shape[-1]]):
        if not (found := find_even_positions(indices.take_run(indices.rank - 1, i, 1), length)):
            return None
        moving = [(axis, step) for axis, step in enumerate(found.steps) if step != 0]
        if moving and (not axes or moving != [(axes.pop(0), 1)]):
            return None
        starts.append(found.first)
        lengths.append(indices.shape[moving[0][0]] if moving else 1)
    return None if axes else (starts, lengths)


@imports("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    x, rows = _flatten_nd_indices(node[0], node[1], 0)
    if not match_shapes(node[2].shape, needed := (*rows.shape, *x.shape[1:])):
        raise Error(f"its updates have shape {node[2].shape}, but its indices need {needed}")
    updates = node[2].reshape(rows.count, *x.shape[1:])
    rows, reduction = rows.reshape(rows.count, *[1] * (x.rank - 1)), node.get("reduction", "none")
    if reduction == "none" and rows.data is None and x.builder.has_symbols:
        if box := _find_box(node[0], node[1]):
            return assign_slice(node[0], box[0], updates.reshape(*box[1], *x.shape[1:]))
    elif reduction == "none" and not updates.is_empty and rows.data is not None:
        first = int(rows.data.flat[0])
        if (rows.data.reshape(-1) == first + arange(rows.count)).all():
            return assign_slice(x, [first], updates).reshape(*node[0].shape)
    return scatter_along(x, rows, updates, 0, reduction).reshape(*node[0].shape)


@imports("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> Tensor:
    x, indices, updates = node[0], node[1], node[2]
    axis, reduction = x.normalize_axis(node.get("axis", 0)), node.get("reduction", "none")
    return scatter_elements(x, indices, updates, axis, reduction)


@imports("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, updates = node[0], node[1]
    if (axis := cache.normalize_axis(node.get("axis", -2))) == 0:
        raise Error("its axis is that of the batch")
    node.get_shaped(1, "update", *cache.shape[:axis], None, *cache.shape[axis + 1 :])
    is_circular = node.choose("mode", "linear", "circular") == "circular"
    if not node.optional(2):
        return assign_slice(cache, [0] * (axis + 1), updates)
    starts = node.get_shaped(2, "write indices", cache.shape[0]).to(i64)
    positions = starts.reshape(starts.count, *[1] * (cache.rank - 1)) + updates.iota(axis)
    positions = positions.op("fmod", cache.shape[axis]) if is_circular else positions
    return scatter_along(cache, positions, updates, axis, "none")


@imports("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, depth, values = node[0].to(i64), require_sizes(node[1].to(i64))[0], node[2]
    axis = indices.normalize_axis(node.get("axis", -1), extra=1)
    indices = (indices < 0).select(indices + depth, indices) if node.opset >= 11 else indices
    spaced = indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    shape = depth, *[1] * (indices.rank - axis)
    if sizes.is_symbolic(depth):
        classes = node.builder.iota(shape, 0, i64)
    else:
        classes = node.builder.constant(arange(depth).reshape(shape), i64)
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
    return x.reshape(x.count).op("gather", flatten_element_indices(x, source, time), axis=0)


@imports("TopK")
def _top_k(node: Node) -> list[Tensor]:
    x, count = node[0], np.array(node.get_sizes("k", 1) or 0, object).flat[0]
    axis = x.normalize_axis(node.get("axis", -1))
    if sizes.is_below(count, 0) or sizes.is_below(x.shape[axis], count):
        raise Error(f"it cannot take {count} of the {x.shape[axis]} elements along its axis")
    settings = {"axis": axis, "k": sizes.as_length(count), "largest": int(node.get("largest", 1))}
    return [x.op("topk", **settings), x.op("topk_indices", dtype=i64, **settings)]


@imports("CumSum", "CumProd")
def _cumulative(node: Node) -> Tensor:
    x = node[0]
    axis = x.normalize_axis(int(require_constant(node[1]).reshape(-1)[0]))
    kind = "sum" if node.op_type == "CumSum" else "prod"
    return accumulate(
        x, kind, axis, **{name: 1 for name in ("exclusive", "reverse") if node.get(name)}
    )
