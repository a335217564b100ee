"""Which elements of a result each thread holds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points
from mixr.algebra.kernel_spec import Contract, Store
from mixr.schedules.builder import Address, RegisterAxis, Value, sort_axes
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.tiles import Tile

WARP_ROWS = 16
PART = 64
"""Columns written at a time: one panel of 16-bit elements. It bounds the registers in use."""


@dataclass(frozen=True)
class Layout:
    """A warp's part of a tile: the `height` rows that `warp` numbers, by `width` columns from `left`.

    `lanes` lanes share a row, and take `run` columns in turn. They are neighbours, or else they
    are `apart` and neighbours take neighbouring rows.
    """

    block: Block
    width: int
    lanes: int
    run: int
    warp: Expr
    height: int = WARP_ROWS
    apart: int = 1
    left: Expr = ZERO

    @property
    def row_lanes(self) -> int:
        return self.block.gpu.warp_size // self.lanes

    @property
    def column_lane(self) -> Expr:
        return self.block.lane // self.apart % self.lanes

    @property
    def group(self) -> Var:
        return RegisterAxis("e0", self.width // (self.lanes * self.run))

    @property
    def row_axis(self) -> Var:
        return RegisterAxis("e1", self.height // self.row_lanes)

    @property
    def column_axes(self) -> tuple[Var, Var]:
        return self.group, RegisterAxis("e2", self.run)

    @property
    def axes(self) -> tuple[Var, ...]:
        return sort_axes([self.row_axis, *self.column_axes])

    @property
    def row(self) -> Expr:
        lane = self.block.lane // self.lanes if self.apart == 1 else self.block.lane % self.apart
        return self.warp * self.height + self.row_axis.expr * self.row_lanes + lane

    @property
    def column(self) -> Expr:
        group, within = self.column_axes
        return self.left + (group.expr * self.lanes + self.column_lane) * self.run + within.expr

    def narrowed(self, width: int) -> "Layout":
        return replace(self, width=width)

    def matrix_address(self, tile: Tile, line: Expr, column: int) -> Expr:
        """What a lane gives to move the 16 x 16 elements from here on, in the wgmma layout."""
        lane = self.block.lane
        return tile.offset(self.block.b, line + lane % 16, lane // 16 * 8 + column)

    def read(self, tile: Tile, line: Expr) -> Value:
        """The warp's array, from the 16 lines of a tile of 16-bit elements that start here."""
        b, piece = self.block.b, self.narrowed(16).axes
        addresses = [self.matrix_address(tile, line, c) for c in range(0, self.width, 16)]
        pieces = [b.load_matrix(Address(tile.memory, x), piece) for x in addresses]
        return b.concat(pieces, self.axes)

    def part(self, value: Value, start: int, width: int) -> tuple["Layout", Value]:
        """Some columns of an array. Those past its end repeat earlier ones."""
        part = self.narrowed(width)
        moved = part.group.expr + start // (self.lanes * self.run)
        return part, value.take({self.group: moved % self.group.extent})

    def across_lanes(
        self, value: Value, combiner: str, distances: Iterable[int] | None = None
    ) -> Value:
        """Combine with the lanes at these distances: by default, all that share a row."""
        b = self.block.b
        for distance in _doublings(self.apart, self.lanes) if distances is None else distances:
            other = b.shuffle_xor(value, distance)
            value = b.apply(combiner, value, other)
        return value

    def combine(self, spec: Contract, store: Store, value: Value) -> tuple[Value, RangeCheck]:
        """Combine a store's aligned runs of rows, or of columns. The bound picks one element of each."""
        assert store.combiner
        run, down = num_points(folded := spec.find_combined_axes(store)), folded[-1] in spec.m
        assert down or self.width % run == 0, "the tile cuts a run of columns"
        position = self.row if down else self.column
        value, undo = value.reduce_segments(store.combiner, position, run)
        if down:
            distances = _doublings(self.lanes if self.apart == 1 else 1, min(self.row_lanes, run))
        else:
            distances = _doublings(self.apart, min(self.lanes, run // self.run))
        combined = self.across_lanes(value, store.combiner, distances)
        return combined.take(undo), RangeCheck(position % run, 1)


def _doublings(apart: int, count: int) -> list[int]:
    """The distances at which `count` lanes that are so far apart meet."""
    return [apart << bit for bit in range(count.bit_length() - 1)]
