"""These importers handle gathers and scatters. An index that is out of range is clamped."""

import math
from collections.abc import Callable, Sequence

from mixr.algebra.index import packed_strides
from mixr.dtypes import i1, i64
from mixr.frontend.builder.indexing import (
    accumulate,
    flatten_element_indices,
    gather,
    normalize_indices,
    scatter_along,
    scatter_elements,
    take,
)
from mixr.frontend.builder.lengths import broadcast_shapes
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.support.errors import Error

Scatter = Callable[[Tensor, Tensor, str], Tensor]
"""This applies updates to a tensor, at indices that it knows, with a reduction."""
REDUCTIONS = {
    "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min",
}  # fmt: skip


def _gather_or_empty(node: Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if x.is_empty or indices.is_empty:
        lengths = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
        return node.make(0).broadcast(lengths)
    return gather(x, indices, axis)


def _as_vector(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape(1)


imports("embedding")(lambda node: _gather_or_empty(node, node["weight"], node["indices"], 0))
imports("take")(lambda node: _gather_or_empty(node, node[0].reshape(node[0].count), node[1], 0))


@imports("index_select")
def _select_rows(node: Node) -> Tensor:
    x, axis = node.get_axis()
    return node.fit(_gather_or_empty(node, x, _as_vector(node["index"]), axis))


@imports("gather")
def _gather_elements(node: Node) -> Tensor:
    (x, axis), indices = node.get_axis(), _as_vector(node["index"])
    if indices.is_empty:
        return node.builder.make_empty(node.shape, x.dtype)
    return node.fit(take(x.reshape(x.count), flatten_element_indices(x, indices, axis), 0))


class _Selection:
    """This is NumPy's advanced indexing, as one index along one axis of a view of the tensor."""

    def __init__(self, x: Tensor, given: Sequence[Tensor | None]):
        indices = {axis: each for axis, each in enumerate(given) if each}
        if any(each.dtype.bits <= 8 for each in indices.values()):
            raise Error("the count of what a mask selects depends on data")
        first, others = min(indices), [axis for axis in range(x.rank) if axis not in indices]
        self.axis = first if len(indices) == max(indices) - first + 1 else 0
        self.order = [*others[: self.axis], *indices, *others[self.axis :]]
        lengths = [x.shape[axis] for axis in indices]
        self.moved = x.transpose(*self.order)
        self.before, self.after = (
            self.moved.shape[: self.axis],
            self.moved.shape[self.axis + len(indices) :],
        )
        self.view = self.moved.reshape(*self.before, math.prod(lengths), *self.after)
        shape = broadcast_shapes(*(each.shape for each in indices.values()))
        if len(indices) == 1 or 0 in (*shape, *lengths):
            self.index = indices[first].broadcast(shape)
        else:
            parts = zip(indices.values(), lengths, packed_strides(lengths))
            terms = [normalize_indices(each, n) * stride for each, n, stride in parts]
            self.index = sum(terms[1:], terms[0])

    def scatter(self, values: Tensor, reduction: str) -> Tensor:
        count, shape = self.index.count, (*self.before, *self.index.shape, *self.after)
        values = values.reshape(*values.shape[max(values.rank - len(shape), 0) :])
        updates = values.broadcast(shape).reshape(*self.before, count, *self.after)
        index = self.index.reshape(*[1] * self.axis, count, *[1] * len(self.after))
        result = scatter_along(self.view, index, updates, self.axis, reduction)
        inverse = map(self.order.index, range(len(self.order)))
        return result.reshape(*self.moved.shape).transpose(*inverse)


@imports("index.Tensor _unsafe_index.Tensor")
def _index(node: Node) -> Tensor:
    selection = _Selection(node[0], node["indices"])
    return _gather_or_empty(node, selection.view, selection.index, selection.axis)


def _count_earlier(mask: Tensor) -> Tensor:
    """Return how many elements before each one are true, in row-major order."""
    return accumulate(mask.to(i64).reshape(mask.count), "sum", 0, exclusive=1).reshape(*mask.shape)


@imports("index_put _unsafe_index_put")
def _put(node: Node) -> Tensor:
    x, values, adds = node[0], node.make(node["values"]), node["accumulate"]
    *skipped, mask = node["indices"]
    if not mask or mask.dtype.bits > 8 or any(skipped):
        return _Selection(x, node["indices"]).scatter(values, "add" if adds else "none")
    rest = x.rank - len(skipped) - mask.rank
    if x.is_empty or values.is_empty:
        return x
    lengths = (*[1] * (x.rank + 1), *values.shape)[-(len(skipped) + 1 + rest) :]
    values = values.reshape(*lengths)
    if lengths[len(skipped)] == 1:
        values = values.reshape(
            *lengths[: len(skipped)], *[1] * mask.rank, *lengths[len(skipped) + 1 :]
        )
    else:
        values = values.op("gather", _count_earlier(mask.to(i1)), axis=len(skipped))
    if adds:
        values = x | values if x.dtype is i1 else x + values
    return mask.to(i1).reshape(*mask.shape, *[1] * rest).select(values, x)


def _scatter_with(
    node: Node, x: Tensor, scatter: Scatter, updates: Tensor, reduce: str | None
) -> Tensor:
    """Apply a scatter with one of PyTorch's reductions, which may leave out the old elements."""
    if updates.is_empty:
        return node[0]
    if reduce is None:
        return node.fit(scatter(x, updates, "none"))
    kind, includes_old = REDUCTIONS[reduce], node.get("include_self", True)
    if not includes_old:
        low, high = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
        identity = {"add": 0, "mul": 1, "max": low, "min": high}[kind]
        x = scatter(x, updates.like(identity).broadcast(updates.shape), "none")
    if reduce != "mean":
        return node.fit(scatter(x, updates, kind))
    total = scatter(widen_to_f32(x), widen_to_f32(updates), kind)
    one = total.like(1)
    counts = scatter(
        one.like(int(includes_old)).broadcast(x.shape), one.broadcast(updates.shape), "add"
    )
    mean = total / (counts := counts.op("max", 1))
    return node.fit(mean if x.dtype.is_float else mean - (mean * counts > total).to(mean.dtype))


@imports(
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two"
)
def _scatter_elements(node: Node) -> Tensor:
    (x, axis), indices = node.get_axis(), _as_vector(node["index"])
    if indices.is_empty:
        return node[0]
    updates = node.make(node[3])
    if "src" in node.arguments and updates.rank:
        for other, length in enumerate(indices.shape):
            updates = updates.take_run(other, 0, length)

    def scatter(into: Tensor, values: Tensor, kind: str) -> Tensor:
        return scatter_elements(into, indices, values, axis, kind)

    reduce = "add" if node.name == "scatter_add" else node.get("reduce")
    return _scatter_with(node, x, scatter, updates.broadcast(indices.shape), reduce)


@imports("index_copy index_add index_reduce index_fill.int_Scalar index_fill.int_Tensor")
def _scatter_rows(node: Node) -> Tensor:
    (x, axis), count = node.get_axis(), node["index"].count
    indices = node["index"].reshape(*(count if i == axis else 1 for i in range(x.rank)))
    updates = node.make(node[3]).broadcast([*x.shape[:axis], count, *x.shape[axis + 1 :]])
    if (alpha := node.get("alpha", 1)) != 1:
        updates *= node.make(alpha)

    def scatter(into: Tensor, values: Tensor, kind: str) -> Tensor:
        return scatter_along(into, indices, values, axis, kind)

    reduce = "add" if node.name == "index_add" else node.get("reduce")
    return _scatter_with(node, x, scatter, updates, reduce)


@imports("masked_scatter")
def _fill_in_order(node: Node) -> Tensor:
    mask, source = node["mask"].broadcast(node.shape), node["source"]
    if mask.is_empty or source.is_empty:
        return node[0].broadcast(node.shape)
    taken = source.reshape(source.count).op("gather", _count_earlier(mask), axis=0)
    return mask.select(taken, node[0])


@imports("tril triu")
def _take_triangle(node: Node) -> Tensor:
    if (x := node[0]).is_empty:
        return x
    offsets = x.iota(x.rank - 1) - x.iota(x.rank - 2)
    return (offsets >= node[1] if node.name == "triu" else offsets <= node[1]).select(x, 0)
