"""This module emits a kernel's scalar expressions for the points that one thread holds.

A schedule only decides where the kernel's axes are, as a `Point`. For example,

    point = Point().along(spec.rows, 4 * thread + RegisterAxis("e", 4).expr)

gives each thread four adjacent rows. An `Evaluator` then emits the fused loads, arithmetic and
stores at that point, as vectors, and predicated where the last thread passes the end of the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import (
    Expr,
    Predicate,
    RangeCheck,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import Apply, At, Constant, Index, InRange, Load, Scalar
from mixr.schedules.builder import Builder, Value
from mixr.schedules.common.access import Memory

StoreReducer = Callable[[Store, Value], tuple[Value, RangeCheck]]
"""A reducer serves a store with a combiner. It returns the value combined over each segment, and a
check that picks the one element of a segment that stores it."""

_ZERO_PRESERVING_CASTS = "arith.extf", "arith.extsi", "arith.truncf"


@dataclass(frozen=True)
class Point:
    """A point gives an index expression for some of a kernel's axes."""

    at: Mapping[Var, Expr] = field(default_factory=dict)
    limits: tuple[tuple[Sequence[Var], RangeCheck], ...] = ()
    """A tile may overhang the end of its axes, so each group of axes has a bounds check."""

    def along(self, axes: Sequence[Var], flat: Expr) -> Point:
        """Return the point with further axes placed. `flat` counts through them in row-major order."""
        limit = axes, RangeCheck(flat, num_points(axes))
        return Point({**self.at, **delinearize_onto(flat, axes)}, (*self.limits, limit))

    def substitute(self, values: Mapping[Var, Expr]) -> Point:
        at = {axis: position.substitute(values) for axis, position in self.at.items()}
        limits = tuple(
            (axes, RangeCheck(check.index.substitute(values), check.limit))
            for axes, check in self.limits
        )
        return Point(at, limits)

    @property
    def in_bounds(self) -> Predicate:
        """This predicate is true where the point is inside all of its axes."""
        return simplify_predicate(check for _, check in self.limits)

    def find_predicate(self, load: Load) -> Predicate:
        """Return a load's own predicate at this point, with the bounds of the axes that it uses."""
        bounds = [check for axes, check in self.limits if not load.vars.isdisjoint(axes)]
        return simplify_predicate([*simplify_predicate(load.predicate, self.at), *bounds])

    def list_register_axes(self, b: Builder) -> list[Var]:
        """List the register axes along which the point varies."""
        return [axis for position in self.at.values() for axis in b.axes_of(position)]


class Evaluator:
    """An evaluator emits scalar expressions and stores at a point, through one builder."""

    def __init__(self, b: Builder):
        self.b, self.memory = b, Memory(b)

    def evaluate(
        self, root: Scalar, point: Point, given: Mapping[Scalar, Value] | None = None
    ) -> Value:
        """Emit an expression. A load that is out of bounds gives zero.

        `given` has the nodes that the schedule computes itself, such as an accumulator.
        """
        values = dict(given or {})
        for node in scalar.walk([root], stop=lambda n: n in values or isinstance(n, At)):
            if node in values:
                continue
            if isinstance(node, At):
                index = self.evaluate(node.position, point, given)
                position = self.b.bind_variable(index, node.axis.extent)
                values[node] = self.evaluate(node.body, point.along([node.axis], position))
            else:
                values[node] = self._emit_node(node, [values[arg] for arg in node.args], point)
        return values[root]

    def evaluate_padded(
        self,
        root: Scalar,
        point: Point,
        inside: Predicate,
        given: Mapping[Scalar, Value] | None = None,
    ) -> Value:
        """Emit an expression where `inside` holds, and zero elsewhere, as a GEMM's operands need."""
        value, source = self.evaluate(root, point, given), root
        while isinstance(source, Apply) and source.op in _ZERO_PRESERVING_CASTS:
            source = source.args[0]
        if isinstance(source, Load) and _has_zero(source):
            already_zeroed = point.find_predicate(source)
            inside = tuple(check for check in inside if check not in already_zeroed)
        if not inside:
            return value
        return self.b.test_predicate(inside).select(value, 0)

    def try_async_copy(
        self,
        root: Scalar,
        point: Point,
        inside: Predicate,
        tile: SSAValue,
        tile_offset: Expr,
        direct: bool = False,
    ) -> bool:
        """Copy what `evaluate_padded` would give into shared memory by cp.async, or return False."""
        if not isinstance(root, Load) or not _has_zero(root):
            return False
        predicate = simplify_predicate([*point.find_predicate(root), *inside])
        buffer, offset = self.b.argument(root.buffer), root.offset.substitute(point.at)
        return self.memory.try_async_copy(buffer, offset, predicate, tile, tile_offset, direct)

    def store(
        self,
        stores: Iterable[Store],
        point: Point,
        given: Mapping[Scalar, Value],
        reducer: StoreReducer | None = None,
    ) -> None:
        """Emit a kernel's stores with their values, wherever the point is in bounds."""
        for store in stores:
            own = simplify_predicate(store.predicate, point.at)
            predicate = simplify_predicate([*own, *point.in_bounds])
            if any(check.never for check in predicate):
                continue
            value = self.evaluate(store.value, point, given)
            if store.combiner:
                assert reducer
                value, is_first = reducer(store, value)
                predicate = simplify_predicate([*predicate, is_first])
            buffer = self.b.argument(store.buffer)
            self.memory.store(value, buffer, store.offset.substitute(point.at), predicate)

    def _emit_node(self, node: Scalar, args: list[Value], point: Point) -> Value:
        b = self.b
        match node:
            case Constant():
                return b.constant(node.type, node.value)
            case Apply():
                return b.apply(node.op, *args, dtype=node.type, flag=node.flag)
            case Index():  # It is data, and where a tile overhangs it may be anything.
                return b.truncate_index(node.index.substitute(point.at), node.type)
            case InRange():
                return b.test_predicate(simplify_predicate(node.predicate, point.at))
        assert isinstance(node, Load), f"the schedule did not supply {type(node).__name__}"
        buffer, offset = b.argument(node.buffer), node.offset.substitute(point.at)
        access = buffer, offset, point.find_predicate(node)
        return b.memoize(access, lambda: self.memory.load(*access))


def _has_zero(load: Load) -> bool:
    """Tell whether a load's type has a zero. A scale that is only an exponent has none."""
    return load.type.limits[0] <= 0
