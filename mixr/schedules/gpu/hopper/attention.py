"""Attention on a GPU: softmax(Q K^T) V for a block of rows, in one pass over the keys.

Each trip starts the scores of one block together with the values of the block before, and
consumers take turns to do so: one's softmax then overlaps another's products.

Under a mask tiles differ in cost, so they are dealt out when the kernel is compiled.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, delinearize
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.kv_blocks import KeyBlocks, Trips
from mixr.schedules.gpu.common.layout import WARP_ROWS, Layout
from mixr.schedules.gpu.common.online_softmax import OnlineSoftmax
from mixr.schedules.gpu.common.tiles import Corner
from mixr.schedules.gpu.hopper.attention_space import tilings
from mixr.schedules.gpu.hopper.attention_tiles import Tiling
from mixr.schedules.gpu.hopper.epilogue import Epilogue
from mixr.schedules.gpu.hopper.main_loops import sum_over
from mixr.schedules.gpu.hopper.split_k import Partials
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.loaders import Feed
from mixr.schedules.gpu.tma.tile_scheduler import Work
from mixr.schedules.gpu.tma.warp_specialization import Team
from mixr.targets import Gpu

MAX_DEALT = 1 << 16
"""With more tiles than this, taking them in turn is even enough."""


def attention(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    return (Candidate(t.knobs, partial(_attention, t, gpu)) for t in tilings(spec, gpu))


def _attention(tiling: Tiling, gpu: Gpu) -> Scheduled:
    kernel = _Kernel(tiling, gpu)
    team, work = kernel.team, kernel.work
    with team.producing(), work.each_tile() as tile:
        kernel.produce(*kernel.locate(tile))
    with team.consuming():
        if kernel.ping_pong:
            team.give_first_turn()
        with work.each_tile() as tile:
            kernel.consume(*kernel.locate(tile))
        kernel.epilogue.drain()
    return team.scheduled(tiling.first.unit, kernel.blocks.share)


class _Kernel:
    def __init__(self, tiling: Tiling, gpu: Gpu):
        self.tiling, self.spec = t, spec = tiling, tiling.spec
        self.team = team = Team(gpu, t.consumers, math.prod(t.shape), t.split)
        self.work, resident = Work(team), t.depth_steps == 1
        self.queries = Feed(team, [t.query], t.query_stages) if resident else None
        self.keys = Feed(team, [t.key] if resident else [t.query, t.key], t.stages)
        self.values = Feed(team, [t.value], t.stages)
        self.biases = Feed(team, t.biases, t.stages) if t.biases else None
        self.partials = Partials(team, spec.accumulator, t.rows, t.value.width, t.piece)
        self.epilogue = Epilogue(team, spec, t.second, t.piece, t.slots)
        feeds = self.queries, self.keys, self.values, self.biases
        self.turns = [feed.ring.turn for feed in feeds if feed]
        self.ping_pong = t.consumers > 1 and resident and isinstance(t.first, Wgmma)
        self.blocks = KeyBlocks(team, spec, t.query.width, t.key.width, t.split)
        if (visible := self.blocks.visible) and self.work.loops and team.tiles <= MAX_DEALT:
            self._deal(visible.spans[:, -1].tolist())

    def _deal(self, trips: list[int]) -> None:
        """The longest tiles first, within each group of batches whose keys and values fit in L2."""
        t, (batches, rows, columns) = self.tiling, self.tiling.shape
        streamed = t.key_blocks * (t.depth_steps * t.key.bytes + columns * t.value.bytes)
        groups = ceil_div(batches * streamed, self.team.gpu.cache_bytes // 3)
        group = ceil_div(batches, groups) * rows * columns
        costs = [(tile, trips[tile // columns % rows] + 1.0) for tile in range(self.team.tiles)]
        self.work.deal(sorted(costs, key=lambda pair: (pair[0] // group, -pair[1])))

    def locate(self, tile: Expr) -> tuple[Point, Expr, Expr, Trips]:
        t, team = self.tiling, self.team
        batch, row, column = delinearize(tile, t.shape)
        point, trips = Point().along(self.spec.batch, batch), self.blocks.trips(row, team.rank)
        return point, row * t.query.width, column * t.value.width, trips

    def produce(self, point: Point, row: Expr, column: Expr, trips: Trips) -> None:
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
        fill_scores(self.blocks.first_key(trips, 0))
        if t.key_blocks > 1:
            with b.for_range(b.constant(i32, 1), trips.count, 1, self.turns) as trip:
                fill_scores(first_key := self.blocks.first_key(trips, trip))
                self.values.fill(point, [column], first_key + t.key.width)
        lowest = b.bind_variable(trips.last_block + 1 - trips.count, t.key_blocks)
        self.values.fill(point, [column], lowest * t.key.width)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.ping_pong:
            self.team.take_turn()
        yield
        if self.ping_pong:
            self.team.pass_turn()

    def consume(self, point: Point, row: Expr, column: Expr, trips: Trips) -> None:
        t, team, b, spec = self.tiling, self.team, self.team.b, self.spec
        by_key, by_column = (
            t.first.layout(team, t.key, team.warp),
            t.second.layout(team, t.value, team.warp),
        )
        rows = point.along(spec.seq_q, row + by_key.row)
        softmax = OnlineSoftmax(spec, by_key, self.blocks.scale)
        total = IterArg(b.constant(spec.accumulator, 0, by_column.axes))
        query_stage = self.queries.ring.take() if self.queries else ZERO

        def start_products() -> tuple[Value, Expr]:
            if not self.queries:
                return sum_over(t.first, [by_key], self.keys, t.depth_steps)[0], ZERO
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
            key = self.blocks.first_key(trips, trip) + by_key.column
            here = rows.along(spec.seq_kv, key)
            # Started now, to arrive during the wait.
            for load in scalar.find_loads([self.blocks.score]):
                if load.vars <= {*spec.batch, *spec.seq_kv}:
                    team.evaluator.value(load, here)
            if self.queries:
                (products,) = t.first.wait(team, 0 if isinstance(trip, int) else 1, products)
                self.keys.ring.release(stage)
                self.queries.ring.release(query_stage, [(trips.count - 1).equals(trip)])
            products = repair_registers(team.evaluator, spec.terms, products, here)
            scores = self._scores({spec.qk: products, **settled}, by_key, here).broadcast(
                by_key.axes
            )
            scores = self.blocks.without_overhang(scores, key)
            lazy = t.lazy and not isinstance(trip, int)
            return softmax.update(scores, lazy) if spec.softmax else (scores, None, None)

        with self._turn():
            started = start_products()
        weights = IterArg(weigh(*started, 0, {})[0].to(t.second.inputs))
        for start, stop, settled in self.blocks.loops(trips):
            with b.for_range(start, stop, 1, [*self.turns, *softmax.state, total, weights]) as trip:
                with self._turn():
                    started = start_products()
                    stage = start_values(weights.value)
                fresh, rescale, moved = weigh(*started, trip, settled)
                # The new weights pass through the wait: the old ones' registers are in use till then.
                total.value, fresh = t.second.wait(team, 0, total.value, fresh)
                self.values.ring.release(stage)
                weights.value = fresh.to(t.second.inputs)
                if rescale:
                    with b.if_then(moved, [total]) if moved else nullcontext():
                        total.value *= rescale
        stage = start_values(weights.value)
        (total.value,) = t.second.wait(team, 0, total.value)
        self.values.ring.release(stage)

        def merge(other: Value, *state: Value) -> None:
            factors = softmax.merge(*state) if spec.softmax else (1, 1)
            total.value = total.value.fma(factors[0], other * factors[1])

        with self.partials.joined(by_column, total, softmax.state, merge):
            given: dict[Scalar, Value] = {}
            if spec.softmax:
                given[spec.row_max], given[spec.row_sum] = softmax.finish()
            finished, left = self.partials.finished(by_column)
            self.epilogue.write([(finished, total.value)], Corner(point, row, column + left), given)

    def _scores(self, given: dict[Scalar, Value], layout: Layout, point: Point) -> Value:
        if not self.biases:
            return self.team.evaluator.value(self.blocks.score, point, given)
        stage = self.biases.ring.take()
        for staged in self.biases.tiles(stage):
            given[staged.operand.value] = layout.read(staged.tile, layout.warp * WARP_ROWS)
        scores = self.team.evaluator.value(self.blocks.score, point, given)
        self.team.fence_warp()
        self.biases.ring.release(stage)
        return scores
