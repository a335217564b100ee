"""This is Winograd convolution of floats by quantized weights, which stay narrow in memory.

A transformed filter would take up to 32 times their bytes. So a task decodes one panel of filters at a
time, and transforms one row of their elements at a time, just before the GEMMs that read it.
"""

import math
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr
from mixr.dtypes import f32
from mixr.schedules.builder import Value
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.blocking import Span
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.loops import loop_in_steps, loop_over_span
from mixr.schedules.cpu.microkernel import Strip
from mixr.schedules.cpu.packing import PackedPanels
from mixr.schedules.cpu.quantized_panels import BlockDecoder, QuantizedTables
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector
from mixr.schedules.cpu.winograd import TAPS, FloatWinograd
from mixr.schedules.cpu.winograd_transforms import transform_filter

GAP = 6
"""So many unused channels follow each tap of a decoded panel, and each transformed element."""


def build_quantized_winograd(blocking: CacheBlocking, m: int) -> ScheduledKernel:
    """Build the loop nest of F(m x m, 3 x 3), and the kernels that prepack its levels and scales."""
    conv = _QuantizedWinogradConv(blocking, m)
    with conv.b.parallel(blocking.tasks) as task:
        conv.compute_block(task)
    allocs, prepacks = conv.tables.allocs, conv.tables.build_prepacks()
    return ScheduledKernel(conv.b, blocking.tasks, host_ops=[*allocs], init_kernels=prepacks)


class _QuantizedWinogradConv(FloatWinograd):
    def __init__(self, blocking: CacheBlocking, m: int):
        super().__init__(blocking, m, f32)
        self.microkernel, nr = blocking.microkernel, blocking.microkernel.nr
        self.tables = QuantizedTables(self.problem, self.microkernel.lanes)
        self.k_box = blocking.pad_k_box(blocking.k.locate_box(ZERO))
        # With gaps between them, neither the taps nor the elements crowd one set of the cache.
        spaced = [*self.k_box[:-1], replace(self.k_box[-1], size=self.k_box[-1].size + GAP)]
        decoded = self.b.allocate_scratch(f32, math.prod(x.size for x in spaced) * nr)
        self.decoded = PackedPanels(self.evaluator, decoded, ZERO, spaced, nr)
        self.filter_stride = (self.channels.size + GAP) * nr
        self.filters = self.b.allocate_scratch(f32, self.side * self.filter_stride)

    def _multiply(
        self,
        task: Expr,
        inputs: ScratchMatrix,
        products: ScratchMatrix,
        tiles: Value | int,
        prefetching_tiles: Value | int,
        n_span: Span,
    ) -> None:
        b, microkernel, nr = self.b, self.microkernel, self.microkernel.nr
        batch, factors = self.blocking.locate_task(b, task)[0], self._tabulate_transform()
        with loop_over_span(b, n_span, nr) as panel:
            columns = Span(n_span.group, nr, n_span.start + panel * nr)
            decoder = BlockDecoder(
                self.evaluator, self.tables, microkernel, batch, self.k_box, columns
            )
            decoder.fill(self.decoded)
            with b.loop(self.side) as y:
                self._transform_row([factors.load(y * TAPS + tap) for tap in range(TAPS)])
                with (
                    b.loop(self.side) as x,
                    loop_in_steps(b, tiles, self.tile_count, microkernel.mr) as number,
                ):
                    strip = Strip(b, microkernel, number, tiles, self.tile_count)
                    element, filters = y * self.side + x, self._lay_out_filter(x).load
                    rows = self.read_strip(inputs, element, strip.first, tiles)
                    for height in strip.branch_on_height():
                        tile = microkernel.multiply(
                            b, [self.channels], ZERO, rows[:height], filters
                        )
                        for r, row in enumerate(tile):
                            for column, value in zip(microkernel.list_columns(panel), row):
                                products.store(
                                    (strip.first + r) * self.area + element, column, value
                                )

    def _tabulate_transform(self) -> ScratchVector:
        """Store the matrix G by rows, so that one loop serves them all."""
        factors = ScratchVector(self.evaluator, f32, self.side * TAPS)
        for tap in range(TAPS):
            unit = [self.b.constant(f32, i == tap) for i in range(TAPS)]
            for y, factor in enumerate(transform_filter(self.points, unit)):
                factors.store(ZERO + (y * TAPS + tap), factor)
        return factors

    def _transform_row(self, factors: list[Value]) -> None:
        """Compute one row of the elements of the decoded panel's filters, from that row of G."""
        (y_taps, x_taps), group = self.problem.tap_groups, self.channels.group
        with self.b.loop(self.channels.size) as channel:
            for column in self.microkernel.list_columns(ZERO):
                sums: list[Value] = []
                for x in range(TAPS):
                    places = (
                        {y_taps: ZERO + y, x_taps: ZERO + x, group: channel} for y in range(TAPS)
                    )
                    top, middle, bottom = (self.decoded.load(k, column) for k in places)
                    sums.append(bottom.fma(factors[2], middle.fma(factors[1], top * factors[0])))
                for x, value in enumerate(transform_filter(self.points, sums)):
                    self._lay_out_filter(ZERO + x).store(channel, column, value)

    def _lay_out_filter(self, x: Expr) -> PackedPanels:
        """Describe the panel that has one element of that row."""
        start = x * self.filter_stride
        return PackedPanels(
            self.evaluator, self.filters, start, [self.channels], self.microkernel.nr
        )
