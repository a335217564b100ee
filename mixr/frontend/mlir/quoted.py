"""Beside loop nests, a sealed function is written as strings, which upstream's tools carry along.

    func.func private @f_reference() attributes {mixr.quoted = [
      "func.func @f_reference(%x: !migraphx.shaped<4xf32, 1>) -> ... {",
      ...
    ]}

So a module has no op or type that `mlir-opt` does not know, and `mixr verify` still finds the graph.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.printer import Printer
from xdsl.rewriter import Rewriter

from mixr.dialects.syntax import get_attr, location_of
from mixr.frontend.mlir import parser
from mixr.frontend.mlir.locations import WrittenLocations
from mixr.support.errors import Error

QUOTED = "mixr.quoted"


def print_quoted(printer: Printer, name: str, text: str) -> None:
    """Print the declaration that holds a function's text, with a line for each of its lines."""
    printer.print_string("func.func private ")
    printer.print_symbol_name(name)
    printer.print_string(f"() attributes {{{QUOTED} = [")
    with printer.indented():
        for i, line in enumerate(text.removesuffix("\n").split("\n")):
            printer.print_string(",\n" if i else "\n")
            printer.print_string(f'"{"".join(map(_escape, line.encode()))}"')
    printer.print_string("\n]}")


def _escape(byte: int) -> str:
    if chr(byte) in '"\\':
        return f"\\{chr(byte)}"
    return chr(byte) if 0x20 <= byte < 0x7F else f"\\{byte:02X}"


def unquote_functions(module: ModuleOp, file: str, written: WrittenLocations) -> None:
    """Put each quoted function in the place of the declaration that holds it."""
    for op in list(module.ops):
        if isinstance(op, ModuleOp):
            unquote_functions(op, file, written)
        elif isinstance(op, FuncOp) and QUOTED in op.attributes:
            Rewriter.replace_op(op, _unquote(op, file, written))


def _unquote(holder: FuncOp, file: str, written: WrittenLocations) -> FuncOp:
    lines, name = get_attr(holder, QUOTED), holder.sym_name.data
    if isinstance(lines, tuple) and all(isinstance(line, str) for line in lines):
        first_line = int((location_of(holder) or "").split(":")[-2]) + 1
        match list(parser.parse_module("\n".join(lines), file, first_line, written).ops):
            case [FuncOp() as function] if function.sym_name.data == name:
                function.detach()
                return function
            case _:
                pass
    raise Error(f"{QUOTED} must list the lines of the one function @{name}", location_of(holder))
