"""Stages in shared memory that all of a block's threads fill ahead of the one that they read.

A tile moves by asynchronous copies where the chip and its index map allow. Otherwise it is loaded
into registers before a step's products and stored after them. One barrier a step is enough: a stage
is refilled only after the barrier that follows its last read.
"""

from collections.abc import Callable, Sequence

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Load
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.layout import Layout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.operands import Operand, Staged
from mixr.schedules.gpu.common.tiles import Tile, panel_width
from mixr.schedules.gpu.multistage.fragments import WarpMma
from mixr.targets import Gpu

CHUNKS = SWIZZLE_BYTES // 16
"""Neighbouring threads take the 16-byte chunks of one line, so their stores meet no bank twice."""

Place = tuple[Expr, Expr]
"""Where an operand's tile starts: across, and in the depth."""
Finish = Callable[[], None]


def _lines(operand: Operand, threads: int) -> int:
    """A tile has some to spare if that keeps every thread's share the same."""
    return round_up(operand.sides[0], threads // CHUNKS)


def stage_bytes(operands: Sequence[Operand], threads: int) -> int:
    return sum(
        Tile.size(o.value.type, _lines(o, threads), o.sides[1]) * o.value.type.bytes
        for o in operands
    )


def copies_itself(operand: Operand, gpu: Gpu) -> bool:
    return gpu.has_cp_async and isinstance(operand.value, Load) and operand.moves_in_runs


def staging_words(operands: Sequence[Operand], threads: int, gpu: Gpu) -> int:
    """An estimate of the registers in which a thread holds the tiles that are on their way."""
    words = 0
    for o in (o for o in operands if not copies_itself(o, gpu)):
        elements = stage_bytes([o], threads) // o.value.type.bytes // threads
        sizes = [load.type.bytes for load in scalar.find_loads([o.value])]
        words += elements * (sum(sizes) // 2 if o.loads_in_runs else 3 * len(sizes)) // 2
    return words


class Pipeline:
    def __init__(self, block: Block, operands: Sequence[Operand], stages: int):
        self.block, self.operands, self.stages = block, operands, stages
        self.sizes = [stage_bytes([o], block.threads) // o.value.type.bytes for o in operands]
        self.memory = [
            block.b.allocate_scratch(o.value.type, stages * size, SWIZZLE_BYTES)
            for o, size in zip(operands, self.sizes)
        ]

    def tiles(self, stage: Expr) -> list[Staged]:
        skewed, threads = not self.block.gpu.has_ldmatrix, self.block.threads
        return [
            Staged(o, Tile(memory, stage % self.stages * size, _lines(o, threads), skewed))
            for o, memory, size in zip(self.operands, self.memory, self.sizes)
        ]

    def both(self, stage: Expr) -> tuple[Staged, Staged]:
        first, second = self.tiles(stage)
        return first, second

    def begin(self, stage: Expr, point: Point, places: Sequence[Place]) -> Finish:
        """Start to fill a stage. Overhang in the depth is zero."""
        rest = [
            self._move(staged, point, *place) for staged, place in zip(self.tiles(stage), places)
        ]
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_commit()

        def finish() -> None:
            for each in rest:
                each()

        return finish

    def wait(self, pending: int) -> None:
        """Until the block has filled all but the last `pending` of the stages that it has begun."""
        self.drain(pending)
        self.block.b.barrier(self.block.threads)

    def drain(self, pending: int = 0) -> None:
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_wait(pending)

    def _move(self, staged: Staged, point: Point, across: Expr, depth: Expr) -> Finish:
        block, operand, tile = self.block, staged.operand, staged.tile
        run, apart = RegisterAxis("z", 16 // tile.dtype.bytes), block.threads // CHUNKS
        panel = RegisterAxis("w", ceil_div(operand.sides[1], width := panel_width(tile.dtype)))
        # To transpose a tile, a thread takes neighbouring lines, and reads across them.
        count, turns = tile.lines // apart, operand.runs_across and not operand.transposed
        near = RegisterAxis("y", min(run.extent, count & -count) if turns else 1)
        line = (
            RegisterAxis("x", count // near.extent).expr * apart + block.thread // CHUNKS
        ) * near.extent
        line, along = (
            line + near.expr,
            panel.expr * width + block.thread % CHUNKS * run.extent + run.expr,
        )
        i, k = staged.position(line, along)
        here = point.along(operand.across, across + i).along(operand.depth, depth + k)
        inside, place = (
            simplify_predicate([RangeCheck(depth + k, num_points(operand.depth))]),
            tile.offset(block.b, line, along),
        )
        if copies_itself(operand, block.gpu) and block.evaluator.copy(
            operand.value, here, inside, tile.memory, place
        ):
            return lambda: None
        for load in scalar.walk([operand.value], stop=lambda node: bool(node.bound_axes)):
            if isinstance(load, Load):
                block.evaluator.value(load, here)

        def finish() -> None:
            value = block.evaluator.padded(operand.value, here, inside)
            block.evaluator.memory.store(value, tile.memory, place)

        return finish

    def sum_over(self, mma: Mma, layout: Layout, point: Point, starts: Sequence[Expr]) -> Value:
        """The product of its two operands over their whole depth. The stages must all be free."""
        b, (lhs, _), ahead = self.block.b, self.operands, self.stages - 1
        steps = ceil_div(num_points(lhs.depth), lhs.step)

        def begin(stage: Expr) -> Finish:
            # Past the end it fetches the last tile again, which is cheaper than a branch.
            late = stage.bounds[1] >= steps
            step = b.bind_variable(b.index(stage).min(steps - 1), steps) if late else stage
            return self.begin(stage, point, [(start, step * lhs.step) for start in starts])

        for finish in [begin(ZERO + stage) for stage in range(max(ahead, 1))]:
            finish()
        if steps == 1:
            self.wait(0)
            return mma.start(layout, *self.both(ZERO), None)
        total = IterArg(b.constant(mma.accumulator, 0, layout.axes))
        if isinstance(mma, WarpMma):
            self._by_slices(mma, layout, steps, total, begin)
        else:
            with b.loop(steps, [total]) as step:
                self.wait(ahead - 1)
                finish = begin(step + ahead)
                total.value = mma.start(layout, *self.both(step), total.value)
                finish()
        self.drain()
        return total.value

    def _by_slices(
        self,
        mma: WarpMma,
        layout: Layout,
        steps: int,
        total: IterArg,
        begin: Callable[[Expr], Finish],
    ) -> None:
        """Fragments are read a slice ahead of their product, across the barrier too."""
        ahead, depth = self.stages - 1, self.operands[0].step

        def read(step: Expr, first: int) -> list[Value]:
            return [
                mma.read(layout, x, left, first) for x, left in zip(self.tiles(step), (True, False))
            ]

        self.wait(ahead - 1)
        a, b = held = list(map(IterArg, read(ZERO, 0)))
        with self.block.b.loop(steps, [total, *held]) as step:
            finish = begin(step + ahead)
            for following in range(mma.depth_granule, depth + 1, mma.depth_granule):
                if following == depth:
                    finish()
                    self.wait(ahead - 1)
                fresh = read(step + following // depth, following % depth)
                total.value = mma.multiply(layout, a.value, b.value, total.value)
                a.value, b.value = fresh
