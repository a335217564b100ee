"""The `simt` ops of every GPU: thread ids, exchanges in a warp, barriers and matrix instructions."""

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, i1, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, result_def, traits_def
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mixr import dtypes
from mixr.dialects.simt.base import GpuOp, KernelInfo, gpu_of, register_bytes, register_dtype
from mixr.dialects.syntax import length_of
from mixr.dialects.typed_op import (
    define_op,
    flag_prop,
    int_prop,
    require,
    require_range,
    string_prop,
)
from mixr.targets.instructions import MmaInstruction

NAMED_BARRIERS = 16


@define_op
class ThreadIdOp(GpuOp):
    """The thread's number in its block."""

    name = "simt.thread_id"
    result = result_def(i32)
    traits = traits_def(Pure())

    def __init__(self) -> None:
        self._initialize([], [i32])


@define_op
class BlockIdOp(GpuOp):
    """The block's number in the launch."""

    name = "simt.block_id"
    result = result_def(i32)
    traits = traits_def(Pure())

    def __init__(self, type: Attribute = i32):
        """A schedule may ask for i64, if it then replaces the op by a loop over the blocks."""
        self._initialize([], [type])


@define_op
class ReinterpretOp(GpuOp):
    """The bits of whole words, as elements of another type. The first element has the lowest bits."""

    name = "simt.reinterpret"
    value = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, value: SSAValue, type: Attribute):
        self._initialize([value], [type])

    def verify_(self) -> None:
        types = self.value.type, self.result.type
        for type in types:
            require(register_dtype(type).bits >= 8, f"needs elements of whole bytes, not {type}")
        given, made = map(register_bytes, types)
        require(given == made and not given % 4, f"cannot read {types[0]} as {types[1]}")


@define_op
class ShuffleXorOp(GpuOp):
    """A butterfly shuffle: lane l receives the value of lane `l ^ lane_mask`."""

    name = "simt.shuffle_xor"
    value = operand_def()
    lane_mask = int_prop()
    result = result_def()

    def __init__(self, value: SSAValue, lane_mask: int):
        self._initialize([value], [value.type], lane_mask=lane_mask)

    def verify_(self) -> None:
        require(register_dtype(self.value.type) is not dtypes.i1, "cannot exchange values of i1")
        require(self.value.type == self.result.type, "must give the type that it takes")

    def verify_in(self, kernel: KernelInfo) -> None:
        require_range("lane_mask", self.lane_mask, 0, gpu_of(kernel).warp_size - 1)


@define_op
class ReadFirstLaneOp(GpuOp):
    """Lane 0's value. The assembler then knows that it is uniform across the warp."""

    name = "simt.read_first_lane"
    value = operand_def(i32)
    result = result_def(i32)

    def __init__(self, value: SSAValue):
        self._initialize([value], [i32])


@define_op
class VoteAnyOp(GpuOp):
    """A vote that is true if the value is true in some lane of the warp."""

    name = "simt.vote_any"
    value = operand_def(i1)
    result = result_def(i1)

    def __init__(self, value: SSAValue):
        self._initialize([value], [i1])


@define_op
class SyncWarpOp(GpuOp):
    """A barrier for the lanes of one warp."""

    name = "simt.sync_warp"

    def __init__(self) -> None:
        self._initialize()


@define_op
class BarrierOp(GpuOp):
    """A named barrier, which waits until `threads` threads have reached this `number`.

    With `arrive`, a thread is counted and does not wait. With `shared_only`, it need not order the
    accesses to global memory, so loads may stay in flight.
    """

    name = "simt.barrier"
    number = operand_def(i32)
    threads = int_prop()
    arrive = flag_prop()
    shared_only = flag_prop()

    def __init__(
        self, number: SSAValue, threads: int, *, arrive: bool = False, shared_only: bool = False
    ):
        self._initialize([number], threads=threads, arrive=arrive, shared_only=shared_only)

    def verify_in(self, kernel: KernelInfo) -> None:
        gpu, source = gpu_of(kernel), self.number.owner
        require_range(
            "threads", self.threads, gpu.warp_size, kernel.threads, multiple_of=gpu.warp_size
        )
        if isinstance(source, arith.ConstantOp) and isinstance(source.value, IntegerAttr):
            require_range("the number", source.value.value.data, 0, NAMED_BARRIERS - 1)
        if gpu.platform == "hip":
            require(
                self.threads == kernel.threads and not self.arrive,
                f"must wait for the whole block, since {gpu.name} has no named barriers",
            )


@define_op
class MmaOp(GpuOp):
    """A warp's matrix instruction, once for each pair of a fragment of `a` and one of `b`.

    The accumulator holds a fragment for each pair, starting with those of the first fragment of
    `a`. The target's table of instructions gives the lane layouts.
    """

    name = "simt.mma"
    a = operand_def()
    b = operand_def()
    accumulator = operand_def()
    instruction = string_prop()
    result = result_def()

    def __init__(self, a: SSAValue, b: SSAValue, accumulator: SSAValue, instruction: str):
        self._initialize([a, b, accumulator], [accumulator.type], instruction=instruction)

    def verify_(self) -> None:
        require(self.result.type == self.accumulator.type, "must give the type of its accumulator")

    def verify_in(self, kernel: KernelInfo) -> None:
        instruction = verify_fragments(kernel, self.instruction, self.a, self.b, self.accumulator)
        require(not instruction.is_scaled, f"has no scales, which {self.instruction} needs")


def verify_fragments(
    kernel: KernelInfo, name: str, a: SSAValue, b: SSAValue, accumulator: SSAValue
) -> MmaInstruction:
    """Check that a matrix instruction exists and takes these operands, and return it."""
    gpu = gpu_of(kernel)
    instruction = gpu.find_instruction(name)
    if instruction is None:
        raise VerifyException(f"cannot run: {gpu.name} has no instruction {name}")
    pairs = 1
    for operand, fragment in (a, instruction.a), (b, instruction.b):
        count, rest = divmod(length_of(operand.type), fragment.elements)
        require(
            register_dtype(operand.type) is instruction.inputs and not rest,
            f"needs fragments of {fragment.elements} {instruction.inputs}, not {operand.type}",
        )
        pairs *= count
    acc, needed = accumulator.type, pairs * instruction.d.elements
    require(
        register_dtype(acc) is instruction.accumulator and length_of(acc) == needed,
        f"needs an accumulator of {needed} {instruction.accumulator}, not {acc}",
    )
    return instruction
