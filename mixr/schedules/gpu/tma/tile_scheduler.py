"""A persistent tile scheduler shares a kernel's tiles among blocks that each loop over several.

By default the order is round-robin: cluster c of n takes the tiles c, c + n, c + 2n, and so on. Where
tiles differ in cost, as under a causal mask, a table that is made at compile time assigns them. If
their count is symbolic, they are sorted by cost and dealt back and forth (in snake order) instead.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr
from mixr.dtypes import i32
from mixr.schedules.builder import Value
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock


class TileScheduler:
    """The producer and the consumers each run `each_tile`, and so meet the tiles in one order."""

    def __init__(self, block: WarpSpecializedBlock):
        self.block = block
        self._tables: tuple[SSAValue, SSAValue] | None = None
        self.snakes = False
        """If this is set, every other round of tiles goes from the last cluster to the first."""

    @property
    def is_persistent(self) -> bool:
        """If this is false, each cluster has just one tile, and there is no loop."""
        return self.block.is_persistent

    def assign_greedily(self, tile_costs: Sequence[tuple[int, float]]) -> None:
        """Give each (tile, cost), in this order, to the cluster that becomes free first."""
        clusters = self.block.clusters
        free_at = [(0.0, cluster) for cluster in range(clusters)]
        assigned: list[list[int]] = [[] for _ in range(clusters)]
        for tile, cost in tile_costs:
            time, cluster = free_at[0]
            heapq.heapreplace(free_at, (time + cost, cluster))
            assigned[cluster].append(tile)
        starts = self.block.add_table([0, *accumulate(map(len, assigned))])
        self._tables = starts, self.block.add_table(list(chain(*assigned)))

    @property
    def first_tile(self) -> Expr:
        block = self.block
        if block.ping_pong:
            return block.cluster_id + block.consumer * block.max_clusters
        return block.cluster_id

    @property
    def tile_stride(self) -> int:
        """This is the step between the current role's tiles. Ping-pong consumers take every other."""
        block = self.block
        if block.ping_pong and block.in_consumer:
            return block.max_clusters * block.consumers
        return block.max_clusters

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        """Run the body for each of this cluster's tiles, and give it the tile's number."""
        block, b, count = self.block, self.block.b, self.block.tiles
        if not self.is_persistent:
            yield block.cluster_id
        elif self._tables:
            starts, tiles = self._tables
            begin = block.look_up(starts, block.cluster_id)
            end = block.look_up(starts, block.cluster_id + 1)
            with b.for_range(begin, end, 1, block.counters) as i:
                yield b.bind_variable(block.look_up(tiles, b.bind_variable(i, count)), count)
        elif self.snakes:
            clusters, own = block.max_clusters, b.index(block.cluster_id, i32)

            def find_tile(round_number: Value) -> Value:
                place = (round_number & 1).equals(0).select(own, clusters - 1 - own)
                return round_number * clusters + place

            b.require_room(i32, count + clusters)
            whole_rounds = b.constant(i32, count // clusters)
            rounds = whole_rounds + (find_tile(whole_rounds) < count).to(i32)
            with b.for_range(b.constant(i32, 0), rounds, 1, block.counters) as i:
                yield b.bind_variable(find_tile(i), count)
        else:
            dtype = b.type_for(count + self.tile_stride)
            begin, end = b.index(self.first_tile, dtype), b.constant(dtype, count)
            with b.for_range(begin, end, self.tile_stride, block.counters) as tile:
                yield b.bind_variable(tile, count)
