"""Many files at once: on this machine, and on a real Dask scheduler with two workers on loopback."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from amd_emulation import build_library
from commands import pipe, refusal, run, start_process, wait_for
from nets import Net
from programs import Graph, shell

import mixr
from mixr.distributed import dispatch
from mixr.distributed.fleet import Job, WorkerNode
from mixr.distributed.machine import ComputeDevice, MachineInfo
from mixr.dtypes import f32
from mixr.tools.cli.paths import list_files

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="needs process groups and HIP's stand-in"
)


def softmax(length):
    g = Graph()
    return g.text(g.softmax(g.argument((3, length), f32), axis=1))


def slow():
    """Many minutes in the simulator."""
    g = Graph()
    x = g.argument((1024, 1024), f32)
    for _ in range(100):
        x = g.tanh(g.dot(x, x))
    return g.text(x)


def wrong():
    g = Graph()
    text = g.text(g.relu(g.add(g.argument((4, 8), f32), g.argument((4, 8), f32))))
    return pipe("mixr-driver -kernel-pipeline highlevel", text).replace("arith.addf", "arith.subf")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path / "cache"))
    Path("all/deep").mkdir(parents=True)


def fill_with_each_kind():
    Path("all/a.mlir").write_text(softmax(5))
    Path("all/bad.mlir").write_text("func.func @f(")
    Path("all/deep/wrong é.MLIR").write_text(wrong())
    Path("all/.hidden.mlir").touch()
    Path("all/notes.txt").touch()
    mixr.compile(softmax(6), "cpu").save("all/b.mixr")
    net = Net()
    model = net.model(net.MatMul(net.input("x", (2, 32)), net.weight(32, 32)))
    onnx.save(model, "all/deep/m.onnx", save_as_external_data=True, location="m.data")


def assert_each_kind(flags):
    outcome = run(
        f"mixr verify all all/a.mlir --target cpu --json --html all.html --reduce small.mlir {flags}"
    )
    report = json.loads(outcome.out)
    assert (outcome.status, report["passed"]) == (1, False)
    assert [(entry["file"], entry["passed"]) for entry in report["files"]] == [
        ("all/a.mlir", True),
        ("all/b.mixr", True),
        ("all/bad.mlir", False),
        ("all/deep/m.onnx", True),
        ("all/deep/wrong é.MLIR", False),
    ]
    assert outcome.err == f"{report['files'][2]['error']}\n" and outcome.err.startswith(
        "all/bad.mlir:1:"
    )
    page = Path("all.html").read_text()
    assert page.count("<h2>Summary") == page.count("<h2>Error") == 1
    assert page.count("<h2>@") == 4 and "mixr-job-" not in page + outcome.out
    command = report["files"][4]["functions"][0]["reduced"]["command"]
    assert Path("small.mlir").read_text().startswith(f"// {command}\n")
    assert "FAIL" in run(command).out


def test_files_and_folders_merge_into_one_report():
    fill_with_each_kind()
    assert_each_kind("--jobs 2")


@pytest.mark.slow
def test_each_file_is_checked_for_each_target_and_one_that_hangs_is_stopped():
    Path("a.mlir").write_text(softmax(5))
    outcome = run("mixr verify a.mlir --target cpu,gfx942 --simulate")
    assert outcome.status == 0 and outcome.out.endswith("\n2 of 2 passed\n")
    assert "a.mlir for gfx942:\n  @test: 1 kernel for gfx942, on the simulator\n" in outcome.out
    os.mkfifo("endless.npy")
    outcome = run("mixr verify a.mlir --inputs endless.npy --target cpu --timeout 1")
    assert (outcome.status, outcome.err) == (1, "a.mlir: error: it did not end within 1 s\n")


@pytest.mark.quick(1)
@pytest.mark.parametrize("file", ["- <a.mlir", "/dev/stdin <a.mlir", "<(cat a.mlir)"])
def test_a_module_from_a_pipe_reaches_its_job(file):
    Path("a.mlir").write_text(softmax(5))
    done = shell(f"mixr verify {file} --target cpu --timeout {10**20}", cwd=".")
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.endswith("1 of 1 passed\n")


def test_a_folder_is_followed_through_links_but_not_into_pipes():
    Path("other").mkdir()
    Path("other/a.mlir").touch()
    Path("all/linked").symlink_to("../other")
    Path("all/deep/loop").symlink_to("..")
    os.mkfifo("all/pipe.mlir")
    assert list_files(["all"]) == ["all/linked/a.mlir"]


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("verify all", "all: error: this folder has no .mlir, .onnx, .pt2, .mixr file"),
        ("verify . --reduce a.mlir", "a.mlir: error: this file is an input"),
        ("tune . --target gfx1200", "there is no gfx1200 here"),
        ("verify . --scheduler nonsense://x", "cannot reach the scheduler nonsense://x"),
    ],
)
def test_refusals(line, complaint):
    Path("a.mlir").write_text(softmax(5))
    assert complaint in refusal(f"mixr {line}")


def test_the_extra_is_named_where_dask_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[fleet]" in refusal("mixr verify a.mlir --scheduler tcp://127.0.0.1:1")


class Pretend:
    """A fleet whose jobs each end at the next look, unless `fate` says otherwise."""

    def __init__(self, *sites, fate=lambda job, site: {}):
        self.listed, self.fate, self.rounds = list(sites), fate, []

    def list_nodes(self):
        self.rounds.append([])
        return list(self.listed)

    def start(self, job, site, environment, afresh):
        self.rounds[-1].append((job.target, site.name, environment.get("CARD")))
        (future := Future()).set_result(self.fate(job, site))
        return future

    def finish(self, job, future):
        return future.result()

    def run(self, *targets, times=False):
        jobs = [
            Job(target, {"file": str(i)}, {}, is_timed=times) for i, target in enumerate(targets)
        ]
        ended = list(dispatch.dispatch(self, jobs))
        assert sorted(jobs.index(job) for job, _, _ in ended) == list(range(len(jobs)))
        return [reply for _, _, reply in ended]


def site(name, host, *chips, slots=4):
    cards = tuple(ComputeDevice(host, (chip,), ("CARD", str(i))) for i, chip in enumerate(chips))
    return WorkerNode(name, MachineInfo("", 4, ComputeDevice(host, ("cpu",)), cards), slots)


def test_each_job_goes_to_its_chip_and_the_cards_take_turns():
    fleet = Pretend(site("a", "x", "sm_90a", "sm_90a"), site("b", "y", "gfx942"), site("c", "z"))
    fleet.run(*["sm_90a", "gfx942"] * 4, "gfx1100")
    assert sorted(fleet.rounds[1], key=str) == [
        ("gfx1100", "c", None),
        *[("gfx942", "b", "0")] * 4,
        *[("sm_90a", "a", card) for card in "0011"],
    ]


def test_a_job_that_times_kernels_has_its_card_or_its_host_to_itself():
    fleet = Pretend(site("a", "x", "sm_90a", "sm_90a"), site("b", "x", "sm_90a", "sm_90a"))
    fleet.run(*["sm_90a"] * 4, "cpu", "cpu", times=True)
    cards = [sorted(str(card) for _, _, card in each) for each in fleet.rounds if each]
    assert cards == [["0", "1"], ["0", "1"], ["None"], ["None"]]


def test_a_job_whose_process_dies_runs_again_alone_and_then_is_reported():
    fleet = Pretend(site("a", "x"), fate=lambda job, _: {"error": "!", "died": True})
    assert [reply["error"] for reply in fleet.run("cpu", "cpu")] == ["!", "!"]
    assert [len(each) for each in fleet.rounds if each] == [2, 1, 1]


def test_no_job_waits_behind_the_work_of_others_while_it_need_not(capsys):
    taken = replace(site("a", "x", slots=1), busy_slots=1)
    (fleet := Pretend(taken, site("b", "y", slots=1))).run("cpu", "cpu", "cpu")
    assert {name for each in fleet.rounds for _, name, _ in each} == {"b"}
    assert not capsys.readouterr().err
    assert Pretend(taken).run("cpu", "cpu") == [{}, {}]
    assert capsys.readouterr().err.count("jobs wait their turn") == 1


def test_a_chip_that_is_lost_is_not_simulated(monkeypatch):
    monkeypatch.setattr(dispatch, "WORKER_WAIT_SECONDS", 0.05)
    fleet = Pretend(site("a", "x", "sm_90a", slots=1), site("b", "y"))
    fleet.fate = lambda job, site: fleet.listed.remove(site) or {}
    assert all("no worker for sm_90a came" in x["error"] for x in fleet.run("sm_90a", "sm_90a"))


@dataclass
class Dask:
    address: str
    workers: dict[str, subprocess.Popen]
    with_card: str


@pytest.fixture
def dask(tmp_path):
    """The workers start in a folder of their own, and one has two stand-ins for AMD cards."""
    import distributed

    (home := tmp_path / "elsewhere").mkdir()
    with ExitStack() as stack:

        def start(role, *flags, **environment):
            own = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", role, *own, "--scheduler-file", "at.json", *flags],
                cwd=home,
                env=os.environ | {"MIXR_CACHE": "", "TMPDIR": str(home)} | environment,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(lambda: (process.kill(), process.wait()))
            return process

        start("scheduler", "--port", "0")
        alike = "--nthreads", "1", "--no-nanny", "--name"
        processes = {
            "plain": start("worker", *alike, "plain"),
            "card": start(
                "worker", *alike, "card", MIXR_HIP_LIBRARY=str(build_library("hip_stand_in"))
            ),
        }
        with distributed.Client(
            scheduler_file=str(home / "at.json"), set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=60)
            names, address = (
                client.run(lambda dask_worker: dask_worker.name),
                client.scheduler.address,
            )
        workers = {at: processes[name] for at, name in names.items()}
        yield Dask(address, workers, next(at for at in names if names[at] == "card"))


def winners():
    with closing(sqlite3.connect("t.sqlite")) as database:
        return sorted(row[0] for row in database.execute("SELECT config FROM winners"))


@pytest.mark.slow
def test_on_a_cluster_with_one_worker_killed_midway(dask):
    flags = f"--scheduler {dask.address} --json"
    fill_with_each_kind()
    assert_each_kind(flags)

    # Only one worker has this chip. The stand-in runs no kernel, so this function has none.
    Path("empty.mlir").write_text(softmax(0))
    np.savez("x.npz", arg0=np.zeros((3, 0), np.float32))
    (entry,) = json.loads(pipe(f"mixr verify empty.mlir --target hip --inputs x.npz {flags}"))[
        "files"
    ]
    assert (entry["workers"], entry["functions"][0]["device"]) == ([dask.with_card], "Stand-in 0")
    assert "no worker has gfx1200" in refusal(f"mixr tune empty.mlir --target gfx1200 {flags}")

    tune = f"mixr tune all/a.mlir all/deep/m.onnx --target cpu --tuning t.sqlite --candidates 2 {flags}"
    files = json.loads(pipe(tune))["files"]
    kernels = [kernel for entry in files for kernel in entry["functions"][0]["kernels"]]
    assert sorted(kernel["perf_config"] for kernel in kernels) == winners() and len(kernels) == 2
    assert {worker for entry in files for worker in entry["workers"]} == set(dask.workers)
    again = json.loads(pipe(tune))["files"][1]["functions"][0]["kernels"][0]
    assert (again["tried"], again["microseconds"]) == (0, kernels[1]["microseconds"])

    # A client that is killed leaves no job behind.
    Path("slow.mlir").write_text(slow())
    with start_process(f"mixr verify slow.mlir --target gfx1100 {flags}") as process:
        wait_for(lambda: list(Path("elsewhere").glob("mixr-job-*")))
        (entry,) = json.loads(pipe(f"mixr verify - --target cpu {flags}", softmax(5)))["files"]
        assert entry["passed"] and process.poll() is None
    wait_for(lambda: not list(Path("elsewhere").glob("mixr-job-*")))

    Path("many").mkdir()
    for i in range(24):
        Path(f"many/{i}.mlir").write_text(softmax(10 + i))
    with start_process(f"mixr verify many --target cpu --scheduler {dask.address}") as process:
        seen = [process.stdout.readline() for _ in range(16)]
        wait_for(lambda: list(Path("elsewhere").glob("mixr-job-*"))[1:])
        dask.workers[dask.with_card].send_signal(signal.SIGKILL)
        seen += process.stdout.readlines()
        notes = process.stderr.read()
        assert process.wait() == 0 and seen[-1] == "24 of 24 passed\n", notes
    ran = sorted(line.partition(",")[0] for line in seen if line.startswith("many/"))
    assert ran == sorted(f"many/{i}.mlir" for i in range(24))
    assert (
        notes.count("\n") == 1
        and f"runs again, since the worker {dask.with_card} was lost" in notes
    )
