"""This kernel streams the weights of a few rows' products, as fast as memory gives them.

A tile is 8 pairs of columns, whose weights are the 16 rows of a matrix instruction. Each warp takes
every so many slices of k, through a ring of its own in shared memory, so the main loop has no barrier:

    fill the ring                         # The launch before this one may still run.
    wait for it;  norm the rows into shared memory
    for each tile:
        for each slice:  multiply it, and start to copy a later one in its place
        add up the warps' sums, and store what follows from them

The next launch may start once this one's last copies have, so that memory does not idle between the two.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, simplify_predicate
from mixr.dtypes import f32, i32
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    round_up,
)
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.gpu.gated_products import MmaTile
from mixr.schedules.gpu.packing import add_copies
from mixr.schedules.gpu.skinny.ends import (
    branch,
    compute_prologue,
    load_for_outputs,
    locate_columns,
    share_rows,
    store_outputs,
)
from mixr.schedules.gpu.skinny.problem import VECTOR, Section, SkinnyProducts
from mixr.targets import Gpu

RING = "ring"
"""Only this schedule has the knob, which counts the stages of a warp's ring."""
PAIRS, TILE_ROWS, SLICE = 8, 16, 64
"""A slice has a line of 128 bytes from each row of a tile."""
STAGE, MMA_ROWS = TILE_ROWS * SLICE, 8
HALF = RegisterAxis("y", 2)
"""A lane multiplies a vector from each half of a line."""
ROW_PADDING = 32
"""With it, the two rows that eight lanes read at once lie in different banks."""
MAX_HELD_REGISTERS = 128
"""A thread may keep its terms of the rows in so many registers, which leaves shared memory to the ring."""
RESERVE_BYTES = 4096
"""At least so much shared memory is left for a norm's all-reduces, and for alignment."""


def count_reserved_bytes(problem: SkinnyProducts, threads: int) -> int:
    """Return the shared memory to leave for the norm. Each reduction has a slot for each thread."""
    reductions = scalar.find_reductions(problem.prologue.roots)
    return max(RESERVE_BYTES, threads * sum(max(4, x.type.bytes) for x in reductions))


