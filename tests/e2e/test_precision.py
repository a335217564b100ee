"""Which products a lower precision rounds, and which it leaves in f32."""

import numpy as np
import onnx
import pytest
from commands import pipe, refusal
from nets import Net, normal_inputs, peer
from onnx import TensorProto, helper

import mixr
from mixr.dialects import products
from mixr.frontend.onnx import Model, import_model
from mixr.transforms.graph.precision import lower_precision

FLOAT = TensorProto.FLOAT


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reasons(model, keep=()):
    """For each product in order, why it stays in f32, or None if it is rounded."""
    model = Model(model)
    function, weights = import_model(model, model.resolve({}), {}, keep)
    lower_precision(function, weights, "bf16")
    for op in products.walk_products(function):
        assert (op.inputs[0].dtype.name == "f32") == bool(products.find_keep_reason(op))
    return [products.find_keep_reason(op) for op in products.walk_products(function)]


def kept(model, keep=()):
    return list(map(bool, reasons(model, keep)))


def dense(net, x, inputs=16, outputs=16):
    return net.MatMul(x, net.weight(inputs, outputs))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
def test_a_rotary_table_keeps_its_positions(precision):
    net, rates = Net(), np.float32([[1], [0.7498942], [0.1778279], [0.01]])
    positions = net.Cast(net.input("positions", (1, 4096), np.int64), to=FLOAT)
    program = mixr.compile(
        net.model(net.Cos(net.MatMul(rates, positions))), "cpu", None, None, precision
    )
    counted = np.arange(4096).reshape(1, -1)
    np.testing.assert_allclose(program(counted)[0], np.cos(rates * counted), atol=1e-3)


