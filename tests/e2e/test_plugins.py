"""Passes and dialects from a file or a package: loading, errors, the cache and worker processes."""

import json
import shlex
import shutil
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal, run
from programs import Graph
from xdsl.passes import ModulePass

import mixr
from mixr import plugins
from mixr.distributed import bundles
from mixr.distributed.machine import ProcessPool
from mixr.tools.cli import batch, options
from mixr.tools.cli.sources import Source

HEADER = """\
from dataclasses import dataclass
from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern
"""
X, Y = np.array([5, 7], np.float32), np.array([1, 2], np.float32)


def define_pass(name, body):
    """Return the source of a pass. After HEADER, its class is on line 6 and its body on line 9."""
    return f"class Mine(ModulePass):\n name = {name!r}\n def apply(self, ctx, op):\n  {body}\n"


def for_each(op_name, statement):
    return f"[{statement} for x in list(op.walk()) if x.name == {op_name!r}]"


SWAP = for_each("migraphx.sub", "setattr(x, 'operands', x.operands[::-1])")
DIALECT = """\
@irdl_op_definition
class MarkOp(IRDLOperation):
 name = "toy.mark"
 def verify_(self):
  assert "bad" not in self.attributes
Toy = Dialect("toy", [MarkOp])
"""


def write(name, body):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(HEADER + body)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path / "cache"))
    g = Graph()
    Path("sub.mlir").write_text(g.text(g.sub(g.argument([2], "f32"), g.argument([2], "f32"))))
    with plugins.unload_on_exit():
        yield


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package with an `xdsl.universe` entry point on the path, as pip would."""

    def install(package, body, passes="{}", dialects="{}", version="1.0"):
        universe = f"U = Universe(all_passes={passes}, all_dialects={dialects})\n"
        write(f"site/{package}.py", f"{body}from xdsl.universe import Universe\n{universe}")
        (info := tmp_path / "site" / f"{package}.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[xdsl.universe]\n{package} = {package}:U\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        sys.modules.pop(package, None)
        plugins.installed_packages.cache_clear()

    yield install
    plugins.installed_packages.cache_clear()


def count_entries():
    return len(list(Path("cache").glob("*.code")))


@pytest.mark.parametrize(
    "flags",
    [
        "--load p.py -p swap",
        "--swap -load=p.py",
        "--load p.py --load p.py --pass-pipeline builtin.module(func.func(swap))",
    ],
)
def test_a_pass_needs_no_registration(flags):
    write("p.py", define_pass("swap", SWAP))
    assert "migraphx.sub %1, %0" in pipe(f"mixr-opt sub.mlir {flags}")
    assert "unknown pass 'swap'" in refusal("mixr-opt sub.mlir -p swap")


def test_a_pass_takes_options_and_is_listed_in_the_help(capsys):
    source = """\
