"""Compute a kernel's scalar expressions for the part of its axes that a thread holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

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

Combine = Callable[[Store, Value], tuple[Value, RangeCheck]]
"""For a store with a combiner: each run's combined value, and which element of a run stores it."""


@dataclass(frozen=True)
class Point:
    """Where some of a kernel's axes are. Tiles overhang, so each group of axes has a limit."""

    at: Mapping[Var, Expr] = field(default_factory=dict)
    limits: tuple[tuple[Sequence[Var], RangeCheck], ...] = ()

    def along(self, axes: Sequence[Var], flat: Expr) -> Point:
        """With `flat` counting through a further group of axes."""
        limit = axes, RangeCheck(flat, num_points(axes))
        return Point({**self.at, **delinearize_onto(flat, axes)}, (*self.limits, limit))

    def substitute(self, values: Mapping[Var, Expr]) -> Point:
        at = {axis: position.substitute(values) for axis, position in self.at.items()}
        limits = (
            (axes, RangeCheck(x.index.substitute(values), x.limit)) for axes, x in self.limits
        )
        return Point(at, tuple(limits))

    @property
    def inside(self) -> Predicate:
        return simplify_predicate(limit for _, limit in self.limits)

    def guards_for(self, load: Load) -> Predicate:
        needed = (limit for axes, limit in self.limits if not load.vars.isdisjoint(axes))
        return simplify_predicate([*simplify_predicate(load.predicate, self.at), *needed])


class Evaluator:
    def __init__(self, b: Builder):
        self.b, self.memory = b, Memory(b)

    def value(
        self, root: Scalar, point: Point, given: Mapping[Scalar, Value] | None = None
    ) -> Value:
        """`given` has the nodes that the schedule computes itself. Overhanging loads give zero."""
        values = dict(given or {})
        for node in scalar.walk([root], stop=lambda n: n in values or isinstance(n, At)):
            if node in values:
                continue
            if isinstance(node, At):
                position = self.b.bind_variable(
                    self.value(node.position, point, given), node.axis.extent
                )
                values[node] = self.value(node.body, point.along([node.axis], position))
            else:
                values[node] = self._node(node, [values[arg] for arg in node.args], point)
        return values[root]

    def padded(self, root: Scalar, point: Point, needed: Predicate) -> Value:
        """The value where `needed` holds and zero elsewhere, as a contraction's operands must be."""
        value, bare = self.value(root, point), root
        while isinstance(bare, Apply) and bare.op in ("arith.extf", "arith.extsi", "arith.truncf"):
            bare = bare.args[0]
        zeroed = (
            point.guards_for(bare) if isinstance(bare, Load) and bare.type.limits[0] <= 0 else ()
        )
        missing = tuple(guard for guard in needed if guard not in zeroed)
        return self.b.test_predicate(missing).select(value, 0) if missing else value

    def copy(
        self, root: Scalar, point: Point, needed: Predicate, tile: SSAValue, place: Expr
    ) -> bool:
        """As `padded`, but by an asynchronous copy into scratch. False if that cannot be done."""
        if not isinstance(root, Load) or root.type.limits[0] > 0:
            return False
        when = simplify_predicate([*point.guards_for(root), *needed])
        source = self.b.argument(root.buffer), root.offset.substitute(point.at), when
        return self.memory.copy(*source, tile, place)

    def store(
        self,
        stores: Iterable[Store],
        point: Point,
        given: Mapping[Scalar, Value],
        combine: Combine | None = None,
    ) -> None:
        for store in stores:
            when = simplify_predicate(
                [*simplify_predicate(store.predicate, point.at), *point.inside]
            )
            if any(guard.never for guard in when):
                continue
            value = self.value(store.value, point, given)
            if store.combiner:
                assert combine
                value, first = combine(store, value)
                when = simplify_predicate([*when, first])
            buffer = self.b.argument(store.buffer)
            self.memory.store(value, buffer, store.offset.substitute(point.at), when)

    def _node(self, node: Scalar, args: list[Value], point: Point) -> Value:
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
        key = b.argument(node.buffer), node.offset.substitute(point.at), point.guards_for(node)
        return b.memoize(key, lambda: self.memory.load(*key))


@dataclass(frozen=True)
class Scheduled:
    """A kernel's body, how to launch it, and the host ops that make any further arguments."""

    builder: Builder
    blocks: int
    threads: int = 1
    host_ops: Sequence[Operation] = ()
    unit: str = ""
    """The type in which matrix instructions multiply, if it uses any."""
    share: float = 1.0
    """Of the form's arithmetic, what a mask leaves to do."""
    preparations: Sequence[Scheduled] = ()
    """Kernels that run once, and fill `host_ops` from constants."""
