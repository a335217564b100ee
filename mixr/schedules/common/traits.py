"""Tell from a kernel's sizes and index maps which kind of schedule suits it."""

import math
from collections.abc import Sequence

from mixr.algebra import scalar
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import Expr, Var, num_points
from mixr.algebra.kernel_spec import Contract, MapReduce, find_main_load, measure_step
from mixr.algebra.reductions import find_streamed_load
from mixr.algebra.scalar import Reduce, Scalar
from mixr.algebra.sizes import is_symbolic, measure_magnitude
from mixr.dialects import host

SHORT_ROW = 32
"""A row of at most this length is unrolled in one thread or one SIMD lane."""
MAX_STRETCH = 4
"""A row of symbolic length stays in registers up to so many times its typical length."""
LINE_BYTES = 128
"""Memory is read fastest in runs of at least this many bytes."""


def list_row_lengths(spec: MapReduce) -> list[int]:
    """List the length of each pass along a row: that of the stores, and then each reduction's."""
    reductions = scalar.find_reductions(spec.roots)
    return [num_points(spec.columns), *(num_points(node.axes) for node in reductions)]


def measure_longest_row(spec: MapReduce) -> int:
    """Return the length of the longest pass along a row. A symbolic one counts by its typical value."""
    return max(map(hint, list_row_lengths(spec)))


def measure_held_row(spec: MapReduce) -> int:
    """Return the length to tile for. With several passes, a row that is longer than typical counts."""

    def stretch(length: int) -> int:
        wanted = MAX_STRETCH * hint(length)
        return min(wanted, find_upper_bound(length) or wanted)

    return max(map(stretch if count_passes(spec) > 1 else hint, list_row_lengths(spec)))


def has_symbolic_length(spec: MapReduce) -> bool:
    return is_symbolic(*list_row_lengths(spec))


def has_short_rows(spec: MapReduce) -> bool:
    """Tell whether each pass along a row is static, and short enough to unroll."""
    return not has_symbolic_length(spec) and measure_longest_row(spec) <= SHORT_ROW


def never_exceeds(size: int, limit: int) -> bool:
    """Tell whether a size is at most a number at each launch."""
    most = find_upper_bound(size)
    return most is not None and most <= limit


def find_main_reduction(spec: MapReduce) -> Reduce:
    """Return the reduction with the most terms in all."""
    reductions = scalar.find_reductions(spec.roots)
    return max(reductions, key=lambda node: hint(num_points([*node.axes, *node.vars])))


def measure_term_bytes(spec: MapReduce) -> int:
    """Return the size of the elements that the main reduction streams."""
    reduction = find_main_reduction(spec)
    return (find_streamed_load(reduction.body) or reduction).type.bytes


def count_passes(spec: MapReduce) -> int:
    """Count a kernel's passes along each row: one for each reduction, and one for its columns."""
    reductions = len(scalar.find_reductions(spec.roots))
    return reductions + 1 if spec.columns else reductions


def measure_run(offset: Expr, axes: Sequence[Var]) -> int:
    """Return how many adjacent elements an offset typically reaches along the last of some axes."""
    run = 1
    for axis in reversed(axes):
        if measure_step(offset, axis) != measure_magnitude(run):
            break
        run *= axis.extent
    return hint(run)


def runs_along_rows(spec: MapReduce) -> bool:
    """Tell whether neighbouring rows are nearer in memory than neighbours within a row."""
    reduction = find_main_reduction(spec)
    load = find_main_load(reduction.body)
    if load is None or not spec.rows:
        return False
    within = min(
        (measure_step(load.offset, axis) or math.inf for axis in reduction.axes), default=0
    )
    return 0 < measure_step(load.offset, spec.rows[-1]) < within


def is_strided(source: scalar.Scalar, rows: Sequence[Var], within: Sequence[Var]) -> bool:
    """Tell whether a source's memory runs along the last of `rows`, and not `within` a row."""
    load = find_main_load(source)
    if load is None or not rows:
        return False
    step = min((measure_step(load.offset, axis) or math.inf for axis in within), default=math.inf)
    return 0 < measure_step(load.offset, rows[-1]) < step


def has_little_reuse(spec: Contract, tile: int) -> bool:
    """Tell whether a GEMM is too tiny or too skinny to be worth tiles of about this size."""
    m, n, k = (hint(num_points(axes)) for axes in (spec.m, spec.n, spec.k))
    thin, wide = sorted((m, n))
    return thin == 1 or m * n <= tile or (thin <= 4 and k <= SHORT_ROW) or wide < 8


def is_constant(operand: Scalar) -> bool:
    """Tell whether an operand reads only weights, so that it can be packed once for all calls."""
    return all(host.is_constant(load.buffer) for load in scalar.find_loads([operand]))


def _find_contiguous_axes(axes: Sequence[Var], offset: Expr) -> list[Var]:
    """Return those of `axes` that together walk through adjacent elements, outermost first."""
    chain: list[Var] = []
    while found := [a for a in axes if offset.stride(a) == num_points(chain) and a not in chain]:
        chain.insert(0, found[0])
    return chain


def find_transposition(spec: MapReduce) -> tuple[list[Var], list[Var]] | None:
    """Return the axes along which the main load runs, and those of the store, if they differ."""
    load = find_main_load(spec.stores[0].value)
    if load is None or not spec.rows or not measure_step(load.offset, spec.rows[-1]):
        return None
    written = _find_contiguous_axes(spec.rows, spec.stores[0].offset)
    read = _find_contiguous_axes(spec.rows, load.offset)
    if not read or not written or read[-1] == written[-1]:
        return None
    while written[-1] in read:
        read.pop(0)
    while any(axis in read for axis in written):
        written.pop(0)
    return read, written
