"""These CPU schedules scan along a row in vectors, or down many adjacent rows at once.

If the rows are few and long, each is cut into parts: one launch totals them, and in the next each
part begins from the totals before it. The parts do not depend on the number of threads.
"""

from collections.abc import Iterator
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, flatten, num_points
from mixr.algebra.kernel_spec import Scan
from mixr.algebra.sizes import is_symbolic, minimum
from mixr.schedules.builder import (
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
    sort_axes,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.prefix import PartTotals, RegisterScan
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import is_strided
from mixr.schedules.cpu import map_reduce
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import TASK_ELEMENTS, BlockGrid, Span, merge_axes
from mixr.schedules.cpu.loops import loop_in_steps, loop_over_box
from mixr.targets import Cpu

MAX_ADJACENT_ROWS = 4096
"""A task scans at most so many strided rows together."""
FEW_TASKS, FEW_ROWS = 4, 64
"""Rows are cut into parts, and so read twice, only if there are fewer of both than this."""
MAX_PARTS, MIN_PART_ELEMENTS = 16, 1 << 17


def list_candidates(spec: Scan, cpu: Cpu) -> Iterator[Candidate]:
    lanes, length = count_lanes(cpu, spec.source.type), hint(num_points(spec.scanned))
    grid, parts = _block_rows(spec, lanes), 1
    if hint(grid.count) < FEW_TASKS and hint(num_points(spec.rows)) < FEW_ROWS:
        parts = max(1, min(MAX_PARTS, length, grid.size * length // MIN_PART_ELEMENTS))
    return enumerate_candidates(
        partial(_build, spec, cpu),
        vector_width=(2 * lanes, lanes, 4 * lanes),
        row_parts=(parts, 1, min(3, length)),
    )


def _block_rows(spec: Scan, lanes: int) -> BlockGrid:
    groups = merge_axes(spec.rows, spec.indices)
    rows = TASK_ELEMENTS // hint(num_points(spec.scanned))
    if is_strided(spec.source, spec.rows, spec.scanned):
        return BlockGrid.fit(
            groups, max(rows, min(MAX_ADJACENT_ROWS, hint(num_points(groups[-1])))), lanes
        )
    return BlockGrid.fit(groups, rows)


def _build(spec: Scan, cpu: Cpu, vector_width: int, row_parts: int) -> ScheduledKernel:
    launches, whole = Launches(), num_points(spec.scanned)
    length = round_up(ceil_div(whole, row_parts), vector_width)
    parts, totals = row_parts if is_symbolic(whole) else ceil_div(whole, length), None
    if parts > 1:
        totals = PartTotals.allocate(launches, spec, parts, length)
        launches.add(next(map_reduce.list_candidates(totals.to_map_reduce(), cpu)).build())

    evaluator, grid = CpuEvaluator(cpu), _block_rows(spec, count_lanes(cpu, spec.source.type))
    with evaluator.b.parallel(grid.count * parts) as task:
        span = Span(spec.scanned, minimum(length, whole), task % parts * length)
        scanner = _PartScanner(evaluator, spec, span, task % parts, totals)
        if is_strided(spec.source, spec.rows, spec.scanned):
            scanner.scan_adjacent_rows(grid.locate_box(task // parts), vector_width)
        else:
            scanner.scan_each_row(grid.locate_box(task // parts), vector_width)
    launches.add(ScheduledKernel(evaluator.b, grid.count * parts))
    return launches.finish_with_last_as_main()


class _PartScanner:
    """This class emits the scan of one part, which is `span`, of each row in a box."""

    def __init__(
        self, evaluator: CpuEvaluator, spec: Scan, span: Span, part: Expr, totals: PartTotals | None
    ):
        self.evaluator, self.b, self.spec = evaluator, evaluator.b, spec
        self.span, self.part, self.totals = span, part, totals
        self.registers = RegisterScan(self.b, spec)

    def _total_earlier_parts(self, row: Point) -> Value:
        b, totals = self.b, self.totals
        acc = IterArg(self.registers.make_identity(sort_axes(row.list_register_axes(b))))
        if totals:
            with b.for_range(b.index(ZERO), b.index(self.part), 1, [acc]) as i:
                number = flatten(self.spec.rows).substitute(row.at)
                offset = totals.locate(number, b.bind_variable(i, totals.count - 1))
                total = self.evaluator.memory.load(b.argument(totals.buffer), offset, row.in_bounds)
                acc.value = self.registers.combine(acc.value, total)
        return acc.value

    def _count_elements(self) -> Value | int:
        """Count the part's elements. The last parts of a symbolic row may have none."""
        count = self.span.count_in_bounds(self.b)
        return count.max(0) if isinstance(count, Value) and self.span.is_symbolic else count

    def _scan_run(self, row: Point, step: Expr, run: RegisterAxis, carry: Value) -> Value:
        """Scan and store one run of elements, and return the new carry."""
        spec, registers = self.spec, self.registers
        here = row.along(spec.scanned, self.span.start + step * run.extent + run.expr)
        own, total = registers.scan(self.evaluator.evaluate(spec.source, here), run, spec.exclusive)
        self.evaluator.store(spec.stores, here, {spec.acc: registers.combine(carry, own)})
        return registers.combine(carry, total)

    def scan_each_row(self, box: list[Span], vector_width: int) -> None:
        """Several rows share a vector if they are much shorter than it."""
        b, span, inner = self.b, self.span, box[-1]
        run = RegisterAxis(
            "zz", vector_width if is_symbolic(span.size) else min(vector_width, span.size)
        )
        rows = previous_power_of_two(min(inner.size, vector_width // next_power_of_two(run.extent)))
        with loop_over_box(b, box, {inner.group: rows}, Point()) as (_, row):
            carry = IterArg(self._total_earlier_parts(row))
            with loop_in_steps(b, self._count_elements(), span.size, run.extent, [carry]) as step:
                carry.value = self._scan_run(row, step, run, carry.value)

    def scan_adjacent_rows(self, box: list[Span], vector_width: int) -> None:
        """The carries are in scratch memory, so that each step reads a long run of adjacent rows."""
        b, memory, span, (*outer, inner) = self.b, self.evaluator.memory, self.span, box
        widths = {inner.group: min(vector_width, next_power_of_two(inner.size))}
        carries = b.allocate_scratch(self.spec.source.type, round_up(inner.size, vector_width))
        with loop_over_box(b, outer, {}, Point()) as (_, outside):
            with loop_over_box(b, [inner], widths, outside) as (at, row):
                memory.store(self._total_earlier_parts(row), carries, at[inner.group])
            with (
                loop_in_steps(b, self._count_elements(), span.size) as step,
                loop_over_box(b, [inner], widths, outside) as (at, row),
            ):
                carry = memory.load(carries, at[inner.group])
                carry = self._scan_run(row, step, RegisterAxis("zz", 1), carry)
                memory.store(carry, carries, at[inner.group])
