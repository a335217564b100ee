"""Rewrite what the back end for loop nests lacks: atomics, and arithmetic on floats under 32 bits."""

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import AnyFloat, ModuleOp, f32
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from mixr.dialects import upstream
from mixr.targets import Cpu
from mixr.transforms.loops.conversions import FLOAT_CASTS, ExpandFloatCast

MOVES = {"arith.constant", "arith.select", "arith.bitcast", *FLOAT_CASTS}


def legalize(module: ModuleOp, target: Cpu) -> None:
    patterns = [ExpandAtomic(), ComputeInF32(), ExpandFloatCast(target.native_floats)]
    PatternRewriteWalker(GreedyRewritePatternApplier(patterns, dce_enabled=False)).rewrite_module(
        module
    )


class ExpandAtomic(RewritePattern):
    """A nest runs on one thread, so a `memref.atomic_rmw` is a load, an op and a store."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: upstream.AtomicRMWOp, rewriter: PatternRewriter, /) -> None:
        kind, old = op.KINDS[op.kind.value.data], memref.LoadOp.get(op.memref, op.indices)
        ops: list[Operation] = [old]
        new = op.value
        if kind != "assign":
            combiner = upstream.OPS.get(f"arith.{kind}") or upstream.OPS[f"arith.{kind}i"]
            ops.append(combiner.create(operands=[old.res, new], result_types=[new.type]))
            new = ops[-1].results[0]
        ops.append(memref.StoreOp.get(new, op.memref, op.indices))
        for each in ops:
            each.location = op.location
        rewriter.replace(op, ops, [old.res])


class ComputeInF32(RewritePattern):
    """op(x : f16) -> truncf(op(extf(x))). `lower-to-loops` makes no such op, but an edit may."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.dialect_name() not in ("arith", "math") or op.name in MOVES:
            return
        if not any(map(_is_narrow, (*op.operand_types, *op.result_types))):
            return

        def insert(new: Operation) -> SSAValue:
            new.location = op.location
            return rewriter.insert(new).results[0]

        operands = [insert(arith.ExtFOp(x, f32)) if _is_narrow(x.type) else x for x in op.operands]
        declared = op.result_types[0]
        types = [f32 if _is_narrow(declared) else declared]
        result = insert(
            type(op).create(operands=operands, result_types=types, properties=op.properties)
        )
        if isinstance(declared, AnyFloat) and _is_narrow(declared):
            result = insert(arith.TruncFOp(result, declared))
        rewriter.replace(op, [], [result])


def _is_narrow(type: Attribute) -> bool:
    return isinstance(type, AnyFloat) and type.bitwidth < 32
