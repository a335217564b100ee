"""Branches, loops and sizes from data match onnxruntime from one compile, and work in every tool."""

import json
import random
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from control_graphs import GRAPHS, list_calls, parse, rows
from nets import Net, assert_near, peer
from programs import CPU, shell

import mixr
from mixr.frontend.onnx import Model, NeedsValues, find_open_shapes, import_model
from mixr.runtime import saved
from mixr.runtime.program import plan_of
from mixr.runtime.staged import interpreter
from mixr.runtime.staged.program import find_stages, list_stages


def check_calls(program, name, most=None):
    for feeds in list_calls(name)[:most]:
        outputs, expected = [*program.run(feeds).values()], peer(parse(name), feeds)
        if feeds.get("trips", 1) <= 0:  # onnxruntime does not know the shape of what no trip gave.
            outputs[1:], expected[1:] = (
                [x.ravel() for x in each[1:]] for each in (outputs, expected)
            )
        assert_near(outputs, expected, 2e-5)


@pytest.mark.quick(5)
@pytest.mark.parametrize("name", GRAPHS)
def test_one_compile_serves_every_call(name, no_compiler, capsys):
    program = CPU.compile(parse(name))
    assert program.inputs
    no_compiler()
    check_calls(program, name)
    assert not capsys.readouterr().err


@pytest.mark.quick(4)
@pytest.mark.sampled
@pytest.mark.parametrize("name", GRAPHS)
def test_it_matches_on_every_target(name, device):
    check_calls(device.compile(parse(name)), name, most=1 if device.simulate else None)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", GRAPHS)
def test_it_takes_static_shapes(name):
    feeds = list_calls(name)[0]
    program = CPU.compile(parse(name), shapes={key: x.shape for key, x in feeds.items()})
    check_calls(program, name, most=1)


def recurrent_model(kind, steps, dtype=np.float32):
    net, gates = Net(), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    x, lengths = (
        net.input("x", (steps, "batch", 5), dtype),
        net.input("lengths", ("batch",), np.int32),
    )
    weights = (
        net.weight(2, *shape).astype(dtype) / 2
        for shape in [(7 * gates, 5), (7 * gates, 7), (14 * gates,)]
    )
    settings = {"hidden_size": 7, "direction": "bidirectional", "outputs": 2}
    return net.model(*getattr(net, kind)(x, *weights, lengths, **settings))


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_is_one_loop_for_any_length(kind, device):
    program = device.compile(model := recurrent_model(kind, "steps"))
    for steps, lengths in [(6, [6, 2, 0]), (1, [1]), (1500, [1500, 700])][
        : 2 if device.simulate else 3
    ]:
        feeds = {"x": rows(steps, len(lengths), 5), "lengths": np.int32(lengths)}
        assert_near(program.run(feeds).values(), peer(model, feeds), 2e-5)


def test_a_longer_recurrence_has_no_more_kernels():
    counts = {
        len(CPU.compile(recurrent_model("LSTM", n), shapes={"lengths": [3]}).kernels)
        for n in (20, 2000)
    }
    assert len(counts) == 1


def test_each_trip_draws_other_noise():
    text = """<ir_version: 10, opset_import: ["" : 19]> g (int64 n) => (float[n, 50] y) <bool go = {1}> {
        y = Loop <body = b (int64 i, bool c) => (bool d, float[50] row) {
            d = Identity(c)
            row = RandomUniform <shape = [50]> ()
        }> (n, go) }"""
    (y,) = CPU.compile(onnx.parser.parse_model(text))(np.int64(9))
    assert len(np.unique(y)) == 450


def test_threads_share_a_program_and_keep_their_results():
    program, calls = CPU.compile(parse("while-loop")), list_calls("while-loop") * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program.run, calls))
    for feeds, outputs in zip(calls, results):
        assert_near(outputs.values(), peer(parse("while-loop"), feeds))


def test_outputs_name_their_lengths_from_data_and_fill_given_arrays():
    program = CPU.compile(parse("non-zero"))
    assert program.outputs[0].shape == program.infer_outputs((3, 4))[0].shape == (2, "count")
    x, out = np.eye(4, dtype=np.float32), np.zeros((2, 4), np.int64)
    program.run({"x": x}, out={"y": out})
    assert out.tolist() == [[0, 1, 2, 3]] * 2
    with pytest.raises(mixr.Error, match=r"\(2, 12\)"):
        program.run({"x": 1 - x}, out={"y": out})


