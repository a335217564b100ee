"""TMA prefetches the whole matrices that an epilogue reads, such as the C of D = A B + C.

Each consumer warp loads its own rows, one panel at a time, into a ring of stages of its own. When it
has read a stage, it requests the panel that comes one lap later, in this tile or in its next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mixr.algebra.index import ZERO, Expr, RangeCheck
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.builder import Address, Value, ceil_div
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.gpu.common.layout import WARP_M, AccumulatorLayout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, SharedTile, TileOrigin, panel_width
from mixr.schedules.gpu.hopper.epilogue import (
    PANEL_BYTES,
    cut_panel,
    find_epilogue_loads,
    locate_in_panel,
)
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.tile_scheduler import TileScheduler
from mixr.schedules.gpu.tma.tiled import TmaTiledView
from mixr.schedules.gpu.tma.warp_specialization import WARPS_PER_GROUP

MAX_RESIDUALS = 2


@cache_while_scheduling
def find_residuals(spec: Contract, mma: Mma, panel_n: int) -> Mapping[Load, TmaTiledView]:
    """Return the epilogue's loads that TMA can bring, in panels of so many columns."""
    if not isinstance(mma, Wgmma):
        return {}
    found: dict[Load, TmaTiledView] = {}
    for load in find_epilogue_loads(spec):
        if panel_width(load.type) != panel_n or load.predicate or len(found) == MAX_RESIDUALS:
            continue
        if view := TmaTiledView.match(load.buffer, load.offset, spec.m, spec.n):
            found[load] = view
    return found


class ResidualLoader:
    """`stages` must divide a warp's panels of one tile. `locate` gives a numbered tile's origin."""

    def __init__(
        self,
        scheduler: TileScheduler,
        locate: Callable[[Expr], TileOrigin],
        spec: Contract,
        mma: Mma,
        block_n: int,
        panel_n: int,
        stages: int,
    ):
        self.scheduler, self.locate, self.stages = scheduler, locate, stages
        self.block = block = scheduler.block
        self.panel_n, self.panel_elements = panel_n, WARP_M * panel_n
        self.panels_along_n = ceil_div(block_n, panel_n)
        self.views = find_residuals(spec, mma, panel_n)
        self.tensor_maps = [view.make_tensor_map(block, WARP_M) for view in self.views.values()]
        all_stages = WARPS_PER_GROUP * block.consumers * stages
        self.buffers = [
            block.b.allocate_scratch(load.type, all_stages * self.panel_elements, TILE_ALIGNMENT)
            for load in self.views
        ]
        self.barriers, self.phase = block.allocate_mbarriers(all_stages, 1), block.add_counter()
        self.layouts: Sequence[AccumulatorLayout] = ()

    def prefetch_first_tile(self, layouts: Sequence[AccumulatorLayout]) -> None:
        """Fill every stage, for a consumer whose accumulators have these layouts."""
        self.layouts = layouts
        for panel in range(self.stages):
            self._request_if_tile_exists(self.scheduler.first_tile, panel)

    @contextmanager
    def read_panel(
        self, tile: Expr, origin: TileOrigin, panel: int
    ) -> Iterator[dict[Scalar, Value]]:
        """Give the body one panel of each residual. The body must end with `block.fence_warp`."""
        b = self.block.b
        barrier, tiles = self._get_stage(panel)
        b.mbarrier_wait(barrier, self.phase.value)
        layout = cut_panel(
            self.layouts[0], panel % self.panels_along_n * self.panel_n, self.panel_n
        )
        yield {load: _read(layout, shared) for load, shared in zip(self.views, tiles)}

        next_panel, panels = panel + self.stages, len(self.layouts) * self.panels_along_n
        if next_panel < panels:
            self._request(origin, next_panel, b.elect())
        elif self.scheduler.is_persistent:
            self._request_if_tile_exists(tile + self.scheduler.tile_stride, next_panel - panels)
        if (panel + 1) % self.stages == 0:
            self.phase.value ^= 1

    def _get_stage(self, panel: int) -> tuple[Address, list[SharedTile]]:
        """Return the mbarrier of a panel's stage, and that stage's tile of each residual."""
        stage = self.block.warp * self.stages + panel % self.stages
        tiles = [SharedTile(buffer, stage * self.panel_elements, WARP_M) for buffer in self.buffers]
        return Address(self.barriers, stage), tiles

    def _request_if_tile_exists(self, tile: Expr, panel: int) -> None:
        b, count = self.block.b, self.block.tiles
        origin = self.locate(b.bind_variable(b.index(tile).min(count - 1), count))
        self._request(origin, panel, b.elect() & b.test_predicate((RangeCheck(tile, count),)))

    def _request(self, origin: TileOrigin, panel: int, predicate: Value) -> None:
        b = self.block.b
        barrier, tiles = self._get_stage(panel)
        m = origin.m + self.layouts[panel // self.panels_along_n].warp_row * WARP_M
        n = origin.n + panel % self.panels_along_n * self.panel_n
        b.mbarrier_arrive(barrier, predicate=predicate, expect_bytes=len(tiles) * PANEL_BYTES)
        for view, tensor_map, tile in zip(self.views.values(), self.tensor_maps, tiles):
            coordinates = view.find_coordinates(origin.point, m, n)
            b.tma_load(
                tensor_map, coordinates, into=tile.at(0), barrier=barrier, predicate=predicate
            )


def _read(layout: AccumulatorLayout, panel: SharedTile) -> Value:
    if panel.dtype.bytes == 2:
        return layout.load(panel, ZERO)
    return layout.block.evaluator.memory.load(panel.memory, locate_in_panel(layout, panel))
