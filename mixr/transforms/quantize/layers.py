"""Find the layers of a function: the products that multiply by weights, and so can be quantized."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue

from mixr.algebra import sizes
from mixr.dialects import migraphx as mx
from mixr.dialects import products
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array
from mixr.dialects.migraphx.views import AnyBroadcastOp, MoveOp
from mixr.dialects.syntax import get_attr
from mixr.dtypes import bf16, f16, f32
from mixr.reference.arrays import view

LEAST_CHANNELS = 16
"""A convolution with fewer in each group cannot fill the 16 bytes that a GPU loads at once."""
KEY_SAMPLES = 1 << 12

Key = tuple[str, int]
"""This tells a layer in every import of one model, whatever its sizes: a digest and a count of repeats."""


@dataclass(frozen=True, eq=False)
class Layer:
    op: mx.ContractionOp
    key: Key
    weights: Array | None
    """These have the output channels before the summed axes. They are None if they are an input."""

    @property
    def is_dot(self) -> bool:
        return isinstance(self.op, mx.DotOp)


def list_float_products(function: FuncOp) -> list[mx.ContractionOp]:
    return [
        op
        for op in products.walk_products(function)
        if op.inputs[0].dtype in (f32, f16, bf16) and not op.is_tf32
    ]


def find_layers(
    function: FuncOp, held: Mapping[SSAValue, Array], narrows_inputs: bool
) -> tuple[list[Layer], dict[mx.ContractionOp, str]]:
    """Return the layers in order, and for each other float product the reason why it is none."""
    layers, others, repeats = list[Layer](), dict[mx.ContractionOp, str](), Counter[str]()
    for op in list_float_products(function):
        weights = _read_weights(op, held)
        if reason := _find_obstacle(op, weights, narrows_inputs):
            others[op] = reason
            continue
        digest = _digest_layer(op, weights)
        layers.append(Layer(op, (digest, repeats[digest]), weights))
        repeats[digest] += 1
    return layers, others


def _find_obstacle(op: mx.ContractionOp, weights: Array | None, narrows_inputs: bool) -> str | None:
    if reason := products.find_keep_reason(op):
        return str(reason)
    if not isinstance(op, mx.DotOp | mx.ConvolutionOp):
        return "it is a transposed convolution"
    if weights is None:
        if not isinstance(_skip_views(op.rhs), BlockArgument) or _is_attention(op):
            return "it multiplies by no weights"
        if not narrows_inputs:
            return "its weights are an input"
    elif not weights.size or not np.isfinite(weights).all():
        return "its weights are empty or not finite"
    if isinstance(op, mx.ConvolutionOp) and sizes.is_below(op.inputs[1].shape[1], LEAST_CHANNELS):
        return f"each group has under {LEAST_CHANNELS} channels, too few to gain"
    return None


def is_dequantized(value: SSAValue) -> bool:
    while isinstance(op := value.owner, mx.ViewOp | mx.ConvertOp):
        value = op.operands[0]
    return isinstance(op, mx.DequantizeLinearOp)


def _skip_views(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, mx.ViewOp):
        value = value.owner.input
    return value


def _is_attention(op: mx.ContractionOp) -> bool:
    """Tell whether a dot makes the scores of an attention, or takes their softmax."""

    def reaches_softmax(start: SSAValue, forward: bool) -> bool:
        stack, seen = [start], {start}
        while stack:
            value = stack.pop()
            for other in [use.operation for use in value.uses] if forward else [value.owner]:
                if isinstance(other, mx.SoftmaxOp) or getattr(other, "kind", None) == "exp":
                    return True
                if isinstance(other, mx.ElementwiseOp | MoveOp):
                    stack += (new := {*(other.results if forward else other.operands)} - seen)
                    seen |= new
        return False

    # A classifier's softmax follows a plain matrix of weights.
    has_heads = isinstance(op, mx.DotOp) and shaped(op.rhs).rank > 2
    return has_heads and (reaches_softmax(op.result, True) or reaches_softmax(op.lhs, False))


def _skip_broadcasts(matrices: SSAValue) -> SSAValue:
    """Return a dot's operand before it was repeated along its batch axes."""
    while isinstance(op := matrices.owner, AnyBroadcastOp) and (
        op.compact[-2:] == op.type.shape[-2:] == op.source.shape[-2:]
        and op.compact[op.type.rank - op.source.rank :] == op.source.shape
    ):
        matrices = op.input
    return matrices


def _read_weights(op: mx.ContractionOp, held: Mapping[SSAValue, Array]) -> Array | None:
    if not isinstance(op, mx.DotOp):
        return _evaluate_constant(op.rhs, held)
    data = _evaluate_constant(_skip_broadcasts(op.rhs), held)
    if data is None:
        return None
    distinct = data[tuple(slice(None if step else 1) for step in data.strides[:-2])]
    while distinct.ndim > 2 and distinct.shape[0] == 1:
        distinct = distinct[0]
    return distinct.swapaxes(-1, -2)


def _evaluate_constant(value: SSAValue, held: Mapping[SSAValue, Array]) -> Array | None:
    """Return the elements of a weight or a literal, after any views and conversions between floats."""
    op, type = value.owner, shaped(value)
    if type.is_symbolic or not type.dtype.is_float:
        return None
    if value in held:
        return view(held[value], type)
    if isinstance(op, mx.LiteralOp):
        return op.array
    if isinstance(op, mx.ViewOp | mx.ConvertOp):
        if (data := _evaluate_constant(op.operands[0], held)) is None:
            return None
        return op.evaluate(data) if isinstance(op, mx.ViewOp) else data.astype(type.dtype.numpy)
    return None


def _digest_layer(op: mx.ContractionOp, weights: Array | None) -> str:
    if weights is None:
        static = [None if sizes.is_symbolic(n) else n for n in op.inputs[1].shape[-2:]]
        return f"{op.kind} {get_attr(op, products.NODES)} {static}"
    positions = np.linspace(0, weights.size - 1, min(weights.size, KEY_SAMPLES)).astype(np.int64)
    sample = weights[np.unravel_index(positions, weights.shape)].astype(np.float32)
    return f"{weights.shape} {hashlib.sha1(sample.tobytes()).hexdigest()}"
