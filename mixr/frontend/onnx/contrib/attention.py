"""These are onnxruntime's attentions and its rotary embedding."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr

from mixr.algebra import sizes
from mixr.dialects.migraphx import WhereOp
from mixr.dialects.signature import CLEARS_CACHE
from mixr.dtypes import f32, i64
from mixr.frontend.builder.attention import attend, merge_heads, rotate, split_heads
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.narrow_products import Levels, multiply_levels
from mixr.frontend.builder.norms import divide_by_rms
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, stack, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports_contrib, require_sizes
from mixr.support.errors import Error

MASKED_ATTRIBUTES = "mask_filter_value num_heads scale unidirectional"


def _read_scale(node: Node, query: Tensor) -> float:
    return node.get("scale") or 1 / math.sqrt(query.shape[-1])


def _cut_features(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    if sum(widths) != x.shape[-1]:
        raise Error(f"its {x.shape[-1]} features are not Q, K and V of the sizes {list(widths)}")
    return [x.take_run(x.rank - 1, sum(widths[:i]), n) for i, n in enumerate(widths)]


def _append(past: Tensor | None, new: Tensor) -> Tensor:
    return past.builder.op("concat", past, new, axis=2) if past and not past.is_empty else new


def _find_visible(mask: Tensor, scores: Tensor) -> Tensor:
    """Return the keys that a mask shows. It has flags, or else each sequence's end and maybe its start."""
    batch, _, _, keys = scores.shape
    if mask.rank in (2, 3):
        return mask.reshape(mask.shape[0], 1, -1 if mask.rank == 3 else 1, mask.shape[-1]) > 0
    if mask.rank != 1:
        raise Error(f"a mask of the shape {mask.shape} is not supported")
    key, has_starts = scores.iota(3), mask.count == 2 * batch
    if not has_starts and not match_lengths(mask.count, batch):
        raise Error(f"its mask has {mask.count} positions for a batch of {batch} with {keys} keys")
    ends, *starts = (
        mask.take_run(0, i * batch, batch).to(i64).reshape(batch, 1, 1, 1)
        for i in range(1 + has_starts)
    )
    return (key < ends) & (key >= starts[0]) if starts else key < ends


