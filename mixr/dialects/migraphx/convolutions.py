"""Convolutions: forward, quantized and transposed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, prop_def

from mixr.algebra.index import Expr, RangeCheck, simplify_predicate
from mixr.algebra.scalar import Contraction
from mixr.algebra.sizes import is_at_most, is_below, is_nonnegative
from mixr.dialects.interfaces import Coordinates, ElementSource
from mixr.dialects.migraphx.base import Ints, Sizes, is_negative, read_ints, require
from mixr.dialects.migraphx.contractions import ContractionOp, multiply_matrices
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.values import Array
from mixr.support.lazy_numpy import np

PATCH_ELEMENTS = 1 << 24
"""The reference gathers at most about this many pixels for one matrix product."""


@dataclass(frozen=True)
class FilterAxis:
    """One spatial axis of a convolution."""

    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1


class AnyConvolutionOp(ContractionOp):
    """The input is [N, C, ..]. `padding` lists all the low sides, then all the high ones."""

    padding = prop_def(Sizes)
    stride = prop_def(Ints)
    dilation = prop_def(Ints)
    group = prop_def(IntegerAttr)

    @property
    def groups(self) -> int:
        return self.group.value.data

    @property
    def num_terms(self) -> int:
        return math.prod(self.inputs[1].shape[1:])

    @property
    def windows(self) -> list[FilterAxis]:
        x, w = self.inputs
        rank = x.rank - 2
        require(
            x.rank == w.rank and 1 <= rank <= 3,
            f"needs 1 to 3 spatial axes in both operands, but has {x.brief} and {w.brief}",
        )
        stride, dilation, padding = map(read_ints, (self.stride, self.dilation, self.padding))
        for name, values, count, least in (
            ("stride", stride, rank, 1),
            ("dilation", dilation, rank, 1),
            ("padding", padding, 2 * rank, 0),
        ):
            require(
                len(values) == count and not is_negative(*(n - least for n in values)),
                f"needs {count} values of {least} or more for {name}, but has {list(values)}",
            )
            is_huge = any(is_at_most(2**31, n) for n in values)
            require(not is_huge, f"needs its {name} to be under 2^31")
        return list(map(FilterAxis, w.shape[2:], stride, dilation, padding[:rank], padding[rank:]))

    def list_requirements(self) -> Iterable[int]:
        return read_ints(self.padding)

    def slice_for_tap(self, tap: tuple[int, ...], lengths: Sequence[int]) -> tuple[Any, ...]:
        """Return the NumPy index of what one tap meets in the padded image, over all windows."""
        slices = []
        for t, n, axis in zip(tap, lengths, self.windows):
            start = t * axis.dilation
            slices.append(slice(start, start + (n - 1) * axis.stride + 1, axis.stride))
        return (..., *slices)

    def lower_sum(self, source: ElementSource, at: Coordinates) -> Contraction:
        """Sum over a group's channels and the taps, as an implicit GEMM."""
        (x, w), (image, channel, *position) = self.inputs, at
        inputs, outputs = x.shape[1] // self.groups, self.type.shape[1] // self.groups
        axes = source.bind_axes(self, [inputs, *w.shape[2:]])
        depth, *taps = (axis.expr for axis in axes)
        input_channel = channel // outputs * inputs + depth
        pixel, checks = self.locate_pixel(position, taps)
        exists = simplify_predicate([*checks, *map(RangeCheck, pixel, x.shape[2:])])
        lhs = self.lower_factor(source, 0, (image, input_channel, *pixel), exists)
        rhs = self.lower_factor(
            source, 1, (*self.locate_filter(channel, input_channel, depth), *taps)
        )
        return self.contract(axes, lhs, rhs, exists)

    def locate_pixel(
        self, position: Sequence[Expr], taps: Sequence[Expr]
    ) -> tuple[list[Expr], list[RangeCheck]]:
        """Return the input pixel that a tap meets, and any conditions but that it be inside."""
        raise NotImplementedError

    def locate_filter(self, channel: Expr, input_channel: Expr, depth: Expr) -> Coordinates:
        """Return a weight's first two coordinates. `depth` is the input channel in its group."""
        raise NotImplementedError


