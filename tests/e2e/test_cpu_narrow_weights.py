"""Weights of 4 and 8 bits on a CPU: their results, and the bytes of their packed copies."""

import math
import random
import re

import numpy as np
import pytest
from cpu_checks import checked_accesses
from programs import Device, Graph, check, knobs
from test_cpu_schedules import image_operand, product, with_weights
from test_random_problems import finished, in_any_layout, length
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr import targets
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, i32
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.packings import list_packings
from mixr.runtime.program import plan_of
from mixr.tuning.tunable_kernels import KernelSequence


def dequantized(g, levels, block, dtype, has_zero):
    """Give each block along the last axis a scale, and perhaps a zero point."""
    *outer, depth = shape = shaped(levels).shape

    def spread(dtype):
        table = g.argument((*outer, depth // block, 1), dtype)
        return g.reshape(g.broadcast(table, (*outer, depth // block, block)), *shape)

    zero = [spread(shaped(levels).dtype)] if has_zero else []
    return g.dequantizelinear(levels, spread(dtype), *zero)


def narrow_product(pick):
    g, dtype, byte = Graph(), pick.choice(["f32", "f32", "f16", "bf16"]), pick.choice(["i8", "ui8"])
    batch, m, n = pick.choice([1, 1, 2]), pick.choice([1, 1, 2, 5, 8, 23, 70]), length(pick, 200)
    block = pick.choice([4, 8, 16, 32, 48, 128, 2 * length(pick, 300)])
    k = block * pick.choice([1, 3, 5, 9])
    x = in_any_layout(g, pick, (batch, m, k), dtype)
    if pick.random() < 0.6:
        levels = g.unpack(
            in_any_layout(g, pick, (batch, n, k // 2), byte), axis=2, dtype=DTYPES[byte]
        )
    else:
        levels = in_any_layout(g, pick, (batch, n, k), byte)
    w = dequantized(g, levels, block, dtype, has_zero=pick.random() < 0.5)
    return finished(g, pick, g.dot(x, g.swap(w)))


def narrow_convolution(pick):
    g, groups, inputs, outputs = Graph(), pick.choice([1, 1, 2]), length(pick, 70), length(pick, 70)
    side, taps = pick.choice([3, 4, 11]), pick.choice([1, 2, 3])
    x = image_operand(g, pick, (1, groups * inputs, side, side), "f32")
    depth = inputs * taps * taps
    levels = g.argument((groups * outputs, depth), pick.choice(["i8", "ui8"]))
    w = dequantized(g, levels, depth, "f32", has_zero=pick.random() < 0.5)
    w = g.reshape(w, groups * outputs, inputs, taps, taps)
    window = {"stride": pick.choices([1, 2], k=2), "padding": pick.choices([0, 1], k=4)}
    return finished(g, pick, g.convolution(x, w, group=groups, dilation=[1, 1], **window))


def parse_with_weights(text, seed=0):
    module = mlir.parse(text)
    (function,) = functions.entry_points(module)
    inputs = draw_arguments(function, seed)
    with_weights(function)
    return module, function, inputs


@pytest.mark.few(3)
@pytest.mark.quick(2)
@pytest.mark.seeds(10, 100)
@pytest.mark.parametrize("problem", [narrow_product, narrow_convolution])
def test_a_random_schedule_of_random_narrow_weights(problem, seed):
    pick = random.Random(f"{problem.__name__} {seed}")
    cpu = list(targets.CPUS.values())[seed % len(targets.CPUS)]
    module, function, inputs = parse_with_weights(problem(pick), seed)
    kernels = KernelSequence(function, cpu).kernels
    if len(kernels) == 1 and pick.random() < 0.5:
        space = kernels[0].candidates
        config = space[math.floor(len(space) * pick.random() ** 2)]
        function.attributes["perf_config"] = StringAttr(str(config))
    with checked_accesses():
        check(mlir.text_of(module), Device(cpu.name, simulate=True), inputs=inputs)


def count_packed_bytes(text):
    module, *_ = parse_with_weights(text)
    plan = plan_of(mixr.compile(mlir.text_of(module), "avx2"))
    return sum(packing.bytes for packing in list_packings(plan))


@pytest.mark.few(3)
@pytest.mark.quick(2)
@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("kind", ["int4", "int8", "integer"])
def test_packed_weights_are_no_wider_than_their_source(kind, rows):
    g, n, k = Graph(), 1024, 512
    if kind == "integer":
        y = g.quant_dot(g.argument((rows, k), "i8"), g.argument((k, n), "i8"), dtype=i32)
    else:
        x, levels = g.argument((rows, k), "f32"), g.argument((n, k // (1 + (kind == "int4"))), "i8")
        levels = g.unpack(levels, axis=1, dtype=DTYPES["i8"]) if kind == "int4" else levels
        y = g.dot(x, g.swap(dequantized(g, levels, 32, "f32", has_zero=True)))
    per_weight = {"int4": 0.5 + 5 / 32, "int8": 1 + 5 / 32, "integer": 1}[kind]
    assert 1 <= count_packed_bytes(g.text(y)) / (n * k * per_weight) < 1.1


@pytest.mark.quick(1)
@pytest.mark.parametrize("rows", [1, 20])
def test_a_level_at_its_zero_point_is_exactly_zero(rows):
    """A sum over bare levels, less the zero point's share, would lose the small term."""
    g, n, k = Graph(), 40, 64
    x = g.argument((rows, k), "f32")
    module, *_ = parse_with_weights(
        g.text(g.dot(x, g.swap(dequantized(g, g.argument((n, k), "ui8"), k, "f32", has_zero=True))))
    )
    x, levels = np.full((rows, k), 1e20, "f4"), np.full((n, k), 201, "u1")
    x[:, 5], levels[:, 5] = 1, 204
    zeros, scales = np.full((n, 1, 1), 201, "u1"), np.full((n, 1, 1), 0.5, "f4")
    (y,) = mixr.compile(mlir.text_of(module), "cpu")(x, levels, zeros, scales)
    assert (y == 1.5).all()


def draw_activations(kind, shape, random):
    """Draw bytes with no outliers, with a few, or with so many that they are multiplied as i16."""
    if kind == "uniform":
        return random.integers(-128, 128, shape, np.int8)
    center = {"low": -115, "middle": 3, "high": 90}[kind]
    x = np.clip(random.normal(center, 12, shape), -128, 127).astype(np.int8).reshape(-1)
    for pair in [(127, 127), (-128, -128), (127, 2), (-128, -1), (-128, 127), (64, 65), (-64, -65)]:
        at = random.integers(0, x.size // 2, 1 + x.size // 4000) * 2
        x[at], x[at + 1] = pair
    return x.reshape(shape)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "sizes, kind, target",
    [
        ((1, 1030, 70), "high", "avx2"),
        ((23, 1100, 67), "low", "avx2"),
        ((11, 130, 67), "uniform", "avx2"),
        ((9, 70, 24, 2), "middle", "avx512"),
        ((7, 132, 20), "uniform", "avx512vnni"),
    ],
)
def test_products_of_bytes_never_saturate(sizes, kind, target):
    g, random, (m, k, n, *window) = Graph(), np.random.default_rng(sizes), sizes
    if window:
        shapes = (1, m, m, k), (n, k, *window * 2)
        x, w = (g.argument(shape, "i8") for shape in shapes)
        settings = {"stride": [1, 1], "dilation": [1, 1], "padding": [1] * 4, "group": 1}
        y = g.quant_convolution(g.transpose(x, 0, 3, 1, 2), w, dtype=i32, **settings)
        y = g.transpose(y, 0, 2, 3, 1)
    else:
        shapes = (m, k), (k, n)
        y = g.quant_dot(*(g.argument(shape, "i8") for shape in shapes), dtype=i32)
    weights = random.choice(np.array([127, 127, 126, -128, 0, -77], np.int8), shapes[1])
    inputs = [draw_activations(kind, shapes[0], random), weights]
    text = mlir.text_of(parse_with_weights(g.text(y))[0])
    with checked_accesses():
        check(text, Device(target, simulate=True), inputs=inputs)


@pytest.mark.few(1)
@pytest.mark.parametrize("target, register", [("avx2", "ymm"), ("avx512", "zmm")])
def test_constant_bytes_are_multiplied_as_bytes_without_vnni(target, register):
    module, *_ = parse_with_weights(product("i8"))
    listing = mixr.compile(mlir.text_of(module), target).kernels[0].assembly
    assert len(re.findall(rf"vpmaddubsw.*%{register}", listing)) > 12


@pytest.mark.few(1)
@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("is_extreme", [False, True])
@pytest.mark.parametrize(
    "shape, outputs", [((2, 33, 9, 14), 41), ((1, 16, 21, 4), 16), ((1, 3640, 4, 4), 17)]
)
def test_winograd_on_bytes_is_exact(shape, outputs, is_extreme, target):
    g, window = Graph(), {"stride": [1, 1], "dilation": [1, 1], "padding": [1, 0, 2, 1], "group": 1}
    x, w = g.argument(shape, "i8"), g.argument((outputs, shape[1], 3, 3), "i8")
    module, function, inputs = parse_with_weights(
        g.text(g.quant_convolution(x, w, dtype=i32, **window))
    )
    function.attributes["perf_config"] = StringAttr(f"v1:{target}:contract:winograd=2")
    random = np.random.default_rng(0)
    inputs = [random.integers(-128, -127 if is_extreme else 128, x.shape, np.int8) for x in inputs]
    with checked_accesses():
        program = check(mlir.text_of(module), Device(target, simulate=True), inputs=inputs)
    assert knobs(program)["winograd"] == 2


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "dtype, zero", [("i8", -128), ("i8", 5), ("ui8", 0), ("ui8", 131), ("ui8", 255)]
)
def test_a_quantizer_rounds_ties_to_even_and_saturates(dtype, zero):
    g, low = Graph(), DTYPES[dtype].limits[0]
    values = np.r_[np.arange(-300, 300, 0.25), np.inf, -np.inf, 1e30, -3e7, np.nan].astype("f4")
    x = g.argument(values.shape, "f32")
    scale, bias = g.full(1, x), g.broadcast(g.literal(zero, DTYPES[dtype]), values.shape)
    levels = g.quantizelinear(x, scale, bias, dtype=DTYPES[dtype])
    text = g.text(levels, g.dequantizelinear(levels, scale, bias))
    expected = np.nan_to_num(np.clip(np.rint(values) + zero, low, low + 255))
    quantized, restored = mixr.compile(text, "cpu")(values)
    assert (quantized == expected).all() and (restored == expected - zero).all()


@pytest.mark.few(2)
@pytest.mark.quick(1)
@pytest.mark.parametrize("target, tile", [("avx2", 4), ("avx512", 2)])
@pytest.mark.parametrize("shape, outputs", [((2, 33, 9, 14), 41), ((1, 64, 12, 12), 64)])
def test_winograd_keeps_quantized_weights_narrow(shape, outputs, target, tile):
    g, window = Graph(), {"stride": [1, 1], "dilation": [1, 1], "padding": [1, 0, 2, 1], "group": 1}
    x, depth = g.argument(shape, "f32"), shape[1] * 9
    w = dequantized(g, g.argument((outputs, depth), "i8"), depth, "f32", has_zero=True)
    y = g.convolution(x, g.reshape(w, outputs, shape[1], 3, 3), **window)
    module, function, inputs = parse_with_weights(g.text(y))
    function.attributes["perf_config"] = StringAttr(f"v1:{target}:contract:winograd={tile}")
    with checked_accesses():
        program = check(mlir.text_of(module), Device(target, simulate=True), inputs=inputs)
    assert knobs(program)["winograd"] == tile
    assert sum(x.bytes for x in list_packings(plan_of(program))) < 4 * outputs * depth
