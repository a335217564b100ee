"""Split a kernel's reduction over blocks, through a workspace. The parts are joined in a fixed order.

`schedule` applies this where an estimate, a pin or the tuner calls for it. The pattern applies it in
the IR, where the result can be read, edited and scheduled.
"""

from dataclasses import dataclass

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce
from mixr.algebra.read_backs import split_stages
from mixr.dialects import kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.support.errors import Error
from mixr.transforms.kernel.parts import list_new_allocs
from mixr.transforms.kernel.patterns import KernelPass
from mixr.transforms.kernel.split_products import split_k, split_kv
from mixr.transforms.kernel.split_rows import split_map_reduce


def split_reductions(spec: KernelSpec, parts: int) -> list[KernelSpec]:
    """Return the kernels that do one's work in about so many parts, or one kernel if it has none."""
    match spec:
        case MapReduce():
            return [*split_map_reduce(spec, parts)]
        case Contract():
            first, followers = split_stages(spec)
            kernels = split_k(first, parts)
            return [*kernels, *followers] if len(kernels) > 1 else [spec]
        case Attention():
            return split_kv(spec, parts)
        case _:
            return [spec]


@dataclass
class SplitReductions(RewritePattern):
    """A kernel becomes one that reduces parts into a workspace, and those that finish from there."""

    parts: int

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.KernelOp, rewriter: PatternRewriter) -> None:
        specs = split_reductions(kernel_spec.read(op), self.parts)
        if len(specs) == 1:
            return
        allocs = [alloc for spec in specs for alloc in list_new_allocs(spec)]
        kernels = [kernel_spec.write(spec, lambda buffer: buffer) for spec in specs]
        for new in kernels:
            new.location = op.location
        kernels[0].attributes = dict(op.attributes)
        rewriter.replace(op, [*allocs, *kernels])


@dataclass(frozen=True)
class SplitReductionsPass(KernelPass):
    """Split each long reduction, each GEMM's k and each attention's keys into parts."""

    name = "split-reductions"

    parts: int = 4
    """A sum gets about this many parts: more, if they then divide it more evenly."""

    def make_pattern(self) -> RewritePattern:
        if self.parts < 2:
            raise Error(f"split-reductions needs at least 2 parts, but has {self.parts}")
        return SplitReductions(self.parts)
