"""In a multistage software pipeline, all of a block's threads load tiles ahead of their use.

    start to load the first (stages - 1) steps
    for each step:
        wait for this step's stage;  barrier
        start to load step + (stages - 1), into the stage that the step before read
        multiply

A tile moves by cp.async, or on AMD by a direct load, where the chip and its index map allow. Otherwise
it is loaded into registers before a step's products, and stored to shared memory after them. One
barrier a step is enough: a stage is refilled only after the barrier that follows its last read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, Predicate, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.simt import MAX_PENDING_LOADS, SWIZZLE_BYTES, fits_buffer_descriptor
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.access import LoadedVectors
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.lengths import count_tiles
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.common.tiles import SharedTile
from mixr.schedules.gpu.multistage.warp_mma import WarpMma
from mixr.targets import Gpu

MAX_THREADS = 256
SKEWS = 5, 2, 4, 1
"""These continue the swizzle's pattern, which lines 1, 2 and 4 change by 1, 2 and 4. With the first,
the lines that an AMD wave reads together meet no bank twice, of 32 or of 64. With the rest, neither do
eight lines that are 4, 8 or 16 apart, which neighbouring threads write when they transpose a tile."""
HALF_PANEL_SKEWS = (2,)


def _count_lines_per_pass(operand: TiledOperand, threads: int) -> int:
    """Neighbouring threads take the 16-byte chunks of one line, so their stores meet no bank twice."""
    return threads * 16 // operand.panel_bytes


def _count_lines(operand: TiledOperand, threads: int) -> int:
    """Return a tile's lines, rounded up so that every thread loads the same number."""
    return round_up(operand.tile_lines, _count_lines_per_pass(operand, threads))


def _count_elements(operand: TiledOperand, threads: int) -> int:
    dtype, lines = operand.value.type, _count_lines(operand, threads)
    return SharedTile.count_elements(dtype, lines, operand.line_length, operand.panel_bytes)


