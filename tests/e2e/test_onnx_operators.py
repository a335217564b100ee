"""ONNX's larger operators and those of `com.microsoft` match onnxruntime, and refuse bad nodes by name."""

import random
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from nets import Net, assert_near, peer
from operator_cases import CASES, Fed
from programs import CPU

import mixr
from mixr.frontend.onnx import Model, NeedsValues, import_model
from mixr.runtime.symbolic import ranges_of


def compare(outputs, expected, bound):
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype == np.uint8:  # A quotient near a tie may round either way.
            steps = np.abs(actual.astype(int) - wanted)
            assert actual.dtype == wanted.dtype and steps.max() <= 1 and steps.mean() < 0.02
        else:
            assert_near([actual], [wanted], bound)


@pytest.mark.quick(12)
@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_a_node_matches_onnxruntime(name, device):
    model, feeds = CASES[name].build()
    compare(device.compile(model).run(feeds).values(), peer(model, feeds), CASES[name].bound)


def convert_floats(model, dtype):
    for tensor in model.graph.initializer:
        if (values := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(dtype), tensor.name))
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


@pytest.mark.sampled
@pytest.mark.quick(4)
@pytest.mark.parametrize(
    "name", [x for x in CASES if not re.search("quantize|-matmul$|^grid-[nc]", x)]
)
def test_a_node_in_f16_is_near_its_result_in_f32(name):
    model, feeds = CASES[name].build()
    halves = {k: x.astype(np.float16) if x.dtype == np.float32 else x for k, x in feeds.items()}
    outputs = CPU.compile(convert_floats(CASES[name].build()[0], np.float16)).run(halves).values()
    expected = peer(model, {k: x.astype(feeds[k].dtype) for k, x in halves.items()})
    assert_near(
        outputs, [x.astype(np.float16) if x.dtype == np.float32 else x for x in expected], 2e-3
    )


OPEN = [name for name, x in CASES.items() if any(getattr(i, "names", "") for i in x.inputs)]
OPEN.remove("attention-starts")  # A mask of an open length is assumed to have only ends.


@pytest.mark.quick(6)
@pytest.mark.sampled
@pytest.mark.parametrize("name", OPEN)
def test_its_axes_stay_open(name, capsys):
    model, feeds = CASES[name].build(is_open=True)
    program = CPU.compile(model)
    compare(program.run(feeds).values(), peer(model, feeds), CASES[name].bound)
    assert all(x.low != x.high for x in ranges_of(program).values())
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "name, position, shape, message",
    [
        ("heads", 1, (8,), "its key must have 3 or 4 or 5 axes"),
        ("grouped-sinks", 4, None, "its past key and past value must be given together"),
        ("table-bytes", 2, (1, 1), "its scales must have the shape"),
        ("embed", 7, (2, 4), "its mask must have the shape"),
        ("experts-1-silu", 3, (99, 4), "each layer must be for"),
    ],
)
def test_an_input_that_does_not_fit_is_named(name, position, shape, message):
    inputs = [*CASES[name].inputs]
    inputs[position] = shape and Fed(shape)
    model, _ = replace(CASES[name], inputs=inputs).build()
    with pytest.raises(mixr.Error, match=f"node 'it': .*{message}"):
        import_model(read := Model(model), read.resolve({}), {})


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", CASES)
def test_a_damaged_node_is_refused_by_name_or_imported(name):
    """Importing must raise nothing but an Error that names the node."""
    choose, refused = random.Random(name), 0
    for trial in range(12):
        model, _ = CASES[name].build()
        (node,), kind = model.graph.node, choose.randrange(3)
        if not trial:
            node.input[0] = ""
        elif kind == 0:
            node.input[choose.randrange(len(node.input))] = choose.choice(["", "", *node.input])
        elif kind == 1 and node.attribute:
            attribute, value = (
                choose.choice(node.attribute),
                choose.choice([0, -1, 7, 1.5, "?", [3]]),
            )
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
        else:
            dims = choose.choice(model.graph.input).type.tensor_type.shape.dim
            dims.pop() if choose.random() < 0.5 else setattr(choose.choice(dims), "dim_value", 11)
        try:
            import_model(read := Model(model), read.resolve({}), {})
        except mixr.Error as error:
            assert "node 'it': " in error.message
            refused += 1
        except NeedsValues:
            pass
    assert refused


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("grouped-step", {"sliding_window_cache": 1}, "attribute sliding_window_cache=1 is not"),
        ("bits-groups", {"weight_prepacked": 1}, "attribute weight_prepacked=1 is not"),
        ("attention-past", {"past_present_share_buffer": 1}, "past_present_share_buffer=1 is not"),
        ("heads", {"unidirectional": 1}, "it needs one query, or a new key for each"),
        ("grouped-step", {"local_window_size": 0}, "local_window_size must be a positive"),
        ("grid-volume", {"mode": "area"}, "its mode must be one of linear, nearest, cubic"),
    ],
)
def test_a_setting_that_mixr_lacks_is_never_ignored(name, change, message):
    model, _ = CASES[name].build()
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in change.items())
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(model)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "name", ["attention-flags", "heads-past", "grouped-prompt", "grouped-step", "grouped-sinks"]
)
def test_each_attention_reaches_the_attention_kernel(name, dtype):
    model = convert_floats(CASES[name].build()[0], dtype)
    launches = mixr.compile(model, "sm_90a", simulate=True)._plan.launches
    assert sum(":attention:" in launch.config for launch in launches) == 1


