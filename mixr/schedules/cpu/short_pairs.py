"""This module gets exact products of bytes from vpmaddubsw, on an x86 processor without VNNI.

That instruction takes a quarter less time than products of i16 do, but it adds each pair of products in
16 bits, which saturate. They cannot if B is unsigned, and two neighbours in A add up to at most 128 in
magnitude. Activations mostly lie near one value c, so with u = w + 128:

    Σ x w = Σ (x - c) u + c Σ u - 128 Σ x

A quad is the four steps of k that one instruction takes. One with a pair too far from c is an outlier.
The micro-kernel sees it as zeros, and it is added afterwards, one element of each pair at a time. A
block of A with many outliers is multiplied as i16 instead. So the data decides only the time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr
from mixr.dtypes import i8, i16, i32
from mixr.schedules.builder import IterArg, RegisterAxis, Value
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import BoxPosition, Span
from mixr.schedules.cpu.loops import loop_in_steps, loop_over_span
from mixr.schedules.cpu.microkernel import MicroKernel, OperandReader
from mixr.schedules.cpu.multiply_add import QUAD, SIGN_SHIFT, MultiplyAdd
from mixr.schedules.cpu.packing import PackedLhs, PackedPanels
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector

MAX_PAIR = 128
"""Two signed bytes whose sum is at most this in magnitude cannot saturate, since 255 * 128 < 2^15."""
MAX_CENTER = MAX_PAIR // 2
OUTLIER_SHIFT = 20
"""A quad's summary is the sum of its elements, plus 1 in this bit if it is an outlier. The sum of a
row's summaries still has both apart."""
QUADS_PER_OUTLIER = 20
"""Outliers are added one by one only if there are so many quads for each."""


