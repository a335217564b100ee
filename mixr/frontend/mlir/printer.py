"""The printer writes a module as MLIR text that reads back as the same module."""

import io

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, LocationAttr, ModuleOp, UnknownLoc, i1
from xdsl.dialects.vector import ShuffleOp
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from mixr.dialects import functions
from mixr.dialects.nests import is_nest
from mixr.dialects.sealed import SealedOp, peek
from mixr.dialects.syntax import is_splat
from mixr.frontend.mlir.quoted import print_quoted
from mixr.support.errors import Error

LONGEST_DECIMAL_LIST = 100
"""xDSL prints a longer constant in hex."""


class _MlirPrinter(Printer):
    """This printer shows a sealed function as a plain one, and keeps the sign of each zero."""

    def __init__(self, stream: io.StringIO, generic: bool, debuginfo: bool, quotes_sealed: bool):
        super().__init__(stream, print_generic_format=generic)
        self.prints_locations, self.quotes_sealed = debuginfo, quotes_sealed

    def print_op(self, op: Operation) -> None:
        generic = self.print_generic_format
        # The generic form of a shuffle's mask differs between MLIR's versions. All read this one.
        self.print_generic_format = generic and not isinstance(op, ShuffleOp)
        if isinstance(op, SealedOp) and self.quotes_sealed:
            print_quoted(self, op.sym_name.data, text_of(peek(op)))
        else:
            super().print_op(peek(op) if isinstance(op, SealedOp) else op)
        self.print_generic_format = generic
        if self.prints_locations:
            self.print_string(" ")
            self.print_attribute(_find_location(op))

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, DenseIntOrFPElementsAttr) or not _is_misprinted(attribute):
            super().print_attribute(attribute)
            return
        self.print_string("dense<")
        if len(attribute) > LONGEST_DECIMAL_LIST and attribute.get_element_type() != i1:
            self.print_string(f'"0x{attribute.data.data.hex().upper()}"')
        else:
            attribute._print_dense_list(attribute.get_values(), attribute.get_shape(), self)
        self.print_string("> : ")
        self.print_attribute(attribute.get_type())


def _find_location(op: Operation | None) -> LocationAttr:
    """Return an op's location. One that a pass made without any takes that of the op around it."""
    while op is not None and isinstance(op.location, UnknownLoc):
        op = op.parent_op()
    return UnknownLoc() if op is None else op.location


def _is_misprinted(dense: DenseIntOrFPElementsAttr) -> bool:
    """Return whether xDSL would print a constant wrongly.

    It takes [0.0, -0.0] for a splat, and its hex for i1 has a byte where MLIR 19 wants a bit.
    """
    if not len(dense) or is_splat(dense):
        return False
    return dense.get_element_type() == i1 or all(value == 0 for value in dense.iter_values())


def text_of(op: Operation, generic: bool = False, debuginfo: bool = False) -> str:
    """Print a module or another op. With `debuginfo`, each op ends with its `loc(...)`."""
    stream = io.StringIO()
    has_nests = isinstance(op, ModuleOp) and any(map(is_nest, functions.symbols(op)))
    try:
        _MlirPrinter(stream, generic, debuginfo, has_nests).print_op(op)
    except UnicodeEncodeError as error:
        raise Error(f"'{error.object[:80]}' cannot go in a module, since it is not UTF-8") from None
    return stream.getvalue() + "\n"
