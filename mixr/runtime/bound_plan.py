"""Write out a binding as a static plan, for the simulator and for the tools. Calls never need one."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.runtime.binding import Binder, Binding
from mixr.runtime.packings import Region, region_of
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument
from mixr.support.arena import align


class BoundPlan(NamedTuple):
    """This is a static plan, and the number of each of its launches in the plan that was bound."""

    plan: Plan
    numbers: list[int]


def build_bound_plan(binder: Binder, binding: Binding) -> BoundPlan:
    """Return the plan of just the launches that run, and of the init launches that those need."""
    template = binder.plan
    if not template.ranges:
        return BoundPlan(template, list(range(len(binder.launches))))
    listed: list[int] = binding.launches.tolist()
    repacks, running = listed[: binding.repack_count], listed[binding.repack_count :]
    buffers = (buffer for number in running for buffer in binder.launches[number].buffers)
    read = {region_of(buffer) for buffer in buffers if buffer.space == "prepared"}
    needed = (packing for packing in binder.packings if not read.isdisjoint(packing.regions))
    inits = sorted([*repacks, *(number for packing in needed for number in packing.launches)])

    writer = _LaunchWriter(binder, binding)
    group_of = {number: i for i, group in enumerate(template.launch_groups) for number in group}
    launches = (
        writer.bind_launch(number, continues=group_of[number] == group_of.get(before))
        for before, number in zip([-1, *running], running)
    )
    plan = Plan(
        binding.arguments,
        binding.results,
        template.constants,
        binding.workspace_bytes,
        tuple(launches),
        tuple(writer.bind_launch(number, continues=False) for number in inits),
        tuple(map(writer.bind_buffer, template.allocations)),
    )
    return BoundPlan(plan, running + inits)


class _LaunchWriter:
    """This puts numbers in place of the sizes in launches, and gives buffers their offsets."""

    def __init__(self, binder: Binder, binding: Binding):
        self._binder, self._binding = binder, binding
        self._evaluate = cache(lambda size: sizes.estimate(size, binding.values.__getitem__))
        self._prepared: dict[Region, int] = {}
        self._prepared_bytes = 0

    def bind_launch(self, number: int, continues: bool) -> Launch:
        launch = self._binder.launches[number]
        return replace(
            launch,
            blocks=self._evaluate(launch.blocks),
            scratch_bytes=self._evaluate(launch.scratch_bytes),
            arguments=tuple(map(self._bind_argument, launch.arguments)),
            operations=max(self._evaluate(launch.operations), 0),
            bytes=max(self._evaluate(launch.bytes), 0),
            continues=continues,
            sizes=self._evaluate_all(launch.sizes),
            when=(),
            requires=(),
        )

    def bind_buffer(self, buffer: BufferSlice) -> BufferSlice:
        buffer = replace(buffer, count=max(self._evaluate(buffer.count), 0))
        if buffer.space == "workspace":
            start = int(self._binding.offsets[self._binder.workspace_slots.get(buffer.number, 0)])
            return replace(buffer, number=0, offset=start + buffer.offset)
        if buffer.space == "prepared":
            if (region := region_of(buffer)) not in self._prepared:
                self._prepared[region] = self._prepared_bytes
                self._prepared_bytes += align(buffer.bytes)
            return replace(buffer, number=0, offset=self._prepared[region])
        if buffer.space == "constant":
            return buffer
        tensors = self._binding.results if buffer.space == "result" else self._binding.arguments
        return replace(buffer, count=min(buffer.count, tensors[buffer.number].size))

    def _bind_argument(
        self, given: BufferSlice | TensorMapArgument
    ) -> BufferSlice | TensorMapArgument:
        if isinstance(given, BufferSlice):
            return self.bind_buffer(given)
        layout = map(self._evaluate_all, given.layout)
        return TensorMapArgument(*layout, buffer=self.bind_buffer(given.buffer))

    def _evaluate_all(self, each: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self._evaluate, each))
