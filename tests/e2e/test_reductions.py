import numpy as np
import pytest
from programs import Graph, check

from mixr.dtypes import f16, f32

SHAPES = [
    ((5, 7), [1]),
    ((37, 1000), [1]),
    ((3, 4096), [1]),
    ((2, 40001), [1]),
    ((300, 70), [0]),
    ((50, 3), [0]),
    ((4, 33, 6, 8), [1, 3]),
    ((6, 50, 9), [0, 1, 2]),
    ((4, 1, 5), [1]),
]


@pytest.mark.few(45)
@pytest.mark.quick(8)
@pytest.mark.parametrize("dtype", ["f16", "f32", "f64", "si8", "ui32"])
@pytest.mark.parametrize("shape, axes", SHAPES)
def test_reductions(shape, axes, dtype, device):
    g = Graph()
    x = g.argument(shape, dtype)
    check(
        g.text(*(g.op(f"reduce_{kind}", x, axes=axes) for kind in ("sum", "mean", "max"))), device
    )


@pytest.mark.quick(5)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("shape, axes", SHAPES)
def test_softmax(shape, axes, dtype, device):
    g = Graph()
    x = g.argument(shape, dtype)
    check(g.text(g.softmax(g.mul(x, g.full(3, x)), axis=axes[0])), device, kernels=1)


@pytest.mark.quick(4)
@pytest.mark.parametrize("width", [24, 768, 1023])
def test_add_and_layer_norm_are_one_kernel(width, device):
    g = Graph()
    x = g.convert(g.add(g.argument((9, width)), g.argument((9, width))), f32)
    centred = g.sub(x, g.broadcast(g.reduce_mean(x, axes=[1]), (9, width)))
    variance = g.reduce_mean(g.mul(centred, centred), axes=[1])
    y = g.convert(g.mul(centred, g.rsqrt(g.add(variance, g.full(1e-5, variance)))), f16)
    check(g.text(g.add(g.mul(y, g.argument([width])), g.argument([width]))), device, kernels=1)


def test_group_norm_is_one_kernel(device):
    g = Graph()
    x = g.reshape(g.argument((2, 12, 5, 5), f32), 2, 3, 100)
    y = g.reshape(g.sub(x, g.reduce_mean(x, axes=[2])), 2, 12, 5, 5)
    check(g.text(g.mul(y, g.argument((12, 1, 1), f32))), device, kernels=1)


def test_reductions_along_different_axes(device):
    g = Graph()
    x = g.argument((40, 40), f32)
    centred = g.sub(g.sub(x, g.reduce_mean(x, axes=[0])), g.reduce_max(x, axes=[1]))
    check(g.text(g.reduce_sum(g.softmax(centred, axis=0), axes=[1])), device)


def test_a_reduction_of_one_element_spreads_over_a_long_row(device):
    g = Graph()
    check(
        g.text(g.add(g.reduce_max(g.argument((5, 1), f32), axes=[1]), g.argument((5, 70), f32))),
        device,
    )


def test_a_reduction_of_a_broadcast_counts_each_repeat(device):
    g = Graph()
    program = device.compile(
        g.text(g.reduce_sum(g.broadcast(g.argument((2, 1), f32), (2, 100)), axes=[1]))
    )
    assert program(np.float32([[1], [2]]))[0].tolist() == [[100], [200]]


@pytest.mark.parametrize("width", [3, 100])
def test_nan_and_infinities(width, device):
    g = Graph()
    x = g.argument((4, width), f32)
    values = np.ones((4, width), np.float32)
    values[0, 1], values[1], values[2, 0], values[3, 2] = np.nan, -np.inf, -np.inf, np.inf
    check(g.text(g.softmax(x, axis=1), g.reduce_max(x, axes=[1])), device, inputs=[values])


@pytest.mark.few(9)
@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("columns", [33, 197, 1030, 50257])
def test_rows_that_start_at_every_alignment(columns, dtype, device):
    g = Graph()
    x = g.slice(g.argument((9, columns + 2), dtype), axes=[1], starts=[1], ends=[columns + 1])
    y = g.argument((9, columns), dtype)
    check(g.text(g.softmax(x, axis=1), g.mul(g.sub(y, g.reduce_max(y, axes=[1])), x)), device)