def test_a_cache_may_hold_anything_past_its_length():
    model, feeds = CASES["grouped-shared-cache"].build()
    expected = peer(model, feeds)
    for name in "x3", "x4":
        feeds[name][0, :, 6:], feeds[name][1, :, 3:] = np.nan, np.inf
    compare(CPU.compile(model).run(feeds).values(), expected, 1e-5)


def test_padding_hides_a_point_at_infinity_and_an_infinite_border():
    net = Net(opset=20)
    model = net.model(net.GridSample(net.input("x", (1, 1, 2, 2)), net.input("grid", (1, 1, 3, 2))))
    grid = np.float32([[[[np.inf, 0], [-1e30, 0], [0, 3]]]])
    (result,) = CPU.compile(model)(np.full((1, 1, 2, 2), np.inf, np.float32), grid)
    assert result.tolist() == [[[[0, 0, 0]]]]


# ---- Fourier transforms


def to_parts(z):
    return np.stack([z.real, z.imag], axis=-1).astype(np.float32)


@pytest.mark.few(16)
@pytest.mark.quick(3)
@pytest.mark.sampled
@pytest.mark.parametrize("form", ["complex", "inverse", "half", "inverse-half"])
@pytest.mark.parametrize("n", [1, 30, 67, 400, 2 * 131, 8192])
def test_a_transform_of_any_length_matches_numpy(n, form, device):
    x = Fed((2, 50 if "inverse" in form else n, 1 if form == "half" else 2)).draw(
        np.random.default_rng(n)
    )
    z = x[..., 0] + 1j * x[..., -1] * (x.shape[-1] - 1)
    net, flags = Net(opset=20), {"inverse": "inverse" in form, "onesided": "half" in form}
    model = net.model(net.DFT(net.input("x", x.shape), np.int64(n), **flags))
    function = {"complex": "fft", "inverse": "ifft", "half": "fft", "inverse-half": "irfft"}[form]
    expected = to_parts(getattr(np.fft, function)(z, n))
    expected = {"half": expected[:, : n // 2 + 1], "inverse-half": expected[..., :1]}.get(
        form, expected
    )
    assert_near(device.compile(model)(x), [expected], 2e-6)


@pytest.mark.parametrize("n", [1 << 16, 65537])
def test_a_transform_takes_work_of_n_log_n(n):
    net = Net(opset=20)
    program = mixr.compile(net.model(net.DFT(net.input("x", (1, n, 2)))), "sm_80", simulate=True)
    assert sum(launch.operations for launch in program._plan.launches) < 1000 * n * np.log2(n)


def test_one_spectrogram_serves_any_length(capsys):
    net, window = Net(), np.hanning(400).astype(np.float32)
    model = net.model(net.STFT(net.input("x", ("batch", "samples", 1)), np.int64(160), window))
    program = CPU.compile(model)
    for shape in (1, 400, 1), (3, 4321, 1):
        x = Fed(shape).draw(np.random.default_rng(0))
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, axis=1)[:, ::160]
        assert_near(program(x), [to_parts(np.fft.rfft(frames * window))], 2e-6)
    assert not capsys.readouterr().err


