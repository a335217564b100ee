"""These importers handle reductions, softmax and the norms. 16-bit floats reduce in f32."""

import math
from collections.abc import Callable

from mixr.dtypes import f32, f64
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.norms import divide_by_rms, standardize
from mixr.frontend.builder.reductions import (
    Axes,
    find_arg_extreme,
    log_softmax,
    log_sum_exp,
    to_wide_float,
)
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error

REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": lambda x, axes: x.reduce("mean", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceProd": lambda x, axes: x.reduce("prod", axes),
    "ReduceL1": lambda x, axes: x.op("abs").reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (widen_to_f32(x) * widen_to_f32(x)).reduce("sum", axes),
    "ReduceL2": lambda x, axes: (
        (to_wide_float(x) * to_wide_float(x)).reduce("sum", axes).op("sqrt")
    ),
    "ReduceLogSum": lambda x, axes: to_wide_float(x).reduce("sum", axes).op("log"),
    "ReduceLogSumExp": log_sum_exp,
}


@imports(*REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x, given = node[0], node.get_list("axes", 1)
    if not given:
        given = [] if node.get("noop_with_empty_axes") else range(x.rank)
    axes = [x.normalize_axis(axis) for axis in given]
    result = REDUCTIONS[node.op_type](x, axes).to(x.dtype)
    if x.dtype.bits == 1:
        result &= 1  # Booleans are bytes, and the minimum of no bytes is 255.
    if node.get("keepdims", 1):
        return result
    return result.reshape(*(n for i, n in enumerate(x.shape) if i not in axes))


@imports("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", 0))
    kind = "max" if node.op_type == "ArgMax" else "min"
    index = find_arg_extreme(x, kind, axis, bool(node.get("select_last_index")))
    if node.get("keepdims", 1):
        return index
    return index.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", -1 if node.opset >= 13 else 1))
    if node.opset < 13:  # It then spans all the later axes too.
        x = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op_type == "Softmax":
        result = x.op("softmax", axis=axis)
    elif node.op_type == "Hardmax":
        result = x.iota(axis).equals(find_arg_extreme(x, "max", axis))
    else:
        result = log_softmax(x, axis)
    return result.to(x.dtype).reshape(*node[0].shape)


def _align_with_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(values.count, *[1] * (x.rank - 2))


@imports("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x = node[0]
    axes = range(x.normalize_axis(node.get("axis", -1)), x.rank)
    y, mean, inverse_deviation = standardize(x, axes, node.get("epsilon", 1e-5))
    y *= node[1].to(y.dtype)
    if bias := node.optional(2):
        y += bias.to(y.dtype)
    return [y.to(x.dtype), mean.to(f32), inverse_deviation.to(f32)]


@imports("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    x = node[0]
    if x.is_empty:
        return x
    groups = node.get("num_groups", x.shape[1])
    if node[1].count != groups:
        match_lengths(x.shape[1], node[1].count)
    if groups < 1 or not match_lengths(x.shape[1] % groups, 0):
        raise Error(f"its {x.shape[1]} channels do not divide into {groups} groups")
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y, _, _ = standardize(grouped, [2], node.get("epsilon", 1e-5))
    if node[1].count != groups:  # Opset 18 scales by group, and the others by channel.
        y = y.reshape(*x.shape)
    y = y * _align_with_channels(node[1], y) + _align_with_channels(node[2], y)
    return y.reshape(*x.shape).to(x.dtype)


@imports("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> list[Tensor]:
    """The second name is onnxruntime's, which it puts in the standard domain."""
    x, scale = node[0], node[1]
    axes = range(x.normalize_axis(node.get("axis", -1)), x.rank)
    y, inverse = divide_by_rms(x, axes, node.get("epsilon", 1e-5))
    wide = f64 if f64 in (x.dtype, scale.dtype) else f32
    return [(y.to(wide) * scale.to(wide)).to(scale.dtype), inverse.to(f32)]


@imports("MeanVarianceNormalization")
def _mean_variance_norm(node: Node) -> Tensor:
    """Centre first. ONNX's older function takes E[x^2] - E[x]^2, which cancels for a large mean."""
    x = widen_to_f32(node[0])
    axes = node.get("axes", [0, 2, 3]) or range(x.rank)
    centred = x - x.reduce("mean", axes)
    deviation = (centred * centred).reduce("mean", axes).op("sqrt")
    return (centred / (deviation + node.get("epsilon", 1e-9))).to(node[0].dtype)


@imports("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = widen_to_f32(node[0])
    norm = REDUCTIONS[f"ReduceL{node.get('p', 2)}"](x, [node.get("axis", -1)])
    return norm.equals(0).select(0, x / norm).to(node[0].dtype)


@imports("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = widen_to_f32(node[0]), node.require("size")
    pads = [0] * (2 * x.rank)
    pads[1], pads[x.rank + 1] = (size - 1) // 2, size // 2
    squares = (x * x).op("pad", 0, pads=pads)
    windows = squares.take_evenly(1, 0, [1, 1], [x.shape[1], size])
    square_sum = windows.reduce("sum", [2], keep=False)
    energy = square_sum * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)
    return (x / energy.op("pow", node.get("beta", 0.75))).to(node[0].dtype)
