"""Scalar expressions say what a kernel computes for one point of its axes.

Views have vanished here, so a structure such as softmax looks the same however the graph
spelled it. Nodes are interned: two that are built alike are one object, and `is` compares
whole expressions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from mixr.algebra.index import Expr, Predicate, Var, simplify_predicate
from mixr.algebra.sizes import Size
from mixr.dtypes import DType, i1, i64


class _Interned(type):
    _nodes: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # As floats, 0.0 equals -0.0 and NaN differs from itself.
        key = (cls, *(repr(f) if isinstance(f, float) else f for f in fields))
        if (node := cls._nodes.get(key)) is None:
            node = cls._nodes[key] = super().__call__(*fields)
        return node


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(metaclass=_Interned):
    type: DType

    def __post_init__(self) -> None:
        free = frozenset[Var]().union(*(e.vars for e in self.indices), *(a.vars for a in self.args))
        object.__setattr__(self, "_vars", free - set(self.bound_axes))

    @property
    def vars(self) -> frozenset[Var]:
        """The value depends on these axes."""
        return self.__dict__["_vars"]

    @property
    def args(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Expr, ...]:
        return ()

    @property
    def bound_axes(self) -> tuple[Var, ...]:
        """The node sums, reduces or gathers these axes away."""
        return ()

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Scalar):
    value: float | int


@dataclass(frozen=True, eq=False, repr=False)
class Input(Scalar):
    """An input is a value that the kernel itself supplies, such as the accumulator."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Index(Scalar):
    """This node is the value of an index, as an integer."""

    index: Expr

    @property
    def indices(self) -> tuple[Expr, ...]:
        return (self.index,)

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return Index(self.type, self.index.substitute(values))


@dataclass(frozen=True, eq=False, repr=False)
class InRange(Scalar):
    """This node is the value of a predicate, as an i1."""

    predicate: Predicate

    @property
    def indices(self) -> tuple[Expr, ...]:
        return tuple(check.index for check in self.predicate)

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return InRange(i1, simplify_predicate(self.predicate, values))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Scalar):
    """A load reads an element. Where its predicate is false, it reads nothing and gives zero bits."""

    buffer: Any
    offset: Expr
    predicate: Predicate

    @property
    def indices(self) -> tuple[Expr, ...]:
        return (self.offset, *(check.index for check in self.predicate))

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return Load(
            self.type,
            self.buffer,
            self.offset.substitute(values),
            simplify_predicate(self.predicate, values),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Scalar):
    """This node is an `arith` or `math` op. `flag` is a comparison's predicate, APPROXIMATE or empty."""

    op: str
    operands: tuple[Scalar, ...]
    flag: str

    @property
    def args(self) -> tuple[Scalar, ...]:
        return self.operands

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return Apply(self.type, self.op, args, self.flag)


APPROXIMATE = "afn"
"""The source asked for a 16-bit or narrower result, so an error of 1e-6 cannot show."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Scalar):
    """A reduction combines `body` over all values of `axes`, in any order."""

    combiner: str
    axes: tuple[Var, ...]
    body: Scalar

    @property
    def args(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def bound_axes(self) -> tuple[Var, ...]:
        return self.axes

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return Reduce(self.type, self.combiner, self.axes, args[0])


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Scalar):
    """A contraction is the sum of lhs * rhs over `axes`, with both factors first widened to `type`.

    A term exists only where `predicate` is true. A factor has that predicate too, and is zero elsewhere.
    """

    axes: tuple[Var, ...]
    lhs: Scalar
    rhs: Scalar
    predicate: Predicate

    @property
    def args(self) -> tuple[Scalar, ...]:
        return self.lhs, self.rhs

    @property
    def bound_axes(self) -> tuple[Var, ...]:
        return self.axes

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return Contraction(
            self.type, self.axes, args[0], args[1], simplify_predicate(self.predicate, values)
        )


@dataclass(frozen=True, eq=False, repr=False)
class At(Scalar):
    """This gather gives `body` with `axis` at a position that comes from data. The position is in range."""

    axis: Var
    position: Scalar
    body: Scalar

    @property
    def args(self) -> tuple[Scalar, ...]:
        return self.position, self.body

    @property
    def bound_axes(self) -> tuple[Var, ...]:
        return (self.axis,)

    def rebuild(self, args: tuple[Scalar, ...], values: Mapping[Var, Expr]) -> Scalar:
        return At(self.type, self.axis, *args)


def identity(combiner: str, dtype: DType) -> float | int:
    """Return the value that leaves a reduction unchanged."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    ends = {"maximumf": low, "maxsi": low, "minimumf": high, "minsi": high, "minui": -1}
    return ends.get(combiner.removeprefix("arith."), 1 if "mul" in combiner else 0)


