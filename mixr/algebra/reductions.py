"""These functions find how a kernel's reductions walk through memory, and put their axes in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes, MapReduce, Store, order_by_stride
from mixr.algebra.scalar import Load, Reduce, Scalar
from mixr.algebra.sizes import measure_magnitude


def find_streamed_load(value: Scalar) -> Load | None:
    """Return the load that reaches the most memory, of those outside any reduction in a value."""
    nodes = scalar.walk([value], stop=lambda node: isinstance(node, Reduce))
    loads = (node for node in nodes if isinstance(node, Load))
    return max(
        loads, key=lambda load: measure_magnitude(num_points(load.offset.vars)), default=None
    )


def replace_nodes(spec: MapReduce, nodes: Mapping[Scalar, Scalar]) -> MapReduce:
    return replace(spec, stores=tuple(store.substitute({}, nodes) for store in spec.stores))


def split_reduced_axes(spec: MapReduce) -> MapReduce:
    """Split each reduced axis that an index divides, as the reshape before a group norm makes it."""
    return _rewrite_reductions(spec, _split_divided_axes)


def canonicalize_reductions(spec: MapReduce) -> MapReduce:
    """Give each reduction the fewest axes that need no division, from the outermost in memory.

    Axes are named by their position, so the terms of a mean are the same node in its variance.
    """
    return _rewrite_reductions(spec, lambda node: _merge_reduced_axes(_split_divided_axes(node)))


def merge_rows(spec: MapReduce) -> MapReduce:
    """Merge the neighbouring rows that every index walks as one, so that a vector may span them."""
    rows, positions = _merge_adjacent(spec.rows, spec.indices, "row")
    return replace(spec.substitute(positions), rows=rows)


def _rewrite_reductions(spec: MapReduce, rewrite: Callable[[Reduce], Reduce]) -> MapReduce:
    """Rewrite each reduction, after those that it depends on."""
    changed: dict[Scalar, Scalar] = {}
    for node in scalar.find_reductions(spec.roots):
        body = scalar.substitute(node.body, {}, changed)
        if (new := rewrite(Reduce(node.type, node.combiner, node.axes, body))) is not node:
            changed[node] = new
    return replace_nodes(spec, changed) if changed else spec


def _split_divided_axes(node: Reduce) -> Reduce:
    terms = MapReduce((Store(node.body, None, ZERO),), node.axes, ()).split_divided_axes()
    return Reduce(node.type, node.combiner, terms.rows, terms.stores[0].value)


def _merge_reduced_axes(node: Reduce) -> Reduce:
    load = find_streamed_load(node.body)
    nodes = scalar.walk([node.body], stop=lambda inner: isinstance(inner, Reduce))
    indices = [index for inner in nodes for index in inner.indices]
    axes = order_by_stride(node.axes, load.offset if load else ZERO)
    merged, positions = _merge_adjacent(axes, indices, "term")
    return Reduce(node.type, node.combiner, merged, scalar.substitute(node.body, positions))


def _merge_adjacent(axes: Axes, indices: Sequence[Expr], stem: str) -> tuple[Axes, dict[Var, Expr]]:
    """Return the fewest axes that need no division in some indices, and the old axes in those terms."""
    groups: list[Axes] = []
    for axis in axes:
        if groups and _are_adjacent(groups[-1][-1], axis, indices):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    merged = tuple(Var(f"{stem}{number}", num_points(group)) for number, group in enumerate(groups))
    positions: dict[Var, Expr] = {}
    for axis, group in zip(merged, groups):
        positions |= delinearize_onto(axis.expr, group)
    return merged, positions


def _are_adjacent(outer: Var, inner: Var, indices: Sequence[Expr]) -> bool:
    """Tell whether one step along `outer` is, in each index, a step over all of `inner`."""
    strides = ((index.stride(outer), index.stride(inner)) for index in indices)
    return all(step is not None and leap == step * inner.extent for leap, step in strides)