def test_data_that_a_node_cannot_take_is_refused_by_its_name():
    net = Net()
    x = net.input("x", (100,))
    program = CPU.compile(net.model(net.Gather(net.Compress(x, net.Greater(x, 0.0)), 2)))
    assert program(np.arange(100, dtype=np.float32))[0] == 3
    with pytest.raises(mixr.Error, match="Gather node .* needs count - 3 .* give count = 1"):
        program(np.eye(100, dtype=np.float32)[0])


def test_a_given_size_that_has_to_broadcast_is_compiled_for():
    net = Net()
    ones = net.ConstantOfShape(net.input("shape", (1,), np.int64))
    program = CPU.compile(net.model(net.Add(ones, net.input("x", (5,)))))
    for length in 5, 1:
        assert program(np.int64([length]), rows(5))[0].tolist() == rows(5).tolist()


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_damaged_graph_is_refused_by_a_node_or_imported(name):
    choose = random.Random(name)
    for _ in range(10):
        model = parse(name)
        graphs = [model.graph, *(a.g for n in model.graph.node for a in n.attribute if a.g.node)]
        names = [x.name for x in (*model.graph.input, *model.graph.initializer)]
        graph, kind = choose.choice(graphs), choose.randrange(4)
        node = choose.choice(graph.node)
        if kind == 0 and graph is not model.graph:
            choose.choice([graph.output, graph.input or graph.output]).pop()
        elif kind == 1 and node.attribute:
            node.attribute.pop()
        elif node.input:
            node.input[choose.randrange(len(node.input))] = choose.choice(["", *names])
        try:
            import_model(read := Model(model), find_open_shapes(read, {}), {})
        except mixr.Error as error:
            assert " node '" in error.message or "before anything makes it" in error.message
        except NeedsValues:
            pass


# ---- Files and commands


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", GRAPHS)
def test_it_saves_and_loads(name, tmp_path, no_compiler):
    CPU.compile(parse(name)).save(tmp_path / "p.mixr")
    no_compiler()
    check_calls(mixr.load(tmp_path / "p.mixr"), name)


