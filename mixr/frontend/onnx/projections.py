"""Merge the projections of one input, such as attention's Q, K and V, into one wider product.

    x W1 + b1, x W2 + b2  ->  slices of x [W1 W2] + [b1 b2]

Each column is computed as it was. A projection is merged only if other products read it, since
they read a slice as cheaply as a tensor of its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import migraphx as mx
from mixr.dialects import products
from mixr.dialects.migraphx import shaped
from mixr.frontend.graph_builder import typed_op
from mixr.frontend.onnx.tensors import Network
from mixr.reference.arrays import Array, view

NEUTRAL = {"add": -0.0, "mul": 1.0, "div": 1.0}
"""The steps that may follow a product, in order, each with the operand that changes nothing."""


@dataclass(frozen=True)
class _Step:
    op: mx.TensorOp
    constant: Array


@dataclass(frozen=True)
class _Projection:
    dot: mx.DotOp
    weights: Array
    steps: dict[str, _Step]


def merge_projections(function: FuncOp, net: Network) -> None:
    groups: dict[tuple[SSAValue, tuple[int, ...]], list[_Projection]] = {}
    for op in function.body.ops:
        if isinstance(op, mx.DotOp) and (projection := _projection(op, net.weights)):
            source = op.lhs
            while isinstance(source.owner, mx.ReshapeOp):
                source = source.owner.input
            groups.setdefault((source, op.inputs[0].shape), []).append(projection)
    for group in groups.values():
        if len(group) > 1:
            _merge(group, net)


def _constant(value: SSAValue, weights: Mapping[SSAValue, Array]) -> Array | None:
    if value in weights:
        return view(weights[value], shaped(value))
    if isinstance(op := value.owner, mx.ReshapeOp):
        inner = _constant(op.input, weights)
        return None if inner is None else inner.reshape(op.type.shape)
    return op.array if isinstance(op, mx.LiteralOp) else None


def _users(value: SSAValue) -> Iterator[Operation]:
    """Those that are not views, by way of those that are."""
    for use in value.uses:
        if isinstance(op := use.operation, mx.ViewOp):
            yield from _users(op.result)
        else:
            yield op


def _projection(dot: mx.DotOp, weights: Mapping[SSAValue, Array]) -> _Projection | None:
    uniform = dot.type.dtype.is_float and dot.type.dtype is dot.inputs[0].dtype
    if dot.rhs not in weights or dot.inputs[1].rank != 2 or not uniform or dot[products.KEPT]:
        return None
    value, steps = dot.result, {}
    for kind in NEUTRAL:
        if step := _step(value, kind, weights, by_column=value is dot.result):
            steps[kind], value = step, step.op.result
    if not all(isinstance(op, mx.DotOp | mx.ConcatOp) for op in _users(value)):
        return None
    return _Projection(dot, view(weights[dot.rhs], dot.inputs[1]), steps)


def _step(
    value: SSAValue, kind: str, weights: Mapping[SSAValue, Array], by_column: bool
) -> _Step | None:
    """The one user of a value, if it applies a constant: one for each column, or one for all."""
    while isinstance(op := value.get_user_of_unique_use(), mx.ViewOp):
        value, by_column = op.result, False
    if (
        not isinstance(op, mx.ElementwiseOp)
        or op.kind != kind
        or op.type.shape != shaped(value).shape
    ):
        return None
    first = op.operands[0] is value
    constant = _constant(op.operands[first], weights) if first or kind != "div" else None
    if constant is None or not (
        constant.size == 1 or by_column and constant.size == constant.shape[-1]
    ):
        return None
    return _Step(op, constant.reshape(-1))


def _merge(group: list[_Projection], net: Network) -> None:
    first = group[0].dot
    widths, dtype = [p.weights.shape[1] for p in group], first.type.dtype

    def add(kind: str, *operands: SSAValue, **settings: object) -> SSAValue:
        op = typed_op(kind, operands, first.type, **settings)
        op.location = first.location
        Rewriter.insert_op(op, InsertPoint.before(first))
        return op.result

    weights = net.weight(np.concatenate([p.weights for p in group], 1), dtype)
    nodes = [name for p in group for name in products.names_of(p.dot)]
    whole = add("dot", first.lhs, weights, **{products.NODES: nodes})
    for kind, neutral in NEUTRAL.items():
        if any(kind in p.steps for p in group):
            parts = (p.steps[kind].constant if kind in p.steps else neutral for p in group)
            columns = [np.full(n, part, dtype.numpy) for n, part in zip(widths, parts)]
            whole = add(kind, whole, net.weight(np.concatenate(columns), dtype))
    for p, end in zip(group, np.cumsum(widths).tolist()):
        span = {"starts": [end - p.weights.shape[1]], "ends": [end]}
        p.dot.result.replace_all_uses_with(add("slice", whole, axes=[first.type.rank - 1], **span))
        for step in p.steps.values():
            (kept,) = (x for x in step.op.operands if _constant(x, net.weights) is None)
            step.op.result.replace_all_uses_with(kept)
