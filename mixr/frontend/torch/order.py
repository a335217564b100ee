"""These importers handle what depends on the order of elements: sorts, searches and running extremes."""

import math
from collections.abc import Callable, Sequence

from mixr.algebra import sizes
from mixr.dtypes import i1, i32, i64
from mixr.frontend.builder.indexing import (
    accumulate,
    flatten_element_indices,
    scatter_along,
)
from mixr.frontend.builder.reductions import find_arg_extreme
from mixr.frontend.builder.selection import unravel
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.support.errors import Error

SPARE_DOUBLINGS = 3
"""The steps for a symbolic length serve this many more doublings than its typical value needs."""


def _count_doublings(x: Tensor, length: int) -> int:
    """Return how often 1 has to be doubled to reach a length."""
    if not sizes.is_symbolic(length):
        return max(length - 1, 0).bit_length()
    count = x.builder.assumptions.estimate(length).bit_length() + SPARE_DOUBLINGS
    x.builder.assumptions.assume(2**count - length)
    return count


def _take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return x.reshape(x.count).op("gather", flatten_element_indices(x, positions, axis), axis=0)


def _sort(x: Tensor, axis: int, count: int, is_falling: bool = False) -> list[Tensor]:
    """Return the first elements in order, and their positions. A NaN is the greatest."""
    settings = {"axis": axis, "k": sizes.as_length(count), "largest": int(is_falling)}
    return [x.op("topk", **settings), x.op("topk_indices", dtype=i64, **settings)]


def _make_empty_pair(node: Node) -> list[Tensor]:
    return [node.builder.make_empty(node.shape, dtype) for dtype in (node.dtype, i64)]


@imports("topk sort sort.stable")
def _select_extremes(node: Node) -> list[Tensor]:
    x, axis = node.get_axis()
    count, is_falling = node.get("k", x.shape[axis]), node.get("largest", node.get("descending"))
    if 0 in node.shape:
        return _make_empty_pair(node)
    return [*map(node.fit, _sort(x, axis, count, is_falling))]


@imports("kthvalue")
def _select_by_rank(node: Node) -> list[Tensor]:
    (x, axis), rank = node.get_axis(), node["k"]
    if 0 in node.shape:
        return _make_empty_pair(node)
    return [node.fit(each.take_run(axis, rank - 1, 1)) for each in _sort(x, axis, rank)]


@imports("median median.dim nanmedian nanmedian.dim")
def _find_median(node: Node) -> Tensor | list[Tensor]:
    has_axis = "dim" in node.arguments
    x, axis = node.get_axis() if has_axis else (node[0].reshape(node[0].count), 0)
    if x.is_empty:
        return _make_empty_pair(node) if has_axis else node.make(math.nan)
    missing = x.is_nan().broadcast(x.shape).to(i64).reduce("sum", [axis])
    numbers = missing.like(x.shape[axis]) - missing
    rank = (numbers - 1).op("max", 0) / 2
    if node.name == "median":  # The first NaN comes right after the numbers.
        rank = (missing > 0).select(numbers, rank)
    results = [node.fit(_take_along(each, rank, axis)) for each in _sort(x, axis, x.shape[axis])]
    return results if has_axis else results[0]


@imports("mode")
def _find_mode(node: Node) -> list[Tensor]:
    """Of the most frequent values, PyTorch gives the least, and its last position."""
    x, axis = node.get_axis()
    if 0 in node.shape:
        return _make_empty_pair(node)
    values, positions = _sort(x, axis, x.shape[axis])
    before = (x.iota(axis) - 1).op("max", 0).reshape(x.shape[axis])
    runs = accumulate((~values.equals(values.op("gather", before, axis=axis))).to(i64), "sum", axis)
    runs -= runs.take_run(axis, 0, 1)  # A first NaN differs from itself.
    zeros, ones = (runs.like(n).broadcast(x.shape) for n in (0, 1))
    longest = find_arg_extreme(scatter_along(zeros, runs, ones, axis, "add"), "max", axis)
    last = (runs <= longest).to(i64).reduce("sum", [axis]) - 1
    return [node.fit(_take_along(each, last, axis)) for each in (values, positions)]


