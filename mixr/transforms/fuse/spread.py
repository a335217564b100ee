"""Find the masks and biases that an attention computes, though they follow from a reduction or a gather.

Such a value is usually stored. But one that spreads a small table over the scores, as a block mask
does, would then be as large as those. The kernel loads the table instead, and computes the rest.
"""

from xdsl.ir import Operation, SSAValue

from mixr.algebra.hints import hint
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.transforms.fuse.graph import Graph

MIN_SPREAD = 16
"""A value is spread if it has so many times the elements of its largest source."""


def find_spread_values(graph: Graph, scores: set[SSAValue], nearby: set[SSAValue]) -> set[SSAValue]:
    """Return those of the `nearby` values that the steps of some `scores` should compute in place.

    A gather that other kernels need too stays stored, as a bias does that all layers share.
    """
    ops = [graph.ops[i] for i in sorted(graph.position[value] for value in nearby - scores)]
    spread, found = _find_spread(graph, ops), set[SSAValue]()
    inside: set[Operation] = {graph.ops[graph.position[score]] for score in scores}
    private = set(inside)
    for op in reversed(ops):
        users = {use.operation for use in op.result.uses}
        is_private = users <= private
        if op.result in spread and not users.isdisjoint(inside):
            if _is_true_gather(graph, op) and not is_private:
                continue
            found.add(op.result)
            inside.add(op)
            private |= {op} if is_private else set[Operation]()
    return found


def _find_spread(graph: Graph, ops: list[mx.TensorOp]) -> set[SSAValue]:
    """Return the values that follow from a reduction or a gather, and are views or far larger than that."""
    largest_source, largest_table = dict[SSAValue, int](), dict[SSAValue, int]()
    spread: set[SSAValue] = set()
    for op in ops:
        value, count = op.result, hint(op.type.count)
        is_computed = graph.is_free(value) or (value in graph.reduced and value not in graph.stored)
        if not is_computed or not isinstance(op, mx.ViewOp | mx.ElementwiseOp | mx.GatherOp):
            continue
        source = max(largest_source.get(x, hint(shaped(x).count)) for x in op.operands)
        largest_source[value] = source
        tables = (x for x in op.operands if x in graph.reduced)
        table = max((largest_table.get(x, hint(shaped(x).count)) for x in tables), default=0)
        if isinstance(op, mx.ElementwiseOp):
            is_spread = count >= MIN_SPREAD * table
        else:
            is_spread = count >= MIN_SPREAD * source or not _is_true_gather(graph, op)
        if value in graph.reduced and is_spread:
            spread.add(value)
            largest_table[value] = table
    return spread


def _is_true_gather(graph: Graph, op: mx.TensorOp) -> bool:
    return isinstance(op, mx.GatherOp) and not graph.is_view(op)
