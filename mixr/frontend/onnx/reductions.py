"""Reductions, scans, softmax and the norms. 16-bit floats are reduced in f32."""

import math
from collections.abc import Callable, Sequence

from mixr.dtypes import f32, f64, i64
from mixr.frontend.onnx.nodes import Node, imports, known
from mixr.frontend.onnx.tensors import Tensor, counting, table_of, widened
from mixr.support.errors import Error

Axes = Sequence[int]
SCAN_BLOCK = 256


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_float else x.to(f64)


def _log_sum(shifted: Tensor, axes: Axes) -> Tensor:
    """log(sum(exp(x))) where the greatest x is 0. Its 1 is kept apart, so that a tiny rest counts."""
    is_top = ~(shifted < 0)  # An infinite maximum is shifted to NaN.
    rest = is_top.select(0, shifted.op("exp")).reduce("sum", axes)
    return (rest + (is_top.to(shifted.dtype).reduce("sum", axes) - 1)).op("log1p")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    top = _real(x).reduce("max", axes)
    return (top.op("abs") < math.inf).select(top + _log_sum(_real(x) - top, axes), top)


REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": lambda x, axes: x.reduce("mean", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceProd": lambda x, axes: x.reduce("prod", axes),
    "ReduceL1": lambda x, axes: x.op("abs").reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (widened(x) * widened(x)).reduce("sum", axes),
    "ReduceL2": lambda x, axes: (_real(x) * _real(x)).reduce("sum", axes).op("sqrt"),
    "ReduceLogSum": lambda x, axes: _real(x).reduce("sum", axes).op("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@imports(*REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x, given = node[0], node.get_list("axes", 1)
    axes = [
        x.normalize_axis(axis)
        for axis in given or ([] if node.get("noop_with_empty_axes") else range(x.rank))
    ]
    result = REDUCTIONS[node.op_type](x, axes).to(x.dtype)
    result = result & 1 if x.dtype.bits == 1 else result  # The minimum of no bytes is 255.
    return (
        result
        if node.get("keepdims", 1)
        else result.reshape(*(n for i, n in enumerate(x.shape) if i not in axes))
    )


def _first_extreme(x: Tensor, kind: str, axis: int, last: bool = False) -> Tensor:
    found = x.equals(x.reduce(kind, [axis])) | x.is_nan()
    return found.select(x.iota(axis), -1 if last else x.shape[axis]).reduce(
        "max" if last else "min", [axis]
    )


@imports("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", 0))
    index = _first_extreme(x, node.op_type[3:].lower(), axis, bool(node.get("select_last_index")))
    return (
        index if node.get("keepdims", 1) else index.reshape(*x.shape[:axis], *x.shape[axis + 1 :])
    )


