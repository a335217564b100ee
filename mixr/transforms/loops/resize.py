"""The pattern for a resize: a separable filter, with one loop over the taps of each axis.

    out[oy, ox] = sum over ty of wy * (sum over tx of wx * source[iy, ix])

A `kernel.resample` has only tables of its taps and weights. Where the `migraphx.resize` that it came
from is at hand, the nest computes them as the definition does: a coordinate transform, then a filter.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.builtin import f64, i64
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.algebra.index import Var
from mixr.algebra.kernel_spec import Resample, Taps
from mixr.algebra.scalar import Load
from mixr.dialects import kernel
from mixr.dialects.migraphx.resize import SamplingLine
from mixr.dialects.nests import scalar_type
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DTYPES
from mixr.transforms.loops.buffers import read_constant
from mixr.transforms.loops.builder import INDEX, LoopBuilder
from mixr.transforms.loops.kernels import LowerKernel, in_result_order
from mixr.transforms.loops.nest import NestBuilder

EXACT_NUMERATORS = 2**50
"""Below this, an f64 quotient is on the right side of every integer and every half."""


class TabulatedFilter:
    """Reads the taps of one axis from the kernel's tables."""

    def __init__(self, nest: NestBuilder, spec: Resample, axis: int):
        self.nest, self.dtype = nest, spec.source.type
        self.taps, self.output, self.source = (
            spec.taps[axis],
            spec.outputs[axis],
            spec.sources[axis],
        )
        self.letter = nest.names[self.output].removeprefix("o")
        self.tap = Var(f"t{self.letter}", self.taps.count)

    def find_weight(self) -> SSAValue:
        """Return the weight of the current tap."""
        offset = self.tap.expr * self.output.extent + self.output.expr
        weight = self.nest.value(Load(self.dtype, self.taps.weights, offset, ()))
        return self.nest.name(weight, f"w{self.letter}")

    def find_position(self) -> SSAValue:
        """Return where the current tap lies, which may be outside the source."""
        nest, table = self.nest, self.taps.first
        entry = nest.value(Load(dtype_of(table.type), table, self.output.expr, ()))
        first = nest.apply("arith.index_cast", entry, to=INDEX, name=f"first_{self.letter}")
        if self.taps.count == 1:
            return first
        return nest.apply("arith.addi", first, nest.index(self.tap.expr), name=f"tap_{self.letter}")

    def clamp(self, position: SSAValue) -> SSAValue:
        """Move a position that is past either end of the source to that end."""
        above = self.nest.apply("arith.maxsi", position, 0, name=f"{position.name_hint}_nonneg")
        return self.nest.apply("arith.minsi", above, self.source.extent - 1, name=f"i{self.letter}")


