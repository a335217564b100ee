"""This kernel multiplies a few rows by narrow weights, as fast as memory gives those.

The weights are the left operand of a warp's matrix instruction, whose k may be in any order that both
operands share. So a lane decodes the 16 bytes that it has copied, and rearranges the rows' terms to
match. A block has up to 8 tiles of 16 columns, which share that work, and each of its warps takes every
so many slices of k:

    start to copy the first slices into a ring;  put the scales in shared memory
    for each step:                              # The rows' terms are loaded a step ahead.
        for each tile:  decode its slice and multiply it;  start to copy a later one in its place
    add up the warps' sums, and store what follows from them

The problem is that of `skinny/`, so a norm may come before, and several products may share the launch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, simplify_predicate
from mixr.algebra.scalar import Load
from mixr.dtypes import f32, i8, i32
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
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.gpu.common.lengths import bound_within, count_tiles
from mixr.schedules.gpu.narrow.decode import Decoder
from mixr.schedules.gpu.narrow.problem import NARROW, NarrowCosts
from mixr.schedules.gpu.narrow.weights import Encoding, NarrowWeights, match_weights
from mixr.schedules.gpu.packing import add_copies
from mixr.schedules.gpu.skinny.ends import (
    branch,
    compute_prologue,
    load_for_outputs,
    locate_columns,
    store_outputs,
)
from mixr.schedules.gpu.skinny.kernel import PAIRS, RING, Place, count_reserved_bytes
from mixr.schedules.gpu.skinny.problem import (
    MAX_NORMED_ELEMENTS,
    VECTOR,
    SkinnyProducts,
)
from mixr.support.lazy_fields import cached_property
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

MMA_ROWS, MAX_ROWS = 8, 32
"""One instruction takes 8 rows, and a block at most 32."""
MAX_TILES = 8
SLOT_BYTES = 1024
"""A tile's slice has two vectors for each lane, which are 64 bytes from each of its columns."""
SCHEDULERS, MAX_RESIDENT = 4, 4
BYTES_IN_FLIGHT = 56 << 10
"""A multiprocessor keeps memory busy with so many. With more, its last arithmetic starts later."""
TILES_PER_COPY = 2
"""So many tiles arrive together, and so hide the latency of each other's instructions."""


@dataclass(frozen=True)
class _Weights:
    """These are the matched weights of each section's two halves, which have one encoding."""

    halves: list[tuple[NarrowWeights, NarrowWeights]]

    @property
    def encoding(self) -> Encoding:
        return self.halves[0][0].encoding

    @cached_property
    def group_size(self) -> int:
        return min(each.group_size for pair in self.halves for each in pair)


def _match_sections(problem: SkinnyProducts) -> _Weights | None:
    halves: list[tuple[NarrowWeights, NarrowWeights]] = []
    for section in problem.sections:
        found = (match_weights(x, n, problem.k) for x, n in zip(section.weights, section.columns))
        first, second = found
        if first is None or second is None:
            return None
        halves.append((first, second))
    return _Weights(halves) if len({x.encoding for pair in halves for x in pair}) == 1 else None


