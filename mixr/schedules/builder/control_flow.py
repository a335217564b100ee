"""The part of the builder that makes `scf` loops and branches from `with` statements."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block

from mixr.algebra.index import ZERO, Expr
from mixr.schedules.builder.indices import IndexBuilder
from mixr.schedules.builder.value import IterArg, Value


class ControlFlowBuilder(IndexBuilder):
    @contextmanager
    def for_range(
        self, start: Value, stop: Value, step: int = 1, state: Sequence[IterArg] = ()
    ) -> Iterator[Value]:
        """Loop between bounds that are known only at run time, and carry the `state`."""
        initial = [arg.value for arg in state]
        types: list[Attribute] = [start.ssa.type, *(value.ssa.type for value in initial)]
        body = Block(arg_types=types)
        with self._inside(body):
            for arg, argument in zip(state, body.args[1:]):
                arg.value = self.wrap(argument, arg.value.axes)
            yield self.wrap(body.args[0])
            self._yield(state, initial)
        stride = self.constant(start.dtype, step)
        loop = self.emit(scf.ForOp(start.ssa, stop.ssa, stride.ssa, [v.ssa for v in initial], body))
        for arg, first, result in zip(state, initial, loop.results):
            arg.value = self.wrap(result, first.axes)

    @contextmanager
    def loop(self, count: int, state: Sequence[IterArg] = ()) -> Iterator[Expr]:
        """Loop over [0, count). A single iteration is emitted without a loop."""
        if count == 1:
            yield ZERO
            return
        stop = self.index(ZERO + count)
        with self.for_range(self.constant(stop.dtype, 0), stop, 1, state) as i:
            yield self.bind_variable(i, count)

    @contextmanager
    def if_then(self, condition: Value, state: Sequence[IterArg] = ()) -> Iterator[None]:
        """Branch on a condition. Where it fails, the `state` stays as it is."""
        before = [arg.value for arg in state]
        with self._inside(body := Block()):
            yield
            self._yield(state, before)
        skipped = [Block([scf.YieldOp(*(value.ssa for value in before))])] if state else None
        branch = self.emit(scf.IfOp(condition.ssa, [v.ssa.type for v in before], [body], skipped))
        for arg, value, result in zip(state, before, branch.results):
            arg.value = self.wrap(result, value.axes)

    @contextmanager
    def or_else(self) -> Iterator[None]:
        """Add the other branch to the `if_then` that has just ended, which has no state."""
        branch = self.block.last_op
        assert isinstance(branch, scf.IfOp)
        with self._inside(body := Block()):
            yield
            self.emit(scf.YieldOp())
        branch.false_region.add_block(body)

    def _yield(self, state: Sequence[IterArg], initial: Sequence[Value]) -> None:
        final = [arg.value.broadcast(first.axes).ssa for arg, first in zip(state, initial)]
        self.emit(scf.YieldOp(*final))
