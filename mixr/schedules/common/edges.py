"""This module finds the keys that lie between edges which a kernel reads from data.

An edge is a comparison of the key with a value that does not depend on it: `key < length[batch]` or
`key <= position[query]`, as in a KV cache that is only partly filled. The kernel evaluates each edge
for the queries of a tile, and visits the blocks between them. That takes no launch of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, Var
from mixr.algebra.scalar import Apply, Index, Scalar
from mixr.dtypes import i32, i64
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.conditions import list_conjuncts, negate
from mixr.schedules.common.data_masks import DataMask
from mixr.schedules.common.evaluate import Evaluator, Point

FEW_QUERIES = 16
"""A loop over so many queries costs a tile less than one block of keys does."""
FAR = 1 << 61
"""An edge is clamped to this, so that moving it by a key's offset cannot overflow."""
RELATIONS = {"slt": (True, 0), "sle": (True, 1), "sgt": (False, 1), "sge": (False, 0)}
"""Each relation of the key to a bound says whether it holds before the bound, and where it changes."""
SWAPPED = {"slt": "sgt", "sle": "sge", "sgt": "slt", "sge": "sle"}


class Edge(NamedTuple):
    """A comparison changes at the key `bound + offset`. The visible keys are before that, or from it on."""

    bound: Scalar
    offset: Expr
    is_upper: bool


class BlockSpan(NamedTuple):
    """The blocks in [start, stop) may be visible. In [full_start, full_stop) each edge holds throughout."""

    start: Value
    stop: Value
    full_start: Value
    full_stop: Value


@dataclass(frozen=True)
class VisibleEdges:
    mask: DataMask
    edges: tuple[Edge, ...]
    known_conditions: dict[Scalar, bool]
    """These comparisons of the score have one value between the edges."""

    @property
    def _varies_by_query(self) -> bool:
        return any(self.mask.query in x.bound.vars | x.offset.vars for x in self.edges)

    @property
    def is_cheap(self) -> bool:
        return not self._varies_by_query or hint(self.mask.query.extent) <= FEW_QUERIES

    @property
    def has_lower_edge(self) -> bool:
        return not all(edge.is_upper for edge in self.edges)

    def compute_span(
        self, evaluator: Evaluator, batch: Point, tile: Expr, block_m: int, block_n: int
    ) -> BlockSpan:
        """Emit the blocks of a tile of queries, in i32. The span is empty if they see no key."""
        b, keys, queries = evaluator.b, self.mask.key.extent, self.mask.query.extent
        b.require_room(i32, keys + block_n)
        zero, end = b.constant(i32, 0), b.constant(i32, keys)
        state = start, stop, full_start, full_stop = [IterArg(x) for x in (end, zero, zero, end)]
        first = b.index(tile * block_m, i32)
        rows = block_m if self._varies_by_query else 1
        with b.for_range(first, (first + rows).min(queries), 1, state) as query:
            point = batch.along([self.mask.query], b.bind_variable(query, queries))
            low, high = zero, end
            for bound, offset, is_upper in self.edges:
                key = evaluator.evaluate(bound, point).to(i64).max(-FAR).min(FAR)
                key = (key + b.index(offset.substitute(point.at), i64)).max(0).min(keys).to(i32)
                low, high = (low, high.min(key)) if is_upper else (low.max(key), high)
            start.value, stop.value = start.value.min(low), stop.value.max(high)
            full_start.value, full_stop.value = full_start.value.max(low), full_stop.value.min(high)

        def count_blocks(count: Value, rounds_up: bool) -> Value:
            return b.apply("arith.divui", count + (block_n - 1) * rounds_up, block_n)

        last = count_blocks(stop.value, True)
        lowest = count_blocks(start.value, False).min(last).min(ceil_div(keys, block_n) - 1)
        full = count_blocks(full_start.value, True), count_blocks(full_stop.value, False)
        return BlockSpan(lowest, last, *full)


def find_edges(mask: DataMask) -> VisibleEdges | None:
    """Return a mask's edges, if some read data, and they account for all its tests of positions alone."""
    edges: list[Edge] = []
    known: dict[Scalar, bool] = {}
    for conjunct in list_conjuncts(mask.is_visible):
        truth = not (isinstance(conjunct, Apply) and conjunct.op == "arith.xori")
        test = conjunct if truth else negate(conjunct)
        if edge := _match_edge(mask.flatten(test), mask.key):
            edges.append(edge._replace(is_upper=edge.is_upper == truth))
            known[test] = truth
        elif not scalar.find_loads([test]):
            return None
    if not scalar.find_loads(edge.bound for edge in edges):
        return None
    return VisibleEdges(mask, tuple(edges), known)


def _match_edge(test: Scalar, key: Var) -> Edge | None:
    if not isinstance(test, Apply) or test.op != "arith.cmpi" or test.flag not in RELATIONS:
        return None
    for (side, bound), relation in (test.args, test.flag), (test.args[::-1], SWAPPED[test.flag]):
        # A position of 32 bits or more is exact, since the kernel's own indices are.
        while isinstance(side, Apply) and side.op in ("arith.extsi", "arith.trunci"):
            if side.type.bits < 32:
                break
            side = side.args[0]
        if not isinstance(side, Index) or side.type.bits < 32 or key in bound.vars:
            continue
        if side.index.stride(key) == 1 and all(abs(hint(n)) < 2**31 for n in side.index.bounds):
            is_upper, step = RELATIONS[relation]
            return Edge(bound, key.expr - side.index + step, is_upper)
    return None
