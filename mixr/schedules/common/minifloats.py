"""This module converts between f32 and the narrow floats that a target lacks, such as fp8 and bf16.

It uses integer arithmetic on the bit patterns. To widen, the exponent and fraction are shifted into
an f32's place, and a multiplication by a power of two corrects the bias, also for subnormals.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from mixr.dtypes import DType, f32, i32, integer
from mixr.schedules.builder import Value

F32_FRACTION_BITS, F32_EXPONENT_BITS, F32_BIAS = 23, 8, 127


@dataclass(frozen=True)
class _FloatFormat:
    """This describes a narrow float's encoding. A code is a bit pattern, read as an integer."""

    fraction_bits: int
    bias: int
    sign_bit: int
    """This is 0 for E8M0, which is an exponent alone."""
    largest_code: int
    overflow_code: int
    """A value that is too large converts to this code."""
    nan_code: int
    has_infinity: bool
    has_nan: bool

    @property
    def nan_is_negative_zero(self) -> bool:
        """This holds for the FNUZ formats."""
        return self.has_nan and self.nan_code == self.sign_bit


@cache
def _describe_format(dtype: DType) -> _FloatFormat:
    """Read a format off ml_dtypes, by converting its largest value, an infinity and a NaN."""
    info = dtype.finfo
    with np.errstate(all="ignore"):
        values = np.array([float(info.max), math.inf, math.nan], np.float32).astype(dtype.numpy)
    largest_code, overflow_code, nan_code = values.view(f"uint{8 * dtype.bytes}").tolist()
    _, infinity, nan = values.astype(np.float32).tolist()
    is_signed = dtype.limits[0] < 0
    return _FloatFormat(
        fraction_bits=info.nmant,
        bias=1 - info.minexp,
        sign_bit=1 << (dtype.bits - 1) if is_signed else 0,
        largest_code=largest_code,
        overflow_code=overflow_code,
        nan_code=nan_code,
        has_infinity=math.isinf(infinity),
        has_nan=math.isnan(nan),
    )


def widen(x: Value) -> Value:
    """Convert a narrow float to f32, which is exact."""
    format, b = _describe_format(x.dtype), x.b
    shift = F32_FRACTION_BITS - format.fraction_bits
    code = b.apply("arith.extui", x.bitcast(integer(8 * x.dtype.bytes)), dtype=i32)
    if not format.sign_bit:
        power = code.equals(0).select(2.0**-F32_BIAS, (code << F32_FRACTION_BITS).bitcast(f32))
        return code.equals(format.nan_code).select(math.nan, power)
    if x.dtype.bits - format.fraction_bits - 1 == F32_EXPONENT_BITS:  # It is the top of an f32.
        return (code << shift).bitcast(f32)

    magnitude = code & (format.sign_bit - 1)
    value = (magnitude << shift).bitcast(f32) * 2.0 ** (F32_BIAS - format.bias)
    value = (magnitude > format.largest_code).select(math.nan, value)
    if format.has_infinity:
        value = magnitude.equals(format.overflow_code).select(math.inf, value)
    bits = value.bitcast(i32)
    sign = (code & format.sign_bit) << (32 - x.dtype.bits)
    value = (bits | sign).bitcast(f32)
    if format.nan_is_negative_zero:
        return code.equals(format.nan_code).select(math.nan, value)
    return value


def narrow(x: Value, dtype: DType) -> Value:
    """Round an f32 to a narrow float, to nearest even.

    What is too large becomes an infinity if the format has one, or else NaN, or else the largest value.
    """
    format, b = _describe_format(dtype), x.b
    is_number = x.equals(x)
    magnitude = x.bitcast(i32) & 0x7FFFFFFF
    if not format.sign_bit:
        is_above_smallest = magnitude >= 3 << (F32_FRACTION_BITS - 2)
        exponent = (magnitude + (1 << (F32_FRACTION_BITS - 1))) >> F32_FRACTION_BITS
        code = is_above_smallest.select(exponent.min(format.nan_code), 0)
        code = (x > 0).select(code, format.nan_code)
        return code.to(integer(8)).bitcast(dtype)

    dropped = F32_FRACTION_BITS - format.fraction_bits
    is_odd = (magnitude >> dropped) & 1
    code = (magnitude + is_odd + (1 << (dropped - 1)) - 1) >> dropped
    if format.bias != F32_BIAS:
        # Adding a large number rounds away the bits that a subnormal cannot hold.
        large = b.constant(f32, 2.0 ** (dropped + 1 - format.bias))
        subnormal = (magnitude.bitcast(f32) + large).bitcast(i32) - large.bitcast(i32)
        normal = code - ((F32_BIAS - format.bias) << format.fraction_bits)
        code = (magnitude.bitcast(f32) < 2.0 ** (1 - format.bias)).select(subnormal, normal)
        code = (code > format.largest_code).select(format.overflow_code, code)
    signed = code | ((x.bitcast(i32) >> 31) & format.sign_bit)
    if format.nan_is_negative_zero:
        signed = code.equals(0).select(code, signed)
    return is_number.select(signed, format.nan_code).to(integer(8 * dtype.bytes)).bitcast(dtype)


def round_to_odd(x: Value) -> Value:
    """Round an f64 to an f32 whose last bit is set if it is inexact.

    That avoids double rounding: a second, coarser rounding then gives what it would from the f64.
    """
    b, nearest = x.b, x.to(f32)
    widened = nearest.to(x.dtype)
    is_inexact = b.apply("arith.cmpf", widened, x, flag="one")
    rounded_up = b.apply("math.absf", widened) > b.apply("math.absf", x)
    truncated = nearest.bitcast(i32) - rounded_up.to(i32)
    return is_inexact.select((truncated | 1).bitcast(f32), nearest)
