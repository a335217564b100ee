"""The epilogue applies the fused elementwise work to a consumer's accumulators, and stores them.

Where it can, a warp writes a panel of 16 x 64 results to shared memory by stmatrix, and TMA stores it
from there. If TMA cannot, because rows are uneven, unaligned or predicated, the warp makes a staged
store from that panel itself. Any other store goes straight from registers.

A line of a panel has 128 bytes. So where the results are bytes, a panel has 128 columns.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import cache_in_scenario
from mixr.algebra.index import (
    ZERO,
    Expr,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Attention, Contract, Store
from mixr.algebra.read_backs import find_read_backs
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import RegisterAxis, Value, round_up
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.layout import EPILOGUE_N, WARP_M, AccumulatorLayout
from mixr.schedules.gpu.common.lengths import is_within
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.staged_stores import StagedStore, list_stageable_stores
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, SharedTile, TileOrigin, panel_width
from mixr.schedules.gpu.hopper.read_backs import ReadBacks
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.tiled import TmaTiledView
from mixr.schedules.gpu.tma.warp_specialization import WARPS_PER_GROUP, WarpSpecializedBlock

Values = Mapping[Scalar, Value]
"""These nodes of the stores' expressions are already in registers."""
PANEL_BYTES = WARP_M * SWIZZLE_BYTES
"""This is the size of one warp's panel."""
MAX_TMA_STORES = 8
"""Each tensor map takes 128 of the 4,352 bytes that a kernel's parameters may have."""


TmaStores = Sequence[tuple[Store, TmaTiledView]]


