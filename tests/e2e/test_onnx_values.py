"""Cases that other compilers got wrong, each with its right value."""

import numpy as np
import onnx
import pytest
from nets import Net, assert_near, check_model, normal_inputs
from onnx.reference import ReferenceEvaluator


def run(device, op_type, *arrays, opset=23, folded=False, **attributes):
    """One operator on inputs that are given at run time, or else on constants."""
    net, arrays = (
        Net(opset),
        [np.asarray(x, np.float32) if isinstance(x, list) else x for x in arrays],
    )
    names = (
        arrays if folded else [net.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
    )
    return device.compile(net.model(getattr(net, op_type)(*names, **attributes)))(
        *arrays * (not folded)
    )[0]


def test_a_fully_masked_row_of_the_attention_operator_is_zero(device):
    zeros, v = [[[[0], [0]]]], [[[[2], [6]]]]
    by_flags = run(device, "Attention", zeros, zeros, v, np.array([[True, False], [False, False]]))
    assert by_flags.ravel().tolist() == [2, 0]
    assert run(
        device, "Attention", zeros, zeros, v, [[0, -1e4], [-1e4, -1e4]]
    ).ravel().tolist() == [2, 4]
    assert np.isnan(run(device, "Softmax", [-np.inf, -np.inf])).all()


def test_a_query_head_reads_its_own_group(device):
    q, k, v = np.zeros((1, 6, 1, 1), np.float32), [[[[0]], [[0]]]], [[[[10]], [[20]]]]
    assert run(device, "Attention", q, k, v).ravel().tolist() == [10, 10, 10, 20, 20, 20]


@pytest.mark.quick(3)
@pytest.mark.parametrize("folded", [False, True])
def test_negative_indices(folded, device):
    data, options = [[1, 2, 3], [4, 5, 6]], {"folded": folded}
    assert run(device, "Gather", data, np.int64([-1, -3]), axis=1, **options).tolist() == [
        [3, 1],
        [6, 4],
    ]
    assert run(
        device, "GatherElements", data, np.int64([[-1], [-2]]), axis=1, **options
    ).tolist() == [[3], [5]]
    assert run(device, "GatherND", data, np.int64([[-1, -3]]), **options).tolist() == [4]
    assert run(device, "ScatterND", data, np.int64([[-1, -3]]), [9], **options).tolist() == [
        [1, 2, 3],
        [9, 5, 6],
    ]


def test_an_index_out_of_range_reads_nothing_out_of_bounds(device):
    assert run(device, "Gather", [1, 2, 3], np.int64([3, 2**40, -4, -(2**40)])).tolist() == [
        3,
        3,
        1,
        1,
    ]


@pytest.mark.parametrize("folded", [False, True])
def test_integer_division_and_remainders(folded, device):
    a, b = np.int64([-9, 9, -9, 9]), np.int64([4, -4, -4, 4])
    assert run(device, "Div", a, b, folded=folded).tolist() == [-2, -2, 2, 2]
    assert run(device, "Mod", a, b, folded=folded).tolist() == [3, -3, -1, 1]
    assert run(device, "Mod", a, b, fmod=1, folded=folded).tolist() == [-1, 1, -1, 1]


def test_large_arguments_keep_their_remainders(device):
    x = np.float32([1e10, -3.3e20, 3e38, 1e-20, 355])
    np.testing.assert_array_equal(run(device, "Mod", x, [0.7], fmod=1), np.fmod(x, np.float32(0.7)))
    for name, function in ("Sin", np.sin), ("Cos", np.cos), ("Atan", np.arctan):
        np.testing.assert_allclose(run(device, name, x), function(x.astype(np.float64)), 2e-7)


def test_a_remainder_of_doubles_is_exact_for_any_quotient(device):
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 300), np.uint64).view(np.float64)
    ends = np.float64([5e-324, 1.5e-323, 2.3e-308, 3, -1e300, 1.7e308, 0, np.inf])
    a, b = np.append(a, ends.repeat(8)), np.append(b, np.tile(ends, 8))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(device, "Mod", a, b, fmod=1), np.fmod(a, b))


