"""Spell an attention and a rotary embedding, in the form that fusion makes one kernel of."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.dtypes import i1
from mixr.frontend.builder.lengths import broadcast_shapes
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.support.errors import Error


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn the axes (batch, token, feature) into (batch, head, token, feature of the head)."""
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, tokens, width = x.shape
    if own == heads:
        return x
    if not sizes.is_symbolic(own, heads) and (own == 0 or heads % own):
        raise Error(f"{heads} heads of queries cannot share {own} heads of keys or values evenly")
    spaced = x.reshape(*batch, own, 1, tokens, width)
    repeated = spaced.broadcast((*batch, own, heads // own, tokens, width))
    return repeated.reshape(*batch, heads, tokens, width)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    modify_scores: Callable[[Tensor], Tensor],
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend with split heads, of which the keys and values may have fewer. The scores are in f32.

    `sinks` has a further logit for each head, which takes its share of the softmax and has no value.
    """
    key, value = (_repeat_heads(x, query.shape[1]) for x in (key, value))
    scores = modify_scores(matmul(query, key.move_axis(-1, -2), query.dtype.computed) * scale)
    if sinks is None:
        return matmul(scores.op("softmax", axis=3).to(value.dtype), value)
    maximum = scores.reduce("max", [3])
    weights = (scores - maximum).op("exp")
    total = weights.reduce("sum", [3])
    result = matmul((weights / total).to(value.dtype), value, value.dtype.computed)
    sunk = (widen_to_f32(sinks).reshape(sinks.count, 1, 1) - maximum).op("exp")
    return (result * (total / (total + sunk))).to(value.dtype)


class Attended(NamedTuple):
    """This is an attention's result, with two statistics of each row. Their last axis has length 1."""

    result: Tensor
    row_max: Tensor
    row_sum: Tensor
    """This is the sum of exp(score - row_max). It is NaN for a row that is wholly masked."""


def compute_scores(
    query: Tensor, key: Tensor, scale: float | Tensor | None = None, shares_heads: bool = False
) -> Tensor:
    """Return scale * query * key^T, in f32 or wider. The scale defaults to 1 / sqrt(head size)."""
    key = _repeat_heads(key, query.shape[-3]) if shares_heads else key
    products = matmul(query, key.move_axis(-1, -2), query.dtype.computed)
    if isinstance(scale, Tensor):
        return products * scale.to(products.dtype)
    if scale is not None:
        return products * scale
    if sizes.is_symbolic(depth := query.shape[-1]):
        return products * products.like(depth).op("rsqrt")
    return products * max(depth, 1) ** -0.5


def weigh_values(scores: Tensor, value: Tensor, shares_heads: bool = False) -> Attended:
    """Multiply the values by the softmax of some scores. A row whose scores are all -inf gives zeros."""
    value = _repeat_heads(value, scores.shape[-3]) if shares_heads else value
    row_max = scores.reduce("max", [-1])
    powers = (scores - row_max).op("exp")
    row_sum = powers.reduce("sum", [-1])
    weights = row_max.equals(-math.inf).select(0, powers / row_sum)
    return Attended(matmul(weights.to(value.dtype), value), row_max, row_sum)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    shares_heads: bool = False,
) -> Tensor:
    """Attend over the last two axes, as PyTorch's function of this name does. The others broadcast.

    A boolean `mask` is true for the keys that count, and any other is added to the scores. A causal
    query i sees the keys up to i. With `shares_heads`, keys and values may have fewer heads along
    axis -3. A query that sees no key gives zeros.
    """
    scores = compute_scores(query, key, scale, shares_heads)
    if mask is not None:
        scores = scores.broadcast(broadcast_shapes(scores.shape, mask.shape))
        is_boolean = mask.dtype is i1
        scores = mask.select(scores, -math.inf) if is_boolean else scores + mask.to(scores.dtype)
    if is_causal and not scores.is_empty:
        rows, keys = (scores.builder.iota(scores.shape, scores.rank - i) for i in (2, 1))
        scores = (keys <= rows).select(scores, -math.inf)
    if scores.is_empty:
        value = _repeat_heads(value, scores.shape[-3]) if shares_heads else value
        batch = broadcast_shapes(scores.shape[:-2], value.shape[:-2])
        return value.like(0).broadcast((*batch, scores.shape[-2], value.shape[-1]))
    return weigh_values(scores, value, shares_heads).result


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of the first features of split heads, by tables of (batch, token, pair).

    A pair is two neighbours if they are `interleaved`, and else one from each half.
    """
    (*outer, width), pairs = x.shape, cos.shape[-1]
    cos, sin = (widen_to_f32(t).reshape(t.shape[0], 1, t.shape[1], pairs) for t in (cos, sin))
    turned = widen_to_f32(x.take_run(3, 0, 2 * pairs))
    if interleaved:
        a, b = (turned.reshape(*outer, pairs, 2).take_run(4, i, 1) for i in range(2))
        cos, sin = (t.reshape(*t.shape, 1) for t in (cos, sin))
    else:
        a, b = (turned.take_run(3, i * pairs, pairs) for i in range(2))
    joined = x.builder.op("concat", a * cos - b * sin, a * sin + b * cos, axis=a.rank - 1)
    rotated = joined.reshape(*outer, 2 * pairs).to(x.dtype)
    if 2 * pairs == width:
        return rotated
    return x.builder.op("concat", rotated, x.take_run(3, 2 * pairs, width - 2 * pairs), axis=3)
