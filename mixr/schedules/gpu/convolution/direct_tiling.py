"""This finds the axes of a direct convolution, and ranks the tiles that a thread may take."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.convolution import ConvAxis, find_conv_axes, view_as_image
from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.kernel_spec import Axes, Contract, find_main_load, measure_step, order_by_stride
from mixr.algebra.scalar import Apply, Scalar
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.traits import LINE_BYTES
from mixr.schedules.gpu.common.streaming import SECTOR_BYTES
from mixr.schedules.gpu.convolution.axes import flip_reversed_taps, merge_split_rows
from mixr.targets import Gpu

MAX_DEPTH = 8
"""A thread holds up to this many input channels of a group at once."""
MAX_FILTERS = 4
"""A thread holds up to this many output channels of a group."""
MAX_UNROLLED_TAPS = 64
MAX_UNROLLED_FMAS = 1280
MAX_ACCUMULATOR_BYTES = 256
MAX_TILE_BYTES = 560
"""A thread's sums, its live weights and a line of its pixels take at most this much of its registers."""
TILE_WIDTHS = 1, 2, 3, 4, 5, 6, 7, 8, 14, 16
TILE_HEIGHTS = 1, 2, 3, 4, 7, 8

INSTRUCTIONS_PER_ACCESS = 3
"""A load comes with its predicate, and with the zeros that stand for padding."""
INSTRUCTIONS_PER_LINE = 2
"""The L1 cache serves a line in the time of four instructions, which overlaps them by about half."""
INSTRUCTIONS_PER_THREAD = 80
"""A thread takes about this many to find its tile."""
LATENCY_WARPS = 8
"""Filling and draining a multiprocessor take about as long as the work of this many warps."""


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

        short = [axis for axis in spec.k if axis not in taps and axis.extent <= MAX_DEPTH]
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
    steps = {axis: measure_step(offset, axis) for axis in sorted(offset.vars, key=str)}
    return {axis: steps[axis] for axis in sorted(steps, key=steps.__getitem__) if steps[axis]}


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


