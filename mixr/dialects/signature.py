"""A model's function says more of its arguments and results than their types.

The inputs have names. Any arguments after them are weights, whose data is kept beside the IR.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, IntegerAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from mixr.dialects.control import has_control_flow
from mixr.dialects.functions import tensor_signature
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.syntax import get_attr, location_of, to_attr
from mixr.support.errors import Error

INPUTS = "mixr.inputs"
OUTPUTS = "mixr.outputs"
BOOLEANS = "mixr.booleans"
"""This lists the booleans, which are held as bytes. It counts through the inputs, then the results."""
OVERWRITES = "mixr.overwrites"
"""This attribute of a result has the number of the argument whose memory it may take."""
CLEARS_CACHE = "mixr.clears_cache"
"""This marks a `where` that only zeroes rows of a cache which no query sees. A session leaves it out."""

Data = TypeVar("Data")


def describe(
    function: FuncOp, inputs: Sequence[str], outputs: Sequence[str], booleans: Sequence[int]
) -> None:
    """Record the names of a model's inputs and outputs, and which of them are booleans."""
    marks = {INPUTS: inputs, OUTPUTS: outputs, BOOLEANS: booleans}
    function.attributes |= {mark: to_attr(value) for mark, value in marks.items()}


def mark_overwrites(function: FuncOp, arguments: Mapping[int, int]) -> None:
    """Let some results overwrite arguments. Each result's number maps to that of its argument."""
    count = _count_tensors(function)[1]
    if stray := [i for i in arguments if i not in range(count)]:
        raise Error(
            f"there is no result {stray[0]} to overwrite an argument", location_of(function)
        )
    marks = [{OVERWRITES: to_attr(arguments[i])} if i in arguments else {} for i in range(count)]
    function.res_attrs = ArrayAttr(map(DictionaryAttr, marks)) if arguments else None
    read_overwrites(function)


def read_overwrites(function: FuncOp) -> dict[int, int]:
    """Return the number of the argument that each marked result overwrites, and refuse a wrong mark."""
    found: dict[int, int] = {}
    for i, marks in enumerate(function.res_attrs or ()):
        if (mark := marks.data.get(OVERWRITES)) is None:
            continue
        number = mark.value.data if isinstance(mark, IntegerAttr) else -1
        if reason := _find_reason_not_to_overwrite(function, i, number, found):
            argument = number if isinstance(mark, IntegerAttr) else mark
            message = f"result {i} cannot overwrite argument {argument}: {reason}"
            raise Error(message, location_of(function))
        found[i] = number
    return found


def _find_reason_not_to_overwrite(
    function: FuncOp, result: int, argument: int, others: Mapping[int, int]
) -> str | None:
    type = function.function_type
    if argument not in range(len(type.inputs)) or result >= len(type.outputs):
        return f"the function has {len(type.inputs)} arguments and {len(type.outputs)} results"
    if argument >= len(input_names(function)):
        return "that is a weight, which is the same in every call"
    if argument in others.values():
        return "an earlier result overwrites that one"
    old, new = type.inputs.data[argument], type.outputs.data[result]
    if not (isinstance(old, Shaped) and isinstance(new, Shaped) and old.lies_as(new)):
        return f"they need one shape, type and layout, but are {new} and {old}"
    if any(stride == 0 and n != 1 for n, stride in zip(old.shape, old.strides)) and old.count != 0:
        return f"elements of {old} share their memory"
    if function.body.blocks and has_control_flow(function):
        return "the function has control flow"
    return None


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
