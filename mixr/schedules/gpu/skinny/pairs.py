"""Pair up the columns of products, so that no store needs a sum from outside its pair.

A thread of the epilogue holds the two sums of a pair. They are a gate and its value from two products, or
the two columns of one that a rotary embedding turns. So a load of what an earlier kernel of the run stores
becomes an expression of those sums.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.guards import zero_unless
from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    Var,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import (
    Store,
)
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.skinny.problem import SUMS, Misfit, Output, Product, Section, require_fit


def _list_reads(product: Product, of: Product) -> list[tuple[Load, Store]]:
    """Return the loads in one product's outputs of what another's, or its own, have stored."""
    stores = {x.store.buffer: x.store for x in of.outputs}
    loads = scalar.find_loads(x.store.value for x in product.outputs)
    return [(load, stores[load.buffer]) for load in loads if load.buffer in stores]


def pair_products(products: list[Product]) -> list[tuple[Product, ...]]:
    """Put each product that reads an earlier one beside it."""
    groups: list[tuple[Product, ...]] = []
    for product in products:
        alone = (i for i, x in enumerate(groups) if len(x) == 1 and _list_reads(product, x[0]))
        if (number := next(alone, None)) is None:
            groups.append((product,))
        else:
            require_fit(product.column == groups[number][0].column)
            groups[number] += (product,)
    return groups


def evaluate_everywhere(index: Expr, at: dict[Var, Any]) -> Any:
    """Return an index at each of a grid of points. It may have no axis that the grid lacks."""
    require_fit(index.vars <= at.keys())
    return index.evaluate(at) + np.zeros(np.broadcast_shapes(*map(np.shape, at.values())), np.int64)


def _holds(predicate: Predicate, at: dict[Var, Any]) -> Any:
    """A check along an axis that `at` lacks is taken to hold."""
    holds = evaluate_everywhere(ZERO, at) == 0
    for check in (check for check in predicate if check.index.vars <= at.keys()):
        index = evaluate_everywhere(check.index, at)
        holds &= (index >= 0) & (index < check.limit)
    return holds


def _measure_distance(product: Product, row: Var) -> int:
    """Return how far from its own column a product's outputs read, or 1 if they never do."""
    at = {row: np.arange(row.extent)[:, None], product.column: np.arange(product.column.extent)}
    for load, store in _list_reads(product, product):
        distances = abs(
            evaluate_everywhere(load.offset, at) - evaluate_everywhere(store.offset, at)
        )
        if most := int(distances[_holds(load.predicate, at)].max(initial=0)):
            require_fit(product.column.extent % (2 * most) == 0)
            return most
    return 1


def build_section(products: tuple[Product, ...], row: Var, needed: Collection[Any]) -> Section:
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
        offsets = evaluate_everywhere(load.offset, points[half])
        for store, other, value in done:
            if store.buffer == load.buffer:
                is_found = offsets == evaluate_everywhere(store.offset, points[other])
                is_found &= points[other][column] < column.extent
                if (is_found & _holds(store.predicate, points[other]))[is_read].all():
                    own = simplify_predicate(load.predicate, {column: columns[half].expr})
                    return zero_unless(value, own)
        raise Misfit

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
