"""Work out what kernels must do so that each value has one number.

The dialect says which values every use must see rounded. This file says where to round them, and
where the shortcuts that change a last bit would show: a reciprocal, an approximate function, a
fused multiply-add, or a sum that is taken twice in different orders.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from xdsl.ir import Operation, SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import find_decisive_values, find_rounded_values, is_selection
from mixr.dialects.migraphx.traits import OftenExact


class Numerics:
    """This class holds the needs of a graph, if the values in `stored` go to memory in their own types."""

    def __init__(self, ops: Sequence[mx.TensorOp], stored: Collection[SSAValue]):
        self.ops = ops
        self.required = find_rounded_values(ops, stored)
        """Every use must see these values rounded, even inside an attention."""
        factors = [v for op in ops if isinstance(op, mx.ContractionOp) for v in op.operands]
        narrow_factors = [v for v in factors if mx.shaped(v).dtype.is_narrow_float]
        self.narrowed = self.required | _trace_back(ops, narrow_factors, is_selection)
        """This set adds the operands that a contraction rounds."""
        self.rounded = {
            value
            for value in self.narrowed
            if not all(self.rounds_later(use.operation) for use in value.uses)
        }
        """These narrowed values are rounded as soon as they are computed."""
        self.decisive = find_decisive_values(ops)
        """These values are computed op by op, with no shortcut."""
        edges = [v for op in ops if (v := op.domain_edge) and v not in op.discontinuous_operands]
        self.near_edges = _trace_back(
            ops, edges, lambda op: is_selection(op) or op.has_trait(OftenExact)
        )
        """These values must be exact where they can be: `sqrt(1 - a / 41)` is 0 at 41, not NaN."""

    def rounds_later(self, user: Operation) -> bool:
        """Tell whether an op gives the same for a wide operand, since it or what follows rounds."""
        if not isinstance(user, mx.TensorOp):
            return True
        if isinstance(user, mx.ContractionOp):
            return len(user.operands) == 2  # One with scales multiplies first.
        # Rounding keeps order, but for the 8-bit types that overflow to NaN.
        compares = isinstance(user, mx.ElementwiseOp | mx.ReduceOp | mx.ScatterOp | mx.AnyTopKOp)
        may_reorder = user.type.dtype.bits < 16 and compares
        return user.result in self.narrowed and is_selection(user) and not may_reorder

    def find_compared_values(self, computed_once: Collection[SSAValue]) -> set[SSAValue]:
        """Find the values that must come out the same each time that they are computed.

        They are those that decide something or may meet their own maximum or minimum, and all that
        they are made from, as far back as the values that are `computed_once`.
        """
        extremes = [op.input for op in self.ops if isinstance(op, mx.ReduceMaxOp | mx.ReduceMinOp)]
        selected = _trace_back(
            self.ops, extremes, lambda op: is_selection(op) or isinstance(op, mx.ConvertOp)
        )
        shared = [value for value in selected if value.has_more_than_one_use()]
        seeds = [*self.decisive, *shared]
        return _trace_back(self.ops, seeds, lambda op: op.result not in computed_once)

    def find_recomputed_values(self, computed_once: Collection[SSAValue]) -> set[SSAValue]:
        """Find the values that each of several uses may compute for itself."""
        values = {op.result for op in self.ops}.difference(computed_once)
        shared = [value for value in values if value.has_more_than_one_use()]
        return _trace_back(self.ops, shared, lambda op: op.result in values) & values


def is_shared(value: SSAValue) -> bool:
    """Tell whether a value, or one that it selects its elements from, has several uses."""
    values = [value]
    while values:
        op = (value := values.pop()).owner
        if not isinstance(op, mx.TensorOp) or isinstance(op, mx.LiteralOp):
            continue
        if value.has_more_than_one_use():
            return True
        if isinstance(op, mx.ViewOp | mx.ReindexOp | mx.NegOp | mx.WhereOp):
            values += op.operands[-2:]
        elif isinstance(op, mx.ConcatOp | mx.PadOp):
            values += op.operands
    return False


def _trace_back(
    ops: Sequence[mx.TensorOp], values: Iterable[SSAValue], passes: Callable[[mx.TensorOp], bool]
) -> set[SSAValue]:
    """Find the values, and what they are made from by the ops that pass."""
    found = set(values)
    for op in reversed(ops):
        if op.result in found and passes(op):
            found.update(op.operands)
    return found
