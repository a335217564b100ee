"""Split the reductions of a `kernel.map_reduce` over blocks. A norm becomes three kernels:

1. The partial kernel reduces each part of each row into a workspace.
2. The finishing kernel joins each row's parts, and stores its mean and its inverse deviation.
3. An elementwise kernel reads those, and stores the results.

A kernel with no columns ends with the second. A reduction that needs the result of another takes a
further round of the first two, unless it has an online form. Only one kernel takes each sum, and
the others read its result, so each value keeps one number.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from mixr.algebra import scalar
from mixr.algebra.hints import at_hints, hint
from mixr.algebra.index import ZERO, Var, num_points
from mixr.algebra.kernel_spec import Axes, MapReduce, Store, measure_step, order_by_stride
from mixr.algebra.reductions import (
    canonicalize_reductions,
    find_streamed_load,
    merge_rows,
    replace_nodes,
)
from mixr.algebra.scalar import Load, Reduce, Scalar, apply
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import f32, f64, i8, i16, i32, i64
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.traits import LINE_BYTES, SHORT_ROW, measure_longest_row
from mixr.transforms.kernel.online import OnlineSum, match_online_sum
from mixr.transforms.kernel.parts import (
    VECTOR_BYTES,
    Cut,
    Workspace,
    choose_part_length,
    cut_axis,
    reduce_over,
)


def split_map_reduce(spec: MapReduce, parts: int) -> list[MapReduce]:
    """Return the kernels that do a kernel's work, with each long reduction in about so many parts."""
    if not scalar.find_reductions(spec.roots) or measure_longest_row(at_hints(spec)) <= SHORT_ROW:
        return [spec]
    spec, kernels = canonicalize_reductions(spec), list[MapReduce]()
    while reductions := scalar.find_reductions(spec.roots):
        independent = [node for node in reductions if not scalar.find_reductions([node.body])]
        online = {
            node: form for node in reductions if (form := match_online_sum(node, independent))
        }
        ready = [*independent, *online]
        joined: dict[Scalar, Scalar] = {}
        for axes in dict.fromkeys(node.axes for node in ready):
            group = [node for node in ready if node.axes == axes]
            if not _is_short(axes):
                kernels.append(_reduce_in_parts(group, online, spec.rows, parts, joined))
        if len(ready) == len(reductions) and _is_short(spec.columns):
            return [*kernels, replace_nodes(spec, joined)]
        finishing, spec = _store_row_values(spec, ready)
        kernels.append(replace_nodes(finishing, joined))
    axes = order_by_stride(spec.rows + spec.columns, spec.stores[0].offset)
    return [*kernels, merge_rows(MapReduce(spec.stores, axes, ()))]


def _is_short(axes: Axes) -> bool:
    return hint(num_points(axes)) <= SHORT_ROW


def _reduce_in_parts(
    group: Sequence[Reduce],
    online: Mapping[Reduce, OnlineSum],
    rows: Axes,
    parts: int,
    joined: dict[Scalar, Scalar],
) -> MapReduce:
    """Return the partial kernel of reductions over the same axes.

    Each gets an entry in `joined`: its value in terms of the workspace.
    """
    rows = tuple(axis for axis in rows if any(axis in node.vars for node in group))
    load = find_streamed_load(group[0].body)
    cut = _plan_cut(group[0].axes, rows, load, parts)
    layout = order_by_stride(
        rows + cut.parts, load.offset.substitute(cut.in_part) if load else ZERO
    )
    count = num_points(cut.within)

    stores: dict[Reduce, Store] = {}
    loads: dict[Reduce, Load] = {}
    for node in group:
        workspace = Workspace.allocate(node.type, layout)
        loads[node] = workspace.load()
        if form := online.get(node):
            x = scalar.substitute(form.leader.body, cut.in_part)
            term = form.compute_term(x, stores[form.leader].value, count)
            partial = form.correct(loads[node], loads[form.leader], count)
        else:
            term, partial = scalar.substitute(node.body, cut.in_part), loads[node]
        stores[node] = workspace.store(reduce_over(node.combiner, cut.within, term))

        value = reduce_over(node.combiner, cut.parts, partial)
        if cut.in_remainder:
            left_over = scalar.substitute(node.body, cut.in_remainder)
            value = apply(
                node.combiner, value, reduce_over(node.combiner, cut.remainder, left_over)
            )
        joined[node] = scalar.substitute(value, {}, joined)
    return merge_rows(MapReduce(tuple(stores.values()), layout, ()))


