"""The GPU device runs a launch plan through the CUDA or HIP driver."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_uint64, c_void_p
from functools import partial
from typing import Any

import numpy as np

from mixr.backends.machine_code import Kernel
from mixr.runtime.arrays import Array
from mixr.runtime.binding import WORKSPACE_BASE, Binder, Binding, Words
from mixr.runtime.bound_plan import build_bound_plan
from mixr.runtime.device import POISON, Device, Timing
from mixr.runtime.gpu.driver import Card, Enqueue
from mixr.runtime.gpu.memory import CardMemory, release_with
from mixr.runtime.gpu.modules import Module, load_kernels
from mixr.runtime.gpu.tensors import address_of, refuse_overlap
from mixr.runtime.gpu.timing import Addresses, time_graph, time_with_cold_cache
from mixr.runtime.packings import Placement
from mixr.runtime.plan import FIRST_PARAMETER, Launch
from mixr.runtime.resources import Resources
from mixr.support.errors import Error

MAX_GRAPHS = 32
MAX_SYMBOLIC_GRAPHS = 128
POISON_CHUNK_BYTES = 1 << 26

Step = tuple[Enqueue, list[int]]
"""A step is the function that enqueues a launch, and that launch's words."""


class _LoadedPlan:
    """This holds a plan's kernels, fixed data and graphs on one card, and frees them when it goes."""

    def __init__(
        self, binder: Binder, kernels: Sequence[Kernel], memory: CardMemory, resources: Resources
    ):
        modules = load_kernels(kernels, memory.card, resources)
        self.graphs: dict[Hashable, c_void_p | None] = {}
        """The keys are sizes and addresses, oldest first. None marks those that were seen just once."""
        self.graph_limit = MAX_SYMBOLIC_GRAPHS if binder.plan.ranges else MAX_GRAPHS
        functions = {name: module.function for name, module in modules.items()}
        self.enqueues = memory.driver.prepare(functions, binder.launches)
        constants = binder.plan.constants
        with memory.lock:
            self._constants = _upload_constants(binder.constants_of_calls, constants, memory)
            self._packed = self._pack_weights(binder, kernels, memory)
        addresses = _list_addresses(self._constants, len(constants))
        self.bases = binder.list_bases(addresses, [each.address for each in self._packed])
        byte = c_uint64(memory.driver.allocate(1))
        release_with(self, memory.card, _unload, memory.card, modules, self.graphs, byte)

    def _pack_weights(
        self, binder: Binder, kernels: Sequence[Kernel], memory: CardMemory
    ) -> list[Placement]:
        """Run the packings that the card lacks. Weights that only they read are then freed."""
        constants, packings = binder.plan.constants, binder.packings
        sources: dict[int, Placement] = {}

        def pack(i: int, address: int) -> list[Array]:
            if not sources:
                numbers = (n for packing in packings for n in packing.list_constants())
                sources.update(_upload_constants(numbers, constants, memory))
            addresses = _list_addresses(sources, len(constants))
            for number, launch in packings[i].launches.items():
                words = packings[i].list_words(launch, addresses, address)
                self.enqueues[number](words, memory.stream)
            return packings[i].list_sources(binder.plan)

        keys = [packing.identify(binder.plan, kernels) for packing in packings]
        return memory.place(keys, [packing.bytes for packing in packings], pack)


def _upload_constants(
    numbers: Iterable[int], constants: Sequence[Array], memory: CardMemory
) -> dict[int, Placement]:
    chosen = {number: constants[number] for number in numbers}
    arrays = [*chosen.values()]

    def upload(i: int, address: int) -> list[Array]:
        memory.upload(address, arrays[i])
        return [arrays[i]]

    placed = memory.place(list(map(id, arrays)), [array.nbytes for array in arrays], upload)
    return dict(zip(chosen, placed))


def _list_addresses(placed: dict[int, Placement], count: int) -> list[int]:
    return [placed[number].address if number in placed else 0 for number in range(count)]


def _unload(
    card: Card, modules: dict[str, Module], graphs: dict[Hashable, c_void_p | None], byte: c_uint64
) -> None:
    for graph in filter(None, graphs.values()):
        card.driver.call_ignoring_errors("GraphExecDestroy", graph)
    # To free memory waits for any kernel that still runs, before its module is unloaded.
    card.driver.call_ignoring_errors("Free", byte)
    modules.clear()


