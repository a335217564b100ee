"""This is the GEMM of chips without wgmma, and of some problems on Hopper. It
also runs convolutions as implicit GEMMs.

It has the structure of CUTLASS's multistage kernels. A block makes one tile, over which its warps
form a grid. The main loop is in `pipeline.py`, or for AMD's matrix instructions in `pinned_loop.py`.
The epilogue stores straight from registers, unless the result's rows are not aligned.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, delinearize
from mixr.algebra.kernel_spec import Contract
from mixr.schedules.builder import Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import repair_accumulators
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import EPILOGUE_N, WARP_M, AccumulatorLayout
from mixr.schedules.gpu.common.order import make_n_contiguous, rasterize, renumber_for_chiplets
from mixr.schedules.gpu.common.staged_stores import StagedStore, list_stageable_stores
from mixr.schedules.gpu.common.tiles import SharedTile, TileOrigin
from mixr.schedules.gpu.multistage import pinned_tiling
from mixr.schedules.gpu.multistage.costs import MultistageGemmCosts, PinnedGemmCosts, estimate_gemm
from mixr.schedules.gpu.multistage.gemm_tiling import (
    MultistageGemmTiling,
    list_tilings,
)
from mixr.schedules.gpu.multistage.occupancy import ask_for_two_waves
from mixr.schedules.gpu.multistage.pinned_loop import PinnedLoop
from mixr.schedules.gpu.multistage.pinned_tiling import PinnedGemmTiling
from mixr.schedules.gpu.multistage.pipeline import MultistagePipeline
from mixr.schedules.gpu.multistage.warp_mma import WarpMma
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

RASTER_GROUP = 8


def list_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the tilings of the pinned loop by their estimates, or of the plain one if none fits.

    Those of another depth come last, so a pin with no `block_k` gets the usual one if that fits.
    """
    tilings = partial(pinned_tiling.list_tilings, make_n_contiguous(spec), gpu)
    costs = load_costs(PinnedGemmCosts, gpu.name)
    if gpu.pins_order and (usual := _rank(tilings(is_usual_depth=True), costs)):
        yield from usual
        yield from _rank(tilings(is_usual_depth=False), costs, tier=1)
    else:
        yield from list_plain_candidates(spec, gpu)


def list_plain_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    costs = load_costs(MultistageGemmCosts, gpu.name)
    yield from _rank(list_tilings(make_n_contiguous(spec), gpu), costs)


def _rank(
    tilings: Iterable[MultistageGemmTiling], costs: MultistageGemmCosts, tier: int = 0
) -> list[Candidate]:
    return [
        Candidate(
            t.knobs,
            partial(_build, t),
            CycleEstimate(costs, partial(estimate_gemm, t), tier, blocks=hint(math.prod(t.grid))),
        )
        for t in sorted((t for t in tilings if t.fits), key=lambda t: estimate_gemm(t, costs))
    ]


def _build(t: MultistageGemmTiling) -> ScheduledKernel:
    spec, block = t.spec, ThreadBlock(t.gpu, t.threads, math.prod(t.grid))
    if t.gpu.has_pdl:
        block.b.grid_dependency_wait()
    warp = block.b.bind_variable(block.warp_id, t.warps)
    warp_row, warp_column = warp // t.warps_along_n, warp % t.warps_along_n
    layout = t.mma.make_layout(block, t.rhs.with_tile(t.warp_n, t.block_k), warp_row)
    layout = replace(layout, height=t.warp_m, first_column=warp_column * t.warp_n)

    batches, m_tiles, n_tiles = t.grid
    # A symbolic grid has runs that fill a chiplet once, since its size may be any.
    is_open, chiplets = sizes.is_symbolic(block.blocks), t.gpu.chiplets
    run = t.gpu.multiprocessors_per_chiplet if is_open else block.blocks // chiplets
    tile = renumber_for_chiplets(block.b, block.block_id, block.blocks, chiplets, run)
    batch, in_batch = delinearize(tile, [batches, m_tiles * n_tiles])
    group = min(hint(m_tiles), RASTER_GROUP)
    m_tile, n_tile = rasterize(block.b, in_batch, m_tiles, n_tiles, group)
    point, m, n = Point().along(spec.batch, batch), m_tile * t.block_m, n_tile * t.block_n

    pipeline = MultistagePipeline(block, (t.lhs, t.rhs), t.stages)
    if isinstance(t, PinnedGemmTiling):
        assert isinstance(t.mma, WarpMma)
        acc = PinnedLoop(pipeline, t.mma, layout, point, (m, n), t.phase_width, t.scales).run()
    else:
        acc = pipeline.run_main_loop(t.mma, layout, point, (m, n))

    rows = point.along(spec.m, m + layout.row)
    acc = repair_accumulators(block.evaluator, spec, acc, rows.along(spec.n, n + layout.column))
    staged = [
        x for x in list_stageable_stores(spec, t.warp_n) if x.vector_width < layout.vector_width
    ]
    direct = [store for store in spec.stores if store not in (x.store for x in staged)]
    if staged:  # The panels take the place of the stages, which other warps may still be reading.
        block.b.barrier(block.threads)
    width = EPILOGUE_N if staged else t.epilogue_width
    for start in range(0, t.warp_n, width):
        if isinstance(t, PinnedGemmTiling):  # LLVM would begin later panels too soon, and spill.
            block.b.sched_barrier()
        panel = layout.with_width(min(width, t.warp_n - start))
        value = layout.slice_columns(acc, start, panel.width)
        here = rows.along(spec.n, n + start + panel.column)
        combine = partial(panel.reduce_segments, spec)
        block.evaluator.store(direct, here, {spec.acc: value}, combine)
        for each in staged:
            result = block.evaluator.evaluate(each.store.value, here, {spec.acc: value})
            _store_staged(each, panel, result, TileOrigin(point, m, n + start), warp)
    return ask_for_two_waves(block.finish(t.mma.unit), t.gpu, t.registers)


def _store_staged(
    staged: StagedStore, layout: AccumulatorLayout, value: Value, origin: TileOrigin, warp: Expr
) -> None:
    """Store a warp's results through its own panel of shared memory, 16 rows at a time."""
    block, b = layout.block, layout.block.b
    count = (warp.bounds[1] + 1) * WARP_M * EPILOGUE_N
    b.scratch_bytes = max(b.scratch_bytes, count * value.dtype.bytes)
    tile = SharedTile(b.alias_scratch(value.dtype, count, 0), warp * WARP_M * EPILOGUE_N, WARP_M)
    part = replace(layout, height=WARP_M, warp_row=ZERO, first_column=ZERO)
    for i in range(layout.height // WARP_M):
        rows = value.broadcast(layout.axes).take(
            {layout.row_axis: part.row_axis.expr + i * part.row_axis.extent}
        )
        b.sync_warp()  # Other lanes may still be reading the rows before.
        block.evaluator.memory.store(rows, tile.memory, tile.swizzle(b, part.row, part.column))
        b.sync_warp()
        m = origin.m + layout.warp_row * layout.height + i * WARP_M
        corner = origin._replace(m=m, n=origin.n + layout.first_column)
        staged.write(block, tile, corner, layout.width)