def test_empty_sums(device):
    empty = np.zeros((2, 0), np.float32)
    assert run(device, "MatMul", empty, np.zeros((0, 3), np.float32)).tolist() == [[0, 0, 0]] * 2
    assert run(device, "ReduceSum", empty, np.int64([1]), keepdims=0).tolist() == [0, 0]


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_ceil_mode_does_not_change_the_divisor(count_include_pad, device):
    options = {
        "kernel_shape": [3],
        "strides": [2],
        "ceil_mode": 1,
        "count_include_pad": count_include_pad,
    }
    assert run(device, "AveragePool", [[[3, 6, 9, 12]]], **options).ravel().tolist() == [6, 10.5]


def test_a_long_cumulative_sum(device):
    x = np.arange(2100).reshape(3, 700)
    np.testing.assert_array_equal(run(device, "CumSum", x, np.array(1)), x.cumsum(1))


def test_fp16_does_not_overflow_inside_a_spelled_out_layer_norm(device):
    net = Net(opset=12)
    centred = net.Sub(x := net.input("x", [4]), net.ReduceMean(x, axes=[-1]))
    y = net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-5)))
    program = device.compile(
        net.model(net.MatMul(y, np.eye(4, dtype=np.float32))), precision="fp16"
    )
    (out,) = program(np.float32([-600, -200, 200, 600]))
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)


def test_tf32_rounds_and_does_not_truncate(device):
    net, almost_one = Net(), np.full((16, 16), 1 - 2**-20, np.float32)
    program = device.compile(
        net.model(net.MatMul(net.input("x", (16, 16)), almost_one)), precision="tf32"
    )
    assert (program(almost_one)[0] == 16).all()


def test_a_weight_too_large_for_fp16_stays_in_f32(device):
    net = Net()
    check_model(
        net.model(net.MatMul(net.input("x", (9, 20)), net.weight(20, 9) * 1e6)),
        device,
        precision="fp16",
    )


@pytest.mark.quick(10)
@pytest.mark.seeds(24, 200)
def test_resize_with_every_option(seed, device):
    random, net = np.random.default_rng(seed), Net(opset=19)
    modes = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric tf_crop_and_resize"
    options = {
        "mode": random.choice(["linear", "cubic"]),
        "coordinate_transformation_mode": modes.split()[seed % 6],
        "antialias": random.integers(2),
        "exclude_outside": random.integers(2),
        "extrapolation_value": 7.0,
        "axes": [[2, 1], [-1], [0, 2]][random.integers(3)],
    }
    count = len(options["axes"])
    roi = random.uniform(-0.2, 1.2, 2 * count).astype(np.float32)  # It flips half the time.
    if random.integers(2):
        amount = [random.uniform(0.31, 2.4, count).astype(np.float32)]
    else:
        amount = ["", random.integers(2, 18, count)]
        options["keep_aspect_ratio_policy"] = random.choice(
            ["stretch", "not_larger", "not_smaller"]
        )
    model = net.model(net.Resize(net.input("x", (8, 16, 16)), roi, *amount, **options))
    inputs = normal_inputs(model)
    assert_near(
        device.compile(model).run(inputs).values(), ReferenceEvaluator(model).run(None, inputs)
    )


@pytest.mark.parametrize("opset", [7, 9, 10])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_and_the_first_resize(mode, opset, device):
    net, scales = Net(opset), [1.0, 1.0, 2.0, 2.5]
    x = net.input("x", (1, 2, 5, 6))
    y = (
        net.Upsample(x, scales=scales, mode=mode)
        if opset == 7
        else getattr(net, "Upsample" if opset == 9 else "Resize")(x, scales, mode=mode)
    )
    check_model(net.model(y), device, kernels=1)


def test_the_first_resize_shrinks_one_axis_and_grows_another(device):
    net = Net(opset=10)
    check_model(net.model(net.Resize(net.input("x", (1, 2, 9, 6)), [1.0, 1.0, 0.6, 1.5])), device)


def test_local_functions_and_constant_branches(device):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "mine" : 1]>
        test (float[3] x) => (float[3] y) {
          a = mine.Scaled <by = 3.0> (x)
          y = mine.Scaled (a)
        }
        <domain: "mine", opset_import: ["" : 18]>
        Scaled <by: float = 0.5> (x) => (y) {
          size = Size(x)
          two = Constant <value_int = 2> ()
          long = Greater(size, two)
          y = If (long) <
            then_branch = t () => (float[3] z) { k = Constant <value_float: float = @by> () z = Mul(x, k) },
            else_branch = e () => (float[3] z) { z = Neg(x) }>
        }""")
    assert device.compile(model)(np.float32([2, 4, 6]))[0].tolist() == [3, 6, 9]
