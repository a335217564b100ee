"""A thread's array of registers, on which Python's operators emit `arith` ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.scalar import cast_op
from mixr.dialects import arithmetic
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder.axes import (
    Axes,
    RegisterAxis,
    enumerate_coordinates,
    flatten_coordinates,
    sort_axes,
)

if TYPE_CHECKING:
    from mixr.schedules.builder import Builder


@dataclass(eq=False, slots=True)
class Value:
    """An SSA value with named axes. Integers compare and shift as signed, and floats as ordered.

    It never changes. It is not frozen only because that would triple the time to make one.
    """

    b: Builder
    ssa: SSAValue
    axes: Axes = ()

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ssa.type)

    # ---- Arithmetic

    def _by_kind(self, on_floats: str, on_integers: str) -> str:
        return on_floats if self.dtype.is_float else on_integers

    def __add__(self, other: Value | float) -> Value:
        return self.b.apply(self._by_kind("arith.addf", "arith.addi"), self, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __sub__(self, other: Value | float) -> Value:
        return self.b.apply(self._by_kind("arith.subf", "arith.subi"), self, other)

    def __rsub__(self, other: float) -> Value:
        return self.b.apply(self._by_kind("arith.subf", "arith.subi"), other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.b.apply(self._by_kind("arith.mulf", "arith.muli"), self, other)

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: Value | float) -> Value:
        return self.b.apply("arith.divf", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.b.apply("arith.divf", other, self)

    def __and__(self, other: Value | int) -> Value:
        return self.b.apply("arith.andi", self, other)

    def __or__(self, other: Value | int) -> Value:
        return self.b.apply("arith.ori", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.b.apply("arith.xori", self, other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.b.apply("arith.shli", self, other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.b.apply("arith.shrsi", self, other)

    def max(self, other: Value | float) -> Value:
        return self.b.apply(self._by_kind("arith.maximumf", "arith.maxsi"), self, other)

    def min(self, other: Value | float) -> Value:
        return self.b.apply(self._by_kind("arith.minimumf", "arith.minsi"), self, other)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        if self.dtype.is_float:
            return self.b.apply("math.fma", self, factor, addend)
        return self * factor + addend

    def _compare(self, other: Value | float, on_floats: str, on_integers: str) -> Value:
        name = self._by_kind("arith.cmpf", "arith.cmpi")
        return self.b.apply(name, self, other, flag=self._by_kind(on_floats, on_integers))

    def __lt__(self, other: Value | float) -> Value:
        return self._compare(other, "olt", "slt")

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(other, "ogt", "sgt")

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(other, "oge", "sge")

    def equals(self, other: Value | float) -> Value:
        return self._compare(other, "oeq", "eq")

    def select(self, chosen: Value | float, otherwise: Value | float) -> Value:
        return self.b.apply("arith.select", self, chosen, otherwise)

    def to(self, dtype: DType) -> Value:
        """Convert the elements to another type."""
        if dtype is self.dtype:
            return self
        return self.b.apply(cast_op(self.dtype, dtype), self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self.b.apply("arith.bitcast", self, dtype=dtype)

    # ---- Moving elements between registers

    def shuffle(self, elements: Iterable[int], axes: Axes) -> Value:
        """Return the array over `axes` that is made of the given elements of this one."""
        return self._shuffle(tuple(map(int, elements)), axes)

    def _shuffle(self, mask: tuple[int, ...], axes: Axes) -> Value:
        source = self.ssa
        if mask == tuple(range(num_points(self.axes))):
            return Value(self.b, source, axes)
        if not self.axes:
            key = "broadcast", source, len(mask)
            return self.b.emit_once(key, lambda: arithmetic.broadcast(source, len(mask)), axes)
        key = "shuffle", source, mask
        return self.b.emit_once(key, lambda: arithmetic.shuffle(source, source, mask), axes)

    def take(self, positions: Mapping[Var, Expr], axes: Iterable[Var] = ()) -> Value:
        """Slice or reshape: `positions` gives some axes as expressions over other register axes."""
        coordinates = tuple([positions.get(axis, axis.expr) for axis in self.axes])
        return self._shuffle(*_find_elements(self.axes, coordinates, tuple(axes)))

    def broadcast(self, axes: Iterable[Var]) -> Value:
        """Repeat the array along those of `axes` that it lacks."""
        axes = sort_axes([*axes, *self.axes])
        return self if axes == self.axes else self.take({}, axes)

    def reduce(self, combiner: str | Callable[[Value, Value], Value], axes: Iterable[Var]) -> Value:
        """Combine the elements along some axes, as a tree."""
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
        self, combiner: str, position: Expr, segment: int
    ) -> tuple[Value, dict[Var, Expr]]:
        """Combine the elements whose positions lie in one aligned segment of that length.

        The second result is the argument for `take` that restores the shape.
        """
        value = self.broadcast(self.b.axes_of(position))
        undo: dict[Var, Expr] = {}
        for axis in value.axes:
            if 0 < (stride := position.stride(axis) or 0) < segment:
                low = RegisterAxis("run", min(axis.extent, segment // stride))
                high = RegisterAxis(f"{axis.name}s", axis.extent // low.extent)
                split = value.take({axis: high.expr * low.extent + low.expr})
                value = split.reduce(combiner, [low])
                undo[high] = axis.expr // low.extent
        return value, undo


@lru_cache(maxsize=1 << 12)
def _find_elements(
    source: Axes, coordinates: tuple[Expr, ...], further: Axes
) -> tuple[tuple[int, ...], Axes]:
    """Return which elements of an array are at some coordinates, and the axes along which they lie."""
    result = sort_axes([*further, *(var for c in coordinates for var in c.vars)])
    where = enumerate_coordinates(result)
    at = {axis: c.evaluate(where) for axis, c in zip(source, coordinates)}
    return tuple(flatten_coordinates(source, at, num_points(result)).tolist()), result


@dataclass
class IterArg:
    """A value that a loop carries. It keeps the type and the axes that it starts with."""

    value: Value