@dataclass(frozen=True)
class _Tiling:
    problem: SkinnyProducts
    gpu: Gpu
    k_warps: int
    ring: int
    tiles_per_block: int
    lead: int
    """The next launch may start so many steps before this one's last copy."""
    rows_in_registers: int = 0

    @property
    def threads(self) -> int:
        return self.k_warps * self.gpu.warp_size

    @property
    def steps(self) -> int:
        """A tile takes so many steps, in each of which every warp multiplies a slice."""
        return ceil_div(self.problem.k.extent, self.k_warps * SLICE)

    @property
    def first_tiles(self) -> list[int]:
        """Each section starts at one of these tiles, and the last number counts them all."""
        return [0, *accumulate(ceil_div(x.pairs, PAIRS) for x in self.problem.sections)]

    @property
    def blocks(self) -> int:
        return ceil_div(self.first_tiles[-1], self.tiles_per_block)

    @property
    def stages(self) -> int:
        return min(self.ring, self.steps * self.tiles_per_block)

    @property
    def trigger(self) -> int:
        """The next launch may start after this step. With -1 it may after the wait, and with less at once."""
        return self.steps * self.tiles_per_block - self.stages - self.lead - 1

    @property
    def pitch(self) -> int:
        return round_up(self.problem.k.extent, SLICE) + ROW_PADDING

    @property
    def shared_bytes(self) -> int:
        rows, sums = self.problem.row.extent, self.k_warps * TILE_ROWS * f32.bytes
        held = 0 if self.rows_in_registers else 2 * self.pitch
        return 2 * self.k_warps * self.stages * STAGE + rows * (held + sums)

    @property
    def can_hold_rows(self) -> bool:
        """Tell whether the rows are elementwise, and each thread's terms of them fit its registers."""
        spec = self.problem.prologue
        registers = self.steps * ceil_div(self.problem.row.extent, MMA_ROWS) * VECTOR
        most = min(MAX_HELD_REGISTERS, self.gpu.registers_per_block // self.threads // 2)
        return (
            registers <= most and len(spec.stores) == 1 and not scalar.find_reductions(spec.roots)
        )

    @property
    def fits(self) -> bool:
        room = self.gpu.shared_bytes_per_block - count_reserved_bytes(self.problem, self.threads)
        return self.shared_bytes <= room and (self.can_hold_rows or not self.rows_in_registers)


class Place(IntEnum):
    """A launch's place in its call says how soon it may read its weights, and let the next launch start."""

    FIRST = 0
    """Earlier work may yet write the weights. Until that has ended, it lets no later launch start."""
    LATER = 1
    AFTER_GAP = 2
    """The kernel before it leaves memory idle, as an attention over a short cache does."""


def list_candidates(problem: SkinnyProducts, gpu: Gpu, place: Place) -> Iterator[Candidate]:
    """Yield the tilings that fit. Short blocks even out best, so each takes few tiles by default."""
    rows, slices = problem.row.extent, ceil_div(problem.k.extent, SLICE)
    least = next_power_of_two(ceil_div(rows * PAIRS, gpu.warp_size))
    warps = max(least, min(8, next_power_of_two(slices)))
    if rows <= 2 and slices >= 32:  # Twice the warps finish the norm and the sums sooner.
        warps = 16
    rings = 32 // warps, 24 // warps
    tiles = _Tiling(problem, gpu, warps, 1, 1, 0).first_tiles[-1]
    resident = (
        gpu.shared_bytes_per_block // _Tiling(problem, gpu, warps, rings[1], 1, 0).shared_bytes
    )
    persistent = [ceil_div(tiles, n * gpu.multiprocessors) for n in (max(1, resident), 1, 2)]
    # Each block reads all the rows, which must be little beside its weights.
    usual = persistent[0] if resident < 2 else min(persistent[0], ceil_div(rows, 4))

    def build(**knobs: int) -> ScheduledKernel:
        kernel = _SkinnyKernel(_Tiling(problem, gpu, **knobs), place != Place.FIRST).build()
        return add_copies(kernel, problem.copies, gpu)

    def count_resident(ring: int) -> int:
        tiling = _Tiling(problem, gpu, warps, ring, usual, 0)
        return min(3, gpu.shared_bytes_per_block // tiling.shared_bytes)

    # A block that is alone on its multiprocessor needs a long ring.
    holds_rows = resident < 2 and _Tiling(problem, gpu, warps, 1, 1, 0).can_hold_rows
    ring = 12 if holds_rows else max(rings[0], max(2, rings[1]), key=count_resident)
    # If all its copies start at once, memory is free for the next launch from the beginning.
    first = _Tiling(problem, gpu, warps, ring, usual, 0)
    is_brief = first.steps * usual <= ring and first.blocks <= 2 * gpu.multiprocessors
    candidates = enumerate_candidates(
        build,
        k_warps=(warps, *(n for n in (4, 8, 16) if n >= least)),
        ring=(ring, 8, 6, 4, 3, 2),
        tiles_per_block=(usual, 1, 2, 4, *persistent),
        lead=(2 * (is_brief or place == Place.AFTER_GAP), 0, 2),
        rows_in_registers=(holds_rows, not holds_rows),
    )
    return (each for each in candidates if _Tiling(problem, gpu, **each.knobs).fits)


class _SkinnyKernel:
    def __init__(self, tiling: _Tiling, is_early: bool):
        self.t, self.problem, self.is_early = tiling, tiling.problem, is_early
        t, self.b = tiling, Builder()
        self.evaluator, self.dtype = Evaluator(self.b), t.problem.prologue.stores[0].value.type
        exact = (x for x in t.gpu.instructions if x.inputs is self.dtype)
        self.mma = MmaTile(next(exact))
        self.thread, self.block = self.b.thread_id(t.threads), self.b.block_id(t.blocks)
        self.warp, self.lane = self.thread // t.gpu.warp_size, self.thread % t.gpu.warp_size
        rows = t.problem.row.extent
        self.rings = self.b.allocate_scratch(self.dtype, t.k_warps * t.stages * STAGE, 128)
        self.rows = self.b.allocate_scratch(
            self.dtype, 1 if t.rows_in_registers else rows * t.pitch
        )
        self.sums = self.b.allocate_scratch(f32, t.k_warps * rows * TILE_ROWS)

    def build(self) -> ScheduledKernel:
        t, b = self.t, self.b
        if not self.is_early:
            self._wait_for_earlier_launches()
        for step in range(t.stages):
            self._start_copy(ZERO + step)
        if self.is_early:
            self._wait_for_earlier_launches()
        if t.tiles_per_block == 1:
            self._load_for_outputs(self.block)
        if t.rows_in_registers:  # The main loop finds these loads made.
            for step in range(t.steps):
                self._load_terms(ZERO + step)
        else:
            self._fill_rows()
        count = b.index((t.first_tiles[-1] - 1 - self.block) // t.blocks + 1, i32)
        if t.tiles_per_block == 1:
            self._compute_tile(ZERO)
        else:
            with b.for_range(b.constant(i32, 0), count) as turn:
                self._compute_tile(b.bind_variable(turn, t.tiles_per_block))
        return ScheduledKernel(b, t.blocks, t.threads, unit=self.mma.unit)

    def _wait_for_earlier_launches(self) -> None:
        if self.t.gpu.has_pdl:
            holds_next = self.t.trigger >= -1 or not self.is_early
            settled = self.problem.weight_buffers if self.is_early else ()
            self.b.grid_dependency_wait(holds_next=holds_next, settled=settled)

    def _list_sections(self, tile: Expr) -> Iterator[tuple[Section, Expr, RangeCheck]]:
        """Yield each section that a tile may be in, with its number there, and the check that it is."""
        firsts = self.t.first_tiles
        for section, first, end in zip(self.problem.sections, firsts, firsts[1:]):
            if not (check := RangeCheck(tile - first, end - first)).never:
                yield section, tile - first, check

    def _locate_in_ring(self, step: Expr, row: Expr, vector: Expr) -> Expr:
        """The vectors of odd rows are rotated by half a line, which keeps reads free of bank conflicts."""
        stage = self.warp * self.t.stages + step % self.t.stages
        return stage * STAGE + row * SLICE + (vector + row % 2 * 4) % 8 * VECTOR

    def _locate_slice(self, step: Expr) -> Expr:
        return (step % self.t.steps * self.t.k_warps + self.warp) * SLICE

    def _start_copy(self, step: Expr) -> None:
        """Start to copy the warp's slice of a step, which counts through all the block's tiles."""
        t, element = self.t, self.mma.vector.expr
        pair = RegisterAxis("y", 2).expr * 4 + self.lane // 8
        k = self._locate_slice(step) + self.lane % 8 * VECTOR + element
        for section, tile, check in self._list_sections(step // t.steps * t.blocks + self.block):
            with branch(self.b, check):
                tile = self.b.bind_variable(self.b.index(tile), check.limit)
                point = locate_columns(section, tile * PAIRS + pair)
                point = point.along([self.problem.k], k)
                for half, weights in enumerate(section.weights):
                    into = self._locate_in_ring(step, half * PAIRS + pair, self.lane % 8) + element
                    has_begun = self.evaluator.try_async_copy(weights, point, (), self.rings, into)
                    assert has_begun
        self.b.async_copy_commit()

    def _fill_rows(self) -> None:
        t, b, problem = self.t, self.b, self.problem
        if len(problem.prologue.stores) == 1 and self._try_to_copy_rows():
            b.async_copy_commit()
            b.async_copy_wait(0)
        else:
            compute_prologue(
                b, problem, t.gpu, self.rows, t.pitch, self.block, self.thread, t.threads
            )
        b.barrier(t.threads)

    def _try_to_copy_rows(self) -> bool:
        """Copy many rows by cp.async, which has them all on their way at once."""
        problem, rows = self.problem, self.problem.prologue.stores[0].value
        point, partition = share_rows(problem, self.thread, self.t.threads)
        step = partition.threads * VECTOR
        is_dense = isinstance(rows, scalar.Load) and rows.offset.stride(problem.k) == 1
        if not is_dense or problem.k.extent % step or problem.k.extent <= step * partition.unroll:
            return False
        k = RegisterAxis("y", problem.k.extent // step).expr * step
        point = point.along([problem.k], k + partition.rank * VECTOR + self.mma.vector.expr)
        with branch(self.b, *point.in_bounds):
            into = (problem.row.expr * self.t.pitch + problem.k.expr).substitute(point.at)
            return self.evaluator.try_async_copy(rows, point, (), self.rows, into)

    def _compute_tile(self, turn: Expr) -> None:
        t, b, mma, memory = self.t, self.b, self.mma, self.evaluator.memory
        rows, tile = self.problem.row.extent, turn * t.blocks + self.block
        self._load_for_outputs(tile)
        accs = [IterArg(b.constant(f32, 0, [mma.acc_axis])) for _ in range(ceil_div(rows, mma.n))]
        if t.rows_in_registers or t.steps * t.tiles_per_block == t.stages:
            for step in range(t.steps):
                self._multiply(turn * t.steps + step, accs)
        else:
            with b.loop(t.steps, accs) as step:
                self._multiply(turn * t.steps + step, accs)

        if t.tiles_per_block > 1:  # The last tile's sums have been read.
            b.barrier(t.threads)
        line, row = (mma.instruction.d.locate(x, self.lane, mma.acc_axis.expr) for x in "mn")
        for number, acc in enumerate(accs):
            own = number * mma.n + row
            at = (self.warp * rows + own) * TILE_ROWS + line % PAIRS * 2 + line // PAIRS
            memory.store(acc.value, self.sums, at, simplify_predicate([RangeCheck(own, rows)]))
        b.barrier(t.threads)
        self._store_outputs(tile)

    def _load_terms(self, step: Expr) -> list[Value]:
        """Return a thread's terms of a step, for each matrix instruction's rows."""
        problem, (_, first, lane_along_k) = self.problem, self.mma.locate_operands(self.lane)
        k = (
            self._locate_slice(step)
            + (HALF.expr * 4 + lane_along_k) * VECTOR
            + self.mma.vector.expr
        )
        inside, count = simplify_predicate([RangeCheck(k, problem.k.extent)]), problem.row.extent
        rows = [(first + start) % count for start in range(0, count, MMA_ROWS)]
        if not self.t.rows_in_registers:
            return [
                self.evaluator.memory.load(self.rows, x * self.t.pitch + k, inside) for x in rows
            ]
        points = (Point().along([problem.row], row).along([problem.k], k) for row in rows)
        value = problem.prologue.stores[0].value
        terms = (self.evaluator.evaluate_padded(value, point, inside) for point in points)
        return [each.broadcast([HALF, self.mma.vector]) for each in terms]

    def _multiply(self, step: Expr, accs: list[IterArg]) -> None:
        """Multiply a step's slice. Past the end of k, both factors are zeros."""
        t, b, mma, memory = self.t, self.b, self.mma, self.evaluator.memory
        (line, _, lane_along_k), half = mma.locate_operands(self.lane), HALF
        vector = half.expr * 4 + lane_along_k
        b.async_copy_wait(t.stages - 1)
        b.sync_warp()
        weights = memory.load(
            self.rings, self._locate_in_ring(step, line, vector) + mma.vector.expr
        )
        for acc, rows in zip(accs, self._load_terms(step)):
            for i in range(half.extent):
                lhs, rhs = (x.take({half: ZERO + i}) for x in (weights, rows))
                acc.value = mma.multiply(lhs, rhs, acc.value)
        if t.stages == t.steps * t.tiles_per_block:
            b.async_copy_commit()
            return
        b.sync_warp()
        self._start_copy(step + t.stages)
        if t.gpu.has_pdl and t.trigger >= 0:
            with branch(self.b, RangeCheck(step - t.trigger, 1)):
                b.launch_dependents()

    def _locate_outputs(self, section: Section, tile: Expr) -> Point:
        point = locate_columns(section, tile * PAIRS + self.thread % PAIRS)
        return point.along([self.problem.row], self.thread // PAIRS)

    def _load_for_outputs(self, tile: Expr) -> None:
        for section, own, _ in self._list_sections(tile):
            load_for_outputs(self.evaluator, section, self._locate_outputs(section, own))

    def _store_outputs(self, tile: Expr) -> None:
        b, evaluator, rows = self.b, self.evaluator, self.problem.row.extent
        part, half = RegisterAxis("w", self.t.k_warps), RegisterAxis("z", 2)
        with branch(self.b, RangeCheck(self.thread, rows * PAIRS)):
            at = part.expr * rows * TILE_ROWS + self.thread * 2 + half.expr
            sums = evaluator.memory.load(self.sums, at).reduce("arith.addf", [part])
            for section, own, check in self._list_sections(tile):
                with branch(b, check):
                    store_outputs(evaluator, section, self._locate_outputs(section, own), sums)