@cache_in_scenario
def find_tma_stores(
    spec: Contract | Attention, mma: Mma, epilogue_n: int, takes_bytes: bool = True
) -> TmaStores:
    """Return the stores that TMA can make, where a warp writes `epilogue_n` columns.

    They are all of 16 bits, or all of 8 if no store has 16.
    """
    n, has_halves = num_points(spec.n), any(x.value.type.bytes == 2 for x in spec.stores)
    size = 2 if has_halves or not takes_bytes or find_read_backs(spec) else 1
    has_whole_panels = epilogue_n % (SWIZZLE_BYTES // size) == 0 or is_within(n, epilogue_n)
    if not isinstance(mma, Wgmma) or not has_whole_panels or n % (16 // size) != 0:
        return []
    found = []
    for store in spec.stores[:MAX_TMA_STORES]:
        if store.predicate or store.combiner or store.value.type.bytes != size:
            continue
        if view := TmaTiledView.match(store.buffer, store.offset, spec.m, spec.n):
            found.append((store, view))
    return found


def count_panel_columns(stores: TmaStores) -> int:
    return panel_width(stores[0][0].value.type) if stores else EPILOGUE_N


@cache_in_scenario
def find_staged_stores(spec: Contract, mma: Mma, epilogue_n: int) -> list[StagedStore]:
    """Return the stores that run along n, but that TMA cannot make with any tile."""
    if not isinstance(mma, Wgmma):
        return []
    regular = dict(find_tma_stores(spec, mma, EPILOGUE_N, False))
    if len(regular) == len(spec.stores):
        return []
    return [x for x in list_stageable_stores(spec, epilogue_n) if x.store not in regular]


def count_staging_bytes(stores: Sequence[StagedStore], consumers: int) -> int:
    """Return the shared memory of the staged stores: a panel of each type for each warp."""
    types = {x.store.value.type for x in stores}
    return len(types) * WARPS_PER_GROUP * consumers * PANEL_BYTES


@cache_in_scenario
def count_epilogue_stage_bytes(
    spec: Contract | Attention, mma: Mma, epilogue_n: int, consumers: int, takes_bytes: bool
) -> int:
    """Return the shared memory of one epilogue stage: a panel of each type for each warp."""
    types = {store.value.type for store, _ in find_tma_stores(spec, mma, epilogue_n, takes_bytes)}
    return len(types) * WARPS_PER_GROUP * consumers * PANEL_BYTES


@cache_while_scheduling
def find_epilogue_loads(spec: Contract | Attention) -> Sequence[Load]:
    """Return the stores' loads whose addresses depend only on the result's position."""
    loads = scalar.find_loads(store.value for store in spec.stores)
    read_backs = find_read_backs(spec)
    return [load for load in loads if load.vars <= set(spec.axes) and load not in read_backs]


def count_load_registers(spec: Contract | Attention, loads: Sequence[Load], width: int) -> float:
    """Return the registers in which a thread holds these loads, for a tile of `width` columns."""
    registers = 0.0
    for load in loads:
        rows = 1 if load.vars.isdisjoint(spec.m) else 2
        columns = 1 if load.vars.isdisjoint(spec.n) else width // 4
        registers += max(load.type.bytes / 4, 0.5) * rows * columns
    return registers


def cut_panel(layout: AccumulatorLayout, start: int, panel_n: int) -> AccumulatorLayout:
    """Return the layout of the panel from column `start` on. Only one of bytes ends with its tile."""
    return layout.with_width(
        min(panel_n, layout.width - start) if panel_n > EPILOGUE_N else panel_n
    )


def locate_in_panel(panel: AccumulatorLayout, tile: SharedTile) -> Expr:
    """Return where in a warp's own 16 lines each of a thread's elements lies."""
    return tile.swizzle(panel.block.b, replace(panel, warp_row=ZERO).row, panel.column)


class TmaEpilogue:
    """Each warp has its own ring of `stages` panels for its 16 rows, so warps need no barrier."""

    def __init__(
        self,
        block: WarpSpecializedBlock,
        spec: Contract | Attention,
        mma: Mma,
        epilogue_n: int,
        stages: int,
        staged_stores: Sequence[StagedStore] = (),
        read_backs: ReadBacks | None = None,
        takes_bytes: bool = True,
    ):
        self.block, self.spec, self.mma, self.stages = block, spec, mma, stages
        self.tma_stores = find_tma_stores(spec, mma, epilogue_n, takes_bytes)
        self.panel_n = count_panel_columns(self.tma_stores)
        self.panel_elements = WARP_M * self.panel_n
        self.staged_stores, self.read_backs = staged_stores, read_backs
        by_panel = [*dict(self.tma_stores), *(staged.store for staged in self.staged_stores)]
        self.direct_stores = [store for store in spec.stores if store not in by_panel]
        self.tensor_maps = [view.make_tensor_map(block, WARP_M) for _, view in self.tma_stores]
        size = WARPS_PER_GROUP * block.consumers * stages * self.panel_elements
        types = dict.fromkeys(store.value.type for store, _ in self.tma_stores)
        self.buffers = {x: block.b.allocate_scratch(x, size, TILE_ALIGNMENT) for x in types}
        types = dict.fromkeys(staged.store.value.type for staged in self.staged_stores)
        self.staging = {
            x: block.b.allocate_scratch(x, size // stages, TILE_ALIGNMENT) for x in types
        }

    def preload_all(self, layout: AccumulatorLayout, origin: TileOrigin) -> Values:
        """Make the stores' loads now, so that their latency passes with that of the operands."""
        return self._preload(find_epilogue_loads(self.spec), layout, origin)

    def preload_biases(
        self, layout: AccumulatorLayout, origin: TileOrigin, registers: int
    ) -> Values:
        """Make the stores' loads that all rows share, if they fit in so many registers."""
        biases = [x for x in find_epilogue_loads(self.spec) if x.vars.isdisjoint(self.spec.m)]
        if count_load_registers(self.spec, biases, layout.width) > registers:
            return {}
        return self._preload(biases, layout, origin)

    def _preload(
        self, loads: Sequence[Load], layout: AccumulatorLayout, origin: TileOrigin
    ) -> Values:
        """Make those of the loads that pack well into registers."""
        spec = self.spec
        point = origin.point.along(spec.m, origin.m + layout.row)
        point = point.along(spec.n, origin.n + layout.column)
        packed = [x for x in loads if x.type.bytes in (2, 4) and not x.vars.isdisjoint(spec.n)]
        if not packed:
            return {}
        values = [self.block.evaluator.evaluate(load, point) for load in packed]
        # Passing through a wait keeps the loads from sinking to their use.
        return dict(zip(packed, self.mma.wait(self.block, 0, *values)))

    def write(
        self,
        accumulators: Sequence[tuple[AccumulatorLayout, Value]],
        origin: TileOrigin,
        per_row: Values | None = None,
        preloaded: Values | None = None,
        read_residuals: Callable[[int], AbstractContextManager[Values]] | None = None,
    ) -> None:
        """Compute and store a tile, one panel at a time.

        `per_row` has values for each row, and `preloaded` for the whole tile. `read_residuals`
        gives values for the panel of that number.
        """
        block, spec = self.block, self.spec
        panels = [
            (layout, acc, start)
            for layout, acc in accumulators
            for start in range(0, layout.width, self.panel_n)
        ]
        issued = 0
        for number, (layout, acc, start) in enumerate(panels):
            rows, n = origin.point.along(spec.m, origin.m + layout.row), origin.n + start
            panel = cut_panel(layout, start, self.panel_n)
            with read_residuals(number) if read_residuals else nullcontext({}) as residuals:
                whole = {spec.acc: acc, **(preloaded or {})}
                given = {x: layout.slice_columns(y, start, panel.width) for x, y in whole.items()}
                given |= {**(per_row or {}), **residuals}
                point = rows.along(spec.n, n + panel.column)
                corner = TileOrigin(origin.point, origin.m + layout.warp_row * WARP_M, n)
                if self.read_backs:
                    in_tile = rows.along(spec.n, origin.n + layout.column)
                    stored = block.evaluator.evaluate(spec.stores[0].value, in_tile, whole)
                    given |= self.read_backs.read(layout, stored, start, point, given)
                if self.direct_stores:
                    self._store_directly(panel, layout.width - start, rows, n, given)
                for staged in self.staged_stores:
                    with self._skip_if_absent(staged.store, rows, n):
                        value = block.evaluator.evaluate(staged.store.value, point, given)
                        width = min(EPILOGUE_N, layout.width - start)
                        tile = self._stage_panel(panel, value.broadcast(panel.axes), width)
                        staged.write(block, tile, corner, width)
                for (store, view), tensor_map in zip(self.tma_stores, self.tensor_maps):
                    value = block.evaluator.evaluate(store.value, point, given)
                    coordinates = view.find_coordinates(rows, corner.m, n)
                    self._store_by_tma(
                        panel, value.broadcast(panel.axes), issued, tensor_map, coordinates
                    )
                    issued += 1
                if read_residuals and not self.tma_stores:  # A TMA store has this fence already.
                    block.fence_warp()

    def _skip_if_absent(self, store: Store, rows: Point, n: Expr) -> AbstractContextManager[None]:
        """Branch around a store in a panel that has none of its columns. That holds for a whole warp."""
        b, column = self.block.b, RegisterAxis("column", EPILOGUE_N)
        along_n = (check for check in store.predicate if check.index.vars <= set(self.spec.n))
        checks = simplify_predicate(along_n, rows.along(self.spec.n, n + column.expr).at)
        uniform = tuple(check for check in checks if column not in check.index.vars)
        return b.if_then(b.test_predicate(uniform)) if uniform else nullcontext()

    def _store_directly(
        self, panel: AccumulatorLayout, columns_left: int, rows: Point, n: Expr, given: Values
    ) -> None:
        spec, layout = self.spec, panel.with_width(min(panel.width, columns_left))
        given = {node: panel.slice_columns(x, 0, layout.width) for node, x in given.items()}
        point = rows.along(spec.n, n + layout.column)
        combine = partial(layout.reduce_segments, spec) if isinstance(spec, Contract) else None
        self.block.evaluator.store(self.direct_stores, point, given, combine)

    def _stage_panel(self, panel: AccumulatorLayout, value: Value, width: int) -> SharedTile:
        """Write the first `width` columns of a panel to the warp's shared memory."""
        b = self.block.b
        tile = SharedTile(self.staging[value.dtype], self.block.warp * self.panel_elements, WARP_M)
        b.sync_warp()  # Other lanes may still be reading the panel before.
        for column in range(0, round_up(width, 16), 16):
            address = panel.find_matrix_address(tile, ZERO, column)
            b.store_matrix(panel.slice_columns(value, column, 16), address)
        b.sync_warp()
        return tile

    def _store_by_tma(
        self,
        panel: AccumulatorLayout,
        value: Value,
        issued: int,
        tensor_map: SSAValue,
        coordinates: Sequence[Expr],
    ) -> None:
        """Store one panel, after `issued` others of this tile."""
        block, b = self.block, self.block.b
        stage = block.warp * self.stages + issued % self.stages
        tile = SharedTile(self.buffers[value.dtype], stage * self.panel_elements, WARP_M)
        if issued == 0:  # TMA may still be reading any stage, for the tile before.
            b.tma_wait(pending=0)
            b.sync_warp()
        elif issued >= self.stages:
            b.tma_wait(pending=self.stages - 1)
            b.sync_warp()
        if value.dtype.bytes == 1:  # stmatrix would take a lane's pairs of columns out of order.
            block.evaluator.memory.store(value, tile.memory, locate_in_panel(panel, tile))
        else:
            for column in range(0, EPILOGUE_N, 16):
                address = panel.find_matrix_address(tile, ZERO, column)
                b.store_matrix(panel.slice_columns(value, column, 16), address)
        block.fence_warp()
        # This is predicated, and not in a branch: a divergent branch in a loop would cost the whole
        # loop its uniform registers.
        b.tma_store(tensor_map, coordinates, source=tile.at(0), predicate=b.elect())
        b.tma_commit()

    def drain(self) -> None:
        """Wait for the last stores. A block must not end while TMA still reads its shared memory."""
        if self.tma_stores:
            self.block.b.tma_wait(pending=0)
