"""The builder's methods for the ops of `dialects/simt/amd.py`, which says what each does."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import num_points
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of, value_type
from mixr.schedules.builder.axes import Axes
from mixr.schedules.builder.core import ssa_of
from mixr.schedules.builder.gpu import GpuBuilder
from mixr.schedules.builder.value import Value


class AmdBuilder(GpuBuilder):
    def sched_barrier(self, *, interleave: bool = False) -> None:
        self.emit(simt.SchedBarrierOp(interleave=interleave))

    def direct_load(
        self,
        buffer: SSAValue,
        index: Value,
        offsets: Sequence[int],
        *,
        tile: SSAValue,
        tile_index: Value,
        tile_offsets: Sequence[int],
        mask: Value | None = None,
    ) -> None:
        operands = tile, tile_index.ssa, buffer, index.ssa, ssa_of(mask)
        self.emit(simt.DirectLoadOp(*operands, offsets=offsets, tile_offsets=tile_offsets))

    def direct_load_wait(self, pending: int) -> None:
        self.emit(simt.DirectLoadWaitOp(pending))

    def load_transposed(
        self, tile: SSAValue, index: Value, offsets: Sequence[int], axes: Axes
    ) -> Value:
        type = value_type(dtype_of(tile.type), num_points(axes))
        return self.emit_value(simt.LoadTransposedOp(tile, index.ssa, offsets, type), axes)

    def scaled_mma(
        self, a: Value, b: Value, acc: Value, a_scales: Value, b_scales: Value, *, instruction: str
    ) -> Value:
        op = simt.ScaledMmaOp(a.ssa, b.ssa, acc.ssa, a_scales.ssa, b_scales.ssa, instruction)
        return self.emit_value(op, acc.axes)
