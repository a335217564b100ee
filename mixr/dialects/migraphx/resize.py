"""`migraphx.resize`, with the attributes and the meaning of ONNX's Resize.

The meaning follows the formulas of ONNX's specification, with an exact fraction for each position.
The lowering works each axis out anew, as a line through the source and tables of taps and weights.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, Float64Type, FloatAttr, IntegerAttr, StringAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, traits_def

from mixr.algebra.hints import hint
from mixr.algebra.sizes import (
    as_length,
    bound_magnitude,
    gcd,
    is_at_most,
    is_symbolic,
    maximum,
    minimum,
)
from mixr.dialects.interfaces import OwnKernel
from mixr.dialects.migraphx.base import Ints, Sizes, normalize_axis, read_ints, require
from mixr.dialects.migraphx.error_bounds import UNLIKELY_JUMP, SummingOp, combine
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import KeepsIntegers
from mixr.dialects.migraphx.values import Array, round_to_type
from mixr.dialects.syntax import attr_value, get_attr, location_of
from mixr.dtypes import DType, f64, i32, i64
from mixr.support import limits
from mixr.support.lazy_fields import cached_property
from mixr.support.lazy_numpy import np

# The first value of each attribute is its default.
CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "half_pixel_symmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}
Numbers = ArrayAttr[FloatAttr | IntegerAttr]
HALF = Fraction(1, 2)
MAX_NARROW_LENGTH = 2**30
"""Positions along an axis of at most this length are i32. A symbolic axis is taken to be one."""
ROUNDED_ZERO = 2.0**-48
"""A weight below this is a zero of the filter that rounding has missed."""


@dataclass(frozen=True)
class Stretch:
    """The change of one axis. `region` is the share of it that tf_crop_and_resize reads."""

    old: int
    new: int
    ratio: tuple[int, int]
    """This is the scale's numerator and denominator, which may be symbolic."""
    region: tuple[Fraction, Fraction]

    @property
    def scale(self) -> Fraction:
        return Fraction(*map(int, self.ratio))