class CenteredBlock:
    """This class emits the work on one block of A that surrounds the micro-kernel."""

    def __init__(
        self, evaluator: CpuEvaluator, microkernel: MicroKernel, lhs: PackedLhs, rhs: PackedPanels
    ):
        assert rhs.block_k * SIGN_SHIFT < 1 << OUTLIER_SHIFT - 1
        self.evaluator, self.b, self.memory = evaluator, evaluator.b, evaluator.memory
        self.microkernel, self.rhs = microkernel, rhs
        self.lane, self.step = RegisterAxis("z", microkernel.lanes), microkernel.instruction.k_axis
        self.lhs, self.centered = lhs, lhs.allocate_alike(i8)
        self.summaries = self.b.allocate_scratch(i32, lhs.packed.size // QUAD)
        self.center = self._estimate_center()
        self.has_few_outliers = self._center_block()

    def widen(self, n_span: Span, panels: PackedPanels) -> tuple[MicroKernel, PackedLhs]:
        """If there are many outliers, copy both blocks as i16. Return how those are multiplied."""
        b, lhs, narrow = self.b, self.lhs.allocate_alike(i16), self.rhs
        instruction = MultiplyAdd(i32, i16, k_pack=2)
        with b.if_then(self.has_few_outliers ^ 1):
            with self._loop_over_block([]) as at:
                at = self._spread(at)
                lhs.packed.store(at, self.lhs.packed.load(at).to(i16))
            with (
                loop_over_span(b, n_span, self.microkernel.nr) as panel,
                b.loop(narrow.block_k // QUAD) as quad,
            ):
                for column in self.microkernel.list_columns(panel):
                    shifted = narrow.load_step(quad * QUAD + self.step.expr, column)
                    for first in range(0, QUAD, instruction.k_pack):
                        k = instruction.k_axis.expr + first
                        pairs = b.apply("arith.extui", shifted.take({self.step: k}), dtype=i16)
                        panels.store(quad * QUAD + k, column, pairs - SIGN_SHIFT)
        return replace(self.microkernel, instruction=instruction), lhs

    def scale_column_sums(self, n_span: Span, load_sum: Callable[[Expr], Value]) -> ScratchVector:
        """Compute c Σ u for each column."""
        scaled = ScratchVector(self.evaluator, i32, n_span.size)
        with loop_over_span(self.b, n_span, self.lane.extent) as vector:
            column = vector * self.lane.extent + self.lane.expr
            scaled.store(column, load_sum(n_span.start + column) * self.center)
        return scaled

    def correct_row(
        self,
        row: Sequence[Expr],
        n_span: Span,
        column_terms: ScratchVector,
        acc: ScratchMatrix,
        acc_row: Expr,
    ) -> None:
        """Add to one row of sums all that the micro-kernel has left out."""
        b, lane, read = self.b, self.lane, self.lhs.read_row(row)
        total = IterArg(b.constant(i32, 0, [lane]))
        with self._loop_over_row([total]) as k:
            total.value += self._load_summaries(row, k, lane.expr)
        summary = total.value.reduce("arith.addi", [lane])
        outliers = self._count_outliers(summary)
        row_term = (summary - (outliers << OUTLIER_SHIFT)) * SIGN_SHIFT
        with loop_over_span(b, n_span, self.microkernel.nr) as panel:
            for column in self.microkernel.list_columns(panel):
                sums = acc.load(acc_row, column) + column_terms.load(column) - row_term
                acc.store(acc_row, column, sums)
        with b.if_then(outliers > 0), self._loop_over_row([]) as k:
            are_outliers = self._count_outliers(self._load_summaries(row, k, lane.expr)) > 0
            with (
                b.if_then(are_outliers.reduce("arith.ori", [lane])),
                b.loop(lane.extent) as quad,
                b.if_then(self._count_outliers(self._load_summaries(row, k, quad)) > 0),
            ):
                self._add_outlier(read, self._spread(k, quad), n_span, acc, acc_row)

    def _add_outlier(
        self, read: OperandReader, k: BoxPosition, n_span: Span, acc: ScratchMatrix, acc_row: Expr
    ) -> None:
        quad, instruction = read(k, ZERO), self.microkernel.instruction
        halves = [quad & self._make_bytes(*mask) for mask in [(-1, 0, -1, 0), (0, -1, 0, -1)]]
        with loop_over_span(self.b, n_span, self.microkernel.nr) as panel:
            for column in self.microkernel.list_columns(panel):
                sums, weights = acc.load(acc_row, column), self.rhs.load(k, column)
                for half in halves:
                    sums = instruction.accumulate(sums, half, weights)
                acc.store(acc_row, column, sums)

    def _estimate_center(self) -> Value:
        """Take the mean of the first vector of each row. Zeros are left out, since padding has them."""
        b, zero = self.b, self.b.constant(i32, 0, [self.lane])
        total, count = IterArg(zero), IterArg(zero)
        with self._loop_over_block([total, count], only_first=True) as at:
            x = self.lhs.packed.load(self._spread(at))
            total.value += self._add_up(x, 1, 1, 1, 1)
            count.value += self._add_up(x.equals(0).select(b.constant(i8, 0), 1), 1, 1, 1, 1)
        total, count = (each.value.reduce("arith.addi", [self.lane]) for each in (total, count))
        return b.apply("arith.divsi", total, count.max(1)).max(-MAX_CENTER).min(MAX_CENTER)

    def _center_block(self) -> Value:
        """Write x - c and the summaries. Return whether the outliers are few."""
        b, center, lane = self.b, self.center, self.lane
        low, high = (
            (center + i8.limits[0]).max(i8.limits[0]),
            (center + i8.limits[1]).min(i8.limits[1]),
        )
        low, high, zero = low.to(i8), high.to(i8), b.constant(i32, 0)
        outliers, vectors = IterArg(zero.broadcast([lane])), IterArg(zero)
        with self._loop_over_block([outliers, vectors]) as first:
            x = self.lhs.packed.load(at := self._spread(first))
            pairs = self._add_up(x, 1, 1, 0, 0), self._add_up(x, 0, 0, 1, 1)
            wraps = x.max(low).min(high).equals(x).select(b.constant(i8, 0), -1)
            is_outlier = self._add_up(wraps, 1, 1, 1, 1) < 0
            is_outlier |= pairs[0].max(pairs[1]) > center * 2 + MAX_PAIR
            is_outlier |= pairs[0].min(pairs[1]) < center * 2 - MAX_PAIR
            flags = is_outlier.select(b.constant(i32, 1), 0)
            summaries = pairs[0] + pairs[1] + (flags << OUTLIER_SHIFT)
            offset = self.lhs.packed.compute_offset(first) // QUAD + lane.expr
            self.memory.store(summaries, self.summaries, offset)
            self.centered.packed.store(at, x - center.to(i8))
            with b.if_then(is_outlier.reduce("arith.ori", [lane])):
                self.centered.packed.store(at, is_outlier.select(0, x) - center.to(i8))
            outliers.value += flags
            vectors.value += 1
        count = outliers.value.reduce("arith.addi", [lane])
        return count * QUADS_PER_OUTLIER < vectors.value * lane.extent

    def _count_outliers(self, summary: Value) -> Value:
        return (summary + (1 << OUTLIER_SHIFT - 1)) >> OUTLIER_SHIFT

    def _load_summaries(self, row: Sequence[Expr], k: BoxPosition, quad: Expr) -> Value:
        offset = self.lhs.packed.compute_offset(self.lhs.locate(row, k, ZERO))
        return self.memory.load(self.summaries, offset // QUAD + quad)

    def _make_bytes(self, *values: int) -> Value:
        return self.b.constant_array(i8, values, (self.step,))

    def _add_up(self, quads: Value, *factors: int) -> Value:
        """Return a weighted sum of each quad of signed bytes."""
        zero = self.b.constant(i32, 0, [self.lane])
        return self.b.dot(zero, self._make_bytes(*factors), quads, unsigned=True, short_pairs=True)

    def _spread(self, first: BoxPosition, quad: Expr | None = None) -> BoxPosition:
        """Return the positions of a vector of quads, or of one quad in it."""
        inner, quad = self.rhs.k_box[-1].group, self.lane.expr if quad is None else quad
        return {**first, inner: first[inner] + quad * QUAD + self.step.expr}

    @contextmanager
    def _loop_over_block(
        self, state: Sequence[IterArg], only_first: bool = False
    ) -> Iterator[BoxPosition]:
        """Loop over the vectors of the packed box."""
        *outer, inner = self.lhs.box
        with ExitStack() as loops:
            at = {
                span.group: loops.enter_context(
                    loop_in_steps(self.b, span.count or span.size, span.size, 1, state)
                )
                for span in outer
            }
            width = self.lane.extent * QUAD
            vector = loops.enter_context(
                self.b.loop(1 if only_first else inner.size // width, state)
            )
            yield at | {inner.group: vector * width}

    @contextmanager
    def _loop_over_row(self, state: Sequence[IterArg]) -> Iterator[BoxPosition]:
        """Loop over the vectors of the block of k."""
        k_box = self.rhs.k_box
        steps = [*(1 for _ in k_box[:-1]), self.lane.extent * QUAD]
        with ExitStack() as loops:
            yield {
                span.group: loops.enter_context(loop_over_span(self.b, span, step, state)) * step
                for span, step in zip(k_box, steps)
            }
