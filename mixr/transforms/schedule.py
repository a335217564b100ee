"""From `kernel` ops to simt functions and their launches, and the plan of the workspace."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from mixr import targets
from mixr.dialects import functions, host, kernel, kernel_forms, simt
from mixr.dialects.syntax import attribute, dtype_of, length_of, place_of, setting
from mixr.errors import Error
from mixr.progress import with_progress

ALIGNMENT = 256


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Turn each kernel op into a loop nest for the target, and a launch of it."""

    name = "schedule"

    target: str | None = None
    """Wins over a function's own `arch`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.lowerable(op):
            ops = list(function.body.ops)
            if not any(isinstance(inner, host.ResultOp | kernel.KernelOp) for inner in ops):
                continue
            name = self.target or functions.arch_of(function)
            if name is None:
                message = (
                    f"@{functions.name_of(function)} has no arch: name a target to schedule it for"
                )
                raise Error(message, place_of(function))
            target = targets.named(name, place_of(function))
            if (before := setting(function, functions.TARGET, target.name)) != target.name:
                message = (
                    f"@{functions.name_of(function)} is already scheduled for {before}, not {name}"
                )
                raise Error(message, place_of(function))
            function.attributes[functions.TARGET] = StringAttr(target.name)
            equal: dict[Hashable, list[tuple[kernel.KernelOp, list[SSAValue]]]] = {}
            for inner in ops:
                if isinstance(inner, kernel.KernelOp):
                    key, buffers = _structure(inner)
                    equal.setdefault(key, []).append((inner, buffers))
            for (first, buffers), *others in with_progress(
                equal.values(), len(equal), "Scheduling"
            ):
                launching = _schedule(first, function, target)
                for other, its_buffers in others:
                    moved = dict(zip(buffers, its_buffers))
                    Rewriter.replace_op(other, [each.clone(moved) for each in launching])


def _structure(op: kernel.KernelOp) -> tuple[Hashable, list[SSAValue]]:
    """A key that equal kernels share, and the buffers in which they may differ."""
    numbers: dict[SSAValue, int] = {}
    buffers: list[SSAValue] = []
    key = []
    for inner in op.walk():
        for value in inner.parent.args if inner.parent and inner is not op else ():
            numbers.setdefault(value, len(numbers))
        for value in inner.operands:
            if value not in numbers:
                numbers[value] = len(numbers)
                buffers.append(value)
        # As text, since the attributes 0.0 and -0.0 compare equal.
        settings = tuple((name, str(value)) for name, value in inner.properties.items())
        key.append(
            (inner.name, settings, tuple(numbers[v] for v in inner.operands), inner.result_types)
        )
        numbers |= {result: len(numbers) + i for i, result in enumerate(inner.results)}
    return (*key, *(buffer.type for buffer in buffers)), buffers


def _schedule(op: kernel.KernelOp, function: FuncOp, target: targets.Target) -> list[Operation]:
    """Returns the host ops that take the place of the kernel op."""
    from mixr.schedules import cpu, gpu  # Most stages of a pipe never schedule.

    form = kernel_forms.read(op)
    scheduled = next(
        (gpu if isinstance(target, targets.Gpu) else cpu).candidates(form, target)
    ).build()
    b = scheduled.builder
    b.emit(ReturnOp())
    for inner in list(b.entry.walk(reverse=True)):
        unused = inner.results and all(result.first_use is None for result in inner.results)
        if unused and (inner.has_trait(Pure) or isinstance(inner, simt.LoadOp)):
            Rewriter.erase_op(inner)

    is_chain = isinstance(op, kernel.AttentionOp) and not op["softmax"]
    kind = "gemm_gemm" if is_chain else op.name.removeprefix("kernel.")
    # The name is a symbol in PTX and in object files too.
    stem = re.sub(r"^[\W\d_]+|\W", "_", functions.name_of(function), flags=re.ASCII).lstrip("_")
    name = f"{stem[:80] or 'kernel'}_{kind}"
    name = functions.unused_name(functions.top_module(op), name)
    nest = FuncOp(name, (b.entry.arg_types, ()), Region(b.entry), "private")
    nest.attributes[functions.TARGET] = StringAttr(target.name)
    nest.attributes[simt.THREADS] = attribute(scheduled.threads)
    nest.attributes[simt.SCRATCH_BYTES] = attribute(b.scratch_bytes)
    launch = host.LaunchOp.make(b.arguments, kernel=SymbolRefAttr(name), blocks=scheduled.blocks)
    nest.location = launch.location = op.location
    Rewriter.insert_op(nest, InsertPoint.before(function))
    Rewriter.replace_op(op, launching := [*scheduled.host_ops, launch])
    return launching


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Give each intermediate buffer a place in one arena. Those never live at once share."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.lowerable(op):
            if functions.TARGET in function.attributes:
                _plan(function)


def _plan(function: FuncOp) -> None:
    lives: dict[SSAValue, list[int]] = {}
    for time, launch in enumerate(function.body.ops):
        for value in launch.operands if isinstance(launch, host.LaunchOp) else ():
            buffer = value.owner.buffer if isinstance(value.owner, host.TensorMapOp) else value
            lives.setdefault(buffer, []).append(time)

    placed: list[tuple[int, int, int]] = []  # First byte, end, and last use.
    for buffer, times in lives.items():
        alloc = buffer.owner
        is_result = any(isinstance(use.operation, host.ResultOp) for use in buffer.uses)
        if not isinstance(alloc, host.AllocOp) or is_result:
            continue
        size = length_of(buffer.type) * dtype_of(buffer.type).bytes
        placed = sorted(entry for entry in placed if entry[2] >= times[0])
        offset = 0
        for start, end, _ in placed:
            if offset + size > start:
                offset = max(offset, -(-end // ALIGNMENT) * ALIGNMENT)
        placed.append((offset, offset + size, times[-1]))
        alloc.properties["offset"] = attribute(offset)
