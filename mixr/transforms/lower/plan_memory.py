"""The `plan-memory` pass places a function's intermediate buffers in one arena."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mixr.dialects import dims, functions, host
from mixr.support.arena import align, place_buffers


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Give each intermediate buffer an offset in one arena, which those never live at once share."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.list_lowerable(op):
            if functions.TARGET in function.attributes:
                _assign_offsets(function)


def _assign_offsets(function: FuncOp) -> None:
    use_times: dict[SSAValue, list[int]] = {}
    for time, launch in enumerate(function.body.ops):
        if not isinstance(launch, host.LaunchOp):
            continue
        for value in launch.operands:
            buffer = value.owner.buffer if isinstance(value.owner, host.TensorMapOp) else value
            use_times.setdefault(buffer, []).append(time)

    allocs = [
        buffer.owner
        for buffer in use_times
        if isinstance(buffer.owner, host.AllocOp)
        and not any(isinstance(use.operation, host.ResultOp) for use in buffer.uses)
    ]
    if dims.find_symbols(function):  # The runtime lays out its arena for the sizes of each call.
        for alloc in allocs:
            alloc.properties.pop("offset", None)
        return
    constant_bytes = 0
    for alloc in allocs:
        if alloc.constant:
            alloc.offset = constant_bytes
            constant_bytes += align(host.buffer_bytes(alloc.result))
    workspace = [alloc for alloc in allocs if not alloc.constant]
    lives = (
        (host.buffer_bytes(x.result), use_times[x.result][0], use_times[x.result][-1])
        for x in workspace
    )
    for alloc, offset in zip(workspace, place_buffers(lives)):
        alloc.offset = offset
