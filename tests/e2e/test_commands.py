"""`mixr run`, `verify` and `perf`, and what every command does with bad input."""

import json
import shlex

import numpy as np
import pytest
from commands import pipe, refusal, run
from programs import ROOT, shell

GOOD = """\
func.func @f(%x: !migraphx.shaped<2x3xf32, 3x1>, %y: !migraphx.shaped<3x2xf32, 2x1>)
    -> !migraphx.shaped<2x4xf32, 4x1> {
  %0 = migraphx.dot %x, %y : <2x3xf32, 3x1>, <3x2xf32, 2x1> -> <2x2xf32, 2x1>
  %1 = migraphx.resize %0 {mode = "nearest", sizes = [2, 4]} : <2x2xf32, 2x1> -> <2x4xf32, 4x1>
  return %1 : !migraphx.shaped<2x4xf32, 4x1>
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.mlir").write_text(GOOD)
    return tmp_path


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["attention", "resize", "reshape"])
def test_the_examples_verify(name, device):
    path = shlex.quote(str(ROOT / "examples" / f"{name}.mlir"))
    output = pipe(f"mixr verify {path} --target {device.target} --simulate={device.simulate}")
    assert f"1 kernel for {device.target}" in output and "PASS output0" in output


@pytest.mark.parametrize("inputs", ["--inputs both.npz", "--inputs x.npy --inputs y.npy"])
def test_run_reads_and_writes_arrays(inputs):
    np.savez("both.npz", y=X.T, x=X)
    np.save("x.npy", X)
    np.save("y.npy", X.T)
    output = pipe(f"mixr run good.mlir --target cpu {inputs} --outputs out.npz")
    assert "[5, 5, 14, 14, 14, 14, 50, 50]" in output
    assert (np.load("out.npz")["output0"] == (X @ X.T).repeat(2, 1)).all()


def test_generated_inputs_follow_the_seed():
    a, again, b = (pipe(f"mixr run good.mlir --target cpu --seed {seed}") for seed in (1, 1, 2))
    assert a == again != b


def test_json_is_all_that_is_printed():
    reports = {
        action: json.loads(pipe(f"mixr {action} good.mlir --target cpu --json"))
        for action in ("run", "verify", "perf")
    }
    assert reports["run"]["functions"][0]["outputs"][0]["shape"] == [2, 4]
    assert reports["verify"]["passed"] is True
    (timed,) = reports["perf"]["functions"]
    times = [kernel["microseconds"] for kernel in timed["kernels"]]
    assert min(times) > 0 and sum(times) == pytest.approx(timed["microseconds"])


def test_verify_fails_on_a_wrong_kernel():
    fused = pipe("mixr-driver -kernel-pipeline highlevel good.mlir")
    wrong = fused.replace("[3*m + ", "[2*m + ")
    assert wrong != fused
    outcome = run("mixr verify - --target cpu --json", wrong)
    assert outcome.status == 1 and json.loads(outcome.out)["passed"] is False


READERS = ["mixr-opt", "mixr-gen -ph", "mixr-driver -c", "mixr-runner", "mixr verify"]


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize(
    "old, new, place, message",
    [
        ("%x, %y :", "%x %y :", "3:24", "expected"),
        ("3x2xf32, 2x1", "4x2xf32, 2x1", "3:3", "3 columns meet 4 rows"),
        ("migraphx.dot", "migraphx.frob", "3:8", "unknown op 'migraphx.frob'"),
        ("%x, %y :", "%x, %z :", "3:25", "%z is used but not defined"),
        ('"nearest"', '"lanczos"', "4:3", "unknown mode 'lanczos'"),
        ('"nearest"', '"nearest', "4:35", "string is not closed"),
        ("xf32, 4x1> {", "xf32, 4> {", "2:24", "one stride an axis"),
        ("return %1 : !migraphx.shaped<2x4xf32, 4x1>", "return", "5:3", "func.return"),
    ],
)
def test_a_fault_in_a_file_has_its_place(command, old, new, place, message, folder):
    (folder / "bad.mlir").write_text(GOOD.replace(old, new))
    said = refusal(f"{command} bad.mlir")
    assert said.startswith(f"bad.mlir:{place}: error: ") and message in said


@pytest.mark.parametrize("command", READERS)
def test_what_is_not_a_module(command, folder):
    (folder / "empty.mlir").write_text("// nothing\n")
    (folder / "binary.mlir").write_bytes(bytes(range(128, 256)))
    (folder / "hollow").mkdir()
    for name in "absent.mlir", "empty.mlir", "binary.mlir", "hollow":
        assert refusal(f"{command} {name}").startswith(f"{name}: error: ")
    assert "unknown flag '--frob'" in refusal(f"{command} good.mlir --frob=1")


@pytest.mark.parametrize(
    "line, message",
    [
        ("mixr-opt -p fuse,frob", "unknown pass 'frob'"),
        ("mixr-opt -p 'fuse,schedule{chip=cpu}'", "chip"),
        ("mixr-opt -p fuse,schedule", "has no arch"),
        ("mixr-opt -p 'fuse,schedule{target=z80}'", "target 'z80'"),
        ("mixr-opt -o absent/out.mlir", "cannot write"),
        ("mixr-gen -fut g", "no function @g"),
        ("mixr-gen -ph -rand often", "'often' is not fixed, none or a seed"),
        ("mixr-gen -ph -rand_min 2", "range to draw from is empty"),
        ("mixr-gen -ph=maybe", "not true or false"),
        ("mixr-gen -ph -RMS_threshold small", "invalid float"),
        ("mixr-driver -kernel-pipeline frob", "unknown kernel pipeline 'frob'"),
        ("mixr-driver -c -arch z80", "target 'z80'"),
        ("mixr-runner", "no @main"),
        ("mixr-runner -e f", "@f is not a harness"),
        ("mixr frob", "invalid choice"),
        ("mixr run --target z80", "target 'z80'"),
        ("mixr run --function g", "no function @g"),
        ("mixr run --inputs absent.npy", "absent.npy: error: cannot read"),
        ("mixr run --inputs good.mlir", "not a whole .npy"),
        ("mixr run --inputs wide.npy", "must be float32 with shape (2, 3)"),
        ("mixr perf --target sm_90a --simulate", "cannot time"),
    ],
)
def test_a_bad_command_line(line, message):
    np.save("wide.npy", X.astype(np.float64) * 1e300)
    assert message in refusal(f"{line} good.mlir")


@pytest.mark.parametrize(
    "text, message",
    [
        ("module {}", "no function"),
        ("func.func private @f(!migraphx.shaped<2xf32, 1>)", "no function"),
        ("func.func @f(%a: f32) -> f32 { return %a : f32 }", "static !migraphx.shaped"),
        ("func.func @f() { call @g() : () -> ()\n return }", "@g"),
        ("func.func @f() { call @f() : () -> ()\n return }", "calls itself"),
    ],
)
def test_a_module_that_cannot_run(text, message):
    for line in "mixr-gen -ph -fut f -", "mixr verify - --function f":
        assert message in refusal(line, text)


def test_a_real_process_ends_with_one_line_and_status_1(folder):
    done = shell("sed s/dot/frob/ good.mlir | mixr-opt", cwd=folder)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "<stdin>:3:8: error: unknown op 'migraphx.frob'\n"
