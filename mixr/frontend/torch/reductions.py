"""These importers handle reductions, softmax and running sums."""

import math

from mixr.dtypes import f64, i1, i64
from mixr.frontend.builder.indexing import accumulate
from mixr.frontend.builder.reductions import find_arg_extreme, log_softmax, log_sum_exp
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports

KINDS = {"amax": "max", "amin": "min", "any": "max", "all": "min"}


def _read_axes(node: Node) -> list[int]:
    """Return the axes that a node reduces. None stands for all, and mostly so does an empty list."""
    x, given = node[0], node.get("dim", node.get("dims"))
    given = [given] if isinstance(given, int) else given
    is_literal = node.name in ("any", "all") or "dims" in node.arguments
    if given is None or not x.rank or not (given or is_literal):
        return list(range(x.rank))
    return [x.normalize_axis(axis) for axis in given]


@imports("sum sum.dim_IntList mean mean.dim prod prod.dim_int amax amin max min")
@imports("any any.dim any.dims all all.dim all.dims prims::sum prims::prod prims::amax prims::amin")
def _reduce(node: Node) -> Tensor:
    is_logical = node.name in ("any", "all")
    x, kind = node.make(node[0], i1 if is_logical else None), KINDS.get(node.name, node.name)
    if x.dtype is i1:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    result = x.reduce(kind, _read_axes(node))
    # Booleans are bytes, and the minimum of no bytes is 255.
    return node.fit(result & 1 if x.dtype is i1 else result)


@imports("logsumexp")
def _log_sum_exp(node: Node) -> Tensor:
    return node.fit(log_sum_exp(node.make(node[0]), _read_axes(node)))


@imports("var.correction var_mean.correction std.correction std_mean.correction prims::var")
def _find_variance(node: Node) -> Tensor | list[Tensor]:
    x, axes = widen_to_f32(node[0]), _read_axes(node)
    mean = x.reduce("mean", axes)
    count = node.make(math.prod(x.shape[axis] for axis in axes), x.dtype)
    freedom = (count - node.make(node.get("correction", 1), x.dtype)).op("max", 0)
    variance = ((x - mean) * (x - mean)).reduce("sum", axes) / freedom
    spread = node.fit(variance.op("sqrt") if node.name.startswith("std") else variance)
    return [spread, node.fit(mean)] if node.name.endswith("mean") else spread


@imports("_cdist_forward")
def _measure_distances(node: Node) -> Tensor:
    a, b = widen_to_f32(node[0]), widen_to_f32(node[1])
    rows, columns = (
        a.reshape(*a.shape[:-1], 1, a.shape[-1]),
        b.reshape(*b.shape[:-2], 1, *b.shape[-2:]),
    )
    return node.fit(_measure_norm(rows - columns, node["p"], [-1]))


@imports("_pdist_forward")
def _measure_pair_distances(node: Node) -> Tensor:
    x, (count,) = widen_to_f32(node[0]), node.shape
    if x.is_empty or count == 0:
        return node.make(0).broadcast([count])
    # The pairs are an upper triangle's. Counted from its end, row r begins at r * (r + 1) / 2.
    rest = node.make(count - 1, i64) - node.builder.iota([count], 0, i64)
    row = (((rest * 8 + 1).to(f64).op("sqrt") - 1) / 2).to(i64)
    last = node.make(x.shape[0] - 1, i64)
    pairs = last - 1 - row, last - (rest - row * (row + 1) / 2)
    a, b = (x.op("gather", each, axis=0) for each in pairs)
    return node.fit(_measure_norm(a - b, node["p"], [-1]))


def _measure_norm(x: Tensor, order: float, axes: list[int]) -> Tensor:
    """Return the vector norm of this order over some axes, which stay with length 1."""
    if order == 2:
        return (x * x).reduce("sum", axes).op("sqrt")
    if order == 0:
        return (~x.equals(0)).to(x.dtype).reduce("sum", axes)
    if abs(order) == math.inf:
        return x.op("abs").reduce("max" if order > 0 else "min", axes)
    if order == 1:
        return x.op("abs").reduce("sum", axes)
    return x.op("abs").op("pow", order).reduce("sum", axes).op("pow", 1 / order)


@imports("linalg_vector_norm")
def _vector_norm(node: Node) -> Tensor:
    return node.fit(_measure_norm(widen_to_f32(node.make(node[0])), node["ord"], _read_axes(node)))


@imports("argmax argmin")
def _find_extreme(node: Node) -> Tensor:
    x, axis = (node[0].reshape(node[0].count), 0) if node["dim"] is None else node.get_axis()
    return node.fit(find_arg_extreme(x, node.name[3:], axis))


@imports("max.dim min.dim")
def _take_extreme(node: Node) -> list[Tensor | None]:
    x, axis = node.get_axis()
    positions = node.fit(find_arg_extreme(x, node.name, axis)) if node.uses_result(1) else None
    return [node.fit(x.reduce(node.name, [axis])), positions]


@imports("_softmax _log_softmax _safe_softmax")
def _softmax(node: Node) -> Tensor:
    x, axis = node.get_axis()
    if (x := node.make(x)).is_empty:
        return x
    if node.name == "_softmax":
        y = x.op("softmax", axis=axis)
    elif node.name == "_log_softmax":
        maximum = widen_to_f32(x).reduce("max", [axis])
        y = maximum.equals(math.inf).select(math.nan, log_softmax(x, axis))
    else:
        maximum = (x := widen_to_f32(x)).reduce("max", [axis])
        powers = (x - maximum).op("exp")
        y = maximum.equals(-math.inf).select(0, powers / powers.reduce("sum", [axis]))
    return y if node[0].rank else y.reshape()


@imports("cumsum cumprod")
def _accumulate(node: Node) -> Tensor:
    x, axis = node.get_axis()
    y = accumulate(node.make(x).to(i64 if node.dtype is i1 else node.dtype), node.name[3:], axis)
    return y if node[0].rank else y.reshape()
