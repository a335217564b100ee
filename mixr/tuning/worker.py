"""A worker process compiles or times one candidate at a time: `python -m mixr.tuning.worker`.

A candidate may hang or fault the GPU, so it runs apart from the search. `folder` holds the kernel's
`kernel.mlir`, the values of any symbols, its inputs, and the outputs of its default schedule.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mixr import targets
from mixr.compiler import loading
from mixr.reference.compare import Tolerance, judge
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import Program, device_of, plan_of
from mixr.support.errors import Error
from mixr.support.workers import Message, serve
from mixr.tuning.tunable_kernels import bind_candidate, compile_candidate
from mixr.verification.reference_run import allocate_poisoned_results


def build(folder: str, target: str, config: str, path: str) -> Message:
    """Compile a candidate, and save it to `path`."""
    program = compile_candidate(
        Path(folder, "kernel.mlir").read_text(), targets.get_target(target), config
    )
    program.save(path)
    return {
        "device": device_of(_bind(program, folder)).name
    }  # Loading it fills the driver's cache of machine code.


def measure(folder: str, path: str, repeats: int, tolerances: list[dict[str, Any]]) -> Message:
    """Time a saved candidate, and compare its outputs with those of the default schedule."""
    program = _bind(loading.load(path), folder)
    plan, outputs = plan_of(program), allocate_poisoned_results(program)
    inputs = _map_files(folder, "input", plan.arguments)
    expected = _map_files(folder, "output", plan.results)
    seconds = device_of(program).time(inputs, outputs, repeats).total
    if any(result.overwrites is not None for result in plan.results):
        device_of(program).run(inputs, outputs)  # Each timed run updated the last one's result.
    for actual, wanted, tolerance in zip(outputs, expected, tolerances):
        same = np.array_equal(actual.view(np.uint8), wanted.view(np.uint8))
        if not same and not (verdict := judge(actual, wanted, Tolerance(**tolerance))).passed:
            return {"wrong": f"its result is wrong: {verdict}"}
    return {"seconds": seconds}


def _bind(program: Program, folder: str) -> Program:
    return bind_candidate(program, json.loads(Path(folder, "sizes.json").read_text()))


def _map_files(folder: str, role: str, tensors: Sequence[TensorSpec]) -> list[Array]:
    return [
        np.memmap(Path(folder, f"{role}{i}"), tensor.dtype.numpy, "r")
        if tensor.size
        else np.empty(0, tensor.dtype.numpy)
        for i, tensor in enumerate(tensors)
    ]


def answer(job: str, **request: object) -> Message:
    """Serve one request of the pool, whose `job` is "build" or "measure"."""
    return {"build": build, "measure": measure}[job](**request)


if __name__ == "__main__":
    serve(answer, Error)
