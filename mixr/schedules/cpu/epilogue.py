"""A contraction's stores, from sums that wait in scratch memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.index import Expr, RangeCheck, num_points
from mixr.algebra.kernel_spec import Contract, Store, measure_step
from mixr.algebra.scalar import Apply, Load, Scalar
from mixr.schedules.builder import Value, previous_power_of_two, split_static
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import LINE_BYTES, Core
from mixr.schedules.cpu.boxes import Group, Span, flat, indices_of, is_even, joined, sweep
from mixr.schedules.cpu.staging import SQUARE

Sums = Callable[[Expr, Expr], Value]
"""By row and column, from the start of a block."""


def vectors_for(roots: Sequence[Scalar]) -> int:
    """How many to compute side by side. A long chain of arithmetic waits on itself."""
    slow = (node for node in scalar.walk(roots) if isinstance(node, Apply))
    return 4 if any(node.op in LONG for node in slow) else 2


LONG = {f"math.{name}" for name in ("exp", "log", "tanh", "erf")}


@dataclass(frozen=True)
class Epilogue:
    spec: Contract

    @cached_property
    def indices(self) -> list[Expr]:
        stores = self.spec.stores
        return indices_of(*(s.value for s in stores)) + [i for s in stores for i in s.indices]

    @cached_property
    def transposes(self) -> bool:
        """Whether the result's memory runs along the rows."""
        spec = self.spec
        return bool(spec.m) and measure_step(spec.stores[0].offset, spec.m[-1]) == 1

    @cached_property
    def goes_by_row(self) -> bool:
        return not self.transposes and self.spec.count_combined(self.spec.m) == 1

    def prefetch(self, core: Core, point: Point, first: Expr, count: int) -> None:
        """The lines that it will read and write for some columns of one row."""
        spec, values = self.spec, [store.value for store in self.spec.stores]
        nodes = scalar.walk(values, stop=lambda node: bool(node.bound_axes))
        used = [(x.buffer, x.offset, x.type) for x in nodes if isinstance(x, Load)]
        used += [(s.buffer, s.offset, s.value.type) for s in spec.stores if not s.predicate]
        for buffer, offset, dtype in used:
            if spec.m and spec.m[-1] in offset.vars and measure_step(offset, spec.n[-1]) == 1:
                for column in range(0, count, LINE_BYTES // dtype.bytes):
                    at = point.along(spec.n, first + column).at
                    core.memory.prefetch(core.b.argument(buffer), offset.substitute(at))

    def row(self, core: Core, point: Point, columns: Span, row: Expr, totals: Sums) -> None:
        self._sweep(core, point, [columns], {}, lambda at: totals(row, at[columns.group]))

    def block(
        self, core: Core, point: Point, rows: Sequence[Span], columns: Span, totals: Sums
    ) -> None:
        tall = self.spec.count_combined(self.spec.m)
        rows = joined(rows, self.indices) if self.transposes and tall == 1 else rows
        down = min(SQUARE, previous_power_of_two(rows[-1].size)) if self.transposes else 1
        box = [*rows[:-1], columns, rows[-1]] if self.transposes else [*rows, columns]

        def total(at: dict[Group, Expr]) -> Value:
            return totals(flat(rows, [at[span.group] for span in rows]), at[columns.group])

        self._sweep(core, point, box, {rows[-1].group: tall if tall > 1 else down}, total)

    def _sweep(
        self,
        core: Core,
        point: Point,
        box: Sequence[Span],
        widths: dict[Group, int],
        total: Callable[[dict[Group, Expr]], Value],
    ) -> None:
        spec, indices = self.spec, self.indices
        columns = next(span for span in box if span.group == spec.n)
        width = core.cpu.vector_bytes // 4 * vectors_for([store.value for store in spec.stores])
        width = SQUARE if any(n > 1 for n in widths.values()) else width
        width = min(width, max(SQUARE, previous_power_of_two(columns.least)))
        if not is_even(spec.n, indices) and (inner := spec.n[-1].extent) % 4 == 0:
            width = min(width, inner & -inner, columns.size & -columns.size)
        widths = widths | {spec.n: max(width, self.spec.count_combined(spec.n))}
        folds = any(store.combiner for store in spec.stores)
        even = [group for group in widths if is_even(group, indices) and not folds]

        with sweep(core.b, box, widths, point, even) as (at, here):

            def combine(store: Store, value: Value) -> tuple[Value, RangeCheck]:
                folded = spec.find_combined_axes(store)
                position = next(at[span.group] for span in box if folded[-1] in span.group)
                position = split_static(position)[0]
                value, undo = value.reduce_segments(
                    store.combiner or "", position, num_points(folded)
                )
                return value.take(undo), RangeCheck(position % num_points(folded), 1)

            core.store(spec.stores, here, {spec.acc: total(at)}, combine)
