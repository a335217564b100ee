"""What exporters write becomes the kernels that it should."""

import numpy as np
import onnx
import pytest
from nets import Net, assert_near, check_model, converted_bert, normal_inputs, peer

SHAPE = 2, 3, 40, 16


def qkv(net, shape=SHAPE):
    return [net.input(name, shape) for name in "qkv"]


def swapped(net, k):
    return net.Transpose(k, perm=[0, 1, 3, 2])


def attention_kernels(program):
    return sum("attention" in kernel.name for kernel in program.kernels)


@pytest.mark.quick(2)
@pytest.mark.parametrize("precision, bound", [(None, 1e-5), ("fp16", 2e-3)])
@pytest.mark.parametrize("spelling", ["div", "mul", "query", "both", "where", "guard"])
def test_each_spelling_of_attention_is_one_kernel(spelling, precision, bound, device):
    net, visible = Net(), np.tril(np.ones((40, 40), np.bool_), -1)
    q, k, v = qkv(net)
    q = net.Mul(q, 0.5) if spelling in ("query", "both") else q
    k = net.Mul(swapped(net, k), 0.5) if spelling == "both" else swapped(net, k)
    scores = net.MatMul(q, k)
    scores = net.Div(scores, 4.0) if spelling == "div" else net.Mul(scores, 0.25)
    if spelling == "where":
        scores = net.Where(visible, scores, np.finfo(np.float32).min)
    if spelling == "guard":  # The first row sees nothing.
        scores = net.Add(scores, np.where(visible, 0, -np.inf).astype(np.float32))
    weights = net.Softmax(scores, axis=-1)
    weights = net.Where(net.IsNaN(weights), 0.0, weights) if spelling == "guard" else weights
    program = check_model(
        net.model(net.MatMul(weights, v)), device, kernels=1, bound=bound, precision=precision
    )
    assert attention_kernels(program) == 1


@pytest.mark.quick(2)
@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"softcap": 2.0}])
def test_the_attention_operator_is_one_kernel(options, device):
    net = Net(opset=23)
    q, k, v = net.input("q", (2, 6, 40, 16)), *(net.input(name, SHAPE) for name in "kv")
    assert (
        attention_kernels(
            check_model(net.model(net.Attention(q, k, v, **options)), device, kernels=1)
        )
        == 1
    )


def test_past_keys_are_joined_and_returned(device):
    net = Net()
    q, k, v = qkv(net, (2, 3, 1, 16))
    k, v = (net.Concat(net.input(f"past_{x}", SHAPE), x, axis=2) for x in (k, v))
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, swapped(net, k))), v), k, v)
    assert attention_kernels(check_model(model, device, kernels=3)) == 1


@pytest.mark.parametrize(
    "kind", ["LayerNormalization", "RMSNormalization", "Gelu", "Softmax", "spelled"]
)
def test_norms_gelu_and_softmax_are_one_kernel(kind, device):
    net = Net(opset=12 if kind == "spelled" else 23)
    x = net.input("x", (5, 200))
    gains = [net.weight(200)] * ("Norm" in kind)
    y = net.spelled_layer_norm(x, 200) if kind == "spelled" else getattr(net, kind)(x, *gains)
    check_model(net.model(y), device, kernels=1)


@pytest.mark.quick(1)
def test_a_long_chain_of_norms_compiles(device):
    net = Net(opset=12)
    x = net.input("x", (3, 40))
    for _ in range(12):
        x = net.spelled_layer_norm(x, 40)
    check_model(net.model(x), device, bound=1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "precision, bound", [(None, 1e-5), ("fp16", 3e-3), ("bf16", 2e-2), ("tf32", 5e-3)]
)
def test_a_chain_of_convolutions_has_no_copies_and_no_batch_norms(precision, bound, device):
    net = Net()

    def layer(x, inputs, outputs, taps):
        y = net.Conv(x, net.weight(outputs, inputs, taps, taps) / 3, pads=[taps // 2] * 4)
        return net.BatchNormalization(
            y, *(1 + net.weight(outputs) for _ in "sbm"), 2 + net.weight(outputs)
        )

    x = net.MaxPool(
        net.Relu(layer(net.input("x", (2, 3, 20, 20)), 3, 32, 3)),
        kernel_shape=[3, 3],
        strides=[2, 2],
    )
    x = net.Relu(net.Add(layer(net.Relu(layer(x, 32, 64, 1)), 64, 32, 3), x))
    model = net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weight(32, 10)))
    program = check_model(model, device, kernels=6, bound=bound, precision=precision)
    assert "migraphx.sqrt" not in program._executable.graph_text
    if device.target.startswith("sm_") and precision:
        assert f".{precision.replace('fp', 'f')}" in program.kernels[3].assembly


@pytest.mark.quick(1)
@pytest.mark.parametrize("precision, bound", [(None, 1e-5), ("fp16", 3e-3), ("tf32", 5e-3)])
def test_bert_as_tensorflows_converter_writes_it(precision, bound, device):
    model, random = converted_bert(), np.random.default_rng(0)
    inputs = {"unique_ids:0": np.int64([7]), "input_ids:0": random.integers(0, 100, (1, 256))}
    inputs |= {name: random.integers(0, 2, (1, 256)) for name in ("segment_ids:0", "input_mask:0")}
    assert (
        attention_kernels(check_model(model, device, inputs, bound=bound, precision=precision)) == 1
    )


