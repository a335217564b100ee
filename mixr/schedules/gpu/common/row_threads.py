"""The threads that share a row exchange values by shuffles, and beyond a warp by shared memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, flatten, num_points
from mixr.dtypes import DType
from mixr.schedules.builder import Value, ceil_div
from mixr.schedules.common.evaluate import Evaluator
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.gpu.common.streaming import (
    MIN_THREADS,
    VECTOR_BYTES,
    begin_kernel,
    map_to_threads,
)
from mixr.targets import Gpu

THREADS_TO_FILL = 1024
"""With this many threads for each multiprocessor, a grid fills the chip."""


class RowThreads:
    """This begins a kernel in which `size` threads share each of the `parts` of each row.

    They are `stride` apart. If that is over 1, neighbouring threads have neighbouring rows, as suits
    rows that are strided in memory. A thread exchanges at most `capacity` elements of an array.
    """

    def __init__(
        self, gpu: Gpu, pdl: int, rows: int, parts: int, size: int, stride: int, capacity: int = 1
    ):
        self.gpu, self.size, self.stride, self.capacity = gpu, size, stride, capacity
        self.threads = max(MIN_THREADS, size * stride)
        self.rows_per_block = self.threads // size
        self.blocks = ceil_div(rows, self.rows_per_block) * parts
        self.b = begin_kernel(pdl)
        self.evaluator = Evaluator(self.b)
        self.thread, block = self.b.thread_id(self.threads), self.b.block_id(self.blocks)
        self.member = self.thread // stride % size
        self.row_in_block = self.thread // (stride * size) * stride + self.thread % stride
        self.row = block // parts * self.rows_per_block + self.row_in_block
        """The last block may have rows that do not exist."""
        self.part = block % parts
        self._buffers: dict[tuple[DType, int], SSAValue] = {}

    def finish(self) -> ScheduledKernel:
        return ScheduledKernel(self.b, self.blocks, self.threads)

    def exchange(self, values: Sequence[Value], mask: int) -> list[Value]:
        """Return the values that the thread `member ^ mask` has."""
        b, mask = self.b, mask * self.stride
        if mask < self.gpu.warp_size:
            return [b.shuffle_xor(value, mask) for value in values]
        return self.read_from(values, b.bind_variable(b.index(self.thread) ^ mask, self.threads))

    def read_from(self, values: Sequence[Value], thread: Expr) -> list[Value]:
        """Return the values of other threads of the block. All of its threads must ask."""
        b, memory = self.b, self.evaluator.memory
        places: list[tuple[SSAValue, Expr, int]] = []
        b.barrier(self.threads)  # An earlier exchange may still be reading.
        for number, value in enumerate(values):
            key = value.dtype, sum(x.dtype is value.dtype for x in values[:number])
            if key not in self._buffers:
                self._buffers[key] = b.allocate_scratch(value.dtype, self.threads * self.capacity)
            # Neighbouring threads have neighbouring vectors, so no bank is used twice.
            width = min(num_points(value.axes), VECTOR_BYTES // value.dtype.bytes)
            element = flatten(value.axes)
            start = element // width * (width * self.threads) + element % width
            memory.store(value, self._buffers[key], start + self.thread * width)
            places.append((self._buffers[key], start, width))
        b.barrier(self.threads)
        return [memory.load(buffer, start + thread * width) for buffer, start, width in places]


@contextmanager
def launch_map(
    launches: Launches, pdl: int, shape: tuple[int, ...], threads: int = MIN_THREADS
) -> Iterator[tuple[Evaluator, tuple[Expr, ...]]]:
    """Add a launch that has one thread for each position in a shape."""
    b = begin_kernel(pdl)
    with map_to_threads(b, shape, threads) as position:
        yield Evaluator(b), position
    launches.add(ScheduledKernel(b, ceil_div(math.prod(shape), threads), threads))
