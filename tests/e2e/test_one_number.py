"""A value has one number: no use can tell that a kernel kept it wide, or took a shortcut to it."""

import re

import numpy as np
import pytest
from nets import Net
from numpy.testing import assert_array_equal
from onnx import TensorProto
from programs import Graph, check

from mixr.dtypes import DTYPES

NARROW = ["f16", "bf16"]
FLOATS = [*NARROW, "f32"]


def array(values, dtype):
    return np.asarray(values).astype(DTYPES[dtype].numpy)


def normal(dtype, *shapes):
    random = np.random.default_rng(0)
    return [array(random.standard_normal(shape), dtype) for shape in shapes]


def run(device, g, results, *inputs):
    """Compute the results, and widen them to f64, which holds each of them exactly."""
    return [x.astype(np.float64) for x in device.compile(g.text(*results))(*inputs)]


def arguments(g, dtype, inputs):
    return [g.argument(x.shape, dtype) for x in inputs]


def is_row_maximum(x):
    return x == x.max(-1, keepdims=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_exact_quotient_is_whole(dtype, device):
    g, whole = Graph(), np.array([1, 2, 4, 8, 3, 5, 6])
    inputs = array(41 * whole, dtype), array(7 * whole, dtype)
    a, b = arguments(g, dtype, inputs)
    quotient = g.div(a, g.full(41, a))
    results = g.floor(quotient), g.convert(quotient, "i64"), g.ceil(g.div(b, g.full(7, b)))
    for result in run(device, g, results, *inputs):
        assert_array_equal(result, whole)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_number_over_itself_is_one(dtype, device):
    g, x = Graph(), array(np.arange(1, 257), dtype)
    a, b = arguments(g, dtype, [x, x])
    quotient = g.div(a, b)
    results = g.floor(quotient), g.ceil(quotient), g.equal(quotient, g.full(1, a))
    for result in run(device, g, results, x, x):
        assert_array_equal(result, 1)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_root_of_what_a_quotient_leaves_is_zero(dtype, device):
    g, x = Graph(), array(np.arange(1, 257), dtype)
    a, b = arguments(g, dtype, [x, x])
    (root,) = run(device, g, [g.sqrt(g.sub(g.full(1, a), g.div(a, b)))], x, x)
    assert_array_equal(root, 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_op_before_a_floor_rounds(dtype, device):
    g, inputs = Graph(), [x * array(10, dtype) for x in normal(dtype, *[(4096,)] * 3)]
    a, b, c = arguments(g, dtype, inputs)
    (y,) = run(device, g, [g.floor(g.mul(g.add(g.mul(a, b), c), g.div(b, g.full(3, b))))], *inputs)
    a, b, c = inputs
    assert_array_equal(y, np.floor((a * b + c) * (b / array(3, dtype))).astype(np.float64))


@pytest.mark.quick(10)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kind", ["exp", "tanh", "sigmoid", "rsqrt", "recip", "log"])
def test_a_function_is_compared_as_it_is_returned(kind, dtype, device):
    g, x = Graph(), array(np.linspace(0.01, 9, 1000), dtype)
    value = g.op(kind, g.argument(x.shape, dtype))
    limit = g.argument(x.shape, dtype)
    program = device.compile(g.text(value, g.equal(value, limit)))
    assert_array_equal(program(x, program(x, x)[0])[1].astype(np.float64), 1)


def test_a_product_that_overflows_is_infinite_to_every_use(device):
    net = Net(opset=21)
    a = net.input("a", [2], np.float16)
    product = net.Mul(a, a)
    for results in ([net.IsInf(product)], [net.IsInf(product), product]):
        outputs = device.compile(net.model(*results)).run({"a": np.float16([300, 1])})
        assert outputs[results[0]].tolist() == [True, False]


def test_an_index_of_a_maximum_takes_the_first_of_those_that_round_alike(device):
    net, (a, b) = Net(), (1 + x / np.float16(512) for x in normal("f16", (64, 33), (64, 33)))
    product = net.Mul(*(net.input(name, a.shape, np.float16) for name in "ab"))
    index = net.Cast(net.ArgMax(product, axis=1, keepdims=0), to=TensorProto.INT32)
    outputs = device.compile(net.model(index)).run({"a": a, "b": b})
    assert_array_equal(outputs[index], (a * b).argmax(1))


def _attention(g, q, k, v):
    return g.dot(g.softmax(g.dot(q, g.swap(k)), axis=1), v)


def _convolution(g, x, w):
    return g.convolution(x, w, padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)


def _layer_norm(g, x):
    centred = g.sub(x, g.reduce_mean(x, axes=[1]))
    return g.mul(centred, g.rsqrt(g.reduce_mean(g.mul(centred, centred), axes=[1])))


def _scaled(g, x):
    return g.mul(x, g.full(0.3, x))


ROWS = 24, 40
SOURCES = {
    "quotient": ([ROWS], lambda g, x: g.div(x, g.full(3, x))),
    "multiply_add": ([ROWS] * 3, lambda g, a, b, c: g.add(g.mul(a, b), c)),
    "exponential": ([ROWS], lambda g, x: g.exp(x)),
    "sum": ([(8, 24, 50)], lambda g, x: g.reshape(g.reduce_sum(x, axes=[2]), 8, 24)),
    "softmax": ([ROWS], lambda g, x: g.softmax(x, axis=1)),
    "layer_norm": ([ROWS], _layer_norm),
    "dot": ([(32, 24), (24, 48)], lambda g, a, b: g.dot(a, b)),
    "dot_epilogue": ([(32, 24), (24, 48)], lambda g, a, b: _scaled(g, g.dot(a, b))),
    "convolution": (
        [(1, 8, 4, 16), (16, 8, 3, 3)],
        lambda g, *xs: _scaled(g, _convolution(g, *xs)),
    ),
    "attention": ([(16, 16), (24, 16), (24, 16)], _attention),
    "resize": ([(6, 9)], lambda g, x: g.resize(x, mode="cubic", scales=[2.0, 3.0])),
}
"""Ways to make a value: the shapes of the arguments, and the ops."""


def make_source(source, dtype):
    shapes, build = SOURCES[source]
    g, inputs = Graph(), normal(dtype, *shapes)
    return g, build(g, *arguments(g, dtype, inputs)), inputs


@pytest.mark.quick(3)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_returned_value_equals_its_own_maximum(source, dtype, device):
    g, x, inputs = make_source(source, dtype)
    top = g.reduce_max(x, axes=[-1])
    x, top, hit = run(device, g, [x, top, g.equal(x, top)], *inputs)
    assert_array_equal(top, x.max(-1, keepdims=True))
    assert_array_equal(hit, is_row_maximum(x))


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("source", SOURCES)
def test_the_gap_to_a_minimum_is_zero_there(source, dtype, device):
    """The minimum of each row is returned. Those of each column and of all pass between kernels."""
    g, x, inputs = make_source(source, dtype)
    axes = [-1], [-2], list(range(len(x.type.shape)))
    lows = [g.reduce_min(x, axes=along) for along in axes]
    *roots, _ = run(device, g, [*(g.sqrt(g.sub(x, low)) for low in lows), lows[0]], *inputs)
    for root, along in zip(roots, axes):
        assert_array_equal(root.min(tuple(along)), 0)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_value_that_is_returned_is_used_as_it_is_returned(dtype, device):
    g, inputs = Graph(), normal(dtype, ROWS, ROWS)
    a, b = arguments(g, dtype, inputs)
    product = g.mul(a, b)
    rounded = inputs[0] * inputs[1]
    _, gap = run(device, g, [product, g.sub(product, g.argument(ROWS, dtype))], *inputs, rounded)
    assert_array_equal(gap, 0)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.quick(2)
@pytest.mark.parametrize("parts", [2, 50])
def test_a_value_that_fusion_stores_is_not_made_again_wide(dtype, parts, device):
    """A concat of many parts is stored, and one part is also computed where it is subtracted."""
    g, inputs = Graph(), normal(dtype, ROWS, ROWS)
    a, b = arguments(g, dtype, inputs)
    product, rows = (
        g.mul(a, b),
        [g.slice(a, axes=[0], starts=[0], ends=[1]) for _ in range(parts - 1)],
    )
    copy = g.slice(g.concat(product, *rows, axis=0), axes=[0], starts=[0], ends=[ROWS[0]])
    assert_array_equal(run(device, g, [g.sub(product, copy)], *inputs)[0], 0)


@pytest.mark.parametrize("dtype", NARROW)
def test_an_operand_of_a_dot_is_the_same_to_its_other_uses(dtype, device):
    g, inputs = Graph(), [*normal(dtype, (32, 32), (32, 32)), array(np.eye(32), dtype)]
    a, b, identity = arguments(g, dtype, inputs)
    product = g.mul(a, b)
    assert_array_equal(run(device, g, [g.sub(g.dot(product, identity), product)], *inputs)[0], 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_shared_product_is_not_fused_into_one_addition(dtype, device):
    g, inputs = Graph(), normal(dtype, ROWS, ROWS)
    product = g.mul(*arguments(g, dtype, inputs))
    gap = g.add(product, g.neg(g.reduce_min(product, axes=[1])))
    assert_array_equal(run(device, g, [gap], *inputs)[0].min(1), 0)


def test_a_multiply_add_is_the_same_in_two_kernels(device):
    g, x, inputs = make_source("multiply_add", "f32")
    copies = g.resize(x, mode="nearest", scales=[1.0, 2.0]), g.dot(g.argument((24, 24), "f32"), x)
    resized, multiplied = run(device, g, copies, *inputs, np.eye(24, dtype=np.float32))
    assert_array_equal(resized[:, ::2], multiplied)


def test_a_multiply_add_is_the_same_as_the_values_of_an_attention(device):
    """Each row of scores has one key far above the rest, so the attention copies its values."""
    g, x, inputs = make_source("multiply_add", "f32")
    query, key = g.argument((24, 24), "f32"), g.argument((24, 24), "f32")
    diagonal = 32 * np.eye(24, dtype=np.float32)
    x, copy = run(device, g, [x, _attention(g, query, key, x)], *inputs, diagonal, diagonal)
    assert_array_equal(copy, x)


def test_a_spelled_softmax_keeps_its_sum_wide_before_a_comparison(device):
    """The sum is about 90,000, which f16 cannot hold."""
    g, x = Graph(), np.full((1, 600), 5, np.float16)
    a = g.argument(x.shape)
    powers = g.exp(a)
    weights = g.div(powers, g.reduce_sum(powers, axes=[1]))
    assert_array_equal(run(device, g, [g.greater(weights, g.full(0, a))], x)[0], 1)


def test_a_norm_keeps_its_squares_wide_before_a_comparison(device):
    g, x = Graph(), np.float16([[1000, -1000] * 8])
    y = _layer_norm(g, g.argument(x.shape))
    assert_array_equal(run(device, g, [g.nearbyint(y)], x)[0], np.sign(x))


def test_an_attention_before_a_comparison_is_still_one_kernel(device):
    g, y, _ = make_source("attention", "f16")
    check(g.text(y, g.greater(y, g.full(0, y))), device, kernels=1)


def test_a_shared_dot_of_one_term_is_not_fused_into_an_addition(device):
    """LLVM makes a bare multiplication of it, which the simulator does not see."""
    g, inputs = Graph(), normal("f32", (6, 8, 1), (6, 1, 8))
    product = g.dot(*arguments(g, "f32", inputs))
    program = device.compile(g.text(product, g.add(product, g.full(0.1, product))))
    stored, total = program(*inputs)
    assert_array_equal(total, stored + np.float32(0.1))
    assert not re.search(r"fma.*0f3DCCCCCD", program.kernels[0].assembly)
