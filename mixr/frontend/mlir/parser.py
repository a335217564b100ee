"""The parser is xDSL's, subclassed to keep mixr's limits and to mend its slow or wrong corners."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp, TensorType, UnknownLoc
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)
from xdsl.parser import Parser, ParserState
from xdsl.parser.affine_parser import AffineParser
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Input, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from mixr import plugins
from mixr.dialects.host.tables import read_rows
from mixr.dialects.sealed import SealedOp
from mixr.frontend.mlir.context import make_context
from mixr.frontend.mlir.locations import LineCounter, Mention, WrittenLocations, read_mentions
from mixr.frontend.mlir.text import diagnose_surroundings
from mixr.frontend.mlir.upgrade import RELEASED_OPS
from mixr.frontend.mlir.upgrade.kernel import find_released_syntax
from mixr.support import limits
from mixr.support.errors import Error

REWORDED = {
    "Could not parse entire input!": "expected an op",
    "End of file reached before closing string literal.": "this string is not closed on its line",
    " in block definition": "expected an op or '}'; if this is a log line, remove it",
}
WIDEST_INTEGER = 128
SCALING_KINDS = {
    "*": AffineBinaryOpKind.Mul,
    "mod": AffineBinaryOpKind.Mod,
    "floordiv": AffineBinaryOpKind.FloorDiv,
    "ceildiv": AffineBinaryOpKind.CeilDiv,
}
HEX_BOOLEANS = re.compile(
    r'<\s*"0x(?P<digits>(?:[0-9A-Fa-f]{2})++)"\s*>\s*:\s*(?P<type>\w+<[\dx]*i1>)'
)


class _Lexer(MLIRLexer):
    """This lexer's patterns never backtrack.

    xDSL's take exponential time on a string that is never closed, and memory for each comment.
    """

    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')
    _whitespace_regex = re.compile(r"(?://[^\n]*+|\s++)*+", re.ASCII)

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        """Take escaped UTF-8, which every printer writes, for a string. xDSL takes it for bytes."""
        token = super()._lex_string_literal(start_pos)
        if token.kind == MLIRTokenKind.BYTES_LIT and isinstance(token.span, StringLiteral):
            with suppress(UnicodeDecodeError):
                token.span.bytes_contents.decode()
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


class _SemiAffineParser(AffineParser):
    """This parser also multiplies and divides by a symbol, as MLIR's does."""

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        if binop.text == "*" and rhs.used_dims():
            lhs, rhs = rhs, lhs
        has_symbol = any(isinstance(node, AffineSymExpr) for node in rhs.dfs())
        if has_symbol and not rhs.used_dims() and binop.text in SCALING_KINDS:
            return AffineBinaryOpExpr(SCALING_KINDS[binop.text], lhs, rhs)
        return super()._create_binop_expr(lhs, rhs, binop)


def _limit_nesting(method: Callable[..., Any]) -> Any:
    def counted(self: "_Parser", *arguments: Any) -> Any:
        self.depth += 1
        try:
            if self.depth > limits.NESTING.maximum:
                limits.NESTING.check(self.depth, "this module", self.lines.describe(self.pos))
            return method(self, *arguments)
        finally:
            self.depth -= 1

    return counted


