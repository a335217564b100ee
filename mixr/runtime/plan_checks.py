"""Refuse a plan from a file unless every launch stays within the memory that the plan gives it."""

from collections.abc import Iterable
from functools import cache

from mixr.algebra import sizes
from mixr.algebra.sizes import is_symbolic
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument

MAX_NUMBER = 2**62


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_plan(plan: Plan, used_sizes: Iterable[int]) -> None:
    """Raise ValueError for a plan that is damaged. Symbolic tensors are checked at typical sizes."""
    _check_symbols(plan, used_sizes)
    evaluate = cache(lambda size: sizes.estimate(size, lambda name: plan.ranges[name].typical))
    for tensor in plan.arguments + plan.results:
        shape, strides = [*map(evaluate, tensor.shape)], [*map(evaluate, tensor.strides)]
        is_valid = len(shape) == len(strides) and min(shape + strides, default=0) >= 0
        reach = 1 + sum(stride * (n - 1) for n, stride in zip(shape, strides)) if all(shape) else 0
        expect(is_valid and evaluate(tensor.size) >= reach, "a shape is wrong")
    for result in plan.results:
        if (number := result.overwrites) is not None:
            old = plan.arguments[number] if number in range(len(plan.arguments)) else None
            is_alike = old is not None and (old.shape, old.bytes) == (result.shape, result.bytes)
            expect(is_alike, "a result does not fit the argument that it overwrites")
    expect(plan.workspace_bytes >= 0, "its workspace is negative")
    launches = plan.launches + plan.init_launches
    for launch in launches:
        _check_launch(launch, plan)
    _check_buffers(plan, [buffer for launch in launches for buffer in launch.buffers])


def _check_symbols(plan: Plan, used_sizes: Iterable[int]) -> None:
    for each in plan.ranges.values():
        numbers = [each.low, each.typical, each.typical if each.high is None else each.high]
        is_valid = all(type(n) is int for n in numbers) and numbers == sorted(numbers)
        expect(is_valid and each.low >= 0 and numbers[-1] < MAX_NUMBER, "a range is wrong")
    given = sizes.find_symbols(*(n for x in plan.arguments for n in x.shape + x.strides))
    expect(given.keys() == plan.ranges.keys(), "its ranges are not those of its inputs' symbols")
    sums = (size for size in used_sizes if isinstance(size, sizes.Size))
    used = {atom for size in sums for atoms, _ in size.terms for atom in atoms}
    names = {atom.name for atom in used if isinstance(atom, sizes.Symbol)}
    expect(names <= given.keys(), "a size has a symbol that no input has")


def _check_launch(launch: Launch, plan: Plan) -> None:
    expect(not is_symbolic(launch.threads), "a launch has a wrong size")
    for count in launch.blocks, launch.threads - 1, launch.scratch_bytes:
        expect(is_symbolic(count) or 0 <= count < MAX_NUMBER, "a launch has a wrong size")
    expect(bool(plan.ranges) or not launch.when + launch.requires, "a launch has a stray condition")
    for given in launch.arguments:
        if isinstance(given, TensorMapArgument):
            rank, lengths = len(given.shape), list(map(len, given.layout[1:]))
            tiled, im2col = [rank - 1, rank, 0, 0, 0], [rank - 1, 2, *[rank - 2] * 3]
            expect(rank > 0 and lengths in (tiled, im2col), "a tensor map is wrong")


def _check_buffers(plan: Plan, buffers: list[BufferSlice]) -> None:
    for buffer in [*buffers, *plan.allocations]:
        is_placed = not is_symbolic(buffer.number, buffer.offset)
        expect(is_placed and min(buffer.number, buffer.offset) >= 0, "a buffer is out of bounds")
    room = {
        "argument": dict(enumerate(tensor.bytes for tensor in plan.arguments)),
        "result": dict(enumerate(tensor.bytes for tensor in plan.results)),
        "constant": dict(enumerate(data.nbytes for data in plan.constants)),
    }
    if plan.ranges:  # Each such buffer gets the room that its first use asks for.
        for space in "workspace", "prepared":
            room[space] = {x.number: x.end for x in reversed(buffers) if x.space == space}
    else:
        room |= {"workspace": {0: plan.workspace_bytes}, "prepared": {0: plan.prepared_bytes}}
    for buffer in buffers:
        exists = buffer.number in room[buffer.space] and not sizes.is_below(buffer.count, 0)
        is_inside = exists and sizes.is_at_most(buffer.end, room[buffer.space][buffer.number])
        expect(is_inside, "a buffer is out of bounds")
