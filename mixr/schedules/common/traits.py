"""What a form's sizes and index maps say about the kind of schedule that suits it."""

import math
from collections.abc import Sequence

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var, num_points
from mixr.algebra.kernel_spec import Contract, MapReduce, find_main_load, measure_step

SHORT_ROW = 32
"""A row of at most this length is unrolled in one thread or one SIMD lane."""


def longest_row(spec: MapReduce) -> int:
    return max(
        [
            num_points(spec.columns),
            *(num_points(r.axes) for r in scalar.find_reductions(spec.roots)),
        ]
    )


def runs_along_rows(spec: MapReduce) -> bool:
    """Whether neighbouring rows are nearer in memory than neighbours within a row."""
    reduction = max(scalar.find_reductions(spec.roots), key=lambda r: num_points(r.axes))
    load = find_main_load(reduction.body)
    if load is None or not spec.rows:
        return False
    within = min(
        (measure_step(load.offset, axis) or math.inf for axis in reduction.axes), default=0
    )
    return 0 < measure_step(load.offset, spec.rows[-1]) < within


def has_little_reuse(spec: Contract, tile: int) -> bool:
    """Whether a contraction is too tiny or too skinny to be worth tiles of about this size."""
    rows, columns, depth = num_points(spec.m), num_points(spec.n), num_points(spec.k)
    thin, wide = sorted((rows, columns))
    return thin == 1 or rows * columns <= tile or (thin <= 4 and depth <= SHORT_ROW) or wide < 8


def _contiguous(axes: Sequence[Var], offset: Expr) -> list[Var]:
    """Those of `axes` that together walk through adjacent elements, outermost first."""
    chain: list[Var] = []
    while found := [a for a in axes if offset.stride(a) == num_points(chain) and a not in chain]:
        chain.insert(0, found[0])
    return chain


def transposition(spec: MapReduce) -> tuple[list[Var], list[Var]] | None:
    """The axes along which the main load runs, and those of the store, if they are not the same."""
    load = find_main_load(spec.stores[0].value)
    if load is None or not spec.rows or not measure_step(load.offset, spec.rows[-1]):
        return None
    written = _contiguous(spec.rows, spec.stores[0].offset)
    read = _contiguous(spec.rows, load.offset)
    if not read or not written or read[-1] == written[-1]:
        return None
    while written[-1] in read:
        read.pop(0)
    while any(axis in read for axis in written):
        written.pop(0)
    return read, written
