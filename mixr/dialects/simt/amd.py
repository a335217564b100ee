"""The `simt` ops for AMD's chips: a pinned order, direct and transposed loads, and scaled products."""

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, result_def, traits_def
from xdsl.traits import MemoryReadEffect

from mixr.algebra import sizes
from mixr.dialects.simt.base import (
    MAX_ACCESS_BYTES,
    MAX_I32,
    KernelInfo,
    SimtOp,
    register_dtype,
    require_same_dtype,
)
from mixr.dialects.simt.core import require_scratch, verify_copy, verify_runs
from mixr.dialects.simt.gpu import verify_fragments
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dialects.typed_op import (
    define_op,
    flag_prop,
    int_prop,
    ints_prop,
    require,
    require_range,
    string_prop,
)
from mixr.targets import Gpu, Target
from mixr.targets.instructions import BLOCK_SCALE

MAX_PENDING_LOADS = 63
"""A wave's counter of loads in flight has six bits."""
TRANSPOSED_RUN = 4
"""A transposed load gives each lane this many elements."""


@define_op
class SchedBarrierOp(SimtOp):
    """A point across which LLVM's scheduler moves no instruction.

    With `interleave`, the accesses to memory since the last such point keep their order, and are
    spread evenly among the matrix instructions.
    """

    name = "simt.sched_barrier"
    interleave = flag_prop()

    def __init__(self, *, interleave: bool = False):
        self._initialize(interleave=interleave)

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.pins_order


# ---- Loads straight to LDS


def fits_buffer_descriptor(buffer: SSAValue) -> bool:
    """Tell whether a buffer is under 2 GiB. A launch requires that of one with a symbolic size."""
    size = length_of(buffer.type) * dtype_of(buffer.type).bytes
    return sizes.is_symbolic(size) or size <= MAX_I32


class DirectOp(SimtOp):
    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_direct_loads


@define_op
class DirectLoadOp(DirectOp):
    """The start of a wave's copy from global memory to LDS, in runs of 16 bytes for each lane.

    Run r is read as by `simt.load`. The lanes' runs land one after another, from tile_index[r] +
    tile_offsets[r] on, which the whole wave must agree on. A run that is masked off lands as zeros.
    """

    name = "simt.direct_load"
    tile = operand_def(MemRefType)
    tile_index = operand_def()
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()
    offsets = ints_prop()
    tile_offsets = ints_prop()

    def __init__(
        self,
        tile: SSAValue,
        tile_index: SSAValue,
        buffer: SSAValue,
        index: SSAValue,
        mask: SSAValue | None,
        *,
        offsets: Sequence[int],
        tile_offsets: Sequence[int],
    ):
        operands = tile, tile_index, buffer, index, mask
        self._initialize(operands, offsets=offsets, tile_offsets=tile_offsets)

    @property
    def run_length(self) -> int:
        return MAX_ACCESS_BYTES // dtype_of(self.buffer.type).bytes

    def verify_(self) -> None:
        verify_copy(self.operands, self.offsets, self.tile_offsets)
        require(fits_buffer_descriptor(self.buffer), "needs a buffer of less than 2 GiB")


@define_op
class DirectLoadWaitOp(DirectOp):
    """A wait until all but the last `pending` runs of the wave's direct loads have landed."""

    name = "simt.direct_load_wait"
    pending = int_prop()

    def __init__(self, pending: int):
        self._initialize(pending=pending)

    def verify_(self) -> None:
        require_range("pending", self.pending, 0, MAX_PENDING_LOADS)


# ---- Operands of matrix instructions


@define_op
class LoadTransposedOp(SimtOp):
    """A load from LDS in which each 16 lanes read a matrix of 4 x 16 elements of 16 bits.

    Lane 4r + c points to the columns from 4c on of row r, and lane i gets column i. There is one
    such load for each offset, from index[r] + offsets[r].
    """

    name = "simt.load_transposed"
    tile = operand_def(MemRefType)
    index = operand_def()
    offsets = ints_prop()
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def __init__(self, tile: SSAValue, index: SSAValue, offsets: Sequence[int], type: Attribute):
        self._initialize([tile, index], [type], offsets=offsets)

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_transposed_loads

    def verify_(self) -> None:
        type, count = self.result.type, TRANSPOSED_RUN * len(self.offsets)
        require_scratch(self.tile, "tile")
        require_same_dtype(type, self.tile)
        require(
            dtype_of(type).bits == 16 and length_of(type) == count,
            f"gives {count} elements of 16 bits, not {type}",
        )
        verify_runs(self.offsets, count, self.index, None)


@define_op
class ScaledMmaOp(SimtOp):
    """A `simt.mma` in which a lane's share of each fragment has a scale, which is a power of two."""

    name = "simt.scaled_mma"
    a = operand_def()
    b = operand_def()
    accumulator = operand_def()
    a_scales = operand_def()
    b_scales = operand_def()
    instruction = string_prop()
    result = result_def()

    def __init__(
        self,
        a: SSAValue,
        b: SSAValue,
        accumulator: SSAValue,
        a_scales: SSAValue,
        b_scales: SSAValue,
        instruction: str,
    ):
        operands = a, b, accumulator, a_scales, b_scales
        self._initialize(operands, [accumulator.type], instruction=instruction)

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and any(each.is_scaled for each in target.instructions)

    def verify_(self) -> None:
        require(self.result.type == self.accumulator.type, "must give the type of its accumulator")

    def verify_in(self, kernel: KernelInfo) -> None:
        instruction = verify_fragments(kernel, self.instruction, self.a, self.b, self.accumulator)
        require(instruction.is_scaled, f"has scales, but {self.instruction} takes none")
        for operand, scales in (self.a, self.a_scales), (self.b, self.b_scales):
            count = length_of(operand.type) // instruction.a.elements
            require(
                register_dtype(scales.type) is BLOCK_SCALE and length_of(scales.type) == count,
                f"needs {count} scales of {BLOCK_SCALE}, one for each fragment, not {scales.type}",
            )
