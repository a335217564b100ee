"""Loop nests with threads, scratch memory, barriers, async copies and matrix instructions.

A kernel is a `func.func` with `simt.threads` and `simt.scratch_bytes`. Its body is `scf`,
`arith` and `math` plus these ops. A vector is an array of one thread's registers on a GPU,
and SIMD lanes on a CPU. Indices count elements of their buffer.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import (
    ArrayAttr,
    IntegerAttr,
    MemRefType,
    StringAttr,
    UnitAttr,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Dialect, Operation, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from mixr.dialects.syntax import CompactOp, dtype_of, length_of

THREADS = "simt.threads"
SCRATCH_BYTES = "simt.scratch_bytes"
FACTS = {name: f"simt.{name}" for name in ("config", "operations", "bytes", "unit")}
"""Attributes of a kernel that only reports use: its schedule, and the least work that it must do."""
WARP = 32
"""Lanes of a warp on the chips that have warp groups. Elsewhere the target says."""
WARP_GROUP = 128
SWIZZLE_BYTES = 128
"""Bytes in a row of a swizzled tile. Chunk c of row r, 16 bytes, is at 128*r + 16*(c ^ r % 8)."""

Ints = ArrayAttr[IntegerAttr]


@irdl_attr_definition
class TensorMap(ParametrizedAttribute, TypeAttribute):
    """The copy engine's description of a tensor and of the box that one copy moves."""

    name = "simt.tensor_map"


@dataclass(frozen=True)
class TensorLayout:
    """What a tensor map holds beside its address. `host.tensor_map` says what each list means."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()

    @property
    def layout(self) -> tuple[tuple[int, ...], ...]:
        return self.shape, self.strides, self.box, self.steps, self.lower, self.upper


class PureOp(CompactOp):
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ThreadIdOp(PureOp):
    name = "simt.thread_id"


@irdl_op_definition
class BlockIdOp(PureOp):
    name = "simt.block_id"


@irdl_op_definition
class ParallelOp(CompactOp):
    """The outer loop of a CPU kernel: one task for each block of the launch, in any order."""

    name = "simt.parallel"
    tasks = region_def("single_block")
    traits = traits_def(NoTerminator())


@irdl_op_definition
class ScratchOp(PureOp):
    """A block's own memory from byte `offset` on: shared memory, or a CPU worker's scratch."""

    name = "simt.scratch"
    offset = prop_def(IntegerAttr)

    def verify_(self) -> None:
        if self["offset"] < 0 or not isinstance(self.result.type, MemRefType):
            raise VerifyException("must give a memref, at an offset that is not negative")


@irdl_op_definition
class IntegersOp(PureOp):
    name = "simt.integers"
    values = prop_def(Ints)

    def verify_(self) -> None:
        if len(self["values"]) != length_of(self.result.type):
            raise VerifyException(f"has {len(self['values'])} values for {self.result.type}")


@irdl_op_definition
class PickOp(PureOp):
    """The given elements of all the operands, laid end to end."""

    name = "simt.pick"
    inputs = var_operand_def()
    elements = prop_def(Ints)

    def verify_(self) -> None:
        count = sum(length_of(type) for type in self.operand_types)
        elements = self["elements"]
        if len(elements) != length_of(self.result.type) or not all(
            0 <= e < count for e in elements
        ):
            raise VerifyException(f"needs one of its {count} elements for each of the result's")


@irdl_op_definition
class PermuteOp(PureOp):
    """On a CPU, element i is value[positions[i]]."""

    name = "simt.permute"
    value = operand_def()
    positions = operand_def()


@irdl_op_definition
class DotOp(PureOp):
    """On a CPU, adds to each i32 lane the products of the few in `lhs` and its own few in `rhs`.

    They are two i16 or four i8, and signed unless `unsigned` says so of `lhs`.
    """

    name = "simt.dot"
    total = operand_def()
    lhs = operand_def()
    rhs = operand_def()
    unsigned = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        few, factor = length_of(self.lhs.type), dtype_of(self.lhs.type)
        if few * factor.bits != 32 or length_of(self.rhs.type) != few * length_of(self.total.type):
            raise VerifyException(
                f"cannot add {self.lhs.type} by {self.rhs.type} to {self.total.type}"
            )


@irdl_op_definition
class PrefetchOp(CompactOp):
    """On a CPU, asks for the cache line of an element, which need not exist."""

    name = "simt.prefetch"
    buffer = operand_def(MemRefType)
    index = operand_def()


class AccessOp(CompactOp):
    """Moves runs of adjacent elements. Run r starts at index[r] + offsets[r].

    `index` is one value for all runs or one for each. The mask is one value for all, one for each
    run, or (on a CPU) one for each element. On a GPU a run is aligned to its size.
    """

    offsets = prop_def(Ints)

    def check(self, data: Attribute, buffer: Attribute, index: Attribute) -> None:
        runs = len(self["offsets"])
        if not runs or length_of(data) % runs or length_of(index) not in (1, runs):
            raise VerifyException(f"cannot move {data} in {runs} runs with the index {index}")
        if dtype_of(data) is not dtype_of(buffer):
            raise VerifyException(f"cannot move {data} to or from {buffer}")


@irdl_op_definition
class LoadOp(AccessOp):
    """Elements that are masked off have all bits 0."""

    name = "simt.load"
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()
    result = result_def()

    def verify_(self) -> None:
        self.check(self.result.type, self.buffer.type, self.index.type)


@irdl_op_definition
class StoreOp(AccessOp):
    name = "simt.store"
    value = operand_def()
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()

    def verify_(self) -> None:
        self.check(self.value.type, self.buffer.type, self.index.type)


@irdl_op_definition
class CopyOp(AccessOp):
    """Starts to copy runs of 16 bytes into scratch. Run r lands at place[r] + places[r].

    A run that is masked off lands as zeros. It is there once a `simt.copy_wait` has completed it.
    """

    name = "simt.copy"
    tile = operand_def(MemRefType)
    place = operand_def()
    buffer = operand_def(MemRefType)
    index = operand_def()
    mask = opt_operand_def()
    places = prop_def(Ints)


@irdl_op_definition
class CopyCommitOp(CompactOp):
    name = "simt.copy_commit"


@irdl_op_definition
class CopyWaitOp(CompactOp):
    """Waits until all but the last `pending` of this thread's committed groups of copies are done."""

    name = "simt.copy_wait"
    pending = prop_def(IntegerAttr)


