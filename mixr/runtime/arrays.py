"""These functions convert between strided NumPy arrays and the flat buffers that kernels take."""

import ctypes
import re
import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from mixr.runtime import dlpack
from mixr.runtime.plan import TensorSpec
from mixr.support import memory
from mixr.support.errors import Error

Array = NDArray[Any]
MIN_POOLED_BYTES = 1 << 15
"""The allocator is quick for results smaller than this."""
MAX_BLOCK_RATIO = 4
"""A result that its user keeps holds a block of at most so many times its size."""


def describe(shape: tuple[int, ...], dtype: object) -> str:
    """Return how a message names an array's type, as in "float32 with shape (2, 3)"."""
    return f"{dtype} with shape {tuple(shape)}"


def view(flat: Array, tensor: TensorSpec) -> Array:
    """Return a flat buffer as an array with the tensor's shape and strides, without a copy."""
    if tensor.is_row_major:
        return flat.reshape(tensor.shape)
    return np.ndarray(
        tensor.shape, flat.dtype, flat, 0, [s * flat.itemsize for s in tensor.strides]
    )


def same_strides(strides: tuple[int, ...], tensor: TensorSpec) -> bool:
    """Return whether these strides are the tensor's, on every axis that is longer than 1."""
    return all(a == b or n <= 1 for a, b, n in zip(strides, tensor.strides, tensor.shape))


def _lacks_numpy_form(given: Any) -> bool:
    """Tell whether a host tensor can be read only by DLPack, as PyTorch's in bf16 can."""
    is_narrow_float = re.search(r"bfloat16|float8", str(getattr(given, "dtype", "")))
    has_array = isinstance(getattr(given, "dtype", None), np.dtype) or not is_narrow_float
    return not (hasattr(given, "__array__") and has_array) and dlpack.is_on_host(given)


def as_host_array(given: Any, role: str) -> Array:
    """Convert what a user gave, without a copy if possible. `role` names it, as in "input 'x'"."""
    try:
        if type(given) is np.ndarray or not _lacks_numpy_form(given):
            return np.asarray(given)
        return dlpack.view_host_tensor(given)
    except MemoryError:
        raise
    except Exception as error:  # Another library's `__array__` may raise anything.
        raise Error(f"{role} is not a host array: {error}") from None


def to_flat(given: Any, tensor: TensorSpec) -> Array:
    """Return an argument's buffer: its own memory if that is laid out as declared, or else a copy."""
    array = given if type(given) is np.ndarray else as_host_array(given, f"argument {tensor.name}")
    if (array.shape, array.dtype) != (tensor.shape, tensor.dtype.numpy):
        wanted = describe(tensor.shape, tensor.dtype.numpy)
        found = describe(array.shape, array.dtype)
        raise Error(f"argument {tensor.name} must be {wanted}, but is {found}")
    if tensor.is_row_major and (flags := array.flags).c_contiguous and flags.aligned:
        return array.ravel()
    order = sorted(range(array.ndim), key=lambda axis: -tensor.strides[axis])
    dense = array.transpose(order)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    has_declared_layout = same_strides(strides, tensor) and tensor.size == array.size
    if has_declared_layout and dense.flags.c_contiguous and dense.flags.aligned:
        return dense.reshape(-1)

    return _copy_to_flat(array, tensor, strides)


def _copy_to_flat(array: Array, tensor: TensorSpec, strides: tuple[int, ...]) -> Array:
    """Copy into the declared layout, in time proportional to the memory and not to the shape."""
    purpose = f"a copy of {tensor.name}"
    memory.require(min(tensor.count, tensor.size) * array.itemsize, purpose)
    flat = np.zeros(tensor.size, array.dtype)
    # Along an axis where both repeat one element, the first stands for all.
    slices = [slice(None) if a or b else slice(1) for a, b in zip(array.strides, tensor.strides)]
    array, destination = array[(*slices, ...)], view(flat, tensor)[(*slices, ...)]
    steps = [(stride, n) for stride, n in sorted(zip(tensor.strides, array.shape)) if n > 1]
    has_no_overlap = all(
        stride > sum(s * (n - 1) for s, n in steps[:i]) for i, (stride, _) in enumerate(steps)
    )
    if has_no_overlap or not array.size:
        destination[...] = array
    elif same_strides(strides, tensor) and array.flags.aligned:  # Such as sliding windows.
        span = 1 + sum(stride * (n - 1) for stride, n in steps)
        flat[:span] = as_strided(array, [span], [array.itemsize])
    else:
        memory.require(array.size, f"comparing the elements of {tensor.name} that share memory")
        destination[...] = array
        bits = f"uint{8 * array.itemsize}"
        if (destination.view(bits) != array.view(bits)).any():
            raise Error(
                f"argument {tensor.name} has strides {tensor.strides}, by which some elements share "
                "their memory, but this array gives them different values"
            )
    return flat


