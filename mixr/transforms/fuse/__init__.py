"""The `fuse` pass: from a graph of migraphx ops to `kernel` ops on buffers."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec
from mixr.dialects import functions, host, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import buffer_type, get_attr, location_of
from mixr.support.errors import Error
from mixr.transforms.fuse import attention, contract
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.fuse.elements import Elements, is_anchor
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.map_reduce import find_repeated_sums, map_reduce, together
from mixr.transforms.fuse.numerics import Numerics
from mixr.transforms.fuse.partials import partials
from mixr.transforms.fuse.resample import resample
from mixr.transforms.graph.decompose import decompose_function

NEIGHBOURS = 8
"""How far back a kernel looks for one to join."""

Kernel = tuple[KernelSpec, tuple[Operation, ...]]
"""A form, and the ops that it stands for. The first gives it its place."""


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Group migraphx ops into kernel ops, with views folded into their index maps."""

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            decompose_function(function)
            rewrite(function, *planned(function))


def anchored_forms(function: FuncOp) -> list[tuple[mx.TensorOp, KernelSpec]]:
    """The contractions and resizes that a graph's kernels would be built around, with their forms."""
    kernels = planned(function)[0]
    firsts = [(op, spec) for spec, ops in kernels for op in ops[:1]]
    return [(op, spec) for op, spec in firsts if isinstance(op, mx.TensorOp) and is_anchor(op)]


def planned(function: FuncOp) -> tuple[list[Kernel], list[Buffer]]:
    """A graph's kernels in order, and the buffers of its results.

    Only a finished plan shows which values pass between kernels, and which sums are taken twice.
    If that gives some value two numbers, the graph is planned again with what was learned.
    """
    *body, last = function.body.ops
    for op in body:
        if not isinstance(op, mx.TensorOp):
            raise Error(f"{op.name} cannot be part of a kernel", location_of(op))
    functions.argument_types(function)
    results = [Buffer(type, v) for type, v in zip(functions.result_types(function), last.operands)]
    for buffer in results:
        if buffer.type.overlaps:
            raise Error(
                f"elements of the result {buffer.type} share their memory", location_of(last)
            )

    ops = [op for op in body if isinstance(op, mx.TensorOp)]
    stored, computed_once = set(last.operands), set[SSAValue]()
    numerics = Numerics(ops, stored)
    while True:
        graph = Graph.of(function, numerics)
        kernels = _plan_kernels(graph, results, computed_once)
        forms = [spec for spec, _ in kernels]
        repeated = find_repeated_sums(graph, forms) - computed_once
        computed_once |= repeated
        if not repeated:
            stored |= _find_narrow_stores(forms)
            numerics = Numerics(ops, stored)
            if not _misses_rounding(graph, numerics):
                return kernels, results


def _plan_kernels(
    graph: Graph, results: list[Buffer], computed_once: set[SSAValue]
) -> list[Kernel]:
    # An anchor's operands are expanded as it is placed, when little is known to be computed once.
    graph.find_repeatable_values({op.result for op in graph.ops if is_anchor(op)})
    _place_ops(graph)
    graph.stored |= computed_once
    graph.find_repeatable_values(graph.places.keys() | graph.stored)
    for buffer in results:
        assert buffer.value is not None
        if all(stride or n == 1 for n, stride in zip(buffer.type.shape, buffer.type.strides)):
            graph.homes.setdefault(buffer.value, buffer)
    return _side_by_side(_in_order(_kernels(graph, results)))


def _find_narrow_stores(forms: list[KernelSpec]) -> set[SSAValue]:
    buffers = (store.buffer for spec in forms for store in spec.stores)
    return {buffer.value for buffer in buffers if buffer.type.dtype.is_narrow_float}


def _misses_rounding(graph: Graph, needs: Numerics) -> bool:
    """Whether a kernel of the plan uses a value wide, where `needs` has it rounded."""
    missed = needs.rounded - graph.numerics.rounded
    uses = [*graph.wide_uses, *((op.operands[0], op) for op in graph.partials)]
    return any(value in missed and not needs.rounds_later(op) for value, op in uses)


def _place_ops(graph: Graph) -> None:
    for position, op in enumerate(graph.ops):
        if not is_anchor(op):
            graph.add(op)
            if isinstance(op, mx.ReduceOp) and (begun := partials(graph, op)):
                graph.partials[op] = begun
            continue
        if isinstance(op, mx.ContractionOp):
            anchor = attention.attention(graph, op) or contract.contract(graph, op)
        else:
            assert isinstance(op, mx.ResizeOp)
            anchor = resample(graph, op)
        graph.add_anchor(anchor)
        # What follows from an attention's statistics may join it, though it stands earlier.
        changed = set(anchor.gives)
        for earlier in graph.ops[min(map(graph.position.__getitem__, changed)) : position]:
            if earlier.result not in changed and not changed.isdisjoint(earlier.operands):
                changed.add(earlier.result)
                graph.add(earlier)


