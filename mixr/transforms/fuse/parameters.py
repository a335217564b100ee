"""Compute the small functions of arguments that epilogues need, for many layers in one launch.

A batch norm whose statistics are arguments has a factor weight / sqrt(variance + epsilon) for each
channel. An epilogue would take that root again in each tile, and no memory traffic hides it there.
A launch for each layer would cost as much. But such values need no other kernel, so those of one size
can all be computed at once, before the first layer that needs one.
"""

from xdsl.ir import BlockArgument, SSAValue

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import MAX_BUFFERS, KernelSpec, MapReduce, list_read_buffers
from mixr.dialects.migraphx import shaped
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.fuse.graph import Graph
from mixr.transforms.kernel.siblings import merge_siblings

PREPARED = "it takes functions of arguments, which each tile of an epilogue would compute again"
MAX_ELEMENTS = 1 << 13
MAX_STORES = 32
"""One kernel computes so many values, which then share the cost of its launch."""


def pays_to_prepare(graph: Graph, value: SSAValue, operations: int, repeats: int) -> bool:
    """Tell whether to store a value, whose functions an epilogue would otherwise repeat so often."""
    loaded = graph.list_loaded(value)
    if hint(shaped(value).count) > MAX_ELEMENTS or not loaded:
        return False
    seconds = operations * repeats * costs.load_fusion_costs().operation
    is_early = all(isinstance(x, BlockArgument) for x in loaded)
    return is_early and seconds > costs.estimate_launches(1) / MAX_STORES


def only_reads_arguments(graph: Graph, spec: KernelSpec) -> bool:
    """Tell whether a kernel only stores such values, and so could run before all the others."""
    if not isinstance(spec, MapReduce):
        return False
    read, written = list_read_buffers(spec), [store.buffer for store in spec.stores]
    return (
        all(type(x) is Buffer for x in (*read, *written))
        and all(isinstance(x.value, BlockArgument) for x in read)
        and all(graph.reasons.get(x.value) == PREPARED for x in written)
    )


def join_preparations(first: KernelSpec, second: KernelSpec) -> MapReduce | None:
    """Return one kernel for two that only read arguments, if they have one size and it has room."""
    assert isinstance(first, MapReduce) and isinstance(second, MapReduce)
    sizes = [(num_points(x.rows), num_points(x.columns)) for x in (first, second)]
    stores = len(first.stores) + len(second.stores)
    buffers = stores + len({*list_read_buffers(first), *list_read_buffers(second)})
    if sizes[0] != sizes[1] or stores > MAX_STORES or buffers > MAX_BUFFERS:
        return None
    return merge_siblings(first, second)
