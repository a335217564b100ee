"""Kills, full disks, bad caches, signals and closed pipes lose nothing, and end with one line."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from commands import pipe, refusal, start_process, wait_for
from programs import Graph, shell

import mixr
from mixr import records, targets
from mixr.backends import machine_code
from mixr.compiler import cache
from mixr.dtypes import f32

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit, /proc and /dev/full")
X = np.arange(-6, 6, dtype=np.float32)


def scaled(factor, length=12):
    g = Graph()
    x = g.argument([length], f32)
    return g.text(g.mul(x, g.full(factor, x)))


def assert_right(factor=2):
    np.testing.assert_equal(mixr.compile(scaled(factor), "cpu")(X), [factor * X])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path / "cache"))
    Path("m.mlir").write_text(scaled(2, 50_000))


def python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE)


def children(process):
    tasks = Path(f"/proc/{process}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def is_gone(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize("before", [None, b"old"])
def test_a_kill_during_a_write(before):
    if before:
        Path("out").write_bytes(before)
    code = """if 1:
        import os, mixr.support.files
        with mixr.support.files.write_atomically("out") as stream:
            stream.write(bytes(1 << 20)), stream.flush(), os.kill(os.getpid(), 9)
    """
    with python(code) as process:
        assert process.wait() == -9
    assert (Path("out").read_bytes() if Path("out").exists() else None) == before


def test_a_kill_during_a_write_of_the_tuning_file():
    kept = records.Records(Path("t.sqlite"))
    kept.add("cpu", "first", "", records.Winner("a", 1, 2))
    code = """if 1:
        import os, pathlib, mixr.records
        with mixr.records.Records(pathlib.Path("t.sqlite"))._write() as database:
            rows = (("cpu", str(i), "b" * 1000) for i in range(20000))
            database.executemany("INSERT INTO winners VALUES (?, ?, ?, 1, 1, '')", rows)
            os.kill(os.getpid(), 9)
    """
    with python(code) as process:
        assert process.wait() == -9 and Path("t.sqlite").stat().st_size > 1 << 20
    assert kept.configs("cpu") == {"first": "a"}


def test_a_replaced_file_keeps_its_mode_and_its_link():
    Path("real").write_text("old")
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    pipe("mixr-opt m.mlir -o link")
    assert "func.func" in Path("real").read_text() and Path("real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "line, name",
    [
        ("mixr compile m.mlir --target cpu -o", "out.mixr"),
        ("mixr run m.mlir --target cpu --outputs", "out.npz"),
        ("mixr run m.mlir --target cpu --outputs", "out.npy"),
        ("mixr run small.mlir --target cpu --outputs", "out.npy"),
        ("mixr-driver -c --arch cpu m.mlir -o", "out.mlir"),
    ],
)
def test_a_full_disk(line, name, tmp_path):
    """A limit on the size of files fails a write midway, as a full disk does. The cache meets it too."""
    Path(name).write_text("old")
    Path("small.mlir").write_text(scaled(2, 512))  # Its result fits in a stream's buffer.
    done = shell(f"ulimit -f 1; {line} {name}", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr == f"{name}: error: cannot write this file: File too large\n"
    left = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert Path(name).read_text() == "old" and left == {"m.mlir", "small.mlir", name}


@pytest.mark.parametrize(
    "line",
    [
        "mixr compile m.mlir -o m.mlir",
        "mixr explain m.mlir --html ./m.mlir",
        "mixr perf m.mlir --html link",
        "mixr run m.mlir --inputs x.npz --outputs x.npz",
        "mixr verify m.mlir --tuning t.db --html t.db",
        "mixr-opt m.onnx -o m.onnx",
    ],
)
def test_no_input_is_written_over(line):
    Path("link").symlink_to("m.mlir")
    for name in "x.npz", "t.db", "m.onnx":
        Path(name).write_text("old")
    assert "this file is an input, so it cannot be written too" in refusal(line)


def test_notes_stay_out_of_the_json_when_standard_error_is_closed():
    done = shell("mixr run m.mlir --target cpu --perf-config 1,2 --json 2>&-", cwd=".")
    assert json.loads(done.stdout)["file"] == "m.mlir"


def test_a_full_disk_under_the_tuning_file(tmp_path):
    records.Records(Path("t.sqlite")).add("cpu", "first", "", records.Winner("a", 1, 2))
    done = shell("ulimit -f 1; mixr tune m.mlir --target cpu --tuning t.sqlite", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "bug" not in done.stderr
    assert records.Records(Path("t.sqlite")).configs("cpu") == {"first": "a"}


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("mixr-opt m.mlir >/dev/full", 1, "mixr-opt: error: No space left on device"),
        ("mixr run m.mlir --target cpu >/dev/full", 1, "mixr: error: No space left on device"),
        ("mixr-opt m.mlir >&-", 1, "mixr-opt: error: standard output is closed"),
        ("mixr-opt <&-", 1, "<stdin>: error: standard input is closed"),
        (
            "mixr-gen m.mlir -ph -pr | mixr-runner --arch cpu | head -c 1",
            141,
            "mixr-runner: error: the pipe was closed before all of the output was read",
        ),
    ],
)
def test_a_stream_that_fails(line, status, message, tmp_path):
    done = shell(line, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (status, f"{message}\n")


def _swap(entry):
    assert_right(3)
    (other,) = set(entry.parent.glob("*.code")) - {entry}
    shutil.copy(other, entry)


def _flip(entry):
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)


DAMAGE = {
    "empty": lambda entry: entry.write_bytes(b""),
    "cut": lambda entry: os.truncate(entry, entry.stat().st_size // 2),
    "a bit": _flip,
    "another entry": _swap,
    "a folder": lambda entry: (entry.unlink(), entry.mkdir()),
    "a pipe": lambda entry: (entry.unlink(), os.mkfifo(entry)),
    "a file for the cache": lambda entry: (shutil.rmtree("cache"), Path("cache").touch()),
    "the tuning file": lambda entry: Path("cache/tuning.sqlite").write_bytes(b"junk" * 999),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_cache(damage):
    assert_right()
    DAMAGE[damage](*Path("cache").glob("*.code"))
    assert_right()
    assert_right()


def test_a_cache_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "/proc/self")  # Not even root may write there.
    assert_right()


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, 12345, -1)


EXPOSURES = {
    "a folder for all": lambda entry: entry.parent.chmod(0o777),
    "a folder like /tmp": lambda entry: entry.parent.chmod(0o1777),
    "a group's folder": lambda entry: entry.parent.chmod(0o770),
    "another user's folder": lambda entry: give_away(entry.parent),
    "an entry for all": lambda entry: entry.chmod(0o666),
    "another user's entry": give_away,
}


@pytest.mark.parametrize("exposure", EXPOSURES)
def test_an_entry_that_another_user_could_have_written_is_not_run(exposure, capsys):
    assert_right(2)
    (entry,) = Path("cache").glob("*.code")
    cache.store(entry, mixr.compile(scaled(3), "cpu")._executable)
    np.testing.assert_equal(mixr.compile(scaled(2), "cpu")(X), [3 * X])  # While private, it is run.
    EXPOSURES[exposure](entry)
    assert_right(2)
    assert_right(2)
    assert capsys.readouterr().err.count("is not cached in") == ("folder" in exposure)


def test_a_cache_is_private_whatever_the_umask(monkeypatch):
    before = os.umask(0)
    try:
        records.Records(records.default_path()).create()
        assert_right()
    finally:
        os.umask(before)
    monkeypatch.setattr("mixr.compiler.lowering.KernelQueue", None)
    assert_right()


def test_tuning_is_still_read_from_a_shared_folder():
    """A record only picks among mixr's own schedules."""
    (kept := records.Records(Path("cache/tuning.sqlite"))).create()
    Path("cache").chmod(0o775)
    assert records.default_path().samefile(kept.path)


