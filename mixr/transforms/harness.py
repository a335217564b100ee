"""Build rocMLIR's test harness around a function: its wrapper and clone, and `@main`."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr import targets
from mixr.dialects import dims, functions, host, mhal, nests
from mixr.dialects import migraphx as mx
from mixr.dialects.functions import ORIGINAL, name_of
from mixr.dialects.references import unseal
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error
from mixr.transforms.graph.calls import mark_as_reference

CLONES = "__xmodule_"
GIVEN_VALUES = "mixr.values"
"""This attribute of a function lists, for each argument that is not random, its number and values."""


def read_given_values(function: FuncOp) -> dict[int, list[int]]:
    """Return the values of those arguments, by number. One list alone need not be nested."""
    listed = get_attr(function, GIVEN_VALUES) or ()
    rows = [listed] if listed and isinstance(listed[0], int) else listed
    return {number: values for number, *values in rows}


def set_arch(function: FuncOp, arch: str) -> None:
    """Name a function's target, in whichever of rocMLIR's attributes it has."""
    scheduled_for = get_attr(function, functions.TARGET)
    if (
        scheduled_for
        and arch not in ("auto", "cuda")
        and targets.get_target(arch, location_of(function)).name != scheduled_for
    ):
        raise Error(
            f"@{name_of(function)} is already scheduled for {scheduled_for}, not {arch}",
            location_of(function),
        )
    marks = [mark for mark in functions.ARCH_MARKS if mark in function.attributes]
    function.attributes |= dict.fromkeys(marks or ["arch"], StringAttr(arch))


def add_wrapper(module: ModuleOp, function: FuncOp, arch: str) -> None:
    """Leave the reference under the function's name, and move the kernel to a nested module."""
    name = name_of(function)
    if nests.is_nest(function):
        message = f"@{name} is plain loops, which get no clone harness; -ph or -pv alone runs it"
        raise Error(message, location_of(function))
    if f"{name}_wrapper" in functions.SymbolNamer(module).taken:
        set_arch(functions.find_compiled_function(function), arch)
        return
    with unseal(module):
        _wrap(module, functions.find(module, name), arch)


def _wrap(module: ModuleOp, function: FuncOp, arch: str) -> None:
    name = name_of(function)
    reference = functions.find_reference(function)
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
class FillOptions:
    """These are rocMLIR's `-rand` flags. `seed` is a number, `fixed` or `none`.

    Buffers are counted through the arguments, then the results. With `only`, just that one is drawn.
    """

    seed: str
    floats: bool = False
    integer_arguments: Sequence[int] = ()
    float_range: tuple[int, int] = (1, 1)
    integer_range: tuple[int, int] = (1, 1)
    only: int | None = None

    def build_op(self, buffer: int, type: mx.Shaped, nibbles: bool = False) -> host.FillOp:
        if self.seed == "fixed":
            return host.FillOp(type, "fixed", nibbles=nibbles)
        floats = self.floats and buffer not in self.integer_arguments
        low, high = self.float_range if floats else self.integer_range
        if self.seed == "none" or self.only not in (None, buffer):
            low = high = 1
        return host.FillOp(type, "float" if floats else "int", low=low, high=high, nibbles=nibbles)


@dataclass(frozen=True)
class CheckOptions:
    """These are rocMLIR's thresholds. None is the default for the result's type."""

    rms: float | None
    absolute: float | None
    relative: float | None
    report: str
    allclose: bool

    def build_op(self, actual: SSAValue, expected: SSAValue) -> host.VerifyOp:
        dtype = mx.shaped(actual).dtype
        half = dtype.is_float and dtype.bits == 16
        if self.allclose:
            tolerance = 8 * dtype.epsilon if dtype.is_float else 0.0
            defaults = 0.0, tolerance, tolerance
        else:
            defaults = 1e-3 if half else 3e-5, 100.0, 1e-6
        given = zip((self.rms, self.absolute, self.relative), defaults)
        rms, absolute, relative = (default if value is None else value for value, default in given)
        # As in rocMLIR: near zero, 16 bits keep no relative accuracy.
        if half and not self.allclose:
            relative = 100.0
        return host.VerifyOp(
            actual,
            expected,
            rms=rms,
            absolute=absolute,
            relative=relative,
            report=self.report,
            allclose=self.allclose,
        )


@dataclass(frozen=True)
class PrintOptions:
    """These say which buffers `@main` prints."""

    inputs: bool
    results: bool
    reference: bool


def require_static(function: FuncOp, user: str) -> None:
    """Refuse a function with open axes, and say how to fix them."""
    if symbols := dims.find_symbols(function):
        flags = " ".join(f"--dim {name}=N" for name in symbols)
        raise Error(
            f"{user} needs static shapes, and @{name_of(function)} has open axes; specialize it "
            f"first with mixr-opt {flags}, or check it at many sizes with mixr verify",
            location_of(function),
        )


def add_main(
    module: ModuleOp,
    tested: Sequence[FuncOp],
    fill: FillOptions,
    check: CheckOptions | None,
    printing: PrintOptions,
) -> None:
    """Add a function that fills buffers, runs each tested function, checks it and prints."""
    if any(functions.is_harness(function) for function in functions.outer_functions(module)):
        raise Error("this module has a harness already", location_of(module))
    for function in tested:
        require_static(function, "a harness")
    main = FuncOp(functions.SymbolNamer(module).make_unique("main"), ((), ()))
    block = main.body.block

    if fill.seed not in ("fixed", "none"):
        block.add_op(host.SeedOp(int(fill.seed)))
    printed: list[SSAValue] = []
    for function in tested:
        reference = functions.find_reference(functions.find_compiled_function(function))
        results = functions.result_types(function)
        block.add_ops(fills := _build_fills(function, reference, fill))
        buffers = [op.result for op in fills]
        block.add_op(run := host.RunOp(name_of(function), buffers, results))
        if printing.inputs:
            printed += buffers[: len(function.args)]
        if printing.results:
            printed += run.outputs
        if check or printing.reference:
            block.add_op(expected := host.ReferenceOp(name_of(reference), buffers, results))
            if printing.reference:
                printed += expected.outputs
            if check:
                block.add_ops(map(check.build_op, run.outputs, expected.outputs))
    block.add_ops([*map(host.PrintOp, printed), ReturnOp()])
    module.body.block.add_op(main)


def _build_fills(function: FuncOp, reference: FuncOp, fill: FillOptions) -> list[host.FillOp]:
    """Return the ops that fill each argument, and then each result."""
    listed, ops = read_given_values(reference), []
    for i, type in enumerate(functions.argument_types(function)):
        nibbles = _is_packed(reference.args[i])
        if i in listed:
            ops.append(host.FillOp(type, "list", values=listed[i], nibbles=nibbles))
        else:
            ops.append(fill.build_op(i, type, nibbles))
    results = enumerate(functions.result_types(function), len(ops))
    return ops + [fill.build_op(i, type) for i, type in results]


def _is_packed(value: SSAValue) -> bool:
    """Return whether a value holds two elements a byte, which `migraphx.unpack` separates."""
    users = [use.operation for use in value.uses]
    return any(
        isinstance(op, mx.UnpackOp) or (isinstance(op, mx.ViewOp) and _is_packed(op.result))
        for op in users
    )