@pytest.mark.quick(1)
def test_equal_layers_share_one_kernel(device):
    net = Net()
    x = net.input("x", (20, 300))
    for _ in range(5):
        x = net.Tanh(net.MatMul(x, net.weight(300, 300)))
    assert len(set(check_model(net.model(x), device, kernels=5).kernels)) == 1


def test_kernels_that_differ_in_the_sign_of_a_zero_are_not_shared(device):
    net = Net()
    x, y = net.input("x", [3]), net.input("y", [3])
    program = device.compile(net.model(net.Mul(x, 0.0), net.Mul(y, -0.0)))
    outputs = program(np.ones(3, np.float32), np.ones(3, np.float32))
    assert [np.signbit(out).all() for out in outputs] == [False, True]


def test_quantized_operators(device):
    net, random = Net(), np.random.default_rng(0)
    x, scale, zero = net.DynamicQuantizeLinear(net.input("x", (20, 64)), outputs=3)
    w = random.integers(-60, 60, (64, 48), np.int8)
    y = net.Mul(
        net.Cast(net.MatMulInteger(x, w, zero, np.int8(3)), to=onnx.TensorProto.FLOAT), scale
    )
    rounded = net.DequantizeLinear(net.QuantizeLinear("x", 0.05, np.int8(0)), 0.05, np.int8(0))
    model = net.model(y, net.MatMul(rounded, net.DequantizeLinear(w, 0.1, np.int8(0))))
    inputs = normal_inputs(model)
    assert_near(device.compile(model).run(inputs).values(), peer(model, inputs))


@pytest.mark.quick(1)
@pytest.mark.parametrize("precision, bound", [(None, 1e-5), ("fp16", 3e-3)])
@pytest.mark.parametrize("spelling", ["plain", "gemm", "scaled", "no key bias", "shared heads"])
def test_q_k_and_v_are_one_product(spelling, precision, bound, device):
    net = Net(opset=23)
    x = net.input("x", (2, 40, 48))

    def heads(count, bias=True):
        w, b = net.weight(48, 16 * count), net.weight(16 * count)
        if spelling == "gemm":
            y = net.Gemm(net.Reshape(x, [80, 48]), w.T.copy(), b, transB=1)
        else:
            y = net.Add(b, net.MatMul(x, w)) if bias else net.MatMul(x, w)
        return net.Transpose(net.Reshape(y, [2, 40, count, 16]), perm=[0, 2, 1, 3])

    shared = 2 if spelling == "shared heads" else 4
    q, k, v = heads(4), heads(shared, spelling != "no key bias"), heads(shared)
    if spelling == "shared heads":
        out = net.Attention(q, k, v)
    else:
        k = swapped(net, k)
        q, k = (net.Div(q, 3.0), net.Mul(0.5, k)) if spelling == "scaled" else (q, k)
        out = net.MatMul(net.Softmax(net.MatMul(q, k)), v)
    check_model(net.model(out), device, kernels=2, bound=bound, precision=precision)


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("reader", ["rotary", "norm", "caller"])
def test_projections_of_any_width_merge_however_they_are_read(reader, device):
    net = Net(opset=23)
    x, angles = net.input("x", (2, 40, 48)), net.weight(40, 16)

    def turn(y):
        low, high = net.Split(y, axis=3, num_outputs=2, outputs=2)
        turned = net.Concat(net.Neg(high), low, axis=3)
        return net.Add(net.Mul(y, np.cos(angles)), net.Mul(turned, np.sin(angles)))

    q, k, v = (
        net.Transpose(
            net.Reshape(net.MatMul(x, net.weight(48, 16 * n)), [2, 40, n, 16]), perm=[0, 2, 1, 3]
        )
        for n in (4, 1, 1)
    )
    if reader == "norm":
        q, k = (net.RMSNormalization(y, 1 + net.weight(16)) for y in (q, k))
    if reader != "caller":
        q, k = turn(q), turn(k)
    model = net.model(net.Attention(q, k, v), *([k, v] if reader == "caller" else []))
    assert sum("contract" in kernel.name for kernel in check_model(model, device).kernels) == 1


@pytest.mark.quick(1)
def test_projections_that_other_work_reads_stay_apart(device):
    net = Net()
    x = net.input("x", (40, 48))
    gate, up = (net.MatMul(x, net.weight(48, 300)) for _ in "gu")
    program = check_model(net.model(net.Mul(net.Sigmoid(gate), up)), device, kernels=2)
    assert "migraphx.slice" not in program._executable.graph_text


def test_a_half_precision_residual_is_stored_once_and_narrow(device):
    net = Net()
    x, half = (
        net.input("x", (64, 96), np.float16),
        lambda *shape: net.weight(*shape).astype(np.float16),
    )
    y = net.LayerNormalization(net.Add(net.MatMul(x, half(96, 96)), x), half(96), half(96))
    inputs = {"x": np.random.default_rng(0).standard_normal((64, 96)).astype(np.float16)}
    program = check_model(net.model(y), device, inputs, kernels=2, bound=2e-3)
    assert program.workspace_bytes == 64 * 96 * 2
