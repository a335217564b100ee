"""An attention tile's way through the blocks of keys.

Blocks go last to first. The ragged one then comes before the loop, which needs no mask. Under a
mask, a tile visits only the blocks that it can see, and applies the mask only in those that it cuts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Load, Scalar
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Value, ceil_div
from mixr.schedules.common.masks import visible_blocks
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.online_softmax import split_scale
from mixr.schedules.gpu.common.tiles import evenly_strided


def along_keys(spec: Attention) -> list[Load]:
    loads = [load for load in scalar.find_loads([spec.score]) if load.vars <= set(spec.axes)]
    return [load for load in loads if not load.vars.isdisjoint(spec.seq_kv)]


def score_matrices(spec: Attention) -> list[Load]:
    return [load for load in along_keys(spec) if not load.vars.isdisjoint(spec.seq_q)]


def arranged(spec: Attention, tile: int) -> Attention:
    """With its rows evenly strided if that is cheap, and its batch in an order that suits L2."""
    loaded = [spec.query, *score_matrices(spec)]
    offsets = [*(load.offset for load in loaded if isinstance(load, Load)), spec.stores[0].offset]
    outer = evenly_strided(spec.seq_q, offsets, tile)
    loads = scalar.find_loads([spec.key, spec.value, spec.score])

    def shared_along(axis: Var) -> int:
        return sum(num_points(load.vars) for load in loads if axis not in load.vars)

    # Tiles that read the same bias, or the same keys, run together and share them in L2.
    batch = sorted(spec.batch + spec.seq_q[:outer], key=shared_along)
    return replace(spec, batch=tuple(batch), seq_q=spec.seq_q[outer:])


@dataclass(frozen=True)
class Trips:
    """Those from `plain` up to `masked` need no mask."""

    last_block: Value
    plain: Value
    masked: Value
    count: Value


class KeyBlocks:
    """For tiles of `rows` rows and blocks of `width` keys, which `split` blocks of threads share."""

    def __init__(self, block: Block, spec: Attention, rows: int, width: int, split: int = 1):
        self.block, self.spec, self.width, self.split = block, spec, width, split
        self.count = ceil_div(num_points(spec.seq_kv), width)
        self.score, self.scale = split_scale(spec)
        unscaled = replace(spec, score=self.score)
        self.visible = visible_blocks(unscaled, rows, width) if split == 1 else None
        self.spans = self.visible and block.table(self.visible.spans.ravel())

    @property
    def share(self) -> float:
        """Of all the pairs of a tile and a block, those that are visited."""
        return self.visible.spans[:, -1].mean() / self.count if self.visible else 1.0

    def trips(self, row: Expr, rank: Expr = ZERO) -> Trips:
        """Of the tile of rows with this number."""
        if self.spans:
            return Trips(*(self.block.look_up(self.spans, row * 4 + i) for i in range(4)))
        start, end = ((rank + i) * self.count // self.split for i in (0, 1))
        span = end - 1, ZERO + 1, end - start, end - start
        return Trips(*(self.block.b.index(n, i32) for n in span))

    def first_key(self, trips: Trips, trip: Value | int) -> Expr:
        """Only the first trip's block can be the ragged one, and the range of the result shows it."""
        first = isinstance(trip, int)
        if first and not self.visible and self.split == 1:
            return ZERO + (self.count - 1) * self.width
        return (
            self.block.b.bind_variable(trips.last_block - trip, self.count - (not first))
            * self.width
        )

    def loops(self, trips: Trips) -> Iterator[tuple[Value, Value, dict[Scalar, Value]]]:
        """The trips after the first, in runs, each with what is known of the mask's conditions."""
        b, one = self.block.b, self.block.b.constant(i32, 1)
        if not self.visible:
            if self.count > 1:
                yield one, trips.count, {}
            return
        _, plain, masked, count = self.visible.spans.T
        settled = {node: b.constant(i1, truth) for node, truth in self.visible.settled.items()}
        if (plain > 1).any():
            yield one, trips.plain, {}
        if (masked > plain).any():
            yield trips.plain, trips.masked, settled
        if (count > masked).any():
            yield trips.masked, trips.count, {}

    def without_overhang(self, scores: Value, key: Expr) -> Value:
        """Keys past the last get no weight."""
        if overhang := simplify_predicate([RangeCheck(key, num_points(self.spec.seq_kv))]):
            return self.block.b.test_predicate(overhang).select(
                scores, -math.inf if self.spec.softmax else 0
            )
        return scores
