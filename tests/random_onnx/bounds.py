"""The numbers that rounding can make of a tensor: an interval for each element."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from random_onnx.peers import F32, F64, FLOATS


def rounded(wide, dtype):
    return np.asarray(wide).astype(dtype).astype(F64)


def computed(dtype):
    """The type of a float's arithmetic."""
    return F64 if dtype == F64 else F32


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def _extreme(arrays, greatest):
    """-0 is less than +0."""
    stack = np.stack(np.broadcast_arrays(*arrays))
    best = stack.max(0) if greatest else stack.min(0)
    zero = 0.0 if greatest else -0.0
    has_it = ((stack == 0) & (np.signbit(stack) != greatest)).any(0)
    return np.where(best == 0, np.where(has_it, zero, -zero), best)


@dataclass(frozen=True)
class Bounds:
    """Floats are held in f64, where [-0, +0] is a zero of either sign. Other types are exact."""

    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray
    """Where any number might be right."""

    @staticmethod
    def exactly(array, unknown=False):
        wide = array.astype(F64) if array.dtype in FLOATS else array
        return Bounds(array.dtype, wide, wide, np.broadcast_to(unknown, array.shape))

    @staticmethod
    def spanning(dtype, samples, unknown=False, error=0.0):
        """Hold each sample give or take `error`, whether it stays wide or is rounded."""
        if dtype not in FLOATS:
            differ = np.any([sample != samples[0] for sample in samples], 0)
            return Bounds.exactly(samples[0].astype(dtype), unknown | differ)
        samples = [sample.astype(F64) for sample in samples]
        low, high = _extreme(samples, False), _extreme(samples, True)
        is_finite, is_nan = np.isfinite(low) & np.isfinite(high), np.isnan(samples).all(0)
        unknown = (
            unknown | ~(is_finite | is_nan | (low == high)) | (is_finite & ~np.isfinite(error))
        )
        moves = is_finite & (error > 0)
        ends = [np.where(moves, low - error, low), np.where(moves, high + error, high)]
        ends += [rounded(end, computed(dtype)) for end in ends]
        ends += [rounded(end, dtype) for end in ends]
        low, high = _extreme(ends, False), _extreme(ends, True)
        return Bounds(dtype, low, high, np.broadcast_to(unknown, low.shape))

    @property
    def is_float(self):
        return self.dtype in FLOATS

    @property
    def is_open(self):
        """Where it has more than one number."""
        return self.low < self.high

    @property
    def middle(self):
        if not self.is_float:
            return self.low
        return np.where(
            self.is_open & np.isfinite(self.radius), self.low / 2 + self.high / 2, self.low
        )

    @property
    def radius(self):
        return np.where(self.is_open, self.high / 2 - self.low / 2, 0)

    @property
    def stored(self):
        """One tensor of its own type that lies within it."""
        return np.asarray(self.middle).astype(self.dtype)

    def round(self):
        if not self.is_float:
            return self
        low, high = rounded(self.low, self.dtype), rounded(self.high, self.dtype)
        return Bounds(self.dtype, low, high, self.unknown)

    def forget(self, where):
        return Bounds(self.dtype, self.low, self.high, self.unknown | where)

    def free_zeros(self, where=True):
        """Let its zeros have either sign."""
        if not self.is_float:
            return self
        low = np.where(where & (self.low == 0), -0.0, self.low)
        high = np.where(where & (self.high == 0), 0.0, self.high)
        return Bounds(self.dtype, low, high, self.unknown)

    def holds(self, array, slack=0.0):
        """Which elements of a result lie within it, or within `slack` of it."""
        if not self.is_float:
            return array == self.low
        x, bounds = array.astype(F64), self.round()
        inside = (x + slack >= bounds.low) & (x - slack <= bounds.high)
        wrong_sign = (x == 0) & np.where(
            np.signbit(x),
            (bounds.low == 0) & ~np.signbit(bounds.low),
            (bounds.high == 0) & np.signbit(bounds.high),
        )
        return (inside & ~wrong_sign) | (np.isnan(x) & np.isnan(bounds.low))
