"""The `simt` ops of every target: scratch memory, loads and stores."""

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, result_def, traits_def
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure

from mixr.dialects.simt.base import (
    MAX_ACCESS_BYTES,
    MAX_I32,
    MAX_I64,
    KernelInfo,
    SimtOp,
    register_dtype,
    require_buffer,
    require_index,
    require_same_dtype,
)
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dialects.typed_op import define_op, int_prop, ints_prop, require, require_range
from mixr.dtypes import i1
from mixr.targets import Gpu


@define_op
class ScratchOp(SimtOp):
    """A view of the block's own memory from byte `offset` on.

    That is shared memory on a GPU, and the worker thread's scratch on a CPU.
    """

    name = "simt.scratch"
    offset = int_prop()
    result = result_def(MemRefType)
    traits = traits_def(Pure())

    def __init__(self, type: MemRefType, offset: int):
        self._initialize([], [type], offset=offset)

    def verify_(self) -> None:
        require_buffer(self.result.type)
        element_bytes = dtype_of(self.result.type).bytes
        require_range("offset", self.offset, 0, MAX_I64, multiple_of=element_bytes)

    def verify_in(self, kernel: KernelInfo) -> None:
        end = self.offset + length_of(self.result.type) * dtype_of(self.result.type).bytes
        require(
            end <= kernel.scratch_bytes,
            f"is out of bounds: it ends at byte {end}, "
            f"but simt.scratch_bytes is {kernel.scratch_bytes}",
        )


def is_scratch(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, ScratchOp)


def require_scratch(buffer: SSAValue, role: str) -> None:
    require(is_scratch(buffer), f"needs its {role} in shared memory, from simt.scratch")


def verify_runs(
    offsets: Sequence[int], length: int, index: SSAValue, mask: SSAValue | None
) -> None:
    """Check an access that moves `length` elements in one run for each of the `offsets`."""
    runs = len(offsets)
    require(runs and length % runs == 0, f"cannot move {length} elements in {runs} equal runs")
    require_index(index, runs)
    for offset in offsets:
        require_range("an offset", offset, -MAX_I64 // 16, MAX_I64 // 16)
    if mask is not None:
        require(register_dtype(mask.type) is i1, f"needs a mask of i1, not {mask.type}")
        bits = length_of(mask.type)
        require(
            bits in (1, runs, length), f"has {bits} mask bits for {length} elements in {runs} runs"
        )


def require_mask_by_run(offsets: Sequence[int], mask: SSAValue | None) -> None:
    if mask is not None:
        is_by_run = length_of(mask.type) in (1, len(offsets))
        require(is_by_run, "has a mask bit for each element, but a GPU masks whole runs")


def verify_copy(
    operands: Sequence[SSAValue], offsets: Sequence[int], tile_offsets: Sequence[int]
) -> None:
    """Check a copy from global to shared memory, in runs of 16 bytes."""
    tile, tile_index, buffer, index, *masks = operands
    runs, mask, dtype = len(offsets), next(iter(masks), None), dtype_of(buffer.type)
    require_scratch(tile, "tile")
    require(not is_scratch(buffer), "must copy from global memory")
    require(dtype_of(tile.type) is dtype, f"cannot copy from {buffer.type} to {tile.type}")
    require(len(tile_offsets) == runs, f"has {runs} offsets, but {len(tile_offsets)} tile_offsets")
    verify_runs(offsets, runs * MAX_ACCESS_BYTES // dtype.bytes, index, mask)
    require_mask_by_run(offsets, mask)
    require_index(tile_index, runs)
    for offset in tile_offsets:
        require_range("a tile offset", offset, -MAX_I32, MAX_I32)


def _verify_gpu_access(op: "LoadOp | StoreOp") -> None:
    size = op.run_length * dtype_of(op.buffer.type).bytes
    require(
        size <= MAX_ACCESS_BYTES and size.bit_count() == 1,
        f"moves runs of {size} bytes, but a GPU moves 1, 2, 4, 8 or 16",
    )
    require_mask_by_run(op.offsets, op.mask)


@define_op
class LoadOp(SimtOp):
    """A load of equal runs of adjacent elements. Run r starts at index[r] + offsets[r].

    `index` is one value for all runs, or one for each. The mask has one bit for all, one for each
    run, or (on a CPU) one for each element. Elements that are masked off have all bits 0. On a GPU
    a run is aligned to its size.
    """

    name = "simt.load"
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()
    offsets = ints_prop()
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def __init__(
        self,
        buffer: SSAValue,
        index: SSAValue,
        mask: SSAValue | None,
        offsets: Sequence[int],
        type: Attribute,
    ):
        self._initialize([buffer, index, mask], [type], offsets=offsets)

    @property
    def run_length(self) -> int:
        return length_of(self.result.type) // len(self.offsets)

    def verify_(self) -> None:
        require_same_dtype(self.result.type, self.buffer)
        verify_runs(self.offsets, length_of(self.result.type), self.index, self.mask)

    def verify_in(self, kernel: KernelInfo) -> None:
        if isinstance(kernel.target, Gpu):
            _verify_gpu_access(self)


@define_op
class StoreOp(SimtOp):
    """A store, with the runs and the mask of `simt.load`."""

    name = "simt.store"
    value = operand_def()
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()
    offsets = ints_prop()
    traits = traits_def(MemoryWriteEffect())

    def __init__(
        self,
        value: SSAValue,
        buffer: SSAValue,
        index: SSAValue,
        mask: SSAValue | None,
        offsets: Sequence[int],
    ):
        self._initialize([value, buffer, index, mask], offsets=offsets)

    @property
    def run_length(self) -> int:
        return length_of(self.value.type) // len(self.offsets)

    def verify_(self) -> None:
        require_same_dtype(self.value.type, self.buffer)
        verify_runs(self.offsets, length_of(self.value.type), self.index, self.mask)

    def verify_in(self, kernel: KernelInfo) -> None:
        if isinstance(kernel.target, Gpu):
            _verify_gpu_access(self)
