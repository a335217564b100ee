"""Recognise the integers that only count positions, so that a gather by them is a view."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx.iota import PositionOp
from mixr.dialects.migraphx.views import unbroadcast
from mixr.transforms.fuse.buffers import LiteralReader

MAX_INDEX_DEPTH = 10
"""A gather's indices are traced back through at most so many ops."""
MAX_SYMBOLIC_DEPTH = 16
"""Those of a symbolic shape take more ops, since no literal can hold them."""

_ARITHMETIC = mx.AddOp | mx.SubOp | mx.MulOp | mx.NegOp | mx.DivOp | mx.ConvertOp


def count_positions(
    value: SSAValue, at: Coordinates, get_literal: Callable[[mx.LiteralOp], LiteralReader]
) -> Expr | None:
    """Return an integer element as an index of its coordinates, if it is one."""
    most = MAX_SYMBOLIC_DEPTH if mx.shaped(value).is_symbolic else MAX_INDEX_DEPTH
    known: dict[tuple[SSAValue, Coordinates], Expr | None] = {}

    def trace(value: SSAValue, at: Coordinates, depth: int) -> Expr | None:
        op = value.owner
        if not isinstance(op, mx.TensorOp) or op.type.dtype.is_float or depth > most:
            return None
        if isinstance(op, mx.LiteralOp):
            literal = get_literal(op)
            return None if literal.buffer else literal.to_index(at)
        if isinstance(op, PositionOp):
            return op.to_index(at)
        if isinstance(op, mx.ViewOp):
            return trace(op.input, op.to_operand(at), depth + 1)
        if not isinstance(op, _ARITHMETIC) or op.type.dtype.bits < 32:
            return None
        if (value, at) not in known:
            operands = zip(op.operands, op.inputs)
            found = [trace(x, unbroadcast(at, type.shape), depth + 1) for x, type in operands]
            args = [index for index in found if index is not None]
            known[value, at] = _combine(op, *args) if len(args) == len(found) else None
        return known[value, at]

    return trace(value, at, 0)


def _combine(op: mx.TensorOp, *args: Expr) -> Expr | None:
    """Sums and products may wrap on their way, but a quotient or a wider copy needs its true operand."""
    lhs, rhs = args[0], args[-1]
    if isinstance(op, mx.AddOp):
        return lhs + rhs
    if isinstance(op, mx.SubOp):
        return lhs - rhs
    if isinstance(op, mx.NegOp):
        return lhs * -1
    if isinstance(op, mx.MulOp):
        if lhs.terms and rhs.terms:
            return None
        return lhs * rhs.constant if lhs.terms else rhs * lhs.constant
    most = op.inputs[0].dtype.limits[1]
    if not all(sizes.is_nonnegative(x.bounds[0]) and hint(x.bounds[1]) <= most for x in args):
        return None
    if isinstance(op, mx.ConvertOp):
        return lhs
    return None if rhs.terms or not sizes.is_below(0, rhs.constant) else lhs // rhs.constant
