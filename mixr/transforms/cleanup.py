"""The passes `canonicalize` and `cse` run xDSL's drivers, which follow each op's traits."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import cse

from mixr.transforms.graph.rounding_marks import mark_roundings


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Apply each op's canonicalization patterns, fold constants and erase dead ops."""

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        CanonicalizePass().apply(ctx, op)


@dataclass(frozen=True)
class EliminateCommonSubexpressions(ModulePass):
    """Compute equal ops once, and erase dead ones."""

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with mark_roundings(op):
            cse(op)