def test_a_full_cache_drops_what_was_used_longest_ago(monkeypatch):
    for factor in 2, 3, 4, 2:
        assert_right(factor)
        time.sleep(0.01)
    entries = sorted(Path("cache").glob("*.code"), key=os.path.getmtime)
    monkeypatch.setattr(cache, "MAX_BYTES", sum(x.stat().st_size for x in entries[1:]))
    cache._prune(Path("cache"))
    monkeypatch.setattr("mixr.compiler.lowering.KernelQueue", None)
    assert set(Path("cache").iterdir()) == set(entries[1:])
    assert_right(2)


def test_eight_processes_on_one_cache_and_one_tuning_file():
    for factor in range(3):
        Path(f"{factor}.mlir").write_text(scaled(factor))
    code = """if 1:
        import os, pathlib, sys, time, numpy as np, mixr.compiler.api
        from mixr.records import Records, Trial
        open(f"ready{sys.argv[1]}", "w")
        while len(list(pathlib.Path().glob("ready*"))) < 8:
            time.sleep(0.01)
        kept, x = Records(pathlib.Path("cache/tuning.sqlite")), np.arange(12, dtype="f4")
        kept.create()
        for i in range(12):
            kept.add("cpu", sys.argv[1], "", Trial(str(i), 1.0))
            assert (mixr.compile(f"{i % 3}.mlir", "cpu")(x)[0] == i % 3 * x).all()
    """
    processes = [python(code, str(i)) for i in range(8)]
    assert [(each.communicate()[1], each.returncode) for each in processes] == [(b"", 0)] * 8
    with closing(sqlite3.connect("cache/tuning.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT count(*) FROM trials").fetchall() == [(96,)]
    entries = set(Path("cache").iterdir()) - {Path("cache/tuning.sqlite")}
    assert len(entries) == 3 and not any(zipfile.ZipFile(each).testzip() for each in entries)


def repacked(change):
    mixr.compile(scaled(2), "cpu").save("a.mixr")
    with zipfile.ZipFile("a.mixr") as old, zipfile.ZipFile("b.mixr", "w") as new:
        entries = {name: old.read(name) for name in old.namelist()}
        manifest = json.loads(entries["program.json"])
        change(manifest)
        for name, data in (entries | {"program.json": json.dumps(manifest)}).items():
            new.writestr(name, data)
    return "b.mixr"


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda m: m.update(format=99), "format 99, and this mixr reads up to 6; upgrade"),
        (lambda m: m.update(processor=["vax"]), "a processor with vax, which this one lacks"),
        (lambda m: m["launches"][0].update(blocks=10**6), "damaged (its checksum does not match)"),
    ],
)
def test_a_saved_program_that_cannot_run_here_is_refused(change, complaint):
    message = refusal(f"mixr run {repacked(change)}")
    assert message.startswith("b.mixr: error: ") and complaint in message


