"""Run a plan on an NVIDIA card."""

import ctypes
import statistics
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cached_property
from itertools import accumulate
from typing import Any

from mixr.backends.codegen import Kernel
from mixr.errors import Error
from mixr.runtime import cuda_driver as driver
from mixr.runtime.arrays import Array
from mixr.runtime.cuda_driver import Card, call, made
from mixr.runtime.device import Device
from mixr.runtime.device_tensors import address_of
from mixr.runtime.plan import Buffer, Plan, Tensor

MAX_DYNAMIC_SHARED_BYTES = 8
NON_BLOCKING = 1
LAUNCHES_A_GRAPH = 10
MAX_GRAPHS = 32
ALIGNMENT = 256

Memory = dict[str, Sequence[int]]
"""The device addresses of each of a plan's spaces."""


class CudaDevice(Device):
    def __init__(self, plan: Plan, kernels: Sequence[Kernel], card: Card):
        self.plan, self.card, self.name = plan, card, card.name
        self.functions: dict[str, c_void_p] = {}
        self.workspaces: dict[int, int] = {}
        self._owned, self._lock = ExitStack(), threading.Lock()
        self._graphs: dict[Hashable, c_void_p | None] = {}
        """By the addresses that each runs on, oldest first. None marks addresses seen just once."""
        weakref.finalize(self, _release, card, self._owned, self._graphs).atexit = False
        with card.current():
            self.stream = made("cuStreamCreate", NON_BLOCKING)
            self._owned.callback(_quietly, "cuStreamDestroy_v2", self.stream)
            for launch, kernel in zip(plan.launches, kernels):
                if kernel.name not in self.functions:
                    module = driver.load_module(kernel.binary)
                    self._owned.callback(_quietly, "cuModuleUnload", module)
                    function = self.functions[kernel.name] = made(
                        "cuModuleGetFunction", module, kernel.name.encode()
                    )
                    call(
                        "cuFuncSetAttribute",
                        function,
                        MAX_DYNAMIC_SHARED_BYTES,
                        launch.scratch_bytes,
                    )
            self.constants = self._allocate([data.nbytes for data in plan.constants])
            self._upload(self.constants, plan.constants)
            call("cuStreamSynchronize", self.stream)

    def _allocate(self, sizes: Sequence[int]) -> list[int]:
        """Parts of one allocation, which lasts as long as the device does."""
        *starts, total = accumulate(
            (-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0
        )
        base = driver.allocate(total)
        self._owned.callback(_quietly, "cuMemFree_v2", c_uint64(base))
        return [base + start for start in starts]

    def _upload(self, addresses: Sequence[int], arrays: Sequence[Array]) -> None:
        for address, array in zip(addresses, arrays):
            source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, self.stream)

    def _memory(self, inputs: Sequence[int], outputs: Sequence[int], workspace: int) -> Memory:
        return {
            "argument": inputs,
            "result": outputs,
            "constant": self.constants,
            "workspace": [workspace],
        }

    def _start(self, number: int, memory: Memory, stream: c_void_p) -> None:
        launch, values = self.plan.launches[number], []
        for given in launch.arguments:
            buffer = given if isinstance(given, Buffer) else given.buffer
            address = memory[buffer.space][buffer.number] + buffer.offset
            if isinstance(given, Buffer):
                values.append(c_uint64(address))
            else:
                values.append(driver.encode_tensor_map(address, buffer.dtype.bytes, *given.layout))
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = launch.blocks, launch.threads, launch.scratch_bytes
        driver.launch(self.functions[launch.kernel], *sizes, stream, pointers, launch.starts_early)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        plan, ordinal = self.plan, self.card.ordinal
        read = [address_of(x, tensor, ordinal, False) for x, tensor in zip(inputs, plan.arguments)]
        written = [address_of(x, tensor, ordinal, True) for x, tensor in zip(outputs, plan.results)]
        _refuse_overlap([*zip(read, plan.arguments)], [*zip(written, plan.results)])
        with self._lock, self.card.current():
            if plan.workspace_bytes and stream not in self.workspaces:
                (self.workspaces[stream],) = self._allocate([plan.workspace_bytes])
            self._start_all(
                self._memory(read, written, self.workspaces.get(stream, 0)), c_void_p(stream)
            )

    def _start_all(self, memory: Memory, stream: c_void_p) -> None:
        """Several kernels replay as one graph from the second time that they get the same memory."""
        numbers, graphs = range(len(self.plan.launches)), self._graphs
        key = *memory["argument"], *memory["result"], *memory["workspace"]
        call("cuStreamIsCapturing", stream, byref(capturing := c_int()))
        if len(numbers) > 1 and not capturing.value:
            if key in graphs:
                graphs[key] = graphs.pop(key) or self._captured(numbers, memory)
                call("cuGraphLaunch", graphs[key], stream)
                return
            graphs[key] = None
            if len(graphs) > MAX_GRAPHS and (oldest := graphs.pop(next(iter(graphs)))):
                call("cuGraphExecDestroy", oldest)
        for number in numbers:
            self._start(number, memory, stream)

    def _captured(self, numbers: Iterable[int], memory: Memory) -> c_void_p:
        call("cuStreamBeginCapture_v2", self.stream, driver.CAPTURE_RELAXED)
        try:
            for number in numbers:
                self._start(number, memory, self.stream)
        finally:
            call("cuStreamEndCapture", self.stream, byref(graph := c_void_p()))
        replay = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        call("cuGraphDestroy", graph)
        return replay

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
        with self._lock, self.card.current():
            memory = self._staging
            self._upload([*memory["argument"], *memory["result"]], [*inputs, *outputs])
            yield memory
            for address, array in zip(memory["result"], outputs):
                into, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
                call("cuMemcpyDtoHAsync_v2", into, c_uint64(address), size, self.stream)
            call("cuStreamSynchronize", self.stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._staged(inputs, outputs) as memory:
            self._start_all(memory, self.stream)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> list[float]:
        with self._staged(inputs, outputs) as memory:
            return [
                self._time(number, memory, repeats) for number in range(len(self.plan.launches))
            ]

    def _time(self, number: int, memory: Memory, repeats: int) -> float:
        """From a graph of several launches, so that the host's share is left out."""
        with ExitStack() as stack:
            replay = self._captured([number] * LAUNCHES_A_GRAPH, memory)
            stack.callback(_quietly, "cuGraphExecDestroy", replay)
            start, end = events = [made("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                stack.callback(_quietly, "cuEventDestroy_v2", event)
            samples = []
            for _ in range(repeats + 1):
                call("cuEventRecord", start, self.stream)
                call("cuGraphLaunch", replay, self.stream)
                call("cuEventRecord", end, self.stream)
                call("cuEventSynchronize", end)
                samples.append(made("cuEventElapsedTime", start, end, type=c_float).value)
        return statistics.median(samples[1:]) / 1000 / LAUNCHES_A_GRAPH


def _quietly(name: str, *arguments: Any) -> None:
    """After a kernel faults every call fails, and the first failure is the one to report."""
    with suppress(Error):
        call(name, *arguments)


def _release(card: Card, owned: ExitStack, graphs: dict[Hashable, c_void_p | None]) -> None:
    with suppress(Error), card.current():
        for graph in filter(None, graphs.values()):
            _quietly("cuGraphExecDestroy", graph)
        owned.close()


def _refuse_overlap(inputs: list[tuple[int, Tensor]], outputs: list[tuple[int, Tensor]]) -> None:
    """Results with gaps may be interleaved, so for them only an equal start counts."""
    for i, (start, result) in enumerate(outputs):
        for other_start, other in inputs + outputs[:i]:
            dense = all(t.size == t.count for t in (result, other))
            meet = start < other_start + other.bytes and other_start < start + result.bytes
            if meet and (dense or start == other_start):
                raise Error(f"result {result.name} shares its memory with {other.name}")
