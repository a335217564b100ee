"""A log is a set of problems: each distinct module is checked, and a bad one costs only itself."""

import json
import re
from pathlib import Path

import pytest
from commands import pipe, refusal, run

from mixr.frontend import mlir
from mixr.frontend.mlir.logs import read_log


def make_module(op, n=4):
    long, short = f"!migraphx.shaped<{n}x{n}xf32, {n}x1>", f"<{n}x{n}xf32, {n}x1>"
    marks = '{arch = "gfx942:sramecc+:xnack-", kernel = "mixr", num_cu = 304 : i64}'
    return f"""\
module {{
  func.func @mlir_{op}(%arg0: {long}, %arg1: {long}) -> {long} attributes {marks} {{
    %0 = migraphx.{op} %arg0, %arg1 : {short}, {short} -> {short}
    return %0 : {long}
  }}
}}
"""


DOT, ADD = make_module("dot"), make_module("add")
OWN_IR = """\
y1 = @param:y1 -> float_type, {4, 4}, {4, 1}
y0 = @param:y0 -> float_type, {4, 4}, {4, 1}
@2 = dot(y0,y1) -> float_type, {4, 4}, {4, 1}
@3 = @return(@2)

"""
TUNED = """\
Problem: gfx942:sramecc+:xnack-\t304\t-t f32 -transA false -transB false -g 1 -m 4 -n 4 -k 4
#map = affine_map<(d0, d1, d2) -> (d1 * 4 + d2)>
module {
  func.func @mlir_dot(%arg0: memref<16xf32>) attributes {rock.kernel = "mixr"} {
    %0 = rock.transform %arg0 by #map : memref<16xf32> to memref<1x4x4xf32>
    return
  }
}
"""
TRACE = f"Compiling ... \n{DOT}\n{TUNED}\n{OWN_IR}{DOT}\n{OWN_IR}{ADD}\n[ MIGraphX ] Complete\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def unwrap(module):
    return "".join(line[2:] for line in module.splitlines(True)[1:-1])


@pytest.mark.parametrize(
    "text, lines",
    [
        (TRACE, [[2, 23], [35]]),
        (TRACE.replace("\n", "\r\n"), [[2, 23], [35]]),
        (TRACE.replace("Compiling", "10%\r50%\r100%"), [[2, 23], [35]]),
        (re.sub("(?m)^(.+)$", "\x1b[32m\\1\x1b[0m", TRACE), [[2, 23], [35]]),
        (
            "".join(f"[10:00:{7 * i}Z] {x}" for i, x in enumerate(TRACE.splitlines(True))),
            [[2, 23], [35]],
        ),
        (re.sub("(?m)^(?=.)", "12: ", DOT), [[1]]),
        (f"I0102 compile.cpp:12] {DOT}@3 = @return(@2){ADD[:-1]}Problem: x\n", [[1], [7]]),
        ("".join(f"// -----// IR Dump //----- //\n{x}" for x in (DOT, ADD, DOT)), [[2, 16], [9]]),
        ("".join(f"// IR Dump\n{unwrap(x)}" for x in (DOT, ADD, DOT)), [[2, 12], [7]]),
        (f"See\n```mlir\n{DOT}```\nand\n```\n{ADD}```\n", [[3], [12]]),
        (DOT.replace("    return", "[W] slow {\n    return") + "done\n", [[1]]),
        (f"a.mlir:2:3: error: no\n{DOT.splitlines()[1]}\n  ^\n{ADD}", [[4]]),
        (f"x\n!t = f32\n{DOT.replace('xf32', 'xf16')}#loc = loc(unknown)\n{ADD}", [[3], [10]]),
        (f"Loading module {{x}}\nthe module {{ is odd\n{DOT}", [[3]]),
        (f"x\nMIGraphX error: cannot compile {DOT}{ADD}", [[2], [8]]),
        (f"x\n{DOT[:-1]}{ADD}", [[2], [7]]),
        (
            "x\n" + DOT.replace("    return", "    // y = rock.gemm x\n\x1b(B\x1b[m    return"),
            [[2]],
        ),
        (
            "".join(f"[0x7f{i:x}] {x}" for i, x in enumerate((DOT + ADD).splitlines(True))),
            [[1], [7]],
        ),
    ],
    ids=range(18),
)
def test_each_distinct_module_is_found_at_its_lines(text, lines):
    modules = read_log(text, "t.log").modules
    assert [module.lines for module in modules] == lines
    for module in modules:
        parsed = mlir.parse(module.text, "t.log", module.first_line)
        (op,) = (op for op in parsed.walk() if op.name.startswith("migraphx"))
        assert op.name in text.split("\n")[op.location.line.data - 1]


