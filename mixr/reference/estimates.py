"""Evaluate a graph together with each element's rounding error.

`Estimator` derives the errors in one pass, taking those of different elements to be independent.
That misses errors that add up in step, as those of equal values do. `probe` shows them, by running
the reference once with the roundings really made, and `widen_errors` takes in what several probes show.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Decomposable
from mixr.dialects.migraphx.error_bounds import (
    Estimate,
    combine,
    find_narrowing_error,
    find_rounding_error,
)
from mixr.dialects.migraphx.rounding import is_selection
from mixr.dialects.migraphx.values import Array, drop_non_finite, round_to_type
from mixr.dtypes import f64
from mixr.reference.arrays import sample
from mixr.reference.blocks import BlockIndexer, find_blocked_axis, map_blocks
from mixr.reference.evaluate import (
    Evaluation,
    Interpreter,
    Watcher,
    apply,
    apply_f32_overflow,
    keep_result,
    widen_arguments,
)
from mixr.reference.plugin_bounds import limit_error
from mixr.reference.rounding import Rounding, TargetNumerics, round_on_grid
from mixr.reference.structure import find_families, find_ops_before, list_ops

BEYOND_F32 = 1e45
"""An error above this comes from one that was infinite."""
MEDIAN_OF_NORMAL = 0.6745
"""The median magnitude of a standard normal number."""
EARNED = 1.25
"""Probes widen a line of elements if they show its errors to be this many times as large."""
EARNED_ALONE = 2.0
"""They widen a single element if they show its error to be this many times as large."""
MEASURED_MARGIN = 1.25
FEWEST_POOLED = 16
FEW_VALUES = 64


class Estimator(Evaluation[Estimate]):
    """An estimator computes each value with its errors. The function has no calls."""

    def __init__(self, function: FuncOp, rounding: Rounding, watch: Watcher = keep_result):
        super().__init__(function)
        self.rounding, self.watch = rounding, watch
        self.families = find_families(list_ops(function))

    def estimate(self, arguments: Sequence[Array], also: Sequence[SSAValue]) -> list[Estimate]:
        """Return the function's results, followed by the values in `also`."""
        return self.run([Estimate(x) for x in widen_arguments(self.function, arguments)], also)

    def compute(self, op: mx.TensorOp, operands: list[Estimate]) -> Estimate:
        values = [x.value for x in operands]
        wide = np.asarray(self.watch(op, values, np.asarray(apply(op, values))))
        shape = max((x.shape for x in (wide, *values[:1])), key=math.prod)
        if (axis := find_blocked_axis(op, shape)) is None:
            return self._finish(op, operands, wide)

        def finish_block(cut: BlockIndexer) -> Estimate:
            parts = [x[cut(x.value.shape)] for x in operands]
            return self._finish(op, parts, wide[cut(wide.shape)])

        return self.join(map_blocks(finish_block, shape, axis), axis)

    def _finish(self, op: mx.TensorOp, operands: list[Estimate], wide: Array) -> Estimate:
        """Round an op's wide result where it must be, and give it its errors."""
        values, error = [x.value for x in operands], self._find_error(op, operands, wide)
        if self.must_round(op):
            result = round_to_type(wide, op.type.dtype)
            if error is not None and not self.rounding.is_exact(op):
                error = find_narrowing_error(wide, error, op.type.dtype)
        else:
            result = apply_f32_overflow(op, wide)
            if error is not None and self.rounding.may_narrow(op):
                error = combine(error, self._find_narrowing_error(op, wide, error))
        if op in self.rounding.rescaled:
            error = combine(operands[0].error, self.rounding.find_rescaling_error(op, result))
        elif self.rounding.numerics.foreign or self.rounding.numerics.may_stay_wide:
            error = self._allow_staying_wide(op, values, wide, result, error)
        return Estimate(result, None if error is None else _settle(op, result, error))

    def join(self, parts: list[Estimate], axis: int) -> Estimate:
        value = np.concatenate([part.value for part in parts], axis)
        if all(part.error is None for part in parts):
            return Estimate(value)
        return Estimate(value, np.concatenate([part.errors for part in parts], axis))

    def _find_error(self, op: mx.TensorOp, operands: list[Estimate], wide: Array) -> Array | None:
        if isinstance(op, Decomposable):
            return _find_plugin_error(op, operands, wide, self.rounding.numerics)
        values = [x.value for x in operands]
        own, inherited = self.rounding.find_own_error(op, values, wide), None
        if any(x.error is not None for x in operands):
            inherited = op.propagate_error(operands, wide, self._are_related(op))
        if own is None and inherited is None:
            return None
        return op.add_step_error(values, wide, combine(inherited, own))

    def _find_narrowing_error(self, op: mx.TensorOp, wide: Array, error: Array) -> Array:
        dtype = op.type.dtype
        narrowing = find_rounding_error(np.abs(drop_non_finite(wide)), dtype)
        if error.all():
            return narrowing
        return np.where((error == 0) & (round_on_grid(wide, dtype, 1) == wide), 0, narrowing)

    def _allow_staying_wide(
        self,
        op: mx.TensorOp,
        operands: list[Array],
        wide: Array,
        result: Array,
        error: Array | None,
    ) -> Array | None:
        """Another runtime may leave out a rounding to 16 bits or to tf32 that the reference makes."""
        if isinstance(op, mx.ConvertOp) and op.inputs[0].dtype.is_float:
            wide = operands[0]
        elif not self.must_round(op) or is_selection(op):
            return error
        if not op.is_tf32 and (not op.type.dtype.is_narrow_float or op.type.dtype.bits < 16):
            return error
        return combine(error, np.abs(drop_non_finite(result - wide)))

    def _are_related(self, op: mx.TensorOp) -> bool:
        """Return whether the operands may hold the same elements, or a gather's are what ranked them."""
        families = [self.families.get(value, value) for value in op.operands]
        if isinstance(op, mx.GatherOp):
            ranking = mx.ComparisonOp | mx.TopKIndicesOp
            compared = (x for x in find_ops_before(op.indices) if isinstance(x, ranking))
            return any(self.families.get(x.operands[0]) is families[0] for x in compared)
        return len(families) == 2 and families[0] is families[1]


