"""Products of two quantized operands multiply 8-bit levels, and only levels pass between layers."""

import numpy as np
import pytest
from nets import Net, assert_near, peer
from onnx.reference import ReferenceEvaluator
from plans import fuse, import_and_fuse
from programs import CARDS, CPU, SIMULATORS, Graph, check

from mixr.algebra.kernel_spec import Contract
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f32
from mixr.frontend import mlir
from mixr.frontend.onnx import Model, import_model
from mixr.reference.inputs import draw_arguments
from mixr.transforms import pipelines

HOPPERS = [device for device in (*SIMULATORS, *CARDS) if device.target == "sm_90a"]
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


@pytest.mark.few(5)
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


@pytest.mark.few(4)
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


def draw_levels(text):
    """Return arguments whose integers have their whole range."""
    (function,) = functions.entry_points(mlir.parse(text))
    random = np.random.default_rng(0)
    return [
        random.integers(-128, 128, x.shape, np.int8) if x.dtype == np.int8 else x
        for x in draw_arguments(function, 0)
    ]


@pytest.mark.quick(1)
@pytest.mark.parametrize("device", HOPPERS, ids=str)
@pytest.mark.parametrize(
    ("type", "channels", "filters", "pin"),
    [
        ("si8", 64, 64, "block_m=128,block_n=64,patch_taps=9,split_k=1"),
        ("si8", 160, 144, "block_m=64,block_n=144,patch_taps=3,split_k=1"),
        ("f8E4M3FN", 32, 256, "block_m=64,block_n=128,by_tap=1,split_k=1"),
    ],
)
def test_hopper_moves_bytes_by_tma(device, multiprocessors, type, channels, filters, pin):
    def put_channels_last(shape):
        return [shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]]

    def read(shape, scale):
        levels = g.argument(shape, type, put_channels_last(shape))
        return g.dequantizelinear(levels, g.broadcast(g.literal(scale, f32), shape))

    g, shape = Graph(), (2, filters, 11, 10)
    x, w = read((2, channels, 11, 10), 0.02), read((filters, channels, 3, 3), 0.01)
    window = {"padding": [1] * 4, "stride": [1, 1], "dilation": [1, 1], "group": 1}
    y = g.add(g.convolution(x, w, **window), read(shape, 0.03))
    levels = g.quantizelinear(y, g.full(0.7, y), dtype=DTYPES[type])
    pinned = {functions.PERF_CONFIG: f"v1:sm_90a:contract:{pin}"}
    text = mlir.text_of(g.module("test", [levels], [put_channels_last(shape)], **pinned))
    assembly = check(text, device, inputs=draw_levels(text)).kernels[0].assembly
    assert ("e4m3.e4m3" if "f8" in type else "s8.s8") in assembly
    assert "st.global" not in assembly
    assert "div.rn" not in assembly


@pytest.mark.parametrize("device", HOPPERS, ids=str)
def test_hopper_promotes_sums_of_f8(device):
    """Terms of one sign lose the most. In one sum of 14 bits, these would lose a hundredth."""
    g, f8, random = Graph(), DTYPES["f8E4M3FN"], np.random.default_rng(0)
    a, b = (random.uniform(0.5, 2, (n, 2048)).astype(f8.numpy) for n in (64, 32))
    product = g.quant_dot(g.argument(a.shape, f8), g.swap(g.argument(b.shape, f8)), dtype=f32)
    program = check(g.text(product), device, inputs=[a, b])
    assert "e4m3.e4m3" in program.kernels[0].assembly
    lost = 1 - program(a, b)[0] / (a.astype(np.float64) @ b.astype(np.float64).T)
    assert 0 < lost.min() < lost.max() < 1.5e-3


def test_the_sums_of_constant_weights_are_taken_once():
    net, random = Net(19), np.random.default_rng(0)
    y = net.DequantizeLinear(net.input("x", [2, 16, 6, 6], np.uint8), 0.1, np.uint8(3))
    for taps in 3, 1:
        levels = random.integers(0, 256, (16, 16, taps, taps), np.uint8)
        y = net.Conv(y, net.DequantizeLinear(levels, 0.002, np.uint8(128)), pads=[taps // 2] * 4)
        y = net.DequantizeLinear(net.QuantizeLinear(y, 0.3, np.uint8(90)), 0.3, np.uint8(90))
    model, inputs = net.model(y), {"x": random.integers(0, 256, (2, 16, 6, 6), np.uint8)}
    program = CPU.compile(model)
    assert len(program._plan.launch_groups) == 2
    module = functions.top_module(import_model(source := Model(model), source.resolve({}), {})[0])
    pipelines.run(pipelines.build_lowering_passes("sm_90a"), module)
    mlir.parse(mlir.text_of(module))  # This verifies the plan.
    expected = ReferenceEvaluator(model).run(None, inputs)
    assert_near(program.run(inputs).values(), expected, 1e-3)


def test_open_axes_need_no_program_of_their_own(capsys):
    net, random = Net(), np.random.default_rng(0)
    x = net.DequantizeLinear(net.input("x", ["batch", "tokens", 32], np.int8), 0.5, np.int8(3))
    weights = random.integers(-64, 64, (32, 24), np.int8)
    program = CPU.compile(net.model(net.MatMul(x, net.DequantizeLinear(weights, 0.25))))
    levels = random.integers(-128, 128, (2, 5, 32), np.int8)
    np.testing.assert_array_equal(program(levels)[0], (levels - 3.0) @ weights / 8)
    assert not capsys.readouterr().err


def test_a_norm_stores_its_levels_beside_its_result():
    g = Graph()
    y = g.softmax(g.argument([4096, 512]), axis=1)
    levels = g.quantizelinear(y, g.full(0.01, y), dtype=DTYPES["si8"])
    w = dequantize(g, g.argument([512, 512], "si8"), 1, dtype=DTYPES["f16"])
    z = g.add(g.dot(g.dequantizelinear(levels, g.full(0.01, y)), w), y)
    norm, _ = fuse(mlir.parse(g.text(z)))
    assert [store.value.type.bits for store in norm.stores] == [16, 8]