def test_a_module_with_ops_of_both_levels_is_not_left_out():
    mixed = DOT.replace("    return", "    %1 = rock.transform %0\n    return")
    lowered = TUNED.replace("    return", "    %1 = migraphx.mlir.as.logical.shape %0\n    return")
    log = read_log(lowered + mixed, "t.log")
    assert ([module.lines for module in log.modules], log.lowered) == ([[10]], 1)


def test_functions_that_call_each_other_stay_together():
    type = "!migraphx.shaped<4x4xf32, 4x1>"
    call = f"%0 = call @mlir_dot(%x, %x) : ({type}, {type}) -> {type}"
    caller = f"func.func @f(%x: {type})\n  -> {type}\n{{\n  {call}\n  return %0 : {type}\n}}\n"
    (module,) = read_log(f"$ cat f.mlir\n{unwrap(DOT)}\n{caller}", "t.log").modules
    assert module.functions == ["mlir_dot", "f"]


def test_a_bad_module_is_named_by_its_line_and_costs_only_itself():
    headless, cut = DOT.split("\n", 2)[2], DOT[: DOT.index(" %arg1 :")]
    text = f"{headless}{TRACE}{make_module('frob')}{cut}{make_module('mul')}{DOT[:60]}"
    Path("t.log").write_bytes(b"\xff\xfd\n" + text.encode())
    outcome = run("mixr verify t.log --target cpu --jobs 1 --json")
    found = [(x["lines"], x["passed"]) for x in json.loads(outcome.out)["files"]]
    assert outcome.status == 1 and found == [
        ([2], False), ([7, 28], True), ([40], True), ([48], False),
        ([54], False), ([56], True), ([62], False),
    ]  # fmt: skip
    for words in (
        "4 distinct modules, printed 5 times in all, and 1 in other dialects",
        "t.log:2: error: this op is in no module",
        "t.log:50:10: error: unknown op 'migraphx.frob'",
        "t.log:54: error: this module is cut short",
    ):
        assert words in outcome.err


@pytest.mark.slow
def test_a_failure_is_listed_with_its_line_and_function():
    outcome = run("mixr verify - --target cpu --jobs 1 --atol 0 --function mlir_dot", TRACE)
    assert outcome.out.endswith("0 of 1 passed\n  FAILED: -:2 (@mlir_dot, 2 times)\n")


def test_every_action_takes_one_module_by_its_line():
    Path("t.log").write_text(TRACE)
    assert pipe("mixr run t.log:25 --target cpu") == pipe("mixr run - --target cpu", DOT)
    assert "migraphx.add at t.log:37:5" in pipe("mixr explain t.log:35 --target sm_80")
    assert "as in t.log:2" in run("mixr run t.log").err
    assert "no module of the migraphx dialect at line 12" in refusal("mixr verify t.log:12")
    assert "is an input" in refusal("mixr explain t.log:2 --html t.log")


def test_a_log_with_nothing_to_check_does_not_pass():
    for text in TUNED, "Compiling ...\n":
        Path("t.log").write_text(text)
        outcome = run("mixr verify t.log --target cpu")
        assert outcome.status == 1 and "no module of the migraphx dialect" in outcome.err
