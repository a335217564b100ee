"""Make a program under test of a function, with its open axes left open.

As in `mixr.compile`, a symbol gets a number if the graph needs that, and all of them do at sizes that
the symbolic kernels cannot take. The subject then has a note that says so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import NeedsStatic, Unfit, Values
from mixr.compiler.api import check_shapes
from mixr.compiler.lowering import apply_user_passes
from mixr.compiler.stages import compile_stages
from mixr.dialects import dims, functions, signature
from mixr.dialects.control import has_control_flow
from mixr.dialects.references import unseal
from mixr.dialects.syntax import location_of
from mixr.runtime.arrays import Array
from mixr.runtime.staged.program import StagedProgram
from mixr.runtime.symbolic import template_of
from mixr.support.errors import Error
from mixr.transforms.graph.precision import Precision
from mixr.transforms.graph.specialize import specialize_function
from mixr.verification.compiled_subjects import bind_near, read_space
from mixr.verification.open_subject import OpenSubject
from mixr.verification.size_requests import (
    Axes,
    Shapes,
    SizeRequest,
    format_sizes,
    narrow_space,
)
from mixr.verification.staged_subject import StagedSubject, Subject
from mixr.verification.under_test import AnyModel, ProgramUnderTest


@dataclass(frozen=True)
class CompileSettings:
    target: targets.Target
    simulate: bool = False
    precision: Precision | None = None
    passes: Sequence[ModulePass] = ()
    pin: str | None = None

    def compile(
        self, function: FuncOp, weights: Sequence[Array] = (), model: "AnyModel | None" = None
    ) -> ProgramUnderTest:
        function = apply_user_passes(function, self.passes, self.target, self.pin)
        return ProgramUnderTest.compile(
            function, self.target, self.simulate, weights, model, self.precision, self.pin
        )

    def compile_stages(self, function: FuncOp, weights: Sequence[Array] = ()) -> StagedProgram:
        if self.pin:
            function.attributes[functions.PERF_CONFIG] = StringAttr(self.pin)
        return compile_stages(
            function, self.target, self.simulate, weights, self.precision, self.passes
        )


def read_input_shapes(function: FuncOp) -> dict[str, tuple[int, ...]]:
    graph = functions.find_reference(functions.find_compiled_function(function))
    shapes = (type.shape for type in functions.argument_types(graph))
    return dict(zip(signature.input_names(graph), shapes))


def explain_fallback(cause: Error, fixed: Values) -> str:
    place = f"{cause.location}: " if cause.location else ""
    return f"these kernels are compiled for only {format_sizes(fixed)} ({place}{cause.message})"


def compile_graph(
    function: FuncOp, settings: CompileSettings, request: SizeRequest, fixed_shapes: Shapes
) -> Subject:
    """Compile a function for a request. The symbols in `fixed_shapes` get numbers first."""
    try:
        axes = dims.find_symbols(functions.find_compiled_function(function))
        ranges = request.read_ranges({name: name for name in axes})
        if has_control_flow(graph := functions.find_compiled_function(function)):
            graph = _copy_with_sizes(
                graph, ranges, fixed := {**check_shapes(graph, fixed_shapes), **request.fixed}
            )
            axes = {name: sizes.substitute(size, fixed) for name, size in axes.items()}
            subject = StagedSubject.of(settings.compile_stages(graph), request, axes)
            return replace(subject, precision=settings.precision)
        if not axes:
            check_shapes(function, fixed_shapes)
            return settings.compile(function)
        if functions.is_graph(functions.find_compiled_function(function)):
            function = _copy_with_sizes(function, ranges, {})
        fixed = {**check_shapes(function, fixed_shapes), **request.fixed}
        return _compile_with_fallback(function, settings, request, axes, fixed)
    except Error as error:
        raise error.at(location_of(function)) from None


def _compile_with_fallback(
    function: FuncOp, settings: CompileSettings, request: SizeRequest, axes: Axes, fixed: Values
) -> ProgramUnderTest:
    notes: tuple[str, ...] = ()
    while True:
        if fixed:
            function = _copy_with_sizes(function, {}, fixed)
            axes = {name: sizes.substitute(size, fixed) for name, size in axes.items()}
        space = narrow_space(read_space(function), axes, read_input_shapes(function), request)
        if not space.ranges:
            return replace(settings.compile(function), notes=notes)
        usual = space.require_nearest(space.typical)
        try:
            template = replace(settings.compile(function), notes=notes)
            return bind_near(
                OpenSubject(template, template_of(template.program), axes, space, request), usual
            )
        except (NeedsStatic, Unfit) as cause:
            named = usual.keys() & cause.symbols if isinstance(cause, NeedsStatic) else usual
            if not named or not functions.is_graph(functions.find_compiled_function(function)):
                raise
            fixed = {name: n for name, n in usual.items() if name in named}
            notes += (explain_fallback(cause, fixed),)


def _copy_with_sizes(function: FuncOp, ranges: Mapping[str, SizeRange], fixed: Values) -> FuncOp:
    name = functions.name_of(function)
    apply_sizes(module := functions.top_module(function).clone(), ranges, fixed)
    return functions.find(module, name)


def apply_sizes(module: ModuleOp, ranges: Mapping[str, SizeRange], fixed: Values) -> None:
    """Give ranges to some symbols and numbers to others, in each function that has them."""
    with unseal(module):
        for function in functions.functions(module):
            stated = dims.read_ranges(function)
            if own := {name: each for name, each in ranges.items() if name in stated}:
                if functions.is_lowered(function):
                    message = "this function is lowered already, so its ranges are fixed"
                    raise Error(message, location_of(function))
                dims.write_ranges(function, dims.read_stated_ranges(function) | stated | own)
            specialize_function(function, fixed)
