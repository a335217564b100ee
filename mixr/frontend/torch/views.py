"""These importers handle the operators that only move elements: views, concats and pads."""

from collections.abc import Sequence
from itertools import accumulate

from mixr.algebra import sizes
from mixr.dtypes import i64
from mixr.frontend.builder.slices import pad_axis, slice_axis, tile
from mixr.frontend.builder.tensors import Tensor
from mixr.frontend.torch.nodes import Node, imports
from mixr.frontend.torch.symbols import find_dense_order
from mixr.frontend.torch.values import example_of
from mixr.support.errors import Error

PAD_MODES = {"constant": "constant", "reflection": "reflect", "replication": "edge"}

imports("alias clone detach lift_fresh lift_fresh_copy prims::view_of")(lambda node: node[0])
imports("view _unsafe_view _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims")(
    lambda node: node.fit(node[0])
)
imports("prims::split_dim prims::collapse_view prims::squeeze")(lambda node: node.fit(node[0]))
imports("expand")(lambda node: node[0].broadcast(node.shape))
imports("t")(lambda node: node[0].transpose(*reversed(range(node[0].rank))))
imports("permute prims::transpose")(
    lambda node: node[0].transpose(*map(node[0].normalize_axis, node[1]))
)


@imports("prims::broadcast_in_dim")
def _broadcast_axes(node: Node) -> Tensor:
    lengths = dict(zip(node[2], node[0].shape))
    return node[0].reshape(*(lengths.get(i, 1) for i in range(len(node[1])))).broadcast(node.shape)


@imports("transpose.int")
def _swap_axes(node: Node) -> Tensor:
    if not (x := node[0]).rank:
        return x
    a, b = x.normalize_axis(node[1]), x.normalize_axis(node[2])
    return x.transpose(*({a: b, b: a}.get(axis, axis) for axis in range(x.rank)))


def _find_start(x: Tensor, axis: int, start: int) -> int:
    """Count a position from the front. PyTorch has guarded the sign of a symbolic one."""
    return start if x.builder.assumptions.decide(start) else start + x.shape[axis]


def _locate_slice(node: Node, x: Tensor, axis: int, count: int) -> tuple[int, int]:
    """Return the first position and the step of a slice with so many elements."""
    start = 0 if count == 0 else _find_start(x, axis, node.get("start", 0))
    return x.builder.assumptions.maximum(start, 0), node.get("step", 1)


@imports("slice.Tensor")
def _slice(node: Node) -> Tensor:
    x, axis = node.get_axis()
    start, step = _locate_slice(node, x, axis, count := node.shape[axis])
    return x.take_run(axis, start, count, step)


@imports("select.int")
def _select(node: Node) -> Tensor:
    x, axis = node.get_axis()
    row = x.take_run(axis, _find_start(x, axis, node["index"]), 1)
    return row.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


