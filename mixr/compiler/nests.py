"""Compile a function of plain loop nests, as it is written, to a program of one checked launch."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends.llvm.checked import print_nest
from mixr.backends.machine_code import Kernel
from mixr.dialects import functions
from mixr.dialects.syntax import location_of
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.plan import CHECKED, BufferSlice, Launch, Plan
from mixr.runtime.plan_reader import read_signature
from mixr.runtime.program import StaticProgram
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.loops.legalize import legalize

ENTRY = "loop_nest"


def require_host(nest: FuncOp, target: targets.Target) -> targets.Cpu:
    """Refuse a target that is not this machine's processor."""
    if not isinstance(target, targets.Cpu) or targets.find_missing_features(target):
        message = (
            f"@{functions.name_of(nest)} is plain loops, which run only on this machine's CPU, "
            f"and not on {target.name}; use the target cpu"
        )
        raise Error(message, location_of(nest))
    return target


def compile_nest(
    function: FuncOp, target: targets.Target, weights: Sequence[Array]
) -> StaticProgram:
    """Return a nest's program. The weights are the last of the function's inputs."""
    name, location = functions.name_of(function), location_of(function)
    target = require_host(function, target)
    reference = functions.find_reference(function)
    if functions.tensor_signature(reference) != functions.tensor_signature(function):
        wanted = functions.tensor_signature(reference)
        raise Error(
            f"the memrefs of @{name} do not hold the tensors of its reference: {wanted}", location
        )

    module, copy = isolate_function(function)
    legalize(module, target)
    text, state_bytes = print_nest(copy, ENTRY, target)
    try:
        kernel = Kernel(ENTRY, Kernel(ENTRY, None, target, text).binary, target, text)
    except Error as error:
        raise error.at(location) from None

    # Upstream's tools drop the names of arguments, but not the reference's.
    input_count = len(functions.argument_types(function)) - len(weights)
    tensors = read_signature(reference, input_count)
    arguments, results = tuple(tensors[:input_count]), tuple(tensors[input_count:])
    buffers = [BufferSlice("argument", i, 0, t.dtype, t.size) for i, t in enumerate(arguments)]
    for i, tensor in enumerate(functions.argument_types(function)[input_count:]):
        buffers.append(BufferSlice("constant", i, 0, tensor.dtype, tensor.size))
    buffers += [BufferSlice("result", i, 0, t.dtype, t.size) for i, t in enumerate(results)]
    moved = sum(buffer.end for buffer in buffers)
    launch = Launch(ENTRY, 1, 1, state_bytes, tuple(buffers), config=CHECKED, bytes=moved)
    plan = Plan(arguments, results, tuple(weights), 0, (launch,))
    return StaticProgram(Executable(target, plan, [kernel], "", len(weights)))
