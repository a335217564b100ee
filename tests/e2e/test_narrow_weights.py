"""Quantized weights stay narrow in an imported graph, and in a saved program."""

import ml_dtypes
import numpy as np
import pytest
from nets import Net, assert_near, normal_inputs, peer

import mixr

K, N = 1024, 512


def draw_levels(net, shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return net.random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def dequantized(net, x, dtype, axis=1, block=0, shape=(K, N), has_zeros=True):
    table = [-(-n // block) if i == axis else n for i, n in enumerate(shape)] if block else []
    table = table or ([] if axis is None else [shape[axis]])
    scales = net.random.uniform(0.5, 1, table).astype(np.float32)
    zeros = [draw_levels(net, table, dtype)] if has_zeros else []
    levels = draw_levels(net, shape, dtype)
    w = net.DequantizeLinear(levels, scales, *zeros, axis=axis or 0, block_size=block)
    return net.MatMul(x, w)


def n_bits(net, x, bits, block):
    levels = draw_levels(net, (N, K // block, block * bits // 8), np.uint8)
    scales = net.random.uniform(0.5, 1, N * K // block).astype(np.float32)
    zeros = draw_levels(net, N * K // block * bits // 8, np.uint8)
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block}
    return net.MatMulNBits(x, levels, scales, zeros, domain="com.microsoft", **sizes)


def tied(net, x):
    """Look rows up in the matrix that the product then multiplies by."""
    levels = net.Identity(draw_levels(net, (N, K // 32, 16), np.uint8))
    scales = net.Identity(net.random.uniform(0.5, 1, (N, K // 32)).astype(np.float32))
    settings = {"bits": 4, "block_size": 32, "domain": "com.microsoft"}
    ids = net.Mod(net.ArgMax(x, axis=1, keepdims=0), np.int64(N))
    rows = net.GatherBlockQuantized(net.Reshape(levels, [N, -1]), ids, scales, **settings)
    return net.MatMulNBits(rows, levels, scales, K=K, N=N, **settings)


PRODUCTS = {
    "tied embeddings": tied,
    "int4 by block": lambda net, x: dequantized(net, x, ml_dtypes.int4, 0, 32),
    "uint4 by channel": lambda net, x: dequantized(net, x, ml_dtypes.uint4),
    "int4 by tensor": lambda net, x: dequantized(net, x, ml_dtypes.int4, None, has_zeros=False),
    "int4 with odd blocks": lambda net, x: dequantized(net, x, ml_dtypes.int4, 1, 48, (K, 511)),
    "uint8 by block": lambda net, x: dequantized(net, x, np.uint8, 0, 64),
    "int8 by channel": lambda net, x: dequantized(net, x, np.int8),
    "MatMulNBits of 4": lambda net, x: n_bits(net, x, 4, 32),
    "MatMulNBits of 8": lambda net, x: n_bits(net, x, 8, 128),
}


@pytest.mark.few(5)
@pytest.mark.quick(2)
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_saved_program_is_about_as_small_as_its_model(product, tmp_path):
    net = Net(opset=21)
    model = net.model(PRODUCTS[product](net, net.input("x", (1, K))))
    mixr.compile(model, target="cpu").save(path := tmp_path / "model.mixr")
    assert path.stat().st_size <= 1.3 * model.ByteSize()
    inputs = normal_inputs(model)
    # onnxruntime may quantize the activations too.
    assert_near(mixr.load(path).run(inputs).values(), peer(model, inputs), 1e-2)
    assert mixr.verify(model, target="cpu").passed
