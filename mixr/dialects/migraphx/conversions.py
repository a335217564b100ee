"""Elementwise ops that round to whole numbers, or change the element type."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.interfaces import HasCanonicalizationPatternsInterface
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, traits_def
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from mixr.algebra.scalar import Apply, Scalar, apply, cast
from mixr.dialects.migraphx.base import (
    broadcast_shapes,
    has_fixed_strides,
    require,
    require_same_dtype,
)
from mixr.dialects.migraphx.elementwise import ElementwiseOp, UnaryOp
from mixr.dialects.migraphx.error_bounds import (
    REACH,
    Estimate,
    add_jump,
    combine,
    find_narrowing_error,
    find_quotient_error,
    find_rounding_error,
    make_unknown,
    scale_error,
)
from mixr.dialects.migraphx.scalars import (
    convert,
    from_stored,
    round_to_tf32,
    saturate,
    to_stored,
    wrap,
)
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import (
    CarriesRole,
    CorrectlyRounded,
    Discontinuous,
    DomainEdge,
    Exact,
    FloatsOnly,
    KeepsIntegers,
    KeepsSign,
    Linear,
    OftenExact,
)
from mixr.dialects.migraphx.values import Array, narrow, round_to_type, to_tf32, widen
from mixr.dtypes import f32, f64
from mixr.support.lazy_numpy import np

TF32_SPACINGS = 2**13
"""The numbers of tf32 are this many times as far apart as those of f32."""

APPROXIMATE = "approximate"
ZERO_EXTEND = "zeroExtend"
"""With this attribute, rocMLIR's convert reads an integer as unsigned. The reader makes it two converts."""


class WholeNumberOp(UnaryOp):
    """An op that rounds a float to a whole number, and leaves an integer as it is."""

    traits = traits_def(Exact(), Discontinuous(), KeepsIntegers())

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return operands[0].errors

    def add_step_error(self, operands: Sequence[Array], result: Array, error: Array) -> Array:
        if not self.dtype.is_float:
            return error
        return add_jump(error, self.find_distance_to_step(operands[0]), 1)

    def find_distance_to_step(self, x: Array) -> Array:
        return np.abs(x - np.rint(x))


@irdl_op_definition
class FloorOp(WholeNumberOp):
    name = "migraphx.floor"
    traits = traits_def(CarriesRole())

    def evaluate(self, x: Array) -> Array:
        return np.floor(x) if x.dtype.kind == "f" else x

    def lower_scalar(self, x: Scalar) -> Scalar:
        return apply("math.floor", x) if self.dtype.is_float else wrap(x, self.dtype)


@irdl_op_definition
class CeilOp(WholeNumberOp):
    name = "migraphx.ceil"
    traits = traits_def(CarriesRole())

    def evaluate(self, x: Array) -> Array:
        return np.ceil(x) if x.dtype.kind == "f" else x

    def lower_scalar(self, x: Scalar) -> Scalar:
        return apply("math.ceil", x) if self.dtype.is_float else wrap(x, self.dtype)


@irdl_op_definition
class NearbyIntOp(WholeNumberOp):
    """Ties go to even."""

    name = "migraphx.nearbyint"
    traits = traits_def(FloatsOnly())

    def evaluate(self, x: Array) -> Array:
        return np.rint(x)

    def find_distance_to_step(self, x: Array) -> Array:
        return 0.5 - np.abs(x - np.rint(x))

    def lower_scalar(self, x: Scalar) -> Scalar:
        return apply("math.roundeven", x)


