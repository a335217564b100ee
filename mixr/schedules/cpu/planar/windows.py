"""This module describes a sliding window by axis, and cuts its results into blocks.

Results are counted in lines. A line is one result, except in a transposed convolution of stride s,
where it is the s results (the phases) that follow one pixel of the image.

Along a symbolic axis, the host cuts the lines into equal blocks of at most a static limit. A block's
size is then symbolic too, and so is the pitch of its planes, which are as dense as static ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mixr.algebra import scalar, sizes
from mixr.algebra.convolution import ConvAxis, view_as_image
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Predicate, Remainder, Var, packed_strides
from mixr.algebra.scalar import Scalar
from mixr.schedules.builder import Builder, ceil_div
from mixr.schedules.cpu.blocking import (
    add_headroom,
    choose_block_size,
    count_blocks,
    find_padding,
    measure_stride,
)
from mixr.support.lazy_fields import cached_property

MAX_STRIDE = 16
"""Staging a row takes one vector for each phase of the stride, so larger ones are left to others."""
ROW_OVERHEAD = 48
"""Starting a row of a block, in the source or the result, takes as long as so many elements."""


class Interval(NamedTuple):
    """An interval is a `range` whose ends may be symbolic."""

    start: int
    stop: int


@dataclass(frozen=True)
class WindowAxis(ConvAxis):
    """This axis of a window may have just one tap, and its image may have holes.

    In a transposed convolution, only the positions `upsampling * pixel + origin` hold a pixel.
    """

    upsampling: int = 1
    origin: int = 0

    @property
    def pixel(self) -> Var:
        if self.tap.extent == 1:
            return self.row
        spread = super().pixel
        return Var(spread.name, ceil_div(spread.extent - self.origin, self.upsampling))

    @property
    def lines(self) -> int:
        return ceil_div(self.row.extent, self.upsampling)

    @property
    def reach(self) -> int:
        """A line reads pixels up to this far beyond its first."""
        span = abs(self.dilation) * (self.tap.extent - 1)
        return (span + self.upsampling - 1 - self.origin) // self.upsampling

    def at_hint(self) -> "WindowAxis":
        return replace(self, row=Var(self.row.name, max(hint(self.row.extent), 1)))

    def locate_tap(self, phase: Expr, tap: Expr) -> Expr:
        """Return the pixel that a tap reads for one phase of line 0. The tap must not meet a hole."""
        return (self.locate_pixel(phase, tap, self.tap.extent) - self.origin) // self.upsampling

    def find_first_tap(self, phase: Expr) -> Expr:
        """Return a phase's first tap that meets a pixel. The others follow `upsampling` apart."""
        past_pixel = self.locate_pixel(phase, ZERO, self.tap.extent) - self.origin
        return past_pixel * -pow(self.dilation, -1, self.upsampling) % self.upsampling


@dataclass(frozen=True)
class Window:
    """A window slides over `image`, which is an expression of each axis's `pixel`."""

    axes: tuple[WindowAxis, ...]
    image: Scalar

    @staticmethod
    def from_operand(
        operand: Scalar, rows: Sequence[Var], conv_axes: Sequence[ConvAxis], has_holes: bool = False
    ) -> "Window":
        """Describe the window of an operand, with an axis for each row.

        With `has_holes`, the caller skips the taps that meet the holes of a transposed convolution.
        """
        image = view_as_image(operand, conv_axes)
        axes = {row: WindowAxis(row, Var("no_tap", 1), 1, 1) for row in rows}
        for axis in conv_axes:
            upsampling, origin = _find_holes(image, axis) if has_holes else (1, 0)
            found = WindowAxis(axis.row, axis.tap, axis.stride, axis.dilation, upsampling, origin)
            image = scalar.substitute(image, {axis.pixel: found.pixel.expr * upsampling + origin})
            axes[axis.row] = found
        return Window(tuple(axes.values()), image)

    @property
    def is_stageable(self) -> bool:
        return all(max(axis.stride, axis.upsampling) <= MAX_STRIDE for axis in self.axes)

    @cached_property
    def padding(self) -> tuple[Predicate, float]:
        """The image has this constant value wherever this predicate is false."""
        return find_padding(self.image)

    def find_interior(self, axis: WindowAxis) -> Interval:
        """Return an interval of pixels outside which there is only padding."""
        begin, end = 0, axis.pixel.extent
        for check in self.padding[0]:
            step = check.index.stride(axis.pixel)
            if check.index.vars == {axis.pixel} and isinstance(step, int) and step > 0:
                begin = sizes.maximum(begin, ceil_div(-check.index.constant, step))
                end = sizes.minimum(end, ceil_div(check.limit - check.index.constant, step))
        return Interval(begin, sizes.maximum(begin, end))

    def is_padded(self, axis: WindowAxis) -> bool:
        return self.find_interior(axis) != Interval(0, axis.pixel.extent)

    @cached_property
    def contiguous_axis(self) -> WindowAxis | None:
        """The image's memory runs along this axis, if along any."""
        axis = min(self.axes, key=lambda axis: measure_stride(self.image, (axis.pixel,)))
        return axis if measure_stride(self.image, (axis.pixel,)) <= 2 else None


