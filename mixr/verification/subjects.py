"""Make a program under test of a function or of a compiled program, with its open axes left open.

As in `mixr.compile`, a symbol gets a number if the graph needs that, and all of them do at sizes that
the symbolic kernels cannot take. The subject then has a note that says so.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import NeedsStatic, Unfit, Values
from mixr.compiler.api import check_shapes
from mixr.compiler.lowering import apply_user_passes
from mixr.dialects import dims, functions, signature
from mixr.dialects.references import unseal
from mixr.dialects.syntax import location_of
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, latest_specialization, specialize
from mixr.runtime.symbolic import OpenProgram, find_binding, ranges_of, template_of
from mixr.support.errors import Error
from mixr.transforms.graph.specialize import specialize_function
from mixr.verification.open_subject import OpenSubject
from mixr.verification.size_requests import (
    Axes,
    Shapes,
    SizeRequest,
    aim_at,
    format_sizes,
    narrow_space,
)
from mixr.verification.size_space import SizeSpace
from mixr.verification.under_test import ProgramUnderTest

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model


@dataclass(frozen=True)
class CompileSettings:
    target: targets.Target
    simulate: bool = False
    precision: str | None = None
    passes: Sequence[ModulePass] = ()
    pin: str | None = None

    def compile(
        self, function: FuncOp, weights: Sequence[Array] = (), model: "Model | None" = None
    ) -> ProgramUnderTest:
        function = apply_user_passes(function, self.passes, self.target, self.pin)
        return ProgramUnderTest.compile(
            function, self.target, self.simulate, weights, model, self.precision, self.pin
        )


def read_input_shapes(function: FuncOp) -> dict[str, tuple[int, ...]]:
    graph = functions.find_reference(functions.find_compiled_function(function))
    shapes = (type.shape for type in functions.argument_types(graph))
    return dict(zip(signature.input_names(graph), shapes))


def read_space(function: FuncOp) -> SizeSpace:
    """Return the sizes at which a function holds. It has no ranges if the function is static."""
    compiled = functions.find_compiled_function(function)
    if functions.is_graph(compiled):
        dims.derive_requirements(compiled)
    least = (x - sizes.find_least(x) for x in dims.find_symbols(compiled).values())
    return SizeSpace(dims.read_ranges(compiled)).require(
        [*least, *dims.read_requirements(compiled)]
    )


def bind_near(origin: OpenSubject, wanted: Values) -> ProgramUnderTest:
    """Bind a subject near some sizes. Lowering may have added to its requirements."""
    origin = replace(origin, space=origin.space.require(origin.plan.requires))
    return origin.bind(origin.find_nearest(wanted) or origin.space.require_nearest(wanted))


def explain_fallback(cause: Error, fixed: Values) -> str:
    place = f"{cause.location}: " if cause.location else ""
    return f"these kernels are compiled for only {format_sizes(fixed)} ({place}{cause.message})"


def open_program(
    program: Program, request: SizeRequest, inputs: Mapping[str, Array] = {}
) -> ProgramUnderTest:
    """Return the subject of a compiled program. Given all its inputs, it is what a call would run."""
    ranges = ranges_of(program)
    if isinstance(program, OpenProgram) and len(inputs) == len(program.input_names):
        program = specialize(program, [inputs[name] for name in program.input_names])
    elif not ranges:
        program = latest_specialization(program)
    executable, values = find_binding(program) or (template_of(program), {})
    plan, notes = executable.plan, ()
    if fixed := [name for name in ranges if name not in plan.ranges]:
        notes = (f"these kernels are compiled for only one value of {', '.join(fixed)}",)
    if not plan.ranges:
        request.read_ranges({name: name for name in ranges})
        return replace(ProgramUnderTest.from_program(latest_specialization(program)), notes=notes)
    graph, shapes = executable.graph, {tensor.name: tensor.shape for tensor in plan.arguments}
    axes = _name_axes(shapes)
    stated = request.read_ranges({name: name for name in axes})
    space = read_space(graph).require(plan.requires)
    for name, n in values.items():
        space = space.restrict(dims.find_symbols(graph)[name], n, n)
    space = narrow_space(space, axes, shapes, request)
    template = ProgramUnderTest(
        program, graph, functions.find_reference(graph), is_precompiled=True, notes=notes
    )
    wanted = aim_at(axes, {name: each.typical for name, each in stated.items()}, space.typical)
    return bind_near(OpenSubject(template, executable, axes, space, request), wanted)


def _name_axes(shapes: Shapes) -> Axes:
    """Name each symbol. One such as `height_by_8`, which an importer refined, stands for its axis."""
    lengths, axes = dict.fromkeys(n for shape in shapes.values() for n in shape), dict[str, int]()
    for name, symbol in sizes.find_symbols(*lengths).items():
        own = (n for n in lengths if sizes.find_symbols(n).keys() == {name})
        if (refined := re.fullmatch(r"(\w+)_by_\d+", name)) and (
            length := next(own, None)
        ) is not None:
            axes[refined[1]] = length
        else:
            axes[name] = symbol
    return axes


def compile_graph(
    function: FuncOp, settings: CompileSettings, request: SizeRequest, fixed_shapes: Shapes
) -> ProgramUnderTest:
    """Compile a function for a request. The symbols in `fixed_shapes` get numbers first."""
    try:
        axes = dims.find_symbols(functions.find_compiled_function(function))
        ranges = request.read_ranges({name: name for name in axes})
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
                dims.write_ranges(function, stated | own)
            specialize_function(function, fixed)
