"""Time GEMMs of other types than f16 on an NVIDIA GPU: python benchmarks/narrow_types.py [PATTERN...]

The peers are cuBLAS, and for 4-bit weights also PyTorch's own kernel. mixr's result is checked
against the product in f32 before it is timed. The rows `step-*` have the sizes of a 1B decoder.
"""

import argparse
import fnmatch
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import report
from turns import Row, take_turns
from xdsl.ir import SSAValue

import mixr
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DTYPES, DType, bf16, f32
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder
from mixr.targets import count_cores

FP8, INT8, BYTE = DTYPES["f8E4M3FN"], DTYPES["si8"], DTYPES["ui8"]
MOST_ERROR = {"bf16": 4e-3, "f32": 1e-5, "si32": 1e-6}
"""This is a share of the norm, for each type of result."""

Peer = Callable[..., Callable[[], Any]]
"""A peer takes the graph's arguments, lays them out as it likes, and returns the call to time."""


@dataclass
class Problem:
    g: GraphBuilder
    result: SSAValue
    compute_exactly: Callable[..., Any]
    peers: dict[str, Peer]

    def print_graph(self) -> str:
        return mlir.text_of(self.g.module("problem", [self.result]))


def _call_cublas(a: Any, b: Any) -> Callable[[], Any]:
    import torch

    if a.dtype is torch.int8:
        return partial(torch._int_mm, a, b.T)
    if a.dtype is torch.float8_e4m3fn:
        one = torch.ones((), device=a.device)
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return partial(torch.matmul, a, b.T)


def build_gemm(m: int, n: int, k: int, dtype: DType) -> Problem:
    """Both operands have one type. That of the result is bf16 for fp8, and 32 bits for int8."""
    g = GraphBuilder()
    a, b = g.argument((m, k), dtype), g.transpose(g.argument((n, k), dtype), 1, 0)
    if dtype is FP8:
        c = g.op("convert", g.op("quant_dot", a, b, dtype=f32), dtype=bf16)
    else:
        c = g.op("quant_dot", a, b, dtype=DTYPES["si32"]) if dtype is INT8 else g.op("dot", a, b)
    return Problem(g, c, lambda a, b: a.float() @ b.float().T, {"cuBLAS": _call_cublas})


def _expand(packed: Any, scales: Any) -> Any:
    import torch

    levels = torch.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape[:2], -1)
    return ((levels.float() - 8) * scales).to(scales.dtype).flatten(1)


