"""The CPU's GEMMs, convolutions and attention take their sizes at run time."""

import math
import random
from itertools import islice

import numpy as np
import pytest
from cpu_checks import checked_accesses, expect_sizes
from open_sizes import PAST, B, H, S, T, W, check_sizes, write_graph

import mixr
from mixr import targets
from mixr.algebra.hints import SizeRange
from mixr.dialects import functions, signature
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, f64, i8, i32
from mixr.frontend import mlir
from mixr.schedules import cpu
from mixr.transforms.lower import variants


def in_any_layout(g, pick, shape, dtype):
    order = pick.choice([[*range(len(shape))], [0, *range(2, len(shape)), 1]])
    stored = g.argument([shape[axis] for axis in order], dtype)
    return g.transpose(stored, *map(order.index, range(len(shape))))


def finish(g, pick, y):
    shape, dtype = shaped(y).shape, shaped(y).dtype
    if pick.random() < 0.5:
        bias = g.argument([n if isinstance(n, int) else 1 for n in shape], dtype)
        y = g.op("relu", g.op("add", y, g.broadcast(bias, shape)))
    return g.transpose(y, *pick.choice([range(len(shape)), [0, *range(2, len(shape)), 1]]))


def multiply(g, a, b):
    return g.op("quant_dot", a, b, dtype=i32) if shaped(a).dtype is i8 else g.op("dot", a, b)


def linear(g, pick):
    dtype = pick.choice([f32, f32, f16, f64, i8])
    k, n = pick.choice([7, 64, 300]), pick.choice([5, 40, 64, 190, 272])
    x = in_any_layout(g, pick, (B, S, k), dtype)
    return finish(g, pick, multiply(g, x, g.broadcast(g.argument((k, n), dtype), (B, k, n))))


def gemm(g, pick):
    dtype, m = pick.choice([f32, f32, f16, i8]), pick.choice([S, S, 1, 20])
    k, n = pick.choice([(T, H), (T, H), (T, 48), (24, T)])
    a, b = (in_any_layout(g, pick, (B, *sides), dtype) for sides in [(m, k), (k, n)])
    return finish(g, pick, multiply(g, a, b))


