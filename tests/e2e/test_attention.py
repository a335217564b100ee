import math

import numpy as np
import pytest
from programs import Graph, check, knobs, multiplies_matrices
from xdsl.dialects.builtin import StringAttr

from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, i8, i32


def operands(g, rows=70, keys=150, depth=64, width=None, dtype="f16", batch=(2,)):
    sides = (rows, depth), (keys, depth), (keys, width or depth)
    return [g.argument((*batch, *side), dtype) for side in sides]


def scores_of(g, q, k):
    scores = g.dot(q, g.swap(k))
    return g.mul(scores, g.full(shaped(q).shape[-1] ** -0.5, scores))


def attend(g, scores, v):
    return g.dot(g.softmax(scores, axis=shaped(scores).rank - 1), v)


def fused(g, device, *results, **options):
    program = check(g.text(*results), device, kernels=1, **options)
    assert all(buffer.space == "result" for buffer in program._plan.allocations)
    return program


def masked(g, scores, condition):
    return g.where(g.convert(condition, i8), g.full(-math.inf, scores), scores)


def positions(g, scores):
    shape = shaped(scores).shape
    rows, keys = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    return (g.broadcast(g.literal(index, i32), shape) for index in (rows, keys))


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    "rows, keys, depth, width",
    [
        (197, 197, 40, 40),
        (64, 128, 256, 256),
        (1, 300, 128, 128),
        (130, 1, 8, 8),
        (7, 7, 3, 3),
        (65, 129, 80, 96),
        (33, 70, 328, 300),
        (40, 50, 1, 1),
    ],
)
@pytest.mark.sampled
def test_any_lengths_and_head_sizes(rows, keys, depth, width, dtype, device):
    g = Graph()
    q, k, v = operands(g, rows, keys, depth, width, dtype)
    program = fused(g, device, attend(g, scores_of(g, q, k), v))
    if device.target != "cpu":
        is_lacking = device.target == "gfx1030" or (device.target, dtype) == ("sm_75", "bf16")
        has_instruction = dtype != "f32" or device.target.startswith("gfx9")
        assert multiplies_matrices(program) == (has_instruction and not is_lacking)


@pytest.mark.few(18)
@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("keys", [136, 197])
@pytest.mark.parametrize("bias", ["full", "heads", "keys", "rows", "transposed"])
@pytest.mark.sampled
def test_bias(bias, keys, dtype, device):
    g, shape = Graph(), (2, 2, 70, keys)
    given = {"heads": (1, 2, 70, keys), "keys": (2, 1, 1, keys), "rows": (70, 1)}.get(bias, shape)
    b = (
        g.swap(g.argument((2, 2, keys, 70), dtype))
        if bias == "transposed"
        else g.argument(given, dtype)
    )
    q, k, v = operands(g, keys=keys, dtype=dtype, batch=(2, 2))
    fused(g, device, g.relu(attend(g, g.add(scores_of(g, q, k), g.broadcast(b, shape)), v)))


@pytest.mark.quick(2)
@pytest.mark.parametrize("depth, biased", [(64, False), (64, True), (128, False)])
@pytest.mark.sampled
def test_more_tiles_than_multiprocessors(depth, biased, device, multiprocessors, tile_loops):
    g = Graph()
    q, k, v = operands(g, rows=384, keys=264, depth=depth, batch=(multiprocessors // 2 + 1,))
    scores = scores_of(g, q, k)
    if biased:
        scores = g.add(scores, g.broadcast(g.argument((384, 264)), shaped(scores).shape))
    fused(g, device, attend(g, scores, v))
    assert device.target != "sm_90a" or tile_loops == {"in turn"}


@pytest.mark.quick(2)
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1.0, 40.0])
def test_any_scale(scale, device):
    g = Graph()
    q, k, v = operands(g, depth=16)
    scores = g.dot(q, g.swap(k))
    fused(g, device, attend(g, g.mul(scores, g.full(scale, scores)), v))


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_elementwise_work_on_every_side(dtype, device):
    g = Graph()
    q, k, v = operands(g, dtype=dtype)
    scores = scores_of(g, g.relu(q), g.neg(k))
    capped = g.mul(g.tanh(g.div(scores, g.full(4, scores))), g.full(4, scores))
    kept = g.where(g.argument(shaped(scores).shape, i8), capped, g.full(-3, scores))
    out = attend(g, kept, g.abs(v))
    fused(g, device, g.mul(g.sigmoid(out), g.argument(shaped(out).shape, dtype)))


