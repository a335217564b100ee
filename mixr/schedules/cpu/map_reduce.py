"""A map_reduce kernel on a CPU. Vectors run along its rows, or else hold one row in each lane."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import MapReduce, order_by_stride
from mixr.algebra.scalar import Scalar
from mixr.schedules.builder import IterArg, Value, next_power_of_two, previous_power_of_two
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import find_transposition, measure_longest_row, runs_along_rows
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Blocks, Group, grouped, indices_of, is_even, sweep
from mixr.schedules.cpu.epilogue import vectors_for
from mixr.schedules.cpu.long_rows import Row, reducing
from mixr.schedules.cpu.staging import SQUARE, distance
from mixr.targets import Cpu

TASK_ELEMENTS = 1 << 14
"""Work in one task: enough to pay for handing it to a thread."""
SHORTEST_ROW = 8
TRANSPOSED_RUN = 64
"""A task's part of the side of a transposition that is written."""


def map_reduce(spec: MapReduce, cpu: Cpu) -> Iterator[Candidate]:
    lanes, reduces = cpu.vector_bytes // 4, bool(scalar.find_reductions(spec.roots))
    if measure_longest_row(spec) >= SHORTEST_ROW and not (reduces and _has_near_rows(spec)):
        return enumerate_candidates(
            partial(_along_rows, spec, cpu), vector_width=(4 * lanes, 2 * lanes, lanes)
        )
    vectors = 4 if reduces else vectors_for(spec.roots)
    edges = (guard.index.vars for load in scalar.find_loads(spec.roots) for guard in load.predicate)
    if reduces and any(not axes.isdisjoint(spec.rows[-1:]) for axes in edges):
        vectors = 1  # Each vector that touches the padding is slow.
    return enumerate_candidates(
        partial(_across_rows, spec, cpu), vector_width=(lanes * n for n in (vectors, 1, 2, 4))
    )


def _has_near_rows(spec: MapReduce) -> bool:
    """Whether a vector is better filled by neighbouring rows, as it is for a pool's small window."""
    node = max(scalar.find_reductions(spec.roots), key=lambda node: num_points(node.axes))
    run = grouped(order_by_stride(node.axes, node.body), indices_of(node.body))[-1]
    is_window = num_points(run) < SHORTEST_ROW and distance(node.body, spec.rows) <= 4
    return is_window or runs_along_rows(spec)


def _along_rows(spec: MapReduce, cpu: Cpu, vector_width: int) -> Scheduled:
    core, one = Core(cpu), cpu.vector_bytes // 4
    blocks = Blocks.fit(
        grouped(spec.rows, spec.indices), TASK_ELEMENTS // measure_longest_row(spec)
    )
    with (
        core.b.parallel(blocks.count) as task,
        sweep(core.b, box := blocks.box(task), {}, Point()) as (at, row),
    ):
        following = row.along(box[-1].group, box[-1].start + at[box[-1].group] + 1)
        Row(core, spec, row, following, one, vector_width // one).compute()
    return Scheduled(core.b, blocks.count)


def _across_rows(spec: MapReduce, cpu: Cpu, vector_width: int) -> Scheduled:
    core, indices, most = Core(cpu), spec.indices, TASK_ELEMENTS // measure_longest_row(spec)
    crossing = None if scalar.find_reductions(spec.roots) else find_transposition(spec)
    if crossing:
        read, written = map(tuple, crossing)
        others = grouped([axis for axis in spec.rows if axis not in read + written], indices)
        run = Blocks.fit([written], max(TRANSPOSED_RUN, most // num_points(read)), SQUARE)
        rest = Blocks.fit([*others, read], most // run.size, SQUARE)
        blocks = Blocks(rest.groups + run.groups, rest.sizes + run.sizes)
        widths = {group: _width(group, SQUARE) for group in (read, written)}
    else:
        groups = grouped(spec.rows, indices)
        widths = {groups[-1]: _width(groups[-1], vector_width)}
        blocks = Blocks.fit(groups, most, widths[groups[-1]])
    even = [group for group in widths if is_even(group, indices)]
    with (
        core.b.parallel(blocks.count) as task,
        sweep(core.b, blocks.box(task), widths, Point(), even, reach_back=True) as (_, point),
    ):
        _lanes(core, spec, point)
    return Scheduled(core.b, blocks.count)


def _width(group: Group, most: int) -> int:
    length = num_points(group)
    return min(most, previous_power_of_two(length) if length > 3 else next_power_of_two(length))


def _lanes(core: Core, spec: MapReduce, point: Point) -> None:
    b, given = core.b, dict[Scalar, Value]()
    held = [axis for position in point.at.values() for axis in b.axes_of(position)]

    def nest(loops: ExitStack, axes: Sequence[Var], combiner: str, state: list[IterArg]) -> Point:
        here = point
        for i, axis in enumerate(axes):
            loop = reducing(b, axis.extent, combiner, state, num_points(axes[i + 1 :]))
            here = here.along([axis], loops.enter_context(loop))
        return here

    for node in scalar.find_reductions(spec.roots):
        total = IterArg(b.constant(node.type, scalar.identity(node.combiner, node.type), held))
        with ExitStack() as loops:
            here = nest(loops, order_by_stride(node.axes, node.body), node.combiner, [total])
            total.value = b.apply(node.combiner, total.value, core.value(node.body, here, given))
        given[node] = total.value
    with ExitStack() as loops:
        core.store(spec.stores, nest(loops, spec.columns, "", []), given)
