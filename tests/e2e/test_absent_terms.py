"""A tap, key or padding element that does not exist contributes nothing, even beside an infinity.

Data are small whole numbers with a few infinities and NaN among them, so sums are exact. Each
expected value is summed here, over only the terms that exist.
"""

import itertools
import random

import numpy as np
import onnx.parser
import pytest
from cpu_checks import checked_accesses
from programs import Device, Graph
from xdsl.dialects.builtin import StringAttr

from mixr import targets
from mixr.dialects import functions, signature
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f32, i32
from mixr.frontend import mlir
from mixr.tuning.tunable_kernels import KernelSequence

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw(rng, value, specials=0):
    """Numbers from 1 to 3 of either sign, so that a term that exists is never 0 * inf."""
    numbers = np.random.default_rng(rng.randrange(1 << 30))
    x = numbers.choice([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0], shaped(value).shape)
    for _ in range(specials):
        x.flat[rng.randrange(x.size)] = rng.choice([INF, INF, -INF, NAN])
    return x.astype(shaped(value).dtype.numpy)


def multiply(a, b):
    return (a.astype(np.float64)[..., None] * b.astype(np.float64)[..., None, :, :]).sum(-2)


def convolve(op, x, w):
    """Add the product of each pair of a pixel and a tap that meet in the result."""
    y, backwards = np.zeros(op.type.shape), "backwards" in op.name
    (windows, others) = (x, y) if backwards else (y, x)
    w = w.astype(np.float64).reshape(op.groups, -1, *w.shape[1:])
    for tap, window in itertools.product(np.ndindex(w.shape[3:]), np.ndindex(windows.shape[2:])):
        other = [i * a.stride + t * a.dilation - a.low for i, t, a in zip(window, tap, op.windows)]
        if all(0 <= i < n for i, n in zip(other, others.shape[2:])):
            read, written = (window, other) if backwards else (other, window)
            weights = w[(..., *tap)] if backwards else w[(..., *tap)].swapaxes(1, 2)
            pixel = x[(..., *read)].reshape(len(x), op.groups, 1, -1)
            y[(..., *written)] += multiply(pixel, weights).reshape(y.shape[:2])
    return y


def assert_same(actual, expected, tolerance=0.0):
    rounded = expected.astype(actual.dtype).astype(np.float64)
    np.testing.assert_allclose(actual.astype(np.float64), rounded, tolerance, tolerance)


def image(g, shape, dtype, channels_last):
    if not channels_last:
        return g.argument(shape, dtype)
    strides = np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), np.int8), -1, 1).strides
    return g.argument(shape, dtype, strides)


def window(axes, **changed):
    usual = {"padding": [1] * 2 * axes, "stride": [1] * axes, "dilation": [1] * axes, "group": 1}
    return usual | changed


def onnx_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> test {graph}')


def function_of(text):
    module = mlir.parse(text)
    return module, *functions.entry_points(module)


def with_schedule(text, device, choose, constant=False):
    """Pin the schedule that `choose` picks. If `constant`, all but the first argument are weights."""
    module, function = function_of(text)
    if constant:
        signature.describe(function, ["x"], signature.output_names(function), [])
    space = KernelSequence(function, targets.get_target(device.target)).kernels[0].candidates
    function.attributes["perf_config"] = StringAttr(str(choose(space)))
    return mlir.text_of(module)


def having(**knobs):
    return lambda space: next(x for x in space if knobs.items() <= x.knobs.items())


# ---- Convolutions


@pytest.mark.parametrize("constant", [False, True])
def test_the_holes_of_a_transposed_convolution(constant, device):
    x, w = np.float32([[[1, 2]]]), np.float32([[[INF, 1]]])
    model = onnx_model(
        """(float[1, 1, 2] x, float[1, 1, 2] w) => (float[1, 1, 4] y) {
            y = ConvTranspose <strides = [2]> (x, w)
        }"""
    )
    if constant:
        model.graph.input.pop()
        model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    (result,) = device.compile(model)(*[x] if constant else [x, w])
    assert result.tolist() == [[[INF, 1, INF, 2]]]