def _kernels(graph: Graph, results: list[Buffer]) -> list[Kernel]:
    """The kernels that fill the results and all that they read, each with the op it stands for."""
    wanted: dict[SSAValue, list[Buffer]] = defaultdict(list)
    queue: list[tuple[int, int, SSAValue]] = []
    seen: set[Buffer] = set()

    def want(buffer: Buffer) -> None:
        value = buffer.value
        if value is not None and buffer not in seen and buffer.type.count:
            seen.add(buffer)
            if not wanted[value]:
                heapq.heappush(queue, (-graph.position.get(value, -1), len(seen), value))
            wanted[value].append(buffer)
            if value in graph.reduced and buffer is graph.homes.get(value):
                graph.stored.add(value)

    def want_loads(roots: list[scalar.Scalar]) -> None:
        for load in scalar.find_loads(roots):
            if load.buffer.value in graph.position:
                want(load.buffer)

    for buffer in results:
        want(buffer)
    kernels: list[Kernel] = []
    forms: dict[Anchor, KernelSpec] = {}
    while queue:
        value = heapq.heappop(queue)[2]
        buffers = wanted.pop(value)
        if place := graph.places.get(value):
            spec = forms.get(place.anchor, place.anchor.spec)
            element = Elements(graph, place.anchor).of(value, place.at, place.when)
            stores = [
                buffer.store(element, place.at, place.when).substitute(
                    delinearize_onto(ZERO + i, place.copies)
                )
                for buffer in buffers
                for i in range(num_points(place.copies))
            ]
            spec = forms[place.anchor] = replace(spec, stores=(*spec.stores, *stores))
        else:
            spec = map_reduce(graph, value, buffers)
            kernels.append((spec, (value.owner,) if isinstance(value.owner, Operation) else ()))
        want_loads(spec.roots)
    return kernels + [(_classified(spec), (a.op, *a.absorbed)) for a, spec in forms.items()]


def _classified(spec: KernelSpec) -> KernelSpec:
    if isinstance(spec, Contract):
        return contract.classified(spec)
    return attention.classified(spec) if isinstance(spec, Attention) else spec


def _in_order(kernels: list[Kernel]) -> list[Kernel]:
    kernels = kernels[::-1]
    writer = {store.buffer: i for i, (spec, _) in enumerate(kernels) for store in spec.stores}
    needs = {
        i: [writer[load.buffer] for load in scalar.find_loads(spec.roots) if load.buffer in writer]
        for i, (spec, _) in enumerate(kernels)
    }
    return [kernels[i] for i in TopologicalSorter(needs).static_order()]


def _side_by_side(
    kernels: list[Kernel],
) -> list[Kernel]:
    """Join each map_reduce to an earlier one that has its axes and comes after all that it reads."""
    joined: list[Kernel] = []
    writer: dict[Buffer, int] = {}
    for spec, ops in kernels:
        ready = max(
            (writer.get(load.buffer, -1) for load in scalar.find_loads(spec.roots)), default=-1
        )
        position = len(joined)
        for i in range(max(ready + 1, len(joined) - NEIGHBOURS), len(joined)):
            if both := together(joined[i][0], spec):
                position, joined[i] = i, (both, joined[i][1] + ops)
                break
        else:
            joined.append((spec, ops))
        writer |= {store.buffer: position for store in spec.stores}
    return joined


def rewrite(
    function: FuncOp, kernels: list[Kernel], results: list[Buffer], dry: bool = False
) -> list[Buffer]:
    """Returns what each `host.alloc` holds. A `dry` run leaves the function as it is."""
    block, arguments = Block() if dry else function.body.block, function.args
    old, weights = list(block.ops), set(arguments[len(signature.input_names(function)) :])
    given, returned = set[SSAValue | None](arguments), set(results)
    memory: dict[Buffer, SSAValue] = {}

    def memory_of(buffer: Buffer) -> SSAValue:
        if buffer not in memory:
            flat = buffer_type(buffer.type.dtype, buffer.type.size)
            if buffer.data is not None:
                op = host.ConstantOp.of(buffer.data, buffer.type.dtype)
            elif buffer.value is not None and buffer.value in given and buffer not in returned:
                op = host.BufferOp.make([buffer.value], [flat], constant=buffer.value in weights)
            else:
                op = host.AllocOp.make([], [flat])
            block.add_op(op)
            memory[buffer] = op.result
        return memory[buffer]

    for spec, sources in kernels:
        kernel = kernel_spec.write(spec, memory_of)
        kernel.location = (*sources, function)[0].location
        if pins := [
            str(get_attr(op, PERF_CONFIG)) for op in sources if PERF_CONFIG in op.attributes
        ]:
            kernel.attributes[PERF_CONFIG] = StringAttr(" ".join(pins))
        block.add_op(kernel)
    outputs = [host.ResultOp.make([memory_of(buffer)], [buffer.type]) for buffer in results]
    block.add_ops([*outputs, ReturnOp(*outputs)])
    for op in reversed(old):
        block.erase_op(op)
    allocated = [
        buffer for buffer, value in memory.items() if isinstance(value.owner, host.AllocOp)
    ]
    if dry:
        block.drop_all_references()
    return allocated