@imports("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(node: Node) -> list[Tensor]:
    x, axis = node.get_axis()
    counts = [node.symbols.read_shape(part)[axis] for part in example_of(node.source)]
    return [x.take_run(axis, *run) for run in zip(accumulate(counts, initial=0), counts)]


@imports("unbind.int")
def _unbind(node: Node) -> list[Tensor]:
    x, axis = node.get_axis()
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [x.take_run(axis, i, 1).reshape(*shape) for i in range(len(example_of(node.source)))]


@imports("unfold")
def _slide_window(node: Node) -> Tensor:
    x, axis = node.get_axis("dimension")
    count = (x.shape[axis] - node["size"]) // node["step"] + 1
    windows = x.take_evenly(axis, 0, [node["step"], 1], [count, node["size"]])
    return node.fit(windows.move_axis(axis + 1, -1))


@imports("diagonal")
def _take_diagonal(node: Node) -> Tensor:
    x, offset = node[0], node["offset"]
    first, second = x.normalize_axis(node["dim1"]), x.normalize_axis(node["dim2"])
    others, width = [i for i in range(x.rank) if i not in (first, second)], x.shape[second]
    flat = x.transpose(*others, first, second).reshape(*node.shape[:-1], x.shape[first] * width)
    start = offset if offset >= 0 else -offset * width
    return flat.take_run(len(others), start, node.shape[-1], width + 1)


def _flatten_storage(node: Node, shape: Sequence[int]) -> tuple[Tensor, list[int], int]:
    """Return an operand as it lies in memory, its order of axes there, and where a strided view starts.

    The strides count in the operand's storage, which only a dense operand shows whole.
    """
    x, example = node[0], example_of(node.sources[next(iter(node.sources))])
    own = node.symbols.read_size(example.storage_offset())
    start = node.get("storage_offset", own) - own
    end = start + sum(step * (n - 1) for step, n in zip(node["stride"], shape))
    is_inside = not sizes.is_below(start, 0) and not sizes.is_at_most(x.count, end)
    if (order := find_dense_order(example)) is None or not is_inside:
        raise Error("it reaches memory that is not part of its operand")
    node.builder.assumptions.assume(start, x.count - 1 - end)
    return x.transpose(*order).reshape(x.count), order, start


@imports("as_strided prims::as_strided")
def _restride(node: Node) -> Tensor:
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    flat, _, start = _flatten_storage(node, node.shape)
    return node.fit(flat.take_traced(0, start, node["stride"] or [0], node.shape or [1]))


@imports("as_strided_scatter")
def _replace_strided(node: Node) -> Tensor:
    if (new := node.make(node["src"])).is_empty:
        return node[0]
    flat, order, start = _flatten_storage(node, new.shape)
    terms = (new.iota(axis) * step for axis, step in enumerate(node["stride"]))
    offsets = sum(terms, node.make(start, i64)).reshape(new.count)
    stored = flat.op("scatter_none", offsets, new.reshape(new.count), axis=0)
    lengths = (node.shape[axis] for axis in order)
    return stored.reshape(*lengths).transpose(*map(order.index, range(len(order))))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [x for x in parts if not x.is_empty] or parts[:1]
    return parts[0] if len(parts) == 1 else parts[0].builder.op("concat", *parts, axis=axis)


@imports("cat")
def _concat(node: Node) -> Tensor:
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    return concatenate([*map(node.make, node[0])], node["dim"] % len(node.shape))


def _replace_run(x: Tensor, axis: int, start: int, step: int, new: Tensor) -> Tensor:
    """Return `x` with evenly spaced positions of an axis replaced, in a form that works in place."""
    end, new = start + new.shape[axis], new.to(x.dtype)
    if new.is_empty:
        return x
    if step == 1 or new.shape[axis] == 1:
        before, after = x.take_run(axis, 0, start), x.take_run(axis, end, x.shape[axis] - end)
        return concatenate([before, new, after], axis)
    return x.op("scatter_none", new.iota(axis) * step + start, new, axis=axis)


@imports("slice_scatter")
def _replace_slice(node: Node) -> Tensor:
    (x, axis), new = node.get_axis(), node["src"]
    return _replace_run(x, axis, *_locate_slice(node, x, axis, new.shape[axis]), new)


@imports("select_scatter")
def _replace_row(node: Node) -> Tensor:
    x, axis = node.get_axis()
    row = node["src"].reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return _replace_run(x, axis, _find_start(x, axis, node["index"]), 1, row)


@imports("flip prims::rev")
def _reverse(node: Node) -> Tensor:
    x = node[0]
    for axis in map(x.normalize_axis, node[1] if x.rank and not x.is_empty else ()):
        x = x.take_run(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@imports("roll")
def _roll(node: Node) -> Tensor:
    x = node[0] if node["dims"] else node[0].reshape(node[0].count)
    for shift, dim in zip(node["shifts"], node["dims"] or [0]) if not x.is_empty else ():
        length = x.shape[axis := x.normalize_axis(dim)]
        if sizes.is_symbolic(length) and not sizes.is_symbolic(shift):
            cut = _find_start(x, axis, -shift)
            node.builder.assumptions.assume(cut, length - cut)
        else:
            cut = -shift % length
        x = concatenate([slice_axis(x, axis, cut, length), slice_axis(x, axis, 0, cut)], axis)
    return node.fit(x)


@imports("repeat")
def _repeat(node: Node) -> Tensor:
    x, repeats = node[0], node["repeats"]
    return tile(x.reshape(*[1] * (len(repeats) - x.rank), *x.shape), repeats)


@imports("constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d")
@imports("replication_pad1d replication_pad2d replication_pad3d")
def _pad(node: Node) -> Tensor:
    x, pads, mode = node[0], node[1], PAD_MODES[node.name.partition("_")[0]]
    fill = node.make(node.get("value", 0))
    if x.is_empty:
        return fill.broadcast(node.shape)
    for i, (low, high) in enumerate(zip(pads[::2], pads[1::2])):
        axis = x.rank - 1 - i
        if mode == "constant" or sizes.is_symbolic(low, high) or min(low, high) >= 0:
            x = pad_axis(x, axis, low, high, mode, fill)
        else:  # A border repeats the axis as it was before the cut.
            x = pad_axis(x, axis, max(low, 0), max(high, 0), mode, fill)
            x = pad_axis(x, axis, min(low, 0), min(high, 0), "constant", fill)
    return x
