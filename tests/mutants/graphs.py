"""The graphs whose kernels are mutated, each with the values that its arguments can take."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from commands import pipe
from nets import Net
from programs import Graph

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES

INTEGER = DTYPES["si32"]
NUMPY_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Case:
    text: str
    ranges: dict = field(default_factory=dict)
    """By an argument's number, its least and greatest value. Other arguments are normal floats."""
    passes: str = ""
    """These passes rewrite the fused kernels before they are mutated."""


def repeat(g, x, like):
    return g.broadcast(x, shaped(like).shape)


def hide(g, hidden, scores, fill=-np.inf):
    return g.where(repeat(g, g.convert(hidden, "si8"), scores), g.full(fill, scores), scores)


def number_positions(g, *shape):
    return g.literal(np.arange(np.prod(shape)).reshape(shape), INTEGER)


def score(g, dtype, rows, keys, depth, heads=2):
    q, k = g.argument((heads, rows, depth), dtype), g.argument((heads, keys, depth), dtype)
    v = g.argument((heads, keys, depth), dtype)
    scores = g.dot(q, g.swap(k))
    return g.mul(scores, g.full(depth**-0.5, scores)), v


def attend(g, scores, v):
    return g.text(g.dot(g.softmax(scores, axis=2), v))


def product_with_relu(dtype):
    g = Graph()
    y = g.dot(g.argument((18, 300), dtype), g.argument((300, 20), dtype))
    return Case(g.text(g.relu(g.add(y, repeat(g, g.argument([20], dtype), y)))))


def deep_product(dtype):
    g = Graph()
    return Case(g.text(g.dot(g.argument((2, 3, 4099), dtype), g.argument((2, 4099, 5), dtype))))


def product_beside_a_mask(dtype):
    g = Graph()
    y = g.dot(g.argument((24, 32), dtype), g.argument((32, 24), dtype))
    masked = hide(g, g.argument((24, 24), "si8"), y, -6e4 if dtype == "f16" else -1e9)
    return Case(g.text(masked), {2: (0, 1)})


def exponential_of_a_product(dtype):
    g = Graph()
    y = g.dot(g.argument((20, 48), dtype), g.argument((48, 20), dtype))
    return Case(g.text(g.exp(g.mul(y, g.full(0.25 if dtype == "f16" else 1.5, y)))))


def quotient_of_a_difference(dtype):
    g = Graph()
    y = g.dot(g.argument((16, 40), dtype), g.argument((40, 24), dtype))
    a, b = (g.argument((16, 24), dtype) for _ in "ab")
    return Case(g.text(g.div(y, g.sub(a, b))))


def gated_layers(dtype):
    g = Graph()
    x = g.argument((12, 32), dtype)
    gate, up = (g.dot(x, g.argument((32, 48), dtype)) for _ in "gu")
    gate = g.mul(gate, g.full(0.2, gate))
    hidden = g.mul(g.mul(gate, g.sigmoid(gate)), up)
    return Case(g.text(g.add(x, g.dot(hidden, g.argument((48, 32), dtype)))))


def attention_with_a_bias(dtype):
    g = Graph()
    scores, v = score(g, dtype, 12, 70, 16)
    return Case(attend(g, g.add(scores, g.argument((2, 12, 70), dtype)), v))


def one_query(dtype):
    g = Graph()
    return Case(attend(g, *score(g, dtype, 1, 1025, 32)))


def unscaled_attention(dtype):
    g = Graph()
    q, k, v = (g.argument((2, n, 64), dtype) for n in (4, 257, 257))
    return Case(attend(g, g.dot(q, g.swap(k)), v))


def causal_window(dtype):
    g = Graph()
    scores, v = score(g, dtype, 40, 40, 16)
    ahead = np.arange(40)[None] - np.arange(40)[:, None]
    hidden = g.literal(((ahead > 0) | (ahead < -17))[None], INTEGER)
    return Case(attend(g, hide(g, hidden, scores), v))


def attention_of_given_lengths(dtype):
    g = Graph()
    scores, v = score(g, dtype, 2, 300, 16)
    lengths = g.broadcast(g.argument((2, 1, 1), "si32"), (2, 1, 300))
    hidden = g.greater(repeat(g, number_positions(g, 1, 1, 300), lengths), lengths)
    return Case(attend(g, hide(g, hidden, scores), v), {3: (0, 299)})


def attention_with_padding(dtype):
    g = Graph()
    scores, v = score(g, dtype, 8, 50, 16)
    kept = g.convert(g.argument((2, 1, 50), "si32"), dtype)
    bias = g.mul(g.sub(g.full(1, kept), kept), g.full(-1e4, kept))
    return Case(attend(g, g.add(scores, repeat(g, bias, scores)), v), {3: (0, 1)})


def softmax_with_a_temperature(dtype):
    g = Graph()
    x, temperature = g.argument((6, 333), dtype), g.argument((6, 1), dtype)
    return Case(g.text(g.softmax(g.div(x, repeat(g, temperature, x)), axis=1)), {1: (0.3, 3.0)})


