"""These passes work on whole functions: one keeps a reference copy, and one inlines calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import dims, functions, host, mhal
from mixr.dialects.functions import ORIGINAL, REFERENCE, name_of
from mixr.dialects.nests import is_nest
from mixr.dialects.references import unseal
from mixr.dialects.syntax import location_of
from mixr.support import limits
from mixr.support.errors import Error


def mark_as_reference(function: FuncOp) -> None:
    for mark in (*functions.KERNEL_MARKS, *functions.ARCH_MARKS):
        function.attributes.pop(mark, None)
    function.attributes[REFERENCE] = UnitAttr()


@dataclass(frozen=True)
class KeepReference(ModulePass):
    """Keep an unlowered copy beside each function, sealed, for the harness to check against."""

    name = "keep-reference"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with unseal(op):
            for function in functions.functions(op):
                if (original := functions.find_reference(function)) is not function:
                    mark_as_reference(original)
            names = functions.SymbolNamer(op)
            for function in functions.graphs(op):
                if functions.find_reference(function) is function:
                    add_reference(function, function.clone(), names)


def add_reference(function: FuncOp, reference: FuncOp, names: functions.SymbolNamer) -> None:
    """Put a detached function after this one, as its reference. The caller seals it."""
    reference.sym_name = StringAttr(names.make_unique(name_of(function) + functions.COPY))
    mark_as_reference(reference)
    Rewriter.insert_op(reference, InsertPoint.after(function))
    function.attributes[ORIGINAL] = SymbolRefAttr(reference.sym_name)


@dataclass(frozen=True)
class InlineCalls(ModulePass):
    """Put the bodies of called functions in place, so that kernels can span them."""

    name = "inline-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            arch = functions.arch_of(function)
            _inline_into(function, function)
            if arch and not functions.arch_of(function):  # It was a callee's.
                function.attributes["arch"] = StringAttr(arch)


def _inline_into(function: FuncOp, original: FuncOp) -> None:
    """Inline the calls. `original` is the function or its source, whose module has the callees."""
    if not (calls := list(filter(functions.is_call, function.body.ops))):
        return
    callees: dict[Operation, FuncOp] = {}
    known = functions.Callees(functions.top_module(original), original)
    sizes: dict[FuncOp, int] = {}

    def count_ops(of: FuncOp, callers: tuple[FuncOp, ...]) -> int:
        """Count its ops once inlined. This refuses a call tree before any of it is built."""
        if of not in sizes:
            count = 0
            for op in of.body.ops:
                if functions.is_call(op):
                    callee = known.resolve(op)
                    functions.expect_fit(op, callee)
                    if callee in callers:
                        raise Error(f"@{name_of(callee)} calls itself", location_of(op))
                    limits.NESTING.check(len(callers), "this chain of calls", location_of(op))
                    callees[op] = callee
                    count += count_ops(callee, (*callers, callee))
                count += not isinstance(op, ReturnOp)
            sizes[of] = count
        return sizes[of]

    def expand(call: Operation, operands: Sequence[SSAValue], before: Operation) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = dict(zip(callees[call].args, operands))
        *body, last = callees[call].body.ops
        for op in body:
            if functions.is_call(op):
                given = [values[value] for value in op.operands]
                values |= zip(functions.outputs_of(op), expand(op, given, before))
            elif not isinstance(op, mhal.AwaitOp):
                Rewriter.insert_op(op.clone(values), InsertPoint.before(before))
        return [values[value] for value in last.operands]

    whose = f"@{name_of(function)}, with its calls inlined,"
    limits.GRAPH_OPS.check(count_ops(function, (function,)), whose, location_of(function))
    for callee in dict.fromkeys(callees.values()):
        dims.inherit_conditions(function, callee)
    for call in calls:
        for old, new in zip(functions.outputs_of(call), expand(call, call.operands, call)):
            old.replace_all_uses_with(new)
        for use in list(call.token.uses) if isinstance(call, mhal.LaunchOp) else ():
            Rewriter.erase_op(use.operation)
        Rewriter.erase_op(call)


def isolate_function(function: FuncOp) -> tuple[ModuleOp, FuncOp]:
    """Copy a function into a new module, with its calls inlined and the kernels it launches."""
    source, copy = functions.top_module(function), function.clone()
    for mark in ORIGINAL, REFERENCE:
        copy.attributes.pop(mark, None)
    if is_nest(function):
        return ModuleOp([*(op.clone() for op in functions.find_used_symbols(function)), copy]), copy
    _inline_into(copy, function)
    launched = {op.kernel for op in copy.body.ops if isinstance(op, host.LaunchOp)}
    nests = (op for op in source.walk() if isinstance(op, FuncOp)) if launched else ()
    kernels = [op.clone() for op in nests if name_of(op) in launched]
    return ModuleOp([*kernels, copy]), copy
