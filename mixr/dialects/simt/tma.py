"""The `simt` ops for Hopper's tensor memory accelerator (TMA).

TMA copies a box of a tensor to or from a swizzled tile in shared memory. A tensor map, which the
host encodes, describes the tensor and the box. Coordinates go innermost axis first.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import MemRefType, i1, i32
from xdsl.ir import ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, operand_def, var_operand_def

from mixr.dialects.simt.core import require_scratch
from mixr.dialects.simt.nvidia import MAX_PENDING_GROUPS, HopperOp, require_mbarriers
from mixr.dialects.typed_op import (
    define_op,
    flag_prop,
    int_prop,
    opt_int_prop,
    require,
    require_range,
)

SWIZZLE_BYTES = 128
"""The bytes in a row of a swizzled tile. Its 16-byte chunk c of row r is at 128*r + 16*(c ^ r % 8)."""
MAX_TENSOR_RANK = 5


@irdl_attr_definition
class TensorMapType(ParametrizedAttribute, TypeAttribute):
    """The type of a tensor map, which `host.tensor_map` makes and a kernel takes as an argument."""

    name = "simt.tensor_map"


def _require_rank(rank: int) -> None:
    require(
        1 <= rank <= MAX_TENSOR_RANK, f"has {rank} coordinates, but needs 1 to {MAX_TENSOR_RANK}"
    )


@define_op
class TmaLoadOp(HopperOp):
    """The start of a copy of a box into a tile, by each thread whose predicate holds.

    Elements outside the tensor are zero, and the whole box's bytes count on the mbarrier.
    In im2col mode, the last `im2col_offsets` coordinates are the position in the filter window.
    `evict_first` tells the cache that nothing reads the box again. With `multicast`, the box lands
    at the same place in both blocks of a cluster of two, and counts on the mbarriers of both.
    """

    name = "simt.tma_load"
    predicate = operand_def(i1)
    tensor_map = operand_def(TensorMapType)
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    barriers = operand_def(MemRefType)
    barrier = operand_def(i32)
    coordinates = var_operand_def(i32)
    im2col_offsets = opt_int_prop()
    multicast = flag_prop()
    evict_first = flag_prop()

    def __init__(
        self,
        predicate: SSAValue,
        tensor_map: SSAValue,
        tile: SSAValue,
        index: SSAValue,
        barriers: SSAValue,
        barrier: SSAValue,
        coordinates: Sequence[SSAValue],
        *,
        im2col_offsets: int | None = None,
        multicast: bool = False,
        evict_first: bool = False,
    ):
        self._initialize(
            [predicate, tensor_map, tile, index, barriers, barrier, *coordinates],
            im2col_offsets=im2col_offsets,
            multicast=multicast,
            evict_first=evict_first,
        )

    @property
    def rank(self) -> int:
        """The number of axes of the tensor."""
        return len(self.coordinates) - (self.im2col_offsets or 0)

    def verify_(self) -> None:
        require_scratch(self.tile, "tile")
        require_mbarriers(self.barriers)
        if self.im2col_offsets:
            require_range("im2col_offsets", self.im2col_offsets, 1, MAX_TENSOR_RANK - 2)
            needed = 2 * self.im2col_offsets + 2
            require(
                len(self.coordinates) == needed,
                f"has {len(self.coordinates)} coordinates, but needs {needed}: "
                "the channel, each image axis, the batch, and then the im2col offsets",
            )
        _require_rank(self.rank)


@define_op
class TmaStoreOp(HopperOp):
    """The start of a copy of a tile into a box. Elements outside the tensor are dropped."""

    name = "simt.tma_store"
    predicate = operand_def(i1)
    tensor_map = operand_def(TensorMapType)
    tile = operand_def(MemRefType)
    index = operand_def(i32)
    coordinates = var_operand_def(i32)

    def __init__(
        self,
        predicate: SSAValue,
        tensor_map: SSAValue,
        tile: SSAValue,
        index: SSAValue,
        coordinates: Sequence[SSAValue],
    ):
        self._initialize([predicate, tensor_map, tile, index, *coordinates])

    @property
    def rank(self) -> int:
        """The number of axes of the tensor."""
        return len(self.coordinates)

    def verify_(self) -> None:
        require_scratch(self.tile, "tile")
        _require_rank(self.rank)


@define_op
class TmaPrefetchOp(HopperOp):
    """A prefetch of a tensor map, so that the first copy need not wait for it."""

    name = "simt.tma_prefetch"
    tensor_map = operand_def(TensorMapType)

    def __init__(self, tensor_map: SSAValue):
        self._initialize([tensor_map])


@define_op
class TmaCommitOp(HopperOp):
    """The end of a group of this thread's `simt.tma_store` ops."""

    name = "simt.tma_commit"

    def __init__(self) -> None:
        self._initialize()


@define_op
class TmaWaitOp(HopperOp):
    """A wait until all but `pending` of this thread's committed groups have read their tiles."""

    name = "simt.tma_wait"
    pending = int_prop()

    def __init__(self, pending: int):
        self._initialize(pending=pending)

    def verify_(self) -> None:
        require_range("pending", self.pending, 0, MAX_PENDING_GROUPS)
