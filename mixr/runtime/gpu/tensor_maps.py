"""Encode TMA descriptors (CUtensorMap). A call at new sizes needs a hundred, so each must be quick."""

import ctypes
import math
import struct
from ctypes import c_int, c_uint64, c_void_p

from mixr.runtime.gpu.driver import Driver

MAP_WORDS, MAP_ALIGNMENT = 16, 64
UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
NO_INTERLEAVE, SWIZZLE_128, FILL_ZEROS = 0, 3, 0
PROMOTIONS = {256: 3, 128: 2, 64: 1}
"""L2 fetches this much at once, which pays only where lines start on such a boundary."""

_Encoded = c_uint64 * MAP_WORDS
_Memory = ctypes.c_char * (8 * MAP_WORDS + MAP_ALIGNMENT)


class TensorMapEncoder:
    """An encoder makes the maps of one rank and mode, with the 128-byte swizzle.

    A layout has the lists of a `TensorLayout`, one after another. Its length tells the mode.
    """

    def __init__(self, driver: Driver, element_bytes: int, rank: int, layout_length: int):
        self._is_tiled = layout_length == 3 * rank - 1
        self._name = "TensorMapEncodeTiled" if self._is_tiled else "TensorMapEncodeIm2col"
        self._driver, self._function = driver, driver.find_function(self._name)
        self._element_bytes, self._rank = element_bytes, rank
        # One write fills all the arrays that the driver reads: they are views of this memory.
        numbers = struct.Struct(f"{2 * rank}Q{layout_length - 2 * rank + 1}i")
        self._pack, self._memory = numbers.pack_into, (c_uint64 * (2 * layout_length + 2))()
        shape, strides = ((c_uint64 * rank).from_buffer(self._memory, 8 * i) for i in (1, rank + 1))
        self._front = UNSIGNED_TYPES[element_bytes], rank, c_void_p.from_buffer(self._memory)
        self._front += shape, strides
        self._steps = (c_int * rank)(*[1] * rank)
        starts = [0] if self._is_tiled else [rank, 2 * rank - 2]
        self._box_or_corners = [
            (c_int * rank).from_buffer(self._memory, 16 * rank + 4 * i) for i in starts
        ]

    def encode(self, address: int, *layout: int) -> "ctypes.Array[c_uint64]":
        memory = _Memory()
        encoded = _Encoded.from_buffer(memory, -ctypes.addressof(memory) % MAP_ALIGNMENT)
        rank, size = self._rank, self._element_bytes
        strides, rest = [size * n for n in layout[rank : 2 * rank - 1]], layout[2 * rank - 1 :]
        self._pack(self._memory, 0, address, *layout[:rank], *strides, *rest)
        promotion = PROMOTIONS.get(math.gcd(256, strides[0] if strides else size), 0)
        channels_and_pixels = ()
        if not self._is_tiled:
            channels_and_pixels, self._steps[1:-1] = rest[:2], rest[2:rank]
        status = self._function(
            encoded, *self._front, *self._box_or_corners, *channels_and_pixels, self._steps,
            NO_INTERLEAVE, SWIZZLE_128, promotion, FILL_ZEROS,
        )  # fmt: skip
        if status:
            raise self._driver.describe_failure(self._name, status)
        return encoded