@irdl_op_definition
class ShuffleXorOp(CompactOp):
    """The value of the lane whose number differs by the bits of `lanes`."""

    name = "simt.shuffle_xor"
    value = operand_def()
    lanes = prop_def(IntegerAttr)
    result = result_def()

    def verify_(self) -> None:
        if self.value.type != self.result.type:
            raise VerifyException("must give the type that it takes")


@irdl_op_definition
class UniformOp(CompactOp):
    """Lane 0's value. The assembler then knows that the whole warp agrees on it."""

    name = "simt.uniform"
    value = operand_def(i32)
    result = result_def(i32)


@irdl_op_definition
class AnyLaneOp(CompactOp):
    """Whether the value is true in some lane of the warp."""

    name = "simt.any_lane"
    value = operand_def(i1)
    result = result_def(i1)


@irdl_op_definition
class ElectOp(CompactOp):
    """True in one lane of the warp."""

    name = "simt.elect"
    result = result_def(i1)


@irdl_op_definition
class BarrierOp(CompactOp):
    """Waits until `threads` threads have reached this numbered barrier, or with `arrive` only counts."""

    name = "simt.barrier"
    number = operand_def(i32)
    threads = prop_def(IntegerAttr)
    arrive = opt_prop_def(UnitAttr)


@irdl_op_definition
class ClusterBarrierOp(CompactOp):
    """Waits for every thread of `blocks` consecutive blocks. It makes the kernel run in such clusters.

    Where `publishes` is false, a warp does not make its own writes visible, which saves it a fence.
    """

    name = "simt.cluster_barrier"
    blocks = prop_def(IntegerAttr)
    publishes = opt_operand_def(i1)


