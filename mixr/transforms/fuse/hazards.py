"""Order the kernels that share the memory of an overwritten argument.

A write follows the kernels that read what it destroys (write after read), and the earlier writes of
the same elements (write after write). Where no order gives that, the writes to blame are reported.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from mixr.algebra import scalar
from mixr.algebra.in_place import may_update_in_place
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import MAX_BUFFERS, KernelSpec, MapReduce, list_read_buffers
from mixr.transforms.fuse.buffers import Buffer, Version
from mixr.transforms.fuse.overwrites import locate, may_overlap


class BlockedWrites(Exception):
    """These writes would destroy what some kernel has yet to read."""

    def __init__(self, versions: Collection[Version]):
        super().__init__("no order of the kernels lets them overwrite an argument")
        self.versions = versions


def sort_with_hazards(specs: Sequence[KernelSpec], needs: Mapping[int, list[int]]) -> list[int]:
    """Return the numbers of the kernels in an order, given those whose values each one needs."""
    writers: dict[Buffer, dict[Version, int]] = defaultdict(dict)
    for number, spec in enumerate(specs):
        for store in spec.stores:
            if isinstance(store.buffer, Version):
                writers[store.buffer.whole][store.buffer] = number
    blamed: dict[tuple[int, int], list[Version]] = defaultdict(list)
    for number, spec in enumerate(specs if writers else ()):
        for earlier, later, version in _list_hazards(number, spec, writers):
            blamed[earlier, later].append(version)
    sorter = TopologicalSorter(needs)
    for earlier, later in blamed:
        sorter.add(later, earlier)
    try:
        order = list(sorter.static_order())
    except CycleError as error:
        versions = [x for edge in pairwise(error.args[1]) for x in blamed.get(edge, ())]
        if not versions:
            raise
        raise BlockedWrites(versions) from None
    awaited = {*(number for each in needs.values() for number in each), *(x for x, _ in blamed)}
    return sorted(order, key=lambda number: number not in awaited and is_counter(specs[number]))


def is_counter(spec: KernelSpec) -> bool:
    """Tell whether a kernel updates one element in place, as each layer's count of tokens is.

    Those that nothing waits for go last, where they are one launch and stand between no others.
    """
    is_scalar = isinstance(spec, MapReduce) and num_points(spec.axes) == 1
    is_plain = is_scalar and not scalar.find_reductions(spec.roots)
    return is_plain and all(isinstance(store.buffer, Version) for store in spec.stores)


def join_counters(first: KernelSpec, second: KernelSpec) -> KernelSpec | None:
    """Return one kernel for two such updates, if neither touches what the other writes."""
    if not is_counter(first) or not is_counter(second):
        return None
    (own, written), (others, later) = map(list_memories, (first, second))
    are_apart = written.isdisjoint(others | later) and later.isdisjoint(own)
    if not are_apart or len(own | others) > MAX_BUFFERS:
        return None
    return replace(first, stores=first.stores + second.stores)


def list_memories(spec: KernelSpec) -> tuple[set[Buffer], set[Buffer]]:
    """Return the memories that a kernel reads, and those that it writes."""
    return {x.whole for x in list_read_buffers(spec)}, {x.buffer.whole for x in spec.stores}


def _list_hazards(
    number: int, spec: KernelSpec, writers: Mapping[Buffer, Mapping[Version, int]]
) -> Iterator[tuple[int, int, Version]]:
    """Yield pairs of kernels that must run in that order, each with the write that is the reason."""
    loads = [load for load in scalar.find_loads(spec.roots) if load.buffer.whole in writers]
    for version in (store.buffer for store in spec.stores if isinstance(store.buffer, Version)):
        memory = version.whole
        read = [load.buffer for load in loads if load.buffer.whole is memory]
        if read and not may_update_in_place(spec, *read, *writers[memory]):
            yield number, number, version
        for earlier in version.history:
            if earlier.is_written and may_overlap(memory, locate(earlier), locate(version)):
                yield writers[memory][earlier], number, version
    for load in loads:
        memory, known = load.buffer.whole, {load.buffer, *load.buffer.history}
        for version, writer in writers[memory].items():
            is_later = version not in known and writer != number
            if is_later and may_overlap(memory, load.offset, locate(version)):
                yield number, writer, version
