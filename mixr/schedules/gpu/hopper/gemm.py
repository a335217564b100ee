"""A contraction on a GPU: a producer feeds a ring of stages, and consumers multiply them.

Consumers either share each tile, or alternate. Then one's epilogue overlaps the other's products.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.kernel_spec import Contract
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.layout import PART, Layout
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.common.order import in_bands
from mixr.schedules.gpu.common.tiles import Corner
from mixr.schedules.gpu.hopper.epilogue import Epilogue
from mixr.schedules.gpu.hopper.gemm_space import tilings
from mixr.schedules.gpu.hopper.gemm_tiles import Tiling
from mixr.schedules.gpu.hopper.main_loops import slabs, sum_over, sum_over_patches
from mixr.schedules.gpu.hopper.patches import Patches
from mixr.schedules.gpu.hopper.residuals import Residuals
from mixr.schedules.gpu.hopper.split_k import Partials
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.loaders import Feed
from mixr.schedules.gpu.tma.tile_scheduler import Work
from mixr.schedules.gpu.tma.warp_specialization import Team
from mixr.targets import Gpu

REPAIR_REGISTERS = 56
"""What a consumer needs beside its sums while it repairs them."""


def contract(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    return (Candidate(tiling.knobs, partial(_contract, tiling)) for tiling in tilings(spec, gpu))


def _contract(tiling: Tiling) -> Scheduled:
    kernel = _Kernel(tiling)
    with kernel.team.producing():
        kernel.produce()
    with kernel.team.consuming():
        kernel.consume()
    return kernel.team.scheduled(tiling.mma.unit)


class _Kernel:
    def __init__(self, tiling: Tiling):
        self.tiling = t = tiling
        spec, mma, lhs, rhs = t.spec, t.mma, t.lhs, t.rhs
        gathers = lhs.gathered and t.slabs * rhs.width <= PART and spec.accumulator.bytes == 4
        tiles = math.prod(t.shape)
        self.team = team = Team(t.gpu, t.consumers, tiles, t.split, gathers, t.paired, t.alternate)
        self.work = Work(team)
        self.feed = Feed(team, t.streamed, t.stages, t.absent) if t.streamed else None
        self.resident = Feed(team, [rhs], t.steps) if t.resident else None
        self.patches = Patches(team, lhs, t.patch, t.patch_stages) if t.patch else None
        self.partials = Partials(team, spec.accumulator, t.rows, rhs.width, t.piece)
        self.epilogue = Epilogue(team, spec, mma, t.piece, t.slots)
        self.residuals = (
            Residuals(self.work, spec, mma, t.slabs, rhs.width, t.fetched) if t.fetched else None
        )
        self.turns = [each.ring.turn for each in (self.feed, self.resident, self.patches) if each]

    def _start(self, tile: Expr, operand: Operand) -> Expr:
        b, last = self.team.b, num_points(operand.across) - operand.width
        if tile.bounds[1] * operand.width <= last or not self.tiling.steps_back(operand):
            return tile * operand.width
        unit = math.gcd(last, operand.width)
        inside = b.index(tile * (operand.width // unit)).min(last // unit)
        return b.bind_variable(inside, last // unit + 1) * unit

    def _locate(self, tile: Expr) -> Corner:
        t, b = self.tiling, self.team.b
        batches, rows, columns = t.shape
        batch, within = delinearize(tile, [batches, rows * columns])
        if t.across:
            column, row = in_bands(b, within, columns, rows, t.band)
        else:
            row, column = in_bands(b, within, rows, columns, t.band)
        # Paired blocks share one operand's tile, and take neighbouring ones of the other.
        row, column = (
            at * 2 + self.team.rank if other.multicast else at
            for at, other in ((row, t.rhs), (column, t.lhs))
        )
        point = Point().along(t.spec.batch, batch)
        return Corner(point, self._start(row, t.lhs), self._start(column, t.rhs))

    def produce(self) -> None:
        if self.resident:
            self._fill(self.resident, Point(), [ZERO])
        with self.work.each_tile() as tile:
            point, row, column = self._locate(tile)
            if self.patches:
                self._fill(self.feed, point, [column], partial(self.patches.fill, row=row))
            else:
                self._fill(self.feed, point, [row, column])

    def _fill(
        self,
        feed: Feed | None,
        point: Point,
        starts: Sequence[Expr],
        fill_patch: Callable[..., None] | None = None,
    ) -> None:
        """A stage for each step of a tile. The taps that share a patch come one after another."""
        t, b = self.tiling, self.team.b
        inner = t.patch.taps if t.patch else ()
        outer = t.lhs.taps[: len(t.lhs.taps) - len(inner)]
        first = self.team.rank * t.steps_a_tap if t.split > 1 else ZERO
        with b.loop(num_points(outer), self.turns) as tap, b.loop(t.steps_a_tap, self.turns) as k:
            point, depth = point.along(outer, tap), (first + k) * t.lhs.step
            if fill_patch:
                fill_patch(point, depth=depth)
            if feed:
                with b.loop(num_points(inner), self.turns) as tap:
                    feed.fill(point.along(inner, tap), starts, depth)

    def consume(self) -> None:
        t, team = self.tiling, self.team
        layouts = slabs(team, t.mma.layout(team, t.rhs, team.warp), t.slabs)
        if self.residuals:
            self.residuals.begin(layouts, self._locate)
        if self.feed and t.absent:
            self.feed.clear_absent()
        if self.patches:
            self.patches.clear_padding()
        if self.resident:
            self.resident.ring.take_all()
        if t.alternate:
            team.give_first_turn()
            self._skip_tiles(team.consumer)
        with self.work.each_tile() as tile:
            self._compute(layouts, tile)
        self.epilogue.drain()

    def _skip_tiles(self, count: Expr | None = None) -> None:
        """Pass over the stages of another consumer's tile, or of so many."""
        if self.feed:
            self.feed.ring.skip(self.tiling.steps, count)
        if self.patches:
            self.patches.ring.skip(self.tiling.patch_steps, count)

    def _products(self, layouts: Sequence[Layout], corner: Corner) -> Sequence[Value]:
        t, team, feed = self.tiling, self.team, self.feed or self.resident
        assert feed
        if t.alternate:
            team.take_turn()
        started = team.pass_turn if t.alternate else lambda: None
        if self.patches:
            totals = sum_over_patches(
                t.mma, layouts, self.patches, corner, t.steps_a_tap, feed, t.resident, started
            )
        else:
            totals = sum_over(t.mma, layouts, feed, t.steps, self.resident, started)
        if t.alternate:
            self._skip_tiles()
        return totals

    def _compute(self, layouts: Sequence[Layout], tile: Expr) -> None:
        t = self.tiling
        corner, (finished, left) = self._locate(tile), self.partials.finished(layouts[0])
        corner = corner._replace(column=corner.column + left)
        loaded = self.epilogue.load_early(finished, corner) if t.loads_early else {}
        totals = list(map(IterArg, self._products(layouts, corner)))
        if t.spec.predicate and isinstance(t.mma, Wgmma) and not t.loads_early:
            # ptxas starts these loads during the last product, unless a repair's branch is between.
            spare = self.team.consumer_registers - t.slabs * t.rhs.width // 2 - REPAIR_REGISTERS
            loaded = self.epilogue.load_biases(finished, corner, spare)

        def add(theirs: Value) -> None:
            totals[0].value += theirs

        with self.partials.joined(layouts[0], totals[0], [], add):
            fetch = self.residuals and partial(self.residuals.taking, corner, self._locate, tile)
            results = [
                (layout, self._repair(layout, total.value, corner))
                for layout, total in zip([finished, *layouts[1:]], totals)
            ]
            self.epilogue.write(results, corner, loaded=loaded, fetch=fetch)

    def _repair(self, layout: Layout, total: Value, corner: Corner) -> Value:
        spec = self.tiling.spec
        point = corner.point.along(spec.m, corner.row + layout.row)
        point = point.along(spec.n, corner.column + layout.column)
        return repair_registers(self.team.evaluator, spec.terms, total, point)
