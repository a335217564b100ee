"""Let the kernel that stores a value quantize it too, as a norm does for the next layer's product.

The wide value is still stored, since a residual needs it. But no launch reads it just to round it.
"""

from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.kernel_spec import KernelSpec, MapReduce, Store
from mixr.algebra.scalar import Apply, Constant, Load
from mixr.transforms.fuse.buffers import Buffer


def find_quantized_load(spec: KernelSpec) -> Load | None:
    """Return a kernel's one load, if it only turns a buffer of floats into bytes of the same layout."""
    if not isinstance(spec, MapReduce) or len(spec.stores) != 1:
        return None
    (store,) = spec.stores
    if store.value.type.bits != 8 or store.predicate or type(store.buffer) is not Buffer:
        return None
    leaves = [x for x in scalar.walk([store.value]) if not isinstance(x, Apply | Constant)]
    if (
        len(leaves) != 1
        or not isinstance(load := leaves[0], Load)
        or type(load.buffer) is not Buffer
    ):
        return None
    is_aligned = load.offset == store.offset and load.buffer.type.count == store.buffer.type.count
    return load if is_aligned and load.type.is_float and not load.predicate else None


def join_quantizer(writer: KernelSpec, quantizer: KernelSpec, load: Load) -> MapReduce | None:
    """Return the kernel that fills a quantizer's source, with the quantizer's store added."""
    sources = [store for store in writer.stores if store.buffer is load.buffer]
    if not isinstance(writer, MapReduce) or len(sources) != 1 or sources[0].combiner:
        return None
    (source,), (store,) = sources, quantizer.stores
    value = scalar.substitute(store.value, {}, {load: source.value})
    joined = Store(value, store.buffer, source.offset, source.predicate)
    return replace(writer, stores=(*writer.stores, joined))