@imports("searchsorted.Tensor searchsorted.Scalar bucketize.Tensor bucketize.Scalar")
def _search(node: Node) -> Tensor:
    """Find each position by bisection, with the probes of eager, which show if the rows are not sorted."""
    name = "boundaries" if node.name == "bucketize" else "sorted_sequence"
    dtype = node.find_common_type(name, "self")
    rows, x = node.make(node[name], dtype), node.make(node["self"], dtype)
    if rows.is_empty or x.is_empty:
        return node.make(0).broadcast(node.shape)
    if sorter := node.get("sorter"):
        rows = _take_along(rows, sorter, rows.rank - 1)
    length, is_right = rows.shape[-1], node["right"] or node.get("side") == "right"
    firsts = node.builder.iota([rows.count // length], 0, i64) * length
    low = first = firsts.reshape(*rows.shape[:-1], *[1] * (rows.rank > 1)).broadcast(x.shape)
    high = low + length
    for _ in range(_count_doublings(x, length + 1)):
        middle = (low + high).op("shift_right", 1)
        probe = rows.reshape(rows.count).op("gather", middle, axis=0)
        is_before = (probe > x if is_right else probe >= x) | low.equals(high)
        low, high = is_before.select(low, middle + 1), is_before.select(middle, high)
    return low - first


def _scan_by_doubling(
    states: Sequence[Tensor],
    axis: int,
    combine: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """Scan with any associative function of an earlier and a later state, as Hillis and Steele do."""
    at = (x := states[0]).iota(axis)
    for distance in (2**i for i in range(_count_doublings(x, x.shape[axis]))):
        sources = (at - distance).op("max", 0).reshape(x.shape[axis])
        merged = combine([each.op("gather", sources, axis=axis) for each in states], states)
        states = [(at < distance).select(old, new) for old, new in zip(states, merged)]
    return states


@imports("cummax cummin")
def _accumulate_extremes(node: Node) -> list[Tensor]:
    x, axis = node.get_axis()
    if x.is_empty:
        return _make_empty_pair(node)

    def choose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        a, b = earlier[0], later[0]
        is_later = (b >= a if node.name == "cummax" else b <= a) | b.is_nan()
        return [is_later.select(new, old) for old, new in zip(earlier, later)]

    return [*map(node.fit, _scan_by_doubling([x, x.iota(axis).broadcast(x.shape)], axis, choose))]


@imports("logcumsumexp _logcumsumexp")
def _accumulate_logarithms(node: Node) -> Tensor:
    x, axis = node.get_axis()
    if x.is_empty:
        return x

    def add(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        (a,), (b,) = earlier, later
        gap = a.equals(b).select(0, a - b).op("abs")  # Equal infinities have no difference.
        return [a.op("max", b) + gap.op("neg").op("exp").op("log1p")]

    return node.fit(_scan_by_doubling([widen_to_f32(x)], axis, add)[0])


@imports("histc")
def _count_in_bins(node: Node) -> Tensor:
    x, bins = node[0].reshape(node[0].count), node["bins"]
    if not x.dtype.is_float:
        raise Error("a histogram of integers is not supported")
    if x.is_empty:
        return node.make(0).broadcast([bins])
    if isinstance(node["min"], Tensor) or isinstance(node["max"], Tensor):
        raise Error("the range of its bins varies")
    low, high = node.make(node["min"]), node.make(node["max"])
    if node["min"] == node["max"]:
        low, high = x.reduce("min", [0]), x.reduce("max", [0])
        margin = low.equals(high).to(x.dtype)
        low, high = low - margin, high + margin
    at = ((x - low) * bins / (high - low)).to(i64).op("min", bins - 1).op("max", 0)
    counted = ((x >= low) & (x <= high)).to(i32)
    return scatter_along(counted.like(0).broadcast([bins]), at, counted, 0, "add")


@imports("nonzero_static")
def _list_nonzero(node: Node) -> Tensor:
    x, count, fill = node[0], node["size"], node.make(node["fill_value"])
    if x.is_empty or 0 in node.shape:
        return fill.broadcast(node.shape)
    mask = x.to(i1).reshape(x.count)
    ranks = accumulate(mask.to(i64), "sum", 0, exclusive=1)
    table = ranks.like(-1).broadcast([count + 1])  # The last slot takes all that is left out.
    slots = mask.select(ranks.op("min", count), count)
    positions = scatter_along(table, slots, mask.iota(0), 0, "none").take_run(0, 0, count)
    return (positions < 0).reshape(count, 1).select(fill, unravel(positions, x.shape, 1))
