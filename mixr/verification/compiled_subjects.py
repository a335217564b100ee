"""Make a program under test of a program that is compiled already, with its open axes left open."""

import re
from collections.abc import Mapping
from dataclasses import replace

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.sizes import Values
from mixr.dialects import dims, functions
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, latest_specialization, specialize
from mixr.runtime.symbolic import OpenProgram, find_binding, ranges_of, template_of
from mixr.verification.open_subject import OpenSubject
from mixr.verification.size_requests import (
    Axes,
    Shapes,
    SizeRequest,
    aim_at,
    narrow_space,
)
from mixr.verification.size_space import SizeSpace
from mixr.verification.under_test import ProgramUnderTest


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


def open_program(
    program: Program,
    request: SizeRequest,
    inputs: Mapping[str, Array] = {},
    fixed: Mapping[str, int] = {},
    usual: Mapping[str, int] = {},
) -> ProgramUnderTest:
    """Return the subject of a compiled program. Given all its inputs, it is what a call would run.

    It is used only where some symbols are `fixed`, and first where others have their `usual` values.
    """
    ranges = ranges_of(program)
    if isinstance(program, OpenProgram) and len(inputs) == len(program.input_names):
        program = specialize(program, [inputs[name] for name in program.input_names])
    elif not ranges:
        program = latest_specialization(program)
    executable, values = find_binding(program) or (template_of(program), {})
    plan, notes = executable.plan, ()
    if lone := [name for name in ranges if name not in plan.ranges]:
        notes = (f"these kernels are compiled for only one value of {', '.join(lone)}",)
    if not plan.ranges:
        request.read_ranges({name: name for name in ranges})
        return replace(ProgramUnderTest.from_program(latest_specialization(program)), notes=notes)
    graph, shapes = executable.graph, {tensor.name: tensor.shape for tensor in plan.arguments}
    axes = name_axes(shapes)
    stated = request.read_ranges({name: name for name in axes})
    space = read_space(graph).require(plan.requires)
    for name, symbol in dims.find_symbols(graph).items():
        if (n := values.get(name, fixed.get(name))) is not None:
            space = space.restrict(symbol, n, n)
    space = narrow_space(space, axes, shapes, request)
    template = ProgramUnderTest(
        program, graph, functions.find_reference(graph), is_precompiled=True, notes=notes
    )
    typical = {name: usual.get(name, n) for name, n in space.typical.items()}
    wanted = aim_at(axes, {name: each.typical for name, each in stated.items()}, typical)
    return bind_near(OpenSubject(template, executable, axes, space, request), wanted)


def name_axes(shapes: Shapes) -> Axes:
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
