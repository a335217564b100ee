"""This module ranks the schedules of a product with narrow weights."""

from collections.abc import Iterator
from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Contract, MapReduce, Store
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.spaces import merge_by_estimate
from mixr.schedules.gpu.narrow import streaming, wgmma_gemm
from mixr.schedules.gpu.narrow.problem import NarrowProduct, match_product
from mixr.schedules.gpu.packing import OperandCopy, list_with_copies
from mixr.schedules.gpu.skinny.problem import SUMS, Output, Section, SkinnyProducts
from mixr.targets import Gpu

MAX_STREAMED_ROWS = 128
"""Each 32 rows decode the weights again, so more go to a schedule that decodes them once."""


def list_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the schedules by estimate. A product without narrow weights has none."""
    if not gpu.has_cp_async or (product := match_product(spec)) is None:
        return iter(())
    spaces: list[Iterator[Candidate]] = []
    if problem := _view_as_skinny(product):
        spaces.append(streaming.list_candidates(problem, gpu))
    if gpu.wgmma_inputs:
        aligned = _align_rows(product)
        found = wgmma_gemm.list_candidates(aligned, gpu)
        spaces.append(list_with_copies(found, aligned.copies, {}, gpu))
    return merge_by_estimate(spaces)


def _view_as_skinny(product: NarrowProduct) -> SkinnyProducts | None:
    """Return a product of few rows as a problem whose pairs are adjacent columns."""
    spec, n, k = product.spec, product.n, product.k
    has_combiner = any(store.combiner for store in spec.stores)
    if spec.batch or has_combiner or count_typical(spec.m) > MAX_STREAMED_ROWS:
        return None
    row = Var("row", num_points(spec.m))
    moved = delinearize_onto(row.expr, spec.m) | delinearize_onto(k.expr, spec.k)
    spec = spec.substitute(moved | delinearize_onto(n.expr, spec.n))
    columns = Var("first_column", n.extent), Var("second_column", n.extent)
    first, second = (scalar.substitute(spec.rhs, {n: column.expr}) for column in columns)
    outputs = tuple(
        Output(store.substitute({n: column.expr}, {spec.acc: total}), column)
        for store in spec.stores
        for column, total in zip(columns, SUMS)
    )
    section = Section(ceil_div(n.extent, 2), 1, columns, (first, second), outputs)
    rows = MapReduce((Store(spec.lhs, None, row.expr * k.extent + k.expr),), (row,), (k,))
    return SkinnyProducts(row, k, rows, (section,), tuple(product.copies))


def _align_rows(product: NarrowProduct) -> NarrowProduct:
    """Return the product with rows that TMA can load, which may take a copy in each call."""
    spec = product.spec
    if wgmma_gemm.can_load_rows_by_tma(spec):
        return product
    batch = tuple(axis for axis in spec.batch if axis in spec.lhs.vars)
    copy = OperandCopy(spec.lhs, batch + spec.m, spec.k)
    return replace(product, spec=replace(spec, lhs=copy.load), copies=[*product.copies, copy])
