"""The CPU's schedules for long reductions: down columns, by segments, and several rows at once."""

import numpy as np
import pytest
from cpu_checks import checked_accesses
from nets import Net, check_model
from programs import CPU, Device, Graph, check

import mixr
from mixr.dtypes import f32

DEVICES = [Device(name, simulate=True) for name in ("avx2", "avx512", "neon")]


def assert_has_no_gather(program):
    for kernel in program.kernels:
        assert "masked.gather" not in kernel._llvm and "masked.scatter" not in kernel._llvm


@pytest.mark.quick(4)
@pytest.mark.parametrize("target", DEVICES, ids=str)
@pytest.mark.parametrize(
    "kind, shape, dtype",
    [
        ("reduce_sum", (2, 531, 65), "f32"),
        ("reduce_sum", (1, 33, 2051), "i32"),
        ("reduce_max", (3, 67, 257), "f16"),
        ("reduce_min", (5, 129, 3), "f64"),
        ("softmax", (2, 75, 77), "f32"),
    ],
)
def test_a_reduction_down_columns(kind, shape, dtype, target):
    g = Graph()
    axes = {"axis": 1} if kind == "softmax" else {"axes": [1]}
    with checked_accesses():
        assert_has_no_gather(check(g.text(g.op(kind, g.argument(shape, dtype), **axes)), target))


def test_a_maximum_down_columns_keeps_nan_and_the_sign_of_zero():
    g, x = Graph(), np.full((70, 9), -1.0, "f4")
    x[3, 0], x[69, 1], x[[5, 66], 2], x[[5, 66], 3] = np.nan, -np.nan, (0.0, -0.0), -0.0
    (result,) = CPU.compile(g.text(g.reduce_max(g.argument(x.shape, f32), axes=[0])))(x)
    np.testing.assert_array_equal(result[0], [np.nan, np.nan, 0, 0, *[-1] * 5])
    assert list(np.signbit(result[0, 2:4])) == [False, True]


@pytest.mark.slow
def test_a_long_column_in_one_launch_does_not_drift():
    g, x = Graph(), np.full((300_001, 9), 0.1, "f4")
    text = g.text(g.reduce_sum(g.argument(x.shape, f32), axes=[0]))
    text = text.replace("{axes =", '{perf_config = "v1:cpu:map_reduce:parts=1", axes =')
    program = CPU.compile(text)
    assert len(program.kernels) == 1
    np.testing.assert_allclose(program(x)[0], 300_001 * np.float64(x[0, 0]), 1e-6)


@pytest.mark.quick(3)
@pytest.mark.parametrize("target", DEVICES, ids=str)
@pytest.mark.parametrize("m, k, n", [(4, 1001, 4), (1, 515, 11), (7, 203, 1), (5, 20_003, 1)])
def test_a_deep_product_with_few_results(m, k, n, target):
    g = Graph()
    text = g.text(g.dot(g.argument((m, k), f32), g.argument((k, n), f32)))
    with checked_accesses():
        assert_has_no_gather(check(text, target))


@pytest.mark.quick(2)
@pytest.mark.parametrize("target", DEVICES, ids=str)
@pytest.mark.parametrize("sides", [(7, 7), (4, 4), (13, 41)])
def test_no_vector_of_a_group_norm_crosses_its_channels(sides, target):
    net, shape = Net(), (2, 12, *sides)
    groups = net.Reshape(net.input("x", shape), [2, 3, -1])
    y = net.Reshape(net.InstanceNormalization(groups, net.weight(3), net.weight(3)), shape)
    with checked_accesses():
        assert_has_no_gather(check_model(net.model(net.Mul(y, net.weight(12, 1, 1))), target))


def test_independent_sums_share_a_pass():
    g = Graph()
    x = g.argument((3, 1003), f32)
    mean, squares = (g.reduce_mean(each, axes=[1]) for each in (x, g.mul(x, x)))
    deviations = g.reduce_sum(g.abs(g.sub(x, mean)), axes=[1])
    with checked_accesses():
        check(g.text(g.mul(g.div(x, squares), deviations)), CPU, kernels=1)


def test_passes_of_different_lengths_share_no_cache():
    g = Graph()
    e, x = g.exp(g.argument((3, 1, 24), f32)), g.argument((3, 5, 24), f32)
    with checked_accesses():
        check(g.text(g.div(g.mul(x, e), g.reduce_sum(e, axes=[2]))), CPU)


@pytest.mark.parametrize("length, launches", [(151_937, 1), (5_000_000, 3)])
def test_a_long_softmax_is_split_only_beyond_what_one_task_keeps(length, launches):
    g = Graph()
    text = g.text(g.softmax(g.argument((1, length), f32), axis=1))
    assert len(mixr.compile(text, "avx2", simulate=True).kernels) == launches


def test_a_long_softmax_in_one_task():
    g = Graph()
    with checked_accesses():
        check(g.text(g.softmax(g.argument((1, 70_001), f32), axis=1)), CPU)


def test_llvm_finishes_a_short_maximum_of_a_long_formula():
    """Its loop has the two carried values and the eight trips that LLVM looks for in a CRC."""
    net, random = Net(19), np.random.default_rng(0)
    x, power = (random.uniform(0.5, 2, shape).astype("f4") for shape in ((4, 8, 16), (4, 1, 16)))
    y = net.Mish(net.Pow(net.input("x", x.shape), power))
    (result,) = mixr.compile(net.model(net.ReduceMax(y, np.int64([1, 2]))), "cpu")(x)
    wide = x.astype("f8") ** power
    expected = (wide * np.tanh(np.logaddexp(0, wide))).max((1, 2), keepdims=True)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
