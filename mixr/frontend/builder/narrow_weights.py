"""Dequantize weights in the graph, so that they stay narrow in memory and in a saved program.

A narrow weight is `dequantizelinear(w or unpack(w), scale[, zero point])`, whose scales and zero
points are views of their tables. Nothing of that is folded, since each step would be larger than
its source. Integers of under 8 bits go two to a byte.
"""

import numpy as np

from mixr.dtypes import DTYPES
from mixr.frontend.builder.tensors import BYTE, MAX_LITERAL_FLOATS, Tensor


def is_narrow_weight(x: Tensor) -> bool:
    """Tell whether a tensor is a constant matrix of at most 8 bits, too large for a literal."""
    is_matrix = x.data is not None and x.rank >= 2 and x.count > MAX_LITERAL_FLOATS
    return is_matrix and x.dtype.bits <= 8


def keep_unfolded(x: Tensor) -> Tensor:
    """Put a constant into the function as it is. No op on the result is folded.

    Reshapes of one array share a weight, as a table of embeddings does with the product that is tied to it.
    """
    if x.data is None:
        return x
    first, key = x, (keep_unfolded, x.data.ctypes.data, x.count, x.dtype)
    if x.data.flags.c_contiguous:
        first = x.builder.memo.setdefault(key, x)
    return Tensor(x.builder, x.dtype, first.shape, value=x.builder.value_of(first)).reshape(
        *x.shape
    )


def store_innermost(x: Tensor, axis: int) -> Tensor:
    """Return a constant with the same elements, of which those along an axis are adjacent in memory."""
    if x.data is None:
        return x
    moved = np.ascontiguousarray(np.moveaxis(x.data, axis, -1))
    return x.builder.constant(np.moveaxis(moved, -1, axis), x.dtype)


def has_nibbles(x: Tensor) -> bool:
    """Tell whether a tensor is a constant whose integers fit two to a byte."""
    return x.data is not None and not x.dtype.is_float and 1 < x.dtype.bits < 8


def pack_nibbles(x: Tensor, axis: int) -> Tensor:
    """Return the bytes that `unpack` turns into a constant. An odd axis gets a zero at its end."""
    assert x.data is not None
    levels = np.moveaxis(x.data, axis, -1).astype(np.int8, order="C").view(np.uint8)
    packed = levels[..., ::2] & 15
    packed[..., : levels.shape[-1] // 2] |= levels[..., 1::2] << 4
    dtype = BYTE if x.dtype.is_unsigned else DTYPES["si8"]
    return x.builder.constant(np.moveaxis(packed.view(dtype.numpy), -1, axis), dtype)


def load_levels(x: Tensor, axis: int) -> Tensor:
    """Return a weight's quantized values, unfolded. Those of under 8 bits are packed along `axis`."""
    if not has_nibbles(x):
        return keep_unfolded(x)
    packed = keep_unfolded(pack_nibbles(x, axis))
    return packed.op("unpack", axis=axis).take_run(axis, 0, x.shape[axis])


def spread_blocks(table: Tensor, axis: int, block: int, length: int) -> Tensor:
    """Repeat each entry of a table `block` times along an axis, and keep `length` of those."""
    before, blocks, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    block = min(block, length)
    column = keep_unfolded(table.reshape(*before, blocks, 1, *after))
    repeated = column.broadcast((*before, blocks, block, *after))
    return repeated.reshape(*before, blocks * block, *after).take_run(axis, 0, length)


def dequantize(levels: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Return (levels - zero point) * scale, in the scale's type. Both broadcast to the levels."""
    given = [scale, zero_point] if zero_point else [scale]
    spread = (x.broadcast(levels.shape) for x in given)
    return levels.builder.op("dequantizelinear", levels, *spread, dtype=scale.dtype)
