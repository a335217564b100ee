"""Join a run of kernels into one problem: a few rows, and the products of those with weights.

A thread of the epilogue holds the sums of a pair of columns, and the pair is chosen so that no other is
needed. It is a gate and its value from two products, or the two columns of one that a rotary embedding
turns. So a load of what an earlier kernel of the run stores becomes an expression of those two sums.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.guards import zero_unless
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    RangeCheck,
    Var,
    delinearize_onto,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import (
    Contract,
    KernelSpec,
    MapReduce,
    Scatter,
    Store,
    order_by_stride,
)
from mixr.algebra.read_backs import place_follower
from mixr.algebra.scalar import Apply, Input, InRange, Load, Scalar
from mixr.dtypes import bf16, f16, f32
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.narrow.weights import align_weights
from mixr.schedules.gpu.packing import OperandCopy, is_packed_once, may_copy

MAX_ROWS, MAX_ROW_ELEMENTS = 32, 1 << 16
"""Each block holds all the rows in its shared memory."""
MIN_DEPTH, MIN_COLUMNS = 128, 32
MAX_NORMED_ELEMENTS = 1 << 14
"""Each block repeats a norm, which pays only while its threads keep that in their registers."""
MAX_NODES = 160
"""A larger kernel is not worth repeating in each block, or giving to the few threads of an epilogue."""
VECTOR = 8
SUMS = Input(f32, "first_sum"), Input(f32, "second_sum")


class Output(NamedTuple):
    """An output is a store at one column of a pair. A scatter's has its `position` along `target`."""

    store: Store
    column: Var
    target: Var | None = None
    position: Scalar | None = None


@dataclass(frozen=True)
class Section:
    """A section is one product, or two of equal width. Each of its `pairs` has two rows of weights."""

    pairs: int
    distance: int
    """The columns of a pair are this far apart. With 0 they belong to two products."""
    columns: tuple[Var, Var]
    weights: tuple[Scalar, Scalar]
    outputs: tuple[Output, ...] = ()

    def locate(self, pair: Any) -> tuple[Any, Any]:
        """Return the columns of a pair, which is an index expression or an array."""
        if not self.distance:
            return pair, pair
        first = pair // self.distance * 2 * self.distance + pair % self.distance
        return first, first + self.distance


@dataclass(frozen=True)
class SkinnyProducts:
    row: Var
    k: Var
    prologue: MapReduce
    """Its first store is the rows, at `row * K + k`. Any others go to memory."""
    sections: tuple[Section, ...]
    copies: tuple[OperandCopy, ...]

    @property
    def weight_buffers(self) -> set[Any]:
        weights = (each for section in self.sections for each in section.weights)
        return {load.buffer for load in scalar.find_loads(weights)}


class _Misfit(Exception):
    """The kernels cannot be one launch."""


@dataclass
class _Product:
    """This is a product over the problem's axes, with the stores of the kernels that have joined it."""

    column: Var
    weights: Scalar
    acc: Scalar
    outputs: list[Output]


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
    except _Misfit:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Misfit


def _is_static(spec: KernelSpec) -> bool:
    bound = (axis for node in scalar.walk(spec.roots) for axis in node.bound_axes)
    checks = (check for x in scalar.find_loads(spec.roots) for check in x.predicate)
    numbers = [*(axis.extent for axis in (*spec.axes, *bound)), *(x.limit for x in checks)]
    return not sizes.is_symbolic(*numbers) and not any(x.is_symbolic for x in spec.indices)


