"""The importer rounds, overflows and orders no differently from the operators that it reads."""

import itertools
import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from nets import Net
from onnx import helper
from programs import Device

import mixr
from mixr.frontend.onnx import Model, import_model

f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
INF, NAN = math.inf, math.nan


def run(device, op_type, *arrays, opset=23, folded=False, outputs=1, **attributes):
    """One operator on inputs that are given at run time, or else on constants."""
    net = Net(opset)
    names = (
        arrays if folded else [net.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
    )
    results = getattr(net, op_type)(*names, outputs=outputs, **attributes)
    model = net.model(*([results] if outputs == 1 else results))
    found = device.compile(model)(*([] if folded else arrays))
    return found[0] if outputs == 1 else found


def assert_rounds(actual, exact, units=1):
    """Each element is within so many units in the last place of the exact one."""
    info = ml_dtypes.finfo(actual.dtype)
    np.testing.assert_allclose(
        actual.astype(f64), exact, units * float(info.eps), float(info.smallest_subnormal)
    )


def conv_then_norm(x, w, scale, variance, after=lambda net, y: y, epsilon=1e-5):
    net, zero = Net(opset=19), f32([0])
    c = net.Conv(net.input("x", x.shape, x.dtype), np.asarray(w, x.dtype).reshape(1, -1, 1))
    y = net.BatchNormalization(c, f32([scale]), zero, zero, f32([variance]), epsilon=epsilon)
    return net.model(after(net, y))


def kinds_in(model, x):
    function, _ = import_model(Model(model), {"x": x.shape}, {})
    return {op.name.removeprefix("migraphx.") for op in function.body.ops}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "dtype, x, w, scale, variance",
    [
        (f16, [60000], [2**-10], 0.025, 1e6),  # The folded weight would be 0,
        (f16, [60000], [2**-10], 0.3, 1e6),  # or have three bits,
        (f16, [2**-10], [1000], 1000, 1),  # or be infinite.
        (f16, [1000, 1000, 1000], [1, 2, -3], 0.37, 1),  # Terms that cancel would no longer.
        (bf16, [1000, 1000, 1000], [1, 2, -3], 0.37, 1),
        (f32, [2.0**100], [2.0**-100], 1e-20, 1),
        (f32, [2.0**-100], [2.0**100], 1e20, 1),
    ],
)
def test_a_batch_norm_loses_nothing_to_its_fold(dtype, x, w, scale, variance, device):
    given = np.array(x, dtype).reshape(1, -1, 1)
    program = device.compile(conv_then_norm(given, w, scale, variance))
    assert_rounds(program(given)[0], np.dot(x, w) * scale / math.sqrt(variance + 1e-5), 2)
    assert len(program.kernels) == 1


def test_a_fold_leaves_weights_that_a_lower_precision_can_hold(device):
    x = np.full((1, 64, 64), 60000, f32)
    model = conv_then_norm(x, [2**-10] * 64, 0.025, 1e6)
    np.testing.assert_allclose(device.compile(model, precision="fp16")(x)[0], 0.09375, 1e-3)


def test_a_floor_does_not_see_a_folded_scale(device):
    x = f32([[np.arange(1, 200) * 41]])
    model = conv_then_norm(x, [1], 1, 41**2, lambda net, y: net.Floor(net.Relu(y)), epsilon=0.0)
    assert device.compile(model)(x)[0].ravel().tolist() == list(range(1, 200))


@pytest.mark.parametrize("dtype, scale", [(f32, 0.37), (f16, 0.5)])
def test_a_batch_norm_is_folded_where_that_is_safe(dtype, scale):
    def classify(net, y):
        return net.ArgMax(net.MatMul(net.Relu(y), np.ones((4, 3), dtype)), axis=2)

    x = np.ones((1, 2, 4), dtype)
    assert "mul" not in kinds_in(conv_then_norm(x, [1, 3], scale, 1, classify, epsilon=0.0), x)


