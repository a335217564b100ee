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
from mixr.backends.simulator import arithmetic, clusters, matrices, wgmma  # noqa: F401 (they add meanings)
from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.clocks import Clocks
from mixr.backends.simulator.copies import Tensor
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.backends.simulator.threads import MEANINGS
from mixr.dialects import functions, simt
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of
from mixr.support.errors import Error

LANES_AT_ONCE = 1 << 13
"""Where threads never meet, this many run as one group."""

Running = Iterator[Operation]
"""Yields the op at which it waits."""


@dataclass(frozen=True)
class _Step:
    op: Operation
    run: Callable[..., Any]
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    waits: bool


def _prepare(block: Block) -> list[_Step]:
    steps = []
    for op in block.ops:
        if isinstance(op, scf.YieldOp | ReturnOp):
            continue
        if isinstance(op, scf.ForOp):
            run = _loop(op)
        elif isinstance(op, scf.IfOp):
            run = _branch(op)
        elif op.name in MEANINGS:
            run = MEANINGS[op.name](op)
        elif function := arithmetic.meaning(op):
            run = _without_group(function)
        else:
            raise Error(f"the simulator cannot run {op.name}", location_of(op))
        steps.append(
            _Step(op, run, tuple(op.operands), op.results, inspect.isgeneratorfunction(run))
        )
    return steps


def _without_group(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda _, *operands: function(*operands)


def _run(steps: Sequence[_Step], group: Group) -> Running:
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


def _branch(op: scf.IfOp) -> Callable[..., Running]:
    sides = [[step for block in region.blocks for step in _prepare(block)] for region in op.regions]
    ends = [region.block.last_op for region in op.regions if op.results]

    def run(group: Group, condition: Array) -> Running:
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


def _loop(op: scf.ForOp) -> Callable[..., Running]:
    steps, (counter, *arguments), last = (
        _prepare(op.body.block),
        op.body.block.args,
        op.body.block.last_op,
    )
    assert last is not None

    def run(group: Group, i: Array, stop: Array, stride: Array, *carried: Any) -> Running:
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


def _granule(kernel: FuncOp) -> int:
    """The smallest access to shared memory, in bytes."""
    sizes = [16]
    for op in kernel.walk():
        if isinstance(op, simt.LoadOp | simt.StoreOp) and isinstance(
            op.buffer.owner, simt.ScratchOp
        ):
            data = (op.result if isinstance(op, simt.LoadOp) else op.value).type
            sizes.append(length_of(data) // len(op.offsets) * dtype_of(data).bytes)
    return min(sizes)


def simulate(kernel: FuncOp, blocks: int, arguments: Sequence[Array | Tensor]) -> None:
    """Run a launch. Buffers are flat arrays of their element type."""
    steps, threads = _prepare(kernel.body.block), get_attr(kernel, simt.THREADS)
    given: dict[SSAValue, Any] = {
        a: x if isinstance(x, Tensor) else Buffer(x) for a, x in zip(kernel.args, arguments)
    }
    size, granule = get_attr(kernel, simt.SCRATCH_BYTES), _granule(kernel)
    gpu = targets.named(get_attr(kernel, functions.TARGET), location_of(kernel))
    assert isinstance(gpu, targets.Gpu)
    has_jobs = any(isinstance(op, simt.MbarrierOp | simt.WgmmaOp) for op in kernel.walk())
    ids = np.arange(threads, dtype=np.int32)
    meet = size or any(
        isinstance(op, simt.BarrierOp | simt.ClusterBarrierOp) for op in kernel.walk()
    )
    together = 1 if meet else max(1, LANES_AT_ONCE // threads)

    cluster = simt.cluster_size(kernel)
    if blocks % cluster:
        raise Error(f"{blocks} blocks do not make clusters of {cluster}", location_of(kernel))

    def groups_of(first: int, memories: list[SharedMemory], rank: int) -> list[Group]:
        numbers = np.arange(first + rank, min(first + rank + together, blocks), dtype=np.int32)
        if not meet:
            lanes = np.tile(ids, len(numbers)), numbers.repeat(threads)
            return [Group(*lanes, memories, rank, dict(given), gpu)]
        parts = np.split(ids, range(simt.WARP_GROUP, threads * has_jobs, simt.WARP_GROUP))
        return [Group(part, numbers, memories, rank, dict(given), gpu) for part in parts]

    with np.errstate(all="ignore"):
        for first in range(0, blocks, together * cluster):
            clocks = Clocks(cluster, threads // gpu.warp_size)
            memories = [SharedMemory(size, granule, clocks, rank) for rank in range(cluster)]
            groups = [each for rank in range(cluster) for each in groups_of(first, memories, rank)]
            _take_turns(kernel, steps, groups)


def _take_turns(kernel: FuncOp, steps: list[_Step], groups: list[Group]) -> None:
    clocks, memories = groups[0].clocks, groups[0].cluster
    for group in groups:
        group.early = any(isinstance(step.op, simt.GridDependencyWaitOp) for step in steps)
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
    if not all(shared.outlasts_visits for shared in memories):
        message = "a block may end while another uses its shared memory (simulated)"
        raise Error(message, location_of(kernel))
    copying = any(b.copies for shared in memories for b in shared.mbarriers.values())
    if copying or any(queue.busy for queue in queues):
        raise Error(
            "the kernel ends with a copy or a wgmma still in flight (simulated)",
            location_of(kernel),
        )
