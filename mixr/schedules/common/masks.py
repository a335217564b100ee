"""This module finds the key blocks that flash attention can skip, and those that need no mask.

The score is evaluated on intervals, one for each pair of a query tile and a key block. With the causal
mask `where(key > query, -inf, x)`, it is exactly -inf above the diagonal, and the condition is false
throughout each block below it. So any mask that is computed from positions is understood, such as a
sliding window. That takes static lengths, and `bands.py` serves symbolic ones.

A hidden block is never read. Its weights would be 0, which differs only where its keys or values
are not finite.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention, Axes
from mixr.algebra.scalar import Apply, Index, InRange, Scalar
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Value, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.fills import find_first_key_test, split_mask
from mixr.schedules.common.intervals import Intervals, bound_node
from mixr.schedules.common.positions import has_symbolic_positions

MAX_PAIRS = 1 << 22
"""The analysis covers at most so many pairs of a tile and a block. More would take seconds."""


@dataclass(frozen=True)
class KvBlockRange:
    """One tile of queries visits `count` blocks of keys. Iteration i reads block `last_block - i`.

    The iterations in [unmasked_begin, unmasked_end) lie wholly inside the mask, so they skip it.
    Under a causal mask with square tiles, tile 3 has last_block = 3 and count = 4, and only
    iteration 0 is masked.
    """

    last_block: Value
    unmasked_begin: Value
    unmasked_end: Value
    count: Value


@dataclass(frozen=True)
class VisibleBlocks:
    """This table has the key blocks that each query tile visits, from the last to the first."""

    ranges: Any
    """Each query tile has a row of (last_block, unmasked_begin, unmasked_end, count).

    Iteration i < count reads block `last_block - i`. Iterations in [unmasked_begin, unmasked_end) need
    no mask, and iteration 0 is never among them. Under a causal mask with square tiles, query tile 3
    has (3, 1, 4, 4)."""
    known_conditions: dict[Scalar, bool]
    """These conditions of the score have one value throughout the unmasked iterations."""
    guard: Scalar | None = None
    """If this is set, a batch for which it is false must visit every block, with the mask."""

    def list_rows(self, blocks: int) -> Any:
        """Return the table for a kernel. Under a guard, a last row visits all of so many blocks."""
        if self.guard is None:
            return self.ranges
        # It takes the kind of masked loop that other tiles have, so that the code does not grow.
        masked_until = blocks if (self.ranges[:, 1] > 1).any() else 1
        return np.vstack([self.ranges, [blocks - 1, masked_until, masked_until, blocks]])


def choose_row(evaluator: Evaluator, visible: VisibleBlocks, batch: Point, tile: Expr) -> Expr:
    """Return a tile's row of `VisibleBlocks.list_rows`, which is the last one if the guard fails."""
    if visible.guard is None:
        return tile
    b, last = evaluator.b, len(visible.ranges)
    row = evaluator.evaluate(visible.guard, batch).select(b.index(tile, i32), last)
    return b.bind_variable(row, last + 1)


def is_positional(spec: Attention) -> bool:
    """Tell whether the score depends on positions, as it does under a causal mask."""
    return any(isinstance(node, Index | InRange) for node in scalar.walk([spec.score]))


def needs_band(spec: Attention) -> bool:
    """Tell whether a mask depends on symbols, so that no table can hold its blocks."""
    lengths = num_points(spec.seq_q), num_points(spec.seq_kv)
    return is_symbolic(*lengths) or has_symbolic_positions([spec.score])


