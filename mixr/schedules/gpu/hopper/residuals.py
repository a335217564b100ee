"""Matrices that an epilogue reads, such as a residual, brought ahead by the copy engine.

Each consumer warp fetches its own rows, a panel at a time, into a few slots of its own. When it
has read a slot, it asks for the panel that comes so many later: of this tile, or of its next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.builder import Address, Value, ceil_div
from mixr.schedules.gpu.common.layout import PART, WARP_ROWS, Layout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, Box, Corner, Tile
from mixr.schedules.gpu.hopper.epilogue import PANEL_BYTES
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.tile_scheduler import Work
from mixr.schedules.gpu.tma.warp_specialization import WARPS

MAX_MATRICES = 2


def matrices(spec: Contract, mma: Mma) -> dict[Load, Box]:
    """The stores' loads that the copy engine can bring in the layout of the result."""
    found: dict[Load, Box] = {}
    for load in scalar.find_loads(store.value for store in spec.stores if isinstance(mma, Wgmma)):
        plain = load.type.bytes == 2 and not load.predicate and load.vars <= set(spec.axes)
        if plain and (box := Box.of(load.buffer, load.offset, spec.m, spec.n)):
            found[load] = box
    return dict(list(found.items())[:MAX_MATRICES])


class Residuals:
    """`slots` divides the number of panels that a warp has of one tile."""

    def __init__(self, work: Work, spec: Contract, mma: Mma, slabs: int, width: int, slots: int):
        self.work, self.team = work, (team := work.team)
        self.slots, self.across = slots, ceil_div(width, PART)
        self.panels, self.boxes = slabs * self.across, matrices(spec, mma)
        count = WARPS * team.consumers * slots
        self.maps = [box.tensor_map(team, WARP_ROWS) for box in self.boxes.values()]
        self.memory = [
            team.b.allocate_scratch(load.type, count * WARP_ROWS * PART, TILE_ALIGNMENT)
            for load in self.boxes
        ]
        self.barriers, self.parity = team.mbarriers(count, 1), team.counter()
        self.layouts: Sequence[Layout] = ()

    def begin(self, layouts: Sequence[Layout], locate: Callable[[Expr], Corner]) -> None:
        self.layouts = layouts
        for panel in range(self.slots):
            self._request_of(self.work.first, locate, panel)

    @contextmanager
    def taking(
        self, corner: Corner, locate: Callable[[Expr], Corner], tile: Expr, panel: int
    ) -> Iterator[dict[Scalar, Value]]:
        """One panel of each matrix. The body must end with `Team.fence_warp`."""
        team, (slot, tiles) = self.team, self._slot(panel)
        team.b.mbarrier_wait(Address(self.barriers, slot), self.parity.value)
        part = self.layouts[0].narrowed(PART)
        yield {load: part.read(staged, ZERO) for load, staged in zip(self.boxes, tiles)}
        if (later := panel + self.slots) < self.panels:
            self._request(corner, later, team.elected())
        elif self.work.loops:
            self._request_of(tile + self.work.stride, locate, later - self.panels)
        if (panel + 1) % self.slots == 0:
            self.parity.value ^= 1

    def _slot(self, panel: int) -> tuple[Expr, list[Tile]]:
        slot = self.team.warp * self.slots + panel % self.slots
        return slot, [Tile(memory, slot * WARP_ROWS * PART, WARP_ROWS) for memory in self.memory]

    def _request_of(self, tile: Expr, locate: Callable[[Expr], Corner], panel: int) -> None:
        """Of a tile that may be past the last."""
        team, b = self.team, self.team.b
        corner = locate(b.bind_variable(b.index(tile).min(team.tiles - 1), team.tiles))
        self._request(
            corner, panel, team.elected() & b.test_predicate((RangeCheck(tile, team.tiles),))
        )

    def _request(self, corner: Corner, panel: int, asks: Value) -> None:
        b, (slot, tiles) = self.team.b, self._slot(panel)
        row = corner.row + self.layouts[panel // self.across].warp * WARP_ROWS
        column = corner.column + panel % self.across * PART
        size = len(tiles) * PANEL_BYTES
        barrier = Address(self.barriers, slot)
        b.mbarrier_arrive(barrier, predicate=asks, expect_bytes=size)
        for box, tensor_map, tile in zip(self.boxes.values(), self.maps, tiles):
            where = box.coordinates(corner.point, row, column)
            b.tma_load(tensor_map, where, into=tile.at(0), barrier=barrier, predicate=asks)
