"""The elementary functions: roots, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Sequence

from xdsl.irdl import irdl_op_definition, traits_def

from mixr.algebra.scalar import Scalar, apply, cast, constant
from mixr.dialects.migraphx.elementwise import UnaryOp
from mixr.dialects.migraphx.error_bounds import REACH, Estimate
from mixr.dialects.migraphx.scalars import choose_fastmath, compare_floats, convert, select, wrap
from mixr.dialects.migraphx.traits import (
    Approximated,
    CorrectlyRounded,
    DomainEdge,
    FloatsOnly,
    KeepsIntegers,
    OftenExact,
)
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import f64
from mixr.support.lazy_numpy import np


class FunctionOp(UnaryOp):
    """A real function. An integer goes through it as f64, and is truncated."""

    def evaluate(self, x: Array) -> Array:
        return self.evaluate_float(x.astype(np.float64, copy=False))

    def evaluate_float(self, x: Array) -> Array:
        raise NotImplementedError

    def lower_scalar(self, x: Scalar) -> Scalar:
        if self.dtype.is_float:
            return self.lower_float(x, choose_fastmath(self.dtype))
        real = self.lower_float(cast(x, f64, self.dtype.is_unsigned), "")
        return wrap(convert(real, f64, self.dtype), self.dtype)

    def lower_float(self, x: Scalar, fastmath: str) -> Scalar:
        """Return the function of a float. By default it is the `math` op of the same name."""
        return apply(f"math.{self.kind}", x, flag=fastmath)


class QuickFunctionOp(FunctionOp):
    """A function with a quicker form for narrow results, which a use may be able to tell."""

    def lower_exactly(self, x: Scalar) -> Scalar:
        return self.lower_float(x, "") if self.dtype.is_float else self.lower_scalar(x)


@irdl_op_definition
class SqrtOp(FunctionOp):
    name = "migraphx.sqrt"
    traits = traits_def(
        CorrectlyRounded(may_use_reciprocal=True), OftenExact(), DomainEdge(), KeepsIntegers()
    )

    def evaluate_float(self, x: Array) -> Array:
        return np.sqrt(x)


@irdl_op_definition
class RsqrtOp(FunctionOp):
    name = "migraphx.rsqrt"
    traits = traits_def(DomainEdge())

    def evaluate_float(self, x: Array) -> Array:
        return 1 / np.sqrt(x)


@irdl_op_definition
class ExpOp(QuickFunctionOp):
    name = "migraphx.exp"

    def evaluate_float(self, x: Array) -> Array:
        return np.exp(x)


@irdl_op_definition
class Expm1Op(FunctionOp):
    name = "migraphx.expm1"
    traits = traits_def(FloatsOnly(), Approximated(may_be_spelled_out=True))

    def evaluate_float(self, x: Array) -> Array:
        return np.expm1(x)

    def lower_float(self, x: Scalar, fastmath: str) -> Scalar:
        """Near 0 it is 2t / (1 - t), with t = tanh(x / 2)."""
        one, size = constant(x.type, 1), apply("math.absf", x)
        t = apply("math.tanh", apply("arith.mulf", x, constant(x.type, 0.5)))
        small = apply("arith.divf", apply("arith.addf", t, t), apply("arith.subf", one, t))
        small = select(compare_floats("olt", size, 2.0**-60), x, small)
        large = apply("arith.subf", apply("math.exp", x), one)
        return select(compare_floats("olt", size, 0.7), small, large)


@irdl_op_definition
class LogOp(FunctionOp):
    name = "migraphx.log"
    traits = traits_def(DomainEdge())

    def evaluate_float(self, x: Array) -> Array:
        return np.log(x)


@irdl_op_definition
class Log1pOp(FunctionOp):
    name = "migraphx.log1p"
    traits = traits_def(FloatsOnly(), Approximated(may_be_spelled_out=True), DomainEdge())

    def evaluate_float(self, x: Array) -> Array:
        return np.log1p(x)

    def lower_float(self, x: Scalar, fastmath: str) -> Scalar:
        """It is log(u) * x / (u - 1) with u = 1 + x: the quotient undoes the rounding of u."""
        one = constant(x.type, 1)
        u = apply("arith.addf", one, x)
        correction = apply("arith.divf", x, apply("arith.subf", u, one))
        is_x = apply("arith.ori", compare_floats("oeq", u, 1), compare_floats("oeq", x, math.inf))
        return select(is_x, x, apply("arith.mulf", apply("math.log", u), correction))


@irdl_op_definition
class TanhOp(QuickFunctionOp):
    name = "migraphx.tanh"
    traits = traits_def(Approximated(narrow_error=2.0**-16, is_bounded=True))

    def evaluate_float(self, x: Array) -> Array:
        return np.tanh(x)


@irdl_op_definition
class SigmoidOp(QuickFunctionOp):
    name = "migraphx.sigmoid"
    traits = traits_def(FloatsOnly(), Approximated(is_bounded=True, may_be_spelled_out=True))

    def evaluate_float(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    def lower_float(self, x: Scalar, fastmath: str) -> Scalar:
        """Work from the side that is near 0, where exp cannot overflow and no accuracy is lost."""
        one = constant(x.type, 1)
        decay = apply("math.exp", apply("arith.negf", apply("math.absf", x)), flag=fastmath)
        tail = apply("arith.divf", decay, apply("arith.addf", one, decay), flag=fastmath)
        return select(compare_floats("ogt", x, 0), apply("arith.subf", one, tail), tail)


@irdl_op_definition
class ErfOp(QuickFunctionOp):
    name = "migraphx.erf"
    traits = traits_def(FloatsOnly(), Approximated(narrow_error=2.0**-15, is_bounded=True))

    def evaluate_float(self, x: Array) -> Array:
        """Take a Taylor step from the nearest multiple of 1/256, since math.erf takes no arrays."""
        table = np.array([math.erf(i / 256) for i in range(6 * 256 + 1)])
        size = np.minimum(np.abs(x), 6.0)
        nearest = np.rint(np.nan_to_num(size) * 256)
        at, step = nearest / 256, size - nearest / 256
        # The n-th derivative of exp(-x^2) is (-1)^n H_n(x) exp(-x^2), with Hermite's H_n.
        before, hermite, power, series = 0.0, 1.0, step, 0.0
        for n in range(6):
            series = series + hermite * power
            before, hermite = hermite, 2 * at * hermite - 2 * n * before
            power = power * -step / (n + 2)
        erf = table[nearest.astype(np.int64)] + 2 / math.sqrt(math.pi) * np.exp(-at * at) * series
        return np.copysign(erf, x)

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        (x,) = operands
        nearest = np.maximum(np.abs(x.real) - REACH * x.errors, 0)
        return np.minimum(x.errors * 2 / math.sqrt(math.pi) * np.exp(-np.square(nearest)), 1)


class PeriodicOp(FunctionOp):
    """A sine or a cosine. It is right for an angle of any size."""

    traits = traits_def(FloatsOnly(), Approximated(is_bounded=True))

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        errors, slope = operands[0].errors, np.sqrt(np.maximum(1 - np.square(result), 0))
        return np.minimum(errors * (slope + REACH / 2 * errors), 1)


@irdl_op_definition
class SinOp(PeriodicOp):
    name = "migraphx.sin"

    def evaluate_float(self, x: Array) -> Array:
        return np.sin(x)


@irdl_op_definition
class CosOp(PeriodicOp):
    name = "migraphx.cos"

    def evaluate_float(self, x: Array) -> Array:
        return np.cos(x)


@irdl_op_definition
class AtanOp(FunctionOp):
    name = "migraphx.atan"
    traits = traits_def(FloatsOnly())

    def evaluate_float(self, x: Array) -> Array:
        return np.arctan(x)
