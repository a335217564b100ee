"""Build simt IR from Python expressions.

A `Value` is a thread's array of registers, with named axes. Operands broadcast by name, so
`scores - scores.reduce(max, columns)` reads as math. Positions are index expressions over
`RegisterAxis` axes, which are known now, and over variables bound to values, which are not.

A position's range decides its type, so only a kernel that needs i64 pays for it. Where a schedule
names a type itself, a number that does not fit is an error, and never wraps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mixr.algebra.index import ZERO, Atom, Expr, Predicate, Quotient, Var, num_points
from mixr.algebra.scalar import cast_op
from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import buffer_type, dtype_of, type_of, value_type
from mixr.dtypes import DType, i1, i32, i64
from mixr.support.errors import Error


class RegisterAxis(Var):
    """An axis of a register array. Arrays are row-major over their axes, sorted by name."""


Axes = tuple[Var, ...]


def sort_axes(axes: Iterable[Var]) -> Axes:
    return tuple(sorted({a for a in axes if a.extent > 1}, key=lambda a: (a.name, a.extent)))


def enumerate_coordinates(axes: Axes) -> dict[Var, Any]:
    """Each axis's coordinate at every element of an array."""
    shape = [axis.extent for axis in axes]
    return dict(zip(axes, np.indices(shape).reshape(len(axes), num_points(axes))))


def flatten_coordinates(axes: Axes, coordinates: Mapping[Var, Any], count: int) -> Any:
    """The reverse: which element of an array over `axes` is at each of `count` places."""
    flat = np.zeros(count, np.int64)
    for axis in axes:
        flat = flat * axis.extent + coordinates[axis]
    return flat


