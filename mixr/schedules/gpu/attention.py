"""This module chooses the form in which a GPU computes a `kernel.attention`, and its main loop.

A bias whose rows are strided or unaligned, as a table of relative positions is, may first be copied.
"""

from collections.abc import Iterator
from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.syntax import length_of
from mixr.schedules.common.space import Candidate
from mixr.schedules.gpu.common.kv_blocks import find_score_matrices
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.spaces import join_families
from mixr.schedules.gpu.hopper import attention as hopper_attention
from mixr.schedules.gpu.multistage import attention as multistage_attention
from mixr.schedules.gpu.packing import OperandCopy, is_packed_once, list_with_copies
from mixr.targets import Gpu

FEW_KEYS = 128
"""So few keys are one block, which leaves Hopper's pipeline nothing to overlap."""
MIN_REUSE, MIN_SCORES = 4, 1 << 22
"""A bias that may change is copied in each call if this many of so many scores share each element."""


def list_candidates(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the tilings with packed biases, if any is worth packing, and then those as written."""
    slow = [load for load in find_score_matrices(spec) if _is_worth_packing(load, spec)]
    if not slow:
        yield from _list_tilings(spec, gpu)
        return
    copies = [_copy_bias(load, spec) for load in slow]
    loads: dict[Scalar, Scalar] = {load: copy.load for load, copy in zip(slow, copies)}
    packed = replace(spec, score=scalar.substitute(spec.score, {}, loads))
    yield from list_with_copies(_list_tilings(packed, gpu), copies, {"packing": 1}, gpu)
    for each in _list_tilings(spec, gpu):
        yield Candidate({**each.knobs, "packing": 0}, each.build)


def _list_tilings(spec: Attention, gpu: Gpu) -> Iterator[Candidate]:
    hopper, multistage = (
        x.list_candidates(spec, gpu) for x in (hopper_attention, multistage_attention)
    )
    return join_families(hopper, multistage, gpu, count_typical(spec.seq_kv) <= FEW_KEYS)


def _is_worth_packing(bias: Load, spec: Attention) -> bool:
    tile = TiledOperand(bias, spec.seq_q, spec.seq_kv)
    is_fast = (tile.tma_view or tile.has_vector_lines) and not tile.transposed
    if is_fast or count_typical(bias.vars) > hint(length_of(bias.buffer.type)):
        return False  # The latter repeats a small table, which a copy would spell out.
    scores = count_typical(spec.batch + spec.seq_q + spec.seq_kv)
    return is_packed_once(bias) or scores >= max(MIN_SCORES, MIN_REUSE * count_typical(bias.vars))


def _copy_bias(bias: Load, spec: Attention) -> OperandCopy:
    outer = tuple(axis for axis in spec.batch + spec.seq_q if axis in bias.vars)
    return OperandCopy(bias, outer, tuple(axis for axis in spec.seq_kv if axis in bias.vars))
