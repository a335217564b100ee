"""Fuse the projections of one input, such as attention's Q, K and V, into one wider GEMM.

    x W1 + b1, x W2 + b2  ->  slices of x [W1 W2] + [b1 b2]

Each column is computed as it was. A projection is merged if it goes to memory as it is, since any
kernel reads a slice as cheaply as a tensor of its own. One that an activation follows stays apart, so
that the activation joins its epilogue.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import migraphx as mx
from mixr.dialects import products
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array
from mixr.dialects.migraphx.views import find_users_through_views
from mixr.frontend.builder.tensors import TensorBuilder
from mixr.frontend.graph_builder import build_op
from mixr.reference.arrays import view

IDENTITIES = {"add": -0.0, "mul": 1.0, "div": 1.0}
"""These ops may follow a projection, in this order. Each has its identity element."""
WHOLE_READERS = ReturnOp, mx.SliceOp, mx.GatherOp, mx.ReduceOp, mx.SoftmaxOp
MAX_MERGED = 32
"""A larger group feeds many equal layers. Each would read at its own offset, and so need its own code."""
MAX_STEPS = 8
"""One of those is looked for behind at most so many views, converts and squares."""


@dataclass(frozen=True)
class _ConstantOp:
    """This is an elementwise op of which one operand is a constant."""

    op: mx.TensorOp
    constant: Array


@dataclass(frozen=True)
class _Projection:
    """A projection is a dot with a weight matrix, and the ops of `IDENTITIES` after it."""

    dot: mx.DotOp
    weights: Array
    epilogue: dict[str, _ConstantOp]


def merge_projections(function: FuncOp, builder: TensorBuilder) -> None:
    """Merge each group of projections that read one input in one shape."""
    groups: dict[tuple[SSAValue, tuple[int, ...]], list[_Projection]] = {}
    for op in function.body.ops:
        if isinstance(op, mx.DotOp) and (projection := _match_projection(op, builder.weights)):
            source = op.lhs
            while isinstance(source.owner, mx.ReshapeOp):
                source = source.owner.input
            groups.setdefault((source, op.inputs[0].shape), []).append(projection)
    for group in groups.values():
        if 1 < len(group) <= MAX_MERGED:
            _merge(group, builder)


def _find_constant(value: SSAValue, weights: Mapping[SSAValue, Array]) -> Array | None:
    """Return the elements of a weight or a literal, also through reshapes."""
    if value in weights:
        return view(weights[value], shaped(value))
    if isinstance(op := value.owner, mx.ReshapeOp):
        inner = _find_constant(op.input, weights)
        return None if inner is None else inner.reshape(op.type.shape)
    return op.array if isinstance(op, mx.LiteralOp) else None


def _is_stored_as_it_is(value: SSAValue) -> bool:
    """Tell whether no elementwise work on a value would save its trip through memory.

    That is so if only products and concats take it. It is also so if it is a result, or if any use
    needs elements of other tiles, as a rotary embedding and a norm do.
    """
    users = find_users_through_views(value)
    if all(isinstance(op, mx.DotOp | mx.ConcatOp) for op in users):
        return True
    frontier = {value}
    for _ in range(MAX_STEPS):
        ops = {use.operation for each in frontier for use in each.uses}
        if any(isinstance(op, WHOLE_READERS) for op in ops):
            return True
        frontier = {op.result for op in ops if _precedes_norm(op)}
    return False


def _precedes_norm(op: Operation) -> TypeGuard[mx.TensorOp]:
    """Tell whether an op is a view, a convert or a square, whose operand is then needed too."""
    is_square = isinstance(op, mx.MulOp) and op.operands[0] is op.operands[1]
    return is_square or isinstance(op, mx.ViewOp | mx.ConvertOp | mx.PowOp)


def _match_projection(dot: mx.DotOp, weights: Mapping[SSAValue, Array]) -> _Projection | None:
    uniform = dot.type.dtype.is_float and dot.type.dtype is dot.inputs[0].dtype
    if (
        dot.rhs not in weights
        or dot.inputs[1].rank != 2
        or not uniform
        or products.find_keep_reason(dot)
    ):
        return None
    value, epilogue = dot.result, {}
    for kind in IDENTITIES:
        if constant_op := _match_constant_op(value, kind, weights, by_column=value is dot.result):
            epilogue[kind], value = constant_op, constant_op.op.result
    if not _is_stored_as_it_is(value):
        return None
    return _Projection(dot, view(weights[dot.rhs], dot.inputs[1]), epilogue)


def _match_constant_op(
    value: SSAValue, kind: str, weights: Mapping[SSAValue, Array], by_column: bool
) -> _ConstantOp | None:
    """Match the one user of a value, if it applies a scalar, or `by_column` a row of constants."""
    while isinstance(op := value.get_user_of_unique_use(), mx.ViewOp):
        value, by_column = op.result, False
    if not isinstance(op, mx.ElementwiseOp) or op.kind != kind:
        return None
    is_lhs = op.operands[0] is value
    if op.type.shape != shaped(value).shape or (kind == "div" and not is_lhs):
        return None
    constant = _find_constant(op.operands[1] if is_lhs else op.operands[0], weights)
    if constant is None:
        return None
    if constant.size == 1 or (by_column and constant.size == constant.shape[-1]):
        return _ConstantOp(op, constant.reshape(-1))
    return None


def _merge(group: list[_Projection], builder: TensorBuilder) -> None:
    """Replace a group of projections by slices of one dot with their weights side by side."""
    first = group[0].dot
    widths, dtype = [p.weights.shape[1] for p in group], first.type.dtype

    def add(kind: str, *operands: SSAValue, **attributes: object) -> SSAValue:
        op = build_op(kind, operands, first.type, **attributes)
        op.location = first.location
        Rewriter.insert_op(op, InsertPoint.before(first))
        return op.result

    weights = builder.weight(np.concatenate([p.weights for p in group], 1), dtype)
    nodes = [name for p in group for name in products.names_of(p.dot)]
    merged = add("dot", first.lhs, weights, **{products.NODES: nodes})
    for kind, identity in IDENTITIES.items():
        if any(kind in p.epilogue for p in group):
            parts = (p.epilogue[kind].constant if kind in p.epilogue else identity for p in group)
            columns = [np.full(n, part, dtype.numpy) for n, part in zip(widths, parts)]
            merged = add(kind, merged, builder.weight(np.concatenate(columns), dtype))
    for p, end in zip(group, np.cumsum(widths).tolist()):
        span = {"starts": [end - p.weights.shape[1]], "ends": [end]}
        p.dot.result.replace_all_uses_with(add("slice", merged, axes=[first.type.rank - 1], **span))
        for constant_op in p.epilogue.values():
            (kept,) = (
                x for x in constant_op.op.operands if _find_constant(x, builder.weights) is None
            )
            constant_op.op.result.replace_all_uses_with(kept)
