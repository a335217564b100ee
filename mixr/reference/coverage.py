"""Coverage records which attention keys and which branches have affected a graph's results."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Branching
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dialects.syntax import location_of
from mixr.reference.arrays import sample
from mixr.reference.structure import find_sources, is_softmax, list_ops

VISIBLE = 1.5
"""A key counts if its weight is this many epsilons of the root sum of squares of its row's weights."""
FLAT = 0.1
"""A softmax whose scores spread less than this gives nearly the mean, whatever they are."""
SOFTMAX_LENGTH = 4
HIDDEN = 1e3
"""A score this far below its row's largest is taken to be masked."""


@dataclass(frozen=True)
class CoverageGap:
    """A part of an op that no input reached."""

    op: mx.TensorOp
    what: str
    keys: int = 0

    def as_dict(self) -> dict[str, Any]:
        return {"op": self.op.name, "place": location_of(self.op), "what": self.what}


class Coverage:
    """This watches any number of evaluations of a function, whose first `count` arguments are inputs."""

    def __init__(self, function: FuncOp, count: int):
        ops, varying = list_ops(function), set[SSAValue](function.args[:count])
        for op in ops:
            if not varying.isdisjoint(op.operands):
                varying.add(op.result)
        live = find_sources(*list(function.body.ops)[-1].operands)
        ops = [op for op in ops if op.result in live and op.result in varying and op.type.count]
        mixed = find_sources(*(x for op in ops if isinstance(op, mx.DotOp) for x in op.operands))
        floats = [op.type.dtype for op in ops if op.type.dtype.is_float]
        self.epsilon = max((dtype.epsilon for dtype in floats if dtype.bits >= 16), default=0.0)
        self.softmaxes = {op for op in ops if is_softmax(op)}
        self.keys = {
            op: np.zeros((), np.bool_) for op in ops if is_softmax(op) and op.result in mixed
        }
        """For each softmax whose weights are summed over, whether each key has counted."""
        self.spreads: dict[mx.TensorOp, float] = {}
        """The widest spread that the scores of each softmax have had."""
        self.untaken: dict[mx.TensorOp, list[str]] = {
            op: list(op.branches)
            for op in ops
            if isinstance(op, Branching)
            and (not isinstance(op, mx.WhereOp) or op.condition in varying)
        }

    def __call__(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if op in self.softmaxes and operands[0].size:
            self._watch_softmax(op, operands[0], result)
        if self.untaken.get(op) and isinstance(op, Branching):
            taken = zip(op.branches, op.find_taken_branches(operands, result))
            names = {name for name, places in taken if places.any()}
            self.untaken[op] = [name for name in self.untaken[op] if name not in names]
        return result

    def _watch_softmax(self, op: mx.TensorOp, scores: Array, result: Array) -> None:
        assert isinstance(op, mx.SoftmaxOp | mx.ReduceOp)
        if (spread := measure_spread(scores, op.along)) is not None:
            self.spreads[op] = max(spread, self.spreads.get(op, 0.0))
        if op in self.keys and not self.keys[op].all():
            weights = result if isinstance(op, mx.SoftmaxOp) else np.exp(scores - result)
            weights = drop_non_finite(weights)
            least = (
                VISIBLE * self.epsilon * np.sqrt(np.square(weights).sum(op.along, keepdims=True))
            )
            rows = tuple(axis for axis in range(scores.ndim) if axis not in op.along)
            self.keys[op] = self.keys[op] | (weights > least).any(rows).reshape(-1)

    @property
    def flat(self) -> list[mx.TensorOp]:
        """The softmaxes whose scores have never been far enough apart for a wrong one to show."""
        return [op for op, spread in self.spreads.items() if spread < FLAT]

    def list_gaps(self) -> list[CoverageGap]:
        gaps = []
        for op, counted in self.keys.items():
            if counted.ndim and len(missed := np.flatnonzero(~counted)):
                which = (
                    f"{missed[0]}" if len(missed) == 1 else f"between {missed[0]} and {missed[-1]}"
                )
                what = f"gives no weight that would show to {len(missed)} of {len(counted)} keys ({which})"
                gaps.append(CoverageGap(op, what, len(missed)))
        return gaps + [
            CoverageGap(op, f"never {name}") for op, left in self.untaken.items() for name in left
        ]


def measure_spread(scores: Array, axes: tuple[int, ...]) -> float | None:
    """Return the deviation of a softmax's scores along a row, if rows show enough of them."""
    scores = sample(scores, axes)
    with np.errstate(all="ignore"):
        shown = scores > scores.max(axes, keepdims=True, initial=-np.inf) - HIDDEN
        if (counts := shown.sum(axes, keepdims=True)).max(initial=0) < SOFTMAX_LENGTH:
            return None
        mean = scores.sum(axes, keepdims=True, where=shown) / np.maximum(counts, 1)
        spread = float(np.sqrt(np.square(scores - mean).mean(where=shown)))
    return spread if math.isfinite(spread) else None