def test_a_loaded_program_imports_no_compiler(tmp_path):
    CPU.compile(parse("while-loop")).save(path := tmp_path / "p.mixr")
    script = f"""
import sys, mixr, numpy
assert mixr.load({str(path)!r})(numpy.ones((3, 4), "f"))[1].tolist() == [2, 4, 8, 16, 32]
assert not {{"xdsl", "onnx"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_edited_driver_is_refused_or_harmless(tmp_path):
    CPU.compile(parse("scan")).save(path := tmp_path / "p.mixr")
    with zipfile.ZipFile(path) as archive:
        entries = {
            name: archive.read(name) for name in archive.namelist() if name != saved.CHECKSUM
        }
    text, choose, refused = entries[saved.MANIFEST].decode(), random.Random(0), 0
    digits = [
        i for i in range(text.index('"body"'), text.index('"arguments": [{')) if text[i].isdigit()
    ]
    for at in choose.sample(digits, 12):
        edited = text[:at] + str((int(text[at]) + choose.randrange(1, 10)) % 10) + text[at + 1 :]
        with open(path, "wb") as stream, saved.create_archive(stream) as archive:
            for name, data in (entries | {saved.MANIFEST: edited}).items():
                archive.writestr(name, data)
        try:
            mixr.load(path).run(list_calls("scan")[0])
        except mixr.Error:
            refused += 1
    assert refused > 6


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["scan", "branch-on-a-count", "growing-state"])
def test_its_ir_reads_back_before_and_after_lowering(name, tmp_path):
    onnx.save(parse(name), tmp_path / "m.onnx")
    feeds = list_calls(name)[0]
    expected = peer(parse(name), feeds)
    for passes in "", "--outline-stages --fuse":
        done = shell(f"mixr-opt m.onnx --dim n=1:4000 {passes}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        program = CPU.compile(done.stdout)
        assert_near(program(*feeds.values()), expected, 2e-5)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", [x for x in GRAPHS if x != "short-circuit"])  # That is one stage.
def test_verify_checks_each_stage_and_the_whole(name):
    report = mixr.verify(parse(name), list_calls(name)[0], target="cpu", against="onnxruntime")
    assert report.passed, report
    assert "onnxruntime" in {entry["peer"] for entry in report.as_dict()["whole"]}


def test_verify_finds_a_driver_that_skips_a_trip(monkeypatch):
    repeat = interpreter.Interpreter._repeat
    monkeypatch.setattr(
        interpreter.Interpreter,
        "_repeat",
        lambda self, loop, trips, *rest: repeat(self, loop, trips + 1, *rest),
    )
    report = mixr.verify(parse("counted-loop"), list_calls("counted-loop")[0], target="cpu")
    assert not report.passed and "PASS each of its stages" in str(report)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "command, shown",
    [
        ("mixr run m.onnx --inputs in.npz", "all: float32"),
        ("mixr verify m.onnx --html page.html", "PASS y, beside"),
        ("mixr perf m.onnx --inputs in.npz --repeats 2", "run 6 times in a call"),
        ("mixr explain m.onnx --target sm_90a", "repeat trips times: m.onnx: Loop node"),
        (
            "mixr compile m.onnx -o p.mixr && mixr verify p.mixr --inputs in.npz",
            "PASS each of its stages",
        ),
        ("mixr tune m.onnx --dim n=3 --candidates 2 --tuning t.sqlite", "us tuned"),
        ("mixr-translate m.onnx --mlir-to-asm --target gfx942", "// Kernel main_graph_stage2"),
    ],
)
def test_each_command_takes_it(command, shown, tmp_path):
    onnx.save(parse("counted-loop"), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **list_calls("counted-loop")[0])
    done = shell(
        command if "--target" in command else command.replace("m.onnx", "m.onnx --target cpu"),
        cwd=tmp_path,
    )
    assert done.returncode == 0 and shown in done.stdout, done.stdout[-2000:] + done.stderr


def test_json_has_the_verdict_of_the_whole_first(tmp_path):
    onnx.save(parse("non-zero"), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=np.eye(4, dtype=np.float32))
    np.savez(tmp_path / "out.npz", y=np.zeros((2, 4), np.int64))
    done = shell(
        "mixr verify m.onnx --target cpu --inputs in.npz --expected out.npz --json", cwd=tmp_path
    )
    whole, *stages = json.loads(done.stdout)["functions"]
    assert done.returncode == 1 and whole["verdict"] == "FAIL"
    assert [stage["verdict"] for stage in stages] == ["PASS"] * 2


def recurrent_step(kind, batch, width, dtype):
    net, gates = Net(), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    weights = (net.weight(n, gates * width).T[None].astype(dtype) for n in (8, width))
    x, settings = net.input("x", (5, batch, 8), dtype), {"linear_before_reset": 1}
    layer = getattr(net, kind)(x, *weights, hidden_size=width, **settings if kind == "GRU" else {})
    return net.model(layer)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize(
    "kind, batch, width, dtype",
    [
        ("LSTM", 20, 72, np.float16),
        ("LSTM", 5, 50, np.float32),
        ("GRU", 17, 41, np.float16),
        ("RNN", 2, 601, np.float32),
        ("LSTM", "batch", 40, np.float16),
    ],
)
def test_a_small_recurrent_step_is_one_tiled_kernel(kind, batch, width, dtype, device):
    model, is_open = recurrent_step(kind, batch, width, dtype), batch == "batch"
    program = device.compile(model)
    for feeds in ({"x": rows(5, n, 8).astype(dtype)} for n in ((1, 19) if is_open else (batch,))):
        assert_near(program.run(feeds).values(), peer(model, feeds), 2e-5 + np.finfo(dtype).eps)
    if device != CPU:
        step = list_stages(find_stages(program))[1].program
        first, *variants = plan_of(step).launches
        assert "k_warps" in first.config and all(launch.when for launch in variants)


def test_a_step_lets_the_next_one_start_only_after_its_own_wait():
    program = mixr.compile(recurrent_step("RNN", 2, 40, np.float16), "sm_90a")
    ptx = list_stages(find_stages(program))[1].program.kernels[0].assembly
    assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")
    assert ".minnctapersm 1" in ptx


def test_in_printed_ir_the_weights_are_inputs(tmp_path):
    net = Net()
    x, weights = net.input("x", (9, 2, 8)), [net.weight(1, 8, 8) for _ in range(2)]
    onnx.save(model := net.model(net.RNN(x, *weights, hidden_size=8)), tmp_path / "m.onnx")
    program = CPU.compile(shell("mixr-opt m.onnx", cwd=tmp_path).stdout)
    outputs = program(rows(9, 2, 8), *(each[0].T for each in weights))
    assert_near(outputs, peer(model, {"x": rows(9, 2, 8)}))
