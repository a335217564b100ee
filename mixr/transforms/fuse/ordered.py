"""Build the `kernel.topk`, `kernel.scan` or `kernel.scatter` for an op that works along one axis."""

from dataclasses import replace

from mixr.algebra.index import Expr, Var
from mixr.algebra.kernel_spec import Axes, Scan, Scatter, TopK, order_by_stride
from mixr.algebra.scalar import Scalar, cast
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx.scalars import clamp_index, wrap
from mixr.dialects.migraphx.views import unbroadcast
from mixr.dtypes import i64
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.scalar_rounding import is_widened


def build_ordered(graph: Graph, op: mx.TensorOp) -> Anchor:
    if isinstance(op, mx.AnyTopKOp):
        return _build_top_k(graph, op)
    if isinstance(op, mx.PrefixScanOp):
        return _build_scan(graph, op)
    assert isinstance(op, mx.ScatterOp)
    return _build_scatter(graph, op)


def build_scatter_in_place(graph: Graph, op: mx.ScatterOp) -> Scatter:
    """Return the kernel of a scatter whose input is already where its result goes."""
    spec, dtype = _build_scatter(graph, op).spec, op.type.dtype
    assert isinstance(spec, Scatter)
    version, at = graph.updated[op.result], coordinates(axes_of(op.type.shape))
    acc_type = dtype.computed if op.combiner else dtype.stored
    initial, update = cast(version.load(at, ()), acc_type), cast(spec.update, acc_type)
    spec = replace(spec, initial=initial, update=update)
    return replace(spec, stores=(version.store(spec.acc, at, ()),))


def _build_top_k(graph: Graph, op: mx.AnyTopKOp) -> Anchor:
    """The kernel makes the values and the indices of every op that ranks the same operand alike."""
    axes, (x,) = axes_of(op.type.shape), op.inputs
    candidate = Var("candidate", x.shape[op.along])
    source = Elements(graph).of(op.input, _place(axes, op.along, candidate.expr))
    if x.dtype.is_float and x.dtype.bits == 16:  # It is rounded already, and makes a shorter key.
        source = cast(source, x.dtype)
    rows = order_by_stride(_drop_axis(axes, op.along), source)
    spec = TopK(
        (), rows, (axes[op.along],), (candidate,), source, op.is_descending, x.dtype.is_unsigned
    )

    def find_result(each: mx.AnyTopKOp) -> Scalar:
        if isinstance(each, mx.TopKOp):
            return cast(spec.value, x.dtype.computed)
        return cast(spec.position, i64)

    alike = sorted(_find_alike(op), key=lambda each: graph.position[each.result])
    provides = {each.result: (find_result(each), coordinates(axes), ()) for each in alike}
    return Anchor(op, spec, {**provides}, absorbed=tuple(alike[1:]))


def _find_alike(op: mx.AnyTopKOp) -> list[mx.AnyTopKOp]:
    users = (use.operation for use in op.input.uses)
    return [
        user
        for user in users
        if isinstance(user, mx.AnyTopKOp)
        and (user.along, user.count, user.is_descending) == (op.along, op.count, op.is_descending)
    ]


def _build_scan(graph: Graph, op: mx.PrefixScanOp) -> Anchor:
    axes = axes_of(op.type.shape)
    scanned = axes[op.along]
    position = scanned.extent - 1 - scanned.expr if op.is_reversed else scanned.expr
    at = _place(axes, op.along, position)
    source = Elements(graph).of(op.input, at)
    rows = order_by_stride(_drop_axis(axes, op.along), source)
    spec = Scan((), rows, (scanned,), source, op.combiner, op.is_exclusive)
    return Anchor(op, spec, {op.result: (wrap(spec.acc, op.type.dtype), at, ())})


def _build_scatter(graph: Graph, op: mx.ScatterOp) -> Anchor:
    """The axes along which the indices do not change become columns, which share their work."""
    axes, dtype, elements = axes_of(op.type.shape), op.type.dtype, Elements(graph)
    target, number = axes[op.along], Var("update", op.inputs[2].shape[op.along])
    at = _place(axes, op.along, number.expr)
    index = elements.of(op.indices, unbroadcast(at, op.inputs[1].shape))
    position = clamp_index(index, op.inputs[1].dtype, target.extent)
    initial, update = elements.of(op.input, coordinates(axes)), elements.of(op.updates, at)
    if op.combiner is None and is_widened(initial, dtype) and is_widened(update, dtype):
        initial, update = cast(initial, dtype), cast(update, dtype)
    others = _drop_axis(axes, op.along)
    spec = Scatter(
        (),
        batch=tuple(axis for axis in others if axis in position.vars),
        targets=(target,),
        updates=(number,),
        columns=tuple(axis for axis in others if axis not in position.vars),
        initial=initial,
        position=position,
        update=update,
        combiner=op.combiner,
    )
    result = wrap(cast(spec.acc, dtype.computed), dtype)
    return Anchor(op, spec, {op.result: (result, coordinates(axes), ())})


def _place(axes: Axes, axis: int, position: Expr) -> Coordinates:
    return *coordinates(axes[:axis]), position, *coordinates(axes[axis + 1 :])


def _drop_axis(axes: Axes, axis: int) -> Axes:
    return axes[:axis] + axes[axis + 1 :]
