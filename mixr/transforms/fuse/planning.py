"""Plan a graph's kernels: which ops each computes, what it stores, and the order they run in."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra import hints, scalar
from mixr.algebra.index import ZERO, delinearize_onto, num_points
from mixr.algebra.kernel_spec import (
    Contract,
    ContractionSpec,
    KernelSpec,
    MapReduce,
    list_read_buffers,
)
from mixr.dialects import dims, functions, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.base import is_negative
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error
from mixr.transforms.fuse.attention import match_attention
from mixr.transforms.fuse.boundaries import find_costly_values
from mixr.transforms.fuse.buffers import Buffer, BufferWindow, StagingBuffer, Version
from mixr.transforms.fuse.contract import build_contract
from mixr.transforms.fuse.costs import enlarge
from mixr.transforms.fuse.elements import Elements, is_anchor
from mixr.transforms.fuse.followers import join_follower, may_lead
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.hazards import BlockedWrites, join_counters, sort_with_hazards
from mixr.transforms.fuse.map_reduce import build_copy, build_map_reduce, find_repeated_sums
from mixr.transforms.fuse.numerics import Numerics
from mixr.transforms.fuse.ordered import build_ordered, build_scatter_in_place
from mixr.transforms.fuse.overwrites import plan_overwrites
from mixr.transforms.fuse.parameters import join_preparations, only_reads_arguments
from mixr.transforms.fuse.partials import find_broken_partials, plan_partial_reduction
from mixr.transforms.fuse.quantizers import find_quantized_load, join_quantizer
from mixr.transforms.fuse.resample import build_resample
from mixr.transforms.fuse.twin_scatters import join_twin
from mixr.transforms.fuse.weight_sums import find_weight_sums
from mixr.transforms.kernel.axes import normalize_axes
from mixr.transforms.kernel.siblings import join_sibling


@dataclass(frozen=True)
class PlannedKernel:
    spec: KernelSpec
    sources: tuple[Operation, ...]
    """The kernel stands for these ops, and takes its location from the first."""
    factors: tuple[SSAValue, ...] = ()
    """A product's operands stand for these values."""
    prepares: mx.TensorOp | None = None
    """A kernel that stands for no op fills a buffer for this one's kernel."""


@dataclass(frozen=True)
class FusionPlan:
    kernels: list[PlannedKernel]
    """The kernels are in the order in which they run."""
    results: list[Buffer]
    reasons: dict[SSAValue, str]
    """This says why some values are stored, where the kernels alone do not show it."""
    list_pieces: Callable[[Buffer], list[Buffer]]
    """This gives what kernels write to fill a buffer."""
    overwritten: dict[Buffer, Version]
    """The memory of each of these results starts out holding an argument."""
    prepared: set[Buffer]
    """These are filled as the program is loaded, and not in each call."""

    def list_anchors(self) -> list[tuple[mx.TensorOp, KernelSpec]]:
        """Return the ops that kernels are built around, with their specs."""
        firsts = [(op, kernel.spec) for kernel in self.kernels for op in kernel.sources[:1]]
        return [(op, spec) for op, spec in firsts if isinstance(op, mx.TensorOp) and is_anchor(op)]


def plan_fusion(function: FuncOp) -> FusionPlan:
    """Plan a graph's kernels, and leave the graph as it is.

    Only a finished plan shows which values pass between kernels, and which sums are taken twice.
    If that gives some value two numbers, the graph is planned again with what was learned. So it is
    if a reduction cannot begin in the contraction that feeds it, if a value is cheaper to store than
    to compute where it is used, if a kernel would read the concat that it writes, or if an argument
    would be overwritten while it is still needed.
    """
    with hints.expecting(dims.read_scenario(function)):
        return _plan_until_settled(function)


