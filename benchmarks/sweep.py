"""Look for cliffs: run many architectures, check each result, and list the kernels that lose the most.

    python benchmarks/sweep.py                          # on the card, in fp16
    python benchmarks/sweep.py --target cpu --batch 1 'mobile*'
    python benchmarks/sweep.py --backend                # only check them, through torch.compile

A kernel loses the time by which it exceeds its roofline. The exit status is 1 if a model fails.
"""

import argparse
import fnmatch
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from architectures import list_architectures
from turns import Row, take_turns
from workloads import Instance

import mixr
from mixr import targets
from mixr.compiler.api import resolve_target
from mixr.tools.cli import perf

CLIFF_MICROSECONDS, CLIFF_SHARE = 20, 0.25
"""A kernel is a cliff if it takes longer than this, and reaches less than this share of its roofline."""


def prepare(flags: argparse.Namespace, name: str, folder: Path) -> Callable[[], Row]:
    torch.set_num_threads(1)
    is_gpu = isinstance(resolve_target(flags.target), targets.Gpu)
    device, dtype = ("cuda", torch.float16) if is_gpu else ("cpu", torch.float32)
    instance = Instance(list_architectures(flags.batch)[name], device, dtype)
    if flags.backend:
        compiled = torch.compile(instance.module, backend="mixr", options={"strict": True})
        error = instance.check(compiled(*instance.inputs))
        return lambda: {"error": error}
    program = mixr.compile(instance.export(folder / "model.onnx"), flags.target)
    inputs = [x.cpu().numpy() for x in instance.inputs]
    (result,) = program(*inputs)
    error = instance.check(torch.from_numpy(result))
    return lambda: perf.measure(program, inputs, repeats=5) | {"error": error}


def list_cliffs(rows: dict[str, Row]) -> list[Row]:
    """Return the cliffs, each with the time that all its launches lose, the largest first."""
    cliffs: dict[tuple[str, str], Row] = {}
    for model, row in rows.items():
        for kernel in row.get("kernels", ()):
            if (
                kernel["microseconds"] > CLIFF_MICROSECONDS
                and kernel["roofline_share"] < CLIFF_SHARE
            ):
                first = kernel | {"model": model, "launches": 0, "lost": 0.0}
                cliff = cliffs.setdefault((model, kernel["name"]), first)
                cliff["launches"] += 1
                cliff["lost"] += kernel["microseconds"] - kernel["roofline_microseconds"]
    return sorted(cliffs.values(), key=lambda cliff: -cliff["lost"])


def format_model(name: str, row: Row) -> str:
    if "failed" in row:
        return f"| {name} | FAILED: {row['failed']} |"
    if "kernels" not in row:
        return f"| {name} | | | | {row['error']:.0e} |"
    share = sum(kernel["roofline_microseconds"] for kernel in row["kernels"]) / row["microseconds"]
    cells = f"{len(row['kernels'])} | {row['in_a_row_microseconds']:.0f} | {share:.0%}"
    return f"| {name} | {cells} | {row['error']:.0e} |"


def print_cliffs(cliffs: list[Row], count: int) -> None:
    kernels = f"{len(cliffs)} kernels of over {CLIFF_MICROSECONDS} us"
    print(f"\n{kernels} are under {CLIFF_SHARE:.0%} of their roofline.\n")
    print("| Model | Kernel | Launches | Each, us | Roofline | Lost, us | Schedule |")
    print("|---|---|--:|--:|--:|--:|---|")
    for x in cliffs[:count]:
        times = f"{x['microseconds']:.0f} | {x['roofline_share']:.0%} | {x['lost']:.0f}"
        print(f"| {x['model']} | {x['name']} | {x['launches']} | {times} | {x['perf_config']} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="such as 'mobile*'")
    add("--target", default="cuda", help="a CPU runs the models in f32")
    add("--backend", action="store_true", help="check torch.compile's back end, and time nothing")
    add("--batch", type=int, default=32, help="of images; long sequences get fewer (default 32)")
    add("--list", type=int, default=40, help="kernels to list (default 40)")
    add("--jobs", type=int, default=targets.count_cores(), help="models that are prepared at once")
    add("--timeout", type=float, default=240, help="seconds for each model (default 240)")
    add("--json", type=Path, help="also write the time of every kernel here")
    flags = parser.parse_args()
    known = list_architectures(flags.batch)
    if not (names := [n for n in known if any(fnmatch.fnmatch(n, p) for p in flags.patterns)]):
        parser.error(f"the architectures are {', '.join(known)}")
    if min(flags.jobs, flags.batch) < 1:
        parser.error("--jobs and --batch must be positive")
    resolve_target(flags.target)
    print("| Model | Kernels | Time, us | Roofline | Error |\n|---|--:|--:|--:|--:|")
    rows = {}
    for name, row in take_turns(names, partial(prepare, flags), flags.jobs, flags.timeout):
        rows[name] = row
        print(format_model(name, row), flush=True)
        if flags.json:
            flags.json.write_text(json.dumps(rows, indent=1))
    if not flags.backend:
        print_cliffs(list_cliffs(rows), flags.list)
    return int(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mixr.Error as error:
        sys.exit(str(error))
