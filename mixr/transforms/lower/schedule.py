"""From `kernel` ops to simt functions and their launches, and the plan of the workspace."""

import re
from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr import records, targets
from mixr.algebra import scalar, work
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects import functions, host, kernel, simt
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of, to_attr
from mixr.dtypes import f64
from mixr.schedules.common.evaluate import Scheduled
from mixr.schedules.common.space import Candidate, Config
from mixr.support.errors import Error
from mixr.support.progress import with_progress
from mixr.transforms.lower import choices

ALIGNMENT = 256


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Turn each kernel op into a loop nest for the target, and a launch of it."""

    name = "schedule"

    target: str | None = None
    """Wins over a function's own `arch`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        names = functions.Names(op)
        for function in functions.lowerable(op):
            ops = list(function.body.ops)
            if not any(isinstance(inner, host.ResultOp | kernel.KernelOp) for inner in ops):
                continue
            name = self.target or functions.arch_of(function)
            if name is None:
                message = (
                    f"@{functions.name_of(function)} has no arch: name a target to schedule it for"
                )
                raise Error(message, location_of(function))
            target = targets.named(name, location_of(function))
            if (before := get_attr(function, functions.TARGET, target.name)) != target.name:
                message = (
                    f"@{functions.name_of(function)} is already scheduled for {before}, not {name}"
                )
                raise Error(message, location_of(function))
            function.attributes[functions.TARGET] = StringAttr(target.name)
            _schedule_all(function, target, names)


def _schedule_all(function: FuncOp, target: targets.Target, names: functions.Names) -> None:
    """Equal kernels share one loop nest."""
    pins, winners = choices.pins(function, target), records.winning_configs(target.name)
    equal: dict[tuple[str, str], list[tuple[kernel.KernelOp, choices.Identity]]] = {}
    for op in function.body.ops:
        if isinstance(op, kernel.KernelOp):
            identity = choices.Identity.of(op)
            equal.setdefault((identity.code, str(pins.get(op))), []).append((op, identity))
    for (op, identity), *others in with_progress(equal.values(), len(equal), "Scheduling"):
        spec = kernel_spec.read(op)
        chosen = choices.choose(op, spec, target, pins.get(op), identity.key, winners)
        launching = _schedule(op, spec, chosen, function, target, names)
        for other, its in others:
            moved = dict(zip(identity.buffers, its.buffers))
            Rewriter.replace_op(other, [each.clone(moved) for each in launching])


def _schedule(
    op: kernel.KernelOp,
    spec: KernelSpec,
    chosen: Candidate,
    function: FuncOp,
    target: targets.Target,
    names: functions.Names,
) -> list[Operation]:
    """Returns the host ops that take the place of the kernel op."""
    try:
        scheduled, kind = chosen.build(), choices.kind_of(op)
    except Error as fault:
        raise Error(fault.message, location_of(op)) from None
    is_chain = isinstance(op, kernel.AttentionOp) and not op["softmax"]
    # The name is a symbol in PTX and in object files too.
    stem = re.sub(r"^[\W\d_]+|\W", "_", functions.name_of(function), flags=re.ASCII).lstrip("_")
    name = names.like(f"{stem[:80] or 'kernel'}_{'gemm_gemm' if is_chain else kind}")
    nest = loop_nest(name, scheduled, target)
    doubles = any(node.type is f64 for node in scalar.walk(spec.roots))
    facts = {
        "config": str(Config(target.name, kind, chosen.knobs)),
        "operations": int(work.operations(spec) * scheduled.share),
        "bytes": work.bytes_moved(spec, lambda buffer: length_of(buffer.type)),
        "unit": scheduled.unit or ("f64" if doubles else "f32"),
    }
    nest.attributes |= {simt.FACTS[name]: to_attr(fact) for name, fact in facts.items()}
    arguments = scheduled.builder.arguments
    launch = host.LaunchOp(name, arguments, scheduled.blocks)
    nest.location = launch.location = op.location
    Rewriter.insert_op(nest, InsertPoint.before(function))
    before = [
        _preparation(names.like(f"{name}_pack"), each, op, target)
        for each in scheduled.preparations
    ]
    Rewriter.replace_op(op, launching := [*scheduled.host_ops, *before, launch])
    return launching


def _preparation(
    name: str, scheduled: Scheduled, op: kernel.KernelOp, target: targets.Target
) -> Operation:
    nest, arguments = loop_nest(name, scheduled, target), scheduled.builder.arguments
    launch = host.LaunchOp(name, arguments, scheduled.blocks, init=True)
    nest.location = launch.location = op.location
    Rewriter.insert_op(nest, InsertPoint.before(cast(FuncOp, op.parent_op())))
    return launch


def loop_nest(name: str, scheduled: Scheduled, target: targets.Target) -> FuncOp:
    b = scheduled.builder
    b.emit(ReturnOp())
    b.erase_dead_ops()
    nest = FuncOp(name, (b.entry.arg_types, ()), Region(b.entry), "private")
    nest.attributes[functions.TARGET] = StringAttr(target.name)
    nest.attributes[simt.THREADS] = to_attr(scheduled.threads)
    nest.attributes[simt.SCRATCH_BYTES] = to_attr(b.scratch_bytes)
    return nest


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
    prepared = 0
    for buffer, times in lives.items():
        alloc = buffer.owner
        is_result = any(isinstance(use.operation, host.ResultOp) for use in buffer.uses)
        if not isinstance(alloc, host.AllocOp) or is_result:
            continue
        size = length_of(buffer.type) * dtype_of(buffer.type).bytes
        if alloc.constant:
            alloc.offset = prepared
            prepared += size + -size % ALIGNMENT
            continue
        placed = sorted(entry for entry in placed if entry[2] >= times[0])
        offset = 0
        for start, end, _ in placed:
            if offset + size > start:
                offset = max(offset, -(-end // ALIGNMENT) * ALIGNMENT)
        placed.append((offset, offset + size, times[-1]))
        alloc.offset = offset
