"""The method: CUDA graphs that go round more input sets than L2 holds, replayed in turn."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

BYTES_TO_OVERFLOW_CACHE = 150e6
MOST_SETS = 32
ROUNDS, WARM_UP_ROUNDS = 20, 4


def sets_for(bytes_moved: int) -> int:
    return min(MOST_SETS, math.floor(BYTES_TO_OVERFLOW_CACHE / bytes_moved) + 1)


def captured(run: Callable[[int], Any], sets: int) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """The results are kept, so that each set writes memory of its own."""
    for _ in range(2):
        run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = [run(i) for i in range(sets)]
    return graph, kept


def race(graphs: dict[str, torch.cuda.CUDAGraph], sets: int) -> dict[str, float]:
    """Median microseconds a call."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(1000 * start.elapsed_time(end) / sets)
    return {name: statistics.median(times[WARM_UP_ROUNDS:]) for name, times in samples.items()}


def compile_module(
    module: Callable[..., Any], inputs: list[torch.Tensor], **settings: Any
) -> tuple[Callable[..., Any], float, float]:
    """Return a compiled module, the seconds to its first result, and those without Dynamo's share."""
    torch.compile(torch.exp, **settings)(torch.ones(8, device="cuda"))  # Start-up is not counted.
    spent = torch._dynamo.utils.cumulative_time_spent_ns

    def count_dynamo_seconds() -> float:
        return (spent["entire_frame_compile"] - spent["backend_compile"]) / 1e9

    start, before = time.perf_counter(), count_dynamo_seconds()
    compiled = torch.compile(module, dynamic=False, **settings)
    compiled(*inputs)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return compiled, seconds, seconds - (count_dynamo_seconds() - before)
