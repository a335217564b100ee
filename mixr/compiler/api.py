"""`mixr.compile` makes a program from a source."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.algebra import sizes
from mixr.backends import machine_code
from mixr.compiler.loading import with_sessions
from mixr.compiler.lowering import fix_symbols
from mixr.compiler.ranges import Dims, find_fixed, read_dims
from mixr.compiler.sources import GraphSource
from mixr.compiler.specialization import SpecializingProgram
from mixr.compiler.stages import compile_graph
from mixr.dialects import functions, products, signature
from mixr.dialects.dims import read_ranges, read_stated_ranges, write_ranges
from mixr.dialects.multiprocessors import apply_multiprocessors
from mixr.dialects.nests import is_nest
from mixr.dialects.syntax import get_attr, location_of
from mixr.frontend import formats, mlir
from mixr.runtime import gpu
from mixr.runtime.input_shapes import InputShapes, Shape, check_shape
from mixr.runtime.plan_reader import read_signature
from mixr.runtime.program import Program, allow_overrides, record_quantization_error
from mixr.runtime.resources import Resources
from mixr.support.errors import Error, note_once, report_resource_errors
from mixr.transforms.graph.precision import QUANTIZED, Precision, check_budget, check_request
from mixr.transforms.pipeline_parser import Passes, resolve_passes

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from mixr.frontend.onnx import Model

Source = str | os.PathLike[str]


@with_sessions
@report_resource_errors()
@plugins.report_errors()
def compile(
    source: "Source | ModelProto | ExportedProgram | bytes",
    target: str = "auto",
    function: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str | None = None,
    simulate: bool = False,
    *,
    keep: Iterable[str] = (),
    passes: Passes = (),
    dims: Dims | None = None,
    device: int | None = None,
    threads: int | None = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
) -> Program:
    """Compile an ONNX model, a program of `torch.export`, or one function of MLIR. See docs/python.md."""
    resources = Resources(device, threads)
    chip = resolve_target(target, ordinal=resources.ordinal)
    keep = check_request(precision, keep)
    check_budget(precision, calibration is not None, max_error)
    user_passes = resolve_passes(passes)
    if not isinstance(shapes := shapes or {}, Mapping):
        raise Error("shapes must be a dict of shapes by input name")
    machine_code.warm_up()
    if formats.is_torch_module(source):
        raise Error(
            "a module has no graph yet: give torch.export.export(module, inputs), "
            'or use torch.compile(module, backend="mixr")'
        )
    chosen: object = source
    if not formats.is_exported(source) and not formats.is_model(source):
        products.keep_in_module(module := read_source(cast(Source, source)), keep)
        chosen = apply_shapes(functions.select(module, function), shapes, dims)
        chip = choose_target(chosen, target, resources.ordinal)
    resources.check_target(chip)
    compile_with = defer_compile(chosen, keep, user_passes, shapes, dims, resources)
    if precision not in QUANTIZED:
        return compile_with(chip, precision, simulate)
    from mixr.compiler.quantizing import find_recipe, note_poor_result, read_calibration

    found = find_recipe(precision, chip, compile_with, read_calibration(calibration), max_error)
    program = found.program if not simulate else None
    program = program or compile_with(chip, found.recipe, simulate)
    record_quantization_error(program, found.recipe.error)
    if max_error is None:
        note_poor_result(program, found.recipe)
    return program


class DeferredCompile(Protocol):
    def __call__(
        self, target: targets.Target, precision: Precision | None, simulate: bool = False
    ) -> Program: ...


def defer_compile(
    source: Any,
    keep: Sequence[str],
    passes: Sequence[ModulePass],
    shapes: Mapping[str, Sequence[int]] = {},
    dims: Dims | None = None,
    resources: Resources | None = None,
) -> DeferredCompile:
    """Return what compiles a model, an exported program or a `FuncOp`, which is read only once."""
    given = resources or Resources()

    @cache
    def read() -> Any:
        if formats.is_exported(source):
            return formats.read_exported(source)
        from mixr.frontend.onnx import Model

        return Model(source)

    def compile_with(
        target: targets.Target, precision: Precision | None, simulate: bool = False
    ) -> Program:
        # Quantizing compiles many programs, of which none may hold on to another's memory.
        own = Resources(given.ordinal if isinstance(target, targets.Gpu) else None, given.threads)
        if isinstance(source, FuncOp):
            return _compile_mlir(source, target, simulate, precision, passes, own)
        if formats.is_exported(source):
            exported = read()
            from mixr.compiler.aten import compile_exported

            return compile_exported(
                exported, shapes, dims, keep, target, simulate, own, precision, passes
            )
        return _compile_model(read(), shapes, dims, target, simulate, precision, keep, passes, own)

    return compile_with


def _compile_model(model: "Model", *settings: Any) -> Program:
    from mixr.compiler.models import ModelSource

    def compile_with(inputs: frozenset[str]) -> Program:
        return ModelSource(model.with_inputs(inputs), *settings).make_program()

    program = compile_with(frozenset())
    if model.defaults:
        allow_overrides(program, model.defaults, compile_with)
    return program


def _compile_mlir(
    function: FuncOp,
    target: targets.Target,
    simulate: bool,
    precision: Precision | None,
    passes: Sequence[ModulePass],
    resources: Resources,
) -> Program:
    graph = functions.find_compiled_function(function)
    if functions.is_graph(graph) and (ranges := read_ranges(graph)):
        tensors = read_signature(graph, count := len(graph.args))
        settings = target, simulate, resources, (), precision, passes
        opened = GraphSource(lambda: function, tensors[:count], tensors[count:], ranges, *settings)
        return SpecializingProgram(opened, compiles_now=True)
    return compile_graph(function, target, simulate, (), precision, passes, resources)


def apply_shapes(
    function: FuncOp, shapes: Mapping[str, Sequence[int]], dims: Dims | None = None
) -> FuncOp:
    """Give an MLIR function the ranges in `dims`, and return it with the symbols that `shapes` fix."""
    graph = functions.find_compiled_function(function)
    stated = read_ranges(graph)
    if given := read_dims(dims, {name: name for name in stated}):
        if functions.is_lowered(graph):  # Its kernels rely on the ranges that it has.
            message = f"@{functions.name_of(graph)} is lowered already, so its ranges are fixed"
            raise Error(message, location_of(graph))
        write_ranges(graph, read_stated_ranges(graph) | stated | given)
    fixed, shaped = (
        find_fixed(dims, {name: name for name in stated}),
        check_shapes(function, shapes),
    )
    for name in fixed.keys() & shaped.keys():
        if fixed[name] != shaped[name]:
            raise Error(f"dims gives '{name}' as {fixed[name]}, but shapes as {shaped[name]}")
    return fix_symbols(function, fixed | shaped)


def check_shapes(function: FuncOp, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Refuse shapes that an MLIR function does not take. Return the values that they give symbols."""
    declared = dict(zip(signature.input_names(function), functions.argument_types(function)))
    opened: dict[str, Shape] = {}
    for name, shape in shapes.items():
        if name in declared and sizes.is_symbolic(*declared[name].shape):
            opened[name] = check_shape(shape, name)
        elif name not in declared or not np.array_equal(declared[name].shape, shape):
            listed = ", ".join(f"{name} is {type.brief}" for name, type in declared.items())
            raise Error(f"cannot give '{name}' the shape {shape}: {listed}", location_of(function))
    try:
        return InputShapes([*opened], [declared[x].shape for x in opened]).solve([*opened.values()])
    except Error as error:
        raise error.at(location_of(function)) from None


