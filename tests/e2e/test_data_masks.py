"""Attention skips the blocks of keys that data hide. NaN in their values shows whether one was read."""

import math

import numpy as np
import pytest
from open_sizes import B, S, T, compile_open
from programs import Device, check

from mixr.algebra.hints import SizeRange
from mixr.dtypes import bf16, f16, f32, i32, i64
from mixr.frontend import mlir
from mixr.frontend.builder import block_masks
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.attention import (
    compute_scores,
    scaled_dot_product_attention,
    weigh_values,
)
from mixr.frontend.builder.block_masks import ListedBlocks, apply_block_mask
from mixr.frontend.builder.tensors import BY_NUMPY, TensorBuilder
from mixr.schedules.gpu.common import kv_blocks

DEPTH, REACH = 16, 384
"""No kernel's tile or block is longer than `REACH`."""


def draw_operands(queries, keys, batch=2, heads=2, kv_heads=2):
    rng = np.random.default_rng(0)
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [rng.normal(size=(batch, *shape, DEPTH)).astype(np.float16) for shape in shapes]


def attend(builder, operands, data, make_mask):
    q, k, v = operands
    shape = (*q.shape[:3], k.shape[2])
    mask = make_mask(shape, builder.iota(shape, 2), builder.iota(shape, 3), *data)
    return scaled_dot_product_attention(q, k, v, mask, shares_heads=True).value


def check_mask(device, operands, data, make_mask, pin=None, kernels=1):
    builder = TensorBuilder()
    arguments = [builder.argument(x.shape, BY_NUMPY[x.dtype]) for x in (*operands, *data)]
    result = attend(builder, arguments[:3], arguments[3:], make_mask)
    attributes = {"perf_config": f"v1:sm_90a:attention:{pin}"} if pin else {}
    if pin and device.target != "sm_90a":
        pytest.skip("the pin is for Hopper")
    text = mlir.text_of(builder.graph.module("test", [result], **attributes))
    data = [x.view(np.uint8) if x.dtype == bool else x for x in data]
    return check(text, device, kernels, inputs=[*operands, *data])


def assert_never_reads(program, operands, data, keys):
    q, k, v = operands
    data = [x.view(np.uint8) if x.dtype == bool else x for x in data]
    spoiled = v.copy()
    spoiled[:, :, keys] = math.nan
    np.testing.assert_equal(program(q, k, spoiled, *data), program(q, k, v, *data))


def list_blocks(chosen, rng):
    """List the true entries of each row in a random order, before indices that do not count."""
    indices = np.argsort(rng.random(chosen.shape) - chosen, axis=-1).astype(np.int32)
    return [chosen.sum(-1, dtype=np.int32), indices]


