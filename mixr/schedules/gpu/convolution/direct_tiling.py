"""This finds the axes of a direct convolution, and lists the tiles that a thread may take."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra import scalar, work
from mixr.algebra.convolution import ConvAxis, find_conv_axes, view_as_image
from mixr.algebra.hints import at_hints, hint
from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.kernel_spec import Axes, Contract, find_main_load, measure_step, order_by_stride
from mixr.algebra.scalar import Apply, Scalar
from mixr.algebra.sizes import find_multiple, is_at_most, is_symbolic
from mixr.dialects.syntax import length_of
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.traits import LINE_BYTES
from mixr.schedules.gpu.common.streaming import SECTOR_BYTES
from mixr.schedules.gpu.convolution.axes import flip_reversed_taps, merge_split_rows
from mixr.support.lazy_fields import cached_property

MAX_DEPTH = 8
"""A thread holds up to this many input channels of a group at once."""
MAX_FILTERS = 4
"""A thread holds up to this many output channels of a group."""
MAX_UNROLLED_TAPS = 64
MAX_UNROLLED_FMAS = 1280
MAX_ACCUMULATOR_BYTES = 256
MAX_TILE_BYTES = 560
TILE_WIDTHS = 1, 2, 3, 4, 5, 6, 7, 8, 14, 16
MAX_OPEN_TILE = 8
"""A longer tile pays only where it fits the image exactly, which a symbolic side does not promise."""
TILE_HEIGHTS = 1, 2, 3, 4, 7, 8


def _make_absent_axis(role: str) -> Var:
    return Var(f"no_{role}", 1)


def _slide_nothing(row: Var) -> ConvAxis:
    """Return an axis along which each output reads its own pixel."""
    return ConvAxis(row, _make_absent_axis(f"tap_{row}"), stride=1, dilation=1)


@dataclass(frozen=True)
class DirectConvolution:
    """These are the axes that a thread's registers span. One that a kernel lacks has extent 1."""

    spec: Contract
    channel: Var
    """Vectors run along this axis, which counts the groups. An NCHW image has none."""
    depth: Var
    """This counts the input channels of a group."""
    filter: Var
    """This counts the output channels of a group: the channel multiplier."""
    height: ConvAxis
    width: ConvAxis
    sliding: tuple[ConvAxis, ...]
    """These are all the axes along which its window slides."""

    @staticmethod
    def from_spec(spec: Contract) -> "DirectConvolution":
        spec = _limit_unrolled_taps(flip_reversed_taps(merge_split_rows(spec)))
        sliding = find_conv_axes(spec)
        rows, taps = [axis.row for axis in sliding], [axis.tap for axis in sliding]
        image, result = _find_offset(spec.lhs), spec.stores[0].offset

        short = [axis for axis in spec.k if axis not in taps and is_at_most(axis.extent, MAX_DEPTH)]
        short = [axis for axis in short if not axis.is_symbolic]
        depth = short[-1] if short else _make_absent_axis("depth")
        filter = spec.n[-1] if spec.n else _make_absent_axis("filter")
        others = [axis for axis in spec.batch + spec.m if axis not in rows]
        read_step = depth.extent if measure_step(image, depth) == 1 else 1
        written_step = filter.extent if measure_step(result, filter) == 1 else 1
        contiguous = [axis for axis in others if image.stride(axis) == read_step]
        contiguous += [axis for axis in others if result.stride(axis) == written_step]
        channel = contiguous[0] if contiguous else _make_absent_axis("channel")

        # Without two windows, a tile still reuses the weights along other axes of m.
        plain = [_make_absent_axis("height"), _make_absent_axis("width")]
        plain += [axis for axis in spec.m if axis in others and axis != channel]
        height, width = [*map(_slide_nothing, plain), *sliding][-2:]
        return DirectConvolution(spec, channel, depth, filter, height, width, tuple(sliding))

    def roll_height(self) -> "DirectConvolution":
        """Return the convolution with a loop over the rows of its window."""
        return replace(self, height=_slide_nothing(self.height.row))

    @cached_property
    def image(self) -> Scalar:
        """This is A in terms of the `pixel` of `height` and of `width`."""
        axes = self.height, self.width
        own_pixels = {axis.row: axis.pixel.expr for axis in axes if axis.tap.extent == 1}
        sliding = [axis for axis in axes if axis.tap.extent > 1]
        return view_as_image(scalar.substitute(self.spec.lhs, own_pixels), sliding)

    @property
    def looped_taps(self) -> Axes:
        """A thread loops over these axes of k, and unrolls the others."""
        unrolled = self.depth, self.height.tap, self.width.tap
        return tuple(axis for axis in self.spec.k if axis not in unrolled)

    @property
    def weight_axes(self) -> Axes:
        """Weights that are packed in this order are loaded in vectors, by neighbouring threads."""
        inner = self.channel, self.filter
        outer = [axis for axis in self.spec.axes if axis not in inner]
        return tuple(axis for axis in (*outer, *inner) if axis in self.spec.rhs.vars)

    @cached_property
    def thread_axes(self) -> Axes:
        """Threads count through these axes of the result, in the order of memory.

        If the image and the result differ in layout, the image decides, as it is read more often.
        """
        spec, image, result = self.spec, _find_offset(self.spec.lhs), self.spec.stores[0].offset
        by_image, by_result = (order_by_stride(spec.batch + spec.m, x) for x in (image, result))
        layout = result if by_image[-1:] == by_result[-1:] else image
        return order_by_stride(spec.batch + spec.m + spec.n, layout)

    @cached_property
    def bytes_moved(self) -> int:
        return work.count_bytes(at_hints(self.spec), lambda buffer: hint(length_of(buffer.type)))

    @cached_property
    def epilogue_ops(self) -> int:
        nodes = scalar.walk(store.value for store in self.spec.stores)
        return sum(isinstance(node, Apply) for node in nodes)

    @cached_property
    def image_steps(self) -> dict[Var, int]:
        """This has the distance in memory of one step along each axis of `image`."""
        return _measure_steps(_find_offset(self.image))

    @cached_property
    def result_steps(self) -> dict[Var, int]:
        return _measure_steps(self.spec.stores[0].offset)