def choose_target(function: FuncOp, name: str, ordinal: int | None = None) -> targets.Target:
    """Resolve a target's name. `auto` is the target that a function is scheduled for, or a nest's CPU."""
    compiled = functions.find_compiled_function(function)
    if is_nest(compiled):
        from mixr.compiler.nests import require_host  # Few programs need it.

        return require_host(compiled, resolve_target("cpu" if name == "auto" else name))
    scheduled = get_attr(compiled, functions.TARGET)
    if name == "auto" and scheduled is not None:
        return targets.get_target(str(scheduled), location_of(function))
    return apply_multiprocessors(compiled, resolve_target(name, location_of(function), ordinal))


def resolve_target(
    name: str, location: str | None = None, ordinal: int | None = None
) -> targets.Target:
    """Return the named target, fitted to its card. `auto` is the first card that fits, or the CPU."""
    if not isinstance(name, str):
        raise Error(f"a target is a name such as 'cpu' or 'sm_90a', not {name!r}")
    if name not in ("auto", *gpu.PLATFORMS):
        return gpu.fit_to_card(targets.get_target(name, location), ordinal)
    platforms = gpu.PLATFORMS if name == "auto" else [name]
    unfit: list[str] = []
    for card in (card for each in platforms for card in gpu.list_candidates(each, ordinal)):
        if supported := [each for each in card.targets if each in targets.GPUS]:
            return gpu.fit_to_card(targets.GPUS[supported[0]], card.ordinal)
        unfit.append(f"the {card.name} ({card.chip})")
    problem = f"there is no back end for {' or '.join(dict.fromkeys(unfit))}"
    # A card that `device=` names must be the one that runs.
    if name == "auto" and (ordinal is None or not unfit):
        if unfit:
            note_once(f"{problem}, so the target is cpu")
        return targets.host()
    if not unfit:
        maker = {"cuda": "an NVIDIA GPU", "hip": "an AMD GPU with ROCm 6 or later"}[name]
        problem = f"the target '{name}' needs {maker}, and none is here"
    chips = ", ".join(targets.GPUS)
    raise Error(f"{problem}; use cpu, or name a chip to compile for or simulate: {chips}")


def read_source(source: Source) -> ModuleOp:
    if isinstance(source, str) and ("\n" in source or ("func.func" in source and "{" in source)):
        return mlir.parse(source)
    if not isinstance(source, str | os.PathLike):
        raise Error(
            f"a source is a path, MLIR text, or a ModelProto or its bytes, not a {type(source).__name__}"
        )
    return mlir.read(source if isinstance(source, str) else Path(source))
