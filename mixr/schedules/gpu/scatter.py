"""This GPU schedule gives each element of a scatter's result to one thread, so it needs no atomics.

If the updates are few, the thread tests each of them. Otherwise earlier launches sort them by
target, stably, and the thread finds its own segment of that order by binary search. Either way the
result is written once, in the order of its memory.

One target may get most of the updates. So further launches combine each aligned run of 32 that has
a single target, then each run of 32 of those, and so on. A long segment is made of few such pieces.

A scatter in place has a thread for each update instead. The last update of a target writes it.
If the indices count up from some start, as those of a cache's new rows do, finding that takes no sort.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import hint
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import (
    Expr,
    Predicate,
    RangeCheck,
    Var,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Scatter, Store, TopK, order_by_stride
from mixr.algebra.scalar import Apply, Index, Scalar
from mixr.dialects.migraphx.scalars import clamp_index
from mixr.dtypes import i1, i64
from mixr.schedules.builder import IterArg, RegisterAxis, Value
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.merge_ranks import count_bits
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import never_exceeds
from mixr.schedules.gpu import topk
from mixr.schedules.gpu.common.row_threads import launch_map
from mixr.schedules.gpu.common.streaming import VECTOR_BYTES, list_pdl_choices
from mixr.targets import Gpu

FEW_UPDATES, MAX_UNSORTED = 16, 256
"""By default, more updates than the first are sorted. More than the second always are."""
COUNTING_OPS = "arith.addi", "arith.extsi", "arith.trunci"
RUN_BITS = 5
"""A partial result combines 2^5 updates, or partial results of the level below."""
MAX_SERIAL = 512
"""The top level has at most so many partial results."""


def list_candidates(spec: Scatter, gpu: Gpu) -> Iterator[Candidate]:
    count = num_points(spec.updates)
    full = VECTOR_BYTES // min(store.value.type.bytes for store in spec.stores)
    has_choice = never_exceeds(count, MAX_UNSORTED)
    sorts = hint(count) > FEW_UPDATES or not has_choice
    if updates_in_place(spec) and not spec.combiner and _counts_up(spec):
        has_choice = sorts = False
    return enumerate_candidates(
        partial(_build_in_place if updates_in_place(spec) else _build, spec, gpu),
        sort=(sorts, not sorts) if count != 1 and has_choice else (sorts,),
        vector_width=(full, 2 * full, max(1, full // 2)),
        threads=(256, 128),
        pdl=list_pdl_choices(gpu),
    )


def _build(
    spec: Scatter, gpu: Gpu, sort: int, vector_width: int, threads: int, pdl: int
) -> ScheduledKernel:
    launches = Launches()
    axes = order_by_stride(spec.batch + spec.targets + spec.columns, spec.stores[0].offset)
    # The elements of a vector must share their segment.
    can_vectorize = axes and (not sort or axes[-1] in spec.columns)
    multiple = sizes.find_multiple(axes[-1].extent) if can_vectorize else 1
    lane = RegisterAxis("z", math.gcd(vector_width, multiple))
    segments = _SortedUpdates(launches, spec, gpu, pdl) if sort else None
    shape = (num_points(axes) // lane.extent,)
    with launch_map(launches, pdl, shape, threads) as (evaluator, (vector,)):
        point = Point().along(axes, vector * lane.extent + lane.expr)
        acc = IterArg(evaluator.evaluate(spec.initial, point).broadcast([lane]))
        target = evaluator.b.index(flatten(spec.targets).substitute(point.at), spec.position.type)
        if segments:
            segments.apply(evaluator, point, target, acc)
        else:
            _test_each_update(evaluator, spec, point, target, acc)
        evaluator.store(spec.stores, point, {spec.acc: acc.value})
    return launches.finish_with_last_as_main()


def _build_in_place(
    spec: Scatter, gpu: Gpu, sort: int, vector_width: int, threads: int, pdl: int
) -> ScheduledKernel:
    launches, own = Launches(), Var("own", num_points(spec.updates))
    order = order_by_stride(spec.batch + spec.targets + spec.columns, spec.stores[0].offset)
    first = next((i for i, axis in enumerate(order) if axis in spec.targets), 0)
    axes = (*order[:first], own, *(axis for axis in order[first:] if axis not in spec.targets))
    multiple = sizes.find_multiple(axes[-1].extent) if axes[-1] in spec.columns else 1
    lane = RegisterAxis("z", math.gcd(vector_width, multiple))
    segments = _SortedUpdates(launches, spec, gpu, pdl) if sort else None
    shape = (num_points(axes) // lane.extent,)
    with launch_map(launches, pdl, shape, threads) as (evaluator, (vector,)):
        b, point = evaluator.b, Point().along(axes, vector * lane.extent + lane.expr)
        number = point.at[own]
        if segments:
            target, is_last = segments.find_target(evaluator, point, number)
        else:
            target, is_last = _find_target(evaluator, spec, point, number)
        with b.if_then(is_last) if own.extent != 1 else nullcontext():
            there = point.along(spec.targets, b.bind_variable(target, num_points(spec.targets)))
            if spec.combiner:
                acc = IterArg(evaluator.evaluate(spec.initial, there).broadcast([lane]))
                if segments:
                    segments.apply(evaluator, there, target, acc)
                else:
                    _test_each_update(evaluator, spec, there, target, acc)
                value = acc.value
            elif segments:
                value = segments.read_item(evaluator, point, 0, number)
            else:
                value = evaluator.evaluate(spec.update, point.along(spec.updates, number))
            evaluator.store(spec.stores, there, {spec.acc: value})
    return launches.finish_with_last_as_main()


def _counts_up(spec: Scatter) -> bool:
    """Tell whether each index is one more than the last, before it is clamped to the targets."""

    def counts(node: Scalar) -> bool:
        if isinstance(node, Index):
            return (node.index - flatten(spec.updates)).vars.isdisjoint(spec.updates)
        if not isinstance(node, Apply) or node.op not in COUNTING_OPS or node.type.bits < 32:
            return False
        moving = [arg for arg in node.args if not arg.vars.isdisjoint(spec.updates)]
        return len(moving) == 1 and counts(moving[0])

    indices = (node for node in scalar.walk([spec.position]) if node.type is i64 and counts(node))
    return any(clamp_index(x, i64, num_points(spec.targets)) is spec.position for x in indices)


def _find_target(
    evaluator: Evaluator, spec: Scatter, point: Point, own: Expr
) -> tuple[Value, Value]:
    """Return the target of one update, and whether no later update has that one too."""
    b, count = evaluator.b, num_points(spec.updates)
    target = evaluator.evaluate(spec.position, point.along(spec.updates, own))
    if _counts_up(
        spec
    ):  # Targets repeat only where indices clamp, or go from negative to positive.
        is_last = b.constant(i1, 1)
        for distance in 1, num_points(spec.targets):
            exists = simplify_predicate([RangeCheck(own + distance, count)])
            if not any(check.never for check in exists):
                later = evaluator.evaluate(spec.position, point.along(spec.updates, own + distance))
                is_last &= (b.test_predicate(exists) & later.equals(target)).equals(0)
        return target, is_last
    last = IterArg(b.index(own, dtype := b.type_for(count)))
    with b.loop(count, [last]) as number:
        hits = evaluator.evaluate(spec.position, point.along(spec.updates, number)).equals(target)
        last.value = hits.select(b.index(number, dtype), last.value)
    return target, last.value.equals(b.index(own, dtype))


def _test_each_update(
    evaluator: Evaluator, spec: Scatter, point: Point, target: Value, acc: IterArg
) -> None:
    b = evaluator.b
    with b.loop(num_points(spec.updates), [acc]) as number:
        here = point.along(spec.updates, number)
        hits = evaluator.evaluate(spec.position, here).equals(target)
        with b.if_then(hits.reduce("arith.ori", hits.axes), [acc]):
            update = evaluator.evaluate(spec.update, here)
            if spec.combiner:
                update = b.apply(spec.combiner, acc.value, update)
            acc.value = hits.select(update, acc.value)


class _SortedUpdates:
    """This class adds the launches that sort the updates and combine runs of them, and reads those."""

    def __init__(self, launches: Launches, spec: Scatter, gpu: Gpu, pdl: int):
        self.spec, self.count = spec, num_points(spec.updates)
        rank, lines = Var("rank", self.count), num_points(spec.batch)
        sort = TopK(
            (), order_by_stride(spec.batch, spec.position), (rank,), spec.updates, spec.position
        )
        self.targets = launches.allocate(sort.value.type, lines * self.count)
        self.numbers = launches.allocate(sort.position.type, lines * self.count)
        """These have the target and the number of each update, in the sorted order."""
        offset = flatten((*spec.batch, rank))
        stores = Store(sort.value, self.targets, offset), Store(sort.position, self.numbers, offset)
        sort = replace(sort, stores=stores)
        topk.add_launches(launches, sort, gpu, replace(topk.choose_tiling(sort, gpu), pdl=pdl))

        self.levels: list[SSAValue] = []
        """Each level has a partial result for each run of the level below, if that has one target."""
        while spec.combiner and hint(self._count_items(len(self.levels))) > MAX_SERIAL:
            self._add_level(launches, pdl)

    def _count_items(self, level: int) -> int:
        """Count the updates at level 0, and the partial results at any other. A level is never empty."""
        return sizes.maximum(self.count // (1 << RUN_BITS * level), 1)

    def _locate(self, point: Point, count: int, item: Expr) -> Expr:
        return flatten(self.spec.batch).substitute(point.at) * count + item

    def _locate_partial(self, point: Point, level: int, item: Expr) -> Expr:
        columns, start = self.spec.columns, self._locate(point, self._count_items(level), item)
        return start * num_points(columns) + flatten(columns).substitute(point.at)

    def _look_up(
        self,
        evaluator: Evaluator,
        table: SSAValue,
        point: Point,
        place: Expr,
        exists: Predicate = (),
    ) -> Value:
        offset = self._locate(point, self.count, place)
        return evaluator.memory.load(evaluator.b.argument(table), offset, exists)

    def read_item(self, evaluator: Evaluator, point: Point, level: int, item: Expr) -> Value:
        b = evaluator.b
        if level:
            buffer = b.argument(self.levels[level - 1])
            return evaluator.memory.load(buffer, self._locate_partial(point, level, item))
        number = b.bind_variable(self._look_up(evaluator, self.numbers, point, item), self.count)
        return evaluator.evaluate(self.spec.update, point.along(self.spec.updates, number))

    def _add_level(self, launches: Launches, pdl: int) -> None:
        spec, level, run = self.spec, len(self.levels) + 1, 1 << RUN_BITS
        lines, items, columns = (
            num_points(spec.batch),
            self._count_items(level),
            num_points(spec.columns),
        )
        self.levels.append(launches.allocate(spec.acc.type, lines * items * columns))
        width = math.gcd(sizes.find_multiple(spec.columns[-1].extent), 4) if spec.columns else 1
        lane, span = RegisterAxis("z", width), run**level
        shape = lines, items, columns // width
        with launch_map(launches, pdl, shape) as (evaluator, (line, item, vector)):
            b = evaluator.b
            point = Point().along(spec.batch, line).along(spec.columns, vector * width + lane.expr)
            exists = simplify_predicate([RangeCheck(item * span + span - 1, self.count)])
            first, last = (
                self._look_up(evaluator, self.targets, point, item * span + end, exists)
                for end in (0, span - 1)
            )
            has_one_target = first.equals(last)
            with b.if_then(has_one_target & b.test_predicate(exists) if exists else has_one_target):
                assert spec.combiner
                identity = scalar.identity(spec.combiner, spec.acc.type)
                acc = IterArg(b.constant(spec.acc.type, identity, [lane]))
                with b.loop(run, [acc]) as i:
                    term = self.read_item(evaluator, point, level - 1, item * run + i)
                    acc.value = b.apply(spec.combiner, acc.value, term)
                offset = self._locate_partial(point, level, item)
                evaluator.memory.store(acc.value, b.argument(self.levels[-1]), offset)

    def find_target(self, evaluator: Evaluator, point: Point, place: Expr) -> tuple[Value, Value]:
        """Return the target at a place of the sorted order, and whether its segment ends there."""
        b, has_next = evaluator.b, simplify_predicate([RangeCheck(place + 1, self.count)])
        target = self._look_up(evaluator, self.targets, point, place)
        following = self._look_up(evaluator, self.targets, point, place + 1, has_next)
        return target, (b.test_predicate(has_next) & following.equals(target)).equals(0)

    def apply(self, evaluator: Evaluator, point: Point, target: Value, acc: IterArg) -> None:
        """Apply to `acc` the updates that name a target."""
        b = evaluator.b

        def read_target(place: Value) -> Value:
            return self._look_up(evaluator, self.targets, point, b.bind_variable(place, self.count))

        def count_leading(holds: Callable[[Value], Value]) -> Value:
            """Count the sorted targets for which something holds, by binary search."""
            dtype = b.type_for(2 * self.count)
            found = IterArg(b.constant(dtype, 0))

            def advance(step: Value | int) -> None:
                probe = (found.value + step).min(self.count)
                found.value = holds(read_target(probe - 1)).select(probe, found.value)

            if not sizes.is_symbolic(self.count):
                for bit in reversed(range(self.count.bit_length())):
                    advance(1 << bit)
                return found.value
            b.require_room(dtype, 2 * self.count)
            bits = b.index(count_bits(b, self.count), dtype)
            with b.for_range(b.constant(dtype, 0), bits, 1, [found]) as i:
                advance(b.constant(dtype, 1) << bits - 1 - i)
            return found.value

        end = count_leading(lambda other: target >= other)
        # Outside the branch, the two searches wait for their loads together.
        start = count_leading(lambda other: target > other) if self.spec.combiner else end
        last = (end - 1).max(0)
        with b.if_then(read_target(last).equals(target), [acc]):
            if self.spec.combiner:
                self._combine_range(evaluator, point, 0, start, end, acc)
            else:
                acc.value = self.read_item(evaluator, point, 0, b.bind_variable(last, self.count))

    def _combine_range(
        self, evaluator: Evaluator, point: Point, level: int, start: Value, end: Value, acc: IterArg
    ) -> None:
        """Combine a range of a level's items in order. The level above supplies whole runs."""
        b = evaluator.b

        def combine_each(start: Value, end: Value) -> None:
            assert self.spec.combiner
            with b.for_range(start, end, 1, [acc]) as i:
                item = b.bind_variable(i, self._count_items(level))
                term = self.read_item(evaluator, point, level, item)
                acc.value = b.apply(self.spec.combiner, acc.value, term)

        if level == len(self.levels):
            combine_each(start, end)
            return
        first_run = (start + ((1 << RUN_BITS) - 1)) >> RUN_BITS
        end_run = (end >> RUN_BITS).max(first_run)
        combine_each(start, (first_run << RUN_BITS).min(end))
        self._combine_range(evaluator, point, level + 1, first_run, end_run, acc)
        combine_each(end_run << RUN_BITS, end)