# ---- Random numbers


def draw(device, op_type, *inputs, **attributes):
    net = Net(opset=22)
    names = [net.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(inputs)]
    model = net.model(*(getattr(net, op_type)(*names, **attributes) for _ in range(2)))
    return device.compile(model)(*inputs)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_noise_has_its_distribution_and_two_nodes_are_independent(dtype):
    like = np.zeros((200, 500), dtype)
    a, b = (x.astype(float) for x in draw(CPU, "RandomUniformLike", like, low=-1.0, high=1.0))
    assert a.min() >= -1 and a.max() < 1
    assert np.abs(np.sort(a, None) - np.linspace(-1, 1, a.size)).max() < 0.015
    for other in b, np.roll(a, 1, 0), np.roll(a, 1, 1):
        assert abs(np.corrcoef(a.flat, other.flat)[0, 1]) < 0.015
    z = (draw(CPU, "RandomNormalLike", like, mean=3.0, scale=2.0)[0].astype(float) - 3) / 2
    assert [np.mean(z**k) for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.1)


@pytest.mark.quick(1)
def test_a_seed_gives_the_same_bits_on_every_target(device):
    first = draw(device, "RandomUniform", shape=[3, 40], seed=5.0)[0]
    np.testing.assert_array_equal(first, draw(CPU, "RandomUniform", shape=[3, 40], seed=5.0)[0])
    assert (first != draw(CPU, "RandomUniform", shape=[3, 40], seed=6.0)[0]).all()


def test_draws_follow_their_probabilities():
    chances = np.float32([0, 0.2, 0.5, 0, 0.3])
    with np.errstate(divide="ignore"):
        classes = draw(CPU, "Multinomial", np.log(chances)[None] + 90, sample_size=20000)[0]
    shares = np.bincount(classes[0], minlength=5) / 20000
    assert shares == pytest.approx(chances, abs=0.015) and not shares[chances == 0].any()
    ones = draw(CPU, "Bernoulli", np.tile(chances * 2, (20000, 1)))[0]
    assert ones.mean(0) == pytest.approx(chances * 2, abs=0.015)


def test_dropout_in_training_scales_what_it_keeps():
    net = Net()
    model = net.model(*net.Dropout(net.input("x", (20000,)), 0.75, True, outputs=2))
    y, mask = CPU.compile(model)(np.ones(20000, np.float32))
    assert (y == 4 * mask).all() and mask.mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("op_type", ["RandomNormalLike", "Dropout"])
def test_verify_does_not_compare_noise_with_that_of_onnx(op_type):
    net, more = Net(), [0.5, True] * (op_type == "Dropout")
    report = mixr.verify(
        net.model(getattr(net, op_type)(net.input("x", (50,)), *more)), target="cpu"
    )
    assert report.passed and "draws random numbers" in str(report)


# ---- Sequences and control flow

GRAPHS = {
    "sequence": """g (float[6, 20] x) => (float[] y, float[] z, int64 n) <int64 four = {4}, int64 one = {1}> {
        parts = SplitToSequence <axis = 1> (x, four)
        second = SequenceAt(parts, one)
        fewer = SequenceErase(parts)
        more = SequenceInsert(fewer, second, four)
        negated = SequenceMap <body = b (float[N, M] a) => (float[N, M] c) { c = Neg(a) }> (more)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (negated)
        rows = SplitToSequence <keepdims = 0> (x)
        z = SequenceAt(rows, one)
        n = SequenceLength(rows)
    }""",
    "loop-into-a-sequence": """g (float[6, 20] x) => (float[] y) <int64 n = {3}, bool go = {1}> {
        none = SequenceEmpty()
        last, all = Loop <body = b (int64 i, bool c, float[6, 20] s, seq(float[6, 20]) q) =>
            (bool d, float[6, 20] t, seq(float[6, 20]) r) {
            d = Identity(c)
            t = Add(s, x)
            r = SequenceInsert(q, t)
        }> (n, go, x, none)
        y = ConcatFromSequence <axis = 0> (all)
    }""",
    "no-trips": """g (float[6, 20] x) => (float[] y, float[] rows) <int64 n = {0}, bool go = {1}> {
        y, rows = Loop <body = b (int64 i, bool c, float[6, 20] s) =>
            (bool d, float[6, 20] t, float[6, 20] row) {
            d = Identity(c)
            t = Add(s, x)
            row = Neg(s)
        }> (n, go, x)
    }""",
    "branch-on-data": """g (float[6, 20] x) => (float[] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        c = Greater(total, zero)
        y = If (c) <then_branch = a () => (float[6, 20] p) { p = Abs(x) },
            else_branch = b () => (float[6, 20] q) { q = Neg(x) }>
    }""",
    "loop-that-ends-on-data": """g (float[6, 20] x) => (float[] y)
        <int64 n = {9}, bool go = {1}, float most = {20}> {
        y = Loop <body = b (int64 i, bool c, float[6, 20] s) => (bool d, float[6, 20] t) {
            t = Add(s, s)
            top = ReduceMax <keepdims = 0> (t)
            d = Less(top, most)
        }> (n, go, x)
    }""",
    "out-of-order": "g (float[6, 20] x) => (float[] y) { y = Add(b, a) \n b = Neg(a) \n a = Exp(x) }",
}