def test_a_saved_program_may_be_packed_again():
    np.testing.assert_equal(mixr.load(repacked(lambda _: None))(X), [2 * X])


def test_a_program_for_another_processor_is_refused_unless_it_is_simulated():
    other = next(name for name, cpu in targets.CPUS.items() if targets.find_missing_features(cpu))
    mixr.compile(scaled(2), other).save("other.mixr")
    assert f"other.mixr: error: it was compiled for {other}" in refusal("mixr run other.mixr")
    with pytest.raises(mixr.Error, match="other.mixr.*this processor lacks"):
        mixr.load("other.mixr")
    np.testing.assert_equal(mixr.load("other.mixr", simulate=True)(X), [2 * X])


def test_a_compile_worker_that_died_while_idle_is_replaced():
    assert_right(2)
    for worker in machine_code._idle:
        worker.process.kill(), worker.process.wait()
    assert_right(3)


def test_a_compile_worker_that_dies_at_its_work(monkeypatch):
    ask = machine_code.Worker.request
    with monkeypatch.context() as patch:
        patch.setattr(
            machine_code.Worker, "request", lambda w, *rest: w.process.kill() or ask(w, *rest)
        )
        message = refusal("mixr run m.mlir --target cpu")
    assert message.endswith("LLVM could not compile test_map_reduce: its process died (Killed)\n")
    assert_right()


def endless():
    g = Graph()
    a, b = (
        g.broadcast(g.argument(shape, f32), (10**6, 10**6)) for shape in ((10**6, 1), (1, 10**6))
    )
    return g.text(g.reduce_sum(g.tanh(g.mul(a, b)), axes=[1]))


@pytest.mark.parametrize(
    "when, number, word",
    [
        ("loading", signal.SIGINT, "interrupted"),
        ("in a kernel", signal.SIGINT, "interrupted"),
        ("compiling", signal.SIGTERM, "terminated"),
        ("compiling", signal.SIGHUP, "hung up"),
        ("compiling", signal.SIGKILL, None),
    ],
)
def test_a_signal_ends_a_command_and_its_workers(when, number, word):
    Path("endless.mlir").write_text(endless())
    with start_process("mixr perf endless.mlir --target cpu", MIXR_THREADS="5") as process:
        tasks = Path(f"/proc/{process.pid}/task")
        if when == "loading":
            wait_for(lambda: "numpy" in (tasks.parent / "maps").read_text())
        else:
            wait_for(lambda: children(process.pid))
        if when == "in a kernel":
            wait_for(lambda: sum(") R" in (x / "stat").read_text() for x in tasks.iterdir()) >= 5)
        workers = children(process.pid)
        process.send_signal(number)
        said = process.communicate(timeout=60)[1]
    assert (said, process.returncode) == ((f"mixr: {word}\n", 128 + number) if word else ("", -9))
    wait_for(lambda: all(map(is_gone, workers)))


def test_a_fault_on_the_card(gpu):
    """Its launch has far more blocks than its buffers have elements for."""
    Path("m.mlir").write_text(scaled(2, 1 << 20))
    lowered = pipe(f"mixr-gen m.mlir -ph | mixr-driver -c --arch {gpu.target}")
    done = shell("sed -E 's/blocks = [0-9]+/blocks = 400000/' | mixr-runner", lowered)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "a kernel faulted on the GPU: an illegal memory access" in done.stderr


def test_a_card_that_runs_out_of_memory(gpu):
    g = Graph()
    product = g.dot(g.argument((1 << 19, 64)), g.argument((64, 1 << 19)))
    text = g.text(g.reduce_max(g.softmax(product, axis=0), axes=[0]))
    assert "the GPU is out of memory: it has no room for" in refusal(
        f"mixr perf - --target {gpu.target}", text
    )
    np.testing.assert_equal(gpu.compile(scaled(2))(X), [2 * X])
