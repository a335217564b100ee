import numpy as np
import pytest
from programs import Device, Graph, check, multiplies_matrices

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f16, f32, i8, i32
from mixr.schedules.gpu.common.mma import Fma
from mixr.schedules.gpu.hopper import gemm as hopper_contract


def matrix(g, shape, dtype, swapped):
    return (
        g.swap(g.argument((*shape[:-2], shape[-1], shape[-2]), dtype))
        if swapped
        else g.argument(shape, dtype)
    )


def uses_tensor_cores(program):
    """A CPU has none, and nor has RDNA 2."""
    return program.target in ("cpu", "gfx1030") or multiplies_matrices(program)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    "m, n, k",
    [
        (128, 256, 128),
        (197, 131, 77),
        (136, 40, 200),
        (16, 300, 520),
        (1, 90, 333),
        (300, 1, 64),
        (2, 2, 2),
        (900, 2, 5),
        (30, 30, 1),
    ],
)
@pytest.mark.sampled
def test_dot(m, n, k, dtype, device):
    g = Graph()
    check(
        g.text(g.dot(g.argument((2, m, k), dtype), g.argument((2, k, n), dtype))), device, kernels=1
    )


@pytest.mark.few(20)
@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32", "i8"])
@pytest.mark.parametrize("swapped", ["", "a", "b", "ab", "c", "abc"])
def test_dot_in_every_layout(swapped, dtype, device):
    g = Graph()
    a, b = matrix(g, (144, 96), dtype, "a" in swapped), matrix(g, (96, 208), dtype, "b" in swapped)
    c = g.quant_dot(a, b, dtype=i32) if dtype == "i8" else g.dot(a, b)
    program = check(g.text(g.swap(c) if "c" in swapped else c), device, kernels=1)
    assert dtype == "f32" or uses_tensor_cores(program)


@pytest.mark.quick(3)
@pytest.mark.parametrize("dtype", ["f64", "i32", "si8", "ui8", "i64", "si16"])
def test_dot_of_other_types(dtype, device):
    g = Graph()
    check(
        g.text(g.dot(g.argument((70, 50), dtype), g.argument((50, 45), dtype))), device, kernels=1
    )


def test_more_tiles_than_multiprocessors(device, multiprocessors, tile_loops):
    g, (m, n) = Graph(), (408, 520) if device.simulate or device.target == "cpu" else (4400, 4104)
    check(g.text(g.dot(g.argument((m, 136)), g.argument((136, n)))), device, kernels=1)
    assert device.target != "sm_90a" or tile_loops == {"in turn"}


@pytest.mark.quick(2)
@pytest.mark.parametrize("batch", [(), (1, 1)])
def test_a_shared_right_operand(batch, device):
    g = Graph()
    check(
        g.text(g.dot(g.argument((3, 2, 50, 32)), g.argument((*batch, 32, 72)))), device, kernels=1
    )


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_bias_and_gelu_join_the_dot(dtype, device):
    g = Graph()
    x = g.dot(g.argument((150, 64), dtype), g.swap(g.argument((200, 64), dtype)))
    x = g.add(g.mul(x, g.full(0.125, x)), g.broadcast(g.argument([200], dtype), (150, 200)))
    gate = g.add(g.erf(g.mul(x, g.full(0.7071, x))), g.full(1, x))
    check(g.text(g.mul(g.mul(x, g.full(0.5, x)), gate)), device, kernels=1)


@pytest.mark.quick(2)
@pytest.mark.parametrize("views", ["heads", "uneven", "slice", "repeat"])
def test_views_after_the_dot_join_it(views, device):
    g = Graph()
    c = g.dot(g.argument((256, 32)), g.argument((32, 192)))
    if views == "heads":
        c = g.transpose(g.reshape(c, 2, 128, 3, 64), 0, 2, 1, 3)
    elif views == "uneven":
        c = g.swap(g.reshape(c, 384, 128))
    elif views == "slice":
        c = g.slice(c, axes=[0, 1], starts=[3, 65], ends=[200, 190])
    else:
        c = g.broadcast(g.reshape(c, 256, 1, 192), (256, 3, 192))
    check(g.text(g.add(c, g.argument(shaped(c).shape))), device, kernels=1)


