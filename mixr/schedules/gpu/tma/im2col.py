"""In its im2col mode, TMA loads the A operand of a channels-last convolution as an implicit GEMM.

One load brings one tap of consecutive output pixels, with a line of channels for each. TMA steps
through the pixels, wraps at the ends of rows and images, and fills the padding with zeros. The view
is recognised from the load's offset and predicate, and not from the op that they came from.
"""

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, Var, delinearize_onto, num_points, sum_exprs
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Load
from mixr.algebra.tensor_layout import TensorLayout
from mixr.dialects.syntax import dtype_of, length_of
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.tiles import panel_width
from mixr.schedules.gpu.tma.tiled import add_tensor_map, is_too_long
from mixr.support.lazy_fields import cached_property

# These limits are from the CUDA Driver API, cuTensorMapEncodeIm2col.
MAX_TRAVERSAL_STRIDE = 8
MAX_CORNER = {1: 32767, 2: 127, 3: 15}
"""This bounds the corners and the taps' offsets, by the number of spatial axes."""
PLANE = "plane"


@dataclass(frozen=True)
class _ImageAxis:
    """This axis of the image has `size` positions, and is read at `traversal_stride * pixel + tap`."""

    pixel: Var
    traversal_stride: int
    tap: Expr
    size: int
    memory_stride: int

    @property
    def position(self) -> Expr:
        return self.pixel.expr * self.traversal_stride + self.tap

    @property
    def lower_corner(self) -> int:
        """The first window starts here. Padding makes it negative."""
        return self.tap.bounds[0]

    @cached_property
    def upper_corner(self) -> int:
        """No window starts more than so far past the last position, and each that may does.

        With a stride, the last window's start depends on a symbolic size's remainder. A number that
        gives the same count of windows at every size then stands for it.
        """
        step, span = self.traversal_stride, self.size - 1 - self.lower_corner
        exact = sizes.drop_assumptions((self.pixel.extent - 1) * step - span)
        if not sizes.is_symbolic(exact) or step > MAX_TRAVERSAL_STRIDE:
            return exact
        least = sizes.measure_magnitude(exact)
        for upper in range(least, least + step):
            if sizes.drop_assumptions((span + upper) // step + 1 - self.pixel.extent) == 0:
                return upper
        return exact

    @property
    def is_batch_like(self) -> bool:
        return self.traversal_stride == 1 and self.tap == ZERO and self.size == self.pixel.extent


@dataclass(frozen=True)
class TmaIm2colView:
    """This is a convolution's image as TMA sees it."""

    buffer: Any
    channels: int
    pixels: Axes
    """A tile's lines count through these axes."""
    axes: tuple[_ImageAxis, ...]
    """These are the spatial axes, innermost first, and then one that counts images, as TMA needs."""
    plane: Expr = ZERO
    """If the batch has several axes, or uneven steps, this is its position on the last axis."""

    @staticmethod
    @cache_while_scheduling
    def match(load: Load, pixels: Axes, taps: Axes, channels: Axes) -> "TmaIm2colView | None":
        """Return the view of a load, if it slides a window over an image within TMA's limits."""
        channel = Var("channel", num_points(channels))
        offset = load.offset.substitute(delinearize_onto(channel.expr, channels))
        # A batch axis that moves a window, as the phase of a transposed convolution does, is a tap.
        windows = [check.index for check in load.predicate if check.index.vars & set(pixels)]
        shifts = {var for index in windows for var in index.vars} - {*pixels, *taps, *channels}
        batch = sorted(offset.vars - {channel, *pixels, *taps, *shifts}, key=str)
        guarded = {var for check in load.predicate for var in check.index.vars}
        plane = ZERO
        if guarded.isdisjoint(batch) and (len(batch) > 1 or None in map(offset.stride, batch)):
            start = Expr(tuple(term for term in offset.terms if term[0].vars <= set(batch)))
            if start == ZERO or not sizes.is_nonnegative(start.bounds[0]):
                return None
            plane = start // start.alignment
            batch = [Var(PLANE, plane.bounds[1] + 1)]
            offset += batch[0].expr * start.alignment - start
            load = Load(load.type, load.buffer, offset, load.predicate)
        unguarded_taps = [tap for tap in reversed(taps) if tap not in guarded]
        axes: list[_ImageAxis] = []
        for pixel in reversed([*batch, *pixels]):
            axis = _match_image_axis(load, pixel, unguarded_taps)
            if axis is None or not axis.tap.vars <= {*taps, *shifts}:
                return None
            axes.append(axis)

        positions = [axis.position for axis in axes]
        if not axes or any(check.index not in positions for check in load.predicate):
            return None
        if offset != channel.expr + sum_exprs(a.position * a.memory_stride for a in axes):
            return None
        if len(axes) == 1 or not axes[-1].is_batch_like:
            axes.append(_ImageAxis(Var("image", 1), 1, ZERO, 1, axes[-1].memory_stride))
        view = TmaIm2colView(load.buffer, channel.extent, tuple(pixels), tuple(axes), plane)
        return view if view._is_within_limits() else None

    def _is_within_limits(self) -> bool:
        last = self.channels - 1 + sum((axis.size - 1) * axis.memory_stride for axis in self.axes)
        # With symbols there may be no proof either way. Each launch then checks the tensor map.
        spare = sizes.measure_magnitude(length_of(self.buffer.type) - 1 - last)
        if spare < 0 or is_too_long(self.channels):
            return False
        if any(sizes.is_symbolic(*axis.tap.bounds, axis.upper_corner) for axis in self.axes):
            return False
        max_corner = MAX_CORNER.get(self.spatial_rank, -1)
        return all(
            axis.memory_stride * dtype_of(self.buffer.type).bytes % 16 == 0
            and axis.traversal_stride <= MAX_TRAVERSAL_STRIDE
            and not is_too_long(axis.size)
            and max(abs(axis.lower_corner), abs(axis.upper_corner)) <= max_corner
            and axis.tap.bounds[1] - axis.lower_corner <= max_corner
            for axis in self.axes
        )

    @property
    def spatial_rank(self) -> int:
        return len(self.axes) - 1

    @property
    def line_stride(self) -> int:
        return self.axes[0].memory_stride

    def make_tensor_map(self, block: ThreadBlock, lines: int) -> SSAValue:
        """Return a tensor map that loads one panel of channels, for so many pixels."""
        spatial = self.axes[:-1]
        layout = TensorLayout(
            shape=(self.channels, *(axis.size for axis in self.axes)),
            strides=tuple(axis.memory_stride for axis in self.axes),
            box=(panel_width(dtype_of(self.buffer.type)), lines),
            steps=tuple(axis.traversal_stride for axis in spatial),
            lower=tuple(axis.lower_corner for axis in spatial),
            upper=tuple(axis.upper_corner for axis in spatial),
        )
        return add_tensor_map(block, self.buffer, layout)

    def find_coordinates(self, point: Point, line: Expr, element: Expr) -> tuple[Expr, ...]:
        """Return the channel, the position of the first window, and the offsets of the tap."""
        # A load may run past the last pixel, but to start there is an illegal instruction.
        at = point.along(self.pixels, line % num_points(self.pixels)).at
        at = {**at, Var(PLANE, self.plane.bounds[1] + 1): self.plane.substitute(at)}
        window = [axis.pixel.expr * axis.traversal_stride + axis.lower_corner for axis in self.axes]
        tap_offsets = [axis.tap - axis.lower_corner for axis in self.axes[:-1]]
        return element, *(coordinate.substitute(at) for coordinate in window + tap_offsets)


def _match_image_axis(load: Load, pixel: Var, unguarded_taps: list[Var]) -> _ImageAxis | None:
    """Return the axis of the image that an axis of the output's pixels moves along.

    The range check of a padded axis shows its stride, its tap and its size. Any other axis takes
    the first of `unguarded_taps` that suits it, and removes that from the list.
    """
    pixel_stride = _find_positive_stride(load.offset, pixel)
    checks = [check for check in load.predicate if pixel in check.index.vars]
    if pixel_stride is None or len(checks) > 1:
        return None
    if checks:
        traversal = _find_positive_stride(checks[0].index, pixel)
        if traversal is None or sizes.is_symbolic(traversal) or pixel_stride % traversal != 0:
            return None
        if not sizes.is_below(0, checks[0].limit):
            return None  # A tensor map cannot be empty.
        tap = checks[0].index - pixel.expr * traversal
        return _ImageAxis(pixel, traversal, tap, checks[0].limit, pixel_stride // traversal)
    for tap_axis in unguarded_taps:
        if (tap_stride := _find_positive_stride(load.offset, tap_axis)) is None:
            continue
        memory_stride = sizes.gcd(pixel_stride, tap_stride)
        traversal, dilation = pixel_stride // memory_stride, tap_stride // memory_stride
        if all(sizes.is_at_most(n, MAX_TRAVERSAL_STRIDE) for n in (traversal, dilation)):
            unguarded_taps.remove(tap_axis)
            tap = tap_axis.expr * dilation
            size = (pixel.extent - 1) * traversal + tap.bounds[1] + 1
            return _ImageAxis(pixel, traversal, tap, size, memory_stride)
    return _ImageAxis(pixel, 1, ZERO, pixel.extent, pixel_stride)


def _find_positive_stride(index: Expr, axis: Var) -> int | None:
    stride = index.stride(axis)
    return stride if stride is not None and sizes.is_below(0, stride) else None
