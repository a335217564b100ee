"""Hopper multiplies many rows by narrow weights as the transposed product, as Machete does.

Only wgmma's left operand may come from registers, so the weights are that. TMA brings their bytes and
the rows, through a pipeline each. A consumer decodes 64 terms of its 64 columns while the tensor
cores multiply the 64 before:

    for each step of k:                     # 128 bytes of each column
        start to load the next step's scales
        for each chunk of 64 terms:  decode it;  issue wgmma;  wait for the chunk before
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, delinearize, num_points, simplify_predicate
from mixr.algebra.kernel_spec import COMBINED_RUNS, Contract
from mixr.algebra.scalar import Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dtypes import f32, i32
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, sort_axes
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.gpu.common.layout import WARP_M, AccumulatorLayout
from mixr.schedules.gpu.common.lengths import count_tiles, count_typical
from mixr.schedules.gpu.common.mma import RegisterOperand
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.common.order import rasterize
from mixr.schedules.gpu.common.tiles import SharedTile, TileOrigin
from mixr.schedules.gpu.hopper.split_k import SplitKReduction, choose_slice_width, list_splits
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.narrow.decode import Decoder
from mixr.schedules.gpu.narrow.problem import NARROW, NarrowCosts, NarrowProduct
from mixr.schedules.gpu.tma.loaders import TileLoader
from mixr.schedules.gpu.tma.tile_scheduler import TileScheduler
from mixr.schedules.gpu.tma.warp_specialization import (
    MBARRIER_BYTES,
    WARPS_PER_GROUP,
    WGMMA_M,
    WarpSpecializedBlock,
)
from mixr.support.lazy_fields import cached_property
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

CHUNK = 64
"""This many terms are one panel of the rows' tile."""
BLOCK_MS = 256, 192, 128, 96, 64, 48, 32, 16
MAX_ROWS_OF_THREE = 128
"""Three consumers have the registers for a tile of so many rows."""
MAX_STAGE_BYTES = 32 << 10
MAX_STEPS_AHEAD = 6
RASTER_GROUP = 8
STORED_ROWS = 32
"""The epilogue takes so many rows at a time, which bounds its registers."""


