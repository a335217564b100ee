"""Find where a right kernel rounds, and by how much: the error that each op adds of its own.

An error here is a standard deviation, for each element. Each op's traits say how it rounds, and
this file adds what depends on the target. `estimates` carries the errors through a graph.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Accumulating
from mixr.dialects.migraphx.error_bounds import (
    ONE_ROUNDING,
    SummingOp,
    combine,
    find_rounding_error,
    find_subnormal_error,
)
from mixr.dialects.migraphx.rounding import find_decisive_values, find_rounded_values, is_selection
from mixr.dialects.migraphx.traits import Approximated, CorrectlyRounded, Exact
from mixr.dialects.migraphx.values import Array, drop_non_finite, find_spacing, to_tf32
from mixr.dialects.syntax import location_of
from mixr.dtypes import DType, f16, f32, f64
from mixr.reference.f8_sums import find_cutting_error, multiplies_f8
from mixr.reference.monitor import depends_on_subnormals
from mixr.reference.structure import (
    find_ops_before,
    is_softmax,
    list_ops,
    list_plugin_ops,
    list_users_through_views,
)

EXACTLY = "it must be exact"

# These are in epsilons of the type that is computed in.
FUNCTION = 0.6
FOREIGN_FUNCTION = 3.0
RESIZE = 1.0
WINOGRAD = 8.0
DRIFT_SHARE = 0.3
"""A sum that is cut loses about this share of the most that it could."""
TF32_EPSILON = 2.0**-10
WINOGRAD_TILE = 4
WINOGRAD_PROFILE = 1.3, 0.7, 0.7, 1.2
"""Each row or column of a tile has this share of its RMS error, so the corners have the most."""
WINOGRAD_COHERENCE = 0.7
"""Equal taps add up in step in the transform, which adds this share to the square of that error."""


@dataclass(frozen=True)
class TargetNumerics:
    """This says how a target or another compiler rounds. A `foreign` one may at every op, or never."""

    name: str
    drift: float = 0.0
    """Epsilons of f32 that each term of a narrow product adds, where sums are cut and not rounded."""
    winograd: bool = False
    flushes: bool = False
    """Whether matrix instructions take f16 subnormals for 0."""
    cuts_f8: bool = False
    """Whether matrix instructions keep only 14 bits of each stretch of a sum of f8."""
    foreign: bool = False
    may_stay_wide: bool = False
    """Whether a rounding to 16 bits may be left out, as a `foreign` compiler always may."""
    rounds_weights: bool = True
    """Whether a kernel with two products narrows what the first gives to the second."""


class Rounding:
    """The rounding of one function. `stored` has the values that pass between its kernels."""

    def __init__(
        self, function: FuncOp, numerics: TargetNumerics, stored: Collection[SSAValue] = ()
    ):
        self.numerics, ops = numerics, list_ops(function)
        factors = [x for op in ops if isinstance(op, mx.ContractionOp) for x in op.operands]
        if not numerics.rounds_weights:
            wide = _find_made_from_products(ops, stored)
            factors = [x for x in factors if x not in wide]
        held = [*stored, *factors]
        if plugin_ops := list_plugin_ops(function):
            # Only their decompositions show which of these are rounded, so each of them may be.
            held += [value for op in plugin_ops for value in (*op.operands, op.result)]
            held += find_decisive_values(ops, enters_plugins=True)
        self.narrowed = find_rounded_values(ops, held)
        """The narrow floats that mixr rounds, though no use could tell if it did not."""
        self.rescaled = _find_rescaled_converts(ops, stored)
        self.widened = _find_widened_ops(ops) if numerics.foreign else {}

    def is_exact(self, op: mx.TensorOp) -> bool:
        if isinstance(op, mx.ResizeOp):
            return is_selection(op)
        return not op.type.dtype.is_float or op.has_trait(Exact)

    def may_narrow(self, op: mx.TensorOp) -> bool:
        """Return whether the op's result may be rounded to its type, where the reference keeps it wide."""
        if not op.type.dtype.is_narrow_float or self.is_exact(op):
            return False
        if self.numerics.foreign and op.type.dtype.bits == 16:
            return True
        return op.result in self.narrowed

    def find_rescaling_error(self, op: mx.TensorOp, result: Array) -> Array:
        """Return how far a convert's result is from what another scale would have rounded to."""
        size, dtype = np.abs(drop_non_finite(result)), op.type.dtype
        if op.is_tf32:
            return math.sqrt(2) * ONE_ROUNDING * TF32_EPSILON * size
        return math.sqrt(2) * find_rounding_error(size, dtype)

    def find_own_error(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array | None:
        """Return the error of the op's arithmetic, before any rounding to a narrow type."""
        if self.is_exact(op):
            return None
        error, dtype = self._find_computing_error(op, operands, result), self.widened.get(op)
        if self.numerics.foreign and _find_approximation(op).may_be_spelled_out:
            size = 2 * np.maximum(np.abs(drop_non_finite(result)), 1)
            return combine(error, find_rounding_error(size, dtype or op.type.dtype))
        if dtype:
            share = (
                1
                if op.has_trait(CorrectlyRounded) or dtype.bits < 32
                else FOREIGN_FUNCTION / ONE_ROUNDING
            )
            return combine(
                error, find_rounding_error(share * np.abs(drop_non_finite(result)), dtype)
            )
        return error

    def _find_computing_error(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        computed = op.type.dtype.computed if op.type.dtype.is_float else f32
        size, tiny = np.abs(drop_non_finite(result)), float(computed.finfo.tiny)
        if isinstance(op, mx.ContractionOp | mx.ReduceSumOp | mx.ReduceMeanOp):
            return self._find_summing_error(op, operands, size)
        if isinstance(op, Accumulating):  # In f64 the reference has as much error as the kernel.
            return op.find_own_error(operands, result) * (1.5 if computed is f64 else 1)
        if isinstance(op, mx.ResizeOp):
            return self._find_resize_error(op, operands[0], size) * computed.epsilon
        if isinstance(op, mx.SoftmaxOp):
            return self._find_softmax_error(op, operands[0], size) + tiny
        if isinstance(op, mx.ReduceProdOp):
            share = ONE_ROUNDING * computed.epsilon * math.sqrt(op.num_terms)
            return share * size + tiny
        if op.has_trait(CorrectlyRounded):
            return self._find_arithmetic_error(op, result, size)
        if self.numerics.foreign and _find_approximation(op).is_bounded:
            size = np.maximum(size, 1)
        floor = (
            tiny
            if self.numerics.foreign or op.type.dtype.is_narrow_float
            else tiny * computed.epsilon
        )
        return np.where(result == 0, 0, floor) + self._find_function_share(op) * size

    def _find_arithmetic_error(self, op: mx.TensorOp, result: Array, size: Array) -> Array:
        dtype = op.type.dtype
        error = find_rounding_error(size, dtype.computed)
        divides = op.has_trait(CorrectlyRounded(may_use_reciprocal=True))
        if divides and (dtype.is_narrow_float or self.numerics.foreign):
            return np.where(size == 0, 0, 4 * error)  # It may go by a reciprocal.
        # What f32 holds exactly, such as half of an input, was not rounded.
        return np.where(result.astype(np.float32) == result, 0, error)

    def _find_function_share(self, op: mx.TensorOp) -> float:
        dtype, approximation = op.type.dtype, _find_approximation(op)
        if dtype.is_narrow_float:
            return approximation.narrow_error
        if dtype is f64 and approximation.f64_epsilons:
            return approximation.f64_epsilons * dtype.epsilon
        # In f64 the reference has as much error as the kernel.
        epsilons = FOREIGN_FUNCTION if self.numerics.foreign else FUNCTION
        return epsilons * dtype.epsilon * (2 if dtype is f64 else 1)

    def _find_summing_error(self, op: SummingOp, operands: list[Array], size: Array) -> Array:
        """Each addition rounds a partial sum, which wanders by the terms on its way to the total."""
        terms, dtype = op.num_terms, op.type.dtype.computed
        if not terms or not op.inputs[0].dtype.is_float:
            return find_rounding_error(size, dtype)
        wander = op.sum_in_quadrature(*map(drop_non_finite, operands))
        partial = combine(size * math.sqrt(1 / 3), wander * math.sqrt(1 / 2))
        share = ONE_ROUNDING * math.sqrt(terms + 2) * dtype.epsilon * (1.5 if dtype is f64 else 1)
        error = share * partial + np.where(
            partial == 0, 0, math.sqrt(terms) * find_subnormal_error(dtype)
        )
        if isinstance(op, mx.ContractionOp):
            if cut := self.find_drift(op):
                error = combine(error, cut * combine(size, wander))
            if self.numerics.cuts_f8 and multiplies_f8(op):
                error = combine(error, find_cutting_error(op, *map(drop_non_finite, operands)))
            if self.numerics.flushes and op.inputs[0].dtype is f16:
                flushed = _find_flushed_terms(op, operands)
                if any(map(depends_on_subnormals, operands[:2])):
                    # Such data loses more than rounding would, and must fail.
                    flushed = np.minimum(flushed, ONE_ROUNDING * f16.epsilon * wander)
                error = combine(error, flushed)
            # A chip may cut f32 operands to tf32, unless they have been rounded to it already.
            is_cut = op.is_tf32 and any((to_tf32(x) != x).any() for x in operands)
            if is_cut or (op.is_tf32 and self.numerics.foreign):
                error = combine(error, TF32_EPSILON / 2 * combine(size, wander))
        is_three_by_three = isinstance(op, mx.AnyConvolutionOp) and op.inputs[1].shape[2:] == (3, 3)
        if self.numerics.winograd and is_three_by_three:
            error = combine(error, WINOGRAD * dtype.epsilon * _spread_over_tiles(wander))
            error = error * _weigh_tile_edges(drop_non_finite(operands[1]), error.shape[-2:])
        return error

    def find_drift(self, op: mx.ContractionOp) -> float:
        """Return the share of a sum that matrix instructions lose by cutting it at each step."""
        if op.inputs[0].dtype.bits >= 32 and not op.is_tf32:
            return 0.0
        return DRIFT_SHARE * self.numerics.drift * op.num_terms * f32.epsilon

    def _find_softmax_error(self, op: mx.SoftmaxOp, scores: Array, weights: Array) -> Array:
        """A score less the maximum is rounded, and exp makes that error a relative one."""
        dtype = op.type.dtype
        depth = scores.max(op.along, keepdims=True, initial=-np.inf) - scores
        steady = math.hypot(
            self._find_function_share(op),
            ONE_ROUNDING * dtype.computed.epsilon * math.sqrt(op.num_terms / 2 + 2),
        )
        return weights * (steady + 0.4 * dtype.computed.epsilon * drop_non_finite(depth))

    def _find_resize_error(self, op: mx.ResizeOp, source: Array, size: Array) -> Array:
        """Return it in epsilons. Weights are rounded, and others also find positions in f32."""
        source = np.abs(drop_non_finite(source.astype(np.float64)))
        error = RESIZE * combine(size, op.sum_in_quadrature(source))
        if self.numerics.foreign:
            longest = max(op.inputs[0].shape, default=1)
            error = error + ONE_ROUNDING * (longest + 8) * source.max(initial=0)
        return error

    def describe(self, value: SSAValue) -> str:
        """Say what a result's bounds follow from."""
        ops = find_ops_before(value)
        floats = {op.type.dtype.name for op in ops if op.type.dtype.is_float}
        parts = [" and ".join(sorted(floats))] if floats else []
        terms = max((op.num_terms for op in ops if not self.is_exact(op)), default=1)
        if terms > 1:
            parts.append(f"sums of up to {terms} terms")
        return ", ".join([*parts, f"the numerics of {self.numerics.name}"])


def _find_approximation(op: mx.TensorOp) -> Approximated:
    return op.get_trait(Approximated) or Approximated()


def _find_widened_ops(ops: list[mx.TensorOp]) -> dict[mx.TensorOp, DType]:
    """Find the ops that the importer widened inside one node, with the type that the node has."""
    types: dict[str, DType] = {}
    for op in ops:
        source = op.inputs[0].dtype if isinstance(op, mx.ConvertOp) else op.type.dtype
        if (
            source.is_float
            and 16 <= source.bits < op.type.dtype.bits
            and (place := location_of(op))
        ):
            types.setdefault(place, source)
    found = ((op, types.get(location_of(op) or "")) for op in ops if op.type.dtype.is_float)
    return {op: dtype for op, dtype in found if dtype and dtype.bits < op.type.dtype.bits}


def _find_made_from_products(ops: list[mx.TensorOp], stored: Collection[SSAValue]) -> set[SSAValue]:
    """Find the values that come from a product with no store between, and so in the same kernel."""
    found, kept = set[SSAValue](), set(stored)
    for op in ops:
        is_made = isinstance(op, mx.ContractionOp) or not found.isdisjoint(op.operands)
        if is_made and op.result not in kept:
            found.add(op.result)
    return found


def _find_rescaled_converts(
    ops: list[mx.TensorOp], stored: Collection[SSAValue]
) -> set[mx.TensorOp]:
    """Find the converts that an attention kernel may make before it scales, and not after.

    It rounds its weights before it divides by their sum, and its operands without a constant scale.
    Between two products in one kernel, it may not round at all.
    """
    scaled, held, found = set[SSAValue](), set[SSAValue](), set[mx.TensorOp]()
    for op in ops:
        carries = isinstance(op, mx.ViewOp | mx.ElementwiseOp | mx.ReduceSumOp)
        is_scaling = isinstance(op, mx.MulOp | mx.DivOp) and any(map(_is_splat, op.operands))
        if is_softmax(op) or (carries and not scaled.isdisjoint(op.operands)):
            scaled.add(op.result)
        follows_product = isinstance(op, mx.DotOp) or (carries and not held.isdisjoint(op.operands))
        if follows_product and op.result not in stored:
            held.add(op.result)
        if isinstance(op, mx.ConvertOp) and (op.input in scaled or op.result in held):
            found.add(op)
        if is_scaling:
            found.update(
                x for x in list_users_through_views(op.result) if isinstance(x, mx.ConvertOp)
            )
    factors = {x for op in ops if isinstance(op, mx.DotOp) for x in op.operands}
    for op in reversed(ops):
        if op.result in factors and (is_selection(op) or isinstance(op, mx.ConvertOp)):
            factors.update(op.operands)
    narrowing = (op for op in found if op.is_tf32 or op.type.dtype.is_narrow_float)
    return {op for op in narrowing if op.result in factors and op.type.dtype.bits >= 16}


def _is_splat(value: SSAValue) -> bool:
    while isinstance(value.owner, mx.ViewOp):
        value = value.owner.input
    return isinstance(value.owner, mx.LiteralOp) and value.owner.distinct.size == 1


def round_on_grid(values: Array, dtype: DType, stretch: float) -> Array:
    """Round as a type would if its numbers were `stretch` times as large, and had no end."""
    spacing = find_spacing(values / stretch, dtype) * stretch
    return np.where(np.isfinite(values), np.rint(values / spacing) * spacing, values)


def _find_flushed_terms(op: mx.ContractionOp, operands: list[Array]) -> Array:
    a, b = (drop_non_finite(x) for x in operands)
    small_a, small_b = (np.where(np.abs(x) < f16.finfo.tiny, x, 0) for x in (a, b))
    return combine(op.sum_in_quadrature(small_a, b), op.sum_in_quadrature(a, small_b))


def _weigh_tile_edges(filters: Array, sides: Sequence[int]) -> Array:
    """Return how many times the usual error each pixel has, by its place in a Winograd tile."""
    rows, columns = (np.resize(WINOGRAD_PROFILE, n) for n in sides)
    taps = np.asarray(filters, np.float64) / (np.abs(filters).max(initial=0) or 1)
    coherent, total = (taps.mean((2, 3)) ** 2).sum(1), (taps**2).mean((2, 3)).sum(1)
    share = np.max(coherent / np.where(total > 0, total, 1), initial=0)
    return np.maximum(1, np.outer(rows, columns)) * math.sqrt(1 + WINOGRAD_COHERENCE * share)


def _spread_over_tiles(sizes: Array) -> Array:
    """Give each pixel the largest size in any Winograd tile that could hold it."""
    for axis in -2, -1:
        positions, source = np.arange(sizes.shape[axis]), sizes
        for shift in range(1 - WINOGRAD_TILE, WINOGRAD_TILE):
            sizes = np.maximum(sizes, np.take(source, positions + shift, axis, mode="clip"))
    return sizes
