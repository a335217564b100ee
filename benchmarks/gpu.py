"""Time mixr beside PyTorch on an NVIDIA GPU: python benchmarks/gpu.py [PATTERN...]

mixr's result is checked before it is timed. Nothing is tuned, and every compiler's cache is empty.
"""

import argparse
import fnmatch
import json
import math
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import report
import torch
from networks import NETWORKS, export
from problems import PROBLEMS, Peers, both
from timing import captured, race, sets_for
from turns import Row, take_turns

import mixr
from mixr.dialects.migraphx import Shaped, shaped
from mixr.targets import count_cores

MOST_ERROR = {torch.float16: 2e-3, torch.float32: 1e-3}
"""Of the norm. The peer rounds too, and computes a resize's positions in f32."""
MOST_MODEL_ERROR = 5e-3
"""Of the norm, from the same module run in f32."""


def random_tensor(type: Shaped) -> torch.Tensor:
    flat = torch.randn(type.size, device="cuda", dtype=getattr(torch, type.dtype.numpy.name))
    return flat.as_strided(type.shape, type.strides)


class Contest:
    """One problem, compiled and checked. `expected` is its result for the last set of inputs."""

    def __init__(
        self,
        compile: Callable[[], mixr.Program],
        inputs: list[list[torch.Tensor]],
        peers: Peers,
        expected: torch.Tensor | None = None,
    ):
        self.inputs, self.contenders, self.compile_seconds = inputs, {}, {}
        self.runs: list[Any] = []
        """They own the code and the weights that the graphs use."""
        for name, peer in peers.items():
            try:
                self._enter(name, lambda peer=peer: lambda i: peer(*inputs[i]))
            except RuntimeError as fault:
                # Not every back end takes every problem.
                if "No available kernel" not in str(fault):
                    raise
        if not self.contenders:
            raise mixr.Error("no peer takes this problem")
        graph, kept = next(iter(self.contenders.values()))
        graph.replay()
        bound = MOST_ERROR[kept[-1].dtype] if expected is None else MOST_MODEL_ERROR
        expected = kept[-1].float() if expected is None else expected
        self.outputs = [kept[-1].new_full(expected.shape, math.nan) for _ in inputs]
        self._enter("mixr", partial(self._ours, compile))
        self.outputs[-1].fill_(math.nan)
        self.contenders["mixr"][0].replay()
        self.error = float((self.outputs[-1].float() - expected).norm() / expected.norm())
        if not self.error < bound:
            raise mixr.Error(f"the result is {self.error:.2g} of the norm away from the peer's")

    def _ours(self, compile: Callable[[], mixr.Program]) -> Callable[[int], None]:
        program = compile()
        return lambda i: program.launch(
            self.inputs[i], [self.outputs[i]], torch.cuda.current_stream()
        )

    def _enter(self, name: str, make: Callable[[], Callable[[int], Any]]) -> None:
        """Its time to compile runs until its first result."""
        start = time.perf_counter()
        (run := make())(0)
        self.runs.append(run)
        torch.cuda.synchronize()
        self.compile_seconds[name] = time.perf_counter() - start
        self.contenders[name] = captured(run, len(self.inputs))

    def result(self) -> dict[str, Any]:
        times = race(
            {name: graph for name, (graph, _) in self.contenders.items()}, len(self.inputs)
        )
        own, seconds = times.pop("mixr"), self.compile_seconds
        best = min(times, key=times.__getitem__)
        return {
            "mixr_us": own,
            "peer": best,
            "peer_us": times[best],
            "ratio": times[best] / own,
            "peers_us": times,
            "error": self.error,
            "compile_seconds": seconds["mixr"],
            "torch_compile_seconds": next((s for n, s in seconds.items() if "compile" in n), None),
        }


def contest(name: str, folder: Path, given: argparse.Namespace) -> Contest:
    def taken(peers: Peers) -> Peers:
        kept = (name for name in peers if not given.peers or name in given.peers.split(","))
        return {name: peers[name] for name in kept if not (given.quick and "compile" in name)}

    def ours(source: str | Path) -> Callable[[], mixr.Program]:
        return partial(mixr.compile, source, given.target)

    if name in PROBLEMS:
        problem = PROBLEMS[name]()
        types = (
            *problem.arguments,
            Shaped.of(shaped(problem.result).shape, shaped(problem.result).dtype),
        )
        sets = sets_for(sum(type.size * type.dtype.bytes for type in types))
        inputs = [list(map(random_tensor, problem.arguments)) for _ in range(sets)]
        return Contest(ours(problem.text), inputs, taken(problem.peers()))
    network = NETWORKS[name]()
    module, inputs = network.module.cuda(), [x.cuda() for x in network.random_inputs()]
    torch.backends.cudnn.allow_tf32 = False
    expected = module.float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    module.half().to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    # A peer gets its images with the channels last, which is what suits it, and mixr as exported.
    suited = [
        x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs
    ]
    peers = {name: lambda *_, f=peer: f(*suited) for name, peer in taken(both(module)).items()}
    # One set of inputs is enough, since one pass of a model overflows L2.
    return Contest(ours(export(name, folder)), [inputs], peers, expected)


def prepare(given: argparse.Namespace, name: str, folder: Path) -> Callable[[], Row]:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    # Each compiler's start is left out of its times.
    mixr.compile(PROBLEMS["reshape-heads"]().text, given.target)
    if not given.quick:
        torch.compile(lambda x: x.exp() + 1)(torch.ones(8, device="cuda"))
    return contest(name, folder, given).result


def measure(names: list[str], given: argparse.Namespace) -> dict[str, Row]:
    rows = {}
    print(report.HEADING)
    for name, row in take_turns(names, partial(prepare, given), given.jobs, given.timeout):
        if "failed" in row:
            print(f"| {name} | FAILED: {row['failed']} |", flush=True)
        else:
            rows[name] = row
            print(report.line(name, row), flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'attn-*'")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--peers", help="only these, such as flash,cuBLAS")
    parser.add_argument("--target", default="cuda", help="sm_80 runs on a later card too")
    parser.add_argument("--jobs", type=int, default=count_cores(), help="problems prepared at once")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each problem")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--plot", type=Path, help="draw the ratios in this .svg or .png")
    given, known = parser.parse_args(), [*PROBLEMS, *NETWORKS]
    if not (names := [n for n in known if any(fnmatch.fnmatch(n, p) for p in given.patterns)]):
        parser.error(f"the problems are {', '.join(known)}")
    if given.jobs < 1:
        parser.error("--jobs must be positive")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(machine := f"{torch.cuda.get_device_name()}, {versions}", end="\n\n")
    rows = measure(names, given)
    print("", *report.summary(rows), sep="\n")
    if given.json:
        given.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
    if given.plot:
        report.plot(rows, machine, given.plot)
    return int(len(rows) < len(names))


if __name__ == "__main__":
    sys.exit(main())
