"""The attributes of the `kernel` dialect: sizes, axes, indices, range checks and combiners.

Each has a short form, which the ops' custom syntax uses, and a full form for the generic syntax.
The full forms hold only balanced brackets, so MLIR's own tools pass them through.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import auto

from xdsl.dialects.builtin import ArrayAttr
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import (
    Attribute,
    Data,
    ParametrizedAttribute,
    SpacedOpaqueSyntaxAttribute,
)
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.str_enum import StrEnum

from mixr.algebra import sizes
from mixr.algebra.formula import Division, Formula
from mixr.dialects.sizes import parse_optional_bracketed

KEYWORDS = ("floordiv", "mod", "and", "if", "true")
"""No axis may have one of these names."""


@irdl_attr_definition
class SizeAttr(Data[int]):
    """A size counts positions, as in `#kernel.size<256>` or `#kernel.size<[batch*length]>`."""

    name = "kernel.size"

    @property
    def static(self) -> int:
        """This is the size as a number. A symbolic one raises NeedsStatic."""
        return int(self.data)

    @staticmethod
    def parse_short(parser: AttrParser) -> SizeAttr:
        start, size = parser.pos, parse_optional_bracketed(parser)
        if size is None and (size := parser.parse_optional_integer(allow_boolean=False)) is None:
            parser.raise_error("expected a size, such as 256")
        if sizes.is_below(size, 0):
            parser.raise_error(f"a size cannot be negative, and this one is {size}", start)
        return SizeAttr(size)

    def format_short(self) -> str:
        return str(self.data)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            return cls.parse_short(parser).data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.format_short()}>")


@irdl_attr_definition
class AxisNameAttr(Data[str]):
    """An axis name refers to an axis that the kernel declares, as in `#kernel.axis_name<r>`."""

    name = "kernel.axis_name"

    @staticmethod
    def parse_short(parser: AttrParser) -> AxisNameAttr:
        start, name = parser.pos, parser.parse_optional_identifier()
        if name is None or name in KEYWORDS:
            parser.raise_error("expected the name of an axis", start)
        return AxisNameAttr(name)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return cls.parse_short(parser).data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class AxisAttr(ParametrizedAttribute):
    """An axis is a named integer that runs from 0 up to a size, as in `#kernel.axis<i: 300>`."""

    name = "kernel.axis"

    axis_name: AxisNameAttr
    size: SizeAttr

    @staticmethod
    def parse_short(parser: AttrParser) -> AxisAttr:
        name = AxisNameAttr.parse_short(parser)
        parser.parse_punctuation(":", " between an axis's name and its size")
        return AxisAttr(name, SizeAttr.parse_short(parser))

    def format_short(self) -> str:
        return f"{self.axis_name.data}: {self.size.format_short()}"

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parser.in_angle_brackets():
            return cls.parse_short(parser).parameters

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.format_short()}>")


@irdl_attr_definition
class IndexAttr(Data[Formula]):
    """An index is a quasi-affine function of axes, as in `#kernel.expr<256*i + j floordiv 2>`."""

    name = "kernel.expr"

    @staticmethod
    def parse_short(parser: AttrParser) -> IndexAttr:
        return IndexAttr(_parse_sum(parser))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Formula:
        with parser.in_angle_brackets():
            return _parse_sum(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def _parse_sum(parser: AttrParser) -> Formula:
    formula = _parse_product(parser)
    while True:
        if parser.parse_optional_punctuation("+"):
            formula += _parse_product(parser)
        elif parser.parse_optional_punctuation("-"):
            formula += _parse_product(parser) * -1
        else:
            return formula


def _parse_product(parser: AttrParser) -> Formula:
    formula = _parse_factor(parser)
    while True:
        start = parser.pos
        if parser.parse_optional_punctuation("*"):
            factor = _parse_factor(parser)
            if formula.terms and factor.terms:
                parser.raise_error("an index cannot multiply two axes", start)
            formula = formula * factor.constant if formula.terms else factor * formula.constant
        elif keyword := parser.parse_optional_keyword_in(("floordiv", "mod")):
            divisor = _parse_factor(parser)
            if divisor.terms or divisor.constant == 0 or not sizes.is_nonnegative(divisor.constant):
                parser.raise_error(f"{keyword} needs a positive constant, not {divisor}", start)
            operator = "mod" if keyword == "mod" else "floordiv"
            formula = Formula.from_atom(Division(formula, operator, divisor.constant))
        else:
            return formula


def _parse_factor(parser: AttrParser) -> Formula:
    start = parser.pos
    if (name := parser.parse_optional_identifier()) is not None and name not in KEYWORDS:
        return Formula.from_atom(name)
    if name is None:
        if parser.parse_optional_punctuation("-"):
            return _parse_factor(parser) * -1
        if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            return Formula(constant=number)
        if (size := parse_optional_bracketed(parser)) is not None:
            return Formula(constant=size)
        if parser.parse_optional_punctuation("("):
            formula = _parse_sum(parser)
            parser.parse_punctuation(")", " in an index")
            return formula
    parser.raise_error("expected an index: an axis, an integer or '('", start)


@irdl_attr_definition
class RangeCheckAttr(ParametrizedAttribute):
    """A range check is the condition `0 <= i - 1 < 15`, or in full `#kernel.in_range<i - 1, 15>`."""

    name = "kernel.in_range"

    index: IndexAttr
    limit: SizeAttr

    @staticmethod
    def parse_short(parser: AttrParser) -> RangeCheckAttr:
        start, expected = parser.pos, "expected a check of the form '0 <= index < size'"
        if parser.parse_optional_integer(allow_boolean=False) != 0:
            parser.raise_error(expected, start)
        if not (parser.parse_optional_punctuation("<") and parser.parse_optional_punctuation("=")):
            parser.raise_error(expected, start)
        index = IndexAttr.parse_short(parser)
        if not parser.parse_optional_punctuation("<"):
            parser.raise_error(expected, start)
        return RangeCheckAttr(index, SizeAttr.parse_short(parser))

    def format_short(self) -> str:
        return f"0 <= {self.index.data} < {self.limit.format_short()}"

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parser.in_angle_brackets():
            index = IndexAttr.parse_short(parser)
            parser.parse_punctuation(",")
            return index, SizeAttr.parse_short(parser)

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.index.data}, {self.limit.format_short()}>")


class Combiner(StrEnum):
    """A combiner is an `arith` op that a reduction may apply in any order."""

    addf = auto()
    mulf = auto()
    maximumf = auto()
    minimumf = auto()
    addi = auto()
    muli = auto()
    maxsi = auto()
    minsi = auto()
    maxui = auto()
    minui = auto()

    @staticmethod
    def from_op_name(name: str) -> Combiner:
        return Combiner(name.removeprefix("arith."))

    @property
    def op_name(self) -> str:
        return f"arith.{self}"

    @property
    def is_float(self) -> bool:
        return str(self).endswith("f")


@irdl_attr_definition
class CombinerAttr(EnumAttribute[Combiner], SpacedOpaqueSyntaxAttribute):
    """This attribute holds a combiner, as in `#kernel<combiner addf>`."""

    name = "kernel.combiner"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Combiner:
        start, word = parser.pos, parser.parse_optional_identifier()
        if word not in Combiner.__members__:
            given = "this" if word is None else f"'{word}'"
            parser.raise_error(f"{given} is not a combiner; use {', '.join(Combiner)}", start)
        return Combiner(word)


AxisGroup = ArrayAttr[AxisAttr]
PredicateAttr = ArrayAttr[RangeCheckAttr]
"""A predicate is true where all of its checks are. An empty one is always true."""


def parse_predicate(parser: AttrParser) -> PredicateAttr:
    """Parse `true`, or range checks with `and` between them."""
    if parser.parse_optional_keyword("true"):
        return ArrayAttr([])
    checks = [RangeCheckAttr.parse_short(parser)]
    while parser.parse_optional_keyword("and"):
        checks.append(RangeCheckAttr.parse_short(parser))
    return ArrayAttr(checks)


def format_predicate(predicate: PredicateAttr) -> str:
    return " and ".join(check.format_short() for check in predicate) or "true"


def parse_if_clause(parser: AttrParser) -> PredicateAttr:
    """Parse `if` and a predicate. Without the clause, the predicate is empty."""
    return parse_predicate(parser) if parser.parse_optional_keyword("if") else ALWAYS


def format_if_clause(predicate: PredicateAttr) -> str:
    return f" if {format_predicate(predicate)}" if predicate.data else ""


ALWAYS: PredicateAttr = ArrayAttr([])
NO_AXES: AxisGroup = ArrayAttr([])
ATTRIBUTES: list[type[Attribute]] = [
    SizeAttr,
    AxisNameAttr,
    AxisAttr,
    IndexAttr,
    RangeCheckAttr,
    CombinerAttr,
]
