"""Run a plan on a card."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from mixr.backends.codegen import Kernel
from mixr.runtime.arrays import Array
from mixr.runtime.device import Device, Timing
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.tensors import address_of
from mixr.runtime.gpu.timing import Addresses, seconds_from_memory, seconds_of
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorSpec
from mixr.support import forks
from mixr.support.errors import Error

NON_BLOCKING = 1
MAX_GRAPHS = 32
ALIGNMENT = 256

Memory = dict[str, Sequence[int]]
"""The device addresses of each of a plan's spaces."""


class GpuDevice(Device):
    def __init__(self, plan: Plan, kernels: Sequence[Kernel], card: Card):
        self.plan, self.card, self.driver, self.name = plan, card, card.driver, card.name
        self.functions: dict[str, c_void_p] = {}
        self.workspaces: dict[int, int] = {}
        self._owned, self._lock = ExitStack(), forks.ForkSafeLock()
        self._graphs: dict[Hashable, c_void_p | None] = {}
        """By the addresses that each runs on, oldest first. None marks addresses seen just once."""
        weakref.finalize(self, _release, card, self._owned, self._graphs).atexit = False
        with card.make_current():
            self.stream = self.driver.call_for_result("StreamCreate", NON_BLOCKING)
            self._owned.callback(self.driver.call_ignoring_errors, "StreamDestroy", self.stream)
            for launch, kernel in zip(plan.launches, kernels):
                if kernel.name not in self.functions:
                    module = self.driver.load_module(kernel.binary)
                    self._owned.callback(self.driver.call_ignoring_errors, "ModuleUnload", module)
                    function = self.functions[kernel.name] = self.driver.call_for_result(
                        "ModuleGetFunction", module, kernel.name.encode()
                    )
                    self.driver.prepare(function, launch)
            self.constants = self._allocate([data.nbytes for data in plan.constants])
            self._upload(self.constants, plan.constants)
            self.driver.call("StreamSynchronize", self.stream)

    def _allocate(self, sizes: Sequence[int]) -> list[int]:
        """Parts of one allocation, which lasts as long as the device does."""
        *starts, total = accumulate(
            (-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0
        )
        base = self.driver.allocate(total)
        self._owned.callback(self.driver.call_ignoring_errors, "Free", c_uint64(base))
        return [base + start for start in starts]

    def _upload(self, addresses: Sequence[int], arrays: Sequence[Array]) -> None:
        for address, array in zip(addresses, arrays):
            self.driver.copy("HtoD", address, array.ctypes.data, array.nbytes, self.stream)

    def _memory(self, inputs: Sequence[int], outputs: Sequence[int], workspace: int) -> Memory:
        return {
            "argument": inputs,
            "result": outputs,
            "constant": self.constants,
            "workspace": [workspace],
        }

    def _start(self, launch: Launch, stream: c_void_p, addresses: Addresses) -> None:
        self.driver.launch(
            self.functions[launch.kernel], launch, list(map(addresses, launch.buffers)), stream
        )

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        plan, card = self.plan, self.card
        read = [address_of(x, tensor, card, False) for x, tensor in zip(inputs, plan.arguments)]
        written = [address_of(x, tensor, card, True) for x, tensor in zip(outputs, plan.results)]
        _refuse_overlap([*zip(read, plan.arguments)], [*zip(written, plan.results)])
        with self._lock, self.card.make_current():
            if plan.workspace_bytes and stream not in self.workspaces:
                (self.workspaces[stream],) = self._allocate([plan.workspace_bytes])
            self._start_all(
                self._memory(read, written, self.workspaces.get(stream, 0)), c_void_p(stream)
            )

    def _start_all(self, memory: Memory, stream: c_void_p) -> None:
        """Several kernels replay as one graph from the second time that they get the same memory."""
        graphs, start = self._graphs, partial(self._start_each, memory)
        key = *memory["argument"], *memory["result"], *memory["workspace"]
        self.driver.call("StreamIsCapturing", stream, byref(capturing := c_int()))
        if len(self.plan.launches) > 1 and not capturing.value:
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

    def _start_each(self, memory: Memory, stream: c_void_p) -> None:
        for launch in self.plan.launches:
            self._start(launch, stream, partial(_address, memory))

    @cached_property
    def _staging(self) -> Memory:
        """Where host arrays go on the card. It is allocated once."""
        plan, inputs = self.plan, len(self.plan.arguments)
        *tensors, workspace = self._allocate(
            [*(t.bytes for t in plan.arguments + plan.results), plan.workspace_bytes]
        )
        return self._memory(tensors[:inputs], tensors[inputs:], workspace)

    @contextmanager
    def _staged(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Iterator[Memory]:
        """Host buffers on the card, with the outputs copied back at the end."""
        with self._lock, self.card.make_current():
            memory = self._staging
            self._upload([*memory["argument"], *memory["result"]], [*inputs, *outputs])
            yield memory
            for address, array in zip(memory["result"], outputs):
                self.driver.copy("DtoH", array.ctypes.data, address, array.nbytes, self.stream)
            self.driver.call("StreamSynchronize", self.stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._staged(inputs, outputs) as memory:
            self._start_all(memory, self.stream)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        stream, each = self.stream, []
        with self._staged(inputs, outputs) as memory:
            for launch in self.plan.launches:
                start, buffers = partial(self._start, launch, stream), list(set(launch.buffers))
                addresses = partial(_address, memory)
                each.append(
                    seconds_from_memory(self.card, start, buffers, addresses, stream, repeats)
                )
            if len(each) <= 1:
                return Timing(each, sum(each))
            whole = seconds_of(
                self.driver, lambda: self._start_each(memory, stream), stream, repeats
            )
            return Timing(each, whole)


def _address(memory: Memory, buffer: BufferSlice) -> int:
    return memory[buffer.space][buffer.number] + buffer.offset


def _release(card: Card, owned: ExitStack, graphs: dict[Hashable, c_void_p | None]) -> None:
    with suppress(Error), card.make_current():
        for graph in filter(None, graphs.values()):
            card.driver.call_ignoring_errors("GraphExecDestroy", graph)
        owned.close()


def _refuse_overlap(
    inputs: list[tuple[int, TensorSpec]], outputs: list[tuple[int, TensorSpec]]
) -> None:
    """Results with gaps may be interleaved, so for them only an equal start counts."""
    for i, (start, result) in enumerate(outputs):
        for other_start, other in inputs + outputs[:i]:
            dense = all(t.size == t.count for t in (result, other))
            meet = start < other_start + other.bytes and other_start < start + result.bytes
            if meet and (dense or start == other_start):
                raise Error(f"result {result.name} shares its memory with {other.name}")
