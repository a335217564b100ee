"""These importers handle runs of elements whose bounds are data: embedding bags, segments and repeats."""

import math

from mixr.algebra import sizes
from mixr.dtypes import i64
from mixr.frontend.builder.index_tracing import trace_positions
from mixr.frontend.builder.indexing import accumulate, gather, scatter_along
from mixr.frontend.builder.tensors import Tensor, arange, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.support.errors import Error

BAG_MODES = "sum", "mean", "max"
IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
SCATTERS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


def _count_passed(bounds: Tensor, length: int) -> Tensor:
    """Return, for each position of a row of this length, how many of its bounds are at or before it."""
    axis, bounds = bounds.rank - 1, bounds.to(i64)
    marks = bounds.like(0).broadcast([*bounds.shape[:-1], length + 1])
    marks = scatter_along(marks, bounds, bounds.like(1).broadcast(bounds.shape), axis, "add")
    return accumulate(marks.take_run(axis, 0, length), "sum", axis)


def _reduce_runs(x: Tensor, runs: Tensor, count: int, kind: str, initial: Tensor) -> Tensor:
    """Reduce the elements that have each number from 1 to `count`, along the last axis of `runs`."""
    axis = runs.rank - 1
    totals = initial.broadcast([*x.shape[:axis], count + 2, *x.shape[axis + 1 :]])
    runs = runs.reshape(*runs.shape, *[1] * (x.rank - runs.rank))
    return scatter_along(totals, runs, x, axis, SCATTERS[kind]).take_run(axis, 1, count)


def _has_equal_bags(offsets: Tensor, count: int, total: int) -> bool:
    """Tell whether offsets are known to cut the indices evenly, as those of a matrix of indices do."""
    if total == 0 or not sizes.divides(count, total):
        return False
    if (data := offsets.evaluate().data) is not None:
        return not sizes.is_symbolic(total) and (data == arange(len(data)) * (total // count)).all()
    found = trace_positions(offsets.builder.value_of(offsets), offsets.builder.assumptions)
    return bool(found and found.first == 0 and found.steps[0] == total // count)


@imports("_embedding_bag _embedding_bag_forward_only")
def _embed_bags(node: Node) -> list[Tensor | None]:
    if any(map(node.uses_result, (1, 2, 3))):
        raise Error("its results for the backward pass are used")
    indices, offsets, kind = node["indices"], node["offsets"], BAG_MODES[node["mode"]]
    (count, width), total = node.shape, indices.count
    if indices.is_empty or 0 in node.shape:
        return [node.make(0).broadcast(node.shape)]
    rows = widen_to_f32(gather(node["weight"], indices, 0))
    if factors := node["per_sample_weights"]:
        rows *= factors.to(rows.dtype).reshape(total, 1)
    members = rows.like(1).broadcast([total, 1])
    if node["padding_idx"] >= 0:
        is_padding = indices.equals(node["padding_idx"]).reshape(total, 1)
        rows, members = is_padding.select(IDENTITIES[kind], rows), is_padding.select(0, members)
    if _has_equal_bags(offsets, count, total):
        size, how = total // count, kind.replace("mean", "sum")
        result = rows.reshape(count, size, width).reduce(how, [1], keep=False)
        members = members.reshape(count, size).reduce("sum", [1])
    else:
        runs = _count_passed(offsets, total)
        result = _reduce_runs(rows, runs, count, kind, rows.like(IDENTITIES[kind]))
        members = _reduce_runs(members, runs, count, "sum", rows.like(0))
    if kind == "mean":
        return [result / members.op("max", 1)]
    return [members.equals(0).select(0, result) if kind == "max" else result]


@imports("segment_reduce")
def _reduce_segments(node: Node) -> Tensor:
    x, kind = (
        widen_to_f32(node["data"]),
        node["reduce"].replace("amax", "max").replace("amin", "min"),
    )
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    axis = x.normalize_axis(node["axis"])
    if not (offsets := node["offsets"]):
        ends = accumulate(node["lengths"].to(i64), "sum", axis)
        offsets = ends.op("pad", 0, pads=[int(i == axis) for i in range(2 * ends.rank)])
    count, initial = node.shape[axis], node.make(node.get("initial", IDENTITIES[kind]), x.dtype)
    if x.is_empty:
        result = initial.broadcast(node.shape)
    else:
        result = _reduce_runs(x, _count_passed(offsets, x.shape[axis]), count, kind, initial)
    if kind != "mean":
        return result
    lengths = (offsets.take_run(axis, 1, count) - offsets.take_run(axis, 0, count)).to(x.dtype)
    lengths = lengths.reshape(*lengths.shape, *[1] * (x.rank - lengths.rank))
    return result / (lengths if node["initial"] is None else lengths.op("max", 1))


@imports("repeat_interleave.Tensor")
def _repeat_positions(node: Node) -> Tensor:
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    return _count_passed(accumulate(node["repeats"], "sum", 0), node.shape[0])
