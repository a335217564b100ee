"""Which narrow floats must be rounded, so that each value has one number.

A float of under 32 bits is computed in f32, and may stay that wide while nothing can tell. Two
kinds of use can tell, and then every use sees the rounded value:

- A use that holds it in its type. If `min(p)` is stored, `p - min(p)` must still be 0 at the
  minimum. So this reaches back through the ops that only select or move elements.
- A use that is discontinuous in it. `floor(a / 41 * 2)` must be what rounding after each op gives.
  So this reaches back through all arithmetic, as far as a contraction, a resize, a softmax or a
  norm. Their results are rounded, and their insides are not.
"""

import math
from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from mixr.dialects.interfaces import Decomposable
from mixr.dialects.migraphx.arithmetic import AddOp, DivOp, MulOp, PowOp, RecipOp, SubOp
from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.comparisons import EqualOp
from mixr.dialects.migraphx.contractions import ContractionOp
from mixr.dialects.migraphx.conversions import ConvertOp
from mixr.dialects.migraphx.elementary import ExpOp, RsqrtOp, SqrtOp
from mixr.dialects.migraphx.elementwise import ElementwiseOp
from mixr.dialects.migraphx.literal import LiteralOp
from mixr.dialects.migraphx.reductions import ReduceMaxOp, ReduceMeanOp, ReduceSumOp, SoftmaxOp
from mixr.dialects.migraphx.resize import ResizeOp
from mixr.dialects.migraphx.selections import ClipOp, MaxOp
from mixr.dialects.migraphx.shaped import shaped
from mixr.dialects.migraphx.traits import Selection
from mixr.dialects.migraphx.views import ViewOp, find_users_through_views

_SCALING = ConvertOp, AddOp, MulOp, DivOp, RecipOp, SqrtOp, RsqrtOp, PowOp, MaxOp, ClipOp
"""The ops that make a norm's factor from its sum."""


def is_selection(op: TensorOp) -> bool:
    """Return whether each element of the result is one of its operands', but for the sign."""
    return op.is_nearest if isinstance(op, ResizeOp) else op.has_trait(Selection)


def find_rounded_values(ops: Sequence[TensorOp], stored: Collection[SSAValue]) -> set[SSAValue]:
    """Find the narrow floats that every use must see rounded.

    `ops` are those of a graph without calls, in order, and `stored` has its results and any other
    values that go to memory in their own types. Ops that no stored value needs count for nothing.
    """
    ops = _find_live_ops(ops, stored)
    held = {*stored, *find_decisive_values(ops)}
    for op in reversed(ops):
        converts = isinstance(op, ConvertOp)
        passes_on = op.result in held and (converts or is_selection(op))
        if passes_on or (converts and op.type.dtype.is_narrow_float):
            held.update(op.operands)
    return {value for value in held if shaped(value).dtype.is_narrow_float}


def find_decisive_values(ops: Sequence[TensorOp], enters_plugins: bool = False) -> set[SSAValue]:
    """Find the values, of any type, whose last bit can decide a discontinuous op.

    A plug-in's op ends the search, as a softmax does. If the search `enters_plugins`, it also
    finds each value that may be decisive once such ops are decomposed.
    """
    normalizations = _find_normalizations(ops)
    decisive: set[SSAValue] = set()
    for op in reversed(ops):
        if isinstance(op, Decomposable):
            if enters_plugins and (op.result in decisive or _has_steps(op)):
                decisive.update(op.operands)
            continue
        if not _tests_masked_row(op):
            decisive.update(op.discontinuous_operands)
        mixes = isinstance(op, ContractionOp | ResizeOp | SoftmaxOp) and not is_selection(op)
        if op.result in decisive and not mixes and op not in normalizations:
            decisive.update(op.operands)
    return decisive


def _tests_masked_row(op: TensorOp) -> bool:
    """Tell whether an op tests a softmax's wide maximum for -inf, which only a mask gives it."""
    if not isinstance(op, EqualOp) or not isinstance(op.operands[0].owner, ReduceMaxOp):
        return False
    maximum, other = op.operands
    while isinstance(other.owner, ViewOp):
        other = other.owner.input
    if not isinstance(other.owner, LiteralOp) or shaped(maximum).dtype.bits < 32:
        return False
    shifts = any(isinstance(user, SubOp) for user in find_users_through_views(maximum))
    return shifts and bool((other.owner.distinct == -math.inf).all())


def _has_steps(op: Decomposable) -> bool:
    body = op.build_decomposition().function.body.ops
    ops = [inner for inner in body if isinstance(inner, TensorOp)]
    return bool(find_decisive_values(ops, enters_plugins=True))


def _find_live_ops(ops: Sequence[TensorOp], stored: Collection[SSAValue]) -> list[TensorOp]:
    needed = set(stored)
    for op in reversed(ops):
        if op.result in needed:
            needed.update(op.operands)
    return [op for op in ops if op.result in needed]


def _find_normalizations(ops: Sequence[TensorOp]) -> set[TensorOp]:
    """Find the ops whose operands are inside a softmax or a norm that is spelled out.

    They are each sum of exponentials, and each op that scales a value by a factor made from the
    sum of that value, if it is an exponential, or else from the sum of its squares.
    """
    found: set[TensorOp] = set()
    sources: dict[SSAValue, SSAValue] = {}  # Each value before its views and converts.
    summed: dict[SSAValue, SSAValue] = {}  # For each factor, the value that it would normalize.
    for op in ops:
        operands = [sources.get(value, value) for value in op.operands]
        normalized = [summed[value] for value in operands if value in summed]
        if isinstance(op, ViewOp | ConvertOp):
            sources[op.result] = operands[0]
        elif isinstance(op, ReduceSumOp | ReduceMeanOp):
            term = operands[0].owner
            if isinstance(term, ExpOp):
                found.add(op)
                summed[op.result] = operands[0]
            elif isinstance(term, ElementwiseOp):
                first, last = (sources.get(v, v) for v in (term.operands[0], term.operands[-1]))
                if isinstance(term, PowOp) or (isinstance(term, MulOp) and first is last):
                    summed[op.result] = first
        elif isinstance(op, MulOp | DivOp) and any(value in operands for value in normalized):
            found.add(op)
        elif isinstance(op, _SCALING) and normalized:
            summed[op.result] = normalized[0]
    return found
