"""What the reference's values say of a check: one that overflows, or that could not fail."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import place_of
from mixr.dtypes import f16
from mixr.reference.arrays import Array
from mixr.reference.evaluate import evaluate
from mixr.reference.rounding import MOVES, kind_of, sources_of, work_of

FLAT = 0.2
"""A softmax whose scores spread less than this gives nearly the mean, whatever they are."""
SOFTMAX_LENGTH = 4
MOST_WORK = 2 * 10**9
"""Beyond this, inputs are not tried out."""
TRIES = 6
SAMPLE = 1 << 18


@dataclass
class Hazards:
    """Watches an evaluation. Each dict is in the order of the ops."""

    overflows: dict[mx.TensorOp, float] = field(default_factory=dict)
    """The largest magnitude of each f16 value that does not fit."""
    spreads: dict[mx.TensorOp, float] = field(default_factory=dict)
    """Of each softmax's scores along a row."""
    subnormal: dict[mx.TensorOp, float] = field(default_factory=dict)
    """Products with f16 subnormals, and their share of an operand's sum of squares."""

    def __call__(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if op.type.dtype is f16 and not isinstance(op, MOVES):
            wide = operands[0] if isinstance(op, mx.ConvertOp) else result
            peak = max(float(wide.max(initial=0)), -float(wide.min(initial=0)))
            if not peak < np.inf:
                peak = float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))
            if peak >= 65520:
                self.overflows[op] = max(peak, self.overflows.get(op, 0))
        if isinstance(op, mx.ContractionOp) and op.inputs[0].dtype is f16:
            for x in (np.square(_sample(x, ())) for x in operands[:2]):
                if (share := x.sum(where=x < 2.0**-28) / (x.sum() or 1)) > f16.epsilon**2:
                    self.subnormal[op] = float(share)
        if _is_softmax(op) and operands[0].size > result.size / 2 and operands[0].size:
            assert isinstance(op, mx.SoftmaxOp | mx.ReduceOp)
            scores = _sample(operands[0], op.along)
            shown = scores > scores.max(op.along, keepdims=True) - 1e3  # Not hidden by a mask.
            if (counts := shown.sum(op.along, keepdims=True)).max() >= SOFTMAX_LENGTH:
                mean = scores.sum(op.along, keepdims=True, where=shown) / np.maximum(counts, 1)
                self.spreads[op] = float(np.sqrt(np.square(scores - mean).mean(where=shown)))
        return result

    @property
    def flat(self) -> dict[mx.TensorOp, float]:
        return {op: spread for op, spread in self.spreads.items() if spread < FLAT}


def _sample(array: Array, whole: Sequence[int]) -> Array:
    """Evenly spaced parts of a large array, with some axes kept whole."""
    for axis in sorted(set(range(array.ndim)) - set(whole), key=lambda i: -array.shape[i]):
        if (step := array.size // SAMPLE) > 1:
            array = array[(*[slice(None)] * axis, slice(step // 2 % array.shape[axis], None, step))]
    return array


def _is_softmax(op: mx.TensorOp) -> bool:
    """A softmax, or the maximum with which one that is spelled out begins."""
    if not isinstance(op, mx.ReduceMaxOp):
        return isinstance(op, mx.SoftmaxOp)
    users = (use.operation for use in op.input.uses if kind_of(use.operation) == "sub")
    return any(kind_of(use.operation) == "exp" for sub in users for use in sub.results[0].uses)


def telling(
    function: FuncOp, arguments: Sequence[Array], free: Collection[int], shrinks: bool
) -> tuple[list[Array], str]:
    """The arguments, with the `free` ones scaled so that no softmax is flat, and why they were.

    If it `shrinks` them, that is so that f16 does not overflow.
    """
    arguments, ops = (
        list(arguments),
        [op for op in function.body.ops if isinstance(op, mx.TensorOp)],
    )
    floats = [i for i in free if (t := mx.shaped(function.args[i]).dtype).is_float and t.bits >= 16]
    risky = any((op.type.dtype is f16 and shrinks) or _is_softmax(op) for op in ops)
    given, reason = arguments, ""
    for _ in range(TRIES if floats and risky and work_of(function) <= MOST_WORK else 0):
        evaluate(function, arguments, hazards := Hazards())
        flat = {op: spread for op, spread in hazards.flat.items() if spread}
        if not hazards.overflows and not flat:
            return arguments, reason
        if hazards.overflows:
            if not shrinks or "flat" in reason:
                break
            op, factor = next(iter(hazards.overflows)), 0.5
            reason = (
                reason
                or f"scaled down, since {op.name} at {place_of(op)} overflows fp16 on normal ones"
            )
        else:
            if "overflows" in reason:
                return arguments, reason
            op, factor = (
                next(iter(flat)),
                2.0 ** min(3, np.ceil(-np.log2(next(iter(flat.values()))) / 3)),
            )
            reason = f"scaled up, since {op.name} at {place_of(op)} is nearly flat on normal ones"
        sources = sources_of(ops, op.result)
        scaled = [i for i in floats if function.args[i] in sources]
        arguments = [
            (x * factor).astype(x.dtype) if i in scaled else x for i, x in enumerate(arguments)
        ]
    return given, ""
