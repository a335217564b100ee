"""`mixr.load` opens a saved program. Unless that has to be compiled again, xDSL is never imported."""

import os
from pathlib import Path

from mixr import plugins, targets
from mixr.compiler.sources import GraphSource
from mixr.compiler.specialization import SpecializingProgram
from mixr.runtime.executable import Executable
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.runtime.staged import saved
from mixr.runtime.staged.program import Stage, StagedProgram
from mixr.runtime.staged.saved import SavedStages
from mixr.runtime.symbolic import make_program
from mixr.support.errors import Error, report_resource_errors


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
