"""Each instruction set's schedules, on random problems, with and without constant weights."""

import math
import random
import re

import numpy as np
import pytest
import test_random_problems as problems
from commands import pipe, run
from cpu_checks import checked_accesses
from nets import Net, assert_near, check_model, normal_inputs, peer
from onnx import numpy_helper
from programs import Device, Graph, check, knobs
from test_random_problems import finished, in_any_layout, length
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr import targets
from mixr.backends import machine_code
from mixr.dialects import functions, signature
from mixr.dtypes import f32, i32
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.cpu import pool
from mixr.tuning.tunable_kernels import KernelSequence


def image_operand(g, pick, shape, dtype):
    if pick.random() < 0.5:
        return g.argument(shape, dtype)
    stored = g.argument((shape[0], *shape[2:], shape[1]), dtype)
    return g.transpose(stored, 0, len(shape) - 1, *range(1, len(shape) - 1))


def three_by_three(pick):
    g, dtype, groups = Graph(), pick.choice(["f32", "f32", "f16"]), pick.choice([1, 1, 2])
    inputs, outputs = (pick.randint(16, 90) for _ in "io")
    shape = pick.randint(1, 3), groups * inputs, pick.randint(3, 30), pick.randint(3, 45)
    x, w = image_operand(g, pick, shape, dtype), g.argument((groups * outputs, inputs, 3, 3), dtype)
    window = {"stride": [1, 1], "dilation": [1, 1], "padding": pick.choices([0, 1, 1, 2], k=4)}
    return finished(g, pick, g.convolution(x, w, group=groups, **window))


def depthwise(pick):
    g, dtype, rank = Graph(), pick.choice(["f32", "f16", "i8"]), pick.choice([1, 2, 2])
    channels, each = pick.choice([3, 4, 16, 40, pick.randint(2, 200)]), pick.choice([1, 1, 1, 2])
    sides = [pick.randint(13, 40) for _ in range(rank)]
    x = image_operand(g, pick, (pick.randint(1, 2), channels, *sides), dtype)
    w = g.argument((channels * each, 1, *pick.choices([2, 3, 3, 5, 7], k=rank)), dtype)
    window = {name: pick.choices([1, 1, 2], k=rank) for name in ("stride", "dilation")}
    window |= {"padding": pick.choices([0, 1, 3], k=2 * rank), "group": channels}
    if dtype == "i8":
        return finished(g, pick, g.quant_convolution(x, w, dtype=i32, **window))
    return finished(g, pick, g.convolution(x, w, **window))


def transposed_convolution(pick):
    g, inputs = Graph(), pick.randint(1, 40)
    x = image_operand(
        g, pick, (pick.randint(1, 2), inputs, *pick.choices(range(4, 20), k=2)), "f32"
    )
    w = g.argument((inputs, pick.randint(1, 40), *pick.choices([2, 3, 4], k=2)), "f32")
    window = {name: pick.choices([1, 1, 2], k=2) for name in ("stride", "dilation")}
    y = g.backwards_data_convolution(x, w, padding=pick.choices([0, 1], k=4), group=1, **window)
    return finished(g, pick, y)


def few_rows(pick):
    g, dtype = Graph(), pick.choice(["f32", "f16", "bf16", "f64", "i8"])
    m, n, k = pick.choice([1, 1, 2, 5, 8]), length(pick, 3000), length(pick, 700)
    a, b = in_any_layout(g, pick, (m, k), dtype), in_any_layout(g, pick, (k, n), dtype)
    return finished(g, pick, g.quant_dot(a, b, dtype=i32) if dtype == "i8" else g.dot(a, b))


def integers(pick):
    g, (m, n, k) = Graph(), (length(pick, 200) for _ in "mnk")
    dtypes = pick.choice([("i8", "i8"), ("ui8", "ui8"), ("i16", "i16"), ("ui8", "i8")])
    a, b = (in_any_layout(g, pick, *each) for each in zip([(m, k), (k, n)], dtypes))
    if dtypes[0] != dtypes[1] or dtypes[0] == "i16":
        return g.text(g.dot(g.convert(a, i32), g.convert(b, i32)))
    return g.text(g.quant_dot(a, b, dtype=i32))


def two_products(pick):
    g, dtype, batch = Graph(), pick.choice(["f32", "f16"]), pick.choice([1, 1, 3])
    m, k, n, o = (length(pick, most) for most in (100, 700, 900, 200))
    x, a = (in_any_layout(g, pick, (batch, *shape), dtype) for shape in [(m, k), (k, n)])
    b = in_any_layout(g, pick, (pick.choice([1, batch]), n, o), dtype)
    return finished(g, pick, g.dot(g.relu(g.dot(x, a)), b))