def random_convolution(rng, g):
    """Return the result of a convolution of the graph's two arguments."""
    axes, backwards = rng.choice([1, 2, 2, 3]), rng.random() < 0.4
    dtype, last = rng.choice(["f16", "f16", "bf16", "f32", "f32", "f64"]), rng.random() < 0.6
    group, inputs, outputs = rng.choice(
        [(1, 16, 24), (1, 3, 16), (1, 40, 9), (2, 8, 16), (12, 1, 1), (3, 1, 2), (1, 5, 1)]
    )
    taps, dilation = rng.choices([2, 3, 3], k=axes), rng.choices([1, 1, 2], k=axes)
    sides = [rng.randint(5, (40, 9, 5)[axes - 1]) for _ in taps]
    stride, padding = (
        rng.choices([1, 2, 3][: 2 + backwards], k=axes),
        rng.choices(range(3), k=2 * axes),
    )
    x = image(g, (rng.randint(1, 2), group * inputs, *sides), dtype, last)
    channels = (group * inputs, outputs) if backwards else (group * outputs, inputs)
    w = image(g, (*channels, *taps), dtype, last)
    settings = window(axes, group=group, stride=stride, dilation=dilation, padding=padding)
    if not backwards:
        return g.convolution(x, w, **settings)
    # A result may be longer than its taps reach, by less than a stride.
    reached = zip(sides, stride, taps, dilation, padding, padding[axes:])
    lengths = [
        (n - 1) * s + (t - 1) * d + 1 - low - high + rng.randrange(s)
        for n, s, t, d, low, high in reached
    ]
    shape = shaped(x).shape[0], group * outputs, *lengths
    return g.backwards_data_convolution(x, w, shape=shape, **settings)


@pytest.mark.seeds(10, 300)
def test_the_reference_of_a_random_convolution(seed):
    rng, g = random.Random(seed), Graph()
    op = random_convolution(rng, g).owner
    x, w = (draw(rng, value, rng.randrange(4)).astype(np.float64) for value in g.block.args)
    assert_same(op.evaluate(x, w), convolve(op, x, w))


@pytest.mark.quick(2)
@pytest.mark.seeds(7, 150)
@pytest.mark.sampled
def test_a_random_schedule_of_a_random_convolution(seed, device):
    rng, g = random.Random(seed), Graph()
    y = random_convolution(rng, g)
    x, w = (draw(rng, *each) for each in zip(g.block.args, (rng.randrange(2), 4)))
    order = list(range(x.ndim)) if rng.random() < 0.5 else [0, *range(2, x.ndim), 1]
    text, expected = g.text(g.transpose(y, *order)), convolve(y.owner, x, w).transpose(order)
    text = with_schedule(text, device, lambda space: rng.choice(space[:40]), rng.random() < 0.5)
    with checked_accesses():
        assert_same(device.compile(text)(x, w)[0], expected, 1e-3)


def check_pinned(device, choose, shapes, dtype, constant=False):
    rng, g = random.Random(0), Graph()
    y = g.convolution(*(image(g, shape, dtype, True) for shape in shapes), **window(2))
    z = g.add(g.transpose(y, 0, 2, 3, 1), g.argument(shapes[1][:1], dtype))
    x, w, bias = (draw(rng, *each) for each in zip(g.block.args, (1, 6, 0)))
    (result,) = device.compile(with_schedule(g.text(z), device, choose, constant))(x, w, bias)
    assert_same(result, convolve(y.owner, x, w).transpose(0, 2, 3, 1) + bias, 1e-3)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "knobs",
    [
        {"by_tap": 1, "split_k": 2},
        {"patch_taps": 0, "by_tap": 1, "block_m": 128, "ping_pong": 1},
        {"block_m": 256, "patch_taps": 9},
    ],
    ids=str,
)
def test_each_way_that_hopper_shares_out_a_tile(knobs, device, monkeypatch):
    if device.target != "sm_90a":
        pytest.skip("only sm_90a has these knobs")
    monkeypatch.setitem(targets.GPUS, "sm_90a", targets.SM90.with_multiprocessors(4))
    shapes = (
        [(1, 256, 3, 4), (8, 256, 2, 2)] if "split_k" in knobs else [(2, 8, 17, 16), (8, 8, 3, 3)]
    )
    check_pinned(device, having(**knobs), shapes, "f16")