def apply(op: str, *operands: Scalar, flag: str = "") -> Scalar:
    """Apply an op whose result type follows from its operands."""
    dtype = i1 if op.startswith("arith.cmp") else operands[-1].type
    return Apply(dtype, op, operands, flag)


def constant(dtype: DType, value: float | int) -> Scalar:
    """Return a number as a scalar. A symbolic size is an index that depends on no axis."""
    if isinstance(value, Size):
        return cast(Index(i64, Expr(constant=value)), dtype)
    if dtype.is_float:
        return Constant(dtype, float(value))
    half = 1 << dtype.bits - 1
    return Constant(dtype, int(value) if dtype is i1 else (int(value) + half) % (2 * half) - half)


def cast(value: Scalar, to: DType, unsigned: bool = False) -> Scalar:
    """Convert, by way of f32 from a narrower float. `unsigned` says how to read the integer side."""
    if isinstance(value, Apply) and value.op == "arith.extf":
        value = value.operands[0]
    if value.type is to:
        return value
    if value.type.is_float and value.type.computed not in (value.type, to):
        value = Apply(value.type.computed, "arith.extf", (value,), "")
    return Apply(to, cast_op(value.type, to, unsigned), (value,), "")


def cast_op(source: DType, to: DType, unsigned: bool = False) -> str:
    sign = "u" if unsigned or source is i1 else "s"
    if source.is_float and to.is_float:
        return "arith.extf" if to.bits > source.bits else "arith.truncf"
    if source.is_float or to.is_float:
        return f"arith.fpto{sign}i" if source.is_float else f"arith.{sign}itofp"
    return f"arith.ext{sign}i" if to.bits > source.bits else "arith.trunci"


def walk(roots: Iterable[Scalar], stop: Callable[[Scalar], bool] = lambda _: False) -> list[Scalar]:
    """Return every node once, operands first. The operands of a `stop` node are not entered."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def substitute(
    root: Scalar, values: Mapping[Var, Expr], nodes: Mapping[Scalar, Scalar] | None = None
) -> Scalar:
    """Put expressions in place of free axes, and `nodes` in place of their keys."""
    done = dict(nodes or {})

    def is_settled(node: Scalar) -> bool:
        return node in done or (not nodes and node.vars.isdisjoint(values))

    def captures(node: Scalar) -> bool:
        return any(axis in values for axis in node.bound_axes)

    for node in walk([root], lambda node: is_settled(node) or captures(node)):
        if is_settled(node):
            done.setdefault(node, node)
        elif captures(node):
            free = {axis: value for axis, value in values.items() if axis not in node.bound_axes}
            done[node] = substitute(node, free, nodes)
        else:
            done[node] = node.rebuild(tuple(done[arg] for arg in node.args), values)
    return done[root]


def find_loads(roots: Iterable[Scalar]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def find_reductions(roots: Iterable[Scalar]) -> list[Reduce]:
    return [node for node in walk(roots) if isinstance(node, Reduce)]


def find_unsigned_maximum(node: Scalar) -> int:
    """Return a number that an integer, read as unsigned, never exceeds."""
    most = 2**node.type.bits - 1
    match node:
        case Constant():
            return int(node.value) & most
        case Index() if not node.index.is_symbolic and node.index.bounds[0] >= 0:
            return min(node.index.bounds[1], most)
        case Apply(op="arith.minui" | "arith.andi" | "arith.trunci" | "arith.extui"):
            return min(most, *map(find_unsigned_maximum, node.args))
        case Apply(op="arith.remui", operands=(_, Constant() as divisor)) if divisor.value:
            return find_unsigned_maximum(divisor) - 1
        case Apply(op="arith.select", operands=(_, chosen, otherwise)):
            return max(find_unsigned_maximum(chosen), find_unsigned_maximum(otherwise))
        case _:
            return most
