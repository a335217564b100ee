"""Find the keys and values that an attention reads from a paged cache, through its table of pages.

A gather is usually stored. This one would copy the whole cache, with the pages that a mask hides.
"""

from xdsl.ir import SSAValue

from mixr.algebra.hints import hint
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.transforms.fuse.graph import Graph

MIN_PAGE = 128
"""An index picks at least so many elements. Shorter rows are better gathered once, for all tiles."""


def find_paged_values(graph: Graph, operand: SSAValue) -> set[SSAValue]:
    """Return the gather of pages that an operand is a view of, with the values between the two."""
    steps, value = set[SSAValue](), operand
    while value in graph.reduced and value not in graph.stored:
        steps.add(value)
        op = value.owner
        if isinstance(op, mx.GatherOp) and not graph.is_view(op):
            is_paged = hint(op.type.count) >= MIN_PAGE * hint(shaped(op.indices).count)
            return steps if is_paged and op.along < op.inputs[0].rank - 1 else set()
        if not isinstance(op, mx.ViewOp | mx.ConvertOp | mx.GatherOp):
            break
        value = op.operands[0]
    return set()
