"""Read, check and print MLIR text. Every fault becomes one message with its place."""

import io
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp
from xdsl.ir import Operation, SSAValue
from xdsl.printer import Printer
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import DiagnosticException

from mixr.dialects import functions, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.references import seal_references
from mixr.dialects.sealed import Symbol, peek
from mixr.dialects.syntax import get_attr, location_of
from mixr.frontend.mlir import parser
from mixr.frontend.mlir.text import plain, read_text
from mixr.support import limits
from mixr.support.errors import Error, report_resource_errors

Report = Callable[[Error], None]


def parse(
    text: str, name: str = "<text>", first_line: int = 1, report: Report | None = None
) -> ModuleOp:
    """A checked module, its references sealed. `name` and `first_line` say where the text is from."""
    with report_resource_errors(name):
        (limits.TEXT if text.isascii() else limits.WIDE_TEXT).check(len(text), "this text", name)
        text = plain(text)
        if re.fullmatch(r"(?://.*+|\s++)*+", text):
            raise Error("there is no MLIR here: the input is empty", name)
        if check(module := parser.parse_module(text, name, first_line), report):
            seal_references(module)
    return module


def read(path: str | Path) -> ModuleOp:
    return parse(*read_text(path))


def check(module: ModuleOp, report: Report | None = None) -> bool:
    """Verify each op, inner ones first, and that each value is defined before its use.

    With `report`, each outer op's first fault goes there and is not raised. The result says whether
    there was none.
    """

    @cache
    def declared(around: Operation) -> dict[str, Symbol]:
        return {
            get_attr(op, "sym_name"): op for op in around.regions[0].ops if isinstance(op, Symbol)
        }

    def verify_call(call: CallOp) -> None:
        around = call.parent_op()
        while around and not isinstance(around, ModuleOp):
            around = around.parent_op()
        assert around
        name = call.callee.root_reference.data
        callee = (
            SymbolTable.lookup_symbol(call, call.callee)
            if call.callee.nested_references
            else declared(around).get(name)
        )
        if not isinstance(callee, Symbol):
            raise Error(f"there is no function {call.callee} to call")
        functions.expect_fit(call, peek(callee))

    def visit(op: Operation, visible: set[SSAValue]) -> None:
        for block in (block for region in op.regions for block in region.blocks):
            visible.update(inner := list[SSAValue](block.args))
            for child in block.ops:
                visit(child, visible)
                visible.update(child.results)
                inner += child.results
            visible.difference_update(inner)
        if not visible.issuperset(op.operands):
            raise Error(f"{op.name} uses a value that is not defined here", location_of(op))
        try:
            op.verify(verify_nested_ops=False)
            if isinstance(op, CallOp):
                verify_call(op)
            elif isinstance(op, kernel.KernelOp):
                kernel_spec.read(op)  # Only a whole kernel says which axes its indices may name.
        except DiagnosticException as fault:
            raise Error(f"{op.name} {parser.first_line(fault)}", location_of(op)) from None
        except Error as fault:
            raise fault.at(location_of(op)) from None

    if report is None:
        visit(module, set())
        return True
    is_valid = True
    for op in module.ops:
        try:
            visit(op, set())
        except Error as fault:
            report(fault)
            is_valid = False
    return is_valid


def text_of(module: ModuleOp, generic: bool = False) -> str:
    stream = io.StringIO()
    try:
        Printer(stream, print_generic_format=generic).print_op(module)
    except UnicodeEncodeError as fault:
        raise Error(f"'{fault.object[:80]}' cannot go in a module, since it is not UTF-8") from None
    return stream.getvalue() + "\n"
