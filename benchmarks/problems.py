"""The speed problems, each as a mixr graph and as the PyTorch calls that it races."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DType, f16, f32, i8, i32
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder

Peers = dict[str, Callable[..., Any]]


@dataclass
class Problem:
    """`peers` is called where PyTorch is installed. Each peer takes the graph's arguments."""

    g: GraphBuilder
    result: SSAValue
    peers: Callable[[], Peers]
    text: str = field(init=False)

    def __post_init__(self) -> None:
        self.text = mlir.text_of(self.g.module("problem", [self.result]))

    @property
    def arguments(self) -> list[Shaped]:
        return [shaped(argument) for argument in self.g.block.args]


def _full(g: GraphBuilder, value: float, like: SSAValue) -> SSAValue:
    return g.broadcast(g.literal(value, shaped(like).dtype), shaped(like).shape)


def both(function: Callable[..., Any], name: str = "", mode: str | None = None) -> Peers:
    import torch

    return {
        name or "eager": function,
        f"{name} compile".strip(): torch.compile(function, mode=mode, dynamic=False),
    }


def attention(
    batch: int,
    heads: int,
    rows: int,
    depth: int,
    keys: int = 0,
    shared: int = 0,
    bias: Sequence[int] = (),
    causal: bool = False,
    relu: bool = False,
) -> Problem:
    g, keys, shared = GraphBuilder(), keys or rows, shared or heads
    q = g.argument((batch, heads, rows, depth), f16)
    k, v = (g.argument((batch, shared, keys, depth), f16) for _ in "kv")
    if shared != heads:
        grouped = batch, shared, heads // shared, keys, depth
        k, v = (g.broadcast(g.reshape(x, batch, shared, 1, keys, depth), grouped) for x in (k, v))
        k, v = (g.reshape(x, batch, heads, keys, depth) for x in (k, v))
    scores = g.op("dot", q, g.transpose(k, 0, 1, 3, 2))
    shape, scores = shaped(scores).shape, g.op("mul", scores, _full(g, 0.125, scores))
    if bias:
        scores = g.op("add", scores, g.broadcast(g.argument(bias, f16), shape))
    if causal:
        key, row = (
            g.broadcast(g.literal(x, i32), shape)
            for x in (np.arange(keys), np.arange(rows)[:, None])
        )
        scores = g.op(
            "where",
            g.op("convert", g.op("greater", key, row), dtype=i8),
            _full(g, -math.inf, scores),
            scores,
        )
    out = g.op("dot", g.op("softmax", scores, axis=3), v)

    def peers() -> Peers:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def fused(backend: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
            options = {"is_causal": causal, "scale": 0.125, "enable_gqa": shared != heads}
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
            return out.relu() if relu else out

        def formula(q: Any, k: Any, v: Any, mask: Any) -> Any:
            return ((q @ k.mT * 0.125 + mask).softmax(-1) @ v).relu()

        backends = {
            "cuDNN": "CUDNN_ATTENTION",
            "flash": "FLASH_ATTENTION",
            "efficient": "EFFICIENT_ATTENTION",
        }
        found: Peers = {
            name: partial(fused, getattr(SDPBackend, backend)) for name, backend in backends.items()
        }
        return found | (both(formula) if relu else {})

    return Problem(g, g.op("relu", out) if relu else out, peers)


def gemm(m: int, n: int, k: int, transposed: bool = False, dtype: DType = f16) -> Problem:
    g = GraphBuilder()
    a, b = g.argument((m, k), dtype), g.argument((n, k) if transposed else (k, n), dtype)
    c = g.op("dot", a, g.transpose(b, 1, 0) if transposed else b)
    return Problem(g, c, lambda: {"cuBLAS": lambda a, b: a @ (b.T if transposed else b)})


def linear_gelu(m: int, n: int, k: int) -> Problem:
    g = GraphBuilder()
    x = g.op("dot", g.argument((m, k), f16), g.transpose(g.argument((n, k), f16), 1, 0))
    x = g.op("add", x, g.broadcast(g.argument([n], f16), (m, n)))
    gate = g.op("add", g.op("erf", g.op("mul", x, _full(g, 0.5**0.5, x))), _full(g, 1, x))

    def peers() -> Peers:
        from torch.nn.functional import gelu, linear

        return both(lambda x, w, b: gelu(linear(x, w, b)), mode="max-autotune-no-cudagraphs")

    return Problem(g, g.op("mul", g.op("mul", x, _full(g, 0.5, x)), gate), peers)


def small_matmul(a: Sequence[int], b: Sequence[int]) -> Problem:
    def peers() -> Peers:
        summed = both(lambda a, b: (a[..., None] * b[..., None, :, :]).sum(-2), "sum")
        return both(lambda a, b: a @ b) | {"sum compile": summed["sum compile"]}

    g = GraphBuilder()
    return Problem(g, g.op("dot", g.argument(a, f32), g.argument(b, f32)), peers)


def convolution(
    batch: int, inputs: int, outputs: int, size: int, taps: int, stride: int, groups: int = 1
) -> Problem:
    """Channels last. The result is returned as it lies in memory."""
    g, padding = GraphBuilder(), taps // 2
    x, w = (
        g.argument((n, c, side, side), f16, (side * side * c, 1, side * c, c))
        for n, c, side in ((batch, inputs, size), (outputs, inputs // groups, taps))
    )
    y = g.op(
        "convolution",
        x,
        w,
        padding=[padding] * 4,
        stride=[stride] * 2,
        dilation=[1, 1],
        group=groups,
    )
    y = g.op("add", y, g.op("broadcast", g.argument([outputs], f16), shape=shaped(y).shape, axis=1))

    def peers() -> Peers:
        import torch

        torch.backends.cudnn.benchmark = True
        window = [stride] * 2, [padding] * 2, [1, 1], groups
        fused: Peers = {
            "cuDNN fused": lambda *xs: torch.cudnn_convolution_relu(*xs, *window).permute(
                0, 2, 3, 1
            )
        }
        return fused | both(lambda *xs: torch.conv2d(*xs, *window).relu().permute(0, 2, 3, 1))

    return Problem(g, g.transpose(g.op("relu", y), 0, 2, 3, 1), peers)


def resize(shape: Sequence[int], dtype: DType, mode: str, scale: float) -> Problem:
    g = GraphBuilder()
    nearest = (
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        if mode == "nearest"
        else {}
    )
    y = g.op(
        "resize", g.argument(shape, dtype), mode=mode, scales=[1.0, 1.0, scale, scale], **nearest
    )

    def peers() -> Peers:
        from torch.nn.functional import interpolate

        return both(
            lambda x: interpolate(x, scale_factor=scale, mode=mode if nearest else f"bi{mode}")
        )

    return Problem(g, y, peers)


def reshape(shape: Sequence[int], order: Sequence[int], dims: Sequence[int]) -> Problem:
    g = GraphBuilder()
    y = g.reshape(g.transpose(g.argument(shape, f16), *order), *dims)
    return Problem(g, y, lambda: both(lambda x: x.permute(order).contiguous().view(dims)))


def softmax(rows: int, columns: int) -> Problem:
    g = GraphBuilder()
    return Problem(
        g,
        g.op("softmax", g.argument((rows, columns), f16), axis=1),
        lambda: both(lambda x: x.softmax(1)),
    )


def add_layer_norm(rows: int, columns: int) -> Problem:
    g = GraphBuilder()
    x = g.op("convert", g.op("add", *(g.argument((rows, columns), f16) for _ in "ab")), dtype=f32)
    x = g.op("sub", x, g.op("reduce_mean", x, axes=[1]))
    variance = g.op("reduce_mean", g.op("mul", x, x), axes=[1])
    y = g.op(
        "convert",
        g.op("mul", x, g.op("rsqrt", g.op("add", variance, _full(g, 1e-5, variance)))),
        dtype=f16,
    )
    y = g.op("add", g.op("mul", y, g.argument([columns], f16)), g.argument([columns], f16))

    def peers() -> Peers:
        from torch.nn.functional import layer_norm

        return both(lambda a, b, gain, bias: layer_norm(a + b, [columns], gain, bias))

    return Problem(g, y, peers)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "attn-bias-relu": partial(attention, 1, 12, 256, 256, bias=(1, 12, 256, 256), relu=True),
    "attn-bert-mask": partial(attention, 32, 12, 384, 64, bias=(32, 1, 1, 384)),
    "attn-t5-bias": partial(attention, 8, 16, 2048, 64, bias=(1, 16, 2048, 2048)),
    "attn-long": partial(attention, 4, 16, 4096, 128),
    "attn-causal": partial(attention, 4, 16, 4096, 128, causal=True),
    "attn-d40": partial(attention, 2, 8, 4096, 40),
    "attn-decode": partial(attention, 16, 32, 1, 128, keys=4096, shared=8),
    "gemm-4096": partial(gemm, 4096, 4096, 4096),
    "gemm-ffn-gelu": partial(linear_gelu, 12288, 3072, 768),
    "gemm-decode": partial(gemm, 16, 11008, 4096, transposed=True),
    "gemm-f32": partial(gemm, 4096, 4096, 4096, transposed=True, dtype=f32),
    "gemm-tiny-batched": partial(small_matmul, (1 << 20, 2, 2), (1 << 20, 2, 2)),
    "gemm-tall": partial(small_matmul, (1 << 22, 5), (5, 2)),
    "conv-3x3-56": partial(convolution, 64, 64, 64, 56, 3, 1),
    "conv-3x3-14": partial(convolution, 64, 256, 256, 14, 3, 1),
    "conv-stem": partial(convolution, 64, 3, 64, 224, 7, 2),
    "resize-cubic-up": partial(resize, (8, 3, 1024, 1024), f32, "cubic", 2.0),
    "resize-cubic-feat": partial(resize, (16, 64, 128, 128), f16, "cubic", 2.0),
    "resize-cubic-down": partial(resize, (8, 3, 2160, 3840), f32, "cubic", 0.4),
    "resize-linear": partial(resize, (16, 64, 128, 128), f16, "linear", 2.0),
    "resize-nearest": partial(resize, (16, 64, 128, 128), f16, "nearest", 2.0),
    "reshape-heads": partial(reshape, (64, 16, 512, 64), (0, 2, 1, 3), (64, 512, 1024)),
    "reshape-nhwc": partial(reshape, (64, 256, 56, 56), (0, 2, 3, 1), (200704, 256)),
    "softmax": partial(softmax, 16384, 4096),
    "add-layernorm": partial(add_layer_norm, 32768, 1024),
}

ODD_SIZES: dict[str, Callable[[], Problem]] = {
    "odd-attn-197": partial(attention, 64, 12, 197, 64),
    "odd-attn-1500": partial(attention, 8, 20, 1500, 64),
    "odd-attn-d80": partial(attention, 8, 16, 1024, 80),
    "odd-attn-causal-d96": partial(attention, 4, 32, 1500, 96, causal=True),
    "odd-attn-bias-197": partial(attention, 32, 12, 197, 64, bias=(1, 12, 197, 197)),
    "odd-attn-decode": partial(attention, 4, 32, 1, 128, keys=3001, shared=8),
    "odd-attn-decode-one": partial(attention, 1, 32, 1, 128, keys=16001, shared=8),
    "odd-gemm-3000": partial(gemm, 3000, 4096, 4096),
    "odd-gemm-3000-cubed": partial(gemm, 3000, 3000, 3000),
    "odd-gemm-gelu": partial(linear_gelu, 3000, 5120, 1280),
    "odd-gemm-50257": partial(gemm, 2048, 50257, 768, transposed=True),
    "odd-gemm-decode": partial(gemm, 8, 50257, 768, transposed=True),
    "odd-gemm-decode-deep": partial(gemm, 16, 4096, 11008, transposed=True),
    "odd-gemm-1500": partial(gemm, 1500, 1280, 5120, transposed=True),
    "odd-gemm-f32": partial(gemm, 3000, 3000, 3000, dtype=f32),
    "odd-gemm-deep": partial(gemm, 512, 512, 16384),
    "odd-conv-57": partial(convolution, 64, 64, 64, 57, 3, 1),
    "odd-conv-32-channels": partial(convolution, 64, 32, 32, 56, 3, 1),
    "odd-conv-3x3": partial(convolution, 32, 96, 96, 35, 3, 1),
    "odd-conv-strided": partial(convolution, 32, 128, 256, 57, 3, 2),
    "odd-conv-stem": partial(convolution, 32, 3, 64, 299, 7, 2),
    "odd-resize-cubic": partial(resize, (8, 3, 719, 1279), f32, "cubic", 2.0),
    "odd-resize-feat": partial(resize, (16, 64, 127, 127), f16, "cubic", 2.0),
    "odd-resize-linear": partial(resize, (16, 64, 150, 150), f16, "linear", 1.5),
    "odd-reshape-nhwc": partial(reshape, (64, 256, 55, 55), (0, 2, 3, 1), (193600, 256)),
    "odd-softmax-50257": partial(softmax, 2048, 50257),
    "odd-softmax-1500": partial(softmax, 48000, 1500),
    "odd-layernorm": partial(add_layer_norm, 30000, 1280),
}
"""The same families at sizes that fit no tile."""

PROBLEMS |= ODD_SIZES
