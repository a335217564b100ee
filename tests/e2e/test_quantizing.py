"""Quantize to int8, fp8 and int4, with and without a budget for the error."""

import commands
import numpy as np
import onnx
import pytest
from nets import Net, normal_inputs, peer

import mixr
from mixr.dtypes import f16
from mixr.runtime.program import executable_of
from mixr.transforms.quantize.weights import round_by_block


def relative_error(actual, wanted):
    return np.linalg.norm(actual.astype(np.float64) - wanted) / np.linalg.norm(wanted)


def widths(program):
    return [layer.width for layer in program.quantization.layers]


def residual_network():
    net = Net()

    def convolve(x, inputs, outputs, taps):
        filters = net.weight(inputs * taps * taps, outputs).T.reshape(outputs, inputs, taps, taps)
        return net.Conv(x, filters.copy(), net.weight(outputs), pads=[taps // 2] * 4)

    x = net.Relu(convolve(net.input("x", [2, 3, 16, 16]), 3, 16, 3))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Relu(net.Add(convolve(x, 16, 32, 3), convolve(x, 16, 32, 1)))
    x = net.Relu(net.Add(convolve(x, 32, 32, 1), x))
    return net.model(net.MatMul(net.Flatten(net.GlobalAveragePool(x)), net.weight(32, 16)))


def perceptron(rows=16, dtype=np.float32, outlier=1.0):
    """An `outlier` scales one input channel of the second layer up, and its weights down."""
    net, factors = Net(), np.float32([outlier] + [1] * 63)
    first, second, third = net.weight(64, 64), net.weight(64, 64), net.weight(64, 32)
    x = net.input("x", [rows, 64], dtype)
    x = net.Relu(net.MatMul(x, (first * factors).astype(dtype)))
    x = net.Relu(net.MatMul(x, (second / factors[:, None]).astype(dtype)))
    return net.model(net.MatMul(x, third.astype(dtype)))


def draw(rows=16, seed=0, dtype=np.float32):
    return {"x": np.random.default_rng(seed).standard_normal((rows, 64)).astype(dtype)}


def test_a_residual_network_passes_only_bytes_between_its_kernels():
    inputs = normal_inputs(model := residual_network())
    program = mixr.compile(model, "cpu", precision="int8", calibration=[inputs])

    error = relative_error(program(inputs["x"])[0], peer(model, inputs)[0])
    assert 1e-4 < error < 0.02 and program.quantization.error == pytest.approx(error, rel=1e-2)
    assert widths(program) == ["f32"] + ["int8"] * 4
    assert "under 16 channels" in program.quantization.layers[0].reason
    text = executable_of(program).graph_text
    # The stem and its pool's padding, a branch, two blocks, and the average.
    assert text.count("migraphx.quantizelinear") == 6
    assert mixr.verify(program, inputs)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "precision, dtype, bound",
    [("fp8", np.float32, 0.1), ("int4", np.float16, 0.2), ("int8", np.float16, 0.03)],
)
def test_a_gpu_runs_each_precision(precision, dtype, bound):
    model, inputs = perceptron(dtype=dtype), draw(dtype=dtype)
    program = mixr.compile(
        model, "sm_90a", precision=precision, simulate=True, calibration=[inputs]
    )
    error = relative_error(program(inputs["x"])[0], peer(perceptron(), draw())[0])
    assert widths(program) == [precision] * 3
    assert error < bound and program.quantization.error == pytest.approx(error, rel=0.1)


@pytest.mark.slow
def test_the_costliest_layer_stays_wide_and_a_saved_program_says_why(tmp_path):
    model, calls = perceptron(outlier=300), [draw(seed=seed) for seed in range(2)]
    program = mixr.compile(model, "cpu", precision="int8", calibration=iter(calls), max_error=0.02)

    assert widths(program) == ["int8", "f32", "int8"]
    assert "alone has an error of" in repr(program.quantization)
    ours = np.stack([program(x["x"])[0] for x in calls])
    assert relative_error(ours, np.stack([peer(model, x)[0] for x in calls])) <= 0.02
    program.save(tmp_path / "saved.mixr")
    loaded = mixr.load(tmp_path / "saved.mixr")
    assert loaded.quantization.layers == program.quantization.layers
    np.testing.assert_array_equal(loaded(calls[0]["x"])[0], ours[0])


@pytest.mark.slow
def test_a_budget_tries_zero_points_before_wider_layers():
    model, settings = perceptron(), {"precision": "int8", "calibration": [draw()]}
    budget = 0.95 * mixr.compile(model, "cpu", **settings).quantization.error
    program = mixr.compile(model, "sm_90a", simulate=True, max_error=budget, **settings)
    assert widths(program) == ["int8"] * 3
    assert relative_error(program(draw()["x"])[0], peer(model, draw())[0]) <= budget


@pytest.mark.slow
def test_a_session_has_the_weights_of_its_program():
    net = Net()
    row = net.MatMul(net.input("x", [1, "new", 64]), net.weight(64, 32))
    present = net.Concat(net.input("past", [1, "old", 32]), row, axis=1)
    model = net.model(net.MatMul(row, net.weight(32, 32)), present)
    program = mixr.compile(model, "cpu", precision="int4")
    session, x = program.session(capacity=8, pairs={"past": present}), draw(1)["x"][None]
    (ours,), inputs = session.run({"x": x}).values(), {"x": x, "past": np.ones((1, 2, 32), "f")}
    assert 0.01 < relative_error(ours, peer(model, inputs)[0]) < 0.25
    assert relative_error(ours, program(*inputs.values())[0]) < 0.02


@pytest.mark.slow
def test_int4_widens_to_int8_weights_first_and_serves_other_sizes():
    model, calls = perceptron("rows"), [draw(16), draw(5)]
    program = mixr.compile(model, "cpu", precision="int4", calibration=calls, max_error=0.03)
    assert set(widths(program)) == {"int8 weights"}
    assert relative_error(program(draw(33)["x"])[0], peer(model, draw(33))[0]) < 0.03


def test_int4_needs_no_calibration_and_takes_an_eighth_of_the_bytes():
    keep = [(model := perceptron()).graph.node[-1].name]
    program = mixr.compile(model, "cpu", precision="int4", keep=keep)
    assert widths(program) == ["int4", "int4", "f32"] and program.quantization.error is None
    assert sum(x.nbytes for x in executable_of(program).weights) == 2 * (2048 + 512) + 8192
    assert 0.01 < relative_error(program(draw()["x"])[0], peer(model, draw())[0]) < 0.2


def test_blocks_of_zeros_and_of_tiny_weights_stay_finite():
    rows = np.float32([[0] * 32, [1e-12] * 32, np.arange(-8, 8).repeat(2)])
    levels, scales = round_by_block(rows, 32, f16)
    nibbles = np.stack([levels << 4 >> 4, levels >> 4], -1).reshape(3, 32)
    np.testing.assert_allclose(nibbles * scales.astype(np.float32), rows, atol=1e-11)


def test_mlir_quantizes_weights_that_are_inputs():
    text = """
    func.func @f(%x: !migraphx.shaped<32x64xf32, 64x1>, %w: !migraphx.shaped<64x32xf32, 32x1>)
        -> !migraphx.shaped<32x32xf32, 32x1> {
      %y = migraphx.dot %x, %w : <32x64xf32, 64x1>, <64x32xf32, 32x1> -> <32x32xf32, 32x1>
      %z = migraphx.dot %y, %y : <32x32xf32, 32x1>, <32x32xf32, 32x1> -> <32x32xf32, 32x1>
      return %z : !migraphx.shaped<32x32xf32, 32x1>
    }"""
    x, w = draw(32)["x"], draw(32, 1)["x"].T
    program = mixr.compile(text, "cpu", precision="int8", calibration=[(x, w)])
    assert widths(program) == ["int8", "f32"]
    assert 1e-3 < relative_error(program(x, w)[0], x @ w @ (x @ w)) < 0.03


def test_attention_is_no_layer():
    net = Net()
    q, k, v = (net.input(name, [2, 16, 16]) for name in "qkv")
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, k), axis=-1), v))
    program = mixr.compile(model, "cpu", precision="fp8", calibration=normal_inputs(model))
    assert [x.reason for x in program.quantization.layers] == ["it multiplies by no weights"] * 2


