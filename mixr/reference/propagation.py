"""What each op makes of the errors in its operands, element by element.

An error is a standard deviation, and no right result is more than REACH of them away. Errors of
different elements are taken to be independent, so they add as squares. An error of 0 means that the
element is certain, and infinity that it may be anything.

A discontinuous op gives a certain element unless a step lies within its operand's reach. Where one
does, the element's error is a share of the jump, which stands for the chance that it is taken.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import is_selection
from mixr.dtypes import DType, f32, f64
from mixr.reference.arrays import Array, drop_non_finite, find_binade, find_spacing
from mixr.reference.contractions import convolution, dot
from mixr.reference.elementwise import PLAIN
from mixr.reference.evaluate import apply
from mixr.reference.resize import resize_variance
from mixr.reference.structure import COMPARISONS, count_terms, kind_of

REACH = 6.0
NEAR = 1.5
LIKELY_JUMP, UNLIKELY_JUMP = 0.5, 0.25
"""The share of a jump that counts as error, if its step is within NEAR errors, or further."""
UNKNOWN = 1e70
"""In a sum this stands for an infinite error, so that a weight of 0 still cancels it."""
CONTESTED = 1 + 2.0**-20
"""It marks the error of a maximum that another element could win, so that it equals no element's."""
TF32_SPACINGS = 2**13
STEEP = 0.2
"""Beyond this error in a score, a softmax is no longer near enough to linear."""


@dataclass(frozen=True)
class Estimate:
    """A wide value and each element's error. Without errors, all of it is exact."""

    value: Array
    error: Array | None = None

    def __getitem__(self, key: Any, /) -> "Estimate":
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


def combine(*errors: Array | None) -> Array:
    """Add independent errors."""
    given = [error for error in errors if error is not None]
    if len(given) < 2:
        return given[0] if given else np.zeros(())
    try:
        with np.errstate(over="raise", under="raise"):
            return np.sqrt(reduce(np.add, map(np.square, given)))
    except (
        FloatingPointError
    ):  # It is several times slower, but its squares cannot leave the range.
        return reduce(np.hypot, given)


def scale_error(x: Estimate, factor: Array) -> Array | None:
    return None if x.error is None else x.error * factor


def sum_in_quadrature(op: mx.TensorOp, operands: Sequence[Array]) -> Array:
    """Return the root of the sum of the squares of the terms of each element of a linear op."""
    scales, squares = [], []
    for operand, type in zip(operands, op.inputs):
        wide, scale = np.asarray(operand, np.float64), 1.0
        if type.dtype is f64:  # Its squares could leave the range of float64.
            scale = float(np.abs(drop_non_finite(wide)).max(initial=0)) or 1.0
            wide = wide / scale
        scales.append(scale)
        squares.append(np.minimum(np.square(wide), UNKNOWN**2))
    if isinstance(op, mx.AnyConvolutionOp):
        total = convolution(op, *squares)
    elif isinstance(op, mx.AnyDotOp):
        total = dot(*squares)
    elif isinstance(op, mx.ResizeOp):
        total = resize_variance(op, squares[0])
    else:
        assert isinstance(op, mx.ReduceOp)
        total = squares[0].sum(op.along, keepdims=True)
        total = total / count_terms(op) ** 2 if isinstance(op, mx.ReduceMeanOp) else total
    return np.sqrt(total) * math.prod(scales)


def propagate(op: mx.TensorOp, operands: list[Estimate], result: Array, related: bool) -> Array:
    """Return the error that the result inherits, before the op rounds it.

    If the operands are `related`, they may hold the very same elements, whose errors cancel.
    """
    first = operands[0]
    match op:
        case mx.ViewOp() | mx.ConcatOp() | mx.PadOp():
            return apply(op, [x.errors for x in operands])
        case mx.GatherOp():
            return _through_gather(op, operands[0], operands[1], result, related)
        case mx.ContractionOp():
            parts = (
                [x.errors if j == i else x.size for j, x in enumerate(operands)]
                for i, uncertain in enumerate(operands)
                if uncertain.error is not None
            )
            return combine(*(sum_in_quadrature(op, part) for part in parts))
        case mx.ReduceMaxOp() | mx.ReduceMinOp():
            sign = 1 if isinstance(op, mx.ReduceMaxOp) else -1
            return _through_maximum(sign * first.real, first.errors, op.along)
        case mx.ReduceProdOp():
            shares = np.where(first.errors == 0, 0, first.errors / first.size)
            total = np.sqrt(np.square(shares).sum(op.along, keepdims=True))
            return np.abs(result) * np.expm1(REACH * total) / REACH
        case mx.SoftmaxOp():
            return _through_softmax(first, result, op.along)
        case mx.ReduceOp() | mx.ResizeOp():
            return sum_in_quadrature(op, [first.errors])
        case mx.ElementwiseOp():
            return _through_elementwise(op, operands, result, related)
    assert isinstance(op, mx.UnpackOp)
    return _make_unknown(np.repeat(first.errors, 2, op.along))


