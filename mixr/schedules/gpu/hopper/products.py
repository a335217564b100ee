"""The loop of a consumer over the stages of a ring."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mixr.algebra.index import ZERO
from mixr.dtypes import i32
from mixr.schedules.builder import Cell, Value
from mixr.schedules.gpu.hopper.movers import Feed
from mixr.schedules.gpu.hopper.team import WARPS, Team
from mixr.schedules.gpu.layout import Layout
from mixr.schedules.gpu.mma import Mma


def slabs(team: Team, layout: Layout, count: int) -> list[Layout]:
    """For a consumer that makes several products of 64 rows, one below the other."""
    first = ZERO if team.alternate else team.consumer * count
    return [replace(layout, warp=(first + i) * WARPS + team.warp % WARPS) for i in range(count)]


def sum_over(
    mma: Mma,
    layouts: Sequence[Layout],
    feed: Feed,
    steps: int,
    resident: Feed | None = None,
    started: Callable[[], None] = lambda: None,
) -> Sequence[Value]:
    """For each layout, the sum of the products of the next `steps` stages of two operands.

    The second may instead be `resident`, with a stage for each step. `started` is called when
    the last product has been started.
    """
    team, ring = feed.team, feed.ring
    b, axes = team.b, layouts[0].axes
    totals = [Cell(b.constant(mma.accumulator, 0, axes)) for _ in layouts]
    previous = Cell(b.constant(i32, 0))
    with b.loop(steps, [*totals, previous, ring.turn]) as step:
        stage = ring.take()
        lhs, rhs = feed.tiles(stage) + (resident.tiles(step) if resident else [])
        for layout, total in zip(layouts, totals):
            total.value = mma.start(layout, lhs, rhs, total.value if steps > 1 else None)
        if steps > 1:
            mma.wait(team, len(layouts))
            ring.release(b.variable(previous.value, feed.stages), [b.index(step) > 0])
        previous.value = b.index(stage)
    started()
    results = mma.wait(team, 0, *(total.value for total in totals))
    ring.release(b.variable(previous.value, feed.stages))
    return results
