"""The `simt` ops of CPU kernels, whose vectors are SIMD lanes."""

from xdsl.dialects import builtin
from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region, SSAValue
from xdsl.irdl import operand_def, region_def, result_def, traits_def
from xdsl.traits import NoTerminator, Pure

from mixr.dialects.simt.base import KernelInfo, SimtOp, register_dtype, require_index
from mixr.dialects.syntax import length_of, value_type
from mixr.dialects.typed_op import define_op, flag_prop, require
from mixr.dtypes import i8, i16, i32
from mixr.targets import Cpu, Target


class CpuOp(SimtOp):
    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Cpu)


@define_op
class ParallelOp(CpuOp):
    """The outer loop of a CPU kernel: one task for each block of the launch, in any order."""

    name = "simt.parallel"
    tasks = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, tasks: Region):
        self._initialize([], [], [tasks])

    def verify_(self) -> None:
        has_number = tuple(self.tasks.block.arg_types) == (builtin.i64,)
        require(has_number, "needs a region with one argument, the task's number as an i64")

    def verify_in(self, kernel: KernelInfo) -> None:
        require(isinstance(self.parent_op(), FuncOp), "must be an outermost loop of its kernel")


@define_op
class PermuteOp(CpuOp):
    """A shuffle whose positions are known only at run time. Element i is value[positions[i]]."""

    name = "simt.permute"
    value = operand_def()
    positions = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, value: SSAValue, positions: SSAValue):
        self._initialize([value, positions], [value.type])

    def verify_(self) -> None:
        register_dtype(self.value.type)
        length = length_of(self.value.type)
        require(length > 1, f"needs a vector, not {self.value.type}")
        require(self.result.type == self.value.type, "must give the type that it takes")
        needed = value_type(i32, length)
        require(
            self.positions.type == needed, f"needs positions of {needed}, not {self.positions.type}"
        )


@define_op
class DotOp(CpuOp):
    """An integer dot product in each i32 lane, as x86's VNNI and Arm's SDOT compute.

    `lhs` is two i16 or four i8, which all lanes share, and `rhs` has as many for each lane. They
    are signed, unless `unsigned` says otherwise of `lhs`, or `unsigned_rhs` of `rhs`. `short_pairs`
    promises that the sum of the first two products fits in i16, and that of the last two.
    """

    name = "simt.dot"
    accumulator = operand_def()
    lhs = operand_def()
    rhs = operand_def()
    unsigned = flag_prop()
    unsigned_rhs = flag_prop()
    short_pairs = flag_prop()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, accumulator: SSAValue, lhs: SSAValue, rhs: SSAValue, **flags: bool):
        self._initialize([accumulator, lhs, rhs], [accumulator.type], **flags)

    def verify_(self) -> None:
        acc, lhs, rhs = self.operand_types
        require(
            register_dtype(acc) is i32 and length_of(acc) > 1,
            f"needs a vector of i32 as its accumulator, not {acc}",
        )
        require(self.result.type == acc, "must give the type of its accumulator")
        is_word = lhs in (value_type(i16, 2), value_type(i8, 4))
        require(is_word, f"needs a left operand of two i16 or four i8, not {lhs}")
        needed = value_type(register_dtype(lhs), length_of(lhs) * length_of(acc))
        require(rhs == needed, f"needs a right operand of {needed}, not {rhs}")


@define_op
class PrefetchOp(CpuOp):
    """A request for the cache line of an element, which may be out of bounds."""

    name = "simt.prefetch"
    buffer = operand_def(MemRefType)
    index = operand_def()

    def __init__(self, buffer: SSAValue, index: SSAValue):
        self._initialize([buffer, index])

    def verify_(self) -> None:
        require_index(self.index)
