"""These functions answer questions about a graph's structure, and need no values."""

from collections.abc import Iterator

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Decomposable
from mixr.dialects.migraphx.rounding import is_selection
from mixr.dialects.syntax import location_of

MOVES = mx.MoveOp, mx.UnpackOp, mx.LiteralOp
"""The ops that compute nothing, and so never round."""
WORK_PER_ELEMENT = 100
"""An element of any op costs the reference about as much as this many multiply-adds."""


def list_ops(function: FuncOp) -> list[mx.TensorOp]:
    return [op for op in function.body.ops if isinstance(op, mx.TensorOp)]


def list_plugin_ops(function: FuncOp) -> list[mx.TensorOp]:
    return [op for op in list_ops(function) if isinstance(op, Decomposable)]


def list_users(value: SSAValue) -> Iterator[tuple[mx.TensorOp, int]]:
    """Yield each op that uses a value, with the number of the operand."""
    for use in value.uses:
        if isinstance(use.operation, mx.TensorOp):
            yield use.operation, use.index


def find_sources(*values: SSAValue) -> set[SSAValue]:
    """Find the values and all that they are made from."""
    found, frontier = set(values), list(values)
    while frontier:
        if isinstance(op := frontier.pop().owner, mx.TensorOp):
            frontier += set(op.operands) - found
            found.update(op.operands)
    return found


def find_ops_before(value: SSAValue) -> list[mx.TensorOp]:
    """Find the ops that a value needs, its own among them, in the function's order."""
    if not isinstance(value.owner, mx.TensorOp) or value.owner.parent is None:
        return []
    sources, ops = find_sources(value), value.owner.parent.ops
    return [op for op in ops if isinstance(op, mx.TensorOp) and op.result in sources]


def find_families(ops: list[mx.TensorOp]) -> dict[SSAValue, SSAValue]:
    """Group the values that may hold the very same element, as x and max(x) do.

    Each value that a selection or a convert touches is mapped to one member of its group.
    """
    parents: dict[SSAValue, SSAValue] = {}

    def find_root(value: SSAValue) -> SSAValue:
        while parents.setdefault(value, value) is not value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    for op in ops:
        if is_selection(op) or isinstance(op, mx.ConvertOp):
            for operand in op.operands:
                if mx.shaped(operand).dtype.is_float == op.type.dtype.is_float:
                    parents[find_root(op.result)] = find_root(operand)
    return {value: find_root(value) for value in list(parents)}


def is_softmax(op: mx.TensorOp) -> bool:
    """Return whether it is a softmax, or the maximum with which one that is spelled out begins."""
    if not isinstance(op, mx.ReduceMaxOp):
        return isinstance(op, mx.SoftmaxOp)
    shifts = (
        x for x in list_users_through_views(op.result, mx.ConvertOp) if isinstance(x, mx.SubOp)
    )
    users = (user for x in shifts for user in list_users_through_views(x.result, mx.ConvertOp))
    return any(isinstance(user, mx.ExpOp) for user in users)


def describe(op: mx.TensorOp) -> str:
    """Name an op and its place, for a message. A softmax that is spelled out is called one."""
    name, place = "the softmax" if is_softmax(op) else op.name, location_of(op)
    return f"{name} at {place}" if place else name


def list_users_through_views(
    value: SSAValue, also: type[mx.TensorOp] = mx.ViewOp
) -> list[mx.TensorOp]:
    """List the users of a value, looking through views and `also` ops of another kind."""
    found, frontier = [], [value]
    while frontier:
        for user, _ in list_users(frontier.pop()):
            if isinstance(user, mx.ViewOp | also):
                frontier.append(user.result)
            else:
                found.append(user)
    return found


def has_nan_literal(ops: list[mx.TensorOp]) -> bool:
    literals = (op for op in ops if isinstance(op, mx.LiteralOp) and op.type.dtype.is_float)
    return any(np.isnan(op.distinct.astype(np.float64)).any() for op in literals)


def estimate_work(ops: list[mx.TensorOp]) -> int:
    """Estimate what the reference spends on some ops, in multiply-adds of a matrix product."""
    work = 0
    for op in ops:
        if isinstance(op, mx.ContractionOp):
            work += op.type.count * op.num_terms
        if isinstance(op, mx.ReduceOp | mx.AnyTopKOp | Decomposable):
            work += WORK_PER_ELEMENT * op.inputs[0].count
        if not isinstance(op, mx.ViewOp):
            work += WORK_PER_ELEMENT * op.type.count
    return work