@pytest.mark.sampled
@pytest.mark.parametrize("opset", [9, 19])
@pytest.mark.parametrize("dtype, mean", [(f32, 30000), (f64, 1e12), (f16, 2000), (bf16, 200)])
def test_mean_variance_normalization_of_a_large_mean(dtype, mean, opset, device):
    x = (mean + np.arange(4)).astype(dtype).reshape(1, 1, 1, 4)
    y = run(device, "MeanVarianceNormalization", x, opset=opset)
    assert_rounds(y.ravel(), (np.arange(4) - 1.5) / (1.25**0.5 + float(f32(1e-9))), 2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "x, lambd, bias, expected",
    [
        (np.int8([-9, -6, -1, 0, 2, 7]), 1.5, 1.5, [-7, -4, 0, 0, 0, 5]),
        (np.int8([-128, -2, 2, 127]), 0.5, 2.5, [-125, 0, 0, 124]),
        (np.int8([-128, 127]), 200.0, 1.0, [0, 0]),
        (np.uint8([0, 1, 2, 255]), 1.0, 0.5, [0, 0, 1, 254]),
        (np.int64([2**62 + 1, -(2**62) - 1]), 0.5, 0.5, [2**62, -(2**62)]),
        (f16([2048, 2050]), 2049.5, 2049.5, [0, 0.5]),
    ],
)
def test_shrink_does_not_round_its_attributes(x, lambd, bias, expected, device):
    assert run(device, "Shrink", x, lambd=lambd, bias=bias).tolist() == expected


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


ACTIVATIONS = [
    ("Celu", {"alpha": 2.0**17}, lambda x: np.where(x < 0, 2**17 * np.expm1(x / 2**17), x)),
    ("Elu", {}, lambda x: np.expm1(x.clip(max=0)) + x.clip(0)),
    ("Selu", {"alpha": 2.0, "gamma": 0.5}, lambda x: np.expm1(x.clip(max=0)) + x.clip(0) / 2),
    ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("HardSigmoid", {"alpha": 1 / 6}, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    ("LeakyRelu", {"alpha": 1e-8}, lambda x: np.where(x < 0, x * 1e-8, x)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("Softplus", {}, lambda x: np.logaddexp(0, x)),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Swish", {"alpha": 1.702}, lambda x: x * np.exp(-np.logaddexp(0, -1.702 * x))),
    ("ThresholdedRelu", {"alpha": 0.3}, lambda x: np.where(x > 0.3, x, 0)),
]


@pytest.mark.quick(7)
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    "op_type, attributes, formula", ACTIVATIONS, ids=[a[0] for a in ACTIVATIONS]
)
def test_a_narrow_activation_rounds_once(op_type, attributes, formula, folded):
    for dtype in f16, bf16:
        x = np.array([-30000, -9, -3, -2.99, -1e-3, 0, 0.3, 2.5, 30000], dtype)
        y = run(Device("cpu"), op_type, x, opset=24, folded=folded, **attributes)
        assert_rounds(y, formula(x.astype(f64)))


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_gelu_keeps_its_tail_when_it_is_folded_or_compared(dtype, device):
    x, net = np.array([-3.75, -3, -1, 2], dtype), Net(opset=20)
    assert_rounds(run(device, "Gelu", x, folded=True), gelu(x.astype(f64)), 2)
    model = net.model(net.Sign(net.Gelu(net.input("x", [4], dtype))))
    assert device.compile(model)(x)[0].tolist() == [-1, -1, -1, 1]


@pytest.mark.sampled
@pytest.mark.parametrize("folded", [False, True])
def test_the_steps_of_an_operator_do_not_overflow_f16(folded, device):
    big, options = f16([[60000, 60000]]), {"folded": folded}
    assert run(device, "Mean", big, big, **options).tolist() == big.tolist()
    assert run(device, "Sum", big, big, -big, **options).tolist() == big.tolist()
    assert_rounds(run(device, "Gemm", big, big.T, alpha=1e-8, **options), 72)
    assert_rounds(run(device, "RMSNormalization", big, f16([1, 1]), stash_type=10, **options), 1)
    scores, labels = f16([[0, 60000]] * 3), np.int64([0, 0, 0])
    assert run(device, "SoftmaxCrossEntropyLoss", scores, labels, **options) == 60000


@pytest.mark.quick(4)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize("scale, size", [(0.3, 8), (3.0, 200), (-0.3, 8)])
def test_a_narrow_attention_keeps_its_scale_and_scores_in_f32(scale, size, dtype, device):
    """The scores are large and close, and the mask all but cancels the gap between them."""
    q, v = np.full((1, 1, 1, 4), size, dtype), np.eye(2, dtype=dtype)[None, None]
    k = np.array([[size] * 4, [size] * 3 + [-size]], dtype)[None, None]
    scores = k[0, 0].astype(f64).sum(1) * size * float(f32(scale))
    mask = f32([[0, scores[0] - scores[1] - 1]])
    weights = np.exp(scores + mask[0] - (scores + mask[0]).max())
    y = run(device, "Attention", q, k, v, mask, scale=scale)
    assert_rounds(y.ravel(), weights / weights.sum(), 2)


def test_folding_a_cast_gives_what_a_kernel_does(device):
    """Each lies just over a tie of a narrower type, so that rounding it twice would show."""
    whole = np.int64([2**60 + 2**36 + 1, 2**30 + 2**22 + 1, -(2**53) - 1, 2049, 65520])
    real = f64([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1e-8, 65519.999999, -0.0])
    net, pairs = Net(), []
    for (name, x), dtype in itertools.product(
        {"whole": whole, "real": real}.items(), (f16, bf16, f32)
    ):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        pairs += [net.Cast(name, to=to), net.Cast(x, to=to)]
    net.input("whole", [5], np.int64), net.input("real", [5], f64)
    results = device.compile(net.model(*pairs))(whole, real)
    assert [y.tolist() for y in results[::2]] == [y.tolist() for y in results[1::2]]


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 2, 3), (2, 2, 0)])
def test_operators_on_an_empty_tensor(shape):
    net, channels = Net(opset=23), np.ones(shape[1], f32)
    x, columns = net.input("x", shape), np.ones(shape[2], f32)
    results = [
        net.InstanceNormalization(x, channels, channels),
        net.GroupNormalization(x, channels, channels, num_groups=1),
        net.BatchNormalization(x, *[channels] * 4),
        net.LayerNormalization(x, columns),
        net.RMSNormalization(x, columns),
        net.MeanVarianceNormalization(x, axes=[0, 2]),
        net.LRN(x, size=3),
        net.CumSum(x, np.array(1)),
        *(getattr(net, name)(x, axis=1) for name in ("LpNormalization", "Softmax", "LogSoftmax")),
        net.Hardmax(x, axis=1),
        net.TopK(x, np.int64([shape[1]]), axis=1, outputs=2)[0],
    ]
    found = mixr.compile(net.model(*results), "cpu")(np.zeros(shape, f32))
    assert [y.shape for y in found] == [shape] * len(results)


