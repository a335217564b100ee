"""Every schedule that a pin or the tuner can pick is right, not just the one that is picked untuned."""

import itertools
import random

import numpy as np
import pytest
from programs import Device, Graph, check
from xdsl.dialects.builtin import StringAttr

from mixr import targets
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f32, i32
from mixr.frontend import mlir
from mixr.tuning.tunable_kernels import KernelSequence

TOGETHER = (
    {"block_m", "consumers", "ping_pong", "multicast", "raster_n", "residual_stages"},
    {"cluster_size", "threads_per_row"},
    {"q_in_registers", "warps", "block_d"},
)
"""Knobs whose values are tried in each combination of two."""


def residual_gemm(m=520, n=264, k=200, transposed=False):
    g = Graph()
    b = g.swap(g.argument((n, k))) if transposed else g.argument((k, n))
    x = g.add(g.dot(g.argument((m, k)), b), g.broadcast(g.argument([n]), (m, n)))
    return g.text(g.relu(g.add(x, g.argument((m, n)))))


def two_residuals_and_two_results():
    g = Graph()
    x = g.dot(g.argument((3, 200, 64), "bf16"), g.argument((3, 64, 128), "bf16"))
    x = g.mul(g.add(x, g.argument((3, 200, 128), "bf16")), g.argument((3, 200, 128), "bf16"))
    return g.text(x, g.convert(x, f32))


def int8_gemm():
    g = Graph()
    return g.text(
        g.quant_dot(g.argument((400, 160), "i8"), g.swap(g.argument((144, 160), "i8")), dtype=i32)
    )


def reduced_gemm():
    g = Graph()
    return g.text(
        g.reduce_sum(g.abs(g.dot(g.argument((528, 72)), g.argument((72, 136)))), axes=[0])
    )


def f32_gemm():
    g = Graph()
    return g.text(g.dot(g.argument((130, 300), f32), g.argument((300, 70), f32)))


def convolution(images=3):
    g = Graph()
    x = g.argument((images, 40, 13, 15), strides=(13 * 15 * 40, 1, 15 * 40, 40))
    w = g.argument((136, 40, 2, 2), strides=(160, 1, 80, 40))
    y = g.convolution(x, w, padding=[1, 0, 0, 1], stride=[1, 1], dilation=[1, 1], group=1)
    return g.text(g.transpose(y, 0, 2, 3, 1))


def attention(rows=200, keys=400):
    g = Graph()
    q, k, v = (g.argument((2, n, 72)) for n in (rows, keys, keys))
    scores = g.dot(q, g.swap(k))
    scores = g.add(g.mul(scores, g.full(0.25, scores)), g.argument(shaped(scores).shape))
    return g.text(g.dot(g.softmax(scores, axis=2), v))


def softmax(shape=(3, 20001), axis=1):
    g = Graph()
    return g.text(g.mul(g.softmax(g.argument(shape), axis=axis), g.argument(shape)))


def copy(order):
    g = Graph()
    return g.text(g.relu(g.transpose(g.argument((3, 50, 48)), *order)))


def resize(mode, scale):
    g = Graph()
    return g.text(g.resize(g.argument((2, 2, 21, 24)), mode=mode, scales=[1.0, 1.0, scale, scale]))


PROBLEMS = {
    "residual": residual_gemm,
    "residual-transposed": lambda: residual_gemm(400, 200, 72, transposed=True),
    "deep": lambda: residual_gemm(100, 72, 1100),
    "two-residuals": two_residuals_and_two_results,
    "int8": int8_gemm,
    "reduced": reduced_gemm,
    "f32": f32_gemm,
    "convolution": convolution,
    "one-image": lambda: convolution(1),
    "attention": attention,
    "decode": lambda: attention(3, 700),
    "softmax": softmax,
    "softmax-down": lambda: softmax((100, 48), 0),
    "copy": lambda: copy((1, 0, 2)),
    "transpose": lambda: copy((0, 2, 1)),
    "resize-up": lambda: resize("cubic", 2.0),
    "resize-down": lambda: resize("linear", 0.6),
}


