"""Products of two quantised operands multiply 8-bit levels, and only levels pass between layers."""

import numpy as np
import pytest
from nets import Net, peer
from plans import fuse, import_and_fuse
from programs import CPU, Graph, check

from mixr.algebra.kernel_spec import Contract
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f32
from mixr.frontend import mlir

WINDOW = {"padding": [1, 0, 1, 2], "stride": [2, 1], "dilation": [1, 1]}


def list_products(specs):
    return [spec for spec in specs if isinstance(spec, Contract)]


def dequantize(g, levels, axis=None, zero=None, dtype=f32):
    """A scale, and a zero point if that is "given", are arguments with one entry along `axis`."""
    shape, type = shaped(levels).shape, shaped(levels).dtype
    own = [n if i == axis else 1 for i, n in enumerate(shape)]
    zeros = (
        []
        if zero is None
        else [g.argument(own, type) if zero == "given" else g.literal(zero, type)]
    )
    parameters = [g.argument(own, dtype), *zeros]
    return g.dequantizelinear(levels, *(g.broadcast(x, shape) for x in parameters))


@pytest.mark.few(8)
@pytest.mark.parametrize(
    ("types", "zeros", "wide"),
    [
        (("si8", "si8"), (None, None), "f16"),
        (("ui8", "si8"), (3, 0), "f32"),
        (("ui8", "ui8"), ("given", "given"), "f32"),
        (("f8E4M3FN", "f8E4M3FN"), (None, 0), "f32"),
    ],
)
def test_a_dot_multiplies_levels_through_views(device, types, zeros, wide):
    g = Graph()
    a = dequantize(g, g.argument([2, 24, 160], types[0]), 1, zeros[0], DTYPES[wide])
    b = dequantize(g, g.argument([48, 160], types[1]), 0, zeros[1], DTYPES[wide])
    text = g.text(g.dot(g.reshape(a, 48, 160), g.swap(b)))
    (product,) = list_products(fuse(mlir.parse(text)))
    assert product.lhs.type.bits == product.rhs.type.bits == 8
    check(text, device)


@pytest.mark.few(6)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("type", "zeros"), [("si8", (None, None)), ("ui8", ("given", "given"))])
def test_padding_stands_for_the_zero_point(device, type, zeros, groups):
    g = Graph()
    x = dequantize(g, g.argument([2, 16, 7, 6], type), 0, zeros[0])
    w = dequantize(g, g.argument([8, 16 // groups, 3, 3], type), 0, zeros[1])
    text = g.text(g.convolution(x, w, group=groups, **WINDOW))
    assert all(spec.lhs.type.bits == 8 for spec in list_products(fuse(mlir.parse(text))))
    check(text, device)


@pytest.mark.parametrize(("depth", "axis"), [(32, 0), (40_000, None)])
def test_scales_along_the_sum_and_sums_that_could_overflow_stay_floats(depth, axis):
    g = Graph()
    a = dequantize(g, g.argument([4, depth], "si8"))
    b = dequantize(g, g.argument([depth, 4], "si8"), axis)
    (product,) = list_products(fuse(mlir.parse(g.text(g.dot(a, b)))))
    assert product.accumulator is f32


@pytest.mark.parametrize("type", ["si8", "ui8"])
def test_a_residual_block_keeps_to_8_bits(type):
    g = Graph()

    def requantize(x):
        scale, zero = g.full(0.05, x), g.broadcast(g.literal(0, DTYPES[type]), shaped(x).shape)
        return g.dequantizelinear(g.quantizelinear(x, scale, zero), scale, zero)

    def convolve(x):
        w = dequantize(g, g.argument([16, 16, 1, 1], "si8"), 0)
        return g.convolution(x, w, padding=[0] * 4, stride=[1, 1], dilation=[1, 1], group=1)

    x = requantize(g.relu(convolve(dequantize(g, g.argument([2, 16, 8, 8], "si8")))))
    y = requantize(g.relu(g.add(convolve(requantize(g.relu(convolve(x)))), x)))
    text = g.text(convolve(y))
    stores = [
        [store.value.type.bits for store in x.stores] for x in list_products(fuse(mlir.parse(text)))
    ]
    assert stores == [[8], [8], [8], [32]]
    check(text, CPU)


@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_integer_operators_multiply_bytes_exactly(op):
    net, random = Net(), np.random.default_rng(0)
    shapes = [(3, 20, 32), (32, 24)] if op == "MatMulInteger" else [(2, 8, 6, 5), (4, 4, 3, 3)]
    settings = {} if op == "MatMulInteger" else {"pads": [1, 0, 2, 1], "group": 2}
    x, w = (random.integers(0, 256, shape, np.uint8) for shape in shapes)
    y = getattr(net, op)(
        net.input("x", x.shape, np.uint8), w, np.uint8(7), np.uint8(200), **settings
    )
    model = net.model(y)
    assert all(spec.rhs.type.bits == 8 for spec in list_products(import_and_fuse(model)[0]))
    np.testing.assert_array_equal(CPU.compile(model).run({"x": x})[y], peer(model, {"x": x})[0])
