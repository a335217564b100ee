"""The f32 ONNX graphs of cpu.py, at round sizes and at odd ones near them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from models import LIGHT, minilm, with_random_weights
from onnx import helper, numpy_helper, parser

Made = tuple[onnx.ModelProto | Path, dict[str, Any]]
"""A model and its inputs."""


@dataclass(frozen=True)
class Problem:
    name: str
    target: float
    """The least that onnxruntime's time over ours should be."""
    make: Callable[[], Made]


def normal(*shape: int, scale: float = 1.0) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def graph(body: str, inputs: dict[str, Any], **weights: Any) -> Made:
    """`body` is in ONNX's text syntax, and computes `y`."""
    nodes = [parser.parse_node(line.strip()) for line in body.strip().splitlines()]
    given = [helper.make_tensor_value_info(k, 1, x.shape) for k, x in inputs.items()]
    constants = [numpy_helper.from_array(np.asarray(x, np.float32), k) for k, x in weights.items()]
    result = helper.make_tensor_value_info("y", 1, None)
    made = helper.make_graph(nodes, "problem", given, [result], constants)
    return helper.make_model(
        made, opset_imports=[helper.make_opsetid("", 18)], ir_version=10
    ), inputs


def matmul(m: int, k: int, n: int, weight: bool = True) -> Made:
    a, b = {"a": normal(m, k)}, {"b": normal(k, n, scale=k**-0.5)}
    return graph("y = MatMul(a, b)", a, **b) if weight else graph("y = MatMul(a, b)", a | b)


def gelu(m: int, k: int, n: int) -> Made:
    body = """
        p = MatMul(a, w)
        x = Add(p, bias)
        s = Div(x, root)
        e = Erf(s)
        f = Add(e, one)
        g = Mul(x, f)
        y = Mul(g, half)"""
    weights = {"w": normal(k, n, scale=k**-0.5), "bias": normal(n)}
    return graph(body, {"a": normal(m, k)}, **weights, root=math.sqrt(2), one=1, half=0.5)


def attention(heads: int, tokens: int, size: int) -> Made:
    body = """
        t = Transpose<perm = [0, 1, 3, 2]>(k)
        p = MatMul(q, t)
        s = Mul(p, scale)
        m = Add(s, mask)
        w = Softmax<axis = -1>(m)
        y = MatMul(w, v)"""
    inputs = dict(zip("qkv", normal(3, 1, heads, tokens, size)))
    mask = np.where(normal(1, 1, 1, tokens) > 1, np.float32(-1e4), np.float32(0))
    return graph(body, inputs | {"mask": mask}, scale=size**-0.5)


def convolution(channels: int, height: int, width: int, groups: int = 1) -> Made:
    body = f"c = Conv<pads = [1, 1, 1, 1], group = {groups}>(x, w, bias)\ny = Relu(c)"
    w = normal(channels, channels // groups, 3, 3, scale=(9 * channels / groups) ** -0.5)
    return graph(body, {"x": normal(1, channels, height, width)}, w=w, bias=normal(channels))


def resize(mode: str, *shape: int) -> Made:
    body = f'y = Resize<mode = "{mode}">(x, , scales)'
    return graph(body, {"x": normal(1, *shape)}, scales=[1, 1, 2, 2])


def softmax(rows: int, length: int) -> Made:
    return graph("y = Softmax<axis = -1>(x)", {"x": normal(rows, length)})


def norm(rows: int, length: int) -> Made:
    (x, r), (gain, bias) = normal(2, rows, length), normal(2, length)
    body = "s = Add(x, r)\ny = LayerNormalization<axis = -1>(s, gain, bias)"
    return graph(body, {"x": x, "r": r}, gain=gain, bias=bias)


def to_nhwc(*shape: int) -> Made:
    return graph("y = Transpose<perm = [0, 2, 3, 1]>(x)", {"x": normal(*shape)})


def resnet50(side: int) -> Made:
    """The onnx package's graph with random weights. Its last pool is made global, for any side."""
    model = with_random_weights(LIGHT / "light_resnet50.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    (image,) = (each for each in model.graph.input if each.name.endswith("data_0"))
    assert image.name not in weights
    name, (pool,) = image.name, (n for n in model.graph.node if n.op_type == "AveragePool")
    pool.op_type = "GlobalAveragePool"
    pool.ClearField("attribute")
    model.graph.ClearField("input")  # A weight that is also an input cannot be folded.
    model.graph.input.append(helper.make_tensor_value_info(name, 1, (1, 3, side, side)))
    return model, {name: normal(1, 3, side, side)}


def sentences(batch: int, tokens: int) -> Made:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    mask = (np.arange(tokens) < tokens - 5 * np.arange(batch)[:, None]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return minilm("model"), inputs


def _family(name: str, target: float, make: Callable[..., Made], *sizes: tuple[int, ...]) -> Any:
    return [Problem(f"{name} {'x'.join(map(str, s))}", target, partial(make, *s)) for s in sizes]


ROUND, ODD = zip(
    _family("matmul", 0.95, partial(matmul, weight=False), (1024,) * 3, (1000, 1031, 1019)),
    _family("matmul by a weight", 0.95, matmul, (1024,) * 3, (997, 1001, 1050)),
    _family("matmul, bias, GELU", 0.95, gelu, (384, 768, 3072), (397, 770, 3001)),
    _family("matrix-vector", 0.95, matmul, (1, 4096, 4096), (1, 4001, 4100)),
    _family("masked attention", 1.2, attention, (12, 384, 64), (11, 397, 72)),
    _family("3x3 convolution, ReLU", 1.0, convolution, (64, 56, 56), (72, 53, 59)),
    _family("cubic resize", 80, partial(resize, "cubic"), (3, 512, 512), (3, 501, 523)),
    _family("linear resize", 2, partial(resize, "linear"), (64, 128, 128), (61, 125, 131)),
    _family("softmax", 1.0, softmax, (2048, 1000), (2001, 1013)),
    _family("add, layer norm", 1.0, norm, (2048, 768), (2001, 771)),
    _family("NCHW to NHWC", 1.0, to_nhwc, (8, 64, 56, 56), (7, 67, 55, 57)),
    _family("ResNet-50", 1.0, resnet50, (224,), (233,)),
    _family("MiniLM", 1.0, sentences, (8, 128), (7, 119)),
)
