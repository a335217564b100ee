"""The builder's methods for NVIDIA's ops. `dialects/simt/{nvidia,tma,wgmma}.py` say what each does."""

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import num_points
from mixr.algebra.sizes import Size
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of, value_type
from mixr.dtypes import DType, f32, i32
from mixr.schedules.builder.axes import Axes
from mixr.schedules.builder.core import ssa_of
from mixr.schedules.builder.gpu import GpuBuilder
from mixr.schedules.builder.indices import Address, Index
from mixr.schedules.builder.value import Value


class NvidiaBuilder(GpuBuilder):
    def permute_bytes(self, low: Value, high: Value, selector: Value) -> Value:
        return self.emit_value(simt.PermuteBytesOp(low.ssa, high.ssa, selector.ssa), low.axes)

    # ---- cp.async, ldmatrix and stmatrix

    def async_copy(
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
        self.emit(simt.AsyncCopyOp(*operands, offsets=offsets, tile_offsets=tile_offsets))

    def async_copy_commit(self) -> None:
        self.emit(simt.AsyncCopyCommitOp())

    def async_copy_wait(self, pending: int) -> None:
        self.emit(simt.AsyncCopyWaitOp(pending))

    def bulk_prefetch(self, buffer: SSAValue, index: Value, count: int, *, when: Value) -> None:
        self.emit(simt.BulkPrefetchOp(buffer, index.ssa, when.ssa, count))

    def load_matrix(self, row: Address, axes: Axes, *, transposed: bool = False) -> Value:
        """Load four 8x8 matrices. `row` is the one of their 32 rows that this lane points to."""
        type = value_type(dtype_of(row.buffer.type), num_points(axes))
        op = simt.LoadMatrixOp(*self._operands(row), type, transposed=transposed)
        return self.emit_value(op, axes)

    def store_matrix(self, value: Value, row: Address) -> None:
        self.emit(simt.StoreMatrixOp(value.ssa, *self._operands(row)))

    # ---- Clusters, launches and warp specialization

    def cluster_barrier(self, blocks: int, *, release: Value | None = None) -> None:
        self.emit(simt.ClusterBarrierOp(blocks, ssa_of(release)))

    def cluster_load(self, address: Address, axes: Axes, *, rank: Index) -> Value:
        type = value_type(dtype_of(address.buffer.type), num_points(axes))
        op = simt.ClusterLoadOp(*self._operands(address), self._operand(rank), type)
        return self.emit_value(op, axes)

    def grid_dependency_wait(
        self, *, holds_next: bool = False, settled: Collection[SSAValue] = ()
    ) -> None:
        """Wait for the earlier launches. The `settled` buffers of the host may have been read already."""
        positions = [i for i, buffer in enumerate(self.arguments) if buffer in settled]
        self.emit(simt.GridDependencyWaitOp(holds_next=holds_next, settled=positions))

    def launch_dependents(self) -> None:
        self.emit(simt.LaunchDependentsOp())

    def elect(self) -> Value:
        return self.emit_value(simt.ElectOp())

    def set_max_registers(self, count: int, *, increase: bool) -> None:
        self.emit(simt.SetMaxRegistersOp(count, increase=increase))

    # ---- mbarriers

    def mbarrier_init(self, barrier: Address, arrivals: int) -> None:
        self.emit(simt.MbarrierInitOp(*self._operands(barrier), arrivals))

    def mbarrier_arrive(
        self,
        barrier: Address,
        *,
        predicate: Value,
        rank: Index | None = None,
        expect_bytes: int | None = None,
    ) -> None:
        operands = self._operands(barrier)
        if isinstance(expect_bytes, Size):
            assert rank is None
            count = self._operand(expect_bytes)
            self.emit(simt.MbarrierArriveExpectOp(*operands, predicate.ssa, count))
            return
        block = None if rank is None else self._operand(rank)
        self.emit(simt.MbarrierArriveOp(*operands, predicate.ssa, block, expect_bytes=expect_bytes))

    def mbarrier_wait(self, barrier: Address, parity: Index) -> None:
        self.emit(simt.MbarrierWaitOp(*self._operands(barrier), self._operand(parity)))

    def proxy_fence(self) -> None:
        self.emit(simt.ProxyFenceOp())

    # ---- TMA

    def tma_load(
        self,
        tensor_map: SSAValue,
        coordinates: Sequence[Index],
        *,
        into: Address,
        barrier: Address,
        predicate: Value,
        im2col_offsets: int | None = None,
        multicast: bool = False,
        evict_first: bool = False,
    ) -> None:
        op = simt.TmaLoadOp(
            predicate.ssa,
            tensor_map,
            *self._operands(into),
            *self._operands(barrier),
            [self._operand(coordinate) for coordinate in coordinates],
            im2col_offsets=im2col_offsets,
            multicast=multicast,
            evict_first=evict_first,
        )
        self.emit(op)

    def tma_store(
        self,
        tensor_map: SSAValue,
        coordinates: Sequence[Index],
        *,
        source: Address,
        predicate: Value,
    ) -> None:
        tile = self._operands(source)
        corner = [self._operand(coordinate) for coordinate in coordinates]
        self.emit(simt.TmaStoreOp(predicate.ssa, tensor_map, *tile, corner))

    def tma_prefetch(self, tensor_map: SSAValue) -> None:
        self.emit(simt.TmaPrefetchOp(tensor_map))

    def tma_commit(self) -> None:
        self.emit(simt.TmaCommitOp())

    def tma_wait(self, pending: int) -> None:
        self.emit(simt.TmaWaitOp(pending))

    # ---- wgmma

    def wgmma_descriptor(self, tile: Address, *, offset: int, leading_byte_offset: int) -> Value:
        op = simt.WgmmaDescriptorOp(
            *self._operands(tile), offset=offset, leading_byte_offset=leading_byte_offset
        )
        return self.emit_value(op)

    def wgmma(
        self,
        a: Value,
        b: Value,
        acc: Value | None,
        axes: Axes,
        *,
        input_dtype: DType,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> Value:
        """Start a product, whose result is an array over `axes`. Without `acc` it starts from 0."""
        type = value_type(f32 if input_dtype.is_float else i32, num_points(axes))
        op = simt.WgmmaOp(
            a.ssa,
            b.ssa,
            ssa_of(acc),
            type,
            input_dtype=input_dtype,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
        )
        return self.emit_value(op, axes)

    def wgmma_fence(self, values: Sequence[Value]) -> list[Value]:
        """Fence the registers that the next wgmmas use, which must use the values returned."""
        return self._pass_through(simt.WgmmaFenceOp([value.ssa for value in values]), values)

    def wgmma_commit(self) -> None:
        self.emit(simt.WgmmaCommitOp())

    def wgmma_wait(self, values: Sequence[Value], pending: int) -> list[Value]:
        """Wait for wgmmas, and return their results as values that any op may use."""
        op = simt.WgmmaWaitOp([value.ssa for value in values], pending)
        return self._pass_through(op, values)

    def _pass_through(self, op: simt.TiedOp, values: Sequence[Value]) -> list[Value]:
        results = self.emit(op).outputs
        return [self.wrap(result, value.axes) for result, value in zip(results, values)]
