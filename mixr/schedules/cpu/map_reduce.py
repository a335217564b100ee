"""These CPU schedules cover elementwise work, reductions, pooling, copies and transposes.

There are two ways to vectorize. Along a row, as for a softmax, a reduction ends with a horizontal
combination of the lanes: `row_reduction.py` has that. Across rows, as for elementwise work or a pool,
each lane holds a row of its own. This module has the plain form of that, `column_reduction.py` the one
for long reductions, and `planar/` the one for windows that overlap or are padded.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import MapReduce, order_by_stride
from mixr.algebra.reductions import split_reduced_axes
from mixr.algebra.scalar import Reduce, Scalar
from mixr.algebra.sizes import is_symbolic, maximum
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import PLANAR, Candidate, enumerate_candidates
from mixr.schedules.common.traits import (
    SHORT_ROW,
    find_transposition,
    has_symbolic_length,
    list_row_lengths,
    measure_longest_row,
    never_exceeds,
    runs_along_rows,
)
from mixr.schedules.cpu.access import (
    MAX_SHUFFLED_STRIDE,
    TRANSPOSE_TILE,
    CpuEvaluator,
    count_lanes,
)
from mixr.schedules.cpu.blocking import (
    TASK_ELEMENTS,
    AxisGroup,
    BlockGrid,
    find_padding,
    has_uniform_stride,
    list_indices,
    measure_stride,
    merge_axes,
)
from mixr.schedules.cpu.column_reduction import build_column_reduction, reduces_down_columns
from mixr.schedules.cpu.extreme_keys import KeyedCombiner
from mixr.schedules.cpu.loops import (
    LONG_LATENCY_OPS,
    choose_interleave,
    loop_over_box,
    loop_to_reduce,
)
from mixr.schedules.cpu.planar.pooling import build_pools, match_pools
from mixr.schedules.cpu.row_reduction import VectorizedRow
from mixr.targets import Cpu

MIN_VECTORIZED_ROW = 8
"""Vectors run along a row only if it has at least so many elements."""
SHARING_ROWS = 4
MIN_TRANSPOSED_LENGTH = 64
"""A task of a transpose writes about so many adjacent elements, or more."""


def list_candidates(spec: MapReduce, cpu: Cpu) -> Iterator[Candidate]:
    pools = match_pools(spec)
    if any(pool.gains_by_staging for pool in pools):
        build = partial(build_pools, spec, pools, cpu)
        widths = [count_lanes(cpu) * vectors for vectors in (4, 2)]
        for candidate in enumerate_candidates(build, vector_width=widths):
            yield replace(candidate, knobs={**candidate.knobs, PLANAR: 1})
    yield from list_direct_candidates(spec, cpu)


def list_direct_candidates(spec: MapReduce, cpu: Cpu) -> Iterator[Candidate]:
    """List the schedules that load each term from where it is."""
    spec = split_reduced_axes(spec)
    lanes, reduces = count_lanes(cpu), bool(scalar.find_reductions(spec.roots))
    if reduces_down_columns(spec):
        build = partial(build_column_reduction, spec, cpu)
        return enumerate_candidates(build, vector_width=(4 * lanes, 2 * lanes, lanes))
    is_short = all(never_exceeds(n, MIN_VECTORIZED_ROW - 1) for n in list_row_lengths(spec))
    if not is_short and not (reduces and _has_adjacent_rows(spec)):
        is_small = has_symbolic_length(spec) and measure_longest_row(spec) < 4 * lanes
        widths = [lanes * n for n in (2 if is_small else 4, 4, 2, 1)]
        return enumerate_candidates(partial(_build_along_rows, spec, cpu), vector_width=widths)
    if not reduces:
        vectors = choose_interleave(spec.roots)
    elif _is_padded_across_rows(spec):
        vectors = 1  # Each vector that touches the padding is slow.
    else:
        vectors = 4
    build = partial(_build_across_rows, spec, cpu)
    return enumerate_candidates(build, vector_width=[lanes * n for n in (vectors, 1, 2, 4)])


def _has_adjacent_rows(spec: MapReduce) -> bool:
    """Tell whether neighbouring rows fill a vector better, as they do for a pool's small window."""
    node = max(scalar.find_reductions(spec.roots), key=lambda node: hint(num_points(node.axes)))
    innermost = merge_axes(order_by_stride(node.axes, node.body), list_indices(node.body))[-1]
    is_short = never_exceeds(num_points(innermost), MIN_VECTORIZED_ROW - 1)
    if is_short and measure_stride(node.body, spec.rows) <= MAX_SHUFFLED_STRIDE:
        return True
    return runs_along_rows(spec)


