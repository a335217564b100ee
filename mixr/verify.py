"""Run a program and the reference on the same inputs, and judge each result."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import functions
from mixr.reference.arrays import view
from mixr.reference.compare import Tolerance, Verdict, judge
from mixr.reference.evaluate import evaluate
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program
from mixr.transforms.calls import isolated


def verify(program: Program, function: FuncOp, inputs: Sequence[Array]) -> list[Verdict]:
    flat = list(map(arrays.to_flat, inputs, program._plan.arguments))
    program._device.run(flat, outputs := unwritten(program))
    return judged(program, function, flat, outputs)


def unwritten(program: Program) -> list[Array]:
    """Memory for its results, as NaN or -1, so that an element that no kernel writes cannot pass."""
    return [np.full(t.bytes, 255, np.uint8).view(t.dtype.numpy) for t in program._plan.results]


def judged(
    program: Program, function: FuncOp, flat: Sequence[Array], outputs: Sequence[Array]
) -> list[Verdict]:
    """From the flat buffers of a run."""
    _, meaning = isolated(functions.reference_form(function))
    types = functions.argument_types(meaning)
    held = [
        given.view(type.dtype.numpy)
        for given, type in zip([*flat, *program._executable.weights], types)
    ]
    references = evaluate(meaning, list(map(view, held, types)))
    verdicts = []
    for output, tensor, expected in zip(outputs, program._plan.results, references):
        # Along a stride of 0, only the first element has memory.
        kept = (..., *(slice(None) if stride else slice(1) for stride in tensor.strides))
        tolerance = Tolerance.of(meaning, tensor.dtype)
        verdicts.append(
            judge(arrays.view(output, tensor).view(expected.dtype)[kept], expected[kept], tolerance)
        )
    return verdicts
