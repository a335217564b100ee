"""xDSL's parser, with our dialects, our limits, and its slow or wrong corners mended."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from xdsl.context import Context
from xdsl.dialects import builtin, func, scf
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    UnknownLoc,
)
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRLexer

from mixr.dialects import arithmetic, host, kernel, mhal, migraphx, simt
from mixr.frontend.mlir.text import surroundings
from mixr.support import limits
from mixr.support.errors import Error

REWORDED = {
    "Could not parse entire input!": "expected an op",
    "End of file reached before closing string literal.": "this string is not closed on its line",
    " in block definition": "expected an op or '}'; if this is a log line, remove it",
}
WIDEST_INTEGER = 128


def _is_splat(dense: DenseIntOrFPElementsAttr) -> bool:
    data = dense.data.data
    return data == data[: dense.get_element_type().compile_time_size] * len(dense)


# xDSL compares values, so that it would print [0.0, -0.0] as a splat of 0.0.
DenseIntOrFPElementsAttr.is_splat = _is_splat  # pyright: ignore[reportAttributeAccessIssue]
# xDSL's own pattern takes exponential time to find that a string is never closed.
MLIRLexer._unescaped_characters_regex = re.compile(  # pyright: ignore[reportPrivateUsage]
    r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
)
# Its own keeps a place to go back to for each comment.
MLIRLexer._whitespace_regex = re.compile(  # pyright: ignore[reportPrivateUsage]
    r"(?://[^\n]*+|\s++)*+", re.ASCII
)
# It searches the whole module for each call. `mlir.check` does this with one search.
func.CallOpSymbolUserOpInterface.verify = lambda self, op: None


class _Context(Context):
    """Attributes and types of other dialects, such as rocMLIR's for a chip's features, are kept as text."""

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        return super().get_optional_attr(name) or (_foreign(name, False) if "." in name else None)

    def get_optional_type(self, name: str) -> Any:
        is_foreign = "." in name and not self.get_optional_dialect(name.partition(".")[0])
        return _foreign(name, True) if is_foreign else super().get_optional_type(name)


@cache
def _foreign(name: str, is_type: bool) -> type[Attribute]:
    return builtin.UnregisteredAttr.with_name_and_type(name, is_type)


@cache
def context() -> Context:
    loops = Dialect("scf", [scf.ForOp, scf.IfOp, scf.YieldOp])
    ours = (migraphx.MIGraphX, kernel.Kernel, simt.Simt, host.Host, mhal.Mhal)
    result = _Context()
    for dialect in (builtin.Builtin, func.Func, loops, *ours):
        result.load_dialect(dialect)
    for dialect in arithmetic.Arith, arithmetic.Math, arithmetic.Vector:
        result.load_dialect(dialect)
    return result


class _Places:
    """Lines and columns, counted on from the last position that was asked for."""

    def __init__(self, source: str, name: str, line: int):
        self.source, self.file = source, StringAttr(name)
        self.start = self.last = 0, line, 0

    def location(self, position: int) -> FileLineColLoc:
        known, line, line_start = self.last if self.last[0] <= position else self.start
        line += self.source.count("\n", known, position)
        line_start = self.source.rfind("\n", known, position) + 1 or line_start
        self.last = position, line, line_start
        return FileLineColLoc(self.file, IntAttr(line), IntAttr(position - line_start + 1))

    def text(self, position: int) -> str:
        at = self.location(position)
        return f"{at.filename.data}:{at.line.data}:{at.column.data}"


def _nesting(method: Callable[..., Any]) -> Any:
    def counted(self: "_Parser", *arguments: Any) -> Any:
        self.depth += 1
        try:
            if self.depth > limits.NESTING.maximum:
                limits.NESTING.check(self.depth, "this module", self.place(self.pos))
            return method(self, *arguments)
        finally:
            self.depth -= 1

    return counted


class _Parser(Parser):
    """Each op gets its place, `loc(...)` is skipped, and hex floats are read as bits."""

    def __init__(self, text: str, places: _Places):
        self.places, self.place, self.depth = places, places.text, 0
        self.inner_aliases: dict[str, int] = {}
        super().__init__(context(), text, places.file.data)

    parse_optional_attribute = _nesting(Parser.parse_optional_attribute)
    parse_optional_region = _nesting(Parser.parse_optional_region)
    _parse_tensor_literal = _nesting(Parser._parse_tensor_literal)  # pyright: ignore

    @_nesting
    def _parse_optional_builtin_type(self) -> Any:
        start, type = self.pos, super()._parse_optional_builtin_type()
        if isinstance(type, builtin.IntegerType) and type.bitwidth > WIDEST_INTEGER:
            raise Error(f"{type} is wider than any integer that mixr reads", self.place(start))
        return type

    def _parse_alias_def(self) -> None:
        """Aliases of aliases can stand for more than could ever be printed."""
        start, name = self.pos, self._current_token.text
        super()._parse_alias_def()
        if not isinstance(self.attribute_aliases[name], UnknownLoc):
            used = re.findall(r"[#!][\w.$-]+", self.places.source[start : self.pos])
            self.inner_aliases[name] = sum(1 + self.inner_aliases.get(x, -1) for x in used)
            limits.ALIASES.check(self.inner_aliases[name], name, self.place(start))

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        """A splat holds its one element, and not a copy for each place."""
        start = self.pos
        splat = re.compile(r'<\s*(?:"0x\w{2,16}"|[^\[">]+)\s*>').match(self.places.source, start)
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

    def _skip(self, opening: str, closing: str, what: str) -> None:
        depth = 0
        while token := self._consume_token().text:
            depth += (token == opening) - (token == closing)
            if not depth:
                return
        self.raise_error(f"this {what}{opening} is never closed")

    def parse_optional_location(self) -> Any:
        if not self.parse_optional_keyword("loc"):
            return None
        self._skip("(", ")", "loc")
        return UnknownLoc()

    def _parse_external_resources(self) -> None:
        """Such as the pipeline that MLIR adds to the reproducer of a crash."""
        self._skip("{", "}", "external_resources: ")

    def parse_operation(self) -> Operation:
        start = self.pos
        location = self.places.location(start)
        try:
            op = super().parse_operation()
        except (OverflowError, struct.error):
            raise Error("a constant does not fit its type", self.place(start)) from None
        except (ParseError, Error, MemoryError, RecursionError):
            raise
        except Exception as fault:  # xDSL meets much bad input with an assertion.
            raise Error(first_line(fault), self.place(start)) from None
        op.location = location
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        found = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        if found is None:
            start = self.lexer.input.content.rfind(name, 0, self.pos)
            around = "." not in name and surroundings(self.lexer.input.content, max(start, 0))
            raise Error(around or f"unknown op '{name}'", self.place(max(start, 0)))
        return found

    def resolve_operand(self, operand: Any, type: Any) -> SSAValue:
        name = operand.span.text[1:]
        if name not in self.ssa_values:
            raise Error(f"%{name} is used but not defined", self.place(operand.span.start))
        return super().resolve_operand(operand, type)

    class _TensorLiteralElement(Parser._TensorLiteralElement):  # pyright: ignore
        def to_type(self, parser: Any, type: Any) -> Any:
            is_bits = self.span.text.startswith("0x") and isinstance(self.value, int)
            if is_bits and isinstance(type, builtin.AnyFloat):
                bits = self.value.to_bytes(type.compile_time_size, "little")  # pyright: ignore
                return next(type.iter_unpack(bits))
            return super().to_type(parser, type)


def first_line(fault: Exception) -> str:
    if "set_int_max_str_digits" in str(fault):
        return "a number here has thousands of digits"
    return " ".join(str(fault).split("\n\n")[0].split())[:400] or "this cannot be read"


def parse_module(text: str, name: str, line: int) -> ModuleOp:
    """Not yet verified. The text starts at that line of the file."""
    places, parser = _Places(text, name, line), None
    _refuse_excess(text, name, places)
    try:
        module = (parser := _Parser(text, places)).parse_module()
    except ParseError as fault:
        message = REWORDED.get(fault.msg, fault.msg)
        message = surroundings(text, fault.span.start) or message[:1].lower() + message[1:400]
        raise Error(message, places.text(fault.span.start)) from None
    except (Error, MemoryError, RecursionError):
        raise
    except Exception as fault:
        raise Error(first_line(fault), places.text(parser.pos if parser else 0)) from None
    module.location = places.location(0)
    return module


def _refuse_excess(text: str, name: str, places: _Places) -> None:
    """From a quick look, since parsing as far as a limit would take minutes."""

    def count(pattern: str, limit: limits.Limit) -> int:
        return sum(1 for _ in islice(in_code(pattern), limit.maximum + 1))

    def in_code(pattern: str) -> Iterator[re.Match[str]]:
        for found in re.finditer(pattern, text):
            before = text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
            if "//" not in before and not before.count('"') % 2:
                yield found

    limits.LIST_ITEMS.check(text.count(","), "this text", name)
    if text.count("=") > limits.GRAPH_OPS.maximum:
        for dialect, limit in ("migraphx", limits.GRAPH_OPS), ("[a-z]++", limits.TEXT_OPS):
            limit.check(count(rf'=\s*+"?{dialect}\.', limit), "this module", name)
    for found in in_code(rf"x[\d?]++(?:x[\d?]++){{{limits.RANK.maximum - 1}}}"):
        limits.RANK.check(limits.RANK.maximum + 1, "this type", places.text(found.start()))