@dataclass(frozen=True)
class Mine(ModulePass):
 "Swap the operands of each sub."
 name = "swap"
 times: int = 0
 def apply(self, ctx, op):
  for _ in range(self.times): """
    write("p.py", source + SWAP)
    assert "sub %1, %0" in pipe("mixr-opt sub.mlir --load p.py --swap=times=3")
    assert "sub %0, %1" in pipe("mixr-opt sub.mlir --load p.py -p swap{times=2}")
    assert "expected <class 'int'>" in refusal("mixr-opt sub.mlir --load p.py -p swap{times=x}")
    from mixr.tools.rocmlir import opt

    with pytest.raises(SystemExit):
        opt.main(["--help", "--load", "p.py"])
    assert "Swap the operands of each sub." in capsys.readouterr().out


@pytest.mark.parametrize("command", ["mixr-opt -", "mixr-driver -", "mixr-gen -"])
def test_a_dialect_needs_no_registration(command):
    write("toy.py", f"from xdsl.dialects.arith import Arith\n{DIALECT}")
    text = '"toy.mark"() : () -> ()\n' + Path("sub.mlir").read_text().partition("\n")[2][:-2]
    assert '"toy.mark"' in pipe(f"{command} --load toy.py", text)
    assert "if a plug-in defines the dialect 'toy', load it" in refusal(command, text)


def test_files_import_their_neighbours_and_each_other():
    write("lib/first.py", define_pass("swap", SWAP))
    write("lib/json.py", "from first import Mine")  # The name hides no module of Python's.
    for order in ("json", "first"), ("first", "json"):
        loads = " ".join(f"--load lib/{name}.py" for name in order)
        assert "sub %1, %0" in pipe(f"mixr-opt sub.mlir {loads} --swap")
    assert sys.modules["json"] is json and "first" not in sys.modules


@pytest.mark.quick(9)
@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(:\n", "p.py:6:7: error: SyntaxError: invalid syntax"),
        ("import absent_module\n", "p.py:6: error: ModuleNotFoundError"),
        ("import broken\n", "broken.py:6: error: ZeroDivisionError"),
        ("raise SystemExit(0)\n", "p.py:6: error: SystemExit"),
        (define_pass("fuse", "pass"), "p.py:6: error: mixr already has a pass named 'fuse'"),
        (define_pass("other", "pass"), "p.py:6: error: other.py already has a pass named 'other'"),
        (define_pass(None, "pass"), "p.py:6: error: the pass Mine needs a string as its name"),
        ("class Mine(ModulePass):\n name = 'p'\n", "p.py:6: error: the pass 'p' needs a method"),
        (DIALECT.replace("toy", "simt"), "p.py:6: error: mixr already has a dialect named 'simt'"),
        (DIALECT.replace('"toy"', '"tea"'), "p.py:6: error: MarkOp is in the dialect 'tea'"),
        (define_pass("p", "{}['k']"), "p.py:9: error: the pass 'p' failed: KeyError: 'k'"),
        (
            define_pass("p", "PatternRewriteWalker(Bad()).rewrite_module(op)")
            + "class Bad(RewritePattern):\n def match_and_rewrite(self, op, rewriter): 1 / 0\n",
            "p.py:11: error: the pass 'p' failed: ZeroDivisionError",
        ),
        (
            define_pass("p", for_each("migraphx.sub", "x.detach()")),
            "p.py:6: error: the pass 'p' left invalid IR at sub.mlir:4:5: func.return uses a value",
        ),
        (
            define_pass("p", for_each("migraphx.sub", "setattr(x, 'operands', x.operands[:1])")),
            "p.py:6: error: the pass 'p' left invalid IR at sub.mlir:3:5: migraphx.sub",
        ),
        (
            define_pass("p", for_each("func.func", "x.attributes.update(note='text')")),
            "p.py:6: error: the pass 'p' left invalid IR at sub.mlir:2:3: func.func holds a Python str",
        ),
    ],
    ids=lambda value: value.partition("error: ")[2][-40:],
)
@pytest.mark.parametrize("command", ["mixr-opt", "mixr run --target cpu"])
def test_a_broken_plugin_is_named_with_its_line(command, source, message):
    write("other.py", define_pass("other", "pass"))
    write("broken.py", "1 / 0")
    write("p.py", source)
    assert refusal(f"{command} sub.mlir --load other.py --load p.py -p p").startswith(message)


def test_an_op_that_a_pass_builds_and_drops_is_no_use_of_its_operands():
    write("p.py", define_pass("p", for_each("func.return", "x.clone()")))
    assert pipe("mixr-opt sub.mlir --load p.py -p p,fuse") == pipe("mixr-opt sub.mlir -p fuse")


def test_a_missing_file_and_a_bug_in_a_verifier_are_named():
    assert refusal("mixr-runner --load no.py").startswith("no.py: error: cannot read this plug-in")
    write("toy.py", DIALECT)
    found = refusal("mixr-opt --load toy.py", '"toy.mark"() {bad} : () -> ()')
    assert found.startswith("toy.py:10: error: AssertionError")


@pytest.mark.parametrize("passes", ["swap", "swap,fuse", "keep-reference,cse,swap"])
@pytest.mark.quick(1)
def test_a_wrong_pass_fails_verification(passes):
    write("p.py", define_pass("swap", SWAP))
    outcome = run(f"mixr verify sub.mlir --target cpu --load p.py -p {passes}")
    assert outcome.status == 1 and "FAIL" in outcome.out
    assert "PASS" in pipe(f"mixr verify sub.mlir --target cpu --load p.py -p swap,{passes}")


@pytest.mark.parametrize(
    "body",
    [
        for_each("mixr.sealed", "x.detach()"),
        f"op = list(op.ops)[1].contents.data.function; {SWAP}",
        for_each("func.func", "x.attributes.update(original_func=SymbolRefAttr(x.sym_name))"),
    ],
    ids=["erased", "edited", "redirected"],
)
@pytest.mark.parametrize("command", ["mixr-opt --keep-reference", "mixr verify --target cpu"])
def test_a_pass_cannot_change_the_reference(command, body):
    write("p.py", define_pass("p", body) + "from xdsl.dialects.builtin import SymbolRefAttr")
    found = refusal(f"{command} sub.mlir --load p.py -p p")
    assert found.startswith("p.py:6: error: the pass 'p' changed or removed the reference of @test")


def test_explain_shows_the_graph_that_the_passes_left():
    bypass = for_each("migraphx.neg", "x.result.replace_all_uses_with(x.operands[0])")
    write("p.py", define_pass("p", bypass))
    g = Graph()
    text = g.text(g.exp(g.neg(g.argument([2], "f32"))))
    report = json.loads(pipe("mixr explain - --target gfx942 --load p.py -p p --json", text))
    assert [op["op"] for op in report["functions"][0]["kernels"][0]["ops"]] == ["migraphx.exp"]


def test_an_edited_plugin_never_gets_stale_code():
    def compute():
        mixr.load_plugin("p.py")
        return mixr.compile("sub.mlir", "cpu", passes="p")(X, Y)[0].tolist(), count_entries()

    write("p.py", define_pass("p", f"if helper.SWAPS: {SWAP}") + "import helper")
    write("helper.py", "SWAPS = 0")
    assert compute() == compute() == ([4, 5], 1)
    write("helper.py", "SWAPS = 1")
    assert compute() == ([-4, -5], 2)
    write("helper.py", "SWAPS = 2")  # The IR is the same, but the source is not.
    assert compute() == ([-4, -5], 3)


@dataclass(frozen=True)
class Swap(ModulePass):
    name = "swap"

    def apply(self, ctx, op):
        exec(SWAP, {"op": op})


def test_python_takes_pass_objects_for_a_model_with_open_shapes():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] x, float[N] y) => (float[N] z) { z = Sub(x, y) }""")
    program = mixr.compile(model, "cpu", passes=[Swap(), "cse"])
    assert program(X, Y)[0].tolist() == [-4, -5]
    assert not mixr.verify(program, [X, Y])
    assert not mixr.verify(model, [X, Y], target="cpu", passes=Swap())
    assert mixr.verify(model, [X, Y], target="cpu", passes=[Swap(), Swap()])
    with pytest.raises(mixr.Error, match="as a ModulePass instance"):
        mixr.compile(model, "cpu", passes=[Swap])


