"""The CPU's pools and convolutions on staged planes, for each instruction set, with checked accesses."""

import random

import numpy as np
import pytest
from cpu_checks import checked_accesses
from nets import Net, check_model
from programs import CPU, Device, Graph, check, knobs
from test_absent_terms import assert_same, convolve, draw, function_of, image, window, with_schedule

import mixr
from mixr import targets
from mixr.dialects.migraphx import shaped
from mixr.dtypes import i64
from mixr.reference.inputs import draw_arguments

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def choose_device(seed):
    return Device(list(targets.CPUS)[seed % len(targets.CPUS)], simulate=True)


def choose_planar(pick):
    return lambda space: pick.choice([each for each in space if "planar" in each.knobs])


def choose_sides(pick, least):
    """Some images fit in one block. Others are cut along any axis, the last one too."""
    most = pick.choice([[20_000], [200], [30, 30], [110, 110], [2, 1500], [3, 6, 20]])
    return [least + pick.randint(0, n) for n in most]


def pool(g, x, kind, taps, strides, dilations, pads):
    """State a pool as the ONNX importer does."""
    rank, dtype = len(taps), shaped(x).dtype
    fill = {"max": -np.inf, "min": np.inf, "sum": 0}[kind] if dtype.is_float else 0
    x = g.pad(x, g.literal(fill, dtype), pads=[0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    for i, (count, stride, dilation) in enumerate(zip(taps, strides, dilations)):
        starts = np.arange(0, shaped(x).shape[2 + 2 * i] - (count - 1) * dilation, stride)
        positions = g.literal(starts[:, None] + np.arange(count) * dilation, i64)
        x = g.gather(x, positions, axis=2 + 2 * i)
    y = g.op(f"reduce_{kind}", x, axes=list(range(3, 3 + 2 * rank, 2)))
    return g.reshape(y, *shaped(y).shape[:2], *shaped(y).shape[2::2])


@pytest.mark.quick(3)
@pytest.mark.seeds(10, 150)
def test_a_random_pool(seed):
    g, pick, device = Graph(), random.Random(seed), choose_device(seed)
    sides, dtype = choose_sides(pick, 12), pick.choice(["f32", "f32", "f16", "f64", "i8"])
    shape = (
        pick.randint(1, 2),
        pick.choice([1, 3, 11] if np.prod(sides) > 2000 else [8, 37]),
        *sides,
    )
    strides, dilations = (pick.choices(each, k=len(sides)) for each in ([1, 2, 3], [1, 1, 2]))
    taps = [pick.choice([4, 5, 10 // dilation]) for dilation in dilations]
    kind, pads = pick.choice(["max", "min", "sum"]), pick.choices([0, 1, 2], k=2 * len(sides))
    x = image(g, shape, dtype, channels_last=pick.random() < 0.4)
    y = pool(g, x, kind, taps, strides, dilations, pads)
    if pick.random() < 0.4:
        y = g.transpose(y, 0, *range(2, len(shape)), 1)
        y = g.reshape(y, shaped(y).count)
    text = with_schedule(g.text(y), device, lambda space: pick.choice(space[:3]))
    with checked_accesses():
        check(text, device, seed=seed)


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.slow)])
def test_a_pool_keeps_nan_and_the_sign_of_zero(kind, dtype):
    g, tiny = Graph(), np.finfo(dtype).smallest_subnormal
    specials = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, tiny, -tiny, 1, -1], dtype)
    x = np.stack(np.meshgrid(specials, specials), -1).reshape(1, 1, -1)
    y = pool(g, g.argument(x.shape, f"f{8 * x.itemsize}"), kind, [2], [1], [1], [0, 0])
    program = CPU.compile(g.text(y))
    (actual,), (a, b) = program(x), (x[..., :-1], x[..., 1:])
    expected = np.maximum(a, b) if kind == "max" else np.minimum(a, b)
    np.testing.assert_array_equal(actual, expected)
    combine, zeros = np.logical_and if kind == "max" else np.logical_or, (a == 0) & (b == 0)
    assert (np.signbit(actual) == combine(np.signbit(a), np.signbit(b)))[zeros].all()
    assert knobs(program)["planar"]


