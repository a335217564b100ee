"""This worker of `time_schedules.py` makes a problem's inputs, and runs its default schedule.

It is a process of its own, so that several work at once, and so that a kernel which hangs or faults
the card costs only its own problem.
"""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from schedule_problems import find_main_kernel, make_graph

from mixr import targets
from mixr.dialects.migraphx import shaped
from mixr.support.errors import Error
from mixr.support.workers import Message, serve
from mixr.tuning.benchmark_pool import write_case
from mixr.tuning.search import derive_tolerance
from mixr.tuning.tunable_kernels import KernelSequence

INPUT_SCALE = 0.5
"""Inputs are normal values of this deviation. No sum overflows f16, and no softmax is one-hot."""


def prepare_case(problem: str, target: str, folder: str) -> Message:
    """Write a problem's kernel, inputs and outputs to a folder, and reply with their tolerances."""
    graph, rng = make_graph(problem), np.random.default_rng(0)
    arguments = [
        (rng.standard_normal(type.size, np.float32) * INPUT_SCALE).astype(type.dtype.numpy)
        for type in map(shaped, graph.args)
    ]
    sequence = KernelSequence(graph, targets.get_target(target))
    main_kernel = find_main_kernel(sequence)
    inputs, outputs = next(
        data for kernel, *data in sequence.run(arguments) if kernel is main_kernel
    )
    if not all(np.isfinite(output).all() for output in outputs):
        raise Error("its default schedule gives a result that is not finite")
    write_case(Path(folder), main_kernel, inputs, outputs)
    pairs = zip(main_kernel.written, outputs)
    return {"tolerances": [asdict(derive_tolerance(graph, *pair)) for pair in pairs]}


if __name__ == "__main__":
    serve(prepare_case, Error)