@pytest.mark.slow
def test_the_commands_calibrate_and_explain(tmp_path):
    onnx.save(perceptron(outlier=300), path := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", **draw())
    flags = f"{path} --target cpu --int8 --calibration {inputs} --max-error 0.02"
    explained = commands.run(f"mixr explain {flags}")
    assert "stays in f32, since in int8 it alone has an error" in explained.out
    assert "relative RMS error" in explained.err
    verified = commands.run(f"mixr verify {flags} --inputs {inputs}")
    assert verified.status == 0 and "loss of int8 against f32" in verified.out


@pytest.mark.parametrize(
    "options, message",
    [
        ({"precision": "int8"}, "int8 needs calibration inputs"),
        ({"precision": "int4", "max_error": 0.1}, "max_error needs calibration inputs"),
        ({"precision": "fp16", "calibration": [draw()]}, "need a precision of int8"),
        ({"precision": "fp8", "calibration": [draw()], "max_error": -1}, "positive number"),
        ({"precision": "fp8", "calibration": draw()["x"]}, "must be a list"),
        ({"precision": "fp8", "calibration": []}, "no inputs"),
        ({"precision": "fp8", "calibration": [draw()["x"] * np.nan]}, "itself gives NaN"),
        ({"precision": "fp8", "calibration": [draw(), draw(3)]}, "in calibration input 1: "),
        ({"precision": "fp8", "calibration": [{"y": 1}]}, "'y' is unknown and 'x' is missing"),
    ],
)
def test_a_wrong_request_is_refused(options, message):
    with pytest.raises(mixr.Error, match=message):
        mixr.compile(perceptron(), "cpu", **options)


def test_variants_for_an_open_batch_may_share_a_packed_filter(capsys):
    net, x = Net(), np.random.default_rng(0).standard_normal((2, 16, 8, 8), np.float32)
    y = net.Relu(net.Conv(net.input("x", ["n", 16, 8, 8]), net.weight(16, 16, 1, 1)))
    model = net.model(net.Conv(y, net.weight(16, 16, 3, 3), net.weight(16), pads=[1] * 4))
    program = mixr.compile(model, "sm_90a", precision="int8", simulate=True, calibration=[x])
    assert relative_error(program(x)[0], peer(model, {"x": x})[0]) < 0.03
    assert "compiles again" not in capsys.readouterr().err


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "options", [{"precision": "int8", "calibration": [draw()]}, {"precision": "int4"}]
)
def test_verify_quantizes_a_model_and_reports_the_loss(options):
    report = mixr.verify(perceptron(), draw(), target="cpu", **options)
    assert report and f"loss of {options['precision']} against f32" in str(report)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "outlier, factor, words", [(1, 0, "no product was quantized"), (1e6, 1, "give max_error")]
)
def test_a_poor_result_gets_a_note(outlier, factor, words, capsys):
    calls = [draw()["x"] * factor]
    mixr.compile(perceptron(outlier=outlier), "cpu", precision="int8", calibration=calls)
    assert words in capsys.readouterr().err