def _join(specs: Sequence[KernelSpec], needed: Collection[Any]) -> SkinnyProducts:
    norm, specs = (specs[0], specs[1:]) if isinstance(specs[0], MapReduce) else (None, specs)
    if not specs or not is_skinny(first := specs[0]):
        raise _Misfit
    row, k = Var("row", num_points(first.m)), Var("depth", num_points(first.k))
    rows = scalar.substitute(first.lhs, _move(first, row, k))
    products, followers, copies = list[_Product](), list[MapReduce](), list[OperandCopy]()
    for spec in specs:
        if is_skinny(spec):
            _require((num_points(spec.m), num_points(spec.k)) == (row.extent, k.extent))
            _require(scalar.substitute(spec.lhs, _move(spec, row, k)) is rows)
            products.append(_read_product(spec, row, k, copies))
        else:
            _require(isinstance(spec, MapReduce | Scatter) and _is_small(spec))
            for follower, position in _list_followers(spec):
                followers.append(_inline(follower, followers))
                _add_follower(followers[-1], position, products, row)

    written = [x for spec in (norm, *specs) if spec for x in {s.buffer for s in spec.stores}]
    _require(len(written) == len(set(written)))
    sections = tuple(_build_section(each, row, needed) for each in _pair_products(products))
    prologue = _build_prologue(norm, rows, row, k, needed)
    # No block may read what another one writes.
    roots = [*prologue.roots, *(each.weights for each in products)]
    for output in (output for section in sections for output in section.outputs):
        roots += filter(None, (output.store.value, output.position))
    _require(not any(load.buffer in written for load in scalar.find_loads(roots)))
    return SkinnyProducts(row, k, prologue, sections, tuple(copies))


def _is_small(spec: KernelSpec) -> bool:
    return len(scalar.walk(spec.roots)) <= MAX_NODES and _is_static(spec)


def _move(spec: Contract, row: Var, k: Var) -> dict[Var, Expr]:
    """Return a product's m and k axes in terms of the problem's."""
    return delinearize_onto(row.expr, spec.m) | delinearize_onto(k.expr, spec.k)


def _read_product(spec: Contract, row: Var, k: Var, copies: list[OperandCopy]) -> _Product:
    """Constant weights whose rows do not run along k are packed, and their copy is added to `copies`."""
    column = Var("column", num_points(spec.n))
    moved = spec.substitute(_move(spec, row, k) | delinearize_onto(column.expr, spec.n))
    weights = moved.rhs
    if narrow := align_weights(weights, (column,), k):
        weights, _, packed = narrow
        _require(all(copy.alloc.constant for copy in packed))
        copies += packed
    elif not isinstance(weights, Load):
        raise _Misfit
    elif not _can_stream(weights, column, k):
        _require(is_packed_once(weights) and may_copy(weights, (column, k)))
        copies.append(OperandCopy(weights, (column,), (k,)))
        weights = copies[-1].load
    return _Product(column, weights, spec.acc, [Output(store, column) for store in moved.stores])


