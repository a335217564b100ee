"""Draw random numbers from a counter: each is a hash of a key and of its element's position.

The hash is SplitMix64's. It has no state, so every target and every call gives the same bits.
"""

import hashlib
import math
from collections.abc import Sequence

from mixr.dtypes import DTYPES, DType, f32, f64, i32, i64
from mixr.frontend.builder.tensors import Tensor, TensorBuilder

WORD = DTYPES["ui64"]
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIXING_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def _draw_words(builder: TensorBuilder, shape: Sequence[int], seed: float) -> Tensor:
    """Return 64 random bits for each element. Each draw, and each trip of it, has a key of its own."""
    builder.draws += 1
    digest = hashlib.blake2b(f"{seed!r} {builder.draws}".encode(), digest_size=8).digest()
    counter = builder.iota([math.prod(shape)], 0, i64).to(WORD)
    key = builder.constant(int.from_bytes(digest, "little"), WORD)
    for trip in builder.trips:
        key = _mix(key + trip.to(WORD) * GOLDEN_GAMMA)
    return _mix(counter * GOLDEN_GAMMA + key).reshape(*shape)


def _mix(z: Tensor) -> Tensor:
    for shift, factor in MIXING_STEPS:
        z = (z ^ z.op("shift_right", shift)) * factor
    return z ^ z.op("shift_right", 31)


def _to_fraction(words: Tensor, first_bit: int, bits: int) -> Tensor:
    """Return some bits of each word as a multiple of 2^-bits, which is below 1."""
    whole = words.op("shift_right", first_bit) & ((1 << bits) - 1)
    return (whole.to(i32).to(f32) if bits <= 24 else whole.to(i64).to(f64)) * 2.0**-bits


def draw_uniform(builder: TensorBuilder, shape: Sequence[int], dtype: DType, seed: float) -> Tensor:
    """Return numbers from 0 to below 1, in f32 at least. `dtype` holds each of them exactly."""
    bits = {"f64": 53, "f16": 11, "bf16": 8}.get(dtype.name, 24)
    return _to_fraction(_draw_words(builder, shape, seed), 64 - bits, bits)


def draw_normal(builder: TensorBuilder, shape: Sequence[int], dtype: DType, seed: float) -> Tensor:
    """Return standard normal numbers, in f32 at least, by the method of Box and Muller."""
    if dtype is f64:
        radial, angular = (draw_uniform(builder, shape, f64, seed) for _ in range(2))
    else:
        words = _draw_words(builder, shape, seed)
        radial, angular = _to_fraction(words, 40, 24), _to_fraction(words, 16, 24)
    return ((1 - radial).op("log") * -2).op("sqrt") * (angular * (2 * math.pi)).op("cos")


def draw_classes(logits: Tensor, samples: int, seed: float) -> Tensor:
    """Draw so many classes for each row of unnormalized log-probabilities."""
    rows, classes = logits.shape
    wide = logits.to(f64 if logits.dtype is f64 else f32)
    sums = (wide - wide.reduce("max", [1])).op("exp").op("prefix_scan_sum", axis=1)
    sums = sums.reshape(rows, 1, classes)
    drawn = draw_uniform(logits.builder, (rows, samples, 1), wide.dtype, seed)
    is_before = sums <= drawn * sums.take_run(2, classes - 1, 1)
    return is_before.to(i64).reduce("sum", [2], keep=False).op("min", classes - 1)
