"""Read, check and print MLIR text. Every error becomes one message with its location."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import DiagnosticException

from mixr import plugins
from mixr.dialects import functions, host, simt
from mixr.dialects.migraphx.conversions import ZERO_EXTEND
from mixr.dialects.references import seal_references
from mixr.dialects.sealed import Symbol, peek
from mixr.dialects.signature import read_overwrites
from mixr.dialects.syntax import get_attr, location_of
from mixr.dialects.verify_dims import verify_symbols
from mixr.frontend.mlir import parser
from mixr.frontend.mlir.locations import WrittenLocations
from mixr.frontend.mlir.printer import text_of as text_of
from mixr.frontend.mlir.quoted import unquote_functions
from mixr.frontend.mlir.text import normalize, read_text
from mixr.frontend.mlir.unnamed import name_open_lengths
from mixr.frontend.mlir.upgrade import upgrade
from mixr.frontend.mlir.zero_extension import expand_zero_extensions
from mixr.support import limits
from mixr.support.errors import Error, report_resource_errors

ErrorHandler = Callable[[Error], None]
CALL_WITHOUT_TRAITS = replace(CallOp.get_irdl_definition(), traits=traits_def())
"""The trait of a call searches the whole module for each callee, and knows no sealed function."""


def parse(
    text: str,
    name: str = "<text>",
    first_line: int = 1,
    report: ErrorHandler | None = None,
    *,
    keep_all_locations: bool = False,
) -> ModuleOp:
    """Return a verified module with its references sealed.

    `name` and `first_line` say where the text is from. Errors in the text point at the text. After
    that, an op takes the place in its `loc(...)` if that file is here, or with `keep_all_locations`.
    """
    with report_resource_errors(name):
        (limits.TEXT if text.isascii() else limits.WIDE_TEXT).check(len(text), "this text", name)
        text = normalize(text)
        if re.fullmatch(r"(?://.*+|\s++)*+", text):
            raise Error("there is no MLIR here: the input is empty", name)
        module = parser.parse_module(text, name, first_line, written := WrittenLocations())
        unquote_functions(module, name, written)
        upgrade(module)
        if "?" in text:
            name_open_lengths(module)
        if check(module, report):
            written.apply(module, keep_all_locations)
            if ZERO_EXTEND in text or "zero_extend" in text:
                expand_zero_extensions(module)
            seal_references(module)
    return module


def read(path: str | Path) -> ModuleOp:
    return parse(*read_text(path))


def check(module: ModuleOp, report: ErrorHandler | None = None) -> bool:
    """Verify each op, inner ones first, and that each value is defined before its use.

    With `report`, each outer op's first error goes there and is not raised. The result says whether
    there was none.
    """

    @cache
    def list_functions(around: Operation) -> dict[str, Symbol]:
        return {
            get_attr(op, "sym_name"): op for op in around.regions[0].ops if isinstance(op, Symbol)
        }

    def verify_call(call: CallOp) -> None:
        CALL_WITHOUT_TRAITS.verify(call)
        if call.next_op is None:
            raise Error("func.call ends its block, but is not a terminator")
        around = call.parent_op()
        while around and not isinstance(around, ModuleOp):
            around = around.parent_op()
        assert around
        name = call.callee.root_reference.data
        callee = (
            SymbolTable.lookup_symbol(call, call.callee)
            if call.callee.nested_references
            else list_functions(around).get(name)
        )
        if not isinstance(callee, Symbol):
            raise Error(f"there is no function {call.callee} to call")
        functions.expect_fit(call, peek(callee))

    def visit(op: Operation, visible: set[SSAValue]) -> None:
        if isinstance(op, FuncOp):
            verify_symbols(op)
            read_overwrites(op)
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
            if isinstance(op, CallOp):
                verify_call(op)
            else:
                op.verify(verify_nested_ops=False)
            if isinstance(op, FuncOp) and simt.is_kernel(op):
                simt.verify_kernel(op)
        except DiagnosticException as error:
            raise Error(f"{op.name} {parser.summarize_error(error)}", location_of(op)) from None
        except Error as error:
            raise error.at(location_of(op)) from None
        except Exception as error:
            if bug := plugins.explain_error(error):
                raise bug from error
            if op.dialect_name() in ("scf", "memref"):  # xDSL's verifiers of these raise anything.
                message = f"{op.name} is not valid: {parser.summarize_error(error)}"
                raise Error(message, location_of(op)) from None
            raise

    if report is None:
        visit(module, set())
        host.verify_plans(module)
        return True
    is_valid = True
    for op in module.ops:
        try:
            visit(op, set())
        except Error as error:
            report(error)
            is_valid = False
    if not is_valid:
        return False
    try:
        host.verify_plans(module)
    except Error as error:
        report(error)
        return False
    return True