def _attend_with_mask(
    node: Node, heads: Sequence[Tensor], past: int, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    def modify_scores(scores: Tensor) -> Tensor:
        if bias:
            scores += bias.to(scores.dtype)
        if mask:
            filler = scores.like(node.get("mask_filter_value", -10000.0))
            scores += _find_visible(mask, scores).select(0, filler)
        if node.get("unidirectional") and (queries := scores.shape[2]) != 1:
            if not match_lengths(past + queries, scores.shape[3]):
                raise Error("it is unidirectional, so it needs one query, or a new key for each")
            scores = (scores.iota(3) <= scores.iota(2) + past).select(scores, -math.inf)
        return scores

    query, key, value = heads
    return merge_heads(attend(query, key, value, _read_scale(node, query), modify_scores))


def _attend_to_projections(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    widths = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    query, key, value = (
        split_heads(x, node.count("num_heads")) for x in _cut_features(projected, widths)
    )
    if past:
        if past.rank != 5 or past.shape[0] != 2:
            raise Error(f"its past must be a pair of 4 axes each, but has the shape {past.shape}")
        earlier = (past.take_run(0, i, 1).reshape(*past.shape[1:]) for i in range(2))
        key, value = map(_append, earlier, (key, value))
    result = _attend_with_mask(node, (query, key, value), past.shape[3] if past else 0, mask, bias)
    return [result, stack([key, value], 0) if node.has_output(1) else None]


@imports_contrib("Attention", inputs=6, attributes=f"qkv_hidden_sizes {MASKED_ATTRIBUTES}")
def _attention(node: Node) -> list[Tensor | None]:
    node.check_rank(5, "bias of scores", 4)
    projected = matmul(node.get_shaped(0, "input", None, None, None), node[1])
    projected = projected + node[2] if node.optional(2) else projected
    return _attend_to_projections(
        node, projected, node.optional(3), node.optional(4), node.optional(5)
    )


@imports_contrib("QAttention", inputs=9, attributes=MASKED_ATTRIBUTES)
def _quantized_attention(node: Node) -> list[Tensor | None]:
    node.check_rank(0, "input", 3)
    x, weights = Levels.of(node[0], node.optional(6)), Levels.of(node[1], node.optional(7))
    projected = multiply_levels(x, weights).to(f32) * (node[3].to(f32) * node[4].to(f32))
    projected = (projected + node[2].to(f32)).to(node[2].dtype)
    return _attend_to_projections(node, projected, node.optional(5), node.optional(8), None)


@imports_contrib("MultiHeadAttention", inputs=8, attributes=MASKED_ATTRIBUTES, outputs=3)
def _multi_head_attention(node: Node) -> list[Tensor]:
    for position, name in enumerate(("query", "key", "value")):
        node.check_rank(position, name, 3, 4, 5)
    for position, name in enumerate(("bias of scores", "past key", "past value"), 5):
        node.check_rank(position, name, 4)
    node.check_paired(6, 7, "past key and past value")
    given = list[Tensor]()
    for x in filter(None, node.inputs[:3]):
        if x.rank == 5:  # Its fourth axis packs K and V, or all three.
            parts = (x.take_run(3, i, 1) for i in range(x.shape[3]))
            given += (part.reshape(*x.shape[:2], x.shape[2] * x.shape[4]) for part in parts)
        else:
            given.append(x)
    if len(given) != 3:
        raise Error(f"it needs a query, a key and a value, but has {len(given)} tensors")
    count = node.count("num_heads")
    if bias := node.optional(3):
        # Keys and values that come with their heads split are a cache, which has its bias already.
        width = given[0].shape[-1]
        biases = _cut_features(bias, [width, width, bias.count - 2 * width])
        given = [x + own if x.rank == 3 else x for x, own in zip(given, biases)]
    query, key, value = (split_heads(x, count) if x.rank == 3 else x for x in given)
    past = node.optional(6)
    key, value = _append(past, key), _append(node.optional(7), value)
    masks = node.optional(4), node.optional(5)
    return [
        _attend_with_mask(node, (query, key, value), past.shape[2] if past else 0, *masks),
        key,
        value,
    ]


def _rotate_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = (table.op("gather", positions, axis=0) for table in (cos, sin))
    return rotate(x, cos, sin, interleaved)


@imports_contrib(
    "RotaryEmbedding",
    inputs=4,
    attributes="interleaved num_heads rotary_embedding_dim",
    neutral={"scale": 1.0},
)
def _rotary_embedding(node: Node) -> Tensor:
    node.check_rank(0, "input", 3, 4)
    x, positions, cos = node[0], node[1], node.get_shaped(2, "cosines", None, None)
    pairs = node.get("rotary_embedding_dim", 0) // 2 or cos.shape[1]
    heads = (
        x if x.rank == 4 else split_heads(x, node.get("num_heads") or x.shape[-1] // (2 * pairs))
    )
    if positions.rank < 2:  # One position is that of the first token.
        positions = positions.to(i64).reshape(1, 1) + node.builder.iota((1, heads.shape[2]), 1, i64)
    cos, sin = (node.get_shaped(position, "tables", None, pairs) for position in (2, 3))
    rotated = _rotate_at(heads, positions, cos, sin, bool(node.get("interleaved")))
    return rotated if x.rank == 4 else merge_heads(rotated)


def _write_cache(past: Tensor | None, new: Tensor, positions: Tensor, total: int) -> Tensor:
    """Return a cache with new rows at `positions`, and zeros in place of whatever followed them."""
    if past is None or past.is_empty:
        spare = total - new.shape[2]
        return new if spare == 0 else new.op("pad", 0, pads=[0] * 6 + [spare, 0])
    spare = sizes.maximum(total - past.shape[2], 0)
    cache = past if spare == 0 else past.op("pad", 0, pads=[0] * 6 + [spare, 0])
    positions = positions.reshape(positions.shape[0], 1, positions.shape[1], 1)
    earlier = (cache.iota(2) < positions.take_run(2, 0, 1)).select(cache, 0)
    if earlier.value and isinstance(clearing := earlier.value.owner, WhereOp):
        clearing.attributes[CLEARS_CACHE] = UnitAttr()
    return earlier.op("scatter_none", positions, new, axis=2)


def _read_grouped_heads(node: Node) -> list[Tensor]:
    heads, shared = node.count("num_heads"), node.count("kv_num_heads")
    if heads % shared:
        raise Error(f"its {heads} heads do not divide among {shared} heads of keys")
    given, counts = [node.get_shaped(0, "query", None, None, None)], (heads, shared, shared)
    node.check_paired(1, 2, "key and value")
    if node.optional(1):
        given += (node.get_shaped(i, "key and value", None, None, None) for i in (1, 2))
    else:
        given = _cut_features(given[0], [n * (given[0].shape[2] // sum(counts)) for n in counts])
    parts = [split_heads(x, n) for x, n in zip(given, counts)]
    for i, letter in enumerate("qk"):
        if gain := node.optional(14 + i):
            epsilon = node.get(f"{letter}_norm_epsilon", node.get("qk_norm_epsilon", 1e-6))
            normed, _ = divide_by_rms(parts[i], [3], epsilon)
            parts[i] = (normed * widen_to_f32(gain)).to(parts[i].dtype)
    return parts


@imports_contrib(
    "GroupQueryAttention",
    inputs=16,
    outputs=3,
    attributes="causal do_rotary k_norm_epsilon kv_num_heads local_window_size num_heads q_norm_epsilon "
    "qk_norm_epsilon rotary_interleaved scale smooth_softmax softcap",
    neutral={"k_quant_type": "NONE", "v_quant_type": "NONE"},
)
def _grouped_query_attention(node: Node) -> list[Tensor]:
    """Input 5 has each sequence's last position. A prompt is padded on the right."""
    if node.optional(12) or node.optional(13):
        raise Error("a quantized cache is not supported")
    for position, name in (3, "past key"), (4, "past value"), (10, "bias of scores"):
        node.check_rank(position, name, 4)
    node.check_paired(3, 4, "past key and past value")
    query, key, value = _read_grouped_heads(node)
    batch, _, tokens, _ = query.shape
    last, (total,) = node[5].to(i64).reshape(batch, 1), require_sizes(node[6])
    positions = node.builder.iota((1, tokens), 1, i64)
    if (past := node.optional(3)) and not past.is_empty:
        positions = (last + 1 - tokens).op("max", 0) + positions
    if node.get("do_rotary"):
        tables = (
            node.optional(9) or positions,
            node[7],
            node[8],
            bool(node.get("rotary_interleaved")),
        )
        query, key = _rotate_at(query, *tables), _rotate_at(key, *tables)
    key = _write_cache(past, key, positions, sizes.as_length(total))
    value = _write_cache(node.optional(4), value, positions, sizes.as_length(total))

    def modify_scores(scores: Tensor) -> Tensor:
        if cap := node.get("softcap"):
            scores = (scores / cap).op("tanh") * cap
        if bias := node.optional(10):
            spare = key.shape[2] - bias.shape[3]
            scores += (bias if spare == 0 else bias.op("pad", 0, pads=[0] * 7 + [spare])).to(
                scores.dtype
            )
        own, seen = positions.reshape(positions.shape[0], 1, tokens, 1), scores.iota(3)
        # A row of padding sees what the last token does, so that no row is wholly hidden.
        end = last.op("max", 0).reshape(batch, 1, 1, 1)
        scores = (seen <= end).select(scores, -math.inf)
        if node.get("local_window_size", -1) != -1:
            first = own.op("min", end) - node.count("local_window_size")
            scores = (seen > first).select(scores, -math.inf)
        return (seen <= own).select(scores, -math.inf) if node.get("causal", 1) else scores

    sinks = node.optional(11) or (query.like(0) if node.get("smooth_softmax") == 1 else None)
    result = attend(query, key, value, _read_scale(node, query), modify_scores, sinks)
    return [merge_heads(result), key, value]
