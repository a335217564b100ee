"""This module reads the tables of a separable filter, both in a kernel and at compile time.

A tap is one source position that an output reads, with its weight. A linear resize has 2 taps an
axis, and a cubic one has 4. Each resampled axis has a table of every output's first tap, and a table
of weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mixr.algebra.kernel_spec import Resample, Taps
from mixr.algebra.scalar import Load
from mixr.dialects import host
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import integer
from mixr.schedules.builder import Value
from mixr.schedules.common.evaluate import Evaluator, Point


class TapLoader:
    """This class emits the loads from a filter's tables. `axis` is an index into `spec.outputs`."""

    def __init__(self, evaluator: Evaluator, spec: Resample):
        self.evaluator, self.spec = evaluator, spec

    def load_first_tap(self, axis: int, point: Point) -> Value:
        """Load the source position of the first tap of the output at a point."""
        table, output = self.spec.taps[axis].first, self.spec.outputs[axis]
        return self.evaluator.evaluate(Load(dtype_of(table.type), table, output.expr, ()), point)

    def load_weights(self, axis: int, point: Point) -> list[Value]:
        """Load each tap's weight for the output at a point. A single tap has no weight."""
        taps, output, dtype = self.spec.taps[axis], self.spec.outputs[axis], self.spec.source.type
        if taps.count == 1:
            return []
        offsets = [output.expr + tap * output.extent for tap in range(taps.count)]
        return [self.evaluator.evaluate(Load(dtype, taps.weights, at, ()), point) for at in offsets]

    def move_to_source(self, axis: int, position: Value, point: Point) -> Point:
        """Return the point at a position of the source, which is clamped to the source's edges."""
        source = self.spec.sources[axis]
        clamped = position.max(0).min(source.extent - 1)
        return point.along([source], self.evaluator.b.bind_variable(clamped, source.extent))


def sum_taps(taps: Taps, values: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Sum the weighted taps that exist. A single tap has no weight."""
    if not weights:
        return values[0]
    values = list(values)
    for tap in _list_absent_taps(taps):
        if read_table(taps.weights) is None and not weights[tap].axes:
            values[tap] = _mask_if_absent(values[tap], weights[tap])
        else:
            is_absent = values[tap].b.apply("math.absf", weights[tap]) < Taps.ZERO
            values[tap] = is_absent.select(0, values[tap])
    acc = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:]):
        acc = value.fma(weight, acc)
    return acc


def _mask_if_absent(value: Value, weight: Value) -> Value:
    """Zero a vector by a mask of bits. LLVM spends five x86 instructions on a select by a scalar."""
    bits = integer(weight.dtype.bits)
    least = value.b.constant(weight.dtype, Taps.ZERO).bitcast(bits)
    mask = (least - 1 - (weight.bitcast(bits) & bits.limits[1])) >> bits.bits - 1
    return (value.bitcast(bits) & mask).bitcast(value.dtype)


def _list_absent_taps(taps: Taps) -> list[int]:
    """List the taps that some output may lack. Most filters have none, and pay nothing."""
    table = read_table(taps.weights)
    if table is None:
        return list(range(taps.count))
    is_absent = np.abs(table.reshape(taps.count, -1)) < Taps.ZERO
    return np.flatnonzero(is_absent.any(1)).tolist()


def read_table(buffer: Any) -> Any:
    """Return a table as a NumPy array if it is known at compile time, or else None."""
    if not isinstance(buffer.owner, host.ConstantOp):
        return None
    return buffer.owner.data.view(dtype_of(buffer.type).numpy)


def is_periodic(table: Any, period: int) -> bool:
    """Tell whether a table repeats along its last axis with this period."""
    return bool((table == table[..., np.arange(table.shape[-1]) % period]).all())


def find_shared_starts(taps: Taps, width: int) -> Any:
    """Find where the taps of `width` adjacent outputs start, from the first output's first tap.

    If outputs 0 to 3 start at source positions -1, 0, 0 and 1, the result is [0, 1, 1, 2]. It is None
    unless every such vector of outputs gives the same, and reads no more than its outputs would apart.
    """
    first = read_table(taps.first)
    if first is None or width > len(first):
        return None
    starts = first - first[np.arange(len(first)) // width * width]
    is_dense = starts.min() == 0 and starts.max() + taps.count <= width * taps.count
    if not is_dense or not is_periodic(starts, width):
        return None
    return starts[:width]
