"""These importers handle gathers, scatters, TopK and scans. A negative index counts from the end."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dtypes import f64, i1, i64
from mixr.frontend.builder.index_tracing import EvenPositions, trace_positions
from mixr.frontend.builder.lengths import match_shapes
from mixr.frontend.builder.positions import LARGEST
from mixr.frontend.builder.selection import scatter
from mixr.frontend.builder.tensors import Tensor, arange, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports, require_constant, require_sizes
from mixr.support.errors import Error


def _check_indices(indices: Tensor, length: int) -> None:
    """Refuse constant indices that are out of range."""
    data = indices.evaluate().data
    if data is None or not data.size:
        return
    if sizes.is_symbolic(length):
        indices.builder.assumptions.assume(length + int(data.min()), length - 1 - int(data.max()))
    elif ((data < -length) | (data >= length)).any():
        raise Error(f"it has an index that is out of range for the length {length}")


def _find_even_positions(indices: Tensor, length: int) -> EvenPositions | None:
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


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if found := _find_even_positions(indices, x.shape[axis]):
        return x.take_traced(axis, found.first, found.steps, indices.shape)
    return x.op("gather", indices, axis=axis)


def _normalize_indices(indices: Tensor, length: int) -> Tensor:
    """Count negative indices from the end, and clamp all of them to the axis.

    Once flattened, an index that is out of range would name an element of another row.
    """
    indices = indices.to(i64)
    _check_indices(indices, length)
    if found := _find_even_positions(indices, length):
        moving = [(axis, step) for axis, step in enumerate(found.steps) if step != 0]
        terms = (indices.iota(axis) * step for axis, step in moving)
        return sum(terms, indices.like(found.first)).broadcast(indices.shape)
    return (indices < 0).select(indices + length, indices).op("max", 0).op("min", length - 1)


@imports("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node[0], node[1].evaluate()
    axis = x.normalize_axis(node.get("axis", 0))
    if indices.data is None or sizes.is_symbolic(x.shape[axis]):
        if indices.data is not None:
            _check_indices(indices, x.shape[axis])
        return _take(x, indices, axis)
    positions = require_constant(_normalize_indices(indices, x.shape[axis]))
    if positions.ndim:
        return x.take(axis, positions)
    sliced = x.take(axis, range(int(positions), int(positions) + 1))
    return sliced.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def _fit_corner(x: Tensor, indices: Tensor, axis: int) -> None:
    """Assume that the indices are no longer than the data along the other axes, where that may vary."""
    spare = (n - m for i, (n, m) in enumerate(zip(x.shape, indices.shape)) if i != axis)
    x.builder.assumptions.assume(*filter(sizes.is_symbolic, spare))


def _flatten_element_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return the row-major offset in `x` that each index of Gather- or ScatterElements names."""
    if indices.rank != x.rank:
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    _fit_corner(x, indices, axis)
    offsets = _normalize_indices(indices, x.shape[axis]) * packed_strides(x.shape)[axis]
    for other, stride in enumerate(packed_strides(x.shape)):
        if other != axis:
            offsets += indices.iota(other) * stride
    return offsets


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
            coordinate = _normalize_indices(component, x.shape[axis])
        rows += coordinate * stride
    rows = rows.broadcast((*indices.shape[:-1], 1)).reshape(*indices.shape[:-1])
    return x.reshape(math.prod(x.shape[:indexed_rank]), *x.shape[indexed_rank:]), rows