def find_visible_blocks(spec: Attention, block_m: int, block_n: int) -> VisibleBlocks | None:
    """Analyze the mask for tiles of `block_m` queries and blocks of `block_n` keys.

    The result is None if positions decide nothing, or if the mask `needs_band`.
    """
    if not spec.softmax or not is_positional(spec) or needs_band(spec):
        return None
    tiles = ceil_div(num_points(spec.seq_q), block_m)
    blocks = ceil_div(num_points(spec.seq_kv), block_n)
    if blocks == 1 or tiles * blocks > MAX_PAIRS:
        return None

    mask = split_mask(spec.score)
    guard = find_first_key_test(mask, spec) if mask and mask.fill > -math.inf else None
    nodes = scalar.walk([spec.score])
    bounds: dict[Scalar, Intervals] = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for node in scalar.walk([spec.score, mask.is_visible]) if mask else nodes:
            positions = node.indices if isinstance(node, Index | InRange) else ()
            indices = [_bound_index(spec, index, block_m, block_n) for index in positions]
            bounds[node] = bound_node(node, indices, [bounds[arg] for arg in node.args])

    is_visible = np.broadcast_to(bounds[spec.score][1] > -math.inf, (tiles, blocks))
    if mask and guard and not bounds[mask.is_visible][1].all():
        is_visible = is_visible & (bounds[mask.is_visible][1] == 1)
    else:
        guard = None
    is_unmasked, known_conditions = is_visible.copy(), dict[Scalar, bool]()
    conditions = [x.args[0] for x in nodes if isinstance(x, Apply) and x.op == "arith.select"]
    for condition in conditions:  # The list grows by the parts of those that depend on data.
        # A block counts as unmasked if each condition has its more common value there.
        low, high = bounds[condition]
        is_false, is_true = is_visible & (high == 0), is_visible & (low == 1)
        usual_value = bool(is_true.sum() > is_false.sum())
        has_usual_value = is_true if usual_value else is_false
        if has_usual_value.any():
            known_conditions[condition] = usual_value
            is_unmasked &= has_usual_value
        else:
            conditions += list_tests_within(condition)
    if is_visible.all() and not known_conditions:
        return None
    ranges = [_find_range(*rows) for rows in zip(is_visible, is_unmasked)]
    return VisibleBlocks(np.array(ranges), known_conditions, guard)


def list_tests_within(condition: Scalar) -> list[Scalar]:
    """Return the tests of positions in a condition that reads data, as a padded causal mask does."""
    if not scalar.find_loads([condition]):
        return []
    return [*filter(_is_test_of_positions, scalar.walk([condition], _is_test_of_positions))]


def _is_test_of_positions(node: Scalar) -> bool:
    return node.type is i1 and bool(node.vars) and not scalar.find_loads([node])


def _find_range(is_visible: Any, is_unmasked: Any) -> tuple[int, int, int, int]:
    """Return one tile's row of `ranges`, with the longest stretch of unmasked iterations."""
    if not is_visible.any():  # Visiting one hidden block makes the rows NaN, as they should be.
        return 0, 1, 1, 1
    first, last = np.flatnonzero(is_visible)[[0, -1]]
    from_iteration_1 = is_unmasked[first:last][::-1]
    edges = np.flatnonzero(np.diff(from_iteration_1, prepend=False, append=False)) + 1
    begin, end = max(edges.reshape(-1, 2), key=lambda pair: pair[1] - pair[0], default=(1, 1))
    return last, begin, end, last - first + 1


def _bound_index(spec: Attention, index: Expr, block_m: int, block_n: int) -> Intervals:
    """Bound an index expression in each pair of a query tile and a key block."""
    query_terms, by_query = _evaluate_by_tile(index, spec.seq_q, block_m)
    key_terms, by_key = _evaluate_by_tile(index, spec.seq_kv, block_n)
    rest_low, rest_high = (index - query_terms - key_terms).bounds
    low = rest_low + by_query.min(1)[:, None] + by_key.min(1)
    high = rest_high + by_query.max(1)[:, None] + by_key.max(1)
    return low, high


def _evaluate_by_tile(index: Expr, axes: Axes, tile_size: int) -> tuple[Expr, Any]:
    """Return the terms of an index that use only these axes, and their values, a tile to a row."""
    terms = Expr(tuple((atom, k) for atom, k in index.terms if atom.vars <= set(axes)))
    flat = Var("flat", num_points(axes))
    positions = np.arange(ceil_div(flat.extent, tile_size) * tile_size).clip(max=flat.extent - 1)
    values = terms.substitute(delinearize_onto(flat.expr, axes)).evaluate({flat: positions})
    return terms, (np.zeros(len(positions)) + values).reshape(-1, tile_size)