def rows(pick):
    g, dtype = Graph(), pick.choice(["f32", "f32", "f16", "f64"])
    shape = pick.randint(1, 5), pick.randint(1, 70), length(pick, 300)
    x = g.add(in_any_layout(g, pick, shape, dtype), in_any_layout(g, pick, shape, dtype))
    axis = pick.choice([2, 2, 1])
    centred = g.sub(x, g.reduce_mean(x, axes=[axis]))
    spread = g.reduce_sum(g.mul(centred, centred), axes=[axis])
    norm = g.div(centred, g.sqrt(g.add(spread, g.full(1, spread))))
    return g.text(pick.choice([x, g.softmax(x, axis=axis), norm, g.reduce_min(x, axes=[1, 2])]))


def resize(pick):
    g, rank = Graph(), pick.choice([1, 2, 2, 3])
    shape = 2, pick.randint(1, 9), *(pick.randint(4, 300 // rank**2) for _ in range(rank))
    scales = [1.0, 1.0, *pick.choices([0.3, 0.5, 1.0, 1.7, 2.0, 2.0, 3.0], k=rank)]
    x = image_operand(g, pick, shape, pick.choice(["f32", "f32", "f16"]))
    y = g.resize(x, mode=pick.choice(["nearest", "linear", "cubic"]), scales=scales)
    return finished(g, pick, y)


PROBLEMS = [
    *(problems.attention, problems.dot, problems.convolution),
    *(
        three_by_three,
        depthwise,
        transposed_convolution,
        few_rows,
        integers,
        rows,
        resize,
        two_products,
    ),
]


def with_weights(function):
    """All of its arguments but the first count as constant."""
    signature.describe(function, ["x"], signature.output_names(function), [])


@pytest.mark.few(33)
@pytest.mark.quick(2)
@pytest.mark.seeds(len(targets.CPUS), 100)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_random_schedule_of_a_random_problem(problem, seed):
    pick = random.Random(f"{problem.__name__} {seed}")
    cpu = list(targets.CPUS.values())[seed % len(targets.CPUS)]
    module = mlir.parse(problem(pick))
    (function,) = functions.entry_points(module)
    inputs = draw_arguments(function, seed)
    if problem is three_by_three or pick.random() < 0.5:
        with_weights(function)
    pieces = KernelSequence(function, cpu).kernels
    if len(pieces) == 1 and pick.random() < 0.5:
        space = pieces[0].candidates
        config = space[math.floor(len(space) * pick.random() ** 2)]
        function.attributes["perf_config"] = StringAttr(str(config))
    with checked_accesses():
        check(mlir.text_of(module), Device(cpu.name, simulate=True), inputs=inputs)


CPU = Device("cpu")


def test_the_checks_see_a_stray_access():
    text = pipe("mixr-gen --operation gemm -t f32 -m 9 -n 24 -k 8 --arch cpu | mixr-driver -c")
    assert "memref<192xf32>" in text
    first = r"(simt\.load .*offsets = \[)0(\b.*memref<192xf32>)"
    shifted = re.sub(first, r"\g<1>-1\2", text)
    with pytest.raises(AssertionError, match="outside a buffer"), checked_accesses():
        mixr.compile(shifted, "cpu")(np.ones((1, 9, 8), "f4"), np.ones((1, 8, 25), "f4")[..., 1:])


def product(dtype):
    g = Graph()
    a, b = g.argument((70, 132), dtype), g.argument((132, 96), dtype)
    return g.text(g.dot(a, b) if dtype.startswith("f") else g.quant_dot(a, b, dtype=i32))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        ("avx2", "f32", r"vfmadd\w+\s+%ymm"),
        ("avx2", "f16", "vcvtph2ps"),
        ("avx2", "i8", r"vpmaddwd\s+%ymm"),
        ("avx512", "f32", r"vfmadd\w+\s+%zmm"),
        ("avx512vnni", "i8", r"vpdpbusd\s+%zmm"),
        ("neon", "f32", r"fmla\s+v\d+\.4s"),
        ("neon", "f16", "fcvtl"),
        ("neondot", "i8", r"sdot\s+v\d+\.4s"),
    ],
)
def test_each_instruction_set_uses_its_own_instructions(target, dtype, instruction):
    (kernel,) = mixr.compile(product(dtype), target).kernels
    assert re.search(instruction, kernel.assembly)
    assert ("zmm" in kernel.assembly) == ("512" in target)
    if not targets.find_missing_features(targets.CPUS[target]):
        check(product(dtype), Device(target))


