"""Attention in lockstep. Each warp has its own rows, and all share each block of keys and values."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dtypes import f16
from mixr.schedules.builder import IterArg, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.masks import is_positional
from mixr.schedules.common.repair import repair_registers
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.kv_blocks import KeyBlocks, arranged, score_matrices
from mixr.schedules.gpu.common.layout import PART
from mixr.schedules.gpu.common.mma import Fma, Mma, depth_step
from mixr.schedules.gpu.common.online_softmax import MAX_WEIGHT, OnlineSoftmax, may_be_lazy
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.multistage.fragments import WarpMma, matrix_unit
from mixr.schedules.gpu.multistage.gemm import MAX_THREADS
from mixr.schedules.gpu.multistage.pipeline import Pipeline, Place, stage_bytes, staging_words
from mixr.targets import Gpu

MAX_RESIDENT_DEPTH = 256
SPARE_REGISTERS = 64
"""For addresses, counters and the softmax's state."""
GAIN = 2.0**15 / MAX_WEIGHT
"""Where f16 subnormals are flushed, weights are scaled up by this, so that small ones still count."""


@dataclass(frozen=True)
class Tiling:
    spec: Attention
    gpu: Gpu
    first: Mma
    second: Mma
    query: Operand
    key: Operand
    value: Operand
    warps: int
    held: bool
    """Whether the queries stay in registers, and not in shared memory."""
    lazy: bool

    @property
    def knobs(self) -> dict[str, int]:
        sizes = {
            "block_m": self.query.width,
            "block_n": self.key.width,
            "block_dv": self.value.width,
        }
        return sizes | {
            "block_d": self.key.step,
            "warps": self.warps,
            "q_in_registers": int(self.held),
            "lazy_rescale": int(self.lazy),
        }

    @property
    def threads(self) -> int:
        return self.warps * self.gpu.warp_size

    @property
    def height(self) -> int:
        return self.query.width // self.warps

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns = (ceil_div(num_points(o.across), o.width) for o in (self.query, self.value))
        return num_points(self.spec.batch), rows, columns

    @property
    def key_blocks(self) -> int:
        return ceil_div(num_points(self.spec.seq_kv), self.key.width)

    @property
    def streams(self) -> bool:
        """Whether the queries are too deep to stay, and come again with each block of keys."""
        return self.key.step < num_points(self.spec.head_dim)

    @property
    def stages(self) -> tuple[tuple[list[Operand], int], tuple[list[Operand], int]]:
        """The operands of the pipeline that has the queries, and of the one that has the values."""
        if self.streams:
            return ([self.query, self.key], 2), ([self.value], 1)
        return ([] if self.held else [self.query], 1), (
            [self.key, self.value],
            min(2, self.key_blocks),
        )

    @property
    def fits(self) -> bool:
        gpu, height, keys = self.gpu, self.height, self.key.width
        shared = sum(count * stage_bytes(operands, self.threads) for operands, count in self.stages)
        shared += self.second.scratch_bytes(self.query.width, keys)
        sums = (
            height * (keys + self.value.width) // gpu.warp_size * self.spec.accumulator.bytes // 4
        )
        words = sums + len(score_matrices(self.spec)) * height * keys // gpu.warp_size // 2
        words += 8 * bool(self.spec.softmax and is_positional(self.spec))
        words += staging_words(self.stages[not self.streams][0], self.threads, gpu)
        if isinstance(self.first, WarpMma):
            slices = self.query.step // self.first.depth_granule if self.held else 0
            words += slices * self.first.fragment_words(height, 0)
            words += self.first.fragment_words(height, 32 * (1 + self.streams))
            words += height * PART // gpu.warp_size * self.first.sums_apart
        else:
            words += sums
        return (
            shared <= gpu.shared_bytes_per_block
            and words + SPARE_REGISTERS <= gpu.registers_per_thread
        )

    @property
    def cycles(self) -> float:
        """An estimate for one multiprocessor, from the chip's rates."""
        rows, keys, rates = self.query.width, self.key.width, dict(self.gpu.rates)
        depth, size = (
            round_up(num_points(self.spec.head_dim), self.key.step),
            self.first.inputs.bytes,
        )
        both = keys * (depth + self.value.width)
        arithmetic = 2 * rows * both / rates.get(self.first.unit, rates["f32"])
        softmax = 2 * rows * (8 * keys + self.value.width) / rates["f32"]
        read = size * (self.warps * both + rows * depth * (not self.held)) / SWIZZLE_BYTES
        moved = stage_bytes([self.key, self.value], self.threads) / 100
        waits = 900 * self.threads / MAX_THREADS * (1 + self.streams * depth / self.key.step)
        waves = ceil_div(math.prod(self.shape), self.gpu.multiprocessors)
        return waves * (
            self.key_blocks * (arithmetic + softmax + 0.5 * read + moved + waits) + 1500
        )