def _find_offset(operand: Scalar) -> Expr:
    load = find_main_load(operand)
    return load.offset if load else ZERO


def _measure_steps(offset: Expr) -> dict[Var, int]:
    steps = {axis: _measure_typical_step(offset, axis) for axis in sorted(offset.vars, key=str)}
    return {axis: steps[axis] for axis in sorted(steps, key=steps.__getitem__) if steps[axis]}


def _measure_typical_step(offset: Expr, axis: Var) -> int:
    """Return a step's typical length, made no better aligned than it is known to be."""
    step = offset.stride(axis)
    if step is None or not is_symbolic(step):
        return measure_step(offset, axis)
    unit = find_multiple(step)
    return (abs(hint(step)) // unit | 1) * unit


def _limit_unrolled_taps(spec: Contract) -> Contract:
    """Cut a long window into equal parts, over which a thread then loops."""
    for axis in find_conv_axes(spec):
        if axis.tap.extent > MAX_UNROLLED_TAPS:
            parts = range(1, MAX_UNROLLED_TAPS // 2 + 1)
            spec = spec.split(axis.tap, max(n for n in parts if axis.tap.extent % n == 0))
    return spec


def count_line_pixels(axis: ConvAxis, outputs: int) -> int:
    """Return how many pixels a tile reads along an axis. Its outputs are a dilation apart."""
    return axis.stride * (outputs - 1) + axis.tap.extent


@dataclass(frozen=True, eq=False)
class DirectTiling:
    """A thread computes `vector_width` groups of `tile_height` by `tile_width` pixels."""

    conv: DirectConvolution
    vector_width: int
    tile_height: int
    tile_width: int

    @property
    def filters(self) -> int:
        """A thread computes this many output channels of each group."""
        return max(n for n in range(1, MAX_FILTERS + 1) if self.conv.filter.extent % n == 0)

    @cached_property
    def extents(self) -> dict[Var, int]:
        """A thread's tile of the result has these sizes."""
        conv = self.conv
        return {
            conv.height.row: self.tile_height,
            conv.width.row: self.tile_width,
            conv.channel: self.vector_width,
            conv.filter: self.filters,
        }

    @cached_property
    def grid(self) -> dict[Var, int]:
        """This counts the tiles along each axis of the result."""
        spacings = {axis.row: axis.dilation for axis in (self.conv.height, self.conv.width)}
        counts = {}
        for axis in self.conv.thread_axes:
            spacing = spacings.get(axis, 1)
            spans = ceil_div(axis.extent, spacing * self.extents.get(axis, 1))
            counts[axis] = spans * (spacing if axis.is_symbolic else min(spacing, axis.extent))
        return counts

    @cached_property
    def thread_order(self) -> list[tuple[Var, int]]:
        """Threads count through these numbers of tiles, the last fastest. An axis may come twice.

        In a channels-last image, a block takes a cache line or two of channels, and tiles that
        follow each other across their larger halo. It then finds most of its halos in L1.
        """
        conv, order = self.conv, list(self.grid.items())
        inner = [axis for axis in (conv.channel, conv.filter) if axis in self.grid]
        windows = [x for x in (conv.height, conv.width) if x.row in self.grid]
        if conv.channel not in inner or list(self.grid)[-len(inner) :] != inner or not windows:
            return order
        vectors = self.grid[conv.channel]
        size = self.vector_width * conv.depth.extent * conv.spec.lhs.type.bytes
        if is_symbolic(vectors) or vectors * size * self.tile_width < LINE_BYTES:
            return order  # A line has the pixels of several tiles.
        lanes = (n for n in range(1, vectors) if vectors % n == 0 and n * size % SECTOR_BYTES == 0)
        together = next((n for n in lanes if n * size >= LINE_BYTES), vectors)
        across = max(reversed(windows), key=self.measure_halo).row
        return [
            *((axis, n) for axis, n in order if axis not in (across, *inner)),
            (conv.channel, vectors // together),
            (across, self.grid[across]),
            (conv.channel, together),
            *((axis, self.grid[axis]) for axis in inner[1:]),
        ]

    def measure_halo(self, axis: ConvAxis) -> float:
        """Return how many tiles read each pixel, along one axis. Its taps may be looped."""
        window = next((x for x in self.conv.sliding if x.row == axis.row), axis)
        outputs = self.extents[axis.row]
        return count_line_pixels(window, outputs) / (outputs * window.stride)

    @property
    def total_threads(self) -> int:
        return math.prod(self.grid.values())

    @property
    def typical_threads(self) -> int:
        return math.prod(map(hint, self.grid.values()))

    @property
    def sums(self) -> int:
        return math.prod(self.extents.values())

    @property
    def weights_per_tap(self) -> int:
        return self.vector_width * self.conv.depth.extent * self.filters

    @property
    def unrolled_fmas(self) -> int:
        conv = self.conv
        return self.sums * num_points([conv.depth, conv.height.tap, conv.width.tap])

    @property
    def line_elements(self) -> int:
        pixels = count_line_pixels(self.conv.width, self.tile_width)
        return pixels * self.vector_width * self.conv.depth.extent

    @property
    def tile_bytes(self) -> int:
        """A thread's sums, its live weights and a line of its pixels take this much of its registers."""
        conv = self.conv
        live_rows = min(self.tile_height, ceil_div(conv.height.tap.extent, conv.height.stride))
        weights = live_rows * conv.width.tap.extent * self.weights_per_tap
        line_bytes = self.line_elements * conv.spec.lhs.type.bytes
        return (self.sums + weights) * conv.spec.accumulator.bytes + line_bytes

    @property
    def fits(self) -> bool:
        return (
            self.sums * self.conv.spec.accumulator.bytes <= MAX_ACCUMULATOR_BYTES
            and self.tile_bytes <= MAX_TILE_BYTES
            and self.unrolled_fmas <= MAX_UNROLLED_FMAS
        )


def list_tilings(conv: DirectConvolution) -> list[DirectTiling]:
    """Return the tilings that fit in a thread's registers, or else the smallest."""
    forms = [conv, conv.roll_height()] if conv.height.tap.extent > 1 else [conv]
    fitting = [tiling for form in forms for tiling in _list_sizes(form) if tiling.fits]
    return fitting or [DirectTiling(forms[-1], vector_width=1, tile_height=1, tile_width=1)]


def _find_longest_tile(axis: ConvAxis) -> int:
    outputs = ceil_div(hint(axis.row.extent), axis.dilation)
    return min(outputs, MAX_OPEN_TILE) if axis.row.is_symbolic else outputs


def _list_sizes(conv: DirectConvolution) -> Iterator[DirectTiling]:
    widest = GPU_VECTOR_BYTES // conv.spec.lhs.type.bytes
    vector_widths = [n for n in (16, 8, 4, 2, 1) if n <= widest and conv.channel.extent % n == 0]
    heights, widths = (
        [n for n in sizes if n <= _find_longest_tile(axis)]
        for axis, sizes in ((conv.height, TILE_HEIGHTS), (conv.width, TILE_WIDTHS))
    )
    for sizes in itertools.product(vector_widths, heights, widths):
        yield DirectTiling(conv, *sizes)