def _make_unknown(errors: Array) -> Array:
    return np.where(errors > 0, np.inf, 0.0)


def _through_elementwise(
    op: mx.ElementwiseOp, operands: list[Estimate], result: Array, related: bool
) -> Array:
    kind, (a, *others) = op.kind, operands
    b, is_float = others[0] if others else a, op.type.dtype.is_float
    is_doubled = len(operands) == 2 and op.operands[0] is op.operands[1]
    if kind in ("abs", "neg", "convert", "floor", "ceil", "nearbyint"):
        return a.errors
    if kind == "add":
        return 2 * a.errors if is_doubled else combine(a.error, b.error)
    if kind == "sub":
        return _find_gap_error(a, b, related)
    if kind == "mul":
        error = combine(scale_error(a, b.size), scale_error(b, a.size))
        if a.error is not None and b.error is not None:
            error = error * (math.sqrt(2) if is_doubled else 1) + 2 * a.error * b.error
        return error
    if kind in ("div", "quantizelinear") and (is_float or kind != "div"):
        return combine(_through_quotient(a, b), *(x.error for x in operands[2:]))
    if kind == "dequantizelinear":
        zero = operands[2] if len(operands) > 2 else Estimate(np.zeros(()))
        steps = np.abs(a.real - zero.real)
        return combine(combine(a.error, zero.error) * b.size, scale_error(b, steps))
    if kind in COMPARISONS:
        gap = np.where(a.value == b.value, 0, np.abs(a.real - b.real))
        return find_jump_share(gap, _find_gap_error(a, b, related))
    if kind == "where":
        return _through_where(a, others[0], others[1])
    if is_selection(op):
        return _through_limits(kind, operands)
    if kind == "isnan":
        return np.where(np.isinf(a.errors), LIKELY_JUMP, 0.0)
    if kind == "bitwise_and":
        return combine(*(x.errors * np.maximum(y.size, y.errors > 0) for x, y in ((a, b), (b, a))))
    if kind in ("bitwise_or", "bitwise_xor"):
        return combine(a.error, b.error)
    if kind == "div":
        error = _through_quotient(a, b)
        return np.where(error > 0, combine(error, np.array(LIKELY_JUMP)), 0.0)
    if not is_float or kind == "bit_cast":
        return _make_unknown(combine(*(x.error for x in operands)))
    if kind in ("sin", "cos"):
        slope = np.sqrt(np.maximum(1 - np.square(result), 0))
        return np.minimum(a.errors * (slope + REACH / 2 * a.errors), 1)
    if kind == "erf":
        nearest = np.maximum(np.abs(a.real) - REACH * a.errors, 0)
        return np.minimum(a.errors * 2 / math.sqrt(math.pi) * np.exp(-np.square(nearest)), 1)
    if kind == "recip":
        return _through_quotient(Estimate(np.ones(())), a)
    if kind == "fmod":
        whole = np.abs(np.trunc(a.real / b.real))
        error = combine(a.error, scale_error(b, drop_non_finite(whole)))
        distance = np.minimum(np.where(whole > 0, np.abs(result), np.inf), b.size - np.abs(result))
        return combine(error, b.size * find_jump_share(distance, error))
    return _through_function(PLAIN[kind], operands, result)


def _find_gap_error(a: Estimate, b: Estimate, related: bool) -> Array:
    error = combine(a.error, b.error)
    if not related:
        return error
    return np.where((a.value == b.value) & (a.errors == b.errors) & (error < np.inf), 0, error)


