"""One row of a map_reduce kernel, with vectors along it: each reduction in turn, then the stores.

Memory is read once. What a later pass would compute again, such as a softmax's exponentials or a
norm's sum of two inputs, waits in scratch memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import MapReduce, Store, order_by_stride
from mixr.algebra.scalar import Apply, Load, Reduce, Scalar
from mixr.dtypes import i1, i32
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    split_static,
)
from mixr.schedules.common import elementary
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import LINE_BYTES, Core
from mixr.schedules.cpu.boxes import Span, known_below, steps

LONGEST_KEPT, LONGEST_SUM = 1 << 16, 128
EXTREMES = {"arith.maximumf": "ogt", "arith.minimumf": "olt"}


@contextmanager
def reducing(
    b: Builder, count: int, combiner: str, cells: Sequence[IterArg], terms: int = 1
) -> Iterator[Expr]:
    """A loop that combines so many `terms` a trip into cells.

    A long sum of floats is made of short ones, for accuracy.
    """
    if combiner != "arith.addf" or count * terms <= LONGEST_SUM:
        with b.loop(count, cells) as i:
            yield i
        return
    size = max(1, LONGEST_SUM // 2 // terms)
    with reducing(b, ceil_div(count, size), combiner, cells) as part:
        before, span = [cell.value for cell in cells], Span((Var("i", count),), size, part * size)
        for cell in cells:
            cell.value = b.constant(cell.value.dtype, 0, cell.value.axes)
        with steps(b, span.count(b), size, 1, cells) as i:
            yield known_below(b, span.start + i, count)
        for cell, earlier in zip(cells, before):
            cell.value += earlier


def _nodes(
    roots: Sequence[Scalar], stop: Callable[[Scalar], bool] = lambda _: False
) -> list[Scalar]:
    return scalar.walk(roots, stop=lambda node: bool(node.bound_axes) or stop(node))


def _is_weight(node: Scalar, bodies: dict[Reduce, Scalar]) -> bool:
    """Whether it is exp(x - max(x)), which is at most 1."""
    match node:
        case Apply(op="math.exp", operands=[Apply(op="arith.subf", operands=[x, Reduce() as top])]):
            return top.combiner == "arith.maximumf" and bodies.get(top) is x
    return False


class Row:
    def __init__(
        self, core: Core, spec: MapReduce, point: Point, following: Point, lanes: int, vectors: int
    ):
        """`following` is the next row, whose memory is fetched while this one is computed."""
        self.core, self.b, self.point, self.following = core, core.b, point, following
        self.lanes, self.vectors = lanes, vectors
        self.given: dict[Scalar, Value] = {}
        self.kept: dict[Scalar, SSAValue] = {}

        # Every pass counts through one axis, so that equal work is the same node in each.
        def along(axes: Sequence[Var]) -> dict[Var, Expr]:
            return delinearize_onto(Var("along", num_points(axes)).expr, axes)

        self.bodies = {
            node: scalar.substitute(node.body, along(order_by_stride(node.axes, node.body)))
            for node in scalar.find_reductions(spec.roots)
        }
        self.stores: list[Store] = [store.substitute(along(spec.columns)) for store in spec.stores]
        self.length = num_points(spec.columns)

    def compute(self) -> None:
        later = [*self.bodies.values(), *(store.value for store in self.stores)]
        for node, body in self.bodies.items():
            later.pop(0)
            self.given[node] = self._reduce(node, body, later)
        self._store()

    def _worth_keeping(self, body: Scalar, axis: Var, later: Sequence[Scalar]) -> list[Scalar]:
        ours = {node for node in _nodes([body], self.kept.__contains__) if axis in node.vars}

        def is_costly(node: Scalar) -> bool:
            work = [x for x in _nodes([node], self.kept.__contains__) if axis in x.vars]
            reads = sum(isinstance(x, Load) or x in self.kept for x in work)
            slow = (
                x.op.startswith("math") or x.op == "arith.divf"
                for x in work
                if isinstance(x, Apply)
            )
            return reads > 1 or any(slow) or any(x.bound_axes for x in work)

        shared = [node for node in _nodes(later, ours.__contains__) if node in ours]
        fit = [
            x
            for x in shared
            if x not in self.kept and x.type is not i1 and axis.extent <= LONGEST_KEPT
        ]
        return list(filter(is_costly, fit))

    def _values(
        self, roots: Sequence[Scalar], axis: Var, position: Expr
    ) -> tuple[Point, dict[Scalar, Value]]:
        """The point, and the nodes of `roots` that are not computed as they are written."""
        core, point, given = self.core, self.point.along([axis], position), dict(self.given)
        for node in _nodes(roots, self.kept.__contains__):
            if node in self.kept:
                given[node] = core.memory.load(self.kept[node], position)
            elif _is_weight(node, self.bodies):
                given[node] = elementary.exp_to_one(core.value(node.args[0], point, given))
            elif (
                isinstance(node, Apply)
                and node.op == "arith.divf"
                and self._inverts(node.args[1], axis)
            ):
                x, divisor = (core.value(arg, point, given) for arg in node.args)
                given[node] = x * (1 / divisor)
        return point, given

    def _inverts(self, divisor: Scalar, axis: Var) -> bool:
        """Whether a row may be multiplied by its inverse: that of a root or a softmax's sum is normal."""
        is_root = isinstance(divisor, Apply) and divisor.op == "math.sqrt"
        return self._is_sum(divisor) or (is_root and axis not in divisor.vars)

    def _prefetch(self, axis: Var, position: Expr) -> None:
        """The passes before and after a slow one would only wait for memory."""
        fixed, first = split_static(position)
        loads = (x for x in _nodes(list(self.bodies.values())) if isinstance(x, Load))
        used = [(x.buffer, x.offset, x.type, self.following) for x in loads]
        used += [(s.buffer, s.offset, s.value.type, self.point) for s in self.stores]
        for buffer, offset, dtype, row in used:
            if first.terms and offset.stride(axis) == 1 and len(offset.vars) > 1:
                for ahead in range(fixed.bounds[0], fixed.bounds[1] + 1, LINE_BYTES // dtype.bytes):
                    at = offset.substitute({**row.at, axis: first + ahead})
                    self.core.memory.prefetch(self.b.argument(buffer), at)

    def _only_shifts(self, node: Reduce) -> bool:
        """Whether it is a softmax's maximum, and only what the weights' sum divides depends on it."""
        sums = [
            x for x in self.bodies if self._is_sum(x) and self.bodies[x].args[0].args[1] is node
        ]

        def is_share(x: Scalar) -> bool:
            match x:
                case (
                    Apply(
                        op="arith.mulf",
                        operands=[weight, Apply(op="arith.divf", operands=[_, total])],
                    )
                    | Apply(op="arith.divf", operands=[weight, total])
                ):
                    return total in sums and _is_weight(weight, self.bodies)
            return False

        others = [body for x, body in self.bodies.items() if x not in sums]
        return bool(sums) and node not in _nodes(
            [*others, *(s.value for s in self.stores)], is_share
        )

    def _is_sum(self, node: Scalar) -> bool:
        """Whether it is the sum of a softmax's weights."""
        if not isinstance(node, Reduce) or node.combiner != "arith.addf":
            return False
        return _is_weight(self.bodies[node], self.bodies)

    def _reduce(self, node: Reduce, body: Scalar, later: Sequence[Scalar]) -> Value:
        b, axis = self.b, Var("along", num_points(node.axes))
        room = axis.extent + self.lanes
        keeping = {
            x: b.allocate_scratch(x.type, room) for x in self._worth_keeping(body, axis, later)
        }

        def term(position: Expr) -> Value:
            point, given = self._values([body], axis, position)
            if any(_is_weight(x, self.bodies) for x in _nodes([body])):
                self._prefetch(axis, position)
            for kept, memory in keeping.items():
                self.core.memory.store(self.core.value(kept, point, given), memory, position)
            return self.core.value(body, point, given)

        def exact(a: Value, b: Value) -> Value:
            return a.b.apply(node.combiner, a, b)

        def quick(a: Value, b: Value) -> Value:
            return a.b.apply("arith.cmpf", a, b, flag=EXTREMES[node.combiner]).select(a, b)

        neutral = scalar.identity(node.combiner, node.type)
        if self._only_shifts(node):  # The weights carry a NaN, and ignore a zero's sign.
            (result,) = self._fold(axis, node, term, [(quick, neutral)], self.vectors)
        elif node.combiner not in EXTREMES or axis.extent < 4 * self.lanes:
            (result,) = self._fold(axis, node, term, [(exact, neutral)], self.vectors)
        else:
            # One instruction compares, but it loses a NaN and the sign of a zero. A sum shows the NaN.
            ways = [(quick, neutral), (Value.__add__, 0)]
            found, total = self._fold(axis, node, term, ways, self.vectors)
            cell = IterArg(found)
            with b.if_then(found.equals(0) | total.equals(total) ^ 1, [cell]):
                (cell.value,) = self._fold(axis, node, term, [(exact, neutral)], 1)
            result = cell.value
        self.kept |= keeping
        return result

    def _fold(
        self,
        axis: Var,
        node: Reduce,
        term: Callable[[Expr], Value],
        ways: Sequence[tuple[Callable[[Value, Value], Value], float]],
        vectors: int,
    ) -> list[Value]:
        """The terms, combined in each way from its neutral value."""
        b, lane = self.b, RegisterAxis("z", min(self.lanes, next_power_of_two(axis.extent)))
        whole, rest = divmod(axis.extent, lane.extent)
        several = RegisterAxis("y", max(1, min(vectors, whole)))
        cells = [IterArg(b.constant(node.type, neutral, [lane])) for _, neutral in ways]
        if trips := whole // several.extent:
            with reducing(b, trips, node.combiner, cells) as trip:
                value = term((trip * several.extent + several.expr) * lane.extent + lane.expr)
                for cell, (combine, _) in zip(cells, ways):
                    cell.value = combine(value.reduce(combine, [several]), cell.value)
        done = trips * several.extent
        if whole > done:
            with b.loop(whole - done, cells) as trip:
                value = term((trip + done) * lane.extent + lane.expr)
                for cell, (combine, _) in zip(cells, ways):
                    cell.value = combine(value, cell.value)
        if rest:  # If it can, the last vector steps back to end with the row.
            value = term(lane.expr + max(0, axis.extent - lane.extent))
            number = b.index(lane.expr, i32)
            is_new = number >= lane.extent - rest if whole else number < rest
            for cell, (combine, neutral) in zip(cells, ways):
                cell.value = combine(is_new.select(value, neutral), cell.value)
        return [cell.value.reduce(combine, [lane]) for cell, (combine, _) in zip(cells, ways)]

    def _store(self) -> None:
        axis, roots = Var("along", self.length), [store.value for store in self.stores]

        def store(position: Expr) -> None:
            self.core.store(self.stores, *self._values(roots, axis, position))

        lanes = min(self.lanes, previous_power_of_two(self.length))
        done = 0
        for width in lanes * self.vectors, lanes:
            if trips := (self.length - done) // width:
                with self.b.loop(trips) as trip:
                    store(trip * width + done + RegisterAxis("z", width).expr)
            done += trips * width
        if done < self.length:
            store(RegisterAxis("z", lanes).expr + (self.length - lanes))