def log_sum_exp(dtype):
    g = Graph()
    x = g.argument((9, 130), dtype)
    top = g.reduce_max(x, axes=[1])
    total = g.reduce_sum(g.exp(g.sub(x, repeat(g, top, x))), axes=[1])
    return Case(g.text(g.add(top, g.log(total))))


def layer_norm(dtype):
    g = Graph()
    x = g.argument((9, 260), dtype)
    centred = g.sub(x, repeat(g, g.reduce_mean(x, axes=[1]), x))
    variance = g.reduce_mean(g.mul(centred, centred), axes=[1])
    scale = g.rsqrt(g.add(variance, g.full(1e-5, variance)))
    y = g.mul(g.mul(centred, repeat(g, scale, x)), repeat(g, g.argument([260], dtype), x))
    return Case(g.text(y))


def mean_over_a_length(dtype):
    g = Graph()
    x, lengths = g.argument((3, 90, 10), dtype), g.argument((3, 1, 1), "si32")
    hidden = g.greater_or_equal(repeat(g, number_positions(g, 1, 90, 1), x), repeat(g, lengths, x))
    total = g.reduce_sum(hide(g, hidden, x, 0), axes=[1])
    return Case(g.text(g.div(total, repeat(g, g.convert(lengths, dtype), total))), {1: (1, 90)})


def totals(dtype):
    g = Graph()
    x = g.argument((70, 33), dtype)
    return Case(g.text(g.reduce_sum(x, axes=[0, 1]), g.reduce_min(x, axes=[0])))


def long_maximum(dtype):
    g = Graph()
    return Case(g.text(g.reduce_max(g.argument((3, 1001), dtype), axes=[1])))


def split_softmax(dtype):
    g = Graph()
    x = g.argument((2, 1003), dtype)
    return Case(g.text(g.softmax(x, axis=1)), passes="split-reductions{parts=4}")


def split_product(dtype):
    g = Graph()
    y = g.dot(g.argument((3, 1030), dtype), g.argument((1030, 5), dtype))
    return Case(g.text(g.relu(y)), passes="split-reductions{parts=4}")


def padded_convolution(dtype):
    g = Graph()
    x, w = g.argument((1, 6, 9, 11), dtype), g.argument((8, 6, 3, 3), dtype)
    y = g.convolution(x, w, padding=[1] * 4, stride=[1, 2], dilation=[1, 1], group=1)
    return Case(g.text(g.clip(y, g.full(0, y), g.full(6, y))))


def grouped_convolution(dtype):
    g = Graph()
    x, w = g.argument((2, 4, 30), dtype), g.argument((6, 2, 4), dtype)
    return Case(g.text(g.convolution(x, w, padding=[3, 2], stride=[1], dilation=[2], group=2)))


def depthwise_convolution(dtype):
    g = Graph()
    x, w = g.argument((2, 9, 8, 6), dtype), g.argument((6, 1, 3, 5), dtype)
    window = {"padding": [1, 2, 1, 2], "stride": [2, 1], "dilation": [1, 1], "group": 6}
    y = g.convolution(g.transpose(x, 0, 3, 1, 2), w, **window)
    return Case(g.text(g.transpose(y, 0, 2, 3, 1)))


def transposed_convolution(dtype):
    g, settings = Graph(), {"padding": [1] * 4, "stride": [2, 2], "dilation": [1, 1], "group": 1}
    x, w = g.argument((1, 4, 5, 6), dtype), g.argument((4, 3, 3, 3), dtype)
    return Case(g.text(g.backwards_data_convolution(x, w, **settings)))


def cubic_resize(dtype):
    g = Graph()
    x = g.argument((1, 2, 4, 6), dtype)
    return Case(g.text(g.resize(x, mode="cubic", scales=[1.0, 1.0, 1.5, 0.7])))


def nearest_resize(dtype):
    g = Graph()
    x = g.argument((1, 2, 5, 6), dtype)
    return Case(g.text(g.resize(x, mode="nearest", scales=[1.0, 1.0, 1.7, 2.0])))


def views(dtype):
    g = Graph()
    x = g.reshape(g.transpose(g.argument((4, 6, 10), dtype), 2, 0, 1), 15, 16)
    x = g.pad(x, g.literal(0.5, shaped(x).dtype), pads=[1, 0, 2, 3])
    return Case(g.text(g.concat(x, g.argument((18, 5), dtype), axis=1)))


def embedding(dtype):
    g = Graph()
    table, ids = g.argument((200, 12), dtype), g.argument((2, 7), "si32")
    y = g.gather(table, ids, axis=0)
    return Case(g.text(g.add(y, repeat(g, g.argument((7, 12), dtype), y))), {1: (-200, 199)})


def rotation_by_positions(dtype):
    g = Graph()
    x, positions = g.argument((9, 8), dtype), g.argument((9, 1), "si32")
    rates = g.literal([[100.0 ** -(i / 8) for i in range(8)]], DTYPES["f32"])
    angles = g.mul(repeat(g, g.convert(positions, "f32"), x), repeat(g, rates, x))
    return Case(g.text(g.mul(x, g.convert(g.cos(angles), dtype))), {1: (0, 2000)})


