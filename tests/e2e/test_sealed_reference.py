"""No pass can rewrite a reference, so a wrong pass is always seen."""

import numpy as np
import pytest
from commands import pipe, run
from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

import mixr
from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.frontend.mlir.context import make_context
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import KeepReference

T = "!migraphx.shaped<8x8xf32, 8x1>"
INPUTS = list(np.random.default_rng(0).uniform(2, 9, (2, 8, 8)).astype(np.float32))


def function(name, body):
    text = f"func.func @{name}(%a: T, %b: T) -> T {{\n{body}\nreturn %y : T\n}}\n"
    return text.replace("T", T)


ROOT = "%r = migraphx.sqrt %b : T -> T\n%y = migraphx.div %a, %r : T, T -> T"
FORWARDS = "%y = call @g(%a, %b) : (T, T) -> T"
CALLS = "%x = call @g(%a, %b) : (T, T) -> T\n%y = migraphx.dot %x, %a : T, T -> T"
PLAIN, CALLING = function("f", ROOT), function("f", CALLS) + function("g", ROOT)


def kept(text):
    pipelines.run([KeepReference()], module := mlir.parse(text))
    return module


MODULES = {
    "just kept": lambda: kept(PLAIN),
    "parsed again": lambda: mlir.parse(mlir.text_of(kept(PLAIN))),
    "generic": lambda: mlir.parse(mlir.text_of(kept(PLAIN), generic=True)),
    "cloned": lambda: kept(PLAIN).clone(),
    "kept twice": lambda: kept(mlir.text_of(kept(PLAIN))),
    "in a callee": lambda: kept(CALLING),
    "behind a wrapper": lambda: kept(function("f", FORWARDS) + function("g", ROOT)),
    "twin": lambda: mlir.parse(PLAIN + function("f_cpu_host", ROOT)),
    "callee of a twin": lambda: mlir.parse(
        PLAIN + function("f_cpu_host", FORWARDS) + function("g", ROOT)
    ),
    "clone harness": lambda: mlir.parse(pipe("mixr-gen -clone-harness -arch cpu -", PLAIN)),
    "whole harness": lambda: mlir.parse(pipe("mixr-gen -clone-harness -arch cpu -pv -", PLAIN)),
}


class DropRoot(RewritePattern):
    """a / sqrt(b) -> a / b, which is wrong."""

    def match_and_rewrite(self, op, rewriter):
        if op.name == "migraphx.sqrt":
            rewriter.replace(op, [], [op.operands[0]])


def walk_pattern(module):
    PatternRewriteWalker(DropRoot()).rewrite_module(module)


def edit_by_hand(root):
    for op in list(root.walk()):
        if op.name == "migraphx.div":
            op.operands = op.operands[::-1]


def passes(source, **options):
    target = {} if isinstance(source, mixr.Program) else {"target": "cpu"}
    return mixr.verify(source, INPUTS, **target, **options).passed


@pytest.mark.quick(3)
@pytest.mark.parametrize("rewrite", [walk_pattern, edit_by_hand])
@pytest.mark.parametrize("name", MODULES)
def test_a_wrong_rewrite_of_the_whole_module_fails(name, rewrite):
    module = MODULES[name]()
    assert passes(mlir.text_of(module))
    rewrite(module)
    mlir.check(module)
    assert not passes(mlir.text_of(module))


@pytest.mark.parametrize("name", MODULES)
def test_a_seal_does_not_show_in_text(name):
    module = MODULES[name]()
    text = mlir.text_of(module)
    assert "sealed" not in text + mlir.text_of(module, generic=True)
    assert text == mlir.text_of(mlir.parse(text)) == mlir.text_of(mlir.parse(str(module)))
    assert mlir.parse(text).is_structurally_equivalent(mlir.parse(text))


def test_a_wrong_rewrite_fails_in_the_harness_and_at_a_lower_precision():
    walk_pattern(module := kept(CALLING))
    assert not passes(text := mlir.text_of(module), precision="fp16")
    assert passes(CALLING, precision="fp16")
    harness = "mixr-gen -pv -rand 1 -rand_type float -rand_min 2 -rand_max 9 -arch cpu -"
    assert run("mixr-runner", pipe(f"{harness} | mixr-driver -c", text)).status == 1


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_program_keeps_the_reference_of_a_rewritten_graph(precision, tmp_path):
    walk_pattern(module := kept(CALLING))
    program = mixr.compile(mlir.text_of(module), "cpu", precision=precision)
    program.save(tmp_path / "f.mixr")
    assert not passes(program) and not passes(mixr.load(tmp_path / "f.mixr"))

    right = mixr.compile(mlir.text_of(kept(CALLING)), "cpu", precision=precision)
    edit_by_hand(right._executable.graph)
    assert passes(right) and "reference" not in right._executable.graph_text


@pytest.mark.parametrize(
    "upstream", [CommonSubexpressionElimination, DeadCodeElimination, CanonicalizePass]
)
def test_upstream_passes_leave_the_reference_alone(upstream):
    module = kept(function("f", "%dead = migraphx.sqrt %b : T -> T\n" + ROOT))
    before = str(functions.find(module, "f_reference"))
    upstream().apply(make_context(), module)
    module.verify()
    assert str(functions.find(module, "f")).count("sqrt") == 1
    assert str(functions.find(module, "f_reference")) == before and before.count("sqrt") == 2


def test_a_reference_that_is_looked_up_is_a_copy_with_the_places_of_its_ops():
    module = mlir.parse(text := mlir.text_of(kept(PLAIN)), "kept.mlir")
    reference = functions.find_reference(functions.select(module))
    edit_by_hand(reference)
    assert mlir.text_of(module) == text
    assert functions.top_module(reference) is module
    assert functions.find_compiled_function(reference) is functions.select(module)
    line = reference.body.block.first_op.location.line.data
    assert "@f_reference(" in text.split("\n")[line - 2]


def test_a_pass_that_loses_the_attributes_of_a_function_does_not_lose_its_reference():
    walk_pattern(module := kept(PLAIN))
    functions.select(module).attributes.clear()
    assert not passes(mlir.text_of(module))


def test_a_body_that_is_outlined_is_still_judged_by_the_reference_of_its_function():
    walk_pattern(module := kept(PLAIN))
    outer = functions.select(module)
    inner = FuncOp("outlined", outer.function_type, outer.body.clone())
    for op in reversed(list(outer.body.ops)):
        Rewriter.erase_op(op)
    call = CallOp(SymbolRefAttr("outlined"), outer.args, outer.function_type.outputs.data)
    outer.body.block.add_ops([call, ReturnOp(call)])
    Rewriter.insert_op(inner, InsertPoint.before(outer))
    assert not passes(text := mlir.text_of(module))
    assert not passes(pipe("mixr-driver -c -arch cpu", text), function="f")


def test_a_pass_cannot_change_the_call_in_a_wrapper():
    module = kept(function("f", FORWARDS) + function("g", ROOT))
    assert [op for op in module.walk() if isinstance(op, CallOp)] == []
