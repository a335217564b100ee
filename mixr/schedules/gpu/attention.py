"""Attention on a GPU: softmax(Q K^T) V for a block of rows, in one pass over the keys.

Blocks of keys go last to first. The ragged one then comes before the loop, which needs no mask.
Each trip starts the scores of one block together with the values of the block before, and
consumers take turns to do so: one's softmax then overlaps another's products.

Under a mask, a tile visits only the blocks that it can see, and applies the mask only in those
that it cuts. Tiles then differ in cost, so they are dealt out when the kernel is compiled.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.forms import Attention
from mixr.algebra.index import ZERO, Bound, Expr, delinearize, guards, volume
from mixr.algebra.scalar import Scalar
from mixr.dialects import simt
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Cell, Value, ceil_div
from mixr.schedules.evaluate import Point, Scheduled
from mixr.schedules.gpu.attention_tiles import Tiling, tilings
from mixr.schedules.gpu.epilogue import Epilogue
from mixr.schedules.gpu.masks import visible_blocks
from mixr.schedules.gpu.mma import WARP_ROWS, Layout, Wgmma
from mixr.schedules.gpu.movers import Feed
from mixr.schedules.gpu.online_softmax import OnlineSoftmax, split_scale
from mixr.schedules.gpu.partials import joined
from mixr.schedules.gpu.team import Team
from mixr.schedules.gpu.tiles import Corner
from mixr.schedules.space import Candidate
from mixr.targets import Gpu

MAX_DEALT = 1 << 16
"""With more tiles than this, taking them in turn is even enough."""


def attention(form: Attention, gpu: Gpu) -> Iterator[Candidate]:
    return (Candidate(t.knobs, partial(_attention, t, gpu)) for t in tilings(form, gpu))


def _attention(tiling: Tiling, gpu: Gpu) -> Scheduled:
    kernel = _Kernel(tiling, gpu)
    team = kernel.team
    with team.producing(), team.each_tile() as tile:
        kernel.produce(*kernel.locate(tile))
    with team.consuming():
        if kernel.ping_pong:
            team.give_first_turn()
        with team.each_tile() as tile:
            kernel.consume(*kernel.locate(tile))
        kernel.epilogue.drain()
    visited = kernel.visible.spans[:, -1].mean() if kernel.visible else tiling.key_blocks
    return team.scheduled(tiling.first.unit, visited / tiling.key_blocks)


@dataclass(frozen=True)
class _Trips:
    """A tile's way through the keys. Trips from `plain` up to `masked` need no mask."""

    last_block: Value
    plain: Value
    masked: Value
    count: Value


