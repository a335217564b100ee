"""Rewrite a `kernel.contract`: as a reduction, transposed, or split into the phases of its stride.

Whether each pays depends on the target, so `schedule` decides them as it lists its candidates.
These patterns apply them in the IR, where the result can be read, edited and scheduled.
"""

from dataclasses import dataclass

from mixr.algebra.kernel_spec import Contract, KernelSpec
from mixr.algebra.phases import split_phases
from mixr.algebra.read_backs import find_read_backs
from mixr.schedules.common.traits import has_little_reuse
from mixr.transforms.kernel.patterns import KernelPass, SpecPattern


@dataclass
class SmallGemmToReduce(SpecPattern):
    """A GEMM too small or too skinny to fill a tile becomes a sum over k for each element."""

    tile: int

    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        if not isinstance(spec, Contract) or not has_little_reuse(spec, self.tile):
            return spec
        if any(store.combiner for store in spec.stores) or find_read_backs(spec):
            return spec  # Only a GEMM's epilogue can combine, or read back.
        return spec.to_map_reduce()


class TransposeGemm(SpecPattern):
    """A GEMM swaps m with n and lhs with rhs. It stores the same values at the same offsets."""

    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        return spec.transpose() if isinstance(spec, Contract) else spec


class SplitPhases(SpecPattern):
    """A transposed convolution of stride s becomes a batch of s plain ones, with no zero terms."""

    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        return split_phases(spec) if isinstance(spec, Contract) else spec


@dataclass(frozen=True)
class SmallGemmToReducePass(KernelPass):
    """Turn each contraction with little reuse into a map_reduce."""

    name = "small-gemm-to-reduce"

    tile: int = 64
    """A result of at most this many elements is small. GPU schedules take 64, and the CPU's 16."""

    def make_pattern(self) -> SpecPattern:
        return SmallGemmToReduce(self.tile)


@dataclass(frozen=True)
class TransposeGemmPass(KernelPass):
    """Swap the two operands of each contraction, with their axes."""

    name = "transpose-gemm"

    def make_pattern(self) -> SpecPattern:
        return TransposeGemm()


@dataclass(frozen=True)
class SplitPhasesPass(KernelPass):
    """Split each transposed convolution into one plain convolution for each phase of its stride."""

    name = "split-phases"

    def make_pattern(self) -> SpecPattern:
        return SplitPhases()
