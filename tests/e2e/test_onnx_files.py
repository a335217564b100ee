"""Models as files: shapes, external data, the commands, the cache and saved programs."""

import json
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from nets import Net, converted_bert
from onnx import numpy_helper
from programs import ROOT

import mixr
import mixr.onnx_backend
from mixr import targets
from mixr.runtime.saved import FORMAT
from mixr.tools.cli import main
from mixr.tools.rocmlir import opt

WEIGHTS = np.arange(40, dtype=np.float32) ** 2
"""Evenly spaced numbers would be imported as positions, and not as a weight."""


def affine(shape=(40,), w=WEIGHTS):
    net = Net()
    return net.model(net.Add(net.Mul(net.input("x", shape), w), WEIGHTS + 10))


def saved(model, path):
    onnx.save(model, path)
    return str(path)


@pytest.fixture
def external(tmp_path, monkeypatch):
    """net/m.onnx with both its weights in net/w.bin, seen from the folder above."""
    (tmp_path / "net").mkdir()
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(affine(), tmp_path / "net/m.onnx", **options)
    monkeypatch.chdir(tmp_path)
    return "net/m.onnx"


def test_external_data_is_beside_the_model(external):
    assert (mixr.compile(external, "cpu")(np.ones(40, np.float32))[0] == 2 * WEIGHTS + 10).all()


