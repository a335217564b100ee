"""A GEMM's epilogue reads the accumulators from scratch memory, and runs the kernel's stores.

Those hold the fused post-ops, such as a bias and an activation. The epilogue goes row by row as each
strip of C is finished. If the result is contiguous along m, or a store reduces over m, it waits for
the whole block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, RangeCheck, num_points
from mixr.algebra.kernel_spec import Contract, Store, measure_step
from mixr.algebra.scalar import Load
from mixr.algebra.sizes import find_multiple
from mixr.schedules.builder import Value, previous_power_of_two, split_static
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, TRANSPOSE_TILE, CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import (
    AxisGroup,
    BoxPosition,
    Span,
    find_power_of_two_factor,
    has_uniform_stride,
    linearize_in_box,
    list_indices,
    merge_spans,
)
from mixr.schedules.cpu.loops import choose_interleave, loop_over_box
from mixr.schedules.cpu.scratch import ScratchMatrix
from mixr.support.lazy_fields import cached_property


@dataclass(frozen=True)
class CpuEpilogue:
    """This class emits the loops that store a row or a block of a GEMM's result."""

    spec: Contract

    @cached_property
    def indices(self) -> list[Expr]:
        """These are all the index expressions that the stores use."""
        stores = self.spec.stores
        loaded = list_indices(*(store.value for store in stores))
        return loaded + [index for store in stores for index in store.indices]

    @cached_property
    def transposes(self) -> bool:
        """This holds if the result is contiguous along m, across the accumulators' vectors."""
        spec = self.spec
        return bool(spec.m) and measure_step(spec.stores[0].offset, spec.m[-1]) == 1

    @cached_property
    def goes_by_row(self) -> bool:
        return not self.transposes and self.spec.count_combined(self.spec.m) == 1

    def prefetch(self, evaluator: CpuEvaluator, row: Point, first_column: Expr, count: int) -> None:
        """Prefetch the cache lines that the stores will read and write, for some columns of a row."""
        b, spec = evaluator.b, self.spec
        values = [store.value for store in spec.stores]
        nodes = scalar.walk(values, stop=lambda node: bool(node.bound_axes))
        accesses = [(x.buffer, x.offset, x.type) for x in nodes if isinstance(x, Load)]
        accesses += [(s.buffer, s.offset, s.value.type) for s in spec.stores if not s.predicate]
        for buffer, offset, dtype in accesses:
            differs_by_row = bool(spec.m) and spec.m[-1] in offset.vars
            if differs_by_row and measure_step(offset, spec.n[-1]) == 1:
                for column in range(0, count, CACHE_LINE_BYTES // dtype.bytes):
                    at = row.along(spec.n, first_column + column).at
                    b.prefetch(b.argument(buffer), offset.substitute(at))

    def store_row(
        self, evaluator: CpuEvaluator, point: Point, n_span: Span, acc: ScratchMatrix, row: Expr
    ) -> None:
        """Store the row of the result that `point` places, from row `row` of the accumulators."""
        self._store_box(evaluator, point, [n_span], {}, lambda at: acc.load(row, at[n_span.group]))

    def store_block(
        self,
        evaluator: CpuEvaluator,
        point: Point,
        m_box: Sequence[Span],
        n_span: Span,
        acc: ScratchMatrix,
    ) -> None:
        """Store a whole block of the result."""
        combined_rows = self.spec.count_combined(self.spec.m)
        if self.transposes and combined_rows == 1:
            m_box = merge_spans(m_box, self.indices)
        if self.transposes:
            box = [*m_box[:-1], n_span, m_box[-1]]
            rows_at_once = min(TRANSPOSE_TILE, previous_power_of_two(m_box[-1].size))
        else:
            box, rows_at_once = [*m_box, n_span], 1
        if combined_rows > 1:
            rows_at_once = combined_rows

        def load_acc(at: BoxPosition) -> Value:
            return acc.load(linearize_in_box(m_box, at), at[n_span.group])

        self._store_box(evaluator, point, box, {m_box[-1].group: rows_at_once}, load_acc)

    def _store_box(
        self,
        evaluator: CpuEvaluator,
        point: Point,
        box: Sequence[Span],
        m_widths: dict[AxisGroup, int],
        load_acc: Callable[[BoxPosition], Value],
    ) -> None:
        spec = self.spec
        n_span = next(span for span in box if span.group == spec.n)
        has_many_rows = any(width > 1 for width in m_widths.values())
        widths = m_widths | {spec.n: self._choose_n_width(evaluator, n_span, has_many_rows)}
        may_overlap = []
        if not any(store.combiner for store in spec.stores):
            may_overlap = [group for group in widths if has_uniform_stride(group, self.indices)]

        with loop_over_box(evaluator.b, box, widths, point, may_overlap) as (at, here):

            def reduce_segments(store: Store, value: Value) -> tuple[Value, RangeCheck]:
                assert store.combiner
                axes = spec.find_combined_axes(store)
                group = next(span.group for span in box if axes[-1] in span.group)
                lane, _ = split_static(at[group])
                value, undo = value.reduce_segments(store.combiner, lane, num_points(axes))
                return value.take(undo), RangeCheck(lane % num_points(axes), 1)

            evaluator.store(spec.stores, here, {spec.acc: load_acc(at)}, reduce_segments)

    def _choose_n_width(self, evaluator: CpuEvaluator, n_span: Span, has_many_rows: bool) -> int:
        """Choose how many columns one iteration stores."""
        spec = self.spec
        if has_many_rows:
            width = TRANSPOSE_TILE
        else:
            values = [store.value for store in spec.stores]
            width = count_lanes(evaluator.cpu) * choose_interleave(values)
        count = min(n_span.size, hint(n_span.extent)) if n_span.is_symbolic else n_span.min_count
        width = min(width, previous_power_of_two(max(TRANSPOSE_TILE, count)))
        if not has_uniform_stride(spec.n, self.indices) and spec.n[-1].extent % 4 == 0:
            # A vector that stays within the innermost axis of n needs no scatter.
            run = math.gcd(find_multiple(spec.n[-1].extent), n_span.size)
            if n_span.count:
                run = math.gcd(run, n_span.start.alignment)
            width = min(width, find_power_of_two_factor(run))
        return max(width, spec.count_combined(spec.n))
