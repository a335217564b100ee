"""This module computes one row of a softmax, a norm or the like, with vectors along the row.

It makes one pass for each reduction, or for a few independent sums, and a last one for the stores. Main
memory is read once. What a later pass would compute again, such as a softmax's exponentials or a norm's
sum of two inputs, is cached in scratch memory. A symbolic row that may not fit there has a second,
plainer branch that caches nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes, MapReduce, order_by_stride
from mixr.algebra.scalar import Apply, Load, Reduce, Scalar
from mixr.dtypes import i1, i32
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    next_power_of_two,
    previous_power_of_two,
    sort_axes,
    split_static,
)
from mixr.schedules.common import elementary
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import is_nan
from mixr.schedules.common.traits import MAX_STRETCH, never_exceeds
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import merge_axes
from mixr.schedules.cpu.loops import loop_to_reduce
from mixr.schedules.cpu.softmax_patterns import SoftmaxMatcher, list_pass_nodes

MAX_CACHED_LENGTH = 1 << 16
"""A longer row computes its values again in each pass."""
MAX_CACHED_EXPONENTIALS = 1 << 21
"""Exponentials cost more than a trip to the shared cache, so more of them are kept."""
MAX_SUMS_IN_PASS = 3
MIN_MAX_COMPARISONS = {"arith.maximumf": "ogt", "arith.minimumf": "olt"}


class _Monoid(NamedTuple):
    """This is a way to combine a row's terms, and the value to start from."""

    combine: Callable[[Value, Value], Value]
    identity: float


class _RowAxes(NamedTuple):
    """Every pass of one length counts through these two axes, so that equal work is the same node.

    No vector crosses from one segment of a row to the next, as from one channel of a group norm.
    """

    segment: Var
    along: Var

    @property
    def position(self) -> Expr:
        return self.segment.expr * self.along.extent + self.along.expr


