"""Join a run of kernels into one problem, if it is a norm, its products and what follows from them."""

from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.index import (
    Expr,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import (
    Contract,
    KernelSpec,
    MapReduce,
    Scatter,
    Store,
)
from mixr.algebra.scalar import Load, Scalar
from mixr.dtypes import bf16, f16, f32
from mixr.schedules.gpu.narrow.weights import align_weights
from mixr.schedules.gpu.packing import OperandCopy, is_packed_once, may_copy
from mixr.schedules.gpu.skinny.followers import add_follower, inline_earlier, list_followers
from mixr.schedules.gpu.skinny.pairs import build_section, evaluate_everywhere, pair_products
from mixr.schedules.gpu.skinny.problem import (
    MAX_NORMED_ELEMENTS,
    VECTOR,
    Misfit,
    Output,
    Product,
    SkinnyProducts,
    require_fit,
)

MAX_ROWS, MAX_ROW_ELEMENTS = 32, 1 << 16
"""Each block holds all the rows in its shared memory."""
MIN_DEPTH, MIN_COLUMNS = 128, 32
MAX_NODES = 160
"""A larger kernel is not worth repeating in each block, or giving to the few threads of an epilogue."""


def is_skinny(spec: KernelSpec) -> TypeGuard[Contract]:
    """Tell whether a kernel multiplies a few rows of 16 bits by a matrix of weights."""
    if not isinstance(spec, Contract) or spec.batch or spec.predicate or not _is_static(spec):
        return False
    m, n, k = map(num_points, (spec.m, spec.n, spec.k))
    fits = m <= MAX_ROWS and m * k <= MAX_ROW_ELEMENTS and k % VECTOR == 0
    has_types = spec.lhs.type in (f16, bf16) and spec.rhs.type is spec.lhs.type
    is_plain = spec.accumulator is f32 and not any(store.combiner for store in spec.stores)
    return fits and has_types and is_plain and k >= MIN_DEPTH and n >= max(MIN_COLUMNS, m)


def orient(spec: KernelSpec) -> KernelSpec:
    """Return a product with its shorter side as m."""
    if isinstance(spec, Contract) and sizes.is_below(num_points(spec.n), num_points(spec.m)):
        return spec.transpose()
    return spec


def find_weight_buffers(spec: KernelSpec) -> list[Any]:
    assert isinstance(spec, Contract)
    return [load.buffer for load in scalar.find_loads([spec.rhs])]


def join(specs: Sequence[KernelSpec], needed: Collection[Any]) -> SkinnyProducts | None:
    """Return the problem of a run of kernels, if they form one. It stores only the `needed` buffers."""
    try:
        return _join(specs, needed)
    except Misfit:
        return None


def _is_static(spec: KernelSpec) -> bool:
    bound = (axis for node in scalar.walk(spec.roots) for axis in node.bound_axes)
    checks = (check for x in scalar.find_loads(spec.roots) for check in x.predicate)
    numbers = [*(axis.extent for axis in (*spec.axes, *bound)), *(x.limit for x in checks)]
    return not sizes.is_symbolic(*numbers) and not any(x.is_symbolic for x in spec.indices)


def _join(specs: Sequence[KernelSpec], needed: Collection[Any]) -> SkinnyProducts:
    norm, specs = (specs[0], specs[1:]) if isinstance(specs[0], MapReduce) else (None, specs)
    if not specs or not is_skinny(first := specs[0]):
        raise Misfit
    row, k = Var("row", num_points(first.m)), Var("depth", num_points(first.k))
    rows = scalar.substitute(first.lhs, _move(first, row, k))
    products, followers, copies = list[Product](), list[MapReduce](), list[OperandCopy]()
    for spec in specs:
        if is_skinny(spec):
            require_fit((num_points(spec.m), num_points(spec.k)) == (row.extent, k.extent))
            require_fit(scalar.substitute(spec.lhs, _move(spec, row, k)) is rows)
            products.append(_read_product(spec, row, k, copies))
        else:
            require_fit(isinstance(spec, MapReduce | Scatter) and _is_small(spec))
            for follower, position in list_followers(spec):
                followers.append(inline_earlier(follower, followers))
                add_follower(followers[-1], position, products, row)

    written = [x for spec in (norm, *specs) if spec for x in {s.buffer for s in spec.stores}]
    require_fit(len(written) == len(set(written)))
    sections = tuple(build_section(each, row, needed) for each in pair_products(products))
    prologue = _build_prologue(norm, rows, row, k, needed)
    # No block may read what another one writes.
    roots = [*prologue.roots, *(each.weights for each in products)]
    for output in (output for section in sections for output in section.outputs):
        roots += filter(None, (output.store.value, output.position))
    require_fit(not any(load.buffer in written for load in scalar.find_loads(roots)))
    return SkinnyProducts(row, k, prologue, sections, tuple(copies))


def _is_small(spec: KernelSpec) -> bool:
    return len(scalar.walk(spec.roots)) <= MAX_NODES and _is_static(spec)


def _move(spec: Contract, row: Var, k: Var) -> dict[Var, Expr]:
    """Return a product's m and k axes in terms of the problem's."""
    return delinearize_onto(row.expr, spec.m) | delinearize_onto(k.expr, spec.k)


def _read_product(spec: Contract, row: Var, k: Var, copies: list[OperandCopy]) -> Product:
    """Constant weights whose rows do not run along k are packed, and their copy is added to `copies`."""
    column = Var("column", num_points(spec.n))
    moved = spec.substitute(_move(spec, row, k) | delinearize_onto(column.expr, spec.n))
    weights = moved.rhs
    if narrow := align_weights(weights, (column,), k):
        weights, _, packed = narrow
        require_fit(all(copy.alloc.constant for copy in packed))
        copies += packed
    elif not isinstance(weights, Load):
        raise Misfit
    elif not _can_stream(weights, column, k):
        require_fit(is_packed_once(weights) and may_copy(weights, (column, k)))
        copies.append(OperandCopy(weights, (column,), (k,)))
        weights = copies[-1].load
    return Product(column, weights, spec.acc, [Output(store, column) for store in moved.stores])


def _can_stream(weights: Load, column: Var, k: Var) -> bool:
    """Tell whether each column has weights of its own, in vectors that are aligned and masked as wholes."""
    element = Var("element", VECTOR)
    moved = {k: Var("vector", k.extent // VECTOR).expr * VECTOR + element.expr}
    checks = [x for x in simplify_predicate(weights.predicate, moved) if element in x.index.vars]
    indices = weights.offset.substitute(moved), *(check.index for check in checks)
    numbers = [*((x - element.expr).alignment for x in indices), *(x.limit for x in checks)]
    starts = evaluate_everywhere(weights.offset, {column: np.arange(column.extent), k: 0})
    return all(n % VECTOR == 0 for n in numbers) and len(np.unique(starts)) == column.extent


def _build_prologue(
    norm: MapReduce | None, rows: Scalar, row: Var, k: Var, needed: Collection[Any]
) -> MapReduce:
    dense = row.expr * k.extent + k.expr
    if norm is None:
        return MapReduce((Store(rows, None, dense),), (row,), (k,))
    require_fit(_is_small(norm) and row.extent * k.extent <= MAX_NORMED_ELEMENTS)
    require_fit((num_points(norm.rows), num_points(norm.columns)) == (row.extent, k.extent))
    moved = delinearize_onto(row.expr, norm.rows) | delinearize_onto(k.expr, norm.columns)
    stores = norm.substitute(moved).stores
    read = (x for x in stores if Load(x.value.type, x.buffer, x.offset, ()) is rows)
    if not (own := next(read, None)) or own.predicate:
        raise Misfit
    kept = (store for store in stores if store.buffer in needed)
    return MapReduce((Store(own.value, None, dense), *kept), (row,), (k,))
