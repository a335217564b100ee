"""These are the consumers' main loops, which multiply the stages of a pipeline as they fill.

wgmma is asynchronous, so each step issues its own products before it waits for those of the step
before. Only then does it release that step's stage.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr, num_points
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.tiles import TileOrigin
from mixr.schedules.gpu.hopper.patches import PatchLoader
from mixr.schedules.gpu.tma.loaders import TileLoader
from mixr.schedules.gpu.tma.warp_specialization import WARPS_PER_GROUP, WarpSpecializedBlock

MAX_UNROLLED_TAPS = 16


def repeat_along_m(
    block: WarpSpecializedBlock, layout: AccumulatorLayout, m_repeats: int
) -> list[AccumulatorLayout]:
    """Return the layouts of a consumer's accumulators, which are 64 rows each, one below another."""
    first = ZERO if block.ping_pong else block.consumer * m_repeats
    return [
        replace(layout, warp_row=(first + i) * WARPS_PER_GROUP + block.warp % WARPS_PER_GROUP)
        for i in range(m_repeats)
    ]


def run_main_loop(
    mma: Mma,
    layouts: Sequence[AccumulatorLayout],
    loader: TileLoader,
    steps: int,
    resident_rhs: TileLoader | None = None,
    on_issued: Callable[[], None] = lambda: None,
) -> Sequence[Value]:
    """Return for each layout the sum of A B over the loader's next `steps` stages.

    A stage has both operands, unless B is in `resident_rhs`, which has a stage for each step.
    `on_issued` is called once the last product has been issued.
    """
    block, b, pipeline = loader.block, loader.block.b, loader.pipeline
    accs = [IterArg(b.constant(mma.accumulator, 0, layout.axes)) for layout in layouts]
    previous_stage = IterArg(b.constant(i32, 0))
    with b.loop(steps, [*accs, previous_stage, pipeline.state]) as step:
        stage = pipeline.consumer_wait()
        if resident_rhs:
            (lhs,), (rhs,) = loader.get_tiles(stage), resident_rhs.get_tiles(step)
        else:
            lhs, rhs = loader.get_tiles(stage)
        for layout, acc in zip(layouts, accs):
            acc.value = mma.issue(layout, lhs, rhs, acc.value if steps > 1 else None)
        if steps > 1:
            mma.wait(block, len(layouts))  # Only this step's products may still run.
            finished = b.bind_variable(previous_stage.value, loader.stages)
            pipeline.consumer_release(finished, [b.index(step) > 0])
        previous_stage.value = b.index(stage)
    on_issued()
    results = mma.wait(block, 0, *(acc.value for acc in accs))
    pipeline.consumer_release(b.bind_variable(previous_stage.value, loader.stages))
    return results


def run_promoting_main_loop(
    mma: Mma,
    layouts: Sequence[AccumulatorLayout],
    loader: TileLoader,
    steps: int,
    resident_rhs: TileLoader | None = None,
    on_issued: Callable[[], None] = lambda: None,
) -> Sequence[Value]:
    """Do as `run_main_loop`, but begin each product from zero, and add it to the total in f32.

    A consumer waits for each product at once, so one set of registers holds them all in turn. The
    tensor cores run the other consumers' products while it adds.
    """
    block, b, pipeline = loader.block, loader.block.b, loader.pipeline
    accs = [IterArg(b.constant(mma.accumulator, 0, layout.axes)) for layout in layouts]
    with b.loop(steps, [*accs, pipeline.state]) as step:
        stage = pipeline.consumer_wait()
        lhs, rhs = loader.get_tiles(stage) + (resident_rhs.get_tiles(step) if resident_rhs else [])
        for layout, acc in zip(layouts, accs):
            (partial,) = mma.wait(block, 0, mma.issue(layout, lhs, rhs, None))
            if layout is layouts[-1]:
                pipeline.consumer_release(stage)
            acc.value += partial
    on_issued()
    return [acc.value for acc in accs]


def run_patch_main_loop(
    mma: Mma,
    layouts: Sequence[AccumulatorLayout],
    patch_loader: PatchLoader,
    origin: TileOrigin,
    steps_per_tap: int,
    filter_loader: TileLoader,
    filter_is_resident: bool,
    on_issued: Callable[[], None],
) -> Sequence[Value]:
    """Return the accumulators of a convolution's tile, whose A operand is read from patches.

    `filter_loader` has a stage for each step. `on_issued` is called once the tile's last stages have
    been waited for.
    """
    block, b = patch_loader.block, patch_loader.block.b
    patches, filters = patch_loader.pipeline, filter_loader.pipeline
    taps = num_points(patch_loader.patch.taps)
    # The registers of an unfinished product cannot cross a loop's end, so an iteration has many.
    unrolled = max(n for n in range(1, MAX_UNROLLED_TAPS + 1) if taps % n == 0)
    accs = [IterArg(b.constant(mma.accumulator, 0, layout.axes)) for layout in layouts]

    def multiply_taps(patch_stage: Expr, at: TileOrigin, first_tap: Expr, first_step: Expr) -> None:
        stages: list[Expr] = []
        for i in range(unrolled):
            windows = [patch_loader.read(x, patch_stage, at, first_tap + i) for x in layouts]
            stages.append(first_step + i if filter_is_resident else filters.consumer_wait())
            (weights,) = filter_loader.get_tiles(stages[-1])
            for layout, window, acc in zip(layouts, windows, accs):
                # Setting registers to zero while a product runs would make it be awaited.
                so_far = None if first_step + i == ZERO else acc.value
                acc.value = mma.issue(layout, window, weights, so_far)
            if i > 0:
                mma.wait(block, len(layouts))
                if not filter_is_resident:
                    filters.consumer_release(stages[-2])
        finished = mma.wait(block, 0, *(acc.value for acc in accs))
        for acc, value in zip(accs, finished):
            acc.value = value
        if not filter_is_resident:
            filters.consumer_release(stages[-1])

    carried = [*accs, patches.state, filters.state]
    count = num_points(patch_loader.outer_taps) * steps_per_tap
    with b.loop(count, carried) as patch:
        patch_stage = patches.consumer_wait()
        if filter_is_resident:
            with b.if_then(b.index(patch).equals(count - 1)):
                on_issued()
        point = origin.point.along(patch_loader.outer_taps, patch // steps_per_tap)
        with b.loop(taps // unrolled, carried) as group:
            tap = group * unrolled
            multiply_taps(patch_stage, origin._replace(point=point), tap, patch * taps + tap)
        block.fence_warp()
        patches.consumer_release(patch_stage)
    if not filter_is_resident:
        on_issued()
    return [acc.value for acc in accs]