@dataclass(frozen=True)
class _Tiling:
    problem: SkinnyProducts
    weights: _Weights
    gpu: Gpu
    block_m: int
    tiles: int
    k_warps: int
    ring: int = 1

    @property
    def threads(self) -> int:
        return self.k_warps * self.gpu.warp_size

    @property
    def lane_k(self) -> int:
        """A lane's vector has so many levels, and a slice has those of four lanes."""
        return 128 // self.weights.encoding.bits

    @property
    def step_k(self) -> int:
        return self.k_warps * 4 * self.lane_k

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.k.extent, self.step_k)

    @cached_property
    def first_blocks(self) -> list[int]:
        """Each section starts at one of these blocks, and the last number counts those of a row."""
        counts = (ceil_div(x.pairs, PAIRS * self.tiles) for x in self.problem.sections)
        return [0, *accumulate(counts)]

    @property
    def m_tiles(self) -> int:
        return count_tiles(self.problem.row.extent, self.block_m)

    @property
    def held_rows(self) -> int:
        return bound_within(self.problem.row.extent, self.block_m)

    @cached_property
    def shares_rows(self) -> bool:
        """If this holds, the block first computes all the rows into shared memory."""
        rows, *others = self.problem.prologue.stores
        if others or scalar.find_reductions([rows.value]):
            return True
        count = self.problem.row.extent * self.problem.k.extent
        is_small = not sizes.is_symbolic(count) and count <= MAX_NORMED_ELEMENTS
        return is_small and self.m_tiles == 1 and not isinstance(rows.value, Load)

    @property
    def row_pitch(self) -> int:
        return round_up(self.problem.k.extent, 64) + VECTOR

    @property
    def groups(self) -> int:
        """A table has so many entries for each column. They reach the end of the last step."""
        return ceil_div(self.steps * self.step_k, self.weights.group_size)

    @property
    def table_pitch(self) -> int:
        """This puts the entries that a warp reads at once in different banks."""
        return round_up(self.groups, 8) + 4

    @property
    def sum_pitch(self) -> int:
        return 2 * PAIRS * self.tiles + 4

    @property
    def warp_bytes(self) -> int:
        """A warp has its ring in so much shared memory, and at last its sums."""
        sums = self.held_rows * self.sum_pitch * f32.bytes
        return max(self.ring * self.tiles * SLOT_BYTES, sums)

    @property
    def shared_bytes(self) -> int:
        encoding = self.weights.encoding
        entry = sum(x.bytes for x in (encoding.scale_type, encoding.zero_type) if x)
        tables = entry * 2 * PAIRS * self.tiles * self.table_pitch
        rows = 2 * self.held_rows * self.row_pitch if self.shares_rows else 0
        reserved = count_reserved_bytes(self.problem, self.threads)
        return self.k_warps * self.warp_bytes + tables + rows + reserved

    @property
    def registers(self) -> int:
        """A thread has its sums, the rows of two steps, and a batch of tiles."""
        held = self.block_m // MMA_ROWS * (4 * self.tiles + min(self.steps, 2) * self.lane_k // 2)
        encoding = self.weights.encoding
        per_tile = 12 if encoding.bits == 4 and not encoding.zero_type else 20
        return held + per_tile * min(self.tiles, TILES_PER_COPY) + 12

    def estimate_cycles(self, costs: NarrowCosts) -> float:
        gpu, encoding = self.gpu, self.weights.encoding
        blocks = hint(self.m_tiles) * self.first_blocks[-1]
        words = self.tiles * self.steps * max(self.k_warps, 2 * SCHEDULERS) * 8 / SCHEDULERS
        mmas = self.block_m // MMA_ROWS * 4 / encoding.bits
        rows = min(hint(self.problem.row.extent), self.block_m)
        block = words * (costs.streaming_word + mmas * costs.streaming_mma)
        block += 2 * rows * self.problem.k.extent * costs.streaming_row_byte + costs.streaming_block
        pairs = sum(section.pairs for section in self.problem.sections)
        memory = pairs * self.problem.k.extent * encoding.bits / 4
        memory /= costs.bandwidth_share * gpu.bytes_per_cycle
        busiest = ceil_div(blocks, gpu.multiprocessors) * block
        return costs.streaming_start + (busiest**4 + memory**4) ** 0.25  # They overlap imperfectly.


