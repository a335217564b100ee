"""This module repairs a convolution's accumulators in scratch memory. `common/repair.py` says why."""

from collections.abc import Callable
from dataclasses import dataclass

from mixr.algebra.index import Expr
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Contraction
from mixr.schedules.builder import IterArg, RegisterAxis, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import has_varying_weights, is_any_not_finite, repair_sum
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import Span
from mixr.schedules.cpu.loops import loop_in_steps
from mixr.schedules.cpu.scratch import ScratchMatrix


@dataclass(frozen=True)
class AccumulatorRows:
    """These are `count` rows of a scratch matrix from row `first` on, along some axes of a kernel."""

    axes: Axes
    first: Expr
    count: Value | int
    max_count: int
    locate: Callable[[Expr], Point]
    """This gives the point of a row, by its number among these."""


def repair_rows(
    evaluator: CpuEvaluator,
    product: Contraction,
    acc: ScratchMatrix,
    rows: AccumulatorRows,
    n_span: Span,
    lanes: int,
) -> None:
    """Repair some rows of sums, which must have been written in whole vectors of `lanes` columns."""
    if not product.predicate:
        return
    b = evaluator.b
    columns = n_span.count_in_bounds(b)
    # One pixel shows a weight that is not finite, so the test covers only the axes of the weights.
    tested_rows, tested_columns = rows.count, columns
    if not has_varying_weights(product, rows.axes):
        tested_rows = 1
    if not has_varying_weights(product, n_span.group):
        tested_columns = lanes = 1
    lane = RegisterAxis("z", lanes)
    checksum = IterArg(b.constant(product.type, 0, [lane]))
    with (
        loop_in_steps(b, tested_rows, rows.max_count, 1, [checksum]) as row,
        loop_in_steps(b, tested_columns, n_span.size, lanes, [checksum]) as vector,
    ):
        checksum.value += acc.load(rows.first + row, vector * lanes + lane.expr)
    with (
        b.if_then(is_any_not_finite(checksum.value)),
        loop_in_steps(b, rows.count, rows.max_count) as row,
        loop_in_steps(b, columns, n_span.size) as column,
    ):
        point = rows.locate(row).along(n_span.group, n_span.start + column)
        repaired = repair_sum(evaluator, product, acc.load(rows.first + row, column), point)
        acc.store(rows.first + row, column, repaired)
