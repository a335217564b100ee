"""Answer questions about a graph that do not depend on what fusion has decided."""

from collections.abc import Collection, Hashable, Sequence

from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import OwnKernel
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.views import find_users_through_views

LEAST_MOVED_SCALE = 2.0**-16
"""An attention applies a scale from this up to 1 to its scores, in place of a query or a key."""
MAX_SCORE_STEPS = 16
"""A softmax counts as following a dot if at most so many ops are between them."""


def skip_views(value: SSAValue, kept: Collection[SSAValue] = ()) -> SSAValue:
    """Return the value that a chain of views starts from. It also ends at a value that is `kept`."""
    while isinstance(value.owner, mx.ViewOp) and value not in kept:
        value = value.owner.input
    return value


def find_scaled_operand(value: SSAValue) -> SSAValue | None:
    """Return x, if a value is x times a constant that an attention can move to its scores."""
    op = value.owner
    if not isinstance(op, mx.MulOp | mx.DivOp) or not op.type.dtype.is_float:
        return None
    orders = [op.operands[:], op.operands[::-1]] if isinstance(op, mx.MulOp) else [op.operands[:]]
    for x, other in orders:
        literal = skip_views(other).owner
        if isinstance(literal, mx.LiteralOp) and literal.distinct.size == 1:
            size = abs(float(literal.distinct.flat[0]))
            if isinstance(op, mx.DivOp):
                is_movable = op.type.dtype.is_narrow_float and 1 <= size <= 1 / LEAST_MOVED_SCALE
            else:
                is_movable = LEAST_MOVED_SCALE <= size <= 1
            if is_movable and shaped(x).shape == op.type.shape:
                return x
    return None


def scales_scores(op: mx.TensorOp) -> bool:
    """Tell whether an op only scales a view that is the queries or the keys of a softmax's scores."""
    x = find_scaled_operand(op.result)
    if x is None or not isinstance(x.owner, mx.ViewOp):
        return False
    users = find_users_through_views(op.result)
    return all(isinstance(user, mx.DotOp) and reaches_softmax(user.result) for user in users)


def reaches_softmax(value: SSAValue) -> bool:
    """Tell whether a value is the scores of a softmax, but for views and elementwise work."""
    frontier = {value}
    for _ in range(MAX_SCORE_STEPS):
        users = {use.operation for each in frontier for use in each.uses}
        if any(isinstance(op, mx.SoftmaxOp | mx.ReduceMaxOp) for op in users):
            return True
        frontier = {op.result for op in users if isinstance(op, mx.ViewOp | mx.ElementwiseOp)}
    return False


def find_forks(ops: Sequence[mx.TensorOp]) -> set[SSAValue]:
    """Find the floats whose uses are expanded apart, so that each would compute them again.

    Uses that meet again, as in x * sigmoid(x), share one expansion. The state of a recurrence is a
    fork: both the next step and this step's result need it.
    """
    groups: dict[SSAValue, Hashable] = {}
    forks: set[SSAValue] = set()
    for op in reversed(ops):
        needed_by: set[Hashable] = set()
        for use in op.result.uses:
            user = use.operation
            ends_group = isinstance(user, mx.ContractionOp | OwnKernel | mx.ConcatOp)
            if isinstance(user, mx.TensorOp) and not ends_group:
                needed_by.add(groups[user.result])
            else:
                needed_by.add((user, use.index))
        groups[op.result] = needed_by.pop() if len(needed_by) == 1 else op.result
        if needed_by and op.type.dtype.is_float:
            source = skip_views(op.result)
            if isinstance(source.owner, mx.TensorOp) and source.owner.operands:
                forks.add(source)
    return forks