def _cut_into_segments(
    passes: Sequence[tuple[Axes, list[Expr]]], lanes: int
) -> dict[int, _RowAxes]:
    """Choose the axes for each length of row, from each pass's own axes and indices."""
    segments: dict[int, int] = {}
    for axes, indices in passes:
        uniform = num_points(merge_axes(axes, indices)[-1])
        segments[num_points(axes)] = sizes.gcd(uniform, segments.get(num_points(axes), 0))
    found: dict[int, _RowAxes] = {}
    for length, segment in segments.items():
        along = length if never_exceeds(segment, lanes - 1) else segment
        found[length] = _RowAxes(Var("segment", length // along), Var(f"along{length}", along))
    return found


def _list_pass_indices(roots: Sequence[Scalar]) -> list[Expr]:
    return [index for node in list_pass_nodes(roots) for index in node.indices]


def is_cheaper_in_one_task(spec: MapReduce) -> bool:
    """Tell whether a long row is a softmax or the like, which takes half again the work if it is split.

    Each part would take its exponentials twice, or without knowing that they cannot overflow.
    """
    bodies = [node.body for node in scalar.find_reductions(spec.roots)]
    has_exponentials = any(map(_is_exponential, list_pass_nodes(bodies)))
    return has_exponentials and 1 < hint(num_points(spec.columns)) <= MAX_CACHED_EXPONENTIALS


def _choose_room(length: int) -> int:
    """Return how many elements of a row to lay scratch memory out for."""
    most = find_upper_bound(length)
    if most is not None and (most <= MAX_CACHED_LENGTH or not sizes.is_symbolic(length)):
        return most
    if hint(length) <= MAX_CACHED_LENGTH // 2:
        return MAX_CACHED_LENGTH
    return max(hint(length), min(MAX_STRETCH * hint(length), MAX_CACHED_EXPONENTIALS))


def _is_exponential(node: Scalar) -> bool:
    return isinstance(node, Apply) and node.op == "math.exp"


def _skip_if_empty(
    b: Builder, count: int, state: Sequence[IterArg] = ()
) -> AbstractContextManager[None]:
    if not sizes.is_symbolic(count):
        return nullcontext()
    return b.if_then(b.index(ZERO + count) > 0, state)


def _test_new_lanes(b: Builder, lane: Var, first: int, count: int) -> Value:
    """Tell which lanes are the `count` from `first` on. They begin or end the vector."""
    if sizes.is_symbolic(first, count):
        number = b.index(lane.expr, i32) - b.index(ZERO + first).to(i32)
        return b.apply("arith.cmpi", number, b.index(ZERO + count).to(i32), flag="ult")
    return b.index(lane.expr, i32) >= first if first else b.index(lane.expr, i32) < count


class VectorizedRow:
    """This class emits the passes over the row at `point`, while it prefetches `next_row`."""

    def __init__(
        self,
        evaluator: CpuEvaluator,
        spec: MapReduce,
        point: Point,
        next_row: Point,
        vector_width: int,
    ):
        self.evaluator, self.b, self.point, self.next_row = evaluator, evaluator.b, point, next_row
        self.lanes = count_lanes(evaluator.cpu)
        self.unroll = vector_width // self.lanes
        terms = {
            node: order_by_stride(node.axes, node.body)
            for node in scalar.find_reductions(spec.roots)
        }
        passes = [(axes, _list_pass_indices([node.body])) for node, axes in terms.items()]
        stored = [index for store in spec.stores for index in store.indices]
        passes.append((spec.columns, stored + _list_pass_indices(spec.roots)))
        self.row_axes = _cut_into_segments(passes, self.lanes)

        def flatten(axes: Axes) -> dict[Var, Expr]:
            return delinearize_onto(self.row_axes[num_points(axes)].position, axes)

        self.bodies = {
            node: scalar.substitute(node.body, flatten(axes)) for node, axes in terms.items()
        }
        self.stores = [store.substitute(flatten(spec.columns)) for store in spec.stores]
        self.stored_values = [store.value for store in self.stores]
        self.store_axes = self.row_axes[num_points(spec.columns)]
        self.softmax = SoftmaxMatcher(self.bodies)
        self.reduced: dict[Scalar, Value] = {}
        """This has the result of each reduction so far."""
        self.cached: dict[Scalar, SSAValue] = {}
        """This has a scratch buffer for each node whose whole row an earlier pass has stored."""
        self.may_cache = True

    def compute(self) -> None:
        rooms = {length: _choose_room(length) for length in self._list_cached_lengths()}
        checks = [
            RangeCheck(ZERO + n, room + 1)
            for n, room in rooms.items()
            if not never_exceeds(n, room)
        ]
        if not checks:
            self._make_passes()
            return
        with self.b.if_then(self.b.test_predicate(tuple(checks))):
            self._make_passes()
        self.reduced, self.cached, self.may_cache, self.unroll = {}, {}, False, 1
        with self.b.or_else():
            self._make_passes()

    def _list_cached_lengths(self) -> Iterator[int]:
        """Yield the symbolic length of each pass that has something to cache."""
        if sizes.is_symbolic(*self.row_axes):
            for nodes, later in self._list_passes():
                axes = self.row_axes[num_points(nodes[0].axes)]
                if self._choose_cached_nodes([self.bodies[node] for node in nodes], axes, later):
                    yield num_points(axes)

    def _list_passes(self) -> Iterator[tuple[list[Reduce], list[Scalar]]]:
        """Yield the reductions of each pass, and what the passes after it compute."""
        waiting = list(self.bodies)
        while waiting:
            nodes = self._choose_next_pass(waiting)
            waiting = [node for node in waiting if node not in nodes]
            yield nodes, [*(self.bodies[node] for node in waiting), *self.stored_values]

    def _make_passes(self) -> None:
        for nodes, later in self._list_passes():
            results, which = self._reduce(nodes, later), RegisterAxis("a", len(nodes))
            for i, node in enumerate(nodes):
                self.reduced[node] = results.take({which: ZERO + i})
        self._store()

    def _choose_next_pass(self, waiting: Sequence[Reduce]) -> list[Reduce]:
        """Return the first reduction that waits. Sums that read the same memory share its pass."""
        first, *others = waiting

        def can_join(node: Reduce) -> bool:
            work = set(list_pass_nodes([self.bodies[node]]))
            is_alike = node.combiner == first.combiner == "arith.addf" and node.type is first.type
            is_alike &= num_points(node.axes) == num_points(first.axes)
            shares_load = any(isinstance(x, Load) for x in work.intersection(first_work))
            return is_alike and shares_load and work.isdisjoint(waiting)

        first_work = list_pass_nodes([self.bodies[first]])
        return [first, *filter(can_join, others)][:MAX_SUMS_IN_PASS]

    def _reduce(self, nodes: Sequence[Reduce], later: Sequence[Scalar]) -> Value:
        """Emit the pass for some like reductions. `later` has what the passes after it compute.

        The result has an axis that counts the reductions, which sorts before all others.
        """
        b, evaluator, node = self.b, self.evaluator, nodes[0]
        axes, bodies = self.row_axes[num_points(node.axes)], [self.bodies[each] for each in nodes]
        which = RegisterAxis("a", len(nodes))
        to_cache = {
            each: b.allocate_scratch(each.type, _choose_room(num_points(axes)) + self.lanes)
            for each in self._choose_cached_nodes(bodies, axes, later)
        }
        is_slow = any(self.softmax.is_weight(each) for each in list_pass_nodes(bodies))

        def compute_term(segment: Expr, position: Expr) -> Value:
            point, given = self._prepare_position(bodies, axes, segment, position)
            if is_slow:
                self._prefetch(axes, segment, position)
            for each, buffer in to_cache.items():
                value = evaluator.evaluate(each, point, given)
                evaluator.memory.store(value, buffer, axes.position.substitute(point.at))
            terms = [evaluator.evaluate(body, point, given) for body in bodies]
            if len(terms) == 1:
                return terms[0]
            lanes = sort_axes(axis for term in terms for axis in term.axes)
            return b.concat([term.broadcast(lanes) for term in terms], (which, *lanes))

        def combine_terms(monoids: Sequence[_Monoid], unroll: int = self.unroll) -> list[Value]:
            return self._combine_terms(node, which, compute_term, monoids, unroll)

        def compare_and_select(x: Value, y: Value) -> Value:
            return b.apply("arith.cmpf", x, y, flag=MIN_MAX_COMPARISONS[node.combiner]).select(x, y)

        identity = scalar.identity(node.combiner, node.type)
        exact = _Monoid(lambda x, y: b.apply(node.combiner, x, y), identity)
        # This minimum or maximum is one instruction, but it loses a NaN and the sign of a zero.
        fast = _Monoid(compare_and_select, identity)
        if self.softmax.is_only_a_shift(node, self.stored_values):
            # The weights carry a NaN, and ignore a zero's sign.
            (result,) = combine_terms([fast])
        elif node.combiner not in MIN_MAX_COMPARISONS or never_exceeds(
            num_points(axes), 4 * self.lanes - 1
        ):
            (result,) = combine_terms([exact])
        else:
            # A sum beside it shows any NaN. Then, or for a zero, the pass is done again exactly.
            monoids = [fast, _Monoid(Value.__add__, 0)]
            extreme, checksum = combine_terms(monoids)
            checked = IterArg(extreme)
            with b.if_then(extreme.equals(0) | is_nan(checksum), [checked]):
                (checked.value,) = combine_terms([exact], unroll=1)
            result = checked.value
        self.cached |= to_cache
        return result

    def _combine_terms(
        self,
        node: Reduce,
        which: Var,
        compute_term: Callable[[Expr, Expr], Value],
        monoids: Sequence[_Monoid],
        unroll: int,
    ) -> list[Value]:
        """Reduce a row by each monoid. `which` counts the reductions that share the pass."""
        b, (segments, along) = self.b, self.row_axes[num_points(node.axes)]
        most = find_upper_bound(along.extent) or self.lanes * unroll
        lane = RegisterAxis("z", min(self.lanes, next_power_of_two(most)))
        acc_axes = [which, *self.point.list_register_axes(b), lane]
        accs = [IterArg(b.constant(node.type, monoid.identity, acc_axes)) for monoid in monoids]
        vectors, tail = divmod(along.extent, lane.extent)
        unrolled = RegisterAxis("y", max(1, min(unroll, most // lane.extent)))
        iterations, single_vectors = divmod(vectors, unrolled.extent)

        def add_term(term_for: Callable[[_Monoid], Value]) -> None:
            for acc, monoid in zip(accs, monoids):
                acc.value = monoid.combine(term_for(monoid), acc.value)

        # Each segment has an unrolled loop, then single vectors, then the tail.
        steps = iterations + single_vectors + (tail != 0)
        with loop_to_reduce(b, segments.extent, node.combiner, accs, steps) as segment:
            if iterations != 0:
                with loop_to_reduce(b, iterations, node.combiner, accs) as i:
                    vector = i * unrolled.extent + unrolled.expr
                    term = compute_term(segment, vector * lane.extent + lane.expr)
                    add_term(lambda monoid: term.reduce(monoid.combine, [unrolled]))
            if single_vectors != 0:
                with b.loop(single_vectors, accs) as i:
                    vector = i + iterations * unrolled.extent
                    term = compute_term(segment, vector * lane.extent + lane.expr)
                    add_term(lambda _: term)
            if tail != 0:
                # If the segment is long enough, the last vector is shifted back to end with it.
                start = sizes.maximum(along.extent - lane.extent, 0)
                with _skip_if_empty(b, tail, accs):
                    term = compute_term(segment, lane.expr + start)
                    is_new = _test_new_lanes(b, lane, vectors * lane.extent - start, tail)
                    add_term(lambda monoid: is_new.select(term, monoid.identity))
        return [acc.value.reduce(combine, [lane]) for acc, (combine, _) in zip(accs, monoids)]

    def _store(self) -> None:
        """Emit the last pass: an unrolled loop, then single vectors, then one that is shifted back."""
        axes, length = self.store_axes, self.store_axes.along.extent

        def store_vector(segment: Expr, first: Expr, width: int) -> None:
            position = first + RegisterAxis("z", width).expr
            point, given = self._prepare_position(self.stored_values, axes, segment, position)
            self.evaluator.store(self.stores, point, given)

        most, done = find_upper_bound(length) or self.lanes, 0
        lanes = min(self.lanes, previous_power_of_two(most))
        with self.b.loop(axes.segment.extent) as segment:
            for width in dict.fromkeys([lanes * self.unroll, lanes]):
                if (iterations := length // width - done // width) != 0:
                    with self.b.loop(iterations) as i:
                        store_vector(segment, i * width + done, width)
                done += iterations * width
            if done != length:
                with _skip_if_empty(self.b, length - done):
                    store_vector(segment, ZERO + sizes.maximum(length - lanes, 0), lanes)

    def _list_uncached_work(self, roots: Sequence[Scalar]) -> list[Scalar]:
        """List a pass's nodes, down to those that are cached."""
        return list_pass_nodes(roots, stop=lambda node: node in self.cached)

    def _choose_cached_nodes(
        self, bodies: Sequence[Scalar], axes: _RowAxes, later: Sequence[Scalar]
    ) -> list[Scalar]:
        """Choose the nodes of a pass that later ones need too, and that cost more than a load."""
        if not self.may_cache:
            return []
        axis, room = axes.along, _choose_room(num_points(axes))
        computed = {node for node in self._list_uncached_work(bodies) if axis in node.vars}
        needed_later = list_pass_nodes(later, stop=lambda node: node in computed)
        shared = [node for node in needed_later if node in computed and node not in self.cached]
        if room > MAX_CACHED_LENGTH:
            is_cached = room <= MAX_CACHED_EXPONENTIALS
            return [node for node in shared if is_cached and _is_exponential(node)]
        return [node for node in shared if node.type is not i1 and self._is_costly(node, axis)]

    def _is_costly(self, root: Scalar, axis: Var) -> bool:
        """Tell whether a node takes several loads, a slow op, or a gather."""
        work = [node for node in self._list_uncached_work([root]) if axis in node.vars]
        loads = [node for node in work if isinstance(node, Load) or node in self.cached]
        ops = [node.op for node in work if isinstance(node, Apply)]
        has_slow_op = any(op.startswith("math") or op == "arith.divf" for op in ops)
        return len(loads) > 1 or has_slow_op or any(node.bound_axes for node in work)

    def _prepare_position(
        self, roots: Sequence[Scalar], axes: _RowAxes, segment: Expr, position: Expr
    ) -> tuple[Point, dict[Scalar, Value]]:
        """Return a position's point, and the nodes that are cached or have a cheaper form there."""
        evaluator, given = self.evaluator, {**self.reduced}
        point = self.point.along([axes.segment], segment).along([axes.along], position)
        for node in self._list_uncached_work(roots):
            if node in self.cached:
                given[node] = evaluator.memory.load(
                    self.cached[node], axes.position.substitute(point.at)
                )
            elif self.softmax.is_weight(node):
                exponent = evaluator.evaluate(node.args[0], point, given)
                given[node] = elementary.exp_nonpositive(exponent)
            elif self._can_use_reciprocal(node, axes.along):
                dividend, divisor = (evaluator.evaluate(arg, point, given) for arg in node.args)
                given[node] = dividend * (1 / divisor)
        return point, given

    def _can_use_reciprocal(self, node: Scalar, axis: Var) -> bool:
        """Tell whether a node divides by a row's root or softmax sum, whose reciprocal is normal."""
        if not isinstance(node, Apply) or node.op != "arith.divf":
            return False
        divisor = node.args[1]
        if isinstance(divisor, Apply) and divisor.op == "math.sqrt":
            # Another kernel may compute any other root too, and must get the same quotient.
            return axis not in divisor.vars and bool(scalar.find_reductions([divisor]))
        return self.softmax.is_sum_of_weights(divisor)

    def _prefetch(self, axes: _RowAxes, segment: Expr, position: Expr) -> None:
        """Prefetch this row's results and the next row's inputs, during a pass bound by arithmetic.

        The passes before and after it would otherwise only wait for memory.
        """
        lanes, first = split_static(position)
        if not first.terms:
            return
        nodes = list_pass_nodes(list(self.bodies.values()))
        accesses = [
            (x.buffer, x.offset, x.type, self.next_row) for x in nodes if isinstance(x, Load)
        ]
        accesses += [(s.buffer, s.offset, s.value.type, self.point) for s in self.stores]
        low, high = lanes.bounds
        for buffer, offset, dtype, row in accesses:
            differs_by_row = not offset.vars <= set(axes)
            if differs_by_row and offset.stride(axes.along) == 1:
                for lane in range(low, high + 1, CACHE_LINE_BYTES // dtype.bytes):
                    at = offset.substitute(
                        {**row.at, axes.segment: segment, axes.along: first + lane}
                    )
                    self.b.prefetch(self.b.argument(buffer), at)