TOKENS, RATES = 2048, np.float32(1e4 ** -(np.arange(16) / 16))
POSITIONS = {
    "a cast": lambda net, p: net.Cast(p, to=FLOAT),
    "a range after a past": lambda net, p: net.Cast(
        net.Add(net.Range(0, TOKENS, 1), net.Slice(p, [0], [1])), to=FLOAT
    ),
    "a range of floats": lambda net, p: net.Add(
        net.Range(0.0, float(TOKENS), 1.0), net.Cast(net.Slice(p, [0], [1]), to=FLOAT)
    ),
    "a floor": lambda net, p: net.Floor(net.Exp(net.Log(net.Add(net.Cast(p, to=FLOAT), 0.5)))),
    "a table": lambda net, p: net.Gather(np.arange(4096, dtype=np.float32), p),
    "a mask's choice": lambda net, p: net.Where(net.Greater(p, 5), net.Cast(p, to=FLOAT), 1.0),
}
USES = {
    "an einsum": lambda net, p: net.Cos(net.Einsum(p, RATES, equation="i,j->ij")),
    "a scaling": lambda net, p: net.MatMul(
        net.Mul(net.Reshape(p, [-1, 1]), RATES), net.weight(16, 16)
    ),
    "differences": lambda net, p: net.MatMul(
        net.Reshape(p, [-1, 16]), np.float32(np.eye(16) - np.eye(16, k=1))
    ),
    "a mask": lambda net, p: net.Where(
        net.Less(net.MatMul(net.Reshape(p, [-1, 1]), np.ones((1, 16), np.float32)), 1025.0),
        1.0,
        0.0,
    ),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", POSITIONS)
def test_positions_are_not_rounded_however_they_are_made_and_used(source, use):
    net = Net()
    positions = POSITIONS[source](net, net.input("p", [TOKENS], np.int64))
    model, given = net.model(USES[use](net, positions)), {"p": np.arange(TOKENS)}
    (result,) = mixr.compile(model, "cpu", precision="bf16").run(given).values()
    np.testing.assert_allclose(result, peer(model, given)[0], atol=1e-3)


def ids(net, dtype=np.int64):
    return net.input("ids", (64, 16), dtype)


def floats(net, name="x"):
    return net.input(name, (64, 16))


GRID = np.arange(1024).reshape(64, 16)
INTEGERS = {
    "a cast": lambda net: net.Cast(ids(net), to=FLOAT),
    "bytes": lambda net: net.Div(net.Cast(ids(net, np.uint8), to=FLOAT), 255.0),
    "arithmetic": lambda net: net.Mul(net.Add(net.Cast(net.Add(ids(net), 3), to=FLOAT), 0.5), 0.1),
    "views": lambda net: net.Reshape(net.Transpose(net.Cast(ids(net), to=FLOAT)), [64, 16]),
    "a run-time scale": lambda net: net.Mul(net.Cast(ids(net), to=FLOAT), net.input("s", [16])),
    "added to data": lambda net: net.Add(floats(net), net.Cast(ids(net), to=FLOAT)),
    "beside data": lambda net: net.Concat(
        net.input("x", (64, 15)), net.Cast(net.input("i", (64, 1), np.int32), to=FLOAT), axis=1
    ),
    "a mask's running sum": lambda net: net.CumSum(net.Cast(ids(net, np.bool_), to=FLOAT), 0),
    "an arg max": lambda net: net.Cast(
        net.ArgMax(net.input("x", (64, 16, 500)), axis=2, keepdims=0), to=FLOAT
    ),
    "the indices of a top-k": lambda net: net.Cast(
        net.TopK(net.input("x", (64, 500)), [16], outputs=2)[1], to=FLOAT
    ),
    "a truncation": lambda net: net.Cast(net.Cast(floats(net), to=TensorProto.INT32), to=FLOAT),
    "a folded range": lambda net: net.Add(
        floats(net), net.Reshape(net.Cast(net.Range(0, 1024, 1), to=FLOAT), [64, 16])
    ),
    "a scaled range": lambda net: net.Add(floats(net), np.float32((GRID + 0.5) / 1000)),
    "shuffled indices": lambda net: net.Add(floats(net), np.float32(GRID * 389 % 1024)),
    "a table of positions": lambda net: net.Gather(np.float32(np.arange(4096) / 3), ids(net)),
    "a choice": lambda net: net.Where(
        net.Less(floats(net), 0.0), net.Cast(ids(net), to=FLOAT), 0.0
    ),
}


@pytest.mark.parametrize("source", INTEGERS)
def test_integers_keep_the_product_that_they_feed_and_not_a_whole_network(source):
    """The first residual sum still has the integers in it."""
    net = Net()
    x = INTEGERS[source](net)
    for _ in range(4):
        x = net.Add(x, net.Relu(dense(net, x)))
    first, *others = reasons(net.model(x))
    assert first.startswith("it is fed by") and others[1:] == [None, None]


def test_folded_positions_on_the_right_stay_in_f32():
    net = Net()
    assert kept(net.model(net.MatMul(floats(net), np.float32(GRID.T / 4)))) == [True]


def test_a_convolution_of_coordinates_stays_in_f32():
    net, grid = Net(), np.float32(np.mgrid[:300, :300][None] / 299)
    x = net.Concat(net.input("x", (1, 3, 300, 300)), grid, axis=1)
    x = net.Conv(net.Relu(net.Conv(x, net.weight(8, 5, 3, 3))), net.weight(8, 8, 3, 3))
    assert kept(net.model(x)) == [True, False]


def test_positions_pass_through_a_product_that_only_sums_them():
    net = Net()
    counts = net.MatMul(net.Cast(ids(net), to=FLOAT), np.triu(np.ones((16, 16), np.float32)))
    assert kept(net.model(dense(net, dense(net, counts)))) == [True, True, False]


def test_angles_stay_in_f32_whatever_they_are_made_of():
    net = Net()
    angles = net.Mul(dense(net, floats(net)), 6.28)
    x = dense(net, net.Concat(net.Sin(angles), net.Cos(angles), axis=1), 32)
    assert kept(net.model(net.Add(x, net.Sin(x)))) == [True, False]


HARMLESS = {
    "an embedding": lambda net: net.Gather(net.weight(100, 16), ids(net)),
    "a scatter": lambda net: net.ScatterElements(floats(net), ids(net), floats(net, "y")),
    "an applied mask": lambda net: net.Mul(
        floats(net), net.Cast(net.input("mask", (64, 1), np.int64), to=FLOAT)
    ),
    "a masked softmax": lambda net: net.Softmax(
        net.Add(floats(net), net.Mul(net.Sub(1.0, net.Cast(ids(net), to=FLOAT)), -1e4))
    ),
    "a constant mask": lambda net: net.Add(floats(net), np.float32(GRID % 3 == 0) * -1e4),
    "a condition": lambda net: net.Where(ids(net, np.bool_), floats(net), 0.0),
    "a cosine": lambda net: net.Cos(net.Cast(ids(net), to=FLOAT)),
    "a norm": lambda net: net.LayerNormalization(
        net.Add(floats(net), net.Cast(ids(net), to=FLOAT)), net.weight(16)
    ),
    "a quantized activation": lambda net: net.DequantizeLinear(
        net.QuantizeLinear(floats(net), 0.05, np.int8(0)), 0.05, np.int8(0)
    ),
    "a sign": lambda net: net.Mul(net.Sign(floats(net)), net.Sqrt(net.Abs("x"))),
}


@pytest.mark.parametrize("source", HARMLESS)
def test_integers_that_do_not_reach_a_product_leave_it_rounded(source):
    net = Net()
    assert kept(net.model(dense(net, HARMLESS[source](net)))) == [False]


@pytest.mark.parametrize("given", [False, True])
def test_a_dequantized_weight_is_rounded(given):
    net = Net()
    w = (
        net.input("w", (16, 64), np.int8)
        if given
        else net.random.integers(-127, 127, (16, 64), "i1")
    )
    assert kept(net.model(net.MatMul(floats(net), net.DequantizeLinear(w, 0.1)))) == [False]


@pytest.mark.parametrize(
    "m, k, n, stays",
    [(512, 1, 512, True), (512, 7, 512, True), (1, 16, 4, True), (1, 32, 32, False)],
)
def test_a_product_that_is_too_small_to_gain_stays_in_f32(m, k, n, stays):
    net = Net()
    assert kept(net.model(dense(net, net.input("x", (m, k)), k, n))) == [stays]


def attention(net):
    x = net.input("x", (40, 16))
    q, k, v = (dense(net, x) for _ in "qkv")
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k))), v))
    for node, name in zip(model.graph.node, ["q", "k", "v", "turn", "scores", "softmax", "mix"]):
        node.name = name
    return model