def borrow_result(given: Any, tensor: TensorSpec, others: Sequence[Array]) -> Array:
    """Return the flat buffer of a caller's array for a result, which must not overlap the `others`.

    Those begin with the arguments. It may be the very memory of the one that it overwrites.
    """
    role = f"result {tensor.name}"
    array = as_host_array(given, role)
    if (array.shape, array.dtype) != (tensor.shape, tensor.dtype.numpy):
        wanted = describe(tensor.shape, tensor.dtype.numpy)
        raise Error(f"{role} must be {wanted}, but is {describe(array.shape, array.dtype)}")
    if not array.flags.writeable or (array is not given and array.flags.owndata):
        raise Error(f"{role} must be an array that can be written")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    if array.size and not (same_strides(strides, tensor) and array.flags.aligned):
        raise Error(f"{role} must be aligned, with strides {tensor.strides}, but has {strides}")
    flat = as_strided(array.view(f"uint{8 * array.itemsize}"), [tensor.size], [array.itemsize])
    if (own := tensor.overwrites) is not None and address_of(flat) == address_of(others[own]):
        others = [*others[:own], *others[own + 1 :]]
    if any(np.may_share_memory(flat, other) for other in others):
        raise Error(f"{role} shares its memory with another tensor")
    return flat.view(array.dtype)


def copy_elements(source: Array, destination: Array, tensor: TensorSpec) -> None:
    """Copy a tensor from one flat buffer to another, unless they are one. Gaps stay as they are."""
    if tensor.size and address_of(source) != address_of(destination):
        bits = f"uint{8 * tensor.dtype.bytes}"
        view(destination.view(bits), tensor)[...] = view(source.view(bits), tensor)


def allocate_result(tensor: TensorSpec) -> Array:
    """Allocate a result's flat buffer. If its strides leave gaps, those are zeros."""
    if tensor.size != tensor.count:
        return np.zeros(tensor.size, tensor.dtype.numpy)
    return np.empty(tensor.size, tensor.dtype.numpy)


class ResultPool:
    """The pool allocates one result for each call, and reuses a large block that nothing refers to.

    Fresh pages cost more than many kernels do. Several blocks are kept, since in `y = program(x)` the
    last result lives until the call returns. Every view of a block refers to the block itself. The
    pools of one result at all of its sizes share their blocks.
    """

    def __init__(self, tensor: TensorSpec, blocks: deque[Array]):
        self.tensor, self.blocks, self.block_bytes = tensor, blocks, tensor.bytes + 64
        self.is_pooled = tensor.bytes >= MIN_POOLED_BYTES and tensor.size == tensor.count

    def take(self) -> Array:
        """Return a flat buffer that no earlier result still uses."""
        if not self.is_pooled:
            return allocate_result(self.tensor)
        block, size, spare, passed = np.empty(0, np.uint8), self.block_bytes, 0, []
        unreferenced = sys.getrefcount(block)
        while True:
            try:
                block = self.blocks.pop()  # The latest is the likeliest to be in a cache.
            except IndexError:
                block = np.empty(size + spare, np.uint8)
                break
            is_free = sys.getrefcount(block) == unreferenced
            if is_free and size <= block.size <= MAX_BLOCK_RATIO * size:
                break
            if block.size < size:  # A result that has grown, as a KV cache does, may grow again.
                spare = size // 4
            if not is_free or block.size > size:
                passed.append(block)
        flat = np.ndarray(self.tensor.size, self.tensor.dtype.numpy, block, -address_of(block) % 64)
        self.blocks += (*reversed(passed), block)
        return flat


def address_of(array: Array) -> int:
    """Return `array.ctypes.data`, five times as fast. In NumPy's C struct it follows the header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _allocate_on_a_line(allocate: Callable[..., Array], size: int) -> Array:
    block = allocate(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]


def allocate_aligned(size: int) -> Array:
    """Allocate `size` bytes that start on a 64-byte cache line."""
    return _allocate_on_a_line(np.empty, size)


def allocate_zeros(size: int) -> Array:
    """Do as `allocate_aligned`, with zeros. The system gives them pages only as they are written."""
    return _allocate_on_a_line(np.zeros, size)


def wrap_address(address: int, count: int, dtype: np.dtype[Any], owner: object = None) -> Array:
    """Return the elements at an address of the host as a flat array, which keeps `owner` alive.

    An argument that only tells sizes is never read, so it may have no address.
    """
    if not count or not address:
        return np.zeros(count, dtype)
    shape, data = (count * dtype.itemsize,), (address, False)
    interface = {"version": 3, "shape": shape, "typestr": "|u1", "data": data}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)
