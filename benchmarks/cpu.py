"""Race mixr against onnxruntime on the CPU: python benchmarks/cpu.py [WORD...] [--threads N]

Both run the same f32 graph with the same number of threads, and results are compared first. Then
they take turns. A turn begins with a pause, in which the other's threads stop spinning, and with
one call that is not counted. The figure is the median of all the counted calls.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
from cpu_problems import ODD, ROUND, Made, Problem, graph, normal
from models import relative_error

import mixr
from mixr.targets import count_cores

BOUND = 1e-5
"""On the RMS of the difference over that of onnxruntime's result."""
PAUSE, TURN = 0.1, 0.05
"""In seconds. onnxruntime's threads spin for 0.06 after a call, and would take a core."""


def race(calls: Sequence[Callable[[], Any]], turns: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, times in zip(calls, samples):
            time.sleep(PAUSE)
            call()
            end = time.perf_counter() + TURN
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))


def ours(made: Made, threads: int) -> Callable[[], Any]:
    model, inputs = made
    os.environ["MIXR_THREADS"] = str(threads)
    program = mixr.compile(model, "cpu", shapes={name: x.shape for name, x in inputs.items()})
    return lambda: program.run(inputs)


def theirs(made: Made, threads: int) -> Callable[[], Any]:
    (model, inputs), options = made, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    given = model if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def table(problems: Sequence[Problem], threads: int, turns: int) -> None:
    print("| Work | mixr, ms | onnxruntime, ms | Ratio | Target | Difference |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for problem in problems:
        made = problem.make()
        calls = ours(made, threads), theirs(made, threads)
        error = relative_error(list(calls[0]().values()), calls[1]())
        if not error < BOUND:
            sys.exit(f"{problem.name}: the results differ by {error:.1e}")
        mine, peer = race(calls, turns)
        ratios += [peer / mine] * ("cubic" not in problem.name)
        short = " (short)" * (peer / mine < problem.target)
        cells = f"{1e3 * mine:.2f} | {1e3 * peer:.2f} | {peer / mine:.2f}{short}"
        print(f"| {problem.name} | {cells} | {problem.target:g} | {error:.0e} |", flush=True)
    if ratios:
        print(
            f"| Geometric mean, without cubic | | | {statistics.geometric_mean(ratios):.2f} | 1.15 | |\n"
        )


def _with_threads(count: int, call: Callable[[], Any]) -> None:
    os.environ["MIXR_THREADS"] = str(count)
    call()


def scaling(turns: int) -> None:
    for problem in ROUND:
        if problem.name.startswith(("matmul", "3x3")):
            made = problem.make()
            call = ours(made, 2)
            one, two = race([partial(_with_threads, n, call) for n in (1, 2)], turns)
            print(f"{problem.name}: two threads are {one / two:.2f} times as fast as one")


def overhead(threads: int, turns: int) -> None:
    made = graph("y = Add(a, b)", {"a": normal(4, 4), "b": normal(4, 4)})
    mine, peer = race([ours(made, threads), theirs(made, threads)], turns)
    print(
        f"A tiny program: {1e6 * mine:.1f} microseconds a call, and {1e6 * peer:.1f} in onnxruntime"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows with one of these in their name"
    )
    parser.add_argument("--threads", type=int, default=count_cores())
    parser.add_argument("--turns", type=int, default=20)
    given = parser.parse_args()
    print(f"onnxruntime {onnxruntime.__version__}, {given.threads} threads\n")
    for problems in ROUND, ODD:
        chosen = [p for p in problems if any(word in p.name for word in given.words or [""])]
        table(chosen, given.threads, given.turns)
    if not given.words:
        overhead(given.threads, given.turns)
        if count_cores() > 1:
            scaling(given.turns)


if __name__ == "__main__":
    main()
