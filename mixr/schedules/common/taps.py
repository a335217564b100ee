"""The tables of a separable filter: as a kernel reads them, and as a schedule can know them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mixr.algebra.kernel_spec import Resample, Taps
from mixr.algebra.scalar import Load
from mixr.dialects import host
from mixr.dialects.syntax import dtype_of
from mixr.schedules.builder import Value
from mixr.schedules.common.evaluate import Evaluator, Point


class Filter:
    """`i` numbers a resampled axis."""

    def __init__(self, evaluator: Evaluator, spec: Resample):
        self.evaluator, self.spec = evaluator, spec

    def first_tap(self, i: int, point: Point) -> Value:
        table, output = self.spec.taps[i].first, self.spec.outputs[i]
        return self.evaluator.value(Load(dtype_of(table.type), table, output.expr, ()), point)

    def weights(self, i: int, point: Point) -> list[Value]:
        """A single tap has none."""
        taps, output, dtype = self.spec.taps[i], self.spec.outputs[i], self.spec.source.type
        offsets = [output.expr + tap * output.extent for tap in range(taps.count)]
        loads = (Load(dtype, taps.weights, at, ()) for at in offsets * (taps.count > 1))
        return [self.evaluator.value(load, point) for load in loads]

    def at_source(self, i: int, position: Value, point: Point) -> Point:
        """A position past either end clamps to it."""
        source = self.spec.sources[i]
        inside = position.max(0).min(source.extent - 1)
        return point.along([source], self.evaluator.b.bind_variable(inside, source.extent))


def mix(taps: Taps, values: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Sum the weighted taps that exist. A single tap has no weight."""
    values = list(values)
    for tap in _list_absent(taps):
        absent = values[tap].b.apply("math.absf", weights[tap]) < Taps.ZERO
        values[tap] = absent.select(0, values[tap])
    total = values[0] * weights[0] if weights else values[0]
    for value, weight in zip(values[1:], weights[1:]):
        total = value.fma(weight, total)
    return total


def _list_absent(taps: Taps) -> list[int]:
    """Return the taps that some output may lack. Most filters have none, and pay nothing."""
    if taps.count == 1:
        return []
    if (table := contents(taps.weights)) is None:
        return list(range(taps.count))
    return np.flatnonzero((np.abs(table.reshape(taps.count, -1)) < Taps.ZERO).any(1)).tolist()


def contents(table: Any) -> Any:
    known = isinstance(table.owner, host.ConstantOp)
    return table.owner.data.view(dtype_of(table.type).numpy) if known else None


def repeats(table: Any, run: int) -> bool:
    return bool((table == table[..., np.arange(table.shape[-1]) % run]).all())


def shared_starts(taps: Taps, run: int) -> Any:
    """Where the taps of a run of outputs start, if that is the same for every run. Else None."""
    if (first := contents(taps.first)) is None or run > len(first):
        return None
    starts = first - first[np.arange(len(first)) // run * run]
    dense = starts.min() == 0 and starts.max() + taps.count <= run * taps.count
    return starts[:run] if dense and repeats(starts, run) else None
