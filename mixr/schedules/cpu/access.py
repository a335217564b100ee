"""Loads and stores of SIMD vectors. Masks and gathers are slow, so most accesses avoid both."""

from collections.abc import Callable, Sequence
from math import gcd

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import Bound, Expr, Guards, guards, volume
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import i64
from mixr.schedules.builder import (
    Builder,
    Cell,
    Element,
    Value,
    arranged,
    grid,
    power_of_two_within,
    split_static,
)
from mixr.schedules.common.access import Memory
from mixr.schedules.common.evaluate import Evaluator
from mixr.targets import Cpu

LINE_BYTES = 64


class Vectors(Memory):
    """A guarded access tests its two ends. Only where just some elements are inside is it masked."""

    def load(self, buffer: SSAValue, offset: Expr, when: Guards = ()) -> Value:
        if not when:
            return self._covered(buffer, offset) or super().load(buffer, offset)
        axes, plain = self._axes(offset, when), super().load
        loaded = Cell(self.b.constant(dtype_of(buffer.type), 0, axes))

        def access(left: Guards) -> None:
            fixed, moving = split_static(offset)
            low, high = fixed.bounds
            if not left:
                loaded.value = self.load(buffer, offset)
            elif self.b.axes_of(moving) or not volume(axes) <= high - low < 4 * volume(axes):
                loaded.value = plain(buffer, offset, left)
            else:  # It would be a gather. What a guard hides may be read, if it is in the buffer.
                room = Bound(moving + low, max(0, length_of(buffer.type) - (high - low)))
                with self.b.when(inside := self.b.holds((room,)), [loaded]):
                    loaded.value = self.b.holds(left).choose(
                        self.load(buffer, offset), loaded.value
                    )
                with self.b.when(inside ^ 1, [loaded]):
                    loaded.value = plain(buffer, offset, left)

        self._by_cases(when, access, [loaded])
        return loaded.value.over(axes)

    def store(self, value: Value, buffer: SSAValue, offset: Expr, when: Guards = ()) -> None:
        plain = super().store
        self._by_cases(when, lambda left: plain(value, buffer, offset, left), [])

    def prefetch(self, buffer: SSAValue, offset: Expr) -> None:
        """It may be out of bounds."""
        self.b.effect(simt.PrefetchOp, buffer, self.b.index(offset))

    def _by_cases(
        self, when: Guards, access: Callable[[Guards], None], state: Sequence[Cell]
    ) -> None:
        b, every, some, mixed, always_masked = self.b, [], [], [], []
        for guard in when:
            fixed, moving = split_static(guard.index)
            (low, high), unit = fixed.bounds, gcd(moving.alignment, guard.limit)
            if b.axes_of(moving) or not moving.terms or high - low >= guard.limit:
                always_masked.append(guard)
                continue
            every.append(Bound(moving + low, guard.limit - (high - low)))
            if low // unit == high // unit:
                some.append(every[-1])
            else:
                some.append(Bound(moving + high, guard.limit + (high - low)))
                mixed.append(guard)
        if not every:
            return access(when)
        with b.when(inside := b.holds(guards(every)), state):
            access(tuple(always_masked))
        if mixed:
            with b.when(b.holds(guards(some)) & (inside ^ 1), state):
                access((*always_masked, *mixed))

    def _covered(self, buffer: SSAValue, offset: Expr) -> Value | None:
        """Elements with small gaps between them, or in runs of odd length, from whole vectors."""
        fixed, moving = split_static(offset)
        axes, dtype = arranged(fixed.vars), dtype_of(buffer.type)
        if self.b.axes_of(moving) or not axes:
            return None
        wanted = fixed.evaluate(grid(axes))
        distinct = np.unique(wanted)
        clusters = np.split(distinct, np.flatnonzero(np.diff(distinct) > 4) + 1)
        shortest = min(int(each[-1] - each[0]) + 1 for each in clusters)
        run = min(self.run_bytes // dtype.bytes, power_of_two_within(shortest))
        if run == 1:
            return None
        starts = [
            min(start, int(each[-1]) + 1 - run)
            for each in clusters
            for start in range(each[0], each[-1] + 1, run)
        ]
        moved, index = (Element("moved", run * len(starts)),), self.b.index(moving)
        loaded = self.b.result(simt.LoadOp, dtype, moved, buffer, index, offsets=starts)
        which = np.searchsorted(np.array(starts) + run, wanted, side="right")
        return loaded.pick(which * run + wanted - np.array(starts)[which], axes)


class Core(Evaluator):
    """Builds one CPU kernel."""

    memory: Vectors

    def __init__(self, cpu: Cpu):
        self.b, self.cpu = Builder(i64), cpu
        self.memory = Vectors(self.b, cpu.vector_bytes)  # pyright: ignore[reportIncompatibleVariableOverride]
