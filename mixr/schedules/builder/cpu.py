"""The builder's methods for the ops of `dialects/simt/cpu.py`, which says what each does."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Region, SSAValue

from mixr.algebra.index import Expr
from mixr.dialects import simt
from mixr.schedules.builder.control_flow import ControlFlowBuilder
from mixr.schedules.builder.value import Value


class CpuBuilder(ControlFlowBuilder):
    @contextmanager
    def parallel(self, tasks: int) -> Iterator[Expr]:
        """Loop over the tasks of a launch, which the pool's threads share."""
        with self._inside(body := Block(arg_types=[i64])):
            yield self.bind_variable(self.wrap(body.args[0]), tasks)
        self.emit(simt.ParallelOp(Region(body)))

    def permute(self, value: Value, positions: Value) -> Value:
        return self.emit_value(simt.PermuteOp(value.ssa, positions.ssa), positions.axes)

    def dot(self, acc: Value, lhs: Value, rhs: Value, **flags: bool) -> Value:
        return self.emit_value(simt.DotOp(acc.ssa, lhs.ssa, rhs.ssa, **flags), acc.axes)

    def prefetch(self, buffer: SSAValue, index: Expr) -> None:
        self.emit(simt.PrefetchOp(buffer, self.index(index).ssa))
