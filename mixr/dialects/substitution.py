"""Put numbers or other sizes in the place of the symbols in a graph's ops and its signature."""

from xdsl.dialects.builtin import ArrayAttr, FunctionType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mixr.algebra.sizes import Values
from mixr.dialects.migraphx import Shaped
from mixr.dialects.sizes import SymbolicSizeAttr, substitute_loosely
from mixr.dialects.syntax import to_attr


def substitute_attribute(attribute: Attribute, values: Values) -> Attribute:
    if isinstance(attribute, SymbolicSizeAttr):
        return to_attr(substitute_loosely(attribute.data, values))
    if isinstance(attribute, Shaped):
        return attribute.substitute(values)
    if isinstance(attribute, ArrayAttr):
        items = [substitute_attribute(item, values) for item in attribute.data]
        return (
            attribute if all(new is old for new, old in zip(items, attribute)) else ArrayAttr(items)
        )
    return attribute


def substitute_type(value: SSAValue, values: Values) -> None:
    if (type := substitute_attribute(value.type, values)) is not value.type:
        Rewriter.replace_value_with_new_type(value, type)


def substitute_op(op: Operation, values: Values) -> None:
    """Rewrite an op's attributes and the types of its results and of its regions' arguments."""
    op.properties = {name: substitute_attribute(x, values) for name, x in op.properties.items()}
    op.attributes = {name: substitute_attribute(x, values) for name, x in op.attributes.items()}
    for value in *op.results, *(x for region in op.regions for x in region.block.args):
        substitute_type(value, values)


def substitute_arguments(function: FuncOp, values: Values) -> None:
    for argument in function.args:
        substitute_type(argument, values)


def substitute_signature(function: FuncOp, values: Values) -> None:
    inputs, outputs = (
        [substitute_attribute(type, values) for type in types]
        for types in (function.function_type.inputs, function.function_type.outputs)
    )
    function.function_type = FunctionType.from_lists(inputs, outputs)
