"""These functions read and write tensors in flat buffers, and sample large ones."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from mixr.dialects.migraphx import Shaped
from mixr.dialects.migraphx.values import Array

SAMPLE = 1 << 18


class Sliceable(Protocol):
    def __getitem__(self, key: Any, /) -> Self: ...


T = TypeVar("T", bound=Sliceable)


def view(flat: Array, type: Shaped) -> Array:
    """Return the logical tensor in a flat buffer."""
    strides = [stride * flat.itemsize for stride in type.strides]
    return np.ndarray(type.shape, flat.dtype, flat, 0, strides)


def drop_repeats(tensor: T, type: Shaped) -> T:
    """Return the part of a tensor that has memory of its own: the first of each repeated axis."""
    return tensor[(..., *(slice(None) if stride else slice(1) for stride in type.strides))]


def write_tensor(tensor: Array, flat: Array, type: Shaped) -> Array:
    """Write a tensor into its flat buffer. Gaps keep what they hold."""
    drop_repeats(view(flat, type), type)[...] = drop_repeats(tensor, type)
    return flat


def sample(array: Array, whole: Sequence[int], size: int = SAMPLE) -> Array:
    """Take evenly spaced parts of a large array, with some axes kept whole."""
    for axis in sorted(set(range(array.ndim)) - set(whole), key=lambda i: -array.shape[i]):
        if (step := array.size // size) > 1:
            array = array[(*[slice(None)] * axis, slice(step // 2 % array.shape[axis], None, step))]
    return array