def test_views_and_elementwise_work_before_the_dot_join_it(device):
    g = Graph()
    a = g.reshape(g.transpose(g.argument((5, 30, 14)), 1, 0, 2), 30, 70)
    b = g.slice(g.argument((80, 100)), axes=[0, 1], starts=[3, 1], ends=[73, 91])
    check(
        g.text(g.dot(g.exp(a), g.add(b, g.broadcast(g.argument([90]), (70, 90))))),
        device,
        kernels=1,
    )


def test_several_results_of_one_dot(device):
    g = Graph()
    c = g.dot(g.argument((72, 40)), g.argument((40, 128)))
    halves = (g.slice(c, axes=[1], starts=[s], ends=[s + 64]) for s in (0, 64))
    check(g.text(c, g.convert(g.relu(c), "bf16"), g.convert(c, f32), *halves), device, kernels=1)


def test_a_gated_pair_of_halves(device):
    g = Graph()
    c = g.dot(g.argument((72, 40)), g.argument((40, 128)))
    a, b = (g.slice(c, axes=[1], starts=[s], ends=[s + 64]) for s in (0, 64))
    check(g.text(g.mul(g.sigmoid(a), b)), device)


@pytest.mark.few(18)
@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32", "i32"])
@pytest.mark.parametrize("rows, columns", [(144, 160), (40, 44), (150, 141)])
@pytest.mark.parametrize("axes", [[0], [1], [2], [1, 2]])
@pytest.mark.sampled
def test_trailing_reductions_add_one_small_kernel(axes, rows, columns, dtype, device):
    g = Graph()
    c = g.dot(g.argument((2, rows, 24), dtype), g.argument((2, 24, columns), dtype))
    results = (
        g.reduce_sum(g.abs(g.mul(c, g.full(1 if dtype == "i32" else 0.1, c))), axes=axes),
        g.reduce_max(c, axes=axes),
        c,
    )
    program = check(g.text(*results), device, kernels=2)
    if rows == 144 and axes != [0]:
        assert program.workspace_bytes < 3 * 4 * shaped(c).count // 16


def test_group_statistics_after_a_convolution(device):
    g, window = Graph(), dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    y = g.reshape(
        g.convolution(g.argument((2, 4, 16, 16)), g.argument((40, 4, 3, 3)), **window), 2, 4, -1
    )
    program = check(
        g.text(g.reduce_mean(g.abs(y), axes=[2]), g.reduce_mean(g.mul(y, y), axes=[2]), y),
        device,
        kernels=2,
    )
    assert program.workspace_bytes <= 2 * 4 * shaped(y).count // 16


@pytest.mark.quick(1)
def test_a_transformer_block_shares_its_workspace(device):
    g = Graph()
    x = g.argument((40, 288), f32)
    for _ in range(3):
        centred = g.sub(x, g.reduce_mean(x, axes=[1]))
        y = g.mul(centred, g.rsqrt(g.reduce_mean(g.mul(centred, centred), axes=[1])))
        x = g.add(y, g.mul(c := g.dot(y, g.argument((288, 288), f32)), g.full(0.05, c)))
    assert check(g.text(x), device, kernels=6).workspace_bytes <= 2 * 40 * 288 * 4


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "a, b", [("f8E4M3FN", "f8E4M3FN"), ("f8E5M2", "f8E4M3FN"), ("f8E4M3FNUZ", "f8E5M2FNUZ")]
)
def test_quant_dot_of_f8(a, b, device):
    g = Graph()
    program = check(
        g.text(g.quant_dot(g.argument((70, 96), a), g.argument((96, 80), b))), device, kernels=1
    )
    assert uses_tensor_cores(program)


@pytest.mark.quick(2)
@pytest.mark.parametrize("scale", ["f8E8M0FNU", "f32"])
def test_quant_dot_with_block_scales(scale, device):
    g = Graph()
    a, b = g.argument((40, 64), "f4E2M1FN"), g.argument((64, 48), "f4E2M1FN")
    by_a = g.reshape(g.broadcast(g.argument((40, 2, 1), scale), (40, 2, 32)), 40, 64)
    by_b = g.reshape(g.broadcast(g.argument((2, 1, 48), scale), (2, 32, 48)), 64, 48)
    check(g.text(g.quant_dot(a, b, by_a, by_b)), device, kernels=1)