def covering(configs):
    """A few configs, among which each knob has each of its values."""

    def traits(config):
        pairs = (pair for names in TOGETHER for pair in itertools.combinations(sorted(names), 2))
        kept = {
            name: value
            for name, value in config.knobs.items()
            if name not in ("stages", "raster_group")
        }
        return {*kept.items(), *((a, b, kept.get(a), kept.get(b)) for a, b in pairs)}

    each = [(config, traits(config)) for config in configs]
    missing = set().union(*(its for _, its in each))
    while missing:
        config, its = max(each, key=lambda pair: len(pair[1] & missing))
        missing -= its
        yield config


@pytest.mark.quick(4)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_each_value_of_each_knob(problem, device, monkeypatch, request):
    # With few multiprocessors, blocks take several tiles even of a small problem.
    chip = targets.SM90.with_multiprocessors(16 if problem in ("deep", "decode") else 4)
    monkeypatch.setitem(targets.GPUS, chip.name, chip)
    module = mlir.parse(PROBLEMS[problem]())
    (function,) = functions.entry_points(module)
    space = KernelSequence(function, targets.get_target(device.target)).kernels[0].candidates
    assert len(set(map(str, space))) == len(space) > 1

    every = request.config.getoption("--full") or str(device).startswith("gpu")
    for config in itertools.islice(covering(space), None if every else 4):
        function.attributes["perf_config"] = StringAttr(str(config))
        program = check(mlir.text_of(module), device)
        assert program._plan.launches[0].config == str(config)


@pytest.fixture
def hopper(device, monkeypatch):
    """With few multiprocessors, as above."""
    if device.target != "sm_90a":
        pytest.skip("only sm_90a has these knobs")
    monkeypatch.setitem(targets.GPUS, "sm_90a", targets.SM90.with_multiprocessors(4))
    return device


def pinned(text, knobs):
    module = mlir.parse(text)
    (function,) = functions.entry_points(module)
    function.attributes["perf_config"] = StringAttr(f"v1:sm_90a:contract:{knobs}")
    return mlir.text_of(module)


def channels_last(g, shape):
    stored = g.argument((shape[0], *shape[2:], shape[1]))
    return g.transpose(stored, 0, len(shape) - 1, *range(1, len(shape) - 1))


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "image, filter, window, knobs",
    [
        ((3, 32, 15, 14), (32, 32, 3, 3), {}, "patch_taps=9,block_m=128,ping_pong=1"),
        (
            (2, 96, 9, 21),
            (72, 96, 3, 3),
            {"padding": [0] * 4},
            "patch_taps=9,block_m=192,multicast=2",
        ),
        ((1, 16, 19, 20), (24, 16, 5, 5), {"dilation": [2, 1]}, "patch_taps=25,block_m=256"),
        ((2, 48, 90), (16, 24, 7), {"stride": [2], "group": 2}, "patch_taps=7,block_m=64"),
        ((1, 8, 4, 5, 6), (16, 8, 2, 3, 3), {}, "patch_taps=9"),
        ((1, 256, 7, 7), (16, 256, 3, 3), {}, "patch_taps=9,split_k=2"),
    ],
)
def test_all_taps_read_one_patch_of_the_image(image, filter, window, knobs, hopper):
    g, axes = Graph(), len(image) - 2
    usual = dict(padding=[1] * 2 * axes, stride=[1] * axes, dilation=[1] * axes, group=1)
    y = g.convolution(channels_last(g, image), channels_last(g, filter), **usual | window)
    check(pinned(g.text(g.transpose(y, 0, *range(2, len(image)), 1)), knobs), hopper, kernels=1)