class _DecompositionEstimator(Estimator):
    """This estimator takes the rounding of a decomposition's constants for errors."""

    def __init__(self, function: FuncOp, rounding: Rounding, errors: Mapping[SSAValue, Array]):
        super().__init__(function, rounding)
        self.constant_errors = errors

    def compute(self, op: mx.TensorOp, operands: list[Estimate]) -> Estimate:
        if op.result in self.constant_errors:
            return Estimate(apply(op, []), self.constant_errors[op.result])
        return super().compute(op, operands)


def estimate_decomposition(
    op: Decomposable, operands: Sequence[Estimate], numerics: TargetNumerics
) -> Estimate:
    """Evaluate an op's decomposition, with errors that say how far it may be from exact arithmetic.

    The op's meaning rounds nowhere, and its kernels may round after any step. Each step is still
    as accurate as the target makes it. In f64, though, the meaning's own formula rounds as much, so
    the steps get the room of another compiler's.
    """
    decomposition = op.build_decomposition()
    function = decomposition.function
    values = [inner.result for inner in list_ops(function)]
    foreign = numerics.foreign or any(mx.shaped(x).dtype is f64 for x in function.args)
    numerics = replace(numerics, foreign=foreign, may_stay_wide=True, rounds_weights=True)
    rounding = Rounding(function, numerics, values)
    estimator = _DecompositionEstimator(function, rounding, decomposition.constant_errors)
    return estimator.run(operands)[0]


def _find_plugin_error(
    op: mx.TensorOp, operands: Sequence[Estimate], result: Array, numerics: TargetNumerics
) -> Array | None:
    """Return the error of a plug-in's op. Its decomposition gives only that, and never a value."""
    assert isinstance(op, Decomposable)
    error = estimate_decomposition(op, operands, numerics).error
    return None if error is None else limit_error(op, operands, result, error)


def _settle(op: mx.TensorOp, result: Array, error: Array) -> Array:
    """Make a NaN or an infinity certain, unless its error is unknown."""
    if not isinstance(op, mx.ViewOp) and error.size and result.size:
        limit = np.inf if op.type.dtype is f64 else BEYOND_F32
        if not error.max() < limit:
            error = np.where(error < limit, error, np.where(np.isnan(error), np.nan, np.inf))
        if result.dtype.kind == "f" and not (finite := np.isfinite(result)).all():
            error = np.where(finite | np.isinf(error), error, 0.0)
        if np.isnan(error.max()):
            error = np.where(np.isnan(error), np.inf, error)
    return np.broadcast_to(error, result.shape)