class ForwardConvolutionOp(AnyConvolutionOp):
    """The filter is [K, C / group, ..]."""

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        x, w = (type.shape[1:2] for type in self.inputs)
        return zip(x, [n * self.groups for n in w])

    def result_shape(self) -> tuple[int, ...]:
        windows, (x, w), groups = self.windows, self.inputs, self.groups
        require(
            groups >= 1 and x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0,
            f"cannot apply the filter {w.brief} to {x.brief} in {groups} group(s)",
        )
        slack = [n + a.low + a.high - a.reach for n, a in zip(x.shape[2:], windows)]
        require(
            not is_negative(*slack),
            f"has a filter {w.brief} that is wider than its padded input",
        )
        return (x.shape[0], w.shape[0], *(n // a.stride + 1 for n, a in zip(slack, windows)))

    def evaluate(self, x: Array, w: Array) -> Array:
        """For each image, take matrix products over as many taps at a time as fit in memory.

        Padding is multiplied as zeros, unless a weight is not finite. Then taps go one at a time,
        and each adds only to the results for which it meets a pixel.
        """
        groups, lengths = self.groups, self.type.shape[2:]
        padding, finite = [(a.low, a.high) for a in self.windows], np.isfinite(w).all()
        is_pixel = np.pad(np.ones(x.shape[2:], np.bool_), padding)
        x = np.pad(x, [(0, 0), (0, 0), *padding])
        result = np.zeros(self.type.shape, np.float64 if x.dtype.kind == "f" else np.int64)
        taps, pixels = list(np.ndindex(w.shape[2:])), math.prod(lengths)
        at_once = max(1, PATCH_ELEMENTS // max(1, x.shape[1] * pixels)) if finite else 1
        for some in (taps[i : i + at_once] for i in range(0, len(taps), at_once)):
            depth, met = w.shape[1] * len(some), [self.slice_for_tap(tap, lengths) for tap in some]
            weights = np.stack([w[(..., *tap)] for tap in some], 2)
            weights = weights.reshape(groups, w.shape[0] // groups, depth)
            for image, total in zip(x, result):
                patches = np.stack([image[each] for each in met], 1).reshape(groups, depth, pixels)
                sums = multiply_matrices(weights, patches).reshape(total.shape)
                total += sums if finite else np.where(is_pixel[met[0]], sums, 0)
        return result

    def locate_pixel(
        self, position: Sequence[Expr], taps: Sequence[Expr]
    ) -> tuple[list[Expr], list[RangeCheck]]:
        axes = zip(position, taps, self.windows)
        return [p * a.stride + tap * a.dilation - a.low for p, tap, a in axes], []

    def locate_filter(self, channel: Expr, input_channel: Expr, depth: Expr) -> Coordinates:
        return channel, depth


@irdl_op_definition
class ConvolutionOp(ForwardConvolutionOp):
    name = "migraphx.convolution"

    def infer(self) -> Shaped:
        return Shaped.of(self.result_shape(), self.result_dtype())


@irdl_op_definition
class QuantConvolutionOp(ForwardConvolutionOp):
    name = "migraphx.quant_convolution"

    def infer(self) -> Shaped:
        return Shaped.of(self.result_shape(), self.quantized_dtype())


@irdl_op_definition
class BackwardsDataConvolutionOp(AnyConvolutionOp):
    """Input i and tap t add to output i*stride + t*dilation - low. The filter is [C, K / group, ..]."""

    name = "migraphx.backwards_data_convolution"

    @property
    def num_terms(self) -> int:
        return self.inputs[1].count // max(1, self.type.shape[1])

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        return zip(self.inputs[0].shape[1:2], self.inputs[1].shape[:1])

    def infer(self) -> Shaped:
        windows, (x, w), groups = self.windows, self.inputs, self.groups
        require(
            groups >= 1 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0,
            f"cannot apply the filter {w.brief} to {x.brief} in {groups} group(s)",
        )
        lengths = [
            (n - 1) * a.stride + a.reach - a.low - a.high for n, a in zip(x.shape[2:], windows)
        ]
        require(not is_negative(*(n - 1 for n in lengths)), "has more padding than output")
        # Lengths that the forward convolution's stride would round to the same input are valid too.
        if self.type.rank == x.rank:
            axes = zip(lengths, self.type.shape[2:], windows)
            lengths = [
                given if is_nonnegative(given - n) and is_below(given - n, a.stride) else n
                for n, given, a in axes
            ]
        return Shaped.of((x.shape[0], w.shape[1] * groups, *lengths), self.result_dtype())

    def evaluate(self, x: Array, w: Array) -> Array:
        groups, (batch, channels, *lengths), dense = self.groups, self.type.shape, x.shape[2:]
        padded = [a.low + n + a.high for a, n in zip(self.windows, lengths)]
        wide = np.float64 if x.dtype.kind == "f" else np.int64
        result = np.zeros((batch, channels, *padded), wide)
        images = x.reshape(batch, groups, x.shape[1] // groups, math.prod(dense))
        for tap in np.ndindex(w.shape[2:]):
            weights = w[(..., *tap)].reshape(groups, w.shape[0] // groups, w.shape[1])
            sums = multiply_matrices(weights.swapaxes(1, 2), images)
            result[self.slice_for_tap(tap, dense)] += sums.reshape(batch, channels, *dense)
        return result[(..., *(slice(a.low, a.low + n) for a, n in zip(self.windows, lengths)))]

    def locate_pixel(
        self, position: Sequence[Expr], taps: Sequence[Expr]
    ) -> tuple[list[Expr], list[RangeCheck]]:
        pixel, checks = [], []
        for p, tap, axis in zip(position, taps, self.windows):
            step = p + axis.low - tap * axis.dilation
            pixel.append(step // axis.stride)
            checks.append(RangeCheck(step % axis.stride, 1))
        return pixel, checks

    def locate_filter(self, channel: Expr, input_channel: Expr, depth: Expr) -> Coordinates:
        return input_channel, channel % (self.type.shape[1] // self.groups)
