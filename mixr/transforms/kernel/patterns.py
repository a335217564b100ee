"""What the patterns on kernel ops share: reading an op as a spec, and writing the new one back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from mixr.algebra import hints
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects import dims, functions, kernel
from mixr.dialects.kernel import spec as kernel_spec


class SpecPattern(RewritePattern, ABC):
    """A spec pattern rewrites one kernel op into another that stores the same values."""

    @abstractmethod
    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        """Return the new spec, or an equal one to leave the op alone."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.KernelOp, rewriter: PatternRewriter) -> None:
        spec = kernel_spec.read(op)
        if (rewritten := self.rewrite_spec(spec)) != spec:
            replace_kernel(op, rewritten, rewriter)


def replace_kernel(op: kernel.KernelOp, spec: KernelSpec, rewriter: PatternRewriter) -> None:
    """Replace an op by that of a spec over SSA buffers. Its location and attributes carry over."""
    new = kernel_spec.write(spec, lambda buffer: buffer)
    new.location, new.attributes = op.location, dict(op.attributes)
    rewriter.replace(op, new)


def apply_patterns(patterns: Sequence[RewritePattern], ops: Iterable[Operation]) -> None:
    """Apply to each op, once, the first pattern that matches it.

    xDSL's walker would also visit every op inside each kernel, and print the module on an error.
    """
    for op in ops:
        rewriter = PatternRewriter(op)
        for pattern in patterns:
            pattern.match_and_rewrite(op, rewriter)
            if rewriter.has_done_action:
                break


@dataclass(frozen=True)
class KernelPass(ModulePass, ABC):
    """A kernel pass applies one pattern to each kernel op, in order."""

    @abstractmethod
    def make_pattern(self) -> RewritePattern: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.list_lowerable(op):
            ops = [inner for inner in function.body.ops if isinstance(inner, kernel.KernelOp)]
            with hints.expecting(dims.read_scenario(function)):
                apply_patterns([self.make_pattern()], ops)
