"""`mixr.compile`: from a source and a target's name to a program."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends import codegen
from mixr.compiler.lowering import compile_function, ready
from mixr.dialects import functions, products, signature
from mixr.dialects.syntax import get_attr, location_of
from mixr.frontend import mlir
from mixr.runtime import gpu, saved
from mixr.runtime.executable import Executable
from mixr.runtime.program import Program
from mixr.support.errors import Error, report_resource_errors
from mixr.transforms.graph.precision import check_request

if TYPE_CHECKING:
    from onnx import ModelProto

Source = str | os.PathLike[str]


@report_resource_errors()
def compile(
    source: "Source | ModelProto",
    target: str = "auto",
    function: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str | None = None,
    simulate: bool = False,
    *,
    keep: Iterable[str] = (),
) -> Program:
    """Compile an ONNX model, or one function of an MLIR file or text. See docs/python.md."""
    chip = resolve_target(target)
    keep = check_request(precision, keep)
    if not isinstance(shapes := shapes or {}, Mapping):
        raise Error("shapes must be a dict of shapes by input name")
    codegen.warm_up()
    if is_model(source):
        from mixr.compiler.specialization import compile_model
        from mixr.frontend.onnx import Model

        return compile_model(Model(source), chip, simulate, shapes, precision, keep)
    products.keep_in_module(module := read_source(cast(Source, source)), keep)
    chosen = functions.select(module, function)
    check_shapes(chosen, shapes)
    return compile_function(chosen, target_for(chosen, target), simulate, (), precision)


@report_resource_errors()
def load(path: Source, *, simulate: bool = False) -> Program:
    """A program that `Program.save` wrote. For the simulator, its graph is lowered again."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a saved program is given by its path, not as a {type(path).__name__}")
    return loaded(read_saved(path, simulate), simulate)


def read_saved(path: Source, simulate: bool) -> Executable:
    target = (found := saved.read(Path(path))).target
    if not simulate and isinstance(target, targets.Cpu) and (missing := targets.lacking(target)):
        message = f"it was compiled for {target.name}, and this processor lacks {missing[0]}"
        raise Error(f"{message}; it can only be simulated here", str(path))
    return found


def loaded(found: Executable, simulate: bool) -> Program:
    if simulate and found.target.name != "cpu":
        return compile_function(found.graph, found.target, True, found.weights)
    return ready(found)


def is_model(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return "\n" not in str(source) and str(source).lower().endswith(".onnx")
    return type(source).__name__ == "ModelProto"


def check_shapes(function: FuncOp, shapes: Mapping[str, Sequence[int]]) -> None:
    """An MLIR function's shapes are static, so any that are given must be those."""
    declared = dict(zip(signature.input_names(function), functions.argument_types(function)))
    for name, shape in shapes.items():
        if name not in declared or not np.array_equal(declared[name].shape, shape):
            listed = ", ".join(f"{name} is {type.brief}" for name, type in declared.items())
            raise Error(f"cannot give '{name}' the shape {shape}: {listed}", location_of(function))


def target_for(function: FuncOp, name: str) -> targets.Target:
    """For a function that is already scheduled, `auto` is the target that it was scheduled for."""
    scheduled = get_attr(functions.compiled_form(function), functions.TARGET)
    if name == "auto" and scheduled is not None:
        return targets.named(str(scheduled), location_of(function))
    return resolve_target(name)


def resolve_target(name: str, place: str | None = None) -> targets.Target:
    """`auto` is the GPU that is present, else the CPU. `cuda` and `hip` fail without their card."""
    if not isinstance(name, str):
        raise Error(f"a target is a name such as 'cpu' or 'sm_90a', not {name!r}")
    if name not in ("auto", *gpu.PLATFORMS):
        return targets.named(name, place)
    card = next(
        filter(None, map(gpu.find_current_card, gpu.PLATFORMS if name == "auto" else [name])), None
    )
    others = f"use cpu, or name a chip to compile for or simulate: {', '.join(targets.GPUS)}"
    if card is None:
        if name == "auto":
            return targets.host()
        maker = {"cuda": "an NVIDIA GPU", "hip": "an AMD GPU with ROCm 6 or later"}[name]
        raise Error(f"the target '{name}' needs {maker}, and none is here; {others}")
    if not (able := [each for each in card.targets if each in targets.GPUS]):
        raise Error(f"there is no back end for the {card.name} ({card.chip}); {others}")
    return targets.GPUS[able[0]]


def read_source(source: Source) -> ModuleOp:
    if isinstance(source, str) and ("\n" in source or ("func.func" in source and "{" in source)):
        return mlir.parse(source)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a source is a path, MLIR text or a ModelProto, not a {type(source).__name__}")
    return mlir.read(source if isinstance(source, str) else Path(source))