def probe(
    function: FuncOp,
    rounding: Rounding,
    arguments: Sequence[Array],
    also: Sequence[SSAValue],
    seed: int,
) -> list[Array]:
    """Evaluate a graph as one right kernel might: with noise in f32, and narrow values rounded.

    Each op's numbers are stretched by a random factor, so equal values still round alike.
    """
    random = np.random.default_rng(seed)

    def disturb(op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if isinstance(op, Decomposable):
            own = _find_plugin_error(op, list(map(Estimate, operands)), result, rounding.numerics)
        elif op in rounding.rescaled:
            own = rounding.find_rescaling_error(op, result)
        else:
            own = rounding.find_own_error(op, operands, result)
        if own is None or not op.type.dtype.is_float:
            return result
        stretch = random.uniform(1, 2) if seed else 1.0
        noise = own * random.standard_normal(result.shape, np.float32)
        if isinstance(op, mx.ContractionOp | mx.ReduceSumOp | mx.ReduceMeanOp):
            if (repeats := _count_repeats(op, operands)) > 1:
                is_exact = _sum_in_f32(op, operands, 1.0) == result
                noise = noise * np.where(is_exact, 1, math.sqrt(repeats))
            real = _sum_in_f32(op, operands, stretch) - result
            noise = np.where(np.abs(real) > 3 * own, real, noise)
        elif isinstance(op, mx.PrefixScanSumOp | mx.ScatterAddOp):
            real = _accumulate_in_another_type(op, operands, stretch) - result
            noise = np.where(np.abs(real) > 3 * own, real, noise)
        if isinstance(op, mx.ContractionOp):
            noise = noise - rounding.find_drift(op) / 2 * result
        moved = result + drop_non_finite(noise)
        if rounding.may_narrow(op) and not values.must_round(op):
            is_held = round_on_grid(moved, op.type.dtype, 1) == moved
            return np.where(is_held, moved, round_on_grid(moved, op.type.dtype, stretch))
        return moved

    values = Interpreter(function, disturb)
    return values.run(widen_arguments(function, arguments), also)


def _count_repeats(op: mx.TensorOp, operands: list[Array]) -> float:
    """Estimate how often a term recurs in its sum. Each time, it is rounded the same way."""
    counts = [len(np.unique(sample(x, ()))) for x in operands]
    if not 0 < min(counts) <= max(counts) <= FEW_VALUES:
        return 1.0
    return op.num_terms / math.prod(counts)


def _sum_in_f32(op: mx.TensorOp, operands: list[Array], stretch: float) -> Array:
    """Add the terms in f32, in order. Partial sums may be far larger than the terms and total."""
    if op.type.dtype is f64 or not op.inputs[0].dtype.is_float or not op.inputs[0].count:
        return apply(op, operands)
    first, *others = (np.asarray(x, np.float32) for x in (operands[0] * stretch, *operands[1:]))
    if not isinstance(op, mx.ReduceOp):
        return apply(op, [first, *others]).astype(np.float64) / stretch
    for axis in reversed(op.along):
        first = np.take(np.cumsum(first, axis), [-1], axis)
    count = operands[0].size // first.size if isinstance(op, mx.ReduceMeanOp) else 1
    return first.astype(np.float64) / (stretch * count)


def _accumulate_in_another_type(op: mx.TensorOp, operands: list[Array], stretch: float) -> Array:
    """Add the terms in order, in f32. In f64 it is the reference that drifts, so this goes wider."""
    dtype = np.float32
    if op.type.dtype is f64:
        dtype, stretch = np.longdouble, 1.0
    terms = [(x * stretch).astype(dtype) if x.dtype.kind == "f" else x for x in operands]
    return apply(op, terms) / stretch


def widen_errors(estimate: Estimate, probes: Sequence[Array]) -> Estimate:
    """Raise the errors that the probes show to be too small, and no others.

    A few probes say little of one element. So a row or a column, or the whole, also widens by a
    factor that most of its elements earn.
    """
    if estimate.error is None or not estimate.value.size:
        return estimate
    with np.errstate(all="ignore"):
        changes = np.stack([np.abs(drop_non_finite(x - estimate.real)) for x in probes])
        alone = np.sqrt(np.square(changes).mean(0))
        error = estimate.error * _find_pooled_factors(changes, estimate.error)
        return Estimate(estimate.value, np.where(alone > EARNED_ALONE * error, alone, error))


def tighten_errors(estimate: Estimate, probes: Sequence[Array]) -> Estimate:
    """Lower the errors to what the probes show of each element, its row and its column.

    Derived errors allow for every step that might be taken, so they compound through a deep graph
    of quantizers, far beyond what really happens.
    """
    with np.errstate(all="ignore"):
        changes = np.stack([np.where(x == estimate.real, 0, x - estimate.real) for x in probes])
        squares = np.square(np.where(np.isnan(changes), np.inf, changes)).mean(0)
        table = squares.reshape(-1, squares.shape[-1] if squares.ndim else 1)
        pooled = np.maximum.outer(table.mean(1), table.mean(0)).reshape(squares.shape)
        measured = MEASURED_MARGIN * np.sqrt(np.maximum(squares, pooled))
    return Estimate(estimate.value, np.minimum(estimate.errors, measured))


def _find_pooled_factors(changes: Array, errors: Array) -> Array:
    """Compare the probes' changes with the errors: over the whole, each row and each column."""
    ratios = np.where((errors > 0) & (errors < np.inf), changes / errors, np.nan)
    table = ratios.reshape(len(changes), -1, errors.shape[-1] if errors.ndim else 1)
    rows, columns = table.shape[1:]
    whole = _find_earned_factors(table.reshape(1, -1))
    by_row = _find_earned_factors(table.transpose(1, 0, 2).reshape(rows, -1))
    by_column = _find_earned_factors(table.reshape(-1, columns).T)
    return np.maximum(whole, np.maximum.outer(by_row, by_column)).reshape(errors.shape)


def _find_earned_factors(ratios: Array) -> Array:
    """Return the factor that the median of each row of ratios earns. A NaN does not count."""
    counts = (~np.isnan(ratios)).sum(1)
    typical = np.sort(ratios, 1)[np.arange(len(ratios)), counts // 2] / MEDIAN_OF_NORMAL
    return np.where((counts >= FEWEST_POOLED) & (typical > EARNED), typical, 1)
