"""A dot or a convolution as a contract kernel."""

from dataclasses import replace

from mixr.algebra.kernel_spec import Axes, Contract, order_by_stride
from mixr.algebra.scalar import Input
from mixr.dialects import migraphx as mx
from mixr.dtypes import f32
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph


def contract(graph: Graph, op: mx.ContractionOp) -> Anchor:
    axes = axes_of(op.type.shape)
    product = op.lower_sum(Elements(graph), coordinates(axes))
    spec = Contract((), axes, (), (), product.axes, product.lhs, product.rhs, product.type)
    tf32 = op.is_tf32 and product.lhs.type is product.type is f32
    spec = replace(spec, tf32=tf32, predicate=product.predicate)
    total = op.finish_sum(Input(product.type, "acc"))
    return Anchor(op, spec, {op.result: (total, coordinates(axes), ())})


def classified(spec: Contract) -> Contract:
    """Sort the result's axes by what depends on them: a broadcast batch axis becomes rows."""
    spec = spec.split_divided_axes()
    rows = [axis for axis in spec.batch if axis not in spec.rhs.vars]
    columns = [axis for axis in spec.batch if axis not in spec.lhs.vars and axis not in rows]
    batch = [axis for axis in spec.batch if axis not in rows + columns]

    def last_if_folded(axes: Axes) -> Axes:
        return tuple(
            sorted(
                axes, key=lambda axis: sum(axis in spec.find_combined_axes(s) for s in spec.stores)
            )
        )

    return replace(
        spec,
        batch=tuple(batch),
        m=last_if_folded(order_by_stride(rows, spec.lhs)),
        n=last_if_folded(order_by_stride(columns, spec.rhs)),
        k=order_by_stride(spec.k, spec.lhs),
    )