def convolve(g, pick, channels, filters, kind="convolution", dtype=f32, **window):
    rank = len(filters) - 2
    batch, *sides = pick.choice([(B, H, W), (B, H, W), (1, H, W), (B, 9, 13), (2, H, 16)])
    x = in_any_layout(g, pick, (batch, channels, *sides[:rank]), dtype)
    reach = [(n - 1) * d for n, d in zip(filters[2:], window.setdefault("dilation", [1] * rank))]
    padding = [n // 2 for n in reach] + [n - n // 2 for n in reach]
    window = {"stride": [1] * rank, "group": 1, "padding": padding, **window}
    if dtype is i8:
        kind, window["dtype"] = "quant_convolution", i32
    return finish(g, pick, g.op(kind, x, g.argument(filters, dtype), **window))


def convolution(g, pick):
    rank, groups, inputs = (
        pick.choice([1, 2, 2, 2]),
        pick.choice([1, 1, 2]),
        pick.choice([3, 8, 40]),
    )
    filters = groups * pick.choice([3, 20, 64]), inputs, *pick.choices([1, 2, 3, 5], k=rank)
    window = {name: pick.choices([1, 1, 2], k=rank) for name in ("stride", "dilation")}
    dtype = pick.choice([f32, f32, f16, i8])
    return convolve(g, pick, groups * inputs, filters, dtype=dtype, group=groups, **window)


def three_by_three(g, pick):
    inputs = pick.choice([16, 21, 40])
    return convolve(g, pick, inputs, (pick.choice([16, 24, 64, 80]), inputs, 3, 3))


def depthwise(g, pick):
    channels, taps, stride = pick.choice([3, 16, 44]), pick.choice([3, 5]), pick.choice([1, 1, 2])
    filters = channels, 1, taps, taps
    return convolve(g, pick, channels, filters, group=channels, stride=[stride] * 2)


def transposed(g, pick):
    inputs, taps = pick.choice([4, 24]), pick.choice([2, 3, 4])
    filters, window = (inputs, pick.choice([3, 64]), taps, taps), {"stride": [2, 2]}
    window["padding"] = [(taps - 1) // 2] * 4
    return convolve(g, pick, inputs, filters, "backwards_data_convolution", **window)


def attention(g, pick):
    mask, dtype = pick.choice(["none", "padding", "causal", "window"]), pick.choice([f32, f32, f16])
    queries, keys = pick.choice([(S, S), (S, T), (S, PAST + S), (1, PAST + 1), (S, 50)])
    depth, width = pick.choice([(32, 32), (24, 40), (H, 16), (16, H)])
    sides = (queries, depth), (keys, depth), (keys, width)
    q, k, v = (g.transpose(g.argument((B, n, 2, d), dtype), 0, 2, 1, 3) for n, d in sides)
    scores = g.op("dot", q, g.transpose(k, 0, 1, 3, 2))
    shape = shaped(scores).shape

    def fill(value, dtype):
        return g.broadcast(g.literal(np.array([value]), dtype), shape)

    def hide(scores, greater, less):
        is_hidden = g.op("convert", g.op("greater", greater, less), dtype=i8)
        return g.op("where", is_hidden, fill(-np.inf, dtype), scores)

    i, j = (g.op("iota", shape=shape, dtype=i32, axis=axis) for axis in (2, 3))
    if mask == "padding":
        scores = g.op("add", scores, g.broadcast(g.argument((B, 1, 1, keys), dtype), shape))
    elif mask != "none":
        scores = hide(scores, j, i)
    if mask == "window" and keys in (S, PAST + S):
        scores = hide(scores, i, g.op("add", j, fill(20, i32)))
    return g.transpose(g.op("dot", g.op("softmax", scores, axis=3), v), 0, 2, 1, 3)


WITH_WEIGHTS = linear, convolution, three_by_three, depthwise, transposed
LARGEST = {"B": 5, "S": 420, "T": 540, "H": 45, "W": 70, "past": 450}


def compile_graph(build, target, ranges=None, has_weights=True, **attributes):
    module = mlir.parse(write_graph(build, ranges, **attributes))
    (function,) = functions.entry_points(module)
    if has_weights:
        signature.describe(function, ["x"], signature.output_names(function), [])
    return mixr.compile(mlir.text_of(module), target, simulate=True)


@pytest.fixture
def one_variant(monkeypatch):
    monkeypatch.setattr(variants, "STEP", 1)


@pytest.mark.quick(1)
@pytest.mark.seeds(3, 100)
@pytest.mark.parametrize("problem", [*WITH_WEIGHTS, gemm, attention])
def test_a_random_schedule_is_right_far_from_its_hints(problem, seed, monkeypatch, one_variant):
    pick, list_candidates = random.Random(f"{problem.__name__} {seed}"), cpu.candidates

    def draw_length(name):
        return round(LARGEST[name] ** pick.random() ** 0.5)

    def list_from_any(spec, target):
        space = list(list_candidates(spec, target))
        return islice(space, math.floor(len(space) * pick.random() ** 3), None)

    monkeypatch.setattr(cpu, "candidates", list_from_any)
    ranges = {
        name: SizeRange(int(name != "past"), pick.choice([1, most, draw_length(name)]), high)
        for name, most in LARGEST.items()
        for high in [pick.choice([None, None, most])]
    }
    least = {name: each.low for name, each in ranges.items()}
    drawn = [{name: draw_length(name) for name in LARGEST} for _ in range(3)]
    has_weights = problem is three_by_three or (problem in WITH_WEIGHTS and pick.random() < 0.7)
    target = pick.choice([*targets.CPUS])
    with checked_accesses():
        program = compile_graph(lambda g: problem(g, pick), target, ranges, has_weights)
        for values in least, *drawn:
            expect_sizes(values)
            check_sizes(program, values)