def _call_int4pack(x: Any, packed: Any, scales: Any) -> Callable[[], Any]:
    import torch

    weights = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
    table = torch.cat([scales, torch.zeros_like(scales)], -1).transpose(0, 1).contiguous()
    return partial(torch._weight_int4pack_mm, x, weights, x.shape[1] // len(table), table)


def build_int4_gemm(m: int, n: int, k: int, block: int = 128) -> Problem:
    """The weights have 4 bits, a zero point of 8, and a scale for each block."""
    g = GraphBuilder()
    x, packed = g.argument((m, k), bf16), g.argument((n, k // 2), BYTE)
    scales = g.broadcast(g.argument((n, k // block, 1), bf16), (n, k // block, block))
    levels, zero = g.op("unpack", packed, axis=1), g.broadcast(g.literal([8], BYTE), (n, k))
    weights = g.op("dequantizelinear", levels, g.reshape(scales, n, k), zero, dtype=bf16)
    peers: dict[str, Peer] = {"cuBLAS in bf16": lambda x, *w: _call_cublas(x, _expand(*w))}
    if m <= 64:
        peers["int4pack"] = _call_int4pack
    result = g.op("dot", x, g.transpose(weights, 1, 0))
    return Problem(g, result, lambda x, *w: x.float() @ _expand(*w).float().T, peers)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "gemm-bf16": partial(build_gemm, 4096, 4096, 4096, bf16),
    "gemm-f32": partial(build_gemm, 4096, 4096, 4096, f32),
    "gemm-int8": partial(build_gemm, 4096, 4096, 4096, INT8),
    "gemm-fp8": partial(build_gemm, 4096, 4096, 4096, FP8),
    "gemm-fp8-decode": partial(build_gemm, 16, 14336, 4096, FP8),
    **{f"gemm-int4-{m}": partial(build_int4_gemm, m, 14336, 4096) for m in (1, 16, 2048)},
    **{
        f"step-int4-{m}x{n}x{k}": partial(build_int4_gemm, m, n, k)
        for m in (1, 16, 64)
        for n, k in ((3072, 2048), (16384, 2048), (2048, 8192), (128256, 2048))
    },
}


def draw_tensor(type: Shaped) -> Any:
    import torch

    dtype = getattr(torch, type.dtype.numpy.name)
    if type.dtype.is_float:
        return torch.randn(type.shape, device="cuda").to(dtype)
    low, high = type.dtype.limits
    return torch.randint(low, high + 1, type.shape, device="cuda", dtype=dtype)


def prepare(target: str, name: str, folder: Path) -> Callable[[], Row]:
    """Compile and check a problem, and return the function that times it."""
    import torch
    from timing import captured, race, sets_for

    problem, start = PROBLEMS[name](), time.perf_counter()
    program = mixr.compile(problem.print_graph(), target)
    seconds = time.perf_counter() - start
    arguments, result = [shaped(x) for x in problem.g.block.args], shaped(problem.result)
    sets = sets_for(sum(type.size * type.dtype.bytes for type in (*arguments, result)))
    inputs = [[*map(draw_tensor, arguments)] for _ in range(sets)]
    outputs = [draw_tensor(Shaped.of(result.shape, f32)) for _ in inputs]
    outputs = [x.to(getattr(torch, result.dtype.numpy.name)) for x in outputs]

    def launch(i: int) -> None:
        program.launch(inputs[i], [outputs[i]], torch.cuda.current_stream())

    calls = {name: [peer(*each) for each in inputs] for name, peer in problem.peers.items()}
    runs = {name: lambda i, own=own: own[i]() for name, own in calls.items()} | {"mixr": launch}
    contenders = {name: captured(run, sets) for name, run in runs.items()}
    contenders["mixr"][0].replay()
    expected = problem.compute_exactly(*inputs[-1])
    error = float((outputs[-1].float() - expected).norm() / expected.norm())
    if math.isnan(error) or error > MOST_ERROR[result.dtype.name]:
        raise mixr.Error(f"the result is {error:.2g} of the norm away from the product in f32")

    def measure() -> Row:
        # The calls own the tensors and the code that the graphs use.
        times = race({name: contenders[name][0] for name in runs}, sets)
        own = times.pop("mixr")
        best = min(times, key=times.__getitem__)
        row = {"mixr_us": own, "peer": best, "peer_us": times[best], "ratio": times[best] / own}
        row |= {"peers_us": times, "error": error}
        return row | {"compile_seconds": seconds, "torch_compile_seconds": None}

    return measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["gemm-*"], help="such as 'step-*'")
    parser.add_argument("--target", default="cuda", help="sm_80 runs on a later card too")
    parser.add_argument("--jobs", type=int, default=count_cores(), help="problems prepared at once")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each problem")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    given, rows = parser.parse_args(), dict[str, Row]()
    if not (names := [n for n in PROBLEMS if any(fnmatch.fnmatch(n, p) for p in given.patterns)]):
        parser.error(f"the problems are {', '.join(PROBLEMS)}")
    if given.jobs < 1:
        parser.error("--jobs must be positive")
    print(report.HEADING)
    turns = take_turns(names, partial(prepare, given.target), given.jobs, given.timeout, ["torch"])
    for name, row in turns:
        if "failed" in row:
            print(f"| {name} | FAILED: {row['failed']} |", flush=True)
        else:
            rows[name] = row
            print(report.line(name, row), flush=True)
    if given.json:
        given.json.write_text(json.dumps({"rows": rows}, indent=2))
    return int(len(rows) < len(names))


if __name__ == "__main__":
    sys.exit(main())
