"""`mixr verify` finds a wrong ONNX importer and names the node, and it blames no right one."""

import json
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from commands import run
from nets import Net, converted_bert
from onnx import TensorProto, helper
from random_onnx.recipes import make_graph

import mixr
from mixr.frontend.onnx import Model, import_with_value_callback
from mixr.frontend.onnx.batch_norms import CONV_BATCH_NORM
from mixr.frontend.onnx.nodes import IMPORTERS
from mixr.verification import importer_check, onnx_caveats, onnx_evaluator
from mixr.verification.reference_run import ReferenceRun

FLOATS = [np.float32, np.float16]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_peer(monkeypatch):
    """Most users have no onnxruntime."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@pytest.fixture
def plant(monkeypatch):
    """Make the importer of an operator see a changed node: each, or the one with this output."""

    def plant(op_type, change, output=None):
        right = IMPORTERS[op_type]

        def wrong(node):
            return right(change(node) if output in (None, node.outputs[0]) else node)

        monkeypatch.setitem(IMPORTERS, op_type, wrong)

    return plant


def swap(node):
    return replace(node, inputs=node.inputs[::-1])


def drop_bias(node):
    return replace(node, inputs=node.inputs[:2])


def setting(**attributes):
    return lambda node: replace(node, attributes=node.attributes | attributes)


def check(proto, **given):
    """Run only the importer's check, which compiles nothing. Other inputs are normal, or 0 and 1."""
    model, random = Model(proto), np.random.default_rng(1)
    inputs = {}
    for each in model.inputs:
        shape = [n if isinstance(n, int) else 1 for n in each.shape]
        drawn = random.standard_normal(shape) if each.dtype.is_float else random.random(shape) < 0.8
        inputs[each.name] = np.asarray(given.get(each.name, drawn), each.dtype.numpy)
    shapes = {name: x.shape for name, x in inputs.items()}
    function, weights = import_with_value_callback(model, shapes, inputs.__getitem__)
    trial = ReferenceRun(function, [*(x.ravel() for x in inputs.values()), *weights])
    return importer_check.check_importer(model, trial)


def assert_agrees(found):
    assert found.passed and not found.skipped and not found.unchecked, list(found.format_lines())


def find_node(model, op_type, number=0):
    return [node for node in model.graph.node if node.op_type == op_type][number]


def small_network(dtype):
    net = Net()

    def weight(*shape):
        return net.weight(*shape).astype(dtype)

    x = net.Sub(net.input("x", (2, 4, 8, 8), dtype), weight(4, 1, 1))
    x = net.Conv(x, weight(8, 4, 3, 3), weight(8), pads=[1, 0, 1, 2])
    x = net.AveragePool(x, kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    x = net.LayerNormalization(net.Transpose(x, perm=[0, 2, 1, 3]), 1 + weight(8), weight(8))
    x = net.Flatten(net.Softmax(x, axis=1), axis=3)
    return net.model(net.Gemm(x, weight(8, 8), weight(8)))


FAULTS = {
    "swapped operands": ("Sub", swap),
    "a convolution's pads": ("Conv", setting(pads=[1, 1, 1, 1])),
    "a convolution's bias": ("Conv", drop_bias),
    "a pool's pads": ("AveragePool", setting(pads=[0, 0, 1, 1])),
    "counted padding": ("AveragePool", setting(count_include_pad=1)),
    "an order of axes": ("Transpose", setting(perm=[0, 1, 2, 3])),
    "an epsilon": ("LayerNormalization", setting(epsilon=1e-4)),
    "a norm's bias": ("LayerNormalization", drop_bias),
    "an axis": ("Softmax", setting(axis=2)),
    "a product's bias": ("Gemm", drop_bias),
}


@pytest.mark.quick(6)
@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_importer_is_named(fault, dtype, plant):
    model, (op_type, change) = small_network(dtype), FAULTS[fault]
    plant(op_type, change)
    found = check(model)
    assert not found.passed and found.node == f"{op_type} node '{find_node(model, op_type).name}'"


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.bfloat16])
def test_a_right_importer_agrees(dtype, no_peer):
    assert_agrees(check(small_network(dtype)))


