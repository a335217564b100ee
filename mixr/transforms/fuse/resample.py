"""A resize as a resample kernel, with each axis's taps and weights worked out in advance."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from mixr.algebra.index import RangeCheck, simplify_predicate
from mixr.algebra.kernel_spec import Resample, Taps
from mixr.algebra.scalar import InRange, Scalar, apply, cast, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.resize import Stretch
from mixr.dialects.syntax import location_of
from mixr.dtypes import DType, f64, i1, i32, i64
from mixr.support import limits
from mixr.transforms.fuse import arithmetic
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph


def resample(graph: Graph, op: mx.ResizeOp) -> Anchor:
    dtype, mixes = op.type.dtype, op.choice("mode") != "nearest"
    # Integers round at a half, where f32 would often come down on the other side.
    working = f64 if mixes and not dtype.is_float else dtype.computed
    outputs, sources = axes_of(op.type.shape), axes_of(op.inputs[0].shape, "s")
    mode = op.choice("coordinate_transformation_mode")
    lines = {axis: _Line.of(mode, stretch) for axis, stretch in sorted(op.stretches.items())}
    lines = {axis: line for axis, line in lines.items() if not line.is_identity}
    for axis, line in lines.items():
        whose = f"the table of taps for axis {axis} of this resize"
        limits.TABLE.check(line.stretch.new * 2 * _reach(op, line), whose, location_of(op))

    at = list(coordinates(outputs))
    for axis, line in lines.items():
        at[axis] = (
            line.stretch.old - 1 - sources[axis].expr if line.backwards else sources[axis].expr
        )
    spec = Resample(
        (),
        kept=tuple(output for axis, output in enumerate(outputs) if axis not in lines),
        outputs=tuple(outputs[axis] for axis in lines),
        sources=tuple(sources[axis] for axis in lines),
        source=cast(Elements(graph).of(op.input, tuple(at)), working, dtype.is_unsigned),
        taps=tuple(_taps(op, line, working) for line in lines.values()),
    )
    result: Scalar = spec.acc
    if working is not dtype.computed:
        result = arithmetic.convert(apply("math.roundeven", result), working, dtype)
    if mode == "tf_crop_and_resize":
        spans = ((outputs[axis], line.inside) for axis, line in lines.items())
        inside = simplify_predicate(
            RangeCheck(output.expr - span.start, len(span)) for output, span in spans
        )
        fill = arithmetic.convert(constant(f64, op["extrapolation_value"] or 0), f64, dtype)
        result = arithmetic.select(InRange(i1, inside), result, fill) if inside else result
    return Anchor(op, spec, {op.result: (result, coordinates(outputs), ())})


@dataclass(frozen=True)
class _Line:
    """Output i reads position (slope * i + start) / denominator."""

    stretch: Stretch
    slope: int
    start: int
    denominator: int

    @staticmethod
    def of(mode: str, axis: Stretch) -> "_Line":
        slope, start = 1 / axis.scale, (1 / axis.scale - 1) / 2
        if mode in ("align_corners", "tf_crop_and_resize"):
            low, high = (end * (axis.old - 1) for end in axis.region)
            middle = axis.new == 1 and mode == "tf_crop_and_resize"
            slope, start = (high - low) / max(axis.new - 1, 1), (low + high) / 2 if middle else low
        elif mode == "asymmetric" or (mode == "pytorch_half_pixel" and axis.new == 1):
            start = Fraction(0)
        elif mode == "tf_half_pixel_for_nn":
            start = slope / 2
        elif mode == "half_pixel_symmetric":
            start += (axis.old - axis.new * slope) / 2
        denominator = 2 * slope.denominator * start.denominator
        return _Line(axis, int(slope * denominator), int(start * denominator), denominator)

    @cached_property
    def numerators(self) -> Any:
        """Exact, so that ties are. Python's own integers are slow, and so only for huge ones."""
        largest = abs(self.slope) * self.stretch.new + abs(self.start) + self.denominator
        steps = np.arange(self.stretch.new).astype(np.int64 if largest < 2**53 else object)
        return steps * self.slope + self.start

    @property
    def is_identity(self) -> bool:
        steady = self.slope == self.denominator or self.stretch.new == 1
        return self.stretch.new == self.stretch.old and steady and not self.start

    @property
    def backwards(self) -> bool:
        """Taps must never move back, so a crop that flips its axis reads the source reversed."""
        return self.slope < 0 and self.stretch.new > 1

    @property
    def inside(self) -> range:
        """The outputs whose positions are within the source."""
        last = (self.stretch.old - 1) * self.denominator
        found = np.flatnonzero((self.numerators >= 0) & (self.numerators <= last))
        return range(int(found[0]), int(found[-1]) + 1) if len(found) else range(0)


def _taps(op: mx.ResizeOp, line: _Line, dtype: DType) -> Taps:
    numerators, denominator, old = line.numerators, line.denominator, line.stretch.old
    if op.choice("mode") == "nearest":
        half = denominator // 2
        bias = {"floor": 0, "ceil": denominator - 1, "round_prefer_ceil": half}
        first = (numerators + bias.get(op.choice("nearest_mode"), half - 1)) // denominator
        weights = np.ones((1, len(first)))
    else:
        first, weights = _filter(op, line)
    if line.backwards:
        first, weights = old - len(weights) - first, weights[::-1]
    # Further out, every tap would clamp to the same edge.
    table = Buffer.table(np.clip(first, 1 - len(weights), old - 1), i32 if old <= 2**30 else i64)
    return Taps(len(weights), table, Buffer.table(weights, dtype) if len(weights) > 1 else None)


def _narrowing(op: mx.ResizeOp, line: _Line) -> Fraction:
    return min(line.stretch.scale, Fraction(1)) if op["antialias"] else Fraction(1)


def _reach(op: mx.ResizeOp, line: _Line) -> int:
    """Taps on each side."""
    if (mode := op.choice("mode")) == "nearest":
        return 1
    return math.ceil((1 if mode == "linear" else 2) / _narrowing(op, line))


def _filter(op: mx.ResizeOp, line: _Line) -> tuple[Any, Any]:
    """Each output's first tap, and a row of weights for each tap. Antialiasing widens the filter."""
    linear, a = op.choice("mode") == "linear", op.coefficient
    narrowing, reach = _narrowing(op, line), _reach(op, line)
    taps = np.arange(1 - reach, reach + 1)[:, None]
    below = line.numerators // line.denominator
    beyond = (line.numerators % line.denominator / line.denominator).astype(np.float64)
    d = np.abs(taps - beyond) * float(narrowing)
    if linear:
        weights = np.maximum(1 - d, 0)
    else:
        outer = a * (d - 1) * np.square(np.maximum(2 - d, 0))
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, outer)
    if op["exclude_outside"]:
        weights = weights * ((below + taps >= 0) & (below + taps < line.stretch.old))
    if op["exclude_outside"] or narrowing < 1:
        with np.errstate(invalid="ignore"):
            weights = weights / weights.sum(0)
    return below + 1 - reach, weights