def find_jump_share(distance: Array, error: Array) -> Array:
    """Return the share of a jump that counts as error, for a step at this distance."""
    far = np.where((distance <= REACH * error) & (error > 0), UNLIKELY_JUMP, 0.0)
    return np.where((distance < NEAR * error) | np.isinf(error), LIKELY_JUMP, far)


def _through_quotient(a: Estimate, b: Estimate) -> Array:
    divisor = np.abs(b.real)
    error = combine(a.error, scale_error(b, a.size / divisor))
    least = divisor - REACH * b.errors
    return np.where(least > 0, error / least, _make_unknown(b.errors))


def _through_function(
    function: Callable[..., Array], operands: list[Estimate], result: Array
) -> Array:
    """Move each operand to both ends of its reach, between which the function is monotonic."""
    errors = []
    for i, x in enumerate(operands):
        if x.error is None:
            continue
        changes = []
        for end in x.value - REACH * x.error, x.value + REACH * x.error:
            moved = function(*(end if j == i else y.value for j, y in enumerate(operands)))
            change = np.abs(moved - result)
            if not np.isfinite(change).all():
                same = (moved == result) | (np.isnan(moved) & np.isnan(result))
                change = np.where(same, 0, np.where(np.isnan(change), np.inf, change))
            changes.append(change)
        errors.append(np.maximum(*changes) / REACH)
    return combine(*errors)


def _through_where(condition: Estimate, a: Estimate, b: Estimate) -> Array:
    error = np.where(condition.value != 0, a.errors, b.errors)
    if condition.error is None:
        return error
    gap = np.where(a.value == b.value, 0, np.abs(a.real - b.real))
    jump = np.where(np.isnan(gap), np.inf, gap) * np.minimum(condition.error, LIKELY_JUMP)
    return np.where(condition.error > 0, combine(np.maximum(a.errors, b.errors), jump), error)


def _through_limits(kind: str, operands: list[Estimate]) -> Array:
    """Return the error of a relu, a max, a min or a clip."""
    x = operands[0]
    if kind == "relu":
        return _through_larger(x, Estimate(np.zeros(())))
    if kind == "max":
        return _through_larger(x, operands[1])
    if kind == "clip":
        low = operands[1]
        x = Estimate(np.maximum(x.real, low.real), _through_larger(x, low))
    return _through_larger(*(Estimate(-y.real, y.error) for y in (x, operands[-1])))


def _through_larger(a: Estimate, b: Estimate) -> Array:
    """The winner passes on its own error, unless the loser reaches further."""
    lead = a.real - b.real
    own, rival = np.where(lead >= 0, a.errors, b.errors), np.where(lead >= 0, b.errors, a.errors)
    return np.fmax(own, rival - np.abs(lead) / REACH)


def _through_maximum(values: Array, errors: Array, axes: tuple[int, ...]) -> Array:
    def take_max(x: Array) -> Array:
        return x.max(axes, keepdims=True, initial=-np.inf)

    highs, top = values + REACH * errors, take_max(values)
    rivals = highs >= take_max(values - REACH * errors)
    own = errors.max(axes, keepdims=True, initial=0, where=values == top)
    error = np.fmax(own, np.where(np.isfinite(top), take_max(highs) - top, 0) / REACH)
    any_rival = errors.max(axes, keepdims=True, initial=0, where=rivals)
    is_contested = (rivals.sum(axes, keepdims=True) > 1) & (any_rival > 0)
    return np.where(is_contested, np.maximum(error, any_rival / REACH) * CONTESTED, own)


def _through_softmax(scores: Estimate, weights: Array, axes: tuple[int, ...]) -> Array:
    """A weight's logarithm moves by its own score's error, less the weighted mean of them all."""
    errors, weights = np.minimum(scores.errors, UNKNOWN), drop_non_finite(weights)
    is_unknown = errors == UNKNOWN
    shares = np.square(np.where(is_unknown, 1, weights) * errors)
    others = np.maximum(shares.sum(axes, keepdims=True) - shares, 0)
    relative = np.sqrt(np.square((1 - weights) * errors) + others)
    if errors.max(initial=0) <= STEEP:
        return weights * relative
    lowest = (scores.value - REACH * errors).max(axes, keepdims=True, initial=-np.inf)
    # A weight that is nothing in the reference can still grow, if its score reaches the others.
    highest = np.exp(np.minimum(scores.value + REACH * errors - lowest, 0))
    highest = np.where(is_unknown, 1, drop_non_finite(highest))
    growth = np.fmin(weights * np.expm1(REACH * relative), highest) / REACH
    steep = np.where(relative > STEEP, growth, 0)
    return np.minimum(np.maximum(weights * relative, steep), LIKELY_JUMP)


