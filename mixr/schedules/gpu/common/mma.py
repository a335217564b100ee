"""Products of tiles: what each kind offers, and plain multiply-adds for types that have no other."""

from collections.abc import Sequence

from mixr.algebra.index import ZERO, Expr, Var
from mixr.algebra.scalar import Scalar, cast
from mixr.dtypes import DType, bf16, f16
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.layout import Layout
from mixr.schedules.gpu.common.operands import Operand, Staged
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, Tile, panel_width


def widened(types: set[DType], subnormals: bool = True) -> set[DType]:
    """If all are floats of a byte or less, a 16-bit type that holds their values."""
    if not all(t.is_float and t.bits <= 8 for t in types):
        return set(types)
    return {f16 if subnormals and all(t.limits[1] <= f16.limits[1] for t in types) else bf16}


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

    def layout(self, block: Block, b_operand: Operand, warp: Expr) -> Layout:
        raise NotImplementedError

    def scratch_bytes(self, rows: int, depth: int) -> int:
        """What `start` needs when `a` is in registers."""
        return 0

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        raise NotImplementedError

    def wait(self, block: Block, pending: int, *values: Value) -> Sequence[Value]:
        """Waits until only the last `pending` products are unfinished. `values` pass through."""
        return values


class Fma(Mma):
    """Eight lanes share a row, and each reads 16 bytes of shared memory at a time."""

    def __init__(self, accumulator: DType):
        super().__init__(accumulator, accumulator)
        self._scratch: dict[Block, Tile] = {}

    def _run(self, b_operand: Operand) -> int:
        return 16 // self.inputs.bytes if b_operand.transposed else 1

    def granule_for(self, b_operand: Operand) -> int:
        return 8 * self._run(b_operand)

    def layout(self, block: Block, b_operand: Operand, warp: Expr) -> Layout:
        return Layout(block, b_operand.width, lanes=8, run=self._run(b_operand), warp=warp)

    def scratch_bytes(self, rows: int, depth: int) -> int:
        return Tile.size(self.inputs, rows, depth) * self.inputs.bytes + TILE_ALIGNMENT

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        block, builder, memory = layout.block, layout.block.b, layout.block.evaluator.memory
        if not isinstance(a, Staged):
            a = self._staged(*a, b)
        run = RegisterAxis("e3", 16 // self.inputs.bytes)
        sums = IterArg(builder.constant(self.accumulator, 0, layout.axes))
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
        block.b.sync_warp()
        # Summing each stage apart keeps the rounding error of a long sum small.
        return total + sums.value if total else sums.value

    def _staged(self, layout: Layout, value: Value, b: Staged) -> Staged:
        """A left operand from registers, by way of rows of scratch that only its warp touches."""
        block, rows = layout.block, (layout.warp.bounds[1] + 1) * layout.height
        if block not in self._scratch:
            size = Tile.size(self.inputs, rows, layout.width)
            self._scratch[block] = Tile(
                block.b.allocate_scratch(self.inputs, size, TILE_ALIGNMENT), ZERO, rows
            )
        tile = self._scratch[block]
        block.evaluator.memory.store(
            value, tile.memory, tile.offset(block.b, layout.row, layout.column)
        )
        block.b.sync_warp()
        return Staged(Operand(b.operand.value, (), ()), tile)


def depth_step(mma: Mma, depth: int) -> int:
    """A stage's share of the depth: one panel, or less if that is all there is."""
    granule = mma.depth_granule
    return min(max(panel_width(mma.inputs), granule), ceil_div(depth, granule) * granule)
