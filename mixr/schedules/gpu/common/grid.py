"""A kernel with more blocks than one launch can have gets a grid-stride loop."""

from dataclasses import replace

from mixr.algebra.hints import hint
from mixr.dialects import simt
from mixr.dtypes import i64
from mixr.schedules.builder import Value
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.targets import Gpu


def fit_grid_to_launch(scheduled: ScheduledKernel, gpu: Gpu) -> ScheduledKernel:
    """Fit the grid of each of a schedule's launches."""
    return replace(
        _fit_grid(scheduled, gpu),
        earlier_kernels=[_fit_grid(each, gpu) for each in scheduled.earlier_kernels],
        later_kernels=[_fit_grid(each, gpu) for each in scheduled.later_kernels],
    )


def _fit_grid(scheduled: ScheduledKernel, gpu: Gpu) -> ScheduledKernel:
    """If the grid is too large, put all that follows `simt.block_id` in a loop over block numbers."""
    b, max_blocks = scheduled.builder, gpu.threads_per_launch // scheduled.threads
    if hint(scheduled.blocks) <= max_blocks:
        b.assume(max_blocks - scheduled.blocks)
        return scheduled
    blocks = max_blocks - max_blocks % simt.cluster_size(b.entry)
    ops = list(b.entry.ops)
    (old_id,) = (op for op in ops if isinstance(op, simt.BlockIdOp))
    first = b.emit_value(simt.BlockIdOp()).to(i64)
    with b.for_range(first, b.constant(i64, scheduled.blocks), blocks) as block_id:
        old_id.result.replace_all_uses_with(block_id.to(Value(b, old_id.result).dtype).ssa)
        for op in ops[ops.index(old_id) + 1 :]:
            b.emit(b.entry.detach_op(op))
        if b.scratch_bytes:  # The next iteration writes where this one may still read.
            b.barrier(scheduled.threads)
    b.entry.erase_op(old_id)
    return replace(scheduled, blocks=blocks)
