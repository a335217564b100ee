"""Flash attention visits the keys and values in blocks, and this module says which and in what order.

Blocks go from the last to the first. The ragged block then comes before the loop, which needs no test
of bounds. Under a mask that is computed from positions, a tile of queries visits only the blocks that
it can see, and applies the mask only in those that it cuts.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import at_hints
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Load, Scalar
from mixr.dtypes import i1, i32
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.bands import find_visible_band
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.masks import KvBlockRange, choose_row, find_visible_blocks
from mixr.schedules.common.positions import fold_proven_tests
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.estimates import ElementWork, measure_element
from mixr.schedules.gpu.common.lengths import count_tiles, count_typical
from mixr.schedules.gpu.common.online_softmax import split_scale
from mixr.schedules.gpu.common.order import count_axes_to_batch

MAX_ESTIMATED_BLOCKS = 32
"""An estimate looks at a long mask in about this many tiles each way."""

KnownConditions = dict[Scalar, Value]
"""These conditions of the mask have the same value throughout a block."""


def find_per_key_loads(spec: Attention) -> list[Load]:
    """Return the score's loads that vary with the key, such as a padding mask or a bias."""
    loads = [load for load in scalar.find_loads([spec.score]) if load.vars <= set(spec.axes)]
    return [load for load in loads if not load.vars.isdisjoint(spec.seq_kv)]


def find_score_matrices(spec: Attention) -> list[Load]:
    """Return the score's loads that vary with both the key and the query."""
    return [load for load in find_per_key_loads(spec) if not load.vars.isdisjoint(spec.seq_q)]


class Visits(NamedTuple):
    share: float
    """The tiles that set the kernel's time visit this share of the blocks of keys."""
    score: ElementWork
    """One score takes this on average, apart from its softmax."""


def estimate_visits(
    spec: Attention, block_m: int, block_n: int, waves: int, loaded: tuple[Scalar, ...] = ()
) -> Visits:
    """Estimate what a mask leaves to do. The biases that are `loaded` ahead take no access."""
    block_m = max(block_m, count_typical(spec.seq_q) // MAX_ESTIMATED_BLOCKS)
    block_n = max(block_n, count_typical(spec.seq_kv) // MAX_ESTIMATED_BLOCKS)
    mean, most, masked = _measure_mask(at_hints(spec), block_m, block_n)
    work = measure_element((spec.score,), spec.seq_q, spec.seq_kv, held=2)
    spared = measure_element(loaded, spec.seq_q, spec.seq_kv, held=2).accesses
    operations = work.operations if find_per_key_loads(spec) else work.operations * masked
    score = ElementWork(work.accesses - spared, operations, work.functions)
    return Visits(max(mean, most / waves), score)


@cache_while_scheduling
def _measure_mask(spec: Attention, block_m: int, block_n: int) -> tuple[float, float, float]:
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
    a symbolic length leaves too few, each of the others takes one block that lies past the last key.
    """

    def __init__(
        self, block: ThreadBlock, spec: Attention, block_m: int, block_n: int, split_kv: int = 1
    ):
        self.block, self.spec, self.block_n, self.split_kv = block, spec, block_n, split_kv
        self.block_m = block_m
        self._real_count = count_tiles(num_points(spec.seq_kv), block_n)
        self.count = sizes.maximum(self._real_count, split_kv)
        score, self.scale = split_scale(spec)
        self.score, limits = fold_proven_tests(score)
        for limit in limits:
            block.b.assume(limit)
        self.visible = None
        """If the mask hides whole blocks, this has a row of `KvBlockRange`'s fields for each tile."""
        self.band = None
        """If such a mask depends on symbols, the kernel computes each tile's range from this."""
        if split_kv == 1 and self.count != 1:
            unscaled = replace(spec, score=self.score)
            self.visible = find_visible_blocks(unscaled, block_m, block_n)
            self.band = find_visible_band(unscaled, block_m, block_n)
        self._table = None
        if self.visible:
            self._table = block.add_table(self.visible.list_rows(self.count).ravel())

    @property
    def visited_share(self) -> float:
        """The kernel visits this share of all the pairs of a tile and a block."""
        if self.band:
            return _measure_mask(at_hints(self.spec), self.block_m, self.block_n)[0]
        return self.visible.ranges[:, -1].mean() / self.count if self.visible else 1.0

    def find_range(self, batch: Point, query_tile: Expr, split_rank: Expr = ZERO) -> KvBlockRange:
        """Return the blocks of a tile of queries, or under split-KV this thread block's share."""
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

    def find_first_key(self, kv_range: KvBlockRange, iteration: Value | int) -> Expr:
        """Return the key at which an iteration's block starts. Only iteration 0 is a plain int.

        No later iteration can meet the ragged block, and the bounds of the result show that.
        """
        is_first = isinstance(iteration, int)
        if is_first and not (self.visible or self.band) and self.split_kv == 1:
            return ZERO + (self.count - 1) * self.block_n
        possible = self.count if is_first else self._real_count - 1
        return self.block.b.bind_variable(kv_range.last_block - iteration, possible) * self.block_n

    def split_loop(self, kv_range: KvBlockRange) -> Iterator[tuple[Value, Value, KnownConditions]]:
        """Yield the start, stop and known conditions of each loop that follows iteration 0.

        There are at most three: over masked blocks, over unmasked ones, and over masked ones again.
        """
        b = self.block.b
        one = b.constant(i32, 1)
        if self.band:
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
        known = {node: b.constant(i1, truth) for node, truth in conditions.items()}
        loops: list[tuple[Value, Value, KnownConditions]] = [
            (one, kv_range.unmasked_begin, {}),
            (kv_range.unmasked_begin, kv_range.unmasked_end, known),
            (kv_range.unmasked_end, kv_range.count, {}),
        ]
        yield from compress(loops, runs)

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