@irdl_op_definition
class LoadPeerOp(CompactOp):
    """Loads 16 bytes of the scratch of the cluster's block number `rank`."""

    name = "simt.load_peer"
    buffer = operand_def(MemRefType)
    index = operand_def(i32)
    rank = operand_def(i32)
    result = result_def()


def cluster_size(kernel: Operation | Block) -> int:
    return next((op["blocks"] for op in kernel.walk() if isinstance(op, ClusterBarrierOp)), 1)


@irdl_op_definition
class SyncWarpOp(CompactOp):
    name = "simt.sync_warp"


@irdl_op_definition
class SetRegistersOp(CompactOp):
    """Changes the warp group's registers a thread to `count`, which is more if `grow`."""

    name = "simt.set_registers"
    count = prop_def(IntegerAttr)
    grow = opt_prop_def(UnitAttr)


@irdl_op_definition
class AwaitEarlierOp(CompactOp):
    """Waits until the launches before this one have ended, and lets the next one start.

    A kernel that has this op may start early, so no thread may touch a buffer before it.
    """

    name = "simt.await_earlier"


class MbarrierOp(CompactOp):
    """A phase of an mbarrier ends when all its arrivals and all its expected bytes have come."""


@irdl_op_definition
class MbarrierInitOp(MbarrierOp):
    name = "simt.mbarrier_init"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    arrivals = prop_def(IntegerAttr)


@irdl_op_definition
class MbarrierArriveOp(MbarrierOp):
    """With a `rank`, the mbarrier is the one in that block of the cluster."""

    name = "simt.mbarrier_arrive"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    predicate = operand_def(i1)
    rank = opt_operand_def(i32)
    expect_bytes = opt_prop_def(IntegerAttr)


@irdl_op_definition
class MbarrierWaitOp(MbarrierOp):
    """Waits until the latest phase of this parity has ended."""

    name = "simt.mbarrier_wait"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    parity = operand_def(i32)


@irdl_op_definition
class ProxyFenceOp(CompactOp):
    """Makes this thread's earlier stores to scratch visible to the copy engine and to wgmma."""

    name = "simt.proxy_fence"


class TmaOp(CompactOp):
    """Copies a box between a tensor and a swizzled tile. Coordinates go innermost first."""


@irdl_op_definition
class TmaLoadOp(TmaOp):
    """Elements outside the tensor are zero. The whole box's bytes count on the mbarrier.

    With a map that has a window, the last `taps` coordinates are the position in that window.
    `once` is a hint that nothing reads the box again, so that the cache drops it first.
    With `multicast` it lands at the same place in both blocks of a pair, and counts in both.
    """

    name = "simt.tma_load"
    predicate = operand_def(i1)
    tensor = operand_def(TensorMap)
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    barriers = operand_def(MemRefType)
    barrier = operand_def(i32)
    coordinates = var_operand_def(i32)
    taps = opt_prop_def(IntegerAttr)
    multicast = opt_prop_def(UnitAttr)
    once = opt_prop_def(UnitAttr)


@irdl_op_definition
class TmaPrefetchOp(CompactOp):
    """Starts to fetch a tensor map, so that the first copy need not wait for it."""

    name = "simt.tma_prefetch"
    tensor = operand_def(TensorMap)


@irdl_op_definition
class TmaStoreOp(TmaOp):
    """Elements outside the tensor are dropped."""

    name = "simt.tma_store"
    predicate = operand_def(i1)
    tensor = operand_def(TensorMap)
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    coordinates = var_operand_def(i32)


@irdl_op_definition
class TmaCommitOp(CompactOp):
    name = "simt.tma_commit"


@irdl_op_definition
class TmaWaitOp(CompactOp):
    """Waits until all but `pending` of this thread's committed groups have read their tiles."""

    name = "simt.tma_wait"
    pending = prop_def(IntegerAttr)


