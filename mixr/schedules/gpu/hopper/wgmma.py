"""Products on Hopper's tensor cores."""

from collections.abc import Sequence
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr, Var
from mixr.algebra.scalar import Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dtypes import DType, f32, i32
from mixr.schedules.builder import Address, Value
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.layout import Layout
from mixr.schedules.gpu.common.mma import Mma, widened
from mixr.schedules.gpu.common.operands import Operand, Staged
from mixr.schedules.gpu.tma.warp_specialization import ROWS, WARPS
from mixr.targets import Gpu


def matrix_input(
    gpu: Gpu, operands: Sequence[Scalar], accumulator: DType, tf32: bool = False
) -> DType | None:
    """The type in which the tensor cores can multiply these operands with no loss, or as `tf32`.

    f8 goes as f16: Hopper's own f8 instruction keeps only about 14 bits of each sum.
    """
    dtype, *others = widened({operand.type for operand in operands})
    fits = not others and (tf32 or dtype in gpu.wgmma_inputs) and accumulator in (f32, i32)
    return dtype if fits else None


class Wgmma(Mma):
    """PTX ISA, wgmma.mma_async: 64 rows by up to 256 columns, 32 bytes of depth at a time."""

    @property
    def unit(self) -> str:
        return "tf32" if self.inputs is f32 else self.inputs.name

    def granule_for(self, b_operand: Operand) -> int:
        return 8 if self.inputs.is_float else 16

    def operand(self, value: Scalar, across: tuple[Var, ...], depth: tuple[Var, ...]) -> Operand:
        return replace(super().operand(value, across, depth), may_transpose=self.inputs.bytes == 2)

    def layout(self, block: Block, b_operand: Operand, warp: Expr) -> Layout:
        return Layout(block, b_operand.width, lanes=4, run=2, warp=warp)

    def _descriptor(self, block: Block, staged: Staged, across: Expr, depth: int) -> Value:
        tile = staged.tile
        base = tile.unswizzled(*staged.position(across, ZERO))
        moved = tile.unswizzled(*staged.position(across, ZERO + depth)) - base
        panels = tile.lines * SWIZZLE_BYTES if staged.operand.transposed else 0
        return block.b.wgmma_descriptor(
            Address(tile.memory, base),
            offset=moved.constant * tile.dtype.bytes,
            leading_byte_offset=panels,
        )

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        block, step = layout.block, self.depth_granule
        held = [] if isinstance(a, Staged) else [a[1]]
        tied = block.b.wgmma_fence([*held, *([total] if total else [])])
        total = tied[-1] if total else None
        for depth in range(0, b.operand.step, step):
            if isinstance(a, Staged):
                lhs = self._descriptor(block, a, layout.warp // WARPS * ROWS, depth)
            else:  # A result's layout is also that of a left operand.
                lhs = a[0].part(tied[0], depth, step)[1]
            total = block.b.wgmma(
                lhs,
                self._descriptor(block, b, ZERO, depth),
                total,
                layout.axes,
                input_dtype=self.inputs,
                transpose_a=isinstance(a, Staged) and a.operand.transposed,
                transpose_b=b.operand.transposed,
            )
        block.b.wgmma_commit()
        assert total
        return total

    def wait(self, block: Block, pending: int, *values: Value) -> Sequence[Value]:
        return block.b.wgmma_wait(values, pending)
