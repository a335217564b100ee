"""The `specialize` pass gives symbols their values, which turns a graph into one with static shapes."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from mixr.algebra import sizes
from mixr.dialects import dims, functions
from mixr.dialects.migraphx import Shaped
from mixr.dialects.references import unseal
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import to_attr


@dataclass(frozen=True)
class Specialize(ModulePass):
    """Put numbers in place of a graph's symbols."""

    name = "specialize"

    sizes: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pairs = (entry.split("=") for entry in self.sizes)
        specialize_module(op, {name: int(value) for name, value in pairs})


def specialize_module(module: ModuleOp, values: sizes.Values) -> None:
    """Specialize each graph of a module, and its reference."""
    with unseal(module):
        for function in functions.functions(module):
            specialize_function(function, values)


def specialize_function(function: FuncOp, values: sizes.Values) -> None:
    def replace(attribute: Attribute) -> Attribute:
        if isinstance(attribute, SymbolicSizeAttr):
            return to_attr(sizes.substitute(attribute.data, values))
        if isinstance(attribute, Shaped) and attribute.is_symbolic:
            shape = [sizes.substitute(n, values) for n in attribute.shape]
            strides = [sizes.substitute(n, values) for n in attribute.strides]
            return Shaped.of(shape, attribute.dtype, strides)
        if isinstance(attribute, ArrayAttr):
            return ArrayAttr(map(replace, attribute.data))
        return attribute

    ranges, requirements = dims.read_ranges(function), dims.read_requirements(function)
    for value in function.args:
        Rewriter.replace_value_with_new_type(value, replace(value.type))
    for op in function.body.walk():
        op.properties = {name: replace(each) for name, each in op.properties.items()}
        for value in op.results:
            Rewriter.replace_value_with_new_type(value, replace(value.type))
    inputs, outputs = function.function_type.inputs, function.function_type.outputs
    function.function_type = FunctionType.from_lists(
        [*map(replace, inputs)], [*map(replace, outputs)]
    )
    for name in dims.DIMS, dims.REQUIRES:
        function.attributes.pop(name, None)
    if left := {name: each for name, each in ranges.items() if name not in values}:
        dims.write_ranges(function, left)
        dims.add_requirements(function, (sizes.substitute(n, values) for n in requirements))
