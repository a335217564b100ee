"""Flash attention visits the keys and values in blocks, and this module says which and in what order.

Blocks go from the last to the first. The ragged block then comes before the loop, which needs no test
of bounds. Under a mask that is computed from positions, a tile of queries visits only the blocks that
it can see, and applies the mask only in those that it cuts. So it does under a mask that depends on
data: the kernel then reads the mask's edges, or follows a list that an earlier launch has made.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import compress

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import at_hints
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Load, Scalar
from mixr.dtypes import f32, i1, i32
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.builder.axes import split_static
from mixr.schedules.common.bands import find_visible_band
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.data_masks import DataMask, find_data_mask, is_block_table
from mixr.schedules.common.edges import VisibleEdges, find_edges
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.masks import KvBlockRange, choose_row, find_visible_blocks
from mixr.schedules.common.positions import fold_proven_tests
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.block_lists import BlockLists, ListedRange
from mixr.schedules.gpu.common.lengths import count_tiles, count_typical
from mixr.schedules.gpu.common.order import count_axes_to_batch
from mixr.schedules.gpu.common.scores import find_float_positions, simplify_score

MIN_LISTED_SCORES, MIN_LISTED_KEYS, MIN_MASK_REUSE = 1 << 23, 512, 4
"""Sampling every element of a mask pays for so many scores and keys, if so many scores share each."""
TYPICAL_TILE = 128

KnownConditions = dict[Scalar, Value]
"""These conditions of the mask have the same value throughout a block."""


@cache_while_scheduling
def find_per_key_loads(spec: Attention) -> list[Load]:
    """Return the score's loads that vary with the key, such as a padding mask or a bias."""
    loads = [load for load in scalar.find_loads([spec.score]) if load.vars <= set(spec.axes)]
    per_key = (load for load in loads if not load.vars.isdisjoint(spec.seq_kv))
    return [load for load in per_key if not is_block_table(load, spec)]


def find_score_matrices(spec: Attention) -> list[Load]:
    """Return the score's loads that vary with both the key and the query."""
    return [load for load in find_per_key_loads(spec) if not load.vars.isdisjoint(spec.seq_q)]


@cache_while_scheduling
def choose_data_skipping(spec: Attention) -> DataMask | VisibleEdges | None:
    """Return the mask whose blocks are to be listed, or the edges that the kernel is to read."""
    mask = find_data_mask(spec)
    if mask is None or mask.is_coarse:
        return mask
    edges = find_edges(mask)
    if edges and edges.is_cheap:
        return edges
    keys = count_typical(spec.seq_kv)
    scores = count_typical(spec.batch) * max(count_typical(spec.seq_q), TYPICAL_TILE) * keys
    samples = count_typical(spec.seq_kv + spec.seq_q * bool(mask.cell[0]))
    samples *= count_typical(axis for axis in spec.batch if axis in mask.is_visible.vars)
    pays = keys >= MIN_LISTED_KEYS and scores >= max(MIN_LISTED_SCORES, MIN_MASK_REUSE * samples)
    return mask if pays else edges


@cache_while_scheduling
def measure_mask(spec: Attention, block_m: int, block_n: int) -> tuple[float, float, float]:
    """Return the mean and the largest share of blocks that a tile visits, and the masked share of those."""
    if (visible := find_visible_blocks(spec, block_m, block_n)) is None:
        return 1.0, 1.0, 1.0
    _, begin, end, count = visible.ranges.T
    blocks = ceil_div(num_points(spec.seq_kv), block_n)
    masked = 1 - (end - begin).sum() / count.sum()
    return float(count.mean() / blocks), float(count.max() / blocks), float(masked)


def arrange_attention_axes(spec: Attention, block_m: int) -> Attention:
    """Make the queries evenly strided if that is cheap, and order the batch to suit the L2 cache."""
    per_query = [spec.query, *find_score_matrices(spec)]
    offsets = [load.offset for load in per_query if isinstance(load, Load)]
    outer = count_axes_to_batch(spec.seq_q, [*offsets, spec.stores[0].offset], block_m)
    loads = scalar.find_loads([spec.key, spec.value, spec.score])

    def count_shared_elements(axis: Var) -> int:
        return sum(count_typical(load.vars) for load in loads if axis not in load.vars)

    # Tiles that read the same bias, or the same keys, run together and share them in L2.
    batch = sorted(spec.batch + spec.seq_q[:outer], key=count_shared_elements)
    return replace(spec, batch=tuple(batch), seq_q=spec.seq_q[outer:])


