"""What an MLIR user expects of the commands, and round trips through upstream's mlir-opt."""

import re
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest
from commands import pipe, refusal, run
from llvmlite import binding as llvm
from programs import ROOT, Graph

import mixr
from mixr.frontend import mlir

MLIR_OPT = shutil.which("mlir-opt-19") or shutil.which("mlir-opt", path="/usr/lib/llvm-19/bin")
T = "!migraphx.shaped<8x16xf32, 16x1>"
REPEATS = f"""\
func.func @f(%x: {T}, %w: !migraphx.shaped<16x16xf32, 16x1>) -> {T} {{
  %dead = migraphx.tanh %x : {T} -> {T}
  %a = migraphx.exp %x : {T} -> {T}
  %b = migraphx.exp %x : {T} -> {T}
  %t = migraphx.transpose %b {{permutation = [1, 0]}} : {T} -> <16x8xf32, 1x16>
  %u = migraphx.transpose %t {{permutation = [1, 0]}} : <16x8xf32, 1x16> -> {T}
  %sum = migraphx.add %a, %u : {T}, {T} -> {T}
  %dot = migraphx.dot %sum, %w : {T}, <16x16xf32, 16x1> -> {T}
  %y = migraphx.softmax %dot {{axis = 0}} : {T} -> {T}
  return %y : {T}
}}
"""
LEVELS = {
    "migraphx": "keep-reference",
    "kernel": "keep-reference,fuse",
    **{
        target: f"keep-reference,fuse,schedule{{target={target}}},expand-math,plan-memory"
        for target in ("cpu", "sm_90a", "gfx942")
    },
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.mlir").write_text(REPEATS)


def list_dumps(flags):
    outcome = run(f"mixr-opt f.mlir {flags} --mlir-print-ir-module-scope")
    assert outcome.status == 0, outcome.err
    return re.findall(r"// -----// IR Dump (\w+) \w+ \((.*)\) //----- //", outcome.err)


@pytest.mark.parametrize(
    "pipeline",
    [
        "builtin.module(func.func(cse),lower-precision{to=fp16},fuse)",
        "builtin.module( any( cse{} ), lower-precision{ to=fp16 }, func.func(lower-affine), fuse )",
        "cse,lower-precision{to=fp16},fuse",
    ],
)
def test_a_pipeline_in_mlirs_syntax(pipeline):
    expected = pipe("mixr-opt f.mlir --cse --lower-precision=to=fp16 --fuse")
    assert pipe(f"mixr-opt f.mlir --pass-pipeline='{pipeline}'") == expected


@pytest.mark.parametrize(
    "pipeline, message",
    [
        ("builtin.module(cse", "expected ',' or ')' at character 19"),
        ("builtin.module(cse))", "expected ',' or the end"),
        ("cse,,fuse", "expected the name of a pass"),
        ("builtin.module(gpu.module(cse))", "cannot be nested under 'gpu.module'"),
        ("builtin.module(func.func(nope))", "unknown pass 'nope'"),
        ("builtin.module(fuse{x=1})", "cannot read the passes 'fuse{x=1}'"),
    ],
)
def test_a_bad_pipeline(pipeline, message):
    assert message in refusal(f"mixr-opt f.mlir --pass-pipeline='{pipeline}'")


@pytest.mark.parametrize(
    "flags, dumps",
    [
        ("--mlir-print-ir-after-all", ["After cse", "After inline-calls", "After fuse"]),
        ("--mlir-print-ir-before-all", ["Before cse", "Before inline-calls", "Before fuse"]),
        ("--mlir-print-ir-after=cse --mlir-print-ir-before=fuse", ["After cse", "Before fuse"]),
        ("--mlir-print-ir-after-all --mlir-print-ir-after-change", ["After cse", "After fuse"]),
    ],
)
def test_the_ir_is_printed_around_passes(flags, dumps):
    assert [" ".join(dump) for dump in list_dumps(f"-p cse,inline-calls,fuse {flags}")] == dumps


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.quick(2)
def test_locations_point_into_the_source_and_read_back(level):
    text = pipe(f"mixr-opt f.mlir -p {LEVELS[level]} --mlir-print-debuginfo")
    assert "loc(unknown)" not in text and set(re.findall(r'loc\("(.*?)"', text)) == {"f.mlir"}
    for op, line in ("migraphx.dot|kernel.contract|host.launch", 8), ("softmax|map_reduce", 9):
        locations = [x.location for x in mlir.parse(text).walk() if re.search(op, str(x)[:80])]
        assert line in [location.line.data for location in locations]
    Path("f.mlir").unlink()
    assert pipe("mixr-opt --mlir-print-debuginfo", text) == text


def test_a_message_names_the_source_only_if_it_is_here_and_the_text_is_valid():
    text = pipe("mixr-opt f.mlir --mlir-print-debuginfo")
    assert refusal("mixr-opt -p fuse,schedule", text).startswith(
        "f.mlir:1:1: error: @f has no arch"
    )
    assert refusal("mixr-opt", text.replace("axis = 0", "axis = 7")).startswith("<stdin>:10:5")
    Path("f.mlir").unlink()
    assert refusal("mixr-opt -p fuse,schedule", text).startswith("<stdin>:2:3")


def test_location_aliases_may_nest_follow_their_uses_and_form_a_cycle():
    text = """func.func @f() {
      return loc(callsite("name"(#a) at #c))
    } loc(#cycle)
    #a = loc(fused[#cycle, #b, #c])
    #b = loc("caf\\C3\\A9.py":3:4)
    #c = loc("other.py":5:6)
    #cycle = loc(fused[#cycle])"""
    printed = pipe("mixr-opt --mlir-print-debuginfo", text)
    assert 'return loc("caf\\C3\\A9.py":3:4)' in printed and '} loc("<stdin>":1:1)' in printed


def test_cse_and_canonicalize_simplify_a_graph_but_not_its_reference():
    module = mlir.parse(pipe("mixr-opt f.mlir --keep-reference --canonicalize --cse"))
    tested, reference = (re.findall(r"= migraphx\.(\w+)", mlir.text_of(op)) for op in module.ops)
    assert tested == ["exp", "add", "dot", "softmax"]
    assert reference == re.findall(r"= migraphx\.(\w+)", REPEATS)


@pytest.mark.parametrize("level", [*LEVELS][1:])
@pytest.mark.quick(2)
def test_cse_and_canonicalize_undo_a_redundant_edit_of_lowered_ir(level):
    """One sum is computed twice, and the two are joined by a select with a constant condition."""

    def duplicate(found):
        indent, name, op, type = found.groups()
        ops = [f"%once = {op}", f"%twice = {op}", "%yes = arith.constant true"]
        ops += [f"%either = arith.select %yes, %once, %twice : {type}"]
        ops += [f"{name} = arith.maximumf %either, %twice : {type}"]
        return "\n".join(indent + each for each in ops)

    lowered = pipe(f"mixr-opt f.mlir -p {LEVELS[level]}")
    edited, count = re.subn(
        r"(?m)^( +)(%\w+) = (arith.addf .* : (f32))$", duplicate, lowered, count=1
    )
    if not count:  # Every sum is of vectors, whose select needs a vector condition.
        edited = re.sub(r"(?m)^( +)(%\w+) = (arith.addi .* : (i\d+))$", duplicate, lowered, count=1)
        edited = edited.replace("arith.maximumf %either", "arith.maxsi %either")
    cleaned = pipe("mixr-opt --canonicalize --cse", edited)
    assert "%either" in edited and re.search(r"arith\.max\w+ %once, %once", cleaned)
    assert "PASS" in pipe("mixr verify - --target " + level.replace("kernel", "cpu"), cleaned)


@pytest.mark.skipif(not MLIR_OPT, reason="it needs MLIR 19's mlir-opt")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.quick(2)
def test_ir_reads_back_from_upstreams_printer(level):
    ours = pipe(
        f"mixr-opt f.mlir -p {LEVELS[level]} --mlir-print-op-generic --mlir-print-debuginfo"
    )
    hex = "--mlir-print-elementsattrs-with-hex-if-larger=1"
    for flags in ["--mlir-print-debuginfo"], ["--mlir-print-op-generic", hex]:
        command = [MLIR_OPT, "--allow-unregistered-dialect", *flags]
        theirs = subprocess.run(command, input=ours, capture_output=True, text=True)
        assert theirs.returncode == 0, theirs.stderr[:2000]
        assert mlir.parse(theirs.stdout).is_structurally_equivalent(mlir.parse(ours))
    target = level if "schedule" in LEVELS[level] else "cpu"
    assert "PASS" in pipe(f"mixr verify - --target {target}", theirs.stdout)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ('dense<"0x0D"> : vector<4xi1>', "dense<[true, false, true, true]> : vector<4xi1>"),
        ('dense<"0x0100"> : vector<9xi1>', f"dense<[true{', false' * 8}]> : vector<9xi1>"),
        ('dense<"0xFF"> : vector<64xi1>', "dense<true> : vector<64xi1>"),
        ('dense<"0x003C00FC"> : tensor<2xf16>', "dense<[1.0, 0xFC00]> : tensor<2xf16>"),
        ('"entr\\C3\\A9e"', '"entrée"'),
    ],
)
def test_upstreams_spelling_of_an_attribute(theirs, ours):
    first, second = (mlir.parse(f"module attributes {{a.b = {x}}} {{}}") for x in (theirs, ours))
    assert first.attributes == second.attributes


