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
from mixr.dtypes import f32
from mixr.frontend.graph_builder import GraphBuilder
from mixr.schedules.common.traits import SHORT_ROW
from mixr.schedules.gpu.gated_products import MAX_PRODUCTS

MAX_TERMS = 1 << 22
"""With more multiply-adds, each row's own pass over the weights would take longer than a launch."""
MAX_GATED_TERMS = 1 << 27
"""Tiles of gates reuse the weights. On an H200 they beat a GEMM and a second launch up to here."""
UNBOUNDED_ROWS = 512
"""A batch with no upper bound counts as this many rows."""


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
    rows, is_gated = hints.find_upper_bound(op.type.shape[0]), _is_tiled_as_gates(op)
    if rows is None:
        return is_gated and UNBOUNDED_ROWS * weights.count <= MAX_GATED_TERMS
    terms = rows * weights.count
    return terms > 0 and (rows == 1 or terms <= (MAX_GATED_TERMS if is_gated else MAX_TERMS))


def _is_tiled_as_gates(op: mx.DotOp) -> bool:
    """Tell whether a product is only cut into a few gates, which `gated_products.py` then takes."""
    users = [use.operation for use in op.result.uses]
    while len(users) == 1 and isinstance(users[0], mx.AddOp):
        users = [use.operation for use in users[0].result.uses]
    is_cut = all(isinstance(user, mx.SliceOp) for user in users)
    is_tiled = op.type.dtype.computed is f32 and op.num_terms > SHORT_ROW
    return is_cut and is_tiled and 1 < len(users) <= MAX_PRODUCTS


def _build_sum(builder: GraphBuilder, op: mx.DotOp) -> SSAValue:
    (rows, columns), depth, wide = op.type.shape, op.num_terms, op.type.dtype.computed
    lhs = builder.reshape(builder.op("convert", op.lhs, dtype=wide), rows, 1, depth)
    rhs = builder.reshape(
        builder.transpose(builder.op("convert", op.rhs, dtype=wide), 1, 0), 1, columns, depth
    )
    terms = builder.op("mul", *(builder.broadcast(x, (rows, columns, depth)) for x in (lhs, rhs)))
    total = builder.reshape(builder.op("reduce_sum", terms, axes=[2]), rows, columns)
    return builder.op("convert", total, dtype=op.type.dtype)