def test_the_unsigned_operand_of_vnni_is_the_one_that_is_broadcast():
    listing = mixr.compile(product("i8"), "avx512vnni").kernels[0].assembly
    written, checked = {}, 0
    for name, operands in re.findall(r"(?m)^\t(v\w+)\t(.*)", listing):
        *sources, result = operands.partition("#")[0].strip().split(", ")
        if name == "vpdpbusd" and sources[1] in written:
            assert written[sources[1]].startswith(("vpbroadcast", "vmov"))
            checked += written[sources[1]] == "vpbroadcastd"
        written[result] = name
    assert checked > listing.count("vpdpbusd") / 2


def test_the_pool_compiles_for_aarch64():
    listing = machine_code.run_llvm(
        "pool", pool.render_source("aarch64"), targets.CPUS["neon"], True
    )
    assert b"isb" in listing


def test_an_absent_instruction_set_is_refused_or_stood_in_for():
    absent = next(name for name, cpu in targets.CPUS.items() if targets.find_missing_features(cpu))
    with pytest.raises(mixr.Error, match="this processor lacks"):
        mixr.compile(product("f32"), absent)(np.ones((70, 132), "f4"), np.ones((132, 96), "f4"))
    outcome = run(f"mixr verify - --target {absent}", product("f32"))
    assert outcome.status == 0 and "stand in for" in outcome.err


def convolution_model(channels, side, **settings):
    net = Net()
    w = net.random.standard_normal((channels, channels, 3, 3), np.float32)
    return net.model(net.Conv(net.input("x", (1, channels, side, side)), w, **settings))


@pytest.mark.quick(1)
@pytest.mark.parametrize("channels, side", [(64, 28), (256, 14), (512, 7)])
def test_winograd_stays_well_inside_the_bound(channels, side):
    """It is pinned to its largest tile, which errs most. Which one wins depends on the host."""
    model, g = convolution_model(channels, side, pads=[1] * 4), Graph()
    x, w = np.abs(normal_inputs(model)["x"]), numpy_helper.to_array(model.graph.initializer[0])
    window = {"stride": [1, 1], "dilation": [1, 1], "padding": [1] * 4, "group": 1}
    y = g.convolution(g.argument(x.shape, f32), g.argument(w.shape, f32), **window)
    module = mlir.parse(g.text(y))
    (function,) = functions.entry_points(module)
    with_weights(function)
    function.attributes["perf_config"] = StringAttr("v1:cpu:contract:winograd=4")
    program = CPU.compile(mlir.text_of(module))
    assert knobs(program)["winograd"] == 4 and len(program.kernels) == 1
    assert_near(program(x, w), peer(model, {"x": x}), 3e-6)


@pytest.mark.parametrize("special", [np.inf, np.nan, 1e37])
def test_winograd_keeps_an_infinity_to_the_results_that_it_touches(special):
    model = convolution_model(32, 24)
    inputs, program = normal_inputs(model), mixr.compile(model, "cpu")
    inputs["x"][0, 3, 9, 14] = special
    inputs["x"][0, 5, 9, 14] = np.inf if special == 1e37 else 0
    (actual,), (expected,) = program(inputs["x"]), peer(model, inputs)
    assert knobs(program)["winograd"] and (~np.isfinite(expected)).sum() == 32 * 9
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_weights_that_are_arguments_are_summed_exactly():
    g, pick = Graph(), np.random.default_rng(0)
    shapes = (1, 32, 20, 20), (32, 32, 3, 3)
    window = {"stride": [1, 1], "dilation": [1, 1], "padding": [1] * 4, "group": 1}
    text = g.text(g.convolution(*(g.argument(shape, f32) for shape in shapes), **window))
    inputs = [pick.integers(-9, 9, shape).astype("f4") for shape in shapes]
    (result,) = check(text, CPU, kernels=1, inputs=inputs)(*inputs)
    assert (result == result.round()).all()


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "taps, stride, pad", [(4, 2, 1), (3, 2, 1), (2, 2, 0), (2, 3, 0), (5, 3, 2)]
)
def test_a_transposed_convolution_skips_its_zeros(taps, stride, pad):
    net = Net()
    x, w = net.input("x", (1, 8, 9, 10)), net.weight(8, 24, taps, taps)
    y = net.ConvTranspose(x, w, net.weight(24), strides=[stride] * 2, pads=[pad] * 4)
    side = [(n - 1) * stride + taps - 2 * pad for n in (9, 10)]
    with checked_accesses():
        program = check_model(net.model(net.Add(y, net.input("z", (1, 24, *side)))), CPU)
    assert knobs(program)["block_k"] == 8 * math.ceil(taps / stride) ** 2


