"""Spell an attention and a rotary embedding, in the form that fusion makes one kernel of."""

from collections.abc import Callable

from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn the axes (batch, token, feature) into (batch, head, token, feature of the head)."""
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    batch, own, tokens, width = x.shape
    if own == heads:
        return x
    spaced = x.reshape(batch, own, 1, tokens, width)
    repeated = spaced.broadcast((batch, own, heads // own, tokens, width))
    return repeated.reshape(batch, heads, tokens, width)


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
