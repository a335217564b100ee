"""How the persistent blocks of a team share out a kernel's tiles."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr
from mixr.schedules.gpu.tma.warp_specialization import Team


class Work:
    """Clusters take the tiles in turn, unless those have been dealt."""

    def __init__(self, team: Team):
        self.team = team
        self._dealt: tuple[SSAValue, SSAValue] | None = None

    @property
    def loops(self) -> bool:
        return self.team.clusters < self.team.tiles

    def deal(self, tiles: Sequence[tuple[int, float]]) -> None:
        """Share out (tile, cost) pairs in this order, each to the block that is free first."""
        team = self.team
        free, hands = [(0.0, n) for n in range(team.clusters)], [[] for _ in range(team.clusters)]
        for tile, cost in tiles:
            time, block = free[0]
            heapq.heapreplace(free, (time + cost, block))
            hands[block].append(tile)
        starts = np.cumsum([0, *map(len, hands)]).tolist()
        self._dealt = team.table(starts), team.table([tile for hand in hands for tile in hand])

    @property
    def first(self) -> Expr:
        team = self.team
        return team.cluster_number + team.consumer * team.clusters * team.alternate

    @property
    def stride(self) -> int:
        """From one tile to the next of the same job."""
        team = self.team
        return team.clusters * (team.consumers if team.alternate and team.warp != ZERO else 1)

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        team, b, count = self.team, self.team.b, self.team.tiles
        if not self.loops:
            yield team.cluster_number
        elif self._dealt:
            starts, tiles = self._dealt
            first, end = (team.look_up(starts, team.cluster_number + i) for i in (0, 1))
            with b.for_range(first, end, 1, team.carried) as i:
                yield b.bind_variable(team.look_up(tiles, b.bind_variable(i, count)), count)
        else:
            dtype = b.type_for(count + self.stride)
            first, end = b.index(self.first, dtype), b.constant(dtype, count)
            with b.for_range(first, end, self.stride, team.carried) as tile:
                yield b.bind_variable(tile, count)