class _Parser(Parser):
    """This parser gives each op its place, keeps to mixr's limits, and reads hex floats as bits."""

    def __init__(self, lines: LineCounter, written: WrittenLocations):
        super().__init__(make_context(), "")
        self._parser_state = ParserState(_Lexer(Input(lines.source, lines.file.data)))
        self.lines, self.written, self.depth = lines, written, 0
        self.inner_aliases: dict[str, int] = {}
        self.last_location: list[Mention] = []
        self.last_location_end = -1

    parse_optional_attribute = _limit_nesting(Parser.parse_optional_attribute)
    parse_optional_region = _limit_nesting(Parser.parse_optional_region)
    _parse_tensor_literal = _limit_nesting(Parser._parse_tensor_literal)  # pyright: ignore

    @_limit_nesting
    def _parse_optional_builtin_type(self) -> Any:
        start, type = self.pos, super()._parse_optional_builtin_type()
        if isinstance(type, builtin.IntegerType) and type.bitwidth > WIDEST_INTEGER:
            raise Error(
                f"{type} is wider than any integer that mixr reads", self.lines.describe(start)
            )
        return type

    def parse_affine_map(self) -> AffineMap:
        return _SemiAffineParser(self._parser_state).parse_affine_map()

    def _parse_alias_def(self) -> None:
        """Limit what an alias expands to, since aliases of aliases can stand for too much to print."""
        start, name = self.pos, self._current_token.text
        super()._parse_alias_def()
        if self.last_location_end == self.pos:
            self.written.of_aliases[name] = self.last_location
        if not isinstance(self.attribute_aliases[name], UnknownLoc):
            used = re.findall(r"[#!][\w.$-]+", self.lines.source[start : self.pos])
            self.inner_aliases[name] = sum(1 + self.inner_aliases.get(x, -1) for x in used)
            limits.ALIASES.check(self.inner_aliases[name], name, self.lines.describe(start))

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        """Parse a constant. A splat holds its one element, and not a copy for each position."""
        start = self.pos
        if type is None and (packed := self._parse_optional_packed_booleans()) is not None:
            return packed
        if type is None and (listed := read_rows(self.lines.source, start)) is not None:
            self._resume_from(listed[1])
            return listed[0]
        splat = re.compile(r'<\s*(?:"0x\w{2,16}"|[^\[">]+)\s*>').match(self.lines.source, start)
        if type is not None or not splat:
            return super().parse_dense_int_or_fp_elements_attr(type)
        self._resume_from(splat.end())
        self.parse_punctuation(":", " in dense attribute")
        whole, end = self._parse_dense_literal_type(), self.pos
        digits = len(splat[0].strip("<> \t\n")) - len('"0x"')
        is_one = '"' not in splat[0] or digits == 2 * whole.element_type.compile_time_size
        is_one = is_one and math.prod(whole.get_shape()) > 0
        self._resume_from(start)
        held = TensorType(whole.element_type, [1]) if is_one else whole
        data = super().parse_dense_int_or_fp_elements_attr(held).data
        self._resume_from(end)
        return DenseIntOrFPElementsAttr(whole, data)

    def _parse_optional_packed_booleans(self) -> DenseIntOrFPElementsAttr | None:
        """Parse i1 elements in hex with a bit for each, as MLIR 19 prints them. xDSL expects bytes."""
        start = self.pos
        if not (found := HEX_BOOLEANS.match(self.lines.source, start)):
            return None
        self._resume_from(found.start("type"))
        type, data = self._parse_dense_literal_type(), bytes.fromhex(found["digits"])
        count = math.prod(type.get_shape())
        if len(data) != math.ceil(count / 8):
            self._resume_from(start)
            return None
        bits = [data[i // 8] >> i % 8 & 1 for i in range(count)]
        return DenseIntOrFPElementsAttr.from_list(cast(Any, type), bits)

    def _take_balanced(self, opening: str, closing: str, what: str) -> list[MLIRToken]:
        """Consume an opening bracket and every token up to its closing one."""
        tokens, depth = [], 0
        while (token := self._consume_token()).text:
            tokens.append(token)
            if token.text == opening:
                depth += 1
            elif token.text == closing:
                depth -= 1
            if not depth:
                return tokens
        self.raise_error(f"this {what}{opening} is never closed")

    def parse_optional_location(self) -> Any:
        """Note what a location mentions. xDSL would refuse an alias that is defined later."""
        if not self.parse_optional_keyword("loc"):
            return None
        self.last_location = read_mentions(self._take_balanced("(", ")", "loc"))
        self.last_location_end = self.pos
        return UnknownLoc()

    def _parse_external_resources(self) -> None:
        """Skip them. One example is the pipeline that MLIR adds to the reproducer of a crash."""
        self._take_balanced("{", "}", "external_resources: ")

    def parse_operation(self) -> Operation:
        self.parse_optional_keyword(SealedOp.name)  # xDSL's own printer shows the seal.
        start = self.pos
        location = self.lines.locate(start)
        try:
            op = super().parse_operation()
        except (OverflowError, struct.error):
            raise Error("a constant does not fit its type", self.lines.describe(start)) from None
        except (ParseError, Error, MemoryError, RecursionError):
            raise
        except Exception as error:  # xDSL meets much bad input with an assertion.
            raise _explain(error, self.lines.describe(start)) from None
        op.location = location
        if self.last_location_end == self.pos:
            self.written.by_place[location] = self.last_location
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        found = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        found = found or RELEASED_OPS.get(name)
        if found is None:
            start = max(self.lines.source.rfind(name, 0, self.pos), 0)
            raise Error(self._describe_unknown_op(name, start), self.lines.describe(start))
        return find_released_syntax(found, self.lines.source, self.pos)

    def _describe_unknown_op(self, name: str, position: int) -> str:
        dialect, dot, _ = name.partition(".")
        if not dot:
            return diagnose_surroundings(self.lines.source, position) or f"unknown op '{name}'"
        if self.ctx.get_optional_dialect(dialect):
            return f"unknown op '{name}'"
        return f"unknown op '{name}'; if a plug-in defines the dialect '{dialect}', load it"

    def resolve_operand(self, operand: Any, type: Any) -> SSAValue:
        name = operand.span.text[1:]
        if name not in self.ssa_values:
            raise Error(f"%{name} is used but not defined", self.lines.describe(operand.span.start))
        return super().resolve_operand(operand, type)

    class _TensorLiteralElement(Parser._TensorLiteralElement):  # pyright: ignore
        def to_type(self, parser: Any, type: Any) -> Any:
            is_bits = self.span.text.startswith("0x") and isinstance(self.value, int)
            if is_bits and isinstance(type, builtin.AnyFloat):
                bits = self.value.to_bytes(type.compile_time_size, "little")  # pyright: ignore
                return next(type.iter_unpack(bits))
            return super().to_type(parser, type)


def summarize_error(error: Exception) -> str:
    """Return the first paragraph of an exception's text, on one line."""
    if "set_int_max_str_digits" in str(error):
        return "a number here has thousands of digits"
    return " ".join(str(error).split("\n\n")[0].split())[:400] or "this cannot be read"


def _explain(error: Exception, location: str) -> Error:
    """Blame a plug-in for a bug in its code, and the text for anything else."""
    if not isinstance(error, DiagnosticException) and (bug := plugins.explain_error(error)):
        return Error(f"{bug.message}, while reading {location}", bug.location)
    return Error(summarize_error(error), location)


def parse_module(
    text: str, name: str, first_line: int, written: WrittenLocations | None = None
) -> ModuleOp:
    """Parse a module without verifying it. Each op's location is its place in the text."""
    lines, parser = LineCounter(text, name, first_line), None
    _refuse_excess(text, name, lines)
    try:
        parser = _Parser(lines, written or WrittenLocations())
        module = parser.parse_module()
    except ParseError as error:
        message = REWORDED.get(error.msg, error.msg)
        message = message[:1].lower() + message[1:400]
        start = error.span.start
        raise Error(diagnose_surroundings(text, start) or message, lines.describe(start)) from None
    except (Error, MemoryError, RecursionError):
        raise
    except Exception as error:
        raise _explain(error, lines.describe(parser.pos if parser else 0)) from None
    if mentions := parser.written.by_place.get(module.location):
        parser.written.by_place[lines.locate(0)] = mentions
    module.location = lines.locate(0)
    return module


def _refuse_excess(text: str, name: str, lines: LineCounter) -> None:
    """Check the limits by a quick scan, since parsing as far as one would take minutes."""

    def count(pattern: str, limit: limits.Limit) -> int:
        return sum(1 for _ in islice(find_in_code(pattern), limit.maximum + 1))

    def find_in_code(pattern: str) -> Iterator[re.Match[str]]:
        for found in re.finditer(pattern, text):
            before = text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
            if "//" not in before and not before.count('"') % 2:
                yield found

    limits.LIST_ITEMS.check(text.count(","), "this text", name)
    if text.count("=") > limits.GRAPH_OPS.maximum:
        for dialect, limit in ("migraphx", limits.GRAPH_OPS), ("[a-z]++", limits.TEXT_OPS):
            limit.check(count(rf'=\s*+"?{dialect}\.', limit), "this module", name)
    for found in find_in_code(rf"x[\d?]++(?:x[\d?]++){{{limits.RANK.maximum - 1}}}"):
        limits.RANK.check(limits.RANK.maximum + 1, "this type", lines.describe(found.start()))
