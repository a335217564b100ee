"""Build the `kernel.map_reduce` for a value that no contraction or resize computes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import KernelSpec, MapReduce, order_by_stride
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Graph
from mixr.transforms.fuse.structure import skip_views


def build_map_reduce(graph: Graph, value: SSAValue, buffers: Sequence[Buffer]) -> MapReduce:
    """Reductions are computed in the kernel if they share their rows; others get their own."""
    axes = axes_of(shaped(value).shape)
    at = coordinates(axes)
    inline = [value]
    # A rounded copy is made with the value itself: `join_sibling` then joins the two kernels.
    if isinstance(value.owner, mx.ConvertOp):
        source = value.owner.input
        if source in graph.reduced and source not in graph.compared:
            inline.append(source)
    inline += _find_twin_states(graph, value)
    while True:
        elements = Elements(graph, inline=inline, reduces=True)
        element = elements.of(value, at)
        stores = tuple(buffer.store(element, at, ()) for buffer in buffers)
        spec = MapReduce(stores, axes, ()).split_divided_axes()
        reductions = scalar.find_reductions(spec.roots)
        ops = {node: graph.reducers[node.axes[0]] for node in reductions if node.axes}
        last = max(ops, key=lambda node: graph.position[ops[node].result], default=None)
        rows = set(spec.rows) if last is None else last.vars
        columns = [axis for axis in spec.rows if axis not in rows]
        misfits = {
            op.result
            for node, op in ops.items()
            if node.vars != rows
            or not rows <= set(spec.rows)
            or hint(num_points(rows)) > hint(op.inputs[0].count // num_points(node.axes))
        } - {value}
        if not misfits:
            graph.expansions[value] = elements.computed
            offset = spec.stores[0].offset
            kept = [axis for axis in spec.rows if axis in rows]
            return replace(
                spec, rows=order_by_stride(kept, offset), columns=order_by_stride(columns, offset)
            )
        inline = [value]
        graph.stored.add(max(misfits, key=graph.position.__getitem__))


def build_copy(source: Buffer, buffers: Sequence[Buffer]) -> MapReduce:
    """Return the kernel that copies a value from one buffer to others."""
    assert source.value is not None
    axes = axes_of(shaped(source.value).shape)
    element = source.load(at := coordinates(axes), ())
    stores = tuple(buffer.store(element, at, ()) for buffer in buffers)
    return MapReduce(stores, order_by_stride(axes, stores[0].offset), ())


def _find_twin_states(graph: Graph, value: SSAValue) -> list[SSAValue]:
    """Return the states that a step's last one is made from, as an LSTM's output is from its cell.

    If it computes those too, `join_sibling` can make one kernel of the step.
    """
    states, results = graph.recurrences.states, graph.recurrences.results
    if value not in results and (value not in states or value in graph.recurrences.carried):
        return []
    twins: dict[SSAValue, None] = {}
    steps = [value]
    while steps:
        op = steps.pop().owner
        for operand in op.operands if isinstance(op, mx.ElementwiseOp) else ():
            is_inside = graph.is_free(operand) or (value in results and operand in graph.reduced)
            if is_inside and operand.has_one_use():
                steps.append(operand)
            elif operand not in graph.compared and (
                operand in results or (operand in states and operand in graph.reasons)
            ):
                twins[operand] = None
    return [twin for twin in twins if shaped(twin).shape == shaped(value).shape]


def find_repeated_sums(graph: Graph, specs: Sequence[KernelSpec]) -> set[SSAValue]:
    """Find the compared values that several kernels make from a sum, each in its own order.

    Of a chain of them, only the last is given. Storing it leaves the others to one kernel.
    """
    kernels: dict[SSAValue, set[int]] = defaultdict(set)
    elements: dict[SSAValue, scalar.Scalar] = {}
    for number, spec in enumerate(specs):
        for store in spec.stores:
            expansion = graph.expansions.get(store.buffer.value, {})
            elements |= expansion
            for value in expansion:
                kernels[value].add(number)

    repeated: set[SSAValue] = set()
    for value, numbers in kernels.items():
        if len(numbers) < 2 or value not in graph.compared or value not in graph.reduced:
            continue
        users = (result for use in value.uses for result in use.operation.results)
        if any(user in graph.compared and kernels.get(user) == numbers for user in users):
            continue
        combiners = {node.combiner for node in scalar.find_reductions([elements[value]])}
        if combiners & {"arith.addf", "arith.mulf"}:
            repeated.add(skip_views(value))
    return repeated
