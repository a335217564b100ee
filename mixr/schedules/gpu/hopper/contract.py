"""A contraction on a GPU: a producer feeds a ring of stages, and consumers multiply them.

Consumers either share each tile, or alternate. Then one's epilogue overlaps the other's products.
"""

import math
from collections.abc import Iterator
from functools import partial

from mixr.algebra.forms import Contract
from mixr.algebra.index import ZERO, Expr, delinearize, volume
from mixr.schedules.builder import Cell, Value
from mixr.schedules.evaluate import Point, Scheduled
from mixr.schedules.gpu.hopper.contract_space import tilings
from mixr.schedules.gpu.hopper.contract_tiles import Tiling
from mixr.schedules.gpu.hopper.epilogue import Epilogue
from mixr.schedules.gpu.hopper.movers import Feed
from mixr.schedules.gpu.hopper.partials import Partials
from mixr.schedules.gpu.hopper.products import slabs, sum_over
from mixr.schedules.gpu.hopper.residuals import Residuals
from mixr.schedules.gpu.hopper.team import Team
from mixr.schedules.gpu.hopper.work import Work
from mixr.schedules.gpu.layout import PART, Layout
from mixr.schedules.gpu.operands import Operand
from mixr.schedules.gpu.order import in_bands
from mixr.schedules.gpu.tiles import Corner
from mixr.schedules.space import Candidate
from mixr.targets import Gpu


def contract(form: Contract, gpu: Gpu) -> Iterator[Candidate]:
    return (Candidate(tiling.knobs, partial(_contract, tiling)) for tiling in tilings(form, gpu))


def _contract(tiling: Tiling) -> Scheduled:
    t, form, mma, lhs, rhs = tiling, tiling.form, tiling.mma, tiling.lhs, tiling.rhs
    gathers = lhs.gathered and t.slabs * rhs.width <= PART and form.accumulator.bytes == 4
    team = Team(t.gpu, t.consumers, math.prod(t.shape), t.split, gathers, t.paired, t.alternate)
    b, work, feed = team.b, Work(team), Feed(team, t.streamed, t.stages, t.absent)
    resident = Feed(team, [rhs], t.steps) if t.resident else None
    partials = Partials(team, form.accumulator, t.rows, rhs.width, t.piece)
    epilogue = Epilogue(team, form, mma, t.piece, t.slots)
    residuals = Residuals(work, form, mma, t.slabs, rhs.width, t.fetched) if t.fetched else None
    turns = [each.ring.turn for each in (feed, resident) if each]
    first_step = team.rank * t.steps_a_tap if t.split > 1 else ZERO

    def start(tile: Expr, operand: Operand) -> Expr:
        last = volume(operand.across) - operand.width
        if tile.bounds[1] * operand.width <= last or not t.steps_back(operand):
            return tile * operand.width
        unit = math.gcd(last, operand.width)
        inside = b.index(tile * (operand.width // unit)).at_most(last // unit)
        return b.variable(inside, last // unit + 1) * unit

    def locate(tile: Expr) -> Corner:
        batches, rows, columns = t.shape
        batch, within = delinearize(tile, [batches, rows * columns])
        if t.across:
            column, row = in_bands(b, within, columns, rows, t.band)
        else:
            row, column = in_bands(b, within, rows, columns, t.band)
        # Paired blocks share one operand's tile, and take neighbouring ones of the other.
        row, column = (
            at * 2 + team.rank if other.multicast else at
            for at, other in ((row, rhs), (column, lhs))
        )
        return Corner(Point().along(form.batch, batch), start(row, lhs), start(column, rhs))

    def fill(feed: Feed, point: Point, *starts: Expr) -> None:
        with b.loop(volume(lhs.taps), turns) as tap, b.loop(t.steps_a_tap, turns) as k:
            feed.fill(point.along(lhs.taps, tap), starts, (first_step + k) * lhs.step)

    def consume(layouts: list[Layout], tile: Expr) -> None:
        corner, (finished, left) = locate(tile), partials.finished(layouts[0])
        corner = corner._replace(column=corner.column + left)
        loaded = epilogue.load_early(finished, corner) if t.loads_early else {}
        if t.alternate:
            team.take_turn()
        started = team.pass_turn if t.alternate else lambda: None
        totals = list(map(Cell, sum_over(mma, layouts, feed, t.steps, resident, started)))
        if t.alternate:
            feed.ring.skip(t.steps)

        def add(theirs: Value) -> None:
            totals[0].value += theirs

        with partials.joined(layouts[0], totals[0], [], add):
            fetch = residuals and partial(residuals.taking, corner, locate, tile)
            results = [
                (layout, total.value) for layout, total in zip([finished, *layouts[1:]], totals)
            ]
            epilogue.write(results, corner, loaded=loaded, fetch=fetch)

    with team.producing():
        if resident:
            fill(resident, Point(), ZERO)
        with work.each_tile() as tile:
            fill(feed, *locate(tile))
    with team.consuming():
        layouts = slabs(team, mma.layout(team, rhs, team.warp), t.slabs)
        if t.absent:
            feed.clear_absent()
        if residuals:
            residuals.begin(layouts, locate)
        if resident:
            resident.ring.take_all()
        if t.alternate:
            team.give_first_turn()
            feed.ring.skip(t.steps, team.consumer)
        with work.each_tile() as tile:
            consume(layouts, tile)
        epilogue.drain()
    return team.scheduled(mma.unit)