class KvBlocks:
    """This cuts the keys into blocks of `block_n`, for tiles of `block_m` queries.

    With split-KV, each of the `split_kv` thread blocks of a cluster takes a share of them. If
    a symbolic length or a mask leaves too few, each of the others takes a block past the last key.
    """

    def __init__(
        self, block: ThreadBlock, spec: Attention, block_m: int, block_n: int, split_kv: int = 1
    ):
        self.block, self.spec, self.block_n, self.split_kv = block, spec, block_n, split_kv
        self.block_m = block_m
        self._real_count = count_tiles(num_points(spec.seq_kv), block_n)
        self.count = sizes.maximum(self._real_count, split_kv)
        score, self.scale = simplify_score(spec)
        self.score, limits = fold_proven_tests(score)
        for limit in limits:
            block.b.assume(limit)
        self.visible = None
        """If the mask hides whole blocks, this has a row of `KvBlockRange`'s fields for each tile."""
        self.band = None
        """If such a mask depends on symbols, the kernel computes each tile's range from this."""
        self.edges: VisibleEdges | None = None
        """If a mask compares the key with data, the kernel computes each tile's range from these."""
        self.lists: BlockLists | None = None
        """Under any other mask of data, these have each tile's blocks."""
        self._known: dict[Scalar, bool] = {}
        self._known_if_masked: dict[Scalar, bool] = {}
        unscaled = replace(spec, score=self.score)
        if self._real_count != 1 and (skipping := choose_data_skipping(unscaled)):
            self._known = skipping.known_conditions
            self.count = self._real_count + (split_kv > 1)
            if isinstance(skipping, VisibleEdges):
                self.edges, self.score = skipping, skipping.mask.score
            else:
                self.lists, self.score = (
                    BlockLists(block, skipping, block_m, block_n),
                    skipping.score,
                )
                self._known_if_masked = skipping.find_tests_of_masked_blocks(block_m, block_n)
        elif split_kv == 1 and self.count != 1:
            self.visible = find_visible_blocks(unscaled, block_m, block_n)
            self.band = find_visible_band(unscaled, block_m, block_n)
        self._table = None
        if self.visible:
            self._table = block.add_table(self.visible.list_rows(self.count).ravel())

    def finish(self, unit: str) -> ScheduledKernel:
        """Return the kernel, which multiplies in `unit`, with any launches that list its blocks."""
        scheduled = self.block.finish(unit, self.visited_share)
        return self.lists.add_launches(scheduled) if self.lists else scheduled

    @property
    def visited_share(self) -> float:
        """The kernel visits this share of the pairs of a tile and a block. Data may hide more."""
        if self.band:
            return measure_mask(at_hints(self.spec), self.block_m, self.block_n)[0]
        return self.visible.ranges[:, -1].mean() / self.count if self.visible else 1.0

    def find_range(self, batch: Point, query_tile: Expr, split_rank: Expr = ZERO) -> KvBlockRange:
        """Return the blocks of a tile of queries, or under split-KV this thread block's share."""
        if self.lists:
            return self.lists.find_range(batch, query_tile, split_rank, self.split_kv)
        if self.edges:
            return self._find_range_between_edges(self.edges, batch, query_tile, split_rank)
        if self.visible and self._table:
            row = choose_row(self.block.evaluator, self.visible, batch, query_tile)
            fields = [self.block.look_up(self._table, row * 4 + i) for i in range(4)]
            return KvBlockRange(*fields)
        if self.band:
            x = self.band.compute_range(self.block.evaluator, batch, query_tile)
            fields = x.last_block, x.unmasked_begin, x.unmasked_end, x.count
            return KvBlockRange(*map(self.block.make_uniform, fields)) if self.band.guard else x
        begin = split_rank * self.count // self.split_kv
        end = (split_rank + 1) * self.count // self.split_kv
        b = self.block.b
        return KvBlockRange(
            last_block=b.index(end - 1, i32),
            unmasked_begin=b.index(ZERO + 1, i32),
            unmasked_end=b.index(end - begin, i32),
            count=b.index(end - begin, i32),
        )

    def _find_range_between_edges(
        self, edges: VisibleEdges, batch: Point, query_tile: Expr, split_rank: Expr
    ) -> KvBlockRange:
        block, b = self.block, self.block.b
        span = edges.compute_span(block.evaluator, batch, query_tile, self.block_m, self.block_n)
        start, stop = span.start, span.stop.max(span.start + 1)
        if self.split_kv > 1:
            rank, total = b.index(split_rank, i32), stop - start
            shares = (b.apply("arith.divui", total * n, self.split_kv) for n in (rank, rank + 1))
            start, stop = (span.start + share for share in shares)
            past_last = b.constant(i32, self._real_count)
            start, stop = (
                start.equals(stop).select(past_last + i, x) for i, x in enumerate((start, stop))
            )
        count = stop - start
        begin = (stop - span.full_stop).max(1).min(count)
        end = (stop - span.full_start).max(begin).min(count)
        return KvBlockRange(*map(block.make_uniform, (stop - 1, begin, end, count)))

    def find_first_key(self, kv_range: KvBlockRange, iteration: Value | int) -> Expr:
        """Return the key at which an iteration's block starts. Only iteration 0 is a plain int.

        No later iteration can meet the ragged block, and the bounds of the result show that.
        """
        is_first = isinstance(iteration, int)
        if is_first and not (self.visible or self.band or self._known) and self.split_kv == 1:
            return ZERO + (self.count - 1) * self.block_n
        possible = self.count if is_first else self._real_count - 1
        return self._locate(self._find_block(kv_range, iteration), possible)

    def find_previous_key(self, kv_range: KvBlockRange, iteration: Value) -> Expr:
        """Return the key at which the block before an iteration's starts. That may be the ragged one."""
        if not self.lists:
            return self.find_first_key(kv_range, iteration) + self.block_n
        return self._locate(self._find_block(kv_range, iteration - 1), self._real_count)

    def find_next_key(self, kv_range: KvBlockRange, iteration: Value | int) -> Expr:
        """Return the key at which the block after an iteration's starts. After the last, any will do."""
        if isinstance(iteration, int) and sizes.is_symbolic(self.count) and not self.lists:
            # There may be no whole block. The keys are then negative, and none is loaded.
            return self.find_first_key(kv_range, 0) - self.block_n
        if not self.lists:
            return self._locate((kv_range.last_block - iteration - 1).max(0), self.count - 1)
        last = kv_range.count - 1
        entry = self._find_block(kv_range, last.min(iteration + 1))
        if isinstance(iteration, int) and sizes.is_symbolic(self.count):
            return self._locate(entry, self.count)
        return self._locate(entry.min(self.count - 2), self.count - 1)

    def find_final_key(self, kv_range: KvBlockRange) -> Expr:
        """Return the key at which the last iteration's block starts."""
        if not self.lists:
            return self._locate(kv_range.last_block + 1 - kv_range.count, self.count)
        entry = self._find_block(kv_range, kv_range.count - 1)
        return self._locate(kv_range.count.equals(1).select(kv_range.last_block, entry), self.count)

    def _find_block(self, kv_range: KvBlockRange, iteration: Value | int) -> Value:
        if not (self.lists and isinstance(kv_range, ListedRange)):
            return kv_range.last_block - iteration
        if isinstance(iteration, int):
            return kv_range.last_block
        return self.lists.load_entry(kv_range.start + iteration)

    def _locate(self, block: Value, possible: int) -> Expr:
        return self.block.b.bind_variable(block, possible) * self.block_n

    def split_loop(self, kv_range: KvBlockRange) -> Iterator[tuple[Value, Value, KnownConditions]]:
        """Yield the start, stop and known conditions of each loop that follows iteration 0.

        There are at most three: over masked blocks, over unmasked ones, and over masked ones again.
        """
        b = self.block.b
        one = b.constant(i32, 1)
        if self._known:
            conditions = self._known
            runs = True, True, bool(self.edges and self.edges.has_lower_edge)
        elif self.band:
            conditions = self.band.known_conditions
            runs = self.band.masks_after_first, True, self.band.masks_last
        elif self.visible:
            conditions = self.visible.known_conditions
            _, begin, end, count = self.visible.list_rows(self.count).T
            runs = (begin > 1).any(), (end > begin).any(), (count > end).any()
        else:
            if self.count != 1:
                yield one, kv_range.count, {}
            return
        known, if_masked = (
            {node: b.constant(i1, truth) for node, truth in each.items()}
            for each in (conditions, self._known_if_masked)
        )
        loops: list[tuple[Value, Value, KnownConditions]] = [
            (one, kv_range.unmasked_begin, if_masked),
            (kv_range.unmasked_begin, kv_range.unmasked_end, known),
            (kv_range.unmasked_end, kv_range.count, {}),
        ]
        yield from compress(loops, runs)

    def compute_scores(self, point: Point, given: dict[Scalar, Value]) -> Value:
        """Apply the bias and the mask to a block of products.

        A position that becomes a float is converted once, and each register's offset is added to that.
        """
        b, given = self.block.b, dict(given)
        for node, index in find_float_positions(self.score).items():
            offsets, base = split_static(index.substitute(point.at))
            given[node] = b.index(base).to(f32) + b.index(offsets).to(f32)
        return self.block.evaluator.evaluate(self.score, point, given)

    def mask_out_of_bounds(self, scores: Value, first_key: Expr, column: Expr) -> Value:
        """Give no weight to the keys past the last. A symbolic length often leaves a block whole."""
        b, keys = self.block.b, num_points(self.spec.seq_kv)
        in_bounds = simplify_predicate([RangeCheck(first_key + column, keys)])
        if not in_bounds:
            return scores
        masked, branch = IterArg(scores), nullcontext()
        if sizes.is_symbolic(keys):
            is_whole = b.test_predicate((RangeCheck(first_key + (self.block_n - 1), keys),))
            branch = b.if_then(is_whole ^ 1, [masked])
        with branch:
            no_weight = -math.inf if self.spec.softmax else 0
            masked.value = b.test_predicate(in_bounds).select(scores, no_weight)
        return masked.value
