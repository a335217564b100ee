"""This module lays out a GEMM's blocks of B, and packs all those of a constant B once."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, delinearize, num_points
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import Span, sort_by_stride
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.packing import PackedPanels


def allocate_weights(blocking: CacheBlocking) -> host.AllocOp:
    """Make the buffer for a prepacked B."""
    columns = num_points(blocking.problem.spec.batch) * math.prod(blocking.prepacked_n)
    length = columns * blocking.k.count * blocking.padded_block_k
    return host.AllocOp(buffer_type(blocking.problem.packed_rhs.type, length), constant=True)


def build_prepack(blocking: CacheBlocking, weights: SSAValue) -> ScheduledKernel:
    """Build the kernel that packs every block of a constant B, one run of columns to a task."""
    spec, evaluator = blocking.problem.spec, CpuEvaluator(blocking.problem.cpu)
    runs, width = blocking.prepacked_n
    b, shape = evaluator.b, [num_points(spec.batch), runs, blocking.k.count]
    with b.parallel(math.prod(shape)) as task:
        batch, run, k_block = delinearize(task, shape)
        k_box, n_span = blocking.k.locate_box(k_block), Span(spec.n, width, run * width)
        number = task
        if blocking.problem.shared_width:
            number = blocking.number_prepacked_run(batch, run, k_block, blocking.k.count)
        start = number * (width * blocking.padded_block_k)
        panels = lay_out_panels(evaluator, blocking, b.argument(weights), start, k_box)
        panels.pack(blocking.problem.packed_rhs, Point().along(spec.batch, batch), n_span)
    return ScheduledKernel(b, math.prod(shape))


def lay_out_panels(
    evaluator: CpuEvaluator,
    blocking: CacheBlocking,
    buffer: SSAValue,
    start: Expr,
    k_box: Sequence[Span],
) -> PackedPanels:
    """Describe the packed block of B that starts at this offset of a buffer."""
    problem, microkernel = blocking.problem, blocking.microkernel
    k_box, k_pack = blocking.pad_k_box(k_box), microkernel.instruction.k_pack
    if not problem.prepacks_rhs and k_pack == 1:
        k_box = sort_by_stride(k_box, problem.packed_rhs)
    return PackedPanels(
        evaluator, buffer, start, k_box, blocking.panel_width, k_pack, blocking.panel_gap
    )