class Replay:
    """A replay is an instantiated graph. It keeps its kernels and weights loaded while it lives."""

    def __init__(self, card: Card, graph: c_void_p, loaded: _LoadedPlan):
        self._driver, self._graph, self._loaded = card.driver, graph, loaded
        self._launch = card.driver.find_function("GraphLaunch")
        release_with(self, card, card.driver.call, "GraphExecDestroy", graph)

    def launch(self, stream: int) -> None:
        """The card must be current."""
        if status := self._launch(self._graph, c_void_p(stream)):
            raise self._driver.describe_failure("GraphLaunch", status)


class GpuDevice(Device):
    """This device loads a plan onto one card, and enqueues its launches or replays them as a graph."""

    def __init__(
        self,
        binder: Binder,
        kernels: Sequence[Kernel],
        card: Card,
        resources: Resources | None = None,
    ):
        self.card, self.driver, self.name = card, card.driver, card.name
        with card.make_current():
            resources = resources or Resources()
            self._memory = resources.get_device_state(card.ordinal, partial(CardMemory, card))
            self._loaded = _LoadedPlan(binder, kernels, self._memory, resources)
        self._largest_bytes = binder.largest_memory_bytes if binder.plan.ranges else 0
        super().__init__(binder)

    def _adopt(self, binding: Binding) -> None:
        self.binding, self._sizes = binding, tuple(binding.values.values())

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        arguments, results, card = self.binding.arguments, self.binding.results, self.card
        with card.make_current():
            read = [address_of(x, t, card, stream, False) for x, t in zip(inputs, arguments)]
            written = [address_of(x, t, card, stream, True) for x, t in zip(outputs, results)]
            refuse_overlap([*zip(read, arguments)], [*zip(written, results)])
            self.run_at(read + written, stream)

    def run_at(self, addresses: Sequence[int], stream: int) -> None:
        """The card must be current."""
        for source, destination, tensor in self._list_copies(addresses) if self._overwrites else ():
            if tensor.size != tensor.count:
                old = self.binding.arguments[tensor.overwrites or 0].name
                raise Error(
                    f"result {tensor.name} has gaps, so it must be the same tensor as {old}"
                )
            self.driver.copy("DtoD", destination, source, tensor.bytes, c_void_p(stream))
        with self._memory.lock:
            self._enqueue_plan([addresses], c_void_p(stream))

    def enqueue_in(
        self, addresses: Sequence[int], workspace: int, stream: int, is_capturing: bool
    ) -> None:
        """Enqueue every launch, with any card current, in the caller's workspace of `memory_bytes`."""
        with self.card.make_current(), self._memory.lock:
            if is_capturing:
                self._memory.kept.add(self._loaded)
            self._enqueue_rows([addresses], workspace, c_void_p(stream))

    def record_in(self, addresses: Sequence[int], workspace: int) -> "Replay":
        """Return a graph of what `enqueue_in` does, which its caller owns."""
        with self.card.make_current(), self._memory.lock:
            enqueue = partial(
                self._enqueue_rows, [addresses], workspace, own := self._memory.stream
            )
            return Replay(self.card, self.driver.capture_graph(enqueue, own), self._loaded)

    def repeat_at(self, table: Words, stream: int) -> None:
        if self._overwrites:  # Any row may need a copy first.
            super().repeat_at(table, stream)
            return
        with self._memory.lock:
            self._enqueue_plan(table, c_void_p(stream))

    def _reserve_workspace(self, stream: c_void_p, is_capturing: bool = False) -> int:
        size = self.binding.memory_bytes
        return self._memory.reserve_workspace(stream, size, self._largest_bytes, is_capturing)

    def _enqueue_plan(self, rows: Sequence[Sequence[int]] | Words, stream: c_void_p) -> None:
        """Enqueue every launch, for each row of tensors' addresses.

        Several launches replay as a graph once their sizes and addresses recur.
        """
        is_capturing = self.driver.is_capturing(stream)
        workspace = self._reserve_workspace(stream, is_capturing)
        addresses = rows.tobytes() if isinstance(rows, np.ndarray) else tuple(rows[0])
        graphs, key = self._loaded.graphs, (self._sizes, workspace, addresses)
        enqueue = partial(self._enqueue_rows, rows, workspace)
        if is_capturing:
            self._memory.kept.add(self._loaded)
        elif len(self.binding.launches) * len(rows) > 1:
            if key in graphs:
                own = self._memory.stream
                graph = graphs.pop(key) or self.driver.capture_graph(partial(enqueue, own), own)
                graphs[key] = graph
                self.driver.call("GraphLaunch", graph, stream)
                return
            graphs[key] = None
            if len(graphs) > self._loaded.graph_limit and (old := graphs.pop(next(iter(graphs)))):
                self.driver.call("GraphExecDestroy", old)
        enqueue(stream)

    def prepare_capture(
        self, rows: Sequence[Sequence[int]] | Words, stream: c_void_p
    ) -> Callable[[c_void_p], None]:
        """Return a function that enqueues what `repeat_at` does, for a graph that runs in `stream`."""
        return partial(self._enqueue_rows, rows, self._reserve_workspace(stream, True))

    def _enqueue_rows(
        self, rows: Sequence[Sequence[int]] | Words, workspace: int, stream: c_void_p
    ) -> None:
        for row in rows:
            _enqueue_steps(self._list_steps([workspace, *row]), stream)

    def _list_steps(self, addresses: Sequence[int]) -> list[Step]:
        """Return the launches, given the address of the workspace and of each argument and result."""
        bases, enqueues = self._loaded.bases.copy(), self._loaded.enqueues
        bases[WORKSPACE_BASE : WORKSPACE_BASE + len(addresses)] = addresses
        words, starts = self.binding.resolve(bases).tolist(), self.binding.starts.tolist()
        spans = zip(self.binding.launches.tolist(), starts, [*starts[1:], len(words)])
        return [(enqueues[number], words[start:end]) for number, start, end in spans]

    @contextmanager
    def _stage_buffers(
        self, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[list[int]]:
        """Copy host buffers to the card, yield their addresses, and then copy the outputs back."""
        memory, tensors = self._memory, self.binding.arguments + self.binding.results
        with memory.lock, self.card.make_current():
            addresses = memory.reserve_staging([tensor.bytes for tensor in tensors])
            self._copy_overwritten(inputs, outputs)
            unused = {argument for argument, _ in self._overwrites}
            for i, (address, array) in enumerate(zip(addresses, [*inputs, *outputs])):
                if i not in unused:
                    memory.upload(address, array)
            yield addresses
            for address, array in zip(addresses[len(inputs) :], outputs):
                self.driver.copy("DtoH", array.ctypes.data, address, array.nbytes, memory.stream)
            self.driver.call("StreamSynchronize", memory.stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._stage_buffers(inputs, outputs) as tensors:
            self._enqueue_plan([tensors], self._memory.stream)

    def run_poisoned(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        size, stream = self.binding.memory_bytes, self._memory.stream
        poison = np.full(min(size, POISON_CHUNK_BYTES), POISON, np.uint8)
        with self._stage_buffers(inputs, outputs) as tensors:
            workspace = self._reserve_workspace(stream)
            for start in range(0, size, POISON_CHUNK_BYTES):
                self._memory.upload(workspace + start, poison[: size - start])
            self._enqueue_plan([tensors], stream)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        stream, first = self._memory.stream, self.binding.repack_count
        launches = build_bound_plan(self.binder, self.binding).plan.launches
        with self._stage_buffers(inputs, outputs) as tensors:
            steps = self._list_steps([self._reserve_workspace(stream), *tensors])
            _enqueue_steps(steps[:first], stream)
            per_launch = [self._time_step(*each, repeats) for each in zip(launches, steps[first:])]
            if len(per_launch) <= 1:
                return Timing(per_launch, sum(per_launch))
            start_all = partial(_enqueue_steps, steps[first:], stream)
            return Timing(per_launch, time_graph(self.driver, start_all, stream, repeats))

    def _time_step(self, launch: Launch, step: Step, repeats: int) -> float:
        (enqueue, words), stream = step, self._memory.stream
        own = dict(zip(launch.buffers, words[FIRST_PARAMETER:]))

        def start(addresses: Addresses) -> None:
            rest = words[FIRST_PARAMETER + len(launch.arguments) :]
            enqueue([*words[:FIRST_PARAMETER], *map(addresses, launch.buffers), *rest], stream)

        return time_with_cold_cache(self.card, start, [*own], own.__getitem__, stream, repeats)


def _enqueue_steps(steps: Sequence[Step], stream: c_void_p) -> None:
    for enqueue, words in steps:
        enqueue(words, stream)
