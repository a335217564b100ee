"""The wide NumPy arrays on which ops state their meaning, and their rounding to element types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mixr.dtypes import DType
from mixr.support.lazy_numpy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any


def widen(stored: Array, dtype: DType) -> Array:
    """Return floats as float64. Integers keep their width, or take a byte if they are narrower."""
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


def round_to_type(wide: Array, dtype: DType) -> Array:
    """Round to a type, and return the result as a wide array again."""
    return widen(narrow(wide, dtype), dtype)


def to_tf32(wide: Array) -> Array:
    """Round to f32 with 10 bits of fraction. Ties go away from zero, as on NVIDIA's chips."""
    single = np.asarray(wide).astype(np.float32)
    bits = (single.view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13
    return np.where(np.isnan(single), single, bits.view(np.float32))


def divide_values(a: Array, b: Array) -> Array:
    """Integers truncate toward zero, and give 0 for a divisor of 0."""
    if a.dtype.kind == "f":
        return a / b
    divisor = np.where(b == 0, np.ones_like(b), b)
    return np.where(b == 0, np.zeros_like(a), (a - np.fmod(a, divisor)) // divisor)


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


def clamp_indices(indices: Array, length: int) -> Array:
    """Return the positions that indices name: a negative one counts from the end, and others clamp."""
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, length)
    indices = indices.astype(np.int64)
    return np.clip(np.where(indices < 0, indices + length, indices), 0, length - 1)