def test_the_command_fails_a_wrong_importer_whose_kernels_are_right(plant):
    net = Net()
    model = net.model(net.Tanh(net.Sub(net.input("x", (4, 8)), net.weight(8))))
    onnx.save(model, "m.onnx")
    right = run("mixr verify m.onnx --target cpu")
    assert right.status == 0 and "the importer agrees with ONNX's reference evaluator" in right.out
    plant("Sub", swap)
    node = f"Sub node '{find_node(model, 'Sub').name}'"
    wrong = run("mixr verify m.onnx --target cpu --html m.html")
    assert wrong.status == 1 and "PASS" in wrong.out and "FAIL the importer differs" in wrong.out
    assert f"the first node that is imported wrongly is {node}" in wrong.out
    assert "imported wrongly" in Path("m.html").read_text()
    (entry,) = json.loads(run("mixr verify m.onnx --target cpu --json").out)["functions"]
    assert entry["verdict"] == "FAIL" and entry["importer"]["first_wrong_node"] == node


@pytest.mark.quick(1)
@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"atol": 100.0}])
def test_wide_bounds_for_the_kernels_do_not_hide_a_wrong_importer(options, plant):
    plant("LayerNormalization", setting(epsilon=1e-3))
    report = mixr.verify(small_network(np.float32), target="cpu", **options)
    assert report.verdict == "FAIL" and "LayerNormalization node" in str(report)


@pytest.mark.parametrize(
    "op_type, number, change",
    [("Sub", -1, swap), ("Softmax", 0, setting(axis=2)), ("ReduceMean", -1, setting(axes=[0]))],
)
def test_one_wrong_node_deep_in_a_transformer_is_named(op_type, number, change, plant, no_peer):
    model = converted_bert(length=32)
    plant(op_type, change, (node := find_node(model, op_type, number)).output[0])
    assert check(model).node == f"{op_type} node '{node.name}'"


def test_a_fault_is_found_behind_an_index_that_it_does_not_change(plant, monkeypatch):
    monkeypatch.setattr(importer_check, "QUICK_SECONDS", 0)
    net = Net()
    x = net.LayerNormalization(net.input("x", (4, 16)), np.ones(16, np.float32))
    plant("LayerNormalization", setting(epsilon=0.1))
    assert check(net.model(net.ArgMax(x, axis=1))).node.startswith("LayerNormalization")


def test_a_fault_is_found_beside_an_infinity(plant, no_peer):
    net = Net()
    plant("Sub", swap)
    model = net.model(net.Sub(net.input("x", [3]), 0.5))
    assert check(model, x=[1.25, -np.inf, np.nan]).node.startswith("Sub")


def test_a_wrong_fold_of_two_right_nodes_is_named(plant):
    net = Net()
    x = net.Conv(net.Relu(net.input("x", (1, 4, 8, 8))), net.weight(8, 4, 3, 3))
    x = net.BatchNormalization(x, *(2 + net.weight(8) for _ in "sbmv"))
    model = net.model(net.Tanh(net.Neg(x)))
    plant(CONV_BATCH_NORM, setting(epsilon=0.01))
    found = check(model)
    assert found.node.startswith("BatchNormalization") and not found.is_wrong_alone


def branch(dtype):
    """A long sum in a subgraph, which the evaluator alone would add up in 16 bits."""
    net = Net()
    x = net.input("x", (4000, 4), dtype)
    body = [
        helper.make_node("Abs", [x], ["size"]),
        helper.make_node("Sub", ["size", x], ["gap"]),
        helper.make_node("Constant", [], ["axes"], value_ints=[0]),
        helper.make_node("ReduceSum", ["gap", "axes"], ["sum"]),
    ]
    graph = helper.make_graph(body, "body", [], [helper.make_empty_tensor_value_info("sum")])
    return net.model(net.If(np.array(True), then_branch=graph, else_branch=graph))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_subgraph_in_16_bits_is_judged_as_exactly_as_any_node(dtype, plant, no_peer):
    assert_agrees(check(branch(dtype)))
    plant("Sub", swap)
    assert check(branch(dtype)).node.startswith("If node")


def quantized_network(opset=18):
    """Each operand goes through QuantizeLinear and DequantizeLinear, and many values tie."""
    net = Net(opset)
    x = net.input("x", (32, 64))
    for _ in range(3):
        x = net.DequantizeLinear(net.QuantizeLinear(x, 0.05, np.int8(0)), 0.05, np.int8(0))
        w = net.DequantizeLinear(net.random.integers(-127, 127, (64, 64), "i1"), 0.002, np.int8(0))
        x = net.MatMul(x, w)
    return net.model(x)


