"""mixr: run, verify or time a file's functions in one step."""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.backends import codegen
from mixr.dialects import functions
from mixr.errors import Error
from mixr.frontend import mlir
from mixr.reference.inputs import random_arguments
from mixr.runtime import arrays, compiler
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program
from mixr.tools.array_files import read_inputs, write_outputs
from mixr.tools.command import Flags, command, positive
from mixr.tools.running import program_for
from mixr.verify import verify

Report = tuple[dict[str, Any], list[str]]
"""What `--json` prints, and the lines printed without it."""


def _run(program: Program, function: FuncOp, inputs: list[Array], given: Namespace) -> Report:
    """Run a function, and print or save its results."""
    outputs = dict(zip(program.output_names, program(*inputs)))
    if given.outputs:
        write_outputs(given.outputs, outputs)
    entries, lines = [], []
    for name, array in outputs.items():
        with np.errstate(all="ignore"):
            first = array.flat[:8].astype(np.float64).tolist()
        entries.append(
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "first": first}
        )
        listed = ", ".join(f"{value:g}" for value in first) + ", ..." * (array.size > len(first))
        lines.append(f"{name}: {arrays.describe(array.shape, array.dtype)}: [{listed}]")
    return {"outputs": entries}, lines


def _verify(program: Program, function: FuncOp, inputs: list[Array], given: Namespace) -> Report:
    """Check each function against the float64 reference."""
    verdicts = dict(zip(program.output_names, verify(program, function, inputs)))
    entries = [
        {"name": name, "passed": v.passed, "rms": v.rms, "worst": v.worst}
        | {"rms_bound": v.tolerance.rms, "worst_bound": v.tolerance.worst}
        for name, v in verdicts.items()
    ]
    lines = [f"{'PASS' if v.passed else 'FAIL'} {name}: {v}" for name, v in verdicts.items()]
    return {"passed": all(v.passed for v in verdicts.values()), "outputs": entries}, lines


def _perf(program: Program, function: FuncOp, inputs: list[Array], given: Namespace) -> Report:
    """Time each kernel of a function."""
    plan = program._plan
    flat, outputs = (
        list(map(arrays.to_flat, inputs, plan.arguments)),
        list(map(arrays.new_result, plan.results)),
    )
    times = [1e6 * seconds for seconds in program._device.time(flat, outputs, given.repeats)]
    total, pairs = sum(times), list(zip(program.kernels, times))
    lines = [f"{time:10.1f} us {time / total:5.0%}  {kernel.name}" for kernel, time in pairs]
    entries = [{"name": kernel.name, "microseconds": time} for kernel, time in pairs]
    return {"microseconds": total, "kernels": entries}, [*lines, f"{total:10.1f} us in all"]


ACTIONS: dict[str, Callable[[Program, FuncOp, list[Array], Namespace], Report]] = {
    "run": _run,
    "verify": _verify,
    "perf": _perf,
}


def _flags(action: str) -> Flags:
    flags = Flags(f"mixr {action}", ACTIONS[action].__doc__ or "")
    flags.add_argument("file", help="an .mlir file, or - for standard input")
    flags.value(
        "target arch", "auto, cpu, cuda or sm_90a (default auto)", dest="target", default="auto"
    )
    flags.value("function fut", "the function, where the file has several", dest="function")
    flags.value(
        "inputs",
        "an .npz by name, or .npy files in order; the rest are random",
        action="append",
        default=[],
    )
    flags.value("seed", "of the random inputs (default 0)", type=int, default=0)
    flags.switch("simulate", "use the simulator even where the GPU is present")
    flags.switch("json", "print only JSON")
    if action == "run":
        flags.value("outputs", "save the results in this .npz or .npy file", metavar="FILE")
    if action == "perf":
        flags.value(
            "repeats", "timings to take the median of (default 20)", type=positive, default=20
        )
    return flags


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@command("mixr")
def main(arguments: list[str]) -> int:
    summary = " ".join(f"{name}: {action.__doc__}" for name, action in ACTIONS.items())
    top = Flags("mixr", f"Compile an MLIR file and use it. {summary}")
    top.add_argument("action", choices=list(ACTIONS), help="each has its own --help")
    action = top.parse(arguments[:1]).action
    given = _flags(action).parse(arguments[1:])
    if given.seed < 0:
        raise Error(f"--seed must not be negative, but is {given.seed}")
    compiler.resolve_target(given.target)
    codegen.warm_up()
    module = mlir.read(given.file)
    every = functions.entry_points(module) if action == "verify" and not given.function else []

    reports = []
    for function in every or [compiler.select(module, given.function)]:
        program = program_for(function, given.target, given.simulate)
        chosen = read_inputs(given.inputs, program._plan.arguments)
        random = random_arguments(
            functions.reference_form(functions.compiled_form(function)), given.seed
        )
        inputs = [chosen.get(name, array) for name, array in zip(program.input_names, random)]
        details, lines = ACTIONS[action](program, function, inputs, given)
        name, device, count = (
            functions.name_of(function),
            program._device.name,
            len(program.kernels),
        )
        reports.append({"function": name, "target": program.target, "device": device} | details)
        if not given.json:
            print(f"@{name}: {count} kernel{'s' * (count != 1)} for {program.target}, on {device}")
            print(*(f"  {line}" for line in lines), sep="\n", flush=True)
    passed = all(report.get("passed", True) for report in reports)
    if given.json:
        verdict = {"passed": passed} if action == "verify" else {}
        print(json.dumps(_finite({"file": given.file, **verdict, "functions": reports}), indent=2))
    return 0 if passed else 1