def _is_padded_across_rows(spec: MapReduce) -> bool:
    """Tell whether a load's predicate depends on the innermost axis of the rows."""
    checks = [check for load in scalar.find_loads(spec.roots) for check in load.predicate]
    return any(not check.index.vars.isdisjoint(spec.rows[-1:]) for check in checks)


def _build_along_rows(spec: MapReduce, cpu: Cpu, vector_width: int) -> ScheduledKernel:
    evaluator = CpuEvaluator(cpu)
    b = evaluator.b
    groups = merge_axes(spec.rows, spec.indices)
    rows_at_once = _count_rows_at_once(spec, groups[-1])
    grid = _block_rows(spec, groups, rows_at_once)
    if rows_at_once > 1:
        vector_width = max(vector_width // 2, count_lanes(cpu))
    with b.parallel(grid.count) as task:
        box, widths = grid.locate_box(task), {groups[-1]: rows_at_once}
        with loop_over_box(b, box, widths, Point(), widths, may_leave_box=True) as (at, row):
            # Arrays are ordered by the names of their axes, and the rows must come first.
            lanes = row.list_register_axes(b)
            row = row.substitute({lane: RegisterAxis("row", lane.extent).expr for lane in lanes})
            inner = box[-1]
            next_row = row.along(inner.group, inner.start + at[inner.group] + 1)
            VectorizedRow(evaluator, spec, row, next_row, vector_width).compute()
    return ScheduledKernel(b, grid.count)


def _count_task_elements(spec: MapReduce) -> int:
    """Return a task's elements. Those with several functions each, as an LSTM's gates, take longer."""
    nodes = scalar.walk(spec.roots, stop=lambda node: bool(node.bound_axes))
    count = sum(isinstance(x, scalar.Apply) and x.op in LONG_LATENCY_OPS for x in nodes)
    return TASK_ELEMENTS // 4 if count >= 3 and not spec.columns else TASK_ELEMENTS


def _block_rows(spec: MapReduce, groups: Sequence[AxisGroup], multiple: int) -> BlockGrid:
    """Cut the rows into tasks. Outside a symbolic length, the host works out how many a task takes."""
    length = max(list_row_lengths(spec), key=hint)
    limit, extents = _count_task_elements(spec) // length, [num_points(group) for group in groups]
    if not is_symbolic(length, *extents[1:]):
        return BlockGrid.fit(groups, limit, multiple)
    sizes: list[int] = []
    for extent in reversed(extents):
        size = round_up(maximum(limit, 1), 1 if sizes else multiple)
        sizes.insert(0, size if is_symbolic(size, extent) else min(size, extent))
        limit //= extent
    return BlockGrid(tuple(groups), tuple(sizes))


def _count_rows_at_once(spec: MapReduce, group: AxisGroup) -> int:
    """Count the rows to sum side by side. That pays if they share a long operand, as a GEMV's do."""
    reductions = scalar.find_reductions(spec.roots)
    if spec.columns or len(reductions) != 1 or hint(num_points(group)) < SHARING_ROWS:
        return 1
    (node,) = reductions
    loads = scalar.find_loads([node.body])
    is_shared = any(x.vars.isdisjoint(group) and x.vars >= set(node.axes) for x in loads)
    is_plain = not any(x.predicate for x in loads) and has_uniform_stride(group, spec.indices)
    is_long_sum = (
        node.combiner in ("arith.addf", "arith.addi") and hint(num_points(node.axes)) > SHORT_ROW
    )
    return SHARING_ROWS if is_shared and is_plain and is_long_sum else 1


def _build_across_rows(spec: MapReduce, cpu: Cpu, vector_width: int) -> ScheduledKernel:
    evaluator, indices = CpuEvaluator(cpu), spec.indices
    b, rows_per_task = evaluator.b, TASK_ELEMENTS // measure_longest_row(spec)
    if not scalar.find_reductions(spec.roots) and (transposed_axes := find_transposition(spec)):
        read, written = map(tuple, transposed_axes)
        grid = _block_transpose(spec, read, written, rows_per_task)
        widths = {group: _fit_vector_width(group, TRANSPOSE_TILE) for group in (read, written)}
    else:
        groups = merge_axes(spec.rows, indices)
        widths = {groups[-1]: _fit_vector_width(groups[-1], vector_width)}
        grid = _block_rows(spec, groups, widths[groups[-1]])
    may_overlap = [group for group in widths if has_uniform_stride(group, indices)]
    if updates_in_place(spec):
        may_overlap = []
    with b.parallel(grid.count) as task:
        box = grid.locate_box(task)
        with loop_over_box(b, box, widths, Point(), may_overlap, may_leave_box=True) as (_, point):
            _compute_row_per_lane(evaluator, spec, point)
    return ScheduledKernel(b, grid.count)


def _block_transpose(
    spec: MapReduce, read: AxisGroup, written: AxisGroup, task_size: int
) -> BlockGrid:
    """Block a transpose whose source is contiguous along `read`, and its result along `written`."""
    other_axes = [axis for axis in spec.rows if axis not in read + written]
    length = max(MIN_TRANSPOSED_LENGTH, task_size // hint(num_points(read)))
    inner = BlockGrid.fit([written], length, TRANSPOSE_TILE)
    outer_groups = [*merge_axes(other_axes, spec.indices), read]
    outer = BlockGrid.fit(outer_groups, task_size // inner.size, TRANSPOSE_TILE)
    return BlockGrid(outer.groups + inner.groups, outer.sizes + inner.sizes)


def _fit_vector_width(group: AxisGroup, limit: int) -> int:
    """Return a power of two that fits in a group. Up to 3 elements take one masked vector."""
    length = num_points(group)
    if is_symbolic(length):
        return min(limit, previous_power_of_two(max(hint(length), MIN_VECTORIZED_ROW)))
    if length <= 3:
        return min(limit, next_power_of_two(length))
    return min(limit, previous_power_of_two(length))


def _compute_row_per_lane(evaluator: CpuEvaluator, spec: MapReduce, point: Point) -> None:
    """Emit plain loops over each reduction and over the columns, for the rows that `point` places."""
    b, given = evaluator.b, dict[Scalar, Value]()
    lanes = point.list_register_axes(b)
    for node in scalar.find_reductions(spec.roots):
        combiner = KeyedCombiner.choose(node, evaluator.cpu)
        acc = IterArg(b.constant(combiner.dtype, combiner.identity, lanes))
        axes = order_by_stride(node.axes, node.body)
        with (
            _loop_over_axes(b, point, axes, node.combiner, [acc]) as here,
            _skip_padding(b, node, here, acc),
        ):
            term = evaluator.evaluate(node.body, here, given)
            acc.value = b.apply(combiner.name, acc.value, combiner.encode(term))
        given[node] = combiner.decode(acc.value)
    with _loop_over_axes(b, point, spec.columns) as here:
        evaluator.store(spec.stores, here, given)


def _skip_padding(
    b: Builder, node: Reduce, point: Point, acc: IterArg
) -> AbstractContextManager[None]:
    """Branch around a term that is padding in all lanes, if that leaves the reduction as it is."""
    inside, fill = find_padding(node.body)
    checks = [check for check in simplify_predicate(inside, point.at) if not b.axes_of(check.index)]
    if not checks or fill != scalar.identity(node.combiner, node.type):
        return nullcontext()
    return b.if_then(b.test_predicate(tuple(checks)), [acc])


@contextmanager
def _loop_over_axes(
    b: Builder, point: Point, axes: Sequence[Var], combiner: str = "", accs: Sequence[IterArg] = ()
) -> Iterator[Point]:
    with ExitStack() as loops:
        for i, axis in enumerate(axes):
            loop = loop_to_reduce(b, axis.extent, combiner, accs, num_points(axes[i + 1 :]))
            point = point.along([axis], loops.enter_context(loop))
        yield point
