"""Matrix products (GEMMs), plain and quantized."""

from collections.abc import Iterable
from typing import Any, Self

from xdsl.irdl import irdl_op_definition, operand_def, traits_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.algebra.index import ZERO, Predicate
from mixr.algebra.scalar import Contraction, Scalar, apply, cast
from mixr.dialects.interfaces import Coordinates, ElementSource
from mixr.dialects.migraphx.base import parse_type, require, require_same_dtype
from mixr.dialects.migraphx.contractions import ContractionOp, multiply_matrices
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import KeepsSign
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import print_settings
from mixr.dtypes import bf16


class AnyDotOp(ContractionOp):
    """A matrix product of [.., M, K] and [.., K, N].

    The second operand's batch axes equal the first's, are all 1, or are absent.
    """

    @property
    def num_terms(self) -> int:
        return self.inputs[0].shape[-1]

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        a, b, *scales = (type.shape for type in self.inputs)
        yield from zip(a[-1:], b[-2:-1])
        if any(n != 1 for n in b[:-2]):
            yield from zip(a[:-2], b[:-2])
        for x, scale in zip((a, b), scales):
            yield from zip(x, scale)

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

    def evaluate(self, a: Array, b: Array, *scales: Array) -> Array:
        if scales:
            a, b = a * scales[0], b * scales[1]
        return multiply_matrices(a, b.reshape(b.shape[-2:]) if b.ndim != a.ndim else b)

    def lower_sum(self, source: ElementSource, at: Coordinates) -> Contraction:
        a, b = self.inputs[:2]
        (k,) = source.bind_axes(self, [a.shape[-1]])
        batch = at[:-2] if b.shape[:-2] == a.shape[:-2] else (ZERO,) * (b.rank - 2)
        lhs = self.lower_factor(source, 0, (*at[:-1], k.expr))
        rhs = self.lower_factor(source, 1, (*batch, k.expr, at[-1]))
        return self.contract((k,), lhs, rhs)


@irdl_op_definition
class DotOp(AnyDotOp):
    name = "migraphx.dot"
    traits = traits_def(KeepsSign())

    def infer(self) -> Shaped:
        return Shaped.of(self.result_shape(), self.result_dtype())


@irdl_op_definition
class QuantDotOp(AnyDotOp):
    """A dot of 8-bit or narrower values. f4 operands are each multiplied by a scale first."""

    name = "migraphx.quant_dot"
    lhs = operand_def(Shaped)  # They are declared again, since xDSL puts inherited operands last.
    rhs = operand_def(Shaped)
    scales = var_operand_def(Shaped)

    def infer(self) -> Shaped:
        a, b, *scales = self.inputs
        require(len(scales) in (0, 2), "needs a scale for both operands or for neither")
        if scales:
            require_same_dtype(a, b)
            require(a.dtype.name == "f4E2M1FN", f"scales only f4E2M1FN, but has {a.brief}")
            for x, scale in zip((a, b), scales):
                require(
                    scale.shape == x.shape and scale.dtype.name in ("f32", "f8E8M0FNU"),
                    f"needs f32 or f8E8M0FNU scales shaped like {x.brief}, but has {scale.brief}",
                )
        else:
            require("f4E2M1FN" not in (a.dtype.name, b.dtype.name), "needs scales for f4E2M1FN")
        return Shaped.of(self.result_shape(), self.quantized_dtype())

    def lower_factor(
        self, source: ElementSource, side: int, at: Coordinates, when: Predicate = ()
    ) -> Scalar:
        if not self.scales:
            return super().lower_factor(source, side, at, when)
        x = source.read_factor(self.operands[side], at, when)
        x = apply("arith.mulf", x, source.of(self.scales[side], at, when))
        # A power of two times an f4 is exact in bf16.
        return cast(x, bf16) if all(scale.dtype.bits == 8 for scale in self.inputs[2:]) else x

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_pair(parse_one: Any) -> list[Any]:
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
        operands = parse_pair(parser.parse_unresolved_operand)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = parse_pair(lambda: parse_type(parser))
        parser.parse_punctuation("->")
        result = parse_type(parser)
        return cls.make(parser.resolve_operands(operands, types, start), [result], **settings)

    def print(self, printer: Printer) -> None:
        def print_pair(items: Any, print_one: Any) -> None:
            for i in 0, 1:
                printer.print_string(", " if i else " ")
                print_one(items[i])
                if i + 2 < len(items):
                    printer.print_string(" scaled by ")
                    print_one(items[i + 2])

        print_pair(self.operands, printer.print_operand)
        print_settings(printer, self.attributes)
        printer.print_string(" :")
        print_pair(self.inputs, lambda type: type.print_parameters(printer))
        printer.print_string(" -> ")
        self.type.print_parameters(printer)