class _Kernel:
    def __init__(self, tiling: Tiling, gpu: Gpu):
        self.tiling, self.form = t, form = tiling, tiling.form
        self.team = team = Team(gpu, t.consumers, math.prod(t.shape), t.split)
        resident = t.depth_steps == 1
        self.queries = Feed(team, [t.query], t.query_stages) if resident else None
        self.keys = Feed(team, [t.key] if resident else [t.query, t.key], t.stages)
        self.values = Feed(team, [t.value], t.stages)
        self.biases = Feed(team, t.biases, t.stages) if t.biases else None
        self.epilogue = Epilogue(team, form, t.second, t.value.width, t.slots)
        feeds = self.queries, self.keys, self.values, self.biases
        self.turns = [feed.ring.turn for feed in feeds if feed]
        self.ping_pong = t.consumers > 1 and resident and isinstance(t.first, Wgmma)
        self.score, self.scale = split_scale(form)
        unscaled, sides = replace(form, score=self.score), (t.query.width, t.key.width)
        self.visible = visible_blocks(unscaled, *sides) if t.split == 1 else None
        self.spans = self.visible and team.table(self.visible.spans.ravel())
        if self.visible and team.clusters < team.work <= MAX_DEALT:
            self._deal(self.visible.spans[:, -1].tolist())

    def _deal(self, trips: list[int]) -> None:
        """The longest tiles first, within each group of batches whose keys and values fit in L2."""
        t, (batches, rows, columns) = self.tiling, self.tiling.shape
        streamed = t.key_blocks * (t.depth_steps * t.key.bytes + columns * t.value.bytes)
        groups = ceil_div(batches * streamed, self.team.gpu.cache_bytes // 3)
        group = ceil_div(batches, groups) * rows * columns
        costs = [(tile, trips[tile // columns % rows] + 1.0) for tile in range(self.team.work)]
        self.team.deal(sorted(costs, key=lambda pair: (pair[0] // group, -pair[1])))

    def locate(self, tile: Expr) -> tuple[Point, Expr, Expr, _Trips]:
        t, team = self.tiling, self.team
        batch, row, column = delinearize(tile, t.shape)
        if self.spans:
            span = (team.look_up(self.spans, row * 4 + i) for i in range(4))
        else:
            start, end = ((team.rank + i) * t.key_blocks // t.split for i in (0, 1))
            span = (team.b.index(n, i32) for n in (end - 1, ZERO + 1, end - start, end - start))
        point = Point().along(self.form.batch, batch)
        return point, row * t.query.width, column * t.value.width, _Trips(*span)

    def _first_key(self, trips: _Trips, trip: Value | int) -> Expr:
        """Only the first trip's block can be the ragged one, and the range of the result shows it."""
        t, first = self.tiling, isinstance(trip, int)
        if first and not self.visible and t.split == 1:
            return ZERO + (t.key_blocks - 1) * t.key.width
        return (
            self.team.b.variable(trips.last_block - trip, t.key_blocks - (not first)) * t.key.width
        )

    def produce(self, point: Point, row: Expr, column: Expr, trips: _Trips) -> None:
        t, b = self.tiling, self.team.b

        def fill_scores(first_key: Expr) -> None:
            with b.loop(t.depth_steps, self.turns) as k:
                self.keys.fill(
                    point, [first_key] if self.queries else [row, first_key], k * t.key.step
                )
            if self.biases:
                self.biases.fill(point, [row] * len(t.biases), first_key)

        if self.queries:
            self.queries.fill(point, [row], ZERO)
        fill_scores(self._first_key(trips, 0))
        if t.key_blocks > 1:
            with b.between(b.constant(i32, 1), trips.count, 1, self.turns) as trip:
                fill_scores(first_key := self._first_key(trips, trip))
                self.values.fill(point, [column], first_key + t.key.width)
        lowest = b.variable(trips.last_block + 1 - trips.count, t.key_blocks)
        self.values.fill(point, [column], lowest * t.key.width)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.ping_pong:
            self.team.take_turn()
        yield
        if self.ping_pong:
            self.team.pass_turn()

    def consume(self, point: Point, row: Expr, column: Expr, trips: _Trips) -> None:
        t, team, b, form = self.tiling, self.team, self.team.b, self.form
        by_key, by_column = t.first.layout(team, t.key), t.second.layout(team, t.value)
        rows = point.along(form.rows, row + by_key.row)
        softmax = OnlineSoftmax(form, by_key, self.scale)
        total = Cell(b.constant(form.accumulator, 0, by_column.axes))
        query_stage = self.queries.ring.take() if self.queries else ZERO

        def start_products() -> tuple[Value, Expr]:
            if not self.queries:
                return t.first.sum_over([by_key], self.keys, t.depth_steps)[0], ZERO
            stage = self.keys.ring.take()
            operands = self.queries.tiles(query_stage)[0], self.keys.tiles(stage)[0]
            return t.first.start(by_key, *operands, None), stage

        def start_values(weights: Value) -> Expr:
            stage = self.values.ring.take()
            (values,) = self.values.tiles(stage)
            total.value = t.second.start(by_column, (by_key, weights), values, total.value)
            return stage

        def weigh(
            products: Value, stage: Expr, trip: Value | int, settled: dict[Scalar, Value]
        ) -> tuple[Value, Value | None, Value | None]:
            key = self._first_key(trips, trip) + by_key.column
            here = rows.along(form.keys, key)
            for load in scalar.loads([self.score]):  # Started now, to arrive during the wait.
                if load.vars <= {*form.batch, *form.keys}:
                    team.evaluator.value(load, here)
            if self.queries:
                (products,) = t.first.wait(team, 0 if isinstance(trip, int) else 1, products)
                self.keys.ring.release(stage)
                self.queries.ring.release(query_stage, [(trips.count - 1).equals(trip)])
            scores = self._scores({form.product: products, **settled}, by_key, here).over(
                by_key.axes
            )
            if overhang := guards([Bound(key, volume(form.keys))]):
                scores = b.holds(overhang).choose(scores, -math.inf if form.softmax else 0)
            lazy = t.lazy and not isinstance(trip, int)
            return softmax.update(scores, lazy) if form.softmax else (scores, None, None)

        with self._turn():
            started = start_products()
        weights = Cell(weigh(*started, 0, {})[0].to(t.second.inputs))
        for start, stop, settled in self._loops(trips):
            with b.between(start, stop, 1, [*self.turns, *softmax.state, total, weights]) as trip:
                with self._turn():
                    started = start_products()
                    stage = start_values(weights.value)
                fresh, rescale, moved = weigh(*started, trip, settled)
                # The new weights pass through the wait: the old ones' registers are in use till then.
                total.value, fresh = t.second.wait(team, 0, total.value, fresh)
                self.values.ring.release(stage)
                weights.value = fresh.to(t.second.inputs)
                if rescale:
                    with b.when(moved, [total]) if moved else nullcontext():
                        total.value *= rescale
        stage = start_values(weights.value)
        (total.value,) = t.second.wait(team, 0, total.value)
        self.values.ring.release(stage)

        def merge(theirs: list[Value]) -> None:
            other, *state = theirs
            factors = softmax.merge(*state) if form.softmax else (1, 1)
            total.value = total.value.fma(factors[0], other * factors[1])

        with joined(team, t.rows, [total, *softmax.state], merge):
            given: dict[Scalar, Value] = {}
            if form.softmax:
                given[form.maximum], given[form.sum] = softmax.finish()
            self.epilogue.write([(by_column, total.value)], Corner(point, row, column), given)

    def _loops(self, trips: _Trips) -> Iterator[tuple[Value, Value, dict[Scalar, Value]]]:
        """The trips after the first, in runs, each with what is known of the mask's conditions."""
        b, one = self.team.b, self.team.b.constant(i32, 1)
        if not self.visible:
            if self.tiling.key_blocks > 1:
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

    def _scores(self, given: dict[Scalar, Value], layout: Layout, point: Point) -> Value:
        if not self.biases:
            return self.team.evaluator.value(self.score, point, given)
        stage = self.biases.ring.take()
        for staged in self.biases.tiles(stage):
            given[staged.operand.value] = layout.read(staged.tile, layout.warp * WARP_ROWS)
        scores = self.team.evaluator.value(self.score, point, given)
        # The copy engine may refill the stage only after these plain reads.
        self.team.b.effect(simt.ProxyFenceOp)
        self.team.b.effect(simt.SyncWarpOp)
        self.biases.ring.release(stage)
        return scores
