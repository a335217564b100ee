"""This is flash attention with the structure of FlashAttention-2.

A block makes one tile. Each warp owns some of its queries, and all share each block of K and V:

    load Q and the first block of K and V
    for each block:
        barrier;  start to load the next block
        S = Q K^T;  P = softmax(S);  O = O * rescale + P V
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, delinearize
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar
from mixr.dtypes import f16
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.kv_blocks import KnownConditions, KvBlocks, arrange_attention_axes
from mixr.schedules.gpu.common.layout import EPILOGUE_N
from mixr.schedules.gpu.common.mma import RegisterOperand
from mixr.schedules.gpu.common.online_softmax import MAX_WEIGHT, OnlineSoftmax, SoftmaxStep
from mixr.schedules.gpu.common.order import renumber_for_chiplets
from mixr.schedules.gpu.multistage.attention_tiling import (
    MultistageAttentionTiling,
    list_tilings,
)
from mixr.schedules.gpu.multistage.costs import MultistageAttentionCosts, estimate_attention
from mixr.schedules.gpu.multistage.occupancy import ask_for_two_waves
from mixr.schedules.gpu.multistage.pipeline import MultistagePipeline, PendingLoad, list_plain_loads
from mixr.schedules.gpu.multistage.warp_mma import WarpMma
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

WEIGHT_GAIN = 2.0**15 / MAX_WEIGHT
"""Where f16 subnormals are flushed, weights are scaled up by this, so that small ones still count."""


def list_candidates(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the tilings by their estimates. Those whose queries stay on the chip come first."""
    costs = load_costs(MultistageAttentionCosts, gpu.name)
    fitting = (t for t in list_tilings(arrange_attention_axes(spec, 64), gpu) if t.fits)
    for tiling in sorted(fitting, key=lambda t: (t.streams_query, estimate_attention(t, costs))):
        estimate = CycleEstimate(
            costs,
            partial(estimate_attention, tiling),
            int(tiling.streams_query),
            blocks=hint(math.prod(tiling.grid)),
        )
        yield Candidate(tiling.knobs, partial(_build, tiling), estimate)


def _build(tiling: MultistageAttentionTiling) -> ScheduledKernel:
    kernel = _MultistageAttention(tiling)
    kernel.run()
    scheduled = kernel.kv_blocks.finish(tiling.qk_mma.unit)
    return ask_for_two_waves(scheduled, tiling.gpu, tiling.registers)


