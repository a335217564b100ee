"""This is Hopper's GEMM, which also runs convolutions as implicit GEMMs.

It is persistent and warp-specialized, like CUTLASS's SM90 kernels:

    producer, for each tile:              consumers, for each tile:
        for each step of k:                   for each step of k:
            wait for an empty stage               wait for a full stage
            load A and B into it by TMA           issue wgmma;  release the stage before
                                              apply the epilogue, and store

Cooperative consumers each take some rows of every tile. Ping-pong consumers each take every other
tile whole, so that one's epilogue overlaps the other's main loop.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.kernel_spec import Contract
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import repair_accumulators
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.layout import EPILOGUE_N, AccumulatorLayout
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.order import rasterize
from mixr.schedules.gpu.common.tiles import TileOrigin
from mixr.schedules.gpu.hopper.epilogue import TmaEpilogue
from mixr.schedules.gpu.hopper.gemm_space import list_basic_tilings, rank_tilings
from mixr.schedules.gpu.hopper.gemm_tiling import HopperGemmTiling
from mixr.schedules.gpu.hopper.main_loops import (
    repeat_along_m,
    run_main_loop,
    run_patch_main_loop,
    run_promoting_main_loop,
)
from mixr.schedules.gpu.hopper.patches import PatchLoader
from mixr.schedules.gpu.hopper.read_backs import ReadBacks
from mixr.schedules.gpu.hopper.residuals import ResidualLoader
from mixr.schedules.gpu.hopper.split_k import SplitKReduction
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.loaders import TileLoader
from mixr.schedules.gpu.tma.tile_scheduler import TileScheduler
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock
from mixr.targets import Gpu

REPAIR_REGISTERS = 56
"""A consumer needs this many beside its accumulators while `repair_accumulators` runs."""


def list_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    for tiling, estimate in rank_tilings(spec, gpu):
        yield Candidate(tiling.knobs, partial(_build, tiling), estimate)


def list_basic_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    for tiling in list_basic_tilings(spec, gpu):
        yield Candidate(tiling.knobs, partial(_build, tiling))


def _build(tiling: HopperGemmTiling) -> ScheduledKernel:
    kernel = _GemmKernel(tiling)
    with kernel.block.producer_role():
        kernel.produce()
    with kernel.block.consumer_role():
        kernel.consume()
    return kernel.block.finish(tiling.mma.unit)


class _GemmKernel:
    """This builds both roles of the kernel.

    `loader` streams a tile of A and of B for each step. B may instead stay in shared memory, in
    `resident_rhs`, and a convolution's A may instead come from `patch_loader`.
    """

    def __init__(self, tiling: HopperGemmTiling):
        self.tiling = t = tiling
        # A gathering producer can have most of the registers only if the accumulators are small.
        has_small_acc = t.m_repeats * t.block_n <= EPILOGUE_N and t.spec.accumulator.bytes == 4
        self.block = block = WarpSpecializedBlock(
            t.gpu,
            t.consumers,
            math.prod(t.grid),
            split=t.split_k,
            is_paired=t.is_paired,
            ping_pong=t.ping_pong,
            producer_gathers=t.lhs.is_gathered and has_small_acc,
        )
        self.scheduler = TileScheduler(block)
        self.loader = TileLoader(block, t.streamed, t.stages, t.oob_rows) if t.streamed else None
        self.resident_rhs = TileLoader(block, [t.rhs], t.k_steps) if t.rhs_is_resident else None
        self.patch_loader = PatchLoader(block, t.lhs, t.patch, t.patch_stages) if t.patch else None
        self.split_k = SplitKReduction(block, t.spec, t.valid_rows, t.block_n, t.epilogue_n)
        sources = t.read_back_sources
        read_backs = ReadBacks(block, t.spec, sources, t.m_repeats) if sources else None
        self.epilogue = TmaEpilogue(
            block,
            t.spec,
            t.mma,
            t.epilogue_n,
            t.epilogue_stages,
            t.staged_stores,
            read_backs,
            not t.is_basic,
        )
        self.residuals = None
        if t.residual_stages:
            self.residuals = ResidualLoader(
                self.scheduler, self._locate, t.spec, t.mma, t.block_n, t.panel_n, t.residual_stages
            )
        loaders = self.loader, self.resident_rhs, self.patch_loader
        self.pipeline_states = [loader.pipeline.state for loader in loaders if loader]

    def _locate(self, tile: Expr) -> TileOrigin:
        """Return where the tile of this number starts."""
        t, b = self.tiling, self.block.b
        batches, m_tiles, n_tiles = t.grid
        if t.batch_is_innermost:
            in_batch, batch = delinearize(tile, [m_tiles * n_tiles, batches])
        else:
            batch, in_batch = delinearize(tile, [batches, m_tiles * n_tiles])
        if t.raster_n:
            n_tile, m_tile = rasterize(b, in_batch, n_tiles, m_tiles, t.raster_group)
        else:
            m_tile, n_tile = rasterize(b, in_batch, m_tiles, n_tiles, t.raster_group)
        # Paired blocks share one operand's tile, and take neighbouring tiles of the other.
        if t.rhs.multicast:
            m_tile = m_tile * 2 + self.block.cluster_rank
        if t.lhs.multicast:
            n_tile = n_tile * 2 + self.block.cluster_rank
        point = Point().along(t.spec.batch, batch)
        return TileOrigin(point, self._find_start(m_tile, t.lhs), self._find_start(n_tile, t.rhs))

    def _find_start(self, tile: Expr, operand: TiledOperand) -> Expr:
        """Return the m or n at which an operand's tile starts. The last may be shifted into bounds."""
        b, size, extent = self.block.b, operand.block_mn, num_points(operand.mn_axes)
        is_inside = sizes.is_at_most((tile.bounds[1] + 1) * size, extent)
        if is_inside or not self.tiling.shifts_last_tile(operand):
            return tile * size
        # Counting in this unit lets the index algebra see that every start is aligned.
        unit = math.gcd(sizes.find_multiple(extent), size)
        last_start = sizes.maximum((extent - size) // unit, 0)
        start = b.index(tile * (size // unit)).min(last_start)
        return b.bind_variable(start, last_start + 1) * unit

    # ---- The producer

    def produce(self) -> None:
        if self.resident_rhs:
            point = Point()
            if self.tiling.batch_is_innermost:
                point = self._locate(self.block.cluster_id).point
            self._load_all_steps(self.resident_rhs, point, [ZERO])
        with self.scheduler.each_tile() as tile:
            point, m, n = self._locate(tile)
            if self.patch_loader:
                self._load_all_steps(self.loader, point, [n], patch_m=m)
            else:
                self._load_all_steps(self.loader, point, [m, n])

    def _load_all_steps(
        self,
        loader: TileLoader | None,
        point: Point,
        mn_starts: Sequence[Expr],
        patch_m: Expr | None = None,
    ) -> None:
        """Fill a stage for each step of a tile, and with `patch_m` load that row's patches too.

        The taps that share a patch come one after another.
        """
        t, b, states = self.tiling, self.block.b, self.pipeline_states
        inner_taps = t.patch.taps if t.patch else ()
        outer_taps = t.lhs.taps[: len(t.lhs.taps) - len(inner_taps)]
        first_step = self.block.cluster_rank * t.steps_per_tap if t.split_k > 1 else ZERO
        with (
            b.loop(num_points(outer_taps), states) as outer_tap,
            b.loop(t.steps_per_tap, states) as step,
        ):
            point, k = point.along(outer_taps, outer_tap), (first_step + step) * t.block_k
            if self.patch_loader and patch_m is not None:
                self.patch_loader.load(point, patch_m, k)
            if loader:
                with b.loop(num_points(inner_taps), states) as inner_tap:
                    loader.load(point.along(inner_taps, inner_tap), mn_starts, k)

    # ---- The consumers

    def consume(self) -> None:
        t, block = self.tiling, self.block
        layouts = repeat_along_m(block, t.mma.make_layout(block, t.rhs, block.warp), t.m_repeats)
        if self.residuals:
            self.residuals.prefetch_first_tile(layouts)
        if self.loader and t.oob_rows != 0:
            self.loader.clear_oob_rows()
        if self.patch_loader:
            self.patch_loader.clear_padding()
        if self.resident_rhs:
            self.resident_rhs.pipeline.consumer_wait_all()
        if t.ping_pong:
            block.start_turns()
            self._skip_tiles(block.consumer)
        with self.scheduler.each_tile() as tile:
            self._compute_tile(layouts, tile)
        self.epilogue.drain()

    def _compute_tile(self, layouts: Sequence[AccumulatorLayout], tile: Expr) -> None:
        t = self.tiling
        origin = self._locate(tile)
        # Under split-K, each warp of the cluster writes only a slice of the tile.
        own_layout, first_column = self.split_k.find_own_slice(layouts[0])
        origin = origin._replace(n=origin.n + first_column)

        preloaded = self.epilogue.preload_all(own_layout, origin) if t.preloads_epilogue else {}
        accs = [IterArg(acc) for acc in self._multiply(layouts, origin)]
        if t.spec.predicate and isinstance(t.mma, Wgmma) and not t.preloads_epilogue:
            # ptxas starts these loads during the last product, unless a repair's branch is between.
            acc_registers = t.m_repeats * t.block_n // 2
            spare = self.block.consumer_registers - acc_registers - REPAIR_REGISTERS
            preloaded = self.epilogue.preload_biases(own_layout, origin, spare)

        def add_partial(other: Value) -> None:
            accs[0].value += other

        with self.split_k.reduce(layouts[0], accs[0], [], add_partial):
            results = [
                (layout, self._repair(layout, acc.value, origin))
                for layout, acc in zip([own_layout, *layouts[1:]], accs)
            ]
            read = partial(self.residuals.read_panel, tile, origin) if self.residuals else None
            self.epilogue.write(results, origin, preloaded=preloaded, read_residuals=read)

    def _multiply(
        self, layouts: Sequence[AccumulatorLayout], origin: TileOrigin
    ) -> Sequence[Value]:
        """Run one tile's main loop. A ping-pong consumer passes its turn once it has issued that."""
        t, block, loader = self.tiling, self.block, self.loader or self.resident_rhs
        assert loader
        if t.ping_pong:
            block.wait_for_turn()
        on_issued = block.pass_turn if t.ping_pong else lambda: None
        if self.patch_loader:
            accs = run_patch_main_loop(
                t.mma,
                layouts,
                self.patch_loader,
                origin,
                t.steps_per_tap,
                loader,
                t.rhs_is_resident,
                on_issued,
            )
        else:
            run = run_promoting_main_loop if t.promotes_sums else run_main_loop
            accs = run(t.mma, layouts, loader, t.k_steps, self.resident_rhs, on_issued)
        if t.ping_pong:
            self._skip_tiles()
        return accs

    def _skip_tiles(self, count: Expr | None = None) -> None:
        """Move past the stages of the other consumer's tile, or of `count` tiles."""
        if self.loader:
            self.loader.pipeline.skip(self.tiling.k_steps, count)
        if self.patch_loader:
            self.patch_loader.pipeline.skip(self.tiling.patches_per_tile, count)

    def _repair(self, layout: AccumulatorLayout, acc: Value, origin: TileOrigin) -> Value:
        """Sum again any element that a convolution's padding has made NaN."""
        spec = self.tiling.spec
        point = origin.point.along(spec.m, origin.m + layout.row)
        point = point.along(spec.n, origin.n + layout.column)
        return repair_accumulators(self.block.evaluator, spec, acc, point)
