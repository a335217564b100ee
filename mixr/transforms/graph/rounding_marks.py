"""Keep `cse` from merging two values that are computed alike but rounded differently.

A narrow float is rounded for all of its uses if any use could tell. So of two equal products, the
one that feeds a floor is rounded and the other is not, and merging them would change a result.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.base import has_fixed_strides
from mixr.dialects.migraphx.rounding import find_decisive_values, find_rounded_values
from mixr.dialects.syntax import to_attr

MARK = "mixr.rounding"


@contextmanager
def mark_roundings(module: ModuleOp) -> Iterator[None]:
    """Give ops an attribute that says that they are rounded, for as long as the block runs."""
    marked = [op for function in functions.graphs(module) for op in _mark_function(function)]
    try:
        yield
    finally:
        for op in marked:
            del op.attributes[MARK]


def _mark_function(function: FuncOp) -> list[mx.TensorOp]:
    ops = [op for op in function.body.ops if isinstance(op, mx.TensorOp)]
    leaving = [op.result for op in ops if has_fixed_strides(op.result)]
    factors = [value for op in ops if isinstance(op, mx.ContractionOp) for value in op.operands]
    rounded = find_rounded_values(ops, [*leaving, *factors])
    decisive = find_decisive_values(ops, enters_plugins=True)
    # A literal, and a move of a value that is rounded already, are the same either way.
    exact = set[SSAValue](function.args)
    marked = []
    for op in ops:
        if isinstance(op, mx.LiteralOp | mx.MoveOp) and exact.issuperset(op.operands):
            exact.add(op.result)
        elif op.result in rounded or (op.result in decisive and op.type.dtype.is_narrow_float):
            op.attributes[MARK] = to_attr("rounded")
            marked.append(op)
    return marked
