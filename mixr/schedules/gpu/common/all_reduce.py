"""An all-reduce combines a value over the threads that share a row, and gives each the result."""

from dataclasses import dataclass

from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points
from mixr.dtypes import i8
from mixr.schedules.builder import Address, RegisterAxis, Value
from mixr.schedules.common.evaluate import Evaluator
from mixr.schedules.gpu.common.streaming import VECTOR_BYTES
from mixr.targets import Gpu

MAX_GATHERED = 32
"""One thread combines at most this many values from shared memory."""


@dataclass
class BlockAllReduce:
    """This combines a value over the threads of a row, and gives each of them the result.

    In each block of the cluster, a row has `threads_per_row` threads that are `stride` apart.
    """

    evaluator: Evaluator
    gpu: Gpu
    thread: Expr
    threads: int
    threads_per_row: int
    stride: int
    cluster_size: int = 1

    def combine(self, value: Value, combiner: str) -> Value:
        value = self._combine_in_block(value, combiner)
        if self.cluster_size > 1:
            value = self._combine_in_cluster(value, combiner)
        return value

    def _combine_in_block(self, value: Value, combiner: str) -> Value:
        """Combine by butterfly shuffles within a warp, and then through shared memory."""
        b, memory = self.evaluator.b, self.evaluator.memory
        parts, stride = self.threads_per_row, self.stride
        while parts > 1 and stride < self.gpu.warp_size:
            value = b.apply(combiner, value, b.shuffle_xor(value, stride))
            parts, stride = parts // 2, stride * 2
        if parts == 1:
            return value
        partials = b.allocate_scratch(value.dtype, self.threads * num_points(value.axes))
        slot = value.axes[0].expr * self.threads if value.axes else 0
        memory.store(value, partials, self.thread + slot)
        b.barrier(self.threads)
        part, span = RegisterAxis("w", parts), stride * parts
        peer = self.thread // span * span + part.expr * stride + self.thread % stride
        return memory.load(partials, peer + slot).reduce(combiner, [part])

    def _combine_in_cluster(self, value: Value, combiner: str) -> Value:
        """Publish the block's result, and combine those of all through distributed shared memory."""
        b = self.evaluator.b
        vector = RegisterAxis("z", VECTOR_BYTES // value.dtype.bytes)
        published = b.allocate_scratch(value.dtype, vector.extent)
        is_first_thread = (RangeCheck(self.thread, 1),)
        self.evaluator.memory.store(
            value.broadcast([vector]), published, vector.expr, is_first_thread
        )
        b.cluster_barrier(self.cluster_size, release=b.index(self.thread) < self.gpu.warp_size)
        parts = [
            b.cluster_load(Address(published, 0), (vector,), rank=rank).take({vector: ZERO})
            for rank in range(self.cluster_size)
        ]
        block = RegisterAxis("w", self.cluster_size)
        return b.concat(parts, (block,)).reduce(combiner, [block])


@dataclass
class TwoStageAllReduce:
    """This serves a block of many rows, whose threads are `stride` apart.

    All threads leave their values in shared memory, and one thread for each row combines them. If each
    thread read all of its rows' values, those reads would take longer than the block's loads.
    """

    evaluator: Evaluator
    gpu: Gpu
    thread: Expr
    threads_per_row: int
    stride: int
    rows_per_thread: int
    value_bytes: int
    """No value has wider elements."""

    def __post_init__(self) -> None:
        b = self.evaluator.b
        self.threads = self.threads_per_row * self.stride
        self.pitch = self.threads + self.stride  # The padding spreads the readers over the banks.
        assert not b.scratch_bytes
        b.allocate_scratch(i8, self.pitch * self.rows_per_thread * self.value_bytes)

    def combine(self, value: Value, combiner: str) -> Value:
        b, memory, stride = self.evaluator.b, self.evaluator.memory, self.stride
        parts, distance = self.threads_per_row, stride
        while parts > MAX_GATHERED and distance < self.gpu.warp_size:
            value = b.apply(combiner, value, b.shuffle_xor(value, distance))
            parts, distance = parts // 2, distance * 2
        width, own = num_points(value.axes), value.axes[0].expr if value.axes else ZERO
        # Each reduction can use the same memory, since a barrier follows the last read of it.
        partials = b.alias_scratch(value.dtype, self.pitch * width, offset=0)
        results = b.allocate_scratch(value.dtype, stride * width)
        memory.store(value, partials, own * self.pitch + self.thread)
        b.barrier(self.threads)
        with b.if_then(b.test_predicate((RangeCheck(self.thread, stride * width),))):
            row = b.bind_variable(b.index(self.thread), stride * width)
            element, lane, part = row // stride, row % stride, RegisterAxis("w", parts)
            values = memory.load(partials, element * self.pitch + part.expr * distance + lane)
            memory.store(values.reduce(combiner, [part]), results, lane * width + element)
        b.barrier(self.threads)
        return memory.load(results, self.thread % stride * width + own)
