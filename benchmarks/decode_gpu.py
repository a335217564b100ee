"""Time one step of a decoder with 1,024 cached tokens on an NVIDIA GPU, beside PyTorch.

    python benchmarks/decode_gpu.py                # every row
    python benchmarks/decode_gpu.py '1b-*' --quick # some rows, without Inductor

The module runs in fp16: eagerly, through Inductor with its coordinate descent, and through
`torch.compile(backend="mixr")`, each in a CUDA graph. Sessions run its ONNX forms, and are timed by the
clock over many steps, so they include the host's work. Each result is checked before it is timed.
"""

import argparse
import copy
import fnmatch
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_onnx
import numpy as np
import torch
from llama import Llama, Sizes
from timing import captured, race
from torch import Tensor
from turns import Row, take_turns
from workloads import Example

import mixr

CACHED, CAPACITY, STEPS = 1024, 2048, 32
PEAK_BYTES_PER_SECOND = 3.35e12
"""This is an H100 SXM's."""
MAX_INT4_ERROR = 0.5
"""Rounding random weights to 4 bits costs this network about 0.3, and a wrong kernel gives over 1."""


class Problem(NamedTuple):
    sizes: Sizes
    batch: int
    session: str = ""
    """This is `concat` or `grouped` for a session of that form, and empty for `torch.compile`."""
    precision: str | None = None


PROBLEMS = {
    **{f"1b-b{batch}": Problem(Sizes(), batch) for batch in (1, 4, 12, 32, 64)},
    "135m-b1": Problem(Sizes(576, 1536, 30, 9, 3, 49152), 1),
    "0.5b-b8": Problem(Sizes(896, 4864, 24, 14, 2, 151936), 8),
    "8b-third-b1": Problem(Sizes(4096, 14336, 10, 32, 8, 128256), 1),
    "8b-third-b16": Problem(Sizes(4096, 14336, 10, 32, 8, 128256), 16),
    **{f"concat-1b-b{batch}": Problem(Sizes(), batch, "concat") for batch in (1, 32)},
    "grouped-1b-b1": Problem(Sizes(), 1, "grouped"),
    "int4-1b-b1": Problem(Sizes(), 1, "concat", "int4"),
}


def measure_error(result: Tensor, expected: Tensor) -> float:
    return float((result.float() - expected).norm() / expected.norm())


def fill_caches(model: Llama, prompt: Tensor) -> list[Tensor]:
    caches = [x.zero_() for x in model.draw_caches(len(prompt), CAPACITY)]
    for i, tokens in enumerate(prompt):  # One sequence's logits are large enough.
        model(tokens[None], torch.arange(CACHED, device="cuda"), [x[i : i + 1] for x in caches])
    return caches


def start_session(
    problem: Problem, model: Llama, prompt: Tensor, tokens: Tensor, folder: Path
) -> tuple[Tensor, Callable[[], Row]]:
    """Return the logits of the step after the prompt, and the function that times the following ones."""
    is_grouped = problem.session == "grouped"
    path = llama_onnx.write(model, folder / "llama.onnx", is_grouped, CAPACITY)
    session = mixr.compile(path, "cuda", precision=problem.precision).session(capacity=CAPACITY)
    logits, total = model.norm.weight.new_empty(problem.batch, 1, model.sizes.vocabulary), 0

    def feed(ids: Any) -> dict[str, Any]:
        nonlocal total
        total += ids.shape[1]
        mask = {"attention_mask": np.ones((problem.batch, total), np.int64)} if is_grouped else {}
        return {"input_ids": ids, **mask}

    def launch() -> None:
        session.launch(feed(tokens), {"logits": logits}, torch.cuda.current_stream())

    def time_steps(step: Callable[[], object]) -> float:
        for _ in range(4):
            step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / STEPS

    def measure() -> Row:
        ids = tokens.cpu().numpy()
        return {"mixr": time_steps(launch), "run": time_steps(lambda: session.run(feed(ids)))}

    session.run(feed(prompt.cpu().numpy()))
    launch()
    return logits.clone(), measure


def prepare(flags: argparse.Namespace, name: str, folder: Path) -> Callable[[], Row]:
    problem, graphs = PROBLEMS[name], dict[str, Any]()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Llama(problem.sizes).half()
        prompt, tokens = (torch.randint(1000, (problem.batch, n)) for n in (CACHED, 1))
        position = torch.tensor([CACHED])
    caches = fill_caches(model, prompt)
    expected = copy.deepcopy(model).float()(tokens, position, [x.float() for x in caches])
    example = Example([], expected, measure_error(model(tokens, position, caches), expected), None)
    torch.cuda.empty_cache()

    contenders: dict[str, Callable[..., Any]] = {"eager": model}
    time_session: Callable[[], Row] = dict
    if problem.session:
        result, time_session = start_session(problem, model, prompt, tokens, folder)
    else:
        contenders["mixr"] = torch.compile(model, backend="mixr", dynamic=False)
        result = contenders["mixr"](tokens, position, caches)
        if not flags.quick:
            options = {"coordinate_descent_tuning": True}
            contenders["inductor"] = torch.compile(model, dynamic=False, options=options)
    error = measure_error(result, expected) if problem.precision else example.check(result)
    if not error < MAX_INT4_ERROR:
        raise mixr.Error(f"the result's error is {error:.2g}")
    for label, run in contenders.items():
        graphs[label] = captured(lambda _, run=run: run(tokens, position, caches), 1)
    moved = sum(x.nbytes for x in model.parameters()) + sum(x[:, :, :CACHED].nbytes for x in caches)

    def measure(_kept_alive: object = (contenders, tokens, position, caches)) -> Row:
        times = race({label: graph for label, (graph, _) in graphs.items()}, 1) | time_session()
        return times | {"error": error, "bytes": None if problem.precision else moved}

    return measure


def format_row(name: str, row: Row) -> str:
    if "failed" in row:
        return f"| {name} | FAILED: {row['failed']} |"
    times = (f"{row[x]:.0f}" if x in row else "" for x in ("mixr", "run", "eager", "inductor"))
    ratio = min(row["eager"], row.get("inductor", row["eager"])) / row["mixr"]
    share = (
        f"{1e6 * row['bytes'] / row['mixr'] / PEAK_BYTES_PER_SECOND:.0%}" if row["bytes"] else ""
    )
    return f"| {name} | {' | '.join(times)} | {ratio:.2f} | {share} | {row['error']:.1e} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as '1b-*'")
    parser.add_argument("--quick", action="store_true", help="leave out Inductor")
    parser.add_argument("--jobs", type=int, default=6, help="problems that are prepared at once")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each problem")
    flags = parser.parse_args()
    names = [x for x in PROBLEMS if any(fnmatch.fnmatch(x, each) for each in flags.patterns)]
    if not names:
        parser.error(f"the problems are {', '.join(PROBLEMS)}")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(
        "| Step | mixr, us | With `run`, us | Eager, us | Inductor, us | Ratio | Of the peak | Error |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    has_failed = False
    for name, row in take_turns(names, partial(prepare, flags), flags.jobs, flags.timeout):
        has_failed |= "failed" in row
        print(format_row(name, row), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