@pytest.mark.quick(1)
@pytest.mark.parametrize("inputs", [8, 130])
def test_a_phase_skips_the_tap_that_it_lacks(inputs):
    net = Net()
    x, w = net.input("x", (1, inputs, 9, 10)), net.weight(inputs, 24, 3, 5)
    y = net.Transpose(net.ConvTranspose(x, w, strides=[2, 2], pads=[1] * 4), perm=[0, 2, 3, 1])
    with checked_accesses():
        assert "planar" not in knobs(check_model(net.model(y), CPU))


@pytest.mark.parametrize("dtype, lowest", [("f4", -110), ("f8", -750)])
def test_a_softmax_keeps_its_error_bound_down_to_subnormals(dtype, lowest):
    g, x = Graph(), np.linspace(lowest, 0, 20001).astype(dtype)
    rows = np.full((len(x), 8), -np.inf, dtype)
    rows[:, 1], rows[:, 6] = 0, x
    text = g.text(g.softmax(g.argument(rows.shape, f"f{8 * x.itemsize}"), axis=1))
    (actual,), weights = mixr.compile(text, "cpu")(rows), np.exp(x.astype(np.longdouble))
    limits = np.finfo(dtype)
    # Far from the maximum, the rounding of log(2) adds to the error.
    bound = (3 + np.abs(x) / 6) * limits.eps * weights + limits.smallest_subnormal
    assert (np.abs(actual[:, 6] - weights / (1 + weights)) <= bound).all()
    assert not actual[:, [0, 2, 7]].any()


@pytest.mark.parametrize("kind", ["max", "min", "softmax"])
def test_a_long_row_keeps_nan_and_the_sign_of_zero(kind):
    g, x = Graph(), np.full((6, 203), 1.0 if kind == "min" else -1.0, "f4")
    x[0, 77], x[1, -1], x[2, 0] = np.nan, np.nan, np.nan
    x[3, [5, 150]], x[4, [5, 150]], x[5, [3, 9]] = (0.0, -0.0), (-0.0, 0.0), (np.inf, -np.inf)
    given = g.argument(x.shape, f32)
    y = g.softmax(given, axis=1) if kind == "softmax" else g.op(f"reduce_{kind}", given, axes=[1])
    (result,) = check(g.text(y), CPU, inputs=[x])(x)
    assert np.isnan(result[:3]).all() and (np.signbit(result[3:5]) == (kind == "min")).all()


@pytest.mark.parametrize("shape, axis", [((2, 3_000_001), 1), ((400_001, 16), 0)])
def test_a_very_long_sum_does_not_drift(shape, axis):
    g, x = Graph(), np.full(shape, 0.1, "f4")
    check(g.text(g.reduce_sum(g.argument(shape, f32), axes=[axis])), CPU, inputs=[x])


def test_a_reduction_of_an_outer_product():
    g = Graph()
    y = g.dot(g.argument((64, 1), f32), g.argument((1, 48), f32))
    check(g.text(y, g.reduce_max(y, axes=[0])), CPU)


def test_a_softmaxs_weights_that_are_stored_too_keep_a_nan():
    g, x = Graph(), np.ones((2, 100), "f4")
    x[0, 50], given = np.nan, g.argument(x.shape, f32)
    weights = g.exp(g.sub(given, g.reduce_max(given, axes=[1])))
    check(g.text(weights, g.div(weights, g.reduce_sum(weights, axes=[1]))), CPU, inputs=[x])


def test_a_sum_over_many_taps_is_made_in_short_parts():
    g, shapes = Graph(), [(1, 3, 20, 20, 40), (16, 3, 5, 5, 5)]
    window = {"stride": [1] * 3, "dilation": [1] * 3, "padding": [2] * 6, "group": 1}
    text = g.text(g.convolution(*(g.argument(shape, f32) for shape in shapes), **window))
    inputs = [np.random.default_rng(0).random(shape, "f4") for shape in shapes]
    assert mixr.verify(text, inputs, target="cpu", rtol=7e-7).passed


def test_the_corners_of_winograd_tiles_are_within_their_bounds():
    """With many channels, they have nearly twice the error of the average pixel."""
    g, window = Graph(), {"stride": [1, 1], "dilation": [1, 1], "padding": [0] * 4, "group": 1}
    shapes, random = [(1, 256, 34, 34), (64, 256, 3, 3)], np.random.default_rng(0)
    module = mlir.parse(g.text(g.convolution(*(g.argument(x, "f32") for x in shapes), **window)))
    (function,) = functions.entry_points(module)
    with_weights(function)
    function.attributes["perf_config"] = StringAttr("v1:cpu:contract:winograd=4")
    inputs = [random.standard_normal(shape, np.float32) + i for i, shape in enumerate(shapes)]
    check(mlir.text_of(module), CPU, inputs=inputs)