@pytest.mark.parametrize("packed", ["si8", "ui8"])
def test_int4_weights_unpack_inside_the_dot(packed, device):
    g = Graph()
    x, weights = g.argument((20, 128)), g.unpack(g.argument((72, 64), packed), axis=1)
    weights = g.dequantizelinear(weights, g.argument((72, 1)), g.argument((72, 1), packed))
    inputs = [
        np.random.default_rng(0).integers(-128, 128, shaped(a).shape).astype(shaped(a).dtype.numpy)
        for a in g.block.args
    ]
    inputs[0], inputs[2] = inputs[0] / np.float16(128), inputs[2] / np.float16(1024)
    check(g.text(g.dot(x, g.swap(weights))), device, kernels=1, inputs=inputs)


def test_an_empty_sum_is_zero(device):
    g = Graph()
    a = g.argument((2, 0), f32)
    results = (
        g.add(g.dot(a, g.argument((0, 3), f32)), g.literal([1, 2, 3], f32)),
        g.reduce_sum(a, axes=[1]),
        a,
    )
    total, sums, _ = device.compile(g.text(*results))(
        np.zeros((2, 0), np.float32), np.zeros((0, 3), np.float32)
    )
    assert total.tolist() == [[1, 2, 3]] * 2
    assert sums.tolist() == [[0], [0]]


def channels_last(g, shape, dtype):
    stored = g.argument((shape[0], *shape[2:], shape[1]), dtype)
    return g.transpose(stored, 0, len(shape) - 1, *range(1, len(shape) - 1))


WINDOWS = {
    "1d": ((2, 8, 50), (24, 8, 5), dict(padding=[2, 1], stride=[2], dilation=[1], group=1)),
    "3x3": (
        (2, 16, 14, 14),
        (32, 16, 3, 3),
        dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1),
    ),
    "1x1": (
        (2, 64, 12, 12),
        (72, 64, 1, 1),
        dict(padding=[0] * 4, stride=[1, 1], dilation=[1, 1], group=1),
    ),
    "wide": (
        (3, 64, 9, 11),
        (64, 64, 3, 3),
        dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1),
    ),
    "stem": (
        (1, 3, 30, 31),
        (16, 3, 7, 7),
        dict(padding=[3, 2, 1, 0], stride=[2, 3], dilation=[1, 1], group=1),
    ),
    "groups": (
        (2, 12, 11, 9),
        (36, 4, 3, 2),
        dict(padding=[0, 1, 2, 1], stride=[1, 2], dilation=[2, 1], group=3),
    ),
    "depthwise": (
        (2, 8, 10, 10),
        (8, 1, 3, 3),
        dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=8),
    ),
    "3d": (
        (1, 4, 5, 6, 7),
        (16, 4, 2, 3, 2),
        dict(padding=[1, 0, 1, 0, 1, 1], stride=[1, 2, 1], dilation=[1, 1, 2], group=1),
    ),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", ["f16", "f32", "i8"])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.sampled
