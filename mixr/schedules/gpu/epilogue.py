"""Write a consumer's part of a result: by the copy engine where it can, else straight from registers."""

from collections.abc import Mapping
from functools import partial

from mixr.algebra.forms import Attention, Contract, Store
from mixr.algebra.index import ZERO, Bound, Expr, volume
from mixr.algebra.scalar import Scalar
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import Value
from mixr.schedules.evaluate import Point
from mixr.schedules.gpu.mma import WARP_ROWS, Layout, Mma, Wgmma
from mixr.schedules.gpu.team import ROWS, Team
from mixr.schedules.gpu.tiles import TILE_ALIGNMENT, Box, Tile

PART = 64
"""Columns written at a time: one panel of 16-bit elements. It bounds the registers in use."""


def boxes(form: Contract | Attention, mma: Mma, width: int) -> list[Box | None]:
    """For each store, the copy engine's view of it, if that can write it."""
    columns = volume(form.columns)
    whole_panels = (width % PART == 0 or width >= columns) and columns % 8 == 0

    def box(store: Store) -> Box | None:
        if store.guards or store.combiner or store.value.type.bytes != 2 or not whole_panels:
            return None
        return Box.of(store.buffer, store.offset, form.rows, form.columns)

    return [box(store) if isinstance(mma, Wgmma) else None for store in form.stores]


def staging_bytes(consumers: int, slots: int) -> int:
    return consumers * slots * ROWS * SWIZZLE_BYTES


class Epilogue:
    """Each warp stages its own 16 rows, in `slots` panels in turn, so warps need no barrier."""

    def __init__(self, team: Team, form: Contract | Attention, mma: Mma, width: int, slots: int):
        self.team, self.form, self.slots = team, form, slots
        self.copied = [(s, box) for s, box in zip(form.stores, boxes(form, mma, width)) if box]
        self.direct = [store for store in form.stores if store not in dict(self.copied)]
        self.maps = [box.tensor_map(team, WARP_ROWS) for _, box in self.copied]
        size = staging_bytes(team.consumers, slots) // 2
        types = {store.value.type: None for store, _ in self.copied}
        self.staging = {dtype: team.b.scratch(dtype, size, TILE_ALIGNMENT) for dtype in types}

    @staticmethod
    def bytes_a_slot(form: Contract | Attention, mma: Mma, width: int, consumers: int) -> int:
        types = {s.value.type for s, box in zip(form.stores, boxes(form, mma, width)) if box}
        return len(types) * staging_bytes(consumers, 1)

    def write(
        self,
        layout: Layout,
        total: Value,
        point: Point,
        corner: tuple[Expr, Expr],
        given: Mapping[Scalar, Value] | None = None,
    ) -> None:
        team, b, form, (row, column) = self.team, self.team.b, self.form, corner
        point, used = point.along(form.rows, row + layout.row), 0

        def columns(start: int, width: int) -> tuple[Layout, Point, dict[Scalar, Value]]:
            part, value = layout.part(total, start, width)
            here = point.along(form.columns, column + start + part.column)
            return part, here, {**(given or {}), form.total: value}

        for start in range(0, layout.width, PART):
            if self.direct:
                part, here, values = columns(start, min(PART, layout.width - start))
                team.evaluator.store(self.direct, here, values, partial(self._combine, part))
            for (store, box), tensor_map in zip(self.copied, self.maps):
                part, here, values = columns(start, PART)
                value = team.evaluator.value(store.value, here, values).over(part.axes)
                slot = team.warp * self.slots + used % self.slots
                tile = Tile(self.staging[value.dtype], slot * WARP_ROWS * PART, WARP_ROWS)
                if used == 0 or used >= self.slots:
                    b.effect(simt.TmaWaitOp, pending=self.slots - 1 if used else 0)
                    b.effect(simt.SyncWarpOp)
                for first in range(0, PART, 16):
                    address = matrix_address(team, tile, ZERO, first)
                    b.effect(
                        simt.StoreMatrixOp, part.part(value, first, 16)[1], tile.memory, address
                    )
                b.effect(simt.ProxyFenceOp)
                b.effect(simt.SyncWarpOp)
                where = box.coordinates(point, row + team.warp * WARP_ROWS, column + start)
                # Predicated, not branched round: a divergent branch in a loop would cost the
                # whole loop its uniform registers.
                b.effect(
                    simt.TmaStoreOp, team.elected(), tensor_map, tile.memory, tile.start, *where
                )
                b.effect(simt.TmaCommitOp)
                used += 1

    def _combine(self, layout: Layout, store: Store, value: Value) -> tuple[Value, Bound]:
        assert isinstance(self.form, Contract) and store.combiner
        folded = self.form.folded(store)
        return layout.combine_runs(
            value, store.combiner, volume(folded), folded[-1] in self.form.rows
        )

    def drain(self) -> None:
        """A block must not end while the copy engine still reads its shared memory."""
        if self.copied:
            self.team.b.effect(simt.TmaWaitOp, pending=0)


def matrix_address(team: Team, tile: Tile, line: Expr, column: int) -> Expr:
    """What a lane gives to move the 16 x 16 elements from here on, in the wgmma layout."""
    return tile.offset(team.b, line + team.lane % 16, team.lane // 16 * 8 + column)
