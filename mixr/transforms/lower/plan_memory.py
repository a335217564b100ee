"""The `plan-memory` pass places a function's intermediate buffers in one arena."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mixr.dialects import dims, functions, host
from mixr.dialects.syntax import dtype_of, length_of

ALIGNMENT = 256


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

    occupied: list[tuple[int, int, int]] = []  # Each is a first byte, an end and a last use.
    constant_bytes, is_symbolic = 0, bool(dims.find_symbols(function))
    for buffer, times in use_times.items():
        alloc = buffer.owner
        is_result = any(isinstance(use.operation, host.ResultOp) for use in buffer.uses)
        if not isinstance(alloc, host.AllocOp) or is_result:
            continue
        size = length_of(buffer.type) * dtype_of(buffer.type).bytes
        if alloc.constant:
            alloc.offset = constant_bytes
            constant_bytes += size + -size % ALIGNMENT
            continue
        if is_symbolic:  # Its arena is laid out for the sizes of each call.
            continue
        occupied = sorted(entry for entry in occupied if entry[2] >= times[0])
        offset = 0
        for start, end, _ in occupied:
            if offset + size > start:
                offset = max(offset, -(-end // ALIGNMENT) * ALIGNMENT)
        occupied.append((offset, offset + size, times[-1]))
        alloc.offset = offset