def draw_block_mask(batch, queries, keys, size):
    rng = np.random.default_rng(1)
    states = rng.integers(0, 3, (*batch, -(-queries // size[0]), -(-keys // size[1])))
    states[..., REACH // size[1] :][..., : -(-3 * REACH // size[1])] *= keys < 4 * REACH
    states[0, 0, 0] *= states.shape[2] == 1
    return list_blocks(states == 1, rng) + list_blocks(states == 2, rng)


def mask_by_blocks(size):
    def make_mask(shape, query, key, *lists):
        is_visible = ((query + key) & 3) > 0
        return apply_block_mask(
            shape, size, ListedBlocks(*lists[:2]), ListedBlocks(*lists[2:]), is_visible
        )

    return make_mask


@pytest.mark.few(2)
@pytest.mark.parametrize(
    "queries, keys, size, batch, kv_heads, pin",
    [
        (256, 512, (128, 128), (1, 1), 2, None),
        (200, 333, (64, 32), (2, 2), 1, None),
        (130, 450, (100, 100), (2, 1), 2, None),
        (300, 600, (256, 256), (1, 2), 1, None),
        (3, 1600, (128, 128), (2, 1), 1, None),
        (256, 512, (128, 128), (2, 1), 2, "block_m=192,block_n=96,split_kv=1"),
        (256, 500, (64, 64), (2, 1), 2, "block_m=64,block_n=64,split_kv=1"),
        (40, 1600, (16, 16), (1, 1), 2, "block_n=32,split_kv=1"),
        (64, 1600, (32, 128), (2, 1), 2, "block_m=64,split_kv=4"),
        (64, 1600, (32, 128), (2, 1), 2, "parts=3"),
        (130, 333, (64, 64), (2, 1), 2, "warps=4"),
    ],
)
def test_a_block_mask(queries, keys, size, batch, kv_heads, pin, device, request):
    if queries > 64:
        request.getfixturevalue("multiprocessors")
    operands = draw_operands(queries, keys, kv_heads=kv_heads)
    data = draw_block_mask(batch, queries, keys, size)
    program = check_mask(device, operands, data, mask_by_blocks(size), pin, kernels=2)
    if keys >= 4 * REACH:
        assert_never_reads(program, operands, data, slice(2 * REACH, 3 * REACH))


@pytest.mark.few(1)
def test_a_large_block_mask_is_scattered(device, monkeypatch):
    monkeypatch.setattr(block_masks, "MAX_SEARCHED", 0)
    data = draw_block_mask((2, 1), 100, 300, (32, 64))
    check_mask(device, draw_operands(100, 300), data, mask_by_blocks((32, 64)), kernels=None)


def mask_by_length(shape, query, key, lengths):
    return key.to(i64) < lengths.reshape(-1, 1, 1, 1)


def mask_by_position(shape, query, key, positions):
    return key <= positions.reshape(-1, 1)


def mask_by_window(shape, query, key, pasts):
    position = query.to(i64) + pasts.reshape(-1, 1, 1, 1)
    return ~(position < key.to(i64)) & (key.to(i64) > position - 300)


def mask_by_padding(shape, query, key, is_token):
    return is_token.reshape(-1, 1, 1, shape[3]) & (key <= query + 300)


def mask_by_document(shape, query, key, documents, starts):
    """The start of a query's document is a true gather, and is stored once for each query."""
    start = starts.op("gather", documents.take_run(0, 0, shape[2]), axis=0)
    return (key >= start.reshape(-1, 1)) & (documents < 3)


EDGE_CASES = {
    "length": (mask_by_length, 1, [np.int64([0, 385])]),
    "whole blocks": (mask_by_length, 70, [np.int64([256, -5])]),
    "position": (mask_by_position, 3, [np.int32([400, 2, 129])]),
    "prefill": (mask_by_position, 150, [np.arange(150, dtype=np.int32) + 250]),
    "window": (mask_by_window, 5, [np.int64([440, 17])]),
}


@pytest.mark.few(2)
@pytest.mark.parametrize("pin", [None, "split_kv=1", "split_kv=4", "parts=2", "warps=4"])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_keys_past_a_length_are_not_read(case, pin, device):
    make_mask, queries, data = EDGE_CASES[case]
    operands = draw_operands(queries, 1100, heads=4)
    program = check_mask(device, operands, data, make_mask, pin)
    assert_never_reads(program, operands, data, slice(640, None) if pin else slice(850, None))
    assert len(program.kernels) == 1 or pin in (None, "parts=2")


@pytest.mark.few(1)
@pytest.mark.parametrize("lengths", [[1100, 1099], [2**62, -(2**63)], [1024, 1025]])
def test_a_length_may_reach_the_end(lengths, device):
    check_mask(device, draw_operands(1, 1100), [np.int64(lengths)], mask_by_length)


SAMPLED_CASES = {
    "padding": (mask_by_padding, [np.arange(1100) < np.c_[[390, 0]]], 1),
    "documents": (
        mask_by_document,
        [np.arange(1100, dtype=np.int32) // 130, np.int32([0, 130])],
        2,
    ),
    "matrix": (lambda shape, query, key, mask: mask, [np.tri(140, 1100, 260, bool)], 1),
}


@pytest.mark.few(1)
@pytest.mark.parametrize("case", SAMPLED_CASES)
def test_any_other_mask_is_sampled(case, device, multiprocessors, monkeypatch):
    monkeypatch.setattr(kv_blocks, "MIN_LISTED_SCORES", 0)
    make_mask, data, kernels = SAMPLED_CASES[case]
    operands = draw_operands(140, 1100, heads=4, kv_heads=4)
    program = check_mask(device, operands, data, make_mask, kernels=kernels)
    assert_never_reads(program, operands, data, slice(850, None))


@pytest.mark.few(1)
@pytest.mark.parametrize("target", ["cpu", "sm_90a", "sm_80"])
@pytest.mark.parametrize("kind", ["blocks", "length"])
def test_open_axes(kind, target):
    def build(g):
        symbols = {"B": B, "S": S, "T": T}
        builder = TensorBuilder(Assumptions(symbols, dict.fromkeys(symbols, SizeRange())))
        builder.graph = g
        operands = [builder.argument((B, 2, n, DEPTH), f16) for n in (S, T, T)]
        if kind == "length":
            return attend(builder, operands, [builder.argument((B,), i64)], mask_by_length)
        shape = 1, 1, (S + 63) // 64, (T + 127) // 128
        lists = [builder.argument(shape[:rank], i32) for rank in (3, 4, 3, 4)]
        return attend(builder, operands, lists, mask_by_blocks((64, 128)))

    program = compile_open(build, target, simulate=target != "cpu")
    for queries, keys in (70, 1600), (1, 5), (130, 256):
        q, k, v = operands = draw_operands(queries, keys)
        if kind == "length":
            data = [np.int64([300, 3])]
            mask = np.arange(keys) < data[0].reshape(2, 1, 1, 1)
        else:
            data = draw_block_mask((1, 1), queries, keys, (64, 128))
            rows, columns = np.indices((queries, keys))
            partial, full = (
                (np.argsort(at[0, 0]) < n[0, 0, :, None])[rows // 64, columns // 128]
                for n, at in (data[:2], data[2:])
            )
            mask = full | (partial & ((rows + columns) % 4 > 0))
        weights = np.exp(np.float32(q) @ np.float32(k).swapaxes(2, 3) / 4) * mask
        expected = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        np.testing.assert_allclose(program(*operands, *data)[0], expected, atol=3e-3)
        if keys >= 4 * REACH:
            assert_never_reads(program, operands, data, slice(2 * REACH, 3 * REACH))


def write_scores(modify, dtype, *extra, pin=None):
    builder = TensorBuilder()
    q, k, v = (builder.argument((1, 2, n, DEPTH), dtype) for n in (70, 300, 300))
    scores = compute_scores(q, k)
    positions = (builder.iota(scores.shape, axis) for axis in (2, 3))
    scores = modify(scores, *positions, *(builder.argument(shape, f32) for shape in extra))
    attributes = {"perf_config": pin} if pin else {}
    return mlir.text_of(
        builder.graph.module("test", [weigh_values(scores, v).result.value], **attributes)
    )


def look_up_distance(scores, query, key, table):
    return scores + table.op(
        "gather", (query - key).op("max", -8).op("min", 8).reshape(70, 300) + 8, axis=1
    )


SCORES = {
    "soft cap": (
        lambda x, query, key: (key <= query + 200).select((x / 3).op("tanh") * 3, -math.inf),
    ),
    "soft cap and bias": (lambda x, query, key, bias: (x * 0.02).op("tanh") * 50 + bias, (300,)),
    "alibi": (lambda x, query, key, slopes: x + (key - query).to(f32) * slopes, (2, 1, 1)),
    "gathered bias": (look_up_distance, (2, 17)),
}


@pytest.mark.few(2)
@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@pytest.mark.parametrize("case", SCORES)
def test_a_modified_score_is_one_kernel(case, dtype, device):
    modify, *extra = SCORES[case]
    check(write_scores(modify, dtype, *extra), device, kernels=1)


@pytest.mark.few(1)
@pytest.mark.parametrize("pin", ["lazy_rescale=1", "split_kv=2", "warps=4"])
@pytest.mark.parametrize("size", [1e4, 5e8, 2.0**29, 6e8, 1e12, 3e38])
def test_huge_scores_in_bf16_keep_their_weights(size, pin):
    pin = f"v1:sm_90a:attention:{pin}"
    text = write_scores(lambda x, query, key, bias: x + bias, bf16, (70, 300), pin=pin)
    bias = np.float32(size * np.linspace(-1, 1, 70))[:, None] - np.float32(size / 10) * np.ones(300)
    bias[:, [7, 290]] += size / 20
    zeros, values = (
        np.zeros((1, 2, 300, DEPTH), bf16.numpy),
        draw_operands(70, 300, 1)[2].astype(bf16.numpy),
    )
    (result,) = Device("sm_90a", True).compile(text)(
        zeros[:, :, :70], zeros, values, np.float32(bias)
    )
    expected = np.float32(values)[:, :, [7, 290]].mean(2, keepdims=True)
    np.testing.assert_allclose(np.float32(result), expected.repeat(70, 2), rtol=0.012)
