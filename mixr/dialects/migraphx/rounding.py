"""Which narrow floats must be rounded, so that each value has one number.

A float of under 32 bits is computed in f32, and may stay that wide while nothing can tell. Two
kinds of use can tell, and then every use sees the rounded value:

- A use that holds it in its type. If `min(p)` is stored, `p - min(p)` must still be 0 at the
  minimum. So this reaches back through the ops that only select or move elements.
- A use that is discontinuous in it. `floor(a / 41 * 2)` must be what rounding after each op gives.
  So this reaches back through all arithmetic, as far as a contraction, a resize, a softmax or a
  norm. Their results are rounded, and their insides are not.
"""

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.contractions import ContractionOp
from mixr.dialects.migraphx.elementwise import ConvertOp, ElementwiseOp
from mixr.dialects.migraphx.indexing import ConcatOp, GatherOp, PadOp
from mixr.dialects.migraphx.reductions import (
    ReduceMaxOp,
    ReduceMeanOp,
    ReduceMinOp,
    ReduceSumOp,
    SoftmaxOp,
)
from mixr.dialects.migraphx.resize import ResizeOp
from mixr.dialects.migraphx.shaped import shaped
from mixr.dialects.migraphx.views import ViewOp
from mixr.dtypes import DType

_SELECTING = {"abs", "neg", "relu", "max", "min", "clip", "where"}
_DISCONTINUOUS = {
    *("equal", "greater", "greater_or_equal", "less", "less_or_equal", "isnan"),
    *("floor", "ceil", "nearbyint", "fmod", "bit_cast", "quantizelinear"),
}
_SCALING = {"convert", "add", "mul", "div", "recip", "sqrt", "rsqrt", "pow", "max", "clip"}
"""The ops that make a norm's factor from its sum."""


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float that is computed in a wider type."""
    return dtype.is_float and dtype.computed is not dtype


def is_selection(op: TensorOp) -> bool:
    """Whether each element of the result is one of its operands', but for the sign."""
    if isinstance(op, ResizeOp):
        return op.choice("mode") == "nearest"
    moves = isinstance(op, ViewOp | GatherOp | ConcatOp | PadOp | ReduceMaxOp | ReduceMinOp)
    return moves or _kind(op) in _SELECTING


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
        if passes_on or (converts and is_narrow(op.type.dtype)):
            held.update(op.operands)
    return {value for value in held if is_narrow(shaped(value).dtype)}


def find_decisive_values(ops: Sequence[TensorOp]) -> set[SSAValue]:
    """Find the values, of any type, whose last bit can decide a discontinuous op."""
    normalizations = _find_normalizations(ops)
    decisive: set[SSAValue] = set()
    for op in reversed(ops):
        decisive.update(_get_discontinuous_operands(op))
        mixes = isinstance(op, ContractionOp | ResizeOp | SoftmaxOp) and not is_selection(op)
        if op.result in decisive and not mixes and op not in normalizations:
            decisive.update(op.operands)
    return decisive


def _kind(op: object) -> str:
    return op.kind if isinstance(op, ElementwiseOp) else ""


def _find_live_ops(ops: Sequence[TensorOp], stored: Collection[SSAValue]) -> list[TensorOp]:
    needed = set(stored)
    for op in reversed(ops):
        if op.result in needed:
            needed.update(op.operands)
    return [op for op in ops if op.result in needed]


def _get_discontinuous_operands(op: TensorOp) -> list[SSAValue]:
    operands = [value for value in op.operands if shaped(value).dtype.is_float]
    if isinstance(op, ConvertOp):
        # A float of 8 bits or fewer has steps as coarse as a quantized integer's.
        is_coarse = not op.type.dtype.is_float or op.type.dtype.bits <= 8
        return operands if is_coarse else []
    if _kind(op) == "pow":  # A negative base has a power only where the exponent is whole.
        return operands[1:]
    return operands if _kind(op) in _DISCONTINUOUS else []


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
            if _kind(term) == "exp":
                found.add(op)
                summed[op.result] = operands[0]
            elif isinstance(term, ElementwiseOp):
                first, last = (sources.get(v, v) for v in (term.operands[0], term.operands[-1]))
                if term.kind == "pow" or (term.kind == "mul" and first is last):
                    summed[op.result] = first
        elif _kind(op) in ("mul", "div") and any(value in operands for value in normalized):
            found.add(op)
        elif _kind(op) in _SCALING and normalized:
            summed[op.result] = normalized[0]
    return found
