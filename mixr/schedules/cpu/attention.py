"""This is flash attention on a CPU: two GEMMs with an online softmax between them.

    parallel for each block_m queries, and each block of head_dim_v:
        pack Q
        for each block_n keys that the mask does not hide:
            pack K and V in panels
            for each strip of mr queries:
                S = Q K^T
                new_max = max(row_max, S);  rescale = exp(row_max - new_max);  row_max = new_max
                P = exp(S - row_max);  row_sum = row_sum * rescale + sum(P)
                O = O * rescale + P V
        run the stores, which divide O by row_sum

The blocks of K and V stay in L2. S and P exist for one strip at a time, so they never leave L1.
Without a softmax, P is S and nothing is rescaled.

With a symbolic head_dim, no scratch memory can hold all of Q. Both Q and K are then packed by blocks of
head_dim, and S is summed for all the task's queries before the loop over strips.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, delinearize, linearize, num_points, packed_strides
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar, cast
from mixr.algebra.sizes import is_symbolic
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import i32, i64
from mixr.schedules.builder import (
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    round_up,
)
from mixr.schedules.common import elementary, softmax
from mixr.schedules.common.bands import find_visible_band
from mixr.schedules.common.data_masks import DataMask, find_data_mask
from mixr.schedules.common.edges import find_edges
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.masks import choose_row, find_visible_blocks
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.traits import is_constant
from mixr.schedules.cpu.access import CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import (
    BlockGrid,
    BoxPosition,
    Span,
    choose_block_size,
    count_blocks,
    find_power_of_two_factor,
    has_symbolic_index,
    has_uniform_stride,
    measure_stride,
)
from mixr.schedules.cpu.even_blocks import EvenGrid, Grid, locate_box, split_number
from mixr.schedules.cpu.loops import (
    clamp_below,
    clamp_to_count,
    loop_in_steps,
    loop_over_box,
    loop_over_span,
)
from mixr.schedules.cpu.microkernel import (
    K_BLOCK_STEPS,
    K_UNROLL,
    MicroKernel,
    OperandReader,
    subtract_compensation,
)
from mixr.schedules.cpu.packing import PackedBox, PackedPanels, read_rhs_in_place
from mixr.schedules.cpu.repair import AccumulatorRows, repair_rows
from mixr.schedules.cpu.scratch import ScratchMatrix, ScratchVector
from mixr.targets import Cpu

MAX_BLOCK_DV = 512
"""A task computes at most so many columns of the result."""
SOFTMAX_VECTORS = 4
"""The softmax computes so many vectors of keys side by side, to hide the latency of exp."""


def build_attention(
    spec: Attention, cpu: Cpu, qk: MicroKernel, pv: MicroKernel, block_m: int, block_n: int
) -> ScheduledKernel:
    """Build the loop nest, with one micro-kernel for Q K^T and one for P V."""
    kernel = _CpuAttention(spec, CpuEvaluator(cpu), qk, pv, block_m, block_n)
    shape = [num_points(spec.batch), kernel.query_grid.count, kernel.dv_blocks]
    with kernel.b.parallel(math.prod(shape)) as task:
        kernel.compute_block(*split_number(kernel.b, task, shape))
    return ScheduledKernel(
        kernel.b, math.prod(shape), host_ops=kernel.host_ops, init_kernels=kernel.init_kernels
    )


class _NumberedSpan(NamedTuple):
    """This is a block along one side of K or V, with its number along that side."""

    span: Span
    number: Expr


class _CpuAttention:
    """This class emits one task. In its methods, `first_row` is where a strip starts in the task."""

    def __init__(
        self,
        spec: Attention,
        evaluator: CpuEvaluator,
        qk: MicroKernel,
        pv: MicroKernel,
        block_m: int,
        block_n: int,
    ):
        self.spec, self.evaluator, self.b, self.qk, self.pv = spec, evaluator, evaluator.b, qk, pv
        self.block_m, self.block_n = block_m, block_n
        self.block_dv = choose_block_size(num_points(spec.head_dim_v), MAX_BLOCK_DV, pv.nr)
        self.dv_blocks = count_blocks(num_points(spec.head_dim_v), self.block_dv)
        self.band = find_visible_band(spec, block_m, block_n)
        is_one_block = count_blocks(num_points(spec.seq_kv), block_n) == 1
        self.data_mask = None if is_one_block else find_data_mask(spec)
        self.edges = self.data_mask and find_edges(self.data_mask)
        self.query_grid: Grid = BlockGrid((spec.seq_q,), (block_m,))
        if is_symbolic(num_points(spec.seq_q)) and not (self.band or self.data_mask):
            other_tasks = num_points(spec.batch) * self.dv_blocks
            even = EvenGrid.fit([spec.seq_q], block_m, [qk.mr])
            self.query_grid = even.spread(evaluator.cpu.threads, other_tasks)
        self.streams_head = is_symbolic(num_points(spec.head_dim))
        self.host_ops: list[Operation] = []
        self.init_kernels: list[ScheduledKernel] = []

        dtype, lanes = spec.accumulator, count_lanes(evaluator.cpu, spec.accumulator)
        self.masked_score = -math.inf if spec.softmax else 0
        self.chunk_size = min(SOFTMAX_VECTORS * lanes, max(2, next_power_of_two(block_n)))
        """One iteration of the softmax takes so many keys."""
        self.lane = RegisterAxis("z", min(self.chunk_size, lanes))
        self.vector = RegisterAxis("y", self.chunk_size // self.lane.extent)
        self.key_in_chunk = self.vector.expr * self.lane.extent + self.lane.expr

        rows = block_m if self.streams_head else qk.mr
        self.products = ScratchMatrix(evaluator, spec.qk_type, rows, block_n + self.chunk_size)
        """This holds Q K^T for one strip, or for all of them if head_dim is symbolic."""
        self.weights = ScratchMatrix(evaluator, dtype, qk.mr, block_n + self.chunk_size)
        """This holds the strip's scores S, which P then replaces."""
        self.acc = ScratchMatrix(evaluator, dtype, block_m, self.block_dv)
        self.row_max = ScratchVector(evaluator, dtype, block_m)
        self.row_sum = ScratchVector(evaluator, dtype, block_m)
        self.rescale = ScratchVector(evaluator, dtype, qk.mr)

    def compute_block(self, batch: Expr, m_block: Expr, dv_block: Expr) -> None:
        """Compute and store one block of the result. This is the nest in the module's docstring."""
        b, spec, qk, pv = self.b, self.spec, self.qk, self.pv
        point = Point().along(spec.batch, batch)
        (queries,) = locate_box(b, self.query_grid, m_block)
        dv = _NumberedSpan(Span(spec.head_dim_v, self.block_dv, dv_block * self.block_dv), dv_block)
        head = Span(spec.head_dim, round_up(num_points(spec.head_dim), qk.instruction.k_pack))
        q = None if self.streams_head else self._pack_queries(point, queries, head)
        self._initialize_rows(queries, dv.span)

        with (
            self._loop_over_key_blocks(point, m_block) as key_block,
            self._skip_if_hidden(point, m_block, key_block) as is_full,
        ):
            keys = Span(spec.seq_kv, self.block_n, key_block * self.block_n)
            numbered_keys = _NumberedSpan(keys, key_block)
            k = None
            if q is None:
                self._multiply_qk_by_blocks(batch, queries, numbered_keys)
            else:
                k = self._prepare_rhs(spec.key, qk, batch, _NumberedSpan(head, ZERO), numbered_keys)
            v = self._prepare_rhs(spec.value, pv, batch, numbered_keys, dv)
            with loop_over_span(b, queries, qk.mr) as strip:
                first_row = strip * qk.mr
                rows = qk.mr
                if queries.is_symbolic:
                    rows = (b.index(first_row * -1) + queries.count_in_bounds(b)).min(qk.mr)
                if q and k:
                    self._multiply_qk(q, k, first_row, head, keys)
                self._repair_products(point, queries, first_row, keys)
                self._compute_weights(point, queries, first_row, rows, keys, is_full)
                self._multiply_pv(v, first_row, rows, keys, dv.span)
        self._store(point, queries, dv.span)

    def _pack_queries(self, point: Point, queries: Span, head: Span) -> PackedBox:
        b, instruction = self.b, self.qk.instruction
        box = [queries.round_count(b, self.qk.mr), head.round_count(b, instruction.k_pack)]
        return PackedBox.pack(self.evaluator, instruction.convert_lhs(self.spec.query), point, box)

    def _initialize_rows(self, queries: Span, dv: Span) -> None:
        b, dtype = self.b, self.spec.accumulator
        rows, columns = (x.round_count(b, 1).count or x.size for x in (queries, dv))
        with loop_in_steps(b, rows, self.block_m) as row:
            self.row_max.store(row, b.constant(dtype, self.masked_score))
            self.row_sum.store(row, b.constant(dtype, 0))
            with loop_in_steps(b, columns, self.block_dv, self.pv.nr) as panel:
                for column in self.pv.list_columns(panel):
                    self.acc.store(row, column, b.constant(dtype, 0))

    @contextmanager
    def _loop_over_key_blocks(self, batch: Point, m_block: Expr) -> Iterator[Expr]:
        """Loop over the blocks of keys that no mask hides from a block of queries."""
        b, count = self.b, count_blocks(num_points(self.spec.seq_kv), self.block_n)
        if self.edges:
            span = self.edges.compute_span(
                self.evaluator, batch, m_block, self.block_m, self.block_n
            )
            with b.for_range(span.start.to(i64), span.stop.to(i64)) as key_block:
                yield b.bind_variable(key_block, count)
            return
        if self.band and count != 1:
            blocks = self.band.compute_range(self.evaluator, batch, m_block)
            stop = blocks.last_block.to(i64) + 1
            with b.for_range(stop - blocks.count.to(i64), stop) as key_block:
                yield b.bind_variable(key_block, count)
            return
        visible = find_visible_blocks(self.spec, self.block_m, self.block_n)
        if visible is None:
            with b.loop(count) as key_block:
                yield key_block
            return
        last_blocks, _, _, counts = visible.list_rows(count).T
        bounds = np.stack([last_blocks + 1 - counts, last_blocks + 1], axis=1)
        table = host.ConstantOp.of(bounds.astype(np.int64), i64)
        self.host_ops.append(table)
        row = choose_row(self.evaluator, visible, batch, m_block)
        start = self.evaluator.memory.load(b.argument(table.result), row * 2)
        stop = self.evaluator.memory.load(b.argument(table.result), row * 2 + 1)
        with b.for_range(start, stop) as key_block:
            yield b.bind_variable(key_block, count)

    @contextmanager
    def _skip_if_hidden(
        self, batch: Point, m_block: Expr, key_block: Expr
    ) -> Iterator[Value | None]:
        """Run the body unless a mask of data hides the block. Yield whether that shows all of it."""
        if self.data_mask is None:
            yield None
            return
        may_show, may_hide = self._sample_mask(self.data_mask, batch, m_block, key_block)
        with self.b.if_then(may_show):
            yield may_hide ^ 1

    def _sample_mask(
        self, mask: DataMask, batch: Point, m_block: Expr, key_block: Expr
    ) -> list[Value]:
        """Test whether a mask may show any key of a block, and whether it may hide any."""
        b, samples = self.b, mask.sample_blocks(self.block_m, self.block_n)
        point = batch.along([samples.tile], m_block).along([samples.block], key_block)
        rows = samples.row.extent
        if rows > 1:
            left = b.index(m_block * -self.block_m) + mask.query.extent
            step = math.gcd(self.block_m, mask.cell[0])
            rows = b.apply("arith.divui", left + (step - 1), step).min(rows)
        columns = samples.column.extent
        lane = RegisterAxis("z", math.gcd(columns, count_lanes(self.evaluator.cpu, i32)))
        found = [IterArg(b.constant(i32, 0, [lane])) for _ in range(2)]
        with (
            loop_in_steps(b, rows, samples.row.extent, 1, found) as row,
            b.loop(columns // lane.extent, found) as run,
        ):
            here = point.along([samples.row], row)
            here = here.along([samples.column], run * lane.extent + lane.expr)
            for total, test in zip(found, (samples.may_show, samples.may_hide)):
                total.value |= self.evaluator.evaluate(test, here).to(i32)
        return [total.value.reduce("arith.ori", [lane]) > 0 for total in found]

    def _prepare_rhs(
        self,
        operand: Scalar,
        microkernel: MicroKernel,
        batch: Expr,
        k: _NumberedSpan,
        n: _NumberedSpan,
    ) -> OperandReader:
        """Return a reader of a block of K or of V, as the B of a GEMM with these sides."""
        operand = cast(operand, microkernel.instruction.operand_type)
        packed_axes = k.span.group + n.span.group
        if not operand.vars.isdisjoint(self.spec.batch):
            packed_axes += self.spec.batch
        is_static = not is_symbolic(num_points(packed_axes)) and not has_symbolic_index(operand)
        if is_constant(operand) and is_static:
            return self._prepack(operand, microkernel, batch, k, n).load
        point = Point().along(self.spec.batch, batch)
        is_used_once = min(self.block_m, hint(num_points(self.spec.seq_q))) <= microkernel.mr
        if is_used_once and measure_stride(operand, n.span.group) == 1:
            return read_rhs_in_place(self.evaluator, operand, point, [k.span], n.span)
        scratch = self.b.allocate_scratch(operand.type, k.span.size * n.span.size)
        k_pack = microkernel.instruction.k_pack
        panels = PackedPanels(self.evaluator, scratch, ZERO, [k.span], microkernel.nr, k_pack)
        panels.pack(operand, point, n.span.round_count(self.b, microkernel.nr))
        return panels.load

    def _prepack(
        self,
        operand: Scalar,
        microkernel: MicroKernel,
        batch: Expr,
        k: _NumberedSpan,
        n: _NumberedSpan,
    ) -> PackedPanels:
        """Add a kernel that packs all of a constant K or V once, and return the block to read now."""
        batch_axes, block_size = self.spec.batch, k.span.size * n.span.size
        batches = 1 if operand.vars.isdisjoint(batch_axes) else num_points(batch_axes)
        shape = [
            batches,
            ceil_div(k.span.extent, k.span.size),
            ceil_div(n.span.extent, n.span.size),
        ]
        type = buffer_type(operand.type, math.prod(shape) * block_size)
        weights = host.AllocOp(type, constant=True)
        self.host_ops.append(weights)

        def lay_out_panels(evaluator: CpuEvaluator, block: Expr, k_span: Span) -> PackedPanels:
            buffer, k_pack = evaluator.b.argument(weights.result), microkernel.instruction.k_pack
            start = block * block_size
            return PackedPanels(evaluator, buffer, start, [k_span], microkernel.nr, k_pack)

        packer = CpuEvaluator(self.evaluator.cpu)
        with packer.b.parallel(math.prod(shape)) as block:
            packed_batch, k_block, n_block = delinearize(block, shape)
            k_span = replace(k.span, start=k_block * k.span.size)
            n_span = replace(n.span, start=n_block * n.span.size)
            point = Point().along(batch_axes, packed_batch)
            lay_out_panels(packer, block, k_span).pack(operand, point, n_span)
        self.init_kernels.append(ScheduledKernel(packer.b, math.prod(shape)))

        block = linearize([batch % batches, k.number, n.number], packed_strides(shape))
        return lay_out_panels(self.evaluator, block, k.span)

    def _multiply_qk(
        self, q: PackedBox, k: OperandReader, first_row: Expr, head: Span, keys: Span
    ) -> None:
        """Compute Q K^T for one strip. A long head_dim is summed in blocks, for accuracy."""
        b, qk, k_pack = self.b, self.qk, self.qk.instruction.k_pack
        block_d = choose_block_size(head.size, K_BLOCK_STEPS[0] * k_pack, K_UNROLL * k_pack)
        with (
            b.loop(ceil_div(head.size, block_d)) as d_block,
            loop_over_span(b, keys, qk.nr) as panel,
        ):
            span = replace(head, size=min(block_d, head.size), start=d_block * block_d)

            def read_q(row: Expr, at: BoxPosition, column: Expr) -> Value:
                return q.load({self.spec.seq_q: row, head.group: span.start + at[head.group]})

            def read_k(at: BoxPosition, column: Expr) -> Value:
                return k({head.group: span.start + at[head.group]}, column)

            self._add_products(read_q, read_k, first_row, span, panel, d_block)

    def _multiply_qk_by_blocks(self, batch: Expr, queries: Span, keys: _NumberedSpan) -> None:
        """Compute Q K^T for all strips, by packing one block of a symbolic head_dim at a time."""
        b, spec, qk, k_pack = self.b, self.spec, self.qk, self.qk.instruction.k_pack
        length = num_points(spec.head_dim)
        block_d = choose_block_size(length, K_BLOCK_STEPS[0] * k_pack, K_UNROLL * k_pack)
        with b.loop(count_blocks(length, block_d)) as d_block:
            head = Span(spec.head_dim, block_d, d_block * block_d)
            q = self._pack_queries(Point().along(spec.batch, batch), queries, head)
            k = self._prepare_rhs(spec.key, qk, batch, _NumberedSpan(head, d_block), keys)

            def read_q(row: Expr, at: BoxPosition, column: Expr) -> Value:
                return q.load({spec.seq_q: row, **at})

            with (
                loop_over_span(b, queries, qk.mr) as strip,
                loop_over_span(b, keys.span, qk.nr) as panel,
            ):
                self._add_products(read_q, k, strip * qk.mr, head, panel, d_block)

    def _add_products(
        self,
        read_q: Callable[[Expr, BoxPosition, Expr], Value],
        read_k: OperandReader,
        first_row: Expr,
        head: Span,
        panel: Expr,
        d_block: Expr,
    ) -> None:
        """Add one register tile of Q K^T, over one block of head_dim, to the products."""
        b, qk = self.b, self.qk
        q_rows = [partial(read_q, first_row + r) for r in range(qk.mr)]
        tile = qk.multiply(b, [head], panel, q_rows, read_k)
        if qk.instruction.needs_compensation:
            tile = subtract_compensation(tile, qk.compute_compensation(b, [head], panel, read_k))
        first = self._locate_products(first_row)
        self.products.accumulate_tile(first, qk.list_columns(panel), tile, d_block)

    def _locate_products(self, first_row: Expr) -> Expr:
        """Return the row of `products` at which a strip's begin."""
        return first_row if self.streams_head else ZERO

    def _repair_products(self, point: Point, queries: Span, first_row: Expr, keys: Span) -> None:
        """Repair the strip's products, if the first GEMM is a convolution with padding."""

        def locate(r: Expr) -> Point:
            return point.along(queries.group, queries.start + first_row + r)

        first = self._locate_products(first_row)
        rows = AccumulatorRows(queries.group, first, self.qk.mr, self.qk.mr, locate)
        repair_rows(self.evaluator, self.spec.terms, self.products, rows, keys, self.qk.lanes)

    def _compute_weights(
        self,
        point: Point,
        queries: Span,
        first_row: Expr,
        rows: Value | int,
        keys: Span,
        is_full: Value | None,
    ) -> None:
        """Turn the first rows of a strip's products into P, by one step of the online softmax."""
        b, spec, mr = self.b, self.spec, self.qk.mr
        key_count = keys.count_in_bounds(b)
        shifts = ScratchVector(self.evaluator, spec.accumulator, mr)

        with loop_in_steps(b, rows, mr) as r:
            query = clamp_below(b, queries.start + first_row + r, queries.extent)
            compute = partial(
                self._compute_scores, point.along(spec.seq_q, query), first_row, r, keys, key_count
            )
            if self.data_mask and is_full:
                mask, axes = self.data_mask, [self.vector, self.lane]
                found = IterArg(b.constant(spec.accumulator, self.masked_score, axes))
                for taken, score in (is_full, mask.visible_score), (is_full ^ 1, mask.score):
                    with b.if_then(taken, [found]):
                        found.value = compute(score)
                lane_max = found.value
            else:
                lane_max = compute(spec.score)
            if not spec.softmax:
                return
            old_max = self.row_max.load(first_row + r)
            new_max = _fast_max(lane_max.reduce(_fast_max, [self.vector, self.lane]), old_max)
            self.row_max.store(first_row + r, new_max)
            shift = softmax.choose_shift(new_max)
            shifts.store(r, shift)
            self.rescale.store(r, old_max - shift)

        # One vector of exp serves all the rows of the strip.
        all_rows = RegisterAxis("z", next_power_of_two(mr)).expr
        self.rescale.store(all_rows, _exp(self.rescale.load(all_rows)))

        with loop_in_steps(b, rows, mr) as r:
            lane_sum = self._exponentiate_scores(r, shifts.load(r), keys, key_count)
            old_sum, rescale = self.row_sum.load(first_row + r), self.rescale.load(r)
            new_sum = old_sum.fma(rescale, lane_sum.reduce("arith.addf", [self.lane]))
            self.row_sum.store(first_row + r, new_sum)

    def _compute_scores(
        self,
        query: Point,
        first_row: Expr,
        r: Expr,
        keys: Span,
        key_count: Value | int,
        formula: Scalar,
    ) -> Value:
        """Apply the scale, bias and mask to row r of the products. Return each lane's maximum."""
        b, spec, axes = self.b, self.spec, [self.vector, self.lane]
        lane_max = IterArg(b.constant(spec.accumulator, self.masked_score, axes))
        with loop_in_steps(b, key_count, keys.size, self.chunk_size, [lane_max]) as chunk:
            key = chunk * self.chunk_size + self.key_in_chunk
            given: dict[Scalar, Value] = {
                spec.qk: self.products.load(self._locate_products(first_row) + r, key)
            }
            here = query.along(spec.seq_kv, keys.start + key)
            score = IterArg(self.evaluator.evaluate(formula, here, given).broadcast(axes))
            if keys.has_remainder(self.chunk_size):
                keys_left = (b.index(chunk * -self.chunk_size) + key_count).to(i32)
                with b.if_then(keys_left < self.chunk_size, [score]):
                    exists = b.index(self.key_in_chunk, i32) < keys_left
                    score.value = exists.select(score.value, self.masked_score)
            self.weights.store(r, key, score.value)
            lane_max.value = _fast_max(score.value, lane_max.value)
        return lane_max.value

    def _exponentiate_scores(
        self, r: Expr, shift: Value, keys: Span, key_count: Value | int
    ) -> Value:
        """Replace row r of the scores by exp(score - shift). Return each lane's sum."""
        b = self.b
        lane_sum = IterArg(b.constant(self.spec.accumulator, 0, [self.lane]))
        with loop_in_steps(b, key_count, keys.size, self.chunk_size, [lane_sum]) as chunk:
            key = chunk * self.chunk_size + self.key_in_chunk
            weight = _exp(self.weights.load(r, key) - shift)
            self.weights.store(r, key, weight)
            lane_sum.value += weight.reduce("arith.addf", [self.vector])
        return lane_sum.value

    def _multiply_pv(
        self, v: OperandReader, first_row: Expr, count: Value | int, keys: Span, dv: Span
    ) -> None:
        """Rescale the accumulators of a strip's first `count` rows, and add P V to them."""
        b, pv, strip_rows = self.b, self.pv, self.qk.mr

        def read_p(row: Expr, at: BoxPosition, column: Expr) -> Value:
            return self.weights.load(row, at[keys.group])

        with (
            loop_in_steps(b, count, strip_rows, pv.mr) as part,
            loop_over_span(b, dv, pv.nr) as panel,
        ):
            rows = [clamp_to_count(b, part * pv.mr + r, count, strip_rows) for r in range(pv.mr)]
            tile = pv.multiply(b, [keys], panel, [partial(read_p, row) for row in rows], v)
            # Clamping may repeat a row. All loads come before any store, so it is added only once.
            updates = []
            for row, products in zip(rows, tile):
                for column, product in zip(pv.list_columns(panel), products):
                    old = self.acc.load(first_row + row, column)
                    rescale = self.rescale.load(row) if self.spec.softmax else 1
                    updates.append((first_row + row, column, old.fma(rescale, product)))
            for row, column, value in updates:
                self.acc.store(row, column, value)

    def _store(self, point: Point, queries: Span, dv: Span) -> None:
        b, spec = self.b, self.spec
        widths = {dv.group: min(2 * self.pv.lanes, find_power_of_two_factor(self.block_dv))}
        may_overlap = [dv.group] if has_uniform_stride(dv.group, spec.indices) else []
        with loop_over_box(b, [queries, dv], widths, point, may_overlap) as (at, here):
            row = at[queries.group]
            row_max, row_sum = self.row_max.load(row), self.row_sum.load(row)
            given: dict[Scalar, Value] = {spec.acc: self.acc.load(row, at[dv.group])}
            if spec.softmax:
                given[spec.row_sum] = softmax.finish_sum(row_sum, row_max)
                # `_fast_max` has passed over any NaN score, but the sum shows it.
                is_number = row_sum.equals(row_sum) | row_max.equals(math.inf)
                given[spec.row_max] = is_number.select(row_max, math.nan)
            self.evaluator.store(spec.stores, here, given)


def _exp(x: Value) -> Value:
    return elementary.exp_nonpositive(x, flush_subnormals=True)


def _fast_max(a: Value, b: Value) -> Value:
    """Take a maximum in one instruction. It passes over a NaN in `a`, which P carries into the sum."""
    return (a > b).select(a, b)
