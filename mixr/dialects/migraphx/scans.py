"""Ops that give running sums and products along an axis."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, traits_def

from mixr.dialects.interfaces import Accumulating, OwnKernel
from mixr.dialects.migraphx.base import TensorOp, normalize_axis
from mixr.dialects.migraphx.error_bounds import (
    ONE_ROUNDING,
    REACH,
    Estimate,
    add_in_quadrature,
    combine,
    find_rounding_error,
)
from mixr.dialects.migraphx.scalars import name_arithmetic
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import KeepsIntegers, KeepsSign, Linear
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dialects.syntax import get_attr
from mixr.support.lazy_numpy import np


class PrefixScanOp(TensorOp, OwnKernel, Accumulating):
    """Element j combines the operand's elements 0 to j along `axis`, grouped in any way.

    With `exclusive` it leaves out element j, and with `reverse` positions count from the end.
    """

    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)
    exclusive = opt_prop_def(IntegerAttr)
    reverse = opt_prop_def(IntegerAttr)
    traits = traits_def(KeepsIntegers(), KeepsSign())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    @property
    def is_exclusive(self) -> bool:
        return bool(get_attr(self, "exclusive"))

    @property
    def is_reversed(self) -> bool:
        return bool(get_attr(self, "reverse"))

    @property
    def num_terms(self) -> int:
        return self.inputs[0].shape[self.along]

    @property
    def combiner(self) -> str:
        """The lowering combines two elements with this `arith` op."""
        raise NotImplementedError

    def infer(self) -> Shaped:
        (x,) = self.inputs
        normalize_axis(self.axis, x)
        return Shaped.of(x.shape, x.dtype)

    def scan(self, function: "np.ufunc", x: Array, first: float | None = None) -> Array:
        """Accumulate in the op's direction. An exclusive scan begins with `first`, if given."""
        step = -1 if self.is_reversed else 1
        scanned = function.accumulate(np.moveaxis(x, self.along, 0)[::step], dtype=x.dtype)
        if self.is_exclusive and first is not None:
            scanned = np.concatenate([np.full_like(scanned[:1], first), scanned[:-1]])
        return np.moveaxis(scanned[::step], 0, self.along)

    def add_up(self, x: Array) -> Array:
        return self.scan(np.add, x, 0)

    def count_roundings(self, x: Array) -> Array:
        """Count the operations that make each element of the result."""
        return np.maximum(self.add_up(np.ones(x.shape)) - 1, 0)


@irdl_op_definition
class PrefixScanSumOp(PrefixScanOp):
    name = "migraphx.prefix_scan_sum"
    traits = traits_def(Linear())

    @property
    def combiner(self) -> str:
        return name_arithmetic("add", self.type.dtype)

    def evaluate(self, x: Array) -> Array:
        return self.add_up(x)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return add_in_quadrature(self.add_up, operands[0].errors)

    def find_own_error(self, operands: Sequence[Array], result: Array) -> Array:
        """In order, each addition rounds an earlier result. In a tree, it rounds a sum of a run."""
        (x,), roundings = operands, self.count_roundings(result)
        in_order = add_in_quadrature(lambda a: self.scan(np.add, a), drop_non_finite(result))
        in_a_tree = add_in_quadrature(self.add_up, drop_non_finite(x)) * np.sqrt(roundings / 2)
        rounded = np.where(roundings > 0, combine(in_order, in_a_tree), 0)
        return find_rounding_error(rounded, self.type.dtype.computed)


@irdl_op_definition
class PrefixScanProdOp(PrefixScanOp):
    name = "migraphx.prefix_scan_prod"

    @property
    def combiner(self) -> str:
        return name_arithmetic("mul", self.type.dtype)

    def evaluate(self, x: Array) -> Array:
        return self.scan(np.multiply, x, 1)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        """A factor that is within reach of 0 has no relative error, so the sizes bound it."""
        (x,) = operands
        shares = np.where(x.errors == 0, 0, x.errors / x.size)
        relative = np.abs(result) * np.expm1(REACH * add_in_quadrature(self.add_up, shares))
        return np.fmin(relative, self.evaluate(x.size + REACH * x.errors) - np.abs(result)) / REACH

    def find_own_error(self, operands: Sequence[Array], result: Array) -> Array:
        """The product of any run of factors may be formed, and may leave the type's range."""
        (x,), dtype = operands, self.type.dtype.computed
        sizes = np.abs(drop_non_finite(x))
        logarithms = self.add_up(np.log(np.where(sizes == 0, 1, sizes)))
        rises = logarithms - np.minimum(self.scan(np.minimum, logarithms), 0)
        steepest = self.scan(np.maximum, rises)
        share = ONE_ROUNDING * dtype.epsilon * np.sqrt(self.count_roundings(x))
        underflow = np.exp(steepest + math.log(dtype.finfo.tiny))
        error = share * np.abs(drop_non_finite(result)) + underflow
        return np.where(steepest < math.log(dtype.finfo.max), error, np.inf)
