"""Flash attention visits the keys and values in blocks, and this module says which and in what order.

Blocks go from the last to the first. The ragged block then comes before the loop, which needs no test
of bounds. Under a mask that is computed from positions, a tile of queries visits only the blocks that
it can see, and applies the mask only in those that it cuts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Load, Scalar
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Value, ceil_div
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.masks import choose_row, find_visible_blocks
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.estimates import ElementWork, measure_element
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
    block_m = max(block_m, num_points(spec.seq_q) // MAX_ESTIMATED_BLOCKS)
    block_n = max(block_n, num_points(spec.seq_kv) // MAX_ESTIMATED_BLOCKS)
    mean, most, masked = _measure_mask(spec, block_m, block_n)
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
        return sum(num_points(load.vars) for load in loads if axis not in load.vars)

    # Tiles that read the same bias, or the same keys, run together and share them in L2.
    batch = sorted(spec.batch + spec.seq_q[:outer], key=count_shared_elements)
    return replace(spec, batch=tuple(batch), seq_q=spec.seq_q[outer:])


@dataclass(frozen=True)
class KvBlockRange:
    """One tile of queries visits `count` blocks of keys. Iteration i reads block `last_block - i`.

    The iterations in [unmasked_begin, unmasked_end) lie wholly inside the mask, so they skip it.
    Under a causal mask with square tiles, tile 3 has last_block = 3 and count = 4, and only
    iteration 0 is masked.
    """

    last_block: Value
    unmasked_begin: Value
    unmasked_end: Value
    count: Value


class KvBlocks:
    """This cuts the keys into blocks of `block_n`, for tiles of `block_m` queries.

    With split-KV, each of the `split_kv` thread blocks of a cluster takes a share of them.
    """

    def __init__(
        self, block: ThreadBlock, spec: Attention, block_m: int, block_n: int, split_kv: int = 1
    ):
        self.block, self.spec, self.block_n, self.split_kv = block, spec, block_n, split_kv
        self.count = ceil_div(num_points(spec.seq_kv), block_n)
        self.score, self.scale = split_scale(spec)
        self.visible = None
        """If the mask hides whole blocks, this has a row of `KvBlockRange`'s fields for each tile."""
        if split_kv == 1:
            self.visible = find_visible_blocks(replace(spec, score=self.score), block_m, block_n)
        self._table = None
        if self.visible:
            self._table = block.add_table(self.visible.list_rows(self.count).ravel())

    @property
    def visited_share(self) -> float:
        """The kernel visits this share of all the pairs of a tile and a block."""
        return self.visible.ranges[:, -1].mean() / self.count if self.visible else 1.0

    def find_range(self, batch: Point, query_tile: Expr, split_rank: Expr = ZERO) -> KvBlockRange:
        """Return the blocks of a tile of queries, or under split-KV this thread block's share."""
        if self.visible and self._table:
            row = choose_row(self.block.evaluator, self.visible, batch, query_tile)
            fields = [self.block.look_up(self._table, row * 4 + i) for i in range(4)]
            return KvBlockRange(*fields)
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
        if is_first and not self.visible and self.split_kv == 1:
            return ZERO + (self.count - 1) * self.block_n
        possible = self.count if is_first else self.count - 1
        return self.block.b.bind_variable(kv_range.last_block - iteration, possible) * self.block_n

    def split_loop(self, kv_range: KvBlockRange) -> Iterator[tuple[Value, Value, KnownConditions]]:
        """Yield the start, stop and known conditions of each loop that follows iteration 0.

        There are at most three: over masked blocks, over unmasked ones, and over masked ones again.
        """
        b = self.block.b
        one = b.constant(i32, 1)
        if not self.visible:
            if self.count > 1:
                yield one, kv_range.count, {}
            return
        _, unmasked_begin, unmasked_end, count = self.visible.list_rows(self.count).T
        known = {
            node: b.constant(i1, truth) for node, truth in self.visible.known_conditions.items()
        }
        if (unmasked_begin > 1).any():
            yield one, kv_range.unmasked_begin, {}
        if (unmasked_end > unmasked_begin).any():
            yield kv_range.unmasked_begin, kv_range.unmasked_end, known
        if (count > unmasked_end).any():
            yield kv_range.unmasked_end, kv_range.count, {}

    def mask_out_of_bounds(self, scores: Value, key: Expr) -> Value:
        """Give no weight to the keys past the last."""
        in_bounds = simplify_predicate([RangeCheck(key, num_points(self.spec.seq_kv))])
        if not in_bounds:
            return scores
        no_weight = -math.inf if self.spec.softmax else 0
        return self.block.b.test_predicate(in_bounds).select(scores, no_weight)