def _scan(x: Tensor, kind: str, exclusive: bool) -> Tensor:
    """Along the last axis. Each element reduces those before it in its block, then earlier blocks."""
    *outer, length = x.shape
    neutral, combine = (0, "add") if kind == "sum" else (1, "mul")
    if length > SCAN_BLOCK:
        padded = x.op("pad", neutral, pads=[0] * (2 * x.rank - 1) + [-length % SCAN_BLOCK])
        blocks = padded.reshape(*outer, padded.shape[-1] // SCAN_BLOCK, SCAN_BLOCK)
        before = _scan(blocks.reduce(kind, [-1], keep=False), kind, exclusive=True)
        whole = _scan(blocks, kind, exclusive).op(combine, before.reshape(*before.shape, 1))
        return whole.reshape(*padded.shape).take(x.rank - 1, range(length))
    terms = x.reshape(*outer, 1, length)
    counts = terms.iota(x.rank) <= x.builder.constant(counting(length)[:, None] - exclusive, i64)
    return counts.select(terms, neutral).reduce(kind, [-1], keep=False)


@imports("CumSum", "CumProd")
def _cumulative(node: Node) -> Tensor:
    axis = node[0].normalize_axis(int(known(node[1]).reshape(-1)[0]))
    x, step = widened(node[0]).move_axis(axis, -1), -1 if node.get("reverse") else 1
    last, order = x.rank - 1, range(x.shape[-1])[::step]
    scanned = _scan(x.take(last, order), node.op_type[3:].lower(), bool(node.get("exclusive")))
    return scanned.take(last, order).move_axis(-1, axis).to(node[0].dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """As in ONNX's reference, a finite element gives -inf beside one +inf, and NaN beside several."""
    top = x.reduce("max", [axis])
    shifted = x - top
    total = _log_sum(shifted, [axis])
    return shifted - (top.equals(math.inf) & (total > 0)).select(math.nan, total)


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", -1 if node.opset >= 13 else 1))
    if node.opset < 13:  # It then spans all the later axes too.
        x = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op_type == "Softmax":
        result = x.op("softmax", axis=axis)
    elif node.op_type == "Hardmax":
        result = x.iota(axis).equals(_first_extreme(x, "max", axis))
    else:
        result = _log_softmax(widened(x), axis)
    return result.to(x.dtype).reshape(*node[0].shape)


def _standardized(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the inverse deviation. The variance is of the centred values."""
    mean = widened(x).reduce("mean", axes)
    centred = widened(x) - mean
    inverse = ((centred * centred).reduce("mean", axes) + epsilon).op("rsqrt")
    return centred * inverse, mean, inverse


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(values.count, *[1] * (x.rank - 2))


@imports("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x, bias = node[0], node.optional(2)
    y, mean, inverse = _standardized(
        x, range(x.normalize_axis(node.get("axis", -1)), x.rank), node.get("epsilon", 1e-5)
    )
    y = y * node[1].to(y.dtype)
    return [(y + bias.to(y.dtype) if bias else y).to(x.dtype), mean.to(f32), inverse.to(f32)]


@imports("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    x = node[0]
    if not x.count:
        return x
    groups = node.get("num_groups", x.shape[1])
    if groups < 1 or x.shape[1] % groups:
        raise Error(f"its {x.shape[1]} channels do not divide into {groups} groups")
    y = _standardized(
        x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups),
        [2],
        node.get("epsilon", 1e-5),
    )[0]
    y = y if node[1].count == groups else y.reshape(*x.shape)  # Opset 18 scales by group.
    return (y * _per_channel(node[1], y) + _per_channel(node[2], y)).reshape(*x.shape).to(x.dtype)


@imports("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    x, scale = widened(node[0]), node[1]
    power = (x * x).reduce("mean", range(x.normalize_axis(node.get("axis", -1)), x.rank))
    y = x * (power + node.get("epsilon", 1e-5)).op("rsqrt")
    wide = f64 if f64 in (x.dtype, scale.dtype) else f32
    return (y.to(wide) * scale.to(wide)).to(scale.dtype)


@imports("MeanVarianceNormalization")
def _mean_variance_norm(node: Node) -> Tensor:
    """ONNX's older function takes E[x^2] - E[x]^2, which cancels when the mean is large."""
    x = widened(node[0])
    axes = node.get("axes", [0, 2, 3]) or range(x.rank)
    centred = x - x.reduce("mean", axes)
    deviation = (centred * centred).reduce("mean", axes).op("sqrt")
    return (centred / (deviation + node.get("epsilon", 1e-9))).to(node[0].dtype)


@imports("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = widened(node[0])
    norm = REDUCTIONS[f"ReduceL{node.get('p', 2)}"](x, [node.get("axis", -1)])
    return norm.equals(0).select(0, x / norm).to(node[0].dtype)


@imports("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = widened(node[0]), node.require("size")
    table_of(x.shape[1], size)
    pads = [0] * (2 * x.rank)
    pads[1], pads[x.rank + 1] = (size - 1) // 2, size // 2
    windows = (
        (x * x).op("pad", 0, pads=pads).take(1, counting(x.shape[1])[:, None] + counting(size))
    )
    energy = windows.reduce("sum", [2], keep=False) * (node.get("alpha", 1e-4) / size) + node.get(
        "bias", 1.0
    )
    return (x / energy.op("pow", node.get("beta", 0.75))).to(node[0].dtype)
