"""Race mixr against onnxruntime on the CPU: python benchmarks/cpu.py [WORD...] [--threads N]

Both run the same f32 graph with the same number of threads, and results are compared first. Then
they take turns. A turn begins with one call that is not counted, and with several threads after a
pause, in which the other's threads stop spinning. The figure is the median of all the counted calls.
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
from cpu_problems import ODD, ODD_LAYERS, ROUND, ROUND_LAYERS, Made, Problem, graph, normal
from models import relative_error

import mixr
from mixr.targets import count_cores

BOUND = 1e-5
"""On the RMS of the difference over that of onnxruntime's result."""
PAUSE, TURN = 0.1, 0.05
"""In seconds. onnxruntime's threads spin for 0.06 after a call, and would take a core."""
SETS = {"main": (ROUND, ODD), "layers": (ROUND_LAYERS, ODD_LAYERS)}
TURNS = {"main": 7, "layers": 4}
"""A turn holds hundreds of calls of a layer, but only one or two of a model."""


def race(calls: Sequence[Callable[[], Any]], turns: int, threads: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, times in zip(calls, samples):
            if threads > 1:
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


def measure(problem: Problem, threads: int, turns: int) -> list[float]:
    """Return mixr's time and onnxruntime's, in seconds. Exit if their results differ."""
    made = problem.make()
    calls = ours(made, threads), theirs(made, threads)
    error = relative_error(list(calls[0]().values()), calls[1]())
    if not error < BOUND:
        sys.exit(f"{problem.name}: the results differ by {error:.1e}")
    return race(calls, turns, threads)


def print_table(pairs: Sequence[tuple[Problem, Problem]], threads: int, turns: int) -> None:
    """Print a row for each problem at a round size, with its ratio at an odd size beside it."""
    print("| Work | mixr, ms | onnxruntime, ms | Ratio | Odd size | Ratio |")
    print("|---|--:|--:|--:|---|--:|")
    ratios: list[tuple[float, float]] = []
    for problem, odd in pairs:
        (mine, peer), (odd_mine, odd_peer) = (measure(p, threads, turns) for p in (problem, odd))
        cells = f"{1e3 * mine:.3f} | {1e3 * peer:.3f} | {peer / mine:.2f}"
        odd_cells = f"{odd.name.split()[-1]} | {odd_peer / odd_mine:.2f}"
        print(f"| {problem.name} | {cells} | {odd_cells} |", flush=True)
        if "cubic" not in problem.name:
            ratios.append((peer / mine, odd_peer / odd_mine))
    if ratios:
        label = "Geometric mean" if len(ratios) == len(pairs) else "Geometric mean, without cubic"
        mean, odd_mean = map(statistics.geometric_mean, zip(*ratios))
        print(f"| {label} | | | {mean:.2f} | | {odd_mean:.2f} |")
    print()


def _with_threads(count: int, call: Callable[[], Any]) -> None:
    os.environ["MIXR_THREADS"] = str(count)
    call()


def scaling(turns: int) -> None:
    for problem in ROUND:
        if problem.name.startswith(("matmul", "3x3")):
            made = problem.make()
            call = ours(made, 2)
            one, two = race([partial(_with_threads, n, call) for n in (1, 2)], turns, 2)
            print(f"{problem.name}: two threads are {one / two:.2f} times as fast as one")


def overhead(threads: int, turns: int) -> None:
    made = graph("y = Add(a, b)", {"a": normal(4, 4), "b": normal(4, 4)})
    mine, peer = race([ours(made, threads), theirs(made, threads)], turns, threads)
    print(
        f"A tiny program: {1e6 * mine:.1f} microseconds a call, and {1e6 * peer:.1f} in onnxruntime"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows with one of these in their name"
    )
    parser.add_argument("--threads", type=int, default=count_cores())
    parser.add_argument("--turns", type=int, help="turns for each side of a row")
    parser.add_argument("--set", choices=SETS, help="run only this table")
    given = parser.parse_args()
    print(f"onnxruntime {onnxruntime.__version__}, {given.threads} threads\n")
    words = given.words or [""]
    for name in [given.set] if given.set else SETS:
        pairs = [pair for pair in zip(*SETS[name]) if any(word in pair[0].name for word in words)]
        if pairs:
            print_table(pairs, given.threads, given.turns or TURNS[name])
    if not given.words and given.set != "layers":
        turns = given.turns or TURNS["main"]
        overhead(given.threads, turns)
        if count_cores() > 1:
            scaling(turns)


if __name__ == "__main__":
    main()
