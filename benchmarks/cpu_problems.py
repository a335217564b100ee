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
"""A problem is made as a model and its inputs."""


@dataclass(frozen=True)
class Problem:
    name: str
    make: Callable[[], Made]


def normal(*shape: int, scale: float = 1.0) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def graph(body: str, inputs: dict[str, Any], opset: int = 18, **weights: Any) -> Made:
    """`body` is in ONNX's text syntax, and computes `y`."""
    nodes = [parser.parse_node(line.strip()) for line in body.strip().splitlines()]
    given = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for k, x in inputs.items()
    ]
    constants = [numpy_helper.from_array(np.asarray(x, np.float32), k) for k, x in weights.items()]
    result = helper.make_tensor_value_info("y", 1, None)
    made = helper.make_graph(nodes, "problem", given, [result], constants)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(made, opset_imports=opsets, ir_version=10), inputs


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


def apply_operator(operator: str, *shape: int) -> Made:
    """`operator` has its attributes, as in `Softmax<axis = 0>`."""
    return graph(f"y = {operator}(x)", {"x": normal(*shape)}, opset=20)


def pool(kind: str, window: int, stride: int, pad: int, *shape: int, ceil_mode: int = 0) -> Made:
    rank = len(shape) - 1
    geometry = f"kernel_shape = {[window] * rank}, strides = {[stride] * rank}"
    geometry += f", pads = {[pad] * 2 * rank}, ceil_mode = {ceil_mode}"
    return apply_operator(f"{kind}Pool<{geometry}>", 1, *shape)


def depthwise(window: int, stride: int, channels: int, *sides: int) -> Made:
    rank = len(sides)
    geometry = f"strides = {[stride] * rank}, pads = {[window // 2] * 2 * rank}"
    body = f"y = Conv<{geometry}, group = {channels}>(x, w, bias)"
    w = normal(channels, 1, *[window] * rank)
    return graph(body, {"x": normal(1, channels, *sides)}, w=w, bias=normal(channels))


def transposed(window: int, stride: int, inputs: int, outputs: int, *sides: int) -> Made:
    rank, pad = len(sides), (window - stride + 1) // 2
    body = f"y = ConvTranspose<strides = {[stride] * rank}, pads = {[pad] * 2 * rank}>(x, w, bias)"
    w = normal(inputs, outputs, *[window] * rank, scale=inputs**-0.5)
    return graph(body, {"x": normal(1, inputs, *sides)}, w=w, bias=normal(outputs))


def total(axis: int, *shape: int) -> Made:
    """The terms are small whole numbers, so that a long sum is exact in any order."""
    body = f"axes = Constant<value_ints = [{axis}]>()\ny = ReduceSum(x, axes)"
    return graph(body, {"x": np.round(normal(*shape))})


def instance_norm(*shape: int) -> Made:
    gain, bias = normal(2, shape[1])
    body = "y = InstanceNormalization(x, gain, bias)"
    return graph(body, {"x": normal(*shape)}, gain=gain, bias=bias)


def inverted_residual(window: int, channels: int, height: int, width: int) -> Made:
    """This is a block of MobileNetV2, which works on six times as many channels inside."""
    wide = 6 * channels
    body = f"""
        a = Conv(x, expand)
        b = Clip(a, zero, six)
        c = Conv<pads = {[window // 2] * 4}, group = {wide}>(b, filters)
        d = Clip(c, zero, six)
        e = Conv(d, project)
        y = Add(e, x)"""
    weights = {
        "expand": normal(wide, channels, 1, 1, scale=channels**-0.5),
        "filters": normal(wide, 1, window, window, scale=1 / window),
        "project": normal(channels, wide, 1, 1, scale=wide**-0.5),
    }
    return graph(body, {"x": normal(1, channels, height, width)}, **weights, zero=0, six=6)


def top_k(k: int, *shape: int) -> Made:
    """A k of 0 stands for a sort."""
    body = f"k = Constant<value_ints = [{k or shape[-1]}]>()\ny, indices = TopK(x, k)"
    return graph(body, {"x": normal(*shape)})


def running_sum(axis: int, *shape: int) -> Made:
    """The terms are small whole numbers, so that a long sum is exact in any order."""
    body = f"axis = Constant<value_int = {axis}>()\ny = CumSum(x, axis)"
    return graph(body, {"x": np.round(normal(*shape))})


def scatter_rows(reduction: str, updates: int, rows: int, columns: int) -> Made:
    # No row has two updates, since onnxruntime's threads would race for it.
    indices = np.random.default_rng(0).choice(rows, (updates, 1), replace=False)
    inputs = {"x": normal(rows, columns), "at": indices, "updates": normal(updates, columns)}
    return graph(f'y = ScatterND<reduction = "{reduction}">(x, at, updates)', inputs)