def test_pools_of_one_image_share_a_kernel():
    net = Net()
    x = net.input("x", (1, 9, 19, 21))
    pools = [net.MaxPool(x, kernel_shape=[n, n], pads=[n // 2] * 4) for n in (5, 13)]
    with checked_accesses():
        assert knobs(check_model(net.model(net.Add(*pools)), CPU, kernels=1))["planar"]


@pytest.mark.quick(1)
def test_the_windows_and_the_steps_of_a_long_axis_need_no_table(device):
    net = Net()
    x = net.input("x", (1, 2, 40_001))
    pooled = net.AveragePool(x, kernel_shape=[3], strides=[2], pads=[1, 1], count_include_pad=1)
    model = net.model(net.Add(pooled, net.Slice(x, [-1], [-50_000], [2], [-2])))
    assert not check_model(model, device, kernels=1)._plan.constants


def test_a_pin_takes_planes_only_if_it_names_them():
    g = Graph()
    text = g.text(pool(g, g.argument((1, 2, 30), "f32"), "max", [3], [1], [1], [1, 1]))

    def compile_pinned(config):
        return CPU.compile(with_schedule(text, CPU, lambda _: f"v1:cpu:map_reduce:{config}"))

    assert knobs(compile_pinned("planar=1"))["planar"]
    assert "planar" not in knobs(compile_pinned("planar=0"))
    assert knobs(compile_pinned("vector_width=16")) == {"vector_width": 16}
    with pytest.raises(mixr.Error, match="planar=2, but this kernel has no such schedule"):
        compile_pinned("planar=2")
    with pytest.raises(mixr.Error, match="vector_width=3, but this kernel can have"):
        compile_pinned("planar=1,vector_width=3")


def convolution(g, pick, sides, dtype):
    rank, groups = len(sides), pick.choice([1, 1, 2, 5])
    counts = [1, 1, 2] if np.prod(sides) * groups > 1000 else [1, 3, 7, 13, 37, 70]
    inputs, outputs = pick.choices(counts, k=2)
    is_channels_last = inputs > 1 and pick.random() < 0.3
    x = image(g, (pick.randint(1, 2), groups * inputs, *sides), dtype, is_channels_last)
    strides, taps = pick.choices([1, 2, 2, 3], k=rank), pick.choices([3, 4, 5], k=rank)
    dilations = [pick.choice([1, 1, 2]) if stride != 2 else 1 for stride in strides]
    settings = window(rank, stride=strides, dilation=dilations, group=groups)
    settings["padding"] = pick.choices([0, 1, 2], k=2 * rank)
    if pick.random() < 0.5:
        w = g.argument((groups * inputs, outputs, *taps), dtype)
        return x, w, g.backwards_data_convolution(x, w, **settings)
    w = g.argument((groups * outputs, inputs, *[max(4, n) for n in taps]), dtype)
    return x, w, g.convolution(x, w, **settings)


@pytest.mark.quick(3)
@pytest.mark.seeds(10, 150)
def test_a_random_convolution(seed):
    g, pick, device = Graph(), random.Random(seed), choose_device(seed)
    *_, y = convolution(g, pick, choose_sides(pick, 12), pick.choice(["f32", "f32", "f16", "f64"]))
    bias = g.argument([pick.choice([1, n]) for n in shaped(y).shape], shaped(y).dtype)
    text = g.text(g.add(y, bias))
    inputs = draw_arguments(function_of(text)[1], seed)
    text = with_schedule(text, device, choose_planar(pick), constant=pick.random() < 0.6)
    with checked_accesses():
        check(text, device, inputs=inputs)


@pytest.mark.quick(2)
@pytest.mark.seeds(4, 60)
def test_a_weight_that_is_not_finite_meets_no_padding(seed):
    g, pick, device = Graph(), random.Random(seed), choose_device(seed)
    x, w, y = convolution(g, pick, [pick.randint(12, 15) for _ in "hw"], "f32")
    inputs = draw(pick, x, specials=1), draw(pick, w, specials=2)
    text = with_schedule(g.text(y), device, choose_planar(pick), constant=seed % 2 == 0)
    with checked_accesses():
        assert_same(*device.compile(text)(*inputs), convolve(y.owner, *inputs))


def make_layer(op_type, shape, weights=None, **attributes):
    net = Net()
    filters = [net.weight(*weights)] if weights else []
    return net.model(getattr(net, op_type)(net.input("x", shape), *filters, **attributes))


HALVED = {"strides": [2, 2], "pads": [1] * 4}
LAYERS = {
    "max-pool": ("MaxPool", (1, 64, 112, 112), None, {"kernel_shape": [3, 3], **HALVED}),
    "ceil-mode": (
        *("MaxPool", (1, 31, 75, 75), None),
        {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
    ),
    "average": ("AveragePool", (2, 19, 17, 17), None, {"kernel_shape": [3, 3], "pads": [1] * 4}),
    "long-signal": ("MaxPool", (1, 3, 50_000), None, {"kernel_shape": [3], "strides": [2]}),
    "adjoining": ("Conv", (1, 64, 64, 64), (64, 1, 4, 4), {"group": 64, "strides": [4, 4]}),
    "depthwise": ("Conv", (1, 96, 112, 112), (96, 1, 3, 3), {"group": 96, **HALVED}),
    "depthwise-1d": ("Conv", (1, 64, 999), (64, 1, 4), {"group": 64, "pads": [3, 0]}),
    "small-groups": ("Conv", (1, 64, 56, 56), (64, 4, 3, 3), {"group": 16, "pads": [1] * 4}),
    "transposed": ("ConvTranspose", (1, 64, 56, 56), (64, 32, 3, 3), HALVED),
    "transposed-to-rgb": ("ConvTranspose", (1, 67, 61, 59), (67, 3, 4, 4), HALVED),
    "upsampling": ("ConvTranspose", (1, 32, 64, 64), (32, 16, 2, 2), {"strides": [2, 2]}),
}


@pytest.mark.quick(11)
@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_in_nchw_runs_on_planes_with_no_gather(layer, target):
    *arguments, attributes = LAYERS[layer]
    program = mixr.compile(make_layer(*arguments, **attributes), target, simulate=True)
    assert knobs(program)["planar"]
    for kernel in program.kernels:
        assert "masked.gather" not in kernel._llvm and "masked.scatter" not in kernel._llvm
