"""Files as people really have them give the same result as clean ones."""

import codecs
import re
import shlex
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal
from nets import Net
from programs import shell

import mixr

CLEAN = """\
func.func @f(%x: !migraphx.shaped<2x3xf32, 3x1>, %y: !migraphx.shaped<2x3xf32, 3x1>)
    -> !migraphx.shaped<2x2xf32, 2x1> {
  %0 = migraphx.transpose %y {permutation = [1, 0]} : <2x3xf32, 3x1> -> <3x2xf32, 1x3>
  %1 = migraphx.dot %x, %0 : <2x3xf32, 3x1>, <3x2xf32, 1x3> -> <2x2xf32, 2x1>
  return %1 : !migraphx.shaped<2x2xf32, 2x1>
}
"""
LOCATED = """\
#loc = loc("model.py":1:2)
!matrix = !migraphx.shaped<2x3xf32, 3x1>
#order = [1, 0]
module {
  func.func @f(%x: !matrix loc(unknown), %y: !matrix {a.b} loc("y"(#loc))) -> !migraphx.shaped<2x2xf32, 2x1> {
    %0 = migraphx.transpose %y {permutation = #order} : !matrix -> <3x2xf32, 1x3> loc(#loc1)
    %1 = migraphx.dot %x, %0 : <2x3xf32, 3x1>, <3x2xf32, 1x3> -> <2x2xf32, 2x1> loc(fused[#loc, #loc1])
    return %1 : !migraphx.shaped<2x2xf32, 2x1> loc(callsite(#loc at #loc1))
  } loc(#loc)
} loc(#loc)
#loc1 = loc("a (b).py":3:4 to :9)
"""
GENERIC = """\
"builtin.module"() ({
  "func.func"() <{function_type = (X, X) -> R, sym_name = "f"}> ({
  ^bb0(%x: X, %y: X):
    %0 = "migraphx.transpose"(%y) SETTINGS : (X) -> T
    %1 = "migraphx.dot"(%x, %0) : (X, T) -> R
    "func.return"(%1) : (R) -> ()
  }) {kernel} : () -> ()
}) : () -> ()
"""
for letter, type in {"X": "2x3xf32, 3x1", "T": "3x2xf32, 1x3", "R": "2x2xf32, 2x1"}.items():
    GENERIC = re.sub(rf"\b{letter}\b", f"!migraphx.shaped<{type}>", GENERIC)
UNKNOWN = ' attributes {note = "a\xa0b", tf.entry = {a = 1 : i32}, x = #vendor.thing<1, "}">,'
UNKNOWN += " y = !vendor.type<3>, flag} {\n"

