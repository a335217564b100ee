"""This module sums the columns of constant integer weights, once for all calls.

A dot instruction may need A moved by some number. That adds the number times a column's sum to each
result, which the GEMM then takes off again.
"""

import math
from contextlib import ExitStack

from mixr.algebra.index import Expr, delinearize, num_points
from mixr.algebra.scalar import cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import i32
from mixr.schedules.builder import IterArg, RegisterAxis, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import measure_stride
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.loops import loop_over_span


class ColumnSums:
    """This table has the sum of each column of each block of the packed B."""

    def __init__(self, blocking: CacheBlocking):
        self.blocking, self.problem = blocking, blocking.problem
        self.columns = math.prod(blocking.prepacked_n)
        self.shape = [num_points(self.problem.spec.batch), blocking.k.count]
        length = math.prod(self.shape) * self.columns
        self.alloc = host.AllocOp(buffer_type(i32, length), constant=True)

    def load(self, evaluator: CpuEvaluator, batch: Expr, k_block: Expr, column: Expr) -> Value:
        offset = (batch * self.blocking.k.count + k_block) * self.columns + column
        return evaluator.memory.load(evaluator.b.argument(self.alloc.result), offset)

    def build_kernel(self) -> ScheduledKernel:
        """Build the kernel that fills the table, with vectors along whichever side is contiguous."""
        problem, evaluator = self.problem, CpuEvaluator(self.problem.cpu)
        b, spec, instruction = evaluator.b, problem.spec, problem.instruction
        is_by_rows = measure_stride(spec.rhs, spec.n) == 1
        lane = RegisterAxis("z", self.blocking.microkernel.lanes if is_by_rows else 1)
        step = RegisterAxis("y", 1 if is_by_rows else instruction.k_pack)
        rhs = cast(problem.packed_rhs, i32, unsigned=instruction.has_short_pairs)
        tasks = math.prod(self.shape)
        with b.parallel(tasks) as task, b.loop(self.columns // lane.extent) as vector:
            batch, k_block = delinearize(task, self.shape)
            column = vector * lane.extent + lane.expr
            point = Point().along(spec.batch, batch).along(spec.n, column)
            total = IterArg(b.constant(i32, 0, [lane, step]))
            k_box = self.blocking.k.locate_box(k_block)
            with ExitStack() as loops:
                for span in k_box:
                    width, within = (step.extent, step.expr) if span is k_box[-1] else (1, 0)
                    first = loops.enter_context(loop_over_span(b, span, width, [total])) * width
                    point = point.along(span.group, span.start + first + within)
                total.value += evaluator.evaluate_padded(rhs, point, point.in_bounds)
            sums = total.value.reduce("arith.addi", [step])
            evaluator.memory.store(
                sums, b.argument(self.alloc.result), task * self.columns + column
            )
        return ScheduledKernel(b, tasks)
