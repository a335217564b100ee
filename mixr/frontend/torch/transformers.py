"""Decompose the fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call."""

from typing import Any

import torch
from torch import Tensor

from mixr.frontend.torch.nodes import decomposes

aten = torch.ops.aten
PADDING_MASK = 1
"""A mask of this type has a row of keys for each sequence. Any other broadcasts to the scores."""


@decomposes("_native_multi_head_attention")
def _attend(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor, bias: Tensor,
    mask: Tensor | None = None, needs_weights: bool = True, averages: bool = True,
    mask_type: int | None = None,
) -> Any:  # fmt: skip
    """A mask hides the keys where it is not 0, whatever its type."""
    if query.numel() == 0:
        return NotImplemented
    if query is key and key is value:
        parts = aten.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        parts = map(aten.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == PADDING_MASK else mask) == 0
    mixed = aten.scaled_dot_product_attention(q, k, v, mask)
    result = aten.linear(mixed.transpose(1, 2).flatten(2), weight, bias)
    if not needs_weights:
        return result, query.new_empty(0)
    scores = aten.matmul(q * (width // heads) ** -0.5, k.transpose(2, 3))
    weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
    return result, weights.mean(1) if averages else weights


@decomposes("_transformer_encoder_layer_fwd")
def _encode(x: Tensor, width: int, heads: int, *settings: Any) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    attention, (is_gelu, norms_first, epsilon) = settings[:4], settings[4:7]
    first_norm, second_norm, up, down = (settings[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type, *_ = *settings[15:], None, None

    def attend(y: Tensor) -> Tensor:
        options: Any = *attention, mask, False, False, mask_type
        return _attend(y, y, y, width, heads, *options)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return aten.linear((aten.gelu if is_gelu else aten.relu)(aten.linear(y, *up)), *down)

    for block, (scale, shift) in (attend, first_norm), (feed_forward, second_norm):
        if norms_first:
            x = block(torch.layer_norm(x, [width], scale, shift, epsilon)) + x
        else:
            x = torch.layer_norm(block(x) + x, [width], scale, shift, epsilon)
    return x