def test_convolution(window, dtype, layout, device):
    g, (image, filter, settings) = Graph(), WINDOWS[window]
    x, w = (
        channels_last(g, s, dtype) if layout == "nhwc" else g.argument(s, dtype)
        for s in (image, filter)
    )
    y = (
        g.quant_convolution(x, w, dtype=i32, **settings)
        if dtype == "i8"
        else g.convolution(x, w, **settings)
    )
    shape = shaped(y).shape
    bias = g.op("broadcast", g.argument([shape[1]], shaped(y).dtype), shape=shape, axis=1)
    y = g.relu(g.add(y, bias))
    y = g.transpose(y, 0, *range(2, len(shape)), 1) if layout == "nhwc" else y
    program = check(g.text(y), device, kernels=1)
    assert dtype == "f32" or window == "depthwise" or uses_tensor_cores(program)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "image, filter, padding, stride, dilation",
    [
        ((3, 64, 13, 10), (40, 64, 3, 3), [1, 1, 1, 1], [1, 1], [1, 1]),
        ((1, 96, 17, 20), (64, 96, 3, 2), [2, 0, 1, 3], [2, 3], [2, 1]),
        ((5, 64, 9, 9), (64, 64, 3, 3), [0, 0, 0, 0], [2, 2], [1, 1]),
        ((5, 64, 9, 9), (64, 64, 1, 1), [0, 0, 0, 0], [2, 2], [1, 1]),
        ((4, 64, 70), (32, 64, 5), [4, 0], [1], [1]),
        ((2, 64, 5, 6, 7), (32, 64, 2, 3, 2), [1, 0, 1, 0, 1, 1], [1, 2, 1], [1, 1, 2]),
        ((2, 128, 9, 9), (64, 64, 3, 3), [1, 1, 1, 1], [1, 1], [1, 1]),
    ],
)
@pytest.mark.parametrize("result", ["nchw", "nhwc"])
def test_the_copy_engine_slides_the_window(
    result, image, filter, padding, stride, dilation, device, monkeypatch
):
    g, window = Graph(), dict(padding=padding, stride=stride, dilation=dilation)
    x, w = (channels_last(g, shape, f16) for shape in (image, filter))
    y = g.convolution(x, w, group=image[1] // filter[1], **window)
    y = g.transpose(y, 0, *range(2, len(image)), 1) if result == "nhwc" else y
    check(text := g.text(y), device, kernels=1)
    if device.target == "sm_90a":
        # Only the repair of sums that are not finite may load for itself.
        monkeypatch.setenv("MIXR_CACHE", "")
        monkeypatch.setattr(hopper_contract, "repair_accumulators", lambda *given: given[2])
        assert "ld.global" not in device.compile(text).kernels[0].assembly


@pytest.mark.quick(1)
@pytest.mark.parametrize("channels, taps", [(64, 3), (3, 7)])
def test_many_tiles_share_one_filter(channels, taps, device, multiprocessors, tile_loops):
    g, window = Graph(), dict(padding=[taps // 2] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    x = channels_last(g, (multiprocessors // 6 + 2, channels, 43, 41), f16)
    y = g.convolution(x, channels_last(g, (32, channels, taps, taps), f16), **window)
    check(g.text(g.transpose(y, 0, 2, 3, 1)), device, kernels=1)
    assert device.target != "sm_90a" or tile_loops == {"in turn"}


@pytest.mark.parametrize("m, n, k", [(9, 11008, 72), (12544, 256, 520)])
def test_tiles_that_fill_one_wave(m, n, k, device, multiprocessors):
    """The longer side is given for 132 multiprocessors."""
    g, longer = Graph(), max(m, n) * multiprocessors // 132 // 8 * 8
    m, n = (longer, n) if m > n else (m, longer)
    check(g.text(g.dot(g.argument((m, k)), g.swap(g.argument((n, k))))), device, kernels=1)


@pytest.mark.few(6)
@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32", "f64", "i8"])
@pytest.mark.parametrize("m, n, k", [(9, 72, 5000), (100, 50, 7001)])
@pytest.mark.sampled
def test_few_tiles_split_their_depth_over_a_cluster(m, n, k, dtype, device, request):
    splits = not device.simulate or device.target == "sm_90a"
    if k > 5000 and not splits and not request.config.getoption("--full"):
        pytest.skip("runs with --full")
    g = Graph()
    a, b = g.argument((m, k), dtype), g.swap(g.argument((n, k), dtype))
    whole = {"perf_config": "v1:sm_90a:contract:parts=1"}
    c = g.quant_dot(a, b, dtype=i32, **whole) if dtype == "i8" else g.relu(g.dot(a, b, **whole))
    program = check(g.text(c), device, kernels=1)
    assert device.target != "sm_90a" or "barrier.cluster" in program.kernels[-1].assembly


@pytest.mark.quick(1)
def test_each_of_a_chain_of_dots_waits_for_the_one_before(device):
    g = Graph()
    x = g.argument((200, 320))
    for _ in range(6):
        x = g.dot(x, g.argument((320, 320)))
        x = g.mul(x, g.full(0.06, x))
    check(g.text(x), device, kernels=6)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("window", ["1d", "3x3", "groups", "3d"])
def test_backwards_data_convolution(window, dtype, device):
    g, (image, filter, settings) = Graph(), WINDOWS[window]
    x, w = g.argument((image[0], filter[0], *image[2:]), dtype), g.argument(filter, dtype)
    check(g.text(g.backwards_data_convolution(x, w, **settings)), device, kernels=1)


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_bias_of_which_a_thread_holds_an_odd_count(dtype, device):
    g = Graph()
    x = g.transpose(g.argument((2, 18, 11, 20, 8), dtype), 0, 4, 1, 2, 3)
    w = g.transpose(g.argument((32, 2, 3, 3, 8), dtype), 0, 4, 1, 2, 3)
    window = {"stride": [2, 1, 1], "dilation": [1, 2, 1], "padding": [0, 0, 1, 1, 1, 3]}
    pin = "v1:sm_90a:contract:rows=64,columns=24"
    y = g.convolution(x, w, group=1, perf_config=pin, **window)
    check(g.text(g.add(y, g.argument((2, 1, 9, 8, 1), dtype))), device, kernels=1)


def test_padding_is_zero_after_the_input_is_transformed(device):
    g, (image, filter, settings) = Graph(), WINDOWS["3x3"]
    check(
        g.text(g.convolution(g.exp(g.argument(image)), g.argument(filter), **settings)),
        device,
        kernels=1,
    )


def test_a_convolution_and_a_dot_are_one_kernel(device):
    g, (image, filter, settings) = Graph(), WINDOWS["3x3"]
    y = g.convolution(g.argument(image), g.argument(filter), **settings)
    y = g.relu(g.reshape(g.transpose(y, 0, 2, 3, 1), -1, 32))
    check(g.text(g.dot(y, g.argument((32, 24)))), device, kernels=1)


def test_generated_inputs_do_not_overflow_an_exp_between_two_dots(device):
    g = Graph()
    weights = g.exp(g.dot(g.argument((40, 200)), g.argument((200, 48))))
    check(g.text(g.dot(weights, g.argument((48, 16)))), device, kernels=1)


def test_a_quantized_convolution_from_end_to_end(device):
    g, (image, filter, settings) = Graph(), WINDOWS["3x3"]
    y = g.quant_convolution(g.argument(image, i8), g.argument(filter, i8), dtype=i32, **settings)
    y = g.relu(g.dequantizelinear(y, g.literal(0.25, f32)))
    y = g.quantizelinear(y, g.literal(0.5, f32), g.literal(-20, DTYPES["si8"]))
    check(g.text(y), device, kernels=1)


def test_a_long_f32_sum_is_within_the_harness_default_threshold(device):
    """One chain of 768 roundings misses 1e-6 in about one element of 60."""
    g, random = Graph(), np.random.default_rng(0)
    a, b = (random.random(shape, np.float32) for shape in ((64, 768), (768, 64)))
    program = device.compile(g.text(g.dot(g.argument(a.shape, "f32"), g.argument(b.shape, "f32"))))
    np.testing.assert_allclose(program(a, b)[0], a.astype(np.float64) @ b, rtol=1e-6)


def test_a_long_f16_sum_accumulates_in_f32(device):
    g = Graph()
    program = device.compile(
        g.text(g.dot(g.argument((16, 4096), f16), g.argument((4096, 16), f16)))
    )
    assert (
        program(np.ones((16, 4096), np.float16), np.ones((4096, 16), np.float16))[0] == 4096
    ).all()


def test_two_reductions_that_cannot_both_begin_in_one_epilogue(device):
    g = Graph()
    x, w = g.argument((2, 16, 8, 16), "f32"), g.argument((32, 16, 1, 1), "f32")
    y = g.convolution(x, w, padding=[0] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    check(g.text(g.reduce_sum(y, axes=[2]), g.reduce_max(y, axes=[3])), device)


def test_a_reduction_whose_runs_another_store_cuts(device):
    g = Graph()
    y = g.dot(g.argument((32, 24), "f32"), g.argument((24, 48), "f32"))
    check(g.text(g.reduce_sum(y, axes=[1]), g.transpose(g.reshape(y, 32, 8, 6), 1, 0, 2)), device)


@pytest.mark.quick(1)
@pytest.mark.parametrize("swapped", [False, True])
def test_unrolled_multiply_adds(swapped, monkeypatch):
    monkeypatch.setattr(Fma, "MIN_FMAS_TO_UNROLL", 1)
    g = Graph()
    product = g.dot(g.argument((70, 40), f32), matrix(g, (40, 72), f32, swapped))
    check(g.text(g.convert(product, f16)), Device("sm_90a", True), kernels=1)