@pytest.mark.parametrize("opset", [13, 21])
def test_a_quantized_model_agrees(opset, plant, no_peer):
    assert_agrees(check(quantized_network(opset)))
    plant("DequantizeLinear", lambda node: replace(node, inputs=[node[0], node[1] * 1.001]))
    assert check(quantized_network(opset)).node.startswith("DequantizeLinear")


def test_onnxruntime_passes_a_product_with_dequantized_weights():
    """Its rewrites would quantize the other operand too."""
    net = Net(21)
    w = net.random.integers(-127, 127, (128, 64), "i1")
    w = net.DequantizeLinear(w, np.full(64, 0.002, np.float32), np.zeros(64, np.int8), axis=1)
    model = net.model(net.MatMul(net.input("x", (32, 128)), w))
    report = mixr.verify(model, target="cpu", against="onnxruntime")
    assert report.passed, report


def test_onnxruntime_passes_a_model_with_quantized_activations():
    report = mixr.verify(quantized_network(), target="cpu", against="onnxruntime")
    assert report.passed, report


@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_and_steps_raise_no_alarm(dtype, no_peer):
    net = Net()
    x = net.input("x", (16, 64), dtype)
    y = net.Mul(net.Div(x, dtype(3)), dtype(3))
    whole = net.Floor(net.Mul(net.Exp(net.Log(net.Abs(x))), dtype(4)))
    outputs = net.Equal(x, y), whole, net.ArgMax(whole, axis=1), *net.TopK(y, [5], outputs=2)
    steps = np.random.default_rng(0).integers(1, 20, (16, 64)) / 4
    assert_agrees(check(net.model(*outputs), x=steps))


OLD = {
    "Softmax": lambda net, x: net.Softmax(x),
    "LogSoftmax": lambda net, x: net.LogSoftmax(x, axis=1),
    "Hardmax": lambda net, x: net.Hardmax(x, axis=2),
    "BatchNormalization": lambda net, x: net.BatchNormalization(
        x, *(2 + net.weight(3) for _ in "sbmv")
    ),
}


@pytest.mark.parametrize("opset", [7, 9, 12])
@pytest.mark.parametrize("op_type", OLD)
def test_an_operator_is_judged_by_what_it_meant_in_its_opset(op_type, opset, no_peer):
    net = Net(opset)
    assert_agrees(check(net.model(OLD[op_type](net, net.input("x", (2, 3, 4, 5))))))


@pytest.mark.parametrize("opset", [18, 21])
def test_a_group_norm_of_a_large_mean_is_judged_exactly(opset, plant, no_peer):
    net, count = Net(opset), 2 if opset < 21 else 4
    x = net.Add(net.input("x", (2, 4, 5, 5)), 1000.0)
    model = net.model(net.GroupNormalization(x, net.weight(count), net.weight(count), num_groups=2))
    assert_agrees(check(model))
    plant("Add", lambda node: replace(node, inputs=[node[0] * 1.1, node[1]]))
    assert check(model).node.startswith("Add")


def test_the_evaluators_own_types_raise_no_alarm(no_peer):
    """It computes a norm of f64 in f32, and a sum of int32 in int64."""
    net = Net()
    x, counts = net.input("x", (16, 8), np.float64), net.input("counts", (4, 4), np.int32)
    norm = net.LayerNormalization(net.Add(x, np.array(100.0)), np.ones(8))
    assert_agrees(check(net.model(norm, net.Less(counts, net.ReduceSumSquare(counts)))))


def pool_with_taps_past_its_padding():
    net = Net(19)
    sizes = {"kernel_shape": [5], "strides": [3], "dilations": [2], "pads": [0, 0]}
    pooled = net.AveragePool(net.input("x", (1, 2, 32)), ceil_mode=1, count_include_pad=1, **sizes)
    return net.model(net.Tanh(pooled))


def test_onnxruntime_overrules_a_wrong_evaluator():
    assert_agrees(found := check(pool_with_taps_past_its_padding()))
    assert found.confirmed_by_onnxruntime == ["AveragePool node 'AveragePool_t0'"]


