"""Dots and convolutions. Narrow floats accumulate in f32, and integers in 32 bits or more."""

from dataclasses import dataclass
from typing import Any, Self

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.dialects.migraphx.base import Ints, TensorOp, parse_type, require, same_dtype
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.syntax import print_settings
from mixr.dtypes import DType, f32


class ContractionOp(TensorOp):
    lhs = operand_def(Shaped)
    rhs = operand_def(Shaped)

    def result_dtype(self) -> DType:
        """The operands' type, or a wider one of their kind if the result declares it."""
        a, b = self.inputs[:2]
        same_dtype(a, b)
        declared = self.type.dtype
        wider = declared.is_float == a.dtype.is_float and declared.bits > a.dtype.bits
        return declared if wider else a.dtype

    def quantized_dtype(self) -> DType:
        a, b = self.inputs[:2]
        for type in a, b:
            require(type.dtype.bits <= 8, f"needs elements of at most 8 bits, but has {type.brief}")
        require(
            a.dtype.is_float == b.dtype.is_float,
            f"cannot mix integers and floats, but has {a.brief} and {b.brief}",
        )
        if a.dtype.is_float:
            return f32
        declared = self.type.dtype
        require(
            not declared.is_float and declared.bits == 32,
            f"gives 32-bit integers, but its result is declared as {self.type.brief}",
        )
        return declared


class AnyDotOp(ContractionOp):
    """[.., M, K] x [.., K, N]. The second's batch axes equal the first's, are all 1, or are absent."""

    def result_shape(self) -> tuple[int, ...]:
        a, b = self.inputs[:2]
        both = f"{a.brief} and {b.brief}"
        require(min(a.rank, b.rank) >= 2, f"needs operands of rank 2 or more, but has {both}")
        require(
            a.shape[-1] == b.shape[-2],
            f"cannot multiply {both}: {a.shape[-1]} columns meet {b.shape[-2]} rows",
        )
        batch = b.shape[:-2]
        require(
            batch == a.shape[:-2] or all(n == 1 for n in batch),
            f"cannot multiply {both}: their batch axes differ",
        )
        return (*a.shape[:-1], b.shape[-1])


@irdl_op_definition
class DotOp(AnyDotOp):
    name = "migraphx.dot"

    def infer(self) -> Shaped:
        return Shaped.of(self.result_shape(), self.result_dtype())


