"""`mixr.compile`: from a source and a target's name to a program."""

import os
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends import codegen
from mixr.dialects import functions
from mixr.dialects.syntax import place_of
from mixr.errors import Error
from mixr.frontend import mlir
from mixr.runtime import cuda_driver
from mixr.runtime.program import Program
from mixr.transforms import pipelines
from mixr.transforms.calls import isolated

Source = str | os.PathLike[str]


def compile(
    source: Source, target: str = "auto", function: str | None = None, *, simulate: bool = False
) -> Program:
    """Compile one function of an MLIR file, or of MLIR text. See docs/python.md."""
    chip = resolve_target(target)
    codegen.warm_up()
    return compile_function(select(read_source(source), function), chip, simulate)


def resolve_target(name: str, place: str | None = None) -> targets.Target:
    """`auto` is the GPU that is present, else the CPU. `cuda` is the GPU, and fails without one."""
    if not isinstance(name, str):
        raise Error(f"a target is a name such as 'cpu' or 'sm_90a', not {name!r}")
    if name not in ("auto", "cuda"):
        return targets.named(name, place)
    card = cuda_driver.present_card()
    if card is None:
        if name == "auto":
            return targets.host()
        raise Error(
            f"the target 'cuda' needs an NVIDIA GPU, and none is here; use cpu or {', '.join(targets.GPUS)}"
        )
    for gpu in targets.GPUS.values():
        if gpu.capability == card.capability:
            return gpu
    raise Error(
        f"there is no back end for the {card.name}; name a target: cpu or {', '.join(targets.GPUS)}"
    )


def read_source(source: Source) -> ModuleOp:
    if isinstance(source, str) and ("\n" in source or ("func.func" in source and "{" in source)):
        return mlir.parse(source)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a source is a path or MLIR text, not a {type(source).__name__}")
    return mlir.read(source if isinstance(source, str) else Path(source))


def select(module: ModuleOp, name: str | None) -> FuncOp:
    """The function of this name, or else the only one that nothing calls."""
    if name is not None:
        return functions.find(module, str(name).removeprefix("@"))
    entries = functions.entry_points(module)
    if len(entries) != 1:
        names = ", ".join(f"@{functions.name_of(f)}" for f in entries[:8])
        message = (
            f"name one of this module's functions: {names}"
            if entries
            else "this module has no function"
        )
        raise Error(message, place_of(module))
    return entries[0]


def compile_function(function: FuncOp, target: targets.Target, simulate: bool) -> Program:
    """Finish whatever lowering is left. The module that holds the function stays as it is."""
    function = functions.compiled_form(function)
    functions.argument_types(function)
    module, function = isolated(function)
    pipelines.run(pipelines.scheduled(target.name), module)
    return Program(function, target, simulate)
