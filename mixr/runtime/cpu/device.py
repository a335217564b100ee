"""A plan on the host has one copy of its packed weights, and a frame for each concurrent call."""

import ctypes
import os
import statistics
import time
from collections.abc import Mapping, Sequence

from mixr.backends.codegen import Kernel
from mixr.runtime.arrays import Array, address_of, allocate_aligned
from mixr.runtime.cpu.linker import Linker
from mixr.runtime.cpu.pool import pool_of
from mixr.runtime.device import POISON, Device, Timing
from mixr.runtime.plan import Launch, Plan
from mixr.support import memory
from mixr.targets import choose_thread_count

STEP_WORDS = 3
PAGE = 4096


class _CallFrame:
    """A frame binds launches to a workspace and scratch memory of its own. Later calls reuse it."""

    def __init__(
        self, device: "CpuDevice", launches: Sequence[Launch], prepared: Array, workspace_bytes: int
    ):
        self.threads_setting, self.threads = os.environ.get("MIXR_THREADS"), choose_thread_count()
        scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
        self.scratch_stride = scratch_bytes + -scratch_bytes % PAGE
        self.count = len(launches)
        self.memory = (
            allocate_aligned(self.scratch_stride * self.threads),
            allocate_aligned(workspace_bytes),
        )
        self.scratch, self.prepared = self.memory[0].ctypes.data, prepared
        fixed_spaces: Mapping[str, Sequence[Array]] = {
            "constant": device.plan.constants,
            "prepared": [prepared],
            "workspace": self.memory[1:],
        }
        buffers = [each for launch in launches for each in (*launch.buffers, *launch.sizes)]
        self.addresses = (ctypes.c_uint64 * len(buffers))()
        self.unbound: list[tuple[int, bool, int]] = []
        """Each call sets these addresses. An entry has its index, whether it is a result, and which."""
        for i, buffer in enumerate(buffers):
            if isinstance(buffer, int):
                self.addresses[i] = buffer
            elif buffer.space in fixed_spaces:
                self.addresses[i] = (
                    fixed_spaces[buffer.space][buffer.number].ctypes.data + buffer.offset
                )
            else:
                self.unbound.append((i, buffer.space == "result", buffer.number))
        words, first = [], ctypes.addressof(self.addresses)
        for launch in launches:
            words += device.entries[launch.kernel], first, launch.blocks
            first += 8 * (len(launch.arguments) + len(launch.sizes))
        self.steps = (ctypes.c_uint64 * len(words))(*words)

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> "_CallFrame":
        """Set the addresses of one call's arguments and results."""
        for i, is_result, number in self.unbound:
            self.addresses[i] = address_of((outputs if is_result else inputs)[number])
        return self

    def run(self, only: int | None = None) -> None:
        """Run all the launches, or `only` the one with that index."""
        first, count = ctypes.addressof(self.steps), self.count
        if only is not None:
            first, count = first + 8 * STEP_WORDS * only, 1
        pool = pool_of(self.threads)
        pool.run(pool.address, first, count, self.scratch, self.scratch_stride)


class CpuDevice(Device):
    """This device links a plan's kernels into the process, and runs them on the thread pool."""

    name = "the CPU"

    def __init__(self, plan: Plan, kernels: Sequence[Kernel]):
        self.plan, self._idle = plan, list[_CallFrame]()
        self._linker, self.entries = Linker(), dict[str, int]()
        for kernel in dict.fromkeys(kernels):
            self.entries |= self._linker.link(kernel.binary, [kernel.name])
        self._packs_inputs = plan.packs_inputs
        memory.require(plan.prepared_bytes, "packing the weights")
        self._prepared = None if self._packs_inputs else allocate_aligned(plan.prepared_bytes)
        if self._prepared is not None and plan.init_launches:
            _CallFrame(self, plan.init_launches, self._prepared, 0).run()

    def _bind_frame(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> _CallFrame:
        """Return an idle frame or a new one, bound to these buffers."""
        plan, prepared = self.plan, self._prepared
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = None
        if frame is None or frame.threads_setting != os.environ.get("MIXR_THREADS"):
            prepared = allocate_aligned(plan.prepared_bytes) if prepared is None else prepared
            frame = _CallFrame(self, plan.launches, prepared, plan.workspace_bytes)
        if self._packs_inputs:
            _CallFrame(self, plan.init_launches, frame.prepared, 0).bind(inputs, outputs).run()
        return frame.bind(inputs, outputs)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        frame = self._bind_frame(inputs, outputs)
        frame.run()
        self._idle.append(frame)

    def run_poisoned(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        frame = self._bind_frame(inputs, outputs)
        for scratch_or_workspace in frame.memory:
            scratch_or_workspace.fill(POISON)
        frame.run()
        self._idle.append(frame)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        frame = self._bind_frame(inputs, outputs)

        def time_launch(launch: int) -> float:
            start = time.perf_counter()
            frame.run(launch)
            return time.perf_counter() - start

        rounds = [list(map(time_launch, range(frame.count))) for _ in range(repeats + 1)]
        per_launch = [statistics.median(samples) for samples in zip(*rounds[1:])]
        return Timing(per_launch, statistics.median(map(sum, rounds[1:])))
