"""The arithmetic of errors, in which ops say what they make of the errors in their operands.

An error is a standard deviation, and no right result is more than REACH of them away. Errors of
different elements are taken to be independent, so they add as squares. An error of 0 means that the
element is certain, and infinity that it may be anything.

A discontinuous op gives a certain element unless a step lies within its operand's reach. Where one
does, the element's error is a share of the jump, which stands for the chance that it is taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.values import Array, drop_non_finite, find_binade, find_spacing
from mixr.dtypes import DType, f64
from mixr.support.lazy_numpy import np

REACH = 6.0
NEAR = 1.5
LIKELY_JUMP, UNLIKELY_JUMP = 0.5, 0.25
"""The share of a jump that counts as error, if its step is within NEAR errors, or further."""
UNKNOWN = 1e70
"""In a sum this stands for an infinite error, so that a weight of 0 still cancels it."""
ONE_ROUNDING = 0.25
"""The error of one correct rounding, in epsilons."""


@dataclass(frozen=True)
class Estimate:
    """A wide value and each element's error. Without errors, all of it is exact."""

    value: Array
    error: Array | None = None

    def __getitem__(self, key: Any, /) -> Estimate:
        return Estimate(self.value[key], None if self.error is None else self.error[key])

    @property
    def errors(self) -> Array:
        return np.broadcast_to(0.0, self.value.shape) if self.error is None else self.error

    @property
    def real(self) -> Array:
        return self.value.astype(np.float64, copy=False)

    @property
    def size(self) -> Array:
        return np.abs(drop_non_finite(self.real))


class SummingOp(TensorOp):
    """An op whose every element is a weighted sum of its operand's, or a sum of products."""

    def sum_squares(self, *squares: Array) -> Array:
        """Return the sum of the squares of each element's terms, given those of the operands."""
        return self.evaluate(*squares)

    def sum_in_quadrature(self, *operands: Array) -> Array:
        """Return the root of the sum of the squares of each element's terms."""
        scales, squares = [], []
        for operand, type in zip(operands, self.inputs):
            wide, scale = np.asarray(operand, np.float64), 1.0
            if type.dtype is f64:  # Its squares could leave the range of float64.
                scale = float(np.abs(drop_non_finite(wide)).max(initial=0)) or 1.0
                wide = wide / scale
            scales.append(scale)
            squares.append(np.minimum(np.square(wide), UNKNOWN**2))
        return np.sqrt(self.sum_squares(*squares)) * math.prod(scales)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        parts = (
            [x.errors if j == i else x.size for j, x in enumerate(operands)]
            for i, uncertain in enumerate(operands)
            if uncertain.error is not None
        )
        return combine(*(self.sum_in_quadrature(*part) for part in parts))


def combine(*errors: Array | None) -> Array:
    """Add independent errors."""
    given = [error for error in errors if error is not None]
    if len(given) < 2:
        return given[0] if given else np.zeros(())
    try:
        with np.errstate(over="raise", under="raise"):
            return np.sqrt(reduce(np.add, map(np.square, given)))
    except FloatingPointError:
        # This is several times slower, but its squares cannot leave the range.
        return reduce(np.hypot, given)


def add_in_quadrature(add_up: Callable[..., Array], *terms: Array) -> Array:
    """Return the root of the sums that `add_up` makes of the squares of some terms."""
    scale = max(float(np.abs(drop_non_finite(x)).max(initial=0)) for x in terms) or 1.0
    return np.sqrt(add_up(*(np.square(x / scale) for x in terms))) * scale


def scale_error(x: Estimate, factor: Array) -> Array | None:
    return None if x.error is None else x.error * factor


def make_unknown(*errors: Array | None) -> Array:
    """Return an error that allows anything wherever one of these is not 0."""
    return np.where(combine(*errors) > 0, np.inf, 0.0)


def find_difference_error(a: Estimate, b: Estimate, related: bool) -> Array:
    """Return the error of a - b, which is 0 where `related` operands hold the same element."""
    error = combine(a.error, b.error)
    if not related:
        return error
    return np.where((a.value == b.value) & (a.errors == b.errors) & (error < np.inf), 0, error)


def find_quotient_error(a: Estimate, b: Estimate) -> Array:
    divisor = np.abs(b.real)
    error = combine(a.error, scale_error(b, a.size / divisor))
    least = divisor - REACH * b.errors
    return np.where(least > 0, error / least, make_unknown(b.errors))


def find_function_error(
    function: Callable[..., Array], operands: Sequence[Estimate], result: Array
) -> Array:
    """Move each operand to both ends of its reach, between which the function is monotonic."""
    errors = []
    for i, x in enumerate(operands):
        if x.error is None:
            continue
        changes = []
        for end in x.value - REACH * x.error, x.value + REACH * x.error:
            moved = function(*(end if j == i else y.value for j, y in enumerate(operands)))
            changes.append(measure_change(moved, result))
        errors.append(np.maximum(*changes) / REACH)
    return combine(*errors)


def measure_change(moved: Array, result: Array) -> Array:
    """Return how far each element moved. To become NaN, or to stop being it, is infinitely far."""
    change = np.abs(moved - result)
    if np.isfinite(change).all():
        return change
    same = (moved == result) | (np.isnan(moved) & np.isnan(result))
    return np.where(same, 0, np.where(np.isnan(change), np.inf, change))


def find_jump_share(distance: Array, error: Array) -> Array:
    """Return the share of a jump that counts as error, for a step at this distance."""
    far = np.where((distance <= REACH * error) & (error > 0), UNLIKELY_JUMP, 0.0)
    return np.where((distance < NEAR * error) | np.isinf(error), LIKELY_JUMP, far)


def add_jump(error: Array, distance: Array, jump: Array | float) -> Array:
    """Return the error after a step function whose nearest step is at this distance."""
    share = find_jump_share(distance, error)
    return np.where(share > 0, np.hypot(error, share * jump), 0.0)


def find_rounding_error(size: Array, dtype: DType) -> Array:
    """Return the error of one rounding to a type, for values of these magnitudes."""
    subnormal = np.where(size == 0, 0, find_subnormal_error(dtype))
    return ONE_ROUNDING * dtype.epsilon * size + subnormal


def find_subnormal_error(dtype: DType) -> float:
    """Return the error of rounding to a subnormal."""
    return max(ONE_ROUNDING * float(dtype.finfo.smallest_subnormal), 5e-324)


def find_narrowing_error(wide: Array, error: Array, dtype: DType, spacings: int = 1) -> Array:
    """Return the error of values that both sides round to a float type."""
    spacing, size = find_spacing(wide, dtype) * spacings, np.abs(wide)
    distance = np.abs(0.5 - np.abs(size / spacing - np.rint(size / spacing))) * spacing
    # Just below a power of two, the numbers are twice as close.
    distance = np.minimum(distance, size - find_binade(wide) + spacing / 4)
    narrowed = add_jump(error, distance, spacing)
    last = float(dtype.finfo.max)
    if (size + REACH * error).max(initial=0) <= last:
        return narrowed
    beyond = size - (last + float(find_spacing(np.array(last), dtype)) / 2)
    may_overflow = (np.abs(beyond) <= REACH * error) & (error > 0)
    return np.where(may_overflow, np.inf, np.where(beyond >= 0, 0, narrowed))
