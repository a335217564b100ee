"""Join independent map_reduce kernels over equal axes into one launch: horizontal fusion."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var, delinearize_onto, linearize, num_points, packed_strides
from mixr.algebra.kernel_spec import MAX_BUFFERS, KernelSpec, MapReduce, list_read_buffers
from mixr.dialects import host, kernel
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import get_attr
from mixr.transforms.kernel.patterns import KernelPass, replace_kernel

MAX_DISTANCE = 8
"""A kernel looks this many kernels back for a sibling."""
MAX_STORES = 4
"""A kernel with this many stores takes no further sibling."""
MAX_PARTS_OF_ONE_MEMORY = 32
"""It may have this many if they are gathers that fill one concat."""


def join_sibling(
    spec: KernelSpec,
    earlier: Iterable[KernelSpec],
    find_memory: Callable[[Any], Hashable] = lambda buffer: buffer,
) -> tuple[int, MapReduce] | None:
    """Join a kernel to the first one that suits it, of those that it can run at once with.

    `earlier` gives the kernels before it, the nearest first. The result has the sibling's number
    among those, and the kernel that does the work of both. Buffers that are parts of one memory, by
    `find_memory`, may be written at once, but not while any of them is read.
    """
    if not isinstance(spec, MapReduce):
        return None
    reads, writes = _find_reads(spec), _find_writes(spec)

    def overlap(first: set[Hashable], second: set[Hashable]) -> bool:
        return not set(map(find_memory, first)).isdisjoint(map(find_memory, second))

    independent: list[tuple[KernelSpec, set[Hashable]]] = []
    for other in islice(earlier, MAX_DISTANCE):
        other_reads = _find_reads(other)
        other_writes = _find_writes(other)
        if other_writes & writes or overlap(other_writes, reads) or overlap(other_reads, writes):
            break
        independent.append((other, other_reads))
    for number, (other, other_reads) in reversed(list(enumerate(independent))):
        if not isinstance(other, MapReduce) or len(reads | other_reads) > MAX_BUFFERS:
            continue
        if _describe_shape(other) != _describe_shape(spec):
            continue
        is_one_concat = len(set(map(find_memory, writes | _find_writes(other)))) == 1
        has_room = is_one_concat and len(other.stores) < MAX_PARTS_OF_ONE_MEMORY
        if has_room and _only_gathers(spec) and _only_gathers(other):
            return number, merge_siblings(other, spec)
        if len(other.stores) >= MAX_STORES:
            continue
        # Without a reduction or a read in common, one launch would save nothing but itself.
        if reads & other_reads or scalar.find_reductions(spec.roots):
            return number, merge_siblings(other, spec)
    return None


def _find_reads(spec: KernelSpec) -> set[Hashable]:
    return set(list_read_buffers(spec))


def _find_writes(spec: KernelSpec) -> set[Hashable]:
    return {store.buffer for store in spec.stores}


def _only_gathers(spec: MapReduce) -> bool:
    gathers = (any(isinstance(x, scalar.At) for x in scalar.walk([root])) for root in spec.roots)
    return all(gathers) and not scalar.find_reductions(spec.roots)


def _describe_shape(spec: MapReduce) -> tuple[int, int, bool]:
    reduces = bool(scalar.find_reductions(spec.roots))
    return num_points(spec.rows), num_points(spec.columns), reduces


def merge_siblings(first: MapReduce, second: MapReduce) -> MapReduce:
    """Return the first kernel with the second's stores too, their points paired in order."""
    moved: dict[Var, Expr] = {}
    for ours, theirs in (first.rows, second.rows), (first.columns, second.columns):
        strides = packed_strides([axis.extent for axis in ours])
        moved |= delinearize_onto(linearize([axis.expr for axis in ours], strides), theirs)
    return replace(first, stores=first.stores + second.substitute(moved).stores)


class FuseSiblings(RewritePattern):
    """A map_reduce joins an earlier one with as many rows and columns, if neither needs the other."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.MapReduceOp, rewriter: PatternRewriter) -> None:
        earlier = list(islice(_walk_back(op), MAX_DISTANCE))
        joined = join_sibling(kernel_spec.read(op), map(kernel_spec.read, earlier))
        if joined is None:
            return
        sibling = earlier[joined[0]]
        _hoist_buffers(op, sibling, rewriter)
        if pins := [get_attr(x, PERF_CONFIG) for x in (sibling, op) if PERF_CONFIG in x.attributes]:
            sibling.attributes[PERF_CONFIG] = StringAttr(" ".join(map(str, pins)))
        rewriter.erase(op)
        replace_kernel(sibling, joined[1], rewriter)


_SOURCES = host.AllocOp | host.BufferOp | host.ConstantOp
"""These ops only name memory, so a kernel may move past them, and they past a kernel."""


def _walk_back(op: Operation) -> Iterator[kernel.KernelOp]:
    """Yield the kernels before an op, as far back as an op whose effects are unknown."""
    earlier = op.prev_op
    while isinstance(earlier, kernel.KernelOp | _SOURCES):
        if isinstance(earlier, kernel.KernelOp):
            yield earlier
        earlier = earlier.prev_op


def _hoist_buffers(op: Operation, sibling: Operation, rewriter: PatternRewriter) -> None:
    """Move above the sibling those of an op's buffers that are defined after it."""
    used = {operand.owner for inner in op.walk() for operand in inner.operands}
    between = sibling.next_op
    while between is not None and between is not op:
        source, between = between, between.next_op
        if source in used:
            source.detach()
            rewriter.insert(source, InsertPoint.before(sibling))


@dataclass(frozen=True)
class FuseSiblingsPass(KernelPass):
    """Join independent map_reduce kernels that have as many rows and columns."""

    name = "fuse-siblings"

    def make_pattern(self) -> RewritePattern:
        return FuseSiblings()