@irdl_op_definition
class QuantDotOp(AnyDotOp):
    """A dot of 8-bit or narrower values. f4 operands are each multiplied by a scale first."""

    name = "migraphx.quant_dot"
    lhs = operand_def(Shaped)  # Again, since xDSL puts inherited operands last.
    rhs = operand_def(Shaped)
    scales = var_operand_def(Shaped)

    def infer(self) -> Shaped:
        a, b, *scales = self.inputs
        require(len(scales) in (0, 2), "needs a scale for both operands or for neither")
        if scales:
            same_dtype(a, b)
            require(a.dtype.name == "f4E2M1FN", f"scales only f4E2M1FN, but has {a.brief}")
            for x, scale in zip((a, b), scales):
                require(
                    scale.shape == x.shape and scale.dtype.name in ("f32", "f8E8M0FNU"),
                    f"needs f32 or f8E8M0FNU scales shaped like {x.brief}, but has {scale.brief}",
                )
        else:
            require("f4E2M1FN" not in (a.dtype.name, b.dtype.name), "needs scales for f4E2M1FN")
        return Shaped.of(self.result_shape(), self.quantized_dtype())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def scaled_pair(parse_one: Any) -> list[Any]:
            factors, scales = [], []
            for last in False, True:
                factors.append(parse_one())
                if parser.parse_optional_keyword("scaled"):
                    parser.parse_keyword("by")
                    scales.append(parse_one())
                if not last:
                    parser.parse_punctuation(",")
            return factors + scales

        start = parser.pos
        if parser.lexer.input.content.startswith("(", start):
            return super().parse(parser)
        operands = scaled_pair(parser.parse_unresolved_operand)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = scaled_pair(lambda: parse_type(parser))
        parser.parse_punctuation("->")
        result = parse_type(parser)
        return cls.make(parser.resolve_operands(operands, types, start), [result], **settings)

    def print(self, printer: Printer) -> None:
        def scaled_pair(items: Any, print_one: Any) -> None:
            for i in 0, 1:
                printer.print_string(", " if i else " ")
                print_one(items[i])
                if i + 2 < len(items):
                    printer.print_string(" scaled by ")
                    print_one(items[i + 2])

        scaled_pair(self.operands, printer.print_operand)
        print_settings(printer, self.attributes)
        printer.print_string(" :")
        scaled_pair(self.inputs, lambda type: type.print_parameters(printer))
        printer.print_string(" -> ")
        self.type.print_parameters(printer)


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution."""

    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1


class AnyConvolutionOp(ContractionOp):
    """The input is [N, C, ..]. `padding` lists all the low sides, then all the high ones."""

    padding = prop_def(Ints)
    stride = prop_def(Ints)
    dilation = prop_def(Ints)
    group = prop_def(IntegerAttr)

    @property
    def groups(self) -> int:
        return self["group"]

    @property
    def windows(self) -> list[Window]:
        x, w = self.inputs
        rank = x.rank - 2
        require(
            x.rank == w.rank and 1 <= rank <= 3,
            f"needs 1 to 3 spatial axes in both operands, but has {x.brief} and {w.brief}",
        )
        for name, count, least in (
            ("stride", rank, 1),
            ("dilation", rank, 1),
            ("padding", 2 * rank, 0),
        ):
            require(
                len(self[name]) == count and min(self[name]) >= least,
                f"needs {count} values of {least} or more for {name}, but has {list(self[name])}",
            )
            require(max(self[name]) < 2**31, f"needs its {name} to be under 2^31")
        lows, highs = self["padding"][:rank], self["padding"][rank:]
        return list(map(Window, w.shape[2:], self["stride"], self["dilation"], lows, highs))

    def forward_shape(self) -> tuple[int, ...]:
        windows, (x, w), groups = self.windows, self.inputs, self.groups
        require(
            groups >= 1 and x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0,
            f"cannot apply the filter {w.brief} to {x.brief} in {groups} group(s)",
        )
        slack = [n + a.low + a.high - a.reach for n, a in zip(x.shape[2:], windows)]
        require(min(slack) >= 0, f"has a filter {w.brief} that is wider than its padded input")
        return (x.shape[0], w.shape[0], *(n // a.stride + 1 for n, a in zip(slack, windows)))


@irdl_op_definition
class ConvolutionOp(AnyConvolutionOp):
    """The filter is [K, C / group, ..]."""

    name = "migraphx.convolution"

    def infer(self) -> Shaped:
        return Shaped.of(self.forward_shape(), self.result_dtype())


@irdl_op_definition
class QuantConvolutionOp(AnyConvolutionOp):
    name = "migraphx.quant_convolution"

    def infer(self) -> Shaped:
        return Shaped.of(self.forward_shape(), self.quantized_dtype())


@irdl_op_definition
class BackwardsDataConvolutionOp(AnyConvolutionOp):
    """Input i and tap t add to output i*stride + t*dilation - low. The filter is [C, K / group, ..]."""

    name = "migraphx.backwards_data_convolution"

    def infer(self) -> Shaped:
        windows, (x, w), groups = self.windows, self.inputs, self.groups
        require(
            groups >= 1 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0,
            f"cannot apply the filter {w.brief} to {x.brief} in {groups} group(s)",
        )
        lengths = [
            (n - 1) * a.stride + a.reach - a.low - a.high for n, a in zip(x.shape[2:], windows)
        ]
        require(min(lengths) > 0, "has more padding than output")
        # Lengths that the forward convolution's stride would round to the same input are valid too.
        if self.type.rank == x.rank:
            axes = zip(lengths, self.type.shape[2:], windows)
            lengths = [given if 0 <= given - n < a.stride else n for n, given, a in axes]
        return Shaped.of((x.shape[0], w.shape[1] * groups, *lengths), self.result_dtype())
