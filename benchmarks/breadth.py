"""Time mixr beside PyTorch on well-known models and single layers, on an NVIDIA GPU.

    python benchmarks/breadth.py                    # every row
    python benchmarks/breadth.py layers 'unet-*'    # a set, and rows by name
    python benchmarks/breadth.py models --backend   # also through torch.compile(backend="mixr")

Each module runs in fp16, and mixr compiles its default ONNX export. mixr's result is checked before
it is timed. Nothing is tuned, and every compiler's cache is empty.
"""

import argparse
import fnmatch
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import report
import torch
from breadth_layers import LAYERS
from breadth_models import MODELS
from timing import captured, compile_module, race, sets_for
from turns import Row, take_turns
from workloads import Instance

import mixr
from mixr.runtime.staged.program import find_stages
from mixr.targets import count_cores
from mixr.tools.cli import perf

SETS = {"models": MODELS, "layers": LAYERS}
BACKEND_OPTIONS = {"borrowed": {"strict": True}, "frozen": {"strict": True, "freeze": True}}


def put_filters_channels_last(module: torch.nn.Module) -> None:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in module.parameters():
        if weight.dim() in layouts:
            weight.data = weight.data.contiguous(memory_format=layouts[weight.dim()])


def start_up(target: str) -> None:
    """Compile and run a tiny model. As for `torch.compile`, a compiler's start-up is not counted."""
    text = '<ir_version: 9, opset_import: ["": 19]> g (float[8] x) => (float[8] y) { y = Exp(x) }'
    mixr.compile(onnx.parser.parse_model(text), target)(torch.ones(8).numpy())


def prepare(flags: argparse.Namespace, name: str, folder: Path) -> Callable[[], Row]:
    """Compile and check a problem, and capture each contender. A compile lasts until its first result."""
    torch.set_num_threads(1)
    instance = Instance((MODELS | LAYERS)[name], "cuda", torch.float16)
    path, module = instance.export(folder / "model.onnx"), instance.module
    # One pass of a model overflows L2 by itself.
    sets = (
        1
        if name in MODELS
        else sets_for(sum(x.nbytes for x in [*instance.inputs, instance.eager_result]))
    )
    inputs = [instance.inputs, *(instance.draw_inputs() for _ in range(sets - 1))]
    outputs = [instance.eager_result.new_full(instance.expected.shape, math.nan) for _ in inputs]

    start_up(flags.target)
    start = time.perf_counter()
    program = mixr.compile(path, flags.target)

    def launch(number: int) -> None:
        program.launch(inputs[number], [outputs[number]], torch.cuda.current_stream())

    launch(0)
    torch.cuda.synchronize()
    row: Row = {"compile_seconds": time.perf_counter() - start, "torch_compile_seconds": None}
    contenders = {"mixr": captured(launch, sets)}
    outputs[0].fill_(math.nan)
    contenders["mixr"][0].replay()
    row["error"] = instance.check(outputs[0])

    put_filters_channels_last(module)
    torch.backends.cudnn.benchmark = True
    peers: dict[str, Callable[..., Any]] = {"eager": module}
    if not flags.quick:
        peers["compile"], row["torch_compile_seconds"], row["inductor_seconds"] = compile_module(
            module, inputs[0]
        )

    def capture(peer: Callable[..., Any]) -> Any:
        return captured(lambda number: peer(*inputs[number]), sets)

    contenders |= {label: capture(peer) for label, peer in peers.items()}
    if any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        # Dynamo could not trace this code for Inductor, and would skip it for every back end.
        torch._dynamo.eval_frame.reset_code(module.forward.__code__)
    for label, options in BACKEND_OPTIONS.items() if flags.backend else ():
        peers[label], _, row[f"{label}_seconds"] = compile_module(
            module, inputs[0], backend="mixr", options=options
        )
        instance.check(peers[label](*inputs[0]))
        contenders[label] = capture(peers[label])
    torch.cuda.synchronize()

    def measure(_kept_alive: object = (launch, peers)) -> Row:
        times = race({label: graph for label, (graph, _) in contenders.items()}, sets)
        own = times.pop("mixr")
        row.update({f"{label}_us": times.pop(label) for label in BACKEND_OPTIONS if label in times})
        row["inductor_us"] = times.get("compile")
        best = min(times, key=times.__getitem__)
        if flags.json and not find_stages(program):
            row["profile"] = perf.measure(program, [x.cpu().numpy() for x in inputs[0]], repeats=5)
        return row | {
            "mixr_us": own,
            "peer": best,
            "peer_us": times[best],
            "ratio": times[best] / own,
        }

    return measure


def summarize(rows: dict[str, Row]) -> list[str]:
    lines = []
    for label, problems in SETS.items():
        if ratios := {
            name: row["ratio"] for name, row in rows.items() if name in problems and "ratio" in row
        }:
            mean, worst = (
                statistics.geometric_mean(ratios.values()),
                min(ratios, key=ratios.__getitem__),
            )
            lowest = f"the lowest is {worst} at {ratios[worst]:.2f}"
            lines.append(f"{len(ratios)} {label}: geometric mean {mean:.2f}, and {lowest}")
    return lines


def format_backend_table(rows: dict[str, Row]) -> list[str]:
    """Return each row's speed through `torch.compile`, and its compile time without Dynamo's share."""
    heading = (
        "| Problem | Borrowed, us | To Inductor | Frozen, us | To ONNX | Compile, s | Inductor, s |"
    )
    lines, ratios = [heading, "|---|--:|--:|--:|--:|--:|--:|"], list[tuple[float, float]]()
    for name, row in rows.items():
        if row.get("borrowed_us") and row["inductor_us"]:
            ratios.append(
                own := (row["inductor_us"] / row["borrowed_us"], row["mixr_us"] / row["frozen_us"])
            )
            speeds = (
                f"{row['borrowed_us']:.1f} | {own[0]:.2f} | {row['frozen_us']:.1f} | {own[1]:.2f}"
            )
            lines.append(
                f"| {name} | {speeds} | {row['borrowed_seconds']:.1f} | {row['inductor_seconds']:.1f} |"
            )
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios)]
    return ["", *lines, f"| Geometric mean | | {' | | '.join(means)} | | |"] if ratios else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="models, layers, or names such as 'depthwise-*'")
    add("--quick", action="store_true", help="leave out torch.compile")
    add("--backend", action="store_true", help="also time mixr as the back end of torch.compile")
    add("--target", default="cuda", help="sm_80 runs on a later card too")
    add("--jobs", type=int, default=count_cores(), help="problems that are prepared at once")
    add("--timeout", type=float, default=400, help="seconds for each problem (default 400)")
    add("--json", type=Path, help="also write the figures here, with the time of each kernel")
    flags = parser.parse_args()
    names = [
        name
        for label, problems in SETS.items()
        for name in problems
        if any(pattern == label or fnmatch.fnmatch(name, pattern) for pattern in flags.patterns)
    ]
    if not names:
        parser.error(f"the problems are {', '.join(MODELS | LAYERS)}")
    if flags.jobs < 1:
        parser.error("--jobs must be positive")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(machine, report.HEADING, sep="\n\n")
    rows = {}
    for name, row in take_turns(names, partial(prepare, flags), flags.jobs, flags.timeout):
        rows[name] = row
        print(
            f"| {name} | FAILED: {row['failed']} |" if "failed" in row else report.line(name, row),
            flush=True,
        )
        if flags.json:
            flags.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    print("", *summarize(rows), *format_backend_table(rows), sep="\n")
    return int(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