@pytest.mark.quick(1)
@pytest.mark.parametrize("side", [2, 4])
def test_winograd(side):
    with checked_accesses():
        shapes = (1, 16, 9, 11), (20, 16, 3, 3)
        check_pinned(Device("cpu"), having(winograd=side), shapes, "f32", constant=True)


def test_a_repaired_sum_goes_through_the_prologue_and_the_epilogue(device):
    """The reciprocal of padding is not an infinity, and a trailing reduction sees repaired sums."""
    rng, g = random.Random(0), Graph()
    a, b = g.argument((1, 8, 4, 4), f32), g.argument((16, 8, 3, 3), f32)
    y = g.convolution(g.recip(a), g.neg(b), **window(2))
    x, w = np.abs(draw(rng, a)), draw(rng, b)
    w[3, 2, 0, 1], w[9, 5, 2, 2] = INF, INF
    expected = convolve(y.owner, 1 / x, -w).max((2, 3), keepdims=True)
    assert np.isfinite(expected).all()
    assert_same(device.compile(g.text(g.reduce_max(y, axes=[2, 3])))(x, w)[0], expected, 1e-5)


def test_the_zeros_of_a_pad_op_do_exist(device):
    """Both convolutions have the same loads and one tuning key, but they must not share code."""
    g = Graph()
    x, w = g.argument((1, 8, 20), f32), g.argument((16, 8, 3), f32)
    zero = g.literal(0, f32)
    padded = g.pad(g.neg(x), zero, pads=[0, 0, 1, 0, 0, 1])
    text = g.text(
        g.convolution(g.neg(x), w, **window(1)),
        g.convolution(padded, w, **window(1, padding=[0, 0])),
    )
    weights = np.ones((16, 8, 3), np.float32)
    weights[5, 0, 0] = INF
    implicit, explicit = device.compile(text)(np.ones((1, 8, 20), np.float32), weights)
    assert_same(implicit[0, 5, :2], np.array([-16, -INF]))
    assert_same(explicit[0, 5, :2], np.array([NAN, -INF]))


@pytest.mark.quick(2)
@pytest.mark.parametrize("summed", ["channels", "pixels"])
def test_a_convolution_that_is_fused_with_a_dot(summed, device):
    rng, g = random.Random(0), Graph()
    operands = [image(g, shape, "f16", True) for shape in [(1, 8, 6, 7), (20, 8, 3, 3)]]
    y = g.convolution(*operands, **window(2))
    x, w = (draw(rng, value) for value in operands)
    x, w[2, 3, 0, 0], w[17, 0, 1, 2] = np.abs(x), -INF, -INF
    matrix = g.reshape(g.relu(y), 20, 42)
    hidden = np.maximum(convolve(y.owner, x, w), 0).reshape(20, 42)
    if summed == "channels":
        matrix, hidden = g.swap(matrix), hidden.T
    v = draw(rng, last := g.argument((hidden.shape[1], 16)))
    program = device.compile(g.text(g.dot(matrix, last)))
    assert len(program.kernels) == 1 and np.isfinite(hidden).all()
    assert_same(program(x, w, v)[0], hidden @ v)


def test_a_convolution_keeps_the_tuning_key_that_it_was_released_with():
    g = Graph()
    y = g.convolution(g.argument((1, 8, 6, 7)), g.argument((20, 8, 3, 3)), **window(2))
    (piece,) = KernelSequence(function_of(g.text(y))[1], targets.get_target("sm_90a")).kernels
    assert piece.op.predicate and piece.identity.key == "5b2d78a634f5b9687147e7507793354d"


# ---- The tails of tiles