def _operator(
    on_floats: str, on_integers: str, flag: str = "", swap: bool = False
) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        operands = (other, self) if swap else (self, other)
        prefix = "" if not flag else "o" if self.dtype.is_float else "s" * (flag != "eq")
        name = on_floats if self.dtype.is_float else on_integers
        return self.b.apply(f"arith.{name}", *operands, flag=prefix + flag)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    b: Builder
    ssa: SSAValue
    axes: Axes = ()

    __add__ = __radd__ = _operator("addf", "addi")
    __mul__ = __rmul__ = _operator("mulf", "muli")
    __sub__ = _operator("subf", "subi")
    __rsub__ = _operator("subf", "subi", swap=True)
    __truediv__ = _operator("divf", "")
    __rtruediv__ = _operator("divf", "", swap=True)
    __and__ = _operator("", "andi")
    __or__ = _operator("", "ori")
    __xor__ = _operator("", "xori")
    __lshift__ = _operator("", "shli")
    __rshift__ = _operator("", "shrsi")
    __lt__ = _operator("cmpf", "cmpi", "lt")
    __gt__ = _operator("cmpf", "cmpi", "gt")
    __ge__ = _operator("cmpf", "cmpi", "ge")
    equals = _operator("cmpf", "cmpi", "eq")
    max = _operator("maximumf", "maxsi")
    min = _operator("minimumf", "minsi")

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ssa.type)

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return self.b.apply(cast_op(self.dtype, dtype), self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self.b.apply("arith.bitcast", self, dtype=dtype)

    def select(self, chosen: Value | float, otherwise: Value | float) -> Value:
        return self.b.apply("arith.select", self, chosen, otherwise)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        if self.dtype.is_float:
            return self.b.apply("math.fma", self, factor, addend)
        return self * factor + addend

    def shuffle(self, elements: Any, axes: Axes) -> Value:
        """The array over `axes` made of the given elements of this one."""
        elements = tuple(map(int, elements))
        if elements == tuple(range(num_points(self.axes))):
            return Value(self.b, self.ssa, axes)
        result = value_type(self.dtype, len(elements))
        if not self.axes:
            return self.b.pure(
                ("splat", self.ssa, result),
                lambda: arithmetic.create("vector.broadcast", [self.ssa], result),
                axes,
            )
        return self.b.pure(
            ("pick", self.ssa, elements),
            lambda: simt.PickOp.make([self.ssa], [result], elements=elements),
            axes,
        )

    def take(self, positions: Mapping[Var, Expr], axes: Iterable[Var] = ()) -> Value:
        """A slice or a reshaping: some axes are given by expressions over other element axes."""
        coordinates = [positions.get(axis, axis.expr) for axis in self.axes]
        result = sort_axes([*axes, *(var for c in coordinates for var in c.vars)])
        where = enumerate_coordinates(result)
        at = {axis: c.evaluate(where) for axis, c in zip(self.axes, coordinates)}
        return self.shuffle(flatten_coordinates(self.axes, at, num_points(result)), result)

    def broadcast(self, axes: Iterable[Var]) -> Value:
        """Repeated along those of `axes` that it lacks."""
        axes = sort_axes([*axes, *self.axes])
        return self if axes == self.axes else self.take({}, axes)

    def reduce(self, combiner: str | Callable[[Value, Value], Value], axes: Iterable[Var]) -> Value:
        """Combine along some axes, as a tree."""
        combine = partial(self.b.apply, combiner) if isinstance(combiner, str) else combiner
        value = self.broadcast(axes := sort_axes(axes))
        for axis in axes:
            odd: list[Value] = []
            while axis.extent > 1:
                half = RegisterAxis(axis.name, axis.extent // 2)
                if axis.extent % 2:
                    odd.append(value.take({axis: ZERO + (axis.extent - 1)}))
                halves = (value.take({axis: half.expr + start}) for start in (0, half.extent))
                value, axis = combine(*halves), half
            value = reduce(combine, odd, value)
        return value

    def reduce_segments(
        self, combiner: str, position: Expr, run: int
    ) -> tuple[Value, dict[Var, Expr]]:
        """Combine the elements whose positions are in one aligned run. `take` can undo the shape."""
        value, undo = self.broadcast(self.b.axes_of(position)), {}
        for axis in value.axes:
            if 0 < (stride := position.stride(axis) or 0) < run:
                low = RegisterAxis("run", min(axis.extent, run // stride))
                high = RegisterAxis(f"{axis.name}s", axis.extent // low.extent)
                value = value.take({axis: high.expr * low.extent + low.expr}).reduce(
                    combiner, [low]
                )
                undo[high] = axis.expr // low.extent
        return value, undo


@dataclass
class IterArg:
    """A value that a loop carries. It keeps the type and the axes that it starts with."""

    value: Value


class Builder:
    def __init__(self, index_type: DType = i32):
        self.entry = self.block = Block()
        self.index_type = index_type
        self.arguments: dict[SSAValue, SSAValue] = {}
        """The kernel's parameters, by the host value that each is bound to."""
        self.scratch_bytes = 0
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._bound: dict[Var, Value] = {}
        self._last_hoisted: Operation | None = None
        self._numbers = itertools.count()

    def emit(self, op: Operation) -> Operation:
        self.block.add_op(op)
        return op

    def effect(self, op_type: type[simt.CompactOp], *operands: Any, **settings: Any) -> None:
        """Emit an op with no result. Operands may be values, index expressions or integers."""
        self.emit(op_type.make(map(self.operand, operands), **settings))

    def result(
        self,
        op_type: type[simt.CompactOp],
        dtype: DType,
        axes: Axes,
        *operands: Any,
        **settings: Any,
    ) -> Value:
        types = [value_type(dtype, num_points(axes))]
        op = self.emit(op_type.make(map(self.operand, operands), types, **settings))
        return Value(self, op.results[0], axes)

    def operand(self, given: Value | SSAValue | Expr | int) -> SSAValue:
        if isinstance(given, Expr | int):
            given = self.index(ZERO + given, i32)
        return given.ssa if isinstance(given, Value) else given

    def memoize(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave before for this key, if that is still in scope."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def pure(self, key: Hashable, make: Callable[[], Operation], axes: Axes = ()) -> Value:
        return Value(self, self.memoize(key, lambda: self.emit(make()).results[0]), axes)

    def _hoisted(self, key: Hashable, make: Callable[[], Operation]) -> SSAValue:
        """An op with no operands, placed at the top of the kernel."""
        if key not in self._scopes[0]:
            op, last = make(), self._last_hoisted
            if last:
                self.entry.insert_op_after(op, last)
            elif first := self.entry.first_op:
                self.entry.insert_op_before(op, first)
            else:
                self.entry.add_op(op)
            self._last_hoisted, self._scopes[0][key] = op, op.results[0]
        return self._scopes[0][key]

    def constant(self, dtype: DType, value: float, axes: Iterable[Var] = ()) -> Value:
        value = float(value) if dtype.is_float else int(value)
        _require_room(dtype, value)
        ssa = self._hoisted((dtype, repr(value)), lambda: arithmetic.constant(dtype, value))
        return Value(self, ssa).broadcast(axes)

    def argument(self, host_value: SSAValue) -> SSAValue:
        if host_value not in self.arguments:
            self.arguments[host_value] = self.entry.insert_arg(host_value.type, len(self.arguments))
        return self.arguments[host_value]

    def allocate_scratch(self, dtype: DType, count: int, alignment: int = 64) -> SSAValue:
        """New memory of the block's own."""
        offset = -(-self.scratch_bytes // alignment) * alignment
        self.scratch_bytes = offset + count * dtype.bytes
        types = [buffer_type(dtype, count)]
        return self._hoisted(
            ("scratch", offset), lambda: simt.ScratchOp.make([], types, offset=offset)
        )

    def apply(
        self, name: str, *operands: Value | float, dtype: DType | None = None, flag: str = ""
    ) -> Value:
        """An `arith` or `math` op. Plain numbers take the type of the last value among them."""
        given = [v for v in operands if isinstance(v, Value)]
        like, axes = given[-1].dtype, sort_axes(axis for v in given for axis in v.axes)
        values = (v if isinstance(v, Value) else self.constant(like, v) for v in operands)
        args = tuple(value.broadcast(axes).ssa for value in values)
        result = value_type(i1 if name.startswith("arith.cmp") else dtype or like, num_points(axes))
        key = name, args, result, flag
        return self.pure(key, lambda: arithmetic.create(name, args, result, flag), axes)

    # ---- Positions

    def bind_variable(self, value: Value, extent: int) -> Expr:
        """A value that is known to be in [0, extent), for use in index expressions."""
        _require_room(value.dtype, extent - 1)

        def bind() -> Expr:
            var = Var(f"v{next(self._numbers)}", extent)
            self._bound[var] = value
            return var.expr

        return self.memoize(("variable", value.ssa, value.axes, extent), bind)

    def thread_id(self, threads: int) -> Expr:
        return self.bind_variable(self.result(simt.ThreadIdOp, i32, ()), threads)

    def block_id(self, blocks: int) -> Expr:
        """It may count further than a launch does: see `gpu.grid`."""
        return self.bind_variable(
            self.result(simt.BlockIdOp, self.type_for(blocks - 1), ()), blocks
        )

    def axes_of(self, expr: Expr) -> Axes:
        """The element axes along which an expression can vary."""
        return sort_axes(
            axis
            for var in expr.vars
            for axis in (self._bound[var].axes if var in self._bound else [var])
        )

    def type_for(self, *positions: Expr | int) -> DType:
        """The type in which all of these can be computed."""
        return i64 if any(_is_wide(ZERO + each) for each in positions) else self.index_type

    def index(self, expr: Expr, dtype: DType | None = None) -> Value:
        """The value of an index expression: in `dtype`, or else in a type that holds it."""
        _require_room(dtype := dtype or self.type_for(expr), *expr.bounds)
        return self.truncate_index(expr, dtype)

    def truncate_index(self, expr: Expr, dtype: DType) -> Value:
        """As `index`, but it may wrap."""
        wide = i64 if _is_wide(expr) else dtype if dtype in (i32, i64) else self.index_type
        return self.memoize(("index", expr, wide), lambda: self._index(expr, wide)).to(dtype)

    def _index(self, expr: Expr, dtype: DType) -> Value:
        fixed, moving = split_static(expr)
        parts = [self._atom(atom).to(dtype) for atom, _ in moving.terms]
        parts = [part if k == 1 else part * k for part, (_, k) in zip(parts, moving.terms)]
        parts.sort(key=lambda part: len(part.axes))
        if axes := sort_axes(fixed.vars):
            values = tuple(fixed.evaluate(enumerate_coordinates(axes)).tolist())
            types = [value_type(dtype, len(values))]
            ssa = self._hoisted(
                (dtype, values), lambda: simt.IntegersOp.make([], types, values=values)
            )
            parts.append(Value(self, ssa, axes))
        elif fixed.constant or not parts:
            parts.append(self.constant(dtype, fixed.constant))
        return reduce(lambda x, y: x + y, parts)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return self._bound[atom]
        # Shifted to be non-negative, since hardware division rounds toward zero.
        shift = max(0, -(atom.of.bounds[0] // atom.by))
        dividend = self.index(atom.of + shift * atom.by)
        if not isinstance(atom, Quotient):
            return self.apply("arith.remui", dividend, atom.by)
        quotient = self.apply("arith.divui", dividend, atom.by)
        return quotient - shift if shift else quotient

    def test_predicate(self, predicate: Predicate) -> Value:
        # A negative index is a large unsigned one.
        tests = []
        for guard in predicate:
            fits = max(map(abs, guard.index.bounds)) < 2**31
            narrow = i32 if fits and self.axes_of(guard.index) else None
            index = self.index(guard.index, i64 if guard.limit >= 2**31 else narrow)
            tests.append(self.apply("arith.cmpi", index, guard.limit, flag="ult"))
        return reduce(lambda x, y: x & y, tests) if tests else self.constant(i1, 1)

    # ---- Control flow

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.block = outer

    @contextmanager
    def for_range(
        self, start: Value, stop: Value, step: int = 1, state: Sequence[IterArg] = ()
    ) -> Iterator[Value]:
        """A loop with bounds that are known only when it runs."""
        initial = [cell.value for cell in state]
        types: list[Attribute] = [start.ssa.type, *(value.ssa.type for value in initial)]
        body = Block(arg_types=types)
        with self._inside(body):
            for cell, argument in zip(state, body.args[1:]):
                cell.value = Value(self, argument, cell.value.axes)
            yield Value(self, body.args[0])
            final = [cell.value.broadcast(first.axes).ssa for cell, first in zip(state, initial)]
            self.emit(scf.YieldOp(*final))
        stride = self.constant(start.dtype, step)
        loop = self.emit(scf.ForOp(start.ssa, stop.ssa, stride.ssa, [v.ssa for v in initial], body))
        for cell, first, result in zip(state, initial, loop.results):
            cell.value = Value(self, result, first.axes)

    @contextmanager
    def loop(self, count: int, state: Sequence[IterArg] = ()) -> Iterator[Expr]:
        """A loop over [0, count). A single trip needs none."""
        if count == 1:
            yield ZERO
            return
        stop = self.index(ZERO + count)
        with self.for_range(self.constant(stop.dtype, 0), stop, 1, state) as i:
            yield self.bind_variable(i, count)

    @contextmanager
    def if_then(self, condition: Value, state: Sequence[IterArg] = ()) -> Iterator[None]:
        """Where the condition fails, the `state` stays as it is."""
        before = [cell.value for cell in state]
        with self._inside(body := Block()):
            yield
            self.emit(scf.YieldOp(*(c.value.broadcast(v.axes).ssa for c, v in zip(state, before))))
        skipped = [Block([scf.YieldOp(*(value.ssa for value in before))])] if state else None
        branch = self.emit(scf.IfOp(condition.ssa, [v.ssa.type for v in before], [body], skipped))
        for cell, value, result in zip(state, before, branch.results):
            cell.value = Value(self, result, value.axes)

    @contextmanager
    def or_else(self) -> Iterator[None]:
        """The other branch of the `when` just ended."""
        branch = self.block.last_op
        assert isinstance(branch, scf.IfOp)
        with self._inside(body := Block()):
            yield
            self.emit(scf.YieldOp())
        branch.false_region.add_block(body)

    @contextmanager
    def parallel(self, tasks: int) -> Iterator[Expr]:
        with self._inside(body := Block(arg_types=[type_of(i64)])):
            yield self.bind_variable(Value(self, body.args[0]), tasks)
        self.emit(simt.ParallelOp.make([], [], [Region(body)]))


def _is_wide(expr: Expr) -> bool:
    """Whether a sum of some of its terms can be beyond i32."""
    return (
        abs(expr.constant) + sum(abs(k) * max(map(abs, a.bounds)) for a, k in expr.terms) >= 2**31
    )


def _require_room(dtype: DType, *numbers: float) -> None:
    for number in numbers if dtype in (i32, i64) else ():
        if not dtype.limits[0] <= number <= dtype.limits[1]:
            raise Error(f"this kernel is too large: it would count to {number} in {dtype}")


def split_static(expr: Expr) -> tuple[Expr, Expr]:
    """(fixed, moving): the terms over element axes alone, with the constant, and the others."""
    fixed = [t for t in expr.terms if all(isinstance(var, RegisterAxis) for var in t[0].vars)]
    moving = [term for term in expr.terms if term not in fixed]
    return Expr(tuple(fixed), expr.constant), Expr(tuple(moving))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def previous_power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
