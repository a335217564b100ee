"""wgmma is Hopper's asynchronous matrix instruction, which a warpgroup of four warps issues."""

from collections.abc import Sequence
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dtypes import DType, f32, i32
from mixr.schedules.builder import Address, Value
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.mma import Mma, RegisterOperand, widen_small_floats
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.tma.warp_specialization import WARPS_PER_GROUP, WGMMA_M
from mixr.targets import Gpu


class Wgmma(Mma):
    """One wgmma.mma_async multiplies 64 rows by up to 256 columns, over 32 bytes of k.

    B is in shared memory. A is there too, or in registers.
    """

    @property
    def unit(self) -> str:
        return "tf32" if self.inputs is f32 else self.inputs.name

    def find_n_granule(self, b: TiledOperand) -> int:
        return 8 if self.inputs.is_float else 16

    def make_operand(self, value: Scalar, mn_axes: Axes, k_axes: Axes) -> TiledOperand:
        operand = super().make_operand(value, mn_axes, k_axes)
        return replace(operand, may_transpose=self.inputs.bytes == 2)

    def make_layout(self, block: ThreadBlock, b: TiledOperand, warp_row: Expr) -> AccumulatorLayout:
        return AccumulatorLayout(
            block, b.block_mn, lanes_per_row=4, vector_width=2, warp_row=warp_row
        )

    def issue(
        self,
        layout: AccumulatorLayout,
        a: SharedOperand | RegisterOperand,
        b: SharedOperand,
        acc: Value | None,
    ) -> Value:
        block = layout.block
        registers = [a.value] if isinstance(a, RegisterOperand) else []
        if acc is None:
            registers = block.b.wgmma_fence(registers)
        else:
            *registers, acc = block.b.wgmma_fence([*registers, acc])
        for k in range(0, b.operand.block_k, self.k_granule):
            if isinstance(a, RegisterOperand):  # An accumulator's layout is also that of A.
                lhs = a.layout.slice_columns(registers[0], k, self.k_granule)
            else:
                lhs = _make_descriptor(block, a, layout.warp_row // WARPS_PER_GROUP * WGMMA_M, k)
            acc = block.b.wgmma(
                lhs,
                _make_descriptor(block, b, ZERO, k),
                acc,
                layout.axes,
                input_dtype=self.inputs,
                transpose_a=isinstance(a, SharedOperand) and a.operand.transposed,
                transpose_b=b.operand.transposed,
            )
        block.b.wgmma_commit()
        assert acc is not None
        return acc

    def wait(self, block: ThreadBlock, pending: int, *values: Value) -> Sequence[Value]:
        return block.b.wgmma_wait(values, pending)


def is_promoted(mma: Mma) -> bool:
    """Tell whether it is wgmma on f8, whose sums keep only 14 bits, so that each step's is added in f32."""
    return isinstance(mma, Wgmma) and mma.inputs.is_float and mma.inputs.bits == 8


def _make_descriptor(block: ThreadBlock, shared: SharedOperand, mn: Expr, k: int) -> Value:
    """Return the matrix descriptor of a tile from (mn, k) on."""
    tile = shared.tile
    base = tile.linearize(*shared.orient(mn, ZERO))
    k_offset = tile.linearize(*shared.orient(mn, ZERO + k)) - base
    # Only a transposed tile spans several panels in one instruction.
    panel_bytes = tile.lines * SWIZZLE_BYTES if shared.operand.transposed else 0
    return block.b.wgmma_descriptor(
        Address(tile.memory, base),
        offset=k_offset.constant * tile.dtype.bytes,
        leading_byte_offset=panel_bytes,
    )


def select_wgmma(
    gpu: Gpu,
    operands: Sequence[Scalar],
    accumulator: DType,
    tf32: bool = False,
    promotes: bool = False,
) -> Wgmma | None:
    """Return the wgmma that multiplies these operands with no loss, or as `tf32`, if there is one.

    f8 goes as f16, unless the main loop `promotes` its sums and both operands have one of the chip's types.
    """
    types = {operand.type for operand in operands}
    is_native = promotes and len(types) == 1 and types.issubset(gpu.wgmma_inputs)
    dtype, *other_types = types if is_native else widen_small_floats(types)
    if other_types or accumulator not in (f32, i32):
        return None
    return Wgmma(dtype, accumulator) if tf32 or dtype in gpu.wgmma_inputs else None
