"""This is the CPU's GEMM and direct convolution, with cache blocking around a micro-kernel.

    parallel for each block_m x block_n block of C:       # BLIS's mc and nc
        for each block_k of k:                            # kc
            pack the block of A, and the block of B in panels
            for each strip of mr rows:                    # the macro-kernel
                for each panel of nr columns:
                    C[strip, panel] += micro-kernel(A[strip], B[panel])
                if this is the last block of k: run the epilogue on the strip

The block of B stays in L2, and one strip of A in L1. That is the reverse of BLIS: the inner loop goes
along n, so each strip of C can be stored as soon as it is whole. A constant B is prepacked by a kernel
that runs once. For a convolution, the block of A is a patch of the image, with no im2col.
`gemm_blocking.py` has the blocks, for static sizes and for symbolic ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra.convolution import view_as_image
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    simplify_predicate,
)
from mixr.algebra.sizes import is_symbolic
from mixr.dialects import host
from mixr.dialects.syntax import length_of
from mixr.dtypes import DType, i8, i16
from mixr.schedules.builder import RegisterAxis, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import (
    BoxPosition,
    Span,
    locate_patch,
    sort_by_stride,
)
from mixr.schedules.cpu.column_sums import ColumnSums
from mixr.schedules.cpu.even_blocks import (
    locate_box,
)
from mixr.schedules.cpu.gemm_blocking import BlockRows, CacheBlocking
from mixr.schedules.cpu.integer_ranges import fits
from mixr.schedules.cpu.loops import (
    assume_below,
    clamp_below,
    loop_in_steps,
    loop_over_span,
)
from mixr.schedules.cpu.microkernel import MicroKernel, OperandReader, Strip, subtract_compensation
from mixr.schedules.cpu.multiply_add import SIGN_SHIFT
from mixr.schedules.cpu.packing import (
    PackedBox,
    PackedLhs,
    PackedPanels,
    PanelPrefetcher,
    count_k_box,
    read_rhs_in_place,
)
from mixr.schedules.cpu.prepacking import allocate_weights, build_prepack, lay_out_panels
from mixr.schedules.cpu.quantized_panels import BlockDecoder, QuantizedTables
from mixr.schedules.cpu.repair import AccumulatorRows, repair_rows
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector
from mixr.schedules.cpu.short_pairs import CenteredBlock

LhsBlock = Callable[[Sequence[Expr]], OperandReader]
"""This gives the reader of one row of a block of A, from the row's position in each group of m."""


@dataclass(frozen=True)
class _Block:
    """This places one block of A and one of B, whose product a task adds to its accumulators."""

    task: Expr
    batch: Expr
    point: Point
    rows: BlockRows
    k_block: Expr
    k_box: list[Span]
    n_span: Span
    is_last: Value
    acc: ScratchMatrix


TileMultiplier = Callable[[Strip, Expr, Sequence[OperandReader]], Iterator[list[list[Value]]]]
"""This yields the product of some rows and a panel, in a branch for each kind of tile."""


def build_gemm(blocking: CacheBlocking) -> ScheduledKernel:
    """Build a GEMM's loop nest, and the kernels that prepack B if that is constant."""
    gemm = _CpuGemm(blocking)
    with gemm.b.parallel(blocking.tasks) as task:
        gemm.compute_block(task)
    allocs, prepacks = list[host.AllocOp](), list[ScheduledKernel]()
    if gemm.tables:
        allocs, prepacks = gemm.tables.allocs, gemm.tables.build_prepacks()
    if gemm.weights:
        allocs, prepacks = [gemm.weights], [build_prepack(blocking, gemm.weights.result)]
    if gemm.column_sums:
        allocs.append(gemm.column_sums.alloc)
        prepacks.append(gemm.column_sums.build_kernel())
    return ScheduledKernel(gemm.b, blocking.tasks, host_ops=allocs, init_kernels=prepacks)


