"""These importers handle reductions, softmax and the norms. 16-bit floats reduce in f32."""

import math
from collections.abc import Callable, Sequence

from mixr.dtypes import f16, f32, f64
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.norms import divide_by_rms, standardize
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error

Axes = Sequence[int]


def _to_wide_float(x: Tensor) -> Tensor:
    return widen_to_f32(x) if x.dtype.is_float else x.to(f64)


def _log_sum_shifted_exp(shifted: Tensor, axes: Axes) -> Tensor:
    """Return log(sum(exp(x))) for an x whose maximum is 0.

    The maximum's term of 1 is left to log1p, so that a tiny rest still counts.
    """
    is_maximum = ~(shifted < 0)  # An infinite maximum is shifted to NaN.
    rest = is_maximum.select(0, shifted.op("exp")).reduce("sum", axes)
    return (rest + (is_maximum.to(shifted.dtype).reduce("sum", axes) - 1)).op("log1p")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    maximum = _to_wide_float(x).reduce("max", axes)
    return (maximum.op("abs") < math.inf).select(
        maximum + _log_sum_shifted_exp(_to_wide_float(x) - maximum, axes), maximum
    )


REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": lambda x, axes: x.reduce("mean", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceProd": lambda x, axes: x.reduce("prod", axes),
    "ReduceL1": lambda x, axes: x.op("abs").reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (widen_to_f32(x) * widen_to_f32(x)).reduce("sum", axes),
    "ReduceL2": lambda x, axes: (
        (_to_wide_float(x) * _to_wide_float(x)).reduce("sum", axes).op("sqrt")
    ),
    "ReduceLogSum": lambda x, axes: _to_wide_float(x).reduce("sum", axes).op("log"),
    "ReduceLogSumExp": _log_sum_exp,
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


def _find_arg_extreme(x: Tensor, kind: str, axis: int, last: bool = False) -> Tensor:
    """Return the index of the first, or `last`, maximum or minimum. A NaN counts as one."""
    is_extreme = x.equals(x.reduce(kind, [axis])) | x.is_nan()
    if last:
        return is_extreme.select(x.iota(axis), -1).reduce("max", [axis])
    return is_extreme.select(x.iota(axis), x.shape[axis]).reduce("min", [axis])


@imports("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", 0))
    kind = "max" if node.op_type == "ArgMax" else "min"
    index = _find_arg_extreme(x, kind, axis, bool(node.get("select_last_index")))
    if node.get("keepdims", 1):
        return index
    return index.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Follow ONNX's reference: a finite element gives -inf beside one +inf, and NaN beside several."""
    maximum = (wide := widen_to_f32(x)).reduce("max", [axis])
    shifted = wide - maximum
    if x.dtype is f16:  # It cannot hold the tiny rest that log1p would keep.
        total = (shifted < 0).select(shifted.op("exp"), 1).reduce("sum", [axis]).op("log")
    else:
        total = _log_sum_shifted_exp(shifted, [axis])
    return shifted - (maximum.equals(math.inf) & (total > 0)).select(math.nan, total)


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Tensor:
    x, axis = node[0], node[0].normalize_axis(node.get("axis", -1 if node.opset >= 13 else 1))
    if node.opset < 13:  # It then spans all the later axes too.
        x = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op_type == "Softmax":
        result = x.op("softmax", axis=axis)
    elif node.op_type == "Hardmax":
        result = x.iota(axis).equals(_find_arg_extreme(x, "max", axis))
    else:
        result = _log_softmax(x, axis)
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
