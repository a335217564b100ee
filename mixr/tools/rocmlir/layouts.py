"""This module finds how an operand lies in memory, through the views and elementwise ops before it."""

from functools import lru_cache

from xdsl.ir import BlockArgument, SSAValue

from mixr.algebra.index import ZERO, Expr, Var, linearize, num_points
from mixr.algebra.kernel_spec import measure_step
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.views import unbroadcast


@lru_cache(maxsize=1 << 10)  # Values that are used twice would take exponential time.
def trace_offset(value: SSAValue, at: Coordinates) -> Expr:
    """Return an element's offset in the largest argument that reaches it by views and elementwise ops."""
    op = value.owner
    if isinstance(value, BlockArgument):
        return linearize(at, shaped(value).strides)
    if isinstance(op, mx.ViewOp):
        return trace_offset(op.input, op.to_operand(at))
    if isinstance(op, mx.UnpackOp):
        return trace_offset(op.input, at)
    if isinstance(op, mx.ElementwiseOp):
        each = (trace_offset(v, unbroadcast(at, shaped(v).shape)) for v in op.operands)
        return max(each, key=lambda offset: num_points(offset.vars))
    return ZERO


def trace_strides(matrix: SSAValue) -> list[int]:
    """Return each axis's stride in memory. It is 0 for one that repeats or has length 1."""
    axes = [Var(f"a{i}", n) for i, n in enumerate(shaped(matrix).shape)]
    offset = trace_offset(matrix, tuple(axis.expr for axis in axes))
    return [measure_step(offset, axis) for axis in axes]


def is_transposed(matrix: SSAValue, ties_by_length: bool = True) -> bool:
    """Tell whether the last two axes change places when sorted by stride, largest first."""
    type = shaped(matrix)
    if 1 in type.shape[-2:]:  # An index map has no stride for such an axis, but the type has.
        down, across = zip(type.strides[-2:], type.shape[-2:] if ties_by_length else (1, 1))
        return down[0] > 0 and down < across
    down, across = trace_strides(matrix)[-2:]
    return 0 < down < across
