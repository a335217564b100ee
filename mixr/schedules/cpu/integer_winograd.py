"""This is Winograd's F(2 x 2, 3 x 3) on bytes, for a processor whose best dot instruction takes i16.

With the filter's transform doubled along each axis, every step is a sum of integers that fits in i16,
and the results are exactly 4 times the convolution's. The filter stays in memory as bytes. A task
transforms it one panel at a time, which takes little beside the products with all of its tiles.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mixr.algebra.index import ZERO, Expr
from mixr.dtypes import i16, i32
from mixr.schedules.builder import Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CACHE_LINE_BYTES
from mixr.schedules.cpu.blocking import BoxPosition, linearize_in_box
from mixr.schedules.cpu.even_blocks import BoxNumbering, locate_box
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.loops import loop_in_steps, loop_over_span
from mixr.schedules.cpu.packing import PackedPanels
from mixr.schedules.cpu.prepacking import allocate_weights, build_prepack, lay_out_panels
from mixr.schedules.cpu.scratch import ScratchMatrix
from mixr.schedules.cpu.winograd import TAPS, WinogradTiles
from mixr.schedules.cpu.winograd_transforms import transform_output

TILE = 2
RESULT_SHIFT = 2
MAX_CHANNELS = (1 << 31 - RESULT_SHIFT) // (TAPS**2 << 14)
"""With so many channels, 4 times a sum of products of bytes still fits in i32."""


def build_integer_winograd(blocking: CacheBlocking) -> ScheduledKernel:
    """Build the loop nest, and the kernel that prepacks its filter as a GEMM's."""
    conv = _IntegerWinogradConv(blocking)
    with conv.b.parallel(blocking.tasks) as task:
        conv.compute_block(task)
    prepack = build_prepack(blocking, conv.weights.result)
    return ScheduledKernel(conv.b, blocking.tasks, host_ops=[conv.weights], init_kernels=[prepack])


def _transform_filter(g: Sequence[Value]) -> list[Value]:
    """Apply 2 G to 3 taps."""
    ends = g[0] + g[2]
    return [g[0] * -2, ends + g[1], ends - g[1], g[2] * 2]


