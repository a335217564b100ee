"""A GEMM's later stores may read back what its first store writes, at other columns of the same row.

A rotary embedding does: it combines each result with the one half a head away. Those stores mean
kernels of their own that follow the GEMM. A schedule whose threads hold both columns may instead
make them from registers.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mixr.algebra import scalar, sizes
from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    RangeCheck,
    Var,
    delinearize_onto,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Axes, Contract, KernelSpec, MapReduce, Store, order_by_stride
from mixr.algebra.scalar import Load

NOT_READ = -1

Spec = TypeVar("Spec", bound=KernelSpec)


def find_read_backs(spec: KernelSpec, stores: Sequence[Store] | None = None) -> list[Load]:
    """Return the loads from the first store's buffer, in all of a GEMM's stores or in some."""
    if not isinstance(spec, Contract) or len(spec.stores) == 1:
        return []
    loads = scalar.find_loads(store.value for store in stores or spec.stores)
    return [load for load in loads if load.buffer == spec.stores[0].buffer]


def list_later_stores(spec: KernelSpec) -> list[Store]:
    """Return the stores that read back."""
    return [store for store in spec.stores[1:] if find_read_backs(spec, [store])]


def split_stages(spec: Spec) -> tuple[Spec, list[MapReduce]]:
    """Return a kernel without the stores that read back, and the kernels that make those after it."""
    if not (later := list_later_stores(spec)):
        return spec, []
    assert isinstance(spec, Contract)
    first = replace(spec, stores=tuple(store for store in spec.stores if store not in later))
    axes = spec.batch + spec.m + spec.n
    groups = groupby(later, lambda store: store.predicate)
    return first, [_build_follower(tuple(stores), axes) for _, stores in groups]


def _build_follower(stores: tuple[Store, ...], axes: Axes) -> MapReduce:
    """Return the kernel of some stores, over just the range of each axis that their predicate has."""
    narrowed, moved = {axis: axis for axis in axes}, dict[Var, Expr]()
    for check in stores[0].predicate:
        axis, shift = (check.index - check.index.constant).atom, check.index.constant
        if isinstance(axis, Var) and not sizes.is_symbolic(axis.extent, shift, check.limit):
            start, end = max(0, -shift), min(axis.extent, check.limit - shift)
            if start < end:
                narrowed[axis] = Var(f"{axis}in", end - start)
                moved[axis] = narrowed[axis].expr + start
    spec = MapReduce(stores, tuple(narrowed.values()), ()).substitute(moved).split_divided_axes()
    return replace(spec, rows=order_by_stride(spec.rows, spec.stores[0].offset))


def trace_columns(spec: Contract, load: Load) -> NDArray[Any] | None:
    """Return the column of the first store that a load reads at each column, or NOT_READ.

    The result is None unless that is a column of the same row, and the same one in each row.
    """
    first, count = spec.stores[0], num_points(spec.n)
    distance, row = load.offset - first.offset, first.offset - flatten(spec.n)
    if first.predicate or sizes.is_symbolic(count) or distance.is_symbolic:
        return None
    if not distance.vars <= set(spec.n) or not row.vars.isdisjoint(spec.n):
        return None
    column, columns = Var("column", count), np.arange(count)

    def evaluate(index: Expr) -> Any:
        return index.substitute(delinearize_onto(column.expr, spec.n)).evaluate({column: columns})

    is_read = np.ones(count, bool)
    for check in load.predicate:
        if check.index.vars <= set(spec.n) and not sizes.is_symbolic(check.limit):
            is_read &= (evaluate(check.index) >= 0) & (evaluate(check.index) < check.limit)
    sources = columns + evaluate(distance)
    if ((sources < 0) | (sources >= count))[is_read].any():
        return None
    return np.where(is_read, sources, NOT_READ)


def place_follower(
    follower: MapReduce, result: Store, m: Axes, n: Axes
) -> tuple[dict[Var, Expr], Predicate] | None:
    """Find the point of a product at which to compute each point of a kernel that reads its result.

    Return the follower's axes in terms of the product's, and where the product has such a point.
    """
    loads = [x for x in scalar.find_loads(follower.roots) if x.buffer is result.buffer]
    offsets = {x.offset for x in loads if not x.predicate} or {x.offset for x in loads}
    place = _choose_place(offsets, follower)
    return None if place is None else _invert(place, result, m, n)


def _choose_place(offsets: set[Expr], follower: MapReduce) -> Expr | None:
    """Return the offset of the result at which the product is to compute each point of the follower.

    It is the middle one of those that it reads. Where it makes two elements from each pair of
    columns, no offset has the axis that tells them apart, and they go to those two columns.
    """
    if any(sizes.is_symbolic(x.constant) or any(x.find_divisions()) for x in offsets):
        return None
    most = max(len(x.vars) for x in offsets)
    fullest = sorted(
        (x for x in offsets if len(x.vars) == most), key=lambda x: (x.constant, str(x))
    )
    place = fullest[(len(fullest) - 1) // 2]
    match [axis for axis in follower.axes if axis not in place.vars]:
        case []:
            return place
        case [Var(extent=2) as half] if len(fullest) == 2 and fullest[1].constant > place.constant:
            return place + half.expr * (fullest[1].constant - place.constant)
        case _:
            return None


def _invert(
    place: Expr, result: Store, m: Axes, n: Axes
) -> tuple[dict[Var, Expr], Predicate] | None:
    count, column = num_points(n), flatten(n)
    axes = order_by_stride(place.vars, place)
    strides = {axis: place.stride(axis) or 0 for axis in axes}
    rows = [axis for axis in axes if sizes.divides(count, strides[axis])]
    columns = [axis for axis in axes if axis not in rows]
    own_rows = order_by_stride(m, result.offset)
    in_row = place - flatten(rows) * count
    if result.offset != flatten(own_rows) * count + column:
        return None
    if (
        num_points(rows) != num_points(own_rows)
        or in_row.is_symbolic
        or in_row.vars != frozenset(columns)
    ):
        return None
    if not RangeCheck(in_row, count).always:
        return None

    values, rest = delinearize_onto(flatten(own_rows), rows), column - place.constant
    checks: list[RangeCheck] = []
    for number, axis in enumerate(columns):
        inner = sum((x.expr * strides[x] for x in columns[number + 1 :]), ZERO)
        if strides[axis] <= inner.bounds[1]:
            return None
        values[axis], rest = rest // strides[axis], rest % strides[axis]
        checks.append(RangeCheck(values[axis], axis.extent))
    return values, simplify_predicate([*checks, RangeCheck(rest, 1)])