def _through_gather(
    op: mx.GatherOp, data: Estimate, indices: Estimate, result: Array, related: bool
) -> Array:
    """If the data is `related`, it is what was ranked to find the indices, so a rival is as near."""
    error = apply(op, [data.errors, indices.value])
    if indices.error is None or not data.value.size:
        return error
    after = data.value.ndim - op.along - 1
    is_uncertain = (indices.error > 0).reshape(indices.value.shape + (1,) * after)
    if related:
        shares = data.errors / np.maximum(data.size, np.abs(drop_non_finite(result)).min(initial=1))
        jump = np.abs(result) * drop_non_finite(shares).max(initial=0)
    else:
        finite = drop_non_finite(data.real)
        jump = LIKELY_JUMP * (finite.max() - finite.min())
    return np.where(is_uncertain, combine(error, jump), error)


def find_step_error(op: mx.TensorOp, operands: list[Array], wide: Array, error: Array) -> Array:
    """Return the error after an op's own steps, if it has any. `wide` is its result."""
    dtype, kind = op.type.dtype, kind_of(op)
    if isinstance(op, mx.QuantizeLinearOp):
        x, scale, *bias = (operand.astype(np.float64) for operand in operands)
        steps = x / scale
        shifted, (low, high) = steps + (bias[0] if bias else 0), dtype.limits
        error = np.where(np.maximum(low - shifted, shifted - high) > REACH * error, 0, error)
        if dtype.is_float:
            return find_narrowing_error(np.clip(shifted, low, high), error, dtype)
        return _add_jump(error, 0.5 - np.abs(steps - np.rint(steps)), 1)
    if isinstance(op, mx.ConvertOp):
        source, x = op.inputs[0].dtype, operands[0].astype(np.float64, copy=False)
        if op["precision"]:
            return find_narrowing_error(x, error, f32, TF32_SPACINGS)
        if dtype.is_float:
            narrows = not source.is_float or (dtype is not source and dtype.bits <= source.bits)
            return find_narrowing_error(x, error, dtype) if narrows or dtype.bits < 32 else error
        if not source.is_float:
            return error
        return _add_jump(error, np.abs(np.abs(x) - np.maximum(np.rint(np.abs(x)), 1)), 1)
    if kind in ("floor", "ceil", "nearbyint") and dtype.is_float:
        distance = np.abs(operands[0] - np.rint(operands[0]))
        return _add_jump(error, 0.5 - distance if kind == "nearbyint" else distance, 1)
    if isinstance(op, mx.ResizeOp) and not dtype.is_float and not is_selection(op):
        return combine(error, np.full(wide.shape, UNLIKELY_JUMP))
    return error


def find_narrowing_error(wide: Array, error: Array, dtype: DType, spacings: int = 1) -> Array:
    """Return the error of values that both sides round to a float type."""
    spacing, size = find_spacing(wide, dtype) * spacings, np.abs(wide)
    distance = np.abs(0.5 - np.abs(size / spacing - np.rint(size / spacing))) * spacing
    # Just below a power of two, the numbers are twice as close.
    distance = np.minimum(distance, size - find_binade(wide) + spacing / 4)
    narrowed = _add_jump(error, distance, spacing)
    last = float(dtype.finfo.max)
    if (size + REACH * error).max(initial=0) <= last:
        return narrowed
    beyond = size - (last + float(find_spacing(np.array(last), dtype)) / 2)
    may_overflow = (np.abs(beyond) <= REACH * error) & (error > 0)
    return np.where(may_overflow, np.inf, np.where(beyond >= 0, 0, narrowed))


def _add_jump(error: Array, distance: Array, jump: Array | float) -> Array:
    share = find_jump_share(distance, error)
    return np.where(share > 0, np.hypot(error, share * jump), 0.0)
