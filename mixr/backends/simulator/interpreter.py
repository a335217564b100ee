"""Interpret a kernel's blocks: control flow under a mask of lanes, and groups that take turns."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from mixr import targets

# Importing these modules registers their handlers.
from mixr.backends.simulator import amd, arithmetic, clusters, mbarriers, mma, threads, wgmma  # noqa: F401
from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.clocks import Clocks
from mixr.backends.simulator.handlers import HANDLERS
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.backends.simulator.tma import BoundTensorMap
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of, location_of
from mixr.support.errors import Error

LANES_AT_ONCE = 1 << 13
"""Where threads never interact, this many run as one group."""

Running = Iterator[Operation]
"""A running group yields the op at which it waits."""


@dataclass(frozen=True)
class _Step:
    op: Operation
    run: Callable[..., Any]
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    waits: bool


def _prepare_block(block: Block) -> list[_Step]:
    steps = []
    for op in block.ops:
        if isinstance(op, scf.YieldOp | ReturnOp):
            continue
        if isinstance(op, scf.ForOp):
            run = _prepare_loop(op)
        elif isinstance(op, scf.IfOp):
            run = _prepare_branch(op)
        elif type(op) in HANDLERS:
            run = HANDLERS[type(op)](op)
        elif function := arithmetic.find_function(op):
            run = _without_group(function)
        else:
            raise Error(f"the simulator cannot run {op.name}", location_of(op))
        steps.append(
            _Step(op, run, tuple(op.operands), op.results, inspect.isgeneratorfunction(run))
        )
    return steps


def _without_group(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda _, *operands: function(*operands)


def _run(steps: Sequence[_Step], group: LaneGroup) -> Running:
    values = group.values
    for step in steps:
        try:
            result = step.run(group, *[values[operand] for operand in step.operands])
            if step.waits:
                for waiting_at in result:
                    yield waiting_at or step.op
            elif len(step.results) == 1:
                values[step.results[0]] = result
            elif step.results:
                values.update(zip(step.results, result))
        except Fault as fault:
            block = group.blocks[group.active.argmax() % len(group.blocks)]
            raise Error(
                f"{step.op.name} {fault} (simulated, block {block})", location_of(step.op)
            ) from None


def _prepare_branch(op: scf.IfOp) -> Callable[..., Running]:
    sides = [
        [step for block in region.blocks for step in _prepare_block(block)] for region in op.regions
    ]
    ends = [region.block.last_op for region in op.regions if op.results]

    def run(group: LaneGroup, condition: Array) -> Running:
        outer, values, ran = group.active, group.values, []
        for steps, taken in zip(sides, (condition[:, 0], ~condition[:, 0])):
            group.active = outer & taken
            ran.append(group.active.any())
            if ran[-1]:
                yield from _run(steps, group)
        group.active = outer
        yielded = [end.operands for end, did in zip(ends, ran) if end and did]
        for result, *given in zip(op.results, *yielded):
            values[result] = np.where(condition, values[given[0]], values[given[-1]])

    return run


def _prepare_loop(op: scf.ForOp) -> Callable[..., Running]:
    steps, (counter, *arguments), last = (
        _prepare_block(op.body.block),
        op.body.block.args,
        op.body.block.last_op,
    )
    assert last is not None

    def run(group: LaneGroup, i: Array, stop: Array, stride: Array, *carried: Any) -> Running:
        if (stride <= 0).any():
            raise Fault("has a step that is not positive")
        outer, values = group.active, group.values
        while (active := outer & (i < stop)[:, 0]).any():
            group.active, values[counter] = active, i
            values.update(zip(arguments, carried))
            yield from _run(steps, group)
            fresh = [values[value] for value in last.operands]
            if (active != outer).any():  # Lanes that are done keep what they have.
                fresh = [np.where(active[:, None], new, old) for new, old in zip(fresh, carried)]
            i, carried = i + stride, tuple(fresh)
        group.active = outer
        values.update(zip(op.results, carried))

    return run


def _find_granule(kernel: FuncOp) -> int:
    """Return the smallest access to shared memory, in bytes."""
    sizes = [16]
    for op in kernel.walk():
        if isinstance(op, simt.LoadOp | simt.StoreOp) and simt.is_scratch(op.buffer):
            sizes.append(op.run_length * dtype_of(op.buffer.type).bytes)
        elif isinstance(op, simt.LoadTransposedOp):
            sizes.append(simt.TRANSPOSED_RUN * dtype_of(op.tile.type).bytes)
    return min(sizes)


def simulate(
    kernel: FuncOp,
    blocks: int,
    arguments: Sequence[Array | BoundTensorMap],
    sizes: Sequence[int] = (),
) -> None:
    """Run a launch. Buffers are flat arrays of their element type."""
    steps, info = _prepare_block(kernel.body.block), simt.read_kernel_info(kernel)
    given: dict[SSAValue, Any] = {
        a: x if isinstance(x, BoundTensorMap) else BufferView(x)
        for a, x in zip(kernel.args, arguments)
    }
    for parameter, value in zip(kernel.args[len(arguments) :], sizes, strict=True):
        given[parameter] = np.full((1, 1), value, np.int64)
    gpu, size, granule = info.target, info.scratch_bytes, _find_granule(kernel)
    assert isinstance(gpu, targets.Gpu)
    is_warp_specialized = any(
        isinstance(op, simt.MbarrierOp | simt.WgmmaOp) for op in kernel.walk()
    )
    group_size = simt.WARP_GROUP if is_warp_specialized else info.threads
    ids = np.arange(info.threads, dtype=np.int32)
    threads_interact = size > 0 or any(
        isinstance(op, simt.BarrierOp | simt.ClusterBarrierOp) for op in kernel.walk()
    )
    blocks_at_once = 1 if threads_interact else max(1, LANES_AT_ONCE // info.threads)

    cluster = simt.cluster_size(kernel)
    if blocks % cluster:
        raise Error(f"{blocks} blocks do not make clusters of {cluster}", location_of(kernel))

    def make_groups(first: int, memories: list[SharedMemory], rank: int) -> list[LaneGroup]:
        numbers = np.arange(
            first + rank, min(first + rank + blocks_at_once, blocks), dtype=np.int32
        )
        if not threads_interact:
            lanes = np.tile(ids, len(numbers)), numbers.repeat(info.threads)
            return [LaneGroup(*lanes, memories, rank, dict(given), gpu)]
        parts = np.split(ids, range(group_size, info.threads, group_size))
        return [LaneGroup(part, numbers, memories, rank, dict(given), gpu) for part in parts]

    with np.errstate(all="ignore"):
        for first in range(0, blocks, blocks_at_once * cluster):
            clocks = Clocks(cluster, info.threads // gpu.warp_size)
            memories = [SharedMemory(size, granule, clocks, rank) for rank in range(cluster)]
            groups = [
                each for rank in range(cluster) for each in make_groups(first, memories, rank)
            ]
            _run_cluster(kernel, steps, groups)


def _run_cluster(kernel: FuncOp, steps: list[_Step], groups: list[LaneGroup]) -> None:
    """Run the groups in turn until all have ended, and check what they leave behind."""
    clocks, memories = groups[0].clocks, groups[0].cluster
    waits = [step.op for step in steps if isinstance(step.op, simt.GridDependencyWaitOp)]
    for group in groups:
        group.precedes_grid_wait = bool(waits)
        group.settled = [group.values[kernel.args[i]] for op in waits for i in op.settled]
    running = [_run(steps, group) for group in groups]
    while running:
        before = clocks.events
        waiting = [(each, op) for each in running if (op := next(each, None)) is not None]
        if len(waiting) == len(running) and clocks.events == before:
            op = waiting[0][1]
            message = f"deadlock: every warp that is left waits, the first at {op.name}"
            raise Error(f"{message} (simulated, block {groups[0].blocks[0]})", location_of(op))
        running = [each for each, _ in waiting]
    queues = [
        queue for group in groups for queue in (group.wgmmas, group.copies, *group.stores.values())
    ]
    if not all(shared.outlives_remote_accesses for shared in memories):
        message = "a block may end while another uses its shared memory (simulated)"
        raise Error(message, location_of(kernel))
    copying = any(b.copies for shared in memories for b in shared.mbarriers.values())
    if copying or any(queue.busy for queue in queues):
        raise Error(
            "the kernel ends with a copy or a wgmma still in flight (simulated)",
            location_of(kernel),
        )