def _plan_until_settled(function: FuncOp) -> FusionPlan:
    *body, last = function.body.ops
    for op in body:
        if not isinstance(op, mx.TensorOp):
            raise Error(f"{op.name} cannot be part of a kernel", location_of(op))
    functions.argument_types(function)
    results = [Buffer(type, v) for type, v in zip(functions.result_types(function), last.operands)]
    for buffer in results:
        if is_negative(*buffer.type.list_gaps()):
            raise Error(
                f"elements of the result {buffer.type} share their memory", location_of(last)
            )

    ops = [op for op in body if isinstance(op, mx.TensorOp)]
    stored, computed_once = set(last.operands), set[SSAValue]()
    numerics, unsplit = Numerics(ops, stored), set[mx.TensorOp]()
    costly, apart = dict[SSAValue, str](), set[SSAValue]()
    marks = signature.read_overwrites(function)
    overwrites = plan_overwrites(ops, {results[i]: function.args[j] for i, j in marks.items()})
    while True:
        graph = Graph.build(function, numerics, costly, apart, overwrites)
        try:
            kernels = _plan_kernels(graph, results, computed_once, unsplit)
        except BlockedWrites as blocked:
            overwrites.give_way(blocked.versions)
            continue
        specs = [kernel.spec for kernel in kernels]
        if broken := find_broken_partials(graph, specs):
            unsplit |= broken
            continue
        overwritten = _find_overwritten_concats(specs)
        products = ((each.spec, each.factors) for each in kernels if not _is_tuned_whole(each))
        with hints.expecting(enlarge(hints.get_scenario())):
            dear = find_costly_values(graph, products)
        if overwritten or dear:
            apart |= overwritten
            costly |= dear
            continue
        repeated = find_repeated_sums(graph, specs) - computed_once
        computed_once |= repeated
        if not repeated:
            stored |= _find_narrow_stores(specs)
            numerics = Numerics(ops, stored)
            if not _misses_rounding(graph, numerics):
                prepared = find_weight_sums(function, specs, results)
                return FusionPlan(
                    kernels,
                    results,
                    graph.reasons,
                    graph.list_pieces,
                    overwrites.arguments,
                    prepared,
                )


def _plan_kernels(
    graph: Graph, results: list[Buffer], computed_once: set[SSAValue], unsplit: set[mx.TensorOp]
) -> list[PlannedKernel]:
    # An anchor's operands are expanded as it is added, when little is known to be computed once.
    graph.find_repeatable_values({op.result for op in graph.ops if is_anchor(op)})
    _assign_ops(graph, unsplit)
    graph.stored |= computed_once
    graph.find_repeatable_values(graph.fused.keys() | graph.stored)
    results = [buffer for buffer in results if buffer not in graph.overwrites.arguments]
    for buffer in results:
        assert buffer.value is not None
        if all(stride != 0 or n == 1 for n, stride in zip(buffer.type.shape, buffer.type.strides)):
            graph.buffers.setdefault(buffer.value, buffer)
    for memory, versions in graph.overwrites.versions.items():
        is_direct = len(versions) == 1 and versions[0] not in graph.overwrites.staged
        if is_direct and memory.value is not None and versions[0].value is memory.value:
            graph.buffers.setdefault(memory.value, versions[0])
    kernels = _join_followers(graph, _join_quantizers(_collect_kernels(graph, results)))
    return _join_twin_scatters(
        _fuse_siblings(_join_preparations(graph, _sort_topologically(graph, kernels)))
    )


def _is_tuned_whole(kernel: PlannedKernel) -> bool:
    """Tell whether a kernel has a `perf_config` of rocMLIR's, which is for its ops as one kernel.

    mixr's own pins never change a plan, so that a config which it reports can be given back to it.
    """
    pins = (str(get_attr(op, functions.PERF_CONFIG, "")) for op in kernel.sources)
    return any(pin and "=" not in pin for pin in pins)


def _find_overwritten_concats(specs: list[KernelSpec]) -> set[SSAValue]:
    """Find the concats that a kernel reads from a buffer in which it also writes a later part."""
    found: set[SSAValue] = set()
    for spec in specs:
        if written := {s.buffer.whole for s in spec.stores if isinstance(s.buffer, BufferWindow)}:
            read = (load.buffer for load in scalar.find_loads(spec.roots))
            found.update(buffer.value for buffer in read if buffer.whole in written)
    return found


def _find_narrow_stores(specs: list[KernelSpec]) -> set[SSAValue]:
    buffers = (store.buffer for spec in specs for store in spec.stores)
    return {buffer.value for buffer in buffers if buffer.type.dtype.is_narrow_float}


def _misses_rounding(graph: Graph, needs: Numerics) -> bool:
    """Tell whether a kernel of the plan uses a value wide, where `needs` has it rounded."""
    missed = needs.rounded - graph.numerics.rounded
    uses = [*graph.wide_uses, *((op.operands[0], op) for op in graph.partials)]
    return any(value in missed and not needs.rounds_later(op) for value, op in uses)


