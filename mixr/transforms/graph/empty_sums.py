"""Give a reduction over a length from data at least one term, so that its kernel holds at any length.

A kernel needs its reduced axes not to be empty, but a detector may find nothing and still take a maximum.
So such an axis is padded to a length of 1, with the value that the reduction has for no terms.
"""

import math
from collections.abc import Collection, Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.algebra import sizes
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.frontend.graph_builder import GraphBuilder


def pad_empty_reductions(function: FuncOp, given: Collection[str]) -> None:
    """`given` has the symbols that do not come from data. A caller can keep those from being 0."""
    for op in [*function.body.ops]:
        for position, axes in enumerate(_list_reduced_axes(op)):
            shape = shaped(op.operands[position]).shape
            risky = [axis for axis in axes if _may_be_empty(shape[axis], given)]
            symbols = sizes.find_symbols(*(shape[axis] for axis in risky)).keys() - set(given)
            if risky and _outlives(op.results[0], symbols):
                _pad_operand(op, position, risky)


def _list_reduced_axes(op: Operation) -> list[Sequence[int]]:
    """Return the axes that an op reduces, for each operand."""
    if isinstance(op, mx.ReduceOp):
        return [op.along]
    if isinstance(op, mx.DotOp) and not _is_attention(op):
        return [[shaped(op.lhs).rank - 1], [shaped(op.rhs).rank - 2]]
    return []


def _is_attention(op: Operation) -> bool:
    """Tell whether an op weighs values by a softmax. With padding, it would not fuse."""
    if not isinstance(op, mx.DotOp):
        return False
    source = op.lhs.owner
    while isinstance(source, mx.ViewOp | mx.ConvertOp | mx.WhereOp):
        source = source.operands[-1].owner
    if isinstance(source, mx.DivOp):
        return isinstance(source.operands[0].owner, mx.ExpOp)
    return isinstance(source, mx.SoftmaxOp)


def _may_be_empty(length: int, given: Collection[str]) -> bool:
    is_from_data = any(name not in given for name in sizes.find_symbols(length))
    return is_from_data and not sizes.is_nonnegative(length - 1)


def _outlives(value: SSAValue, symbols: Collection[str]) -> bool:
    """Tell whether a value reaches a result whose shape lacks some symbols. A norm's mean does not."""
    frontier, seen = [value], {value}
    while frontier:
        value = frontier.pop()
        for user in (use.operation for use in value.uses):
            if isinstance(user, ReturnOp):
                if sizes.find_symbols(*shaped(value).shape).keys().isdisjoint(symbols):
                    return True
            elif not _is_attention(user):
                frontier += (new := set(user.results) - seen)
                seen |= new
    return False


def _find_fill(op: Operation) -> float:
    dtype = shaped(op.operands[0]).dtype
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    undefined = math.nan if dtype.is_float else 0
    fills = {mx.ReduceMaxOp: low, mx.ReduceMinOp: high, mx.ReduceMeanOp: undefined}
    return fills.get(type(op), int(isinstance(op, mx.ReduceProdOp)))


def _pad_operand(op: Operation, position: int, axes: Sequence[int]) -> None:
    builder, type = GraphBuilder(), shaped(operand := op.operands[position])
    ends = [sizes.maximum(n, 1) - n if i in axes else 0 for i, n in enumerate(type.shape)]
    fill = builder.literal([_find_fill(op)], type.dtype)
    op.operands[position] = builder.op("pad", operand, fill, pads=[0] * type.rank + ends)
    for each in (ops := [*builder.block.ops]):
        each.detach()
        each.location = op.location
    Rewriter.insert_op(ops, InsertPoint.before(op))
