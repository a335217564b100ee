"""Spell a small product as a sum, so that a GPU runs one step of a recurrent layer as one kernel.

Each gate of a step reads other columns of the product. As a GEMM, that needs a second launch, which takes
as long as the work. As sums, all gates are in one kernel, which `schedules/gpu/gated_products.py` tiles.
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.algebra import hints
from mixr.dialects import dims, functions
from mixr.dialects import migraphx as mx
from mixr.dialects.control import STEP
from mixr.dialects.migraphx import shaped
from mixr.frontend.graph_builder import GraphBuilder

MAX_TERMS = 1 << 22
"""With more multiply-adds, each row's own pass over the weights would take longer than a launch."""


def spell_small_products(function: FuncOp) -> None:
    if functions.PERF_CONFIG in function.attributes:
        return
    with hints.expecting(dims.read_scenario(function)):
        small = [op for op in function.body.ops if isinstance(op, mx.DotOp) and _is_small(op)]
    for op in small:
        builder = GraphBuilder()
        total = _build_sum(builder, op)
        for each in (ops := [*builder.block.ops]):
            each.detach()
            each.location = op.location
        Rewriter.insert_op(ops, InsertPoint.before(op))
        op.result.replace_all_uses_with(total)
        Rewriter.erase_op(op)
        function.attributes[STEP] = UnitAttr()


def _is_small(op: mx.DotOp) -> bool:
    """One row reads the weights once in either form, so it may have any length."""
    weights = shaped(op.rhs)
    if any(x.rank != 2 or not x.dtype.is_float for x in op.inputs) or weights.is_symbolic:
        return False
    if not (rows := hints.find_upper_bound(op.type.shape[0])) or not weights.count:
        return False
    return rows == 1 or rows * weights.count <= MAX_TERMS


def _build_sum(builder: GraphBuilder, op: mx.DotOp) -> SSAValue:
    (rows, columns), depth, wide = op.type.shape, op.num_terms, op.type.dtype.computed
    lhs = builder.reshape(builder.op("convert", op.lhs, dtype=wide), rows, 1, depth)
    rhs = builder.reshape(
        builder.transpose(builder.op("convert", op.rhs, dtype=wide), 1, 0), 1, columns, depth
    )
    terms = builder.op("mul", *(builder.broadcast(x, (rows, columns, depth)) for x in (lhs, rhs)))
    total = builder.reshape(builder.op("reduce_sum", terms, axes=[2]), rows, columns)
    return builder.op("convert", total, dtype=op.type.dtype)
