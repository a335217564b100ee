"""A main loop multiplies tiles through `Mma`, the interface of a matrix multiply-accumulate.

It has three kinds: `Wgmma` for Hopper, `WarpMma` for mma.sync, MFMA and WMMA, and `Fma` here, for the
types that no matrix instruction takes. Each computes acc += A B, where A is m x k and B is k x n.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Var
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Scalar, cast
from mixr.dtypes import DType, bf16, f16
from mixr.schedules.builder import IterArg, RegisterAxis, Value, round_up
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, SharedTile, panel_width


class RegisterOperand(NamedTuple):
    """This is an A operand in registers, such as the weights that a softmax has just made."""

    layout: AccumulatorLayout
    value: Value


def widen_small_floats(types: set[DType], keeps_subnormals: bool = True) -> set[DType]:
    """If all the types are floats of a byte or less, return one 16-bit type that holds them all."""
    if not all(dtype.is_float and dtype.bits <= 8 for dtype in types):
        return set(types)
    fits_f16 = all(dtype.limits[1] <= f16.limits[1] for dtype in types)
    return {f16 if fits_f16 and keeps_subnormals else bf16}


class Mma(ABC):
    """`issue` begins a product of tiles, which may run asynchronously until a `wait`."""

    def __init__(self, inputs: DType, accumulator: DType):
        self.inputs, self.accumulator = inputs, accumulator

    @property
    def unit(self) -> str:
        """This is the key of its speed in `Gpu.rates`, or "" for plain multiply-adds."""
        return ""

    @property
    def k_granule(self) -> int:
        """A tile's k must be a multiple of this."""
        return max(8, 32 // self.inputs.bytes)

    @abstractmethod
    def find_n_granule(self, b: TiledOperand) -> int:
        """Return what a tile's n must be a multiple of."""

    def choose_block_k(self, k: int) -> int:
        """Return the k of one pipeline stage: one panel, or less if that is all there is."""
        return min(max(panel_width(self.inputs), self.k_granule), round_up(hint(k), self.k_granule))

    def make_operand(self, value: Scalar, mn_axes: Axes, k_axes: Axes) -> TiledOperand:
        return TiledOperand(cast(value, self.inputs), mn_axes, k_axes)

    @abstractmethod
    def make_layout(self, block: ThreadBlock, b: TiledOperand, warp_row: Expr) -> AccumulatorLayout:
        """Return the layout of a warp's accumulator, for products with this B operand."""

    def count_scratch_bytes(self, m: int, k: int) -> int:
        """Return the shared memory that `issue` needs for an A operand in registers."""
        return 0

    @abstractmethod
    def issue(
        self,
        layout: AccumulatorLayout,
        a: SharedOperand | RegisterOperand,
        b: SharedOperand,
        acc: Value | None,
    ) -> Value:
        """Begin acc + A B, or just A B if `acc` is None. Only `wait` and `issue` may use the result."""

    def wait(self, block: ThreadBlock, pending: int, *values: Value) -> Sequence[Value]:
        """Wait until only the last `pending` products are unfinished, and return `values` for use."""
        return values


class Fma(Mma):
    """This multiplies by scalar fused multiply-adds, as a SIMT GEMM does.

    Eight lanes share a row, and each reads 16 bytes of shared memory at a time.
    """

    LANES_PER_ROW = 8
    MIN_FMAS_TO_UNROLL = 1 << 30

    def __init__(self, accumulator: DType, total_fmas: int = 0):
        """A kernel with many multiply-adds repays the time to compile each stage unrolled."""
        super().__init__(accumulator, accumulator)
        self.is_unrolled = hint(total_fmas) >= self.MIN_FMAS_TO_UNROLL
        self._scratch: dict[ThreadBlock, SharedTile] = {}

    def _find_vector_width(self, b: TiledOperand) -> int:
        return 16 // self.inputs.bytes if b.transposed else 1

    def find_n_granule(self, b: TiledOperand) -> int:
        return self.LANES_PER_ROW * self._find_vector_width(b)

    def make_layout(self, block: ThreadBlock, b: TiledOperand, warp_row: Expr) -> AccumulatorLayout:
        vector_width = self._find_vector_width(b)
        # Neighbouring lanes that read the same columns of B share one access to shared memory.
        stride = block.gpu.warp_size // self.LANES_PER_ROW if self.is_unrolled else 1
        return AccumulatorLayout(
            block, b.block_mn, self.LANES_PER_ROW, vector_width, warp_row, lane_stride=stride
        )

    def count_scratch_bytes(self, m: int, k: int) -> int:
        return SharedTile.count_elements(self.inputs, m, k) * self.inputs.bytes + TILE_ALIGNMENT

    def issue(
        self,
        layout: AccumulatorLayout,
        a: SharedOperand | RegisterOperand,
        b: SharedOperand,
        acc: Value | None,
    ) -> Value:
        builder, memory = layout.block.b, layout.block.evaluator.memory
        if isinstance(a, RegisterOperand):
            a = self._spill(a, b)

        def load(side: SharedOperand, mn: Expr, k: Expr) -> Value:
            return memory.load(side.tile.memory, side.tile.swizzle(builder, *side.orient(mn, k)))

        # Summing each stage apart keeps the rounding error of a long sum small.
        partial = IterArg(builder.constant(self.accumulator, 0, layout.axes))
        element = RegisterAxis("e3", 16 // self.inputs.bytes)
        chunks = b.operand.block_k // element.extent
        unrolled = chunks if self.is_unrolled else 1
        with builder.loop(chunks // unrolled, [partial]) as trip:
            for chunk in range(unrolled):
                k = (trip * unrolled + chunk) * element.extent + element.expr
                lhs, rhs = load(a, layout.row, k), load(b, layout.column, k)
                for i in range(element.extent):
                    at: dict[Var, Expr] = {element: ZERO + i}
                    partial.value = lhs.take(at).fma(rhs.take(at), partial.value)
        builder.sync_warp()
        return partial.value if acc is None else acc + partial.value

    def _spill(self, a: RegisterOperand, b: SharedOperand) -> SharedOperand:
        """Move an A operand to rows of shared memory that only its own warp touches."""
        layout, block = a.layout, a.layout.block
        if block not in self._scratch:
            rows = (layout.warp_row.bounds[1] + 1) * layout.height
            size = SharedTile.count_elements(self.inputs, rows, layout.width)
            memory = block.b.allocate_scratch(self.inputs, size, TILE_ALIGNMENT)
            self._scratch[block] = SharedTile(memory, ZERO, rows)
        tile = self._scratch[block]
        offset = tile.swizzle(block.b, layout.row, layout.column)
        block.evaluator.memory.store(a.value, tile.memory, offset)
        block.b.sync_warp()
        return SharedOperand(TiledOperand(b.operand.value, (), ()), tile)
