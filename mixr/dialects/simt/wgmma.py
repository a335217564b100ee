"""The `simt` ops for Hopper's asynchronous matrix instruction, wgmma."""

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType, i32, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from mixr import dtypes
from mixr.dialects.simt.base import KernelInfo, gpu_of, register_dtype
from mixr.dialects.simt.core import require_scratch
from mixr.dialects.simt.nvidia import MAX_PENDING_GROUPS, HopperOp, require_warp_groups
from mixr.dialects.syntax import dtype_of, length_of, type_of, value_type
from mixr.dialects.typed_op import define_op, flag_prop, int_prop, require, require_range
from mixr.dtypes import DType

MAX_DESCRIPTOR_BYTES = 2**18 - 16
"""A descriptor holds each address and offset in 14 bits, in units of 16 bytes."""
MAX_N = 256


@define_op
class WgmmaDescriptorOp(HopperOp):
    """The matrix descriptor of a swizzled tile that starts `offset` bytes past element `index`.

    `leading_byte_offset` (LBO) is the distance between the tile's panels of 128 bytes.
    """

    name = "simt.wgmma_descriptor"
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    offset = int_prop()
    leading_byte_offset = int_prop()
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, tile: SSAValue, index: SSAValue, *, offset: int, leading_byte_offset: int):
        self._initialize(
            [tile, index], [i64], offset=offset, leading_byte_offset=leading_byte_offset
        )

    def verify_(self) -> None:
        require_scratch(self.tile, "tile")
        for name, size in (
            ("offset", self.offset),
            ("leading_byte_offset", self.leading_byte_offset),
        ):
            require_range(name, size, 0, MAX_DESCRIPTOR_BYTES, multiple_of=16)


@define_op
class WgmmaOp(HopperOp):
    """The start of `[accumulator +] a * b` for a warp group, with m = 64 and 32 bytes of k.

    `b` is a descriptor, and `a` is a descriptor or registers. Only another wgmma may use the
    result, until it has passed through the `simt.wgmma_wait` that completes it.
    """

    name = "simt.wgmma"
    a = operand_def()
    b = operand_def(i64)
    accumulator = opt_operand_def()
    input_type = prop_def(Attribute)
    transpose_a = flag_prop()
    transpose_b = flag_prop()
    result = result_def()

    def __init__(
        self,
        a: SSAValue,
        b: SSAValue,
        accumulator: SSAValue | None,
        type: Attribute,
        *,
        input_dtype: DType,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ):
        self._initialize(
            [a, b, accumulator],
            [type],
            input_type=type_of(input_dtype),
            transpose_a=transpose_a,
            transpose_b=transpose_b,
        )

    @property
    def input_dtype(self) -> DType:
        """The type of the elements of `a` and `b`. An f32 is read as tf32."""
        return dtype_of(self.input_type)

    @property
    def n(self) -> int:
        """The columns of the result. Each of the 128 threads holds n / 2 of its elements."""
        return 2 * length_of(self.result.type)

    @property
    def a_is_in_registers(self) -> bool:
        return self.a.type != i64

    def verify_(self) -> None:
        inputs, result = self.input_dtype, self.result.type
        acc = dtypes.f32 if inputs.is_float else dtypes.i32
        require(register_dtype(result) is acc, f"accumulates {inputs} in {acc}, not in {result}")
        require_range(
            "n", self.n, 8, MAX_N, multiple_of=8 if inputs.is_float or self.n <= 32 else 16
        )
        if self.accumulator is not None:
            require(self.accumulator.type == result, "must give the type of its accumulator")
        if self.a_is_in_registers:
            needed = value_type(inputs, 16 // inputs.bytes)
            require(self.a.type == needed, f"needs a descriptor or a {needed}, not {self.a.type}")
            require(
                inputs.bytes <= 2, f"takes at most 16-bit elements from registers, not {inputs}"
            )
            require(not self.transpose_a, "cannot transpose an operand in registers")
        if self.transpose_a or self.transpose_b:
            require(inputs.bytes == 2, f"transposes elements of 16 bits, not {inputs}")

    def verify_in(self, kernel: KernelInfo) -> None:
        gpu = gpu_of(kernel)
        is_known = self.input_dtype in (*gpu.wgmma_inputs, dtypes.f32)
        require(is_known, f"cannot multiply {self.input_type} on {gpu.name}")
        require_warp_groups(kernel)


class TiedOp(HopperOp):
    """An op that passes registers through, so that their uses cannot move across it."""

    inputs = var_operand_def()
    outputs = var_result_def()

    def verify_(self) -> None:
        require(self.operand_types == self.result_types, "must give the types that it takes")
        for type in self.operand_types:
            register_dtype(type)


@define_op
class WgmmaFenceOp(TiedOp):
    """The fence that must come before a warp group's first wgmma on these registers."""

    name = "simt.wgmma_fence"

    def __init__(self, inputs: Sequence[SSAValue]):
        self._initialize(inputs, [value.type for value in inputs])


@define_op
class WgmmaCommitOp(HopperOp):
    """The end of a group of `simt.wgmma` ops."""

    name = "simt.wgmma_commit"

    def __init__(self) -> None:
        self._initialize()


@define_op
class WgmmaWaitOp(TiedOp):
    """A wait until all but the last `pending` committed groups of wgmmas are done."""

    name = "simt.wgmma_wait"
    pending = int_prop()

    def __init__(self, inputs: Sequence[SSAValue], pending: int):
        self._initialize(inputs, [value.type for value in inputs], pending=pending)

    def verify_(self) -> None:
        TiedOp.verify_(self)
        require_range("pending", self.pending, 0, MAX_PENDING_GROUPS)
