"""A model's function says more of its arguments and results than their types.

The inputs have names. Any arguments after them are weights, whose data is kept beside the IR.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from mixr.dialects.functions import tensor_signature
from mixr.dialects.migraphx import TensorOp
from mixr.dialects.syntax import get_attr, to_attr

INPUTS = "mixr.inputs"
OUTPUTS = "mixr.outputs"
BOOLEANS = "mixr.booleans"
"""This lists the booleans, which are held as bytes. It counts through the inputs, then the results."""

Data = TypeVar("Data")


def describe(
    function: FuncOp, inputs: Sequence[str], outputs: Sequence[str], booleans: Sequence[int]
) -> None:
    """Record the names of a model's inputs and outputs, and which of them are booleans."""
    marks = {INPUTS: inputs, OUTPUTS: outputs, BOOLEANS: booleans}
    function.attributes |= {mark: to_attr(value) for mark, value in marks.items()}


def input_names(function: FuncOp) -> list[str]:
    """Return a model's input names, else the arguments' own if all have one, else arg0, arg1, ..."""
    if (names := get_attr(function, INPUTS)) is not None:
        return list(names)
    hints = [argument.name_hint for argument in function.args[: _count_tensors(function)[0]]]
    named = [hint for hint in dict.fromkeys(hints) if hint and hint != "arg"]
    return named if named == hints else [f"arg{i}" for i in range(len(hints))]


def argument_names(function: FuncOp) -> list[str]:
    """Name every argument. A model that is compiled without its weights takes them as inputs."""
    names = input_names(function)
    return names + [f"arg{i}" for i in range(len(names), _count_tensors(function)[0])]


def output_names(function: FuncOp) -> list[str]:
    count = _count_tensors(function)[1]
    return list(get_attr(function, OUTPUTS, [f"output{i}" for i in range(count)]))


def _count_tensors(function: FuncOp) -> tuple[int, int]:
    """Return how many tensors a function takes and how many it gives."""
    type = tensor_signature(function)
    return len(type.inputs), len(type.outputs)


def drop_unused_weights(function: FuncOp, weights: Mapping[SSAValue, Data]) -> list[Data]:
    """Erase dead ops and the weights that only they used. Return the other weights, in order."""
    block = function.body.block
    for op in reversed(list(block.walk())):
        if isinstance(op, TensorOp) and op.result.first_use is None:
            Rewriter.erase_op(op)
    for argument in reversed(block.args):
        if argument in weights and argument.first_use is None:
            block.erase_arg(argument)
    function.function_type = FunctionType.from_lists(
        block.arg_types, function.function_type.outputs.data
    )
    return [weights[argument] for argument in block.args if argument in weights]