@irdl_op_definition
class StoreMatrixOp(CompactOp):
    """Stores four 8x8 matrices of 16 bits. Lane 8m + r gives the index of row r of matrix m.

    Elements 2m and 2m + 1 of lane l are row l / 4, columns 2 * (l % 4) and the next, of matrix m.
    """

    name = "simt.store_matrix"
    value = operand_def()
    tile = operand_def(MemRefType)
    index = operand_def(i32)


@irdl_op_definition
class LoadMatrixOp(CompactOp):
    """The reverse of `simt.store_matrix`, for rows of 16 bytes of any type.

    If `transposed`, a lane gets a column's pair of 16-bit elements where it would get a row's.
    """

    name = "simt.load_matrix"
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    transposed = opt_prop_def(UnitAttr)
    result = result_def()


@irdl_op_definition
class MmaOp(CompactOp):
    """A warp's matrix instruction, once for each pair of a fragment of `a` and one of `b`.

    The accumulator holds a fragment for each pair, those for the first of `a` first. The target's
    table gives the instruction's lane layouts.
    """

    name = "simt.mma"
    a = operand_def()
    b = operand_def()
    accumulator = operand_def()
    instruction = prop_def(StringAttr)
    result = result_def()


@irdl_op_definition
class DescriptorOp(PureOp):
    """wgmma's view of a swizzled tile, `offset` bytes past `index`. `panel_bytes` is its LBO."""

    name = "simt.descriptor"
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    offset = prop_def(IntegerAttr)
    panel_bytes = prop_def(IntegerAttr)


@irdl_op_definition
class WgmmaOp(CompactOp):
    """Starts [accumulator +] a * b for a warp group: 64 rows, and 32 bytes of depth.

    `a` is a descriptor or registers. The result may be used only by another wgmma until it has
    passed through the `simt.wgmma_wait` that completes it.
    """

    name = "simt.wgmma"
    a = operand_def()
    b = operand_def(i64)
    accumulator = opt_operand_def()
    inputs = prop_def(Attribute)
    transpose_a = opt_prop_def(UnitAttr)
    transpose_b = opt_prop_def(UnitAttr)
    result = result_def()


class TiedOp(CompactOp):
    """Passes registers through, so that the code around them stays on its side of this op."""

    inputs = var_operand_def()
    outputs = var_result_def()

    def verify_(self) -> None:
        if self.operand_types != self.result_types:
            raise VerifyException("must give the types that it takes")


@irdl_op_definition
class WgmmaFenceOp(TiedOp):
    name = "simt.wgmma_fence"


@irdl_op_definition
class WgmmaCommitOp(CompactOp):
    name = "simt.wgmma_commit"


@irdl_op_definition
class WgmmaWaitOp(TiedOp):
    """Waits until all but the last `pending` committed groups are done."""

    name = "simt.wgmma_wait"
    pending = prop_def(IntegerAttr)


Simt = Dialect(
    "simt",
    [
        AnyLaneOp,
        AwaitEarlierOp,
        BarrierOp,
        BlockIdOp,
        ClusterBarrierOp,
        CopyCommitOp,
        CopyOp,
        CopyWaitOp,
        DescriptorOp,
        DotOp,
        ElectOp,
        IntegersOp,
        LoadMatrixOp,
        LoadOp,
        LoadPeerOp,
        MbarrierArriveOp,
        MbarrierInitOp,
        MbarrierWaitOp,
        MmaOp,
        ParallelOp,
        PermuteOp,
        PickOp,
        PrefetchOp,
        ProxyFenceOp,
        ScratchOp,
        SetRegistersOp,
        ShuffleXorOp,
        StoreMatrixOp,
        StoreOp,
        SyncWarpOp,
        ThreadIdOp,
        TmaCommitOp,
        TmaLoadOp,
        TmaPrefetchOp,
        TmaStoreOp,
        TmaWaitOp,
        UniformOp,
        WgmmaCommitOp,
        WgmmaFenceOp,
        WgmmaOp,
        WgmmaWaitOp,
    ],
    [TensorMap],
)
