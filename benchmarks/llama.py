"""One step of a decoder with Llama's architecture, whose caches have a fixed capacity."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

ROTARY_BASE = 500_000.0


class Sizes(NamedTuple):
    """The defaults are those of Llama 3.2 1B."""

    width: int = 2048
    hidden: int = 8192
    layers: int = 16
    query_heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256

    @property
    def head(self) -> int:
        return self.width // self.query_heads


class RmsNorm(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width).uniform_(0.8, 1.2))

    def forward(self, x: Tensor) -> Tensor:
        scale = torch.rsqrt(x.float().pow(2).mean(dim=-1, keepdim=True) + 1e-5)
        return self.weight * (x * scale).type_as(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


class Layer(nn.Module):
    def __init__(self, sizes: Sizes):
        super().__init__()
        self.head, width, shared = sizes.head, sizes.width, sizes.key_heads * sizes.head
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, shared, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, width, bias=False)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        turn: tuple[Tensor, Tensor],
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).view(*x.shape[:2], -1, self.head).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        keys.index_copy_(2, positions, rotate(k, *turn))
        values.index_copy_(2, positions, v)
        is_visible = torch.arange(keys.shape[2], device=x.device) <= positions.unsqueeze(1)
        heads = functional.scaled_dot_product_attention(
            rotate(q, *turn), keys, values, attn_mask=is_visible, enable_gqa=True
        )
        x = x + self.output(heads.transpose(1, 2).reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """It takes tokens, their positions, and the keys and values of each layer, which it updates."""

    def __init__(self, sizes: Sizes):
        super().__init__()
        self.sizes, self.embedding = sizes, nn.Embedding(sizes.vocabulary, sizes.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = RmsNorm(sizes.width)

    def forward(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        x, pairs = self.embedding(tokens), self.sizes.head // 2
        rates = ROTARY_BASE ** (-torch.arange(pairs, device=x.device) / pairs)
        angles = torch.outer(positions.float(), rates).tile(2)
        turn = angles.cos().type_as(x), angles.sin().type_as(x)
        for layer, keys, values in zip(self.layers, caches[::2], caches[1::2]):
            x = layer(x, positions, turn, keys, values)
        return functional.linear(self.norm(x), self.embedding.weight)

    def draw_caches(self, batch: int, capacity: int) -> list[Tensor]:
        shape = batch, self.sizes.key_heads, capacity, self.sizes.head
        return [self.norm.weight.new_empty(shape).normal_() for _ in range(2 * len(self.layers))]
