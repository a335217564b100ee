"""Evaluate an op on constants with the reference's meaning, so that the values agree with the kernels."""

import math

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.values import Array, narrow, widen
from mixr.frontend.builder.positions import drop_repeats
from mixr.reference.evaluate import apply
from mixr.support import memory

MAX_FOLD_GROWTH = 1 << 22
"""An op whose result has this many more elements than its operands is not folded."""
MAX_SPREAD_POSITIONS = 1 << 10
"""Positions are folded into something larger than their sources only up to this many elements."""


def drop_broadcast_axes(data: Array) -> Array:
    """Cut each axis of stride 0 to length 1."""
    return data[(..., *(slice(None) if stride else slice(1) for stride in data.strides))]


def fold_constants(op: mx.TensorOp, operands: list[Array]) -> Array | None:
    """Evaluate an op on constants. Return None if the result would be far larger than they are."""
    if isinstance(op, mx.ElementwiseOp):
        operands = [drop_broadcast_axes(x) for x in operands]
        count = math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
        if count > max(MAX_SPREAD_POSITIONS, *(x.size for x in operands)):
            operands = [drop_repeats(x) for x in operands]
            count = math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
    else:
        count = op.type.count
    only_moves_data = isinstance(op, mx.MoveOp)
    if not isinstance(op, mx.AnyBroadcastOp | mx.SliceOp | mx.TransposeOp):  # Those copy nothing.
        count = max(count, *(x.size for x in operands))
        if count > MAX_FOLD_GROWTH + sum(drop_broadcast_axes(x).size for x in operands):
            return None
        memory.require(count if only_moves_data else 8 * count, "folding its constants")
    if only_moves_data:
        return np.asarray(apply(op, operands))
    with np.errstate(all="ignore"):
        operands = [widen(x, type.dtype) for x, type in zip(operands, op.inputs)]
        converts_to_float = isinstance(op, mx.ConvertOp) and op.type.dtype.is_float
        if converts_to_float and not op.inputs[0].dtype.is_float:
            # A kernel takes an integer to the type of its arithmetic first, and not by way of f64.
            operands = [operands[0].astype(op.type.dtype.computed.numpy)]
        wide = apply(op, operands)
    return np.broadcast_to(narrow(wide, op.type.dtype), op.type.shape)