def with_a_patch(rng):
    """A random convolution that can have one, pinned to a random schedule that does."""
    while True:
        g, axes, group = Graph(), rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2])
        taps, channels = rng.choices([1, 2, 3, 3, 5], k=axes), 8 * rng.randint(1, 10)
        sides = [rng.randint(9, (200, 24, 10)[axes - 1]) for _ in taps]
        y = g.convolution(
            channels_last(g, (rng.randint(1, 3), group * channels, *sides)),
            channels_last(g, (group * rng.randint(4, 70), channels, *taps)),
            padding=rng.choices(range(3), k=2 * axes),
            stride=rng.choices([1, 1, 1, 2], k=axes),
            dilation=rng.choices([1, 1, 2], k=axes),
            group=group,
        )
        text = g.text(g.transpose(y, 0, *range(2, axes + 2), 1))
        (function,) = functions.entry_points(mlir.parse(text))
        space = KernelSequence(function, targets.get_target("sm_90a")).kernels[0].candidates
        if patched := [config for config in space if config.knobs.get("patch_taps")]:
            return pinned(text, str(rng.choice(patched)).rpartition(":")[2])


@pytest.mark.seeds(3, 40)
def test_random_windows_read_from_patches(seed, hopper):
    check(with_a_patch(random.Random(seed)), hopper, kernels=1)


def test_an_infinity_in_a_patch_reaches_only_the_windows_that_hold_it(hopper):
    """In memory, the padding at the start of a row is where the row before ends."""
    g, window = Graph(), dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    y = g.convolution(channels_last(g, (1, 8, 9, 9)), channels_last(g, (8, 8, 3, 3)), **window)
    image, filter = np.ones((1, 9, 9, 8), np.float16), np.ones((8, 3, 3, 8), np.float16)
    image[0, 4, 8] = np.inf
    text = pinned(g.text(g.transpose(y, 0, 2, 3, 1)), "patch_taps=9")

    (result,) = hopper.compile(text)(image, filter)

    assert np.argwhere(~np.isfinite(result[0, :, :, 0])).tolist() == [
        [row, column] for row in (3, 4, 5) for column in (7, 8)
    ]


@pytest.mark.parametrize(
    "m, n, knobs",
    [
        (5, 88, "block_n=88,split_k=3"),
        (40, 128, "block_n=128,split_k=2"),
        (128, 128, "block_m=128,block_n=128,split_k=3"),
    ],
)
def test_the_warps_of_a_cluster_share_the_join_of_its_sum(m, n, knobs, hopper):
    check(pinned(residual_gemm(m, n, 400, transposed=True), knobs), hopper, kernels=1)


@pytest.mark.quick(1)
@pytest.mark.parametrize("rows, columns", [(24 * 64, 256), (16 * 64, 576), (40, 48)])
def test_no_tile_cuts_a_run_of_columns_that_a_reduction_combines(rows, columns, device):
    """Tiles are also sized to fill the chip just once, which can give a width such as 56 or 72."""
    g = Graph()
    y = g.dot(g.argument((rows, 16)), g.swap(g.argument((columns, 16))))
    module = mlir.parse(g.text(g.reduce_max(y, axes=[1])))
    (function,) = functions.entry_points(module)
    space = KernelSequence(function, targets.get_target(device.target)).kernels[0].candidates
    along_columns = (
        config for config in space if not (device.target == "cpu" and config.knobs["vectorize_m"])
    )
    assert all(config.knobs["block_n"] % 16 == 0 for config in along_columns)
    check(mlir.text_of(module), device, kernels=2)


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["sm_80", "gfx1100"])
def test_no_warp_holds_only_part_of_such_a_run(target):
    g = Graph()
    y = g.dot(g.argument((100, 16), f32), g.swap(g.argument((48, 16), f32)))
    module = mlir.parse(g.text(g.reduce_sum(y, axes=[1])))
    (function,) = functions.entry_points(module)
    for config in KernelSequence(function, targets.get_target(target)).kernels[0].candidates:
        function.attributes["perf_config"] = StringAttr(str(config))
        check(mlir.text_of(module), Device(target, simulate=True), kernels=2)
