"""A plan on the host: its packed weights, and the memory of each call that is under way."""

import ctypes
import os
import statistics
import time
from collections.abc import Mapping, Sequence

from mixr.backends.codegen import Kernel
from mixr.runtime.arrays import Array, address_of, allocate_aligned
from mixr.runtime.cpu.linker import Linker
from mixr.runtime.cpu.pool import pool_of
from mixr.runtime.device import Device, Timing
from mixr.runtime.plan import Launch, Plan
from mixr.support import memory
from mixr.targets import thread_count

STEP_WORDS = 3
PAGE = 4096


class _Call:
    """Launches, bound to a workspace and scratch of their own, which later calls use again."""

    def __init__(
        self, device: "CpuDevice", launches: Sequence[Launch], prepared: Array, workspace_bytes: int
    ):
        self.setting, self.threads = os.environ.get("MIXR_THREADS"), thread_count()
        most = max((launch.scratch_bytes for launch in launches), default=0)
        self.stride, self.count = most + -most % PAGE, len(launches)
        self.memory = (
            allocate_aligned(self.stride * self.threads),
            allocate_aligned(workspace_bytes),
        )
        self.scratch, self.prepared = self.memory[0].ctypes.data, prepared
        fixed: Mapping[str, Sequence[Array]] = {
            "constant": device.plan.constants,
            "prepared": [prepared],
            "workspace": self.memory[1:],
        }
        buffers = [buffer for launch in launches for buffer in launch.buffers]
        self.addresses = (ctypes.c_uint64 * len(buffers))()
        self.open: list[tuple[int, bool, int]] = []
        """Each address that a call sets: whether it is a result's, and whose."""
        for i, buffer in enumerate(buffers):
            if buffer.space in fixed:
                self.addresses[i] = fixed[buffer.space][buffer.number].ctypes.data + buffer.offset
            else:
                self.open.append((i, buffer.space == "result", buffer.number))
        words, first = [], ctypes.addressof(self.addresses)
        for launch in launches:
            words += device.entries[launch.kernel], first, launch.blocks
            first += 8 * len(launch.arguments)
        self.steps = (ctypes.c_uint64 * len(words))(*words)

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> "_Call":
        for i, is_result, number in self.open:
            self.addresses[i] = address_of((outputs if is_result else inputs)[number])
        return self

    def run(self, only: int | None = None) -> None:
        pool, first = pool_of(self.threads), ctypes.addressof(self.steps)
        steps = (first, self.count) if only is None else (first + 8 * STEP_WORDS * only, 1)
        pool.run(pool.address, *steps, self.scratch, self.stride)


class CpuDevice(Device):
    name = "the CPU"

    def __init__(self, plan: Plan, kernels: Sequence[Kernel]):
        self.plan, self._idle = plan, list[_Call]()
        self._linker, self.entries = Linker(), dict[str, int]()
        for kernel in dict.fromkeys(kernels):
            self.entries |= self._linker.link(kernel.binary, [kernel.name])
        # Where weights are given as inputs, each call packs them anew.
        self._packs_inputs = any(
            buffer.space == "argument" for each in plan.init_launches for buffer in each.buffers
        )
        memory.require(plan.prepared_bytes, "packing the weights")
        self._prepared = None if self._packs_inputs else allocate_aligned(plan.prepared_bytes)
        if self._prepared is not None and plan.init_launches:
            _Call(self, plan.init_launches, self._prepared, 0).run()

    def _bound(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> _Call:
        plan, prepared = self.plan, self._prepared
        try:
            call = self._idle.pop()
        except IndexError:
            call = None
        if call is None or call.setting != os.environ.get("MIXR_THREADS"):
            prepared = allocate_aligned(plan.prepared_bytes) if prepared is None else prepared
            call = _Call(self, plan.launches, prepared, plan.workspace_bytes)
        if self._packs_inputs:
            _Call(self, plan.init_launches, call.prepared, 0).bind(inputs, outputs).run()
        return call.bind(inputs, outputs)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (call := self._bound(inputs, outputs)).run()
        self._idle.append(call)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        call = self._bound(inputs, outputs)

        def seconds(launch: int) -> float:
            start = time.perf_counter()
            call.run(launch)
            return time.perf_counter() - start

        rounds = [list(map(seconds, range(call.count))) for _ in range(repeats + 1)]
        each = [statistics.median(samples) for samples in zip(*rounds[1:])]
        return Timing(each, statistics.median(map(sum, rounds[1:])))
