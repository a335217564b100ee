"""Split-K and split-KV through a workspace: the parts of a sum become a batch of smaller problems.

Each part stores its accumulator. A finishing `map_reduce` joins those, and applies the epilogue.
Terms that the equal parts leave over are one more part, with a kernel of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from mixr.algebra.index import RangeCheck, simplify_predicate
from mixr.algebra.kernel_spec import (
    Attention,
    Axes,
    Contract,
    KernelSpec,
    MapReduce,
    order_by_stride,
)
from mixr.algebra.reductions import replace_nodes
from mixr.algebra.scalar import Scalar, apply
from mixr.transforms.kernel.axes import Spec
from mixr.transforms.kernel.online import rescale_part
from mixr.transforms.kernel.parts import Cut, Workspace, choose_part_length, cut_axis, reduce_over

GRANULES = 64, 16, 8
"""A part's length is the first of these that can divide the sum evenly. The first is a main loop's
usual step, and the last keeps 16-bit operands aligned."""


def split_k(spec: Contract, parts: int) -> list[KernelSpec]:
    """Return the kernels of a GEMM whose sum is in about so many parts."""
    cut = _plan_cut(spec.k, parts)
    # A store that combines needs a tile of whole sums.
    if cut is None or any(store.combiner for store in spec.stores):
        return [spec]
    rows = order_by_stride(spec.batch + spec.m + spec.n, spec.stores[0].offset)
    kernels: list[KernelSpec] = []
    partials: list[tuple[Axes, Scalar]] = []
    for part_axes, k, piece in _list_pieces(spec, cut):
        sums = Workspace.allocate(spec.accumulator, part_axes + rows)
        stores = (sums.store(spec.acc),)
        kernels.append(replace(piece, stores=stores, batch=spec.batch + part_axes, k=k))
        partials.append((part_axes, sums.load()))
    total = _join(_name_addition(spec), partials)
    return [*kernels, replace_nodes(MapReduce(spec.stores, rows, ()), {spec.acc: total})]


def split_kv(spec: Attention, parts: int) -> list[KernelSpec]:
    """Return the kernels of an attention whose keys are in about so many parts."""
    cut = _plan_cut(spec.seq_kv, parts)
    if cut is None:
        return [spec]
    queries = order_by_stride(spec.batch + spec.seq_q, spec.stores[0].offset)
    rows = queries + spec.head_dim_v
    is_first_column = simplify_predicate(RangeCheck(axis.expr, 1) for axis in spec.head_dim_v)
    statistics = [spec.row_max, spec.row_sum] if spec.softmax else []
    kernels: list[KernelSpec] = []
    partials: list[tuple[Axes, dict[Scalar, Scalar]]] = []
    for part_axes, seq_kv, piece in _list_pieces(spec, cut):
        sums = Workspace.allocate(spec.accumulator, part_axes + rows)
        stores, loads = [sums.store(spec.acc)], dict[Scalar, Scalar]({spec.acc: sums.load()})
        for statistic in statistics:
            workspace = Workspace.allocate(spec.accumulator, queries + part_axes)
            stores.append(workspace.store(statistic, is_first_column))
            loads[statistic] = workspace.load()
        batch = spec.batch + part_axes
        kernels.append(replace(piece, stores=tuple(stores), batch=batch, seq_kv=seq_kv))
        partials.append((part_axes, loads))

    def join(combiner: str, term: Callable[[dict[Scalar, Scalar]], Scalar]) -> Scalar:
        return _join(combiner, [(axes, term(loads)) for axes, loads in partials])

    joined: dict[Scalar, Scalar] = {}
    if spec.softmax:
        row_max = joined[spec.row_max] = join("arith.maximumf", lambda part: part[spec.row_max])
        for total in spec.acc, spec.row_sum:
            joined[total] = join(
                "arith.addf",
                lambda part, x=total: rescale_part(part[x], part[spec.row_max], row_max),
            )
    else:
        joined[spec.acc] = join(_name_addition(spec), lambda part: part[spec.acc])
    return [*kernels, replace_nodes(MapReduce(spec.stores, rows, ()), joined)]


def _plan_cut(axes: Axes, parts: int) -> Cut | None:
    """Cut the longest static axis, which in a convolution is usually the channels, and has no padding."""
    static = (axis for axis in axes if not axis.is_symbolic)
    axis = max(static, key=lambda each: each.extent, default=None)
    if axis is None or axis.extent < 2 * GRANULES[-1]:
        return None
    granules = [n for n in GRANULES if n * parts <= axis.extent] or GRANULES[-1:]
    lengths = [choose_part_length(axis.extent, parts, granule) for granule in granules]
    even = (length for length in lengths if axis.extent % length == 0)
    return cut_axis(axes, axis, next(even, lengths[0]))


def _list_pieces(spec: Spec, cut: Cut) -> list[tuple[Axes, Axes, Spec]]:
    """List the axes that number the parts, the axes of one part and the spec, for each kernel."""
    pieces = [(cut.parts, cut.within, spec.substitute(cut.in_part))]
    if cut.in_remainder:
        pieces.append(((), cut.remainder, spec.substitute(cut.in_remainder)))
    return pieces


def _join(combiner: str, partials: Sequence[tuple[Axes, Scalar]]) -> Scalar:
    """Combine each value over its axes, and then all of them."""
    values = (reduce_over(combiner, axes, value) for axes, value in partials)
    return reduce(lambda a, b: apply(combiner, a, b), values)


def _name_addition(spec: Contract | Attention) -> str:
    return "arith.addf" if spec.accumulator.is_float else "arith.addi"