class _CpuGemm:
    """This class emits one task of a GEMM."""

    def __init__(self, blocking: CacheBlocking):
        self.blocking, self.problem, self.spec = blocking, blocking.problem, blocking.problem.spec
        self.microkernel = blocking.microkernel
        self.evaluator = CpuEvaluator(self.problem.cpu)
        self.b = self.evaluator.b
        self.weights: host.AllocOp | None = None
        """This buffer holds the prepacked B, if there is one."""
        self.tables: QuantizedTables | None = None
        """Quantized weights are prepacked in these instead."""
        if self.problem.quantized:
            self.tables = QuantizedTables(self.problem, self.microkernel.lanes)
        elif self.problem.prepacks_rhs:
            self.weights = allocate_weights(blocking)
        self.column_sums: ColumnSums | None = None
        instruction = self.microkernel.instruction
        if self.weights and (instruction.needs_compensation or instruction.has_short_pairs):
            self.column_sums = ColumnSums(blocking)

    def compute_block(self, task: Expr) -> None:
        """Compute and store one block of C. This is the loop nest in the module's docstring."""
        b, evaluator, blocking, spec = self.b, self.evaluator, self.blocking, self.spec
        microkernel, epilogue = self.microkernel, self.problem.epilogue
        mr, block_m = microkernel.mr, blocking.m.size
        batch, m_block, n_block = blocking.locate_task(b, task)
        point = Point().along(spec.batch, batch)
        block, (n_span,) = BlockRows(b, blocking, m_block), locate_box(b, blocking.n, n_block)
        m_box, row_count, locate_row = block.box, block.count, partial(block.place, point)
        if self.weights and self.problem.has_few_rows and not microkernel.has_short_strips:
            microkernel = self.microkernel = microkernel.spread_streams(
                b, n_span, blocking.panel_width
            )
        acc_rows = block_m if blocking.keeps_whole_block else mr
        acc = ScratchMatrix(evaluator, spec.accumulator, acc_rows, n_span.size)

        with b.loop(blocking.k.count) as k_block:
            k_box = blocking.k.locate_box(k_block)
            blocks_left = blocking.k.count - 1 - k_block
            is_last = b.test_predicate(simplify_predicate([RangeCheck(blocks_left, 1)]))
            operands = _Block(task, batch, point, block, k_block, k_box, n_span, is_last, acc)
            if microkernel.instruction.has_short_pairs:
                multiply_strip = self._prepare_short_pairs(operands)
            else:
                multiply_strip = self._prepare_operands(operands)

            with loop_in_steps(b, row_count, block_m, mr) as number:
                strip = Strip(b, microkernel, number, row_count, block_m)
                multiply_strip(strip)

                if epilogue.goes_by_row:

                    def locate_in_strip(r: Expr) -> Point:
                        return locate_row(assume_below(b, strip.first + r, block_m))

                    first, count = self._find_first_acc_row(strip), strip.count_rows()
                    finished = AccumulatorRows(spec.m, first, count, mr, locate_in_strip)
                    with b.if_then(is_last):
                        self._store_strip(acc, finished, n_span)

        if not epilogue.goes_by_row:
            finished = AccumulatorRows(spec.m, ZERO, row_count, block_m, locate_row)
            repair_rows(evaluator, spec.terms, acc, finished, n_span, microkernel.lanes)
            epilogue.store_block(evaluator, point, m_box, n_span, acc)

    def _find_first_acc_row(self, strip: Strip) -> Expr:
        return strip.first if self.blocking.keeps_whole_block else ZERO

    def _prepare_operands(self, block: _Block) -> Callable[[Strip], None]:
        """Pack what needs it, and return what multiplies one strip."""
        point, k_box, n_span = block.point, block.k_box, block.n_span
        lhs = self._prepare_lhs(point, block.rows.box, k_box, n_span)
        rhs, prefetcher = self._prepare_rhs(block)
        steps = [*(self._skip_missing_tap(span, point) for span in k_box[:-1]), k_box[-1]]
        compensation = self._compute_compensation(block, rhs)

        def multiply(
            strip: Strip, panel: Expr, rows: Sequence[OperandReader]
        ) -> Iterator[list[list[Value]]]:
            prefetch = prefetcher.make_prefetch(strip.number, panel) if prefetcher else None
            for height, read in self._branch_on_tile(strip, panel, point, k_box, n_span, rhs):
                if self.problem.decodes_in_registers:
                    yield self._make_decoder(block, steps).multiply(panel, rows[:height])
                    continue
                tile = self.microkernel.multiply(
                    self.b, steps, panel, rows[:height], read, prefetch
                )
                if compensation:
                    excess = [compensation.load(x) for x in self.microkernel.list_columns(panel)]
                    tile = subtract_compensation(tile, excess)
                yield tile

        return partial(self._multiply_strip, block, lhs, multiply)

    def _prepare_short_pairs(self, block: _Block) -> Callable[[Strip], None]:
        """Do as `_prepare_operands`, with a branch for a block of A that has many outliers."""
        b, k_box, n_span = self.b, block.k_box, block.n_span
        assert self.column_sums
        lhs = self._pack_lhs(block.point, block.rows.box, k_box, n_span)
        rhs, prefetcher = self._locate_prepacked(block)
        centering = CenteredBlock(self.evaluator, self.microkernel, lhs, rhs)
        load_sum = partial(self.column_sums.load, self.evaluator, block.batch, block.k_block)
        column_terms = centering.scale_column_sums(n_span, load_sum)
        wide_rhs = replace(self._allocate_panels(i16, k_box, n_span), k_pack=2)
        wide_kernel, wide_lhs = centering.widen(n_span, wide_rhs)

        def multiply(
            microkernel: MicroKernel,
            panels: PackedPanels,
            strip: Strip,
            panel: Expr,
            rows: Sequence[OperandReader],
        ) -> Iterator[list[list[Value]]]:
            prefetch = prefetcher.make_prefetch(strip.number, panel) if prefetcher else None
            for height in strip.branch_on_height():
                yield microkernel.multiply(b, k_box, panel, rows[:height], panels.load, prefetch)

        def multiply_strip(strip: Strip) -> None:
            with b.if_then(centering.has_few_outliers):
                by_bytes = partial(multiply, self.microkernel, rhs)
                self._multiply_strip(block, centering.centered.read_row, by_bytes, strip)
                with loop_in_steps(b, strip.count_rows(), self.microkernel.mr) as r:
                    row = block.rows.locate(assume_below(b, strip.first + r, self.blocking.m.size))
                    acc_row = self._find_first_acc_row(strip) + r
                    centering.correct_row(row, n_span, column_terms, block.acc, acc_row)
            with b.or_else():
                by_words = partial(multiply, wide_kernel, wide_rhs)
                self._multiply_strip(block, wide_lhs.read_row, by_words, strip)

        return multiply_strip

    def _multiply_strip(
        self, block: _Block, lhs: LhsBlock, multiply: TileMultiplier, strip: Strip
    ) -> None:
        """Add a strip's product with each panel to the accumulators."""
        b, epilogue, nr = self.b, self.problem.epilogue, self.microkernel.nr
        rows = block.rows.list_strip(strip)
        lhs_rows = [lhs(block.rows.locate(row)) for row in rows]
        with loop_over_span(b, block.n_span, nr) as panel:
            if epilogue.goes_by_row and not self.problem.has_few_rows:
                with b.if_then(block.is_last):
                    for row in rows:
                        point = block.rows.place(block.point, row)
                        epilogue.prefetch(
                            self.evaluator, point, block.n_span.start + panel * nr, nr
                        )
            first, columns = self._find_first_acc_row(strip), self.microkernel.list_columns(panel)
            for tile in multiply(strip, panel, lhs_rows):
                block.acc.accumulate_tile(first, columns, tile, block.k_block)

    def _branch_on_tile(
        self,
        strip: Strip,
        panel: Expr,
        point: Point,
        k_box: list[Span],
        n_span: Span,
        rhs: OperandReader,
    ) -> Iterator[tuple[int, OperandReader]]:
        """Yield the height of a tile and its reader of B, in a branch for each kind of tile.

        Where B is read in place, only the last panel of a symbolic n checks its columns.
        """
        b, nr = self.b, self.microkernel.nr
        if not (
            self.problem.reads_rhs_in_place and n_span.is_symbolic and n_span.has_remainder(nr)
        ):
            yield from ((height, rhs) for height in strip.branch_on_height())
            return
        whole = read_rhs_in_place(
            self.evaluator, self.problem.packed_rhs, point, k_box, n_span, checks_columns=False
        )
        with b.if_then(b.index(n_span.extent - n_span.start - panel * nr) >= nr):
            yield from ((height, whole) for height in strip.branch_on_height())
        with b.or_else():
            yield from ((height, rhs) for height in strip.branch_on_height())

    def _skip_missing_tap(self, span: Span, point: Point) -> Span:
        """Shorten the loop over some taps for those phases of a transposed convolution that lack one."""
        if len(span.group) != 1 or span.extent == 1:
            return span
        (tap,) = span.group
        for check in self.spec.predicate:
            if tap not in check.index.vars or not check.index.vars <= {tap, *self.spec.batch}:
                continue
            if check.index.is_symbolic or is_symbolic(check.limit):
                continue
            earlier = check.index.substitute({tap: Var("earlier", tap.extent - 1).expr})
            last = check.index.substitute({tap: ZERO + (tap.extent - 1)})
            low, high = last.bounds
            if RangeCheck(earlier, check.limit).always and low >= 0 and high < 2 * check.limit:
                return replace(span, unused=last.substitute(point.at) // check.limit)
        return span

    def _store_strip(self, acc: ScratchMatrix, rows: AccumulatorRows, n_span: Span) -> None:
        repair_rows(self.evaluator, self.spec.terms, acc, rows, n_span, self.microkernel.lanes)
        with loop_in_steps(self.b, rows.count, rows.max_count) as r:
            point = rows.locate(r)
            self.problem.epilogue.store_row(self.evaluator, point, n_span, acc, rows.first + r)

    def _prepare_lhs(
        self, point: Point, m_box: list[Span], k_box: list[Span], n_span: Span
    ) -> LhsBlock:
        if self.problem.reads_lhs_in_place:
            return partial(self._read_lhs_in_place, point, m_box, k_box)
        return self._pack_lhs(point, m_box, k_box, n_span).read_row

    def _read_lhs_in_place(
        self, point: Point, m_box: list[Span], k_box: list[Span], row: Sequence[Expr]
    ) -> OperandReader:
        """Return a reader of one row of A. The row is clamped, so no load needs a bounds check."""
        for span, position in zip(m_box, row):
            point = point.along(span.group, clamp_below(self.b, span.start + position, span.extent))

        def read(k: BoxPosition, column: Expr) -> Value:
            here = point
            for span in k_box:
                here = here.along(span.group, span.start + k[span.group])
            return self.evaluator.evaluate(self.spec.lhs, Point(here.at))

        return read

    def _pack_lhs(
        self, point: Point, m_box: list[Span], k_box: list[Span], n_span: Span
    ) -> PackedLhs:
        """Pack a block of A. Along each axis of a convolution, rows and taps become pixels."""
        problem, instruction = self.problem, self.microkernel.instruction
        k_box = count_k_box(
            self.b, self.blocking.pad_k_box(k_box, problem.lhs_unit), instruction.k_pack
        )
        spans = {span.group: span for span in m_box + k_box if span.group}
        tap_counts = {axis: spans[axis.tap,].size for axis in problem.conv_axes}
        for axis in problem.conv_axes:
            spans[axis.pixel,] = locate_patch(axis, spans.pop((axis.row,)), spans.pop((axis.tap,)))
        image, box = view_as_image(self.spec.lhs, problem.conv_axes), list(spans.values())
        if problem.conv_axes:
            box = sort_by_stride(box, image)
        if instruction.k_pack > 1:  # A dot instruction reads adjacent steps of k, so those go last.
            box.sort(key=lambda span: span.group == k_box[-1].group)
        if problem.is_depthwise:
            box.append(n_span.round_count(self.b, self.microkernel.nr))
        rows = [span for span in spans.values() if span not in k_box]
        capacity = self.blocking.count_patch_pixels([*tap_counts.values()])
        image = instruction.convert_lhs(image)
        packed = PackedBox.pack(self.evaluator, image, point, box, rows, capacity)

        def locate(row: Sequence[Expr], k: BoxPosition, column: Expr) -> BoxPosition:
            at = {**dict(zip(self.blocking.m.groups, row)), **k, n_span.group: column}
            for axis, taps in tap_counts.items():
                at[axis.pixel,] = axis.locate_pixel(at[axis.row,], at[axis.tap,], taps)
            return at

        return PackedLhs(packed, box, locate)

    def _prepare_rhs(self, block: _Block) -> tuple[OperandReader, PanelPrefetcher | None]:
        """Return a reader of the block of B, and a prefetcher of the next block if that pays."""
        problem, rhs, k_box, n_span = (
            self.problem,
            self.problem.packed_rhs,
            block.k_box,
            block.n_span,
        )
        if problem.reads_rhs_in_place or problem.decodes_in_registers:
            return read_rhs_in_place(self.evaluator, rhs, block.point, k_box, n_span), None
        if self.weights:
            panels, prefetcher = self._locate_prepacked(block)
            read = self._widen_bytes(panels, k_box, n_span) if problem.widens_bytes else panels.load
            return read, prefetcher
        panels = self._allocate_panels(rhs.type, k_box, n_span)
        if self.tables:
            self._make_decoder(block, k_box).fill(panels)
        else:
            panels.pack(rhs, block.point, n_span.round_count(self.b, self.microkernel.nr))
        return panels.load, None

    def _locate_prepacked(self, block: _Block) -> tuple[PackedPanels, PanelPrefetcher | None]:
        b, blocking, problem = self.b, self.blocking, self.problem
        assert self.weights
        weights, position = (
            b.argument(self.weights.result),
            (block.task, block.k_block, blocking.k.count),
        )
        run_size, length = (
            blocking.padded_block_k * blocking.prepacked_n[1],
            length_of(weights.type),
        )
        start = blocking.number_rhs_block(b, *position) * run_size
        panels = lay_out_panels(self.evaluator, blocking, weights, start, block.k_box)
        stays_in_cache = length * problem.packed_rhs.type.bytes <= problem.cpu.cache_bytes // 4
        if stays_in_cache or (problem.has_few_rows and not self.microkernel.has_short_strips):
            return panels, None
        start = b.bind_variable(blocking.number_next_rhs_block(b, *position), length) * run_size
        count = block.rows.count if block.rows.is_even else blocking.m.size
        return panels, blocking.make_prefetcher(panels, start, count)

    def _allocate_panels(self, dtype: DType, k_box: list[Span], n_span: Span) -> PackedPanels:
        scratch = self.b.allocate_scratch(dtype, self.blocking.padded_block_k * n_span.size)
        return lay_out_panels(self.evaluator, self.blocking, scratch, ZERO, k_box)

    def _make_decoder(self, block: _Block, k_box: list[Span]) -> BlockDecoder:
        assert self.tables
        return BlockDecoder(
            self.evaluator, self.tables, self.microkernel, block.batch, k_box, block.n_span
        )

    def _widen_bytes(self, panels: PackedPanels, k_box: list[Span], n_span: Span) -> OperandReader:
        """Return a reader of bytes as i16. With many rows, the whole block is widened once."""
        b, memory, nr = self.b, self.evaluator.memory, self.microkernel.nr
        extension = "arith.extsi" if fits(self.spec.rhs, i8) else "arith.extui"
        if self.problem.has_few_rows:
            return lambda k, column: b.apply(extension, panels.load(k, column), dtype=i16)
        wide, lane = (
            self._allocate_panels(i16, k_box, n_span),
            RegisterAxis("z", nr * panels.k_pack),
        )
        steps = panels.block_k // panels.k_pack
        with loop_over_span(b, n_span, nr) as panel, b.loop(steps) as step:
            offset = (panel * steps + step) * lane.extent + lane.expr
            narrow = memory.load(panels.buffer, panels.start + offset)
            memory.store(b.apply(extension, narrow, dtype=i16), wide.buffer, offset)
        return wide.load

    def _compute_compensation(self, block: _Block, rhs: OperandReader) -> ScratchVector | None:
        """Compute the one row that every strip subtracts, if A's bytes are shifted by 128."""
        b, microkernel, sums = self.b, self.microkernel, self.column_sums
        if not microkernel.instruction.needs_compensation:
            return None
        compensation = ScratchVector(self.evaluator, self.spec.accumulator, block.n_span.size)
        shift = SIGN_SHIFT if microkernel.instruction.lhs_is_unsigned else -SIGN_SHIFT
        with loop_over_span(b, block.n_span, microkernel.nr) as panel:
            columns = microkernel.list_columns(panel)
            if sums:
                load = partial(sums.load, self.evaluator, block.batch, block.k_block)
                row = [load(block.n_span.start + column) * shift for column in columns]
            else:
                row = microkernel.compute_compensation(b, block.k_box, panel, rhs)
            for column, value in zip(columns, row):
                compensation.store(column, value)
        return compensation