def _assign_ops(graph: Graph, unsplit: set[mx.TensorOp]) -> None:
    """Give each anchor a kernel, and let the ops that follow it join.

    A reduction may begin in such a kernel, unless it is in `unsplit`.
    """
    for position, op in enumerate(graph.ops):
        if not is_anchor(op) or op.result in graph.updated:
            graph.add(op)
            if op in unsplit:
                continue
            if isinstance(op, mx.ReduceOp) and (buffer := plan_partial_reduction(graph, op)):
                graph.partials[op] = buffer
            continue
        if isinstance(op, mx.ContractionOp):
            anchor = match_attention(graph, op) or build_contract(graph, op)
        elif isinstance(op, mx.ResizeOp):
            anchor = build_resample(graph, op)
        elif op.result in graph.fused:  # The kernel of an earlier top-k makes it too.
            continue
        else:
            anchor = build_ordered(graph, op)
        graph.add_anchor(anchor)
        # What follows from an attention's statistics may join it, though it stands earlier.
        changed = set(anchor.provides)
        for earlier in graph.ops[min(map(graph.position.__getitem__, changed)) : position]:
            if earlier.result not in changed and not changed.isdisjoint(earlier.operands):
                changed.add(earlier.result)
                graph.add(earlier)


def _collect_kernels(graph: Graph, results: list[Buffer]) -> list[PlannedKernel]:
    """Return the kernels that fill the results and all that those read, working from the end."""
    wanted: dict[SSAValue, list[Buffer]] = defaultdict(list)
    queue: list[tuple[int, int, SSAValue]] = []
    seen: set[Buffer] = set()

    def request(buffer: Buffer) -> None:
        value = buffer.value
        if value is not None and buffer not in seen and buffer.type.count != 0:
            seen.add(buffer)
            if value in graph.concats.in_place:
                for piece in graph.list_pieces(buffer):
                    request(piece)
                return
            if not wanted[value]:
                heapq.heappush(queue, (-graph.position.get(value, -1), len(seen), value))
            wanted[value].append(buffer)
            if value in graph.reduced and buffer is graph.buffers.get(value):
                graph.stored.add(value)

    kernels: list[PlannedKernel] = []
    for buffer in results:
        request(buffer)
    for version in graph.overwrites.list_writes():
        if version in graph.overwrites.staged and not version.updates:
            type = version.type
            request(staging := StagingBuffer(mx.Shaped.of(type.shape, type.dtype), version.value))
            kernels.append(PlannedKernel(build_copy(staging, [version]), ()))
        else:
            request(version)
    seen.update(graph.updated.values())
    anchored: dict[Anchor, KernelSpec] = {}
    while queue:
        value = heapq.heappop(queue)[2]
        buffers = wanted.pop(value)
        if fused := graph.fused.get(value):
            spec = anchored.get(fused.anchor, fused.anchor.spec)
            element = Elements(graph, fused.anchor).of(value, fused.at, fused.predicate)
            stores = [
                buffer.store(element, fused.at, fused.predicate).substitute(
                    delinearize_onto(ZERO + i, fused.copies)
                )
                for buffer in buffers
                for i in range(num_points(fused.copies))
            ]
            spec = anchored[fused.anchor] = replace(spec, stores=(*spec.stores, *stores))
        elif version := graph.updated.get(value):
            if copies := [buffer for buffer in buffers if buffer is not version]:
                kernels.append(PlannedKernel(build_copy(version, copies), ()))
            if version not in buffers:
                continue
            assert isinstance(value.owner, mx.ScatterOp)
            spec = build_scatter_in_place(graph, value.owner)
            kernels.append(PlannedKernel(spec, (value.owner,)))
        else:
            spec = build_map_reduce(graph, value, buffers)
            sources = (value.owner,) if isinstance(value.owner, Operation) else ()
            kernels.append(PlannedKernel(spec, sources))
        earlier = fused.anchor.earlier if fused else ()
        for load in scalar.find_loads(root for each in (spec, *earlier) for root in each.roots):
            if load.buffer.value in graph.position:
                request(load.buffer)
    for anchor, spec in anchored.items():
        final = normalize_axes(spec) if isinstance(spec, ContractionSpec) else spec
        kernels.append(PlannedKernel(final, (anchor.op, *anchor.absorbed), anchor.factors))
        kernels += [PlannedKernel(each, (), prepares=anchor.op) for each in anchor.earlier[::-1]]
    return kernels


