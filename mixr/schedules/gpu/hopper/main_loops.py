"""The loops of a consumer over the stages of its rings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr, num_points
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.gpu.common.layout import Layout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.tiles import Corner
from mixr.schedules.gpu.hopper.patches import Patches
from mixr.schedules.gpu.tma.loaders import Feed
from mixr.schedules.gpu.tma.warp_specialization import WARPS, Team

MAX_UNROLLED_TAPS = 16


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
    totals = [IterArg(b.constant(mma.accumulator, 0, axes)) for _ in layouts]
    previous = IterArg(b.constant(i32, 0))
    with b.loop(steps, [*totals, previous, ring.turn]) as step:
        stage = ring.take()
        lhs, rhs = feed.tiles(stage) + (resident.tiles(step) if resident else [])
        for layout, total in zip(layouts, totals):
            total.value = mma.start(layout, lhs, rhs, total.value if steps > 1 else None)
        if steps > 1:
            mma.wait(team, len(layouts))
            ring.release(b.bind_variable(previous.value, feed.stages), [b.index(step) > 0])
        previous.value = b.index(stage)
    started()
    results = mma.wait(team, 0, *(total.value for total in totals))
    ring.release(b.bind_variable(previous.value, feed.stages))
    return results


def sum_over_patches(
    mma: Mma,
    layouts: Sequence[Layout],
    patches: Patches,
    corner: Corner,
    depth_steps: int,
    filters: Feed,
    resident: bool,
    started: Callable[[], None],
) -> Sequence[Value]:
    """The same for a tile of a convolution, whose left operand is read from patches.

    `filters` has a stage for each step. `started` is called once the tile's last stages are taken.
    """
    team, b, taps = patches.team, patches.team.b, num_points(patches.patch.taps)
    # Registers of an unfinished product cannot cross a loop's end, so each trip has many.
    unrolled = max(n for n in range(1, MAX_UNROLLED_TAPS + 1) if taps % n == 0)
    totals = [IterArg(b.constant(mma.accumulator, 0, layout.axes)) for layout in layouts]
    state = [*totals, patches.ring.turn, filters.ring.turn]

    def multiply(stage: Expr, corner: Corner, first_tap: Expr, first_step: Expr) -> None:
        taken: list[Expr] = []
        for i in range(unrolled):
            windows = [patches.read(layout, stage, corner, first_tap + i) for layout in layouts]
            taken.append(first_step + i if resident else filters.ring.take())
            (weights,) = filters.tiles(taken[-1])
            for layout, window, sums in zip(layouts, windows, totals):
                # Setting registers to zero while a product runs would make it be awaited.
                so_far = None if first_step + i == ZERO else sums.value
                sums.value = mma.start(layout, window, weights, so_far)
            if i:
                mma.wait(team, len(layouts))
                if not resident:
                    filters.ring.release(taken[-2])
        for sums, value in zip(totals, mma.wait(team, 0, *(each.value for each in totals))):
            sums.value = value
        if not resident:
            filters.ring.release(taken[-1])

    count = num_points(patches.outer_taps) * depth_steps
    with b.loop(count, state) as number:
        stage = patches.ring.take()
        if resident:
            with b.if_then(b.index(number).equals(count - 1)):
                started()
        here = corner._replace(point=corner.point.along(patches.outer_taps, number // depth_steps))
        with b.loop(taps // unrolled, state) as trip:
            multiply(stage, here, trip * unrolled, number * taps + trip * unrolled)
        team.fence_warp()
        patches.ring.release(stage)
    if not resident:
        started()
    return [sums.value for sums in totals]
