"""On a GPU, the stages and the copies between them go in one stream. Only a read waits for it."""

import math
import threading
from ctypes import c_void_p
from functools import partial
from typing import Any

import numpy as np

from mixr.runtime.arrays import Array
from mixr.runtime.device import Device
from mixr.runtime.gpu import tensors
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.memory import PER_THREAD_STREAM, Block, CardMemory
from mixr.runtime.program import StaticProgram
from mixr.runtime.resources import Resources
from mixr.runtime.staged.memory import BlockPool, Span, StageMemory
from mixr.support.errors import Error


class GpuMemory(StageMemory):
    """The card must be current. Without a `stream`, it takes the one that calls on host arrays share."""

    ALIGNMENT = tensors.ALIGNMENT

    def __init__(self, card: Card, resources: Resources, stream: int | None):
        self._card, self._driver = card, card.driver
        self._shared = resources.get_device_state(card.ordinal, partial(CardMemory, card))
        stream = self._shared.stream.value or 0 if stream is None else stream
        # A block is free again as soon as its last use is queued, so each stream has its own.
        own = -threading.get_ident() if stream == PER_THREAD_STREAM else stream
        make = partial(BlockPool, partial(_allocate, card), math.inf)
        super().__init__(resources.get_device_state((card.ordinal, own), make), stream)
        self._stream = c_void_p(stream)

    def get_device(self, program: StaticProgram) -> Device:
        return program._get_device(self._card.ordinal)

    def adopt(self, flat: Array) -> Span:
        span = self.allocate(flat.nbytes)
        self._transfer("HtoD", span.address, flat.ctypes.data, flat.nbytes)
        return span

    def read(self, span: Span, count: int, dtype: np.dtype[Any]) -> Array:
        flat = np.empty(count, dtype)
        self._transfer("DtoH", flat.ctypes.data, span.address, flat.nbytes)
        return flat

    def _transfer(self, direction: str, to: int, source: int, size: int) -> None:
        with self._shared.lock:
            if self._driver.is_capturing(self._stream):
                raise Error(
                    "this program takes a size or a branch from data, so no graph can capture it"
                )
            self._driver.copy(direction, to, source, size, self._stream)
            if direction == "DtoH":
                self._driver.call("StreamSynchronize", self._stream)

    def copy(self, to: Span, source: Span, size: int) -> None:
        with self._shared.lock:
            self._driver.copy("DtoD", to.address, source.address, size, self._stream)

    def copy_rows(
        self, to: Span, source: Span, size: int, rows: int, pitches: tuple[int, int]
    ) -> None:
        with self._shared.lock:
            self._driver.copy_rows(to.address, source.address, size, rows, pitches, self._stream)


def _allocate(card: Card, size: int) -> Span:
    return Span((block := Block(card, size)).address, block)
