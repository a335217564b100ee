"""Read, check and print MLIR text. Every fault becomes one message with its place."""

import bisect
import io
import re
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from xdsl.context import Context
from xdsl.dialects import builtin, func, scf
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.mlir_lexer import MLIRLexer

from mixr.dialects import arithmetic, host, kernel, mhal, migraphx, simt
from mixr.dialects.syntax import place_of
from mixr.errors import Error
from mixr.frontend.text import plain, read_text, surroundings

Report = Callable[[Error], None]
REWORDED = {
    "Could not parse entire input!": "expected an op",
    "End of file reached before closing string literal.": "this string is not closed on its line",
}


def _is_splat(dense: DenseIntOrFPElementsAttr) -> bool:
    data = dense.data.data
    return data == data[: dense.get_element_type().compile_time_size] * len(dense)


# xDSL compares values, so that it would print [0.0, -0.0] as a splat of 0.0.
DenseIntOrFPElementsAttr.is_splat = _is_splat  # pyright: ignore[reportAttributeAccessIssue]
# xDSL's own pattern takes exponential time to find that a string is never closed.
MLIRLexer._unescaped_characters_regex = re.compile(  # pyright: ignore[reportPrivateUsage]
    r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"'
)


class _Context(Context):
    """Attributes of other dialects, such as rocMLIR's for a chip's features, are kept as text."""

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        return super().get_optional_attr(name) or (_foreign(name) if "." in name else None)


@cache
def _foreign(name: str) -> type[Attribute]:
    return builtin.UnregisteredAttr.with_name_and_type(name, False)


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


class _Parser(Parser):
    """xDSL's parser, with a place on each op, `loc(...)` skipped, and hex floats read as bits."""

    def __init__(self, text: str, name: str, first_line: int):
        self.file, self.first_line = StringAttr(name), first_line
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        super().__init__(context(), text, name)

    def location(self, position: int) -> FileLineColLoc:
        line = bisect.bisect_right(self.line_starts, position) - 1
        column = position - self.line_starts[line] + 1
        return FileLineColLoc(self.file, IntAttr(self.first_line + line), IntAttr(column))

    def place(self, position: int) -> str:
        at = self.location(position)
        return f"{at.filename.data}:{at.line.data}:{at.column.data}"

    def parse_optional_location(self) -> Any:
        if not self.parse_optional_keyword("loc"):
            return None
        depth = 0
        while token := self._consume_token().text:
            depth += (token == "(") - (token == ")")
            if not depth:
                return UnknownLoc()
        self.raise_error("this loc( is never closed")

    def parse_operation(self) -> Operation:
        start = self.pos
        try:
            op = super().parse_operation()
        except (OverflowError, struct.error):
            raise Error("a constant does not fit its type", self.place(start)) from None
        except (ValueError, DiagnosticException) as fault:
            raise Error(_first_line(fault), self.place(start)) from None
        op.location = self.location(start)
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


def _first_line(fault: Exception) -> str:
    return " ".join(str(fault).split("\n\n")[0].split())[:400]


def parse(
    text: str, name: str = "<text>", first_line: int = 1, report: Report | None = None
) -> ModuleOp:
    """A checked module. `name` and `first_line` say where the text is from."""
    text = plain(text)
    if not re.sub(r"//.*", "", text).strip():
        raise Error("there is no MLIR here: the input is empty", name)
    parser = None
    try:
        parser = _Parser(text, name, first_line)
        module = parser.parse_module()
    except ParseError as fault:
        message = REWORDED.get(fault.msg, fault.msg)
        message = surroundings(text, fault.span.start) or message[:1].lower() + message[1:400]
        place = parser.place(fault.span.start) if parser else f"{name}:{first_line}:1"
        raise Error(message, place) from None
    except RecursionError:
        raise Error("the module is nested too deeply", name) from None
    module.location = parser.location(0)
    check(module, report)
    return module


def read(path: str | Path) -> ModuleOp:
    return parse(*read_text(path))


def check(module: ModuleOp, report: Report | None = None) -> None:
    """Verify each op, inner ones first, and that each value is defined before its use.

    With `report`, each outer op's first fault goes there and is not raised.
    """

    def visit(op: Operation, visible: set[SSAValue]) -> None:
        for block in (block for region in op.regions for block in region.blocks):
            inner = visible | set(block.args)
            for child in block.ops:
                visit(child, inner)
                inner.update(child.results)
        if not visible.issuperset(op.operands):
            raise Error(f"{op.name} uses a value that is not defined here", place_of(op))
        try:
            op.verify(verify_nested_ops=False)
        except DiagnosticException as fault:
            raise Error(f"{op.name} {_first_line(fault)}", place_of(op)) from None
        except Error as fault:
            raise Error(fault.message, fault.place or place_of(op)) from None

    if report is None:
        visit(module, set())
        return
    for op in module.ops:
        try:
            visit(op, set())
        except Error as fault:
            report(fault)


def text_of(module: ModuleOp, generic: bool = False) -> str:
    stream = io.StringIO()
    Printer(stream, print_generic_format=generic).print_op(module)
    return stream.getvalue() + "\n"
