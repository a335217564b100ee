"""`mixr.load` opens a saved program. Unless that has to be compiled again, xDSL is never imported."""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from mixr import plugins, targets
from mixr.compiler.sources import GraphSource
from mixr.compiler.specialization import SpecializingProgram
from mixr.runtime.executable import Executable
from mixr.runtime.program import Program, allow_quantization_report, allow_sessions
from mixr.runtime.resources import Resources
from mixr.runtime.session import Steps
from mixr.runtime.staged import saved
from mixr.runtime.staged.program import Stage, StagedProgram
from mixr.runtime.staged.saved import SavedStages
from mixr.runtime.symbolic import make_program
from mixr.support.errors import Error, report_resource_errors

Arguments = ParamSpec("Arguments")


def with_sessions(make: Callable[Arguments, Program]) -> Callable[Arguments, Program]:
    """Let the programs that a function makes open sessions, and report on their quantization."""

    @wraps(make)
    def make_with_sessions(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Program:
        allow_sessions(program := make(*args, **kwargs), _compile_steps)
        allow_quantization_report(program, _report_quantization)
        return program

    return make_with_sessions


def _compile_steps(program: Program, capacity: int | None, pairs: Mapping[str, str]) -> Steps:
    from mixr.compiler.sessions import CompiledSteps

    return CompiledSteps(program, capacity, pairs)


def _report_quantization(program: Program, error: float | None) -> object:
    from mixr.compiler.quantization_report import report_quantization

    return report_quantization(program, error)


@with_sessions
@report_resource_errors()
@plugins.report_errors()
def load(
    path: str | os.PathLike[str],
    *,
    simulate: bool = False,
    device: int | None = None,
    threads: int | None = None,
) -> Program:
    """Open a program that `Program.save` wrote. For the simulator, its graph is lowered again."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a saved program is given by its path, not as a {type(path).__name__}")
    resources = Resources(device, threads)
    resources.check_target((found := read_saved(path, simulate)).target)
    return open_executable(found, simulate, resources)


def read_saved(path: str | os.PathLike[str], simulate: bool) -> Executable | SavedStages:
    target = (found := saved.read(Path(path))).target
    if (
        not simulate
        and isinstance(target, targets.Cpu)
        and (missing := targets.find_missing_features(target))
    ):
        message = f"it was compiled for {target.name}, and this processor lacks {missing[0]}"
        raise Error(f"{message}; it can only be simulated here", str(path))
    return found


def open_executable(
    found: Executable | SavedStages, simulate: bool, resources: Resources
) -> Program:
    """Make a program of a saved one. With symbols, its graph serves the sizes that it does not fit."""
    simulate = simulate and found.target.name != "cpu"
    if isinstance(found, SavedStages):
        stages = [
            Stage(name, open_executable(each, simulate, resources), each.plan.arguments)
            for name, each in zip(found.names, found.executables)
        ]
        return StagedProgram(found.driver, stages, found.target, simulate, resources)
    if (plan := found.plan).ranges and found.graph_text:
        settings = plan.ranges, found.target, simulate, resources, found.weights
        source = GraphSource(lambda: found.graph, plan.arguments, plan.results, *settings)
        general = None if simulate else make_program(found, None, resources)
        return SpecializingProgram(source, general, compiles_now=True)
    if simulate:
        from mixr.compiler.lowering import compile_function

        return compile_function(found.graph, found.target, True, found.weights, resources=resources)
    return make_program(found, None, resources)