@pytest.mark.quick(2)
@pytest.mark.parametrize("swapped", ["q", "k", "v", "qkv"])
def test_operands_in_either_layout(swapped, device):
    g = Graph()
    q, k, v = (
        g.swap(g.argument((2, 48, length))) if name in swapped else g.argument((2, length, 48))
        for name, length in (("q", 72), ("k", 136), ("v", 136))
    )
    fused(g, device, g.swap(attend(g, scores_of(g, q, k), v)))


def test_heads_cut_from_one_tensor_and_merged_again(device):
    g = Graph()
    packed = g.transpose(g.reshape(g.argument((2, 100, 3 * 96)), 2, 100, 3, 3, 32), 2, 0, 3, 1, 4)
    q, k, v = (
        g.reshape(g.slice(packed, axes=[0], starts=[i], ends=[i + 1]), 2, 3, 100, 32)
        for i in range(3)
    )
    out = attend(g, scores_of(g, q, k), v)
    fused(g, device, g.reshape(g.transpose(out, 0, 2, 1, 3), 2, 100, 96))


@pytest.mark.quick(1)
def test_fourteen_arguments_bind_by_position(device):
    g, shape = Graph(), (1, 64, 64)
    arguments = [g.argument(shape) for _ in range(14)]
    order = [11, 2, 13, 10, 1, 0, 12, 3, 9, 4, 8, 5, 7, 6]
    q, k, v, *others = (arguments[i] for i in order)
    scores = scores_of(g, q, k)
    for i, x in enumerate(others[:6]):
        scores = g.add(scores, g.mul(x, g.full(0.1 * (i + 1), x)))
    out = attend(g, scores, v)
    for i, x in enumerate(others[6:]):
        out = g.sub(out, g.mul(x, g.full(0.05 * (i + 1), x)))
    fused(g, device, out)


@pytest.mark.quick(2)
@pytest.mark.parametrize("rows", [1, 5, 64])
def test_grouped_heads_read_their_own_keys(rows, device):
    g = Graph()
    q = g.argument((2, 6, rows, 32))
    k, v = (
        g.reshape(g.broadcast(g.argument((2, 2, 1, 200, 32)), (2, 2, 3, 200, 32)), 2, 6, 200, 32)
        for _ in "kv"
    )
    fused(g, device, attend(g, scores_of(g, q, k), v))


@pytest.mark.few(18)
@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("rows, keys", [(300, 300), (130, 520), (520, 130)])
@pytest.mark.parametrize("mask", ["causal", "prefix", "window", "reversed"])
@pytest.mark.sampled
def test_masks_from_positions(mask, rows, keys, dtype, device):
    g = Graph()
    q, k, v = operands(g, rows, keys, 32, dtype=dtype, batch=(1,))
    scores = scores_of(g, q, k)
    row, key = positions(g, scores)
    if mask == "reversed":  # Where rows outnumber keys, the last ones see nothing and are NaN.
        scores = masked(g, scores, g.greater(row, key))
    else:
        scores = masked(
            g, scores, g.greater(key, g.add(row, g.full(150 * (mask == "prefix"), row)))
        )
    if mask == "window":
        scores = masked(g, scores, g.greater(g.sub(row, g.full(140, row)), key))
    fused(g, device, attend(g, scores, v))


def hidden_by(mask, g, scores):
    row, key = positions(g, scores)
    later = g.greater(key, row)
    if mask == "added":
        return g.add(scores, masked(g, g.full(0, scores), later))
    if mask == "finite":  # Nothing is hidden: the later keys only weigh less.
        return g.where(g.convert(later, i8), g.full(-2, scores), scores)
    if mask == "band":  # The first and the last keys are seen, and those between are not.
        edges = (g.convert(g.greater(key, g.full(n, key)), i8) for n in (60, 530))
        return masked(g, scores, g.sub(*edges))
    if mask == "floats":
        return masked(g, scores, g.greater(g.convert(key, f32), g.convert(row, f32)))
    scores = masked(g, scores, later)
    if mask == "window":
        return masked(g, scores, g.greater(g.sub(row, g.full(400, row)), key))
    return (
        g.add(scores, g.argument(shaped(scores).shape, shaped(scores).dtype))
        if mask == "biased"
        else scores
    )


