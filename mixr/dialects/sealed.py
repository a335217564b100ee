"""A sealed op holds a function where no walk, pattern or pass can reach it.

The op has no region, so a walk sees one opaque symbol. Whoever reads the function gets a new copy
of it. In text there is no seal: mixr's printer writes the `func.func` that the op holds.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Data, Region
from xdsl.irdl import IRDLOperation, irdl_attr_definition, irdl_op_definition, prop_def, traits_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolOpInterface


@dataclass(frozen=True, eq=False)
class _Contents:
    """Attributes compare by value, and ops by identity. This makes a function compare by value."""

    function: FuncOp

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents):
            return False
        return self.function.is_structurally_equivalent(other.function)

    def __hash__(self) -> int:
        return hash(self.function.sym_name)


@irdl_attr_definition
class _ContentsAttr(Data[_Contents]):
    """Nothing changes the function in it, so the clones of a module can share it."""

    name = "mixr.contents"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> _Contents:
        parser.raise_error("a sealed function is written as a func.func")

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_symbol_name(self.data.function.sym_name)


@irdl_op_definition
class SealedOp(IRDLOperation):
    name = "mixr.sealed"
    sym_name = prop_def(StringAttr)
    contents = prop_def(_ContentsAttr)
    traits = traits_def(SymbolOpInterface())

    def read(self) -> FuncOp:
        """Return a copy of the function. Changing the copy changes nothing in the module.

        The copy links up to this op, so it can find its module and its callees. No link leads down.
        """
        copy = self.contents.data.function.clone()
        Region(Block([copy])).parent = self
        return copy

    def print(self, printer: Printer) -> None:
        """Print the function after this op's name. Only xDSL's own printer gets here."""
        printer.print_string(" ")
        printer.print_op(self.contents.data.function)


Symbol = FuncOp | SealedOp
"""Either of these stands for a function among the ops of a module."""


def symbol_of(function: FuncOp) -> Symbol:
    """Return the seal that a copy was read from, or else the function itself."""
    around = function.parent_op()
    return around if isinstance(around, SealedOp) else function


def read(symbol: Symbol) -> FuncOp:
    return symbol.read() if isinstance(symbol, SealedOp) else symbol


def peek(symbol: Symbol) -> FuncOp:
    """Return the function with no copy, for a look-up that neither changes it nor hands it on."""
    return symbol.contents.data.function if isinstance(symbol, SealedOp) else symbol


def seal(function: FuncOp) -> None:
    """Put a seal in the function's place in its module."""
    properties = {"sym_name": function.sym_name, "contents": _ContentsAttr(_Contents(function))}
    sealed = SealedOp.create(properties=properties, location=function.location)
    Rewriter.insert_op(sealed, InsertPoint.before(function))
    function.detach()


def unseal(sealed: SealedOp) -> None:
    Rewriter.replace_op(sealed, peek(sealed).clone())
