"""A plan on the host has one copy of its packed weights, and an arena for each concurrent call."""

import ctypes
import os
import statistics
import time
from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from mixr.backends.machine_code import Kernel
from mixr.runtime.arrays import Array, address_of, allocate_aligned, copy_elements, wrap_address
from mixr.runtime.binding import FIRST_TENSOR_BASE, WORKSPACE_BASE, Binder, Binding, Words
from mixr.runtime.cpu.linker import Linker
from mixr.runtime.cpu.pool import pool_of
from mixr.runtime.device import POISON, Device, Timing
from mixr.runtime.packings import Packing, Placement
from mixr.runtime.plan import FIRST_PARAMETER
from mixr.runtime.resources import ArraySet, Resources
from mixr.support import memory
from mixr.support.arena import align
from mixr.targets import choose_thread_count

STEP_WORDS = 3
PAGE = 4096


class _Arena:
    """An arena is the workspace and the scratch memory of one call at a time. Both only grow."""

    def __init__(self, wanted_threads: int | None) -> None:
        self.wanted_threads = wanted_threads
        self.threads_setting: str | None = None
        self.threads = 0
        self.workspace = self.scratch = np.empty(0, np.uint8)
        self.version = 0
        """This changes whenever the addresses or the count of threads do."""

    def reserve(self, workspace_bytes: int, scratch_stride: int) -> None:
        setting = os.environ.get("MIXR_THREADS")
        if not self.threads or setting != self.threads_setting:
            self.version += 1
            self.threads, self.threads_setting = (
                self.wanted_threads or choose_thread_count(),
                setting,
            )
        for name, size in (
            ("workspace", workspace_bytes),
            ("scratch", scratch_stride * self.threads),
        ):
            if size > (old_size := getattr(self, name).size):
                self.version += 1
                setattr(self, name, np.empty(0, np.uint8))  # The old memory goes first.
                roomy = max(size, old_size * 3 // 2)
                setattr(self, name, allocate_aligned(roomy if memory.fits(roomy) else size))


class _HostState:
    """All the programs of one source share their packed weights and their idle arenas."""

    def __init__(self) -> None:
        self.arenas: list[_Arena] = []
        self.packed = WeakValueDictionary[Hashable, Placement]()
        self.packed_data = ArraySet()


class _CallFrame:
    """A frame has the launches of one binding as the pool takes them, for the memory of one arena."""

    def __init__(self, binding: Binding, entries: Array, bases: Array, arena: _Arena):
        self.scratch_stride = _round_to_pages(binding.scratch_bytes)
        arena.reserve(binding.memory_bytes, self.scratch_stride)
        self.arena, self.version, self.threads = arena, arena.version, arena.threads
        self.scratch = address_of(arena.scratch)
        bases = bases.copy()
        bases[WORKSPACE_BASE] = address_of(arena.workspace)
        words = binding.resolve(bases)
        self.words = words.data

        tensors = binding.bases - FIRST_TENSOR_BASE
        count = len(binding.arguments) + len(binding.results)
        (places,) = np.nonzero((tensors >= 0) & (tensors < count))
        self._unbound = places, tensors[places], words[places]
        self.unbound = list(zip(*(each.tolist() for each in self._unbound)))
        """Each call sets these words. An entry has its index, the number of a tensor, and an offset."""
        self.steps = np.empty((len(binding.launches), STEP_WORDS), np.int64)
        self.steps[:, 0] = entries[binding.launches]
        self.steps[:, 1] = address_of(words) + 8 * (binding.starts + FIRST_PARAMETER)
        self.steps[:, 2] = words[binding.starts]
        self.first_step, self.count = address_of(self.steps), len(self.steps)

    def run(self, first: int, count: int) -> None:
        """Run some launches in a row."""
        pool, steps = pool_of(self.threads), self.first_step + 8 * STEP_WORDS * first
        pool.run(pool.address, steps, count, self.scratch, self.scratch_stride)

    def repeat(self, table: Words) -> None:
        """Run all launches for each row of tensors' addresses, with no Python between the rows."""
        (places, tensors, offsets), first = self._unbound, np.asarray(self.words)
        words, steps = np.tile(first, (len(table), 1)), np.tile(self.steps, (len(table), 1, 1))
        words[:, places] = table[:, tensors] + offsets
        shifts = address_of(words) - address_of(first) + first.nbytes * np.arange(len(table))
        steps[:, :, 1] += shifts[:, None]
        pool, count = pool_of(self.threads), len(table) * self.count
        pool.run(pool.address, address_of(steps), count, self.scratch, self.scratch_stride)


class CpuDevice(Device):
    """This device links a plan's kernels into the process, and runs them on the thread pool."""

    name = "the CPU"

    def __init__(
        self, binder: Binder, kernels: Sequence[Kernel], resources: Resources | None = None
    ):
        resources = resources or Resources()
        self._shared = resources.get_device_state(self.name, _HostState)
        self._threads = resources.threads
        self._linker, entries = Linker(), dict[str, int]()
        for kernel in dict.fromkeys(kernels):
            entries |= self._linker.link(kernel.binary, [kernel.name])
        self._entries = np.array([entries[kernel.name] for kernel in kernels], np.int64)
        self._constants = list(map(address_of, binder.plan.constants))
        self._packed = self._pack_weights(binder, kernels)
        self._bases = binder.list_bases(self._constants, [each.address for each in self._packed])
        super().__init__(binder)

    def _adopt(self, binding: Binding) -> None:
        self.binding, self._frames = binding, dict[_Arena, _CallFrame]()

    def _pack_weights(self, binder: Binder, kernels: Sequence[Kernel]) -> list[Placement]:
        """Run each fixed packing, unless its data is here already. New data goes in one block."""
        keys = [packing.identify(binder.plan, kernels) for packing in binder.packings]
        found = {key: each for key in keys if (each := self._shared.packed.get(key))}
        missing = {key: each for key, each in zip(keys, binder.packings) if key not in found}
        total = sum(align(packing.bytes) for packing in missing.values())
        memory.require(total, "packing the weights")
        free, arena = allocate_aligned(total), _Arena(self._threads)
        for key, packing in missing.items():
            self._run_packing(packing, data := free[: packing.bytes], arena)
            if (kept := self._shared.packed_data.intern(data)) is data:
                free = free[align(packing.bytes) :]
            sources = packing.list_sources(binder.plan)
            found[key] = self._shared.packed[key] = Placement(address_of(kept), kept, sources)
        return [found[key] for key in keys]

    def _run_packing(self, packing: Packing, data: Array, arena: _Arena) -> None:
        for number, launch in packing.launches.items():
            listed = packing.list_words(launch, self._constants, address_of(data))[FIRST_PARAMETER:]
            words = (ctypes.c_uint64 * len(listed))(*listed)
            step = np.array(
                [self._entries[number], ctypes.addressof(words), launch.blocks], np.int64
            )
            arena.reserve(0, stride := _round_to_pages(launch.scratch_bytes))
            pool = pool_of(arena.threads)
            pool.run(pool.address, address_of(step), 1, address_of(arena.scratch), stride)

    def _take_frame(self, addresses: Sequence[int]) -> _CallFrame:
        """Return a frame that is bound to a call's buffers. The caller gives its arena back."""
        for *ends, tensor in self._list_copies(addresses) if self._overwrites else ():
            source, destination = (wrap_address(at, tensor.size, tensor.dtype.numpy) for at in ends)
            copy_elements(source, destination, tensor)
        try:
            arena = self._shared.arenas.pop()
        except IndexError:
            arena = _Arena(self._threads)
        frame = self._frames.get(arena)
        is_stale = arena.threads_setting != os.environ.get("MIXR_THREADS")
        if frame is None or frame.version != arena.version or is_stale:
            try:
                frame = _CallFrame(self.binding, self._entries, self._bases, arena)
            except BaseException:
                self._shared.arenas.append(arena)
                raise
            self._frames[arena] = frame
        for i, number, offset in frame.unbound:
            frame.words[i] = addresses[number] + offset
        return frame

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.run_at([*map(address_of, (*inputs, *outputs))], 0)

    def run_at(self, addresses: Sequence[int], stream: int) -> None:
        frame = self._take_frame(addresses)
        try:
            frame.run(0, frame.count)
        finally:
            self._shared.arenas.append(frame.arena)

    def repeat_at(self, table: Words, stream: int) -> None:
        if self._overwrites:  # Any row may need a copy first.
            super().repeat_at(table, stream)
            return
        frame = self._take_frame(table[0].tolist())
        try:
            frame.repeat(table)
        finally:
            self._shared.arenas.append(frame.arena)

    def run_poisoned(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        frame = self._take_frame([*map(address_of, (*inputs, *outputs))])
        try:
            frame.arena.workspace[: self.binding.memory_bytes] = POISON
            frame.arena.scratch[: frame.scratch_stride * frame.threads] = POISON
            frame.run(0, frame.count)
        finally:
            self._shared.arenas.append(frame.arena)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        frame = self._take_frame([*map(address_of, (*inputs, *outputs))])
        first = self.binding.repack_count

        def time_launch(launch: int) -> float:
            start = time.perf_counter()
            frame.run(launch, 1)
            return time.perf_counter() - start

        try:
            frame.run(0, first)
            rounds = [list(map(time_launch, range(first, frame.count))) for _ in range(repeats + 1)]
        finally:
            self._shared.arenas.append(frame.arena)
        per_launch = [statistics.median(samples) for samples in zip(*rounds[1:])]
        return Timing(per_launch, statistics.median(map(sum, rounds[1:])))


def _round_to_pages(size: int) -> int:
    return size + -size % PAGE
