"""A kernel may update a buffer in place, if each element is read only by the point that writes it.

Two forms do so: elementwise work with no reduction, and a scatter whose initial values are those of
the buffer that it stores to. A schedule must compute each of their points just once.
"""

from typing import Any

from mixr.algebra import scalar
from mixr.algebra.kernel_spec import KernelSpec, MapReduce, Scatter
from mixr.algebra.scalar import Load, cast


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
        own = Load(store.value.type, store.buffer, store.offset, ())
        only_converts = store.value is cast(spec.acc, own.type) and not store.predicate
        is_kept = only_converts and cast(spec.initial, own.type) is own
        others = scalar.find_loads([spec.position, spec.update])
        return is_kept and len(spec.stores) == 1 and all(x.buffer not in buffers for x in others)
    if not isinstance(spec, MapReduce) or spec.columns or scalar.find_reductions(spec.roots):
        return False
    others = scalar.find_loads(each.value for each in spec.stores if each is not store)
    own_loads = (x for x in scalar.find_loads([store.value]) if x.buffer in buffers)
    is_private = all(x.buffer not in buffers for x in others)
    return is_private and all(x.offset == store.offset for x in own_loads)
