"""Tell what kind of mask an attention has, by evaluating its conditions for its last queries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from mixr.algebra.index import Var
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array, widen
from mixr.dialects.migraphx.views import unbroadcast
from mixr.reference.evaluate import apply

SAMPLED_QUERIES = 3
HIDING_BIAS = -1e4
"""A bias at or below this stands for minus infinity."""


@dataclass
class Mask:
    is_causal: bool = False
    window: int = 0
    """Every query sees this many keys before the last one that counts, if it is not 0."""
    band: int = 0
    """A query sees this many keys before its own, if it is not 0."""


def find_mask(scores: SSAValue) -> Mask:
    """Describe the selections and biases between the scores and their softmax.

    An argument of integers stands for a length, and is taken to name the last key.
    """
    seq_q, seq_kv = shaped(scores).shape[-2:]
    queries = np.arange(max(seq_q - SAMPLED_QUERIES, 0), seq_q)
    mask, first, last = Mask(), 0, seq_kv - 1
    for visible in _list_visible_keys(scores, queries):
        firsts, lasts = visible.argmax(1), seq_kv - 1 - visible[:, ::-1].argmax(1)
        if (visible.sum(1) != lasts - firsts + 1).any():
            continue  # Some query sees no key, or not one run of them.
        mask.is_causal |= _follows(lasts, queries)
        if _follows(firsts, queries):
            mask.band = max(int(queries[-1] - firsts[-1]), 0)
        first = max(first, int(firsts[0])) if np.ptp(firsts) == 0 else first
        last = min(last, int(lasts[0])) if np.ptp(lasts) == 0 else last
    mask.window = max(last - first, 0) if first else 0
    return mask


def _follows(keys: Array, queries: Array) -> bool:
    """Tell whether an edge of a mask moves on by one key for each query."""
    return len(queries) > 1 and bool(np.ptp(keys - queries) == 0)


def list_score_ops(scores: SSAValue) -> Iterator[tuple[mx.TensorOp, SSAValue]]:
    """Yield each op between the scores and the softmax, with the operand that has the scores."""
    while isinstance(op := scores.get_user_of_unique_use(), mx.ElementwiseOp | mx.ViewOp):
        yield op, scores
        scores = op.result


def _list_visible_keys(product: SSAValue, queries: Array) -> Iterator[Array]:
    """Yield a matrix of the keys that each of these queries sees, for each op that may hide some."""
    sides = shaped(product).shape[-2:]
    for op, scores in list_score_ops(product):
        if not isinstance(op, mx.WhereOp | mx.AddOp) or op.type.shape[-2:] != sides:
            continue
        axes = [Var(f"a{i}", n) for i, n in enumerate(op.type.shape)]
        points = dict.fromkeys(axes, np.zeros((), np.int64))
        points |= {axes[-2]: queries[:, None], axes[-1]: np.arange(sides[1])}
        other = next((x for x in op.operands if x is not scores), scores)
        at = unbroadcast(tuple(axis.expr for axis in axes), shaped(other).shape)
        if (values := _sample(other, at, points, sides[1] - 1)) is not None:
            is_bias = isinstance(op, mx.AddOp)
            visible = values > HIDING_BIAS if is_bias else (values != 0) == (scores is op.chosen)
            yield np.broadcast_to(visible, (len(queries), sides[1]))


def _sample(
    root: SSAValue, root_at: Coordinates, points: Mapping[Var, Array], length: int
) -> Array | None:
    """Return a value's elements at some points, or None if it depends on more than lengths."""

    @cache  # Values that are used twice would take exponential time.
    def sample(value: SSAValue, at: Coordinates) -> Array | None:
        op, dtype = value.owner, shaped(value).dtype
        if isinstance(value, BlockArgument):
            return None if dtype.is_float or dtype.bits < 32 else np.array(length, dtype.numpy)
        if isinstance(op, mx.LiteralOp | mx.IotaOp):
            return widen(np.asarray(apply(op, [])[tuple(x.evaluate(points) for x in at)]), dtype)
        if isinstance(op, mx.ViewOp):
            return sample(op.input, tuple(op.to_operand(at)))
        if not isinstance(op, mx.ElementwiseOp):
            return None
        each = [sample(x, tuple(unbroadcast(at, shaped(x).shape))) for x in op.operands]
        known = [x for x in each if x is not None]
        return apply(op, [*np.broadcast_arrays(*known)]) if len(known) == len(each) else None

    with np.errstate(all="ignore"):
        return sample(root, root_at)
