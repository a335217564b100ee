"""A contraction on a GPU: a producer feeds a ring of stages, and consumers multiply them."""

import math
from dataclasses import dataclass, replace

from mixr.algebra.forms import Contract, step
from mixr.algebra.index import Expr, delinearize, volume
from mixr.algebra.scalar import Load
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.evaluate import Point, Scheduled
from mixr.schedules.gpu.epilogue import Epilogue
from mixr.schedules.gpu.mma import Fma, Mma, Wgmma, depth_step, matrix_input
from mixr.schedules.gpu.movers import Feed, Operand
from mixr.schedules.gpu.team import BARRIER_BYTES, ROWS, Team
from mixr.schedules.gpu.tiles import evenly_strided
from mixr.targets import Gpu

MAX_STAGES = 8
STAGING_SLOTS = 2
BAND = 16
"""Tiles go down this many rows before the next column, so that a wave shares operands in L2."""


@dataclass(frozen=True)
class Tiling:
    form: Contract
    lhs: Operand
    rhs: Operand

    @property
    def consumers(self) -> int:
        return self.lhs.width // ROWS

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tiles along the batch, the rows and the columns."""
        rows, columns = (ceil_div(volume(o.across), o.width) for o in (self.lhs, self.rhs))
        return volume(self.form.batch), rows, columns

    @property
    def steps(self) -> int:
        return ceil_div(volume(self.form.depth), self.lhs.step)

    def cycles(self, mma: Mma, gpu: Gpu) -> float:
        """An estimate for one multiprocessor: each step is bound by arithmetic or by its loads."""
        rows, columns = self.lhs.width, self.rhs.width
        if isinstance(mma, Wgmma):
            arithmetic = self.consumers * max(2 * columns, ROWS + columns)
        else:
            arithmetic = (rows + 32) * (columns + 32) * self.lhs.step / 128
        loads = sum(o.bytes / (56 if o.box else 16) for o in (self.lhs, self.rhs))
        tile = self.steps * max(arithmetic, loads) + 600 + 4 * columns
        return ceil_div(math.prod(self.shape), gpu.multiprocessors) * tile


def contract(form: Contract, gpu: Gpu) -> Scheduled:
    inputs = matrix_input(gpu, (form.lhs, form.rhs), form.accumulator)
    mma = Wgmma(inputs, form.accumulator) if inputs else Fma(form.accumulator)
    tiling = min(_tilings(_arranged(form), mma), key=lambda tiling: tiling.cycles(mma, gpu))
    form, lhs, rhs = tiling.form, tiling.lhs, tiling.rhs
    team = Team(gpu, tiling.consumers, math.prod(tiling.shape))

    staging = STAGING_SLOTS * Epilogue.bytes_a_slot(form, mma, rhs.width, tiling.consumers)
    room = (gpu.shared_bytes_per_block - staging - BARRIER_BYTES) // (lhs.bytes + rhs.bytes)
    feed = Feed(
        team, (lhs, rhs), min(room, MAX_STAGES, tiling.steps * ceil_div(team.work, team.blocks))
    )
    epilogue = Epilogue(team, form, mma, rhs.width, STAGING_SLOTS)
    ring = feed.ring

    def locate(tile: Expr) -> tuple[Point, tuple[Expr, Expr]]:
        batches, rows, columns = tiling.shape
        band = max(n for n in range(1, BAND + 1) if rows % n == 0)
        batch, high, column, low = delinearize(tile, [batches, rows // band, columns, band])
        return Point().along(form.batch, batch), (
            (high * band + low) * lhs.width,
            column * rhs.width,
        )

    with team.producing(), team.each_tile() as tile:
        point, corner = locate(tile)
        with team.b.loop(tiling.steps, [ring.turn]) as k:
            feed.fill(point, corner, k * lhs.step)
    with team.consuming():
        layout = mma.layout(team, rhs)
        with team.each_tile() as tile:
            epilogue.write(layout, mma.sum_over(layout, feed, tiling.steps), *locate(tile))
        epilogue.drain()
    return team.scheduled


def _arranged(form: Contract) -> Contract:
    """With the result's inner axis among the columns, and each side evenly strided if that is cheap."""
    if step(form.stores[0].offset, form.rows[-1]) == 1:
        form = form.transposed()
    for _ in range(2):
        loaded = [form.lhs.offset] if isinstance(form.lhs, Load) and not form.lhs.guards else []
        outer = evenly_strided(form.rows, [*loaded, form.stores[0].offset], 2 * ROWS)
        outer = outer or evenly_strided(form.rows, loaded, ROWS)
        form = replace(
            form, batch=form.batch + form.rows[:outer], rows=form.rows[outer:]
        ).transposed()
    return form


def _tilings(form: Contract, mma: Mma) -> list[Tiling]:
    lhs, rhs = (
        mma.operand(form.lhs, form.rows, form.depth),
        mma.operand(form.rhs, form.columns, form.depth),
    )
    depth, granule = depth_step(mma, volume(form.depth)), mma.granule_for(rhs)
    widest = 256 if isinstance(mma, Wgmma) else 512 // form.accumulator.bytes
    whole = round_up(volume(form.columns), granule)
    widths = {min(whole, n) for n in (256, 192, 128, 64, 32) if n <= widest}
    return [
        Tiling(form, lhs.tiled(consumers * ROWS, depth), rhs.tiled(width, depth))
        for consumers in (2, 1)
        for width in sorted(widths, reverse=True)
    ]
