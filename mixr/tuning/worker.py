"""The process that compiles or runs a candidate: `python -m mixr.tuning.worker`.

A candidate may hang or fault the GPU, so it runs apart from the search. `folder` holds the kernel's
`kernel.mlir`, what it reads, and what it wrote when it was untuned.
"""

from pathlib import Path
from typing import Any

import numpy as np

from mixr import targets
from mixr.compiler import api as compiler
from mixr.reference.compare import Tolerance, judge
from mixr.runtime.program import device_of, plan_of
from mixr.support.errors import Error
from mixr.support.workers import Message, serve
from mixr.tuning.tunable_kernels import compile_candidate
from mixr.verification.reference_run import allocate_poisoned_results


def build(folder: str, target: str, config: str, path: str) -> Message:
    program = compile_candidate(
        Path(folder, "kernel.mlir").read_text(), targets.named(target), config
    )
    program.save(path)
    return {
        "device": device_of(program).name
    }  # Loading it fills the driver's cache of machine code.


def measure(folder: str, path: str, repeats: int, bounds: list[dict[str, Any]]) -> Message:
    program = compiler.load(path)
    plan, outputs = plan_of(program), allocate_poisoned_results(program)
    inputs, expected = (
        [np.memmap(Path(folder, f"{role}{i}"), t.dtype.numpy, "r") for i, t in enumerate(tensors)]
        for role, tensors in (("input", plan.arguments), ("output", plan.results))
    )
    seconds = device_of(program).time(inputs, outputs, repeats).total
    for actual, wanted, bound in zip(outputs, expected, bounds):
        same = np.array_equal(actual.view(np.uint8), wanted.view(np.uint8))
        if not same and not (verdict := judge(actual, wanted, Tolerance(**bound))).passed:
            return {"wrong": f"its result is wrong: {verdict}"}
    return {"seconds": seconds}


def answer(job: str, **request: object) -> Message:
    return {"build": build, "measure": measure}[job](**request)


if __name__ == "__main__":
    serve(answer, Error)
