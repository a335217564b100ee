"""Write a consumer's part of a result: by the copy engine where it can, else straight from registers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, num_points
from mixr.algebra.kernel_spec import Attention, Contract, Store
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.builder import Address, Value
from mixr.schedules.gpu.common.layout import PART, WARP_ROWS, Layout
from mixr.schedules.gpu.common.mma import Mma
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, Box, Corner, Tile
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.warp_specialization import WARPS, Team

Values = Mapping[Scalar, Value]
PANEL_BYTES = WARP_ROWS * SWIZZLE_BYTES
"""Of one warp."""
MOST_MAPS = 8
"""Each takes 128 of the 4,352 bytes that a kernel's parameters may have."""


def boxes(spec: Contract | Attention, mma: Mma, width: int) -> list[Box | None]:
    """For each store, the copy engine's view of it, if that can write it."""
    columns = num_points(spec.n)
    whole_panels = (width % PART == 0 or width >= columns) and columns % 8 == 0

    def box(store: Store) -> Box | None:
        if store.predicate or store.combiner or store.value.type.bytes != 2 or not whole_panels:
            return None
        return Box.of(store.buffer, store.offset, spec.m, spec.n)

    copied = spec.stores[: MOST_MAPS if isinstance(mma, Wgmma) else 0]
    return [*map(box, copied), *[None] * (len(spec.stores) - len(copied))]


def _plain_loads(spec: Contract | Attention) -> list[Load]:
    return [x for x in scalar.find_loads(s.value for s in spec.stores) if x.vars <= set(spec.axes)]


def early_words(spec: Contract, width: int) -> float:
    """The registers that `load_early` takes."""
    return _words(spec, _plain_loads(spec), width)


def _words(spec: Contract | Attention, loads: Sequence[Load], width: int) -> float:
    return sum(
        max(load.type.bytes / 4, 0.5)
        * (1 if load.vars.isdisjoint(spec.m) else 2)
        * (1 if load.vars.isdisjoint(spec.n) else width // 4)
        for load in loads
    )


class Epilogue:
    """Each warp stages its own 16 rows, in `slots` panels in turn, so warps need no barrier."""

    def __init__(self, team: Team, spec: Contract | Attention, mma: Mma, width: int, slots: int):
        self.team, self.spec, self.mma, self.slots = team, spec, mma, slots
        self.copied = [(s, box) for s, box in zip(spec.stores, boxes(spec, mma, width)) if box]
        self.direct = [store for store in spec.stores if store not in dict(self.copied)]
        self.maps = [box.tensor_map(team, WARP_ROWS) for _, box in self.copied]
        size = WARPS * team.consumers * slots * WARP_ROWS * PART
        types = {store.value.type: None for store, _ in self.copied}
        self.staging = {
            dtype: team.b.allocate_scratch(dtype, size, TILE_ALIGNMENT) for dtype in types
        }

    @staticmethod
    def bytes_a_slot(spec: Contract | Attention, mma: Mma, width: int, consumers: int) -> int:
        types = {s.value.type for s, box in zip(spec.stores, boxes(spec, mma, width)) if box}
        return len(types) * WARPS * consumers * PANEL_BYTES

    def load_early(self, layout: Layout, corner: Corner) -> Values:
        """The stores' loads, made now so that their latency passes with that of the operands."""
        return self._load(_plain_loads(self.spec), layout, corner)

    def load_biases(self, layout: Layout, corner: Corner, registers: int) -> Values:
        """Make the stores' loads that all rows share, if they fit in so many registers."""
        biases = [x for x in _plain_loads(self.spec) if x.vars.isdisjoint(self.spec.m)]
        fit = _words(self.spec, biases, layout.width) <= registers
        return self._load(biases, layout, corner) if fit else {}

    def _load(self, loads: Sequence[Load], layout: Layout, corner: Corner) -> Values:
        spec = self.spec
        point = corner.point.along(spec.m, corner.row + layout.row)
        point = point.along(spec.n, corner.column + layout.column)
        # A wait keeps them from sinking to their use. It suits those that pack well into registers.
        whole = [x for x in loads if x.type.bytes in (2, 4) and not x.vars.isdisjoint(spec.n)]
        values = [self.team.evaluator.value(load, point) for load in whole]
        return dict(zip(whole, self.mma.wait(self.team, 0, *values))) if whole else {}

    def write(
        self,
        results: Sequence[tuple[Layout, Value]],
        corner: Corner,
        given: Values | None = None,
        loaded: Values | None = None,
        fetch: Callable[[int], AbstractContextManager[Values]] | None = None,
    ) -> None:
        """`given` has values for each row, `loaded` for the whole tile, and `fetch` for each panel."""
        team, spec, used = self.team, self.spec, 0
        panels = [(*each, start) for each in results for start in range(0, each[0].width, PART)]
        for number, (layout, total, start) in enumerate(panels):
            whole = {spec.acc: total, **(loaded or {})}
            rows = corner.point.along(spec.m, corner.row + layout.row)
            column = corner.column + start
            with fetch(number) if fetch else nullcontext({}) as fetched:
                values = {node: layout.part(x, start, PART)[1] for node, x in whole.items()}
                values |= {**(given or {}), **fetched}
                panel = layout.narrowed(PART)
                if self.direct:
                    part = layout.narrowed(min(PART, layout.width - start))
                    cut = {node: panel.part(x, 0, part.width)[1] for node, x in values.items()}
                    here = rows.along(spec.n, column + part.column)
                    combine = partial(part.combine, spec) if isinstance(spec, Contract) else None
                    team.evaluator.store(self.direct, here, cut, combine)
                here = rows.along(spec.n, column + panel.column)
                for (store, box), tensor_map in zip(self.copied, self.maps):
                    value = team.evaluator.value(store.value, here, values).broadcast(panel.axes)
                    where = box.coordinates(rows, corner.row + layout.warp * WARP_ROWS, column)
                    self._copy_out(panel, value, used, tensor_map, where)
                    used += 1
                if fetch and not self.copied:
                    team.fence_warp()

    def _copy_out(
        self, panel: Layout, value: Value, used: int, tensor_map: SSAValue, where: Sequence[Expr]
    ) -> None:
        team, b = self.team, self.team.b
        slot = team.warp * self.slots + used % self.slots
        tile = Tile(self.staging[value.dtype], slot * WARP_ROWS * PART, WARP_ROWS)
        if used == 0 or used >= self.slots:
            b.tma_wait(pending=self.slots - 1 if used else 0)
            b.sync_warp()
        for first in range(0, PART, 16):
            address = panel.matrix_address(tile, ZERO, first)
            b.store_matrix(panel.part(value, first, 16)[1], Address(tile.memory, address))
        team.fence_warp()
        # Predicated, not branched round: a divergent branch in a loop would cost the whole loop
        # its uniform registers.
        b.tma_store(tensor_map, where, source=tile.at(0), predicate=team.elected())
        b.tma_commit()

    def drain(self) -> None:
        """A block must not end while the copy engine still reads its shared memory."""
        if self.copied:
            self.team.b.tma_wait(pending=0)