class _IntegerWinogradConv(WinogradTiles):
    def __init__(self, blocking: CacheBlocking):
        super().__init__(blocking, TILE, i16)
        self.microkernel, self.weights = blocking.microkernel, allocate_weights(blocking)
        self.k_box = blocking.k.locate_box(ZERO)
        k_pack, nr = self.microkernel.instruction.k_pack, self.microkernel.nr
        self.pairs = replace(self.channels, size=round_up(self.channels.size, k_pack))
        # With a further cache line between them, the elements do not crowd one set of the cache.
        self.filter_stride = self.pairs.size * nr + CACHE_LINE_BYTES // i16.bytes
        self.filters = self.b.allocate_scratch(i16, self.area * self.filter_stride)

    def compute_block(self, task: Expr) -> None:
        """Compute and store one block of pixels and output channels."""
        b, evaluator, blocking, nr = self.b, self.evaluator, self.blocking, self.microkernel.nr
        batch, m_block, n_block = blocking.locate_task(b, task)
        point = Point().along(self.spec.batch, batch)
        m_box, (n_span,) = locate_box(b, blocking.m, m_block), locate_box(b, blocking.n, n_block)
        numbering = BoxNumbering(b, m_box, self.tile_shape)
        tiles = self.count_tiles(numbering)
        inputs = self.transform_inputs(self.pack_patch(point, m_box), numbering, tiles)
        start = blocking.number_rhs_block(b, task, ZERO, 1) * (
            blocking.padded_block_k * n_span.size
        )
        weights = lay_out_panels(
            evaluator, blocking, b.argument(self.weights.result), start, self.k_box
        )

        products = ScratchMatrix(
            evaluator, i32, (self.tile_count + self.microkernel.mr) * self.area, nr
        )
        acc = ScratchMatrix(evaluator, i32, blocking.m.size, n_span.size)
        with loop_over_span(b, n_span, nr) as panel:
            self._transform_filters(weights, panel)
            self._multiply(inputs, products, tiles, weights, panel)
            self._transform_outputs(products, acc, numbering, tiles, panel)
        self.problem.epilogue.store_block(evaluator, point, m_box, n_span, acc)

    def _lay_out_filter(self, element: Expr) -> PackedPanels:
        """Describe the panel that has one element of each transformed filter."""
        nr, k_pack = self.microkernel.nr, self.microkernel.instruction.k_pack
        start = element * self.filter_stride
        return PackedPanels(self.evaluator, self.filters, start, [self.pairs], nr, k_pack)

    def _transform_filters(self, weights: PackedPanels, panel: Expr) -> None:
        b, microkernel, (y_taps, x_taps) = self.b, self.microkernel, self.problem.tap_groups
        step = microkernel.instruction.k_axis
        with b.loop(self.pairs.size // step.extent) as pair, b.loop(microkernel.vectors) as vector:
            k = pair * step.extent + step.expr
            column = microkernel.list_columns(ZERO)[0] + vector * microkernel.lanes

            def read(y: int, x: int) -> Value:
                at = {y_taps: ZERO + y, x_taps: ZERO + x, self.channels.group: k}
                return weights.load(at, panel * microkernel.nr + column).to(i16)

            columns = [_transform_filter([read(y, x) for y in range(TAPS)]) for x in range(TAPS)]
            for y, row in enumerate(zip(*columns)):
                for x, value in enumerate(_transform_filter(row)):
                    self._lay_out_filter(ZERO + (y * self.side + x)).store(k, column, value)

    def _multiply(
        self,
        inputs: ScratchMatrix,
        products: ScratchMatrix,
        tiles: Value | int,
        weights: PackedPanels,
        panel: Expr,
    ) -> None:
        """Run one GEMM for each element of a transformed tile, and prefetch the next panel's filters."""
        b, microkernel, group = self.b, self.microkernel, self.channels.group
        mr, nr = microkernel.mr, microkernel.nr
        next_panel = weights.start + (panel + 1) * weights.block_k * nr
        with b.loop(self.area) as element, loop_in_steps(b, tiles, self.tile_count, mr) as strip:

            def prefetch(k: BoxPosition, count: int) -> None:
                step = element * self.pairs.size + k[group]
                b.prefetch(weights.buffer, next_panel + step * ceil_div(TAPS**2 * nr, self.area))

            rows = self.read_strip(inputs, element, strip * mr, tiles)
            filters = self._lay_out_filter(element)
            sums = microkernel.multiply(b, [self.pairs], ZERO, rows, filters.load, prefetch)
            for r, row in enumerate(sums):
                for column, value in zip(microkernel.list_columns(ZERO), row):
                    products.store((strip * mr + r) * self.area + element, column, value)

    def _transform_outputs(
        self,
        products: ScratchMatrix,
        acc: ScratchMatrix,
        numbering: BoxNumbering,
        tiles: Value | int,
        panel: Expr,
    ) -> None:
        transform, sides = partial(transform_output, self.points), range(self.side)
        with loop_in_steps(self.b, tiles, self.tile_count) as tile:
            place, first = numbering.locate(tile), tile * self.area
            for column in self.microkernel.list_columns(ZERO):
                by_column = (
                    [products.load(first + y * self.side + x, column) for y in sides] for x in sides
                )
                for y, row in enumerate(zip(*map(transform, by_column))):
                    for x, value in enumerate(transform(row)):
                        position = self.locate_in_block(place, ZERO + y, ZERO + x)
                        at = linearize_in_box(
                            numbering.box, dict(zip(self.blocking.m.groups, position))
                        )
                        acc.store(at, panel * self.microkernel.nr + column, value >> RESULT_SHIFT)