@dataclass(frozen=True)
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
            counts[axis] = spans * min(spacing, axis.extent)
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
        if vectors * size * self.tile_width < LINE_BYTES:
            return order  # A line has the pixels of several tiles.
        lanes = (n for n in range(1, vectors) if vectors % n == 0 and n * size % SECTOR_BYTES == 0)
        together = next((n for n in lanes if n * size >= LINE_BYTES), vectors)
        across = max(reversed(windows), key=self._measure_halo).row
        return [
            *((axis, n) for axis, n in order if axis not in (across, *inner)),
            (conv.channel, vectors // together),
            (across, self.grid[across]),
            (conv.channel, together),
            *((axis, self.grid[axis]) for axis in inner[1:]),
        ]

    def _measure_halo(self, axis: ConvAxis) -> float:
        """Return how many tiles read each pixel, along one axis. Its taps may be looped."""
        window = next((x for x in self.conv.sliding if x.row == axis.row), axis)
        outputs = self.extents[axis.row]
        return count_line_pixels(window, outputs) / (outputs * window.stride)

    @property
    def total_threads(self) -> int:
        return math.prod(self.grid.values())

    @property
    def _sums(self) -> int:
        return math.prod(self.extents.values())

    @property
    def _weights_per_tap(self) -> int:
        return self.vector_width * self.conv.depth.extent * self.filters

    @property
    def _unrolled_fmas(self) -> int:
        conv = self.conv
        return self._sums * num_points([conv.depth, conv.height.tap, conv.width.tap])

    @property
    def _line_elements(self) -> int:
        pixels = count_line_pixels(self.conv.width, self.tile_width)
        return pixels * self.vector_width * self.conv.depth.extent

    @property
    def fits(self) -> bool:
        conv, size = self.conv, self.conv.spec.accumulator.bytes
        live_rows = min(self.tile_height, ceil_div(conv.height.tap.extent, conv.height.stride))
        weights = live_rows * conv.width.tap.extent * self._weights_per_tap
        line_bytes = self._line_elements * conv.spec.lhs.type.bytes
        return (
            self._sums * size <= MAX_ACCUMULATOR_BYTES
            and (self._sums + weights) * size + line_bytes <= MAX_TILE_BYTES
            and self._unrolled_fmas <= MAX_UNROLLED_FMAS
        )

    def estimate_time(self, gpu: Gpu) -> float:
        """Return the time of the kernel, in instructions of one warp. It only ranks the tilings."""
        conv, spec = self.conv, self.conv.spec
        taps = num_points([conv.height.tap, conv.width.tap])
        vectors = ceil_div(self._weights_per_tap * spec.accumulator.bytes, GPU_VECTOR_BYTES)
        weight_lines = self._weights_per_tap * spec.accumulator.bytes * gpu.warp_size
        weights = taps * (vectors + INSTRUCTIONS_PER_LINE * weight_lines / LINE_BYTES)
        lines = count_line_pixels(conv.height, self.tile_height)
        step = self._unrolled_fmas + weights + lines * self._estimate_line(gpu)

        size = spec.stores[0].value.type.bytes
        stores = self._sums / _measure_vector(conv.result_steps, self.extents, size)
        epilogue = self._sums * conv.epilogue_ops
        epilogue += stores * self._estimate_access(conv.result_steps, size, gpu)
        thread = INSTRUCTIONS_PER_THREAD + num_points(conv.looped_taps) * step + epilogue
        return thread * (self.total_threads / gpu.warp_size / gpu.multiprocessors + LATENCY_WARPS)

    def _estimate_line(self, gpu: Gpu) -> float:
        """Return the time to load and widen the pixels that a tile reads from one row."""
        conv, width, dtype = self.conv, self.conv.width, self.conv.spec.lhs.type
        held = {conv.channel: self.vector_width, conv.depth: conv.depth.extent}
        halo = max(0, width.tap.extent - width.stride) * math.prod(held.values())
        loads = halo / _measure_vector(conv.image_steps, held, dtype.bytes)
        if width.dilation == 1:
            held[width.pixel] = width.stride * self.tile_width
        loads += (self._line_elements - halo) / _measure_vector(conv.image_steps, held, dtype.bytes)

        steps = dict(conv.image_steps)
        for axis in conv.height, width:
            steps[axis.row] = steps.get(axis.pixel, 0) * axis.stride
        conversions = 0 if dtype is conv.spec.accumulator else self._line_elements
        return loads * self._estimate_access(steps, dtype.bytes, gpu) + conversions

    def _estimate_access(self, steps: Mapping[Var, int], size: int, gpu: Gpu) -> float:
        """Return the time of one access by a warp, from the cache lines that its lanes touch."""
        moving = [axis for axis, count in self.grid.items() if count > 1 and steps.get(axis)]
        if not moving:
            return INSTRUCTIONS_PER_ACCESS
        lanes = min(gpu.warp_size, self.grid[moving[-1]])
        gap = steps[moving[-1]] * self.extents.get(moving[-1], 1) * size
        lines = gpu.warp_size / lanes * min(lanes, max(1, lanes * gap / LINE_BYTES))
        return INSTRUCTIONS_PER_ACCESS + INSTRUCTIONS_PER_LINE * lines


def _measure_vector(steps: Mapping[Var, int], held: Mapping[Var, int], size: int) -> int:
    """Return the elements that one access moves, if a thread holds so many along some axes."""
    run, alignment = 1, GPU_VECTOR_BYTES // size
    for axis, step in steps.items():
        if step == run and held.get(axis, 1) > 1:
            run *= held[axis]
        else:
            alignment = math.gcd(alignment, step)
    return math.gcd(run, alignment)


def rank_tilings(conv: DirectConvolution, gpu: Gpu) -> list[DirectTiling]:
    """Return the tilings that fit in a thread's registers, with the fastest by estimate first.

    Vectors of less than a word come last, since they keep too few bytes in flight.
    """
    forms = [conv, conv.roll_height()] if conv.height.tap.extent > 1 else [conv]
    fitting = [tiling for form in forms for tiling in _list_tilings(form) if tiling.fits]
    smallest = DirectTiling(forms[-1], vector_width=1, tile_height=1, tile_width=1)
    size = conv.depth.extent * conv.spec.lhs.type.bytes
    return sorted(
        fitting or [smallest],
        key=lambda t: (max(0, 4 - t.vector_width * size), t.estimate_time(gpu)),
    )


def _list_tilings(conv: DirectConvolution) -> Iterator[DirectTiling]:
    widest = GPU_VECTOR_BYTES // conv.spec.lhs.type.bytes
    vector_widths = [n for n in (16, 8, 4, 2, 1) if n <= widest and conv.channel.extent % n == 0]
    heights, widths = (
        [n for n in sizes if n <= ceil_div(axis.row.extent, axis.dilation)]
        for axis, sizes in ((conv.height, TILE_HEIGHTS), (conv.width, TILE_WIDTHS))
    )
    for sizes in itertools.product(vector_widths, heights, widths):
        yield DirectTiling(conv, *sizes)