def test_a_saved_program_keeps_the_work_of_a_pass_and_needs_no_plugin():
    write("p.py", define_pass("swap", SWAP))
    pipe("mixr compile sub.mlir --target cpu --load p.py -p swap -o s.mixr")
    assert mixr.load("s.mixr")(X, Y)[0].tolist() == [-4, -5]
    assert run("mixr verify s.mixr").status == 1
    assert "passes" in refusal("mixr run s.mixr -p cse")


@pytest.mark.slow
def test_plugins_reach_the_jobs_of_many_files():
    write("helper.py", define_pass("swap", SWAP))
    write("p.py", "from helper import Mine")
    Path("other.mlir").write_text(Path("sub.mlir").read_text().replace(".sub", ".add"))
    outcome = run(
        "mixr verify sub.mlir other.mlir --target cpu --load p.py -p swap --json --jobs 1"
    )
    assert [each["verdict"] for each in json.loads(outcome.out)["files"]] == ["FAIL", "PASS"]


@pytest.mark.slow
def test_a_plugin_travels_to_a_machine_that_lacks_its_files():
    write("lib/inner/helper.py", define_pass("swap", SWAP))
    write("lib/p.py", "from inner.helper import Mine")
    given = options.parse(shlex.split("verify sub.mlir --load lib/p.py -p swap"))
    bundle = bundles.pack_job(batch._make_job(given, batch.BatchEntry(Source("sub.mlir"), "cpu")))
    shutil.rmtree("lib")
    with closing(ProcessPool(batch.WORKER)) as processes:
        reply = bundles.run_bundle(bundle, processes, {})
    assert [each["verdict"] for each in reply["functions"]] == ["FAIL"]


def test_an_installed_package_adds_passes_and_dialects(install):
    source = define_pass("swap", SWAP) + DIALECT
    definitions = "{'swap': lambda: Mine}", "{'toy': lambda: Toy}"
    install("toys", source, *definitions)
    assert "toy.mark" in pipe("mixr-opt", '"toy.mark"() : () -> ()')
    assert mixr.compile("sub.mlir", "cpu", passes="swap")(X, Y)[0].tolist() == [-4, -5]
    fingerprints = plugins.fingerprint_packages()
    plugins.refuse_other_versions(fingerprints)

    install("toys", source, *definitions, version="1.1")
    mixr.compile("sub.mlir", "cpu", passes="swap")
    assert count_entries() == 2
    with pytest.raises(mixr.Error, match=r"toys is 1\.0 .* but 1\.1 .* on the worker"):
        plugins.refuse_other_versions(fingerprints)


def test_a_broken_package_spoils_no_other_and_a_clash_is_refused(install):
    install("sound", define_pass("swap", SWAP), "{'swap': lambda: Mine}")
    install("unsound", "1 / 0\n")
    outcome = run("mixr-opt sub.mlir --swap")
    assert outcome.status == 0 and "unsound.py:6: error: ZeroDivisionError" in outcome.err

    install("unsound", define_pass("swap", "pass"), "{'swap': lambda: Mine}")
    assert "sound and unsound both define the pass 'swap'" in refusal("mixr-opt sub.mlir --swap")
