"""Canonical forms of the graph: standard strides, and chains of views made shorter."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import Rewriter

from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.frontend.graph_builder import typed_op

MAX_PARTS = 64


def _is_pinned(value: SSAValue) -> bool:
    """Whether a signature fixes its strides: it is returned, or passed to a function."""
    return any(not isinstance(use.operation, mx.TensorOp) for use in value.uses)


def _replace(rewriter: PatternRewriter, old: mx.TensorOp, new: Operation) -> None:
    new.location = old.location
    rewriter.replace(old, new)


class ComposeTransposes(RewritePattern):
    """transpose(transpose(x, p), q) -> transpose(x, [p[i] for i in q])"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: mx.TransposeOp, rewriter: PatternRewriter, /) -> None:
        inner = outer.input.owner
        if not isinstance(inner, mx.TransposeOp):
            return
        order = [inner.order[i] for i in outer.order]
        _replace(
            rewriter, outer, mx.TransposeOp.make([inner.input], [outer.type], permutation=order)
        )


class ComposeReshapes(RewritePattern):
    """reshape(reshape(x, a), b) -> reshape(x, b)"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: mx.ReshapeOp, rewriter: PatternRewriter, /) -> None:
        inner = outer.input.owner
        if not isinstance(inner, mx.ReshapeOp):
            return
        _replace(
            rewriter, outer, mx.ReshapeOp.make([inner.input], [outer.type], dims=outer.type.shape)
        )


class DropIdentityViews(RewritePattern):
    """view(x) -> x, if it leaves each element where it is."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, mx.ViewOp) or op.source.shape != op.type.shape:
            return
        if isinstance(op, mx.TransposeOp) and list(op.order) != sorted(op.order):
            return
        if op.source == op.type or not _is_pinned(op.result):
            rewriter.replace(op, [], [op.input])


class SplitWideConcats(RewritePattern):
    """concat(a, b, c, d) -> concat(concat(a, b), concat(c, d)), since each element tests each part."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: mx.ConcatOp, rewriter: PatternRewriter, /) -> None:
        if len(parts := tuple(op.parts)) <= MAX_PARTS:
            return
        width = min(MAX_PARTS, math.isqrt(len(parts)) + 1)
        groups = (parts[i : i + width] for i in range(0, len(parts), width))
        inner = [typed_op("concat", group, op.type, axis=op["axis"]) for group in groups]
        for each in inner:
            each.location = op.location
        rewriter.insert(inner)
        _replace(rewriter, op, op.make([each.result for each in inner], [op.type], axis=op["axis"]))


@dataclass(frozen=True)
class SimplifyViews(ModulePass):
    """Merge transposes and reshapes, split wide concats, and drop views and values that do nothing."""

    name = "simplify-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns = [ComposeTransposes(), ComposeReshapes(), DropIdentityViews(), SplitWideConcats()]
        for function in functions.graphs(op):
            PatternRewriteWalker(GreedyRewritePatternApplier(patterns)).rewrite_region(
                function.body
            )


@dataclass(frozen=True)
class InferShapes(ModulePass):
    """Give each intermediate the strides that its op's shape rule infers."""

    name = "infer-shapes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            for inner in function.body.ops:
                if not isinstance(inner, mx.TensorOp) or _is_pinned(inner.result):
                    continue
                if (inferred := inner.infer()) != inner.type:
                    Rewriter.replace_value_with_new_type(inner.result, inferred)