@dataclass(frozen=True)
class _Tiling:
    product: NarrowProduct
    gpu: Gpu
    block_m: int
    consumers: int
    split_k: int = 1

    @property
    def block_n(self) -> int:
        return self.consumers * WGMMA_M

    @property
    def step_k(self) -> int:
        return SWIZZLE_BYTES * 8 // self.product.weights.encoding.bits

    @property
    def steps(self) -> int:
        """Each block of a cluster takes so many steps."""
        return ceil_div(self.product.k.extent, self.step_k * self.split_k)

    @cached_property
    def rows(self) -> TiledOperand:
        spec, fitting = self.product.spec, MAX_STAGE_BYTES // (2 * self.block_m)
        block_k = next(n for n in (256, 128, CHUNK) if n <= min(self.step_k, fitting))
        may_transpose = self.block_m % CHUNK == 0
        return TiledOperand(
            spec.lhs, spec.m, spec.k, self.block_m, block_k, may_transpose=may_transpose
        )

    @cached_property
    def levels(self) -> TiledOperand:
        weights = self.product.weights
        load = weights.get_bytes()
        return TiledOperand(load, (self.product.n,), (weights.byte,), self.block_n, SWIZZLE_BYTES)

    @cached_property
    def stages(self) -> tuple[int, int]:
        """The pipelines of the levels and of the rows have these stages, which reach about as far."""
        room, per_step = self.gpu.shared_bytes_per_block - MBARRIER_BYTES, self.stages_per_step
        step_bytes = self.levels.tile_bytes + per_step * self.rows.tile_bytes
        levels = max(2, min(MAX_STEPS_AHEAD, room // step_bytes))
        rows = (room - levels * self.levels.tile_bytes) // self.rows.tile_bytes
        return levels, min(rows, levels * per_step)

    @property
    def stages_per_step(self) -> int:
        return self.step_k // self.rows.block_k

    @property
    def grid(self) -> tuple[int, int, int]:
        spec = self.product.spec
        m_tiles = count_tiles(num_points(spec.m), self.block_m)
        return num_points(spec.batch), m_tiles, ceil_div(self.product.n.extent, self.block_n)

    def count_typical_tiles(self) -> int:
        batches, m_tiles, n_tiles = self.grid
        return hint(batches) * hint(m_tiles) * n_tiles

    def estimate_cycles(self, costs: NarrowCosts) -> float:
        gpu, blocks = self.gpu, self.count_typical_tiles() * self.split_k
        decoding = costs.wgmma_latency + self.consumers * (costs.wgmma_decode + self.block_m / 4)
        wgmma = max(
            self.consumers * self.block_m / 2, self.block_m / 2 + costs.wgmma_decode, decoding
        )
        tile = self.steps * self.step_k / 16 * wgmma + self.block_m * costs.wgmma_row
        memory = self.product.n.extent * self.product.weights.byte.extent
        memory /= costs.bandwidth_share * gpu.bytes_per_cycle
        fixed = costs.wgmma_start + (costs.wgmma_split if self.split_k > 1 else 0)
        return fixed + max(ceil_div(blocks, gpu.multiprocessors) * tile, memory)


def can_load_rows_by_tma(spec: Contract) -> bool:
    return TiledOperand(spec.lhs, spec.m, spec.k).tma_view is not None


def list_candidates(product: NarrowProduct, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the tilings whose operands TMA can load, with the best by estimate first."""
    rows, costs = count_typical(product.spec.m), load_costs(NarrowCosts, gpu.name)
    enough = min((n for n in BLOCK_MS if n >= rows), default=max(BLOCK_MS))
    found: list[tuple[float, Candidate]] = []
    for block_m, consumers in itertools.product(BLOCK_MS, (2, 1, 3)):
        if block_m > enough or (consumers == 3 and block_m > MAX_ROWS_OF_THREE):
            continue
        whole = _Tiling(product, gpu, block_m, consumers)
        if not whole.rows.tma_view or not whole.levels.tma_view:
            continue
        for split_k in list_splits(gpu, whole.count_typical_tiles(), whole.steps):
            t = _Tiling(product, gpu, block_m, consumers, split_k)
            knobs = {NARROW: 2, "block_m": block_m, "block_n": t.block_n, "split_k": split_k}
            estimate = CycleEstimate(costs, t.estimate_cycles)
            found.append((estimate.cycles, Candidate(knobs, partial(_build, t), estimate)))
    return (candidate for _, candidate in sorted(found, key=lambda pair: pair[0]))


def _build(tiling: _Tiling) -> ScheduledKernel:
    kernel = _Kernel(tiling)
    with kernel.block.producer_role():
        kernel.produce()
    with kernel.block.consumer_role():
        kernel.consume()
    return kernel.block.finish(kernel.mma.unit)


class _Kernel:
    """This builds both roles. An accumulator's rows are the result's columns."""

    def __init__(self, tiling: _Tiling):
        self.t = t = tiling
        self.spec, self.weights = t.product.spec, t.product.weights
        batches, m_tiles, n_tiles = t.grid
        self.block = block = WarpSpecializedBlock(
            t.gpu, t.consumers, batches * m_tiles * n_tiles, split=t.split_k
        )
        self.mma, self.scheduler = Wgmma(self.spec.lhs.type, f32), TileScheduler(block)
        self.levels = TileLoader(block, [t.levels], t.stages[0])
        self.rows = TileLoader(block, [t.rows], t.stages[1])
        warps = WARPS_PER_GROUP * t.consumers * t.split_k
        width = choose_slice_width(t.block_n, t.block_m, max(COMBINED_RUNS), warps)
        self.split_k = SplitKReduction(block, self.spec.transpose(), t.block_n, t.block_m, width)
        self.states = [self.levels.pipeline.state, self.rows.pipeline.state]
        self.first_step = block.cluster_rank * t.steps

    def _locate(self, tile: Expr) -> TileOrigin:
        batches, m_tiles, n_tiles = self.t.grid
        batch, in_batch = delinearize(tile, [batches, m_tiles * n_tiles])
        m_tile, n_tile = ZERO, in_batch
        if m_tiles != 1:
            m_tile, n_tile = rasterize(self.block.b, in_batch, m_tiles, n_tiles, RASTER_GROUP)
        point = Point().along(self.spec.batch, batch)
        return TileOrigin(point, m_tile * self.t.block_m, n_tile * self.t.block_n)

    def _locate_columns(self, layout: AccumulatorLayout) -> Expr:
        """Return the columns that a thread has as its two rows.

        They are adjacent, so that it stores them together, unless a store combines across lanes.
        """
        if any(store.combiner for store in self.spec.stores):
            return layout.row
        return layout.warp_row * WARP_M + self.block.lane // 4 * 2 + layout.row_axis.expr

    def produce(self) -> None:
        t = self.t
        with self.scheduler.each_tile() as tile:
            point, m, n = self._locate(tile)
            with self.block.b.loop(t.steps, self.states) as i:
                step = self.first_step + i
                self.levels.load(point, [n], step * SWIZZLE_BYTES)
                for k in range(0, t.step_k, t.rows.block_k):
                    self.rows.load(point, [m], step * t.step_k + k)

    def consume(self) -> None:
        layout = self.mma.make_layout(self.block, self.t.rows, self.block.warp)
        with self.scheduler.each_tile() as tile:
            origin = self._locate(tile)
            acc = IterArg(self._multiply(layout, origin))

            def add_partial(other: Value) -> None:
                acc.value += other

            own_layout, first_row = self.split_k.find_own_slice(layout)
            with self.split_k.reduce(layout, acc, [], add_partial):
                self._store(own_layout, acc.value, origin._replace(m=origin.m + first_row))

    def _multiply(self, layout: AccumulatorLayout, origin: TileOrigin) -> Value:
        t, block, b, weights = self.t, self.block, self.block.b, self.weights
        columns = origin.point.along([t.product.n], origin.n + self._locate_columns(layout))
        in_step = RegisterAxis("g", ceil_div(t.step_k, weights.group_size))
        loads = [x for x in scalar.find_loads(weights.tables.values()) if weights.group in x.vars]

        def locate_groups(step: Expr) -> Point:
            first = (self.first_step + step) * t.step_k // weights.group_size
            return columns.along([weights.group], first + in_step.expr)

        acc = IterArg(b.constant(f32, 0, layout.axes))
        ahead = [IterArg(block.evaluator.evaluate(x, locate_groups(ZERO))) for x in loads]
        fixed: dict[Scalar, Value] = {
            x: block.evaluator.evaluate(x, columns)
            for x in scalar.find_loads(weights.tables.values())
            if x not in loads
        }
        with b.loop(t.steps, [acc, *ahead, *self.states]) as step:
            given = fixed | {x: arg.value for x, arg in zip(loads, ahead)}
            tables = {
                name: block.evaluator.evaluate(x, locate_groups(step), given)
                for name, x in weights.tables.items()
            }
            for x, arg in zip(loads, ahead):
                arg.value = block.evaluator.evaluate(x, locate_groups(step + 1))
            acc.value = self._multiply_step(layout, step, tables, in_step, acc.value)
        return acc.value

    def _multiply_step(
        self,
        layout: AccumulatorLayout,
        step: Expr,
        tables: dict[str, Value],
        in_step: RegisterAxis,
        acc: Value,
    ) -> Value:
        """The registers of an unfinished product cannot cross a loop's end, so this waits for all."""
        t, block, fragments = self.t, self.block, layout.with_width(CHUNK)
        level_stage, row_stages = self.levels.pipeline.consumer_wait(), list[Expr]()
        (levels,) = self.levels.get_tiles(level_stage)
        for start in range(0, t.step_k, CHUNK):
            k = fragments.vector_axis.expr * 8 + start
            own = {x: y.take({in_step: k // self.weights.group_size}) for x, y in tables.items()}
            exists = RangeCheck((self.first_step + step) * t.step_k + k, t.product.k.extent)
            if "scale" in own and (inside := simplify_predicate([exists])):
                own["scale"] = block.b.test_predicate(inside).select(own["scale"], 0)
            decoded = self._decode(levels.tile, fragments, start, own)
            if (in_stage := start % t.rows.block_k) == 0:
                row_stages.append(self.rows.pipeline.consumer_wait())
            rows = _select_chunk(self.rows.get_tiles(row_stages[-1])[0], in_stage)
            acc = self.mma.issue(layout, RegisterOperand(fragments, decoded), rows, acc)
            if start > 0:
                self.mma.wait(block, 1)
                if in_stage == 0:
                    self.rows.pipeline.consumer_release(row_stages[-2])
        (acc,) = self.mma.wait(block, 0, acc)
        self.rows.pipeline.consumer_release(row_stages[-1])
        self.levels.pipeline.consumer_release(level_stage)  # Finished products have used its bytes.
        return acc

    def _decode(
        self, tile: SharedTile, layout: AccumulatorLayout, start: int, tables: dict[str, Value]
    ) -> Value:
        """Return a chunk's weights. Of each 8 terms, lane t of a quad has the terms 2t and 2t + 1."""
        b, bits, (eights, pair) = self.block.b, self.weights.encoding.bits, layout.column_axes
        decoder, own = Decoder(self.weights.encoding, pair), layout.lane_in_row
        vector, byte = RegisterAxis("y", CHUNK * bits // 128), RegisterAxis("z", 16)
        position = start * bits // 8 + vector.expr * byte.extent + byte.expr
        offset = tile.swizzle(b, self._locate_columns(layout), position)
        word = RegisterAxis("z", CHUNK * bits // 32)
        loaded = self.block.evaluator.memory.load(tile.memory, offset)
        words = b.reinterpret(loaded, i32, sort_axes([layout.row_axis, word]))
        if bits == 8:
            low, high = (words.take({word: eights.expr * 2 + i}) for i in (0, 1))
            selector, shifts = own * 0x202 + 0x100, (0, 0)
        else:
            low, shifts = words.take({word: eights.expr}), (0, 4 if decoder.reaches(4) else 0)
            high, selector = low if shifts[1] else low >> 4, own * 0x101 + 0x400
        return decoder.decode(b.permute_bytes(low, high, b.index(selector)), shifts, tables)

    def _store(self, layout: AccumulatorLayout, acc: Value, origin: TileOrigin) -> None:
        spec = self.spec
        columns = origin.point.along(spec.n, origin.n + self._locate_columns(layout))
        for start in range(0, layout.width, STORED_ROWS):
            part = layout.with_width(min(STORED_ROWS, layout.width - start))
            point = columns.along(spec.m, origin.m + start + part.column)
            given: dict[Scalar, Value] = {spec.acc: layout.slice_columns(acc, start, part.width)}
            combine = partial(part.reduce_segments, spec.transpose())
            self.block.evaluator.store(spec.stores, point, given, combine)


def _select_chunk(shared: SharedOperand, k: int) -> SharedOperand:
    """Return the part of a stage that has a chunk of terms from `k` on."""
    tile, operand = shared.tile, shared.operand
    start = tile.linearize(*shared.orient(ZERO, ZERO + k))
    return SharedOperand(
        operand.with_tile(operand.block_mn, CHUNK), SharedTile(tile.memory, start, tile.lines)
    )
