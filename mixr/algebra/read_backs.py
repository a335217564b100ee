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
from mixr.algebra.index import Expr, Var, delinearize_onto, flatten, num_points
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
