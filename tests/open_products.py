"""These functions build GEMMs, attentions and convolutions whose sizes may be symbols."""

import numpy as np

from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, i8, i32


def fill(g, value, shape, dtype):
    return g.broadcast(g.literal(np.array([value]), dtype), shape)


def linear(g, rows, k, n, dtype=f16):
    """Return a layer with a bias and a residual. `rows` has the lengths of its outer axes."""
    weights = g.broadcast(g.argument((k, n), dtype), (*rows[:-1], k, n))
    y = g.op("dot", g.argument((*rows, k), dtype), weights)
    y = g.op("add", y, g.broadcast(g.argument((n,), dtype), (*rows, n)))
    return g.op("add", y, g.argument((*rows, n), dtype))


def batched_gemm(g, batch, m, k, n, dtype=f16):
    return g.op("dot", g.argument((batch, m, k), dtype), g.argument((batch, k, n), dtype))


def convolve(g, shape, filters, window=3, stride=1, pad=1, group=1, nchw=False, transposed=False):
    """Return a convolution of an image, whose `shape` is (batch, height, width, channels)."""
    batch, height, width, channels = shape
    if nchw:
        x = g.argument((batch, channels, height, width), f16)
    else:
        x = g.transpose(g.argument(shape, f16), 0, 3, 1, 2)
    outer, inner = (channels, filters) if transposed else (filters, channels // group)
    weights = g.transpose(g.argument((outer, window, window, inner), f16), 0, 3, 1, 2)
    settings = {"dilation": [1, 1], "group": group, "padding": [pad] * 4, "stride": [stride] * 2}
    y = g.op("backwards_data_convolution" if transposed else "convolution", x, weights, **settings)
    return g.transpose(g.op("relu", y), 0, 2, 3, 1)


def exceeds(g, x, y):
    return g.op("convert", g.op("greater", x, y), dtype=i8)


def like(g, value, x):
    return fill(g, value, shaped(x).shape, shaped(x).dtype)


# Each mask takes the positions of the queries and of the keys, and is true where a key is hidden.


def causal(g, query, key):
    return exceeds(g, key, query)


def float_causal(g, query, key):
    return causal(g, *(g.op("convert", x, dtype=f32) for x in (query, key)))


def window(g, query, key):
    return g.op("bitwise_or", causal(g, query, key), far_before(g, query, key))


def far_before(g, query, key):
    return exceeds(g, g.op("sub", query, key), like(g, 70, key))


def two_sided_window(g, query, key):
    return exceeds(g, g.op("abs", g.op("sub", query, key)), like(g, 50, key))


def chunks(g, query, key):
    own, other = (g.op("div", x, like(g, 48, x)) for x in (query, key))
    return g.op("bitwise_or", exceeds(g, own, other), exceeds(g, other, own))


def prefix(g, query, key):
    return g.op("bitwise_and", causal(g, query, key), exceeds(g, key, like(g, 90, key)))


def padded_causal(g, query, key):
    batch, _, _, keys = shape = shaped(key).shape
    is_padding = g.broadcast(g.argument((batch, 1, 1, keys), f16), shape)
    is_padding = exceeds(g, is_padding, like(g, 0.3, is_padding))
    return g.op("bitwise_or", causal(g, query, key), is_padding)


MASKS = causal, float_causal, window, two_sided_window, chunks, prefix, padded_causal


def attend(
    g, batch, queries, keys, mask=None, hidden=-np.inf, bias_rows=0, group=1, dim=32, softmax=True
):
    """Return an attention whose queries are the last of its keys. `group` heads share their keys."""
    q = g.transpose(g.argument((batch, queries, group, dim), f16), 0, 2, 1, 3)
    k, v = (
        g.broadcast(g.argument((batch, 1, keys, dim), f16), (batch, group, keys, dim)) for _ in "kv"
    )
    scores = g.op("dot", q, g.transpose(k, 0, 1, 3, 2))
    scores, shape = g.op("mul", scores, like(g, 0.25, scores)), shaped(scores).shape
    if bias_rows != 0:
        bias = g.argument((batch, 1, bias_rows, keys), f16)
        scores = g.op("add", scores, g.broadcast(bias, shape))
    if mask:
        query, key = (g.op("iota", shape=shape, dtype=i32, axis=axis) for axis in (2, 3))
        if keys != queries:
            past = g.op("dim", shape=(1,), size=keys - queries, dtype=i32)
            query = g.op("add", query, g.broadcast(past, shape))
        scores = g.op("where", mask(g, query, key), like(g, hidden, scores), scores)
    weights = g.op("softmax", scores, axis=3) if softmax else scores
    return g.transpose(g.op("dot", weights, v), 0, 2, 1, 3)
