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
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra.convolution import view_as_image
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    delinearize,
    num_points,
    simplify_predicate,
)
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type, length_of
from mixr.dtypes import f32
from mixr.schedules.builder import Builder, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, CpuEvaluator
from mixr.schedules.cpu.blocking import (
    BlockGrid,
    BoxPosition,
    Span,
    locate_in_box,
    locate_patch,
    sort_by_stride,
)
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.loops import assume_below, clamp_below, loop_in_steps, loop_over_span
from mixr.schedules.cpu.microkernel import MicroKernel, OperandReader, subtract_compensation
from mixr.schedules.cpu.packing import PackedBox, PackedPanels, PanelPrefetcher, read_rhs_in_place
from mixr.schedules.cpu.repair import AccumulatorRows, repair_rows
from mixr.schedules.cpu.scratch import ScratchMatrix

LhsBlock = Callable[[Sequence[Expr]], OperandReader]
"""This gives the reader of one row of a block of A, from the row's position in each group of m."""


@dataclass(frozen=True)
class CacheBlocking:
    """This is one choice of a GEMM's micro-kernel and of its cache blocks along m, n and k."""

    problem: CpuGemmProblem
    microkernel: MicroKernel
    m: BlockGrid
    n: BlockGrid
    k: BlockGrid

    @property
    def tasks(self) -> int:
        return num_points(self.problem.spec.batch) * self.m.count * self.n.count

    @property
    def keeps_whole_block(self) -> bool:
        """This holds if scratch memory must keep a whole block of C, and not just one strip."""
        return self.k.count > 1 or not self.problem.epilogue.goes_by_row

    @property
    def rhs_block_size(self) -> int:
        """One packed block of B has so many elements."""
        k_box = self.pad_k_box(self.k.locate_box(ZERO))
        return math.prod(span.size for span in k_box) * self.n.size

    def locate_task(self, task: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a task's batch and its blocks of m and n. Neighbours share the larger operand."""
        spec = self.problem.spec
        batches = num_points(spec.batch)
        if num_points(spec.m) >= num_points(spec.n):
            batch, m_block, n_block = delinearize(task, [batches, self.m.count, self.n.count])
        else:
            batch, n_block, m_block = delinearize(task, [batches, self.n.count, self.m.count])
        return batch, m_block, n_block

    def pad_k_box(self, k_box: Sequence[Span]) -> list[Span]:
        """Round a block of k up to whole steps of a dot instruction."""
        size = round_up(k_box[-1].size, self.microkernel.instruction.k_pack)
        return [*k_box[:-1], replace(k_box[-1], size=size)]

    def number_rhs_block(self, task: Expr, step: Expr, steps: int) -> Expr:
        """Return the number of the prepacked block of B that a task reads in one of its `steps`."""
        batch, _, n_block = self.locate_task(task)
        return (batch * self.n.count + n_block) * steps + step

    def number_next_rhs_block(self, b: Builder, task: Expr, step: Expr, steps: int) -> Value:
        """Compute the number of the block to prefetch. After the last step, it is the next task's."""
        has_more_steps = b.index(step) < steps - 1
        in_this_task = b.index(self.number_rhs_block(task, step + 1, steps))
        in_next_task = b.index(self.number_rhs_block(task + 1, ZERO, steps))
        return has_more_steps.select(in_this_task, in_next_task)

    def make_prefetcher(self, panels: PackedPanels, next_block: Expr, rows: int) -> PanelPrefetcher:
        """Spread the prefetches of the next block of B over a macro-kernel of so many rows."""
        mr, nr = self.microkernel.mr, self.microkernel.nr
        return PanelPrefetcher(panels, next_block, ceil_div(rows, mr), self.n.size // nr, nr)


def build_gemm(blocking: CacheBlocking) -> ScheduledKernel:
    """Build a GEMM's loop nest, and the kernel that prepacks B if that is constant."""
    gemm = _CpuGemm(blocking)
    with gemm.b.parallel(blocking.tasks) as task:
        gemm.compute_block(task)
    if gemm.weights is None:
        return ScheduledKernel(gemm.b, blocking.tasks)
    prepack = _build_prepack(blocking, gemm.weights.result)
    return ScheduledKernel(gemm.b, blocking.tasks, host_ops=[gemm.weights], init_kernels=[prepack])


def _build_prepack(blocking: CacheBlocking, weights: SSAValue) -> ScheduledKernel:
    """Build the kernel that packs every block of a constant B, one block to a task."""
    spec, evaluator = blocking.problem.spec, CpuEvaluator(blocking.problem.cpu)
    b, shape = evaluator.b, [num_points(spec.batch), blocking.n.count, blocking.k.count]
    with b.parallel(math.prod(shape)) as block:
        batch, n_block, k_block = delinearize(block, shape)
        k_box, (n_span,) = blocking.k.locate_box(k_block), blocking.n.locate_box(n_block)
        panels = _lay_out_panels(evaluator, blocking, b.argument(weights), block, k_box)
        panels.pack(blocking.problem.packed_rhs, Point().along(spec.batch, batch), n_span)
    return ScheduledKernel(b, math.prod(shape))


def _lay_out_panels(
    evaluator: CpuEvaluator,
    blocking: CacheBlocking,
    buffer: SSAValue,
    block: Expr,
    k_box: Sequence[Span],
) -> PackedPanels:
    """Describe the packed block of B that has this number in a buffer."""
    problem, microkernel = blocking.problem, blocking.microkernel
    k_box, k_pack = blocking.pad_k_box(k_box), microkernel.instruction.k_pack
    if not problem.prepacks_rhs and k_pack == 1:
        k_box = sort_by_stride(k_box, problem.packed_rhs)
    width = microkernel.nr
    if problem.has_few_rows:  # Memory gives several streams faster than it gives one.
        width = math.gcd(width, max(microkernel.lanes, CACHE_LINE_BYTES // f32.bytes))
    return PackedPanels(evaluator, buffer, block * blocking.rhs_block_size, k_box, width, k_pack)


class _CpuGemm:
    """This class emits one task of a GEMM."""

    def __init__(self, blocking: CacheBlocking):
        self.blocking, self.problem, self.spec = blocking, blocking.problem, blocking.problem.spec
        self.microkernel = blocking.microkernel
        self.evaluator = CpuEvaluator(self.problem.cpu)
        self.b = self.evaluator.b
        self.weights: host.AllocOp | None = None
        """This buffer holds the prepacked B, if there is one."""
        if self.problem.prepacks_rhs:
            blocks = num_points(self.spec.batch) * blocking.n.count * blocking.k.count
            type = buffer_type(self.problem.packed_rhs.type, blocks * blocking.rhs_block_size)
            self.weights = host.AllocOp(type, constant=True)

    def compute_block(self, task: Expr) -> None:
        """Compute and store one block of C. This is the loop nest in the module's docstring."""
        b, evaluator, blocking, spec = self.b, self.evaluator, self.blocking, self.spec
        microkernel, epilogue = self.microkernel, self.problem.epilogue
        mr, nr, block_m = microkernel.mr, microkernel.nr, blocking.m.size
        batch, m_block, n_block = blocking.locate_task(task)
        point = Point().along(spec.batch, batch)
        m_box, (n_span,) = blocking.m.locate_box(m_block), blocking.n.locate_box(n_block)
        locate_row = partial(locate_in_box, point, m_box)
        row_count = self._count_rows(m_box)
        acc_rows = block_m if blocking.keeps_whole_block else mr
        acc = ScratchMatrix(evaluator, spec.accumulator, acc_rows, n_span.size)

        with b.loop(blocking.k.count) as k_block:
            k_box = blocking.k.locate_box(k_block)
            blocks_left = blocking.k.count - 1 - k_block
            is_last = b.test_predicate(simplify_predicate([RangeCheck(blocks_left, 1)]))
            lhs = self._prepare_lhs(point, m_box, k_box, n_span)
            rhs, prefetcher = self._prepare_rhs(task, k_block, point, k_box, n_span)
            steps = [*(self._skip_missing_tap(span, point) for span in k_box[:-1]), k_box[-1]]
            compensation = self._compute_compensation(k_box, n_span, rhs)

            with loop_in_steps(b, row_count, block_m, mr) as strip:
                rows = [clamp_below(b, strip * mr + r, block_m) for r in range(mr)]
                lhs_rows = [lhs(delinearize(row, blocking.m.sizes)) for row in rows]
                first_acc_row = strip * mr if blocking.keeps_whole_block else ZERO

                with loop_over_span(b, n_span, nr) as panel:
                    if epilogue.goes_by_row and not self.problem.has_few_rows:
                        with b.if_then(is_last):
                            for row in rows:
                                first_column = n_span.start + panel * nr
                                epilogue.prefetch(evaluator, locate_row(row), first_column, nr)
                    columns = microkernel.list_columns(panel)
                    prefetch = prefetcher.make_prefetch(strip, panel) if prefetcher else None
                    tile = microkernel.multiply(b, steps, panel, lhs_rows, rhs, prefetch)
                    if compensation:
                        excess = [compensation.load(ZERO, column) for column in columns]
                        tile = subtract_compensation(tile, excess)
                    acc.accumulate_tile(first_acc_row, columns, tile, k_block)

                if epilogue.goes_by_row:

                    def locate_in_strip(r: Expr) -> Point:
                        return locate_row(assume_below(b, strip * mr + r, block_m))

                    count = (b.index(strip * -mr) + row_count).min(mr)
                    finished = AccumulatorRows(spec.m, first_acc_row, count, mr, locate_in_strip)
                    with b.if_then(is_last):
                        self._store_strip(acc, finished, n_span)

        if not epilogue.goes_by_row:
            finished = AccumulatorRows(spec.m, ZERO, row_count, block_m, locate_row)
            repair_rows(evaluator, spec.terms, acc, finished, n_span, microkernel.lanes)
            epilogue.store_block(evaluator, point, m_box, n_span, acc)

    def _skip_missing_tap(self, span: Span, point: Point) -> Span:
        """Shorten the loop over some taps for those phases of a transposed convolution that lack one."""
        if len(span.group) != 1 or span.extent == 1:
            return span
        (tap,) = span.group
        for check in self.spec.predicate:
            if tap not in check.index.vars or not check.index.vars <= {tap, *self.spec.batch}:
                continue
            earlier = check.index.substitute({tap: Var("earlier", tap.extent - 1).expr})
            last = check.index.substitute({tap: ZERO + (tap.extent - 1)})
            low, high = last.bounds
            if RangeCheck(earlier, check.limit).always and low >= 0 and high < 2 * check.limit:
                return replace(span, unused=last.substitute(point.at) // check.limit)
        return span

    def _count_rows(self, m_box: Sequence[Span]) -> Value | int:
        """Count the rows to compute. Rows that overhang are skipped only at the end of the block."""
        outermost = next((i for i, span in enumerate(m_box) if span.size > 1), 0)
        inner_rows = math.prod(span.size for span in m_box[outermost + 1 :])
        return m_box[outermost].count_in_bounds(self.b) * inner_rows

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
        return self._pack_lhs(point, m_box, k_box, n_span)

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
    ) -> LhsBlock:
        """Pack a block of A. Along each axis of a convolution, rows and taps become pixels."""
        problem, instruction = self.problem, self.microkernel.instruction
        spans = {span.group: span for span in m_box + self.blocking.pad_k_box(k_box) if span.group}
        tap_counts = {axis: spans[axis.tap,].size for axis in problem.conv_axes}
        for axis in problem.conv_axes:
            spans[axis.pixel,] = locate_patch(axis, spans.pop((axis.row,)), spans.pop((axis.tap,)))
        image, box = view_as_image(self.spec.lhs, problem.conv_axes), list(spans.values())
        if problem.conv_axes:
            box = sort_by_stride(box, image)
        if instruction.k_pack > 1:  # A dot instruction reads adjacent steps of k, so those go last.
            box.sort(key=lambda span: span.group == k_box[-1].group)
        if problem.is_depthwise:
            box.append(n_span)
        packed = PackedBox.pack(self.evaluator, instruction.convert_lhs(image), point, box)

        def read(row: Sequence[Expr], k: BoxPosition, column: Expr) -> Value:
            at = {**dict(zip(self.blocking.m.groups, row)), **k, n_span.group: column}
            for axis, taps in tap_counts.items():
                at[axis.pixel,] = axis.locate_pixel(at[axis.row,], at[axis.tap,], taps)
            key = packed.buffer, *(at[group] for group in packed.groups)
            return self.b.memoize(key, lambda: packed.load(at))

        return lambda row: partial(read, row)

    def _prepare_rhs(
        self, task: Expr, k_block: Expr, point: Point, k_box: list[Span], n_span: Span
    ) -> tuple[OperandReader, PanelPrefetcher | None]:
        """Return a reader of the block of B, and a prefetcher of the next block if that pays."""
        b, evaluator, blocking, problem = self.b, self.evaluator, self.blocking, self.problem
        rhs = problem.packed_rhs
        if problem.reads_rhs_in_place:
            return read_rhs_in_place(evaluator, rhs, point, k_box, n_span), None
        if self.weights is None:
            scratch = b.allocate_scratch(rhs.type, blocking.rhs_block_size)
            panels = _lay_out_panels(evaluator, blocking, scratch, ZERO, k_box)
            panels.pack(rhs, point, n_span)
            return panels.load, None

        weights = b.argument(self.weights.result)
        block = blocking.number_rhs_block(task, k_block, blocking.k.count)
        panels = _lay_out_panels(evaluator, blocking, weights, block, k_box)
        stays_in_cache = length_of(weights.type) * rhs.type.bytes <= problem.cpu.cache_bytes // 4
        if stays_in_cache or problem.has_few_rows:
            return panels.load, None
        next_block = blocking.number_next_rhs_block(b, task, k_block, blocking.k.count)
        start = b.bind_variable(next_block, length_of(weights.type)) * blocking.rhs_block_size
        return panels.load, blocking.make_prefetcher(panels, start, blocking.m.size)

    def _compute_compensation(
        self, k_box: list[Span], n_span: Span, rhs: OperandReader
    ) -> ScratchMatrix | None:
        """Compute the one row that every strip subtracts, if A's bytes are shifted by 128."""
        b, microkernel = self.b, self.microkernel
        if not microkernel.instruction.needs_compensation:
            return None
        compensation = ScratchMatrix(self.evaluator, self.spec.accumulator, 1, n_span.size)
        with loop_over_span(b, n_span, microkernel.nr) as panel:
            row = microkernel.compute_compensation(b, k_box, panel, rhs)
            for column, value in zip(microkernel.list_columns(panel), row):
                compensation.store(ZERO, column, value)
        return compensation
