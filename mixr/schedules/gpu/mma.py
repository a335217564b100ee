"""Products of tiles: on the tensor cores, or by plain multiply-adds for the types they lack."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from mixr.algebra.index import ZERO, Bound, Expr, Var, volume
from mixr.algebra.scalar import Scalar, cast
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES, WARP
from mixr.dialects.syntax import type_of
from mixr.dtypes import DType, bf16, f16, f32, i32, i64
from mixr.schedules.builder import Cell, Element, Value, arranged, ceil_div
from mixr.schedules.gpu.movers import Feed, Operand, Staged
from mixr.schedules.gpu.team import ROWS, WARPS, Team
from mixr.schedules.gpu.tiles import TILE_ALIGNMENT, Tile, panel_width
from mixr.targets import Gpu

WARP_ROWS = ROWS // WARPS
PART = 64
"""Columns written at a time: one panel of 16-bit elements. It bounds the registers in use."""


@dataclass(frozen=True)
class Layout:
    """Which elements of a 64-row result each thread of a consumer holds.

    A warp has the 16 rows of its tile that `warp` numbers. `lanes` neighbouring lanes share a row,
    and take `run` columns in turn.
    """

    team: Team
    width: int
    lanes: int
    run: int
    warp: Expr

    @property
    def group(self) -> Var:
        return Element("e0", self.width // (self.lanes * self.run))

    @property
    def row_axis(self) -> Var:
        return Element("e1", WARP_ROWS * self.lanes // WARP)

    @property
    def column_axes(self) -> tuple[Var, Var]:
        return self.group, Element("e2", self.run)

    @property
    def axes(self) -> tuple[Var, ...]:
        return arranged([self.row_axis, *self.column_axes])

    @property
    def row(self) -> Expr:
        within = self.row_axis.expr * (WARP // self.lanes) + self.team.lane // self.lanes
        return self.warp * WARP_ROWS + within

    @property
    def column(self) -> Expr:
        group, within = self.column_axes
        return (group.expr * self.lanes + self.team.lane % self.lanes) * self.run + within.expr

    def narrowed(self, width: int) -> "Layout":
        return replace(self, width=width)

    def slabs(self, count: int) -> list["Layout"]:
        """For a consumer that makes several products of 64 rows, one below the other."""
        first = ZERO if self.team.alternate else self.team.consumer * count
        return [replace(self, warp=(first + i) * WARPS + self.warp % WARPS) for i in range(count)]

    def matrix_address(self, tile: Tile, line: Expr, column: int) -> Expr:
        """What a lane gives to move the 16 x 16 elements from here on, in the wgmma layout."""
        lane = self.team.lane
        return tile.offset(self.team.b, line + lane % 16, lane // 16 * 8 + column)

    def read(self, tile: Tile, line: Expr) -> Value:
        """The warp's array, from the 16 lines of a tile of 16-bit elements that start here."""
        b, piece = self.team.b, self.narrowed(16).axes
        addresses = [self.matrix_address(tile, line, c) for c in range(0, self.width, 16)]
        pieces = [b.result(simt.LoadMatrixOp, tile.dtype, piece, tile.memory, x) for x in addresses]
        elements = range(volume(self.axes))
        return b.result(simt.PickOp, tile.dtype, self.axes, *pieces, elements=elements)

    def part(self, value: Value, start: int, width: int) -> tuple["Layout", Value]:
        """Some columns of an array. Those past its end repeat earlier ones."""
        part = self.narrowed(width)
        moved = part.group.expr + start // (self.lanes * self.run)
        return part, value.take({self.group: moved % self.group.extent})

    def across_lanes(
        self, value: Value, combiner: str, distances: Iterable[int] | None = None
    ) -> Value:
        """Combine with the lanes at these distances: by default, all that share a row."""
        b = self.team.b
        for distance in _doublings(1, self.lanes) if distances is None else distances:
            other = b.result(simt.ShuffleXorOp, value.dtype, value.axes, value, lanes=distance)
            value = b.apply(combiner, value, other)
        return value

    def combine_runs(
        self, value: Value, combiner: str, run: int, down: bool
    ) -> tuple[Value, Bound]:
        """Combine aligned runs of rows, or of columns. The bound picks one element of each."""
        position = self.row if down else self.column
        value, undo = value.fold_runs(combiner, position, run)
        if down:
            distances = _doublings(self.lanes, min(WARP, self.lanes * run))
        else:
            distances = _doublings(1, min(self.lanes, run // self.run))
        return self.across_lanes(value, combiner, distances).take(undo), Bound(position % run, 1)


def _doublings(first: int, end: int) -> list[int]:
    return [1 << bit for bit in range(WARP.bit_length()) if first <= 1 << bit < end]


def matrix_input(
    gpu: Gpu, operands: Sequence[Scalar], accumulator: DType, tf32: bool = False
) -> DType | None:
    """The type in which the tensor cores can multiply these operands with no loss, or as `tf32`.

    f8 goes as f16: Hopper's own f8 instruction keeps only about 14 bits of each sum.
    """
    types = {operand.type for operand in operands}
    if all(t.is_float and t.bits <= 8 for t in types):
        types = {bf16 if any(t.limits[1] > f16.limits[1] for t in types) else f16}
    (dtype, *others) = types
    fits = not others and (tf32 or dtype in gpu.matrix_inputs) and accumulator in (f32, i32)
    return dtype if fits else None


class Mma:
    """`start` begins a product, and `wait` gives the registers of those that are done."""

    def __init__(self, inputs: DType, accumulator: DType):
        self.inputs, self.accumulator = inputs, accumulator

    def operand(self, value: Scalar, across: tuple[Var, ...], depth: tuple[Var, ...]) -> Operand:
        return Operand(cast(value, self.inputs), across, depth)

    @property
    def unit(self) -> str:
        return ""

    @property
    def depth_granule(self) -> int:
        return max(8, 32 // self.inputs.bytes)

    def granule_for(self, b_operand: Operand) -> int:
        """What a result's width must be a multiple of."""
        raise NotImplementedError

    def layout(self, team: Team, b_operand: Operand) -> Layout:
        raise NotImplementedError

    def scratch_bytes(self, consumers: int, depth: int) -> int:
        """What `start` needs when `a` is in registers."""
        return 0

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        raise NotImplementedError

    def wait(self, team: Team, pending: int, *values: Value) -> Sequence[Value]:
        """Waits until only the last `pending` products are unfinished. `values` pass through."""
        raise NotImplementedError

    def sum_over(
        self,
        layouts: Sequence[Layout],
        feed: Feed,
        steps: int,
        resident: Feed | None = None,
        started: Callable[[], None] = lambda: None,
    ) -> Sequence[Value]:
        """For each layout, the sum of the products of the next `steps` stages of two operands.

        The second may instead be `resident`, with a stage for each step. `started` is called when
        the last product has been started.
        """
        team, ring = feed.team, feed.ring
        b, axes = team.b, layouts[0].axes
        totals = [Cell(b.constant(self.accumulator, 0, axes)) for _ in layouts]
        previous = Cell(b.constant(i32, 0))
        with b.loop(steps, [*totals, previous, ring.turn]) as step:
            stage = ring.take()
            lhs, rhs = feed.tiles(stage) + (resident.tiles(step) if resident else [])
            for layout, total in zip(layouts, totals):
                total.value = self.start(layout, lhs, rhs, total.value if steps > 1 else None)
            if steps > 1:
                self.wait(team, len(layouts))
                ring.release(b.variable(previous.value, feed.stages), [b.index(step) > 0])
            previous.value = b.index(stage)
        started()
        results = self.wait(team, 0, *(total.value for total in totals))
        ring.release(b.variable(previous.value, feed.stages))
        return results


class Wgmma(Mma):
    """PTX ISA, wgmma.mma_async: 64 rows by up to 256 columns, 32 bytes of depth at a time."""

    @property
    def unit(self) -> str:
        return "tf32" if self.inputs is f32 else self.inputs.name

    def granule_for(self, b_operand: Operand) -> int:
        return 8 if self.inputs.is_float else 16

    def operand(self, value: Scalar, across: tuple[Var, ...], depth: tuple[Var, ...]) -> Operand:
        return replace(super().operand(value, across, depth), may_transpose=self.inputs.bytes == 2)

    def layout(self, team: Team, b_operand: Operand) -> Layout:
        return Layout(team, b_operand.width, lanes=4, run=2, warp=team.warp)

    def _descriptor(self, team: Team, staged: Staged, across: Expr, depth: int) -> Value:
        tile = staged.tile
        base = tile.unswizzled(*staged.position(across, ZERO))
        moved = tile.unswizzled(*staged.position(across, ZERO + depth)) - base
        panels = tile.lines * SWIZZLE_BYTES if staged.operand.transposed else 0
        settings = {"offset": moved.constant * tile.dtype.bytes, "panel_bytes": panels}
        return team.b.result(simt.DescriptorOp, i64, (), tile.memory, base, **settings)

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        team, step = layout.team, self.depth_granule
        held = [] if isinstance(a, Staged) else [a[1]]
        tied = _tied(team, simt.WgmmaFenceOp, [*held, *([total] if total else [])])
        total = tied[-1] if total else None
        for depth in range(0, b.operand.step, step):
            if isinstance(a, Staged):
                lhs = self._descriptor(team, a, layout.warp // WARPS * ROWS, depth)
            else:  # A result's layout is also that of a left operand.
                lhs = a[0].part(tied[0], depth, step)[1]
            total = team.b.result(
                simt.WgmmaOp,
                self.accumulator,
                layout.axes,
                lhs,
                self._descriptor(team, b, ZERO, depth),
                *([total] if total else []),
                inputs=type_of(self.inputs),
                transpose_a=isinstance(a, Staged) and a.operand.transposed,
                transpose_b=b.operand.transposed,
            )
        team.b.effect(simt.WgmmaCommitOp)
        assert total
        return total

    def wait(self, team: Team, pending: int, *values: Value) -> Sequence[Value]:
        return _tied(team, simt.WgmmaWaitOp, values, pending=pending)


def _tied(
    team: Team, op_type: type[simt.TiedOp], values: Sequence[Value], **settings: int
) -> list[Value]:
    operands = [value.ssa for value in values]
    op = team.b.emit(op_type.make(operands, [v.type for v in operands], **settings))
    return [Value(team.b, result, value.axes) for result, value in zip(op.results, values)]


class Fma(Mma):
    """Each thread holds four rows, and reads 16 bytes of shared memory at a time."""

    def __init__(self, accumulator: DType):
        super().__init__(accumulator, accumulator)
        self._scratch: dict[Team, Tile] = {}

    def _run(self, b_operand: Operand) -> int:
        return 16 // self.inputs.bytes if b_operand.transposed else 1

    def granule_for(self, b_operand: Operand) -> int:
        return 8 * self._run(b_operand)

    def layout(self, team: Team, b_operand: Operand) -> Layout:
        return Layout(team, b_operand.width, lanes=8, run=self._run(b_operand), warp=team.warp)

    def scratch_bytes(self, consumers: int, depth: int) -> int:
        return Tile.size(self.inputs, consumers * ROWS, depth) * self.inputs.bytes + TILE_ALIGNMENT

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        team, builder, memory = layout.team, layout.team.b, layout.team.evaluator.memory
        if not isinstance(a, Staged):
            a = self._staged(*a, b)
        run = Element("e3", 16 // self.inputs.bytes)
        sums = Cell(builder.constant(self.accumulator, 0, layout.axes))
        with builder.loop(b.operand.step // run.extent, [sums]) as chunk:
            depth = chunk * run.extent + run.expr
            lhs, rhs = (
                memory.load(
                    side.tile.memory, side.tile.offset(builder, *side.position(across, depth))
                )
                for side, across in ((a, layout.row), (b, layout.column))
            )
            for k in range(run.extent):
                sums.value = lhs.take({run: ZERO + k}).fma(rhs.take({run: ZERO + k}), sums.value)
        team.b.effect(simt.SyncWarpOp)
        # Summing each stage apart keeps the rounding error of a long sum small.
        return total + sums.value if total else sums.value

    def _staged(self, layout: Layout, value: Value, b: Staged) -> Staged:
        """A left operand from registers, by way of rows of scratch that only its warp touches."""
        team, rows = layout.team, layout.team.consumers * ROWS
        if team not in self._scratch:
            size = Tile.size(self.inputs, rows, layout.width)
            self._scratch[team] = Tile(
                team.b.scratch(self.inputs, size, TILE_ALIGNMENT), ZERO, rows
            )
        tile = self._scratch[team]
        team.evaluator.memory.store(
            value, tile.memory, tile.offset(team.b, layout.row, layout.column)
        )
        team.b.effect(simt.SyncWarpOp)
        return Staged(Operand(b.operand.value, (), ()), tile)

    def wait(self, team: Team, pending: int, *values: Value) -> Sequence[Value]:
        return values


def depth_step(mma: Mma, depth: int) -> int:
    """A stage's share of the depth: one panel, or less if that is all there is."""
    granule = mma.depth_granule
    return min(max(panel_width(mma.inputs), granule), ceil_div(depth, granule) * granule)