@pytest.mark.quick(1)
@pytest.mark.parametrize("mask", ["added", "finite", "band", "floats", "window", "biased"])
@pytest.mark.sampled
def test_masks_over_many_blocks(mask, device):
    g = Graph()
    q, k, v = operands(g, 712, 712, 32, batch=(6,))
    fused(g, device, attend(g, hidden_by(mask, g, scores_of(g, q, k)), v))


@pytest.mark.quick(1)
@pytest.mark.parametrize("depth", [64, 128])
def test_uneven_tiles_are_each_computed_once(depth, device, multiprocessors, tile_loops):
    g = Graph()
    q, k, v = operands(g, 390, 390, depth, batch=(multiprocessors // 3 + 3,))
    fused(g, device, attend(g, hidden_by("causal", g, scores_of(g, q, k)), v))
    assert device.target != "sm_90a" or tile_loops == {"table"}


@pytest.mark.quick(1)
def test_grouped_heads_under_a_causal_mask(device):
    g = Graph()
    q = g.argument((2, 3, 300, 32))
    k, v = (g.broadcast(g.argument((2, 1, 300, 32)), (2, 3, 300, 32)) for _ in "kv")
    fused(g, device, attend(g, hidden_by("causal", g, scores_of(g, q, k)), v))


@pytest.mark.quick(2)
@pytest.mark.parametrize("mask", ["causal", "added", "floats"])
def test_hidden_blocks_are_not_read(mask, device, multiprocessors):
    g = Graph()
    q, k, v = operands(g, 64, 600, 32, batch=(multiprocessors // 2 + 4,))
    program = device.compile(g.text(attend(g, hidden_by(mask, g, scores_of(g, q, k)), v)))
    inputs = [np.ones(shaped(x).shape, np.float16) for x in (q, k, v)]
    assert (first_hidden := max(256, knobs(program)["block_n"])) < 600
    inputs[2][:, first_hidden:] = np.nan
    assert (program(*inputs)[0] == 1).all()


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("rows, mask", [(1, None), (20, "causal"), (70, "biased"), (3, "band")])
@pytest.mark.sampled
def test_few_tiles_split_their_keys_over_a_cluster(rows, mask, dtype, device):
    g = Graph()
    q, k, v = operands(g, rows, 3001, 64, dtype=dtype, batch=(1,))
    scores = scores_of(g, q, k)
    result = attend(g, hidden_by(mask, g, scores) if mask else scores, v)
    if mask in ("causal", "biased"):  # These hide nearly all keys, so the default has no split.
        result.owner.attributes["perf_config"] = StringAttr("v1:sm_90a:attention:split_kv=4")
    program = fused(g, device, result)
    assert device.target != "sm_90a" or "barrier.cluster" in program.kernels[0].assembly


def test_key_length_given_at_run_time(device):
    g = Graph()
    q, k, v = operands(g, rows=1, keys=400, batch=(3,))
    scores = scores_of(g, q, k)
    length = g.broadcast(g.argument((3, 1, 1), i32), (3, 1, 400))
    out = attend(g, masked(g, scores, g.greater([*positions(g, scores)][1], length)), v)
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shaped(x).shape).astype(np.float16) for x in (q, k, v)]
    fused(g, device, out, inputs=[*inputs, np.array([0, 130, 399], np.int32).reshape(3, 1, 1)])


@pytest.mark.quick(1)
@pytest.mark.parametrize("width", [64, 300])
def test_spelled_out_softmax_in_f32_with_log_sum_exp(width, device):
    g = Graph()
    q, k, v = operands(g, width=width, batch=(2, 2))
    scores = g.reshape(g.convert(scores_of(g, q, k), f32), 4, 70, 150)
    top = g.reduce_max(scores, axes=[2])
    weights = g.exp(g.sub(scores, g.broadcast(top, (4, 70, 150))))
    total = g.reduce_sum(weights, axes=[2])
    log_sum = g.add(g.log(total), top)
    weights = g.reshape(g.convert(g.mul(weights, g.recip(total)), f16), 2, 2, 70, 150)
    fused(g, device, g.dot(weights, v), g.reshape(log_sum, 280))


def test_keys_split_as_in_flash_decoding(device):
    g = Graph()
    q = g.broadcast(g.argument((3, 1, 20, 32)), (3, 2, 20, 32))
    k, v = (g.reshape(g.argument((3, 160, 32)), 3, 2, 80, 32) for _ in "kv")
    fused(g, device, attend(g, scores_of(g, q, k), v))


def test_scores_from_integers(device):
    g = Graph()
    scores = g.quant_dot(g.argument((2, 70, 64), i8), g.argument((2, 64, 90), i8), dtype=i32)
    scores = g.dequantizelinear(scores, g.literal(0.01, f16))
    fused(g, device, attend(g, scores, g.argument((2, 90, 32))))


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_two_dots_with_no_softmax(dtype, device):
    g = Graph()
    q, k, v = operands(g, dtype=dtype)
    fused(g, device, g.dot(g.exp(g.mul(scores := scores_of(g, q, k), g.full(0.25, scores))), v))


@pytest.mark.quick(1)
def test_weights_that_are_also_a_result(device):
    g = Graph()
    q, k, v = operands(g)
    weights = g.softmax(scores_of(g, q, k), axis=2)
    check(g.text(g.dot(weights, v), weights), device)


def test_softmax_over_the_rows_is_not_attention(device):
    g = Graph()
    q, k, v = operands(g, rows=40, keys=40)
    check(g.text(g.dot(g.softmax(scores_of(g, q, k), axis=1), v)), device, kernels=3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_padding_after_the_last_key_has_no_weight(dtype, device):
    g = Graph()
    q, k, v = operands(g, 1, 37, 1, dtype=f"f{8 * np.dtype(dtype).itemsize}", batch=())
    program = device.compile(g.text(attend(g, g.dot(q, g.swap(k)), v)))
    (out,) = program(
        np.ones((1, 1), dtype), np.full((37, 1), -20, dtype), np.arange(37, dtype=dtype)[:, None]
    )
    assert out == pytest.approx(18, rel=1e-3)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_huge_finite_mask_is_a_number_and_an_infinite_one_gives_nan(dtype, device):
    g = Graph()
    q, k, v = operands(g, 3, 2, 1, dtype=dtype, batch=())
    mask = g.literal([[0, -3e38], [-3e38, -3e38], [-np.inf, -np.inf]], shaped(q).dtype)
    program = device.compile(g.text(attend(g, g.add(g.dot(q, g.swap(k)), mask), v)))
    host = shaped(q).dtype.numpy
    (out,) = program(np.zeros((3, 1), host), np.zeros((2, 1), host), np.array([[2], [6]], host))
    np.testing.assert_array_equal(out.astype(np.float32), [[2], [4], [np.nan]])


@pytest.mark.quick(2)
@pytest.mark.parametrize("scores", ["flat", "peaked", "rising", "falling", "masked at first"])
def test_a_lazy_shift_is_as_accurate_as_the_maximum(scores, device):
    random, keys = np.random.default_rng(0), 2100
    ramp = np.linspace(0, 300, keys)
    bias = {
        "rising": ramp,
        "falling": -ramp,
        "masked at first": np.where(ramp > 200, -np.inf, -500),
    }
    shapes = (64, 32), (keys, 32), (keys, 32)
    q, k, v = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    q, bias = q / np.float16(1 if scores == "peaked" else 8), np.float32(bias.get(scores, 0 * ramp))
    weights = q.astype(np.float64) @ k.T + bias
    weights = np.exp(weights - weights.max(1, keepdims=True))
    exact = weights / weights.sum(1, keepdims=True) @ v

    def run(pinned):
        g, pin = Graph(), pinned and f"v1:{device.target}:attention:{pinned}"
        q_, k_, v_ = map(g.argument, shapes)
        x = g.add(
            g.convert(g.dot(q_, g.swap(k_)), "f32"),
            g.broadcast(g.argument([keys], "f32"), (64, keys)),
        )
        text = g.text(g.dot(g.convert(g.softmax(x, axis=1), "f16"), v_, perf_config=pin))
        program = device.compile(text)
        return knobs(program), np.linalg.norm(program(q, k, v, bias)[0] - exact)

    eager = {"cpu": None, "sm_90a": "split_kv=1,block_n=64,lazy_rescale=0"}.get(
        device.target, "block_n=64,lazy_rescale=0"
    )
    chosen, error = run(eager)
    assert 1.1 * error < 1e-2 * np.linalg.norm(exact)
    if device.target != "cpu":  # The CPU always shifts by the maximum.
        lazy = chosen | {"lazy_rescale": 1}
        used, lazy_error = run(",".join(f"{name}={value}" for name, value in lazy.items()))
        assert used == lazy != chosen and lazy_error <= 1.1 * error
