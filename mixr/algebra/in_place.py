"""A kernel may update a buffer in place, if each element is read only by the point that writes it.

Two forms do so: elementwise work with no reduction, and a scatter whose initial values are those of
the buffer that it stores to. A schedule must compute each of their points just once.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from mixr.algebra import scalar
from mixr.algebra.index import is_unsatisfiable
from mixr.algebra.kernel_spec import KernelSpec, MapReduce, Scatter, Store
from mixr.algebra.scalar import InRange, Load, Scalar, apply, cast
from mixr.dtypes import i1


def updates_in_place(spec: KernelSpec) -> bool:
    """Tell whether a map or a scatter reads a buffer that it writes."""
    if not isinstance(spec, MapReduce | Scatter):
        return False
    written = {store.buffer for store in spec.stores}
    return any(load.buffer in written for load in scalar.find_loads(spec.roots))


def may_update_in_place(spec: KernelSpec, *buffers: Any) -> bool:
    """Tell whether a kernel may both read and write one memory, which these buffers stand for."""
    store, *further = (store for store in spec.stores if store.buffer in buffers)
    if further:
        return False
    if isinstance(spec, Scatter):
        others = scalar.find_loads([spec.position, spec.update])
        return _keeps_other_elements(spec) and all(x.buffer not in buffers for x in others)
    if not isinstance(spec, MapReduce) or spec.columns or scalar.find_reductions(spec.roots):
        return False
    others = scalar.find_loads(each.value for each in spec.stores if each is not store)
    own_loads = (x for x in scalar.find_loads([store.value]) if x.buffer in buffers)
    is_private = all(x.buffer not in buffers for x in others)
    return is_private and all(x.offset == store.offset for x in own_loads)


def read_stored(stores: Sequence[Store]) -> Scalar:
    """Return the element that is in memory where the one of some stores that applies would write."""
    element, *others = (Load(x.value.type, x.buffer, x.offset, x.predicate) for x in stores)
    for load in others:
        element = apply("arith.select", InRange(i1, load.predicate), load, element)
    return element


def _keeps_other_elements(spec: Scatter) -> bool:
    """Tell whether a scatter stores what is there already, wherever it has no update.

    One that replaces may serve several buffers, each for some of its columns.
    """
    first, *others = spec.stores
    checks = [check for store in spec.stores for check in store.predicate]
    if (spec.combiner and (others or checks)) or any(
        x.index.vars - {*spec.columns} for x in checks
    ):
        return False
    are_apart = all(
        is_unsatisfiable(a.predicate + b.predicate) for a, b in combinations(spec.stores, 2)
    )
    only_converts = all(store.value is cast(spec.acc, first.value.type) for store in spec.stores)
    return (
        are_apart
        and only_converts
        and cast(spec.initial, first.value.type) is read_stored(spec.stores)
    )
