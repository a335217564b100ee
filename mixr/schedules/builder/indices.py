"""The part of the builder that turns index expressions into integer arithmetic.

An index's range decides its type, so only a kernel that needs i64 pays for it. Where a schedule
names a type itself, a number that does not fit is an error, and never wraps. A range that depends on
symbols with no limit is taken to fit in i32, and the launch then requires that.
"""

import itertools
import operator
from functools import lru_cache, reduce
from typing import NamedTuple, cast

from xdsl.ir import SSAValue

from mixr.algebra import hints, sizes
from mixr.algebra.index import ZERO, Atom, Expr, Predicate, Quotient, Var
from mixr.algebra.sizes import Size
from mixr.dtypes import DType, i1, i32, i64
from mixr.schedules.builder.axes import (
    Axes,
    RegisterAxis,
    enumerate_coordinates,
    sort_axes,
    split_static,
)
from mixr.schedules.builder.core import CoreBuilder
from mixr.schedules.builder.value import Value

Index = Value | Expr | int
"""What a method takes where its op has an i32 operand."""


class Address(NamedTuple):
    """An element of a buffer."""

    buffer: SSAValue
    element: Index


class IndexBuilder(CoreBuilder):
    def __init__(self, index_type: DType = i32):
        super().__init__()
        self.index_type = index_type
        """The type of the indices that need no wider one."""
        self._values_of: dict[Var, Value] = {}
        self._numbers = itertools.count()

    def bind_variable(self, value: Value, extent: int) -> Expr:
        """Let index expressions use a value that is known to be in [0, extent)."""
        self.require_room(value.dtype, extent - 1)

        def bind() -> Expr:
            var = Var(f"v{next(self._numbers)}", extent)
            self._values_of[var] = value
            return var.expr

        return self.memoize(("variable", value.ssa, value.axes, extent), bind)

    def axes_of(self, expr: Expr) -> Axes:
        """Return the register axes along which an expression can vary."""
        return sort_axes(
            axis
            for var in expr.vars
            for axis in (self._values_of[var].axes if var in self._values_of else [var])
        )

    def type_for(self, *indices: Expr | int) -> DType:
        """Return the type in which all of these can be computed."""
        is_wide = self.index_type is i64 or any(_is_wide(ZERO + each) for each in indices)
        return i64 if is_wide else self.index_type

    def index(self, expr: Expr, dtype: DType | None = None) -> Value:
        """Compute an index expression: in `dtype`, or else in a type that holds it."""
        self.require_room(dtype := dtype or self.type_for(expr), *expr.bounds)
        return self.truncate_index(expr, dtype)

    def truncate_index(self, expr: Expr, dtype: DType) -> Value:
        """Compute an index expression as `index` does, but let it wrap in `dtype`."""
        wide = dtype if dtype in (i32, i64) else self.index_type
        if wide is not i64 and _is_wide(expr):
            wide = i64
        if wide is not i64 and expr.is_symbolic:
            self.require_room(wide, _measure_reach(expr))
        return self.memoize(("index", expr, wide), lambda: self._sum_terms(expr, wide)).to(dtype)

    def test_predicate(self, predicate: Predicate) -> Value:
        """Compute whether all the range checks hold."""
        tests: list[Value] = []
        for check in predicate:
            dtype = None
            if _exceeds_i32(check.limit):
                dtype = i64
            elif not _exceeds_i32(_bound_magnitude(check.index)) and self.axes_of(check.index):
                dtype = i32  # A vector of narrow lanes takes fewer registers.
            # A negative index is a large unsigned one.
            index = self.index(check.index, dtype)
            tests.append(self.apply("arith.cmpi", index, check.limit, flag="ult"))
        return reduce(operator.and_, tests) if tests else self.constant(i1, 1)

    def _operand(self, index: Index) -> SSAValue:
        return (index if isinstance(index, Value) else self.index(ZERO + index, i32)).ssa

    def _operands(self, address: Address) -> tuple[SSAValue, SSAValue]:
        return address.buffer, self._operand(address.element)

    def _sum_terms(self, expr: Expr, dtype: DType) -> Value:
        static, dynamic = split_static(expr)
        parts = [self._compute_atom(atom).to(dtype) for atom, _ in dynamic.terms]
        parts = [part if k == 1 else part * k for part, (_, k) in zip(parts, dynamic.terms)]
        if dynamic.constant != 0:
            parts.append(self.constant(dtype, dynamic.constant))
        parts.sort(key=lambda part: len(part.axes))
        if axes := sort_axes(static.vars):
            parts.append(self.constant_array(dtype, _enumerate_values(static), axes))
        elif static.constant or not parts:
            parts.append(self.constant(dtype, static.constant))
        return reduce(operator.add, parts)

    def _compute_atom(self, atom: Atom) -> Value:
        if isinstance(atom, RegisterAxis):  # Its coefficient is symbolic.
            return self.index(atom.expr)
        if isinstance(atom, Var):
            return self._values_of[atom]
        # The dividend is shifted to be non-negative, since hardware division rounds toward zero.
        shift = sizes.maximum(0, -(atom.of.bounds[0] // atom.by))
        dividend = self.index(atom.of + shift * atom.by)
        if isinstance(atom.by, Size):
            quotient = self._divide_by_size(dividend, atom.by, atom.of + shift * atom.by)
            if not isinstance(atom, Quotient):
                return dividend - quotient * atom.by
        elif not isinstance(atom, Quotient):
            return self.apply("arith.remui", dividend, atom.by)
        else:
            quotient = self.apply("arith.divui", dividend, atom.by)
        return quotient - shift if shift != 0 else quotient

    def _divide_by_size(self, dividend: Value, divisor: Size, index: Expr) -> Value:
        """Divide an index by multiplying with a reciprocal from the host, which is short by at most 1.

        LLVM also moves that out of loops, which it never does with a division that might be by 0.
        """
        if _is_wide(index):
            return self.apply("arith.divui", dividend, sizes.maximum(divisor, 1))
        self.require_room(i32, _measure_reach(index))
        return self.divide(dividend, divisor)

    def divide(self, dividend: Value, divisor: int) -> Value:
        """Divide a value in [0, 2^31) by a number or a size, which is at least 1."""
        if not isinstance(divisor, Size):
            return self.apply("arith.divui", dividend, divisor)
        reciprocal = self.get_size(cast(Size, (2**32 - 1) // divisor)).to(dividend.dtype)
        a, b = (
            x if x.dtype is i64 else self.apply("arith.extui", x, dtype=i64)
            for x in (dividend, reciprocal)
        )
        guess = self.apply("arith.shrui", a * b, 32).to(dividend.dtype)
        return guess + (dividend - guess * divisor >= divisor).to(dividend.dtype)


@lru_cache(maxsize=1 << 10)
def _enumerate_values(static: Expr) -> tuple[int, ...]:
    return tuple(static.evaluate(enumerate_coordinates(sort_axes(static.vars))).tolist())


def _bound_magnitude(index: Expr | Atom) -> int:
    low, high = map(sizes.bound_magnitude, index.bounds)
    if not sizes.is_symbolic(low, high):
        return max(low, high)
    return high if sizes.is_nonnegative(index.bounds[0]) else low + high


@lru_cache(maxsize=1 << 14)
def _measure_reach(expr: Expr) -> int:
    """Return a size that no sum of some of the expression's terms exceeds."""
    terms = (sizes.bound_magnitude(k) * _bound_magnitude(atom) for atom, k in expr.terms)
    return sum(terms, sizes.bound_magnitude(expr.constant))


def _exceeds_i32(size: int) -> bool:
    """Tell whether a size needs i64. One with no limit does if it typically comes near to that."""
    most = hints.find_upper_bound(size) if isinstance(size, Size) else size
    return (2 * hints.hint(size) if most is None else most) >= 2**31


def _is_wide(expr: Expr) -> bool:
    return _exceeds_i32(_measure_reach(expr))
