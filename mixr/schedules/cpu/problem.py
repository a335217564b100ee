"""A contraction as the CPU's schedules see it: groups of axes, and where each operand comes from."""

from dataclasses import dataclass, replace
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.index import volume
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

    form: Contract
    cpu: Cpu

    @staticmethod
    def depthwise(form: Contract, cpu: Cpu) -> "Problem | None":
        """A convolution with one filter for each channel. Its channels serve as columns."""
        for side in form, form.transposed():
            if not side.columns and side.batch and windows_of(side):
                *batch, channel = sorted(side.batch, key=lambda axis: axis.extent)
                if channel.extent >= 4:
                    return Problem(replace(side, batch=tuple(batch), columns=(channel,)), cpu)
        return None

    @cached_property
    def is_depthwise(self) -> bool:
        return not self.form.lhs.vars.isdisjoint(self.form.columns)

    @cached_property
    def factors(self) -> Factors:
        form = self.form
        if self.is_depthwise:
            return Factors(form.accumulator, form.accumulator)
        return Factors.of(self.cpu, form.accumulator, form.lhs, form.rhs)

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.form)

    @cached_property
    def windows(self) -> list[Window]:
        folded = {axis for store in self.form.stores for axis in self.form.folded(store)}
        found = [w for w in windows_of(self.form) if w.row not in folded or len(folded) == 1]
        # A dot instruction needs a depth axis along which the patch is contiguous.
        return found[self.factors.together > 1 and len(found) == len(self.form.depth) :]

    @cached_property
    def taps(self) -> list[Group]:
        return [(window.tap,) for window in self.windows]

    @cached_property
    def rows(self) -> list[Group]:
        form, apart = self.form, [window.row for window in self.windows]
        groups = grouped(form.rows, indices_of(form.lhs), apart)
        while volume(groups[-1]) % form.longest_fold(form.rows):
            groups[-2:] = [groups[-2] + groups[-1]]
        return groups

    @cached_property
    def depth(self) -> list[Group]:
        form = self.form
        indices = indices_of(form.lhs) + ([] if self.is_prepared else indices_of(form.rhs))
        groups = grouped(form.depth, indices, [window.tap for window in self.windows])
        # With the taps innermost, LLVM would keep the pixels that rows share, and run out of registers.
        return sorted(groups, key=lambda group: group not in self.taps)

    @cached_property
    def has_few_rows(self) -> bool:
        """Then each right factor is used once, and its bytes are what counts."""
        return volume(self.form.rows) <= MOST_ROWS

    @cached_property
    def is_prepared(self) -> bool:
        """Whether the right operand is packed once, ahead of all calls."""
        rhs = self.form.rhs
        widened = any(x.type.bits < rhs.type.bits for x in scalar.loads([rhs]))
        return is_constant(rhs) and not (self.has_few_rows and widened and rhs.type.is_float)

    @cached_property
    def right(self) -> Scalar:
        """As it is packed."""
        rhs = self.form.rhs
        stays = self.has_few_rows and rhs.type.is_float and rhs.type.bits == 16
        return rhs if stays else cast(rhs, self.factors.dtype)

    @cached_property
    def reads_right_in_place(self) -> bool:
        contiguous = distance(self.form.rhs, self.form.columns) == 1
        return self.has_few_rows and contiguous and not self.is_prepared

    @cached_property
    def reads_left_in_place(self) -> bool:
        lhs = self.form.lhs
        plain = isinstance(lhs, Load) and not lhs.guards and lhs.type is self.factors.accumulator
        along_depth = distance(lhs, self.depth[-1]) == 1
        return plain and along_depth and self.factors.together == 1 and not self.is_depthwise
