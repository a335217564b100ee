"""In a multistage software pipeline, all of a block's threads load tiles ahead of their use.

    start to load the first (stages - 1) steps
    for each step:
        wait for this step's stage;  barrier
        start to load step + (stages - 1), into the stage that the step before read
        multiply

A tile moves by cp.async where the chip and its index map allow. Otherwise it is loaded into registers
before a step's products, and stored to shared memory after them. One barrier a step is enough: a
stage is refilled only after the barrier that follows its last read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Load
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.lengths import count_tiles
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.common.tiles import SharedTile, panel_width
from mixr.schedules.gpu.multistage.warp_mma import WarpMma
from mixr.targets import Gpu

MAX_THREADS = 256
CHUNKS_PER_LINE = SWIZZLE_BYTES // 16
"""Neighbouring threads take the 16-byte chunks of one line, so their stores meet no bank twice."""


def _count_lines(operand: TiledOperand, threads: int) -> int:
    """Return a tile's lines, rounded up so that every thread loads the same number."""
    return round_up(operand.tile_lines, threads // CHUNKS_PER_LINE)


def _count_elements(operand: TiledOperand, threads: int) -> int:
    lines = _count_lines(operand, threads)
    return SharedTile.count_elements(operand.value.type, lines, operand.line_length)


def count_stage_bytes(operands: Sequence[TiledOperand], threads: int) -> int:
    return sum(_count_elements(operand, threads) * operand.value.type.bytes for operand in operands)


def can_use_cp_async(operand: TiledOperand, gpu: Gpu) -> bool:
    return gpu.has_cp_async and isinstance(operand.value, Load) and operand.has_vector_lines


def count_staging_registers(operands: Sequence[TiledOperand], threads: int, gpu: Gpu) -> int:
    """Estimate the registers in which a thread holds the tiles that are on their way."""
    registers = 0
    for operand in operands:
        if can_use_cp_async(operand, gpu):
            continue
        elements = _count_elements(operand, threads) // threads
        loads = scalar.find_loads([operand.value])
        if operand.has_vector_loads:
            half_registers = sum(load.type.bytes for load in loads) // 2
        else:  # A lone element takes a whole register, and its address takes some more.
            half_registers = 3 * len(loads)
        registers += elements * half_registers // 2
    return registers


@dataclass
class PendingLoad:
    """A stage has begun to load. `finish` stores those of its tiles that wait in registers."""

    stores: list[Callable[[], None]] = field(default_factory=list)

    def finish(self) -> None:
        for store in self.stores:
            store()


class MultistagePipeline:
    """This is a ring of stages, each with one tile of each operand. Stage numbers wrap around."""

    def __init__(self, block: ThreadBlock, operands: Sequence[TiledOperand], stages: int):
        self.block, self.operands, self.stages = block, operands, stages
        self.sizes = [_count_elements(operand, block.threads) for operand in operands]
        self.buffers = [
            block.b.allocate_scratch(operand.value.type, stages * size, SWIZZLE_BYTES)
            for operand, size in zip(operands, self.sizes)
        ]

    def get_tiles(self, stage: Expr) -> list[SharedOperand]:
        tiles, skewed = [], not self.block.gpu.has_ldmatrix
        for operand, buffer, size in zip(self.operands, self.buffers, self.sizes):
            lines = _count_lines(operand, self.block.threads)
            tile = SharedTile(buffer, stage % self.stages * size, lines, skewed)
            tiles.append(SharedOperand(operand, tile))
        return tiles

    # ---- Loads

    def start_load(
        self, stage: Expr, point: Point, starts: Sequence[tuple[Expr, Expr]]
    ) -> PendingLoad:
        """Start to fill a stage with each operand's tile from its (mn, k) on. Past k it is zero."""
        pending = PendingLoad()
        for shared, (mn, k) in zip(self.get_tiles(stage), starts):
            self._start_tile(shared, point, mn, k, pending)
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_commit()
        return pending

    def wait(self, pending: int) -> None:
        """Wait until the block has filled all but the last `pending` stages that it has begun."""
        self.drain(pending)
        self.block.b.barrier(self.block.threads)

    def drain(self, pending: int = 0) -> None:
        """Wait for this thread's own copies, but for those of the last `pending` stages."""
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_wait(pending)

    def _start_tile(
        self,
        shared: SharedOperand,
        point: Point,
        mn_start: Expr,
        k_start: Expr,
        pending: PendingLoad,
    ) -> None:
        evaluator, operand, tile = self.block.evaluator, shared.operand, shared.tile
        line, element = self._assign_elements(shared)
        mn, k = shared.orient(line, element)
        here = point.along(operand.mn_axes, mn_start + mn).along(operand.k_axes, k_start + k)
        in_bounds = simplify_predicate([RangeCheck(k_start + k, num_points(operand.k_axes))])
        offset = tile.swizzle(self.block.b, line, element)
        may_copy = can_use_cp_async(operand, self.block.gpu)
        if may_copy and evaluator.try_async_copy(
            operand.value, here, in_bounds, tile.memory, offset
        ):
            return
        # Only the loads are emitted now. The arithmetic on them, which would wait, comes later.
        for node in scalar.walk([operand.value], stop=lambda node: bool(node.bound_axes)):
            if isinstance(node, Load):
                evaluator.evaluate(node, here)

        def store() -> None:
            value = evaluator.evaluate_padded(operand.value, here, in_bounds)
            evaluator.memory.store(value, tile.memory, offset)

        pending.stores.append(store)

    def _assign_elements(self, shared: SharedOperand) -> tuple[Expr, Expr]:
        """Return the (line, element) of all that this thread loads, over the axes of its registers."""
        operand, tile, thread = shared.operand, shared.tile, self.block.thread
        width, chunk_size = panel_width(tile.dtype), 16 // tile.dtype.bytes
        panel = RegisterAxis("w", ceil_div(operand.line_length, width)).expr
        in_panel = thread % CHUNKS_PER_LINE * chunk_size + RegisterAxis("z", chunk_size).expr

        lines_per_pass = self.block.threads // CHUNKS_PER_LINE
        own_lines, adjacent = tile.lines // lines_per_pass, 1
        if operand.is_mn_major and not operand.transposed:
            # To transpose the tile, a thread takes adjacent lines, and loads vectors across them.
            adjacent = min(chunk_size, own_lines & -own_lines)
        group = RegisterAxis("x", own_lines // adjacent).expr * lines_per_pass
        line = (group + thread // CHUNKS_PER_LINE) * adjacent + RegisterAxis("y", adjacent).expr
        return line, panel * width + in_panel

    # ---- The main loop

    def run_main_loop(
        self, mma: Mma, layout: AccumulatorLayout, point: Point, mn_starts: Sequence[Expr]
    ) -> Value:
        """Return the product of the two operands over all of k. Every stage must be free."""
        b, block_k, ahead = self.block.b, self.operands[0].block_k, self.stages - 1
        steps = count_tiles(num_points(self.operands[0].k_axes), block_k)

        def start_step(stage: Expr) -> PendingLoad:
            step = stage
            # To load the last tile again is cheaper than a branch.
            if not sizes.is_below(stage.bounds[1], steps):
                step = b.bind_variable(b.index(stage).min(steps - 1), steps)
            return self.start_load(stage, point, [(mn, step * block_k) for mn in mn_starts])

        def multiply(stage: Expr, acc: Value | None) -> Value:
            lhs, rhs = self.get_tiles(stage)
            return mma.issue(layout, lhs, rhs, acc)

        prologue = [start_step(ZERO + stage) for stage in range(max(ahead, 1))]
        for load in prologue:
            load.finish()
        if steps == 1:
            self.wait(0)
            return multiply(ZERO, None)
        acc = IterArg(b.constant(mma.accumulator, 0, layout.axes))
        if isinstance(mma, WarpMma):
            self._run_double_buffered(mma, layout, steps, acc, start_step)
        else:
            with b.loop(steps, [acc]) as step:
                self.wait(ahead - 1)
                load = start_step(step + ahead)
                acc.value = multiply(step, acc.value)
                load.finish()
        self.drain()
        return acc.value

    def _run_double_buffered(
        self,
        mma: WarpMma,
        layout: AccumulatorLayout,
        steps: int,
        acc: IterArg,
        start_step: Callable[[Expr], PendingLoad],
    ) -> None:
        """Run the loop with fragments read one slice ahead of their product, across the barrier too."""
        ahead, block_k = self.stages - 1, self.operands[0].block_k

        def read_fragments(step: Expr, k: int) -> tuple[Value, Value]:
            lhs, rhs = self.get_tiles(step)
            return mma.read_a_fragment(layout, lhs, k), mma.read_b_fragment(layout, rhs, k)

        self.wait(ahead - 1)
        a, b = map(IterArg, read_fragments(ZERO, 0))
        with self.block.b.loop(steps, [acc, a, b]) as step:
            load = start_step(step + ahead)
            for next_k in range(mma.k_granule, block_k + 1, mma.k_granule):
                if next_k < block_k:
                    next_a, next_b = read_fragments(step, next_k)
                else:  # The next slice is the first of the next stage.
                    load.finish()
                    self.wait(ahead - 1)
                    next_a, next_b = read_fragments(step + 1, 0)
                acc.value = mma.multiply_slice(layout, a.value, b.value, acc.value)
                a.value, b.value = next_a, next_b
