"""A block of threads, as the parts of a schedule see it."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from mixr.algebra.index import Expr
from mixr.dialects import host
from mixr.dtypes import i32
from mixr.schedules.builder import Builder, Value
from mixr.schedules.common.evaluate import Evaluator, Scheduled
from mixr.targets import Gpu


class Block:
    def __init__(self, gpu: Gpu, threads: int, blocks: int):
        self.gpu, self.threads, self.blocks = gpu, threads, blocks
        self.b = b = Builder()
        self.evaluator = Evaluator(b)
        self.host_ops: list[Operation] = []
        self.thread = b.thread_id(threads)
        self.lane = self.thread % gpu.warp_size
        self.warp_value = b.read_first_lane(self.thread // gpu.warp_size)
        self.number = b.block_id(blocks)

    def table(self, data: Sequence[int]) -> SSAValue:
        """The kernel's parameter for some constant integers."""
        self.host_ops.append(op := host.ConstantOp.of(np.array(data, np.int32), i32))
        return self.b.argument(op.result)

    def look_up(self, table: SSAValue, at: Expr) -> Value:
        """An entry that the whole warp reads."""
        return self.evaluator.memory.load(table, at)

    def scheduled(self, unit: str, share: float = 1.0) -> Scheduled:
        assert self.b.scratch_bytes <= self.gpu.shared_bytes_per_block
        return Scheduled(self.b, self.blocks, self.threads, self.host_ops, unit, share)
