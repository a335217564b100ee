"""The GPU device runs a launch plan through the CUDA or HIP driver."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from mixr.backends.codegen import Kernel
from mixr.runtime.arrays import Array
from mixr.runtime.device import POISON, Device, Timing
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.tensors import address_of
from mixr.runtime.gpu.timing import Addresses, time_graph, time_with_cold_cache
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorSpec
from mixr.support import forks
from mixr.support.errors import Error

NON_BLOCKING = 1
MAX_GRAPHS = 32
ALIGNMENT = 256
POISON_CHUNK_BYTES = 1 << 26

AddressSpaces = dict[str, Sequence[int]]
"""Each space of a plan maps to the device addresses of its buffers."""


class GpuDevice(Device):
    """This device loads a plan's kernels and constants onto one card, and frees them when it goes."""

    def __init__(self, plan: Plan, kernels: Sequence[Kernel], card: Card):
        self.plan, self.card, self.driver, self.name = plan, card, card.driver, card.name
        self.functions: dict[str, c_void_p] = {}
        self.workspaces: dict[int, AddressSpaces] = {}
        """Each stream has its own, as `_allocate_workspace` gives it."""
        self._repacking = plan.init_launches if plan.packs_inputs else ()
        """These launches pack weights that are inputs, and so begin each call."""
        self._owned, self._lock = ExitStack(), forks.ForkSafeLock()
        self._graphs: dict[Hashable, c_void_p | None] = {}
        """Graphs are keyed by their addresses, oldest first. None marks addresses seen just once."""
        weakref.finalize(self, _release, card, self._owned, self._graphs).atexit = False
        with card.make_current():
            self.stream = self.driver.call_for_result("StreamCreate", NON_BLOCKING)
            self._owned.callback(self.driver.call_ignoring_errors, "StreamDestroy", self.stream)
            for launch, kernel in zip(plan.launches + plan.init_launches, kernels):
                if kernel.name not in self.functions:
                    module = self.driver.load_module(kernel.binary)
                    self._owned.callback(self.driver.call_ignoring_errors, "ModuleUnload", module)
                    function = self.functions[kernel.name] = self.driver.call_for_result(
                        "ModuleGetFunction", module, kernel.name.encode()
                    )
                    self.driver.prepare(function, launch)
            constants = self._allocate([data.nbytes for data in plan.constants])
            self._upload(constants, plan.constants)
            self._weights: AddressSpaces = {"constant": constants}
            if plan.init_launches and not self._repacking:
                self._weights["prepared"] = self._allocate([plan.prepared_bytes])
                self._enqueue_launches(plan.init_launches, self._weights, self.stream)
            self.driver.call("StreamSynchronize", self.stream)

    def _allocate(self, sizes: Sequence[int]) -> list[int]:
        """Return aligned addresses for these sizes, in one allocation that lasts as long as the device."""
        *starts, total = accumulate(
            (-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0
        )
        base = self.driver.allocate(total)
        self._owned.callback(self.driver.call_ignoring_errors, "Free", c_uint64(base))
        return [base + start for start in starts]

    def _upload(self, addresses: Sequence[int], arrays: Sequence[Array]) -> None:
        for address, array in zip(addresses, arrays):
            self.driver.copy("HtoD", address, array.ctypes.data, array.nbytes, self.stream)

    def _allocate_workspace(self) -> AddressSpaces:
        """Allocate the spaces that a call writes, but for its results."""
        memory: AddressSpaces = {"workspace": [0]}
        if self.plan.workspace_bytes:
            memory["workspace"] = self._allocate([self.plan.workspace_bytes])
        if self._repacking:
            memory["prepared"] = self._allocate([self.plan.prepared_bytes])
        return memory

    def _make_address_spaces(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: AddressSpaces
    ) -> AddressSpaces:
        return {"argument": inputs, "result": outputs, **self._weights, **workspace}

    def _enqueue(self, launch: Launch, stream: c_void_p, addresses: Addresses) -> None:
        self.driver.launch(
            self.functions[launch.kernel], launch, list(map(addresses, launch.buffers)), stream
        )

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        plan, card = self.plan, self.card
        read = [address_of(x, tensor, card, False) for x, tensor in zip(inputs, plan.arguments)]
        written = [address_of(x, tensor, card, True) for x, tensor in zip(outputs, plan.results)]
        _refuse_overlap([*zip(read, plan.arguments)], [*zip(written, plan.results)])
        with self._lock, self.card.make_current():
            if stream not in self.workspaces:
                self.workspaces[stream] = self._allocate_workspace()
            memory = self._make_address_spaces(read, written, self.workspaces[stream])
            self._enqueue_plan(memory, c_void_p(stream))

    def _enqueue_plan(self, memory: AddressSpaces, stream: c_void_p) -> None:
        """Enqueue every launch. Several replay as a CUDA or HIP graph once their addresses recur."""
        launches = self._repacking + self.plan.launches
        graphs, start = self._graphs, partial(self._enqueue_launches, launches, memory)
        key = *memory["argument"], *memory["result"], *memory["workspace"]
        if self._repacking:
            key += tuple(memory["prepared"])
        self.driver.call("StreamIsCapturing", stream, byref(capturing := c_int()))
        if len(launches) > 1 and not capturing.value:
            if key in graphs:
                graphs[key] = graphs.pop(key) or self.driver.capture_graph(
                    lambda: start(self.stream), self.stream
                )
                self.driver.call("GraphLaunch", graphs[key], stream)
                return
            graphs[key] = None
            if len(graphs) > MAX_GRAPHS and (oldest := graphs.pop(next(iter(graphs)))):
                self.driver.call("GraphExecDestroy", oldest)
        start(stream)

    def _enqueue_launches(
        self, launches: Sequence[Launch], memory: AddressSpaces, stream: c_void_p
    ) -> None:
        for launch in launches:
            self._enqueue(launch, stream, partial(_resolve_address, memory))

    @cached_property
    def _staging(self) -> AddressSpaces:
        """Host arrays are copied to this device memory, which is allocated once."""
        plan, inputs = self.plan, len(self.plan.arguments)
        tensors = self._allocate([tensor.bytes for tensor in plan.arguments + plan.results])
        workspace = self._allocate_workspace()
        return self._make_address_spaces(tensors[:inputs], tensors[inputs:], workspace)

    @contextmanager
    def _stage_buffers(
        self, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[AddressSpaces]:
        """Copy host buffers to the card, yield their addresses, and then copy the outputs back."""
        with self._lock, self.card.make_current():
            memory = self._staging
            self._upload([*memory["argument"], *memory["result"]], [*inputs, *outputs])
            yield memory
            for address, array in zip(memory["result"], outputs):
                self.driver.copy("DtoH", array.ctypes.data, address, array.nbytes, self.stream)
            self.driver.call("StreamSynchronize", self.stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._stage_buffers(inputs, outputs) as memory:
            self._enqueue_plan(memory, self.stream)

    def run_poisoned(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        size = self.plan.workspace_bytes
        poison = np.full(min(size, POISON_CHUNK_BYTES), POISON, np.uint8)
        with self._stage_buffers(inputs, outputs) as memory:
            for start in range(0, size, POISON_CHUNK_BYTES):
                self._upload([memory["workspace"][0] + start], [poison[: size - start]])
            self._enqueue_plan(memory, self.stream)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        stream, per_launch = self.stream, []
        with self._stage_buffers(inputs, outputs) as memory:
            self._enqueue_launches(self._repacking, memory, stream)
            for launch in self.plan.launches:
                start = partial(self._enqueue, launch, stream)
                buffers = list(dict.fromkeys(launch.buffers))
                addresses = partial(_resolve_address, memory)
                per_launch.append(
                    time_with_cold_cache(self.card, start, buffers, addresses, stream, repeats)
                )
            if len(per_launch) <= 1:
                return Timing(per_launch, sum(per_launch))
            start_all = partial(self._enqueue_launches, self.plan.launches, memory, stream)
            return Timing(per_launch, time_graph(self.driver, start_all, stream, repeats))


def _resolve_address(memory: AddressSpaces, buffer: BufferSlice) -> int:
    return memory[buffer.space][buffer.number] + buffer.offset


def _release(card: Card, owned: ExitStack, graphs: dict[Hashable, c_void_p | None]) -> None:
    with suppress(Error), card.make_current():
        for graph in filter(None, graphs.values()):
            card.driver.call_ignoring_errors("GraphExecDestroy", graph)
        owned.close()


def _refuse_overlap(
    inputs: list[tuple[int, TensorSpec]], outputs: list[tuple[int, TensorSpec]]
) -> None:
    """Refuse a result that shares memory with another tensor.

    Tensors with gaps may be interleaved, so for them only an equal start counts.
    """
    for i, (start, result) in enumerate(outputs):
        for other_start, other in inputs + outputs[:i]:
            dense = all(t.size == t.count for t in (result, other))
            overlaps = start < other_start + other.bytes and other_start < start + result.bytes
            if overlaps and (dense or start == other_start):
                raise Error(f"result {result.name} shares its memory with {other.name}")
