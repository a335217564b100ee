"""This module finds the keys that a mask shows to a tile of queries, where lengths are symbolic.

No table can then be made, so the kernel computes each tile's blocks from the mask's edges. An edge is
the last key that passes one of the mask's comparisons: `query + past` in a causal mask, and also
`query + past - width` in a window. The score is bounded for each way in which a key can lie to all the
edges, and that shows which of them hide keys, and between which no mask is needed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, Quotient, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Apply, Scalar
from mixr.dtypes import i32
from mixr.schedules.builder import Builder, Value, ceil_div
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.fills import find_first_key_test, split_mask
from mixr.schedules.common.intervals import Intervals
from mixr.schedules.common.masks import KvBlockRange, is_positional, list_tests_within, needs_band
from mixr.schedules.common.positions import UNKNOWN, PositionBounds, solve_for_key

MAX_EDGES = 6
"""The analysis looks at 2^n cases for n edges. Any further comparison may go either way."""

Edges = tuple[Expr, ...]
Span = tuple[Expr, Expr]
"""A span is the least and the greatest value of an index within one tile."""


@dataclass(frozen=True)
class VisibleBand:
    """This says which blocks of `block_n` keys a tile of `block_m` queries visits.

    Its edges are expressions over `query` and the axes of the batch.
    """

    query: Var
    keys: int
    block_m: int
    block_n: int
    hidden_until: tuple[Edges, ...]
    """A key is hidden if it is not past any edge of one of these groups."""
    hidden_after: tuple[Edges, ...]
    """A key is hidden if it is past every edge of one of these groups."""
    unmasked_after: Edges
    unmasked_until: Edges
    known_conditions: dict[Scalar, bool]
    """These conditions of the score have one value for a key between those edges."""
    guard: Scalar | None
    """If this is set, a batch for which it is false must visit every block, with the mask."""
    limits: tuple[int, ...]
    """All this holds where each of these sizes is at least 0."""

    @property
    def masks_after_first(self) -> bool:
        """If this is false, the unmasked iterations begin at 1 for each tile."""
        if not self.unmasked_until:
            return False
        edge, *others = self.unmasked_until
        if others or (edge,) not in self.hidden_after:
            return True
        first = Var("tile", ceil_div(self.query.extent, self.block_m)).expr * self.block_m
        low, high = _bound_in_tile(edge, self.query, (first, first + self.block_m - 1))
        cut_blocks = high // self.block_n - (low + 1) // self.block_n + 1
        return not sizes.is_at_most(cut_blocks.bounds[1], 1)

    @property
    def masks_last(self) -> bool:
        """If this is false, the unmasked iterations go on to the last for each tile."""
        return bool(self.unmasked_after) or (bool(self.guard) and not self.masks_after_first)

    def compute_range(self, evaluator: Evaluator, batch: Point, tile: Expr) -> KvBlockRange:
        """Emit a tile's range, in i32. A tile that sees no key visits one block, which gives NaN."""
        b, queries, first = evaluator.b, self.query.extent, tile * self.block_m
        for limit in self.limits:
            b.assume(limit)
        last = b.bind_variable(b.index(first + self.block_m - 1).min(queries - 1), queries)

        def count_keys(edge: Expr, end: int) -> Value:
            """Count the keys up to an edge, at its least (end 0) or its greatest in the tile."""
            count = _bound_in_tile(edge.substitute(batch.at), self.query, (first, last), b)[end] + 1
            return b.index(count, b.type_for(count, self.keys)).max(0).min(self.keys).to(i32)

        def count_within(edges: Edges) -> Value:
            return reduce(Value.min, (count_keys(edge, 0) for edge in edges))

        def count_around(edges: Edges) -> Value:
            return reduce(Value.max, (count_keys(edge, 1) for edge in edges))

        def count_blocks(keys: Value, rounds_up: bool = False) -> Value:
            return b.apply("arith.divui", keys + (self.block_n - 1) * rounds_up, self.block_n)

        b.require_room(i32, self.keys + self.block_n)
        zero, one = b.constant(i32, 0), b.constant(i32, 1)
        stop = blocks = b.constant(i32, ceil_div(self.keys, self.block_n))
        for edges in self.hidden_after:
            stop = stop.min(count_blocks(count_around(edges), rounds_up=True)).max(1)
        start = zero
        for edges in self.hidden_until:
            start = start.max(count_blocks(count_within(edges))).min(stop - 1)

        begin, count = one, stop - start
        if self.masks_after_first:
            begin = (stop - count_blocks(count_within(self.unmasked_until))).max(1).min(count)
        end = count
        if self.unmasked_after:
            lowest = count_blocks(count_around(self.unmasked_after), rounds_up=True)
            end = (stop - lowest).max(begin).min(count)
        fields = stop - 1, begin, end, count
        if self.guard:
            holds = evaluator.evaluate(self.guard, batch)
            masked_until = blocks if self.masks_after_first else one
            fields = map(holds.select, fields, (blocks - 1, masked_until, masked_until, blocks))
        return KvBlockRange(*fields)


