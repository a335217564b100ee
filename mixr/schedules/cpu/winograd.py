"""This is Winograd convolution, F(m x m, 3 x 3), for a 3x3 filter with constant weights.

Each tile of m x m results is a product of polynomials, which are evaluated at 0, at infinity and at
some pairs of points. That takes (m + 2)^2 small GEMMs over the channels, in place of 9 m^2: for m = 4,
36 in place of 144. A kernel that runs once transforms the filter. Each task then does this:

    pack a patch of the image
    transform each of its tiles                           # the input transform
    for each of the (m + 2)^2 elements of a tile:
        multiply [tiles, channels] by [channels, block_n] # with the GEMM's micro-kernel
    transform each tile of products                       # the output transform
    run the epilogue

The transforms add rounding errors of about 1e-6. They would also spread an infinity or a NaN over its
tile, so a task that meets one is done again as a direct convolution.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mixr.algebra.convolution import view_as_image
from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.scalar import cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import DType, f32, f64
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import BoxPosition, Span, linearize_in_box, locate_patch
from mixr.schedules.cpu.even_blocks import BoxNumbering, locate_box
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.loops import divide_rounding_up, loop_in_steps, loop_over_span
from mixr.schedules.cpu.microkernel import OperandReader, Strip
from mixr.schedules.cpu.packing import PackedBox, PackedPanels
from mixr.schedules.cpu.repair import AccumulatorRows, repair_rows
from mixr.schedules.cpu.scratch import ScratchMatrix
from mixr.schedules.cpu.winograd_transforms import (
    transform_filter,
    transform_input,
    transform_output,
    transform_tile,
)

TAPS = 3
"""The filter has so many taps along each of its two axes."""
INTERPOLATION_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
"""These are the points for each m, each with its negative too. Those for 4 give a third of the error
that 1 and 2 do."""


def build_winograd(blocking: CacheBlocking, m: int) -> ScheduledKernel:
    """Build the loop nest of F(m x m, 3 x 3), and the kernel that transforms its filter."""
    conv = _WinogradConv(blocking, m)
    with conv.b.parallel(blocking.tasks) as task:
        conv.compute_block(task)
    init = conv.build_filter_transform()
    return ScheduledKernel(conv.b, blocking.tasks, host_ops=[conv.weights], init_kernels=[init])


class WinogradTiles:
    """This class emits the work on a block's tiles of pixels, which floats and integers share.

    In scratch memory, element e of transformed tile t is row `t * area + e`, with channels along it.
    """

    def __init__(self, blocking: CacheBlocking, m: int, dtype: DType):
        self.blocking, self.problem, self.spec = blocking, blocking.problem, blocking.problem.spec
        self.evaluator = CpuEvaluator(self.problem.cpu)
        self.b = self.evaluator.b
        self.lane = RegisterAxis("z", count_lanes(self.problem.cpu, dtype))
        self.dtype, self.m, self.points = dtype, m, INTERPOLATION_POINTS[m]
        self.side = m + TAPS - 1
        self.area = self.side**2
        self.tile_shape = [*(1 for _ in blocking.m.groups[:-2]), m, m]
        """A tile has so many results along each group of the GEMM's m."""
        self.tile_count = blocking.m.size // m**2
        (group,) = (each for each in self.problem.k_groups if each not in self.problem.tap_groups)
        self.channels = Span(group, num_points(group))
        self.padded_channels = replace(
            self.channels, size=round_up(self.channels.size, self.lane.extent)
        )

    def pack_patch(self, point: Point, m_box: Sequence[Span]) -> PackedBox:
        """Pack the pixels that a block reads, with the channels innermost."""
        conv_axes = self.problem.conv_axes
        pixels = [
            locate_patch(axis, span, Span((axis.tap,), TAPS))
            for axis, span in zip(conv_axes, m_box[-2:])
        ]
        image = cast(view_as_image(self.spec.lhs, conv_axes), self.dtype)
        rows, capacity = [*m_box[:-2], *pixels], self.tile_count * self.area
        return PackedBox.pack(
            self.evaluator, image, point, [*rows, self.padded_channels], rows, capacity
        )

    def count_tiles(self, numbering: BoxNumbering) -> Value | int:
        """Count the tiles to compute. Tiles that overhang are skipped only at the end of the block."""
        outermost = numbering.outermost
        positions = numbering.box[outermost].count_in_bounds(self.b)
        per_tile = self.tile_shape[outermost]
        if isinstance(positions, int):
            count = ceil_div(positions, per_tile)
        else:
            count = divide_rounding_up(self.b, positions, per_tile)
        return count * numbering.count_from(outermost + 1)

    def locate_in_block(self, tile: Sequence[Expr], y: Expr, x: Expr) -> list[Expr]:
        """Return where a tile's element (y, x) is in the block, along each group of m."""
        *outer, tile_y, tile_x = tile
        return [*outer, tile_y * self.m + y, tile_x * self.m + x]

    def transform_inputs(
        self, patch: PackedBox, numbering: BoxNumbering, tiles: Value | int
    ) -> ScratchMatrix:
        b, lane, channels = self.b, self.lane, self.padded_channels
        inputs = ScratchMatrix(
            self.evaluator, self.dtype, self.tile_count * self.area, channels.size
        )
        with (
            loop_in_steps(b, tiles, self.tile_count) as tile,
            b.loop(channels.size // lane.extent) as vector,
        ):
            channel, place = vector * lane.extent + lane.expr, numbering.locate(tile)

            def read(y: Expr, x: Expr) -> Value:
                position = [*self.locate_in_block(place, y, x), channel]
                return patch.load(dict(zip(patch.groups, position)))

            def write(y: Expr, x: Expr, value: Value) -> None:
                inputs.store(tile * self.area + y * self.side + x, channel, value)

            transform = partial(transform_input, self.points)
            transform_tile(self.evaluator, transform, self.side, self.side, read, write)
        return inputs

    def read_strip(
        self, inputs: ScratchMatrix, element: Expr, first: Expr, tiles: Value | int
    ) -> list[OperandReader]:
        """Return readers of one element of a strip's tiles. Those past the end repeat the last."""
        b, mr = self.b, self.blocking.microkernel.mr
        last_tile, first_tile = b.index(ZERO) + tiles - 1, b.index(first)

        def read(tile: Expr, k: BoxPosition, column: Expr) -> Value:
            return inputs.load(tile * self.area + element, k[self.channels.group])

        clamped = ((first_tile + r).min(last_tile) for r in range(mr))
        return [partial(read, b.bind_variable(tile, self.tile_count)) for tile in clamped]


class FloatWinograd(WinogradTiles, ABC):
    """This class emits a convolution of floats. A subclass supplies the transformed filter."""

    def compute_block(self, task: Expr) -> None:
        """Compute and store one block of pixels and output channels."""
        b, evaluator, blocking, spec = self.b, self.evaluator, self.blocking, self.spec
        batch, m_block, n_block = blocking.locate_task(b, task)
        point = Point().along(spec.batch, batch)
        m_box = [
            span.round_count(b, side) if span.count else span
            for span, side in zip(locate_box(b, blocking.m, m_block), self.tile_shape)
        ]
        (n_span,), numbering = (
            locate_box(b, blocking.n, n_block),
            BoxNumbering(b, m_box, self.tile_shape),
        )
        patch = self.pack_patch(point, m_box)
        tiles = self.count_tiles(numbering)

        product_rows = (self.tile_count + blocking.microkernel.mr) * self.area
        products = ScratchMatrix(evaluator, f32, product_rows, n_span.size)
        acc = ScratchMatrix(evaluator, f32, blocking.m.size, n_span.size)

        inputs = self.transform_inputs(patch, numbering, tiles)
        prefetching_tiles = tiles if any(span.count for span in m_box) else self.tile_count
        self._multiply(task, inputs, products, tiles, prefetching_tiles, n_span)
        is_finite = self._transform_outputs(products, acc, numbering, tiles, n_span)
        with b.if_then(is_finite ^ 1):
            results = BoxNumbering(b, m_box)
            self._convolve_directly(point, patch, acc, results, n_span)

            def place(row: Expr) -> Point:
                return results.place(point, results.locate(row))

            rows = AccumulatorRows(spec.m, ZERO, results.count_from(0), blocking.m.size, place)
            repair_rows(evaluator, spec.terms, acc, rows, n_span, self.lane.extent)
        self.problem.epilogue.store_block(evaluator, point, m_box, n_span, acc)

    @abstractmethod
    def _multiply(
        self,
        task: Expr,
        inputs: ScratchMatrix,
        products: ScratchMatrix,
        tiles: Value | int,
        prefetching_tiles: Value | int,
        n_span: Span,
    ) -> None:
        """Run one GEMM over the channels for each element of a transformed tile."""

    def _transform_outputs(
        self,
        products: ScratchMatrix,
        acc: ScratchMatrix,
        numbering: BoxNumbering,
        tiles: Value | int,
        n_span: Span,
    ) -> Value:
        """Turn the products into the convolution's sums, and return whether all are finite."""
        b, lane = self.b, self.lane
        nan_check = IterArg(b.constant(f32, 0, [lane]))
        with (
            loop_in_steps(b, tiles, self.tile_count, 1, [nan_check]) as tile,
            loop_over_span(b, n_span, lane.extent, [nan_check]) as vector,
        ):
            column, place = vector * lane.extent + lane.expr, numbering.locate(tile)

            def read(y: Expr, x: Expr) -> Value:
                return products.load(tile * self.area + y * self.side + x, column)

            def write(y: Expr, x: Expr, value: Value) -> None:
                at = dict(zip(self.blocking.m.groups, self.locate_in_block(place, y, x)))
                acc.store(linearize_in_box(numbering.box, at), column, value)

            transform = partial(transform_output, self.points)
            nan_check.value += transform_tile(
                self.evaluator, transform, self.side, self.m, read, write
            )
        return nan_check.value.reduce("arith.addf", [lane]).equals(0)

    def _convolve_directly(
        self,
        point: Point,
        patch: PackedBox,
        acc: ScratchMatrix,
        results: BoxNumbering,
        n_span: Span,
    ) -> None:
        """Compute the block as plain sums. It is slow, and serves only values that are not finite."""
        b, lane, count, max_count = self.b, self.lane, results.count_from(0), self.blocking.m.size
        with loop_over_span(b, n_span, lane.extent) as vector:
            column = vector * lane.extent + lane.expr
            point = point.along(n_span.group, n_span.start + column)
            with loop_in_steps(b, count, max_count) as row:
                acc.store(row, column, b.constant(f32, 0))
            with b.loop(self.channels.size * TAPS * TAPS) as k:
                channel, tap_y, tap_x = delinearize(k, [self.channels.size, TAPS, TAPS])
                here = point.along(self.channels.group, channel)
                weight = self._load_weight(self.evaluator, here, (tap_y, tap_x))
                with loop_in_steps(b, count, max_count) as row:
                    *outer, y, x = results.locate(row)
                    position = [*outer, y + tap_y, x + tap_x, channel]
                    pixel = patch.load(dict(zip(patch.groups, position)))
                    acc.store(row, column, pixel.fma(weight, acc.load(row, column)))

    def _load_weight(self, evaluator: CpuEvaluator, point: Point, taps: Sequence[Expr]) -> Value:
        for axis, tap in zip(self.problem.conv_axes, taps):
            point = point.along([axis.tap], tap)
        return evaluator.evaluate_padded(cast(self.spec.rhs, f32), point, point.in_bounds)


class _WinogradConv(FloatWinograd):
    """Its filter is transformed once, by a kernel of its own."""

    def __init__(self, blocking: CacheBlocking, m: int):
        super().__init__(blocking, m, f32)
        runs, width = blocking.prepacked_n
        self.weight_block_size = self.channels.size * width
        self.weight_blocks = num_points(self.spec.batch) * runs * self.area
        type = buffer_type(f32, self.weight_blocks * self.weight_block_size)
        self.weights = host.AllocOp(type, constant=True)

    def build_filter_transform(self) -> ScheduledKernel:
        """Build the kernel that transforms the filter, in f64, and packs it in panels."""
        evaluator, (runs, width) = CpuEvaluator(self.problem.cpu), self.blocking.prepacked_n
        b, lane = evaluator.b, RegisterAxis("z", min(4, self.blocking.microkernel.lanes))
        shape = [num_points(self.spec.batch), runs, self.channels.size]
        with b.parallel(math.prod(shape)) as task, b.loop(width // lane.extent) as vector:
            batch, run, channel = delinearize(task, shape)
            column = vector * lane.extent + lane.expr
            point = Point().along(self.spec.batch, batch).along(self.channels.group, channel)
            point = point.along(self.spec.n, run * width + column)

            def read(y: Expr, x: Expr) -> Value:
                return self._load_weight(evaluator, point, (y, x)).to(f64).broadcast([lane])

            def write(y: Expr, x: Expr, value: Value) -> None:
                block = self.blocking.number_prepacked_run(batch, run, y * self.side + x, self.area)
                self._lay_out_panels(evaluator, block).store(channel, column, value.to(f32))

            transform = partial(transform_filter, self.points)
            transform_tile(evaluator, transform, TAPS, self.side, read, write)
        return ScheduledKernel(b, math.prod(shape))

    def _multiply(
        self,
        task: Expr,
        inputs: ScratchMatrix,
        products: ScratchMatrix,
        tiles: Value | int,
        prefetching_tiles: Value | int,
        n_span: Span,
    ) -> None:
        b, blocking, microkernel = self.b, self.blocking, self.blocking.microkernel
        mr = microkernel.mr
        with b.loop(self.area) as element, loop_in_steps(b, tiles, self.tile_count, mr) as number:
            strip = Strip(b, microkernel, number, tiles, self.tile_count)
            block = blocking.number_rhs_block(b, task, element, self.area)
            panels = self._lay_out_panels(self.evaluator, block)
            next_block = blocking.number_next_rhs_block(b, task, element, self.area)
            start = b.bind_variable(next_block, 2 * self.weight_blocks) * self.weight_block_size
            prefetcher = blocking.make_prefetcher(panels, start, prefetching_tiles)
            lhs_rows = self.read_strip(inputs, element, strip.first, tiles)
            with loop_over_span(b, n_span, microkernel.nr) as panel:
                prefetch = prefetcher.make_prefetch(number, panel)
                for height in strip.branch_on_height():
                    sums = microkernel.multiply(
                        b, [self.channels], panel, lhs_rows[:height], panels.load, prefetch
                    )
                    for r, row in enumerate(sums):
                        for column, value in zip(microkernel.list_columns(panel), row):
                            products.store((strip.first + r) * self.area + element, column, value)

    def _lay_out_panels(self, evaluator: CpuEvaluator, block: Expr) -> PackedPanels:
        """Describe the block of transformed weights that has this number."""
        buffer, start = evaluator.b.argument(self.weights.result), block * self.weight_block_size
        width = self.problem.shared_width or self.blocking.microkernel.nr
        return PackedPanels(evaluator, buffer, start, [self.channels], width)