@irdl_op_definition
class ConvertOp(UnaryOp, HasCanonicalizationPatternsInterface):
    """Floats round to nearest even, integers wrap, and a float truncates and saturates to one.

    With `precision = "tf32"`, an f32 result keeps 10 bits of its fraction.
    """

    name = "migraphx.convert"
    traits = traits_def(Exact(), OftenExact(), KeepsSign(), CarriesRole(), Linear())

    @staticmethod
    def arrow() -> str:
        return "to"

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        extends_by_zeros = parser.parse_optional_keyword("zero_extend")
        op = super().parse(parser)
        if extends_by_zeros:
            op.attributes[ZERO_EXTEND] = UnitAttr()
        return op

    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return (DropIdentityConverts(),)

    @property
    def discontinuous_operands(self) -> list[SSAValue]:
        # A float of 8 bits or fewer has steps as coarse as a quantized integer's.
        is_coarse = not self.dtype.is_float or self.dtype.bits <= 8
        return self.float_operands if is_coarse else []

    def infer(self) -> Shaped:
        (x,) = self.inputs
        require(not self.is_tf32 or x.dtype is self.dtype is f32, "rounds only f32 to tf32")
        return Shaped.of(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        return round_to_type(to_tf32(x) if self.is_tf32 else x, self.dtype)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return operands[0].errors

    def add_step_error(self, operands: Sequence[Array], result: Array, error: Array) -> Array:
        source, to, x = self.inputs[0].dtype, self.dtype, operands[0].astype(np.float64, copy=False)
        if self.is_tf32:
            return find_narrowing_error(x, error, f32, TF32_SPACINGS)
        if to.is_float:
            narrows = not source.is_float or (to is not source and to.bits <= source.bits)
            return find_narrowing_error(x, error, to) if narrows or to.bits < 32 else error
        if not source.is_float:
            return error
        return add_jump(error, np.abs(np.abs(x) - np.maximum(np.rint(np.abs(x)), 1)), 1)

    def lower_scalar(self, x: Scalar) -> Scalar:
        return round_to_tf32(x) if self.is_tf32 else convert(x, self.inputs[0].dtype, self.dtype)


class DropIdentityConverts(RewritePattern):
    """convert(x) -> x, if both have one type and that is not a narrow float.

    A narrow float may be held wider than its type, and then a convert to that type rounds it.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ConvertOp, rewriter: PatternRewriter, /) -> None:
        if op.inputs[0].dtype is not op.dtype or op.dtype.is_narrow_float or op.is_tf32:
            return
        if op.inputs[0] == op.type or not has_fixed_strides(op.result):
            rewriter.replace(op, [], [op.input])


@irdl_op_definition
class BitCastOp(UnaryOp):
    """The result has the same bits as the operand."""

    name = "migraphx.bit_cast"
    traits = traits_def(Exact(), Discontinuous())

    def infer(self) -> Shaped:
        (x,), to = self.inputs, self.dtype
        require(x.dtype.bits == to.bits >= 8, f"cannot read the bits of {x.brief} as {to}")
        return Shaped.of(x.shape, to)

    def evaluate(self, x: Array) -> Array:
        return widen(narrow(x, self.inputs[0].dtype).view(self.dtype.numpy), self.dtype)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return make_unknown(operands[0].error)

    def lower_scalar(self, x: Scalar) -> Scalar:
        bits = to_stored(x, self.inputs[0].dtype)
        return from_stored(Apply(self.dtype.stored, "arith.bitcast", (bits,), ""), self.dtype)


@irdl_op_definition
class QuantizeLinearOp(ElementwiseOp):
    """The result is round(input / scale) + bias, clamped to its range. Floats skip the rounding.

    If it is `approximate`, a near tie may go either way, so the arithmetic before it keeps its shortcuts.
    """

    name = "migraphx.quantizelinear"
    input = operand_def(Shaped)
    scale = operand_def(Shaped)
    bias = opt_operand_def(Shaped)
    traits = traits_def(Exact(), Discontinuous(), DomainEdge(operand=1))

    @property
    def is_approximate(self) -> bool:
        return APPROXIMATE in self.attributes

    @property
    def discontinuous_operands(self) -> list[SSAValue]:
        return [] if self.is_approximate else self.float_operands

    def infer(self) -> Shaped:
        x, scale, *bias = self.inputs
        require(x.dtype.is_float, f"needs a float input, but has {x.brief}")
        require_same_dtype(x, scale)
        return Shaped.of(broadcast_shapes(self.inputs), bias[0].dtype if bias else self.dtype)

    def evaluate(self, x: Array, scale: Array, bias: Array | int = 0) -> Array:
        if self.inputs[0].dtype.bits > 32:
            steps = x / scale
        else:  # Which integer a near tie becomes is decided in f32, as the op is defined for f32.
            steps = round_to_type(round_to_type(x, f32) / round_to_type(scale, f32), f32)
        if not self.dtype.is_float:
            steps = np.rint(steps)
        return round_to_type(np.clip(steps + bias, *self.dtype.limits), self.dtype)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        x, scale, *bias = operands
        inherited = combine(find_quotient_error(x, scale), *(each.error for each in bias))
        # Both sides round the quotient to f32, which tells only where it is uncertain already.
        rounding = find_rounding_error(np.abs(x.value / scale.value), f32)
        return combine(inherited, rounding * np.where(inherited != 0, 1.0, 0.0))

    def add_step_error(self, operands: Sequence[Array], result: Array, error: Array) -> Array:
        x, scale, *bias = (operand.astype(np.float64) for operand in operands)
        steps = x / scale
        shifted, (low, high) = steps + (bias[0] if bias else 0), self.dtype.limits
        error = np.where(np.maximum(low - shifted, shifted - high) > REACH * error, 0, error)
        if self.dtype.is_float:
            return find_narrowing_error(np.clip(shifted, low, high), error, self.dtype)
        return add_jump(error, 0.5 - np.abs(steps - np.rint(steps)), 1)

    def lower_scalar(self, x: Scalar, scale: Scalar, bias: Scalar | None = None) -> Scalar:
        source, to, steps = self.inputs[0].dtype, self.dtype, apply("arith.divf", x, scale)
        if not to.is_float:
            steps = cast(apply("math.roundeven", steps), f64 if to.bits >= 32 else steps.type)
        if bias is not None:
            steps = apply("arith.addf", steps, cast(bias, steps.type, to.is_unsigned))
        return convert(saturate(steps, source, to), source, to)


@irdl_op_definition
class DequantizeLinearOp(ElementwiseOp):
    """The result is (input - bias) * scale, in the scale's type."""

    name = "migraphx.dequantizelinear"
    input = operand_def(Shaped)
    scale = operand_def(Shaped)
    bias = opt_operand_def(Shaped)
    traits = traits_def(CorrectlyRounded())

    def infer(self) -> Shaped:
        scale = self.inputs[1]
        require(scale.dtype.is_float, f"needs a float scale, but has {scale.brief}")
        return Shaped.of(broadcast_shapes(self.inputs), scale.dtype)

    def evaluate(self, x: Array, scale: Array, bias: Array | int = 0) -> Array:
        return (x.astype(np.float64) - bias) * scale

    def propagate_float_error(self, operands: Sequence[Estimate], result: Array) -> Array:
        x, scale, *given = operands
        bias = given[0] if given else Estimate(np.zeros(()))
        steps = np.abs(x.real - bias.real)
        return combine(combine(x.error, bias.error) * scale.size, scale_error(scale, steps))

    def lower_scalar(self, *args: Scalar) -> Scalar:
        x, scale, *bias = (
            cast(arg, self.dtype.computed, type.dtype.is_unsigned)
            for arg, type in zip(args, self.inputs)
        )
        return apply("arith.mulf", apply("arith.subf", x, *bias) if bias else x, scale)
