"""NumPy arrays to and from the flat buffers that kernels take."""

import ctypes
import sys
from collections import deque
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from mixr.runtime.plan import TensorSpec
from mixr.support import memory
from mixr.support.errors import Error

Array = NDArray[Any]
REUSED_BYTES = 1 << 15
"""The allocator is quick for results smaller than this."""


def describe(shape: tuple[int, ...], dtype: object) -> str:
    return f"{dtype} with shape {tuple(shape)}"


def view(flat: Array, tensor: TensorSpec) -> Array:
    if tensor.is_row_major:
        return flat.reshape(tensor.shape)
    return np.ndarray(
        tensor.shape, flat.dtype, flat, 0, [s * flat.itemsize for s in tensor.strides]
    )


def same_strides(strides: tuple[int, ...], tensor: TensorSpec) -> bool:
    return all(a == b or n <= 1 for a, b, n in zip(strides, tensor.strides, tensor.shape))


def as_host_array(given: Any, role: str) -> Array:
    """Convert what a user gave, with no copy if it can. `role` names it, as in "input 'x'"."""
    try:
        return np.asarray(given)
    except MemoryError:
        raise
    except Exception as fault:  # Another library's `__array__` may raise anything.
        raise Error(f"{role} is not a host array: {fault}") from None


def to_flat(given: Any, tensor: TensorSpec) -> Array:
    """An argument's buffer: the array's own memory if that is laid out as declared, else a copy."""
    array = given if type(given) is np.ndarray else as_host_array(given, f"argument {tensor.name}")
    if (array.shape, array.dtype) != (tensor.shape, tensor.dtype.numpy):
        wanted, found = (
            describe(tensor.shape, tensor.dtype.numpy),
            describe(array.shape, array.dtype),
        )
        raise Error(f"argument {tensor.name} must be {wanted}, but is {found}")
    if tensor.is_row_major and (flags := array.flags).c_contiguous and flags.aligned:
        return array.ravel()
    order = sorted(range(array.ndim), key=lambda axis: -tensor.strides[axis])
    dense = array.transpose(order)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    laid_out = same_strides(strides, tensor) and tensor.size == array.size
    if laid_out and dense.flags.c_contiguous and dense.flags.aligned:
        return dense.reshape(-1)

    return _copy_to_flat(array, tensor, strides)


def _copy_to_flat(array: Array, tensor: TensorSpec, strides: tuple[int, ...]) -> Array:
    """Copy in time that goes by the memory, and not by the elements that share it."""
    purpose = f"a copy of {tensor.name}"
    memory.require(min(tensor.count, tensor.size) * array.itemsize, purpose)
    flat = np.zeros(tensor.size, array.dtype)
    # Along an axis where both repeat one element, the first stands for all.
    once = (
        *(slice(None) if a or b else slice(1) for a, b in zip(array.strides, tensor.strides)),
        ...,
    )
    array, placed = array[once], view(flat, tensor)[once]
    steps = [(stride, n) for stride, n in sorted(zip(tensor.strides, array.shape)) if n > 1]
    apart = all(
        stride > sum(s * (n - 1) for s, n in steps[:i]) for i, (stride, _) in enumerate(steps)
    )
    if apart or not array.size:
        placed[...] = array
    elif same_strides(strides, tensor) and array.flags.aligned:  # Such as sliding windows.
        span = 1 + sum(stride * (n - 1) for stride, n in steps)
        flat[:span] = as_strided(array, [span], [array.itemsize])
    else:
        memory.require(array.size, f"comparing the elements of {tensor.name} that share memory")
        placed[...] = array
        bits = f"uint{8 * array.itemsize}"
        if (placed.view(bits) != array.view(bits)).any():
            raise Error(
                f"argument {tensor.name} has strides {tensor.strides}, by which some elements share "
                "their memory, but this array gives them different values"
            )
    return flat


def allocate_result(tensor: TensorSpec) -> Array:
    has_gaps = tensor.size != tensor.count
    return (np.zeros if has_gaps else np.empty)(tensor.size, tensor.dtype.numpy)


class Results:
    """Memory for one result. A large block serves again once nothing else refers to it.

    Fresh pages cost more than many kernels do. Two blocks are kept, since in `y = program(x)` the
    last result lives until the call returns. Every view of a block refers to the block itself.
    """

    def __init__(self, tensor: TensorSpec):
        self.tensor, self.blocks = tensor, deque[Array](maxlen=2)
        self.reused = tensor.bytes >= REUSED_BYTES and tensor.size == tensor.count

    def take(self) -> Array:
        if not self.reused:
            return allocate_result(self.tensor)
        block = np.empty(0, np.uint8)
        alone = sys.getrefcount(block)
        for _ in range(len(self.blocks)):
            try:
                block = self.blocks.popleft()
            except IndexError:  # Another thread has it.
                break
            if sys.getrefcount(block) == alone:
                return self._lent(block)
            self.blocks.append(block)
        return self._lent(np.empty(self.tensor.bytes + 64, np.uint8))

    def _lent(self, block: Array) -> Array:
        flat = np.ndarray(self.tensor.size, self.tensor.dtype.numpy, block, -address_of(block) % 64)
        self.blocks.append(block)
        return flat


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times as fast. In NumPy's C interface it follows the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def allocate_aligned(size: int) -> Array:
    block = np.empty(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
