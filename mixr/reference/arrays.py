"""Tensors in flat buffers, and the wide arrays that the reference computes with."""

from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from mixr.dialects.migraphx import Shaped
from mixr.dtypes import DType

Array = NDArray[Any]


class Sliceable(Protocol):
    def __getitem__(self, key: Any, /) -> Self: ...


T = TypeVar("T", bound=Sliceable)


def view(flat: Array, type: Shaped) -> Array:
    """The logical tensor in a flat buffer."""
    strides = [stride * flat.itemsize for stride in type.strides]
    return np.ndarray(type.shape, flat.dtype, flat, 0, strides)


def distinct(tensor: T, type: Shaped) -> T:
    """The part of a tensor that has memory of its own: the first of each repeated axis."""
    return tensor[(..., *(slice(None) if stride else slice(1) for stride in type.strides))]


def place(tensor: Array, flat: Array, type: Shaped) -> Array:
    """Write a tensor into its flat buffer. Gaps keep what they hold."""
    distinct(view(flat, type), type)[...] = distinct(tensor, type)
    return flat


def widen(stored: Array, dtype: DType) -> Array:
    """float64 for floats; integers keep their width, or take a byte if narrower."""
    with np.errstate(invalid="ignore"):
        if dtype.is_float:
            return stored.astype(np.float64)
    return stored.astype(np.uint8 if dtype.is_unsigned else np.int8) if dtype.bits < 8 else stored


def narrow(wide: Array, dtype: DType) -> Array:
    """Floats round to nearest even, integers wrap, and a float truncates and saturates to one."""
    wide = np.asarray(wide)
    with np.errstate(all="ignore"):
        if dtype.is_float:
            return wide.astype(np.float64).astype(dtype.numpy)
        if wide.dtype.kind != "f":
            return wide.astype(np.int64).astype(dtype.numpy)
        low, high = dtype.limits
        whole = np.uint64 if dtype.is_unsigned else np.int64
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(whole)
        limited = np.where(wide >= high, whole(high), np.where(wide <= low, whole(low), inside))
        return limited.astype(dtype.numpy)


def rounded(wide: Array, dtype: DType) -> Array:
    return widen(narrow(wide, dtype), dtype)


def to_tf32(wide: Array) -> Array:
    """As f32 with 10 bits of fraction. Ties go away from zero, as on NVIDIA's chips."""
    single = np.asarray(wide).astype(np.float32)
    bits = (single.view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13
    return np.where(np.isnan(single), single, bits.view(np.float32))


def drop_non_finite(wide: Array) -> Array:
    """Replace each NaN and infinity by 0."""
    finite = np.isfinite(wide)
    return wide if finite.all() else np.where(finite, wide, 0)


def find_binade(wide: Array) -> Array:
    """Return the largest power of two that each magnitude reaches."""
    exponent = np.uint64(0x7FF << 52)
    return np.asarray(np.asarray(wide, np.float64).view(np.uint64) & exponent).view(np.float64)


def find_spacing(wide: Array, dtype: DType) -> Array:
    """Return the distance between the numbers of a float type around each value."""
    return np.maximum(find_binade(wide), float(dtype.finfo.tiny)) * dtype.epsilon