FILES = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "doubled cr": CLEAN.replace("\n", " // a\r\r\n").encode(),
    "lone cr": CLEAN.replace("\n", " // a\r").encode(),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 big unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").replace("\xa0:", "\u202f:").encode(),
    "comments": CLEAN.replace("\n", ' // 転置 "умножение\u2028 ضرب 🙂\n').encode(),
    "legacy comments": CLEAN.replace("\n", " // умножение\n").encode("cp1251"),
    "no final newline": (CLEAN + "// end").encode(),
    "module": f"module @m attributes {{a.b = 1}} {{\n{CLEAN}}}".encode(),
    "nested modules": f"module {{ module {{\n{CLEAN}}} }}".encode(),
    "reproducer": (
        CLEAN + '{-# external_resources: { a: { pipeline: "b(c{d})", e: true } } #-}'
    ).encode(),
    "locations and aliases": LOCATED.encode(),
    "generic": GENERIC.replace("SETTINGS", "<{permutation = [1, 0]}>").encode(),
    "older generic": GENERIC.replace("SETTINGS", "{permutation = [1, 0]}").encode(),
    "unknown attributes": CLEAN.replace(" {\n", UNKNOWN, 1).encode(),
    "markdown": f"It fails:\n```sh\nmixr run\n```\n\n```mlir\n{CLEAN}```\nThanks!".encode(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def clean_output():
    return pipe("mixr run - --target cpu", CLEAN)


@pytest.mark.quick(3)
@pytest.mark.parametrize("kind", FILES)
def test_the_same_result_as_a_clean_file(kind):
    Path("f.mlir").write_bytes(FILES[kind])
    assert pipe("mixr run f.mlir --target cpu") == clean_output()
    assert (
        pipe("mixr-gen -fut f -pv -arch cpu f.mlir | mixr-driver -c | mixr-runner") == "[1 1 1]\n"
    )
    x = np.arange(6, dtype="f4").reshape(2, 3)
    assert (mixr.compile("f.mlir", "cpu")(x, x + 1)[0] == x @ (x + 1).T).all()


def test_a_fault_in_a_fenced_module_keeps_its_line():
    text = f"Look:\r\n\r\n```\r\n{CLEAN.replace('dot', 'frob').replace(' ', chr(0xA0))}```"
    assert refusal("mixr-opt", text).startswith("<stdin>:7:8: error: unknown op 'migraphx.frob'")


@pytest.mark.parametrize(
    "text, words",
    [
        (f"[2026-01-02 10:00:01] INFO: compiling 'f'\n{CLEAN}", "before the module, such as log"),
        (f"Compiling module f\n{CLEAN}", "before the module, such as log"),
        (f"$ mixr-opt f.mlir\n{CLEAN}", "before the module, such as log"),
        (f"{CLEAN}Done in 3 s\n", "after the module, such as log"),
        (f"module {{\n{CLEAN}}}\n[1 1 1]\n", "after the module, such as log"),
        (re.sub("(?m)^", "12:00:01 | ", CLEAN), "a log's prefix"),
        (f"```mlir\n{CLEAN}", "Markdown fence"),
        (f"```\n{CLEAN}```\n" * 2, "several Markdown fences"),
        (
            CLEAN.replace("  return", "[W] slow\n  return"),
            "5:1: error: expected an op or '}'; if this is a log",
        ),
        (f"// IR Dump After X\nmodule {{\n{CLEAN}}}\n" * 2, "this file has 2 modules; keep one"),
    ],
)
def test_what_was_pasted_around_a_module_is_named(text, words):
    assert words in refusal("mixr-translate --mlir-to-asm -", text)


@pytest.mark.parametrize("name", ["my modèle 模型.MLIR", "a b/c (1).Mlir"])
def test_any_path(name):
    Path("a b").mkdir()
    Path(name).write_text(CLEAN)
    assert pipe(f"mixr run {shlex.quote(name)} --target cpu") == clean_output()
    pipe(f"mixr compile {shlex.quote(name)} --target cpu -o 'é p.MIXR'")
    assert pipe("mixr run 'é p.MIXR'") == clean_output()


def test_a_saved_program_of_any_name_opens_and_files_may_follow_flags():
    pipe("mixr compile - --target cpu -o=-p.bin", CLEAN)
    assert pipe("mixr run -- -p.bin") == clean_output()
    Path("a.mlir").write_text(CLEAN)
    assert pipe("mixr verify a.mlir --target cpu ./-p.bin").endswith("2 of 2 passed\n")
    assert "not to standard output" in refusal("mixr compile a.mlir -o -")


@pytest.mark.slow
@pytest.mark.parametrize(
    "locale", ["LC_ALL=C PYTHONUTF8=0 PYTHONCOERCECLOCALE=0", "PYTHONIOENCODING=cp1252"]
)
def test_any_locale(locale):
    net = Net()
    model = net.model(net.Relu(net.input("入力", [3])))
    model.graph.node[0].output[0] = model.graph.output[0].name = "出力"
    onnx.save(model, "模型.ONNX")
    Path("f.mlir").write_bytes(FILES["comments"])
    line = "mixr verify 模型.ONNX --target cpu --html é.html && mixr run - --target cpu < f.mlir"
    done = shell(f"export {locale}; {line}", cwd=".")
    assert done.returncode == 0 and done.stdout.endswith(clean_output()), done.stderr
    assert "出力" in Path("é.html").read_text("utf-8")
