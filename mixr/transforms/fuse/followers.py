"""Join to a product's epilogue the elementwise kernels that combine nearby columns of its result.

Such a kernel, a rotary embedding for one, cannot join op by op, since each of its elements comes from
two of the product's. So it joins whole, as stores that read back the result: see `algebra/read_backs.py`.
"""

from dataclasses import replace

import numpy as np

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
from mixr.algebra.kernel_spec import Contract, MapReduce, Store, order_by_stride
from mixr.algebra.read_backs import NOT_READ, find_read_backs, list_later_stores, trace_columns
from mixr.algebra.scalar import Load, Scalar
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.kernel.axes import normalize_axes

MAX_DISTANCE = 128
"""Columns that are further apart share no tile."""
MAX_NODES, MAX_STORES = 64, 5


def may_lead(spec: Contract) -> bool:
    """Tell whether a product stores only its whole result, in 16 bits, beside stores that read back."""
    first, count = spec.stores[0], num_points(spec.n)
    is_alone = len(spec.stores) == 1 + len(list_later_stores(spec))
    is_plain = not (spec.predicate or first.predicate or first.combiner)
    has_rows = bool(spec.m and spec.n) and not sizes.is_symbolic(count)
    return is_alone and is_plain and has_rows and first.value.type.bytes == 2


def join_follower(product: Contract, follower: MapReduce) -> Contract | None:
    """Return a product with the stores of a kernel that reads its result, if that can join."""
    nodes, result = scalar.walk(follower.roots), product.stores[0]
    if len(nodes) > MAX_NODES or len(product.stores) + len(follower.stores) > MAX_STORES:
        return None
    if any(node.bound_axes for node in nodes):
        return None
    loads = [x for x in nodes if isinstance(x, Load) and x.buffer is result.buffer]
    offsets = {x.offset for x in loads if not x.predicate} or {x.offset for x in loads}
    place = _choose_place(offsets, follower) if len(loads) > 1 else None
    if (inverse := place and _invert(place, product)) is None:
        return None
    values, where = inverse
    stores = [_restrict(x.substitute(values), where, result.buffer) for x in follower.stores]
    joined = normalize_axes(replace(product, stores=(*product.stores, *stores)))
    for load in find_read_backs(joined):
        if (sources := trace_columns(joined, load)) is None:
            return None
        if (abs(sources - np.arange(len(sources)))[sources != NOT_READ] > MAX_DISTANCE).any():
            return None
    return joined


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


def _invert(place: Expr, product: Contract) -> tuple[dict[Var, Expr], Predicate] | None:
    """Return the follower's axes in terms of the product's, and where the product has such a point."""
    count, column = num_points(product.n), flatten(product.n)
    axes = order_by_stride(place.vars, place)
    strides = {axis: place.stride(axis) or 0 for axis in axes}
    rows = [axis for axis in axes if sizes.divides(count, strides[axis])]
    columns = [axis for axis in axes if axis not in rows]
    own_rows = order_by_stride(product.batch + product.m, product.stores[0].offset)
    in_row = place - flatten(rows) * count
    if product.stores[0].offset != flatten(own_rows) * count + column:
        return None
    if num_points(rows) != num_points(own_rows) or in_row.is_symbolic or in_row.vars != {*columns}:
        return None
    if not RangeCheck(in_row, count).always:
        return None

    values, checks, rest = delinearize_onto(flatten(own_rows), rows), [], column - place.constant
    for number, axis in enumerate(columns):
        inner = sum((x.expr * strides[x] for x in columns[number + 1 :]), ZERO)
        if strides[axis] <= inner.bounds[1]:
            return None
        values[axis], rest = rest // strides[axis], rest % strides[axis]
        checks.append(RangeCheck(values[axis], axis.extent))
    return values, simplify_predicate([*checks, RangeCheck(rest, 1)])


def _restrict(store: Store, where: Predicate, result: Buffer) -> Store:
    """Return a store that is made only somewhere, as are its loads of the result, and any that may stray."""
    guarded: dict[Scalar, Scalar] = {
        x: Load(x.type, x.buffer, x.offset, simplify_predicate([*x.predicate, *where]))
        for x in scalar.find_loads([store.value])
        if x.buffer is result or not RangeCheck(x.offset, x.buffer.whole.type.size).always
    }
    moved = store.substitute({}, guarded) if guarded else store
    return replace(moved, predicate=simplify_predicate([*store.predicate, *where]))