def _can_stream(weights: Load, column: Var, k: Var) -> bool:
    """Tell whether each column has weights of its own, in vectors that are aligned and masked as wholes."""
    element = Var("element", VECTOR)
    moved = {k: Var("vector", k.extent // VECTOR).expr * VECTOR + element.expr}
    checks = [x for x in simplify_predicate(weights.predicate, moved) if element in x.index.vars]
    indices = weights.offset.substitute(moved), *(check.index for check in checks)
    numbers = [*((x - element.expr).alignment for x in indices), *(x.limit for x in checks)]
    starts = _evaluate(weights.offset, {column: np.arange(column.extent), k: 0})
    return all(n % VECTOR == 0 for n in numbers) and len(np.unique(starts)) == column.extent


def _build_prologue(
    norm: MapReduce | None, rows: Scalar, row: Var, k: Var, needed: Collection[Any]
) -> MapReduce:
    dense = row.expr * k.extent + k.expr
    if norm is None:
        return MapReduce((Store(rows, None, dense),), (row,), (k,))
    _require(_is_small(norm) and row.extent * k.extent <= MAX_NORMED_ELEMENTS)
    _require((num_points(norm.rows), num_points(norm.columns)) == (row.extent, k.extent))
    moved = delinearize_onto(row.expr, norm.rows) | delinearize_onto(k.expr, norm.columns)
    stores = norm.substitute(moved).stores
    read = (x for x in stores if Load(x.value.type, x.buffer, x.offset, ()) is rows)
    if not (own := next(read, None)) or own.predicate:
        raise _Misfit
    kept = (store for store in stores if store.buffer in needed)
    return MapReduce((Store(own.value, None, dense), *kept), (row,), (k,))


# ---- The kernels that follow a product


def _list_followers(spec: KernelSpec) -> list[tuple[MapReduce, tuple[Var, Scalar] | None]]:
    """Return a kernel as elementwise ones. Each store of a scatter is one, with its target's position."""
    _require(not scalar.find_reductions(spec.roots))
    if isinstance(spec, MapReduce):
        return [(MapReduce(spec.stores, spec.axes, ()), None)]
    assert isinstance(spec, Scatter)
    has_one_update = num_points(spec.updates) == 1 and len(spec.targets) == 1
    _require(has_one_update and updates_in_place(spec) and not spec.combiner)
    found: list[tuple[MapReduce, tuple[Var, Scalar] | None]] = []
    for store in spec.stores:
        fixed = dict.fromkeys(spec.updates, ZERO)
        for check in store.predicate:  # Twin scatters have an axis that chooses between them.
            axis = (check.index - check.index.constant).atom
            if not isinstance(axis, Var) or check.limit != 1:
                raise _Misfit
            fixed[axis] = ZERO - check.index.constant
        update = _fold_choice(scalar.substitute(spec.update, fixed))
        own = store.substitute(fixed, {spec.acc: update})
        axes = tuple(axis for axis in spec.batch + spec.columns if axis not in fixed)
        target = Var("target", spec.targets[0].extent)
        own = own.substitute({spec.targets[0]: target.expr})
        found.append((MapReduce((own,), axes, ()).split_divided_axes(), (target, spec.position)))
        _require(not spec.position.vars - set(found[-1][0].axes))
    return found


def _fold_choice(value: Scalar) -> Scalar:
    """Return the branch of a select whose condition is known, as that between twin scatters then is."""
    match value:
        case Apply(op="arith.select", operands=[InRange(predicate=checks), chosen, otherwise]):
            if any(check.never for check in checks):
                return otherwise
            return value if checks else chosen
        case _:
            return value


def _inline(follower: MapReduce, earlier: Sequence[MapReduce]) -> MapReduce:
    """Return a kernel that computes what it would load from the earlier ones, so it reads only products."""
    dense = {
        store.buffer: (store.value, axes)
        for each in earlier
        for store in each.stores
        if store.offset == flatten(axes := order_by_stride(each.axes, store.offset))
        and not store.predicate
    }
    nodes: dict[Scalar, Scalar] = {}
    for load in scalar.find_loads(follower.roots):
        if load.buffer in dense and not load.predicate:
            value, axes = dense[load.buffer]
            _require(RangeCheck(load.offset, num_points(axes)).always)
            nodes[load] = scalar.substitute(value, delinearize_onto(load.offset, axes))
    stores = tuple(store.substitute({}, nodes) for store in follower.stores)
    return replace(follower, stores=stores)


def _add_follower(
    follower: MapReduce, place: tuple[Var, Scalar] | None, products: list[_Product], row: Var
) -> None:
    """Give a kernel's stores to the last product whose result it reads."""
    read = {load.buffer for load in scalar.find_loads(follower.roots)}
    for product in reversed(products):
        for source in (x.store for x in product.outputs if x.store.buffer in read):
            if found := place_follower(follower, source, (row,), (product.column,)):
                values, where = found
                target, position = place or (None, None)
                position = position and _guard(scalar.substitute(position, values), where)
                for store in (store.substitute(values) for store in follower.stores):
                    predicate = simplify_predicate([*store.predicate, *where])
                    store = replace(store, value=_guard(store.value, where), predicate=predicate)
                    product.outputs.append(Output(store, product.column, target, position))
                return
    raise _Misfit


def _guard(value: Scalar, where: Predicate) -> Scalar:
    """Return a value that loads nothing at the columns where its kernel has no point."""
    loads: dict[Scalar, Scalar] = {
        x: Load(x.type, x.buffer, x.offset, simplify_predicate([*x.predicate, *where]))
        for x in scalar.find_loads([value])
        if x.vars
    }
    return scalar.substitute(value, {}, loads)


# ---- Pairs of columns


def _list_reads(product: _Product, of: _Product) -> list[tuple[Load, Store]]:
    """Return the loads in one product's outputs of what another's, or its own, have stored."""
    stores = {x.store.buffer: x.store for x in of.outputs}
    loads = scalar.find_loads(x.store.value for x in product.outputs)
    return [(load, stores[load.buffer]) for load in loads if load.buffer in stores]


def _pair_products(products: list[_Product]) -> list[tuple[_Product, ...]]:
    """Put each product that reads an earlier one beside it."""
    groups: list[tuple[_Product, ...]] = []
    for product in products:
        alone = (i for i, x in enumerate(groups) if len(x) == 1 and _list_reads(product, x[0]))
        if (number := next(alone, None)) is None:
            groups.append((product,))
        else:
            _require(product.column == groups[number][0].column)
            groups[number] += (product,)
    return groups


def _evaluate(index: Expr, at: dict[Var, Any]) -> Any:
    _require(index.vars <= at.keys())
    return index.evaluate(at) + np.zeros(np.broadcast_shapes(*map(np.shape, at.values())), np.int64)


def _holds(predicate: Predicate, at: dict[Var, Any]) -> Any:
    """A check along an axis that `at` lacks is taken to hold."""
    holds = _evaluate(ZERO, at) == 0
    for check in (check for check in predicate if check.index.vars <= at.keys()):
        index = _evaluate(check.index, at)
        holds &= (index >= 0) & (index < check.limit)
    return holds


def _measure_distance(product: _Product, row: Var) -> int:
    """Return how far from its own column a product's outputs read, or 1 if they never do."""
    at = {row: np.arange(row.extent)[:, None], product.column: np.arange(product.column.extent)}
    for load, store in _list_reads(product, product):
        distances = abs(_evaluate(load.offset, at) - _evaluate(store.offset, at))
        if most := int(distances[_holds(load.predicate, at)].max(initial=0)):
            _require(product.column.extent % (2 * most) == 0)
            return most
    return 1


def _build_section(products: tuple[_Product, ...], row: Var, needed: Collection[Any]) -> Section:
    """Pair the columns, and forward each store to the loads of it, so that outputs read only the sums."""
    column, halves = products[0].column, (products[0], products[-1])
    distance = 0 if len(products) == 2 else _measure_distance(products[0], row)
    columns = Var("first_column", column.extent), Var("second_column", column.extent)
    first, second = (
        scalar.substitute(x.weights, {column: own.expr}) for x, own in zip(halves, columns)
    )
    pairs = ceil_div(column.extent, 2) if distance else column.extent
    section = Section(pairs, distance, columns, (first, second))
    tokens = np.arange(row.extent)[:, None]
    points = [{row: tokens, column: each} for each in section.locate(np.arange(pairs))]
    # Each store so far is here with its half of the pair, and its value in terms of the sums.
    done = list[tuple[Store, int, Scalar]]()

    def forward(load: Load, half: int) -> Scalar:
        """Return the value of the one earlier store that a load reads in every pair."""
        is_read = _holds(load.predicate, points[half]) & (points[half][column] < column.extent)
        offsets = _evaluate(load.offset, points[half])
        for store, other, value in done:
            if store.buffer == load.buffer:
                is_found = offsets == _evaluate(store.offset, points[other])
                is_found &= points[other][column] < column.extent
                if (is_found & _holds(store.predicate, points[other]))[is_read].all():
                    own = simplify_predicate(load.predicate, {column: columns[half].expr})
                    return zero_unless(value, own)
        raise _Misfit

    outputs: list[Output] = []
    for product in products:
        for output in product.outputs:
            store, written = output.store, {each[0].buffer for each in done}
            loads = [x for x in scalar.find_loads([store.value]) if x.buffer in written]
            for half in (half for half in (0, 1) if halves[half] is product):
                nodes = {product.acc: SUMS[half], **{x: forward(x, half) for x in loads}}
                own = store.substitute(moved := {column: columns[half].expr}, nodes)
                done.append((store, half, own.value))
                position = output.position and scalar.substitute(output.position, moved)
                if store.buffer in needed:
                    outputs.append(Output(own, columns[half], output.target, position))
    return replace(section, outputs=tuple(outputs))
