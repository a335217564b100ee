"""This module moves a block's pixels into planes in scratch memory, and its results out of them.

An axis with a stride is split into phases, each with a plane of its own. With a stride of 2, one plane
has the even columns and another the odd ones, so every tap reads adjacent elements. The results of a
transposed convolution are split in the same way, and are interleaved as they are stored.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, linearize, packed_strides
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import Scalar
from mixr.dtypes import DType
from mixr.schedules.builder import Builder, RegisterAxis, Value, ceil_div, round_up, split_static
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, TRANSPOSE_TILE, CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import AxisGroup, Span, measure_stride
from mixr.schedules.cpu.loops import (
    choose_interleave,
    clamp_below,
    cover_symbolic_run,
    cover_with_vectors,
)
from mixr.schedules.cpu.planar.windows import Interval, Window, WindowBlocks

ONE_CHANNEL = Span((), 1)


class Planes:
    """This scratch buffer has a plane for each channel and each phase.

    Along each axis, position p is in phase `p % factor`, at `p // factor`. A plane has room for `size`
    elements, and a vector may overhang the last plane by `slack`. Only `lengths` may be symbolic.
    """

    def __init__(
        self,
        evaluator: CpuEvaluator,
        dtype: DType,
        lengths: Sequence[int],
        factors: Sequence[int],
        size: int,
        channels: int = 1,
        slack: int = 0,
    ):
        self.b, self.memory, self.dtype = evaluator.b, evaluator.memory, dtype
        self.pitches, self.factors, self.phases = (
            packed_strides(lengths),
            factors,
            math.prod(factors),
        )
        self.lanes = count_lanes(evaluator.cpu, dtype)
        self._planes, self._used = channels * self.phases, math.prod(lengths) + slack
        # With an odd number of cache lines to a plane, the planes do not crowd one set of the cache.
        line = CACHE_LINE_BYTES // dtype.bytes
        self.stride = round_up(int(size), line) | line
        self.length = round_up(channels * self.phases * self.stride + slack, 4 * self.lanes)
        self.buffer = self.b.allocate_scratch(dtype, self.length)

    def locate_plane(self, channel: Expr, phase: Expr) -> Expr:
        """Return the offset of a plane. `phase` counts through the phases of all axes."""
        return (channel * self.phases + phase) * self.stride

    def locate(self, channel: Expr, positions: Sequence[Expr]) -> Expr:
        """Return the offset of the element at a position along each axis."""
        phases = [position % factor for position, factor in zip(positions, self.factors)]
        within = [position // factor for position, factor in zip(positions, self.factors)]
        plane = self.locate_plane(channel, linearize(phases, packed_strides(self.factors)))
        return plane + linearize(within, self.pitches)

    def load(self, offset: Expr) -> Value:
        return self.memory.load(self.buffer, offset)

    def store(self, offset: Expr, value: Value) -> None:
        self.memory.store(value, self.buffer, offset)

    def fill(self, value: Value) -> None:
        lane = RegisterAxis("z", 4 * self.lanes)
        if not sizes.is_symbolic(self._used):
            with self.b.loop(self.length // lane.extent) as i:
                self.store(i * lane.extent + lane.expr, value)
            return
        vectors = ceil_div(self._used, lane.extent)
        with self.b.loop(self._planes) as plane, self.b.loop(vectors) as i:
            first = plane * self.stride + i * lane.extent
            self.store(clamp_below(self.b, first, self.length - lane.extent + 1) + lane.expr, value)


@dataclass(frozen=True)
class _Sweep:
    """A sweep is one loop of a copy, over a span of which only `interior` need be visited."""

    span: Span
    interior: Interval
    factor: int = 1


def _visit_box(
    b: Builder,
    sweeps: Sequence[_Sweep],
    widths: Mapping[AxisGroup, int],
    point: Point,
    emit: Callable[[Mapping[AxisGroup, Expr], Point], None],
) -> None:
    """Emit a nest of sweeps. `emit` is given the position in each span, and the point."""
    if not sweeps:
        emit({}, point)
        return
    sweep, span = sweeps[0], sweeps[0].span
    width, begin, end = widths.get(span.group, 1), sweep.interior.start, sweep.interior.stop

    def visit_inner(at: Expr, position: Expr) -> None:
        def emit_inner(inner: Mapping[AxisGroup, Expr], here: Point) -> None:
            emit({**inner, span.group: at}, here)

        _visit_box(b, sweeps[1:], widths, point.along(span.group, position), emit_inner)

    def visit(at: Expr) -> None:
        from_begin = span.start + at - begin
        is_inside = RangeCheck(from_begin, end - begin)
        if is_inside.always or width > 1:  # A vector's loads and stores have their own checks.
            visit_inner(at, span.start + at)
            return
        with b.if_then(b.test_predicate((is_inside,))):
            visit_inner(at, b.bind_variable(b.index(from_begin), end - begin) + begin)

    lane = RegisterAxis(f"z{9 - len(sweeps)}", width)
    if sizes.is_symbolic(span.size):
        # Each vector starts at the first phase, and takes only lines that are wholly interior.
        unit = sweep.factor if width > 1 else 1
        low, high, own = ceil_div(begin, unit), end // unit, span.start // unit
        lines, first = ceil_div(span.size, unit), b.index(own - low).max(0)
        count = b.index(own + lines - low).min(high - low) - first
        start = b.bind_variable(first, span.extent)
        run = Span((Var("interior", high - low),), lines, start, count=count)

        def visit_position(position: Expr) -> None:
            visit_inner(position - span.start, position)

        cover_symbolic_run(b, run, lane, lambda at: visit_position(at + low * unit), unit)
        for edge, cut in (begin, begin % unit), (end - (unit - 1), end % unit):
            if cut != 0:
                with b.loop(unit - 1) as i:
                    in_span = RangeCheck(i + edge - span.start, span.size)
                    is_interior = RangeCheck(i + edge - begin, end - begin)
                    with b.if_then(b.test_predicate((in_span, is_interior))):
                        visit_position(
                            b.bind_variable(b.index(is_interior.index), end - begin) + begin
                        )
        return
    positions = range(span.size)
    if not sizes.is_symbolic(begin, end) and (span.start == ZERO or begin == end):
        positions = range(begin, min(end, span.size))
    cover_with_vectors(b, positions, lane, visit, sweep.factor)


def stage_patch(
    evaluator: CpuEvaluator,
    patch: Planes,
    window: Window,
    blocks: WindowBlocks,
    starts: Sequence[Expr],
    point: Point,
    convert: Callable[[Value], Value],
    channels: Span = ONE_CHANNEL,
) -> None:
    """Copy the pixels that a block reads into its patch, which must be filled with the padding."""
    pixels = [
        _Sweep(
            Span((axis.pixel,), (size - 1) * axis.stride + axis.reach + 1, start * axis.stride),
            window.find_interior(axis),
            axis.stride,
        )
        for axis, size, start in zip(window.axes, blocks.sizes, starts)
    ]
    sweeps = [_Sweep(channels, Interval(0, channels.extent)), *pixels]
    sweeps.sort(key=lambda sweep: -measure_stride(window.image, sweep.span.group))
    written = pixels[-1]
    read = next((sweep for sweep in reversed(sweeps) if sweep.span.size != 1), written)
    if read is not written and measure_stride(window.image, read.span.group) <= 2:
        widths = {
            read.span.group: TRANSPOSE_TILE,
            written.span.group: TRANSPOSE_TILE * written.factor,
        }
    else:
        widths = {written.span.group: patch.lanes * max(2, written.factor)}

    def copy(at: Mapping[AxisGroup, Expr], here: Point) -> None:
        offset = patch.locate(at[channels.group], [at[sweep.span.group] for sweep in pixels])
        tiles: list[dict[Var, Expr]] = [{}]
        if len(widths) > 1:
            tiles = _split_lanes_by_phase(at[written.span.group], written.factor)
        for lanes in tiles:
            value = evaluator.evaluate(window.image, here.substitute(lanes))
            patch.store(offset.substitute(lanes), convert(value))

    _visit_box(evaluator.b, sweeps, widths, point, copy)


def _split_lanes_by_phase(position: Expr, factor: int) -> list[dict[Var, Expr]]:
    """List the lanes of a vector that are in each phase, so that each makes a transpose of its own."""
    lane = next(iter(split_static(position)[0].vars), None)
    if lane is None:
        return [{}]
    steps = RegisterAxis(lane.name, lane.extent // factor).expr * factor
    return [{lane: steps + phase} for phase in range(factor)]


def visit_results(
    b: Builder,
    blocks: WindowBlocks,
    starts: Sequence[Expr],
    point: Point,
    vector_width: int,
    emit: Callable[[Sequence[Expr], Point], None],
) -> None:
    """Loop over a block's results. `emit` is given their positions in the block, and their point."""
    sweeps = [
        _Sweep(
            Span((axis.row,), size * axis.upsampling, start * axis.upsampling),
            Interval(0, axis.row.extent),
            axis.upsampling,
        )
        for axis, size, start in zip(blocks.axes, blocks.sizes, starts)
    ]

    def emit_in_order(at: Mapping[AxisGroup, Expr], here: Point) -> None:
        emit([at[sweep.span.group] for sweep in sweeps], here)

    _visit_box(b, sweeps, {sweeps[-1].span.group: vector_width}, point, emit_in_order)


def store_results(
    evaluator: CpuEvaluator,
    stores: Sequence[Store],
    blocks: WindowBlocks,
    starts: Sequence[Expr],
    point: Point,
    load_results: Callable[[Sequence[Expr]], Mapping[Scalar, Value]],
) -> None:
    """Run a kernel's stores for a block. `load_results` gives the nodes that the window computed."""
    vectors = max(blocks.axes[-1].upsampling, choose_interleave([store.value for store in stores]))

    def store(positions: Sequence[Expr], here: Point) -> None:
        evaluator.store(stores, here, load_results(positions))

    visit_results(evaluator.b, blocks, starts, point, vectors * count_lanes(evaluator.cpu), store)
