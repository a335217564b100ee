"""On a GPU, the stages and the copies between them go in one stream. Only a read waits for it."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import c_void_p
from functools import partial
from typing import Any

import numpy as np

from mixr.runtime.arrays import Array
from mixr.runtime.binding import Words
from mixr.runtime.gpu import tensors
from mixr.runtime.gpu.device import GpuDevice
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.memory import PER_THREAD_STREAM, Block, CardMemory
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import StaticProgram
from mixr.runtime.resources import Resources
from mixr.runtime.staged.memory import BlockPool, Span, StageMemory
from mixr.runtime.staged.replay import Recording
from mixr.support.errors import Error
from mixr.support.forks import ForkSafeLock
from mixr.support.lru import LruCache

Tensors = Mapping[int, tuple[Any, TensorSpec]]
"""These are a user's tensors by their numbers, each with what a program expects of it."""


class GpuMemory(StageMemory):
    """The card must be current. Without a `stream`, it takes the one that calls on host arrays share."""

    ALIGNMENT = tensors.ALIGNMENT

    def __init__(self, card: Card, resources: Resources, stream: int | None):
        self._card, self._driver, is_launch = card, card.driver, stream is not None
        self._shared = resources.get_device_state(card.ordinal, partial(CardMemory, card))
        stream = self._shared.stream.value or 0 if stream is None else stream
        # A block is free again as soon as its last use is queued, so each stream has its own.
        self._key = card.ordinal, -threading.get_ident() if stream == PER_THREAD_STREAM else stream
        pool, lock = resources.get_device_state(self._key, partial(_make_pool, card))
        super().__init__(pool)
        self._handle, self._stream = stream, c_void_p(stream)
        self.lock = lock if is_launch else nullcontext()
        """A launch holds this throughout, since a replay uses the pool's blocks without taking them."""
        self._recording: Recording | None = None

    def run_or_replay(
        self, call: Callable[[], None], key: Hashable | None, recordings: LruCache[Recording]
    ) -> None:
        if key is None or self._driver.is_capturing(self._stream):
            call()
        elif (earlier := recordings.get(key := (self._key, key))) is None:
            self._recording = Recording()
            call()
            recordings.put(key, self._recording)
        elif earlier.is_complete:
            with self._shared.lock:
                earlier.replay(self._shared, self._stream)
        else:
            call()

    def _prepare_runs(
        self, stage: StaticProgram, rows: Sequence[Sequence[int]] | Words
    ) -> GpuDevice:
        device = stage._get_device(self._card.ordinal)
        assert isinstance(device, GpuDevice)
        if self._recording:
            self._recording.add_runs(device, rows)
        return device

    def run(self, stage: StaticProgram, addresses: Sequence[int]) -> None:
        self._prepare_runs(stage, [addresses]).run_at(addresses, self._handle)

    def repeat(self, stage: StaticProgram, table: Words) -> None:
        self._prepare_runs(stage, table).repeat_at(table, self._handle)

    @contextmanager
    def borrow(
        self, inputs: Tensors, outputs: Tensors, stream: int
    ) -> Iterator[tuple[dict[int, Span], dict[int, Span]]]:
        """Yield the memory of a user's tensors. The work inside takes its place in the user's stream."""
        theirs = c_void_p(stream)
        if self._driver.is_capturing(theirs):
            raise Error("each call of a session is a graph already, so no graph can capture it")
        read, written = (
            {
                i: Span(tensors.address_of(given, spec, self._card, stream, each is outputs), given)
                for i, (given, spec) in each.items()
            }
            for each in (inputs, outputs)
        )
        tensors.refuse_overlap(
            [(span.address, inputs[i][1]) for i, span in read.items()],
            [(span.address, outputs[j][1]) for j, span in written.items()],
        )
        self._driver.wait_for_stream(self._stream, theirs)
        try:
            yield read, written
        finally:
            self._driver.wait_for_stream(theirs, self._stream)

    def adopt(self, flat: Array) -> Span:
        span = self.allocate(flat.nbytes)
        self._transfer("HtoD", span.address, flat.ctypes.data, flat.nbytes)
        return span

    def read(self, span: Span, count: int, dtype: np.dtype[Any]) -> Array:
        flat = np.empty(count, dtype)
        self._transfer("DtoH", flat.ctypes.data, span.address, flat.nbytes)
        return flat

    def _transfer(self, direction: str, to: int, source: int, size: int) -> None:
        if self._recording:
            self._recording.abandon()
        with self._shared.lock:
            if self._driver.is_capturing(self._stream):
                raise Error(
                    "this program takes a size or a branch from data, so no graph can capture it"
                )
            self._driver.copy(direction, to, source, size, self._stream)
            if direction == "DtoH":
                self._driver.call("StreamSynchronize", self._stream)

    def copy(self, to: Span, source: Span, size: int) -> None:
        self._enqueue_copy(partial(self._driver.copy, "DtoD", to.address, source.address, size))

    def copy_rows(
        self, to: Span, source: Span, size: int, rows: int, pitches: tuple[int, int]
    ) -> None:
        ends = to.address, source.address
        self._enqueue_copy(partial(self._driver.copy_rows, *ends, size, rows, pitches))

    def _enqueue_copy(self, enqueue: Callable[[c_void_p], None]) -> None:
        if self._recording:
            self._recording.add_copy(enqueue)
        with self._shared.lock:
            enqueue(self._stream)


def _make_pool(card: Card) -> tuple[BlockPool, ForkSafeLock]:
    def allocate(size: int) -> Span:
        return Span((block := Block(card, size)).address, block)

    return BlockPool(allocate, math.inf), ForkSafeLock()
