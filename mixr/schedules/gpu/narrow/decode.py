"""Decode quantized weights in registers, two at a time, as FasterTransformer and Marlin do.

A level that is put in the low bits of the fraction of 1024.0 makes the f16 1024 + level. So one bitwise
instruction converts two levels, and a packed subtraction and multiplication finish them. The
difference is exact and the product rounds once, so the weights are those that f32 arithmetic gives.
"""

from collections.abc import Mapping

from mixr.algebra.index import Var
from mixr.dtypes import f16, f32
from mixr.schedules.builder import Value, sort_axes
from mixr.schedules.gpu.narrow.weights import Encoding

HALVES = 0x10001
"""Multiplying by this repeats 16 bits in both halves of a word."""


class Decoder:
    """A decoder turns each word into the two weights along `pair`, which is an array's last axis."""

    def __init__(self, encoding: Encoding, pair: Var):
        self.encoding, self.pair = encoding, pair
        self.fraction_bits: int = encoding.dtype.finfo.nmant

    def reaches(self, shift: int) -> bool:
        """Tell whether a level that starts at this bit of a half needs no shift."""
        return shift == 0 or shift + self.encoding.bits <= self.fraction_bits

    def decode(self, words: Value, shifts: tuple[int, int], tables: Mapping[str, Value]) -> Value:
        """Return the weights whose levels start at these bits of each word's low and high half."""
        encoding, zero, scale = self.encoding, tables.get("zero"), tables.get("scale")
        value, biases = self._convert(words, shifts)
        if encoding.fixed_zero is not None:
            value = self._subtract(value, [bias + encoding.fixed_zero for bias in biases])
        elif zero and zero.dtype is not f32 and (encoding.dtype is f16 or encoding.bits == 8):
            value -= zero + self._make_pair(words, biases)
        elif zero:  # The sum of a bias and a zero point could be inexact.
            value = self._subtract(value, biases).to(zero.dtype) - zero
        if scale:
            dtype = f32 if f32 in (value.dtype, scale.dtype) else encoding.dtype
            value = value.to(dtype) * scale.to(dtype)
        return value.to(encoding.dtype)

    def _make_pair(self, like: Value, numbers: list[int]) -> Value:
        if len(set(numbers)) == 1:
            return like.b.constant(self.encoding.dtype, numbers[0])
        return like.b.constant_array(self.encoding.dtype, [*map(float, numbers)], (self.pair,))

    def _subtract(self, value: Value, numbers: list[int]) -> Value:
        return value - self._make_pair(value, numbers) if any(numbers) else value

    def _convert(self, words: Value, shifts: tuple[int, int]) -> tuple[Value, list[int]]:
        """Return each level plus a bias, and the biases of the two halves."""
        bits, is_signed = self.encoding.bits, self.encoding.is_signed
        if bits > self.fraction_bits:
            # The eighth bit is the exponent's lowest, so it alone makes 128 or 256.
            base = self._encode_power(self.fraction_bits)
            low = self._merge(words, 0x7F * HALVES, base * HALVES)
            high = self._merge(words, 0x80 * HALVES, (base if is_signed else base | 0x80) * HALVES)
            return low - high, [0 if is_signed else -128] * 2
        sign, mask, pattern, biases = is_signed << bits - 1, 0, 0, list[int]()
        for half, shift in enumerate(shifts):
            mask |= (1 << bits) - 1 << shift + 16 * half
            pattern |= (self._encode_power(self.fraction_bits - shift) | sign << shift) << 16 * half
            biases.append((1 << self.fraction_bits - shift) + sign)
        return self._merge(words, mask, pattern), biases

    def _encode_power(self, exponent: int) -> int:
        return exponent + self.encoding.dtype.finfo.maxexp - 1 << self.fraction_bits

    def _merge(self, words: Value, mask: int, pattern: int) -> Value:
        axes = sort_axes([*words.axes, self.pair])
        assert axes[-1] == self.pair
        return words.b.reinterpret(words & mask ^ pattern, self.encoding.dtype, axes)