class ComputedFilter(TabulatedFilter):
    """Computes the taps of one axis from the attributes of a `migraphx.resize`, in f64."""

    def __init__(self, nest: NestBuilder, spec: Resample, axis: int, line: SamplingLine):
        super().__init__(nest, spec, axis)
        self.op, self.line = line.op, line
        self.taps_before = line.reach - 1
        """This many taps come before the pixel at or just below the coordinate."""
        self.narrowing = float(line.narrowing)

    def find_position(self) -> SSAValue:
        nest, letter = self.nest, self.letter
        whole = nest.apply("arith.fptosi", self._round_coordinate(), to=i64, name=f"{letter}_i64")
        pixel = nest.apply("arith.index_cast", whole, to=INDEX, name=f"pixel_{letter}")
        if self.taps.count == 1:
            return pixel
        step = nest.index(self.tap.expr - self.taps_before)
        return nest.apply("arith.addi", pixel, step, name=f"tap_{letter}")

    def find_weight(self) -> SSAValue:
        nest, name = self.nest, f"w{self.letter}"
        weight = self._find_filter_value()
        if self.op.excludes_outside or self.narrowing < 1:
            weight = nest.apply(
                "arith.divf", weight, self._sum_filter_values(), name=f"{name}_share"
            )
        if scalar_type(self.dtype) == f64:
            return nest.name(weight, name)
        return nest.apply("arith.truncf", weight, to=scalar_type(self.dtype), name=name)

    def _find_ratio(self) -> tuple[SSAValue, int]:
        """Return the coordinate as a numerator and a denominator, so that it has no rounding error."""
        line = self.line
        common = math.gcd(line.slope, line.start, line.denominator)
        numerator = self.output.expr * (line.slope // common) + line.start // common
        return self._to_f64(
            self.nest.index(numerator), f"{self.letter}_numerator"
        ), line.denominator // common

    def _find_coordinate(self) -> SSAValue:
        """Return the place in the source that the current output stands for."""
        numerator, denominator = self._find_ratio()
        if denominator == 1:
            return numerator
        return self.nest.apply("arith.divf", numerator, denominator, name=f"source_{self.letter}")

    def _round_coordinate(self) -> SSAValue:
        nest, x, name = self.nest, self._find_coordinate(), self.letter
        match self.op.choice("nearest_mode") if self.taps.count == 1 else "floor":
            case "floor":
                return nest.apply("math.floor", x, name=f"{name}_floor")
            case "ceil":
                return nest.apply("math.ceil", x, name=f"{name}_ceil")
            case "round_prefer_ceil":
                raised = nest.apply("arith.addf", x, 0.5, name=f"{name}_plus_half")
                return nest.apply("math.floor", raised, name=f"{name}_rounded")
            case _:
                lowered = nest.apply("arith.subf", x, 0.5, name=f"{name}_minus_half")
                return nest.apply("math.ceil", lowered, name=f"{name}_rounded")

    def _find_fraction(self) -> SSAValue:
        """Return the coordinate less its floor, with just one rounding however large it is."""
        nest, letter, floor = self.nest, self.letter, self._round_coordinate()
        numerator, denominator = self._find_ratio()
        if denominator.bit_count() == 1:  # The coordinate itself is exact.
            return nest.apply(
                "arith.subf", self._find_coordinate(), floor, name=f"{letter}_fraction"
            )
        whole = nest.apply("arith.mulf", floor, denominator, name=f"{letter}_whole")
        remainder = nest.apply("arith.subf", numerator, whole, name=f"{letter}_remainder")
        return nest.apply("arith.divf", remainder, denominator, name=f"{letter}_fraction")

    def _find_distance(self) -> SSAValue:
        """Return how far the current tap lies from the coordinate, in pixels of the source."""
        nest, letter = self.nest, self.letter
        step = self._to_f64(nest.index(self.tap.expr - self.taps_before), f"step_{letter}")
        offset = nest.apply("arith.subf", step, self._find_fraction(), name=f"offset_{letter}")
        return nest.apply("math.absf", offset, name=f"distance_{letter}")

    def _find_filter_value(self) -> SSAValue:
        """Return the current tap's weight before it is normalized. Antialiasing widens the filter."""
        nest, name, distance = self.nest, f"w{self.letter}_f64", self._find_distance()
        if self.narrowing < 1:
            distance = nest.apply(
                "arith.mulf", distance, self.narrowing, name=f"narrowed_{self.letter}"
            )
        mode, a = self.op.choice("mode"), self.op.coefficient
        build = _build_triangle if mode == "linear" else partial(_build_keys_cubic, a=a)
        arguments: dict[str, Attribute] = {"d": f64}
        helper = nest.symbols.define_helper(
            nest.kernel, f"{mode}_weight", arguments, build, variant=a
        )
        weight = nest.call(helper, distance, name=name)
        if not self.op.excludes_outside:
            return weight
        inside = nest.compare(
            "ult", self.find_position(), self.source.extent, f"tap_{self.letter}_inside"
        )
        return nest.apply("arith.select", inside, weight, 0, name=name)

    def _sum_filter_values(self) -> SSAValue:
        nest = self.nest
        with nest.at_depth(nest.depth_of(self._find_coordinate())):
            total = nest.accumulator(
                f"w{self.letter}_total", "arith.addf", DTYPES["f64"], [self.tap]
            )
            with nest.loops([self.tap], total):
                total.add(self._find_filter_value())
        return total.result

    def _to_f64(self, index: SSAValue, name: str) -> SSAValue:
        whole = self.nest.apply("arith.index_cast", index, to=i64, name=f"{index.name_hint}_i64")
        return self.nest.apply("arith.sitofp", whole, to=f64, name=name)


def _build_triangle(b: LoopBuilder, d: SSAValue) -> SSAValue:
    """The linear filter is max(1 - d, 0)."""
    return b.apply("arith.maximumf", b.apply("arith.subf", 1, d, name="slope"), 0, name="weight")


def _build_keys_cubic(b: LoopBuilder, d: SSAValue, a: float) -> SSAValue:
    """Keys's filter is (d - 1) ((a + 2) d^2 - d - 1) up to 1, and (d - 1) a (2 - d)^2 up to 2.

    With its zero at 1 as a factor, the small weights near there lose no digits.
    """
    curve = b.apply(
        "arith.mulf", a + 2, b.apply("arith.mulf", d, d, name="d_squared"), name="curve"
    )
    near = b.apply(
        "arith.subf", b.apply("arith.subf", curve, d, name="curve_less_d"), 1, name="near"
    )
    rest = b.apply("arith.maximumf", b.apply("arith.subf", 2, d, name="to_two"), 0, name="rest")
    far = b.apply(
        "arith.mulf", a, b.apply("arith.mulf", rest, rest, name="rest_squared"), name="far"
    )
    lobe = b.apply("arith.select", b.compare("ole", d, 1, "is_near"), near, far, name="lobe")
    return b.apply("arith.mulf", b.apply("arith.subf", d, 1, name="past_one"), lobe, name="weight")


@dataclass
class LowerResample(LowerKernel[Resample]):
    """A resize: each output mixes its taps along the first axis, each of those along the next."""

    OP = kernel.ResampleOp
    lines: Mapping[Operation, Sequence[SamplingLine]]
    """This has the coordinate transforms of each kernel that was just fused from a resize."""

    def build(self, spec: Resample, nest: NestBuilder) -> None:
        filters = self._choose_filters(spec, nest)
        with nest.loops(in_result_order(spec.kept + spec.outputs, spec)):
            nest.define(spec.acc, self._mix(spec, nest, filters))
            nest.write(spec.stores)

    def _mix(
        self, spec: Resample, nest: NestBuilder, filters: Sequence[TabulatedFilter]
    ) -> SSAValue:
        if not filters:
            return nest.value(spec.source)
        axis, *inner = filters
        if axis.taps.count == 1:
            with nest.bind(axis.source, axis.clamp(axis.find_position())):
                return self._mix(spec, nest, inner)

        total = nest.accumulator(f"along_{axis.letter}", "arith.addf", spec.source.type, [axis.tap])
        with nest.loops([axis.tap], total):
            weight, position = axis.find_weight(), axis.clamp(axis.find_position())
            with nest.when(_check_presence(axis, weight), total), nest.bind(axis.source, position):
                total.add(nest.multiply(weight, self._mix(spec, nest, inner), spec.source.type))
        return total.result

    def _choose_filters(self, spec: Resample, nest: NestBuilder) -> list[TabulatedFilter]:
        filters = [TabulatedFilter(nest, spec, axis) for axis in range(len(spec.taps))]
        for axis, line in enumerate(self.lines.get(nest.kernel, ())):
            reach = line.denominator * (spec.taps[axis].count + 1)
            largest = abs(line.slope) * line.stretch.new + abs(line.start) + reach
            if largest < EXACT_NUMERATORS and not line.backwards:
                filters[axis] = ComputedFilter(nest, spec, axis, line)
        return filters


def _check_presence(axis: TabulatedFilter, weight: SSAValue) -> list[SSAValue]:
    """A tap of weight zero does not exist, and must not turn an infinite pixel into NaN.

    Return the condition that a tap exists, or none if the filter has no such weight.
    """
    table = read_constant(axis.taps.weights)
    if table is not None and not (np.abs(table) < Taps.ZERO).any():
        return []
    size = axis.nest.apply("math.absf", weight, name=f"{weight.name_hint}_size")
    return [axis.nest.compare("uge", size, Taps.ZERO, f"t{axis.letter}_exists")]
