"""Loads and stores of SIMD vectors. Masks and gathers are slow, so most accesses avoid both."""

from collections.abc import Callable, Sequence
from math import gcd

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, Predicate, RangeCheck, num_points, simplify_predicate
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import i64
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    enumerate_coordinates,
    previous_power_of_two,
    sort_axes,
    split_static,
)
from mixr.schedules.common.access import Memory
from mixr.schedules.common.evaluate import Evaluator
from mixr.targets import Cpu

LINE_BYTES = 64


class Vectors(Memory):
    """A guarded access tests its two ends. Only where just some elements are inside is it masked."""

    def load(self, buffer: SSAValue, offset: Expr, when: Predicate = ()) -> Value:
        if not when:
            return self._covered(buffer, offset) or super().load(buffer, offset)
        axes, plain = self._axes(offset, when), super().load
        loaded = IterArg(self.b.constant(dtype_of(buffer.type), 0, axes))

        def access(left: Predicate) -> None:
            fixed, moving = split_static(offset)
            low, high = fixed.bounds
            if not left:
                loaded.value = self.load(buffer, offset)
            elif self.b.axes_of(moving) or not num_points(axes) <= high - low < 4 * num_points(
                axes
            ):
                loaded.value = plain(buffer, offset, left)
            else:  # It would be a gather. What a guard hides may be read, if it is in the buffer.
                room = RangeCheck(moving + low, max(0, length_of(buffer.type) - (high - low)))
                with self.b.if_then(inside := self.b.test_predicate((room,)), [loaded]):
                    loaded.value = self.b.test_predicate(left).select(
                        self.load(buffer, offset), loaded.value
                    )
                with self.b.if_then(inside ^ 1, [loaded]):
                    loaded.value = plain(buffer, offset, left)

        self._by_cases(when, access, [loaded])
        return loaded.value.broadcast(axes)

    def store(self, value: Value, buffer: SSAValue, offset: Expr, when: Predicate = ()) -> None:
        plain = super().store
        self._by_cases(when, lambda left: plain(value, buffer, offset, left), [])

    def prefetch(self, buffer: SSAValue, offset: Expr) -> None:
        """It may be out of bounds."""
        self.b.prefetch(buffer, offset)

    def _by_cases(
        self, when: Predicate, access: Callable[[Predicate], None], state: Sequence[IterArg]
    ) -> None:
        b, every, some, mixed, always_masked = self.b, [], [], [], []
        for guard in when:
            fixed, moving = split_static(guard.index)
            (low, high), unit = fixed.bounds, gcd(moving.alignment, guard.limit)
            if b.axes_of(moving) or not moving.terms or high - low >= guard.limit:
                always_masked.append(guard)
                continue
            every.append(RangeCheck(moving + low, guard.limit - (high - low)))
            if low // unit == high // unit:
                some.append(every[-1])
            else:
                some.append(RangeCheck(moving + high, guard.limit + (high - low)))
                mixed.append(guard)
        if not every:
            return access(when)
        with b.if_then(inside := b.test_predicate(simplify_predicate(every)), state):
            access(tuple(always_masked))
        if mixed:
            with b.if_then(b.test_predicate(simplify_predicate(some)) & (inside ^ 1), state):
                access((*always_masked, *mixed))

    def _covered(self, buffer: SSAValue, offset: Expr) -> Value | None:
        """Elements with small gaps between them, or in runs of odd length, from whole vectors."""
        fixed, moving = split_static(offset)
        axes, dtype = sort_axes(fixed.vars), dtype_of(buffer.type)
        if self.b.axes_of(moving) or not axes:
            return None
        wanted = fixed.evaluate(enumerate_coordinates(axes))
        distinct = np.unique(wanted)
        clusters = np.split(distinct, np.flatnonzero(np.diff(distinct) > 4) + 1)
        shortest = min(int(each[-1] - each[0]) + 1 for each in clusters)
        run = min(self.run_bytes // dtype.bytes, previous_power_of_two(shortest))
        if run == 1:
            return None
        starts = [
            min(start, int(each[-1]) + 1 - run)
            for each in clusters
            for start in range(each[0], each[-1] + 1, run)
        ]
        moved, index = (RegisterAxis("moved", run * len(starts)),), self.b.index(moving)
        loaded = self.b.load(buffer, index, starts, moved)
        which = np.searchsorted(np.array(starts) + run, wanted, side="right")
        return loaded.shuffle(which * run + wanted - np.array(starts)[which], axes)


class Core(Evaluator):
    """Builds one CPU kernel."""

    memory: Vectors

    def __init__(self, cpu: Cpu):
        self.b, self.cpu = Builder(i64), cpu
        self.memory = Vectors(self.b, cpu.vector_bytes)  # pyright: ignore[reportIncompatibleVariableOverride]
