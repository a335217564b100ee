"""The CPU's GEMMs, convolutions and attention take their sizes at run time."""

import math
import random
from itertools import islice

import numpy as np
import pytest
from cpu_checks import checked_accesses, expect_sizes
from open_sizes import PAST, B, H, S, T, W, check_sizes, write_graph

from mixr import targets
from mixr.algebra.hints import SizeRange
from mixr.compiler.lowering import compile_function
from mixr.dialects import functions, signature
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, f64, i8, i32
from mixr.frontend import mlir
from mixr.runtime.symbolic import bind_sizes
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


def pooled(g, pick):
    """A store takes the maximum of each four rows."""
    k, n = pick.choice([24, 300]), pick.choice([32, 64, 75])
    x = g.argument((B, 4 * S, k), f32)
    y = g.op("dot", x, g.broadcast(g.argument((k, n), f32), (B, k, n)))
    return g.op("reduce_max", g.reshape(y, B, S, 4, n), axes=[2])


WITH_WEIGHTS = linear, pooled, convolution, three_by_three, depthwise, transposed
LARGEST = {"B": 3, "S": 400, "T": 290, "H": 35, "W": 70, "past": 420}


def compile_graph(build, target, ranges=None, has_weights=True, **attributes):
    module = mlir.parse(write_graph(build, ranges, **attributes))
    (function,) = functions.entry_points(module)
    if has_weights:
        signature.describe(function, ["x"], signature.output_names(function), [])
    return compile_function(function, targets.get_target(target), simulate=True)


@pytest.fixture
def one_variant(monkeypatch):
    monkeypatch.setattr(variants, "STEP", 1)


@pytest.mark.quick(3)
@pytest.mark.seeds(2, 100)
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
    target = pick.choice([*targets.CPUS] if seed > 1 else ["avx2", "neon"])
    with checked_accesses():
        program = compile_graph(lambda g: problem(g, pick), target, ranges, has_weights)
        for values in least, *drawn:
            expect_sizes(values)
            check_sizes(program, values)


def get_plan(program, **values):
    return bind_sizes(program, values)._executable.plan


def project(g, k=96, n=256):
    return g.op("dot", g.argument((S, k), f32), g.argument((k, n), f32))


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
def test_the_variants_of_a_gemm_share_one_copy_of_their_weights(target):
    with checked_accesses():
        program = compile_graph(lambda g: project(g, 96, 208), target)
        plan = program._template._compiled.plan
        for rows in 1, 13, 1000:
            expect_sizes({"S": rows})
            check_sizes(program, {"S": rows})
    assert len(plan.launches) > 1 and len(plan.init_launches) == 1


def test_few_rows_still_give_each_thread_a_task(one_variant):
    program = compile_graph(lambda g: project(g, n=16), "avx2", {"S": SizeRange(1, 8192)})
    (launch,) = get_plan(program, S=50).launches
    assert launch.blocks >= targets.CPUS["avx2"].threads


def test_winograd_keeps_an_infinity_to_the_results_that_it_touches():
    def build(g):
        x, w = g.argument((B, 16, H, W), f32), g.argument((16, 16, 3, 3), f32)
        return g.op("convolution", x, w, stride=[1, 1], dilation=[1, 1], padding=[1] * 4, group=1)

    program = compile_graph(build, "cpu", perf_config="v1:cpu:contract:winograd=4")
    x, w = np.ones((2, 16, 7, 10), "f4"), np.ones((16, 16, 3, 3), "f4")
    (expected,) = program(x, w)
    x[1, 3, 6, 4], expected[1, :, 5:, 3:6] = np.inf, np.inf
    np.testing.assert_allclose(program(x, w)[0], expected, rtol=1e-5)


def test_a_causal_mask_still_skips_blocks(one_variant):
    def build(g):
        q, k, v = (g.argument((S, 8), f32) for _ in "qkv")
        i, j = (g.op("iota", shape=(S, S), dtype=i32, axis=axis) for axis in (0, 1))
        is_hidden = g.op("convert", g.op("greater", j, i), dtype=i8)
        fill = g.broadcast(g.literal(np.array([-np.inf]), f32), (S, S))
        scores = g.op("where", is_hidden, fill, g.op("dot", q, g.transpose(k, 1, 0)))
        return g.op("dot", g.op("softmax", scores, axis=1), v)

    q, v = np.zeros((700, 8), "f4"), np.ones((700, 8), "f4")
    v[600:] = np.nan  # A block that is read spoils its rows, even with weights of 0.
    (result,) = compile_graph(build, "cpu", has_weights=False)(q, q, v)
    np.testing.assert_allclose(result[:300], 1, rtol=1e-5)