def test_a_kept_projection_is_not_merged_with_the_others():
    assert kept(attention(Net())) == [False] * 3
    assert kept(attention(Net()), ["k"]) == [False, True, False, False]
    assert kept(attention(Net()), ["softmax"]) == [False] * 3


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("name", ["scores", "mix"])
def test_half_of_an_attention_can_be_kept(name, device):
    options = {"target": device.target, "simulate": device.simulate}
    assert mixr.verify(attention(Net()), precision="fp16", keep=[name], **options).passed


def test_kept_nodes_give_the_results_of_f32_even_when_cached_or_saved():
    model = attention(Net())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    inputs, names = normal_inputs(attention(Net())), [node.name for node in model.graph.node]
    rounded = mixr.compile(model, "cpu", precision="bf16")
    whole = mixr.compile(model, "cpu", precision="bf16", keep=names)
    onnx.save(model, "m.onnx")
    flags = " ".join(f"--keep {name}" for name in names)
    pipe(f"mixr compile m.onnx --target cpu --input-dim x=40x16 --bf16 {flags} -o m.mixr")
    (right,) = peer(model, inputs)
    errors = [abs(p(inputs["x"])[0] - right).max() for p in (rounded, whole, mixr.load("m.mixr"))]
    assert errors[0] > 1e-3 and max(errors[1:]) < 1e-4


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("which", [0, 1])
def test_a_folded_batch_norm_is_kept_by_either_name(named, which):
    net = Net()
    y = net.Conv(net.input("x", (1, 8, 9, 9)), net.weight(8, 8, 3, 3))
    y = net.BatchNormalization(y, *(2 + net.weight(8) for _ in "sbmv"))
    model = net.model(net.Conv(y, net.weight(8, 8, 3, 3)))
    for node in () if named else model.graph.node:
        node.name = ""
    node = model.graph.node[which]
    assert kept(model, [node.name or node.output[0]]) == [True, False]


@pytest.mark.parametrize("name, stays", [("inner", [True, False]), ("call", [True, True])])
def test_a_node_of_a_function_can_be_kept(name, stays):
    net = Net()
    body = [helper.make_node("MatMul", ["a", "w"], ["b"], "inner")]
    body += [helper.make_node("MatMul", ["b", "w"], ["c"])]
    model = net.model(net.Twice(floats(net), net.weight(16, 16), domain="local"))
    model.graph.node[0].name = "call"
    opsets = list(model.opset_import)
    model.functions.append(helper.make_function("local", "Twice", ["a", "w"], ["c"], body, opsets))
    assert kept(model, [name]) == stays


def test_the_pass_keeps_a_node_of_a_printed_model():
    onnx.save(attention(Net()), "m.onnx")
    text = pipe("mixr-opt m.onnx | mixr-opt -p 'lower-precision{to=bf16 keep=mix}'")
    assert text.count("mixr.keep") == 1 and "bf16" in text


def test_a_kept_reference_keeps_the_same_products():
    onnx.save(attention(Net()), "m.onnx")
    text = pipe("mixr-opt m.onnx")
    text = pipe("mixr-opt -p keep-reference", text.replace("mixr.nodes", "unknown"))
    line = next(n for n, x in enumerate(text.splitlines(), 1) if '["mix"]' in x)
    program = mixr.compile(text, "cpu", precision="bf16", keep=[f"{line}:5"])
    assert "mixr.keep" in program._executable.graph_text and mixr.verify(program).passed
    assert mixr.verify(text, target="cpu", precision="bf16", keep=[f"{line}:5"]).passed


def test_a_bad_keep_is_refused():
    onnx.save(model := attention(Net()), "m.onnx")
    assert "no node 'score' to keep; the nearest names are 'scores'" in refusal(
        "mixr run m.onnx --fp16 --keep score"
    )
    assert "give a precision" in refusal("mixr run m.onnx --keep scores")
    assert "no dot or convolution 'z'" in refusal(
        "mixr run - --fp16 --keep z", pipe("mixr-opt m.onnx")
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    for keep, message in (["z"], "no node 'z'"), ([3], "list of node names"), (3, "list of node"):
        with pytest.raises(mixr.Error, match=message):
            mixr.compile(model, "cpu", precision="fp16", keep=keep)