@pytest.mark.parametrize("after_convolution", [False, True])
def test_a_batch_norm_that_is_not_spatial(after_convolution, device):
    net, x = Net(opset=7), np.arange(12, dtype=f32).reshape(2, 2, 3)
    scale, bias, mean, variance = np.arange(1, 25, dtype=f32).reshape(4, 2, 3)
    y = net.input("x", x.shape)
    y = net.Conv(y, np.eye(2, dtype=f32)[..., None]) if after_convolution else y
    model = net.model(net.BatchNormalization(y, scale, bias, mean, variance, spatial=0))
    expected = (x - mean) / np.sqrt(variance + 1e-5) * scale + bias
    np.testing.assert_allclose(device.compile(model)(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_the_bounds_of_an_old_clip_default_to_the_ends_of_f32(dtype, device):
    x, most = np.array([-INF, -1, INF], dtype), float(np.finfo(f32).max)
    assert run(device, "Clip", x, opset=10).tolist() == [-most, -1, most]
    assert run(device, "Clip", x, opset=7, min=0.0).tolist() == [0, 0, most]


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f16, f32])
def test_nan_ranks_above_infinity(dtype, device):
    x = np.array([INF, NAN, 1, INF, NAN, -INF], dtype)
    for largest, order in (1, [1, 4, 0, 3, 2, 5]), (0, [5, 2, 0, 3, 1, 4]):
        values, indices = run(device, "TopK", x, np.int64([6]), largest=largest, outputs=2)
        assert indices.tolist() == order
        np.testing.assert_array_equal(values, x[order])
    assert run(device, "ArgMax", x).tolist() == run(device, "ArgMin", x).tolist() == [1]
    assert run(device, "ArgMax", x, select_last_index=1).tolist() == [4]


