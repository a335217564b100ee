"""The `mhal` dialect has the two ops that rocMLIR's harness wrappers use."""

from typing import Self

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer


@irdl_attr_definition
class Token(ParametrizedAttribute, TypeAttribute):
    name = "mhal.token"


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """A launch calls the kernel for `callee`, which is its clone in a nested module if it has one."""

    name = "mhal.launch"
    callee = prop_def(SymbolRefAttr)
    arguments = var_operand_def()
    token = result_def(Token)
    outputs = var_result_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        callee = SymbolRefAttr(parser.parse_symbol_name())
        operands = parser.parse_op_args_list()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        start = parser.pos
        signature = parser.parse_function_type()
        return cls.create(
            operands=parser.resolve_operands(operands, signature.inputs.data, start),
            result_types=[Token(), *signature.outputs.data],
            properties={"callee": callee},
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.callee} ")
        printer.print_operands(self.operands)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.outputs.types)


@irdl_op_definition
class AwaitOp(IRDLOperation):
    name = "mhal.await"
    token = operand_def(Token)
    assembly_format = "$token attr-dict `:` type($token)"


Mhal = Dialect("mhal", [LaunchOp, AwaitOp], [Token])
