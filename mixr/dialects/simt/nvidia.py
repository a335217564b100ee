"""The `simt` ops for NVIDIA's instructions: cp.async, ldmatrix, clusters, mbarriers and PDL."""

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType, i1, i32
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, result_def, traits_def
from xdsl.traits import Pure

from mixr import dtypes
from mixr.dialects.simt.base import (
    MAX_ACCESS_BYTES,
    KernelInfo,
    SimtOp,
    gpu_of,
    register_bytes,
    register_dtype,
    require_index,
    require_same_dtype,
)
from mixr.dialects.simt.core import is_scratch, require_scratch, verify_copy
from mixr.dialects.syntax import dtype_of
from mixr.dialects.typed_op import (
    define_op,
    flag_prop,
    int_prop,
    ints_prop,
    opt_int_prop,
    opt_ints_prop,
    require,
    require_range,
)
from mixr.targets import Gpu, Target

WARP = 32
"""The lanes of a warp on NVIDIA's chips."""
WARP_GROUP = 128
"""The threads of a warp group, which issue a wgmma together."""
MAX_PENDING_GROUPS = 63
MAX_MBARRIER_COUNT = 2**20 - 1
"""The most arrivals, and the most bytes, that one phase of an mbarrier can expect."""


class HopperOp(SimtOp):
    """An op of the chips that have TMA, mbarriers and wgmma."""

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and bool(target.wgmma_inputs)


def require_warp_groups(kernel: KernelInfo) -> None:
    require(
        kernel.threads % WARP_GROUP == 0,
        f"needs whole warp groups of {WARP_GROUP} threads, but its kernel has {kernel.threads}",
    )


def _require_full_access(data: Attribute, buffer: SSAValue) -> None:
    require_same_dtype(data, buffer)
    require(register_bytes(data) == MAX_ACCESS_BYTES, f"moves 16 bytes a lane, not {data}")


# ---- cp.async


class CpAsyncOp(SimtOp):
    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_cp_async


@define_op
class AsyncCopyOp(CpAsyncOp):
    """The start of a copy from global to shared memory (cp.async), in runs of 16 bytes.

    Run r is read as by `simt.load`, and lands at tile_index[r] + tile_offsets[r]. A run that is
    masked off lands as zeros. The data is there once a `simt.async_copy_wait` has completed it.
    """

    name = "simt.async_copy"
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


@define_op
class AsyncCopyCommitOp(CpAsyncOp):
    """The end of a group of this thread's `simt.async_copy` ops."""

    name = "simt.async_copy_commit"

    def __init__(self) -> None:
        self._initialize()


@define_op
class AsyncCopyWaitOp(CpAsyncOp):
    """A wait until all but the last `pending` of this thread's committed groups are done."""

    name = "simt.async_copy_wait"
    pending = int_prop()

    def __init__(self, pending: int):
        self._initialize(pending=pending)

    def verify_(self) -> None:
        require_range("pending", self.pending, 0, MAX_PENDING_GROUPS)


# ---- ldmatrix and stmatrix


@define_op
class StoreMatrixOp(HopperOp):
    """A warp's store of four 8x8 matrices of 16 bits (stmatrix).

    Lane 8m + r gives the index of row r of matrix m. Elements 2m and 2m + 1 of lane l are row
    l / 4, columns 2 * (l % 4) and the next, of matrix m.
    """

    name = "simt.store_matrix"
    value = operand_def()
    tile = operand_def(MemRefType)
    index = operand_def(i32)

    def __init__(self, value: SSAValue, tile: SSAValue, index: SSAValue):
        self._initialize([value, tile, index])

    def verify_(self) -> None:
        require_scratch(self.tile, "tile")
        _require_full_access(self.value.type, self.tile)
        require(
            dtype_of(self.tile.type).bits == 16,
            f"stores elements of 16 bits, not {self.value.type}",
        )


@define_op
class LoadMatrixOp(SimtOp):
    """The reverse of `simt.store_matrix` (ldmatrix), for rows of 16 bytes of narrower or wider types too.

    If `transposed`, a lane gets a column's pair of 16-bit elements where it would get a row's.
    """

    name = "simt.load_matrix"
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    transposed = flag_prop()
    result = result_def()

    def __init__(
        self, tile: SSAValue, index: SSAValue, type: Attribute, *, transposed: bool = False
    ):
        self._initialize([tile, index], [type], transposed=transposed)

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_ldmatrix

    def verify_(self) -> None:
        require_scratch(self.tile, "tile")
        _require_full_access(self.result.type, self.tile)
        dtype = dtype_of(self.tile.type)
        require(dtype.bytes <= 4, f"loads elements of at most 32 bits, not {dtype}")
        require(
            not self.transposed or dtype.bits == 16, f"transposes elements of 16 bits, not {dtype}"
        )