def _find_holes(image: Scalar, axis: ConvAxis) -> tuple[int, int]:
    """Return the distance between the positions that hold a pixel, and the first of them."""
    predicate, fill = find_padding(image)
    for check in predicate:
        remainder = check.index.atom
        if check.limit != 1 or not isinstance(remainder, Remainder) or fill != 0:
            continue
        if sizes.is_symbolic(remainder.by, remainder.of.constant % remainder.by):
            continue
        has_every_phase = axis.tap.extent >= remainder.by
        is_regular = axis.stride == 1 and math.gcd(axis.dilation, remainder.by) == 1
        if remainder.of.terms == ((axis.pixel, 1),) and has_every_phase and is_regular:
            return remainder.by, -remainder.of.constant % remainder.by
    return 1, 0


@dataclass(frozen=True)
class WindowBlocks:
    """A window's results are cut into blocks, which have `sizes` lines along its axes.

    The last block along an axis is shifted back to end with it, so all blocks are whole.
    """

    axes: tuple[WindowAxis, ...]
    limits: tuple[int, ...]
    """These numbers are the sizes along static axes, and the most that those along others can be."""

    @staticmethod
    def fit(window: Window, limit: int) -> "WindowBlocks":
        """Halve the blocks until their patch has at most `limit` pixels, where that wastes least."""

        def measure_waste(blocks: WindowBlocks) -> float:
            waste = 1.0
            for axis, size, length in zip(window.axes, blocks.sizes, blocks.lengths):
                starts_rows = axis in (window.axes[-1], window.contiguous_axis)
                waste *= (length + ROW_OVERHEAD if starts_rows else length) / size
            return waste

        axes = tuple(axis.at_hint() for axis in window.axes)
        blocks = WindowBlocks(axes, tuple(axis.lines for axis in axes))
        while blocks.patch_size > limit and (halves := blocks._list_halves()):
            blocks = min(halves, key=measure_waste)
        limits = list(blocks.limits)
        for i, (axis, count) in enumerate(zip(window.axes, blocks.shape)):
            if sizes.is_symbolic(axis.lines):
                is_whole_side = count == 1 and (axis.reach > 0 or axis == window.axes[-1])
                room = add_headroom(limits[i]) if is_whole_side else limits[i]
                limits[i] = choose_block_size(axis.lines, room)
        return WindowBlocks(window.axes, tuple(limits))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """A block has so many lines along each axis."""
        return tuple(
            count_blocks(axis.lines, count)
            if sizes.is_symbolic(axis.lines) and limit > 1
            else limit
            for axis, limit, count in zip(self.axes, self.limits, self.shape)
        )

    @cached_property
    def typical(self) -> "WindowBlocks":
        """These are the static blocks at the typical sizes, for estimates."""
        axes = tuple(axis.at_hint() for axis in self.axes)
        return WindowBlocks(axes, tuple(max(hint(size), 1) for size in self.sizes))

    @cached_property
    def largest(self) -> "WindowBlocks":
        """These are static blocks of the greatest size, for which scratch memory needs room."""
        return WindowBlocks(tuple(axis.at_hint() for axis in self.axes), self.limits)

    def _list_halves(self) -> list["WindowBlocks"]:
        """List the ways to halve the blocks. None becomes smaller than its halo."""
        return [
            WindowBlocks(self.axes, (*self.sizes[:i], ceil_div(size, 2), *self.sizes[i + 1 :]))
            for i, (axis, size) in enumerate(zip(self.axes, self.sizes))
            if size > max(1, 2 * (axis.reach // axis.stride))
        ]

    @property
    def shape(self) -> list[int]:
        """There are so many blocks along each axis."""
        return [count_blocks(axis.lines, limit) for axis, limit in zip(self.axes, self.limits)]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def lengths(self) -> list[int]:
        """A staged plane has these lengths: the block's lines and their halo."""
        return [size + axis.reach // axis.stride for axis, size in zip(self.axes, self.sizes)]

    @property
    def patch_size(self) -> int:
        """One block stages so many pixels of each channel, in one plane for each phase."""
        return math.prod(self.lengths) * math.prod(axis.stride for axis in self.axes)

    def measure_flat_length(self, counts: Sequence[int]) -> int:
        """Return how far into a plane the first `counts` positions along each axis reach."""
        return 1 + sum((n - 1) * pitch for n, pitch in zip(counts, packed_strides(self.lengths)))

    def locate(self, b: Builder, numbers: Sequence[Expr]) -> list[Expr]:
        """Return a block's first line along each axis, from its number along each."""
        starts: list[Expr] = []
        for axis, size, i in zip(self.axes, self.sizes, numbers):
            start, last = i * size, axis.lines - size
            if i.terms and (sizes.is_symbolic(size) or axis.lines % size != 0):
                start = b.bind_variable(b.index(start).min(last), last + 1)
            starts.append(start)
        return starts