def test_a_long_constant_of_booleans_is_not_printed_in_hex():
    constant = f"dense<[{', '.join(['true', 'false'] * 64)}]> : vector<128xi1>"
    assert constant in pipe("mixr-opt", f"module attributes {{a.b = {constant}}} {{}}")


def test_a_models_names_and_nodes_survive_a_pipe():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[3] "entrée") => (float[3] z) { ["nœud"] z = Relu("entrée") }""")
    onnx.save(model, "m.onnx")
    text = pipe("mixr-opt m.onnx --mlir-print-debuginfo")
    assert set(re.findall(r"loc\(.*(:\d+:\d+)\)", text)) == {":0:0"}
    assert mixr.compile(text, "cpu").input_names == ["entrée"]
    assert "m.onnx: Relu node 'nœud'" in pipe("mixr explain - --target sm_80", text)


@pytest.mark.parametrize("count", [2, 200])
def test_the_sign_of_each_zero_survives_printing(count):
    g = Graph()
    zeros = g.literal([0.0, -0.0] * (count // 2), mixr.dtypes.f32)
    text = pipe("mixr-opt", g.text(g.div(g.full(1.0, zeros), zeros)))
    assert mixr.compile(text, "cpu")()[0][:2].tolist() == [float("inf"), float("-inf")]


@pytest.mark.parametrize("target", ["cpu", "neon", "sm_90a", "gfx942"])
@pytest.mark.quick(1)
def test_translate_prints_one_valid_llvm_module_from_any_level(target):
    text = pipe(f"mixr-translate f.mlir --mlir-to-llvmir --target {target}")
    with llvm.parse_assembly(text) as module:
        module.verify()
        assert {"f_contract", "f_map_reduce"} <= {function.name for function in module.functions}
    for passes in "simplify-views,fuse", f"simplify-views,fuse,schedule{{target={target}}}":
        line = f"mixr-opt f.mlir -p {passes} | mixr-translate --mlir-to-llvmir --target {target}"
        assert pipe(line) == text


def test_translate_prints_the_assembly_that_runs():
    program = mixr.compile(ROOT / "examples/reshape.mlir", "sm_80")
    program.save("saved.mixr")
    for source in f"{ROOT}/examples/reshape.mlir --target sm_80", "saved.mixr":
        assert pipe(f"mixr-translate {source} --mlir-to-asm").endswith(program.kernels[0].assembly)
    one = pipe("mixr-translate f.mlir --mlir-to-llvmir --target sm_80 --kernel f_map_reduce")
    assert re.findall(r'define .*@"(.*)"', one) == ["f_map_reduce"]
    assert "are merge_heads_map_reduce" in refusal(
        "mixr-translate saved.mixr -mlir-to-asm -kernel k"
    )
    assert "give either" in refusal("mixr-translate f.mlir")
