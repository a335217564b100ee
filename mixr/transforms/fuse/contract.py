"""A dot or a convolution as a contract kernel."""

from dataclasses import replace

from mixr.algebra.kernel_spec import Axes, Contract, ordered
from mixr.algebra.scalar import Input
from mixr.dialects import migraphx as mx
from mixr.dtypes import f32
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates, finished
from mixr.transforms.fuse.graph import Anchor, Graph


def contract(graph: Graph, op: mx.ContractionOp) -> Anchor:
    axes = axes_of(op.type.shape)
    product = Elements(graph).product(op, coordinates(axes))
    form = Contract((), axes, (), (), product.axes, product.lhs, product.rhs, product.type)
    tf32 = op["precision"] == "tf32" and product.lhs.type is product.type is f32
    form = replace(form, tf32=tf32, guards=product.guards)
    total = finished(Input(product.type, "total"), op.type.dtype)
    return Anchor(op, form, {op.result: (total, coordinates(axes), ())})


def classified(form: Contract) -> Contract:
    """Sort the result's axes by what depends on them: a broadcast batch axis becomes rows."""
    form = form.without_divisions()
    rows = [axis for axis in form.batch if axis not in form.rhs.vars]
    columns = [axis for axis in form.batch if axis not in form.lhs.vars and axis not in rows]
    batch = [axis for axis in form.batch if axis not in rows + columns]

    def last_if_folded(axes: Axes) -> Axes:
        return tuple(
            sorted(axes, key=lambda axis: sum(axis in form.folded(s) for s in form.stores))
        )

    return replace(
        form,
        batch=tuple(batch),
        rows=last_if_folded(ordered(rows, form.lhs)),
        columns=last_if_folded(ordered(columns, form.rhs)),
        depth=ordered(form.depth, form.lhs),
    )