def top_one_router(dtype):
    g = Graph()
    logits = g.dot(g.argument((20, 32), dtype), g.argument((32, 8), dtype))
    is_best = g.equal(logits, repeat(g, g.reduce_max(logits, axes=[1]), logits))
    return Case(g.text(g.mul(is_best, g.softmax(logits, axis=1))))


def best_of_a_product(dtype):
    g = Graph()
    logits = g.dot(g.argument((3, 16), dtype), g.argument((16, 700), dtype))
    return Case(g.text(g.topk_indices(logits, axis=1, k=5)))


def least_of_a_long_row(dtype):
    g = Graph()
    return Case(g.text(g.topk(g.argument((2, 3001), dtype), axis=1, k=4, largest=0)))


def sort_of_bytes(dtype):
    g = Graph()
    order = g.topk_indices(g.argument((20, 3), "ui8"), axis=0, k=20)
    return Case(g.text(g.gather(g.argument((20, 4), dtype), order, axis=0)), {0: (0, 255)})


def running_sum(dtype):
    g = Graph()
    x = g.argument((3, 1500), dtype)
    return Case(g.text(g.prefix_scan_sum(x, axis=1, exclusive=1, reverse=1)))


def running_decay(dtype):
    g = Graph()
    return Case(g.text(g.prefix_scan_prod(g.sigmoid(g.argument((30, 5), dtype)), axis=0)))


def scatter(kind, dtype, targets, updates, index_columns=1):
    g = Graph()
    x, indices = g.argument((targets, 4), dtype), g.argument((updates, index_columns), "si32")
    y = g.op(f"scatter_{kind}", x, indices, g.argument((updates, 4), dtype), axis=0)
    return Case(g.text(y), {1: (-targets, targets - 1)})


def cache_update(dtype):
    return scatter("none", dtype, targets=2000, updates=3)


def segment_sums(dtype):
    return scatter("add", dtype, targets=7, updates=600)


def segment_maxima(dtype):
    return scatter("max", dtype, targets=5, updates=300, index_columns=4)


def steps(dtype):
    g = Graph()
    x, y = g.argument((12, 20), dtype), g.argument((12, 20), dtype)
    leaky = g.where(g.convert(g.greater(x, y), "si8"), x, g.mul(y, g.full(0.01, y)))
    return Case(g.text(leaky, g.floor(g.mul(x, g.full(3, x))), g.min(g.abs(y), g.full(2.5, y))))


def quantized_product(dtype):
    g = Graph()
    a, b = g.argument((12, 40), "si8"), g.argument((40, 16), "si8")
    y = g.convert(g.quant_dot(a, b, dtype=INTEGER), "f32")
    y = g.convert(g.mul(y, g.full(1e-4, y)), dtype)
    quantized = g.quantizelinear(y, g.full(0.05, y), dtype=shaped(a).dtype)
    return Case(g.text(quantized), dict.fromkeys((0, 1), (-128, 127)))


def import_net(net, *outputs):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(net.model(*outputs), path := Path(folder) / "model.onnx")
        return pipe(f"mixr-opt {path}")


def index_of_a_maximum(dtype):
    net = Net()
    shapes = {"a": (10, 24), "b": (24, 500)}
    logits = net.MatMul(*(net.input(name, s, NUMPY_TYPES[dtype]) for name, s in shapes.items()))
    return Case(import_net(net, net.ArgMax(logits, axis=1)))


def top_three(dtype):
    net = Net(24)
    x = net.Tanh(net.input("x", (6, 40), NUMPY_TYPES[dtype]))
    return Case(import_net(net, *net.TopK(x, np.array([3]), outputs=2)))


def pools(dtype):
    net, window = Net(22), {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
    x = net.input("x", (1, 3, 9, 10), NUMPY_TYPES[dtype])
    return Case(import_net(net, net.MaxPool(x, **window), net.AveragePool(x, **window)))


def activations(dtype):
    net = Net(22)
    x = net.input("x", (10, 30), NUMPY_TYPES[dtype])
    return Case(import_net(net, net.Gelu(x), net.HardSwish(x), net.Softplus(x)))


GRAPHS = (
    product_with_relu,
    deep_product,
    product_beside_a_mask,
    exponential_of_a_product,
    quotient_of_a_difference,
    gated_layers,
    attention_with_a_bias,
    one_query,
    unscaled_attention,
    causal_window,
    attention_of_given_lengths,
    attention_with_padding,
    softmax_with_a_temperature,
    log_sum_exp,
    layer_norm,
    mean_over_a_length,
    totals,
    long_maximum,
    split_softmax,
    split_product,
    padded_convolution,
    grouped_convolution,
    depthwise_convolution,
    transposed_convolution,
    cubic_resize,
    nearest_resize,
    views,
    embedding,
    rotation_by_positions,
    top_one_router,
    best_of_a_product,
    least_of_a_long_row,
    sort_of_bytes,
    running_sum,
    running_decay,
    cache_update,
    segment_sums,
    segment_maxima,
    steps,
    quantized_product,
    index_of_a_maximum,
    top_three,
    pools,
    activations,
)
