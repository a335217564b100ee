"""Literals, and the ops that compute each element from the same element of their operands."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.index import packed_strides
from mixr.dialects.migraphx.base import TensorOp, parse_type, require, same_dtype, same_shape
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.syntax import dtype_of, print_settings

if TYPE_CHECKING:
    from numpy.typing import NDArray


@irdl_op_definition
class LiteralOp(TensorOp):
    """A constant. A splat fills any shape; other values are in logical row-major order."""

    name = "migraphx.literal"
    value = prop_def(DenseIntOrFPElementsAttr)

    @property
    def array(self) -> "NDArray[Any]":
        """The values. A splat has stride 0."""
        import numpy as np

        data = np.frombuffer(self.value.data.data, np.uint8)
        data = (data & (1 << min(self.type.dtype.bits, 8)) - 1).view(self.type.dtype.numpy)
        if len(data) and self.value.is_splat():
            return np.broadcast_to(data[:1].reshape(()), self.type.shape)
        return data.reshape(self.type.shape)

    @property
    def distinct(self) -> "NDArray[Any]":
        """The same, but just one element of a splat, however large."""
        return array if any((array := self.array).strides) else array.flat[:1]

    def infer(self) -> Shaped:
        given, wanted = dtype_of(self.value.get_element_type()), self.type.dtype
        require(
            (given.stored, given.bits) == (wanted.stored, wanted.bits),
            f"holds {given} values, but its result is declared as {self.type.brief}",
        )
        if not (len(self.value) and self.value.is_splat()):
            require(
                tuple(self.value.get_shape()) == self.type.shape,
                f"holds a {self.value.type}, but its result is declared as {self.type.brief}",
            )
            axes = zip(self.type.shape, self.type.strides, packed_strides(self.type.shape))
            require(
                all(n <= 1 or stride == packed for n, stride, packed in axes),
                f"lists its values, so its strides must be packed and row-major, unlike {self.type}",
            )
        return self.type

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_attribute)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        if len(values) == 1:
            settings["value"] = values[0]
        else:  # The older form has the value among the attributes, and a function type.
            for mark in "(", ")", "->":
                parser.parse_punctuation(mark)
        return cls.make([], [parse_type(parser)], **settings)

    def print(self, printer: Printer) -> None:
        with printer.in_parens():
            printer.print_attribute(self.value)
        print_settings(printer, self.attributes)
        printer.print_string(" : ")
        self.type.print_parameters(printer)


class ElementwiseOp(TensorOp):
    """Axes of length 1, and missing leading axes, repeat to the result's shape."""

    @property
    def kind(self) -> str:
        return self.name.removeprefix("migraphx.")

    def common_shape(self) -> tuple[int, ...]:
        axes = zip_longest(*(reversed(type.shape) for type in self.inputs), fillvalue=1)
        lengths = [set(axis) - {1} or {1} for axis in axes]
        if any(len(each) > 1 for each in lengths):
            shapes = " and ".join(type.brief for type in self.inputs)
            raise VerifyException(f"cannot broadcast {shapes} to one shape")
        return tuple(n for (n,) in reversed(lengths))

    def infer(self) -> Shaped:
        same_dtype(*self.inputs)
        return Shaped.of(self.common_shape(), self.inputs[0].dtype)


class UnaryOp(ElementwiseOp):
    input = operand_def(Shaped)


class FloatUnaryOp(UnaryOp):
    def infer(self) -> Shaped:
        (x,) = self.inputs
        require(x.dtype.is_float, f"needs floats, but has {x.brief}")
        return super().infer()


class BinaryOp(ElementwiseOp):
    """Comparisons too: they give 1 or 0 in their operands' element type."""

    lhs = operand_def(Shaped)
    rhs = operand_def(Shaped)


class BitwiseOp(BinaryOp):
    """A shift by a negative amount, or by the width or more, shifts every bit out."""

    def infer(self) -> Shaped:
        require(
            not self.inputs[0].dtype.is_float, f"needs integers, but has {self.inputs[0].brief}"
        )
        return super().infer()