def attention(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    fitting = (tiling for tiling in _tilings(arranged(spec, 64), gpu) if tiling.fits)
    ranked = sorted(fitting, key=lambda tiling: (tiling.streams, tiling.cycles))
    return (Candidate(tiling.knobs, partial(_attention, tiling)) for tiling in ranked)


def _tilings(spec: Attention, gpu: Gpu) -> Iterator[Tiling]:
    first = matrix_unit(gpu, (spec.query, spec.key), spec.qk_type)
    second = matrix_unit(gpu, (spec.value,), spec.accumulator, least_bits=16)
    if not first or not second:
        first, second = Fma(spec.qk_type), Fma(spec.accumulator)
    query = first.operand(spec.query, spec.seq_q, spec.head_dim)
    key = first.operand(spec.key, spec.seq_kv, spec.head_dim)
    value = second.operand(spec.value, spec.head_dim_v, spec.seq_kv)

    depth, granule = (
        num_points(spec.head_dim),
        max(first.granule_for(key), second.depth_granule, 16),
    )
    resident = [round_up(depth, first.depth_granule)] if depth <= MAX_RESIDENT_DEPTH else []
    all_keys = round_up(num_points(spec.seq_kv), granule)
    all_columns = round_up(num_points(spec.head_dim_v), second.granule_for(value))
    for step, warps, height, keys, columns in itertools.product(
        dict.fromkeys([*resident, depth_step(first, depth)]),
        [n for n in (8, 4) if n * gpu.warp_size <= MAX_THREADS],
        (32, 16),
        dict.fromkeys(min(all_keys, round_up(n, granule)) for n in (128, 64, 48, 32, 16)),
        dict.fromkeys(min(all_columns, n) for n in (256, 128, 64, 32)),
    ):
        tiles = query.tiled(warps * height, step), key.tiled(keys, step), value.tiled(columns, keys)
        for held in (True, False) if step >= depth and isinstance(first, WarpMma) else (False,):
            for lazy in (True, False) if may_be_lazy(spec) and keys < all_keys else (False,):
                yield Tiling(spec, gpu, first, second, *tiles, warps, held, lazy)


def _attention(t: Tiling) -> Scheduled:
    spec, block = t.spec, Block(t.gpu, t.threads, math.prod(t.shape))
    b, evaluator, blocks = (
        block.b,
        block.evaluator,
        KeyBlocks(block, spec, t.query.width, t.key.width),
    )
    queries, values = (Pipeline(block, *each) for each in t.stages)
    warp = b.bind_variable(block.warp_value, t.warps)
    by_key, by_column = (
        replace(mma.layout(block, operand, warp), height=t.height)
        for mma, operand in ((t.first, t.key), (t.second, t.value))
    )
    batch, tile, column = delinearize(block.number, t.shape)
    # Under a causal mask the last rows take longest, so they go first.
    tile = t.shape[1] - 1 - tile
    point, row, column = (
        Point().along(spec.batch, batch),
        tile * t.query.width,
        column * t.value.width,
    )
    rows, trips = point.along(spec.seq_q, row + by_key.row), blocks.trips(tile)
    softmax = OnlineSoftmax(spec, by_key, blocks.scale)
    total = IterArg(b.constant(spec.accumulator, 0, by_column.axes))
    flushes = isinstance(t.second, WarpMma) and t.second.instruction.flushes
    gain = GAIN if flushes and spec.softmax and t.second.inputs is f16 else 1

    def places(first_key: Expr) -> list[Place]:
        return [(first_key, ZERO), (column, first_key)][t.streams :]

    held = None
    if not t.streams:
        finish = values.begin(ZERO, point, places(blocks.first_key(trips, 0)))
        if t.held and isinstance(t.first, WarpMma):
            held = partial(
                t.first.start_from, by_key, t.first.computed(by_key, t.query, point, row)
            )
        else:
            queries.begin(ZERO, point, [(row, ZERO)])()
        finish()

    def visit(trip: Value | int, settled: dict[Scalar, Value]) -> None:
        first_key, finish = blocks.first_key(trips, trip), lambda: None
        stage = ZERO if isinstance(trip, int) else b.bind_variable(trip, blocks.count)
        values.wait(0)
        if t.streams:
            values.begin(ZERO, point, places(first_key))()
            products = queries.sum_over(t.first, by_key, point, (row, first_key))
        else:
            if blocks.count > 1:  # After the last trip, a block that nothing reads.
                following = b.bind_variable((trips.last_block - trip - 1).max(0), blocks.count - 1)
                finish = values.begin(stage + 1, point, places(following * t.key.width))
            keys = values.tiles(stage)[0]
            products = (
                held(keys) if held else t.first.start(by_key, queries.tiles(ZERO)[0], keys, None)
            )
        key = first_key + by_key.column
        here = rows.along(spec.seq_kv, key)
        given = {spec.qk: repair_registers(evaluator, spec.terms, products, here), **settled}
        scores = evaluator.value(blocks.score, here, given).broadcast(by_key.axes)
        weights, rescale, moved = blocks.without_overhang(scores, key), None, None
        if spec.softmax:
            weights, rescale, moved = softmax.update(weights, t.lazy and not isinstance(trip, int))
        weights = (weights if gain == 1 else weights * gain).to(t.second.inputs)
        if rescale and not isinstance(trip, int):
            with b.if_then(moved, [total]) if moved else nullcontext():
                total.value *= rescale
        total.value = t.second.start(
            by_column, (by_key, weights), values.tiles(stage)[-1], total.value
        )
        finish()

    visit(0, {})
    for start, stop, settled in blocks.loops(trips):
        with b.for_range(start, stop, 1, [*softmax.state, total]) as trip:
            visit(trip, settled)
    values.drain()

    given: dict[Scalar, Value] = {}
    if spec.softmax:
        given[spec.row_max], given[spec.row_sum] = softmax.finish()
    for start in range(0, t.value.width, PART):
        part, value = by_column.part(total.value, start, min(PART, t.value.width - start))
        given[spec.acc] = value if gain == 1 else value * (1 / gain)
        evaluator.store(
            spec.stores, rows.along(spec.head_dim_v, column + start + part.column), given
        )
    return block.scheduled(t.first.unit, blocks.share)
