"""Round a layer's weights: to 8 bits with a scale for each output channel, or to 4 bits by blocks."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType
from mixr.targets import count_cores

BLOCK = 32
"""So many weights of 4 bits share one scale."""
LEAST_BLOCK = 8
CHUNK = 1 << 18
"""So many weights are rounded at once, which keeps the temporaries in the cache."""
TOP_LEVELS = -8.0, -8.5, -7.5
"""A block's largest weight is tried at each of these levels, before it is clamped."""


class NarrowWeights(NamedTuple):
    levels: Array
    """This is a matrix with a row for each output channel. Of 4 bits, a byte has two, the low one first."""
    scales: Array
    """This has a column for each block."""


def choose_block(terms: int) -> int | None:
    """Return the length of the blocks that divide a row, if that is worth a scale for each."""
    block = math.gcd(terms, BLOCK)
    return block if block >= LEAST_BLOCK else None


def round_by_channel(rows: Array, dtype: DType, scale_type: DType) -> NarrowWeights:
    """Round each row symmetrically, so that its largest weight gets the largest level."""
    rows, top = np.ascontiguousarray(rows, np.float32), dtype.limits[1]
    scales = _round_scales(np.abs(rows).max(1, keepdims=True) / np.float32(top), scale_type)
    steps = rows / scales
    levels = np.clip(steps if dtype.is_float else np.rint(steps), -top, top).astype(dtype.numpy)
    return NarrowWeights(levels, scales.astype(scale_type.numpy))


def round_by_block(rows: Array, block: int, scale_type: DType) -> NarrowWeights:
    """Round to the levels from -8 to 7. A scale has the sign that puts the largest weight at -8."""
    count, terms = rows.shape
    levels = np.empty((count, terms // 2), np.int8)
    scales = np.empty((count, terms // block), scale_type.numpy)
    step = max(1, CHUNK // terms)

    def round_chunk(start: int) -> None:
        part = slice(start, start + step)
        blocks = np.ascontiguousarray(rows[part], np.float32).reshape(-1, block)
        found = _fit_scales(blocks, scale_type)
        nibbles = _round_to_nibbles(blocks, found).astype(np.int8).reshape(-1, terms)
        levels[part] = nibbles[:, ::2] & 15 | nibbles[:, 1::2] << 4
        scales[part] = found.reshape(-1, terms // block)

    with ThreadPoolExecutor(count_cores()) as pool:  # NumPy releases the GIL.
        list(pool.map(round_chunk, range(0, count, step)))
    return NarrowWeights(levels, scales)


def _fit_scales(blocks: Array, scale_type: DType) -> Array:
    """Return for each block the scale of the least squared error, among a few fits."""
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    peaks[peaks == 0] = 1
    unit = blocks / peaks
    best, gains = np.zeros(len(blocks), np.float32), np.zeros(len(blocks), np.float32)
    for top in TOP_LEVELS:
        levels = _round_to_nibbles(unit, np.float32(1 / top))
        along = np.einsum("ij,ij->i", levels, unit)
        fit = along / np.maximum(np.einsum("ij,ij->i", levels, levels), 1)
        best, gains = np.where(fit * along > gains, fit, best), np.maximum(fit * along, gains)
    return _round_scales(best[:, None] * peaks, scale_type)


def _round_to_nibbles(blocks: Array, scales: Array | np.float32) -> Array:
    levels = np.rint(blocks / scales)
    return np.clip(levels, -8, 7, out=levels)


def _round_scales(scales: Array, dtype: DType) -> Array:
    """Return the scales as their type holds them, in f32. One that would be zero is the least there is."""
    rounded = scales.astype(dtype.numpy).astype(np.float32)
    least = dtype.finfo.smallest_subnormal if dtype.finfo.nexp < 8 else dtype.finfo.smallest_normal
    return np.where(rounded == 0, np.float32(least), rounded)
