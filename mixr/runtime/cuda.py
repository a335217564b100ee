"""Run a plan on an NVIDIA card."""

import ctypes
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from mixr.backends.codegen import Kernel
from mixr.errors import Error
from mixr.runtime import cuda_driver as driver
from mixr.runtime.arrays import Array
from mixr.runtime.cuda_driver import Card, call, made, quietly
from mixr.runtime.cuda_timing import Addresses, seconds_from_memory, seconds_of
from mixr.runtime.device import Device, Timing
from mixr.runtime.device_tensors import address_of
from mixr.runtime.plan import Buffer, Launch, Plan, Tensor

MAX_DYNAMIC_SHARED_BYTES = 8
NON_BLOCKING = 1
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
            self._owned.callback(quietly, "cuStreamDestroy_v2", self.stream)
            for launch, kernel in zip(plan.launches, kernels):
                if kernel.name not in self.functions:
                    module = driver.load_module(kernel.binary)
                    self._owned.callback(quietly, "cuModuleUnload", module)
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
        self._owned.callback(quietly, "cuMemFree_v2", c_uint64(base))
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

    def _start(self, launch: Launch, stream: c_void_p, addresses: Addresses) -> None:
        values = []
        for given, buffer in zip(launch.arguments, launch.buffers):
            address = addresses(buffer)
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
        graphs, start = self._graphs, partial(self._start_each, memory)
        key = *memory["argument"], *memory["result"], *memory["workspace"]
        call("cuStreamIsCapturing", stream, byref(capturing := c_int()))
        if len(self.plan.launches) > 1 and not capturing.value:
            if key in graphs:
                graphs[key] = graphs.pop(key) or driver.captured(
                    lambda: start(self.stream), self.stream
                )
                call("cuGraphLaunch", graphs[key], stream)
                return
            graphs[key] = None
            if len(graphs) > MAX_GRAPHS and (oldest := graphs.pop(next(iter(graphs)))):
                call("cuGraphExecDestroy", oldest)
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

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        stream, cache, each = self.stream, self.card.cache_bytes, []
        with self._staged(inputs, outputs) as memory:
            for launch in self.plan.launches:
                start, buffers = partial(self._start, launch, stream), list(set(launch.buffers))
                addresses = partial(_address, memory)
                each.append(seconds_from_memory(start, buffers, addresses, cache, stream, repeats))
            if len(each) <= 1:
                return Timing(each, sum(each))
            whole = seconds_of(lambda: self._start_each(memory, stream), stream, repeats)
            return Timing(each, whole)


def _address(memory: Memory, buffer: Buffer) -> int:
    return memory[buffer.space][buffer.number] + buffer.offset


def _release(card: Card, owned: ExitStack, graphs: dict[Hashable, c_void_p | None]) -> None:
    with suppress(Error), card.current():
        for graph in filter(None, graphs.values()):
            quietly("cuGraphExecDestroy", graph)
        owned.close()


def _refuse_overlap(inputs: list[tuple[int, Tensor]], outputs: list[tuple[int, Tensor]]) -> None:
    """Results with gaps may be interleaved, so for them only an equal start counts."""
    for i, (start, result) in enumerate(outputs):
        for other_start, other in inputs + outputs[:i]:
            dense = all(t.size == t.count for t in (result, other))
            meet = start < other_start + other.bytes and other_start < start + result.bytes
            if meet and (dense or start == other_start):
                raise Error(f"result {result.name} shares its memory with {other.name}")
