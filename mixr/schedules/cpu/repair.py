"""Repair a convolution's sums where they wait in scratch memory. `schedules.repair` has the idea."""

from collections.abc import Callable
from dataclasses import dataclass

from mixr.algebra.index import Expr
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Contraction
from mixr.schedules.builder import IterArg, RegisterAxis, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import is_any_not_finite, repair_sum, weights_vary
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Span, steps
from mixr.schedules.cpu.staging import Totals


@dataclass(frozen=True)
class Rows:
    """`count` rows of some totals from `first` on, and at most `most`. `place` finds the nth."""

    axes: Axes
    first: Expr
    count: Value | int
    most: int
    place: Callable[[Expr], Point]


def repair_rows(
    core: Core, product: Contraction, totals: Totals, columns: Span, lanes: int, rows: Rows
) -> None:
    """The totals must have been written in whole vectors of `lanes` columns."""
    if not product.predicate:
        return
    b, width = core.b, columns.count(core.b)
    tested_rows = rows.count if weights_vary(product, rows.axes) else 1
    tested_columns, lanes = (width, lanes) if weights_vary(product, columns.group) else (1, 1)
    lane = RegisterAxis("z", lanes)
    tested = IterArg(b.constant(product.type, 0, [lane]))
    with (
        steps(b, tested_rows, rows.most, 1, [tested]) as row,
        steps(b, tested_columns, columns.size, lanes, [tested]) as chunk,
    ):
        tested.value += totals.load(rows.first + row, chunk * lanes + lane.expr)
    with (
        b.if_then(is_any_not_finite(tested.value)),
        steps(b, rows.count, rows.most) as row,
        steps(b, width, columns.size) as column,
    ):
        point = rows.place(row).along(columns.group, columns.start + column)
        total = repair_sum(core, product, totals.load(rows.first + row, column), point)
        totals.store(rows.first + row, column, total)
