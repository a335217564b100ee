"""A kernel with more blocks than one launch can have: each block does the work of several."""

from dataclasses import replace

from mixr.dialects import simt
from mixr.dtypes import i64
from mixr.schedules.builder import Value
from mixr.schedules.common.evaluate import Scheduled
from mixr.targets import Gpu


def launchable(scheduled: Scheduled, gpu: Gpu) -> Scheduled:
    """All that follows `simt.block_id` becomes the body of a loop over block numbers."""
    b, most = scheduled.builder, gpu.threads_per_launch // scheduled.threads
    if scheduled.blocks <= most:
        return scheduled
    blocks = most - most % simt.cluster_size(b.entry)
    ops = list(b.entry.ops)
    (old,) = (op for op in ops if isinstance(op, simt.BlockIdOp))
    first = b.emit_value(simt.BlockIdOp()).to(i64)
    with b.for_range(first, b.constant(i64, scheduled.blocks), blocks) as number:
        old.result.replace_all_uses_with(number.to(Value(b, old.result).dtype).ssa)
        for op in ops[ops.index(old) + 1 :]:
            b.emit(b.entry.detach_op(op))
        if b.scratch_bytes:  # The next trip writes where this one may still read.
            b.barrier(scheduled.threads)
    b.entry.erase_op(old)
    return replace(scheduled, blocks=blocks)
