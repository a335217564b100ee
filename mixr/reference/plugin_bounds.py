"""The ceiling on the error of a plug-in's op, which follows from the op's meaning alone.

An op's error is derived from its decomposition, step by step. By itself that would excuse a
decomposition that loses every digit, such as (x + 1e6) - 1e6 for x. So the error is also held to
what a stable computation of the meaning could have: the change that nudging the operands makes
(finite differences), and a few roundings at the size of the op's values.
"""

from collections.abc import Sequence

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.error_bounds import REACH, Estimate, measure_change
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dtypes import DType
from mixr.reference.compare import measure_size
from mixr.reference.evaluate import apply

WIDE_EPSILONS, NARROW_EPSILONS = 16, 2
"""A decomposition may lose this many. One of a narrow type computes in f32, and seldom rounds."""
RANDOM_NUDGES = 4


def limit_error(
    op: mx.TensorOp, operands: Sequence[Estimate], result: Array, error: Array
) -> Array:
    """Return the derived error of a plug-in's op, or the ceiling wherever that is less."""
    if not op.type.dtype.is_float:
        return error
    dtypes = [type.dtype for type in (op.type, *op.inputs) if type.dtype.is_float]
    share = max(map(_find_allowed_share, dtypes))
    floats = [x.value for x in operands if x.value.dtype.kind == "f"]
    usual = max(measure_size(x)[0] for x in (result, *floats))
    rounding = share * (np.abs(drop_non_finite(result)) + usual) + float(op.type.dtype.finfo.tiny)
    if (error <= rounding).all():
        return error
    # An integer that is uncertain is off by a whole step, which no nudge of a float stands for.
    if any(x.value.dtype.kind != "f" and x.errors.any() for x in operands):
        return error
    return np.minimum(error, rounding + _find_largest_change(op, operands, result, share))


def _find_allowed_share(dtype: DType) -> float:
    return dtype.epsilon * (NARROW_EPSILONS if dtype.is_narrow_float else WIDE_EPSILONS)


def _find_largest_change(
    op: mx.TensorOp, operands: Sequence[Estimate], result: Array, share: float
) -> Array:
    """Move each float to an end of its reach: all of them one way, and then at random."""
    random, largest = np.random.default_rng(0), np.zeros(result.shape)
    reaches = [REACH * x.errors + share * x.size for x in operands]
    for turn in range(1 + RANDOM_NUDGES):
        nudges = [x * random.choice([-1, 1], x.shape) if turn else x for x in reaches]
        for sign in -1, 1:
            moved = [
                x.value + sign * nudge if x.value.dtype.kind == "f" else x.value
                for x, nudge in zip(operands, nudges)
            ]
            largest = np.maximum(largest, measure_change(apply(op, moved), result))
    return largest
