"""The commands on models, modules and saved programs with open axes."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal, run
from nets import Net
from open_sizes import B, S, write_graph

import mixr
from mixr import targets
from mixr.dialects import functions
from mixr.dtypes import f32
from mixr.frontend import mlir
from mixr.runtime.program import plan_of
from mixr.runtime.symbolic import bind_sizes
from mixr.tuning import benchmark_pool
from mixr.tuning.tunable_kernels import KernelSequence

UNNAMED = """func.func @f(%x: !migraphx.shaped<?x8xf32, 8x1>) -> !migraphx.shaped<?x8xf32, 8x1> {
  %0 = migraphx.relu %x : <?x8xf32, 8x1> -> <?x8xf32, 8x1>
  return %0 : !migraphx.shaped<?x8xf32, 8x1>
}"""
RELU = write_graph(lambda g: g.op("relu", g.argument((B, S), f32)))
GEMM = write_graph(lambda g: g.op("dot", g.argument((S, 64), f32), g.argument((64, 96), f32)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    onnx.save(net.model(net.Relu(net.input("x", ["batch size", "length"]))), "m.onnx")
    Path("relu.mlir").write_text(RELU)


def report_of(line, text=""):
    return json.loads(pipe(f"{line} --json", text))["functions"][0]


def test_a_model_is_saved_with_its_axes_open(no_compiler):
    assert "length is open: from 1 to 50" in pipe(
        "mixr compile m.onnx --target cpu --dim length=1:50"
    )
    no_compiler()
    for shape in (1, 1), (3, 50):
        np.save("x.npy", x := np.random.default_rng(0).standard_normal(shape, np.float32))
        pipe("mixr run m.mixr --inputs x.npy --outputs y.npy")
        assert np.array_equal(np.load("y.npy"), np.maximum(x, 0))
    assert report_of("mixr run m.mixr --dim batch_size=2 --dim length=7")["outputs"][0][
        "shape"
    ] == [2, 7]
    checked = report_of("mixr verify m.mixr --dim batch_size=1:3")["sizes"]["checked"]
    assert {"sizes": {"batch_size": 3, "length": 50}, "verdict": "PASS"} in checked
    np.save("x.npy", np.ones((1, 51), "f4"))
    assert "length is 51" in refusal("mixr run m.mixr --inputs x.npy")
    assert "length is from 1 to 50" in refusal("mixr run m.mixr --dim length=51")
    assert "ranges are fixed" in refusal("mixr compile m.mixr --dim length=1:9 -o n.mixr")


def test_released_flags_still_give_static_programs():
    for flags in "--input-dim x=2x5", "--dim 'batch size=2' --dim length=5":
        pipe(f"mixr compile m.onnx --target cpu {flags}")
        assert mixr.load("m.mixr").inputs[0].shape == (2, 5)
    outcome = run("mixr run m.onnx --target cpu")
    assert "taking --input-dim x=1x32\n" in outcome.err and "at batch" not in outcome.out
    assert "<1x32xf32" in pipe("mixr-opt m.onnx")
    assert "<3x[length]xf32" in pipe("mixr-opt m.onnx --dim batch_size=3")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("m.onnx --dim size=1:4", "no open axis 'size'; the open axes are batch size, length"),
        ("relu.mlir --dim T=4", "no open axis 'T'; the open axes are B, S"),
        ("m.onnx --dim length=9:4", "the numbers of 'length=9:4' must not fall"),
        ("m.onnx --dim length=1-4", "is not of the form NAME=LOW:HIGH"),
        ("m.onnx --dim length=0:0", "must end between 1 and 2^40"),
        ("m.onnx --dim length=1:4 --dim length=1:5", "more than one range"),
        ("m.onnx --dim length=1:4 --dim length=5", "'length' is 5, and its range is from 1 to 4"),
        (
            "m.onnx --dim length=1:4 --input-dim x=1x5",
            "'length' is 5, and its range is from 1 to 4",
        ),
        ("relu.mlir --dim S=0", "cannot take S=0: S is from 1 up"),
    ],
)
def test_bad_ranges_are_refused(flags, message):
    assert message in refusal(f"mixr verify {flags} --target cpu")


def test_a_question_mark_is_an_open_axis():
    (name,) = report_of("mixr explain - --target sm_80", UNNAMED)["symbols"]
    assert "PASS at" in pipe(f"mixr verify - --target cpu --dim {name}=1:20", UNNAMED)


def test_the_harness_asks_for_static_shapes():
    assert "mixr-opt --dim B=N --dim S=N" in refusal("mixr-gen -ph relu.mlir")
    assert "[1 1 1]" in pipe(
        "mixr-opt relu.mlir --dim B=2 --dim S=3 | mixr-gen -pv - | mixr-runner --arch cpu"
    )


def test_explain_shows_symbols_and_variants():
    line = "mixr explain - --target sm_90a --dim S=1:64:3000 --dim S=20 --html page.html"
    report = report_of(line, GEMM)

    assert report["symbols"] == {"S": {"low": 1, "typical": 64, "high": 3000}}
    (kernel,) = (each for each in report["kernels"] if not each["continues"])
    assert [x["name"] for x in kernel["variants"] if x["runs"]] == [kernel["name"]]
    assert len(kernel["variants"]) > 1 and all(x["when"] for x in kernel["variants"])
    assert all(text in Path("page.html").read_text() for text in ("Open axes", "for S &lt;= "))


@pytest.mark.slow
def test_perf_and_explain_have_a_row_for_each_of_a_few_sizes():
    for action in "perf", "explain":
        rows = report_of(
            f"mixr {action} m.onnx --target cpu --dim length=1:16:256 --dim batch_size=2"
        )["by_size"]
        assert [tuple(row["sizes"].values()) for row in rows] == [
            (2, n) for n in (1, 4, 16, 64, 256)
        ]
    assert "B=2, S=256" in pipe(
        "mixr perf relu.mlir --target cpu --dim S=1:256 --dim B=2 --html page.html"
    )


@pytest.mark.slow
def test_a_winner_becomes_a_variant(monkeypatch):
    monkeypatch.setenv("MIXR_TUNING", "tuning.sqlite")
    Path("gemm.mlir").write_text(GEMM)
    sequence = KernelSequence(functions.select(mlir.parse(GEMM)), targets.host(), {"S": 300})
    winner = str(sequence.kernels[0].candidates[1])
    monkeypatch.setenv("FAULTS", json.dumps({winner: "wins"}))
    monkeypatch.setattr(benchmark_pool, "WORKER", "faulty_worker")

    tuned = json.loads(
        pipe("mixr tune gemm.mlir --target cpu --dim S=300 --candidates 3 --jobs 1 --json")
    )

    (kernel,) = tuned["files"][0]["functions"][0]["kernels"]
    assert (kernel["perf_config"], kernel["sizes"], kernel["failed"]) == (winner, {"S": 300}, {})
    with closing(sqlite3.connect("tuning.sqlite")) as database:
        assert database.execute("SELECT kernel FROM winners").fetchone()[0].endswith("@S=300")
    program = mixr.compile(GEMM, "cpu")
    assert plan_of(bind_sizes(program, {"S": 290})).launches[0].config == winner
    assert mixr.verify(program, dims={"S": 290}).passed
