"""The builder's methods for the ops of `dialects/simt/gpu.py`, which says what each does."""

from mixr.algebra.index import Expr, num_points
from mixr.dialects import simt
from mixr.dialects.syntax import type_of, value_type
from mixr.dtypes import DType
from mixr.schedules.builder.axes import Axes
from mixr.schedules.builder.control_flow import ControlFlowBuilder
from mixr.schedules.builder.indices import Index
from mixr.schedules.builder.value import Value


class GpuBuilder(ControlFlowBuilder):
    def thread_id(self, threads: int) -> Expr:
        return self.bind_variable(self.emit_value(simt.ThreadIdOp()), threads)

    def block_id(self, blocks: int) -> Expr:
        """Return the block's number. `gpu.common.grid` adds a loop if a launch cannot have so many."""
        op = simt.BlockIdOp(type_of(self.type_for(blocks - 1)))
        return self.bind_variable(self.emit_value(op), blocks)

    def reinterpret(self, value: Value, dtype: DType, axes: Axes) -> Value:
        type = value_type(dtype, num_points(axes))
        return self.emit_value(simt.ReinterpretOp(value.ssa, type), axes)

    def shuffle_xor(self, value: Value, lane_mask: int) -> Value:
        return self.emit_value(simt.ShuffleXorOp(value.ssa, lane_mask), value.axes)

    def read_first_lane(self, value: Index) -> Value:
        return self.emit_value(simt.ReadFirstLaneOp(self._operand(value)))

    def vote_any(self, condition: Value) -> Value:
        return self.emit_value(simt.VoteAnyOp(condition.ssa))

    def sync_warp(self) -> None:
        self.emit(simt.SyncWarpOp())

    def barrier(self, threads: int, *, number: Index = 0, shared_only: bool = False) -> None:
        """Wait at a named barrier until so many threads have reached it."""
        self.emit(simt.BarrierOp(self._operand(number), threads, shared_only=shared_only))

    def barrier_arrive(self, threads: int, *, number: Index) -> None:
        """Count as one of the `threads` at a named barrier, and go on."""
        self.emit(simt.BarrierOp(self._operand(number), threads, arrive=True))

    def mma(self, a: Value, b: Value, acc: Value, *, instruction: str) -> Value:
        return self.emit_value(simt.MmaOp(a.ssa, b.ssa, acc.ssa, instruction), acc.axes)
