"""Join to a product's epilogue the elementwise kernels that combine nearby columns of its result.

Such a kernel, a rotary embedding for one, cannot join op by op, since each of its elements comes from
two of the product's. So it joins whole, as stores that read back the result: see `algebra/read_backs.py`.
"""

from dataclasses import replace

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.guards import guard_loads
from mixr.algebra.index import (
    Predicate,
    RangeCheck,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Contract, MapReduce, Store
from mixr.algebra.read_backs import (
    NOT_READ,
    find_read_backs,
    list_later_stores,
    place_follower,
    trace_columns,
)
from mixr.algebra.scalar import Load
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
    rows = product.batch + product.m
    if len(loads) < 2 or not (inverse := place_follower(follower, result, rows, product.n)):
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


def _restrict(store: Store, where: Predicate, result: Buffer) -> Store:
    """Return a store that is made only somewhere, as are its loads of the result, and any that may stray."""
    loads = [
        x
        for x in scalar.find_loads([store.value])
        if x.buffer is result or not RangeCheck(x.offset, x.buffer.whole.type.size).always
    ]
    predicate = simplify_predicate([*store.predicate, *where])
    return replace(store, value=guard_loads(store.value, loads, where), predicate=predicate)
