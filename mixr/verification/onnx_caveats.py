"""ONNX's reference evaluator is slow or wrong in some cases, and in others ONNX defines no result."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from mixr.dialects.migraphx.values import Array
from mixr.frontend.onnx.model import dtype_for
from mixr.support import memory
from mixr.verification.cross_check import ONNXRUNTIME
from mixr.verification.onnx_evaluator import (
    REDEFINED,
    OnnxValue,
    Operands,
    get_attribute,
    has_plain_pads,
    is_standard_leaf,
)

ORDERING = {"ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "GlobalMaxPool"}
ORDERING |= {"ReduceMax", "ReduceMin"}
POOLS = {"AveragePool", "MaxPool", "LpPool"}
DOUBTFUL = {"Resize", "Upsample", "MeanVarianceNormalization", "Loop"}
"""The evaluator is known to get these operators wrong in some cases."""
HUGE = 2.0**53
"""From here on, float64 does not hold every integer, and a few factors overflow f32."""
LOOPED_IN_PYTHON = {"MaxPool", "GatherND", "ScatterND", "ScatterElements", "Scatter"}
LOOP_SECONDS, NODE_SECONDS = 2e-6, 1.0
"""The evaluator takes the first for each step of a Python loop, and may take the second for a node."""


def is_too_large(node: NodeProto, operands: Operands) -> bool:
    """Return whether a node is a convolution whose im2col copy in the evaluator would not fit."""
    if node.op_type != "Conv" or not is_standard_leaf(node):
        return False
    image, weight = (operands[name].data for name in node.input[:2])
    stride = math.prod(get_attribute(node, "strides", ()))
    windows = image.size * math.prod(weight.shape[2:]) // stride
    return not memory.fits(3 * 8 * windows)


def is_too_slow(node: NodeProto, operands: Operands) -> bool:
    """Return whether the evaluator would run a node as a long loop in Python."""
    if node.op_type not in LOOPED_IN_PYTHON or not is_standard_leaf(node):
        return False
    stride = math.prod(get_attribute(node, "strides", ()))
    taps = math.prod(get_attribute(node, "kernel_shape", ())) / stride
    return operands[node.input[-1]].data.size * taps * LOOP_SECONDS > NODE_SECONDS


def crop_pool(node: NodeProto, operands: Operands) -> Operands | None:
    """Return two channels of a pool's operand, which show its windows, if that is quick enough."""
    if node.op_type not in POOLS:
        return None
    cropped = {name: replace(x, data=x.data[:1, :2]) for name, x in operands.items()}
    return None if is_too_slow(node, cropped) else cropped


def find_excuse(
    nodes: Sequence[NodeProto], opset: int, operands: Operands, is_confirmed: bool
) -> str | None:
    """Return why the evaluator's different result for a node proves nothing, if it does not.

    `nodes` has the node, and then those inside it. The evaluator's result `is_confirmed` if
    onnxruntime gives the same.
    """
    if reason := _find_undefined(nodes[0], operands):
        return reason
    if not is_confirmed and make_ordinary(operands):
        return "it differs only on infinite, NaN or huge operands, of which ONNX says little"
    if not is_confirmed and any(_is_doubtful(x, opset, x is not nodes[0]) for x in nodes):
        return (
            f"it differs, but the evaluator has faults there, and {ONNXRUNTIME} does not confirm it"
        )
    return None


def _is_doubtful(node: NodeProto, opset: int, is_inner: bool) -> bool:
    """Return whether the evaluator may be wrong. Its faults are worked around only in the main graph."""
    if is_inner and (
        node.op_type in ("MaxPool", "GroupNormalization") or opset < REDEFINED.get(node.op_type, 0)
    ):
        return True
    return node.op_type in DOUBTFUL or (node.op_type in POOLS and not has_plain_pads(node))


def make_ordinary(operands: Operands) -> Operands | None:
    """Return the operands with 1 in place of each extreme number, or None if they have none."""
    changed = {
        name: OnnxValue.of(np.where(extremes, np.ones((), x.dtype), x.narrow), x.is_constant)
        for name, x in operands.items()
        if x.dtype is not None and (extremes := _find_extremes(x.narrow)).any()
    }
    return {**operands, **changed} if changed else None


def _find_extremes(array: Array) -> Array:
    return np.asarray(~(np.abs(array.astype(np.float64)) < HUGE))


def _find_undefined(node: NodeProto, operands: Operands) -> str | None:
    """Return why a node's result on these operands cannot be relied on, or None if it can."""
    arrays = [operands[name].narrow for name in node.input if name]
    if not arrays or not all(isinstance(x, np.ndarray) for x in arrays):
        return None
    kind, first, last = node.op_type, arrays[0], arrays[-1]
    is_float = first.dtype.kind not in "iub" and "int" not in first.dtype.name
    if kind in ("Cast", "CastLike") and is_float:
        to = get_attribute(node, "to", None) or helper.np_dtype_to_tensor_dtype(last.dtype)
        (low, high), whole = dtype_for(to).limits, np.trunc(first.astype(np.float64))
        is_integer = not dtype_for(to).is_float and to != TensorProto.BOOL
        if is_integer and not ((whole >= low) & (whole < high + 1)).all():
            return "ONNX does not define a cast of a float that is out of range"
    if kind == "QuantizeLinear" and _quotient_overflows(first, arrays[1]):
        return "the evaluator does not saturate a quotient that is NaN or beyond int32"
    if kind in ("Div", "Mod") and not is_float and not last.all():
        return "ONNX does not define an integer division by zero"
    if kind == "Shrink" and not is_float and _find_extremes(first).any():
        return "ONNX does not say in which type a huge integer meets a float bias"
    if kind in ORDERING and is_float and np.isnan(first).any():
        return "ONNX does not define the order of NaN"
    if kind in ("Conv", "ConvTranspose") and not np.isfinite(arrays[1]).all():
        return "ONNX does not define what an infinite weight makes of padding"
    return None


def _quotient_overflows(x: Array, scale: Array) -> bool:
    with np.errstate(all="ignore"):
        return not np.float64(np.abs(x).max(initial=0) / np.abs(scale).min()) < 2**31