# ---- Thread block clusters


class ClusterOp(SimtOp):
    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.max_cluster > 1


@define_op
class ClusterBarrierOp(ClusterOp):
    """A barrier for all threads of `blocks` consecutive blocks, which then launch as a cluster.

    Where `release` is false, a warp does not make its own writes visible, which saves a fence.
    """

    name = "simt.cluster_barrier"
    blocks = int_prop()
    release = opt_operand_def(i1)

    def __init__(self, blocks: int, release: SSAValue | None = None):
        self._initialize([release], blocks=blocks)

    def verify_in(self, kernel: KernelInfo) -> None:
        require_range("blocks", self.blocks, 1, gpu_of(kernel).max_cluster)


def cluster_size(kernel: Operation | Block) -> int:
    """Return the number of blocks in each of a kernel's clusters."""
    return next((op.blocks for op in kernel.walk() if isinstance(op, ClusterBarrierOp)), 1)


@define_op
class ClusterLoadOp(ClusterOp):
    """A load of 16 bytes from distributed shared memory: that of the cluster's block `rank`."""

    name = "simt.cluster_load"
    buffer = operand_def(MemRefType)
    index = operand_def(i32)
    rank = operand_def(i32)
    result = result_def()

    def __init__(self, buffer: SSAValue, index: SSAValue, rank: SSAValue, type: Attribute):
        self._initialize([buffer, index, rank], [type])

    def verify_(self) -> None:
        require_scratch(self.buffer, "buffer")
        _require_full_access(self.result.type, self.buffer)


# ---- Launches and warp specialization


@define_op
class GridDependencyWaitOp(SimtOp):
    """A wait until the launches before this one have ended (griddepcontrol.wait).

    A kernel with this op is launched with programmatic dependent launch (PDL). It may start while
    the launch before it still runs, so no thread may touch a buffer ahead of the wait. Only the
    parameters whose positions are in `settled` may be read there: no launch that may still run writes them.

    The next launch may start as soon as this one has, or with `holds_next`, only after the wait.
    If the kernel has a `simt.launch_dependents`, that says when instead.
    """

    name = "simt.grid_dependency_wait"
    holds_next = flag_prop()
    settled = opt_ints_prop()

    def __init__(self, *, holds_next: bool = False, settled: Sequence[int] = ()) -> None:
        self._initialize(holds_next=holds_next, settled=settled or None)

    def verify_(self) -> None:
        block = self.parent_block()
        for position in self.settled:
            require_range("settled", position, 0, len(block.args) - 1 if block else 0)

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_pdl


@define_op
class LaunchDependentsOp(SimtOp):
    """A signal that the next launch may start, once each block has given it or has ended."""

    name = "simt.launch_dependents"

    def __init__(self) -> None:
        self._initialize()

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.has_pdl


@define_op
class PermuteBytesOp(SimtOp):
    """A choice of four bytes from each pair of words (prmt).

    The bytes of `low` are numbered 0 to 3, and those of `high` 4 to 7. Nibble i of the selector has
    the number of the result's byte i.
    """

    name = "simt.permute_bytes"
    low = operand_def()
    high = operand_def()
    selector = operand_def(i32)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, low: SSAValue, high: SSAValue, selector: SSAValue):
        self._initialize([low, high, selector], [low.type])

    def verify_(self) -> None:
        type = self.result.type
        require(register_dtype(type) is dtypes.i32, f"needs words of i32, not {type}")
        require(self.low.type == self.high.type == type, "must give the type that it takes")

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu) and target.platform == "cuda"


