"""NumPy arrays to and from the flat buffers that kernels take."""

import ctypes
import sys
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixr import memory
from mixr.errors import Error
from mixr.runtime.plan import Tensor

Array = NDArray[Any]
REUSED_BYTES = 1 << 15
"""The allocator is quick for results smaller than this."""


def describe(shape: tuple[int, ...], dtype: object) -> str:
    return f"{dtype} with shape {tuple(shape)}"


def view(flat: Array, tensor: Tensor) -> Array:
    if tensor.is_row_major:
        return flat.reshape(tensor.shape)
    return np.ndarray(
        tensor.shape, flat.dtype, flat, 0, [s * flat.itemsize for s in tensor.strides]
    )


def same_strides(strides: tuple[int, ...], tensor: Tensor) -> bool:
    return all(a == b or n <= 1 for a, b, n in zip(strides, tensor.strides, tensor.shape))


def to_flat(given: Any, tensor: Tensor) -> Array:
    """An argument's buffer: the array's own memory if that is laid out as declared, else a copy."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as fault:
        raise Error(f"argument {tensor.name} is not a host array: {fault}") from None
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

    memory.require(min(tensor.count, tensor.size) * array.itemsize, f"a copy of {tensor.name}")
    flat = np.zeros(tensor.size, array.dtype)
    view(flat, tensor)[...] = array
    steps = [(stride, n) for stride, n in sorted(zip(tensor.strides, tensor.shape)) if n > 1]
    apart = all(
        stride > sum(s * (n - 1) for s, n in steps[:i]) for i, (stride, _) in enumerate(steps)
    )
    if not apart and not same_strides(strides, tensor):
        bits = f"uint{8 * array.itemsize}"
        if (view(flat.view(bits), tensor) != array.view(bits)).any():
            raise Error(
                f"argument {tensor.name} has strides {tensor.strides}, by which some elements share "
                "their memory, but this array gives them different values"
            )
    return flat


def new_result(tensor: Tensor) -> Array:
    has_gaps = tensor.size != tensor.count
    return (np.zeros if has_gaps else np.empty)(tensor.size, tensor.dtype.numpy)


class Results:
    """Memory for one result. A large block serves again once nothing else refers to it.

    Fresh pages cost more than many kernels do. Two blocks are kept, since in `y = program(x)` the
    last result lives until the call returns. Every view of a block refers to the block itself.
    """

    def __init__(self, tensor: Tensor):
        self.tensor, self.blocks = tensor, deque[Array](maxlen=2)
        self.reused = tensor.bytes >= REUSED_BYTES and tensor.size == tensor.count

    def take(self) -> Array:
        if not self.reused:
            return new_result(self.tensor)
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


def aligned_bytes(size: int) -> Array:
    block = np.empty(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