def _reduce_ratio(*terms: int) -> tuple[int, ...]:
    common = reduce(gcd, terms)
    return tuple(term // common for term in terms)


def _choose_ratio(ratios: Sequence[tuple[int, ...]], is_least: bool) -> tuple[int, ...]:
    """Return the least of some ratios, or the greatest."""
    common = math.prod(denominator for _, denominator in ratios)
    numerators = (numerator * (common // denominator) for numerator, denominator in ratios)
    return _reduce_ratio(reduce(minimum if is_least else maximum, numerators), common)


def _read_fractions(numbers: Any) -> list[Fraction]:
    """Return each number exactly. An f64 counts as the decimal that was written."""
    return [
        Fraction(repr(n.value.data) if isinstance(n.type, Float64Type) else n.value.data)
        for n in numbers
    ]


@irdl_op_definition
class ResizeOp(SummingOp, OwnKernel):
    """Resample each axis on its own. Taps clamp to the edge; integers round and saturate."""

    name = "migraphx.resize"
    input = operand_def(Shaped)
    scales = opt_prop_def(Numbers)
    sizes = opt_prop_def(Sizes)
    axes = opt_prop_def(Ints)
    roi = opt_prop_def(Numbers)
    mode = opt_prop_def(StringAttr)
    coordinate_transformation_mode = opt_prop_def(StringAttr)
    nearest_mode = opt_prop_def(StringAttr)
    keep_aspect_ratio_policy = opt_prop_def(StringAttr)
    cubic_coeff_a = opt_prop_def(FloatAttr | IntegerAttr)
    extrapolation_value = opt_prop_def(FloatAttr | IntegerAttr)
    antialias = opt_prop_def(IntegerAttr)
    exclude_outside = opt_prop_def(IntegerAttr)
    traits = traits_def(KeepsIntegers())

    def choice(self, name: str) -> str:
        """Return the value of one of the attributes in CHOICES."""
        return get_attr(self, name, CHOICES[name][0])

    @property
    def is_nearest(self) -> bool:
        return self.choice("mode") == "nearest"

    @property
    def crops(self) -> bool:
        return self.choice("coordinate_transformation_mode") == "tf_crop_and_resize"

    @property
    def antialiases(self) -> bool:
        return bool(attr_value(self.antialias))

    @property
    def excludes_outside(self) -> bool:
        return bool(attr_value(self.exclude_outside))

    @property
    def fill(self) -> float:
        """This says what a crop gives outside its source."""
        return float(attr_value(self.extrapolation_value) or 0)

    @property
    def coefficient(self) -> float:
        return -0.75 if self.cubic_coeff_a is None else float(attr_value(self.cubic_coeff_a))

    @property
    def stretches(self) -> dict[int, Stretch]:
        """The change of each axis that `axes` names."""
        (x,) = self.inputs
        named = range(x.rank) if self.axes is None else read_ints(self.axes)
        axes = [normalize_axis(axis, x) for axis in named]
        require(len(set(axes)) == len(axes), f"names an axis twice in {axes}")
        require((self.scales is None) != (self.sizes is None), "needs either scales or sizes")
        name, old = "sizes" if self.scales is None else "scales", [x.shape[axis] for axis in axes]
        amounts = get_attr(self, name)
        are_positive = (
            not is_at_most(n, 0) if is_symbolic(n) else 0 < n < math.inf for n in amounts
        )
        require(
            len(amounts) == len(axes) and all(are_positive),
            f"needs {len(axes)} positive {name} for {x.brief}, but has {list(amounts)}",
        )
        if self.scales is not None:
            scales = _read_fractions(self.scales)
            new = [self._scale_length(*each) for each in zip(axes, old, scales)]
            ratios = [scale.as_integer_ratio() for scale in scales]
        else:
            require(0 not in old, f"cannot fill its result from the empty {x.brief}")
            new = list(map(as_length, amounts))
            ratios: list[Any] = list(map(_reduce_ratio, new, old))
            if (policy := self.choice("keep_aspect_ratio_policy")) != "stretch" and axes:
                up, down = _choose_ratio(ratios, is_least=policy == "not_larger")
                ratios = [(up, down)] * len(axes)
                new = [as_length((2 * n * up + down) // (2 * down)) for n in old]

        ends = [Fraction(0)] * len(axes) + [Fraction(1)] * len(axes)
        if self.roi and self.crops:
            finite = all(map(math.isfinite, attr_value(self.roi)))
            require(finite and len(self.roi) == len(ends), f"needs {len(ends)} numbers for its roi")
            ends = _read_fractions(self.roi)
        return dict(zip(axes, map(Stretch, old, new, ratios, zip(ends, ends[len(axes) :]))))

    def _scale_length(self, axis: int, old: int, scale: Fraction) -> int:
        """Tools disagree on 10 * 0.7: it is 7 in f32, and under 7 with an exact f32 scale."""
        if is_symbolic(old):
            return as_length(old * scale.numerator // scale.denominator)
        single = np.float32(min(scale, 1e18))
        declared = self.type.shape[axis] if axis < self.type.rank else None
        others = int(old * float(single)), int(np.float32(old) * single)
        return declared if declared is not None and declared in others else math.floor(old * scale)

    def infer(self) -> Shaped:
        for name, known in CHOICES.items():
            given = self.choice(name)
            require(given in known, f"has the unknown {name} '{given}'; use {', '.join(known)}")
        (x,), stretches = self.inputs, self.stretches
        shape = [stretches[i].new if i in stretches else n for i, n in enumerate(x.shape)]
        return Shaped.of(shape, x.dtype)

    def list_requirements(self) -> Iterable[int]:
        """A kernel finds the positions along a symbolic axis in 64 bits, and from both lengths."""
        for stretch in self.stretches.values():
            line = SamplingLine.of(self, stretch)
            if line.is_symbolic and not line.is_identity:
                yield from (stretch.old - 1, stretch.new - 1, 2**62 - line.largest)
                if line.position_type is i32:
                    yield MAX_NARROW_LENGTH - stretch.old

    def evaluate(self, x: Array) -> Array:
        dtype = self.type.dtype
        if not self.type.count:
            return np.zeros(self.type.shape, x.dtype)
        x, outside = _resample(self, x if self.is_nearest else x.astype(np.float64, copy=False), 1)
        if not dtype.is_float and not self.is_nearest:
            x = round_to_type(np.rint(x), dtype)
        return (
            np.where(outside, round_to_type(np.array(self.fill), dtype), x) if outside.any() else x
        )

    def sum_squares(self, *squares: Array) -> Array:
        """The weights are squared too, nothing is rounded, and a crop's fill has no terms."""
        if not self.type.count:
            return np.zeros(self.type.shape)
        sums, outside = _resample(self, squares[0].astype(np.float64, copy=False), 2)
        return np.where(outside, 0.0, sums)

    def add_step_error(self, operands: Sequence[Array], result: Array, error: Array) -> Array:
        if self.type.dtype.is_float or self.is_nearest:
            return error
        return combine(error, np.full(result.shape, UNLIKELY_JUMP))

    def lower_axes(self) -> dict[int, "SamplingLine"]:
        """Return the line of each axis that the op changes, in the order of the axes."""
        lines = {axis: SamplingLine.of(self, each) for axis, each in sorted(self.stretches.items())}
        lines = {axis: line for axis, line in lines.items() if not line.is_identity}
        for axis, line in lines.items():
            whose = f"the table of taps for axis {axis} of this resize"
            limits.TABLE.check(hint(line.stretch.new * 2 * line.reach), whose, location_of(self))
        return lines


# The meaning.


def _find_position(mode: str, i: int, axis: Stretch) -> Fraction:
    if mode == "asymmetric":
        return i / axis.scale
    if mode == "tf_half_pixel_for_nn":
        return (i + HALF) / axis.scale
    if mode == "tf_crop_and_resize":
        (start, end), share = axis.region, Fraction(i, axis.new - 1) if axis.new > 1 else HALF
        return (start + share * (end - start)) * (axis.old - 1)
    if axis.new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return Fraction(0)
    if mode == "align_corners":
        return Fraction(i * (axis.old - 1), axis.new - 1)
    centring = (axis.old - axis.new / axis.scale) / 2 if mode == "half_pixel_symmetric" else 0
    return (i + HALF) / axis.scale - HALF + centring


def _round_position(mode: str, x: Fraction) -> int:
    if mode == "round_prefer_floor":
        return math.ceil(x - HALF)
    if mode == "round_prefer_ceil":
        return math.floor(x + HALF)
    return math.floor(x) if mode == "floor" else math.ceil(x)


def _weigh_cubic(distance: Array, a: float) -> Array:
    """Return Keys's cubic kernel at these distances."""
    # This is (a + 2) d^3 - (a + 3) d^2 + 1, whose terms would cancel near its zero at 1.
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0.0))


def _make_indices(whole: Iterable[int]) -> Array:
    """Limit indices to 64 bits. A crop's region may lie further out."""
    return np.array([max(-(2**62), min(n, 2**62)) for n in whole], np.int64)


def _list_taps(op: ResizeOp, stretch: Stretch, positions: list[Fraction]) -> tuple[Array, Array]:
    """Return the source index and the weight of each tap: a row a tap, a column a position."""
    linear = op.choice("mode") == "linear"
    scale = min(stretch.scale, Fraction(1)) if op.antialiases else Fraction(1)
    reach = math.ceil((1 if linear else 2) / scale)
    offsets = np.arange(1 - reach, reach + 1)[:, None]
    indices = _make_indices(map(math.floor, positions)) + offsets
    distance = np.abs(np.array([float(p % 1) for p in positions]) - offsets) * float(scale)
    weights = np.maximum(1 - distance, 0) if linear else _weigh_cubic(distance, op.coefficient)
    if op.excludes_outside:
        weights[(indices < 0) | (indices >= stretch.old)] = 0
    if op.excludes_outside or scale < 1:
        weights = weights / weights.sum(0)
    return indices, np.where(np.abs(weights) < ROUNDED_ZERO, 0.0, weights)


def _filter(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    """Mix the taps along one axis. A tap of weight zero does not exist."""
    result = np.zeros(())
    for index, weight in zip(indices, weights):
        term = np.take(x, index, axis, mode="clip")
        term[(*[slice(None)] * axis, weight == 0)] = 0
        result = result + weight.reshape(-1, *[1] * (x.ndim - axis - 1)) * term
    return result


def _resample(op: ResizeOp, x: Array, power: int) -> tuple[Array, Array]:
    """Apply each weight's `power`. Also return which results lie outside a crop's source."""
    coordinates, outside = op.choice("coordinate_transformation_mode"), np.zeros((), np.bool_)
    for axis, stretch in op.stretches.items():
        positions = [_find_position(coordinates, i, stretch) for i in range(stretch.new)]
        if positions == list(range(stretch.old)):
            continue
        if op.is_nearest:
            picks = [_round_position(op.choice("nearest_mode"), p) for p in positions]
            x = np.take(x, _make_indices(picks), axis, mode="clip")
        else:
            indices, weights = _list_taps(op, stretch, positions)
            x = _filter(x, axis, indices, weights**power)
        if op.crops:
            beyond = np.array([not 0 <= p <= stretch.old - 1 for p in positions], np.bool_)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - axis - 1))
    return x, outside


# The lowering.


@dataclass(frozen=True)
class SamplingLine:
    """The positions of one axis: output i reads (slope * i + start) / denominator."""

    op: ResizeOp
    stretch: Stretch
    slope: int
    start: int
    denominator: int

    @staticmethod
    def of(op: ResizeOp, axis: Stretch) -> "SamplingLine":
        mode, (up, down) = op.choice("coordinate_transformation_mode"), axis.ratio
        slope, start, denominator = 2 * down, down - up, 2 * up
        is_long = minimum(axis.new - 1, 1)  # It is 0 for a single output, and else 1.
        if mode in ("align_corners", "tf_crop_and_resize"):
            parts = math.lcm(*(end.denominator for end in axis.region))
            low, high = (int(end * parts) for end in axis.region)
            last, steps = axis.old - 1, maximum(axis.new - 1, 1)
            slope, start, denominator = (
                2 * (high - low) * last,
                2 * low * last * steps,
                2 * parts * steps,
            )
            if mode == "tf_crop_and_resize":
                start += (1 - is_long) * (high - low) * last
            if axis.old == axis.new and axis.region == (0, 1) and is_symbolic(last):
                slope, start = denominator, 0
        elif mode == "asymmetric":
            start = 0
        elif mode == "pytorch_half_pixel":
            start *= is_long
        elif mode == "tf_half_pixel_for_nn":
            start = down
        elif mode == "half_pixel_symmetric":
            start += axis.old * up - axis.new * down
        slope, start, denominator = _reduce_ratio(slope, start, denominator)
        if is_symbolic(slope, start, denominator):
            return SamplingLine(op, axis, 2 * slope, 2 * start, 2 * denominator)
        step, first = Fraction(slope, denominator), Fraction(start, denominator)
        denominator = 2 * step.denominator * first.denominator
        if is_symbolic(axis.old):  # A kernel then computes the numerators, which must fit 64 bits.
            denominator = 2 * math.lcm(step.denominator, first.denominator)
        return SamplingLine(
            op, axis, int(step * denominator), int(first * denominator), denominator
        )

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.stretch.old, self.stretch.new, *self.stretch.ratio)

    @property
    def position_type(self) -> DType:
        return i64 if is_at_most(MAX_NARROW_LENGTH + 1, self.stretch.old) else i32

    @property
    def count(self) -> int:
        """Each output has this many taps."""
        return 1 if self.op.is_nearest else 2 * self.reach

    @property
    def largest(self) -> int:
        """No numerator reaches this in magnitude, even once it is rounded up."""
        slope, start = bound_magnitude(self.slope), bound_magnitude(self.start)
        return slope * self.stretch.new + start + self.denominator

    @cached_property
    def numerators(self) -> Array:
        """The numerators are exact, so that ties are. Only huge ones take Python's slow integers."""
        steps = np.arange(self.stretch.new).astype(np.int64 if self.largest < 2**53 else object)
        return steps * self.slope + self.start

    @property
    def is_identity(self) -> bool:
        steady = self.slope == self.denominator or self.stretch.new == 1
        return self.stretch.new == self.stretch.old and steady and self.start == 0

    @property
    def backwards(self) -> bool:
        """Taps must never move back, so a crop that flips its axis reads the source reversed."""
        low, high = self.stretch.region
        return high < low and self.slope != 0 and self.stretch.new > 1

    @property
    def inside(self) -> range:
        """The outputs whose positions are within the source."""
        last = (self.stretch.old - 1) * self.denominator
        found = np.flatnonzero((self.numerators >= 0) & (self.numerators <= last))
        return range(int(found[0]), int(found[-1]) + 1) if len(found) else range(0)

    @property
    def narrowing(self) -> Fraction:
        """The factor on each tap's distance. Antialiasing makes it less than 1, to widen the filter."""
        return min(self.stretch.scale, Fraction(1)) if self.op.antialiases else Fraction(1)

    @property
    def reach(self) -> int:
        """The number of taps on each side."""
        if self.op.is_nearest:
            return 1
        plain, (up, down) = 1 if self.op.choice("mode") == "linear" else 2, self.stretch.ratio
        return maximum(plain, -(-plain * down // up)) if self.op.antialiases else plain

    @property
    def bias(self) -> int:
        """The nearest source position is the floor of a numerator plus this, over the denominator."""
        half = self.denominator // 2
        biases = {"floor": 0, "ceil": self.denominator - 1, "round_prefer_ceil": half}
        return biases.get(self.op.choice("nearest_mode"), half - 1)

    def tabulate_taps(self) -> tuple[Array, Array]:
        """Return each output's first tap, and a row of weights for each tap.

        A line that goes `backwards` counts its taps in the reversed source.
        """
        old = self.stretch.old
        first, weights = self._tabulate_nearest() if self.op.is_nearest else self._tabulate_filter()
        if self.backwards:
            first, weights = old - len(weights) - first, weights[::-1]
        # Further out, every tap would clamp to the same edge.
        return np.clip(first, 1 - len(weights), old - 1), weights

    def _tabulate_nearest(self) -> tuple[Array, Array]:
        first = (self.numerators + self.bias) // self.denominator
        return first, np.ones((1, len(first)))

    def _tabulate_filter(self) -> tuple[Array, Array]:
        op, a = self.op, self.op.coefficient
        taps = np.arange(1 - self.reach, self.reach + 1)[:, None]
        below = self.numerators // self.denominator
        beyond = (self.numerators % self.denominator / self.denominator).astype(np.float64)
        d = np.abs(taps - beyond) * float(self.narrowing)
        if op.choice("mode") == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            outer = a * (d - 1) * np.square(np.maximum(2 - d, 0))
            # Tuning keys hold the bits of these tables, so another formula loses stored winners.
            inner = ((a + 2) * d - (a + 3)) * d * d + 1
            if op.type.dtype is f64:  # Only f64 shows that those terms cancel near the zero at 1.
                inner = (d - 1) * ((a + 2) * (d * d) - d - 1)
            weights = np.where(d <= 1, inner, outer)
        if op.excludes_outside:
            is_inside = (below + taps >= 0) & (below + taps < self.stretch.old)
            weights = weights * is_inside.astype(np.float64)
        if op.excludes_outside or self.narrowing < 1:
            with np.errstate(invalid="ignore"):
                weights = weights / weights.sum(0)
        return below + 1 - self.reach, weights
