"""Build the `kernel.contract` for a dot, or for a convolution as an implicit GEMM."""

from dataclasses import replace

from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Input
from mixr.dialects import migraphx as mx
from mixr.dtypes import f32
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph


def build_contract(graph: Graph, op: mx.ContractionOp) -> Anchor:
    """Return the anchor with all of its result's axes in the batch, to be classified later."""
    axes = axes_of(op.type.shape)
    product = op.lower_sum(Elements(graph), coordinates(axes))
    spec = Contract((), axes, (), (), product.axes, product.lhs, product.rhs, product.type)
    tf32 = op.is_tf32 and product.lhs.type is product.type is f32
    spec = replace(spec, tf32=tf32, predicate=product.predicate)
    result = op.finish_sum(Input(product.type, "acc"))
    return Anchor(op, spec, {op.result: (result, coordinates(axes), ())}, (op.lhs, op.rhs))
