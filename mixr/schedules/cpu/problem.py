"""A contraction as the CPU's schedules see it: groups of axes, and where each operand comes from."""

from dataclasses import dataclass, replace
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load, Scalar, cast
from mixr.schedules.cpu.boxes import Group, grouped, indices_of
from mixr.schedules.cpu.epilogue import Epilogue
from mixr.schedules.cpu.factors import Factors
from mixr.schedules.cpu.staging import distance, is_constant
from mixr.schedules.cpu.tiles import MOST_ROWS
from mixr.schedules.cpu.windows import Window, windows_of
from mixr.targets import Cpu


@dataclass(frozen=True)
class Problem:
    """Vectors run along the columns. In a depthwise problem, both operands depend on those."""

    spec: Contract
    cpu: Cpu

    @staticmethod
    def depthwise(spec: Contract, cpu: Cpu) -> "Problem | None":
        """A convolution with one filter for each channel. Its channels serve as columns."""
        for side in spec, spec.transpose():
            if not side.n and side.batch and windows_of(side):
                *batch, channel = sorted(side.batch, key=lambda axis: axis.extent)
                if channel.extent >= 4:
                    return Problem(replace(side, batch=tuple(batch), n=(channel,)), cpu)
        return None

    @cached_property
    def is_depthwise(self) -> bool:
        return not self.spec.lhs.vars.isdisjoint(self.spec.n)

    @cached_property
    def factors(self) -> Factors:
        spec = self.spec
        if self.is_depthwise:
            return Factors(spec.accumulator, spec.accumulator)
        return Factors.of(self.cpu, spec.accumulator, spec.lhs, spec.rhs)

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.spec)

    @cached_property
    def windows(self) -> list[Window]:
        folded = {
            axis for store in self.spec.stores for axis in self.spec.find_combined_axes(store)
        }
        found = [w for w in windows_of(self.spec) if w.row not in folded or len(folded) == 1]
        # A dot instruction needs a depth axis along which the patch is contiguous.
        return found[self.factors.together > 1 and len(found) == len(self.spec.k) :]

    @cached_property
    def taps(self) -> list[Group]:
        return [(window.tap,) for window in self.windows]

    @cached_property
    def rows(self) -> list[Group]:
        spec, apart = self.spec, [window.row for window in self.windows]
        groups = grouped(spec.m, indices_of(spec.lhs), apart)
        while num_points(groups[-1]) % spec.count_combined(spec.m):
            groups[-2:] = [groups[-2] + groups[-1]]
        return groups

    @cached_property
    def depth(self) -> list[Group]:
        spec = self.spec
        indices = indices_of(spec.lhs) + ([] if self.is_prepared else indices_of(spec.rhs))
        groups = grouped(spec.k, indices, [window.tap for window in self.windows])
        # With the taps innermost, LLVM would keep the pixels that rows share, and run out of registers.
        return sorted(groups, key=lambda group: group not in self.taps)

    @cached_property
    def has_few_rows(self) -> bool:
        """Then each right factor is used once, and its bytes are what counts."""
        return num_points(self.spec.m) <= MOST_ROWS

    @cached_property
    def is_prepared(self) -> bool:
        """Whether the right operand is packed once, ahead of all calls."""
        rhs = self.spec.rhs
        widened = any(x.type.bits < rhs.type.bits for x in scalar.find_loads([rhs]))
        return is_constant(rhs) and not (self.has_few_rows and widened and rhs.type.is_float)

    @cached_property
    def right(self) -> Scalar:
        """As it is packed."""
        rhs = self.spec.rhs
        stays = self.has_few_rows and rhs.type.is_float and rhs.type.bits == 16
        return rhs if stays else cast(rhs, self.factors.dtype)

    @cached_property
    def reads_right_in_place(self) -> bool:
        contiguous = distance(self.spec.rhs, self.spec.n) == 1
        return self.has_few_rows and contiguous and not self.is_prepared

    @cached_property
    def reads_left_in_place(self) -> bool:
        lhs = self.spec.lhs
        plain = isinstance(lhs, Load) and not lhs.predicate and lhs.type is self.factors.accumulator
        along_depth = distance(lhs, self.depth[-1]) == 1
        return plain and along_depth and self.factors.together == 1 and not self.is_depthwise
