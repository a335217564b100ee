"""Passes over whole functions: keep a reference copy, and inline calls."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import functions, host, mhal
from mixr.dialects.functions import ORIGINAL, REFERENCE, name_of
from mixr.dialects.syntax import place_of, setting
from mixr.errors import Error


def mark_as_reference(function: FuncOp) -> None:
    for mark in (*functions.KERNEL_MARKS, *functions.ARCH_MARKS):
        function.attributes.pop(mark, None)
    function.attributes[REFERENCE] = UnitAttr()


@dataclass(frozen=True)
class KeepReference(ModulePass):
    """Keep an unlowered copy beside each function, for the harness to check against."""

    name = "keep-reference"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.functions(op):
            if (original := functions.reference_form(function)) is not function:
                mark_as_reference(original)
        for function in functions.graphs(op):
            if functions.reference_form(function) is not function:
                continue
            copy = function.clone()
            copy.sym_name = StringAttr(functions.unused_name(op, f"{name_of(function)}_reference"))
            mark_as_reference(copy)
            Rewriter.insert_op(copy, InsertPoint.after(function))
            function.attributes[ORIGINAL] = SymbolRefAttr(copy.sym_name)


@dataclass(frozen=True)
class InlineCalls(ModulePass):
    """Put the bodies of called functions in place, so that kernels can span them."""

    name = "inline-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            arch = functions.arch_of(function)
            _inline_into(function, op, (function,))
            if arch and not functions.arch_of(function):  # It was a callee's.
                function.attributes["arch"] = StringAttr(arch)


def _inline_into(function: FuncOp, module: ModuleOp, callers: tuple[FuncOp, ...]) -> None:
    for call in list(function.body.ops):
        if not isinstance(call, CallOp | mhal.LaunchOp):
            continue
        callee = functions.reference_form(functions.find(module, setting(call, "callee"), call))
        if callee in callers:
            raise Error(f"@{name_of(callee)} calls itself", place_of(call))
        copy = callee.clone()
        _inline_into(copy, module, (*callers, callee))
        values: dict[SSAValue, SSAValue] = dict(zip(copy.args, call.operands))
        *body, last = copy.body.ops
        Rewriter.insert_op([op.clone(values) for op in body], InsertPoint.before(call))
        results: list[SSAValue | None] = [values[value] for value in last.operands]
        if isinstance(call, mhal.LaunchOp):
            for use in list(call.token.uses):
                Rewriter.erase_op(use.operation)
            results.insert(0, None)
        Rewriter.replace_op(call, [], results)


def isolated(function: FuncOp) -> tuple[ModuleOp, FuncOp]:
    """A new module with a copy of a function, its calls inlined, and of the kernels it launches."""
    source, copy = functions.top_module(function), function.clone()
    _inline_into(copy, source, (function,))
    for mark in ORIGINAL, REFERENCE:
        copy.attributes.pop(mark, None)
    launched = {op["kernel"] for op in copy.body.ops if isinstance(op, host.LaunchOp)}
    kernels = [
        op.clone() for op in source.walk() if isinstance(op, FuncOp) and name_of(op) in launched
    ]
    return ModuleOp([*kernels, copy]), copy
