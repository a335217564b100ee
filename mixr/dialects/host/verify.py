"""The rules that tie the ops of a launch plan to each other and to the kernels that they launch."""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from mixr import targets
from mixr.algebra.sizes import is_below
from mixr.dialects import simt
from mixr.dialects.host.plan import (
    AllocOp,
    BufferOp,
    ConstantOp,
    LaunchOp,
    ResultOp,
    TensorMapOp,
    buffer_behind,
    buffer_bytes,
    is_constant,
    is_read_only,
)
from mixr.dialects.host.verify_sizes import verify_symbols, verify_variants
from mixr.dialects.migraphx import Shaped
from mixr.dialects.simt.base import MAX_I32
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of
from mixr.dialects.typed_op import blame, require, require_range
from mixr.targets import Gpu


def verify_plans(module: ModuleOp) -> None:
    """Check each launch plan of a module whose ops and kernels are valid."""
    functions = [op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks]
    kernels = {f.sym_name.data: _Kernel(f) for f in functions if simt.is_kernel(f)}
    for function in functions:
        if not simt.is_kernel(function):
            _verify_plan(function, kernels)
    for inner in module.ops:
        if isinstance(inner, ModuleOp):
            verify_plans(inner)


class _Kernel:
    """This holds what every launch of one kernel function is checked against."""

    def __init__(self, function: FuncOp):
        self.function, self.name = function, f"@{function.sym_name.data}"
        self.info, self.cluster = simt.read_kernel_info(function), simt.cluster_size(function)
        self.writes = [
            any(isinstance(use.operation, simt.StoreOp | simt.TmaStoreOp) for use in argument.uses)
            for argument in function.args
        ]
        waits = (op for op in function.body.ops if isinstance(op, simt.GridDependencyWaitOp))
        self.settled = {position for op in waits for position in op.settled}


def _verify_plan(function: FuncOp, kernels: Mapping[str, _Kernel]) -> None:
    ops = [op for block in function.body.blocks for op in block.ops]
    for op in ops:
        if isinstance(op, BufferOp):
            with blame(op):
                require(op.argument in function.args, "needs an argument of its function")
        elif isinstance(op, AllocOp) and op.overwrites is not None:
            with blame(op):
                _verify_overwrite(op, op.overwrites, function)
        elif isinstance(op, ResultOp):
            with blame(op):
                _verify_result(op)
        elif isinstance(op, TensorMapOp):
            with blame(op):
                _require_plan_buffer(op.buffer)
        elif isinstance(op, LaunchOp):
            with blame(op):
                require(
                    op.kernel in kernels, f"names @{op.kernel}, but this module has no such kernel"
                )
                _verify_launch(op, kernels[op.kernel], function)
    verify_symbols(function, ops, {name: kernel.function for name, kernel in kernels.items()})
    verify_variants(function, ops, {name: kernel.writes for name, kernel in kernels.items()})
    _verify_arenas([op for op in ops if isinstance(op, LaunchOp)])


def _require_plan_buffer(buffer: SSAValue) -> None:
    is_known = isinstance(buffer.owner, AllocOp | BufferOp | ConstantOp)
    require(is_known, "needs buffers from host.buffer, host.alloc or host.constant")


def _verify_result(op: ResultOp) -> None:
    alloc = op.buffer.owner
    is_writable = isinstance(alloc, AllocOp) and not alloc.constant
    require(is_writable, "needs the buffer of a host.alloc that is not constant")
    is_returned = any(isinstance(use.operation, ReturnOp) for use in op.result.uses)
    require(is_returned, "must be returned by its function")


def _verify_overwrite(op: AllocOp, number: int, function: FuncOp) -> None:
    require_range("overwrites", number, 0, len(function.args) - 1)
    argument, users = function.args[number], [use.operation for use in op.result.uses]
    results = [user.result.type for user in users if isinstance(user, ResultOp)]
    require(len(results) == 1, "overwrites an argument, so it must be one result's buffer")
    old, new = argument.type, results[0]
    is_alike = isinstance(old, Shaped) and isinstance(new, Shaped) and old.lies_as(new)
    require(is_alike, f"cannot overwrite a {old} with a {new}")
    rivals = (x for x in function.body.ops if isinstance(x, AllocOp) and x.overwrites == number)
    require(
        argument.first_use is None and [*rivals] == [op],
        f"overwrites argument {number}, so it must be the only buffer of that",
    )