@pytest.mark.seeds(2, 60)
@pytest.mark.sampled
def test_the_tail_of_a_dots_depth(seed, device):
    """Infinities and NaN lie just past each operand, and a prologue would make a zero infinite."""
    rng, g = random.Random(seed), Graph()
    (m, n), k = rng.choices([1, 3, 24, 70], k=2), rng.choice([3, 24, 40, 77, 264])
    dtype, given, operands, values = rng.choice(["f16", "bf16", "f32"]), [], [], []
    for shape in (m, k), (k, n):
        turned, inverted = rng.random() < 0.5, rng.random() < 0.3
        rows, columns = shape[::-1] if turned else shape
        x = g.argument((rows + 8, columns + 8), dtype)
        given.append(
            data := np.full(shaped(x).shape, rng.choice([INF, NAN]), shaped(x).dtype.numpy)
        )
        x = g.slice(x, axes=[0, 1], starts=[0, 0], ends=[rows, columns])
        data[:rows, :columns] = np.sign(draw(rng, x))
        data[rng.randrange(rows), columns - 1] = INF
        value = data[:rows, :columns].astype(np.float64)
        x, value = (g.recip(x), 1 / value) if inverted else (x, value)
        operands.append(g.swap(x) if turned else x)
        values.append(value.T if turned else value)
    text = with_schedule(g.text(g.dot(*operands)), device, lambda space: rng.choice(space[:40]))
    assert_same(device.compile(text)(*given)[0], multiply(*values))


@pytest.mark.quick(2)
@pytest.mark.seeds(2, 60)
@pytest.mark.sampled
def test_the_tails_of_an_attentions_keys_and_heads(seed, device):
    """The heads on either side are all NaN, and one value of the last key is infinite."""
    rng, g = random.Random(seed), Graph()
    rows, keys = rng.choice([1, 5, 70]), rng.choice([3, 40, 77, 140])
    depth, width = rng.choices([5, 24, 40], k=2)
    dtype, softmax, inverted = rng.choice(["f16", "f32"]), rng.random() < 0.7, rng.random() < 0.4
    arguments = [g.argument((3, *x), dtype) for x in ((rows, depth), (keys, depth), (keys, width))]
    q, k, v = map(g.recip, arguments) if inverted else arguments
    scores = g.dot(q, g.swap(k))
    scores = g.softmax(g.mul(scores, g.full(0.125, scores)), axis=2) if softmax else g.recip(scores)
    given = [np.sign(draw(rng, x)) for x in arguments]
    if not softmax:  # No score of a real key is then 0.
        given[0], given[1] = np.abs(given[0]), np.abs(given[1])
    given[2][1, -1, 0] = 0 if inverted else INF
    for x in given:
        x[::2] = NAN
    text = with_schedule(g.text(g.dot(scores, v)), device, lambda space: rng.choice(space[:40]))

    q, k, v = (x[1].astype(np.float64) ** (-1 if inverted else 1) for x in given)
    weights = np.exp(q @ k.T / 8) if softmax else 1 / (q @ k.T)
    weights /= weights.sum(1, keepdims=True) if softmax else 1
    assert_same(device.compile(text)(*given)[0][1], multiply(weights, v), 5e-3)


@pytest.mark.parametrize("rows, keys, causal", [(1, 700, False), (5, 131, False), (150, 150, True)])
@pytest.mark.sampled
def test_a_nan_in_a_hidden_key_reaches_no_row_that_it_is_hidden_from(rows, keys, causal, device):
    """The mask is causal, or else a length that is given at run time."""
    rng, g = random.Random(0), Graph()
    arguments = [g.argument((n, 16)) for n in (rows, keys, keys)]
    q, k, v = given = [np.sign(draw(rng, x)) for x in arguments]
    k[[100, -1], 3], v[0, 1] = NAN, INF
    last = np.arange(rows)[:, None] if causal else np.int32([[70]])
    if not causal:
        given.append(last)
    bound = g.literal(last, i32) if causal else g.argument((1, 1), i32)
    positions = (g.broadcast(x, (rows, keys)) for x in (g.literal(np.arange(keys), i32), bound))
    scores = g.dot(arguments[0], g.swap(arguments[1]))
    scores = g.mul(scores, g.full(0.125, scores))
    scores = g.where(g.convert(g.greater(*positions), "i8"), g.full(-INF, scores), scores)
    (result,) = device.compile(g.text(g.dot(g.softmax(scores, axis=1), arguments[2])))(*given)

    weights = np.where(np.arange(keys) > last, 0, np.exp(q.astype(np.float64) @ k.T / 8))
    assert_same(result, multiply(weights / weights.sum(1, keepdims=True), v), 5e-3)
    assert (result[:100, 1] == INF).all()


