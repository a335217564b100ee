"""Join two small scatters in place that have the same positions, as a decoder's keys and values do."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import TypeGuard

from mixr.algebra.hints import hint
from mixr.algebra.in_place import read_stored, updates_in_place
from mixr.algebra.index import RangeCheck, Var, num_points
from mixr.algebra.kernel_spec import KernelSpec, Scatter
from mixr.algebra.scalar import InRange, apply
from mixr.dtypes import i1
from mixr.transforms.fuse.hazards import list_memories
from mixr.transforms.kernel.siblings import MAX_DISTANCE

MAX_ELEMENTS = 1 << 16
"""The joined kernel computes both updates at each point. With more elements, that outweighs a launch."""


def join_twin(spec: KernelSpec, earlier: Iterable[KernelSpec]) -> tuple[int, Scatter] | None:
    """Join to a scatter an earlier one that can wait for it.

    `earlier` gives the kernels before it, the nearest first. The result has the twin's number among
    those, and the kernel that does the work of both.
    """
    if not _may_join(spec):
        return None
    reads, writes = list_memories(spec)
    for number, other in enumerate(islice(earlier, MAX_DISTANCE)):
        other_reads, other_writes = list_memories(other)
        can_wait = other_writes.isdisjoint(reads | writes) and other_reads.isdisjoint(writes)
        if can_wait and _may_join(other) and _describe(other) == _describe(spec):
            return number, _merge(other, spec)
        reads, writes = reads | other_reads, writes | other_writes
    return None


def _may_join(spec: KernelSpec) -> TypeGuard[Scatter]:
    if not isinstance(spec, Scatter) or spec.combiner or len(spec.stores) > 1:
        return False
    count = num_points(spec.batch + spec.updates + spec.columns)
    return hint(count) <= MAX_ELEMENTS and updates_in_place(spec)


def _describe(spec: Scatter) -> tuple[object, ...]:
    return spec.groups, spec.position, spec.acc


def _merge(first: Scatter, second: Scatter) -> Scatter:
    """Return a scatter with one more axis of columns, which chooses between the two."""
    twin = Var("twin", 2)
    stores = tuple(
        replace(each.stores[0], predicate=(RangeCheck(twin.expr - i, 1),))
        for i, each in enumerate((first, second))
    )
    update = apply("arith.select", InRange(i1, stores[1].predicate), second.update, first.update)
    columns = twin, *first.columns
    return replace(
        first, stores=stores, columns=columns, initial=read_stored(stores), update=update
    )