def _bound_in_tile(index: Expr, query: Var, tile: Span, b: Builder | None = None) -> Span:
    """Bound an index over a tile's queries. Only with a builder can a remainder's bounds be tight."""
    low = high = ZERO + index.constant
    for atom, k in index.terms:
        if query not in atom.vars:
            ends = (Expr(((atom, 1),)),) * 2
        elif isinstance(atom, Var):
            ends = tile
        elif isinstance(atom, Quotient):
            ends = [end // atom.by for end in _bound_in_tile(atom.of, query, tile, b)]
        else:
            ends = _bound_remainder(_bound_in_tile(atom.of, query, tile, b), atom.by, b)
        least, greatest = ends[::-1] if k < 0 else ends
        low, high = low + least * k, high + greatest * k
    return low, high


def _bound_remainder(span: Span, divisor: int, b: Builder | None) -> Span:
    low, high = span
    wraps = high // divisor - low // divisor
    if wraps == ZERO:
        return low % divisor, high % divisor
    if b is None:
        return ZERO, ZERO + (divisor - 1)
    stays = b.index(wraps).equals(0)
    least = stays.select(b.index(low % divisor), 0)
    greatest = stays.select(b.index(high % divisor), divisor - 1)
    return b.bind_variable(least, divisor), b.bind_variable(greatest, divisor)


def find_visible_band(spec: Attention, block_m: int, block_n: int) -> VisibleBand | None:
    """Analyze a mask with symbolic sizes. The result is None if positions decide nothing."""
    if not spec.softmax or not is_positional(spec) or not needs_band(spec):
        return None
    mask = split_mask(spec.score)
    guard = find_first_key_test(mask, spec) if mask and mask.fill > -math.inf else None
    cases = _EdgeCases(spec, [spec.score, mask.is_visible] if mask else [spec.score])
    if not cases.edges:
        return None

    is_visible = cases.bound(spec.score)[1] > -math.inf
    if mask and guard and not cases.bound(mask.is_visible)[1].all():
        is_visible = is_visible & (cases.bound(mask.is_visible)[1] == 1)
    else:
        guard = None
    known_conditions, sides = cases.find_unmasked(spec.score, is_visible)
    if is_visible.all() and not known_conditions:
        return None
    return VisibleBand(
        cases.query,
        cases.key.extent,
        block_m,
        block_n,
        hidden_until=cases.list_hiding_groups(is_visible, side=1),
        hidden_after=cases.list_hiding_groups(is_visible, side=0),
        unmasked_after=tuple(cases.edges[i] for i, side in sides.items() if side == 0),
        unmasked_until=tuple(cases.edges[i] for i, side in sides.items() if side == 1),
        known_conditions=known_conditions,
        guard=guard,
        limits=tuple(cases.positions.limits),
    )


class _EdgeCases:
    """Its arrays have an axis for each edge: side 0 for a key past it, and side 1 for one that is not."""

    def __init__(self, spec: Attention, roots: Sequence[Scalar]):
        self.query = Var("query", num_points(spec.seq_q))
        self.key = Var("key", num_points(spec.seq_kv))
        self._flat = delinearize_onto(self.query.expr, spec.seq_q)
        self._flat |= delinearize_onto(self.key.expr, spec.seq_kv)
        self._row_axes = {self.query, *spec.batch}
        self.edges: list[Expr] = []
        self.positions = PositionBounds(roots, self._decide)

    def _decide(self, index: Expr) -> Intervals:
        solved = solve_for_key(index.substitute(self._flat), self.key)
        if solved is None or not solved[0].vars <= self._row_axes:
            return UNKNOWN
        edge, holds_until = solved
        if edge not in self.edges and len(self.edges) < MAX_EDGES:
            self.edges.append(edge)
        if edge not in self.edges:
            return UNKNOWN
        truth = np.array([not holds_until, holds_until])
        truth = truth.reshape(-1, *[1] * self.edges.index(edge))
        return truth, truth

    def bound(self, node: Scalar) -> Intervals:
        shape = (2,) * len(self.edges)
        low, high = (np.broadcast_to(end, shape).T for end in self.positions.bounds[node])
        return low, high

    def _select(self, array: Any, sides: dict[int, int]) -> Any:
        """Return the cases in which a key is on these sides of some edges."""
        return array[tuple(sides.get(i, slice(None)) for i in range(len(self.edges)))]

    def list_hiding_groups(self, is_visible: Any, side: int) -> tuple[Edges, ...]:
        """Return each least group of edges such that a key on this side of all of them is hidden."""
        found: list[set[int]] = []
        for size in range(1, len(self.edges) + 1):
            for group in map(set, combinations(range(len(self.edges)), size)):
                hides = not self._select(is_visible, dict.fromkeys(group, side)).any()
                if hides and not any(other <= group for other in found):
                    found.append(group)
        return tuple(tuple(self.edges[i] for i in sorted(group)) for group in found)

    def find_unmasked(
        self, score: Scalar, is_visible: Any
    ) -> tuple[dict[Scalar, bool], dict[int, int]]:
        """Return the conditions that most visible keys agree on, and the sides that ensure that."""
        sides, known = self._find_usual_sides(is_visible), dict[Scalar, bool]()
        selects = (x for x in scalar.walk([score]) if isinstance(x, Apply))
        conditions = [x.args[0] for x in selects if x.op == "arith.select"]
        for condition in conditions:
            low, high = (self._select(end, sides) for end in self.bound(condition))
            if low == high:
                known[condition] = bool(low)
            else:
                conditions += list_tests_within(condition)

        def ensures(fewer: dict[int, int]) -> bool:
            ends = ((end, truth) for node, truth in known.items() for end in self.bound(node))
            return all((self._select(end, fewer) == truth).all() for end, truth in ends)

        for dropped in range(len(self.edges)):
            if ensures(fewer := {i: side for i, side in sides.items() if i != dropped}):
                sides = fewer
        return known, sides

    def _find_usual_sides(self, is_visible: Any) -> dict[int, int]:
        """Return the sides of the widest visible stretch between two edges, in a long, late row."""
        row = {axis: (axis.extent - 1) * 3 // 4 for axis in self._row_axes}
        places = [sizes.measure_magnitude(edge.evaluate(row)) for edge in self.edges]
        keys = sizes.measure_magnitude(self.key.extent)
        ends = [min(max(x, -1), keys - 1) for x in (-1, *sorted(places), keys)]
        order = sorted(range(len(places)), key=places.__getitem__)

        def place_after(passed: int) -> dict[int, int]:
            return {edge: int(rank >= passed) for rank, edge in enumerate(order)}

        def rate(passed: int) -> tuple[bool, int]:
            width = ends[passed + 1] - ends[passed]
            return bool(self._select(is_visible, place_after(passed))), width

        return place_after(max(range(len(places) + 1), key=rate))