@pytest.mark.parametrize(
    "fault, message",
    [
        ("gone", "is missing"),
        ("short", "needs 160 bytes"),
        ("outside", "outside the model's folder"),
    ],
)
def test_bad_external_data(fault, message, external, tmp_path):
    data = tmp_path / "net/w.bin"
    if fault == "short":
        data.write_bytes(data.read_bytes()[:200])
    else:
        data.rename(tmp_path / "w.bin")
    if fault == "outside":
        model = onnx.load(external, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "../w.bin"
        (tmp_path / external).write_bytes(model.SerializeToString())
    with pytest.raises(mixr.Error, match=f"m.onnx.*{message}"):
        mixr.compile(external, "cpu")


@pytest.mark.parametrize("data", [b"", b"func.func @f()", affine().SerializeToString()[:-30]])
def test_a_file_that_is_no_whole_model(data, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(mixr.Error, match="m.onnx: error: this is not a.* ONNX model"):
        mixr.compile(tmp_path / "m.onnx", "cpu")


def test_constants_under_a_byte_print_and_parse_back(tmp_path):
    net, values = Net(opset=21), np.array([-8, -1, 7], ml_dtypes.int4)
    model = net.model(net.Gather(values, net.input("i", [2], np.int64)))
    assert main.main(["verify", saved(model, tmp_path / "m.onnx"), "--fp16"]) == 0


def test_one_message_lists_every_unsupported_operator():
    net = Net()
    model = net.model(net.Det(net.Adam(net.input("x", [2]))), net.Mine("x", domain="mine"))
    with pytest.raises(mixr.Error, match="Adam .node 'Adam_t0'., Det .node 'Det_t1'., mine.Mine"):
        mixr.compile(model, "cpu")


@pytest.mark.parametrize("shape", [(2, 40), ("n", 40)])
@pytest.mark.parametrize(
    "inputs, message",
    [
        ({}, "'x' is missing"),
        ({"y": np.zeros((2, 40), np.float32)}, "'y' is unknown"),
        ({"x": np.zeros((2, 41), np.float32)}, r"x'? must be float32.*\(2, 41\)"),
        ({"x": np.zeros((2, 40))}, "x must be float32.*float64"),
    ],
)
def test_wrong_inputs(inputs, message, shape):
    with pytest.raises(mixr.Error, match=message):
        mixr.compile(affine(shape), "cpu").run(inputs)


def test_a_program_specialises_on_each_shape_and_remembers_it(device, no_compiler, monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    program = device.compile(affine(("n", 40)))
    for _ in range(2):
        for rows in 1, 3, 0:
            (out,) = program(np.ones((rows, 40), np.float32))
            np.testing.assert_array_equal(out, np.tile(2 * WEIGHTS + 10, (rows, 1)))
        no_compiler()


def test_shapes_fixes_a_symbol_for_every_input():
    net = Net()
    model = net.model(net.Add(net.input("a", ["n"]), net.input("b", ["n"])))
    assert len(mixr.compile(model, "cpu", shapes={"a": (5,)}).kernels) == 1
    with pytest.raises(mixr.Error, match="no input 'c'"):
        mixr.compile(model, "cpu", shapes={"c": (5,)})


def test_sizes_given_at_run_time(device):
    net = Net()
    program = device.compile(
        net.model(net.Resize(net.input("x", [2]), "", "", net.input("n", [1], np.int64)))
    )
    for length in 4, 6, 4:
        assert program(np.float32([1, 2]), np.int64([length]))[0].tolist() == [1] * (
            length // 2
        ) + [2] * (length // 2)


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_the_cache_spares_a_second_compile(target, tmp_path, monkeypatch, no_compiler):
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path))
    first = mixr.compile(converted_bert(), target, shapes={"input_ids:0": (1, 256)})
    no_compiler()
    second = mixr.compile(converted_bert(), target, shapes={"input_ids:0": (1, 256)})
    assert [k.binary for k in second.kernels] == [k.binary for k in first.kernels]
    assert second._plan.launches == first._plan.launches


@pytest.mark.parametrize("length", [2, 40])
def test_the_cache_never_returns_another_models_weights(length):
    for w in np.float32([1, 2]), np.float32([5, 7]):
        net, w = Net(), np.resize(w, length)
        program = mixr.compile(net.model(net.Mul(net.input("x", [length]), w)), "cpu")
        assert (program(np.full(length, 3, np.float32))[0] == 3 * w).all()


def test_a_saved_program_runs_without_compiling(device, tmp_path, no_compiler):
    net = Net()
    model = net.model(
        y := net.MatMul(net.input("x", (70, 64)), net.weight(64, 72)), net.Greater(y, 0.0)
    )
    program, x = device.compile(model, precision="fp16"), net.weight(70, 64)
    program.save(tmp_path / "m.mixr")
    if not device.simulate:
        no_compiler()
    loaded = mixr.load(tmp_path / "m.mixr", simulate=device.simulate)
    np.testing.assert_equal(loaded.run({"x": x}), program.run({"x": x}))


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_program_of_each_format_still_opens(format):
    """It is y = x @ arange(64 * 16).reshape(64, 16) % 7 in fp16, for sm_90a."""
    program = mixr.load(ROOT / f"tests/stored/format-{format}.mixr", simulate=True)
    expected = np.ones((16, 64)) @ (np.arange(64 * 16).reshape(64, 16) % 7)
    assert (program(np.ones((16, 64), np.float32))[0] == expected).all()
    kernels = mixr.load(ROOT / f"tests/stored/format-{format}.mixr").kernels
    code = "".join(kernel.assembly for kernel in kernels)
    assert ("wgmma" if format < 4 else "mma.sync") in code


@pytest.mark.skipif(sys.platform != "linux", reason="it holds ELF code")
def test_a_program_of_format_1_with_packed_weights_still_opens():
    """The same product in f32, for avx2."""
    absent = bool(targets.find_missing_features(targets.CPUS["avx2"]))
    program = mixr.load(ROOT / "tests/stored/format-1-packed.mixr", simulate=absent)
    expected = np.ones((16, 64)) @ (np.arange(64 * 16).reshape(64, 16) % 7)
    assert program._plan.init_launches and (program(np.ones((16, 64), "f4"))[0] == expected).all()


@pytest.mark.slow
def test_perf_and_verify_take_a_converted_bert(tmp_path, capsys):
    flags = [
        saved(converted_bert(), tmp_path / "bert.onnx"),
        "--fp16",
        "--fill1",
        "input_ids:0",
        "--fill1",
        "input_mask:0",
    ]
    assert main.main(["perf", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["functions"][0]["microseconds"] > 0
    assert main.main(["verify", *flags, "--dim", "unk__1=1:2"]) == 0
    assert main.main(["verify", flags[0], "--input-dim", "input_ids:0=2x256"]) == 0


def test_compile_then_run_with_each_kind_of_array_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        main.main(
            ["compile", saved(affine(("n", 40)), "m.onnx"), "--input-dim", "x=1x40", "-o", "m.mixr"]
        )
        == 0
    )
    x, expected = np.ones((1, 40), np.float32), [2 * WEIGHTS + 10]
    np.save("x.npy", x)
    np.savez("x.npz", x=x)
    (tmp_path / "set").mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), "set/input_0.pb")
    for file, inputs, outputs in (
        ("m.mixr", "x.npy", "y.npy"),
        ("m.onnx", "x.npz", "y.npz"),
        ("m.onnx", "set", "out"),
    ):
        assert main.main(["run", file, "--inputs", inputs, "--outputs", outputs]) == 0
    for y in (
        np.load("y.npy"),
        *np.load("y.npz").values(),
        numpy_helper.to_array(onnx.load_tensor("out/output_0.pb")),
    ):
        np.testing.assert_array_equal(y, expected)
    assert main.main(["verify", "m.mixr", "--fill0", "x"]) == 0
    assert main.main(["run", "m.onnx", "--fill1", "nothing"]) == 1


def test_mixr_opt_prints_a_model_without_its_weights(tmp_path, capsys):
    assert opt.main([saved(affine(), tmp_path / "m.onnx")]) == 0
    text = capsys.readouterr().out
    assert "migraphx.mul" in text and "dense" not in text


def test_the_backend_interface():
    backend, x = mixr.onnx_backend, np.float32([-1, 2])
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x])["y"].tolist() == [
        0,
        2,
    ]
    assert (backend.run_model(affine(), np.zeros(40, np.float32))[0] == WEIGHTS + 10).all()


@pytest.mark.parametrize(
    "domains", [("zzzz", "other"), ("other", "zzzz")], ids=["model", "function"]
)
def test_a_domain_that_is_not_utf8_is_refused(domains, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "{domains[0]}": 1]>
        main (float[2] x) => (float[2] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["": 17, "{domains[1]}": 1]>
        f (a) => (b) {{ b = Relu(a) }}
    """)
    path = tmp_path / "m.onnx"
    path.write_bytes(model.SerializeToString().replace(b"zzzz", b"\xff\xfezz"))
    with pytest.raises(mixr.Error, match="a name in it is not UTF-8"):
        mixr.compile(path, "cpu")