def _verify_launch(op: LaunchOp, kernel: _Kernel, function: FuncOp) -> None:
    target, size_count = kernel.info.target, simt.count_size_parameters(kernel.function)
    parameters = kernel.function.args[: len(kernel.function.args) - size_count]
    require(
        len(op.sizes) == size_count,
        f"has {len(op.sizes)} sizes, but {kernel.name} takes {size_count}",
    )
    own = get_attr(function, simt.TARGET)
    require(
        isinstance(own, str) and targets.get_target(own).name == target.name,
        f'runs a kernel for {target.name}, so its function needs {simt.TARGET} = "{target.name}"',
    )
    if isinstance(target, Gpu):
        most = min(target.threads_per_launch // kernel.info.threads, MAX_I32)
        require_range("blocks", op.blocks, 1, most)
        require(
            op.blocks % kernel.cluster == 0,
            f"has {op.blocks} blocks, which do not make clusters of {kernel.cluster}",
        )
    require(
        len(op.arguments) == len(parameters),
        f"has {len(op.arguments)} arguments, but {kernel.name} takes {len(parameters)}",
    )
    for i, (argument, parameter) in enumerate(zip(op.arguments, parameters)):
        require(
            argument.type == parameter.type,
            f"has a {argument.type} as argument {i}, but {kernel.name} takes a {parameter.type}",
        )
        _require_plan_buffer(buffer_behind(argument))
        _verify_access(op, argument, kernel.writes[i], f"argument {i}")
        is_safe = i not in kernel.settled or is_read_only(buffer_behind(argument))
        require(
            is_safe, f"reads argument {i} before earlier launches end, so that must be read-only"
        )
        if isinstance(argument.owner, TensorMapOp):
            for use in parameter.uses:
                _verify_copy(use.operation, argument.owner)


def _verify_access(op: LaunchOp, argument: SSAValue, writes: bool, name: str) -> None:
    buffer = buffer_behind(argument)
    if op.init:
        require(is_read_only(buffer), f"is init, so it runs before the workspace of {name} exists")
    if not writes:
        return
    if is_constant(buffer):
        require(isinstance(buffer.owner, AllocOp), f"writes {name}, which is read-only")
        require(op.init, f"writes the constant {name}, so it must be init")
    if argument is buffer:  # The back ends tell LLVM that no two buffers overlap.
        require([*op.arguments].count(buffer) == 1, f"writes {name}, so it cannot pass that twice")


def _verify_copy(copy: Operation, tensor_map: TensorMapOp) -> None:
    """Check a TMA op of a kernel against the tensor map that a launch gives it."""
    if not isinstance(copy, simt.TmaLoadOp | simt.TmaStoreOp):
        return
    offsets = (copy.im2col_offsets or 0) if isinstance(copy, simt.TmaLoadOp) else 0
    given = f"the tensor map at {location_of(tensor_map)}"
    rank, tile = len(tensor_map.shape), copy.tile.type
    with blame(copy):
        require(copy.rank == rank, f"has {copy.rank} coordinates, but {given} has {rank} axes")
        require(
            offsets == len(tensor_map.steps),
            f"has {offsets} im2col offsets, but {given} has {len(tensor_map.steps)} steps",
        )
        dtype = dtype_of(tensor_map.buffer.type)
        require(dtype_of(tile) is dtype, f"has a {tile}, but {given} is of {dtype}")
        box = tensor_map.layout.box_elements
        require(
            not is_below(length_of(tile), box), f"has a {tile}, but {given} moves {box} elements"
        )


def _verify_arenas(launches: list[LaunchOp]) -> None:
    """Require that placed buffers which are live at once do not overlap.

    Workspace lives from its first launch to its last. Constant workspace lives for ever.
    """
    first_uses: dict[AllocOp, int] = {}
    last_uses: dict[AllocOp, int] = {}
    for time, launch in enumerate(launches):
        for argument in launch.arguments:
            alloc = buffer_behind(argument).owner
            if isinstance(alloc, AllocOp) and alloc.offset is not None:
                first_uses.setdefault(alloc, time)
                last_uses[alloc] = len(launches) if alloc.constant else time
    live: list[tuple[AllocOp, range]] = []
    for alloc, time in first_uses.items():
        start = alloc.offset or 0
        span = range(start, start + buffer_bytes(alloc.result))
        live = [(other, its) for other, its in live if last_uses[other] >= time]
        for other, its in live:
            if other.constant == alloc.constant and max(start, its.start) < min(
                span.stop, its.stop
            ):
                with blame(alloc):
                    raise VerifyException(
                        f"overlaps the buffer at {location_of(other)}, which is live at the same time"
                    )
        live.append((alloc, span))
