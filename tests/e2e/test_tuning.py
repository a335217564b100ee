"""`mixr tune`, its file, and `perf_config`."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from commands import pipe, refusal, run, start_process, wait_for
from nets import Net, check_model
from programs import ROOT, Graph, check

import mixr
from mixr import records, targets
from mixr.dialects import functions
from mixr.dtypes import f32
from mixr.frontend import mlir
from mixr.schedules.common.space import FORMER_KNOB_NAMES, parse_perf_configs
from mixr.tuning import benchmark_pool, tunable_kernels
from mixr.tuning.tunable_kernels import KernelSequence

PIN = "v1:sm_90a:contract:rows=128,columns=64"
TUNE = "mixr tune gemm.mlir --target cpu --jobs 2 --json"


def gemm(**settings):
    g = Graph()
    product = g.dot(g.argument((200, 300), f32), g.argument((300, 260), f32), **settings)
    return g.text(g.add(product, g.argument((200, 260), f32)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MIXR_TUNING", raising=False)
    Path("gemm.mlir").write_text(gemm())


@pytest.fixture
def rig(monkeypatch):
    """Gives candidates, by their place in the space, a fate. Returns the space."""

    def rigged(fates):
        (function,) = functions.entry_points(mlir.parse(gemm()))
        space = list(map(str, KernelSequence(function, targets.host()).kernels[0].candidates))
        monkeypatch.setenv("FAULTS", json.dumps({space[i]: fate for i, fate in fates.items()}))
        monkeypatch.setattr(benchmark_pool, "WORKER", "faulty_worker")
        return space

    return rigged


def tuned(line):
    return [k for file in json.loads(pipe(line))["files"] for k in file["functions"][0]["kernels"]]


def config_of(source, target="cpu"):
    return mixr.compile(source, target)._plan.launches[0].config


def rows(table, path="cache/tuning.sqlite"):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(f"SELECT config FROM {table}").fetchall()


def test_later_compiles_use_the_winner(rig):
    space = rig({2: "wins"})
    assert config_of("gemm.mlir") == space[0]  # This also leaves the untuned code in the cache.

    (kernel,) = tuned(f"{TUNE} --candidates 6")

    assert (kernel["perf_config"], kernel["tried"], kernel["failed"]) == (space[2], 6, {})
    assert config_of("gemm.mlir") == space[2]
    assert space[2] in pipe("mixr-driver -c --arch cpu gemm.mlir")
    assert "PASS" in pipe("mixr verify gemm.mlir --target cpu")
    assert config_of(gemm(perf_config=space[1])) == space[1]
    assert tuned(f"{TUNE} --candidates 9")[0]["tried"] == 6
    assert tuned(f"{TUNE} --candidates 1 --again")[0]["perf_config"] == space[0]


@pytest.mark.slow
def test_broken_candidates_are_dropped_and_the_search_goes_on(rig):
    space = rig({1: "refuses", 2: "aborts", 3: "crashes", 4: "hangs", 5: "is wrong", 6: "wins"})

    (kernel,) = tuned(f"{TUNE} --candidates 14 --timeout 10")

    faults = [kernel["failed"].pop(config) for config in space[1:6]]
    causes = "no code for this", "did not compile", "died", "within 10 s", "result is wrong"
    assert [cause in fault for cause, fault in zip(causes, faults)] == [True] * 5, faults
    assert (kernel["perf_config"], kernel["failed"]) == (space[6], {})


@pytest.mark.slow
def test_a_winner_must_keep_each_element_within_its_bound(rig, monkeypatch):
    space, compile_candidate = rig({2: "wins"}), tunable_kernels.compile_candidate

    def compile_wrongly(text, target, config):
        text = text.replace("addf", "subf") if config == space[2] else text
        return compile_candidate(text, target, config)

    # The workers compile it rightly, as if their coarser check had missed the fault.
    monkeypatch.setattr(tunable_kernels, "compile_candidate", compile_wrongly)
    (kernel,) = tuned(f"{TUNE} --candidates 6")

    assert kernel["perf_config"] == space[0]
    assert "the program's result is wrong" in kernel["failed"][space[2]]


@pytest.mark.slow
def test_an_interrupted_search_resumes():
    kept = Path("cache/tuning.sqlite")
    with start_process(f"{TUNE} --candidates=20") as process:
        wait_for(lambda: kept.exists() and kept.stat().st_size and rows("trials"))
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("mixr: interrupted\n", 130)
    before = len(rows("trials"))
    assert 0 < before < 20 and not rows("winners")

    (kernel,) = tuned(f"{TUNE} --candidates {before + 2}")

    assert (kernel["tried_earlier"], kernel["tried"]) == (before, before + 2)
    assert rows("winners") == [(kernel["perf_config"],)]


@pytest.mark.slow
def test_a_model_and_a_second_file(device):
    if device.simulate:
        assert "simulate" in refusal("mixr tune gemm.mlir --simulate")
        return
    net = Net()
    x = net.input("x", (70, 300))
    for _ in range(3):
        x = net.LayerNormalization(net.MatMul(x, net.weight(300, 300)), net.weight(300))
    Path("net.onnx").write_bytes((model := net.model(x)).SerializeToString())

    line = f"mixr tune net.onnx gemm.mlir --target {device.target} --candidates 3 --tuning own.db"
    kernels = tuned(f"{line} --json")

    assert sum(kernel["launches"] for kernel in kernels) == 7 > len(kernels)
    assert not any(kernel["failed"] for kernel in kernels)
    assert len(rows("winners", "own.db")) == len(kernels)
    assert "the winners are in own.db" in pipe(line)
    with records.use_file("own.db"):
        used = {launch.config for launch in check_model(model, device)._plan.launches}
    assert used == {kernel["perf_config"] for kernel in kernels[:-1]}


def test_a_wrong_untuned_kernel_stops_the_search(monkeypatch):
    text = (
        KernelSequence(functions.entry_points(mlir.parse(gemm()))[0], targets.host())
        .kernels[0]
        .text
    )
    monkeypatch.setattr(
        "mixr.tuning.tunable_kernels.TunableKernel.text", text.replace("addf", "subf")
    )
    assert "wrong even untuned" in refusal(TUNE)
    assert not rows("winners")


@pytest.mark.parametrize(
    "damage, complaint",
    [("text", "not a database"), ("newer", "format 99"), ("other", "not a tuning file")],
)
def test_a_file_that_cannot_be_used_is_left_alone(damage, complaint):
    path = Path(f"{damage}.db").resolve()
    if damage == "text":
        path.write_text("These are my notes. " * 100)
    else:
        if damage == "newer":
            records.Records(path).create()
        with closing(sqlite3.connect(path)) as database:
            database.execute(
                "PRAGMA user_version = 99" if damage == "newer" else "CREATE TABLE t (x)"
            )
    before = path.read_bytes()

    assert complaint in refusal(f"{TUNE} --tuning {path}")
    outcome = run(f"mixr verify gemm.mlir --target cpu --tuning {path}")

    assert outcome.status == 0 and complaint in outcome.err and path.read_bytes() == before


def test_a_tuning_file_of_format_1(monkeypatch):
    monkeypatch.setenv("MIXR_TUNING", shutil.copy(ROOT / "tests/stored/format-1.sqlite", "t.db"))
    assert "rows=128,columns=32," in config_of("gemm.mlir", "sm_90a")


@pytest.mark.parametrize("config", ["v1:sm_90a:contract:rows=1", "junk"])
def test_a_winner_that_no_longer_exists_gets_a_note(config):
    shutil.copy(ROOT / "tests/stored/format-1.sqlite", "t.db")
    with closing(sqlite3.connect("t.db")) as database, database:
        database.execute("UPDATE winners SET config = ?", [config])
    outcome = run("mixr compile gemm.mlir --target sm_90a --tuning t.db")
    assert outcome.status == 0 and "no longer exists" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["config = 'junk'", "seconds = NULL", "seconds = 'fast'"])
def test_a_damaged_winner_is_searched_for_again(damage):
    line = "mixr tune gemm.mlir --target cpu --tuning t.db --candidates 1 --json"
    pipe(line)
    with closing(sqlite3.connect("t.db")) as database, database:
        for table in "winners", "trials":
            database.execute(f"UPDATE {table} SET {damage}")
    (kernel,) = json.loads(pipe(line))["files"][0]["functions"][0]["kernels"]
    assert kernel["perf_config"].startswith("v1:cpu:") and kernel["microseconds"] > 0


def test_tuning_needs_the_chip_and_a_file(monkeypatch):
    monkeypatch.setattr("mixr.tools.cli.actions.find_card", lambda target: None)
    assert "no sm_90a GPU here" in refusal("mixr tune gemm.mlir --target sm_90a")
    assert "no such tuning file" in refusal("mixr run gemm.mlir --tuning absent.db")
    monkeypatch.setenv("MIXR_CACHE", "")
    assert "--tuning FILE" in refusal(TUNE)


@pytest.mark.quick(1)
def test_a_pin_holds_on_its_own_target_only(device):
    config = check(gemm(perf_config=PIN), device)._plan.launches[0].config
    assert config.startswith(PIN if device.target == "sm_90a" else f"v1:{device.target}:")


def test_a_pin_is_reported_in_the_names_that_it_uses():
    former, current, mixed = (
        config_of(gemm(perf_config=f"v1:sm_90a:contract:{knobs}"), "sm_90a")
        for knobs in ("rows=128,columns=64", "block_m=128,block_n=64", "rows=128,block_n=64")
    )
    assert ",alternate=0," in former and ",ping_pong=0," in current and mixed == current
    assert str(parse_perf_configs(former)[0].upgrade()) == current


@pytest.mark.slow
def test_a_search_resumes_from_trials_with_the_former_knob_names():
    tuned(f"{TUNE} --candidates 2")
    earlier = rows("trials")
    with closing(sqlite3.connect("cache/tuning.sqlite")) as database, database:
        database.execute("DELETE FROM winners")
        for former, current in FORMER_KNOB_NAMES["cpu", "contract"].items():
            database.execute("UPDATE trials SET config = replace(config, ?, ?)", [current, former])

    (kernel,) = tuned(f"{TUNE} --candidates 3")

    added = [row for row in rows("trials") if "block_m" in row[0]]
    assert (kernel["tried_earlier"], len(added)) == (2, 1) and added[0] not in earlier


def test_pins_by_flag():
    pipe(f"mixr compile gemm.mlir --target sm_90a --perf-config {PIN} -o pinned.mixr")
    assert mixr.load("pinned.mixr")._plan.launches[0].config.startswith(PIN)
    problem = (
        "-operation attention -t f16 -seq_len_q 256 -seq_len_k 256 -head_dim_qk 32 -head_dim_v 32"
    )
    pin = "v1:sm_90a:attention:rows=192,keys=32"
    line = f"mixr-gen {problem} -perf_config {pin} --arch sm_90a -pv | mixr-driver -c"
    assert f'simt.config = "{pin},' in pipe(line)


def test_rocmlirs_tile_sizes_change_nothing():
    assert config_of(gemm(perf_config="v3:64,64,8,16,16,4,1,1,2,1,1")) == config_of(gemm())
    outcome = run("mixr run gemm.mlir --target cpu --perf-config v3:64,64,8")
    assert outcome.status == 0 and "rocMLIR's tile sizes" in outcome.err


@pytest.mark.parametrize(
    "pin, complaint",
    [
        ("v1:sm_90a:contract:rows=100", "rows=100, but this kernel can have 16, 32, 64, 128"),
        ("v1:sm_90a:contract:rows=64,consumers=2", "but with rows=64 this kernel can have 1"),
        ("v1:sm_90a:contract:tiles=4", "knobs are block_m, block_n"),
        ("v1:sm_90a:contract:block_m=100", "block_m=100, but this kernel can have 16, 32, 64, 128"),
        ("v1:sm_90a:contract:rows=64,block_m=64", "both 'block_m' and its former name 'rows'"),
        ("v1:sm_90a:attention:rows=64", "this compiles to contract"),
        ("v1:sm_90a:gemm:rows=64", "the kernels are contract, attention"),
        ("v2:sm_90a:contract:rows=64", "reads up to 1"),
        ("v1:sm_9:contract:rows=64", "no back end for the target 'sm_9'"),
        ("rows=64", "is not of the form"),
    ],
)
def test_a_bad_pin(pin, complaint):
    Path("bad.mlir").write_text(gemm(perf_config=pin))
    message = refusal("mixr compile bad.mlir --target sm_90a")
    assert message.startswith("bad.mlir:3:") and complaint in message
    assert complaint in refusal(f"mixr compile gemm.mlir --target sm_90a --perf-config {pin}")


def test_a_flag_for_another_target_is_refused():
    assert "not for cpu" in refusal(f"mixr run gemm.mlir --target cpu --perf-config {PIN}")


def test_perf_reports_rates_and_the_roofline(device):
    if device.simulate:
        return pytest.skip("the simulator cannot time")
    line = f"mixr perf gemm.mlir --target {device.target}"
    (report,) = json.loads(pipe(f"{line} --json"))["functions"]
    (k,), moved = report["kernels"], 4 * (200 * 300 + 300 * 260 + 2 * 200 * 260)

    assert (k["operations"], k["bytes"], k["share"]) == (2 * 200 * 300 * 260, moved, 1)
    assert k["tflops"] == pytest.approx(k["operations"] / k["microseconds"] / 1e6)
    assert k["gbps"] == pytest.approx(moved / k["microseconds"] / 1e3)
    floors = k["tflops"] / report["peak_tflops"]["f32"], k["gbps"] / report["peak_gbps"]
    assert k["roofline_share"] == pytest.approx(max(floors))
    assert k["bound"] == ("arithmetic" if floors[0] > floors[1] else "memory")
    assert pipe(line).splitlines()[1].split()[2:6] == ["share", "TFLOP/s", "GB/s", "roofline"]


def test_a_kernel_is_described_by_its_kind_and_sizes():
    (function,) = functions.outer_functions(mlir.parse(gemm()))
    (kernel,) = KernelSequence(function, targets.get_target("cpu")).kernels
    assert kernel.description == "contract, m 200, n 260, k 300"