@define_op
class BulkPrefetchOp(HopperOp):
    """A request to bring `count` elements into L2, where the predicate holds. They are whole vectors.

    No thread sees their values, so this may come before `simt.grid_dependency_wait`.
    """

    name = "simt.bulk_prefetch"
    buffer = operand_def(MemRefType)
    index = operand_def()
    predicate = operand_def(i1)
    count = int_prop()

    def __init__(self, buffer: SSAValue, index: SSAValue, predicate: SSAValue, count: int):
        self._initialize([buffer, index, predicate], count=count)

    def verify_(self) -> None:
        require_index(self.index)
        require(not is_scratch(self.buffer), "needs a buffer in global memory")
        vector = MAX_ACCESS_BYTES // dtype_of(self.buffer.type).bytes
        require_range("count", self.count, vector, MAX_MBARRIER_COUNT, multiple_of=vector)


@define_op
class ElectOp(HopperOp):
    """A predicate that is true in one lane of the warp (elect.sync)."""

    name = "simt.elect"
    result = result_def(i1)

    def __init__(self) -> None:
        self._initialize([], [i1])


@define_op
class SetMaxRegistersOp(HopperOp):
    """A change of the registers of each thread in a warp group to `count` (setmaxnreg).

    `increase` says that this is more than the threads have now.
    """

    name = "simt.set_max_registers"
    count = int_prop()
    increase = flag_prop()

    def __init__(self, count: int, *, increase: bool):
        self._initialize(count=count, increase=increase)

    def verify_(self) -> None:
        require_range("count", self.count, 24, 256, multiple_of=8)

    def verify_in(self, kernel: KernelInfo) -> None:
        require_warp_groups(kernel)


# ---- mbarriers


class MbarrierOp(HopperOp):
    """An op on an mbarrier, whose phase ends when all its arrivals and expected bytes have come."""


def require_mbarriers(barriers: SSAValue) -> None:
    require_scratch(barriers, "mbarriers")
    require(dtype_of(barriers.type) is dtypes.i64, f"needs mbarriers of i64, not {barriers.type}")


@define_op
class MbarrierInitOp(MbarrierOp):
    """The initialization of an mbarrier, each of whose phases waits for so many `arrivals`."""

    name = "simt.mbarrier_init"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    arrivals = int_prop()

    def __init__(self, barriers: SSAValue, index: SSAValue, arrivals: int):
        self._initialize([barriers, index], arrivals=arrivals)

    def verify_(self) -> None:
        require_mbarriers(self.barriers)
        require_range("arrivals", self.arrivals, 1, MAX_MBARRIER_COUNT)


@define_op
class MbarrierArriveOp(MbarrierOp):
    """An arrival at an mbarrier, by each thread whose predicate holds.

    It adds `expect_bytes` to the bytes that the phase waits for. With a `rank`, the mbarrier is
    the one in that block of the cluster.
    """

    name = "simt.mbarrier_arrive"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    predicate = operand_def(i1)
    rank = opt_operand_def(i32)
    expect_bytes = opt_int_prop()

    def __init__(
        self,
        barriers: SSAValue,
        index: SSAValue,
        predicate: SSAValue,
        rank: SSAValue | None = None,
        *,
        expect_bytes: int | None = None,
    ):
        self._initialize([barriers, index, predicate, rank], expect_bytes=expect_bytes)

    def verify_(self) -> None:
        require_mbarriers(self.barriers)
        require_range("expect_bytes", self.expect_bytes or 0, 0, MAX_MBARRIER_COUNT)


@define_op
class MbarrierArriveExpectOp(MbarrierOp):
    """An arrival like that of `simt.mbarrier_arrive`, whose expected bytes are known at run time."""

    name = "simt.mbarrier_arrive_expect"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    predicate = operand_def(i1)
    bytes = operand_def(i32)

    def __init__(self, barriers: SSAValue, index: SSAValue, predicate: SSAValue, bytes: SSAValue):
        self._initialize([barriers, index, predicate, bytes])

    def verify_(self) -> None:
        require_mbarriers(self.barriers)


@define_op
class MbarrierWaitOp(MbarrierOp):
    """A wait until the latest phase of this parity has ended."""

    name = "simt.mbarrier_wait"
    barriers = operand_def(MemRefType)
    index = operand_def(i32)
    parity = operand_def(i32)

    def __init__(self, barriers: SSAValue, index: SSAValue, parity: SSAValue):
        self._initialize([barriers, index, parity])

    def verify_(self) -> None:
        require_mbarriers(self.barriers)


@define_op
class ProxyFenceOp(HopperOp):
    """A fence that makes this thread's stores to shared memory visible to TMA and to wgmma."""

    name = "simt.proxy_fence"

    def __init__(self) -> None:
        self._initialize()
