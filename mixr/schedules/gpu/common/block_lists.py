"""Under a mask that depends on data, launches before the attention list the blocks that each tile visits.

1. The mask's samples give each block's state: hidden, masked or full. A reduction stores those, unless
   the samples are so few that the next launch takes them itself.
2. A warp for each tile compacts the states into a list: the masked blocks and then the full ones, each
   from the last to the first. Batches that share a mask, as heads usually do, share their lists.
3. If a persistent kernel asks for it, the tiles are sorted by the lengths of their lists.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import MapReduce, Store
from mixr.algebra.scalar import Load, Reduce, Scalar, apply, cast, constant
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.conditions import FALSE, either
from mixr.schedules.common.data_masks import DataMask
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.masks import KvBlockRange
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.gpu import map_reduce
from mixr.schedules.gpu.common.block import ThreadBlock

HIDDEN, MASKED, FULL = range(3)
MASKED_COUNT, COUNT, FIRST_ENTRY = range(3)
"""A list starts with these fields. An empty one has block 0 as its first entry all the same."""
MAX_UNROLLED_SAMPLES = 8
SORTING_THREADS = 128


@dataclass(frozen=True)
class ListedRange(KvBlockRange):
    """Iteration i reads the block at `start + i` in the lists. `last_block` is that of iteration 0."""

    start: Value


class BlockLists:
    """This builds the launches that make the lists, and the code by which the attention reads them."""

    def __init__(self, block: ThreadBlock, mask: DataMask, block_m: int, block_n: int):
        self.block, self.launches = block, Launches()
        self.samples = samples = mask.sample_blocks(block_m, block_n)
        self.batch = tuple(axis for axis in mask.spec.batch if axis in samples.vars)
        self.rows = (*self.batch, samples.tile) if self.varies_by_tile else self.batch
        """Each point of these axes has a list."""
        self.stride = FIRST_ENTRY + samples.block.extent
        self.lists = self.launches.allocate(i32, num_points(self.rows) * self.stride)
        self.launches.add(self._build_lists(self._prepare_states()))
        self._order: SSAValue | None = None

    @property
    def varies_by_tile(self) -> bool:
        return self.samples.tile in self.samples.vars

    # ---- The earlier launches

    def _prepare_states(self) -> Scalar:
        """Return a block's state, as an expression without reductions."""
        samples = self.samples
        axes = tuple(axis for axis in (samples.row, samples.column) if axis in samples.vars)
        is_unrolled = num_points(axes) <= MAX_UNROLLED_SAMPLES

        def test_any(condition: Scalar) -> Scalar:
            if not is_unrolled:
                most = Reduce(i32, "arith.maxsi", axes, cast(condition, i32))
                return apply("arith.cmpi", most, constant(i32, 0), flag="ne")
            points = product(*([ZERO + i for i in range(axis.extent)] for axis in axes))
            each = (scalar.substitute(condition, dict(zip(axes, at))) for at in points)
            return reduce(either, each, FALSE)

        hidden, masked, full = (constant(i32, state) for state in (HIDDEN, MASKED, FULL))
        shown = apply("arith.select", test_any(samples.may_hide), masked, full)
        state = apply("arith.select", test_any(samples.may_show), shown, hidden)
        if is_unrolled:
            return state
        pairs = tuple(axis for axis in (*self.rows, samples.block) if axis.extent != 1)
        states = self.launches.allocate(i32, num_points(pairs))
        spec = MapReduce((Store(state, states, flatten(pairs)),), pairs, ())
        self.launches.add(next(map_reduce.list_candidates(spec, self.block.gpu)).build())
        return Load(i32, states, flatten(pairs), ())

    def _begin_launch(self, threads: int, blocks: int) -> ThreadBlock:
        block = ThreadBlock(self.block.gpu, threads, blocks)
        if block.gpu.has_pdl:
            block.b.grid_dependency_wait()
        return block

    def _build_lists(self, state: Scalar) -> ScheduledKernel:
        lanes, blocks = self.block.gpu.warp_size, self.samples.block.extent
        warp = self._begin_launch(lanes, num_points(self.rows))
        b, row, start = warp.b, Point().along(self.rows, warp.block_id), warp.block_id * self.stride

        def classify(chunk: Expr) -> tuple[Expr, Value, Value]:
            """Return this lane's block, and a 1 for its being masked, and for its being full."""
            from_last = chunk * lanes + warp.lane
            number = blocks - 1 - from_last
            found = warp.evaluator.evaluate(state, row.along([self.samples.block], number))
            is_shown = (found > HIDDEN) & (b.index(from_last) < blocks)
            # The last block may be ragged, so it must come first. It therefore counts as masked.
            is_full = is_shown & found.equals(FULL) & (b.index(from_last) > 0)
            return number, (is_shown ^ is_full).to(i32), is_full.to(i32)

        def store(value: Value, field: Expr, condition: Value) -> None:
            with b.if_then(condition):
                warp.evaluator.memory.store(value, b.argument(self.lists), start + field)

        masked_end, full_end = (IterArg(b.constant(i32, 0)) for _ in range(2))
        with b.loop(ceil_div(blocks, lanes), [full_end]) as chunk:
            full_end.value += _scan_lanes(warp, classify(chunk)[1])[1]
        with b.loop(ceil_div(blocks, lanes), [masked_end, full_end]) as chunk:
            number, is_masked, is_full = classify(chunk)
            masked_before, masked_total = _scan_lanes(warp, is_masked)
            full_before, full_total = _scan_lanes(warp, is_full)
            place = (is_full > 0).select(
                full_end.value + full_before, masked_end.value + masked_before
            )
            entry = FIRST_ENTRY + b.bind_variable(place, blocks)
            store(b.index(number, i32), entry, is_masked + is_full > 0)
            masked_end.value += masked_total
            full_end.value += full_total
        is_first_lane = b.index(warp.lane).equals(0)
        store(masked_end.value, ZERO + MASKED_COUNT, is_first_lane)
        store(full_end.value, ZERO + COUNT, is_first_lane)
        store(b.constant(i32, 0), ZERO + FIRST_ENTRY, is_first_lane & full_end.value.equals(0))
        return warp.finish("")

    def sort_tiles(self) -> None:
        """Add the launch that sorts each batch's tiles. A tile's rank counts those with shorter lists."""
        rows, tiles = num_points(self.rows), self.samples.tile.extent
        self._order = self.launches.allocate(i32, rows)
        block = self._begin_launch(SORTING_THREADS, ceil_div(rows, SORTING_THREADS))
        b, memory = block.b, block.evaluator.memory
        row = block.block_id * SORTING_THREADS + block.thread
        exists = simplify_predicate([RangeCheck(row, rows)])
        first, tile = row // tiles * tiles, b.index(row % tiles, i32)

        def count_blocks(of: Expr) -> Value:
            return memory.load(b.argument(self.lists), of * self.stride + COUNT, exists)

        own, rank = count_blocks(row), IterArg(b.constant(i32, 0))
        with b.loop(tiles, [rank]) as other:
            breaks_tie = (b.index(other, i32) < tile).to(i32)
            rank.value += (count_blocks(first + other) < own + breaks_tie).to(i32)
        place = first + b.bind_variable(rank.value, tiles)
        memory.store(tile, b.argument(self._order), place, exists)
        self.launches.add(block.finish(""))

    def add_launches(self, attention: ScheduledKernel) -> ScheduledKernel:
        self.launches.add(attention)
        return self.launches.finish_with_last_as_main()

    # ---- In the attention

    def _locate_row(self, batch: Point, tile: Expr) -> Expr:
        at: dict[Var, Expr] = {**batch.at, self.samples.tile: tile}
        return flatten(self.rows).substitute(at)

    def find_tile(self, batch: Point, rank: Expr) -> Expr:
        """Return the tile of a batch that has this rank, from the shortest list to the longest."""
        if self._order is None:
            return rank
        b = self.block.b
        tile = self.block.look_up(b.argument(self._order), self._locate_row(batch, rank))
        return b.bind_variable(tile, self.samples.tile.extent)

    def find_range(self, batch: Point, tile: Expr, split_rank: Expr, split_kv: int) -> ListedRange:
        """Return a tile's list, or under split-KV one share. An empty share is a block past the last."""
        block, b = self.block, self.block.b
        lists, row = b.argument(self.lists), self._locate_row(batch, tile) * self.stride
        masked, count = (block.look_up(lists, row + field) for field in (MASKED_COUNT, COUNT))
        start = b.index(row + FIRST_ENTRY, i32)
        if split_kv > 1:
            rank = b.index(split_rank, i32)
            begin, end = (b.apply("arith.divui", count * n, split_kv) for n in (rank, rank + 1))
            start, masked, count = start + begin, masked - begin, end - begin
        first = self.load_entry(start)
        if split_kv > 1:
            first = count.equals(0).select(b.constant(i32, self.samples.block.extent), first)
        count = count.max(1)
        return ListedRange(first, masked.max(1).min(count), count, count, start)

    def load_entry(self, position: Value) -> Value:
        b = self.block.b
        at = b.bind_variable(position, num_points(self.rows) * self.stride)
        return self.block.evaluator.memory.load(b.argument(self.lists), at)


def _scan_lanes(warp: ThreadBlock, value: Value) -> tuple[Value, Value]:
    """Return the sum of a value over the earlier lanes, and over all of them."""
    b, before, span = warp.b, warp.b.constant(i32, 0), 1
    while span < warp.gpu.warp_size:
        other = b.shuffle_xor(value, span)
        before = ((b.index(warp.lane) & span) > 0).select(before + other, before)
        value, span = value + other, 2 * span
    return before, value
