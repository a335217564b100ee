"""A thread block (a CTA, or on AMD a workgroup) is the context in which a GPU kernel is built."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from mixr.algebra.index import Expr
from mixr.dialects import host
from mixr.dtypes import i32
from mixr.schedules.builder import Builder, Value
from mixr.schedules.common.evaluate import Evaluator
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.targets import Gpu


class ThreadBlock:
    """This holds a kernel's builder, and the indices of the running thread, warp and block."""

    def __init__(self, gpu: Gpu, threads: int, blocks: int):
        self.gpu, self.threads, self.blocks = gpu, threads, blocks
        self.b = b = Builder()
        self.evaluator = Evaluator(b)
        self.host_ops: list[Operation] = []
        """These ops make the tables and tensor maps that the launch passes to the kernel."""
        self.thread = b.thread_id(threads)
        self.lane = self.thread % gpu.warp_size
        self.warp_id = b.read_first_lane(self.thread // gpu.warp_size)
        self.block_id = b.block_id(blocks)

    def add_table(self, entries: Sequence[int]) -> SSAValue:
        """Return a new parameter of the kernel that holds these constant integers."""
        op = host.ConstantOp.of(np.array(entries, np.int32), i32)
        self.host_ops.append(op)
        return self.b.argument(op.result)

    def look_up(self, table: SSAValue, index: Expr) -> Value:
        """Load an entry of a table. The whole warp must ask for the same one."""
        return self.make_uniform(self.evaluator.memory.load(table, index))

    def make_uniform(self, value: Value) -> Value:
        """Return an i32 that is the same across the warp, in the form that suits a loop's bound."""
        return value

    def finish(self, unit: str, share: float = 1.0) -> ScheduledKernel:
        """Return the kernel, which multiplies in `unit` and does this share of its spec's work."""
        assert self.b.scratch_bytes <= self.gpu.shared_bytes_per_block
        return ScheduledKernel(self.b, self.blocks, self.threads, self.host_ops, unit, share)