def _plan_cut(axes: Axes, rows: Axes, load: Load | None, parts: int) -> Cut:
    """Cut the outermost of a reduction's axes, so that the partial kernel reads whole lines.

    Where rows are interleaved, as a channels-last image's are, the partial kernel must have a line of
    neighbouring rows. It gets them from the reduced axes: from a group's few channels, and from
    neighbouring pixels if those have few channels or an odd number.
    """
    offset, size = (load.offset, load.type.bytes) if load else (ZERO, 1)
    step: dict[Var, float] = {axis: measure_step(offset, axis) or math.inf for axis in axes + rows}
    nearest_row = min((step[axis] for axis in rows), default=math.inf)
    whole = tuple(axis for axis in axes if step[axis] < nearest_row)
    if whole == axes or hint(num_points(whole)) * size >= LINE_BYTES:
        whole = ()
    axis, *inner = (each for each in axes if each not in whole)
    while inner and not _can_cut_evenly(axis.extent, parts):
        whole, parts = (*whole, axis), ceil_div(parts, hint(axis.extent))
        axis, *inner = inner
    if axis.is_symbolic:
        is_cut = parts > 1 or not whole
        length = choose_part_length(axis.extent, parts, 1) if is_cut else axis.extent
        return cut_axis(axes, axis, length, whole)

    if step[axis] == 1:
        return cut_axis(
            axes, axis, choose_part_length(axis.extent, parts, VECTOR_BYTES // size), whole
        )
    interleave, between = 1, num_points(each for each in step if step[each] < step[axis])
    if not inner and step[axis] == between:
        interleave = _count_to_fill_line(between * size)
    if interleave * SHORT_ROW > axis.extent:
        interleave = 1
    length = choose_part_length(axis.extent // interleave, parts, 1)
    return cut_axis(axes, axis, length, whole, interleave)


def _can_cut_evenly(extent: int, parts: int) -> bool:
    """Tell whether so many parts of an axis leave the finishing kernel only a small share of it."""
    if is_symbolic(extent):
        return False
    return extent > parts and extent % choose_part_length(extent, parts, 1) * SHORT_ROW <= extent


def _count_to_fill_line(run_bytes: int) -> int:
    """Return how many runs make at least a line, of whole vectors."""
    count = VECTOR_BYTES // math.gcd(run_bytes, VECTOR_BYTES)
    while count * run_bytes < LINE_BYTES:
        count *= 2
    return count


def _store_row_values(spec: MapReduce, ready: Collection[Reduce]) -> tuple[MapReduce, MapReduce]:
    """Return a kernel that stores what follows from some reductions, and the rest, which loads that."""
    is_last = len(ready) == len(scalar.find_reductions(spec.roots))
    copies = _find_interleaved_columns(spec) if is_last else ()
    values = _find_row_values(spec, ready, with_operands=bool(copies))
    rows = tuple(axis for axis in spec.rows if any(axis in value.vars for value in values))
    workspaces = {value: Workspace.allocate(value.type, rows + copies) for value in values}
    stores = tuple(workspace.store(value) for value, workspace in workspaces.items())
    loads: dict[Scalar, Scalar] = {value: each.load() for value, each in workspaces.items()}
    return MapReduce(stores, rows, copies), replace_nodes(spec, loads)


def _find_row_values(
    spec: MapReduce, ready: Collection[Reduce], with_operands: bool
) -> list[Scalar]:
    """Find the last values that depend only on the row, and on some of `ready` but no other reduction.

    `with_operands` adds those that differ by row and need no reduction, such as a group's scale.
    """
    sources: dict[Scalar, frozenset[Scalar]] = {}
    for node in scalar.walk(spec.roots):
        own = [node] if isinstance(node, Reduce) else []
        sources[node] = frozenset(own).union(*(sources[arg] for arg in node.args))
    rows, finished = set(spec.rows), set(ready)

    def is_row_value(node: Scalar) -> bool:
        is_storable = node.type in (f32, f64, i8, i16, i32, i64) or node in finished
        is_wanted = bool(sources[node]) or (with_operands and bool(node.vars))
        return is_storable and is_wanted and sources[node] <= finished and node.vars <= rows

    return list(filter(is_row_value, scalar.walk(spec.roots, stop=is_row_value)))


def _find_interleaved_columns(spec: MapReduce) -> Axes:
    """Find the short run of columns that lies between neighbouring rows, such as a group's channels.

    A row's values are stored once for each, so that the last kernel can load them in vectors.
    """
    order = order_by_stride(spec.rows + spec.columns, spec.stores[0].offset)
    first = max((number + 1 for number, axis in enumerate(order) if axis in spec.rows), default=0)
    run = order[first:]
    longest = min(LINE_BYTES, hint(num_points(spec.columns)) // SHORT_ROW)
    return run if hint(num_points(run)) < longest else ()
