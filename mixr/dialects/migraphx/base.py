"""What all migraphx ops share: rocMLIR's syntax, and a verifier that calls the shape rule."""

from typing import Self

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr
from xdsl.ir import Attribute
from xdsl.irdl import result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.syntax import CompactOp, parse_list, print_settings

Ints = ArrayAttr[IntegerAttr]


class TensorOp(CompactOp):
    """`%r = migraphx.op %a, %b {attributes} : A, B -> R`. Unknown attributes are kept.

    Older files put the operands and their types in parentheses.
    """

    result = result_def(Shaped)
    traits = traits_def(Pure())

    @staticmethod
    def arrow() -> str:
        return "->"

    @property
    def type(self) -> Shaped:
        return shaped(self.result)

    @property
    def inputs(self) -> list[Shaped]:
        return [shaped(operand) for operand in self.operands]

    def infer(self) -> Shaped:
        """The shape rule. Raises VerifyException for operands or attributes that don't fit."""
        raise NotImplementedError

    def verify_(self) -> None:
        for type in (*self.inputs, self.type):
            require(not type.is_dynamic, f"needs static shapes, but has {type}")
        # Strides of intermediates are often stale in real files, so they are not compared.
        expected = self.infer()
        require(
            (expected.shape, expected.dtype) == (self.type.shape, self.type.dtype),
            f"gives {expected.brief}, but its result is declared as {self.type.brief}",
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        operands = parse_list(parser, parser.parse_unresolved_operand)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = parse_list(parser, lambda: parse_type(parser))
        if not parser.parse_optional_punctuation("->"):
            parser.parse_characters(cls.arrow())
        result = parse_type(parser)
        return cls.make(parser.resolve_operands(operands, types, start), [result], **settings)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        print_settings(printer, {**self.attributes, **self.properties})
        printer.print_string(" : ")
        printer.print_list(self.inputs, lambda type: type.print_parameters(printer))
        printer.print_string(f" {self.arrow()} ")
        self.type.print_parameters(printer)


def parse_type(parser: Parser) -> Attribute:
    """A type in full, or the short form `<2x3xf32, 3x1>`."""
    return parser.parse_optional_type() or Shaped.new(Shaped.parse_parameters(parser))


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def same_dtype(*types: Shaped) -> None:
    require(
        len({type.dtype for type in types}) == 1,
        f"needs one element type, but has {' and '.join(type.brief for type in types)}",
    )


def same_shape(*types: Shaped) -> None:
    require(
        len({type.shape for type in types}) == 1,
        f"needs equal shapes, but has {' and '.join(type.brief for type in types)}",
    )


def axis_of(axis: int, type: Shaped) -> int:
    """An axis counted from the front. A negative one counts from the back."""
    require(-type.rank <= axis < type.rank, f"names axis {axis}, which {type.brief} does not have")
    return axis % type.rank