def test_log_softmax_beside_infinity(device):
    x = f32([[1, INF, 2], [INF, 1, INF], [-INF, NAN, 1], [-INF, 5, -INF], [-INF] * 3])
    expected = [[-INF, NAN, -INF], [NAN] * 3, [NAN] * 3, [-INF, 0, -INF], [NAN] * 3]
    for folded in False, True:
        np.testing.assert_array_equal(run(device, "LogSoftmax", x, folded=folded), expected)


def test_top_k_of_too_few_is_refused():
    net = Net()
    model = net.model(*net.TopK(net.input("x", [3]), np.int64([4]), outputs=2))
    with pytest.raises(mixr.Error, match="cannot take 4 of the 3 elements"):
        mixr.compile(model, "cpu")


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f16, f32, f64])
def test_odd_functions_keep_the_sign_of_zero(dtype, device):
    names = ["Sin", "Tan", "Asin", "Atan", "Sinh", "Tanh", "Asinh", "Atanh", "Erf", "Softsign"]
    names += ["Round", "Sqrt", "Expm1", "Log1p"]
    net, zeros = Net(opset=onnx.defs.onnx_opset_version()), np.array([-0.0, 0.0], dtype)
    sources = net.input("x", [2], dtype), zeros
    model = net.model(*(getattr(net, name)(x) for name in names for x in sources))
    results = zip(itertools.product(names, ["run", "folded"]), device.compile(model)(zeros))
    assert [case for case, y in results if y.tobytes() != zeros.tobytes()] == []


def test_hyperbolic_functions_reach_the_ends_of_f64(device):
    x = f64([5e-310, 1e-200, 710.2, -710.2])
    assert_rounds(run(device, "Sinh", x), np.sinh(x), 8)
    assert_rounds(run(device, "Cosh", x), np.cosh(x), 8)
    assert_rounds(run(device, "Acosh", f64([1, 2e9, 1.7e308])), np.arccosh([1, 2e9, 1.7e308]), 8)


def test_the_sine_of_an_f64_of_any_size(device):
    x = np.ldexp(np.random.default_rng(0).uniform(-1, 1, 1024), np.arange(1, 1025))
    for op_type, function in ("Sin", math.sin), ("Cos", math.cos):
        np.testing.assert_allclose(run(device, op_type, x), list(map(function, x)), 0, 4e-15)


@pytest.mark.sampled
@pytest.mark.parametrize("op_type", ["Gemm", "Conv", "ConvTranspose"])
def test_a_product_is_not_rounded_before_its_bias(op_type, device):
    """The first product is too large for f16, and the second is a tie."""
    x, w, bias = f16([[60000, 60000], [60000, 16]]), f16([[1], [1]]), f16([-60000])
    if op_type != "Gemm":
        x, w = x[..., None], (w.T if op_type == "Conv" else w)[..., None]
    net = Net()
    model = net.model(net.Floor(getattr(net, op_type)(net.input("x", x.shape, f16), w, bias)))
    assert device.compile(model)(x)[0].ravel().tolist() == [60000, 16]
    assert run(device, op_type, x, w, bias, folded=True).ravel().tolist() == [60000, 16]


@pytest.mark.sampled
@pytest.mark.parametrize("folded", [False, True])
def test_the_partial_results_of_an_einsum_do_not_overflow_f16(folded, device):
    big, small = np.full((2, 2), 40000, f16), np.full((2, 2), 2**-20, f16)
    y = run(device, "Einsum", big, small, equation="ij,kl->kl", folded=folded)
    assert_rounds(y, 160000 * 2**-20)
    y = run(device, "Einsum", big, big, small, equation="ij,jk,kl->il", folded=folded)
    assert_rounds(y, 4 * 40000**2 * 2**-20)


@pytest.mark.sampled
def test_celu_leaves_a_positive_number_as_it_is(device):
    x = f32([3e38, 1e-44, *np.linspace(0, 9, 50)])
    assert run(device, "Celu", x, alpha=0.3).tolist() == x.tolist()
