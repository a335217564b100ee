"""The builder's scaled dot-product attention is one kernel, and gives zeros where a row sees no key."""

import numpy as np
import pytest
from open_sizes import B, S, T, check_sizes, compile_open
from programs import check, knobs

from mixr.algebra.hints import SizeRange
from mixr.dtypes import DTYPES, f16, i1
from mixr.frontend import mlir
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.attention import scaled_dot_product_attention
from mixr.frontend.builder.tensors import TensorBuilder


def write_attention(shapes, mask_type=None, dtype=f16, attributes=None, **settings):
    builder = TensorBuilder()
    types = dtype, dtype, dtype, mask_type
    result = scaled_dot_product_attention(*map(builder.argument, shapes, types), **settings)
    return mlir.text_of(
        builder.graph.module("test", [builder.value_of(result)], **attributes or {})
    )


@pytest.mark.few(2)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("is_boolean", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_wholly_masked_row_is_zero_and_a_nan_stays(dtype, is_boolean, is_causal, device):
    dtype, shapes = DTYPES[dtype], [(2, 4, 9, 16), (2, 2, 150, 16), (1, 2, 150, 8), (9, 150)]
    mask_type = i1 if is_boolean else dtype
    text = write_attention(shapes, mask_type, dtype, is_causal=is_causal, shares_heads=True)
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape).astype(dtype.numpy) for shape in shapes[:3])
    visible = rng.random(shapes[3]) < 0.7
    visible[3], visible[5, 0], q[0, 0, 5] = False, True, np.nan
    mask = visible.view(np.uint8) if is_boolean else np.where(visible, 0, -np.inf).astype(q.dtype)
    (result,) = check(text, device, kernels=1, inputs=[q, k, v, mask])(q, k, v, mask)
    assert (result[:, :, 3] == 0).all() and np.isnan(result[0, 0, 5]).all()


@pytest.mark.few(2)
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 3)],
        [(2, 1, 3, 5, 8), (1, 2, 3, 7, 8), (3, 7, 8)],
        [(2, 1, 8), (2, 1, 8), (2, 1, 8)],
        [(2, 5, 8), (2, 0, 8), (2, 0, 8)],
    ],
)
def test_the_batch_has_any_rank(shapes, device):
    check(write_attention(shapes, is_causal=True), device)


@pytest.mark.few(1)
@pytest.mark.parametrize("pin", ["lazy_rescale=1", "parts=2", "unfused=1"])
def test_each_form_tells_a_masked_row_from_nan(pin, device):
    if device.target != "sm_90a":
        pytest.skip("the pins are for Hopper")
    shapes = [(1, 4, 64), (1, 512, 64), (1, 512, 64), (4, 512)]
    attributes = {"perf_config": f"v1:sm_90a:attention:{pin}"}
    program = device.compile(write_attention(shapes, f16, attributes=attributes))
    mask = np.full(shapes[3], -np.inf, np.float16)
    mask[1, 3], mask[2, 3] = np.nan, 0
    (result,) = program(*(np.ones(shape, np.float16) for shape in shapes[:3]), mask)
    np.testing.assert_equal(result[0, :, 0], [0, np.nan, 1, 0])
    assert knobs(program)[pin.split("=")[0]]


@pytest.mark.few(1)
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_open_axes(target):
    def build(g):
        builder = TensorBuilder(
            Assumptions({"B": B, "S": S, "T": T}, dict.fromkeys("BST", SizeRange()))
        )
        builder.graph = g
        q, k, v = (builder.argument((B, n, m, 16), f16) for n, m in ((4, S), (2, T), (2, T)))
        mask = builder.argument((B, 1, 1, T), i1)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=True, shares_heads=True).value

    program = compile_open(build, target, simulate=target != "cpu")
    check_sizes(program, {"B": 2, "S": 5, "T": 140})