@imports("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x = node[0]
    flat = x.reshape(x.count)
    offsets = _flatten_element_indices(x, node[1], x.normalize_axis(node.get("axis", 0)))
    return _take(flat, offsets, 0)


@imports("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, rows = _flatten_nd_indices(node[0], node[1], node.get("batch_dims", 0))
    return _take(x, rows, 0)


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """Scatter along an axis, with the operands of `migraphx.scatter_none` and the like."""
    if reduction not in ("none", "add", "sub", "mul", "max", "min", "mean"):
        raise Error(f"the reduction '{reduction}' is not supported")
    if updates.is_empty:
        return x
    if x.dtype is i1:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction == "sub":
        return _scatter(x, indices, updates.op("neg"), axis, "add")
    if reduction != "mean":
        return scatter(x, indices, updates, axis, reduction)
    wide = f64 if x.dtype.is_float else i64
    total = _scatter(x.to(wide), indices, updates.to(wide), axis, "add")
    one = total.like(1)
    terms = _scatter(one.broadcast(x.shape), indices, one.broadcast(updates.shape), axis, "add")
    mean = total / terms
    if wide is i64:  # Division truncates toward zero, and the mean is to round down.
        mean -= (mean * terms > total).to(i64)
    return mean.to(x.dtype)


def _assign_slice(x: Tensor, starts: Sequence[int], updates: Tensor) -> Tensor:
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


def _find_box(x: Tensor, indices: Tensor) -> tuple[list[int], list[int]] | None:
    """Return the starts and the lengths of the box that ScatterND's indices run through in order."""
    starts, lengths = list[int](), list[int]()
    axes = [axis for axis, n in enumerate(indices.shape[:-1]) if n != 1]
    for i, length in enumerate(x.shape[: indices.shape[-1]]):
        if not (found := _find_even_positions(indices.take_run(indices.rank - 1, i, 1), length)):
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
            return _assign_slice(node[0], box[0], updates.reshape(*box[1], *x.shape[1:]))
    elif reduction == "none" and not updates.is_empty and rows.data is not None:
        first = int(rows.data.flat[0])
        if (rows.data.reshape(-1) == first + arange(rows.count)).all():
            return _assign_slice(x, [first], updates).reshape(*node[0].shape)
    return _scatter(x, rows, updates, 0, reduction).reshape(*node[0].shape)


@imports("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> Tensor:
    x, indices, updates = node[0], node[1], node[2]
    axis, reduction = x.normalize_axis(node.get("axis", 0)), node.get("reduction", "none")
    others = [i for i in range(min(x.rank, indices.rank)) if i != axis]
    if indices.rank != x.rank or any(sizes.is_below(x.shape[i], indices.shape[i]) for i in others):
        raise Error(f"its indices have shape {indices.shape}, but its data has shape {x.shape}")
    if not match_shapes(indices.shape, updates.shape):
        raise Error(f"its indices have shape {indices.shape}, but its updates {updates.shape}")
    _fit_corner(x, indices, axis)
    if all(indices.shape[i] == x.shape[i] for i in others):
        _check_indices(indices, x.shape[axis])
        return _scatter(x, indices, updates, axis, reduction)
    # The updates cover only a corner of the data.
    offsets = _flatten_element_indices(x, indices, axis).reshape(indices.count)
    flat = _scatter(x.reshape(x.count), offsets, updates.reshape(updates.count), 0, reduction)
    return flat.reshape(*x.shape)


@imports("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, updates = node[0], node[1]
    if (axis := cache.normalize_axis(node.get("axis", -2))) == 0:
        raise Error("its axis is that of the batch")
    node.get_shaped(1, "update", *cache.shape[:axis], None, *cache.shape[axis + 1 :])
    is_circular = node.choose("mode", "linear", "circular") == "circular"
    if not node.optional(2):
        return _assign_slice(cache, [0] * (axis + 1), updates)
    starts = node.get_shaped(2, "write indices", cache.shape[0]).to(i64)
    positions = starts.reshape(starts.count, *[1] * (cache.rank - 1)) + updates.iota(axis)
    positions = positions.op("fmod", cache.shape[axis]) if is_circular else positions
    return _scatter(cache, positions, updates, axis, "none")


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
    return x.reshape(x.count).op("gather", _flatten_element_indices(x, source, time), axis=0)


@imports("TopK")
def _top_k(node: Node) -> list[Tensor]:
    x, count = node[0], np.array(node.get_sizes("k", 1) or 0, object).flat[0]
    axis = x.normalize_axis(node.get("axis", -1))
    if sizes.is_below(count, 0) or sizes.is_below(x.shape[axis], count):
        raise Error(f"it cannot take {count} of the {x.shape[axis]} elements along its axis")
    settings = {"axis": axis, "k": sizes.as_length(count), "largest": int(node.get("largest", 1))}
    return [x.op("topk", **settings), x.op("topk_indices", dtype=i64, **settings)]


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


@imports("CumSum", "CumProd")
def _cumulative(node: Node) -> Tensor:
    x = node[0]
    axis = x.normalize_axis(int(require_constant(node[1]).reshape(-1)[0]))
    kind = "prefix_scan_sum" if node.op_type == "CumSum" else "prefix_scan_prod"
    flags = {name: 1 for name in ("exclusive", "reverse") if node.get(name)}
    if kind == "prefix_scan_sum" and (term := _find_repeated_term(x, axis)) is not None:
        counts = x.iota(axis) + int("exclusive" not in flags)
        if "reverse" in flags:
            counts = counts.like(x.shape[axis] - int("exclusive" in flags)) - x.iota(axis)
        return (counts if term else counts.like(0)).to(x.dtype).broadcast(x.shape)
    return widen_to_f32(x).op(kind, axis=axis, **flags).to(x.dtype)