def _define(base: type[ElementwiseOp], kinds: str) -> list[Any]:
    def define(kind: str) -> Any:
        title = kind.title().replace("_", "") + "Op"
        return irdl_op_definition(type(title, (base,), {"name": f"migraphx.{kind}"}))

    return [define(kind) for kind in kinds.split()]


PLAIN_OPS = [
    *_define(UnaryOp, "abs ceil exp floor log neg recip relu rsqrt sqrt tanh"),
    *_define(FloatUnaryOp, "erf sigmoid"),
    *_define(FloatUnaryOp, "sin cos atan log1p expm1 nearbyint isnan"),
    *_define(BinaryOp, "add sub mul div pow max min fmod"),
    *_define(BitwiseOp, "bitwise_and bitwise_or bitwise_xor shift_left shift_right"),
    *_define(BinaryOp, "equal greater greater_or_equal less less_or_equal"),
]


@irdl_op_definition
class WhereOp(ElementwiseOp):
    """`chosen` where the condition is not zero, else `otherwise`."""

    name = "migraphx.where"
    condition = operand_def(Shaped)
    chosen = operand_def(Shaped)
    otherwise = operand_def(Shaped)

    def infer(self) -> Shaped:
        condition, a, b = self.inputs
        require(
            not condition.dtype.is_float and condition.dtype.bits == 8,
            f"needs a condition of 8-bit integers, but has {condition.brief}",
        )
        same_dtype(a, b)
        same_shape(condition, a, b)
        return Shaped.of(a.shape, a.dtype)


@irdl_op_definition
class ClipOp(ElementwiseOp):
    """min(max(input, low), high)"""

    name = "migraphx.clip"
    input = operand_def(Shaped)
    low = operand_def(Shaped)
    high = operand_def(Shaped)

    def infer(self) -> Shaped:
        same_shape(*self.inputs)
        return super().infer()


@irdl_op_definition
class ConvertOp(ElementwiseOp):
    """Floats round to nearest even, integers wrap, and a float truncates and saturates to one.

    With `precision = "tf32"`, an f32 result keeps 10 bits of its fraction.
    """

    name = "migraphx.convert"
    input = operand_def(Shaped)

    @staticmethod
    def arrow() -> str:
        return "to"

    def infer(self) -> Shaped:
        is_single = {self.inputs[0].dtype.name, self.type.dtype.name} == {"f32"}
        require(self["precision"] != "tf32" or is_single, "rounds only f32 to tf32")
        return Shaped.of(self.inputs[0].shape, self.type.dtype)


@irdl_op_definition
class BitCastOp(ElementwiseOp):
    name = "migraphx.bit_cast"
    input = operand_def(Shaped)

    def infer(self) -> Shaped:
        (x,), to = self.inputs, self.type.dtype
        require(x.dtype.bits == to.bits >= 8, f"cannot read the bits of {x.brief} as {to}")
        return Shaped.of(x.shape, to)


@irdl_op_definition
class QuantizeLinearOp(ElementwiseOp):
    """round(input / scale) + bias, clamped to the result's range. Floats skip the rounding."""

    name = "migraphx.quantizelinear"
    input = operand_def(Shaped)
    scale = operand_def(Shaped)
    bias = opt_operand_def(Shaped)

    def infer(self) -> Shaped:
        x, scale, *bias = self.inputs
        require(x.dtype.is_float, f"needs a float input, but has {x.brief}")
        same_dtype(x, scale)
        return Shaped.of(self.common_shape(), bias[0].dtype if bias else self.type.dtype)


@irdl_op_definition
class DequantizeLinearOp(ElementwiseOp):
    """(input - bias) * scale, in the scale's type."""

    name = "migraphx.dequantizelinear"
    input = operand_def(Shaped)
    scale = operand_def(Shaped)
    bias = opt_operand_def(Shaped)

    def infer(self) -> Shaped:
        scale = self.inputs[1]
        require(scale.dtype.is_float, f"needs a float scale, but has {scale.brief}")
        return Shaped.of(self.common_shape(), scale.dtype)