def test_a_node_that_nothing_can_judge_is_listed_and_the_rest_is_checked(plant, no_peer):
    found = check(pool_with_taps_past_its_padding())
    assert found.passed and "AveragePool_t0' is not checked" in "\n".join(found.format_lines())
    plant("Tanh", lambda node: replace(node, inputs=[node[0] * 2]))
    assert check(pool_with_taps_past_its_padding()).node.startswith("Tanh")


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_pools_pads_are_judged_without_onnxruntime(op_type, stride, plant, no_peer):
    net, sizes = Net(), {"kernel_shape": [3, 2], "pads": [2, 1, 0, 0], "strides": [stride] * 2}
    model = net.model(getattr(net, op_type)(net.input("x", (1, 2, 8, 8)), **sizes))
    assert_agrees(check(model))
    plant(op_type, setting(pads=[0, 0, 2, 1]))
    assert check(model).node.startswith(op_type)


def test_a_result_that_onnx_does_not_define_is_not_checked():
    net = Net()
    model = net.model(net.Neg(net.Cast(net.input("x", [3]), to=TensorProto.INT8)))
    found = check(model, x=[1, 1000, np.nan])
    assert found.passed and "out of range" in found.unchecked["Cast node 'Cast_t0'"]


def test_a_large_pool_is_judged_on_a_few_channels(plant, no_peer):
    net, sizes = Net(), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    model = net.model(net.MaxPool(net.input("x", (1, 256, 32, 32)), **sizes))
    assert_agrees(check(model))
    plant("MaxPool", setting(pads=[0, 0, 2, 2]))
    assert check(model).node.startswith("MaxPool")


def test_a_node_that_is_slow_to_evaluate_goes_to_onnxruntime(plant, monkeypatch):
    monkeypatch.setattr(onnx_caveats, "NODE_SECONDS", 0)
    net = Net()
    x = net.MaxPool(net.input("x", (1, 2, 8, 8)), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    assert check(net.model(x)).confirmed_by_onnxruntime == ["MaxPool node 'MaxPool_t0'"]
    plant("MaxPool", setting(pads=[0, 0, 1, 1]))
    assert check(net.model(x)).node == "MaxPool node 'MaxPool_t0'"


@pytest.mark.quick(1)
@pytest.mark.parametrize("start", range(0, 40, 20))
def test_random_graphs_raise_no_alarm(start, no_peer):
    for seed in range(start, start + 20):
        graph = make_graph(seed)
        found = check(graph.model(), **graph.sources("input"))
        assert found.passed and not found.skipped, (seed, *found.format_lines())


def assert_says_why_not(report, reason):
    entry = report.as_dict()["importer"]
    assert report.passed and not entry["checked"] and reason in entry["reason"]
    assert "the importer was not checked" in str(report)


def test_a_model_that_would_take_too_long_is_not_checked(monkeypatch):
    monkeypatch.setattr(importer_check, "MAX_SECONDS", 0)
    assert_says_why_not(mixr.verify(small_network(np.float32), target="cpu"), "would take about")


def test_an_evaluator_that_never_ends_is_stopped(monkeypatch):
    def spin(*_):
        while True:
            time.sleep(0.01)

    monkeypatch.setattr(importer_check, "TIME_LIMIT", 0.1)
    monkeypatch.setattr(onnx_evaluator.NodeEvaluator, "evaluate", spin)
    threads = threading.active_count()
    assert "stopped after 0.1 s" in check(small_network(np.float32)).skipped
    assert threading.active_count() == threads


def test_a_compiled_model_says_that_its_importer_was_not_checked():
    program = mixr.compile(small_network(np.float32), "cpu")
    assert_says_why_not(mixr.verify(program), "no longer has its model")


@pytest.mark.parametrize(
    "op, taken_for, dtype",
    [("GreaterOrEqual", "Greater", np.float32), ("Mul", "Min", np.int32)],
)
def test_a_fault_that_only_ties_or_larger_integers_show(op, taken_for, dtype, monkeypatch):
    net = Net()
    model = net.model(getattr(net, op)(*(net.input(name, (4, 8), dtype) for name in "ab")))
    assert mixr.verify(model, target="cpu")
    wrong = IMPORTERS[taken_for]
    monkeypatch.setitem(IMPORTERS, op, lambda node: wrong(replace(node, op_type=taken_for)))
    assert mixr.verify(model, target="cpu").as_dict()["importer"]["passed"] is False
