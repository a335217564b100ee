"""The syntax of symbolic sizes, and the attribute that holds one.

In a type, an axis or an index, a symbolic size stands in square brackets, as in
`<[batch]x[past? + length]x64xf16, ...>`. Elsewhere it is `#migraphx.size<batch*length>`.
"""

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mixr.algebra import sizes
from mixr.support.errors import Error

FUNCTIONS = {"min": sizes.minimum, "max": sizes.maximum, "nonempty": sizes.as_length}


@irdl_attr_definition
class SymbolicSizeAttr(Data[int]):
    """This is a size that depends on symbols. One that does not is a plain integer attribute."""

    name = "migraphx.size"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            return parse_size(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{sizes.format_bare(self.data)}>")


def substitute_loosely(size: int, values: sizes.Values) -> int:
    """Do as `sizes.substitute`, but let a length that was assumed not to be empty be so."""
    try:
        return sizes.substitute(size, values)
    except sizes.Unfit:
        return sizes.substitute(sizes.drop_assumptions(size), values)


def parse_optional_bracketed(parser: AttrParser) -> int | None:
    """Parse a size in square brackets, if one comes next."""
    if not parser.parse_optional_punctuation("["):
        return None
    size = parse_size(parser)
    parser.parse_punctuation("]", " after a size")
    return size


def parse_size(parser: AttrParser) -> int:
    start = parser.pos
    try:
        return _parse_sum(parser)
    except Error as error:
        parser.raise_error(error.message, start)


def _parse_sum(parser: AttrParser) -> int:
    size = _parse_product(parser)
    while True:
        if parser.parse_optional_punctuation("+"):
            size += _parse_product(parser)
        elif parser.parse_optional_punctuation("-"):
            size -= _parse_product(parser)
        else:
            return size


def _parse_product(parser: AttrParser) -> int:
    size = _parse_factor(parser)
    while True:
        start = parser.pos
        if parser.parse_optional_punctuation("*"):
            size *= _parse_factor(parser)
        elif keyword := parser.parse_optional_keyword_in(("floordiv", "mod")):
            divisor = _parse_factor(parser)
            if divisor == 0 or not sizes.is_nonnegative(divisor):
                parser.raise_error(f"{keyword} needs a positive divisor, not {divisor}", start)
            size = size % divisor if keyword == "mod" else size // divisor
        else:
            return size


def _parse_factor(parser: AttrParser) -> int:
    start = parser.pos
    if (name := parser.parse_optional_identifier()) in FUNCTIONS:
        args = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: _parse_sum(parser))
        count, wanted = (1, "one size") if name == "nonempty" else (2, "two sizes")
        if len(args) != count:
            parser.raise_error(f"{name} takes {wanted}, not {len(args)}", start)
        return FUNCTIONS[name](*args)
    if name is not None and sizes.is_symbol_name(name):
        return sizes.symbol(name, may_be_zero=bool(parser.parse_optional_punctuation("?")))
    if name is None:
        if parser.parse_optional_punctuation("-"):
            return -_parse_factor(parser)
        if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            return number
        if parser.parse_optional_punctuation("("):
            size = _parse_sum(parser)
            parser.parse_punctuation(")", " in a size")
            return size
    parser.raise_error("expected a size: a symbol, an integer or '('", start)