def parse(name):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 19]>\n' + GRAPHS[name])
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.quick(3)
@pytest.mark.sampled
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_matches_onnxruntime(name, device):
    program = device.compile(model := parse(name))
    x = Fed((6, 20)).draw(np.random.default_rng(0))
    for each in x, -x, x / 1000:
        assert_near(program(each), peer(model, {"x": each}))


@pytest.mark.parametrize(
    "nodes, message",
    [
        ("y = SplitToSequence(x)", "output 'y': only tensors are supported"),
        ("s = SplitToSequence(x) \n y = Neg(s)", "Neg node 'y': its input 0 must be a tensor"),
        ("y = SequenceErase(x)", "SequenceErase node 'y': its first input must be a sequence"),
        (
            "y = Neg(z) \n z = Neg(y)",
            "Neg node 'y': the value 'z' is used before anything makes it",
        ),
    ],
)
def test_a_sequence_is_never_taken_for_a_tensor(nodes, message):
    text = f'<ir_version: 10, opset_import: ["" : 19]> g (float[3] x) => (float[3] y) {{ {nodes} }}'
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(onnx.parser.parse_model(text))


def test_a_loop_without_a_real_limit_is_not_unrolled_in_search_of_its_end():
    """PyTorch writes the largest integer as the limit of a loop that has a break."""
    model = parse("loop-that-ends-on-data")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.int64(2**63 - 1), "n"))
    x = Fed((6, 20)).draw(np.random.default_rng(0)) / 2**30
    assert_near(CPU.compile(model)(x), peer(model, {"x": x}))


def test_a_phase_as_pytorch_exports_it_is_pi_for_a_negative_bin_and_never_nan():
    net, window = Net(), np.hanning(21)[:20].astype(np.float32)
    model = net.model(net.STFT(net.input("x", (1, 40, 1)), np.int64(5), window))
    real, imaginary = np.moveaxis(CPU.compile(model)(np.full((1, 40, 1), -0.5, "f"))[0], -1, 0)
    assert (real[..., 0] < 0).all() and (imaginary[..., 0] > 0).all()
    assert ((real != 0) | (imaginary != 0)).all()


def test_a_scale_that_f32_rounds_up_keeps_an_open_length_simple(capsys):
    net = Net()
    x = net.input("x", (1, 2, "n"))
    larger = net.Resize(x, "", np.float32([1, 1, 300]))
    model = net.model(
        net.Add(x, net.Resize(larger, "", np.float32([1, 1, 1 / 300]), mode="linear"))
    )
    program = CPU.compile(model)
    for n in 3, 500:
        feeds = {"x": Fed((1, 2, n)).draw(np.random.default_rng(n))}
        assert_near(program.run(feeds).values(), peer(model, feeds))
    assert not capsys.readouterr().err


def test_a_product_whose_operand_fits_no_tile_still_has_a_schedule():
    net = Net(opset=20)
    assert mixr.compile(
        net.model(net.DFT(net.input("x", (2, 262, 2)))), "sm_80", simulate=True
    ).kernels