def scatter_elements(rows: int, length: int) -> Made:
    """Each row is put in another order, as after a sort."""
    x, updates = normal(2, rows, length)
    inputs = {"x": x, "at": np.argsort(x, 1), "updates": updates}
    return graph("y = ScatterElements<axis = 1>(x, at, updates)", inputs)


def _family(name: str, make: Callable[..., Made], *sizes: tuple[int, ...]) -> list[Problem]:
    return [Problem(f"{name} {'x'.join(map(str, s))}", partial(make, *s)) for s in sizes]


def _activation(operator: str) -> list[Problem]:
    return _family(operator, partial(apply_operator, operator), (64, 4096), (61, 4099))


ROUND, ODD = zip(
    _family("matmul", partial(matmul, weight=False), (1024,) * 3, (1000, 1031, 1019)),
    _family("matmul by a weight", matmul, (1024,) * 3, (997, 1001, 1050)),
    _family("matmul, bias, GELU", gelu, (384, 768, 3072), (397, 770, 3001)),
    _family("matrix-vector", matmul, (1, 4096, 4096), (1, 4001, 4100)),
    _family("masked attention", attention, (12, 384, 64), (11, 397, 72)),
    _family("3x3 convolution, ReLU", convolution, (64, 56, 56), (72, 53, 59)),
    _family("cubic resize", partial(resize, "cubic"), (3, 512, 512), (3, 501, 523)),
    _family("linear resize", partial(resize, "linear"), (64, 128, 128), (61, 125, 131)),
    _family("softmax", softmax, (2048, 1000), (2001, 1013)),
    _family("add, layer norm", norm, (2048, 768), (2001, 771)),
    _family("NCHW to NHWC", to_nhwc, (8, 64, 56, 56), (7, 67, 55, 57)),
    _family("ResNet-50", resnet50, (224,), (233,)),
    _family("MiniLM", sentences, (8, 128), (7, 119)),
)
"""These are the operators that take most of a model's time, and two whole models."""

ROUND_LAYERS, ODD_LAYERS = zip(
    _family("max pool 3x3, padded", partial(pool, "Max", 3, 1, 1), (64, 56, 56), (67, 27, 29)),
    _family("max pool 3x3/2", partial(pool, "Max", 3, 2, 1), (64, 112, 112), (61, 109, 111)),
    _family(
        "max pool 2x2/2, ceil_mode",
        partial(pool, "Max", 2, 2, 0, ceil_mode=1),
        (128, 56, 56),
        (131, 75, 75),
    ),
    _family("average pool 3x3", partial(pool, "Average", 3, 1, 1), (192, 28, 28), (197, 17, 17)),
    _family(
        "global average pool",
        partial(apply_operator, "GlobalAveragePool"),
        (8, 1024, 8, 8),
        (5, 2047, 7, 7),
    ),
    *map(_activation, ["Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Softplus", "HardSwish"]),
    _family("depthwise 3x3", partial(depthwise, 3, 1), (128, 56, 56), (139, 27, 29)),
    _family("depthwise 5x5/2", partial(depthwise, 5, 2), (144, 56, 56), (671, 13, 15)),
    _family("depthwise 7x7", partial(depthwise, 7, 1), (96, 56, 56), (385, 14, 13)),
    _family("transposed 4x4/2", partial(transposed, 4, 2), (128, 64, 32, 32), (67, 3, 61, 59)),
    _family("transposed 2x2/2", partial(transposed, 2, 2), (128, 64, 64, 64), (131, 61, 27, 29)),
    _family("inverted residual", partial(inverted_residual, 3), (32, 28, 28), (27, 53, 55)),
    _family("deep matmul", partial(matmul, weight=False), (32, 65536, 32), (13, 100003, 7)),
    _family("softmax of one row", softmax, (1, 1 << 20), (1, 151937)),
    _family("add, norm of one row", norm, (1, 1 << 20), (1, 300007)),
    _family("sum of one row", partial(total, 1), (1, 1 << 22), (1, 1000003)),
    _family("sums down columns", partial(total, 0), (4096, 1024), (30011, 37)),
    _family("instance norm", instance_norm, (1, 64, 128, 128), (3, 67, 29, 31)),
    _family("top 50", partial(top_k, 50), (8, 32000), (1, 151937)),
    _family("top 2", partial(top_k, 2), (65536, 8), (9001, 61)),
    _family("sort", partial(top_k, 0), (32, 4096), (1, 100003)),
    _family("running sums along rows", partial(running_sum, 1), (16, 65536), (1, 1000003)),
    _family("running sums down columns", partial(running_sum, 0), (2048, 768), (3001, 301)),
    _family("scatter into a cache", partial(scatter_rows, "none"), (1, 2048, 1024), (7, 9001, 131)),
    _family(
        "scatter that adds rows", partial(scatter_rows, "add"), (4096, 16384, 128), (3001, 9001, 77)
    ),
    _family("scatter of elements", scatter_elements, (16, 32000), (1001, 301)),
)
"""These are single layers, each from and to NCHW, where no neighbour hides a change of layout."""
