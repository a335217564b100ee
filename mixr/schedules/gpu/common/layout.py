"""An accumulator's layout says which elements of a tile each thread holds in its registers.

In the layout of wgmma and mma.sync, four lanes share a row and take two columns each in turn, and a
warp's 32 lanes cover 8 rows at once. So in a tile of 16 x 16, lane 5 holds the columns 2, 3, 10 and
11 of the rows 1 and 9.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points
from mixr.algebra.kernel_spec import Contract, Store
from mixr.schedules.builder import Address, RegisterAxis, Value, sort_axes
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.tiles import SharedTile

WARP_M = 16
"""One matrix instruction gives a warp this many rows."""
EPILOGUE_N = 64
"""An epilogue writes this many columns at a time, which bounds the registers in use. They are one
panel of 16-bit elements."""


@dataclass(frozen=True)
class AccumulatorLayout:
    """A warp holds `height` rows by `width` columns of the block's tile.

    Its rows start at `warp_row * height`, and its columns at `first_column`. `lanes_per_row` lanes
    share a row, and take `vector_width` adjacent columns each in turn. Those lanes are `lane_stride`
    apart. If that is more than 1, neighbouring lanes hold neighbouring rows.
    """

    block: ThreadBlock
    width: int
    lanes_per_row: int
    vector_width: int
    warp_row: Expr
    height: int = WARP_M
    lane_stride: int = 1
    first_column: Expr = ZERO

    @property
    def lanes_per_column(self) -> int:
        return self.block.gpu.warp_size // self.lanes_per_row

    @property
    def lane_in_row(self) -> Expr:
        return self.block.lane // self.lane_stride % self.lanes_per_row

    # ---- The axes of a thread's registers

    @property
    def vector_axis(self) -> Var:
        """This counts a thread's vectors along a row."""
        return RegisterAxis("e0", self.width // (self.lanes_per_row * self.vector_width))

    @property
    def row_axis(self) -> Var:
        return RegisterAxis("e1", self.height // self.lanes_per_column)

    @property
    def column_axes(self) -> tuple[Var, Var]:
        """These count a thread's vectors along a row, and the elements of each."""
        return self.vector_axis, RegisterAxis("e2", self.vector_width)

    @property
    def axes(self) -> tuple[Var, ...]:
        return sort_axes([self.row_axis, *self.column_axes])

    # ---- The position of each register in the block's tile

    @property
    def row(self) -> Expr:
        if self.lane_stride == 1:
            lane_in_column = self.block.lane // self.lanes_per_row
        else:
            lane_in_column = self.block.lane % self.lane_stride
        in_warp = self.row_axis.expr * self.lanes_per_column + lane_in_column
        return self.warp_row * self.height + in_warp

    @property
    def column(self) -> Expr:
        vector, element = self.column_axes
        vector_in_row = vector.expr * self.lanes_per_row + self.lane_in_row
        return self.first_column + vector_in_row * self.vector_width + element.expr

    # ---- Moving data

    def with_width(self, width: int) -> "AccumulatorLayout":
        return replace(self, width=width)

    def slice_columns(self, value: Value, start: int, width: int) -> Value:
        """Return some columns of an array, in the layout of that width. Past its end they wrap."""
        first = start // (self.lanes_per_row * self.vector_width)
        vector = self.with_width(width).vector_axis.expr + first
        return value.take({self.vector_axis: vector % self.vector_axis.extent})

    def find_matrix_address(self, tile: SharedTile, line: Expr, column: int) -> Address:
        """Return a lane's address for the ldmatrix or stmatrix of 16 x 16 elements from here on."""
        lane = self.block.lane
        offset = tile.swizzle(self.block.b, line + lane % 16, lane // 16 * 8 + column)
        return Address(tile.memory, offset)

    def load(self, tile: SharedTile, line: Expr) -> Value:
        """Load the warp's array by ldmatrix, from 16 lines of a tile of 16-bit elements."""
        b, axes = self.block.b, self.with_width(16).axes
        addresses = [self.find_matrix_address(tile, line, n) for n in range(0, self.width, 16)]
        return b.concat([b.load_matrix(address, axes) for address in addresses], self.axes)

    def reduce_across_lanes(
        self, value: Value, combiner: str, distances: Iterable[int] | None = None
    ) -> Value:
        """Combine by butterfly shuffles at these distances: by default, over the lanes of a row."""
        b = self.block.b
        if distances is None:
            distances = _list_butterfly_distances(self.lane_stride, self.lanes_per_row)
        for distance in distances:
            value = b.apply(combiner, value, b.shuffle_xor(value, distance))
        return value

    def reduce_segments(
        self, spec: Contract, store: Store, value: Value
    ) -> tuple[Value, RangeCheck]:
        """Combine the aligned segments of rows, or of columns, over which a store reduces.

        The second result holds for one element of each segment, which is the one to store.
        """
        assert store.combiner
        combined_axes = spec.find_combined_axes(store)
        length = num_points(combined_axes)
        if combined_axes[-1] in spec.m:
            position = self.row
            stride = self.lanes_per_row if self.lane_stride == 1 else 1
            lanes = min(self.lanes_per_column, length)
        else:
            assert self.width % length == 0, "the tile cuts a segment of columns"
            position, stride = self.column, self.lane_stride
            lanes = min(self.lanes_per_row, length // self.vector_width)
        value, restore_shape = value.reduce_segments(store.combiner, position, length)
        distances = _list_butterfly_distances(stride, lanes)
        value = self.reduce_across_lanes(value, store.combiner, distances)
        return value.take(restore_shape), RangeCheck(position % length, 1)


def _list_butterfly_distances(stride: int, lanes: int) -> list[int]:
    """Return the distances of the shuffles that combine so many lanes, which are `stride` apart."""
    return [stride << bit for bit in range(lanes.bit_length() - 1)]
