"""A contraction on a GPU: a producer feeds a ring of stages, and consumers multiply them."""

import math

from mixr.algebra.forms import Contract
from mixr.algebra.index import ZERO, Expr, delinearize, volume
from mixr.schedules.builder import Cell, Value
from mixr.schedules.evaluate import Point, Scheduled
from mixr.schedules.gpu.contract_tiles import STAGING_SLOTS, choose
from mixr.schedules.gpu.epilogue import PART, Epilogue
from mixr.schedules.gpu.mma import Layout
from mixr.schedules.gpu.movers import Feed
from mixr.schedules.gpu.partials import joined
from mixr.schedules.gpu.team import Team
from mixr.targets import Gpu

BAND = 16
"""Tiles go down this many rows before the next column, so that a wave shares operands in L2."""


def contract(form: Contract, gpu: Gpu) -> Scheduled:
    tiling = choose(form, gpu)
    form, mma, lhs, rhs = tiling.form, tiling.mma, tiling.lhs, tiling.rhs
    gathers = lhs.gathered and rhs.width <= PART and form.accumulator.bytes == 4
    team = Team(gpu, tiling.consumers, math.prod(tiling.shape), tiling.split, gathers)
    feed = Feed(team, tiling.streamed, tiling.stages)
    resident = Feed(team, [rhs], tiling.steps) if tiling.resident else None
    epilogue = Epilogue(team, form, mma, rhs.width, STAGING_SLOTS)
    turns = [each.ring.turn for each in (feed, resident) if each]

    def locate(tile: Expr) -> tuple[Point, tuple[Expr, Expr]]:
        batches, rows, columns = tiling.shape
        band = max(n for n in range(1, BAND + 1) if rows % n == 0)
        batch, high, column, low = delinearize(tile, [batches, rows // band, columns, band])
        corner = (high * band + low) * lhs.width, column * rhs.width
        return Point().along(form.batch, batch), corner

    def fill(feed: Feed, point: Point, corner: tuple[Expr, ...]) -> None:
        taps = volume(lhs.taps)
        steps = tiling.steps // taps
        with team.b.loop(taps, turns) as tap, team.b.loop(steps, turns) as k:
            feed.fill(point.along(lhs.taps, tap), corner, (team.rank * steps + k) * lhs.step)

    def consume(layout: Layout, tile: Expr) -> None:
        total = Cell(mma.sum_over(layout, feed, tiling.steps, resident))

        def add(theirs: list[Value]) -> None:
            total.value += theirs[0]

        with joined(team, tiling.rows, [total], add):
            epilogue.write(layout, total.value, *locate(tile))

    with team.producing():
        if resident:
            fill(resident, Point(), (ZERO,))
        with team.each_tile() as tile:
            fill(feed, *locate(tile))
    with team.consuming():
        layout = mma.layout(team, rhs)
        if resident:
            resident.ring.take_all()
        with team.each_tile() as tile:
            consume(layout, tile)
        epilogue.drain()
    return team.scheduled