class _MultistageAttention:
    """This builds the kernel. K comes in V's pipeline, or in Q's if Q is streamed."""

    def __init__(self, tiling: MultistageAttentionTiling):
        self.tiling = t = tiling
        self.block = block = ThreadBlock(t.gpu, t.threads, math.prod(t.grid))
        if t.gpu.has_pdl:
            block.b.grid_dependency_wait()
        self.kv_blocks = KvBlocks(block, t.spec, t.block_m, t.block_n)
        self.q_pipeline = MultistagePipeline(block, *t.q_pipeline)
        self.v_pipeline = MultistagePipeline(block, *t.v_pipeline)
        warp = block.b.bind_variable(block.warp_id, t.warps)
        self.score_layout = replace(t.qk_mma.make_layout(block, t.key, warp), height=t.warp_m)
        self.output_layout = replace(t.pv_mma.make_layout(block, t.value, warp), height=t.warp_m)

        # A chiplet takes all the tiles of a head, which share its keys.
        run = hint(t.grid[1] * t.grid[2])
        tile = renumber_for_chiplets(block.b, block.block_id, block.blocks, t.gpu.chiplets, run)
        batch, m_tile, dv_tile = delinearize(tile, t.grid)
        m_tile = t.grid[1] - 1 - m_tile  # Under a causal mask the last take longest, so go first.
        self.point = Point().along(t.spec.batch, batch)
        self.m, self.dv = m_tile * t.block_m, dv_tile * t.block_dv
        self.rows = self.point.along(t.spec.seq_q, self.m + self.score_layout.row)
        self.kv_range = self.kv_blocks.find_range(self.point, m_tile)

        self.softmax = OnlineSoftmax(t.spec, self.score_layout, self.kv_blocks.scale)
        self.acc = IterArg(block.b.constant(t.spec.accumulator, 0, self.output_layout.axes))
        flushes = isinstance(t.pv_mma, WarpMma) and t.pv_mma.instruction.flushes
        self.gain = WEIGHT_GAIN if flushes and t.spec.softmax and t.pv_mma.inputs is f16 else 1
        self.q_fragments: list[Value] = []

    def run(self) -> None:
        if not self.tiling.streams_query:
            first_block = self._start_kv_load(ZERO, self.kv_blocks.find_first_key(self.kv_range, 0))
            self._load_query()
            first_block.finish()
        self._visit_block(0, {})
        for start, stop, known in self.kv_blocks.split_loop(self.kv_range):
            with self.block.b.for_range(start, stop, 1, [*self.softmax.state, self.acc]) as i:
                self._visit_block(i, known)
        self.v_pipeline.drain()
        self._write_output()

    def _load_query(self) -> None:
        t, layout = self.tiling, self.score_layout
        if t.q_in_registers:
            assert isinstance(t.qk_mma, WarpMma)
            self.q_fragments = t.qk_mma.compute_a_fragments(layout, t.query, self.point, self.m)
        else:
            self.q_pipeline.start_load(ZERO, self.point, [(self.m, ZERO)]).finish()
            if t.gpu.has_direct_loads:  # K and V may have none, and then no wait for them.
                self.q_pipeline.drain()

    def _start_kv_load(self, stage: Expr, first_key: Expr) -> PendingLoad:
        k_start, v_start = (first_key, ZERO), (self.dv, first_key)
        starts = [v_start] if self.tiling.streams_query else [k_start, v_start]
        return self.v_pipeline.start_load(stage, self.point, starts)

    def _visit_block(self, iteration: Value | int, known: KnownConditions) -> None:
        """Add one block of keys to the output. Only iteration 0 is a plain int."""
        t, b, kv_blocks = self.tiling, self.block.b, self.kv_blocks
        is_first = isinstance(iteration, int)
        first_key = kv_blocks.find_first_key(self.kv_range, iteration)
        stage = ZERO if isinstance(iteration, int) else b.bind_variable(iteration, kv_blocks.count)
        self.v_pipeline.wait(0)

        next_load = PendingLoad()
        if t.streams_query:
            self._start_kv_load(ZERO, first_key).finish()
            if t.gpu.has_direct_loads:  # Q and K may have none, and then no wait for them.
                self.v_pipeline.drain()
            starts = self.m, first_key
            qk = self.q_pipeline.run_main_loop(t.qk_mma, self.score_layout, self.point, starts)
        else:
            if (
                t.gpu.pins_order
            ):  # Loads finish in order, so a bias must not come behind the next block.
                for load in list_plain_loads(kv_blocks.score):
                    self.block.evaluator.evaluate(load, self._locate_scores(first_key))
            if kv_blocks.count != 1:  # The last iteration loads a block that nothing reads.
                next_key = kv_blocks.find_next_key(self.kv_range, iteration)
                next_load = self._start_kv_load(stage + 1, next_key)
            if t.gpu.pins_order:
                b.sched_barrier()
            qk = self._multiply_qk(stage)

        step = self._apply_softmax(qk, first_key, known, lazy=t.lazy_rescale and not is_first)
        weights = step.weights if self.gain == 1 else step.weights * self.gain
        p = RegisterOperand(self.score_layout, weights.to(t.pv_mma.inputs))
        if not is_first:
            step.rescale_accumulator(self.acc)
        v = self.v_pipeline.get_tiles(stage)[-1]
        self.acc.value = t.pv_mma.issue(self.output_layout, p, v, self.acc.value)
        next_load.finish()

    def _multiply_qk(self, stage: Expr) -> Value:
        mma, (k, _) = self.tiling.qk_mma, self.v_pipeline.get_tiles(stage)
        if self.q_fragments:
            assert isinstance(mma, WarpMma)
            return mma.multiply_fragments(self.score_layout, self.q_fragments, k)
        (q,) = self.q_pipeline.get_tiles(ZERO)
        return mma.issue(self.score_layout, q, k, None)

    def _locate_scores(self, first_key: Expr) -> Point:
        return self.rows.along(self.tiling.spec.seq_kv, first_key + self.score_layout.column)

    def _apply_softmax(
        self, qk: Value, first_key: Expr, known: KnownConditions, lazy: bool
    ) -> SoftmaxStep:
        spec, evaluator = self.tiling.spec, self.block.evaluator
        point = self._locate_scores(first_key)
        given = {spec.qk: repair_registers(evaluator, spec.terms, qk, point), **known}
        scores = self.kv_blocks.compute_scores(point, given)
        scores = scores.broadcast(self.score_layout.axes)
        scores = self.kv_blocks.mask_out_of_bounds(scores, first_key, self.score_layout.column)
        return self.softmax.update(scores, lazy) if spec.softmax else SoftmaxStep(scores)

    def _write_output(self) -> None:
        t, spec = self.tiling, self.tiling.spec
        given: dict[Scalar, Value] = {}
        if spec.softmax:
            given[spec.row_max], given[spec.row_sum] = self.softmax.finish()
        for start in range(0, t.block_dv, EPILOGUE_N):
            panel = self.output_layout.with_width(min(EPILOGUE_N, t.block_dv - start))
            value = self.output_layout.slice_columns(self.acc.value, start, panel.width)
            given[spec.acc] = value if self.gain == 1 else value * (1 / self.gain)
            point = self.rows.along(spec.head_dim_v, self.dv + start + panel.column)
            self.block.evaluator.store(spec.stores, point, given)
