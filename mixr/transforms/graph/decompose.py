"""The `decompose` pass puts built-in ops in the place of each plug-in's op."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from mixr.dialects import functions
from mixr.dialects.interfaces import DECOMPOSED, Decomposable
from mixr.dialects.syntax import get_attr, location_of, to_attr
from mixr.support import limits


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Lower each op of a plug-in to built-in ops."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            decompose_function(function)


class DecomposeOp(RewritePattern):
    """op(x, ..) -> the ops of its decomposition, which may hold further plug-ins' ops."""

    def __init__(self) -> None:
        self.depths: dict[Operation, int] = {}
        """Each new op is inside this many decompositions."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, Decomposable):
            return
        depth = self.depths.get(op, 0) + 1
        limits.NESTING.check(depth, f"the decomposition of {op.name}", location_of(op))
        function = op.build_decomposition().function
        values = dict[SSAValue, SSAValue](zip(function.args, op.operands))
        *body, last = function.body.ops
        new_ops = [inner.clone(values) for inner in body]
        for new in new_ops:
            new.location, self.depths[new] = op.location, depth
        rewriter.replace(op, new_ops, [values[last.operands[0]]])


def decompose_function(function: FuncOp) -> None:
    """Decompose a function's plug-in ops, and record their names on it."""
    if names := {op.name for op in function.body.ops if isinstance(op, Decomposable)}:
        PatternRewriteWalker(DecomposeOp()).rewrite_region(function.body)
        names.update(get_attr(function, DECOMPOSED, ()))
        function.attributes[DECOMPOSED] = to_attr(sorted(names))
