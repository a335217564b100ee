"""The GPU schedules that decode quantized weights in registers."""

import ml_dtypes
import numpy as np
import pytest
from nets import Net, assert_near, peer
from programs import CARDS, CPU, SIMULATORS, Graph, check, knobs
from test_narrow_weights import dequantized
from test_split_reductions import pin as pin_config

from mixr.dialects import functions
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments

GPUS = [*SIMULATORS, *CARDS]
on_hopper = pytest.mark.parametrize("device", [x for x in GPUS if x.target == "sm_90a"], ids=str)


def dequantize(g, n, k, dtype, levels="ui8", bits=4, block=32, zero=8, scale=None):
    """Return k x n weights. `zero` is a number, None, or the type of a table."""
    w = g.argument((n, k * bits // 8), levels)
    w = g.unpack(w, axis=1) if bits == 4 else w

    def spread(type):
        table = g.broadcast(g.argument((n, k // block, 1), type), (n, k // block, block))
        return g.reshape(table, n, k)

    operands = [w, spread(scale or dtype)]
    if zero is not None:
        operands.append(spread(zero) if isinstance(zero, str) else g.full([zero], w))
    w = g.dequantizelinear(*operands, dtype=DTYPES[scale or dtype])
    return g.swap(g.convert(w, dtype) if scale else w)


def product(m, n, k, dtype="f16", **encoding):
    g = Graph()
    return g.text(g.dot(g.argument((m, k), dtype), dequantize(g, n, k, dtype, **encoding)))


def pin(text, device, **knobs):
    listed = ",".join(f"{name}={value}" for name, value in knobs.items())
    return pin_config(text, device, listed, "contract")


def assert_exact(text, device, rows, **pinned):
    """Multiply by rows of the identity, which gives the decoded weights, and compare with the CPU's."""
    (function,) = functions.entry_points(mlir.parse(text))
    inputs, random = list(draw_arguments(function, 0)), np.random.default_rng(0)
    for i, x in enumerate(inputs):
        if x.dtype.kind in "iu":
            inputs[i] = random.integers(0, 256, x.shape).astype(x.dtype)
    depth = inputs[0].size // rows
    inputs[0] = np.eye(depth, dtype=inputs[0].dtype)[-rows:].reshape(inputs[0].shape)
    expected = CPU.compile(text)(*inputs)
    assert np.array_equal(device.compile(pin(text, device, **pinned))(*inputs), expected)


ENCODINGS = {
    "4 bits": {},
    "signed 4 bits": {"levels": "si8", "zero": None, "block": 16},
    "4 bits with zero points": {"zero": "ui8", "block": 48},
    "4 bits with float zero points": {"zero": "f32"},
    "4 bits with wide scales": {"scale": "f32", "block": 192},
    "8 bits": {"bits": 8, "zero": 128},
    "8 bits with zero points": {"bits": 8, "zero": "ui8", "block": 96},
    "signed 8 bits with zero points": {"bits": 8, "levels": "si8", "zero": "si8"},
    "8 bits with zero points of the other sign": {"bits": 8, "zero": "si8"},
}


@pytest.mark.few(12)
@pytest.mark.quick(4)
@pytest.mark.parametrize("narrow", [1, 2])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@on_hopper
def test_the_decoded_weights_are_exact(encoding, dtype, narrow, device):
    text = product(32, 70, 192, dtype, **ENCODINGS[encoding])
    assert_exact(text, device, 32, narrow=narrow)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "m, n, k, pinned",
    [
        (1, 131, 2080, {"narrow": 1, "tiles_per_block": 3, "k_warps": 4, "ring": 2}),
        (13, 64, 1024, {"narrow": 1, "tiles_per_block": 2, "k_warps": 4, "ring": 1}),
        (45, 40, 288, {"narrow": 1}),
        (270, 130, 288, {"narrow": 2, "block_m": 256, "block_n": 128}),
        (100, 200, 512, {"narrow": 2, "block_m": 96, "block_n": 192}),
        (50, 70, 1312, {"narrow": 2, "block_m": 64, "block_n": 64, "split_k": 3}),
    ],
)
@on_hopper
def test_tiles_overhang_every_axis(m, n, k, pinned, device):
    g = Graph()
    x = g.argument((m, k))
    y = g.dot(x, dequantize(g, n, k, "f16"))
    y = g.add(g.relu(g.add(y, g.broadcast(g.argument([n]), (m, n)))), g.argument((m, n)))
    check(pin(g.text(y), device, **pinned), device)


@pytest.mark.quick(1)
@pytest.mark.parametrize("m", [2, 90])
@on_hopper
def test_a_persistent_block_takes_a_batch_of_computed_rows(m, device, multiprocessors):
    g = Graph()
    x = g.tanh(g.argument((3, m, 256)))
    y = g.dot(x, g.broadcast(dequantize(g, 300, 256, "f16"), (3, 256, 300)))
    assert knobs(check(g.text(g.swap(y)), device))["narrow"]


@pytest.mark.quick(1)
@pytest.mark.parametrize("axis", [0, 1])
@on_hopper
def test_a_reduction_begins_in_the_epilogue(axis, device):
    g = Graph()
    y = g.dot(g.argument((144, 128)), dequantize(g, 160, 128, "f16"))
    assert knobs(check(g.text(g.reduce_max(y, axes=[axis])), device))["narrow"] == 2


@pytest.mark.few(2)
@pytest.mark.quick(1)
@pytest.mark.parametrize("device", [x for x in GPUS if x.target in ("sm_90a", "sm_80")], ids=str)
@pytest.mark.parametrize("m", [1, 3])
def test_a_gated_layer_with_its_norm_takes_two_launches(m, device):
    g = Graph()
    x = g.argument((m, 128))
    mean = g.reduce_mean(g.mul(x, x), axes=[1])
    normed = g.mul(x, g.broadcast(g.rsqrt(mean), (m, 128)))
    gate, up = (g.dot(normed, dequantize(g, 128, 128, "f16", block=n)) for n in (32, 128))
    y = g.dot(g.mul(g.sigmoid(gate), up), dequantize(g, 128, 128, "f16", bits=8))
    program = check(g.text(g.add(x, y)), device)
    assert len(program.kernels) == 2


@pytest.mark.few(2)
@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "dtype, k, n, axis, block",
    [
        (ml_dtypes.int4, 1050, 64, 0, 32),
        (ml_dtypes.uint4, 597, 600, None, 0),
        (np.int8, 1000, 72, 1, 0),
    ],
)
@on_hopper
def test_constants_of_any_layout_serve_any_count_of_rows(dtype, k, n, axis, block, device):
    net = Net(opset=21)
    model = net.model(dequantized(net, net.input("x", ("m", k)), dtype, axis, block, (k, n)))
    program = device.compile(model, precision="fp16", dims={"m": (1, 1000)})
    products = [x.config for x in program._plan.launches if ":contract:" in x.config]
    assert all("narrow=" in config for config in products)
    for m in 1, 70:
        inputs = {"x": net.random.standard_normal((m, k), np.float32)}
        assert_near(program.run(inputs).values(), peer(model, inputs), 2e-2)
