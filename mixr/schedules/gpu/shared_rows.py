"""Reductions of long rows on a GPU. Several threads share each row, in one block or a cluster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points
from mixr.algebra.kernel_spec import MapReduce, find_main_load
from mixr.dtypes import i1
from mixr.schedules.builder import (
    Address,
    Builder,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
)
from mixr.schedules.common.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.common.rows import Sweep, compute_rows, load_for_stores
from mixr.schedules.common.space import Candidate, varied
from mixr.schedules.common.traits import longest_row, runs_along_rows
from mixr.schedules.gpu.common.streaming import early_starts, full_run, run_along, starting
from mixr.targets import Gpu

MAX_THREADS = 1024
LARGE_BLOCK = 512
UNROLL = 4


def shared_rows(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Neighbouring threads go the way that memory runs."""
    rows, length, full = num_points(spec.rows), longest_row(spec), min(8, full_run(spec))
    filling = gpu.multiprocessors * 512  # Threads that would fill the chip.
    idle = ceil_div(filling, rows)
    if runs_along_rows(spec):
        widest = run_along(spec, spec.rows, full)
        run = widest if idle == 1 else 1
        row_lanes = min(gpu.lanes, next_power_of_two(rows // run))
        lanes = min(
            MAX_THREADS // row_lanes,
            next_power_of_two(min(max(idle, filling * run // rows), length // 8)),
        )
        return varied(
            partial(_down_rows, spec, gpu),
            lanes=(lanes, *(n for n in (1, 4, 16, 32) if n <= length)),
            run=(run, widest, 1),
            unroll=(UNROLL, 2, 8),
            early=early_starts(gpu),
        )
    run = math.gcd(full, *(num_points(r.axes) for r in scalar.find_reductions(spec.roots)))
    start = _row_start(spec) if run * 4 <= full else None
    runs = ceil_div(length, run := run if start is None else full)
    lanes = next_power_of_two(max(ceil_div(runs, UNROLL), min(idle, runs, LARGE_BLOCK)))
    blocks, unroll = 1, UNROLL
    if (
        lanes > LARGE_BLOCK
    ):  # Larger blocks are too few on a multiprocessor to overlap their phases.
        lanes, unroll = lanes // 2, 2 * UNROLL
        blocks = 1 if lanes <= LARGE_BLOCK else min(gpu.max_cluster, 2 * lanes // LARGE_BLOCK)
        lanes = min(lanes // blocks, LARGE_BLOCK)
    needed = [n for n in (32, 64, 128, 256, 512, MAX_THREADS) if n < 2 * runs]
    return varied(
        partial(_along_rows, spec, gpu, run, start, idle > 1),
        lanes=(lanes, *needed),
        blocks=(
            blocks,
            *(n for n in (1, 2, 4, 8) if n <= min(gpu.max_cluster, max(1, runs // 256))),
        ),
        unroll=(unroll, 2, 4, 8),
        early=early_starts(gpu),
    )


def _down_rows(
    spec: MapReduce, gpu: Gpu, lanes: int, run: int, unroll: int, early: int
) -> Scheduled:
    """Neighbouring threads take neighbouring rows, `run` each."""
    b, rows = starting(early), num_points(spec.rows)
    row_lanes = max(min(gpu.lanes, next_power_of_two(rows // run)), 128 // lanes)
    row_lanes = min(row_lanes, MAX_THREADS // lanes)
    threads, blocks = lanes * row_lanes, ceil_div(rows, row_lanes * run)
    evaluator, thread = Evaluator(b), b.thread_id(threads)
    row = (b.block_id(blocks) * row_lanes + thread % row_lanes) * run + RegisterAxis("e0", run).expr
    sweep = Sweep(1, unroll, lanes, thread // row_lanes)
    across = _Lanes(evaluator, gpu, thread, threads, lanes, row_lanes)
    compute_rows(evaluator, spec, Point().along(spec.rows, row), sweep, across.combine)
    return Scheduled(b, blocks, threads)


def _along_rows(
    spec: MapReduce,
    gpu: Gpu,
    run: int,
    start: Expr | None,
    waits_on_latency: bool,
    lanes: int,
    blocks: int,
    unroll: int,
    early: int,
) -> Scheduled:
    """A row has `lanes` neighbouring threads in each of `blocks` blocks."""
    b, row_lanes = starting(early), max(1, 128 // lanes) if blocks == 1 else 1
    threads, grid = lanes * row_lanes, ceil_div(num_points(spec.rows), row_lanes) * blocks
    evaluator, thread, block = Evaluator(b), b.thread_id(threads), b.block_id(grid)
    point = Point().along(spec.rows, block // blocks * row_lanes + thread // lanes)
    lane = block % blocks * lanes + thread % lanes
    sweep = Sweep(run, unroll, lanes * blocks, lane, start and start.substitute(point.at))
    if waits_on_latency:
        load_for_stores(evaluator, spec, point, sweep)
    across = _Lanes(evaluator, gpu, thread, threads, lanes, 1, blocks)
    compute_rows(evaluator, spec, point, sweep, across.combine)
    if blocks > 1:  # A block's shared memory lasts only as long as the block.
        b.cluster_barrier(blocks, release=b.constant(i1, 0))
    return Scheduled(b, grid, threads)


def _row_start(spec: MapReduce) -> Expr | None:
    """Where a row begins in memory, if every reduction goes along one axis of adjacent elements."""
    first, *_ = reductions = scalar.find_reductions(spec.roots)
    load = find_main_load(first.body)
    simple = all(len(axes) <= 1 for axes in (spec.columns, *(r.axes for r in reductions)))
    if not load or not simple or not first.axes or load.offset.stride(first.axes[0]) != 1:
        return None
    start = load.offset - first.axes[0].expr
    return start if start.vars <= set(spec.rows) else None


@dataclass
class _Lanes:
    """The threads of a row: `lanes` that are `stride` apart, in each of `blocks` blocks."""

    evaluator: Evaluator
    gpu: Gpu
    thread: Expr
    threads: int
    lanes: int
    stride: int
    blocks: int = 1

    @property
    def b(self) -> Builder:
        return self.evaluator.b

    def combine(self, value: Value, combiner: str) -> Value:
        value = self._in_block(value, combiner)
        return self._in_cluster(value, combiner) if self.blocks > 1 else value

    def _in_block(self, value: Value, combiner: str) -> Value:
        """By shuffles, then through scratch."""
        b, memory, thread, lanes, stride = (
            self.b, self.evaluator.memory, self.thread, self.lanes, self.stride,
        )  # fmt: skip
        while lanes > 1 and stride < self.gpu.lanes:
            other = b.shuffle_xor(value, stride)
            value, lanes, stride = b.apply(combiner, value, other), lanes // 2, stride * 2
        if lanes == 1:
            return value
        partials = b.allocate_scratch(value.dtype, self.threads * num_points(value.axes))
        slot = value.axes[0].expr * self.threads if value.axes else 0
        memory.store(value, partials, thread + slot)
        b.barrier(self.threads)
        warp, span = RegisterAxis("w", lanes), stride * lanes
        peers = thread // span * span + warp.expr * stride + thread % stride
        return memory.load(partials, peers + slot).reduce(combiner, [warp])

    def _in_cluster(self, value: Value, combiner: str) -> Value:
        b, run, rank = (
            self.b,
            RegisterAxis("z", 16 // value.dtype.bytes),
            RegisterAxis("w", self.blocks),
        )
        own = b.allocate_scratch(value.dtype, run.extent)
        self.evaluator.memory.store(
            value.broadcast([run]), own, run.expr, (RangeCheck(self.thread, 1),)
        )
        b.cluster_barrier(self.blocks, release=b.index(self.thread) < self.gpu.lanes)
        each = [
            b.cluster_load(Address(own, 0), (run,), rank=i).take({run: ZERO})
            for i in range(self.blocks)
        ]
        values = b.concat(each, (rank,))
        return values.reduce(combiner, [rank])