def _count_adjacent_lines(operand: TiledOperand, threads: int) -> int:
    """To transpose a tile, a thread takes adjacent lines, and loads vectors across them."""
    if not operand.is_mn_major or operand.transposed:
        return 1
    own_lines = _count_lines(operand, threads) // _count_lines_per_pass(operand, threads)
    return min(16 // operand.value.type.bytes, own_lines & -own_lines)


def _goes_across_lines(operand: TiledOperand, gpu: Gpu) -> bool:
    """Tell whether neighbouring threads take neighbouring lines, since those are adjacent in memory.

    AMD's chips merge only the loads of neighbouring lanes.
    """
    is_transposed_by_threads = operand.is_mn_major and not operand.transposed
    return gpu.pins_order and is_transposed_by_threads and operand.panel_bytes == SWIZZLE_BYTES


def _choose_skews(operand: TiledOperand, threads: int, gpu: Gpu) -> tuple[int, ...]:
    if gpu.has_ldmatrix:
        return ()
    if operand.panel_bytes < SWIZZLE_BYTES:
        return HALF_PANEL_SKEWS
    if _goes_across_lines(operand, gpu):
        return SKEWS[: max(1, _count_adjacent_lines(operand, threads).bit_length() - 1)]
    return SKEWS[:1]


def count_vectors(operand: TiledOperand, threads: int) -> int:
    """Return how many vectors of 16 bytes a thread moves for one tile."""
    return count_stage_bytes([operand], threads) // threads // 16


def count_stage_bytes(operands: Sequence[TiledOperand], threads: int) -> int:
    return sum(_count_elements(operand, threads) * operand.value.type.bytes for operand in operands)


def can_use_cp_async(operand: TiledOperand, gpu: Gpu) -> bool:
    return gpu.has_cp_async and isinstance(operand.value, Load) and operand.has_vector_lines


def can_load_directly(operand: TiledOperand, gpu: Gpu) -> bool:
    load = operand.value
    if not gpu.has_direct_loads or not isinstance(load, Load):
        return False
    return operand.has_vector_lines and fits_buffer_descriptor(load.buffer)


def skips_registers(operand: TiledOperand, gpu: Gpu) -> bool:
    return can_use_cp_async(operand, gpu) or can_load_directly(operand, gpu)


def count_staging_registers(operands: Sequence[TiledOperand], threads: int, gpu: Gpu) -> int:
    """Estimate the registers in which a thread holds the tiles that are on their way."""
    registers = 0
    for operand in operands:
        if skips_registers(operand, gpu):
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


class HeldTile:
    """This has what a thread has loaded for a tile, in registers that a loop can carry."""

    def __init__(self, loads: dict[Load, LoadedVectors]):
        self._loads = loads
        self.registers = [IterArg(each.value) for each in loads.values()]

    def replace(self, other: "HeldTile") -> None:
        """Put another tile of the same operand in these registers."""
        for held, ours, theirs in zip(self.registers, self._loads.values(), other._loads.values()):
            assert ours.axes == theirs.axes  # Its vectors may come in another order.
            sources = dict(zip(ours.positions, theirs.positions))
            held.value = theirs.value.shuffle(
                map(sources.__getitem__, sorted(sources)), ours.value.axes
            )

    def arrange(self) -> dict[Scalar, Value]:
        return {
            load: vectors._replace(value=held.value).arrange()
            for held, (load, vectors) in zip(self.registers, self._loads.items())
        }


def list_plain_loads(value: Scalar) -> list[Load]:
    """Return an expression's loads, but for those whose positions must first be loaded."""
    nodes = scalar.walk([value], stop=lambda node: bool(node.bound_axes))
    return [node for node in nodes if isinstance(node, Load)]


class MultistagePipeline:
    """This is a ring of stages, each with one tile of each operand. Stage numbers wrap around."""

    def __init__(self, block: ThreadBlock, operands: Sequence[TiledOperand], stages: int):
        self.block, self.operands, self.stages = block, operands, stages
        self.sizes = [_count_elements(operand, block.threads) for operand in operands]
        self.buffers = [
            block.b.allocate_scratch(operand.value.type, stages * size, SWIZZLE_BYTES)
            for operand, size in zip(operands, self.sizes)
        ]
        self._direct_loads: dict[int, int] = {}
        """A stage takes so many direct loads of each operand that has any."""

    def get_tiles(self, stage: Expr) -> list[SharedOperand]:
        tiles: list[SharedOperand] = []
        for operand, buffer, size in zip(self.operands, self.buffers, self.sizes):
            lines = _count_lines(operand, self.block.threads)
            skews = _choose_skews(operand, self.block.threads, self.block.gpu)
            tile = SharedTile(buffer, stage % self.stages * size, lines, skews, operand.panel_bytes)
            tiles.append(SharedOperand(operand, tile))
        return tiles

    # ---- Loads

    def start_load(
        self, stage: Expr, point: Point, starts: Sequence[tuple[Expr, Expr]]
    ) -> PendingLoad:
        """Start to fill a stage with each operand's tile from its (mn, k) on. Past k it is zero."""
        pending = PendingLoad()
        for i, (shared, (mn, k)) in enumerate(zip(self.get_tiles(stage), starts)):
            if not self.try_direct_load(i, stage, point, mn, k):
                self._start_tile(shared, point, mn, k, pending)
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_commit()
        return pending

    def wait(self, pending: int) -> None:
        """Wait until the block has filled all but the last `pending` stages that it has begun."""
        self.drain(pending)
        self.block.b.barrier(self.block.threads, shared_only=self.block.gpu.pins_order)

    def drain(self, pending: int = 0) -> None:
        """Wait for this thread's own copies, but for those of the last `pending` stages."""
        if self.block.gpu.has_cp_async:
            self.block.b.async_copy_wait(pending)
        elif loads := sum(self._direct_loads.values()):
            self.block.b.direct_load_wait(min(pending * loads, MAX_PENDING_LOADS))

    def try_direct_load(self, i: int, stage: Expr, point: Point, mn: Expr, k: Expr) -> bool:
        """Start to load operand i's tile straight to a stage, or return False."""
        block, shared = self.block, self.get_tiles(stage)[i]
        operand, tile = shared.operand, shared.tile
        if not can_load_directly(operand, block.gpu):
            return False
        # The lanes land side by side, so each fetches the chunk that the swizzle puts in its place.
        line, element = self._assign_elements(shared)
        size, chunks = 16 // tile.dtype.bytes, tile.panel_bytes // 16
        place = element // size % chunks
        source = element + (tile.swizzle_chunk(block.b, line, place) - place) * size
        here, in_bounds = self._locate(shared, point, mn, k, line, source)
        warp = block.b.bind_variable(block.warp_id, block.threads // block.gpu.warp_size)
        (thread,) = block.thread.vars
        first = tile.linearize(line, element).substitute({thread: warp * block.gpu.warp_size})
        if not block.evaluator.try_async_copy(
            operand.value, here, in_bounds, tile.memory, first, direct=True
        ):
            return False
        self._direct_loads[i] = count_vectors(operand, block.threads)
        return True

    def hold_tile(self, i: int, point: Point, mn: Expr, k: Expr) -> HeldTile:
        """Start to load what operand i's tile is made of into registers."""
        shared, evaluator = self.get_tiles(ZERO)[i], self.block.evaluator
        here, _ = self._locate(shared, point, mn, k, *self._assign_elements(shared))
        loads: dict[Load, LoadedVectors] = {}
        for load in list_plain_loads(shared.operand.value):
            buffer, offset = evaluator.b.argument(load.buffer), load.offset.substitute(here.at)
            loads[load] = evaluator.memory.load_vectors(buffer, offset, here.find_predicate(load))
        return HeldTile(loads)

    def store_held_tile(
        self, i: int, held: HeldTile, stage: Expr, point: Point, mn: Expr, k: Expr
    ) -> None:
        shared, evaluator = self.get_tiles(stage)[i], self.block.evaluator
        line, element = self._assign_elements(shared)
        here, in_bounds = self._locate(shared, point, mn, k, line, element)
        value = evaluator.evaluate_padded(shared.operand.value, here, in_bounds, held.arrange())
        offset = shared.tile.swizzle(self.block.b, line, element)
        evaluator.memory.store(value, shared.tile.memory, offset)

    @staticmethod
    def _locate(
        shared: SharedOperand,
        point: Point,
        mn_start: Expr,
        k_start: Expr,
        line: Expr,
        element: Expr,
    ) -> tuple[Point, Predicate]:
        """Return the operand's point at a place in a tile, and whether its k is in bounds."""
        operand, (mn, k) = shared.operand, shared.orient(line, element)
        here = point.along(operand.mn_axes, mn_start + mn).along(operand.k_axes, k_start + k)
        return here, simplify_predicate([RangeCheck(k_start + k, num_points(operand.k_axes))])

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
        here, in_bounds = self._locate(shared, point, mn_start, k_start, line, element)
        offset = tile.swizzle(self.block.b, line, element)
        may_copy = can_use_cp_async(operand, self.block.gpu)
        if may_copy and evaluator.try_async_copy(
            operand.value, here, in_bounds, tile.memory, offset
        ):
            return
        # Only the loads are emitted now. The arithmetic on them, which would wait, comes later.
        for load in list_plain_loads(operand.value):
            evaluator.evaluate(load, here)

        def store() -> None:
            value = evaluator.evaluate_padded(operand.value, here, in_bounds)
            evaluator.memory.store(value, tile.memory, offset)

        pending.stores.append(store)

    def _assign_elements(self, shared: SharedOperand) -> tuple[Expr, Expr]:
        """Return the (line, element) of all that this thread loads, over the axes of its registers."""
        operand, tile, thread = shared.operand, shared.tile, self.block.thread
        width, chunk_size = tile.panel_bytes // tile.dtype.bytes, 16 // tile.dtype.bytes
        chunks = width // chunk_size
        panel = RegisterAxis("w", ceil_div(operand.line_length, width)).expr
        lines_per_pass = _count_lines_per_pass(operand, self.block.threads)
        in_pass, chunk = thread // chunks, thread % chunks
        if _goes_across_lines(operand, self.block.gpu):
            in_pass, chunk = thread % lines_per_pass, thread // lines_per_pass

        adjacent = _count_adjacent_lines(operand, self.block.threads)
        group = RegisterAxis("x", tile.lines // lines_per_pass // adjacent).expr * lines_per_pass
        line = (group + in_pass) * adjacent + RegisterAxis("y", adjacent).expr
        return line, panel * width + chunk * chunk_size + RegisterAxis("z", chunk_size).expr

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
