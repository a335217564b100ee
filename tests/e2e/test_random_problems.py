"""Attentions, dots and convolutions of random sizes, layouts and options match the reference."""

import math
import random

import numpy as np
import pytest
from programs import Graph, check

from mixr.dialects.migraphx import shaped
from mixr.dtypes import f32, i8, i32


def length(pick, most):
    """Often on a tile's edge, or just beside it."""
    edge = pick.choice([8, 16, 64, 128]) * pick.randint(1, max(1, most // 100))
    return pick.choice([1, edge, edge, edge + pick.choice([-1, 1, 8]), pick.randint(1, most)])


def in_any_layout(g, pick, shape, dtype):
    order = list(range(len(shape)))
    if pick.random() < 0.4:
        pick.shuffle(order)
    stored = g.argument([shape[axis] for axis in order], dtype)
    return g.transpose(stored, *map(order.index, range(len(shape))))


def attention(pick, scale=1):
    g, dtype = Graph(), pick.choice(["f16", "f16", "bf16", "f32"])
    batch, shared, group = pick.randint(1, 2) * scale, pick.randint(1, 2), pick.choice([1, 1, 3])
    rows, keys, depth = (
        length(pick, 300 * scale),
        length(pick, pick.choice([400, 2500]) * scale),
        length(pick, 280),
    )
    width, heads = pick.choice([depth, depth, length(pick, 300)]), shared * group

    def repeated(size):
        x = g.reshape(
            in_any_layout(g, pick, (batch, shared, keys, size), dtype), batch, shared, 1, keys, size
        )
        return g.reshape(
            g.broadcast(x, (batch, shared, group, keys, size)), batch, heads, keys, size
        )

    scores = g.dot(
        in_any_layout(g, pick, (batch, heads, rows, depth), dtype), g.swap(repeated(depth))
    )
    scores, shape = g.mul(scores, g.full(depth**-0.5, scores)), shaped(scores).shape
    for _ in range(pick.choice([0, 1, 1, 2, 3])):
        if pick.random() < 0.5:
            bias = in_any_layout(g, pick, [pick.choice([1, n, n]) for n in shape], dtype)
            scores = g.add(scores, g.broadcast(bias, shape))
            continue
        limit = np.arange(rows)[:, None] * pick.choice([1, 1, 2, 0, -1]) + pick.randint(-40, keys)
        sides = [g.broadcast(g.literal(x, i32), shape) for x in (np.arange(keys), limit)]
        hidden = g.op(pick.choice(["greater", "greater", "less", "greater_or_equal"]), *sides)
        scores = g.where(
            g.convert(hidden, i8), g.full(pick.choice([-math.inf, -math.inf, -3]), scores), scores
        )
    if pick.random() < 0.7:
        out = g.dot(g.softmax(scores, axis=3), repeated(width))
        return g.text(pick.choice([out, g.relu(out), g.transpose(out, 0, 2, 1, 3)]))
    top = g.reduce_max(scores, axes=[3])
    weights = g.exp(g.sub(scores, top))
    total = g.reduce_sum(weights, axes=[3])
    return g.text(g.dot(g.div(weights, total), repeated(width)), g.add(g.log(total), top))


def finished(g, pick, y):
    shape, dtype = shaped(y).shape, shaped(y).dtype
    if pick.random() < 0.5:
        y = g.relu(g.add(y, in_any_layout(g, pick, [pick.choice([1, n]) for n in shape], dtype)))
    if pick.random() < 0.15:
        return g.text(y, g.reduce_max(y, axes=[pick.randrange(len(shape))]))
    orders = [range(len(shape)), [0, *range(2, len(shape)), 1]]
    return g.text(g.transpose(pick.choice([y, y, g.convert(y, f32)]), *pick.choice(orders)))


def dot(pick, scale=1):
    g, dtype = Graph(), pick.choice(["f16", "f16", "bf16", "f32", "i8", "f8E4M3FN"])
    batch, (m, n), k = (
        pick.choice([1, 1, 3]),
        (length(pick, 500 * scale) for _ in "mn"),
        length(pick, pick.choice([200, 5000])),
    )
    a, b = (
        in_any_layout(g, pick, (batch, m, k), dtype),
        in_any_layout(g, pick, (pick.choice([1, batch]), k, n), dtype),
    )
    return finished(g, pick, g.quant_dot(a, b, dtype=i32) if "8" in dtype else g.dot(a, b))


def convolution(pick, scale=1):
    g, dtype, rank = (
        Graph(),
        pick.choice(["f16", "f16", "bf16", "f32", "i8"]),
        pick.choice([1, 2, 2, 2, 3]),
    )
    groups, (inputs, outputs) = (
        pick.choice([1, 1, 1, 2]),
        pick.choices([1, 3, 8, 24, 32, 64, 72, 128], k=2),
    )
    taps, image = (
        pick.choices([1, 2, 3, 3, 5], k=rank),
        [pick.randint(9, 60 // rank) * scale for _ in range(rank)],
    )
    window = {
        "stride": pick.choices([1, 1, 2, 3], k=rank),
        "dilation": pick.choices([1, 1, 2], k=rank),
    }
    window |= {"padding": pick.choices([0, 1, 1, 3], k=2 * rank), "group": groups}

    def operand(first, channels, sides):
        if pick.random() < 0.25:
            return g.argument((first, channels, *sides), dtype)
        return g.transpose(
            g.argument((first, *sides, channels), dtype), 0, rank + 1, *range(1, rank + 1)
        )

    x, w = (
        operand(pick.randint(1, 3), groups * inputs, image),
        operand(groups * outputs, inputs, taps),
    )
    y = (
        g.quant_convolution(x, w, dtype=i32, **window)
        if dtype == "i8"
        else g.convolution(x, w, **window)
    )
    return finished(g, pick, y)


@pytest.mark.quick(2)
@pytest.mark.seeds(12, 150)
@pytest.mark.parametrize("problem", [attention, dot, convolution])
@pytest.mark.sampled
def test_random_problem(problem, seed, device):
    check(problem(random.Random(seed)), device, seed=seed)
