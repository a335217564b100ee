"""What the `simt` ops share: their base class, the kernel around them, and rules for types."""

from dataclasses import dataclass

from xdsl.dialects.builtin import MemRefType, VectorType
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from mixr.algebra import sizes
from mixr.dialects.syntax import buffer_type, dtype_of, length_of
from mixr.dialects.typed_op import TypedOp, require
from mixr.dtypes import DType, i1, i32, i64
from mixr.targets import Gpu, Target

MAX_I32 = 2**31 - 1
MAX_I64 = 2**63 - 1
MAX_THREADS = 1024
"""The most threads that a block has, on any GPU."""
MAX_ACCESS_BYTES = 16
"""The most bytes that a GPU thread moves with one instruction."""


@dataclass(frozen=True)
class KernelInfo:
    """The attributes of a kernel function that its ops and its launches depend on."""

    target: Target
    threads: int
    scratch_bytes: int


class SimtOp(TypedOp):
    """An op of a kernel. `verify_` checks it alone, and `verify_in` against its kernel."""

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return True

    def verify_in(self, kernel: KernelInfo) -> None:
        """Check what depends on the target, the size of the block or its scratch."""


class GpuOp(SimtOp):
    """An op that every GPU has."""

    @classmethod
    def exists_on(cls, target: Target) -> bool:
        return isinstance(target, Gpu)


def gpu_of(kernel: KernelInfo) -> Gpu:
    """Return the target of a kernel that is known to hold an op for GPUs."""
    assert isinstance(kernel.target, Gpu)
    return kernel.target


def register_dtype(type: Attribute) -> DType:
    """Return the element type of a value in registers, and refuse any other kind of type."""
    is_vector = isinstance(type, VectorType)
    if isinstance(type, MemRefType) or (
        is_vector and (type.get_num_dims() != 1 or type.get_num_scalable_dims())
    ):
        raise VerifyException(f"needs a scalar or a vector with one axis, not {type}")
    require(length_of(type) >= 1, f"needs a vector with at least one element, not {type}")
    return dtype_of(type)


def require_buffer(type: Attribute) -> None:
    """Require the type of a buffer: a memref with one axis of a known size, and nothing more."""
    require(
        isinstance(type, MemRefType)
        and not sizes.is_below(length_of(type), 0)
        and dtype_of(type) is not i1
        and type == buffer_type(dtype_of(type), length_of(type)),
        f"needs a flat buffer of floats or signless integers, such as memref<8xf32>, not {type}",
    )


def register_bytes(type: Attribute) -> int:
    return register_dtype(type).bytes * length_of(type)


def require_index(index: SSAValue, runs: int = 1) -> None:
    """Require an integer index: one for all of the `runs`, or one for each."""
    is_integer = register_dtype(index.type) in (i32, i64)
    require(is_integer, f"needs an index of i32 or i64, not {index.type}")
    count = length_of(index.type)
    require(count in (1, runs), f"has {count} indices, but needs one, or one for each offset")


def require_same_dtype(data: Attribute, buffer: SSAValue) -> None:
    is_same = register_dtype(data) is dtype_of(buffer.type)
    require(is_same, f"cannot move {data} to or from {buffer.type}")
