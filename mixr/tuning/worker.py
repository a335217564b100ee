"""The process that compiles or runs a candidate: `python -m mixr.tuning.worker`.

A candidate may hang or fault the GPU, so it runs apart from the search. `folder` holds the kernel's
`piece.mlir`, what it reads, and what it wrote when it was untuned.
"""

from pathlib import Path
from typing import Any

import numpy as np

from mixr import targets
from mixr.compiler import api as compiler
from mixr.reference.compare import Tolerance, judge
from mixr.support.errors import Error
from mixr.support.workers import Message, serve
from mixr.tuning.pieces import compile_piece
from mixr.verification.trial import unwritten


def build(folder: str, target: str, config: str, path: str) -> Message:
    program = compile_piece(Path(folder, "piece.mlir").read_text(), targets.named(target), config)
    program.save(path)
    return {"device": program._device.name}  # Loading it fills the driver's cache of machine code.


def measure(folder: str, path: str, repeats: int, bounds: list[dict[str, Any]]) -> Message:
    program = compiler.load(path)
    plan, outputs = program._plan, unwritten(program)
    inputs, expected = (
        [np.memmap(Path(folder, f"{role}{i}"), t.dtype.numpy, "r") for i, t in enumerate(tensors)]
        for role, tensors in (("input", plan.arguments), ("output", plan.results))
    )
    seconds = program._device.time(inputs, outputs, repeats).whole
    for actual, wanted, bound in zip(outputs, expected, bounds):
        same = np.array_equal(actual.view(np.uint8), wanted.view(np.uint8))
        if not same and not (verdict := judge(actual, wanted, Tolerance(**bound))).passed:
            return {"wrong": f"its result is wrong: {verdict}"}
    return {"seconds": seconds}


def answer(job: str, **request: object) -> Message:
    return {"build": build, "measure": measure}[job](**request)


if __name__ == "__main__":
    serve(answer, Error)
