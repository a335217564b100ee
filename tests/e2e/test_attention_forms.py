"""An attention gives the same with its bias packed, with its scores stored, and in either main loop."""

import numpy as np
import pytest
from programs import Device, Graph, check, knobs
from test_attention import attend, masked, operands, positions, scores_of

import mixr
from mixr.dtypes import i8
from mixr.frontend import mlir


def pinned(g, result, device, pin):
    config = f"v1:{device.target}:attention:{pin}"
    return mlir.text_of(g.module("test", [result], perf_config=config))


@pytest.fixture
def chip(device):
    return pytest.skip("this is for GPUs") if device.target == "cpu" else device


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)])
def test_a_constant_bias_is_packed_once(order, dtype, chip):
    g = Graph()
    q, k, v = operands(g, 49, 77, 32, dtype=dtype, batch=(2, 3))
    stored = np.array([3, 49, 77])[np.argsort(order)]
    table = g.literal(np.random.default_rng(0).normal(size=stored), q.type.dtype)
    scores = g.add(scores_of(g, q, k), g.broadcast(g.transpose(table, *order), (2, 3, 49, 77)))
    program = check(g.text(attend(g, scores, v)), chip, kernels=1)
    assert knobs(program)["packing"] == 1
    assert (len(program.kernels), len(program._plan.init_launches)) == (1, 1)


@pytest.mark.parametrize("batch, launches", [(1, 1), (32, 2)])
def test_a_bias_that_may_change_is_packed_only_if_a_batch_shares_it(batch, launches):
    g = Graph()
    q, k, v = operands(g, 197, 197, 64, batch=(batch, 12))
    bias = g.broadcast(g.argument((12, 197, 197)), (batch, 12, 197, 197))
    text = g.text(attend(g, g.add(scores_of(g, q, k), bias), v))
    assert len(mixr.compile(text, "sm_90a", simulate=True).kernels) == launches


@pytest.mark.quick(3)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize(
    "sizes", [(32, 32, 300, 250), (12, 13, 70, 90), (1, 50, 8, 1), (9, 1, 8, 8)]
)
def test_unfused(sizes, softmax, dtype, chip):
    g = Graph()
    q, k, v = operands(g, *sizes, dtype=dtype)
    scores = scores_of(g, q, k)
    result = g.relu(attend(g, scores, v) if softmax else g.dot(g.tanh(scores), v))
    program = check(pinned(g, result, chip, "unfused=1"), chip, kernels=1)
    assert len(program.kernels) >= 2 + softmax


@pytest.mark.quick(1)
@pytest.mark.sampled
def test_a_row_that_is_wholly_masked_is_nan_when_unfused(chip):
    g = Graph()
    q, k, v = operands(g, 20, 20, 16)
    rows, keys = positions(g, scores := scores_of(g, q, k))
    hidden = g.greater(g.add(keys, g.full(1, keys)), rows)
    program = check(pinned(g, attend(g, masked(g, scores, hidden), v), chip, "unfused=1"), chip)
    (result,) = program(*[np.ones((2, 20, 16), np.float16)] * 3)
    assert np.isnan(result[:, 0]).all() and (result[:, 1:] == 1).all()


@pytest.mark.parametrize(
    "batch, sizes, unfused", [(96, (32, 32, 3136, 3136), True), (96, (512, 512, 64, 64), False)]
)
def test_attention_over_channels_is_unfused(batch, sizes, unfused):
    g = Graph()
    q, k, v = operands(g, *sizes, batch=(batch,))
    program = mixr.compile(g.text(attend(g, scores_of(g, q, k), v)), "sm_90a", simulate=True)
    assert ("unfused" in knobs(program)) == unfused


@pytest.mark.parametrize(
    "pin, complaint",
    [("unfused=2", "may have unfused=1"), ("unfused=1,parts=2", "and then no parts")],
)
def test_a_pin_asks_for_one_split(pin, complaint):
    g = Graph()
    q, k, v = operands(g)
    config = f"v1:sm_90a:attention:{pin}"
    module = g.module("test", [attend(g, scores_of(g, q, k), v)], perf_config=config)
    with pytest.raises(mixr.Error, match=complaint):
        mixr.compile(mlir.text_of(module), "sm_90a")


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("pin", ["warps=4", "split_kv=1"])
def test_causal_attention_with_padding_in_both_of_hoppers_main_loops(pin, device):
    if device.target != "sm_90a":
        pytest.skip("only Hopper has both")
    g = Graph()
    q, k, v = operands(g, 300, 300, 32)
    rows, keys = positions(g, scores := scores_of(g, q, k))
    padding = g.broadcast(g.greater(*(g.argument((2, 1, 300)) for _ in "ab")), (2, 300, 300))
    hidden = g.bitwise_or(g.convert(g.greater(keys, rows), i8), g.convert(padding, i8))
    scores = g.add(scores, g.where(hidden, g.full(-65504, scores), g.full(0, scores)))
    check(pinned(g, attend(g, scores, v), device, pin), device, kernels=1)


def test_small_unfused_weights_count_where_subnormals_are_flushed():
    g, chip = Graph(), Device("gfx90a", True)
    q, k, v = operands(g, 16, 256, 16, batch=(1,))
    program = chip.compile(pinned(g, attend(g, g.dot(q, g.swap(k)), v), chip, "unfused=1"))
    queries, keys = np.zeros((1, 16, 16), np.float16), np.zeros((1, 256, 16), np.float16)
    queries[..., 0], keys[0, 0, 0] = 1, 9.8
    assert (program(queries, keys, np.ones_like(keys))[0] == 1).all()


@pytest.mark.parametrize("more, launches", [(",stages=4,lazy=0", 1), ("", 2)])
def test_a_pin_of_every_other_knob_packs_no_bias(more, launches):
    g, chip = Graph(), Device("sm_90a", True)
    q, k, v = operands(g, 197, 197, 64, batch=(32, 12))
    bias = g.broadcast(g.argument((12, 197, 197)), (32, 12, 197, 197))
    result = attend(g, g.add(scores_of(g, q, k), bias), v)
    text = pinned(g, result, chip, f"rows=128,keys=64,columns=64,depth=64,split=1{more}")
    assert len(mixr.compile(text, "sm_90a", simulate=True).kernels) == launches


def test_a_long_window_at_the_end_of_far_more_keys_is_split():
    g = Graph()
    q, k, v = operands(g, 128, 32768, 128, batch=(1,))
    rows, keys = positions(g, scores := scores_of(g, q, k))
    hidden = g.greater(g.add(rows, g.full(32768 - 128 - 4096, rows)), keys)
    program = mixr.compile(g.text(attend(g, masked(g, scores, hidden), v)), "sm_80", simulate=True)
    assert knobs(program)["parts"] >= 32


def test_layers_that_share_a_bias_share_its_copy():
    g, chip = Graph(), Device("sm_90a", True)
    x, k, v = operands(g, 49, 77, 32, batch=(2, 3))
    table = g.literal(np.random.default_rng(0).normal(size=(3, 49, 77)), x.type.dtype)
    for _ in range(3):
        x = attend(g, g.add(scores_of(g, x, k), g.broadcast(table, (2, 3, 49, 77))), v)
    assert len(check(g.text(x), chip, kernels=3)._plan.init_launches) < 3
