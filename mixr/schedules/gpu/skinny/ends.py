"""The kernels of a few rows' products share these two ends: the rows' prologue, and a section's stores."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, simplify_predicate
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import Scalar
from mixr.schedules.builder import Builder, Value, next_power_of_two
from mixr.schedules.common.evaluate import Evaluator, Point, StoreReducer
from mixr.schedules.common.row_passes import RowPartition, compute_rows, load_for_stores
from mixr.schedules.gpu.common.all_reduce import BlockAllReduce
from mixr.schedules.gpu.skinny.problem import SUMS, VECTOR, Section, SkinnyProducts
from mixr.targets import Gpu


def branch(b: Builder, *checks: RangeCheck) -> AbstractContextManager[None]:
    """Run the body where all the checks hold."""
    if predicate := simplify_predicate(checks):
        return b.if_then(b.test_predicate(predicate))
    return nullcontext()


class _PrologueEvaluator(Evaluator):
    """This evaluator stores the rows in shared memory. Only the first block makes the other stores."""

    def __init__(self, b: Builder, rows: SSAValue, offset: Expr, block: Expr):
        super().__init__(b)
        self._rows, self._offset, self._block = rows, offset, block

    def store(
        self,
        stores: Iterable[Store],
        point: Point,
        given: Mapping[Scalar, Value],
        reducer: StoreReducer | None = None,
    ) -> None:
        first, *others = stores
        value = self.evaluate(first.value, point, given)
        self.memory.store(value, self._rows, self._offset.substitute(point.at), point.in_bounds)
        is_first = RangeCheck(self._block, 1)
        super().store(
            (replace(x, predicate=(*x.predicate, is_first)) for x in others), point, given
        )


def share_rows(problem: SkinnyProducts, thread: Expr, threads: int) -> tuple[Point, RowPartition]:
    """Return the row that a thread works on in the prologue, and its share of that row."""
    sharing = threads // next_power_of_two(problem.row.extent)
    point = Point().along(problem.prologue.rows, thread // sharing)
    return point, RowPartition(VECTOR, 8, sharing, thread % sharing)


def compute_prologue(
    b: Builder,
    problem: SkinnyProducts,
    gpu: Gpu,
    rows: SSAValue,
    pitch: int,
    block: Expr,
    thread: Expr,
    threads: int,
) -> None:
    """Compute the rows into shared memory, `pitch` apart. A barrier must follow."""
    evaluator = _PrologueEvaluator(b, rows, problem.row.expr * pitch + problem.k.expr, block)
    point, partition = share_rows(problem, thread, threads)
    all_reduce = BlockAllReduce(evaluator, gpu, thread, threads, partition.threads, 1)
    load_for_stores(evaluator, problem.prologue, point, partition)
    compute_rows(evaluator, problem.prologue, point, partition, all_reduce.combine)


def locate_columns(section: Section, pair: Expr) -> Point:
    first, second = section.locate(pair)
    return Point().along(section.columns[:1], first).along(section.columns[1:], second)


def load_for_outputs(evaluator: Evaluator, section: Section, point: Point) -> None:
    """Start the epilogue's loads, so that they arrive during the main loop."""
    roots = (x for each in section.outputs for x in (each.store.value, each.position) if x)
    for node in scalar.walk(roots, stop=lambda node: bool(node.bound_axes)):
        if isinstance(node, scalar.Load):
            evaluator.evaluate(node, point)


def store_outputs(evaluator: Evaluator, section: Section, point: Point, sums: Value) -> None:
    """Make a section's stores, from the two sums of the pair of columns at a point."""
    b, (half,) = evaluator.b, sums.axes
    given: dict[Scalar, Value] = {x: sums.take({half: ZERO + i}) for i, x in enumerate(SUMS)}
    for store, column, target, position in section.outputs:
        at = dict(point.at)
        if target and position:
            at[target] = b.bind_variable(evaluator.evaluate(position, point), target.extent)
        exists = RangeCheck(at[column], column.extent)
        when = simplify_predicate([*simplify_predicate(store.predicate, at), exists])
        value = evaluator.evaluate(store.value, point, given)
        evaluator.memory.store(value, b.argument(store.buffer), store.offset.substitute(at), when)
