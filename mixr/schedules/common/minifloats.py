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
    code = b.apply("arith.extui", x.bitcast(integer(8 * x.dtype.bytes)), dtype=i32)
    if not form.sign:  # An exponent alone.
        power = code.equals(0).select(2.0**-127, (code << 23).bitcast(f32))
        return code.equals(form.nan).select(math.nan, power)
    if x.dtype.bits - form.fraction == 9:  # The top bits of an f32.
        return (code << 23 - form.fraction).bitcast(f32)
    size = code & form.sign - 1
    value = (size << 23 - form.fraction).bitcast(f32) * 2.0 ** (127 - form.bias)
    value = (size > form.largest).select(math.nan, value)
    if form.has_infinity:
        value = size.equals(form.overflow).select(math.inf, value)
    value = (value.bitcast(i32) | (code & form.sign) << 32 - x.dtype.bits).bitcast(f32)
    return code.equals(form.nan).select(math.nan, value) if form.nan_is_negative_zero else value


def narrow(x: Value, dtype: DType) -> Value:
    """Rounds to nearest even. What is too large becomes infinite, else NaN, else the largest."""
    form, b = _Format.of(dtype), x.b
    dropped, is_number = 23 - form.fraction, x.equals(x)
    size = x.bitcast(i32) & 0x7FFFFFFF
    if not form.sign:
        code = (size >= 3 << 21).select((size + (1 << 22) >> 23).min(form.nan), 0)
        code = (x > 0).select(code, form.nan)
        return code.to(integer(8)).bitcast(dtype)
    code = (size + (size >> dropped & 1) + (1 << dropped - 1) - 1) >> dropped
    if form.bias != 127:
        # Adding a large number rounds away the bits that a subnormal cannot hold.
        large = b.constant(f32, 2.0 ** (dropped + 1 - form.bias))
        subnormal = (size.bitcast(f32) + large).bitcast(i32) - large.bitcast(i32)
        normal = code - (127 - form.bias << form.fraction)
        code = (size.bitcast(f32) < 2.0 ** (1 - form.bias)).select(subnormal, normal)
        code = (code > form.largest).select(form.overflow, code)
    signed = code | x.bitcast(i32) >> 31 & form.sign
    code = code.equals(0).select(code, signed) if form.nan_is_negative_zero else signed
    return is_number.select(code, form.nan).to(integer(8 * dtype.bytes)).bitcast(dtype)


def round_to_odd(x: Value) -> Value:
    """An f64 as an f32 that a second, coarser rounding then rounds as it would the f64."""
    near = x.to(f32)
    back, b = near.to(x.dtype), x.b
    inexact = b.apply("arith.cmpf", back, x, flag="one")
    overshot = b.apply("math.absf", back) > b.apply("math.absf", x)
    return inexact.select((near.bitcast(i32) - overshot.to(i32) | 1).bitcast(f32), near)
