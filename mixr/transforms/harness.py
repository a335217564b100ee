"""rocMLIR's test harness around a function: its wrapper and clone, and `@main`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr import targets
from mixr.dialects import functions, host, mhal
from mixr.dialects import migraphx as mx
from mixr.dialects.functions import ORIGINAL, name_of
from mixr.dialects.references import unsealed
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import DType
from mixr.support.errors import Error
from mixr.transforms.graph.calls import mark_as_reference

CLONES = "__xmodule_"
GIVEN_VALUES = "mixr.values"
"""On a function: [argument number, its values...], for an argument that must not be random."""


def set_arch(function: FuncOp, arch: str) -> None:
    done = get_attr(function, functions.TARGET)
    if (
        done
        and arch not in ("auto", "cuda")
        and targets.named(arch, location_of(function)).name != done
    ):
        raise Error(
            f"@{name_of(function)} is already scheduled for {done}, not {arch}",
            location_of(function),
        )
    marks = [mark for mark in functions.ARCH_MARKS if mark in function.attributes]
    function.attributes |= dict.fromkeys(marks or ["arch"], StringAttr(arch))


def add_wrapper(module: ModuleOp, function: FuncOp, arch: str) -> None:
    """Leave the reference under the function's name, and move the kernel to a nested module."""
    name = name_of(function)
    if f"{name}_wrapper" in functions.Names(module).taken:
        set_arch(functions.compiled_form(function), arch)
        return
    with unsealed(module):
        _wrap(module, functions.find(module, name), arch)


def _wrap(module: ModuleOp, function: FuncOp, arch: str) -> None:
    name = name_of(function)
    reference = functions.reference_form(function)
    reference = function.clone() if reference is function else reference
    if reference.parent:
        reference.detach()
    reference.sym_name = function.sym_name
    mark_as_reference(reference)

    wrapper = FuncOp(f"{name}_wrapper", function.function_type)
    launch = mhal.LaunchOp.create(
        operands=wrapper.args,
        result_types=[mhal.Token(), *function.function_type.outputs.data],
        properties={"callee": SymbolRefAttr(name)},
    )
    wrapper.body.block.add_ops(
        [launch, mhal.AwaitOp.create(operands=[launch.token]), ReturnOp(*launch.outputs)]
    )
    Rewriter.insert_op([reference, wrapper], InsertPoint.before(function))

    function.detach()
    function.attributes[ORIGINAL] = SymbolRefAttr(name)
    if not any(mark in function.attributes for mark in functions.KERNEL_MARKS):
        function.attributes["kernel"] = UnitAttr()
    set_arch(function, arch)
    clones = next((op for op in module.ops if get_attr(op, "sym_name") == CLONES), None)
    if clones is None:
        marks = {"mhal.arch": StringAttr(arch), "mhal.module": UnitAttr()}
        module.body.block.add_op(clones := ModuleOp([], marks, StringAttr(CLONES)))
    clones.regions[0].block.add_op(function)


@dataclass(frozen=True)
class Fill:
    """rocMLIR's `-rand` flags. `seed` is a number, `fixed` or `none`.

    Buffers are counted through the arguments, then the results. With `only`, just that one is drawn.
    """

    seed: str
    floats: bool = False
    integer_arguments: Sequence[int] = ()
    float_range: tuple[int, int] = (1, 1)
    integer_range: tuple[int, int] = (1, 1)
    only: int | None = None

    def settings(self, buffer: int) -> dict[str, Any]:
        if self.seed == "fixed":
            return {"pattern": "fixed"}
        floats = self.floats and buffer not in self.integer_arguments
        drawn = self.seed != "none" and self.only in (None, buffer)
        low, high = (1, 1) if not drawn else self.float_range if floats else self.integer_range
        return {"pattern": "float" if floats else "int", "low": low, "high": high}


@dataclass(frozen=True)
class Check:
    """rocMLIR's thresholds. None is the default for the result's type."""

    rms: float | None
    absolute: float | None
    relative: float | None
    report: str
    allclose: bool

    def settings(self, dtype: DType) -> dict[str, Any]:
        half = dtype.is_float and dtype.bits == 16
        if self.allclose:
            defaults = (0.0, *[8 * dtype.epsilon if dtype.is_float else 0.0] * 2)
        else:
            defaults = 1e-3 if half else 3e-5, 100.0, 1e-6
        given = zip((self.rms, self.absolute, self.relative), defaults)
        rms, absolute, relative = (default if value is None else value for value, default in given)
        # As in rocMLIR: near zero, 16 bits keep no relative accuracy.
        if half and not self.allclose:
            relative = 100.0
        bounds = {"rms": rms, "absolute": absolute, "relative": relative}
        return bounds | {"report": self.report, "allclose": self.allclose}


@dataclass(frozen=True)
class Printing:
    inputs: bool
    results: bool
    reference: bool


def add_main(
    module: ModuleOp, tested: Sequence[FuncOp], fill: Fill, check: Check | None, printing: Printing
) -> None:
    if any(functions.is_harness(function) for function in functions.outer_functions(module)):
        raise Error("this module has a harness already", location_of(module))
    main = FuncOp(functions.Names(module).like("main"), ((), ()))
    block = main.body.block

    def emit(op: Any) -> Any:
        block.add_op(op)
        return op

    if fill.seed not in ("fixed", "none"):
        emit(host.SeedOp.make(seed=int(fill.seed)))
    printed: list[SSAValue] = []
    for function in tested:
        meaning = functions.reference_form(functions.compiled_form(function))
        results, inputs = functions.result_types(function), []
        listed = get_attr(meaning, GIVEN_VALUES, (None,))
        for i, type in enumerate(functions.argument_types(function)):
            settings = (
                {"pattern": "list", "values": listed[1:]} if i == listed[0] else fill.settings(i)
            )
            inputs.append(
                emit(
                    host.FillOp.make([], [type], nibbles=_is_packed(meaning.args[i]), **settings)
                ).result
            )
        buffers = inputs + [
            emit(host.FillOp.make([], [type], **fill.settings(i))).result
            for i, type in enumerate(results, len(inputs))
        ]
        actual = emit(
            host.RunOp.make(buffers, results, function=SymbolRefAttr(function.sym_name))
        ).outputs
        printed += [*inputs] * printing.inputs + [*actual] * printing.results
        if check or printing.reference:
            expected = emit(
                host.ReferenceOp.make(buffers, results, function=SymbolRefAttr(meaning.sym_name))
            ).outputs
            printed += [*expected] * printing.reference
            for pair, type in zip(zip(actual, expected), results):
                if check:
                    emit(host.VerifyOp.make(pair, **check.settings(type.dtype)))
    block.add_ops([*(host.PrintOp.make([value]) for value in printed), ReturnOp()])
    module.body.block.add_op(main)


def _is_packed(value: SSAValue) -> bool:
    users = [use.operation for use in value.uses]
    return any(
        isinstance(op, mx.UnpackOp) or (isinstance(op, mx.ViewOp) and _is_packed(op.result))
        for op in users
    )
