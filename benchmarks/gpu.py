"""Time mixr beside PyTorch on an NVIDIA GPU: python benchmarks/gpu.py [PATTERN...]

Each contender is captured in a CUDA graph that runs it over enough input sets to overflow the L2
cache. The graphs replay in turn, and the median counts. mixr's result is checked first.
"""

import argparse
import fnmatch
import json
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from problems import ODD_SIZES, PROBLEMS, Problem

import mixr
from mixr.dialects.migraphx import Shaped, shaped

BYTES_TO_OVERFLOW_CACHE = 150e6
MOST_SETS = 32
ROUNDS, WARM_UP_ROUNDS = 20, 4
MOST_ERROR = {torch.float16: 2e-3, torch.float32: 1e-3}
"""Of the norm. The peer rounds too, and computes a resize's positions in f32."""


def random_tensor(type: Shaped) -> torch.Tensor:
    flat = torch.randn(type.size, device="cuda", dtype=getattr(torch, type.dtype.numpy.name))
    return flat.as_strided(type.shape, type.strides)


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


def measure(problem: Problem, quick: bool) -> dict[str, Any]:
    start = time.perf_counter()
    program = mixr.compile(problem.text, "cuda")
    compile_seconds = time.perf_counter() - start

    result = Shaped.of(shaped(problem.result).shape, shaped(problem.result).dtype)
    moved = sum(type.size * type.dtype.bytes for type in (*problem.arguments, result))
    sets = min(MOST_SETS, math.floor(BYTES_TO_OVERFLOW_CACHE / moved) + 1)
    inputs = [[random_tensor(type) for type in problem.arguments] for _ in range(sets)]
    outputs = [random_tensor(result).fill_(math.nan) for _ in range(sets)]

    def ours(i: int) -> None:
        program.launch(inputs[i], [outputs[i]], torch.cuda.current_stream())

    contenders = {"mixr": captured(ours, sets)}
    for name, peer in problem.peers().items():
        if quick and "compile" in name:
            continue
        try:
            contenders[name] = captured(lambda i, peer=peer: peer(*inputs[i]), sets)
        except RuntimeError as fault:
            if "No available kernel" not in str(fault):  # Not every back end takes every problem.
                raise
    for graph, _ in contenders.values():
        graph.replay()
    expected = next(kept for name, (_, kept) in contenders.items() if name != "mixr")[-1].float()
    error = float((outputs[-1].float() - expected).norm() / expected.norm())
    if not error < MOST_ERROR[outputs[-1].dtype]:
        raise mixr.Error(f"the result is {error:.2g} of the norm away from the peer's")

    times = race({name: graph for name, (graph, _) in contenders.items()}, sets)
    own = times.pop("mixr")
    best = min(times, key=times.__getitem__)
    found = {"mixr_us": own, "peer": best, "peer_us": times[best], "ratio": times[best] / own}
    return found | {"peers_us": times, "error": error, "compile_seconds": compile_seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'attn-*'")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    given = parser.parse_args()
    names = [name for name in PROBLEMS if any(fnmatch.fnmatch(name, p) for p in given.patterns)]
    if not names or not torch.cuda.is_available():
        parser.error(
            "this needs an NVIDIA GPU" if names else f"the problems are {', '.join(PROBLEMS)}"
        )
    warnings.simplefilter("ignore")
    os.environ["MIXR_CACHE"] = ""  # So that the times to compile are real ones.

    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print(
        "| Problem | mixr, us | Best peer | Peer, us | Ratio | Compile, s |\n|---|--:|---|--:|--:|--:|"
    )
    rows = {}
    for name in names:
        torch.compiler.reset()
        try:
            rows[name] = row = measure(PROBLEMS[name](), given.quick)
        except mixr.Error as fault:
            print(f"| {name} | FAILED: {fault} |", flush=True)
            continue
        cells = f"{row['mixr_us']:.1f} | {row['peer']} | {row['peer_us']:.1f} | {row['ratio']:.2f}"
        print(f"| {name} | {cells} | {row['compile_seconds']:.1f} |", flush=True)
    for label, odd in ("main problems", False), ("odd sizes", True):
        if ratios := [row["ratio"] for name, row in rows.items() if (name in ODD_SIZES) == odd]:
            print(f"\nGeometric mean of the {label}: {statistics.geometric_mean(ratios):.2f}")
    if given.json:
        given.json.write_text(json.dumps(rows, indent=2))
    return int(len(rows) < len(names))


if __name__ == "__main__":
    sys.exit(main())