def list_candidates(
    problem: SkinnyProducts, gpu: Gpu, place: Place = Place.FIRST
) -> Iterator[Candidate]:
    """Yield the tilings by estimate. There are none unless all the weights have one narrow encoding."""
    if (weights := _match_sections(problem)) is None:
        return iter(())
    costs, found = load_costs(NarrowCosts, gpu.name), list[tuple[tuple[float, ...], Candidate]]()
    is_early = place != Place.FIRST
    block_m = min(round_up(hint(problem.row.extent), MMA_ROWS), MAX_ROWS)
    for tiles, k_warps in itertools.product(range(1, MAX_TILES + 1), (8, 16, 4)):
        least = _Tiling(problem, weights, gpu, block_m, tiles, k_warps)
        is_idle = k_warps > 4 and least.step_k >= 2 * problem.k.extent
        if is_idle or least.registers > min(gpu.registers_per_block // least.threads, 240):
            continue
        for ring in {min(n, least.steps) for n in (1, 2, 3, 4, 8)}:
            t = _Tiling(problem, weights, gpu, block_m, tiles, k_warps, ring)
            if t.shared_bytes <= gpu.shared_bytes_per_block:
                knobs = {NARROW: 1, "tiles_per_block": tiles, "k_warps": k_warps, RING: ring}
                estimate = CycleEstimate(costs, t.estimate_cycles)
                candidate = Candidate(knobs, partial(_build, t, is_early), estimate)
                found.append(((estimate.cycles, *_rank_ring(t, is_early)), candidate))
    return (candidate for _, candidate in sorted(found, key=lambda pair: pair[0]))


def _rank_ring(t: _Tiling, is_early: bool) -> tuple[float, ...]:
    """Order the tilings of one estimate. A grid that starts early and fits the chip loads all it can."""
    resident = ceil_div(hint(t.m_tiles) * t.first_blocks[-1], t.gpu.multiprocessors)
    has_few_sums = t.tiles <= TILES_PER_COPY and t.block_m == MMA_ROWS and resident == 1
    loads_all = is_early and resident == 1 and t.ring == t.steps
    in_flight = t.ring * t.tiles * t.k_warps * SLOT_BYTES * min(resident, 2)
    return (
        4 * t.shared_bytes > 3 * t.gpu.shared_bytes_per_block,
        t.k_warps != (16 if has_few_sums else 8),
        not loads_all,
        abs(in_flight - BYTES_IN_FLIGHT),
    )


def _build(tiling: _Tiling, is_early: bool) -> ScheduledKernel:
    return add_copies(_Kernel(tiling).build(is_early), tiling.problem.copies, tiling.gpu)


class _Kernel:
    """The register axes are named so that arrays have the order of the instruction's fragments."""

    def __init__(self, tiling: _Tiling):
        self.t = t = tiling
        self.problem, self.encoding, self.b = t.problem, t.weights.encoding, Builder()
        b, self.evaluator = self.b, Evaluator(self.b)
        self.instruction = next(x for x in t.gpu.instructions if x.inputs is self.encoding.dtype)
        self.blocks = t.m_tiles * t.first_blocks[-1]
        self.thread, block = b.thread_id(t.threads), b.block_id(self.blocks)
        self.block, self.first_row = block // t.m_tiles, block % t.m_tiles * t.block_m
        self.warp, self.lane = self.thread // t.gpu.warp_size, self.thread % t.gpu.warp_size
        self.rings = b.allocate_scratch(i8, t.k_warps * t.warp_bytes, 128)
        self.sums = b.alias_scratch(f32, t.k_warps * t.warp_bytes // f32.bytes, offset=0)
        self.tables = {
            name: b.allocate_scratch(x.type, 2 * PAIRS * t.tiles * t.table_pitch)
            for name, x in t.weights.halves[0][0].tables.items()
        }
        self.rows: SSAValue | None = None
        self.row_tile = RegisterAxis("a", t.block_m // MMA_ROWS)
        self.half, self.pair = RegisterAxis("e1", 2), RegisterAxis("e2", 2)
        self.byte, self.term = RegisterAxis("z", 16), RegisterAxis("z", t.lane_k)
        starts = range(0, t.tiles, TILES_PER_COPY)
        self.batches = [range(i, min(i + TILES_PER_COPY, t.tiles)) for i in starts]

    def build(self, is_early: bool) -> ScheduledKernel:
        t, b = self.t, self.b
        if t.gpu.has_pdl and not is_early:
            if t.gpu.wgmma_inputs:
                self._prefetch()
            b.grid_dependency_wait(holds_next=True)
        if not is_early and not t.shares_rows:
            self._load_terms(ZERO)
        self._start_streams()
        if t.gpu.has_pdl and is_early:
            b.grid_dependency_wait(
                holds_next=t.ring < t.steps,
                settled=self.problem.weight_buffers,
            )
        if t.held_rows * PAIRS * t.tiles <= t.threads:
            self._load_for_outputs()
        if t.shares_rows:
            self._fill_rows()
            b.barrier(t.threads)
            terms = IterArg(self._load_terms(ZERO))
        else:
            terms = IterArg(self._load_terms(ZERO))
            b.barrier(t.threads)
        axes = [self.row_tile, self.half, self.pair]
        accs = [IterArg(b.constant(f32, 0, axes)) for _ in range(t.tiles)]
        with b.loop(t.steps, [*accs, terms]) as step:
            current = terms.value
            if t.steps > 1:
                terms.value = self._load_terms(step + 1)
            if t.gpu.has_pdl and t.ring < t.steps:
                with branch(self.b, RangeCheck(step - (t.steps - t.ring), 1)):
                    b.launch_dependents()
            self._multiply_step(step, current, accs)
        b.async_copy_wait(0)
        self._publish_sums([acc.value for acc in accs])
        self._store_outputs()
        min_blocks = min(MAX_RESIDENT, t.gpu.registers_per_block // (t.registers * t.threads))
        unit = self.encoding.dtype.name
        return ScheduledKernel(b, self.blocks, t.threads, unit=unit, min_blocks=min_blocks)

    def _list_sections(self) -> Iterator[tuple[int, Expr, RangeCheck]]:
        """Yield each section's number, the block's first pair there, and the check that it is in it."""
        for number, (first, end) in enumerate(itertools.pairwise(self.t.first_blocks)):
            own = self.block - first
            yield number, own * self.t.tiles * PAIRS, RangeCheck(own, end - first)

    def _locate_vector(self, step: Expr) -> Expr:
        """Return the number of a lane's vector along k."""
        return (step * self.t.k_warps + self.warp) * 4 + self.lane % 4

    def _locate_slot(self, step: Expr, tile: int, half: Expr) -> Expr:
        slot = (step % self.t.ring * self.t.tiles + tile) * SLOT_BYTES + half * (SLOT_BYTES // 2)
        return self.warp * self.t.warp_bytes + slot + self.lane * self.byte.extent + self.byte.expr

    # ---- The weights

    def _prefetch(self) -> None:
        """Ask L2 for the tables and the first slices, which an earlier launch may yet write.

        A thread takes a column.
        """
        t, pair = self.t, self.thread // 2
        for number, first_pair, check in self._list_sections():
            columns = locate_columns(self.problem.sections[number], first_pair + pair)
            for half, weights in enumerate(t.weights.halves[number]):
                is_own = RangeCheck(pair, PAIRS * t.tiles), RangeCheck(self.thread % 2 - half, 1)
                with branch(self.b, check, *is_own):
                    for load in scalar.find_loads(weights.tables.values()):
                        self._prefetch_row(load, columns, weights.group, weights.group.extent)
                    count = min(
                        weights.byte.extent,
                        t.ring * t.k_warps * 4 * self.byte.extent,
                    )
                    self._prefetch_row(weights.get_bytes(), columns, weights.byte, count)

    def _prefetch_row(self, load: Load, columns: Point, axis: Var, count: int) -> None:
        """Prefetch the first elements of a load along an axis, if those are whole vectors."""
        b, point = self.b, columns.along([axis], ZERO)
        start, vector = load.offset.substitute(point.at), self.byte.extent // load.type.bytes
        is_aligned = math.gcd(start.alignment, count) % vector == 0
        if load.offset.stride(axis) == 1 and is_aligned and not load.predicate:
            when = b.test_predicate(point.find_predicate(load))
            b.bulk_prefetch(b.argument(load.buffer), b.index(start), count, when=when)

    def _start_streams(self) -> None:
        """Fill the ring and the tables. The tables' loads go first, since they are needed first."""
        t, b = self.t, self.b
        for number, first_pair, check in self._list_sections():
            with branch(self.b, check):
                for name, half, point in self._list_entries(number, first_pair):
                    for load in scalar.find_loads([t.weights.halves[number][half].tables[name]]):
                        self.evaluator.evaluate(load, point)
                b.sync_warp()  # Otherwise ptxas starts those loads after the copies.
                for step, batch in itertools.product(range(t.ring), self.batches):
                    self._start_copies(number, first_pair, ZERO + step, batch)
                    b.async_copy_commit()
                pair, group, exists = self._share_entries()
                for name, half, point in self._list_entries(number, first_pair):
                    entry = t.weights.halves[number][half].tables[name]
                    offset = (half * PAIRS * t.tiles + pair) * t.table_pitch + group
                    value = self.evaluator.evaluate(entry, point)
                    self.evaluator.memory.store(value, self.tables[name], offset, exists)

    def _share_entries(self) -> tuple[Expr, Expr, tuple[RangeCheck, ...]]:
        """Return the pairs and the groups whose entries a thread fills, and where those exist."""
        t = self.t
        vector = RegisterAxis("z", math.gcd(t.groups, 4))
        per_pair = t.groups // vector.extent
        lanes = min(next_power_of_two(per_pair), t.gpu.warp_size)
        across = RegisterAxis("y", ceil_div(per_pair, lanes))
        down = RegisterAxis("x", ceil_div(PAIRS * t.tiles * lanes, t.threads))
        pair = down.expr * (t.threads // lanes) + self.thread // lanes
        group = (across.expr * lanes + self.thread % lanes) * vector.extent + vector.expr
        checks = RangeCheck(pair, PAIRS * t.tiles), RangeCheck(group, t.groups)
        return pair, group, simplify_predicate(checks)

    def _list_entries(self, number: int, first_pair: Expr) -> Iterator[tuple[str, int, Point]]:
        pair, group, _ = self._share_entries()
        columns = locate_columns(self.problem.sections[number], first_pair + pair)
        for half, weights in enumerate(self.t.weights.halves[number]):
            own = group // (weights.group_size // self.t.weights.group_size)
            for name in self.tables:
                yield name, half, columns.along([weights.group], own)

    def _start_copies(self, number: int, first_pair: Expr, step: Expr, tiles: range) -> None:
        position = self._locate_vector(step) * self.byte.extent + self.byte.expr
        for tile, (half, weights) in itertools.product(
            tiles, enumerate(self.t.weights.halves[number])
        ):
            pair = first_pair + tile * PAIRS + self.lane // 4
            point = locate_columns(self.problem.sections[number], pair)
            load, into = weights.get_bytes(), self._locate_slot(step, tile, ZERO + half)
            point = point.along([weights.byte], position)
            has_begun = self.evaluator.try_async_copy(load, point, (), self.rings, into)
            assert has_begun

    def _decode(self, step: Expr, tile: int) -> Value:
        """Return a tile's fragments. A word's level i is paired with the one in its other half."""
        t, b, memory, bits = self.t, self.b, self.evaluator.memory, self.encoding.bits
        word, decoder = RegisterAxis("d", 4), Decoder(self.encoding, self.pair)
        loaded = memory.load(self.rings, self._locate_slot(step, tile, self.half.expr))
        in_order = RegisterAxis("z", word.extent)
        words = b.reinterpret(loaded, i32, (self.half, in_order)).take({in_order: word.expr})
        k = self._locate_vector(step) * t.lane_k + word.expr * (32 // bits)
        line = (self.half.expr * t.tiles + tile) * PAIRS + self.lane // 4
        offset = line * t.table_pitch + k // t.weights.group_size
        tables = {name: memory.load(table, offset) for name, table in self.tables.items()}
        if "scale" in tables and (
            inside := simplify_predicate([RangeCheck(k, self.problem.k.extent)])
        ):
            tables["scale"] = b.test_predicate(inside).select(tables["scale"], 0)
        parts: list[Value] = []
        for start in range(0, 16, bits):
            shift = start % 8 if decoder.reaches(start % 8) else 0
            moved = words >> start - shift if start > shift else words
            parts.append(decoder.decode(moved, (shift, shift), tables))
        return b.concat(parts, (RegisterAxis("c", len(parts)), word, self.half, self.pair))

    def _multiply_step(self, step: Expr, terms: Value, accs: Sequence[IterArg]) -> None:
        t, b = self.t, self.b
        per_word = 32 // self.encoding.bits
        level, word = RegisterAxis("c", per_word // 2), RegisterAxis("d", 4)
        eight = RegisterAxis("e0", 2)
        for batch in self.batches:
            b.async_copy_wait(t.ring * len(self.batches) - 1)
            decoded = [self._decode(step, tile) for tile in batch]
            for i, first in itertools.product(range(word.extent), range(0, level.extent, 2)):
                own: dict[Var, Expr] = {word: ZERO + i, level: eight.expr + first}
                k = i * per_word + own[level] + self.pair.expr * level.extent
                rows = terms.take({self.term: k})
                for tile, weights in zip(batch, decoded):
                    acc, name = accs[tile], self.instruction.name
                    acc.value = b.mma(weights.take(own), rows, acc.value, instruction=name)
            if t.ring < t.steps:
                for number, first_pair, check in self._list_sections():
                    with branch(self.b, check, RangeCheck(step + t.ring, t.steps)):
                        self._start_copies(number, first_pair, step + t.ring, batch)
            b.async_copy_commit()

    # ---- The rows

    def _fill_rows(self) -> None:
        t, b, problem = self.t, self.b, self.problem
        self.rows = b.allocate_scratch(self.encoding.dtype, problem.row.extent * t.row_pitch)
        compute_prologue(
            b, problem, t.gpu, self.rows, t.row_pitch, self.block, self.thread, t.threads
        )

    def _load_terms(self, step: Expr) -> Value:
        """Return the rows' terms that meet a lane's vector. Past the end of k they are zeros."""
        t, problem = self.t, self.problem
        row = self.first_row + self.row_tile.expr * MMA_ROWS + self.lane // 4
        if t.m_tiles == 1 and problem.row.extent == 1:
            row = ZERO
        k = self._locate_vector(step) * t.lane_k + self.term.expr
        inside = RangeCheck(k, problem.k.extent)
        if self.rows:
            exists = simplify_predicate([inside, RangeCheck(row, problem.row.extent)])
            terms = self.evaluator.memory.load(self.rows, row * t.row_pitch + k, exists)
        else:
            point = Point().along([problem.row], row).along([problem.k], k)
            value = problem.prologue.stores[0].value
            terms = self.evaluator.evaluate_padded(value, point, simplify_predicate([inside]))
        return terms.broadcast([self.row_tile, self.term])

    # ---- The results

    def _publish_sums(self, accs: Sequence[Value]) -> None:
        t, memory = self.t, self.evaluator.memory
        row = self.row_tile.expr * MMA_ROWS + self.lane % 4 * 2 + self.pair.expr
        start = self.warp * (t.warp_bytes // f32.bytes) + row * t.sum_pitch + self.half.expr
        self.b.sync_warp()
        for tile, acc in enumerate(accs):
            offset = start + (tile * PAIRS + self.lane // 4) * 2
            memory.store(acc, self.sums, offset, simplify_predicate([RangeCheck(row, t.held_rows)]))
        self.b.barrier(t.threads)

    def _locate_outputs(self, number: int, first_pair: Expr, place: Expr) -> Point:
        pairs = PAIRS * self.t.tiles
        point = locate_columns(self.problem.sections[number], first_pair + place % pairs)
        return point.along([self.problem.row], self.first_row + place // pairs)

    def _load_for_outputs(self) -> None:
        for number, first_pair, _ in self._list_sections():
            point = self._locate_outputs(number, first_pair, self.thread)
            load_for_outputs(self.evaluator, self.problem.sections[number], point)

    def _store_outputs(self) -> None:
        t, b, evaluator, pairs = self.t, self.b, self.evaluator, PAIRS * self.t.tiles
        part, half = RegisterAxis("w", t.k_warps), RegisterAxis("z", 2)
        with b.loop(ceil_div(t.held_rows * pairs, t.threads)) as turn:
            place = turn * t.threads + self.thread
            is_row = RangeCheck(self.first_row + place // pairs, self.problem.row.extent)
            with branch(self.b, RangeCheck(place, t.held_rows * pairs), is_row):
                at = place // pairs * t.sum_pitch + place % pairs * 2 + half.expr
                at += part.expr * (t.warp_bytes // f32.bytes)
                sums = evaluator.memory.load(self.sums, at).reduce("arith.addf", [part])
                for number, first_pair, check in self._list_sections():
                    point = self._locate_outputs(number, first_pair, place)
                    with branch(b, check):
                        store_outputs(evaluator, self.problem.sections[number], point, sums)
