"""Kernels that pack the same weights alike share one packed copy: variants, and equal layers."""

from collections.abc import Hashable, Mapping

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from mixr.dialects import host


def share_packed_weights(ops: list[Operation], nests: Mapping[str, FuncOp]) -> list[Operation]:
    """Return some host ops without each init launch that repeats an earlier one, nor its buffers."""
    kept: list[host.LaunchOp] = []
    dropped: set[Operation] = set()
    for op in ops:
        if not isinstance(op, host.LaunchOp) or not op.init:
            continue
        twin = next((each for each in kept if _repeats(op, each, nests)), None)
        if twin is None:
            kept.append(op)
            continue
        for own, earlier in [*zip(op.arguments, twin.arguments)]:
            if own is not earlier and isinstance(own.owner, Operation):
                own.replace_all_uses_with(earlier)
                dropped.add(own.owner)
        dropped.add(op)
        op.drop_all_references()
        Rewriter.erase_op(nests[op.kernel])
    return [op for op in ops if op not in dropped]


def reuse_earlier_copies(ops: list[Operation], copies: dict[Hashable, SSAValue]) -> list[Operation]:
    """Return a layer's host ops without the packing that an equal layer did of the same weights.

    `copies` has each earlier copy by its kernel and its sources, and gets this layer's too.
    """
    dropped: set[Operation] = set()
    for op in ops:
        if not isinstance(op, host.LaunchOp) or not op.init:
            continue
        own = [x for x in op.arguments if isinstance(x.owner, host.AllocOp)]
        if len(own) == 1 and isinstance(alloc := own[0].owner, host.AllocOp):
            key = op.kernel, *(x for x in op.arguments if x is not alloc.result)
            if (earlier := copies.setdefault(key, alloc.result)) is not alloc.result:
                op.drop_all_references()
                alloc.result.replace_all_uses_with(earlier)
                dropped |= {op, alloc}
    return [op for op in ops if op not in dropped]


def fill_constants_once(function: FuncOp) -> None:
    """Make `init` the launches of each kernel op that fills constant memory, which it is first to use."""
    groups: list[list[host.LaunchOp]] = []
    filled: set[SSAValue] = set()
    for op in function.body.ops:
        if isinstance(op, host.LaunchOp) and op.init:
            filled.update(map(host.buffer_behind, op.arguments))
        elif isinstance(op, host.LaunchOp):
            groups += [] if op.continues and groups else [[]]
            groups[-1].append(op)
    for group in groups:
        buffers = {host.buffer_behind(x).owner for op in group for x in op.arguments}
        allocs = [x for x in buffers if isinstance(x, host.AllocOp)]
        if any(x.constant and x.result not in filled for x in allocs):
            for alloc in allocs:
                alloc.properties["constant"] = UnitAttr()
                alloc.properties.pop("internal", None)
                filled.add(alloc.result)
            for op in group:
                op.properties["init"] = UnitAttr()
                op.properties.pop("continues", None)


def _repeats(op: host.LaunchOp, earlier: host.LaunchOp, nests: Mapping[str, FuncOp]) -> bool:
    own, other = nests[op.kernel], nests[earlier.kernel]
    return (
        (op.blocks, op.sizes, own.attributes) == (earlier.blocks, earlier.sizes, other.attributes)
        and own.body.is_structurally_equivalent(other.body)
        and all(map(_is_interchangeable, op.arguments, earlier.arguments))
    )


def _is_interchangeable(own: SSAValue, earlier: SSAValue) -> bool:
    """Tell whether two arguments are one buffer, or each schedule's own of the same kind."""
    a, b = own.owner, earlier.owner
    if own is earlier:
        return True
    if not isinstance(a, host.AllocOp | host.ConstantOp) or not isinstance(b, type(a)):
        return False
    is_own = a.parent is None and b.parent is None and not _is_filled_elsewhere(own, earlier)
    return is_own and a.properties == b.properties


def _is_filled_elsewhere(*buffers: SSAValue) -> bool:
    """Tell whether one of some buffers passes between init launches, and so has contents already."""
    users = ([use.operation for use in buffer.uses] for buffer in buffers)
    return any(sum(isinstance(op, host.LaunchOp) and op.init for op in ops) > 1 for ops in users)
