"""Conversions between f32 and the narrow floats that a target lacks, by integer arithmetic."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from mixr.dtypes import DType, f32, i32, integer
from mixr.schedules.builder import Value


@dataclass(frozen=True)
class _Format:
    """Read off ml_dtypes. Codes are bit patterns."""

    fraction: int
    bias: int
    sign: int
    largest: int
    overflow: int
    nan: int
    has_infinity: bool
    has_nan: bool

    @staticmethod
    @cache
    def of(dtype: DType) -> "_Format":
        info = dtype.finfo
        with np.errstate(all="ignore"):
            values = np.array([float(info.max), math.inf, math.nan], np.float32).astype(dtype.numpy)
        largest, overflow, nan_code = values.view(f"uint{8 * dtype.bytes}").tolist()
        _, infinity, nan = values.astype(np.float32).tolist()
        sign = 1 << dtype.bits - 1 if dtype.limits[0] < 0 else 0
        return _Format(
            info.nmant,
            1 - info.minexp,
            sign,
            largest,
            overflow,
            nan_code,
            math.isinf(infinity),
            math.isnan(nan),
        )

    @property
    def nan_is_negative_zero(self) -> bool:
        return self.has_nan and self.nan == self.sign


def widen(x: Value) -> Value:
    form, b = _Format.of(x.dtype), x.b
    code = b.apply("arith.extui", x.bits_as(integer(8 * x.dtype.bytes)), dtype=i32)
    if not form.sign:  # An exponent alone.
        power = code.equals(0).choose(2.0**-127, (code << 23).bits_as(f32))
        return code.equals(form.nan).choose(math.nan, power)
    if x.dtype.bits - form.fraction == 9:  # The top bits of an f32.
        return (code << 23 - form.fraction).bits_as(f32)
    size = code & form.sign - 1
    value = (size << 23 - form.fraction).bits_as(f32) * 2.0 ** (127 - form.bias)
    value = (size > form.largest).choose(math.nan, value)
    if form.has_infinity:
        value = size.equals(form.overflow).choose(math.inf, value)
    value = (value.bits_as(i32) | (code & form.sign) << 32 - x.dtype.bits).bits_as(f32)
    return code.equals(form.nan).choose(math.nan, value) if form.nan_is_negative_zero else value


def narrow(x: Value, dtype: DType) -> Value:
    """Rounds to nearest even. What is too large becomes infinite, else NaN, else the largest."""
    form, b = _Format.of(dtype), x.b
    dropped, is_number = 23 - form.fraction, x.equals(x)
    size = x.bits_as(i32) & 0x7FFFFFFF
    if not form.sign:
        code = (size >= 3 << 21).choose((size + (1 << 22) >> 23).at_most(form.nan), 0)
        code = (x > 0).choose(code, form.nan)
        return code.to(integer(8)).bits_as(dtype)
    code = (size + (size >> dropped & 1) + (1 << dropped - 1) - 1) >> dropped
    if form.bias != 127:
        # Adding a large number rounds away the bits that a subnormal cannot hold.
        large = b.constant(f32, 2.0 ** (dropped + 1 - form.bias))
        subnormal = (size.bits_as(f32) + large).bits_as(i32) - large.bits_as(i32)
        normal = code - (127 - form.bias << form.fraction)
        code = (size.bits_as(f32) < 2.0 ** (1 - form.bias)).choose(subnormal, normal)
        code = (code > form.largest).choose(form.overflow, code)
    signed = code | x.bits_as(i32) >> 31 & form.sign
    code = code.equals(0).choose(code, signed) if form.nan_is_negative_zero else signed
    return is_number.choose(code, form.nan).to(integer(8 * dtype.bytes)).bits_as(dtype)


def round_to_odd(x: Value) -> Value:
    """An f64 as an f32 that a second, coarser rounding then rounds as it would the f64."""
    near = x.to(f32)
    back, b = near.to(x.dtype), x.b
    inexact = b.apply("arith.cmpf", back, x, flag="one")
    overshot = b.apply("math.absf", back) > b.apply("math.absf", x)
    return inexact.choose((near.bits_as(i32) - overshot.to(i32) | 1).bits_as(f32), near)
