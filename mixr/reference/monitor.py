"""Watch the reference for f16 values that overflow, or that are too small for a chip."""

from dataclasses import dataclass, field

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dtypes import f16
from mixr.reference.arrays import sample
from mixr.reference.structure import MOVES

F16_OVERFLOW = 65520


@dataclass
class NumericsMonitor:
    """A monitor watches an evaluation. Each dict is in the order of the ops."""

    overflows: dict[mx.TensorOp, float] = field(default_factory=dict)
    """The largest magnitude of each f16 value that does not fit."""
    subnormal: dict[mx.TensorOp, None] = field(default_factory=dict)
    """The products with an operand that depends on f16 subnormals."""

    def __call__(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if op.type.dtype is f16 and not isinstance(op, MOVES):
            wide = operands[0] if isinstance(op, mx.ConvertOp) else result
            peak = max(float(wide.max(initial=0)), -float(wide.min(initial=0)))
            if not peak < np.inf:
                peak = float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))
            if peak >= F16_OVERFLOW:
                self.overflows[op] = max(peak, self.overflows.get(op, 0))
        is_f16_product = isinstance(op, mx.ContractionOp) and op.inputs[0].dtype is f16
        if is_f16_product and any(map(depends_on_subnormals, operands[:2])):
            self.subnormal[op] = None
        return result


def depends_on_subnormals(x: Array) -> bool:
    """Return whether flushing an array's f16 subnormals would lose more than rounding it does."""
    squares = np.square(drop_non_finite(sample(x, ())))
    return bool(squares.sum(where=squares < 2.0**-28) > f16.epsilon**2 * squares.sum())
