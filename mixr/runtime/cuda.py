"""Run a plan on an NVIDIA card."""

import ctypes
import statistics
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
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

Memory = dict[str, Sequence[int]]
"""The device addresses of each of a plan's spaces."""


class CudaDevice(Device):
    def __init__(self, plan: Plan, kernels: Sequence[Kernel], card: Card):
        self.plan, self.card, self.name = plan, card, card.name
        self.functions: list[c_void_p] = []
        self.workspaces: dict[int, int] = {}
        self._owned = ExitStack()
        weakref.finalize(self, _release, card, self._owned).atexit = False
        with card.current():
            for launch, kernel in zip(plan.launches, kernels):
                module = driver.load_module(kernel.binary)
                self._owned.callback(call, "cuModuleUnload", module)
                function = made("cuModuleGetFunction", module, kernel.name.encode())
                call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, launch.scratch_bytes)
                self.functions.append(function)
            self.constants = [_allocate(self._owned, len(data)) for data in plan.constants]
            with _own_stream() as stream:
                for address, data in zip(self.constants, plan.constants):
                    call(
                        "cuMemcpyHtoDAsync_v2", c_uint64(address), data, c_size_t(len(data)), stream
                    )
                call("cuStreamSynchronize", stream)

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
        driver.launch(self.functions[number], *sizes, stream, pointers, launch.starts_early)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        plan, ordinal = self.plan, self.card.ordinal
        read = [address_of(x, tensor, ordinal, False) for x, tensor in zip(inputs, plan.arguments)]
        written = [address_of(x, tensor, ordinal, True) for x, tensor in zip(outputs, plan.results)]
        _refuse_overlap([*zip(read, plan.arguments)], [*zip(written, plan.results)])
        with self.card.current():
            if plan.workspace_bytes and stream not in self.workspaces:
                self.workspaces[stream] = _allocate(self._owned, plan.workspace_bytes)
            memory = self._memory(read, written, self.workspaces.get(stream, 0))
            for number in range(len(plan.launches)):
                self._start(number, memory, c_void_p(stream))

    @contextmanager
    def _staged(
        self, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[tuple[Memory, c_void_p]]:
        """Host buffers on the card, with the outputs copied back at the end."""
        with self.card.current(), ExitStack() as stack, _own_stream() as stream:
            addresses = [_allocate(stack, array.nbytes) for array in (*inputs, *outputs)]
            for address, array in zip(addresses, (*inputs, *outputs)):
                source = c_void_p(array.ctypes.data)
                call(
                    "cuMemcpyHtoDAsync_v2",
                    c_uint64(address),
                    source,
                    c_size_t(array.nbytes),
                    stream,
                )
            results = addresses[len(inputs) :]
            yield (
                self._memory(addresses, results, _allocate(stack, self.plan.workspace_bytes)),
                stream,
            )
            for address, array in zip(results, outputs):
                into = c_void_p(array.ctypes.data)
                call(
                    "cuMemcpyDtoHAsync_v2", into, c_uint64(address), c_size_t(array.nbytes), stream
                )
            call("cuStreamSynchronize", stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._staged(inputs, outputs) as (memory, stream):
            for number in range(len(self.plan.launches)):
                self._start(number, memory, stream)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> list[float]:
        with self._staged(inputs, outputs) as (memory, stream):
            return [
                self._time(number, memory, stream, repeats)
                for number in range(len(self.plan.launches))
            ]

    def _time(self, number: int, memory: Memory, stream: c_void_p, repeats: int) -> float:
        """From a graph of several launches, so that the host's share is left out."""
        with ExitStack() as stack:
            call("cuStreamBeginCapture_v2", stream, driver.CAPTURE_RELAXED)
            for _ in range(LAUNCHES_A_GRAPH):
                self._start(number, memory, stream)
            call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
            stack.callback(call, "cuGraphDestroy", graph)
            replay = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
            stack.callback(call, "cuGraphExecDestroy", replay)
            start, end = events = [made("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                stack.callback(call, "cuEventDestroy_v2", event)
            samples = []
            for _ in range(repeats + 1):
                call("cuEventRecord", start, stream)
                call("cuGraphLaunch", replay, stream)
                call("cuEventRecord", end, stream)
                call("cuEventSynchronize", end)
                samples.append(made("cuEventElapsedTime", start, end, type=c_float).value)
        return statistics.median(samples[1:]) / 1000 / LAUNCHES_A_GRAPH


def _allocate(owner: ExitStack, size: int) -> int:
    address = driver.allocate(size)
    owner.callback(_quietly, "cuMemFree_v2", c_uint64(address))
    return address


def _quietly(name: str, *arguments: Any) -> None:
    """After a kernel faults every call fails, and the first failure is the one to report."""
    with suppress(Error):
        call(name, *arguments)


@contextmanager
def _own_stream() -> Iterator[c_void_p]:
    stream = made("cuStreamCreate", NON_BLOCKING)
    try:
        yield stream
    finally:
        _quietly("cuStreamDestroy_v2", stream)


def _release(card: Card, owned: ExitStack) -> None:
    with suppress(Error), card.current():
        owned.close()


def _refuse_overlap(inputs: list[tuple[int, Tensor]], outputs: list[tuple[int, Tensor]]) -> None:
    """Results with gaps may be interleaved, so for them only an equal start counts."""
    for i, (start, result) in enumerate(outputs):
        for other_start, other in inputs + outputs[:i]:
            dense = all(t.size == t.count for t in (result, other))
            meet = start < other_start + other.bytes and other_start < start + result.bytes
            if meet and (dense or start == other_start):
                raise Error(f"result {result.name} shares its memory with {other.name}")
