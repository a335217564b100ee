"""Prepare a loop nest for a processor that has no arithmetic on floats under 32 bits."""

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, ModuleOp, f32
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)

from mixr.targets import Cpu
from mixr.transforms.loops.conversions import FLOAT_CASTS, ExpandFloatCast

MOVES = {"arith.constant", "arith.select", "arith.bitcast", *FLOAT_CASTS}


def legalize(module: ModuleOp, target: Cpu) -> None:
    patterns = [ComputeInF32(), ExpandFloatCast(target.native_floats)]
    PatternRewriteWalker(GreedyRewritePatternApplier(patterns, dce_enabled=False)).rewrite_module(
        module
    )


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
