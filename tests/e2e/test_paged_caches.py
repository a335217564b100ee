"""Attention reads a paged cache through its table, in its one kernel."""

import numpy as np
import pytest
from programs import Device, check

from mixr.dtypes import f16, f32, i32
from mixr.frontend import mlir
from mixr.frontend.builder.attention import scaled_dot_product_attention
from mixr.frontend.builder.tensors import TensorBuilder

HOPPER = Device("sm_90a", simulate=True)


def make_problem(page, pages, queries=1, depth=64, heads_first=False, dtype=f16):
    """Two sequences share a pool. Each has four heads of queries, and two of keys."""
    builder, count = TensorBuilder(), 2 * pages + 1
    shape = (count, 2, page, depth) if heads_first else (count, page, 2, depth)
    q = builder.argument((2, 4, queries, depth), dtype)
    pools = [builder.argument(shape, dtype) for _ in "kv"]
    table, lengths = builder.argument((2, pages), i32), builder.argument((2, 1, 1, 1), i32)
    order = (0, 2, 1, 3, 4) if heads_first else (0, 3, 1, 2, 4)
    k, v = (
        builder.op("gather", pool, table, axis=0).transpose(*order).reshape(2, 2, -1, depth)
        for pool in pools
    )
    keys = builder.iota((2, 1, 1, page * pages), 3).to(i32)
    result = scaled_dot_product_attention(q, k, v, keys < lengths, shares_heads=True)
    rng = np.random.default_rng(page)
    inputs = [rng.normal(size=x.shape).astype(dtype.numpy) for x in (q, *pools)]
    inputs.append(rng.permutation(np.arange(1, count, dtype=np.int32)).reshape(2, pages))
    inputs.append(np.array([page * pages, page + 3], np.int32).reshape(2, 1, 1, 1))
    return mlir.text_of(builder.graph.module("test", [result.value])), inputs


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "sizes",
    [
        {"page": 16, "pages": 19},
        {"page": 256, "pages": 2, "heads_first": True, "depth": 128},
        {"page": 24, "pages": 7, "queries": 70, "depth": 32},
        {"page": 5, "pages": 30, "depth": 16},
        {"page": 32, "pages": 3, "queries": 3, "depth": 24, "dtype": f32},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_a_paged_cache_is_never_copied(sizes, device):
    text, inputs = make_problem(**sizes)
    for pool in inputs[1:3]:  # No table lists page 0, where a tile that overhangs would look.
        pool[0] = np.nan
    check(text, device, kernels=1, inputs=inputs)


def test_hopper_loads_pages_by_tma_and_skips_those_past_a_length():
    text, inputs = make_problem(page=64, pages=8)
    inputs[4][:] = 70
    program = check(text, HOPPER, kernels=1, inputs=inputs)
    assert len([x for x in program._plan.launches[0].arguments if hasattr(x, "box")]) >= 3
    expected = program(*inputs)
    inputs[2][inputs[3][:, 4:]] = np.nan
    np.testing.assert_equal(program(*inputs), expected)
