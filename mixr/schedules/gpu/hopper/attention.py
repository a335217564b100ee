"""This is flash attention for Hopper, with the structure of FlashAttention-3.

A tile is `block_m` queries. The producer loads Q once, and then streams blocks of K and V. Each
consumer owns 64 of the queries, and runs this loop:

    S = Q K[0]^T;  P = softmax(S)
    for each further block j:
        issue S = Q K[j]^T and O += P V[j - 1]
        wait for S;  P' = softmax(S)          # This overlaps the second product.
        wait for O;  O *= rescale;  P = P'
    O += P V[last]

Consumers take turns to issue their products (ping-pong), so one's softmax also overlaps another's
products. With too few tiles to fill the chip, the blocks of a cluster split the keys (split-KV).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, delinearize
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.masks import KvBlockRange
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.kv_blocks import KnownConditions, KvBlocks
from mixr.schedules.gpu.common.layout import WARP_M
from mixr.schedules.gpu.common.mma import RegisterOperand
from mixr.schedules.gpu.common.online_softmax import OnlineSoftmax, SoftmaxStep
from mixr.schedules.gpu.common.tiles import TileOrigin
from mixr.schedules.gpu.hopper.attention_space import rank_tilings
from mixr.schedules.gpu.hopper.attention_tiling import HopperAttentionTiling
from mixr.schedules.gpu.hopper.epilogue import TmaEpilogue
from mixr.schedules.gpu.hopper.main_loops import run_main_loop
from mixr.schedules.gpu.hopper.split_k import SplitKReduction
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.loaders import TileLoader
from mixr.schedules.gpu.tma.tile_scheduler import TileScheduler
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock
from mixr.targets import Gpu

MAX_ASSIGNED_TILES = 1 << 16
"""With more tiles than this, round-robin is even enough, and needs no table."""


def list_candidates(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    for tiling, estimate in rank_tilings(spec, gpu):
        yield Candidate(tiling.knobs, partial(_build, tiling), estimate)


def _build(tiling: HopperAttentionTiling) -> ScheduledKernel:
    kernel = _AttentionKernel(tiling)
    block, scheduler = kernel.block, kernel.scheduler
    with block.producer_role(), scheduler.each_tile() as tile:
        kernel.produce(*kernel.locate(tile))
    with block.consumer_role():
        if kernel.takes_turns:
            block.start_turns()
        with scheduler.each_tile() as tile:
            _AttentionConsumer(kernel, *kernel.locate(tile)).run()
        kernel.epilogue.drain()
    return kernel.kv_blocks.finish(tiling.qk_mma.unit)


class _AttentionKernel:
    """This holds what the producer and the consumers share, and builds the producer's code."""

    def __init__(self, tiling: HopperAttentionTiling):
        self.tiling = t = tiling
        block = WarpSpecializedBlock(t.gpu, t.consumers, math.prod(t.grid), split=t.split_kv)
        self.block, self.scheduler = block, TileScheduler(block)

        # Queries that are too deep to stay in shared memory come again with each block of keys.
        self.q_loader = None if t.streams_query else TileLoader(block, [t.query], t.query_stages)
        self.k_loader = TileLoader(
            block, [t.query, t.key] if t.streams_query else [t.key], t.stages
        )
        self.v_loader = TileLoader(block, [t.value], t.stages)
        self.bias_loader = TileLoader(block, t.biases, t.stages) if t.biases else None
        self.split_kv = SplitKReduction(block, t.spec, t.valid_rows, t.block_dv, t.epilogue_n)
        self.epilogue = TmaEpilogue(block, t.spec, t.pv_mma, t.epilogue_n, t.epilogue_stages)
        loaders = self.q_loader, self.k_loader, self.v_loader, self.bias_loader
        self.pipeline_states = [loader.pipeline.state for loader in loaders if loader]

        self.takes_turns = t.consumers > 1 and not t.streams_query and isinstance(t.qk_mma, Wgmma)
        self.kv_blocks = KvBlocks(block, t.spec, t.block_m, t.block_n, t.split_kv)
        visible = self.kv_blocks.visible
        if not self.scheduler.is_persistent:
            return
        if (lists := self.kv_blocks.lists) and lists.varies_by_tile:
            lists.sort_tiles()
            self.scheduler.snakes = True
        elif (
            self.kv_blocks.band
            or self.kv_blocks.edges
            or (visible and sizes.is_symbolic(block.tiles, t.d_steps))
        ):
            self.scheduler.snakes = True
        elif visible and block.tiles <= MAX_ASSIGNED_TILES:
            self._assign_longest_first(visible.ranges[:, -1].tolist())

    def _count_batches_per_group(self) -> int:
        """Cut the batch into equal groups whose K and V fit in L2, and return the size of those."""
        t = self.tiling
        batches, _, dv_tiles = t.grid
        bytes_per_block = t.d_steps * t.key.tile_bytes + dv_tiles * t.value.tile_bytes
        groups = ceil_div(batches * t.num_kv_blocks * bytes_per_block, t.gpu.cache_bytes // 3)
        return sizes.maximum((batches - 1) // sizes.maximum(groups, 1), 0) + 1

    def _assign_longest_first(self, kv_blocks_by_query_tile: list[int]) -> None:
        """Assign the longest tiles first, within each group of batches."""
        _, m_tiles, dv_tiles = self.tiling.grid
        tiles_per_group = self._count_batches_per_group() * m_tiles * dv_tiles

        def cost_of(tile: int) -> float:
            """A tile's prologue and epilogue take about as long as one more block."""
            return kv_blocks_by_query_tile[tile // dv_tiles % m_tiles] + 1.0

        tiles = sorted(range(self.block.tiles), key=lambda i: (i // tiles_per_group, -cost_of(i)))
        self.scheduler.assign_greedily([(tile, cost_of(tile)) for tile in tiles])

    def _sort_by_length(self, tile: Expr) -> tuple[Expr, ...]:
        """Return a tile's place in the grid, in an order that a snake deals evenly.

        Later queries see more keys, so the last group of batches starts with those, and the kernel
        ends on short tiles. The groups before it go up and down in turn. The cost then never jumps,
        and what a cluster gains in one round it loses in the next. Under a mask of data, the place
        among the queries is a rank, by the number of blocks to visit.
        """
        b, (batches, m_tiles, dv_tiles) = self.block.b, self.tiling.grid
        size, per_batch = self._count_batches_per_group(), m_tiles * dv_tiles
        last_group = (batches - 1) // size
        last_size = sizes.maximum(batches - last_group * size, 1)
        group = b.divide(b.index(tile, i32), size * per_batch)
        within, later_groups = b.index(tile, i32) - group * (size * per_batch), last_group - group
        is_last = later_groups.equals(0)
        rising = is_last.select(b.divide(within, last_size), b.divide(within, size))
        member = within - rising * is_last.select(b.constant(i32, last_size), size)
        batch = b.bind_variable(group * size + member, batches)
        in_order = (
            (later_groups & 1).equals(0).select(b.constant(i32, per_batch - 1) - rising, rising)
        )
        return batch, *delinearize(b.bind_variable(in_order, per_batch), [m_tiles, dv_tiles])

    def locate(self, tile: Expr) -> tuple[TileOrigin, KvBlockRange]:
        t = self.tiling
        is_sorted = self.scheduler.snakes
        batch, m_tile, dv_tile = (
            self._sort_by_length(tile) if is_sorted else delinearize(tile, t.grid)
        )
        point = Point().along(t.spec.batch, batch)
        if self.kv_blocks.lists:
            m_tile = self.kv_blocks.lists.find_tile(point, m_tile)
        kv_range = self.kv_blocks.find_range(point, m_tile, self.block.cluster_rank)
        return TileOrigin(point, m_tile * t.block_m, dv_tile * t.block_dv), kv_range

    def produce(self, origin: TileOrigin, kv_range: KvBlockRange) -> None:
        """Load one tile's operands in the order of their use, in which V lags K by one block."""
        t, b = self.tiling, self.block.b
        if self.q_loader:
            self.q_loader.load(origin.point, [origin.m], ZERO)
        self._load_keys(origin, self.kv_blocks.find_first_key(kv_range, 0))
        if t.num_kv_blocks != 1:
            with b.for_range(b.constant(i32, 1), kv_range.count, 1, self.pipeline_states) as i:
                previous_key = self.kv_blocks.find_previous_key(kv_range, i)
                self._load_keys(origin, self.kv_blocks.find_first_key(kv_range, i))
                self.v_loader.load(origin.point, [origin.n], previous_key)
        self.v_loader.load(origin.point, [origin.n], self.kv_blocks.find_final_key(kv_range))

    def _load_keys(self, origin: TileOrigin, first_key: Expr) -> None:
        """Load all that one block of scores needs."""
        t = self.tiling
        starts = [origin.m, first_key] if t.streams_query else [first_key]
        with self.block.b.loop(t.d_steps, self.pipeline_states) as step:
            self.k_loader.load(origin.point, starts, step * t.block_d)
        if self.bias_loader:
            self.bias_loader.load(origin.point, [origin.m] * len(t.biases), first_key)


class _AttentionConsumer:
    """This builds the consumers' code for one tile."""

    def __init__(self, kernel: _AttentionKernel, origin: TileOrigin, kv_range: KvBlockRange):
        self.kernel, self.origin, self.kv_range = kernel, origin, kv_range
        self.tiling = t = kernel.tiling
        self.block = block = kernel.block
        self.score_layout = t.qk_mma.make_layout(block, t.key, block.warp)
        self.output_layout = t.pv_mma.make_layout(block, t.value, block.warp)
        self.rows = origin.point.along(t.spec.seq_q, origin.m + self.score_layout.row)
        self.softmax = OnlineSoftmax(t.spec, self.score_layout, kernel.kv_blocks.scale)
        self.acc = IterArg(block.b.constant(t.spec.accumulator, 0, self.output_layout.axes))
        self.q_stage = kernel.q_loader.pipeline.consumer_wait() if kernel.q_loader else ZERO

    def run(self) -> None:
        kernel, block, acc = self.kernel, self.block, self.acc
        pv_mma, v_pipeline = self.tiling.pv_mma, kernel.v_loader.pipeline

        with self._turn():
            qk, k_stage = self._issue_qk()
        weights = IterArg(self._apply_softmax(qk, k_stage, 0, {}).weights.to(pv_mma.inputs))

        carried = [*kernel.pipeline_states, *self.softmax.state, acc, weights]
        for start, stop, known in kernel.kv_blocks.split_loop(self.kv_range):
            with block.b.for_range(start, stop, 1, carried) as i:
                with self._turn():
                    qk, k_stage = self._issue_qk()
                    v_stage = self._issue_pv(weights.value)
                step = self._apply_softmax(qk, k_stage, i, known)
                # The new weights pass through the wait: the old ones' registers are in use till then.
                acc.value, new_weights = pv_mma.wait(block, 0, acc.value, step.weights)
                v_pipeline.consumer_release(v_stage)
                weights.value = new_weights.to(pv_mma.inputs)
                step.rescale_accumulator(acc)

        v_stage = self._issue_pv(weights.value)
        (acc.value,) = pv_mma.wait(block, 0, acc.value)
        v_pipeline.consumer_release(v_stage)
        self._write_output()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.kernel.takes_turns:
            self.block.wait_for_turn()
        yield
        if self.kernel.takes_turns:
            self.block.pass_turn()

    def _issue_qk(self) -> tuple[Value, Expr]:
        """Issue Q K^T for the next block, and return it with the stage of K that it reads."""
        t, q_loader, k_loader = self.tiling, self.kernel.q_loader, self.kernel.k_loader
        if q_loader is None:  # This is a whole main loop, which also waits and releases its stages.
            (qk,) = run_main_loop(t.qk_mma, [self.score_layout], k_loader, t.d_steps)
            return qk, ZERO
        stage = k_loader.pipeline.consumer_wait()
        (q,), (k,) = q_loader.get_tiles(self.q_stage), k_loader.get_tiles(stage)
        return t.qk_mma.issue(self.score_layout, q, k, None), stage

    def _issue_pv(self, weights: Value) -> Expr:
        """Issue O += P V for the next block, and return the stage of V that it reads."""
        stage = self.kernel.v_loader.pipeline.consumer_wait()
        (v,) = self.kernel.v_loader.get_tiles(stage)
        p = RegisterOperand(self.score_layout, weights)
        self.acc.value = self.tiling.pv_mma.issue(self.output_layout, p, v, self.acc.value)
        return stage

    def _apply_softmax(
        self, qk: Value, k_stage: Expr, iteration: Value | int, known: KnownConditions
    ) -> SoftmaxStep:
        """Wait for Q K^T, and turn it into weights. Only iteration 0 is a plain int."""
        t, spec, block, kernel = self.tiling, self.tiling.spec, self.block, self.kernel
        is_first = isinstance(iteration, int)
        first_key = kernel.kv_blocks.find_first_key(self.kv_range, iteration)
        point = self.rows.along(spec.seq_kv, first_key + self.score_layout.column)
        # Loads that all queries share, such as a padding mask, start now and arrive during the wait.
        for load in scalar.find_loads([kernel.kv_blocks.score]):
            if load.vars <= {*spec.batch, *spec.seq_kv}:
                block.evaluator.evaluate(load, point)
        if kernel.q_loader:
            (qk,) = t.qk_mma.wait(block, 0 if is_first else 1, qk)  # P V may go on running.
            kernel.k_loader.pipeline.consumer_release(k_stage)
            is_last = (self.kv_range.count - 1).equals(iteration)
            kernel.q_loader.pipeline.consumer_release(self.q_stage, [is_last])

        qk = repair_registers(block.evaluator, spec.terms, qk, point)
        scores = self._compute_scores({spec.qk: qk, **known}, point)
        scores = scores.broadcast(self.score_layout.axes)
        scores = kernel.kv_blocks.mask_out_of_bounds(scores, first_key, self.score_layout.column)
        if not spec.softmax:
            return SoftmaxStep(scores)
        return self.softmax.update(scores, lazy=t.lazy_rescale and not is_first)

    def _compute_scores(self, given: dict[Scalar, Value], point: Point) -> Value:
        """Apply the scale, bias and mask. Biases that TMA has loaded are read from their stage."""
        block, loader, kv_blocks = self.block, self.kernel.bias_loader, self.kernel.kv_blocks
        if loader is None:
            return kv_blocks.compute_scores(point, given)
        stage, layout = loader.pipeline.consumer_wait(), self.score_layout
        for bias in loader.get_tiles(stage):
            given[bias.operand.value] = layout.load(bias.tile, layout.warp_row * WARP_M)
        scores = kv_blocks.compute_scores(point, given)
        block.fence_warp()
        loader.pipeline.consumer_release(stage)
        return scores

    def _write_output(self) -> None:
        spec, acc, split_kv = self.tiling.spec, self.acc, self.kernel.split_kv

        def merge(other_acc: Value, other_max: Value, other_sum: Value) -> None:
            ours, theirs = self.softmax.merge(other_max, other_sum) if spec.softmax else (1, 1)
            acc.value = acc.value.fma(ours, other_acc * theirs)

        with split_kv.reduce(self.output_layout, acc, self.softmax.state, merge):
            per_row: dict[Scalar, Value] = {}
            if spec.softmax:
                per_row[spec.row_max], per_row[spec.row_sum] = self.softmax.finish()
            layout, first_column = split_kv.find_own_slice(self.output_layout)
            origin = self.origin._replace(n=self.origin.n + first_column)
            self.kernel.epilogue.write([(layout, acc.value)], origin, per_row)
