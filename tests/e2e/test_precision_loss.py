"""What `mixr verify` says that a lower precision loses, and where."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, run
from nets import Net, normal_inputs

import mixr


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fragile_network(offset=100.0, name="fragile one"):
    """One of three products has an operand with a large offset, which is then taken out again."""
    net = Net()
    w = net.weight(32, 32)
    x = net.MatMul(net.Add(net.input("x", (32, 32)), offset), w)
    net.nodes[-1].name = name
    x = net.Tanh(net.Sub(x, np.float32(offset) * w.sum(0)))
    return net.model(net.MatMul(net.Tanh(net.MatMul(x, net.weight(32, 32))), net.weight(32, 32)))


def loss_of(model, precision="bf16", inputs=None, **options):
    report = mixr.verify(model, inputs, target="cpu", precision=precision, **options)
    return report.as_dict()["precision_loss"]


@pytest.mark.quick(1)
@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
def test_the_loss_is_what_the_programs_show_and_its_cause_is_named(precision):
    inputs = normal_inputs(model := fragile_network())
    exact, rounded = (
        mixr.compile(model, "cpu", precision=each)(inputs["x"])[0] for each in (None, precision)
    )
    loss = loss_of(model, precision, inputs)
    measured = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    assert loss["outputs"][0]["rms"] == pytest.approx(measured, rel=0.02)
    assert loss["keep"] == loss["costliest"][0]["nodes"] == ["fragile one"]
    assert loss["costliest"][0]["share"] > 0.99
    assert sum(entry["share"] for entry in loss["costliest"]) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fragile one", "-a's"])
def test_the_flags_that_it_suggests_take_the_loss_away(name):
    onnx.save(fragile_network(name=name), "m.onnx")
    command = "mixr verify m.onnx --target cpu --bf16"
    before = pipe(f"{command} --html m.html")
    assert "large loss of bf16 against f32" in before
    assert "Share of the loss" in Path("m.html").read_text()
    flags = re.search(r"in f32, add (.*)", before)[1]
    (after,) = json.loads(pipe(f"{command} {flags} --json"))["functions"]
    assert after["precision_loss"]["outputs"][0]["rms"] < 0.01
    assert [entry["nodes"] for entry in after["precision_loss"]["kept"]] == [[name]]
    assert "stays in f32, since it was named to be kept" in pipe(
        f"mixr explain m.onnx --target cpu --bf16 {flags}"
    )


def test_a_product_is_blamed_for_what_reaches_the_output():
    """The fragile product rounds by far the worst, and is then scaled to nothing."""
    net, w = Net(), np.float32(np.random.default_rng(0).standard_normal((32, 32)))
    x = net.input("x", (32, 32))
    faint = net.Mul(net.MatMul(net.Add(x, 100.0), w), 1e-5)
    strong = net.MatMul(x, net.weight(32, 32))
    assert loss_of(net.model(net.Add(faint, strong)))["keep"] == [f"MatMul_{strong}"]


def test_an_index_loses_the_share_of_its_elements_that_change():
    model = fragile_network()
    model.graph.node.append(onnx.helper.make_node("ArgMax", [model.graph.output[0].name], ["i"]))
    model.graph.output[0].name = "i"
    inputs = normal_inputs(model)
    exact, rounded = (
        mixr.compile(model, "cpu", precision=each)(inputs["x"])[0] for each in (None, "bf16")
    )
    loss = loss_of(model, inputs=inputs)
    assert loss["outputs"][0]["changed"] == (exact != rounded).mean() > 0
    assert loss["keep"] == ["fragile one"]


def test_a_large_loss_fails_only_against_onnxruntime():
    onnx.save(fragile_network(), "m.onnx")
    command = "mixr verify m.onnx --target cpu --bf16"
    failed = run(f"{command} --against onnxruntime")
    assert failed.status == 1 and "FAIL large loss of bf16" in failed.out
    assert run(command).status == 0
    assert run(f"{command} --against onnxruntime --keep 'fragile one'").status == 0


@pytest.mark.sampled
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_two_products_in_one_kernel_need_not_round_between_them(precision, device):
    net = Net()
    x = net.Tanh(net.MatMul(net.input("x", (32, 32)), net.weight(32, 32)))
    model = net.model(net.MatMul(x, net.weight(32, 32)))
    report = mixr.verify(model, target=device.target, simulate=device.simulate, precision=precision)
    assert report.passed, report


def test_a_product_in_mlir_is_kept_by_what_the_report_calls_it():
    text = """
    func.func @f(%a: !migraphx.shaped<16x16xf32, 16x1>) -> !migraphx.shaped<16x16xf32, 16x1> {
      %square = migraphx.dot %a, %a : <16x16xf32, 16x1>, <16x16xf32, 16x1> -> <16x16xf32, 16x1>
      return %square : !migraphx.shaped<16x16xf32, 16x1>
    }"""
    loss = loss_of(text)
    assert loss["outputs"][0]["rms"] > 1e-3 and loss["keep"] == ["square"]
    assert loss_of(text, keep=loss["keep"])["outputs"][0]["rms"] == 0
    assert loss_of(text, None) is None
