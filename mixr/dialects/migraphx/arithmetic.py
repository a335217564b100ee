"""Elementwise arithmetic: sums, products, quotients, remainders and powers."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, traits_def

from mixr.algebra.scalar import Apply, Constant, Scalar, apply, cast, constant
from mixr.dialects.migraphx.elementwise import BinaryOp, UnaryOp
from mixr.dialects.migraphx.error_bounds import (
    LIKELY_JUMP,
    Estimate,
    combine,
    find_difference_error,
    find_jump_share,
    find_quotient_error,
    scale_error,
)
from mixr.dialects.migraphx.scalars import (
    absolute,
    choose_fastmath,
    compare,
    compare_floats,
    divide,
    is_set,
    name_arithmetic,
    select,
    wrap,
)
from mixr.dialects.migraphx.traits import (
    Approximated,
    CarriesRole,
    CorrectlyRounded,
    Discontinuous,
    DomainEdge,
    Exact,
    KeepsIntegers,
    KeepsSign,
    Linear,
    OftenExact,
)
from mixr.dialects.migraphx.values import Array, divide_values, drop_non_finite
from mixr.dtypes import f64, i32
from mixr.support.lazy_numpy import np

STEP_BITS = 52
"""Each step of a float remainder takes this many bits off its quotient."""
SINGLE_BITS, STAGE_BITS = 277, 700
"""The widest quotient of two f32. That of two f64 would overflow, so it takes three stages."""
EXPONENT_BITS = 6
"""An exact power of anything but a power of two has an exponent below 34."""


@irdl_op_definition
class AddOp(BinaryOp):
    name = "migraphx.add"
    traits = traits_def(CorrectlyRounded(), OftenExact(), KeepsSign(), CarriesRole(), Linear())

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.add(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        a, b = operands
        return 2 * a.errors if self.lhs is self.rhs else combine(a.error, b.error)

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply(name_arithmetic("add", self.dtype), a, b), self.dtype)

    def lower_exactly(self, a: Scalar, b: Scalar) -> Scalar:
        if not self.dtype.is_float:
            return self.lower_scalar(a, b)
        # A back end may fuse a product into an addition, but not into a subtraction.
        return apply("arith.subf", a, apply("arith.negf", b))


@irdl_op_definition
class SubOp(BinaryOp):
    name = "migraphx.sub"
    traits = traits_def(CorrectlyRounded(), OftenExact(), CarriesRole(), Linear())

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.subtract(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        a, b = operands
        return find_difference_error(a, b, related)

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply(name_arithmetic("sub", self.dtype), a, b), self.dtype)


@irdl_op_definition
class MulOp(BinaryOp):
    name = "migraphx.mul"
    traits = traits_def(CorrectlyRounded(), OftenExact(), KeepsSign(), CarriesRole(), Linear())

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.multiply(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        a, b = operands
        error = combine(scale_error(a, b.size), scale_error(b, a.size))
        if a.error is not None and b.error is not None:
            error = error * (math.sqrt(2) if self.lhs is self.rhs else 1) + 2 * a.error * b.error
        return error

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(apply(name_arithmetic("mul", self.dtype), a, b), self.dtype)


@irdl_op_definition
class DivOp(BinaryOp):
    """Integers truncate toward zero, and give 0 for a divisor of 0."""

    name = "migraphx.div"
    traits = traits_def(
        CorrectlyRounded(may_use_reciprocal=True),
        OftenExact(),
        DomainEdge(operand=1),
        KeepsSign(),
        CarriesRole(),
        Linear(),
    )

    def evaluate(self, a: Array, b: Array) -> Array:
        return divide_values(a, b)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        error = find_quotient_error(*operands)
        if self.dtype.is_float:
            return error
        return np.where(error > 0, combine(error, np.array(LIKELY_JUMP)), 0.0)

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        return wrap(divide(a, b, self.dtype), self.dtype)

    def lower_exactly(self, a: Scalar, b: Scalar) -> Scalar:
        is_power_of_two = isinstance(b, Constant) and abs(math.frexp(b.value)[0]) == 0.5
        if not self.dtype.is_float or is_power_of_two:
            return self.lower_scalar(a, b)
        return apply("arith.divf", a, b)


@irdl_op_definition
class RecipOp(UnaryOp):
    name = "migraphx.recip"
    traits = traits_def(CorrectlyRounded(may_use_reciprocal=True), DomainEdge())

    def evaluate(self, x: Array) -> Array:
        return divide_values(np.ones((), x.dtype), x)

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        return find_quotient_error(Estimate(np.ones(())), operands[0])

    def lower_scalar(self, x: Scalar) -> Scalar:
        return wrap(divide(constant(self.dtype.computed, 1), x, self.dtype), self.dtype)

    def lower_exactly(self, x: Scalar) -> Scalar:
        if not self.dtype.is_float:
            return self.lower_scalar(x)
        return apply("arith.divf", constant(x.type, 1), x)


@irdl_op_definition
class FmodOp(BinaryOp):
    """The remainder has the dividend's sign. An integer's is 0 if the divisor is 0."""

    name = "migraphx.fmod"
    traits = traits_def(Exact(), Discontinuous(), KeepsIntegers())

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.fmod(a, b)

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        a, b = operands
        whole = np.abs(np.trunc(a.real / b.real))
        error = combine(a.error, scale_error(b, drop_non_finite(whole)))
        distance = np.minimum(np.where(whole > 0, np.abs(result), np.inf), b.size - np.abs(result))
        return combine(error, b.size * find_jump_share(distance, error))

    def lower_scalar(self, a: Scalar, b: Scalar) -> Scalar:
        if self.dtype.is_float:
            return self._lower_float(a, b)
        zero = constant(a.type, 0)
        rest = apply("arith.subi", a, apply("arith.muli", divide(a, b, self.dtype), b))
        return wrap(select(compare("eq", b, zero, self.dtype), zero, rest), self.dtype)

    @staticmethod
    def _lower_float(a: Scalar, b: Scalar) -> Scalar:
        rest, size = (apply("math.absf", cast(x, f64)) for x in (a, b))
        divisors, bits = [size], STAGE_BITS if a.type is f64 else SINGLE_BITS
        # Multiples of the divisor leave the same remainder.
        while a.type is f64 and len(divisors) < 3:
            larger = apply("arith.mulf", divisors[0], constant(f64, 2.0**STAGE_BITS))
            divisors.insert(0, select(compare_floats("olt", larger, math.inf), larger, divisors[0]))
        for divisor in divisors:
            for _ in range(math.ceil(bits / STEP_BITS)):
                whole = apply("math.roundeven", apply("arith.divf", rest, divisor))
                rest = apply("math.fma", apply("arith.negf", whole), divisor, rest)
        rest = select(compare_floats("olt", rest, 0), apply("arith.addf", rest, size), rest)
        rest = cast(rest, a.type)
        rest = select(compare_floats("olt", a, 0), apply("arith.negf", rest), rest)
        return select(compare_floats("olt", apply("math.absf", a), apply("math.absf", b)), a, rest)


@irdl_op_definition
class PowOp(BinaryOp):
    """A negative power of an integer truncates to 0, unless the base is 1 or -1."""

    name = "migraphx.pow"
    traits = traits_def(Approximated(f64_epsilons=200.0), DomainEdge(), KeepsIntegers())

    @property
    def discontinuous_operands(self) -> list[SSAValue]:
        """The exponent counts, since a negative base has a power only where that is whole."""
        return self.float_operands[1:]

    def evaluate(self, base: Array, exponent: Array) -> Array:
        if base.dtype.kind == "f":
            return np.power(base, exponent)
        whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
        return np.where((exponent >= 0) | (np.abs(base) == 1), whole, np.zeros_like(whole))

    def lower_scalar(self, base: Scalar, exponent: Scalar) -> Scalar:
        if self.dtype.is_float:
            return self._lower_float(base, exponent, choose_fastmath(self.dtype))
        return wrap(self._lower_integer(base, exponent), self.dtype)

    def lower_exactly(self, base: Scalar, exponent: Scalar) -> Scalar:
        if not self.dtype.is_float:
            return self.lower_scalar(base, exponent)
        power = self._lower_float(base, exponent, "")
        if self.dtype is f64 and isinstance(power, Apply) and power.op == "math.powf":
            return self._lower_small_powers(base, exponent, power)
        return power

    @staticmethod
    def _lower_float(base: Scalar, exponent: Scalar, fastmath: str) -> Scalar:
        if isinstance(exponent, Constant) and exponent.value in (1, 2, 3):
            square = apply("arith.mulf", base, base)
            return [base, square, apply("arith.mulf", square, base)][int(exponent.value) - 1]
        return apply("math.powf", base, exponent, flag=fastmath)

    @staticmethod
    def _lower_small_powers(base: Scalar, exponent: Scalar, otherwise: Scalar) -> Scalar:
        """Take small whole powers by squaring, and square roots as such, so that 2 ** 3 is 8."""
        one, size = constant(base.type, 1), apply("math.absf", exponent)
        bits, power, square = cast(size, i32), one, base
        for bit in range(EXPONENT_BITS):
            taken = apply("arith.andi", bits, constant(i32, 1 << bit))
            is_taken = apply("arith.cmpi", taken, constant(i32, 0), flag="ne")
            power = select(is_taken, apply("arith.mulf", power, square), power)
            square = apply("arith.mulf", square, square)
        is_root = compare_floats("oeq", size, 0.5)
        power = select(is_root, apply("math.sqrt", base), power)
        is_whole = compare_floats("oeq", apply("math.floor", size), size)
        applies = apply("arith.ori", is_whole, is_root)
        for condition in (
            compare_floats("olt", size, 2**EXPONENT_BITS),
            compare_floats("ogt", apply("math.absf", power), float(f64.finfo.tiny)),
            compare_floats("olt", apply("math.absf", power), math.inf),
        ):
            applies = apply("arith.andi", applies, condition)
        power = select(compare_floats("olt", exponent, 0), apply("arith.divf", one, power), power)
        return select(applies, power, otherwise)

    def _lower_integer(self, base: Scalar, exponent: Scalar) -> Scalar:
        """Raise an integer by squaring."""
        zero, one = constant(base.type, 0), constant(base.type, 1)
        result, square = one, base
        for bit in range(base.type.bits):
            taken = is_set(apply("arith.andi", exponent, constant(base.type, 1 << bit)))
            result = select(taken, apply("arith.muli", result, square), result)
            square = apply("arith.muli", square, square)
        is_unit = compare("eq", absolute(base, self.dtype), one, self.dtype)
        is_whole = apply("arith.ori", compare("ge", exponent, zero, self.dtype), is_unit)
        return select(is_whole, result, zero)