@pytest.mark.parametrize("length", [5, 77, 1001])
@pytest.mark.sampled
def test_the_tail_of_a_reduction_and_the_guards_of_a_pad(length, device):
    g = Graph()
    x = g.argument((3, length), f32)
    padded = g.pad(g.recip(x), g.literal(2, f32), pads=[0, 2, 0, 1])
    joined = g.concat(g.log(x), g.recip(x), axis=1)
    text = g.text(*(g.reduce_sum(y, axes=[1]) for y in (g.recip(x), padded, joined)))
    data = np.ones((3, length), np.float32)
    data[::2] = NAN
    assert [y[1, 0] for y in device.compile(text)(data)] == [length, length + 6, length]


def test_the_padding_of_a_pool(device):
    model = onnx_model(
        """(float[1, 1, 5] x) => (float[1, 1, 6] largest, float[1, 1, 6] mean) {
            largest = MaxPool <kernel_shape = [2], pads = [1, 1]> (x)
            mean = AveragePool <kernel_shape = [2], pads = [1, 1]> (x)
        }"""
    )
    largest, mean = device.compile(model)(np.float32([[[-INF, -INF, 1, 3, INF]]]))
    assert largest.ravel().tolist() == [-INF, -INF, 1, 3, INF, INF]
    assert mean.ravel().tolist() == [-INF, -INF, -INF, 2, INF, INF]


# ---- Resizes


def test_a_result_that_lies_on_a_pixel_reads_no_other(device):
    g, settings = Graph(), {"sizes": [5], "coordinate_transformation_mode": "align_corners"}
    x = g.argument([3], f32)
    text = g.text(*(g.resize(x, mode=mode, **settings) for mode in ("linear", "cubic")))
    for result in device.compile(text)(np.float32([1, INF, 3])):
        assert result.tolist() == [1, INF, INF, INF, 3]


RESIZES = [
    {"mode": "linear", "scales": [1.0, 2.0, 2.0], "coordinate_transformation_mode": "asymmetric"},
    {"mode": "cubic", "scales": [1.0, 3.0, 3.0], "cubic_coeff_a": -0.6},
    {"mode": "linear", "sizes": [4, 6, 18], "antialias": 1},
    {"mode": "cubic", "sizes": [4, 6, 10], "antialias": 1, "exclude_outside": 1},
    {"mode": "cubic", "sizes": [7, 19, 30], "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic", "sizes": [4, 20, 45], "exclude_outside": 1},
]


@pytest.mark.parametrize("settings", RESIZES, ids=lambda x: "-".join(map(str, x.values())))
@pytest.mark.sampled
def test_a_nan_reaches_only_the_results_that_its_pixel_moves(settings, device):
    rng, g = random.Random(0), Graph()
    y = g.resize(argument := g.argument((4, 10, 30), f32), **settings)
    x = draw(rng, argument)
    expected = y.owner.evaluate(x)
    for pixel in (0, 0, 0), (1, 4, 13), (2, 5, 20), (3, 9, 29):
        impulse = np.zeros(x.shape)
        impulse[pixel], x[pixel] = 1, NAN
        expected[np.abs(y.owner.evaluate(impulse)) > 1e-12] = NAN
    assert_same(y.owner.evaluate(x), expected, 1e-12)
    assert_same(device.compile(g.text(y))(x)[0], expected, 1e-5)


def test_the_variance_of_a_resize_has_the_squared_weights():
    g, crop = Graph(), {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": [0.0, 1.5]}
    y = g.resize(g.argument([2], "ui8"), mode="linear", sizes=[4], extrapolation_value=9.0, **crop)
    assert y.owner.sum_squares(np.array([1.0, 2.0])).tolist() == [1, 0.75, 2, 0]