def _join_quantizers(kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    kept = dict(enumerate(kernels))
    writers = {store.buffer: i for i, kernel in kept.items() for store in kernel.spec.stores}
    for number, kernel in enumerate(kernels):
        load = find_quantized_load(kept[number].spec)
        if not load or (first := writers.get(load.buffer, -1)) not in kept:
            continue
        if spec := join_quantizer(kept[first].spec, kernel.spec, load):
            kept[first] = PlannedKernel(spec, kept[first].sources + kept.pop(number).sources)
    return list(kept.values())


def _join_followers(graph: Graph, kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    """Give each dot the elementwise kernels that read its result, and otherwise only earlier values."""
    leaders = {
        kernel.spec.stores[0].buffer: number
        for number, kernel in enumerate(kernels)
        if isinstance(kernel.spec, Contract) and may_lead(kernel.spec)
        if isinstance(kernel.sources[0], mx.DotOp) and not _is_tuned_whole(kernel)
    }
    kept = dict(enumerate(kernels))
    for number, kernel in reversed(list(enumerate(kernels))):
        is_pinned = any(functions.PERF_CONFIG in op.attributes for op in kernel.sources)
        if not isinstance(kernel.spec, MapReduce) or is_pinned:
            continue
        reads = list_read_buffers(kernel.spec)
        for result in (buffer for buffer in reads if buffer in leaders and buffer is buffer.whole):
            leader, others = kept[leaders[result]], (x.value for x in reads if x is not result)
            assert isinstance(leader.spec, Contract)
            if any(
                x in graph.position and not graph.precedes_anchor(x, result.value) for x in others
            ):
                continue
            if spec := join_follower(leader.spec, kernel.spec):
                sources = leader.sources + kept.pop(number).sources
                kept[leaders[result]] = replace(leader, spec=spec, sources=sources)
                break
    return list(kept.values())


def _sort_topologically(graph: Graph, kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    kernels = kernels[::-1]
    specs = dict(enumerate(kernel.spec for kernel in kernels))
    writer = {store.buffer: i for i, spec in specs.items() for store in spec.stores}
    needs: dict[int, list[int]] = {}
    for i, spec in specs.items():
        pieces = (
            piece for buffer in list_read_buffers(spec) for piece in graph.list_pieces(buffer)
        )
        needs[i] = [writer[piece] for piece in pieces if writer.get(piece, i) != i]
    return [kernels[i] for i in sort_with_hazards([*specs.values()], needs)]


def _join_preparations(graph: Graph, kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    done, latest = list[PlannedKernel](), list[int]()
    for kernel in kernels:
        if only_reads_arguments(graph, kernel.spec):
            joins = ((i, join_preparations(done[i].spec, kernel.spec)) for i in reversed(latest))
            if found := next(((i, spec) for i, spec in joins if spec), None):
                done[found[0]] = PlannedKernel(found[1], done[found[0]].sources + kernel.sources)
                continue
            latest.append(len(done))
        done.append(kernel)
    return done


def _fuse_siblings(kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    """Do what the `fuse-siblings` pass does, before the kernels are IR."""
    done: list[PlannedKernel] = []
    for kernel in kernels:
        earlier = (each.spec for each in reversed(done))
        # Versions may overlap, so their writes keep their order.
        stays = any(isinstance(store.buffer, Version) for store in kernel.spec.stores)
        if not stays and (joined := join_sibling(kernel.spec, earlier, lambda x: x.whole)):
            distance, spec = joined
            sibling = done[-1 - distance]
            sources = sibling.sources + kernel.sources
            done[-1 - distance] = PlannedKernel(spec, sources, prepares=sibling.prepares)
        elif done and (spec := join_counters(done[-1].spec, kernel.spec)):
            done[-1] = PlannedKernel(spec, done[-1].sources + kernel.sources)
        else:
            done.append(kernel)
    return done


def _join_twin_scatters(kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    done: list[PlannedKernel] = []
    for kernel in kernels:
        if joined := join_twin(kernel.spec, (each.spec for each in reversed(done))):
            distance, spec = joined
            kernel = PlannedKernel(spec, done.pop(-1 - distance).sources + kernel.sources)
        done.append(kernel)
    return done
