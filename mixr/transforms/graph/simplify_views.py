"""These passes give a graph shorter chains of views, and the strides that its ops infer."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import AffineMapAttr, ModuleOp
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import Rewriter

from mixr.algebra import hints, sizes
from mixr.dialects import dims, functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.base import has_fixed_strides
from mixr.dialects.migraphx.views import ComposeReshapes, ComposeTransposes, DropIdentityViews
from mixr.transforms.graph.gates import SplitGatedProducts

MAX_PARTS = 64


class SplitWideConcats(RewritePattern):
    """concat(a, b, c, d) -> concat(concat(a, b), concat(c, d)), since each element tests each part."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: mx.ConcatOp, rewriter: PatternRewriter, /) -> None:
        if len(parts := tuple(op.parts)) <= MAX_PARTS:
            return
        width = min(MAX_PARTS, math.isqrt(len(parts)) + 1)
        groups = (parts[i : i + width] for i in range(0, len(parts), width))
        inner = [mx.ConcatOp.build_inferred(group, op.type, axis=op.axis) for group in groups]
        outer = mx.ConcatOp.make([each.result for each in inner], [op.type], axis=op.axis)
        for each in (*inner, outer):
            each.location = op.location
        rewriter.replace(op, [*inner, outer])


class ConcatToRoll(RewritePattern):
    """concat(x[s:], x[:s]) -> reindex(x, (i + s) mod n), which reads each element once."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: mx.ConcatOp, rewriter: PatternRewriter, /) -> None:
        match [part.owner for part in op.parts]:
            case [mx.SliceOp() as tail, mx.SliceOp() as head] if tail.input is head.input:
                axis, shape = op.along, op.type.shape
            case _:
                return
        shift = tail.spans[axis].start
        is_roll = head.spans[axis] == (0, shift) and tail.source.shape == shape
        if not is_roll:
            return
        symbols = [n for n in (shift, shape[axis]) if sizes.is_symbolic(n)]
        offset, length = (
            AffineExpr.symbol(symbols.index(n)) if n in symbols else AffineExpr.constant(n)
            for n in (shift, shape[axis])
        )
        indices = [AffineExpr.dimension(i) for i in range(len(shape))]
        indices[axis] = AffineBinaryOpExpr(AffineBinaryOpKind.Mod, indices[axis] + offset, length)
        rolled = AffineMapAttr(AffineMap(len(shape), len(symbols), tuple(indices)))
        roll = mx.ReindexOp.make([tail.input], [op.type], map=rolled, symbols=symbols or None)
        roll.location = op.location
        rewriter.replace(op, roll)


@dataclass(frozen=True)
class SimplifyViews(ModulePass):
    """Merge transposes and reshapes, simplify concats, and drop views and values that do nothing."""

    name = "simplify-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns: list[RewritePattern] = [
            ComposeTransposes(),
            ComposeReshapes(),
            DropIdentityViews(),
        ]
        patterns += [ConcatToRoll(), SplitWideConcats(), SplitGatedProducts()]
        for function in functions.graphs(op):
            dims.derive_requirements(function)
            walker = PatternRewriteWalker(GreedyRewritePatternApplier(patterns))
            with hints.expecting(dims.read_scenario(function)):
                walker.rewrite_region(function.body)


@dataclass(frozen=True)
class InferShapes(ModulePass):
    """Give each intermediate the strides that its op's shape rule infers."""

    name = "infer-shapes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            for inner in function.body.ops:
                if not isinstance(inner, mx.TensorOp) or has_fixed_strides(inner.result):
                    continue
                if (inferred := inner.infer()) != inner.type:
                    Rewriter.replace_value_with_new_type(inner.result, inferred)
